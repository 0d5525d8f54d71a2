import numpy as np
import pytest
import torch
from odes import (
    HIRES_RATES,
    HIRES_START,
    assert_matches,
    fit,
    hires,
    of_vector,
    robertson,
    unknowns,
    value_and_jacobian,
)
from scipy.integrate import solve_ivp

import torchcal as tc


def van_der_pol(t, y, mu):
    return y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]


def radau(rhs, start, t, values, direction, atol):
    """The solution, and its derivative in one direction from the sensitivity equations by a complex step."""
    n = len(start)

    def both(t, z):
        slope = np.array(rhs(t, z[:n] + 1e-30j * z[n:], *(values + 1e-30j * direction)))
        return np.concatenate([slope.real, 1e30 * slope.imag])

    return np.split(solve_ivp(both, (0, t[-1]), [*start, *np.zeros(n)], "Radau", t, rtol=1e-7, atol=atol).y, 2)


@pytest.mark.parametrize(
    ("rhs", "start", "t", "values", "atol"),
    [
        (robertson, [1, 0, 0], [1e-3, 0.4, 40, 4e3, 1e5], [0.04, 1e4, 3e7], 1e-14),
        (hires, HIRES_START, [1, 10, 100, 321.8122], HIRES_RATES, 1e-12),
        (van_der_pol, [2, 0], [1, 400, 700, 1000], [1000.0], 1e-7),
    ],
    ids=["Robertson", "HIRES", "van der Pol"],
)
def test_values_and_gradients_match_radau(rhs, start, t, values, atol):
    direction = values * np.random.default_rng(0).uniform(0.5, 1.5, len(values))
    states, changes = radau(rhs, start, t, np.array(values), direction, atol)
    weights = 1 / np.abs(states).max(1)
    model = tc.ODEModel(rhs, start, unknowns(len(values)), output=lambda y, *_: y @ torch.tensor(weights))
    value, jacobian = value_and_jacobian(of_vector(model, t), values)
    np.testing.assert_allclose(value, weights @ states, rtol=2e-5)
    np.testing.assert_allclose(jacobian @ direction, weights @ changes, atol=5e-5 * np.abs(weights @ changes).max())


def exchange(t, y, k, loss):
    flow = k * (y[0] - y[1])
    return -flow - loss * y[0], flow


def exchanged(t, k, loss):
    root = torch.hypot(k, loss / 2)
    fast = k + loss / 2 + root
    return ((1 - loss / 2 / root) * torch.exp(-k * loss / fast * t) + (1 + loss / 2 / root) * torch.exp(-fast * t)) / 2


EXCHANGE = tc.ODEModel(exchange, [1.0, 0.0], unknowns(2), output=0)
HOURS = torch.tensor([0.001, 0.5, 2, 8, 24], dtype=torch.float64)


def test_rates_over_fourteen_decades_are_solved_row_by_row():
    rates = torch.logspace(-7, 7, 43, dtype=torch.float64)
    theta = torch.stack([rates, 0.2 + 0 * rates], 1).requires_grad_()
    solve = of_vector(EXCHANGE, HOURS)
    found, expected = solve(theta), exchanged(HOURS, *theta.T[..., None])
    np.testing.assert_allclose(found.detach(), expected.detach(), rtol=1e-5)
    in_logs = [theta.detach() * torch.autograd.grad(y.sum(), theta)[0] for y in (found, expected)]
    np.testing.assert_allclose(*in_logs, atol=2e-5)
    assert all(torch.equal(solve(row), found[i]) for i, row in enumerate(theta) if i % 6 == 0)


def test_a_stiff_system_has_second_derivatives():
    model = tc.ODEModel(lambda t, y, k, a: k * (a * torch.cos(t) - y), 0.0, unknowns(2))

    def closed_form(t, k, a):
        return a * k * (k * torch.cos(t) + torch.sin(t) - k * torch.exp(-k * t)) / (1 + k**2)

    assert_matches(model, [1e-4, 1, 3], closed_form, [1e4, 2.0], second=True)


def test_a_root_of_a_state_that_starts_at_zero_does_not_spoil_the_jacobian():
    model = tc.ODEModel(lambda t, y, a: (a + 0 * t, y[0].sqrt() - 0 * y[1]), [0.0, 0.0], unknowns(1), solver="stiff")
    assert_matches(model.output(1), [1, 4], lambda t, a: a.sqrt() * t**1.5 / 1.5, [2.0])


def test_a_solve_that_gives_up_is_unknown_and_says_why():
    explicit = tc.ODEModel(exchange, [1.0, 0.0], EXCHANGE.params, output=0, solver="nonstiff", max_steps=500)
    assert np.isnan(explicit(HOURS.numpy(), 1e6, 0.2)).all()
    assert "ran out of steps" in fit(explicit, HOURS).verify([1e6, 0.2])[0]
    assert fit(EXCHANGE, HOURS).verify([1e6, 0.2]) == []
    sliding = tc.ODEModel(lambda t, y, k: -k * (y.floor() + 0.5), 0.7, unknowns(1))
    assert "back and forth" in fit(sliding, HOURS).verify([1.0])[0]
