import numpy as np
import pandas as pd
import pyro
import pytest
import reference
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import torchcal as tc
from torchcal.conditional import TransformationModel
from torchcal.conditional.folds import deal
from torchcal.conditional.transformation import fit as chart_fit
from torchcal.formula.table import Table


def truth(frame):
    return stats.gamma(4, np.sin(4 * frame.x), 0.3 * (1 + frame.x))


def simulated(n, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.random(n), "w": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    return frame.assign(y=truth(frame).rvs(random_state=rng))


FRAME, NEW = simulated(400), simulated(6, 1)


@pytest.fixture(scope="module", params=["score", "hazard", "response"])
def model(request):
    return TransformationModel("y ~ s(x, k=6)", acts_on=request.param, support=None).fit(FRAME)


@pytest.mark.parametrize("name", ["mcycle", "faithful", "engel", "dbbmi"])
def test_held_out_scores_match_every_peer(name):
    frame = pd.read_csv(reference.path(f"smoothing/transformation/{name}.csv"))
    frame["x"] = np.cbrt(frame.x) if name == "dbbmi" else frame.x  # as the peers were given
    peers = pd.read_csv(reference.path(f"smoothing/transformation/{name}_test_logdensity.csv"))
    ours = TransformationModel("y ~ s(x)").fit(frame[frame.test == 0]).log_prob(frame[frame.test == 1])
    gains = peers.rsub(ours, axis=0)
    assert (gains.mean() > -2 * gains.sem()).all()


def test_it_recovers_a_skewed_law():
    model = TransformationModel("y ~ s(x, k=6)", support=None).fit(FRAME)
    new = simulated(20000, 2)
    # The expected loss of a fit is edf/2n, with the spread of a χ² on edf.
    loss = truth(new).logpdf(new.y).mean() - model.log_prob(new).mean()
    assert model.converged
    assert 0 < loss < (model.edf + 4 * (2 * model.edf) ** 0.5) / (2 * len(FRAME))


def test_a_straight_chart_is_least_squares():
    frame = FRAME.assign(level=pd.Categorical(np.arange(400) // 4))
    fit = TransformationModel("y ~ x + level", varying="location", knots=2, degree=0).fit(frame)
    X = np.c_[frame.x, np.eye(100)[frame.level.cat.codes]]
    residual = frame.y - X @ np.linalg.lstsq(X, frame.y)[0]
    sd = np.sqrt(residual @ residual / (400 - 101))
    assert_allclose(fit.score(frame, fit.coef), residual / sd, atol=1e-6)
    # Var h = its leverage + h² Var(log σ).
    J, leverage = fit.score_jacobian(frame), (X * np.linalg.pinv(X).T).sum(1)
    assert_allclose((J @ fit.covariance * J).sum(1), leverage + (residual / sd) ** 2 / (2 * 299), rtol=1e-5)


@pytest.mark.parametrize("rows", [8, 12, 30])
def test_a_straight_chart_predicts_as_students_t(rows):
    frame, new = FRAME[:rows], np.array([0.5, 2.0])
    fit = TransformationModel("y ~ x", varying="location", knots=2, degree=0).fit(frame)
    X, at = np.c_[np.ones(rows), frame.x], np.c_[np.ones(2), new]
    coef, (squares,), *_ = np.linalg.lstsq(X, frame.y)
    scale = np.sqrt(squares / (rows - 2) * (1 + (at @ np.linalg.inv(X.T @ X) * at).sum(1)))
    lower, upper = stats.t(rows - 2, at @ coef, scale).cdf(fit.quantile({"x": new}, [0.025, 0.975]))
    assert_allclose(upper - lower, 0.95, atol=0.01)


def test_the_limits_of_a_normal_centile_are_those_of_the_noncentral_t():
    frame, new, p = FRAME[:60], np.array([0.5, 2.0]), np.array([0.025, 0.5, 0.9])
    fit = TransformationModel("y ~ x", varying="location", knots=2, degree=0).fit(frame)
    X, at = np.c_[np.ones(60), frame.x], np.c_[np.ones(2), new]
    coef, (squares,), *_ = np.linalg.lstsq(X, frame.y)
    root_leverage = np.sqrt((at @ np.linalg.inv(X.T @ X) * at).sum(1))
    pivot = stats.nct(58, stats.norm.ppf(p)[:, None] / root_leverage, at @ coef, np.sqrt(squares / 58) * root_leverage)
    lower, upper = fit.quantile_interval({"x": new}, p, 0.9)
    # A normal approximation to the pivot, whose error is of the order of 1/58.
    assert_allclose([pivot.cdf(lower), pivot.sf(upper)], 0.05, atol=0.01)


def test_the_limits_of_a_centile_lie_at_its_scores_own_error(model):
    covariance = model.record()["fit"]["integrated"].numpy()
    for side, limit in zip((-1, 1), model.quantile_interval(NEW, 0.9), strict=True):
        J = model.score_jacobian(at := NEW.assign(y=limit))
        errors = (model.score(at, model.coef) - stats.norm.ppf(0.9)) / np.sqrt((J @ covariance * J).sum(1))
        assert_allclose(errors, side * 1.96, rtol=0.02)


@torch.no_grad()
def test_every_consumer_reads_the_same_chart(model):
    score, d = model.score(NEW), model.distribution(NEW)
    y = torch.tensor(NEW.y.to_numpy())
    slope = (model.cdf(NEW.assign(y=NEW.y + 1e-6)) - model.cdf(NEW.assign(y=NEW.y - 1e-6))) / 2e-6
    assert_allclose(np.exp(model.log_prob(NEW)), slope, rtol=1e-6)
    assert_allclose(model.cdf(NEW), stats.norm.cdf(score))
    assert_allclose(np.diag(model.quantile(NEW, model.cdf(NEW))), NEW.y)
    assert_allclose(model.transform(NEW)(y), score)
    assert_allclose(d.log_prob(y), model.log_prob(NEW))
    assert_allclose(d.icdf(d.cdf(y)), y)
    step = 1e-6 * np.random.default_rng(0).normal(size=len(model.coef))
    change = model.score(NEW, model.coef + step) - model.score(NEW, model.coef - step)
    assert_allclose(change, 2 * model.score_jacobian(NEW) @ step, rtol=1e-5)
    assert_array_equal(model.quantile(NEW, [0, 1]), np.repeat([[-np.inf], [np.inf]], 6, 1))


@torch.no_grad()
def test_moments_and_draws(model):
    grid, d = torch.linspace(-8, 25, 6001, dtype=torch.float64)[:, None], model.distribution(NEW)
    mass, mean, square = (integrate.simpson(grid**k * d.log_prob(grid).exp(), x=grid[:, 0], axis=0) for k in range(3))
    assert_allclose(mass, 1, atol=1e-6)
    assert_allclose(model.mean(NEW), mean, atol=1e-5)
    assert_allclose(d.variance, square - mean**2, atol=1e-4)
    draws = model.sample(NEW, 2000, seed=0)
    assert_array_equal(draws, model.sample(NEW, 2000, seed=0))
    assert stats.kstest(d.cdf(torch.tensor(draws)).ravel(), "uniform").pvalue > 1e-4


@torch.no_grad()
def test_it_is_a_pyro_distribution(model):
    def program():
        with pyro.plate("copies", 3, dim=-2), pyro.plate("rows", 6):
            return pyro.sample("y", model.distribution(NEW))

    trace = pyro.poutine.trace(program).get_trace()
    draws = trace.nodes["y"]["value"].numpy()
    assert len(np.unique(draws)) == 18
    assert_allclose(trace.log_prob_sum(), sum(model.log_prob(NEW.assign(y=row)).sum() for row in draws))


@pytest.mark.parametrize(
    "formula", ["y ~ x + w + g", "y ~ te(x, w, k=3)", "y ~ g * w", "y ~ x * w", "y ~ s(x, k=4, period=0.7, by=g)"]
)
def test_h_increases_at_every_covariate_value(formula):
    rng = np.random.default_rng(0)
    frame = simulated(100)
    frame["y"] = rng.normal(size=100) * np.exp(frame.w + 2 * frame.x + (frame.g == "a"))
    fit = TransformationModel(formula, knots=4, acts_on="score").fit(frame)
    anywhere = {
        "x": rng.standard_cauchy(20000),
        "w": 3 * rng.standard_cauchy(20000),
        "g": rng.choice(list("abc"), 20000),
    }
    shapes = fit.transform(anywhere).alpha[:, 1:]
    assert shapes.min() > 0 and shapes.max() > 3 * shapes.min()
    assert (shapes.std(0) > 0.1 * shapes.mean(0)).any()


@pytest.mark.parametrize("unit", [1e-8, pytest.param(1e30, marks=pytest.mark.slow)])
def test_units_and_origins_do_not_matter(model, unit):
    before, after = (f.assign(y=unit * (f.y + 1000), x=(f.x - 2020) / unit) for f in (FRAME, NEW))
    fit = TransformationModel(model.formula, acts_on=model.acts_on, support=None).fit(before)
    assert_allclose(fit.log_prob(after) + np.log(unit), model.log_prob(NEW), atol=1e-4)


@pytest.mark.parametrize("formula", ["y ~ g * w", "y ~ x * w"])
def test_the_origin_does_not_matter_in_an_interaction(formula):
    frame = FRAME.assign(y=FRAME.y * np.exp(FRAME.w * (FRAME.x + (FRAME.g == "a")) / 4))
    first, second = (
        TransformationModel(formula, knots=3, support=None).fit(f).score(f)
        for f in (frame, frame.assign(w=1e6 * (frame.w + 2020)))
    )
    assert_allclose(first, second, atol=1e-3)


def test_weights_count_rows_and_offsets_shift_the_score():
    weights, frame = np.arange(400) % 3, FRAME.assign(o=FRAME.x)
    fits = [
        TransformationModel(formula, knots=[-1, 1, 2, 7], varying="location").fit(*arguments)
        for formula, arguments in [
            ("y ~ x", (frame.assign(n=weights), "n")),
            ("y ~ x", (frame.iloc[np.repeat(np.arange(400), weights)],)),
            ("y ~ x + offset(o)", (frame, weights)),
        ]
    ]
    assert fits[0].chart.knots.tolist() == [-1, 1, 2, 7]
    for other in fits[1:]:
        assert_allclose(other.score(NEW.assign(o=NEW.x)), fits[0].score(NEW), atol=0.01)
    shifted, plain = (fits[2].score(NEW.assign(o=NEW.x + more), fits[2].coef) for more in (1, 0))
    assert_allclose(shifted, plain + 1)


def test_cross_fitting_is_refitting_on_one_support():
    settings, fold = {"varying": "location", "degree": 0, "knots": [-1, 7]}, np.arange(400) % 3
    held = TransformationModel("y ~ x + g", **settings).fit(FRAME).cross_fit(FRAME, folds=fold)
    for k in range(3):
        refit = TransformationModel("y ~ x + g", **settings).fit(FRAME[fold != k])
        assert_allclose(held.score[fold == k], refit.score(FRAME[fold == k]), atol=1e-5)
        assert_allclose(held.log_prob[fold == k], refit.log_prob(FRAME[fold == k]), atol=1e-5)


def test_groups_stay_whole(model):
    groups = np.random.default_rng(0).integers(30, size=400)
    fold = deal(Table(FRAME), 3, groups, 0)
    assert pd.Series(fold).groupby(groups).nunique().max() == 1
    assert pd.Series(groups).groupby(fold).nunique().tolist() == [10] * 3
    held = model.cross_fit(FRAME.assign(family=groups), groups="family", folds=3)
    assert_allclose(held.score, model.cross_fit(FRAME, folds=fold).score)
    assert held.log_prob.mean() < model.log_prob(FRAME).mean()


def test_leave_one_out_is_close_to_refitting(model):
    fold = np.minimum(np.arange(400), 12)
    exact, quick, inside = model.cross_fit(FRAME, folds=fold), model.leave_one_out(FRAME), model.score(FRAME)
    share = 0.25 if model.acts_on == "hazard" else 0.15  # whose likelihood is further from quadratic
    assert abs(quick.score - exact.score)[:12].sum() < share * abs(inside - exact.score)[:12].sum()
    assert (
        abs(quick.log_prob - exact.log_prob)[:12].sum() < share * abs(model.log_prob(FRAME) - exact.log_prob)[:12].sum()
    )


def test_a_row_that_alone_sets_a_coefficient_cannot_be_left_out():
    frame = FRAME.assign(g=["rare", *FRAME.g[1:]])
    fit = TransformationModel("y ~ g", varying="location", knots=3, acts_on="score", support=None).fit(frame)
    for held_out in (fit.leave_one_out, fit.cross_fit):
        with pytest.raises(tc.InputError, match="rare"):
            held_out(frame)


def test_a_loaded_model_is_the_same(model, tmp_path):
    model.save(tmp_path / "model.nc")
    loaded = TransformationModel.load(tmp_path / "model.nc")
    assert_array_equal(loaded.log_prob(NEW), model.log_prob(NEW))
    assert_array_equal(loaded.covariance, model.covariance)
    assert_array_equal(loaded.quantile_interval(NEW, 0.9), model.quantile_interval(NEW, 0.9))
    assert_allclose(loaded.leave_one_out(FRAME).score, model.leave_one_out(FRAME).score)
    (record := model.record())["design"]["chart"]["name"] = "squared"
    with pytest.raises(tc.InputError, match="'squared'"):
        TransformationModel.from_record(record)


def test_the_centile_plot_draws_the_quantiles(model):
    lines = model.plot(FRAME, levels=[0.1, 0.9]).axes[0].lines
    assert_allclose([line.get_ydata() for line in lines], model.quantile({"x": lines[0].get_xdata()}, [0.1, 0.9]))


def test_the_centile_plot_moves_all_functions_of_x_and_says_what_it_holds():
    fit = TransformationModel("y ~ x + I(x^2) + g + w", varying="location", knots=2, degree=0).fit(FRAME)
    axes = fit.plot(FRAME.assign(w=0.25, g="b"), levels=0.5).axes[0]
    x, median = axes.lines[0].get_data()
    assert_allclose(median, fit.quantile({"x": x, "g": "b", "w": 0.25}, 0.5))
    assert axes.get_title() == "Centiles at g = b, w = 0.25"


def test_tensors_and_empty_frames(model):
    y = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    frame = {"x": [0.3], "y": y}
    assert_allclose(torch.autograd.grad(model.cdf(frame), y)[0], model.log_prob(frame).exp().detach())
    assert [len(f(NEW[:0])) for f in (model.score, model.mean, model.score_jacobian)] == [0, 0, 0]


def test_a_fit_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(chart_fit, "_MOST_PASSES", 1)
    with pytest.warns(tc.ConvergenceWarning, match="still moving"):
        fit = TransformationModel("y ~ x").fit(FRAME)
    assert not fit.converged and "NOT CONVERGED" in repr(fit)


def test_bad_input_is_named(model):
    fresh = TransformationModel("y ~ x")
    for attempt, message in [
        (lambda: fresh.score(NEW), "not fitted"),
        (lambda: fresh.fit(FRAME.assign(y=FRAME.y > 2)), "continuous"),
        (lambda: fresh.fit(FRAME[:0]), "0 distinct"),
        (lambda: fresh.fit(FRAME.assign(y=FRAME.y.where(FRAME.y > 1))), "'y' has .* missing"),
        (lambda: fresh.fit(FRAME.assign(y=2 * FRAME.x)), "exactly"),
        (lambda: fresh.fit(FRAME, -np.ones(400)), "negative"),
        (lambda: fresh.fit(FRAME, np.ones(400) / 400), "count rows"),
        (lambda: fresh.fit(FRAME, np.ones(3)), "3 entries"),
        (lambda: TransformationModel("y ~ x + s(x)").fit(FRAME), "not identifiable"),
        (lambda: TransformationModel("y ~ 0 + x"), "intercept"),
        (lambda: TransformationModel("y ~ s(y)"), "also be a covariate"),
        (lambda: TransformationModel("y ~ x", varying="all"), "varying"),
        (lambda: TransformationModel("y ~ x", acts_on="odds"), "acts_on"),
        (lambda: TransformationModel("y ~ re(g)", acts_on="hazard"), "averaged over"),
        (lambda: TransformationModel("y ~ x", support=(1, 0)), "lower and an upper"),
        (lambda: TransformationModel("y ~ x", resolution=-1), "resolution is"),
        (lambda: TransformationModel("y ~ x", support=(1, 2)).fit(FRAME), "within support"),
        (lambda: TransformationModel("y ~ x", resolution=0.5).fit(FRAME), "multiples"),
        (lambda: TransformationModel("Surv(y, w) ~ x").fit(FRAME), "0 or 1"),
        (lambda: TransformationModel("Surv(w, y, e) ~ x").fit(FRAME.assign(e=1)), "before its exit"),
        (lambda: model.quantile(NEW, 0.5, exclude="s(w)"), "no term"),
        (lambda: model.quantile(NEW, 95), "probability"),
        (lambda: model.quantile_interval(NEW, 1), "strictly between"),
        (lambda: model.quantile_interval(NEW, 0.5, 95), "level"),
        (lambda: model.cross_fit(FRAME, folds=1), "folds"),
        (lambda: model.cross_fit(FRAME, folds=np.arange(400) % 2, groups="g"), "more than one fold"),
        (lambda: model.leave_one_out(FRAME[1:]), "same rows"),
        (lambda: model.plot(FRAME, "w"), "numeric covariate"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            attempt()


@torch.no_grad()
def test_a_single_value_stands_for_every_row(model):
    assert_array_equal(model.cdf({"x": 0.3, "y": [1, 2]}), model.cdf({"x": [0.3, 0.3], "y": [1, 2]}))
    assert_array_equal(model.quantile({"x": torch.tensor(0.5)}, 0.9), model.quantile({"x": [0.5]}, 0.9))


@pytest.mark.parametrize(
    "terms", ["poly(x, 3) + log(x + 1):g", "s(x, k=5) + s(w, k=4) + ti(x, w, k=3)", "s(x, I(w / 6), k=15)"]
)
def test_other_terms_and_a_computed_response(terms):
    fit = TransformationModel(f"log(y + 1) ~ {terms}", knots=3, support=None).fit(FRAME)
    assert_allclose(np.diag(fit.quantile(NEW, fit.cdf(NEW))), np.log(NEW.y + 1))
    assert fit.score(simulated(2000, 3)).std() == pytest.approx(1, abs=4 / np.sqrt(2 * len(FRAME)))


def test_rows_of_zero_weight_are_absent():
    padded = pd.concat([FRAME.assign(n=1), FRAME.assign(n=0, x=FRAME.x - 99, y=1e3)])
    fits = TransformationModel("y ~ s(x, k=5)").fit(FRAME), TransformationModel("y ~ s(x, k=5)").fit(padded, "n")
    assert_allclose(*(fit.score(NEW) for fit in fits), atol=1e-3)
