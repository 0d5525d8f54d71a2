"""Tests of terms, the checks for misfit, derivatives, bands and draws."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal.smoothing import GAM

RNG = np.random.default_rng(0)
D = pd.DataFrame({"x": RNG.random(300), "z": RNG.random(300), "f": RNG.choice(list("abc"), 300)})
D["y"] = np.sin(5 * D.x) * (1 + D.z) + 0.3 * RNG.normal(size=300)


def test_a_linear_model_has_the_classical_statistics():
    gam = GAM("y ~ f").fit(D)
    test = stats.f_oneway(*(group.y for _, group in D.groupby("f")))
    assert gam.term_tests().p_value["f"] == pytest.approx(test.pvalue)
    residuals = D.y - D.groupby("f").y.transform("mean")
    assert gam.deviance_explained == pytest.approx(1 - residuals.var() / D.y.var())
    sd = np.sqrt(residuals @ residuals / 297)
    assert gam.aic == pytest.approx(2 * 4 - 2 * stats.norm.logpdf(residuals, scale=sd).sum())
    assert f"{test.pvalue:.5g}" in gam.summary()


def test_a_poisson_deviance_is_about_the_offset():
    y = np.random.default_rng(1).poisson(np.exp(1 + D.x + D.z))
    gam = GAM("y ~ x + offset(z)", "poisson").fit(D.assign(y=y))
    saturated, fitted, null = (
        stats.poisson.logpmf(y, mean).sum() for mean in (y, gam.predict(D), np.exp(D.z) * y.sum() / np.exp(D.z).sum())
    )
    assert gam.deviance_explained == pytest.approx((fitted - null) / (saturated - null), rel=1e-4)


@pytest.mark.parametrize("studies", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_p_values_are_uniform_under_a_true_null(studies):
    def study(rng):
        frame = D[:100].assign(g=np.arange(100) % 12, y=rng.normal(size=100))
        return GAM("y ~ s(x, k=6) + re(g)").fit(frame).term_tests().p_value

    for p_values in np.transpose([study(np.random.default_rng(seed)) for seed in range(studies)]):
        assert stats.kstest(p_values, "uniform").pvalue > 0.001


def test_overdispersed_counts_are_a_misfit_and_widen_the_intervals():
    rng = np.random.default_rng(1)
    frame = D.assign(y=6 * rng.poisson(np.exp(2 + D.x) / 6))
    with pytest.warns(tc.ConvergenceWarning, match="overdispersed.*negative_binomial"):
        gam = GAM("y ~ x", "poisson").fit(frame)
    assert not gam.converged and "MISFIT" in gam.summary()
    widths = [np.ptp(gam.interval(D[:1], link=True, unconditional=each)) for each in (True, False)]
    assert (widths[0] / widths[1]) ** 2 == pytest.approx(6, rel=4 * np.sqrt(2.5 / 300))
    with pytest.warns(tc.ConvergenceWarning, match="overdispersed"):
        GAM("cbind(y, 20 - y) ~ x", "binomial").fit(D.assign(y=rng.binomial(20, rng.beta(4, 4, 300))))


def test_rare_events_repeated_rows_and_uneven_noise_are_no_misfit():
    rng = np.random.default_rng(1)
    assert GAM("y ~ s(x)", "poisson").fit(D.assign(y=rng.poisson(np.exp(7 * D.x - 6)))).converged
    assert GAM("y ~ s(x)", "poisson").fit(D.assign(y=rng.poisson(5, 300)), np.full(300, 1.5)).converged
    assert GAM("y ~ s(x)").fit(D.assign(y=rng.normal(0, np.exp(5 * D.x)))).converged


@pytest.mark.parametrize(("small", "large"), [("s(x)", "s(x, k=30)"), ("te(x, z)", "te(x, z, k=(25, 3))")])
def test_a_basis_that_is_too_small_is_a_misfit(small, large):
    frame = D.assign(y=np.sin(30 * D.x) + 0.3 * np.random.default_rng(1).normal(size=300))
    with pytest.warns(tc.ConvergenceWarning, match="too small"):
        assert not GAM(f"y ~ {small}").fit(frame).converged
    assert GAM(f"y ~ {large}").fit(frame).converged


@pytest.fixture(scope="module")
def gam():
    return GAM("y ~ te(x, sqrt(z), k=6)").fit(D)


@pytest.mark.parametrize("column", ["x", "z"])
def test_derivatives_and_their_errors_are_those_of_differences(gam, column):
    term, h = "te(x, sqrt(z), k=6)", 1e-4
    rows = pd.concat([D[:1].assign(**{column: D[column][0] + step}) for step in (-h, 0, h)])
    draws = gam.sample(rows, 4000, seed=0, observation=False)
    for order, stencil in [(1, np.array([-0.5, 0, 0.5]) / h), (2, np.array([1, -2, 1]) / h**2)]:
        value, error = gam.derivative(term, D[:1], column, order)
        assert_allclose(value, gam.predict(rows) @ stencil, rtol=1e-4, atol=1e-5)
        assert_allclose(error, (draws @ stencil).std(), rtol=4 / np.sqrt(2 * 4000))
    with pytest.raises(tc.InputError, match="column="):
        gam.derivative(term, D)


def test_a_band_holds_its_share_of_whole_curves(gam):
    grid = {"x": np.linspace(0, 1, 60), "z": 0.5}
    lower, upper = gam.band(grid, 0.9)
    draws = gam.sample(grid, 4000, seed=1, observation=False)
    assert ((lower < draws) & (draws < upper)).all(1).mean() == pytest.approx(0.9, abs=4 * np.sqrt(0.09 / 2800))


def test_the_band_of_a_line_is_scheffes():
    gam = GAM("y ~ x").fit(D[:20])
    grid = {"x": np.tan(np.linspace(-1.55, 1.55, 200)) / 3 + 0.5}
    ratio = np.ptp(gam.band(grid), axis=0) / np.ptp(gam.interval(grid), axis=0)
    assert_allclose(ratio, np.sqrt(2 * stats.f.ppf(0.95, 2, 18)) / stats.t.ppf(0.975, 18), rtol=0.025)


def test_draws_of_the_coefficients_have_their_covariance():
    frame = D.assign(g=np.arange(300) % 50).eval("y = y + g % 3")
    gam = GAM("y ~ s(x, k=6) + re(g)").fit(frame)
    covariance = gam.result.covariance(unconditional=True).dense()
    sd = np.sqrt(covariance.diagonal())
    draws = gam.sample_coefficients(5000, seed=0)
    assert_allclose((np.cov(draws.T) - covariance) / np.outer(sd, sd), 0, atol=5 * np.sqrt(2 / 5000))
    assert_allclose((draws.mean(0) - gam.result.coef) / sd, 0, atol=5 / np.sqrt(5000))
