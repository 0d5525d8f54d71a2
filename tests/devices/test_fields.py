"""The modules that stand outside a problem."""

import every_problem
import numpy as np
import pytest
import test_modules
import torch
from torch.testing import assert_close

import torchcal as tc
from torchcal.chart import Chart


def assert_moves(module, evaluate, arrays, device):
    """`evaluate(module, *tensors)` returns tensors, which are compared with their gradients."""

    def on(place):
        tensors = [torch.tensor(array, device=place, requires_grad=True) for array in arrays]
        results = list(evaluate(module.to(place), *tensors))
        results += torch.autograd.grad(sum(result.sum() for result in results), tensors)
        assert {result.device for result in results} == {torch.device(place)}
        return results

    expected = on("cpu")
    assert_close(on(device), expected, check_device=False)


def test_a_chart(device):
    y = np.linspace(-1, 3, 30) ** 3
    chart = Chart.placed(y, 5)

    def evaluate(chart, y, alpha):
        geometry = chart(y, alpha)
        return *geometry, chart.inverse(geometry[0].detach(), alpha)

    assert_moves(chart, evaluate, [1.2 * y, np.linspace(0.5, 1, chart.size)], device)


def test_a_conditional_covariance(device):
    z, a = every_problem.scores()
    model = tc.conditional.ConditionalCovariance().fit(*(torch.tensor(array, device=device) for array in (z, a)))
    assert model.is_conditional
    assert_moves(
        model, lambda c, z, a: (c.mean(a), c.covariance(a), c.quadratic(z, a), c.log_prob(z, a)), [z, a], device
    )


def test_local_linear(device):
    _, design, outputs = every_problem.runs(60)
    model = tc.preimage.LocalLinear().fit(*(torch.tensor(array, device=device) for array in (design, outputs)))
    assert_moves(model, lambda model, at: (model.predict(at), model.var(at)), [design[:4] + 0.01], device)


@pytest.mark.parametrize("name", [name for name, case in test_modules.CASES.items() if case.blank])
def test_a_fitted_module_moves(name, device):
    called = test_modules.Called(name)
    assert_moves(called, lambda module, x: [module(x)], [test_modules.X.numpy()], device)


@pytest.mark.parametrize("name", [name for name, case in test_modules.CASES.items() if case.data])
def test_a_regression_trains_on_the_device(name, device):
    module, data = test_modules.module_of(name), test_modules.CASES[name].data(test_modules.frame(1))
    expected = module.loss(*data)
    found = module.to(device).loss(*data)
    gradients = torch.autograd.grad(found, list(module.parameters()))
    assert {tensor.device for tensor in (found, *gradients)} == {device}
    assert_close(found, expected, check_device=False)


@pytest.fixture(scope="module")
def molecule(tmp_path_factory):
    return tc.cryoem.simulate(tmp_path_factory.mktemp("molecule"), count=300, box=16, snr=1.0, seed=0)


def assert_same_volume(found, expected):
    assert np.linalg.norm(found.volume - expected.volume) < 1e-3 * np.linalg.norm(expected.volume)


@pytest.mark.parametrize(
    "options", [{}, {"sym": "C2", "box": 12, "mask": np.pad(np.ones((10, 10, 10)), 3)}], ids=["plain", "masked"]
)
def test_a_cryoem_map(molecule, options, device):
    assert_same_volume(*(tc.cryoem.reconstruct(molecule.path, device=at, **options) for at in (device, "cpu")))


def test_cryoem_states_at_given_coordinates(molecule, device):
    found, expected = (
        tc.cryoem.preimage(molecule.path, molecule.latent, targets=[-1, 1], latent_sd=0.1, independent=True, device=at)
        for at in (device, "cpu")
    )
    for pair in zip([found.consensus, *found.maps], [expected.consensus, *expected.maps], strict=True):
        assert_same_volume(*pair)
    series = [tc.cryoem.trajectory(molecule.path, expected.model, memory="30MB", device=at) for at in (device, "cpu")]
    for ours, theirs in (found.components, expected.components), (found.trajectory, expected.trajectory), series:
        assert np.linalg.norm(ours.volumes - theirs.volumes) < 1e-3 * np.linalg.norm(theirs.volumes)


def test_cryoem_coordinates_from_the_images(tmp_path, device):
    flaws = tc.cryoem.Imperfections.ordinary(angle_sd=4, junk=0.1)  # enough to have the images realigned
    molecule = tc.cryoem.simulate(tmp_path, count=500, box=16, snr=1.0, swing=60, seed=0, imperfections=flaws)
    latent = tc.cryoem.preimage(molecule.path, states=2, latent_dim=1, device=device).latent
    assert abs(np.corrcoef(latent[:, 0], molecule.latent[:, 0])[0, 1]) > 0.7
