"""Many small groups, and groups that the fit did not see."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats

from torchcal.formula.table import Table
from torchcal.smoothing import GAM, Penalty, reml


def curves(frequencies, rows, noise):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(len(frequencies)), rows)
    x = rng.random(len(g))
    truth = 0.6 * np.sin(frequencies[g] * x + rng.uniform(0, 7, len(frequencies))[g])
    return pd.DataFrame({"x": x, "g": g.astype(str), "truth": truth, "y": rng.normal(truth, noise)})


def test_groups_that_are_alike_keep_their_curves():
    frame = curves(np.full(80, 6.3), 22, 1)
    gam = GAM("y ~ s(x, by=g) + re(g)").fit(frame)
    bends = [np.diff(gam.predict({"x": np.linspace(0.1, 0.9, 9), "g": level}), 2) for level in frame.g.unique()]
    assert np.abs(bends).max(1).min() > 1e-3
    assert np.ptp(gam.terms["s(x, by=g)"].log_lambda.numpy(), axis=1).max() < 2


def test_groups_that_differ_beat_one_shared_parameter():
    frame = curves(np.resize([2, 2, 13], 60), 40, 0.3)
    gam = GAM("y ~ s(x, by=g) + re(g)").fit(frame)
    shared = [Penalty(sparse.kron(sparse.eye_array(p.copies), p.S), p.start) for p in gam.matrix.penalties()]
    other = reml(gam.matrix.sparse(Table(frame)), frame.y, shared)
    assert np.std(gam.predict(frame) - frame.truth) < 0.9 * np.std(other.fitted - frame.truth)


@pytest.mark.parametrize("group", [{"g": "stranger"}, {"g": [None]}, {}])
def test_a_new_group_has_the_variance_of_a_balanced_analysis_of_variance(group):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(200, 1)) + 0.5 * rng.normal(size=(200, 4))
    gam = GAM("y ~ re(g)").fit({"y": y.ravel(), "g": np.repeat(np.arange(200), 4)})
    of_means = y.mean(1).var(ddof=1)
    between = of_means - y.var(1, ddof=1).mean() / 4
    new = group | {"row": [0]}
    half = stats.norm.ppf(0.975) * np.sqrt(between + of_means / 200)
    assert_allclose(np.ravel(gam.interval(new)) - y.mean(), [-half, half], rtol=0.01)
    assert_allclose(np.ptp(gam.interval(new, exclude="re(g)")), 2 * 1.96 * np.sqrt(of_means / 200), rtol=0.01)


def test_draws_for_a_new_group_are_shared_by_its_rows():
    gam = GAM("y ~ s(x, g, bs='fs', k=5)").fit(curves(np.full(30, 4), 15, 0.3))
    new = {"x": [0.3, 0.3, 0.3], "g": ["new", "new", "other"]}
    draws = gam.sample(new, 2000, seed=0, observation=False)
    assert_allclose(draws[:, 0], draws[:, 1])
    assert abs(np.corrcoef(draws.T)[0, 2]) < 0.15
    assert_allclose(2 * 1.96 * draws.std(0), np.ptp(gam.interval(new), axis=0), rtol=4 / np.sqrt(2 * 2000))
