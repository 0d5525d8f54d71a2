import pytest
import torch
from odes import of_vector, robertson, unknowns

import torchcal as tc


def solved(solver):
    rhs = robertson if solver == "auto" else lambda t, y, a, b, c: torch.where(t > 1, -a, -b / c) * y
    model = tc.ODEModel(rhs, [1.0, 0.0, 0.0], unknowns(3), output=0, doses=tc.Dose(2, 0, 0.5), solver=solver)
    return of_vector(model, [0.4, 4.0])


def scanned(theta):
    inputs = torch.linspace(0, 1, 50, dtype=theta.dtype, device=theta.device)
    return torch.vmap(lambda point: tc.scan(lambda s, x: (point[0] * s + x.cos(), s), 1.0, inputs)[1])(theta)


@pytest.mark.parametrize("name", ["auto", "torchdiffeq", "scan"])
def test_values_and_gradients_are_those_of_the_cpu(name, device):
    fn = scanned if name == "scan" else solved(name)
    results = []
    for place in ("cpu", device):
        theta = torch.tensor([[0.04, 1e4, 3e7], [0.5, 1, 1]], dtype=torch.float64, device=place, requires_grad=True)
        y = fn(theta)
        assert y.device == theta.device
        results.append([y.detach().cpu(), (theta.detach() * torch.autograd.grad(y.sum(), theta)[0]).cpu()])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
