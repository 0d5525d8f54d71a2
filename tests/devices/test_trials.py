"""A kernel that cannot launch, or that is wrong, gives way to its twin."""

import warnings

import numpy as np
import pytest
import torch
from kernels import case, outputs
from odes import of_vector, unknowns

import torchcal as tc
from torchcal.ops import backend, status, trial

pytestmark = pytest.mark.accelerator


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(trial, "failures", {})
    for kernel in status.KERNELS:
        monkeypatch.setattr(kernel, "faults", {})


def refused(name, job, device, run):
    raise backend.LaunchError("no kernel image is available for execution on the device")


def on_half_the_rows(name, job, device, run):
    count = next(field for field in ("rows", "particles", "voxels") if hasattr(job, field))
    job = type(job).from_buffer_copy(job)
    setattr(job, count, getattr(job, count) // 2)
    run(name, job, device)


def plant(fault, entry, monkeypatch):
    run = backend.run
    monkeypatch.setattr(
        backend, "run", lambda name, *rest: fault(name, *rest, run) if name == entry else run(name, *rest)
    )


FAULTS = pytest.mark.parametrize(("fault", "said"), [(refused, "no kernel image"), (on_half_the_rows, "disagrees")])


def test_sound_kernels_pass(device):
    assert status.status_on(device, "it").startswith("active")


@FAULTS
@pytest.mark.parametrize(
    ("entry", "operator"),
    [
        ("radial_forward", "radial_ratio"),
        ("radial_adjoint", "radial_wave"),
        ("factors_forward", "factor_stack"),
        ("factors_adjoint", "factor_log_prob"),
        *[(name, name) for name in ("voxel_insert", "voxel_gather", "voxel_solve")],
    ],
)
def test_a_faulty_kernel_gives_way_with_one_warning(fault, said, entry, operator, device, monkeypatch):
    plant(fault, entry, monkeypatch)
    native, twin, inputs, _ = case(operator, torch.float64).to(device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            found = outputs(native(*inputs))
    assert [said in str(warning.message) for warning in caught] == [True]
    assert trial.disagreement(found, outputs(twin(*inputs))) is None
    report = status.status_on(device, "it")
    assert report.startswith("1 of") and f"{entry.partition('_')[0]} is not active" in report and said in report


@FAULTS
def test_an_ode_is_solved_without_a_faulty_interpreter(fault, said, device, monkeypatch):
    plant(fault, "machine_run", monkeypatch)
    times = np.array([0.5, 2.0])
    decay = of_vector(tc.ODEModel(lambda t, y, k: -k * y, [1.0], unknowns(1), output=0), times)
    with pytest.warns(tc.TorchcalWarning) as caught:
        found = decay(torch.tensor([[0.7], [1.3]], dtype=torch.float64, device=device))
    assert any(said in str(warning.message) for warning in caught)
    np.testing.assert_allclose(found.cpu(), np.exp(-np.outer([0.7, 1.3], times)), rtol=1e-4)


def test_the_first_use_may_be_under_vmap_and_inference_mode(device):
    native, twin, (central, spin_orbit, waves), _ = case("radial_ratio", torch.float64).to(device)
    with torch.inference_mode():
        found = torch.vmap(native, (0, 0, None))(central, spin_orbit, waves)
    assert status.KERNELS[0].faults == {device: None}
    torch.testing.assert_close(found, twin(central, spin_orbit, waves))
