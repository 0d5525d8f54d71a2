import numpy as np
import pretend_device
import pytest
import torch

import torchcal as tc
from torchcal.inference.targets.rungs import Rung
from torchcal.inference.targets.target import Target
from torchcal.reactions import KoningDelaroche, Reaction, global_fit, koning_delaroche


def simulated(quantity, target, charge, Elab, points):
    meta = {"reaction": Reaction(target, (1, charge)), "Elab": Elab, "quantity": quantity}
    x = np.array([Elab]) if quantity.startswith("sigma") else np.linspace(0.2, 1.4, points)
    y = KoningDelaroche(quantity, [], rtol=0.1).bind(x, meta)()
    return tc.Dataset(x, y, 0.03 * abs(y), meta=meta)


def test_a_gradient_is_few_launches_and_waits_for_nothing(device):
    if device.type != pretend_device.NAME:
        pytest.skip("Only the pretend device counts.")
    systems = [((40, 20), 12.0, 9), ((90, 40), 40.0, 30), ((208, 82), 120.0, 70)]
    quantities = [("dXS/dA", 0), ("Ay", 0), ("sigma_total", 0), ("dXS/dRuth", 1), ("Ay", 1), ("sigma_reaction", 1)]
    data = [simulated(q, target, charge, *rest) for q, charge in quantities for target, *rest in systems]
    problem = tc.Problem([global_fit.constraint(data, koning_delaroche.parameters(), global_fit.error_scales(), 1.0)])
    z = torch.linspace(-0.1, 0.1, 2 * problem.ndim, dtype=torch.float64).reshape(2, -1)
    expected = Target(problem)(z).gradient
    target = Target(problem.to(device))
    inputs = [z.to(device), *target.centring]
    target(inputs[0])  # kernels are tried at their first use
    target.ladder.climb(Rung.RECORDED, inputs)
    assert not target.ladder.obstacle
    with pretend_device.counting() as count:
        *_, gradient = target.ladder.record(*inputs)
    assert count.launches.total() <= 500 and not count.waits
    torch.testing.assert_close(gradient.cpu(), expected)
