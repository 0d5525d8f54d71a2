"""Fits on a device that has float32 alone."""

import every_problem
import numpy as np
import pretend_device
import pytest
import simple
import torch
from scipy import stats

import torchcal as tc
from torchcal.errors import SpeedWarning
from torchcal.problem.moving import moved

pytestmark = pytest.mark.accelerator

MEAN, COVARIANCE, LOG_Z = simple.exact()
SD = np.sqrt(COVARIANCE.diagonal())
NEED_FLOAT64 = {"ode", "row_covariance"}


@pytest.fixture(autouse=True)
def without_float64(pretend, monkeypatch):
    monkeypatch.setattr(pretend_device.hardware, "has_float64", False)


@pytest.mark.parametrize("method", ["tempered", "hmc", "laplace", "svi"])
def test_a_fit_is_right_and_leaves_the_problem_exact(method, device):
    problem = simple.problem()
    before = problem.log_posterior(MEAN), problem().item()
    posterior = tc.sample(problem, method, seed=0, ess=400, device=device, progress=False)
    assert posterior.converged
    assert (np.abs(posterior.samples.mean(0) - MEAN) < 4 * SD / 20).all()
    assert (np.abs(posterior.samples.std(0) / SD - 1) < 4 / 20).all()
    assert posterior.log_z is None or abs(posterior.log_z - LOG_Z) < 4 * posterior.log_z_err
    assert (problem.log_posterior(MEAN), problem().item()) == before


@pytest.mark.filterwarnings("ignore::torchcal.TorchcalWarning")
@pytest.mark.parametrize("name", every_problem.PROBLEMS)
def test_every_kind_of_problem_goes_there_and_back(name, device):
    problem = every_problem.PROBLEMS[name]()
    rows = problem.sample_prior(2, seed=0)
    expected = problem.log_posterior(rows)
    with moved(problem, device):
        assert problem.probes.is_cpu == (name in NEED_FLOAT64)
        if name != "sampled_emulator":  # whose covariance float32 cannot factor
            np.testing.assert_allclose(problem.log_posterior(rows), expected, rtol=0.01, atol=0.01)
    np.testing.assert_array_equal(problem.log_posterior(rows), expected)


def test_a_problem_that_needs_float64_is_fitted_on_the_cpu(device):
    with pytest.warns(SpeedWarning, match="runs on cpu") as caught:
        assert tc.sample(every_problem.ode(), seed=0, ess=100, device=device, progress=False).converged
    assert caught[0].filename == __file__


def clock(origin):
    """Times since 1970 are 128 s apart in float32. The density stays smooth, and is that of other data."""
    t = 40.0 * np.arange(30)
    y = 0.01 * t + np.random.default_rng(0).normal(0, 0.1, 30)
    model = tc.Model(lambda x, rate: rate * (x - origin), [simple.normal("rate", 0, 0.1)])
    return simple.problem(tc.Comparison(tc.Dataset(origin + t, y, 0.1), model))


def level(origin):
    """Near 2e6, float32 has steps of 0.125, and the posterior's width is 0.08."""
    model = tc.Model(lambda x, b: b + 0 * x, [tc.Parameter("b", stats.norm(origin, 1))])
    return simple.problem(simple.comparison(origin + simple.Y / 100, model=model))


@pytest.mark.parametrize(("build", "origin"), [(clock, 1.7e9), (level, 2e6)])
def test_a_density_that_is_too_coarse_says_so(build, origin, device):
    assert tc.sample(build(0), seed=0, ess=200, device=device, progress=False).converged
    with pytest.warns(tc.ConvergenceWarning, match="float32 the density is too coarse"):
        tc.sample(build(origin), seed=0, ess=200, max_evaluations=50_000, device=device, progress=False)


def test_float32_on_the_cpu_is_checked_too():
    with pytest.warns(tc.ConvergenceWarning, match="too coarse"):
        tc.sample(clock(1.7e9).to(torch.float32), "laplace", seed=0, ess=200, progress=False)
