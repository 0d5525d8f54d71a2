"""The learned chart as a comparison's space, against densities written out with SciPy."""

import copy
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

X = np.linspace(1, 8, 9)
Y = 2 * X * np.exp(0.2 * np.random.default_rng(0).normal(size=9))
STEPS = np.array([-0.6, 0.3, -0.8, -0.2])
THETA = np.r_[2.1, STEPS, np.log(0.7)]


def parts(y=Y, y_err=0.4):
    chart, noise = tf.Learned(Y), T.noise(tc.Parameter("log_noise", stats.norm()))
    model = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(2, 1))])
    return chart, tc.Comparison(tc.Dataset(X, y, y_err), model, space=chart), noise


def correlated(**options):
    chart, comparison, noise = parts(**options)
    terms = [noise, T.normalization(magnitude=0.1), T.offset(magnitude=0.3)]
    return chart, tc.Constraint([comparison], terms)


def written_out(chart, y=Y):
    """g(y), g(ym), the covariance and log g′(y), with slopes by differences."""
    ym = 2.1 * X
    at_y, at_ym = ((chart(v + 1e-5, STEPS) - chart(v - 1e-5, STEPS)) / 2e-5 for v in (y, ym))
    cov = np.diag(0.49 + (0.4 * at_ym) ** 2) + np.outer(at_ym, at_ym) * (0.01 * np.outer(ym, ym) + 0.09)
    return chart(y, STEPS), chart(ym, STEPS), cov, np.log(at_y)


def marginal(chart, keep):
    z, mean, cov, jacobian = written_out(chart)
    return stats.multivariate_normal(mean[keep], cov[keep][:, keep]).logpdf(z[keep]) + jacobian[keep].sum()


def test_the_jacobian_is_in_the_likelihood_under_masks_complements_and_weights():
    chart, constraint = correlated()
    everything, keep = X > 0, X < 5
    problem = tc.Problem([constraint])
    assert problem.log_jacobian() == 0
    assert_allclose(problem.predict(THETA)[0], 2.1 * X)
    whole, fitted = marginal(chart, everything), constraint.masked([keep])
    for case, expected in [
        (constraint, whole),
        (replace(constraint, weight=0.3), 0.3 * whole),
        (fitted, marginal(chart, keep)),
        (fitted.complement(), whole - marginal(chart, keep)),
    ]:
        assert_allclose(tc.Problem([case]).log_likelihood(THETA), expected, rtol=1e-7)
    others = [marginal(chart, keep) for keep in ~np.eye(9, dtype=bool)]
    assert_allclose(problem.pointwise_log_likelihood(THETA), whole - np.array(others), rtol=1e-6)
    z, mean, cov, _ = written_out(chart)
    assert_allclose(problem.chi2(THETA), (z - mean) @ np.linalg.solve(cov, z - mean), rtol=1e-7)


def test_with_reported_errors_it_is_still_a_density_of_y():
    grid = np.linspace(-30, 60, 3001)
    _, comparison, noise = parts()
    data = tc.Dataset(np.full(len(grid), 4.0), grid, 2.0)
    problem = tc.Problem([tc.Constraint([replace(comparison, data=data)], [noise])])
    assert_allclose(integrate.simpson(np.exp(problem.pointwise_log_likelihood(THETA)), x=grid), 1, atol=1e-6)


def test_no_steps_is_the_identity():
    _, constraint = correlated()
    plain = replace(constraint, comparisons=[replace(constraint.comparisons[0], learned=None)])
    expected = tc.Problem([plain]).log_likelihood(THETA[[0, -1]])
    assert_allclose(tc.Problem([constraint]).log_likelihood(THETA * [1, 0, 0, 0, 0, 1]), expected, rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_units_and_origin_do_not_matter(unit):
    expected = tf.Learned(Y)(X, STEPS)
    assert_allclose(tf.Learned(unit * (Y + 50))(unit * (X + 50), STEPS) / unit - 50, expected, atol=1e-9)


def test_draws_are_physical_and_conditional():
    chart, constraint = correlated()
    keep, n = X < 5, 4000
    problem = tc.Problem([constraint.masked([keep]).complement()])
    draws = chart(tc.predictive.predictive_draws(problem, THETA, n_rep=n, seed=0), STEPS)
    z, mean, cov, _ = written_out(chart)
    gain = np.linalg.solve(cov[keep][:, keep], cov[keep][:, ~keep]).T
    root = np.linalg.cholesky(cov[~keep][:, ~keep] - gain @ cov[keep][:, ~keep])
    white = np.linalg.solve(root, (draws - mean[~keep] - gain @ (z - mean)[keep]).T)
    assert abs(white.mean(1)).max() < 4.5 / n**0.5
    assert abs(np.cov(white) - np.eye(len(white))).max() < 4.5 * (2 / n) ** 0.5


def test_limits_have_no_jacobian():
    chart, comparison, noise = parts(y_err=None)
    upper = X < 3
    problem = tc.Problem([tc.Constraint([comparison], [noise], tc.Censored(upper=upper))])
    z, mean, _, jacobian = written_out(chart)
    expected = np.where(upper, stats.norm(mean, 0.7).logcdf(z), stats.norm(mean, 0.7).logpdf(z) + jacobian)
    assert_allclose(problem.pointwise_log_likelihood(THETA), expected, rtol=1e-7)
    assert_allclose(problem.log_likelihood(THETA), expected.sum(), rtol=1e-7)


def test_beside_fixed_spaces_and_a_shared_chart():
    chart, constraint = correlated()
    (comparison,) = constraint.comparisons
    logged = tc.Comparison(tc.Dataset(X, Y, 0.2 * Y), comparison.model, tf.log)
    mixed = tc.Constraint([replace(logged), replace(comparison)], [])
    problem = tc.Problem([tc.Constraint([logged]), constraint, mixed])
    in_log = stats.norm(np.log(2.1 * X), 0.2).logpdf(np.log(Y)).sum()
    z, mean, _, jacobian = written_out(chart)
    alone = (stats.norm(mean, 0.4 * chart.derivative(2.1 * X, STEPS)).logpdf(z) + jacobian).sum()
    assert_allclose(problem.log_likelihood(THETA), 2 * in_log + alone + marginal(chart, X > 0), rtol=1e-7)


def test_gradients_copies_and_bad_rows():
    problem = tc.Problem([correlated()[1]])
    theta = torch.tensor(np.stack([THETA, THETA + 0.1]), requires_grad=True)
    assert torch.autograd.gradcheck(problem.log_likelihood, theta)
    expected = problem.log_likelihood(THETA)
    assert_allclose(copy.deepcopy(problem).float().log_likelihood(THETA), expected, rtol=1e-4)
    assert_allclose(problem.log_likelihood([THETA, THETA * np.nan, THETA * 1e4]), [expected, -np.inf, -np.inf])


def test_pyro_scores_and_draws_the_physical_data():
    chart, constraint = correlated()
    problem = tc.Problem([constraint])
    given = {"m": 2.1, "chart": STEPS, "log_noise": THETA[-1]}
    for size in (None, 1):
        trace = pyro.poutine.trace(problem.pyro_model).get_trace(given, subsample_size=size)
        assert_allclose(trace.nodes["y"]["value"], Y)
        assert_allclose(trace.log_prob_sum(), marginal(chart, X > 0), rtol=1e-7)
    z, mean, cov, jacobian = written_out(chart, Y + 1)
    other = pyro.poutine.trace(problem.pyro_model).get_trace(given, y=Y + 1).log_prob_sum()
    assert_allclose(other, stats.multivariate_normal(mean, cov).logpdf(z) + jacobian.sum(), rtol=1e-7)


def test_a_fixed_copy_is_an_ordinary_space():
    chart, comparison, noise = parts(y_err=None)
    fixed = tc.Problem([tc.Constraint([tc.Comparison(comparison.data, comparison.model, chart.at(STEPS))], [noise])])
    expected = tc.Problem([tc.Constraint([comparison], [noise])]).log_likelihood(THETA)
    assert_allclose(fixed.log_likelihood(THETA[[0, -1]]) + fixed.log_jacobian(), expected)
    assert_allclose(chart.at(STEPS).inverse(chart(X, STEPS)), X)


def test_what_has_no_meaning_in_a_learned_space_is_refused():
    _, constraint = correlated()
    (comparison,) = constraint.comparisons
    counts = replace(comparison, data=tc.Dataset(X, Y.round()))
    for attempt in [
        lambda: tc.projected(constraint, np.eye(9)),
        lambda: tc.Problem([tc.Constraint([counts], likelihood=tc.Poisson())]),
        lambda: tc.Problem([tc.Constraint([comparison], likelihood=tc.Chi2())]),
        lambda: replace(comparison, space=tf.log),
    ]:
        with pytest.raises(tc.InputError, match="learned"):
            attempt()


def test_the_covariance_and_the_residuals_are_those_of_the_space():
    chart, constraint = correlated()
    problem = tc.Problem([constraint])
    z, mean, cov, _ = written_out(chart)
    assert_allclose(problem.covariance(THETA), cov, rtol=1e-7)
    precision = np.linalg.inv(cov)
    expected = precision @ (z - mean) / np.sqrt(precision.diagonal())
    assert_allclose(tc.diagnostics.left_out_residuals(problem, THETA), expected, rtol=1e-6)


def test_outlier_probabilities():
    chart, comparison, noise = parts(y_err=None)
    problem = tc.Problem([tc.Constraint([comparison], [noise], tc.Mixture(0.1, 5.0))])
    residual = chart(Y, STEPS) - chart(2.1 * X, STEPS)
    good, bad = 0.9 * stats.norm(0, 0.7).pdf(residual), 0.1 * stats.norm(0, 3.5).pdf(residual)
    assert_allclose(tc.diagnostics.outlier_probability(problem, THETA[None]), bad / (good + bad))


def test_the_information_is_the_mean_square_of_the_score_of_the_physical_density():
    chart, comparison, noise = parts(y_err=None)
    problem = tc.Problem([tc.Constraint([comparison], [noise])])

    def log_density(y, theta):
        steps = theta[1:-1]
        about = stats.norm(chart(theta[0] * X, steps), np.exp(theta[-1]))
        return about.logpdf(chart(y, steps)) + np.log(chart.derivative(y, steps))

    # The points are independent, so each one's expectation is an integral over its normal score.
    u = np.linspace(-8, 8, 1601)
    weights = stats.norm.pdf(u) * (u[1] - u[0])
    y = chart.inverse(chart(2.1 * X, STEPS) + 0.7 * u[:, None], STEPS)
    scores = np.stack([log_density(y, THETA + h) - log_density(y, THETA - h) for h in 1e-6 * np.eye(6)]) / 2e-6
    expected = np.einsum("iun,jun,u->ij", scores, scores, weights)
    fourth = np.einsum("iun,u->i", scores**4, weights) + 3 * expected.diagonal() ** 2
    error = np.sqrt(np.sqrt(np.outer(fourth, fourth)) / 4000)  # bounds the sd of a mean of 4000 products
    assert (abs(tc.diagnostics.fisher_information(problem, THETA).matrix - expected) < 4 * error).all()


def test_draws_on_a_grid_are_conditioned_in_the_space_and_come_back_physical():
    chart, constraint = correlated()
    problem, new, count = tc.Problem([constraint]), np.array([2.5, 6.0]), 4000
    assert_allclose(tc.predictive.grid_draws(problem, THETA, new, terms=[])[0], 2.1 * new)
    z, mean, cov, _ = written_out(chart)
    offset = constraint.terms[2]
    old, fresh = (0.3 * chart.derivative(2.1 * x, STEPS) for x in (X, new))
    gain = np.linalg.solve(cov, old)
    centre, sd = chart(2.1 * new, STEPS) + fresh * (gain @ (z - mean)), fresh * np.sqrt(1 - gain @ old)
    draws = tc.predictive.grid_draws(problem, np.tile(THETA, (count, 1)), new, terms=[offset], seed=0)
    for column in ((chart(draws, STEPS) - centre) / sd).T:
        assert stats.kstest(column, "norm").pvalue > 1e-3


def test_linearised_errors_in_x_reach_the_space_by_its_slope():
    chart, comparison, _ = parts()
    problem = tc.Problem(tc.uncertain_x(comparison.data, comparison.model, 0.1, population="set", space=chart))
    expected = chart.derivative(2.1 * X, STEPS) ** 2 * (0.4**2 + (2.1 * 0.1) ** 2)
    assert_allclose(problem.covariance(THETA[:-1]), np.diag(expected))


def test_simulated_data_follow_the_likelihood():
    chart, constraint = correlated()
    problem = tc.Problem([constraint])
    _, mean, cov, _ = written_out(chart)
    sets = [tc.workflows.calibration.simulated(problem, THETA, seed).constraints[0].y.numpy() for seed in range(30)]
    white = np.linalg.solve(np.linalg.cholesky(cov), (chart(np.array(sets), STEPS) - mean).T)
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-3


def test_empirical_bayes_finds_the_scale_that_it_finds_in_the_chart_that_it_ends_on():
    _, comparison, noise = parts(y=Y + 3, y_err=None)
    scale = tc.Parameter("scale", stats.norm(0, 1))
    terms = [noise, T.systematic(scale)]
    problem = tc.Problem([tc.Constraint([comparison], terms)])
    learnt = tc.empirical_bayes(problem, [scale])
    space = comparison.learned.at(learnt.theta[problem.columns(comparison.learned.params)])
    fixed = tc.Problem([tc.Constraint([tc.Comparison(comparison.data, comparison.model, space)], terms)])
    assert_allclose(learnt["scale"], tc.empirical_bayes(fixed, [scale])["scale"], atol=0.01)


def test_it_finds_the_logarithm_when_errors_are_fractional():
    x = np.geomspace(1, 30, 600)
    y = 2 * x * np.exp(0.15 * np.random.default_rng(1).normal(size=600))
    chart, (_, comparison, noise) = tf.Learned(y), parts()
    problem = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(x, y), comparison.model, chart)], [noise])])
    mode = tc.find_map(problem)
    at = np.quantile(y, [0.2, 0.5, 0.8])
    fraction = np.exp(mode.theta[-1]) / chart.derivative(at, mode.theta[1:-1]) / at
    # About 150 points set each slope, to 1/√300; the rest is the spline's own error.
    assert mode.converged
    assert_allclose(fraction, 0.15, rtol=4 / 300**0.5)


def test_plots_work_and_new_data_keep_the_chart():
    chart, constraint = correlated()
    problem = tc.Problem([constraint])
    assert len(tc.plot.fit(problem, THETA[None]).axes) == 2
    assert replace(constraint.comparisons[0], data=tc.Dataset(X, Y + 1)).learned is chart
