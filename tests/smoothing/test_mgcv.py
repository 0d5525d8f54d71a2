"""Against mgcv's fits, and scam's."""

from functools import cache

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import reference
from scipy import stats

from torchcal.smoothing import GAM

FAMILIES = {
    "negbin": "negative_binomial",
    "gamma": "gamma",
    "tweedie": "tweedie",
    "beta": "beta",
    "ordered": "ordered",
    "scaled_t": "student_t",
    "cox": "cox",
    "gaulss": dist.Normal,
}
FORMULAS = {"gaulss": {"loc": "y ~ s(x)", "scale": "~ s(z)"}, "cox": "Surv(time, event) ~ s(x) + s(z) + s(noise)"}
CLOSE = [*FAMILIES, "ar1", "ti", "isotropic", "factor_smooth", "unconditional"]


@cache
def fitted(name):
    """The model, mgcv's answers, the rows that they are for, and all the rows."""
    theirs = reference.load(f"smoothing/mgcv/{name}/expected.json")
    frame = pd.read_csv(reference.path(f"smoothing/mgcv/{name}/data.csv"))
    gam = GAM(FORMULAS.get(name, theirs["formula"]), FAMILIES.get(name, "gaussian")).fit(frame, ar1=name == "ar1")
    return gam, theirs, frame.iloc[theirs["rows"]], frame


def errors(gam, rows, **options):
    lower, upper = gam.interval(rows, 2 * stats.norm.cdf(1) - 1, link=True, **options)
    return (upper - lower) / 2


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("name", CLOSE)
def test_the_predictor_its_errors_and_the_tests(name):
    gam, theirs, rows, _ = fitted(name)
    eta, se = (np.atleast_2d(theirs[key])[0] for key in ("linear_predictor", "se"))
    assert rms((gam.predict(rows, link=True) - eta) / se) < 0.3
    np.testing.assert_allclose(errors(gam, rows, unconditional=False), se, rtol=0.2)
    for ours, term in zip(gam.term_tests().p_value, theirs["smooth_table"], strict=True):
        assert ours < 0.001 if term["p_value"] < 0.001 else ours == pytest.approx(term["p_value"], abs=0.03)
    # Each allows for the choice of λ in its own way, which for the 30 curves is worth several degrees of freedom.
    assert gam.aic == pytest.approx(theirs["aic"], abs=15 if name == "factor_smooth" else 4)


@pytest.mark.parametrize(
    ("name", "names"),
    [
        ("negbin", {"theta": "theta"}),
        ("gamma", {"scale": "scale"}),
        ("tweedie", {"scale": "scale", "power": "p"}),
        ("beta", {"phi": "phi"}),
        ("scaled_t", {"nu": "nu", "scale": "sigma"}),
        ("ar1", {"rho": "rho_reml"}),
    ],
)
def test_the_family_parameters(name, names):
    gam, theirs, *_ = fitted(name)
    for ours, their_name in names.items():
        assert gam.family_parameters()[ours] == pytest.approx(theirs["family_parameters"][their_name], rel=0.02)


def test_cuts_and_probabilities():
    gam, theirs, rows, _ = fitted("ordered")
    cuts = theirs["family_parameters"]["cut_points"]
    np.testing.assert_allclose(list(gam.family_parameters().values()), cuts, rtol=0.01)
    np.testing.assert_allclose(gam.predict(rows), theirs["probabilities"], atol=0.015)
    lower, upper = gam.interval(rows)
    assert ((lower < gam.predict(rows)) & (gam.predict(rows) < upper)).all()


def test_a_scale_with_its_own_formula():
    gam, theirs, rows, _ = fitted("gaulss")
    assert rms(np.log(gam.predict(rows, parameter="scale") / theirs["sd"]) / theirs["se"][1]) < 0.3
    np.testing.assert_allclose(errors(gam, rows, parameter="scale", unconditional=False), theirs["se"][1], rtol=0.2)


def test_survival_curves_and_events_given_as_weights():
    gam, theirs, rows, frame = fitted("cox")
    for curve in theirs["survival"]:
        assert rms((gam.survival(rows, [curve["time"]])[:, 0] - curve["fit"]) / curve["se"]) < 0.3
    np.testing.assert_allclose(GAM(theirs["formula"], "cox").fit(frame, "event").result.coef, gam.result.coef)


def test_the_errors_with_the_uncertainty_of_the_smoothing_parameters():
    gam, theirs, rows, _ = fitted("unconditional")
    np.testing.assert_allclose(errors(gam, rows), theirs["se_unconditional"], rtol=0.12)
    widening = np.mean(np.divide(theirs["se_unconditional"], theirs["se"])) - 1
    assert np.mean(errors(gam, rows) / errors(gam, rows, unconditional=False)) - 1 == pytest.approx(widening, rel=0.35)


def test_an_interaction_is_the_same_part_of_the_surface():
    gam, theirs, rows, _ = fitted("ti")
    effect, _ = gam.effect("ti(x,z)", rows)
    assert rms((effect - theirs["terms"]["ti(x,z)"]["fit"]) / errors(gam, rows)) < 0.3


@pytest.mark.parametrize("name", ["adaptive", "monotone"])
def test_the_error_against_the_truth(name):
    gam, theirs, _, frame = fitted(name)
    assert rms(gam.predict(frame) - frame.truth) < 1.15 * theirs["rmse"]
