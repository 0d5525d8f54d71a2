import numpy as np
import pytest
import simple
import torch
from scipy import stats
from simple import normal

import torchcal as tc
from torchcal.inference.approximate.importance import pareto_k


def observed(fn, params, y, y_err):
    return tc.Problem([tc.Constraint(tc.Comparison(tc.Dataset(np.arange(len(y)), y, y_err), tc.Model(fn, params)))])


def assert_moments(posterior, mean, sd, log_z):
    assert posterior.converged
    assert (np.abs(posterior.statistics["mean"] - mean) < 4 * sd / posterior.ess**0.5).all()
    squares = (posterior.samples - mean) ** 2
    assert (np.abs(squares.mean(0) - sd**2) < 4 * squares.std(0) / posterior.ess**0.5).all()
    assert abs(posterior.log_z - log_z) < 4 * posterior.log_z_err


def by_quadrature(log_density, *axes):
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
    density = np.exp(log_density(*grid.T))
    mean = np.average(grid, 0, density)
    volume = np.prod([axis[1] - axis[0] for axis in axes])
    return mean, np.average((grid - mean) ** 2, 0, density) ** 0.5, np.log(density.sum() * volume)


@pytest.mark.parametrize("method", ["laplace", "svi"])
def test_a_gaussian_posterior_and_its_evidence(method):
    state, (mean, cov, log_z) = torch.get_rng_state(), simple.exact()
    assert_moments(tc.sample(simple.problem(), method, seed=0), mean, np.diag(cov) ** 0.5, log_z)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("method", "guide"), [("laplace", None), ("svi", "flow")])
def test_a_peak_on_a_bound(method, guide):
    problem = observed(lambda x, a: a, [tc.Parameter("a", bounds=(0, 1e-8))], [0.0], 1e-9)
    exact = stats.halfnorm(scale=1e-9)
    assert_moments(tc.sample(problem, method, seed=0, guide=guide), exact.mean(), exact.std(), np.log(0.5e8))


def test_a_flow_follows_a_banana_that_laplace_cannot():
    problem = observed(lambda x, a, b: b - a**2, [normal("a", sd=1), normal("b", sd=2)], [0.0], 0.2)
    with pytest.warns(tc.ConvergenceWarning, match="Pareto k"):
        assert not tc.sample(problem, "laplace", seed=0).converged
    exact = by_quadrature(
        lambda a, b: stats.norm.logpdf(a) + stats.norm.logpdf(b, 0, 2) + stats.norm.logpdf(b - a**2, 0, 0.2),
        np.linspace(-4, 4, 400),
        np.linspace(-2, 12, 400),
    )
    assert_moments(tc.sample(problem, "svi", seed=0, ess=2000, guide="flow"), *exact)


@pytest.mark.parametrize("method", ["laplace", "svi"])
def test_a_missed_mode_is_reported(method):
    with pytest.warns(tc.ConvergenceWarning, match="misses another mode"):
        assert not tc.sample(observed(lambda x, a: a**2, [normal("a")], [4.0], 0.1), method, seed=0).converged


@pytest.mark.parametrize("method", ["laplace", "svi"])
def test_a_black_box_is_refused(method):
    with pytest.raises(tc.InputError, match="has no gradient"):
        tc.sample(observed(tc.BlackBox(lambda x, a: np.exp(a) + x), [normal("a")], [1.0], 0.1), method)


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k_is_the_shape_of_the_upper_tail(k):
    weights = stats.genpareto(k).rvs(100_000, random_state=0)
    assert pareto_k(weights) == pytest.approx(k, abs=4 * (1 + k) / (3 * len(weights) ** 0.5) ** 0.5)


@pytest.mark.parametrize(("method", "message"), [("svi", "not one of full-rank, flow"), ("hmc", "belongs to")])
def test_a_wrong_guide_is_named(method, message):
    with pytest.raises(tc.InputError, match=message):
        tc.sample(simple.problem(), method, guide="normal")
