import numpy as np
import pyro
import pytest
import reference
import torch
from pyro.infer.mcmc import MCMC
from scipy import stats
from simple import X, Y, comparison, exact, normal, problem

import torchcal as tc


def assert_moments(posterior, mean, sd):
    """Within five standard errors, taking the effective size of the tails for the widths."""
    assert posterior.converged
    size = min(posterior.ess, posterior.statistics["ess_tail"].min())
    assert np.abs((posterior.samples.mean(0) - mean) / sd).max() < 5 / size**0.5
    assert np.abs(posterior.samples.std(0) / sd - 1).max() < 5 / size**0.5


@pytest.mark.parametrize(("method", "ess"), [("hmc", 4000), ("tempered", 4000), ("nuts", 300)])
def test_a_line_and_untouched_global_state(method, ess):
    p, (mean, covariance, log_z) = problem(), exact()
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), [q.raw.item() for q in p.params]
    posterior = tc.sample(p, method, seed=0, ess=ess)
    assert posterior.ess >= ess
    assert_moments(posterior, mean, np.diag(covariance) ** 0.5)
    if method == "tempered":
        assert abs(posterior.log_z - log_z) < 4 * posterior.log_z_err <= 0.2
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == [q.raw.item() for q in p.params]
    assert torch.get_default_dtype() == torch.float32
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("method", ["hmc", "tempered"])
def test_the_seed_repeats_a_run(method):
    first = tc.sample(problem(), method, ess=500)
    np.testing.assert_array_equal(first.samples, tc.sample(problem(), method, first.seed, ess=500).samples)


@pytest.mark.parametrize("method", ["hmc", "tempered"])
def test_mass_against_a_bound_in_awkward_units(method):
    # The data want a slope of 2 ± 0.037, in units of 1e-9; the bound cuts that nearly in half.
    slope = tc.Parameter("slope", bounds=(2e-9, 1e-5))
    p = problem(comparison(y=2 * X, y_err=0.2, model=tc.Model(lambda x, m: 1e9 * m * x, [slope])))
    half = stats.halfnorm(2e-9, 0.2e-9 / np.linalg.norm(X))
    assert_moments(tc.sample(p, method, seed=0, ess=2000), half.mean(), half.std())


def test_a_likelihood_that_is_zero_over_part_of_the_prior():
    p = problem(comparison(y=Y, y_err=1.0, model=tc.Model(lambda x, a: a.sqrt() * x, [normal("a")])))
    a = np.linspace(0, 15, 30001)
    density = stats.norm(0, 5).pdf(a) * stats.norm(np.sqrt(a)[:, None] * X).pdf(Y).prod(1)
    mean = np.average(a, weights=density)
    posterior = tc.sample(p, "tempered", seed=0, ess=2000)
    assert_moments(posterior, mean, np.average((a - mean) ** 2, weights=density) ** 0.5)
    assert abs(posterior.log_z - np.log(np.trapezoid(density, a))) < 4 * posterior.log_z_err


def test_chains_in_separate_modes_are_loud():
    p = problem(comparison(model=tc.Model(lambda x, a: a**2 * x, [normal("a")])))
    with pytest.warns(tc.ConvergenceWarning, match="disagree about a"):
        posterior = tc.sample(p, "hmc", seed=0, ess=500)
    assert not posterior.converged
    assert "NOT CONVERGED" in posterior.summary()


@pytest.mark.parametrize("method", ["hmc", "tempered"])
def test_too_small_a_budget_is_loud(method):
    with pytest.warns(tc.ConvergenceWarning):
        assert not tc.sample(problem(), method, seed=0, ess=50_000, max_evaluations=500).converged


@pytest.mark.parametrize("method", ["hmc", "tempered"])
def test_a_likelihood_that_is_zero_everywhere_is_named(method):
    p = problem(comparison(model=tc.Model(lambda x, a: -(a**2) * x, [normal("a")]), space=tc.transforms.log))
    with pytest.raises(tc.InputError, match="outside the comparison's space"):
        tc.sample(p, method, seed=0)


def test_the_kernel_runs_under_pyros_mcmc():
    mcmc = MCMC(tc.BatchedHMC(problem(), chains=16, seed=0), num_samples=100, warmup_steps=0, disable_progbar=True)
    mcmc.run()
    theta, (mean, covariance, _) = mcmc.get_samples()["theta"].numpy(), exact()
    assert theta.shape == (100, 16, 2)
    chain_means = theta.mean(0)
    assert (np.abs(chain_means.mean(0) - mean) < 6 * chain_means.std(0, ddof=1) / 4).all()
    assert (chain_means.std(0) < np.diag(covariance) ** 0.5 / 2).all()


def test_the_kernel_follows_a_model_that_changes_between_runs():
    shift = torch.zeros((), dtype=torch.float64)
    model = tc.Model(lambda x, level: level + shift + 0 * x, [tc.Parameter("level", bounds=(-9, 9))])
    kernel = tc.BatchedHMC(problem(tc.Comparison(tc.Dataset([0], [0], 1), model)), chains=16, seed=0)
    mcmc = MCMC(kernel, num_samples=50, warmup_steps=10, disable_progbar=True)
    mcmc.run()
    shift += 2
    mcmc.run()
    assert abs(mcmc.get_samples()["theta"].mean() + 2) < 4.5 / 400**0.5  # with half of the draws effective


@pytest.mark.parametrize("method", ["hmc", "tempered"])
def test_lead(method):
    p, answer = reference.lead()
    posterior = tc.sample(p, method, seed=0)
    mean, sd = np.array([[entry["mean"], entry["sd"]] for entry in answer["parameters"].values()]).T
    assert posterior.converged
    assert np.abs((posterior.samples.mean(0) - mean) / sd).max() < 0.1
    assert np.abs(posterior.samples.std(0) / sd - 1).max() < 0.1
    if method == "tempered":
        assert posterior.log_z - 31 * np.log(1000) == pytest.approx(answer["log_z"], abs=0.2)
