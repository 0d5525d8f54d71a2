"""Differential equations that several tests solve, and ways to call them."""

import numpy as np
import torch
from simple import normal

import torchcal as tc


def fit(model, t, **options):
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(t, np.ones(len(t)), 0.1, **options), model)])])


def unknowns(count):
    return [normal(f"p{i}") for i in range(count)]


def of_vector(model, t, meta=None):
    """The prediction as a function of one vector of all the values."""
    predictor = model.bind(t, meta)
    return lambda theta: predictor(*theta.unbind(-1))


def value_and_jacobian(fn, theta):
    """One row for each output, so that a single backward pass gives the whole Jacobian."""
    theta = torch.tensor(theta, dtype=torch.float64)
    value = fn(theta).detach()
    rows = theta.repeat(len(value), 1).requires_grad_()
    return value.numpy(), torch.autograd.grad(fn(rows).trace(), rows)[0].numpy()


def assert_matches(model, t, closed_form, theta, rtol=2e-5, second=False, meta=None):
    """Each derivative is compared with the largest of its column. `closed_form(t, *values)` is in torch."""
    t = torch.tensor(t, dtype=torch.float64)
    solved = of_vector(model, t, meta)
    point = torch.tensor(theta, dtype=torch.float64)

    def exact(theta):
        return closed_form(t, *theta)

    pairs = list(zip(value_and_jacobian(solved, theta), (exact(point), torch.func.jacrev(exact)(point)), strict=True))
    if second:
        pairs.append(
            [torch.autograd.functional.hessian(lambda x, f=f: f(x).square().sum(), point) for f in (solved, exact)]
        )
    for found, expected in pairs:
        size = np.abs(np.asarray(expected)).max(0)
        size = np.where(size > 0, size, 1)
        np.testing.assert_allclose(np.asarray(found) / size, np.asarray(expected) / size, atol=rtol, equal_nan=False)


def predation(t, y, alpha, beta, gamma, delta, *_):
    hare, lynx = y
    return (alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx


def robertson(t, y, k1, k2, k3):
    made, back, lost = k1 * y[0], k2 * y[1] * y[2], k3 * y[1] ** 2
    return back - made, made - back - lost, lost


HIRES_RATES = [1.71, 0.43, 8.32, 0.69, 0.035, 8.32, 280, 0.69, 0.69]
HIRES_START = [1, 0, 0, 0, 0, 0, 0, 0.0057]


def hires(t, y, k1, k2, k3, k4, k5, k6, binding, unbinding, release):
    bound = binding * y[5] * y[7] - (k2 + unbinding + release) * y[6]
    return (
        -k1 * y[0] + k2 * y[1] + k6 * y[2] + 0.0007,
        k1 * y[0] - (k2 + k3) * y[1],
        -(k6 + k1) * y[2] + k2 * y[3] + k5 * y[4],
        k3 * y[1] + k1 * y[2] - (k4 + k2) * y[3],
        -(k5 + k1) * y[4] + k2 * (y[5] + y[6]),
        k4 * y[3] + k1 * y[4] - k2 * y[5] + unbinding * y[6] - binding * y[5] * y[7],
        bound,
        -bound,
    )
