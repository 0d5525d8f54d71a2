"""The pretend device sees the faults that it is there for."""

import every_problem
import numpy as np
import pytest
import torch

import torchcal as tc
from torchcal import arrays

pytestmark = pytest.mark.usefixtures("pretend")


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3).index_select(0, x.long()),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
        lambda x: x.long() @ x.long(),
        np.asarray,
    ],
)
def test_what_a_gpu_refuses(fault, device):
    fault(torch.ones(3))
    with pytest.raises((RuntimeError, TypeError), match=r"device|GPU"):
        fault(torch.ones(3, device=device))


def test_what_a_gpu_allows(device):
    x = torch.arange(3.0, device=device)
    assert (x[torch.tensor([2, 0])] * torch.tensor(2.0)).tolist() == [4, 0]


def test_a_constant_that_does_not_follow_its_module(device, monkeypatch):
    def hold(module, **values):
        vars(module).update(
            {name: None if v is None else torch.tensor(arrays.as_numpy(v)) for name, v in values.items()}
        )

    monkeypatch.setattr("torchcal.problem.group.hold", hold)
    problem = every_problem.masked()
    with pytest.raises(tc.InputError, match="is on the CPU"):
        problem.to(device)


def test_a_tensor_made_without_a_device_in_a_backward_pass(device, monkeypatch):
    problem, eye = every_problem.emulated().to(device), torch.eye
    theta = problem.probes[:2].clone().requires_grad_()
    loss = problem.log_posterior(theta).sum()
    monkeypatch.setattr(torch, "eye", lambda n, dtype, device: eye(n, dtype=dtype))
    with pytest.raises(RuntimeError, match="is on the CPU"):
        loss.backward()
