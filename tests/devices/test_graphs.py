"""A graph is used only if it does what the eager code does, and a fit is the same without it."""

import every_problem
import numpy as np
import pretend_device
import pretend_queue
import pytest
import simple
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import torchcal as tc
from torchcal.cli.doctor import doctor
from torchcal.devices import Pace, going_at, pace
from torchcal.execution import graphs
from torchcal.inference.hamiltonian.metric import Dense
from torchcal.inference.hamiltonian.transition import host_uniform, transition
from torchcal.inference.targets.target import Target
from torchcal.ops import trial
from torchcal.seeds import torch_generator

pytestmark = [pytest.mark.accelerator, pytest.mark.usefixtures("pretend")]


@pytest.fixture(autouse=True)
def no_failures_yet(monkeypatch):
    monkeypatch.setattr(trial, "failures", {})


def trajectories(problem, device, eagerly=False):
    """The end of a few, the ledger's counts, and how many graphs were launched."""
    target = Target(problem.to(device))
    target.replayer.captures = not eagerly
    state = target(target.draw(8, 0) / 10)
    metric = Dense(0.01 * torch.eye(target.ndim).to(state.z))
    generator = torch_generator(0, device)
    with pretend_device.counting() as counts, torch.no_grad():
        for leaps in (3, 1, 4):
            state = transition(target, state, metric, 1.0, leaps, generator).state
    return (state.z.tolist(), target.evaluations, int(target.ledger.failures)), counts.launches["graph"]


def line_with(fn):
    return simple.problem(simple.comparison(model=tc.Model(fn, [simple.normal("m"), simple.normal("b")])))


def test_replayed_steps_move_and_count_as_eager_ones(device):
    def problem():
        return line_with(lambda x, m, b: m * x + b.sqrt())

    found, launched = trajectories(problem(), device)
    assert found == trajectories(problem(), device, eagerly=True)[0]
    _, evaluations, failures = found
    assert launched == 8 and evaluations == 8 * 9 and 8 < failures < evaluations


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [{"max_evaluations": 3000}, {"method": "svi", "guide": "flow"}, {"method": "svi", "guide": AutoNormal}],
    ids=["tempered", "flow", "autoguide"],
)
def test_a_fit_has_the_same_draws_without_graphs(options, device, monkeypatch):
    monkeypatch.setattr("torchcal.inference.approximate.training._MOST_ROUNDS", 2)
    monkeypatch.setattr("torchcal.inference.approximate.training._STEPS_PER_ROUND", 4)
    monkeypatch.setattr("torchcal.inference.approximate.training._LEAST_PROGRESS", np.finfo(float).max)

    def draws():
        return tc.sample(simple.problem(), seed=0, ess=20, device=device, progress=False, **options).samples

    with pretend_device.counting() as counts:
        found = draws()
    assert counts.launches["graph"] and not trial.failures
    monkeypatch.setattr(graphs.Replayer, "_capture", lambda *_: None)
    np.testing.assert_array_equal(found, draws())


def drop_a_kernel(monkeypatch):
    replay = pretend_queue.CUDAGraph.replay

    def faulty(graph):
        graph.work = graph.work[1:]
        replay(graph)

    monkeypatch.setattr(pretend_queue.CUDAGraph, "replay", faulty)


def refuse_to_launch(monkeypatch):
    def faulty(graph):
        raise RuntimeError("CUDA error: invalid argument")

    monkeypatch.setattr(pretend_queue.CUDAGraph, "replay", faulty)


def wait_unseen(monkeypatch):
    """As a library may, without torch's knowledge. It spoils the capture."""
    launch = pretend_queue.launch

    def faulty(name):
        if pace() is Pace.CAPTURING and name == "sum":
            pretend_queue.wait("a library's own wait")
        launch(name)

    monkeypatch.setattr(pretend_queue, "launch", faulty)


@pytest.mark.parametrize(
    ("plant", "reason"),
    [(drop_a_kernel, "other values"), (refuse_to_launch, "invalid argument"), (wait_unseen, "cannot be captured")],
)
def test_a_faulty_graph_gives_way_and_says_so_once(plant, reason, device, monkeypatch, capsys):
    expected, _ = trajectories(simple.problem(), device)
    assert graphs.graph_status(device).startswith("active")
    plant(monkeypatch)
    with pytest.warns(tc.TorchcalWarning, match=reason) as caught:
        results = [trajectories(simple.problem(), device) for _ in range(2)]
    assert len(caught) == 1
    assert all(found == expected and launched <= 1 for found, launched in results)
    assert torch.randn(2, device=device).isfinite().all()  # which a spoilt capture would leave impossible
    assert graphs.graph_status(device).startswith("not active")
    doctor()
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, m, b: torch.linalg.eigvalsh((m * x).diag()) + b, "waits for the device"),
        (tc.batched(lambda x, m, b: m[:, None] * x + (0 if (b > 99).any() else b[:, None])), "cannot be recorded"),
    ],
)
def test_a_density_that_waits_runs_eagerly(fn, reason, device):
    with pytest.warns(tc.TorchcalWarning, match=reason):
        (_, evaluations, _), launched = trajectories(line_with(fn), device)
    assert not launched and evaluations == 8 * 9


def test_a_step_whose_python_has_state_is_not_trusted(device):
    calls = []

    def step(x):
        calls.append(None)
        return x + len(calls), None

    with pytest.raises(graphs.GraphError, match="other values"):
        graphs.Graph(device, step, torch.zeros(3, device=device), (), [])


def test_a_tensor_that_stays_on_the_cpu_is_named_as_the_cause(device):
    with pytest.raises(tc.InputError, match=r"CPU\.\nA tensor that the function makes"):
        tc.sample(line_with(lambda x, m, b: m * torch.linspace(1, 4, 4) + b), device=device)


def test_constant_indices_and_masks_do_not_wait(device):
    order = np.array([1, 0, 3, 2])
    problem = line_with(lambda x, m, b: (m * x)[order] + (b * x)[order > 1].sum())
    assert trajectories(problem, device)[1] == 8 and not trial.failures


MAY_WAIT = {"black_box", "differenced_x", "separable"}


@pytest.mark.parametrize("name", sorted(set(every_problem.PROBLEMS) - MAY_WAIT))
def test_no_kind_of_problem_makes_the_host_wait(name, device):
    target = Target(every_problem.PROBLEMS[name]().to(device))
    z = target.draw(3, 0)
    expected = target(z)
    with going_at(Pace.AHEAD):
        target(z)
        with pretend_device.counting() as counts:
            found = target(z)
    assert not counts.waits
    torch.testing.assert_close(found, expected)


def test_the_hosts_own_numbers_are_uniform(device):
    generator = torch_generator(0, device)
    like = torch.zeros(1, device=device)
    numbers = [host_uniform(like.normal_(generator=generator), generator) for _ in range(1000)]
    assert stats.kstest(numbers, "uniform").pvalue > 1e-3
