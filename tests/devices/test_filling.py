"""Batches are sized by the kind of device, and only their chunks by its memory."""

import numpy as np
import pretend_device
import pyro
import pytest
import simple
import torch
import torch.distributed as dist

import torchcal as tc
from torchcal.devices import for_collective
from torchcal.inference.targets.of_problem import ProblemSubject
from torchcal.inference.targets.ranks import SharedTarget
from torchcal.inference.targets.sizing import filling_chains
from torchcal.inference.targets.target import Target

pytestmark = [pytest.mark.accelerator, pytest.mark.usefixtures("pretend")]

MEAN, COVARIANCE, LOG_Z = simple.exact()
SD = np.sqrt(COVARIANCE.diagonal())


def long_line(points):
    x = np.linspace(0, 1, points)
    return simple.problem(tc.Comparison(tc.Dataset(x, 2 * x + 1, 1.0), simple.line()))


def test_chains_follow_the_cost_of_a_row_and_not_the_free_memory(device, monkeypatch):
    subjects = [ProblemSubject(long_line(points).to(device)) for points in (10, 2000, 200_000)]
    assert [filling_chains(subject, 40_000) for subject in subjects] == [2048, 512, 8]
    assert filling_chains(subjects[0], 400) == 32
    rows = Target(subjects[1]).chunks.rows
    monkeypatch.setattr(pretend_device.hardware, "free_bytes", 2**28)
    assert Target(subjects[1]).chunks.rows == rows // 32
    assert filling_chains(subjects[1], 40_000) == 512


def test_a_pyro_model_with_plain_numbers_runs_where_its_data_are(device):
    def model(counts):
        rate = pyro.sample("rate", pyro.distributions.Gamma(2.0, 1.0))
        with pyro.plate("days", len(counts)):
            pyro.sample("counts", pyro.distributions.Poisson(rate), obs=counts)

    posterior = tc.sample(model, args=(torch.tensor([3.0, 6, 4, 6], device=device),), seed=0, ess=400, progress=False)
    assert abs(posterior["rate"].mean() - 21 / 5) < 4 * 21**0.5 / 5 / 20


@pytest.mark.parametrize("method", ["tempered", "hmc"])
def test_many_short_chains_are_right(method, device):
    ess = 20_000
    posterior = tc.sample(simple.problem(), method, seed=0, ess=ess, device=device, progress=False)
    chains, length, _ = posterior.chains.shape
    assert posterior.converged and chains == 1024 and length < 100
    assert (np.abs(posterior.samples.mean(0) - MEAN) < 4 * SD / ess**0.5).all()
    assert (np.abs(posterior.samples.std(0) / SD - 1) < 4 / ess**0.5).all()


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize("method", ["tempered", "hmc"])
def test_running_out_of_memory_changes_no_draw(method, device, monkeypatch):
    def draws():
        options = {"ess": 50, "chains": 8, "max_evaluations": 1500}
        return tc.sample(long_line(3000), method, seed=0, device=device, progress=False, **options).samples

    expected = draws()
    # Another process takes the memory after the fit has looked, and leaves room for four rows.
    monkeypatch.setattr(torch.get_device_module(device), "mem_get_info", lambda device: (2**34, 2**34))
    monkeypatch.setattr(pretend_device.hardware, "free_bytes", 4 * 3000 * 8)
    np.testing.assert_allclose(draws(), expected, rtol=1e-6)


def test_a_problem_halves_its_rows_too_until_one_does_not_fit(device, monkeypatch):
    problem = long_line(3000).to(device)
    rows = problem.sample_prior(20, seed=0)
    expected = problem.log_posterior(rows)
    monkeypatch.setattr(pretend_device.hardware, "free_bytes", 3 * 3000 * 8)
    np.testing.assert_allclose(problem.log_posterior(rows), expected)
    monkeypatch.setattr(pretend_device.hardware, "free_bytes", 3000)
    with pytest.raises(torch.OutOfMemoryError):
        problem.log_posterior(rows)


@pytest.mark.parametrize(
    ("config", "home", "sent"),
    [
        ("pretend:nccl", "cpu", "pretend"),
        ("cpu:gloo", "pretend", "cpu"),
        ("cpu:gloo,pretend:nccl", "pretend", "pretend"),
    ],
)
def test_ranks_send_the_tensors_that_their_backend_takes(config, home, sent, monkeypatch):
    class OneRank:
        world_size = 1
        global_rank = 0

        def __init__(self):
            self.strategy = self

        def broadcast(self, message):
            return message

        def all_gather(self, tensor):
            assert tensor.device.type == sent
            return tensor[None]

    monkeypatch.setattr(dist, "get_backend_config", lambda: config)
    subject = ProblemSubject(simple.problem().to(home))
    z = torch.ones(3, 2, dtype=torch.float64, device=home)
    torch.testing.assert_close(SharedTarget(subject, OneRank())(z), Target(subject)(z))
    assert (for_collective(z) is z) == (home == sent)
