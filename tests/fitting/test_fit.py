"""`tc.fit`, as someone who knows `curve_fit` would call it."""

import math
import time

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, optimize, stats

import torchcal as tc
from torchcal.execution.blackbox import Broadcasting
from torchcal.fitting.misfit import Residuals

X = np.linspace(0, 4, 20)
NOISE = np.random.default_rng(0).normal(size=20)
Y = 1 + 2 * X + 0.3 * NOISE
WIDE = {"a": (-50, 50), "b": (-50, 50)}
ESS = 1000


def line(x, a, b):
    return a + b * x


def quickly(*arguments, **options):
    return tc.fit(*arguments, **options, seed=0, ess=ESS, progress=False)


def assert_is_least_squares(fit, design, y, covariance):
    """To four Monte Carlo errors, under flat priors."""
    expected = np.linalg.inv(design.T @ np.linalg.solve(covariance, design))
    sd = np.sqrt(expected.diagonal())
    errors = (fit.samples.mean(0) - expected @ design.T @ np.linalg.solve(covariance, y)) / sd
    assert abs(errors).max() < 4 / ESS**0.5
    np.testing.assert_allclose(fit.samples.std(0), sd, rtol=4 / (2 * ESS) ** 0.5)


@pytest.fixture(scope="module")
def inferred():
    return quickly(line, pd.Series(X, name="cost in $"), pd.Series(Y, name="$ earned"), priors=WIDE)


def test_without_errors_a_line_has_the_intervals_of_students_t(inferred):
    peer = stats.linregress(X, Y)
    exact = stats.t(len(X) - 2, peer.slope, peer.stderr)
    assert inferred.converged and inferred.names == ["a", "b", "noise"] and inferred.problem.differentiable
    assert stats.kstest(inferred["b"], exact.cdf).statistic < 1.95 / ESS**0.5  # at the 0.1% level

    variance = np.square(Y - peer.intercept - peer.slope * X).sum() / (len(X) - 2)
    leverage = 1 / len(X) + (6 - X.mean()) ** 2 / np.square(X - X.mean()).sum()
    for observation in (False, True):
        law = stats.t(len(X) - 2, peer.intercept + 6 * peer.slope, np.sqrt(variance * (observation + leverage)))
        shares = law.cdf(inferred.interval(6.0, 0.8, observation=observation))
        np.testing.assert_allclose(shares, [0.1, 0.9], atol=4 * (0.09 / ESS) ** 0.5)
    assert inferred.predict([6.0]) == pytest.approx(law.mean(), abs=4 * (variance * leverage / ESS) ** 0.5)
    assert isinstance(inferred.predict(6), float) and isinstance(inferred.predict(torch.ones(3)), torch.Tensor)


def test_the_result_goes_on_to_the_rest_of_the_library(inferred, tmp_path):
    assert isinstance(inferred, tc.Posterior)
    assert tc.predictive.predictive_draws(inferred.problem, inferred).shape[1] == len(X)
    inferred.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(tc.CurveFit.load(tmp_path / "fit.nc")["b"], inferred["b"])
    figure = inferred.plot()
    figure.savefig(tmp_path / "fit.png")
    assert (figure.axes[1].get_xlabel(), figure.axes[0].get_ylabel()) == ("cost in $", "$ earned")


def test_a_numpy_function_agrees_with_curve_fit():
    def decay(t, height, tau):
        return height * np.exp(-t / tau)

    y = decay(X, 10, 1.5) + 0.02 * NOISE
    fit = quickly(decay, X, y, 0.02, {"height": (0, 100), "tau": stats.lognorm(2)})
    best, covariance = optimize.curve_fit(decay, X, y, sigma=np.full(20, 0.02), absolute_sigma=True)
    sd = np.sqrt(covariance.diagonal())
    assert fit.converged and abs((fit.samples.mean(0) - best) / sd).max() < 4 / ESS**0.5
    np.testing.assert_allclose(fit.samples.std(0), sd, rtol=4 / (2 * ESS) ** 0.5)
    np.testing.assert_allclose(fit.predict([5.0, 6.0]), decay(np.array([5, 6]), *best), rtol=0.003)


def test_masked_points_are_left_out_whatever_lies_under_them():
    y = np.ma.masked_invalid(np.where(X < 0.3, np.nan, Y))
    x = np.ma.masked_greater(np.where(X > 3.9, 1e9, X), 100)
    errors = np.ma.masked_less(np.where(np.arange(20) == 7, -1, 0.3), 0)
    kept = ~(y.mask | x.mask | errors.mask)
    fit = quickly(line, x, y, errors, WIDE)
    assert_is_least_squares(fit, np.vander(X, 2, True)[kept], Y[kept], 0.09 * np.eye(kept.sum()))
    assert "4 masked point(s)" in fit.summary()


def test_several_variables_and_a_covariance_matrix():
    design = np.c_[X, np.cos(X)]
    covariance = 0.09 * 0.7 ** abs(np.arange(20) - np.arange(20)[:, None])
    y = design @ [1, 2] + np.linalg.cholesky(covariance) @ NOISE
    fit = quickly(lambda x, a, b: a * x[0] + b * x[1], tuple(design.T), y, covariance, WIDE)
    assert_is_least_squares(fit, design, y, covariance)
    assert fit.predict(([1, 0, 2], [0, 1, 2])) == pytest.approx(fit.samples.mean(0) @ [[1, 0, 2], [0, 1, 2]], abs=0.05)


def with_defaults(x, a, scale=2.0, *, b, shift):
    return a + b * x * scale / 2 + shift


def branching(x, a, b):
    return a + b * x if b > -1e3 else 0 * x


SAME_LINE = {
    "defaults and keywords": (with_defaults, X, WIDE | {"shift": 0.0}),
    "*args": (lambda x, *p: p[0] + p[1] * x, X, WIDE),
    "columns": (lambda x, a, b: a + b * x["t"], pd.DataFrame({"t": X, "sample": "a"}), WIDE),
    "math": (lambda x, a, b: math.fsum([a]) + b * x, list(X), WIDE),
    "if": (branching, X, WIDE),
    "torch": (lambda x, a, b: torch.add(a, b * x), X, WIDE),
    "torch with if": (lambda x, a, b: torch.add(a, b * x) if b > -1e3 else 0 * x, torch.tensor(X), WIDE),
    "NumPy's std": (lambda x, a, b: a + b * x * x.std() / np.std(X), X, WIDE),
    "in place": (lambda x, a, b: np.add(np.multiply(x, b, out=x), a, out=x), X, WIDE),
}


@pytest.mark.parametrize("name", SAME_LINE)
def test_ways_to_write_a_function_give_one_density(name, monkeypatch):
    def stop(problem, **options):
        raise StopIteration(problem)

    monkeypatch.setattr(tc.fitting.call, "sample", stop)
    fn, x, priors = SAME_LINE[name]
    with pytest.raises(StopIteration) as stopped:
        tc.fit(fn, x, Y, 0.3, priors)
    rows = np.random.default_rng(0).normal(size=(7, 2))
    expected = stats.norm.logpdf(Y, rows @ np.vander(X, 2, True).T, 0.3).sum(1)
    np.testing.assert_allclose(stopped.value.value.log_likelihood(rows), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a: np.exp(a * x) / np.exp(a * x).sum(),
        lambda x, a: np.cumsum(a * x),
        lambda x, a: 0 * a * x if np.any(a > 5) else a * x,
    ],
)
def test_a_function_that_mixes_its_rows_is_called_point_by_point(fn):
    model = tc.Model(Broadcasting(fn, "fn"), [tc.Parameter("a", bounds=(0, 10))])
    for rows in (np.linspace(1, 2, 9), np.array([1, 9, 1, 1, 2, 1, 1, 1, 3.0])):
        np.testing.assert_allclose(model.bind(X)(rows), [fn(X, a) for a in rows])


def test_error_bars_that_are_too_small_are_reported_and_the_remedy_works():
    with pytest.warns(tc.ConvergenceWarning, match="error bars are too small"):
        fit = quickly(line, X, Y, 0.03, WIDE)
    assert not fit.converged and '"noise": (0, largest)' in fit.summary()
    mended = quickly(line, X, Y, 0.03, WIDE | {"noise": (0, 10)})
    assert mended.converged and mended["b"].std() > 7 * fit["b"].std()


@pytest.mark.parametrize("y_err", [0.3, None])
def test_a_model_that_misses_is_reported(y_err):
    with pytest.warns(tc.ConvergenceWarning, match="model misses the data: its residuals follow a pattern"):
        quickly(line, X, Y + X**2, y_err, WIDE)


def test_a_prior_that_cuts_the_answer_off_is_named():
    fit = quickly(line, X, Y, 0.3, {"a": (-50, 50), "b": (0, 1.85)})
    assert "against a bound of b" in fit.summary()


@pytest.mark.parametrize("count", [8, 40, 1000])
def test_sound_residuals_seldom_raise_an_alarm(count):
    """Four checks at 1e-4 raise more than two in 300 with a chance of 3e-4."""
    rng = np.random.default_rng(count)
    x = rng.random(count)
    found = [Residuals(rng.normal(size=count), x, x * (1 - x), 0, i % 2 == 0).misfits("") for i in range(300)]
    assert sum(map(bool, found)) <= 2


def test_noise_that_grows_is_reported():
    """As for counts that fall from 100 to 2, which four fits in five should show."""
    t = np.arange(60.0)
    mean = 100 * np.exp(-t / 10) + 2
    samples = np.random.default_rng(0).poisson(mean, (20, 60)) - mean
    found = [Residuals(r / r.std(), t, mean, 3, has_noise=True).misfits("noise") for r in samples]
    assert sum("not the same at all points" in str(messages) for messages in found) >= 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((line, X, Y, 0.3, {"a": (0, 1)}), 'plausible for b, as in priors=."b"'),
        ((line, X, Y, 0.3, WIDE | {"c": (0, 1)}), "priors has 'c'"),
        ((line, X, Y, 0.3, WIDE | {"a": (0, np.inf)}), "finite range"),
        ((line, X, Y, 0.3, [1.0, 2.0]), "priors is a dict"),
        ((line, X, Y, 0.3, {"a": 1, "b": 2}), "nothing to fit"),
        ((line, X[1:], Y, 0.3, WIDE), "one x for each y"),
        ((line, X, Y, np.ones((2, 20)), WIDE), "y_err has shape"),
        ((line, X, np.ma.array(np.where(X > 3.9, np.nan, Y), mask=X < 1), 0.3, WIDE), "index 19"),
        ((line, X[:2], Y[:2], None, WIDE), "Give y_err"),
        ((lambda x, a, b: a + b * x + c, X, Y, 0.3, WIDE), "NameError"),  # noqa: F821
        ((line, X, 1 + 2 * X, None, WIDE), "fits the data exactly"),
        ((tc.Model(lambda x, a: a * x, [tc.Parameter("a", stats.norm())]), X, Y), "has its own priors"),
        ((X, Y, line), "real numbers"),
        ((line, X, Y, X, WIDE), "y_err is not positive"),
        ((lambda x, a, b: a + b * x + 1j * x, X, Y, 0.3, WIDE), "complex"),
        ((lambda x, a, b: a + b * x.cumsum(), np.ma.masked_less(X, 1), Y, 0.3, WIDE), "Mask y alone"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(tc.InputError, match=message):
        tc.fit(*arguments)


def test_a_problem_takes_bare_comparisons():
    model = tc.Model(line, [tc.Parameter(name, stats.norm()) for name in "ab"])
    first, second = (tc.Comparison(tc.Dataset(X, y, 0.3), model) for y in (Y, -Y))
    expected = stats.norm.logpdf([Y, -Y], line(X, 1, 2), 0.3).sum(1)
    assert tc.Problem(first).log_likelihood([1, 2]) == pytest.approx(expected[0])
    assert tc.Problem([first, tc.Constraint(second)]).log_likelihood([1, 2]) == pytest.approx(expected.sum())
    for twice in ([first, first], [first, tc.Constraint([first, second])]):
        with pytest.raises(tc.InputError, match="twice"):
            tc.Problem(twice)


@pytest.mark.parametrize(("seconds", "is_slow"), [(0, False), (0.002, True)])
def test_the_wait_is_foretold_only_for_a_slow_function(seconds, is_slow, capsys):
    def growth(x, a):
        time.sleep(seconds)
        return math.exp(a) * x if seconds else np.exp(a) * x

    with pytest.warns(tc.ConvergenceWarning):
        tc.fit(growth, X, Y, 0.3, {"a": (0, 1)}, seed=0, max_evaluations=300)
    assert ("Expect about" in capsys.readouterr().err) == is_slow


def from_the_first(t, height, rate):
    return height * np.exp(-rate * (t - t[0]))


def solved(t, height, rate):
    return integrate.odeint(lambda y, t: -rate * y, height, t)[:, 0]


def in_torch(t, height, rate):
    return height * torch.exp(-rate * (t - t[0]))


@pytest.mark.parametrize("fn", [from_the_first, in_torch, pytest.param(solved, marks=pytest.mark.slow)])
def test_a_function_that_starts_at_its_first_x_keeps_that_start(fn):
    y = np.ma.array(10 * np.exp(-0.3 * X) + 0.02 * NOISE, mask=X < 0.3)
    fit = quickly(fn, X, y, 0.02, {"height": (5, 15), "rate": (0.01, 1)})
    assert abs(fit["height"].mean() - 10) < 4 * fit["height"].std() < 0.1
    np.testing.assert_allclose(fit.predict([6.0, 2.5]), 10 * np.exp(-0.3 * np.array([6, 2.5])), rtol=0.02)
    with pytest.raises(tc.InputError, match="would change the fitted curve"):
        fit.predict([-1.0])


def test_a_function_that_sums_over_x_is_predicted_at_the_data_alone():
    fit = quickly(lambda x, a: a * x / x.sum(), X, 80 * X / X.sum() + 0.1 * NOISE, 0.1, {"a": (0, 100)})
    assert fit.predict(X[15]) == pytest.approx(fit["a"].mean() * X[15] / X.sum(), rel=1e-3)
    with pytest.raises(tc.InputError, match="would change the fitted curve"):
        fit.predict([0.5])
    assert fit.plot().axes[0].lines[0].get_xdata().size == len(X)


@pytest.mark.parametrize("y_err", [0.3, None])
def test_a_wild_point_is_named(y_err):
    with pytest.warns(tc.ConvergenceWarning, match="1 point.s. lie far from the rest, at x = 4."):
        quickly(line, X, Y + 10 * (X == 4), y_err, WIDE)


def test_separate_solutions_and_error_bars_that_are_too_large_are_noted(inferred):
    fit = quickly(lambda x, a, b: a + b**2 * x, X, Y, 1.5, {"a": (-5, 5), "b": (-5, 5)})
    assert fit.converged and not inferred.notes
    assert "means and sds of b say little" in fit.summary() and "scatter less than y_err says" in fit.summary()


def test_the_summary_keeps_its_digits_far_from_zero():
    draws = 4.29e14 + np.random.default_rng(0).normal(size=(4, 1000, 2))
    found = tc.Posterior(draws, {"f": (2,)}, np.zeros((4, 1000), bool), "hmc", 0, 0, []).statistics
    np.testing.assert_allclose(found["mean"] - 4.29e14, (draws - 4.29e14).mean((0, 1)), atol=0.07)
    np.testing.assert_allclose(found["sd"], 1, rtol=0.05)


def test_the_noise_of_very_precise_data_is_found():
    y = 1 + 2 * X + 1e-7 * NOISE
    fit = quickly(line, X, y, priors=WIDE)
    residuals = y - np.polyval(np.polyfit(X, y, 1), X)
    exact = stats.t(len(X) - 2, np.polyfit(X, y, 1)[0], np.linalg.norm(residuals) / np.sqrt(18 * 20 * X.var()))
    assert fit.converged and stats.kstest(fit["b"], exact.cdf).statistic < 1.95 / ESS**0.5


def test_a_model_with_an_if_can_be_called_on_its_own():
    model = tc.Model(lambda x, a: a * x if a > 0 else 0 * x, [tc.Parameter("a", stats.norm())])
    np.testing.assert_array_equal(model([1.0, 2.0], np.array([3.0, -1.0])), [[3, 6], [0, 0]])
