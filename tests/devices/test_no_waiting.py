"""The samplers' steps are graphs that the host never waits for, by the pretend device's counts.

On a real GPU nothing is counted, and these show that each graph is captured and passes its check.
"""

import itertools

import numpy as np
import pretend_device
import pyro
import pyro.distributions as dist
import pytest
import simple
import torch
from every_problem import X, Y, compare, ode, one, small
from gpytorch import kernels

import torchcal as tc
from torchcal.examples import alpha_calcium
from torchcal.inference.approximate.variational import Guide, trainer_of
from torchcal.inference.hamiltonian.adaptation import Ensemble
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.of_pyro.running import own_param_store
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered import annealing
from torchcal.inference.tempered.chains import Chains
from torchcal.inference.tempered.moves import Moves
from torchcal.inference.tempered.phases import History
from torchcal.ops import trial
from torchcal.reactions import Reaction, global_fit, koning_delaroche
from torchcal.seeds import torch_generator

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.filterwarnings("error::torchcal.TorchcalWarning"),
]


def gp():
    return one(compare(), tc.terms.kernel(kernels.ScaleKernel(kernels.MaternKernel(2.5))), tc.terms.noise(small("s")))


def global_potential():
    angles = np.deg2rad([20.0, 50, 90])
    data = []
    for target, charge, energy in itertools.product([(40, 20), (208, 82)], (0, 1), (14.0, 40.0)):
        meta = {"reaction": Reaction(target, (1, charge)), "Elab": energy, "k": 0.2 * energy**0.5, "quantity": "dXS/dA"}
        data.append(tc.Dataset(angles, np.full(3, 0.5), 0.1, label=f"{len(data) // 2:05}", meta=meta))
    return tc.Problem([global_fit.constraint(data, koning_delaroche.parameters(), global_fit.error_scales())])


def hierarchy(x, group, y):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", 3):
        level = pyro.sample("level", dist.Normal(1.0, spread))
    with pyro.plate("points", len(x)):
        pyro.sample("y", dist.Normal(level[group] + slope * x, 0.1), obs=y)


def pyro_model(device):
    return PyroSubject(hierarchy, [torch.tensor(v, device=device) for v in (X, np.arange(6) % 3, Y)], {})


# Each with the most kernels that the density and its gradient may take.
SUBJECTS = {
    "line": (lambda device: simple.problem().to(device), 60),
    "demo": (lambda device: alpha_calcium.build().to(device), 200),
    "gp": (lambda device: gp().to(device), 160),
    "ode": (lambda device: ode().to(device), 130),
    "pyro": (pyro_model, 150),
    "global": (lambda device: global_potential().to(device), 500),
}
# The most kernels that a step adds to those, and the most that are launched one by one around its graph.
AROUND = {"leap": (35, 75), "jump": (80, 30), "walk": (110, 40), "hop": (50, 30), "jumps": (90, 75), "svi": (170, 12)}


@pytest.fixture(autouse=True)
def no_failures_yet(monkeypatch):
    monkeypatch.setattr(trial, "failures", {})


@pytest.fixture(scope="module", params=SUBJECTS)
def case(request, device):
    build, kernels = SUBJECTS[request.param]
    return Target(build(device)), kernels


@torch.no_grad()
def assert_replayed(name, act, kernels):
    """The first call warms up and the second captures. Any change of shape after that would show as more."""
    act(), act()
    assert not trial.failures
    if torch.cuda.is_initialized():
        return
    with pretend_device.counting() as counts:
        act(), act()
    graphs = counts.launches["graph"]
    inside, outside = AROUND[name]
    assert not counts.waits and not counts.captures and graphs >= 2
    assert counts.launches.total() - graphs <= 2 * outside
    assert counts.replayed <= graphs * (kernels + inside)


@torch.no_grad()
def test_a_trajectory(case, device):
    target, kernels = case
    ensemble = Ensemble(target, 8, torch_generator(0, device))
    ensemble.step, ensemble.path = 0.01, 0.03
    assert_replayed("leap", ensemble.advance, kernels)


@torch.no_grad()
def test_the_moves_of_annealing_and_of_its_chains(case, device, monkeypatch):
    target, kernels = case
    monkeypatch.setattr(Moves, "uses_gradients", lambda *_: False)  # that choice is made between moves
    moves = Moves(FitBatch([target]).repeated(2), torch_generator(0, device))
    phase = annealing.start(moves, History(8), spare=0)
    populations = annealing.cooled(moves, phase, phase.populations.beta + 1e-9).populations
    for name in ("jump", "walk", "hop"):
        assert_replayed(name, lambda name=name: getattr(moves, name)(populations), kernels)
    chains = Chains(phase.populations, jumps=2, kept=1)
    assert_replayed("jumps", lambda: chains.advanced(moves), kernels)


def test_a_step_of_svi(case, device):
    target, kernels = case
    centre = target.draw(1, 0)[0]
    guide = Guide(centre, 0.01 * torch.eye(len(centre)).to(centre))
    trainer = trainer_of(guide, target)
    generator = torch_generator(0, device)
    with own_param_store():
        assert_replayed("svi", lambda: trainer.replayed_step(target, 8, guide.noise(8, generator)), kernels)
    assert guide.shift.abs().min() > 0
