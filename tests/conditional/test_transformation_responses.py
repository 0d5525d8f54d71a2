"""Responses that are bounded, tied, censored or grouped, and covariates that act on the hazard or on y itself."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import torchcal as tc
from torchcal.conditional import TransformationModel
from torchcal.conditional.transformation.links import HAZARD
from torchcal.conditional.transformation.recording import found_lattice
from torchcal.conditional.transformation.widening import Widening

GRID = {"x": np.linspace(0.1, 0.9, 5)}
STRAIGHT = {"varying": "location", "knots": 2, "degree": 0}


def drawn(law, rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random(rows)
    return pd.DataFrame({"x": x, "y": law(x).rvs(random_state=rng)})


def assert_calibrated(model, law, rows, levels=(0.03, 0.5, 0.97)):
    """A probability that is estimated with edf coefficients has an error of about √(p (1 − p) edf / rows) at most."""
    p = np.array(levels)[:, None]
    assert model.converged
    assert (
        abs(law(GRID["x"]).cdf(model.quantile(GRID, levels)) - p) < 3 * np.sqrt(p * (1 - p) * model.edf / rows)
    ).all()


@pytest.mark.parametrize(
    ("law", "support"),
    [
        (lambda x: stats.gamma(0.7, scale=np.exp(2 * x)), (0, None)),
        (lambda x: stats.beta(0.6 + x, 0.8), (0, 1)),
        (lambda x: stats.norm(8 + x), (None, None)),
        (lambda x: stats.expon(-3 + x), (None, None)),
    ],
)
def test_bounds_are_inferred_where_they_are_needed(law, support):
    model = TransformationModel("y ~ x").fit(drawn(law, 400))
    assert model.support == support and model.resolution is None
    assert ("support (0, " in model.summary()) == (support[0] == 0)
    assert_calibrated(model, law, 400)
    lower, upper = model.quantile(GRID, [0, 1])
    assert (lower == (-np.inf if support[0] is None else 0)).all() and (upper == (support[1] or np.inf)).all()
    if support[0] == 0:
        outside = GRID | {"y": -1.0}
        assert not model.cdf(outside).any() and np.isneginf([model.log_prob(outside), model.score(outside)]).all()


def test_bounds_and_lattices_can_be_given_or_switched_off():
    frame = drawn(lambda x: stats.poisson(5 + x), 200)
    plain = TransformationModel("y ~ 1", support=None, resolution=None).fit(frame)
    assert (plain.support, plain.resolution) == ((None, None), None)
    given_ = TransformationModel("y ~ 1", support=(-2, 40), resolution=0.5).fit(frame)
    assert (given_.support, given_.resolution) == ((-2, 40), 0.5) and "resolution 0.5 (given)" in repr(given_)


def test_values_on_a_bound_are_censored_as_in_a_tobit_model():
    frame = drawn(lambda x: stats.norm(2 * x - 0.5), 1000)
    frame["y"] = frame.y.clip(0)

    def tobit(b):
        law = stats.norm(b[0] + b[1] * frame.x, np.exp(b[2]))
        return np.where(frame.y > 0, law.logpdf(frame.y), law.logcdf(0))

    best = optimize.minimize(lambda b: -tobit(b).sum(), np.zeros(3)).x
    straight = TransformationModel("y ~ x", support=(0, None), **STRAIGHT).fit(frame)
    # The two differ by REML's n − p and by the coefficients' uncertainty, both of order p/n.
    assert abs(straight.log_prob(frame) - tobit(best)).mean() < 5 / 1000

    model = TransformationModel("y ~ x").fit(frame)
    assert "support (0, None) (inferred, censored at 0)" in model.summary()
    truth = stats.norm(2 * GRID["x"] - 0.5)
    assert_allclose(model.cdf(GRID | {"y": 0}), truth.cdf(0), atol=3 * np.sqrt(model.edf / 4000))
    draws = model.sample(GRID, 4000, seed=0)
    assert draws.min() == 0 and (abs(draws.mean(0) - model.mean(GRID)) < 4 * stats.sem(draws)).all()


@pytest.mark.parametrize(
    ("values", "lattice"),
    [
        (np.arange(9.0), (1, 0)),
        (np.arange(9) * 0.1, (0.1, 0)),
        (np.arange(9, dtype="f4") * np.float32(0.01), (0.01, 0)),
        ((np.arange(1, 30) / 12).round(3), (1 / 12, 0)),
        (np.array([2.5, 7.5, 17.5, 22.5, 42.5]), (5, 2.5)),
        (np.sqrt(np.arange(2, 12)), None),
    ],
)
def test_a_lattice_is_found_as_people_record_it(values, lattice):
    y = np.repeat(values, 5).astype(float)
    assert found_lattice(y, np.ones(len(y))) == lattice
    assert found_lattice(values.astype(float), np.ones(len(values))) is None  # without ties


@pytest.fixture(scope="module")
def counts():
    frame = drawn(lambda x: stats.poisson(np.exp(2 * x - 0.5)), 800)
    return frame, TransformationModel("y ~ x").fit(frame)


def test_counts_get_the_probabilities_of_their_cells(counts):
    frame, model = counts
    assert (model.support, model.resolution) == ((0, None), 1)
    y = np.arange(60.0)
    at = {"x": 0.6, "y": y}
    mass = np.exp(model.log_prob(at))
    assert_allclose(mass.cumsum(), model.cdf(at), atol=1e-10)
    assert_array_equal(model.cdf(at | {"y": y + 0.7}), model.cdf(at))
    assert_allclose(model.cdf(at), stats.poisson(np.exp(0.7)).cdf(y), atol=3 * np.sqrt(model.edf / 4 / len(frame)))
    assert_array_equal(model.quantile({"x": 0.6}, model.cdf(at)[:8])[:, 0], y[:8])
    assert_allclose(model.mean({"x": 0.6}), mass @ y, rtol=1e-5)
    assert_allclose(mass @ model.score(at), 0, atol=1e-9)
    edges = stats.norm.ppf(np.r_[0, model.cdf(at)[:6]])
    assert_allclose(model.score(at)[:6], stats.truncnorm(edges[:-1], edges[1:]).mean())
    lower, upper = model.quantile_interval(GRID, [0.01, 0.9], 0.999)
    truth = stats.poisson(np.exp(2 * GRID["x"] - 0.5)).ppf([[0.01], [0.9]])
    assert (np.isin([lower, upper], y) & (lower <= truth) & (truth <= upper)).all()


def test_folds_and_files_share_the_support_and_the_lattice(counts, tmp_path):
    frame, model = counts
    inside = model.log_prob(frame)
    for held in (model.cross_fit(frame), model.leave_one_out(frame)):
        assert held.log_prob.max() < 0 and 0 < (inside - held.log_prob).sum() < 3 * model.edf
    model.save(tmp_path / "counts.nc")
    loaded = TransformationModel.load(tmp_path / "counts.nc")
    assert loaded.summary() == model.summary()
    assert_array_equal(loaded.log_prob(frame), inside)


def gompertz(rows, seed=0):
    """Proportional hazards, and no accelerated time."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    return rng, pd.DataFrame({"x": x, "t": np.log1p(rng.exponential(size=rows) * 30 * np.exp(-x))})


def test_early_risks_under_proportional_hazards():
    rng, frame = gompertz(6000)
    stop = rng.uniform(0, 6, 6000)
    model = TransformationModel("Surv(t, dead) ~ x").fit(frame.assign(t=frame.t.clip(upper=stop), dead=frame.t < stop))
    x, t = np.repeat([-2.0, 0, 2], 2), np.tile([0.5, 2], 3)
    risk = -np.expm1(-np.expm1(t) * np.exp(x) / 30)
    # The early risks rest on the events that come before them.
    assert model.acts_on == "hazard" and model.support == (0, None)
    assert_allclose(model.cdf({"x": x, "t": t}), risk, rtol=3 / np.sqrt((frame.t < 0.5).sum()))


def test_times_at_the_end_of_a_period_match_kaplan_and_meier():
    rng = np.random.default_rng(0)
    death, stop = np.ceil(2 * rng.weibull(0.8, 1500)), rng.uniform(1, 15, 1500)
    frame = pd.DataFrame({"t": np.minimum(death, stop), "dead": death <= stop})
    model = TransformationModel("Surv(t, dead) ~ 1").fit(frame)
    t = np.arange(1.0, 7)
    expected = stats.ecdf(stats.CensoredData.right_censored(frame.t, ~frame.dead)).sf.evaluate(t)
    assert model.resolution == 1 and model.quantile({"t": [1]}, 1e-9) == 1
    assert_allclose(1 - model.cdf({"t": t}), expected, atol=2 * np.sqrt(0.25 / 1500))


def test_late_entry_gives_the_weibull_likelihood():
    rng = np.random.default_rng(0)
    x, entry = rng.random(1500), rng.uniform(-0.3, 1, 1500).clip(0)
    death = rng.weibull(1.5, 1500) * np.exp(x)
    frame = pd.DataFrame({"x": x, "entry": entry, "t": death.clip(max=3), "dead": death < 3})[death > entry]

    def weibull(b):
        law = stats.weibull_min(b[2], scale=np.exp(b[0] + b[1] * frame.x))
        return np.where(frame.dead, law.logpdf(frame.t), law.logsf(frame.t)) - law.logsf(frame.entry)

    best = optimize.minimize(lambda b: -weibull(b).sum(), [0, 1, 1.5]).x
    model = TransformationModel("Surv(entry, t, dead) ~ x", acts_on="hazard", support=(0, None), **STRAIGHT).fit(frame)
    assert abs(model.log_prob(frame) - weibull(best)).mean() < 5 / len(frame)
    assert 0 < (model.log_prob(frame) - model.cross_fit(frame).log_prob).sum() < 4 * model.edf
    with pytest.raises(tc.InputError, match="late entry"):
        model.leave_one_out(frame)


def test_what_lies_beyond_follow_up_is_called_a_guess():
    frame = drawn(lambda x: stats.weibull_min(1.5, scale=10 * np.exp(-x)), 400)
    model = TransformationModel("Surv(y, dead) ~ x", acts_on="hazard").fit(
        frame.assign(y=frame.y.clip(upper=5), dead=frame.y < 5)
    )
    assert "follow-up ends at 5" in model.summary() and model.quantile(GRID, 0.1).max() < 5
    for beyond in (lambda: model.mean(GRID), lambda: model.quantile(GRID, 0.9), lambda: model.cdf(GRID | {"y": 6})):
        with pytest.warns(tc.errors.RangeWarning, match="end of follow-up, 5"):
            beyond()


@pytest.mark.parametrize(
    ("least", "greatest", "middle", "acts_on"),
    [(1, 5, 2.6, "score"), (1, 5, 3.5, "auto"), (-3, 3, -0.7, "auto"), (0, 10, 7.5, "score")],
)
def test_the_ends_of_a_rating_scale(least, greatest, middle, acts_on, tmp_path):
    def law(x):
        return stats.norm(middle + 1.5 * x, (greatest - least) / 4)

    frame = drawn(law, 400)
    frame = frame.assign(y=frame.y.round().clip(least, greatest))
    model = TransformationModel("y ~ x", acts_on=acts_on).fit(frame)
    assert model.converged and f"end at {greatest}" in model.summary()
    within = model.cdf(frame.assign(y=greatest)) - model.cdf(frame.assign(y=least - 1))
    assert (1 - within).sum() < (0.2 if least >= 0 else 2)  # rows. A thin tail, as at −3, leaves about one or two
    below_top = law(GRID["x"]).cdf(greatest - 0.5)
    error = np.sqrt(below_top * (1 - below_top) * model.edf / 400)
    assert (abs(model.cdf(GRID | {"y": greatest - 1}) - below_top) < 3 * error).all()
    values = np.arange(least - 20, greatest + 20)
    chances = np.exp(model.log_prob({"x": 0.9, "y": values}))
    assert [chances.sum(), chances @ values] == pytest.approx([1, model.mean({"x": [0.9]})[0]], abs=1e-4)
    model.save(tmp_path / "rating.nc")
    assert_array_equal(TransformationModel.load(tmp_path / "rating.nc").cdf(frame), model.cdf(frame))


@pytest.mark.parametrize("middle", [70, 58])  # 12% of the rows, and 2%
def test_a_pile_at_another_limit_is_in_the_verdict(middle):
    frame = drawn(lambda x: stats.norm(middle + 30 * x, 10), 400)
    frame["y"] = frame.y.clip(upper=100)
    with pytest.warns(tc.ConvergenceWarning, match=r"piled up at 100.* support=\(None, 100.0\)"):
        TransformationModel("y ~ x", acts_on="score").fit(frame)
    assert TransformationModel("y ~ x", acts_on="score", support=(None, 100)).fit(frame).converged


def test_wet_days_that_get_rarer_and_heavier():
    frame = drawn(lambda x: stats.gamma(2, scale=1 + 5 * x), 3000)
    frame["y"] *= np.random.default_rng(1).random(3000) < 0.85 - 0.7 * frame.x
    model = TransformationModel("y ~ s(x)", acts_on="score").fit(frame)
    wet = 0.85 - 0.7 * GRID["x"]
    # Each would be as precise from the nearest 500 rows.
    assert_allclose(model.cdf(GRID | {"y": 0}), 1 - wet, atol=3 * np.sqrt(0.25 / 500))
    assert_allclose(model.mean(GRID), wet * 2 * (1 + 5 * GRID["x"]), rtol=3 * np.sqrt((1.5 / wet[-1] - 1) / 500))


def test_a_covariate_that_moves_only_the_scale():
    rng = np.random.default_rng(0)
    x, g = rng.random(11_000), rng.choice(list("abc"), 11_000)
    frame = pd.DataFrame({"x": x, "g": g, "y": rng.normal(5 * np.cos(5 * x), 3.0 ** (g == "a") / 2 ** (g == "b"))})
    model = TransformationModel("y ~ s(x) + g").fit(frame[:1000])
    sd = pd.Series(model.score(frame[1000:])).groupby(g[1000:]).std()
    assert model.acts_on == "response"
    assert_allclose(sd, 1, atol=3.5 / np.sqrt(2 * 333))


@pytest.mark.parametrize("errors", [stats.expon, lambda loc: stats.t(3, loc)])
def test_a_sharp_edge_or_heavy_tails_that_slide_far(errors):
    def law(x):
        return errors(20 * np.sin(3 * x) - 30)

    model = TransformationModel("y ~ s(x)").fit(drawn(law, 1000))
    assert model.acts_on == "response"
    assert_calibrated(model, law, 1000, (0.1, 0.5, 0.97))


@pytest.fixture(scope="module")
def children():
    rng = np.random.default_rng(0)
    child, x = np.arange(400) // 4, rng.random(400)
    y = 3 * x + rng.normal(0, 1, 100)[child] + rng.normal(0, 0.4, 400) - 5
    frame = pd.DataFrame({"child": child, "x": x, "sex": np.where(child % 2, "f", "m"), "y": y})
    return frame, TransformationModel("y ~ x + sex + re(child)").fit(frame)


def test_a_new_group_gets_the_populations_centiles(children):
    frame, model = children
    new = GRID | {"sex": "f"}
    band = model.quantile(new, [0.025, 0.975])
    assert_allclose(np.diff(band, axis=0) / 2 / 1.96, np.hypot(1, 0.4), rtol=3 / np.sqrt(2 * 100))
    assert_array_equal(model.quantile(new | {"child": "unseen"}, [0.025, 0.975]), band)
    assert_allclose(model.quantile(new | {"child": 3}, [0.025, 0.975], exclude="re(child)"), band)
    assert (np.diff(model.quantile(new | {"child": 3}, [0.025, 0.975]), axis=0) < np.diff(band, axis=0) / 2).all()
    assert model.cross_fit(frame, groups="child").score.std() == pytest.approx(1, abs=0.1)
    assert np.less(*model.quantile_interval(new | {"child": 3}, 0.5)).all()
    with pytest.raises(tc.InputError, match="new group have no limits"):
        model.quantile_interval(new, 0.5)
    with pytest.raises(tc.InputError, match="'F'"):
        model.quantile(new | {"sex": "F"}, 0.5)


def test_every_prediction_can_exclude_a_term(children):
    frame, model = children
    rows = frame[:5]
    for predict in (model.score, model.log_prob, model.cdf, model.mean, lambda f, **k: model.sample(f, seed=0, **k)):
        assert_allclose(predict(rows.drop(columns="sex"), exclude=["sex"]), predict(rows.assign(sex="f")))


def test_misfit_is_in_the_verdict():
    frame = drawn(lambda x: stats.norm(np.sin(25 * x), 0.5), 500)
    with pytest.warns(tc.ConvergenceWarning, match=r"basis of s\(x, k=5\) is too small"):
        assert not TransformationModel("y ~ s(x, k=5)", acts_on="score").fit(frame).converged
    assert TransformationModel("y ~ s(x, k=20)", varying="location", acts_on="score").fit(frame).converged
    with pytest.warns(tc.ConvergenceWarning, match="piled up"):
        TransformationModel("y ~ 1").fit(frame.assign(y=frame.y.clip(-0.2)))


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(0, 10**6))
def test_any_widening_increases_and_has_its_inverse(seed):
    widening = Widening.of(
        torch.tensor(1.5).double(), torch.tensor(np.random.default_rng(seed).lognormal(-2, 3, (5, 6)))
    )
    z = torch.linspace(-6, 6, 97, dtype=torch.float64)[:, None].repeat(1, 5).requires_grad_()
    g, slope = widening(z)
    assert (g.diff(dim=0) > 0).all()
    assert_allclose(widening.inverse(g).detach(), z.detach(), atol=1e-9)
    inner = (z % 1.5 != 0).numpy()
    assert_allclose(torch.autograd.grad(g.sum(), z)[0][inner], slope.detach()[inner])


def test_the_hazard_links_score_holds_far_into_both_tails():
    h = torch.linspace(-200, 9, 200, dtype=torch.float64, requires_grad=True)
    z, rate = HAZARD.score(h)
    assert_allclose(stats.norm.logsf(z.detach()), -np.exp(h.detach().numpy()), rtol=1e-7)
    assert_allclose(torch.autograd.grad(z.sum(), h)[0], rate.detach(), rtol=1e-7)
    assert_allclose(HAZARD.of_score(z).detach(), h.detach(), atol=1e-7)
