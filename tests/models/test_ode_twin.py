"""Right-hand sides that cannot be lowered."""

import numpy as np
import pytest
import torch
from odes import assert_matches, fit, of_vector, unknowns, value_and_jacobian

import torchcal as tc


def unlowerable(x):
    """x itself, by an operator that has no rule."""
    return torch.linalg.matrix_exp(x * torch.tensor([[0.0, 1.0], [0.0, 0.0]]))[0, 1]


def test_a_pulse_beside_an_unknown_operator_is_found_and_the_problem_says_why_it_is_slow():
    model = tc.ODEModel(lambda t, y, k, at: ((t > at) & (t < at + 0.01)) * 100 - k * unlowerable(y), 0.0, unknowns(2))
    assert "torchdiffeq" in (text := str(fit(model, [0.0]))) and "matrix_exp" in text
    assert_matches(
        model, [20, 48], lambda t, k, at: 100 / k * torch.expm1(0.01 * k) * torch.exp(k * (at - t)), [0.1, 13]
    )


@pytest.mark.parametrize("solver", ["auto", "torchdiffeq"])
def test_a_switch_and_a_dose_at_the_time_of_a_reading_still_move_the_later_ones(solver):
    _, at = params = unknowns(2)
    model = tc.ODEModel(
        lambda t, y, on, at: 1.0 * (t > on) - y, 0.0, params, doses=tc.Dose(at, 0, 3, 0.5), solver=solver
    )
    _, jacobian = value_and_jacobian(of_vector(model, [1.0, 2.0, 3.0]), [1.0, 2.0])
    np.testing.assert_allclose(jacobian[2], [-np.exp(-2), 6 * (np.exp(-0.5) - np.exp(-1))], rtol=1e-4)


def test_a_stiff_row_is_a_failure_and_spares_the_others():
    model = tc.ODEModel(lambda t, y, k: k * (torch.cos(t) - y), 1.0, unknowns(1), max_steps=60, solver="torchdiffeq")
    k = np.array([1, 1e6, 2])[:, None]
    found = model([3.0], k[:, 0])
    assert np.isnan(found[1])
    np.testing.assert_allclose(
        found[::2], ((k * (k * np.cos(3) + np.sin(3)) + np.exp(-3 * k)) / (1 + k**2))[::2], rtol=1e-5
    )
    (solve,) = (part for part in fit(model, [3.0]).modules() if hasattr(part, "why_failed"))
    assert "may be stiff" in solve.why_failed(torch.tensor([[1e6]], dtype=torch.float64))


def test_a_gradient_that_would_miss_a_switch_is_refused():
    model = tc.ODEModel(lambda t, y, level: torch.where(y > level, -1.0, -0.5), 2.0, unknowns(1), solver="torchdiffeq")
    y = model([2.0], torch.tensor(1.0, dtype=torch.float64, requires_grad=True))
    assert y.item() == pytest.approx(0.5, rel=1e-4)
    with pytest.raises(tc.InputError, match="does not pass through a comparison"):
        y.backward()


def test_a_derivative_of_the_users_own_is_respected():
    class Doubled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)

    k = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    tc.ODEModel(lambda t, y, k: Doubled.apply(k) + 0 * y, 0.0, unknowns(1))([3.0], k).backward()
    assert k.grad.item() == pytest.approx(6)


def test_a_force_by_torch_func():
    def rhs(t, y, k):
        return y[1], -torch.func.grad(lambda x: k * x**2 / 2)(y[0])

    assert_matches(
        tc.ODEModel(rhs, [1.0, 0.0], unknowns(1), output=0), [2.0], lambda t, k: torch.cos(k.sqrt() * t), [1.5]
    )


def test_breakpoints_show_a_pulse_that_is_hidden_in_an_unknown_operator():
    def rhs(t, y, a):
        return a * torch.exp(-((unlowerable(t - 13) / 1e-3) ** 2)) / 1e-3 / np.sqrt(np.pi)

    model = tc.ODEModel(rhs, 1.0, unknowns(1), breakpoints=[12.995, 13, 13.005])
    assert model([48.0], 2.0) == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("width", [3, 40])
def test_a_network_is_trained_with_its_problem(width):
    """A small one is lowered, and a large one is not. Either is linear here, so the solution is an exponential."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        *(torch.nn.Linear(*sizes, bias=False) for sizes in [(1, width), (width, width), (width, 1)])
    ).double()
    predictor = tc.ODEModel(lambda t, y, a: net(y), lambda a: a[None], unknowns(1)).bind([2.0])
    one = torch.ones(1, dtype=torch.float64)
    for _ in range(2):
        results = predictor(one[0]), torch.exp(2 * net(one))
        found, expected = (torch.autograd.grad(y, net[1].weight)[0] for y in results)
        np.testing.assert_allclose(found, expected, rtol=1e-4)
        net[0].weight.data *= 1.5
    assert ("natively" in predictor.alone[0].fallbacks[0]) == (width == 3)


def test_the_verdict_sees_a_pulse_in_a_state_that_the_steps_pass_over():
    def rhs(t, y, a):
        clock, _ = y
        return 1.0, a * torch.exp(-(((clock - 13.4) / 0.01) ** 2)) / 0.01

    model = tc.ODEModel(rhs, [0.0, 1.0], unknowns(1), output=1, solver="torchdiffeq")
    assert model([48.0], 2.0) == pytest.approx(1), "the plain solve was to miss it"
    (complaint,) = fit(model, [48.0]).verify(torch.tensor([[2.0]], dtype=torch.float64))
    assert "is off by" in complaint
