"""Each function is run natively, as the one step of a scan, and by torch itself."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as dist
from torch import linalg

import torchcal as tc

PLACES = torch.tensor([2, 0, 2])
GRID = torch.tensor([-1.0, 0.1, 0.4, 3.0], dtype=torch.float64)


def written_in_place(x, m):
    out = torch.zeros(2, 3, dtype=torch.float64)
    row = out[1]
    row += x
    out[0, 1:] = m[0, :2] + out[1, 0]
    out[out < 0] = 0.5
    out.T[2].mul_(3)
    return torch.cat([out.flatten(), row])


def branching(x, m):
    if x[0] > 0 and x[1] < 0.3:
        return m[0] * max(x[2], 0.1)
    return m[1] if x[2] < 0 else m[2] * min(x)


def positive(m):
    return m @ m.T + torch.eye(3)


FUNCTIONS = {
    "arithmetic": lambda x, m: [2 - x / m, x**3, x**-2, 2**x, x.abs() ** m, x.abs() ** 0.5, x**11, -x * 0, x.square()],
    "exponentials": lambda x, m: [x.exp(), x.expm1(), x.exp2(), x.abs().log(), x.abs().log1p(), x.abs().log10()],
    "circular": lambda x, m: [x.sin(), x.cos(), x.tan(), x.atan(), (x / 9).asin(), (x / 9).acos(), x.atan2(m[0])],
    "hyperbolic": lambda x, m: [x.sinh(), x.cosh(), x.tanh(), x.asinh(), (x / 9).atanh(), (x * x + 1).acosh()],
    "special": lambda x, m: [
        x.erf(),
        x.erfc(),
        (9 * x).abs().lgamma(),
        torch.special.ndtr(x),
        x.xlogy(m * m),
        x.logaddexp(m),
    ],
    "activations": lambda x, m: [
        f(x) for f in (F.sigmoid, F.softplus, F.relu, F.elu, F.silu, F.gelu, F.leaky_relu, F.logsigmoid, F.hardtanh)
    ],
    "rounding": lambda x, m: [
        x.floor(),
        x.ceil(),
        x.round(),
        x.trunc(),
        x % 0.3,
        x.fmod(0.3),
        x.detach() // 0.3,
        x.sign(),
        x.long() * x,
    ],
    "choices": lambda x, m: [
        x.clamp(-0.2, 0.5),
        x.clamp(max=m),
        x.maximum(m),
        x.where((x > 0) | ~(m < 0), m),
        x.lerp(m, 0.3),
    ],
    "reductions": lambda x, m: [
        m.sum(0),
        m.mean(),
        m.prod(1),
        m.amax(0, True),
        m.max(),
        *m.min(1),
        m.norm(),
        m.logsumexp(1),
        m.var(),
    ],
    "along an axis": lambda x, m: [
        m.cumsum(1),
        m.cumprod(0),
        m.softmax(0),
        m.log_softmax(1),
        m.diff(),
        (m > 0).any(0),
        m.argmax(),
    ],
    "products": lambda x, m: [
        m @ x,
        x @ m @ x,
        m @ m,
        x.outer(x),
        torch.einsum("ij,j,i->i", m, x, x),
        F.linear(x, m, x),
        linalg.cross(x, m[0]),
    ],
    "moves": lambda x, m: [
        x.roll(1),
        m.flip(0).tril(),
        x.diag(),
        m.diag(),
        x[PLACES],
        F.pad(x, (1, 2), value=3.0),
        x.repeat(2),
        m.T.reshape(-1),
        m.trace(),
    ],
    "sums into places": lambda x, m: [
        x.index_add(0, PLACES, m[0], alpha=2),
        x.scatter_add(0, PLACES, m[1]),
        x.index_put((PLACES,), m[2], True),
    ],
    "places that vary": lambda x, m: [
        m[x.argmax()],
        GRID[(x.abs() % 4).long()],
        torch.bucketize(x, GRID),
        m[:, (x > 0).long()],
    ],
    "solves": lambda x, m: [
        linalg.solve(m, x),
        linalg.solve(m, m.T),
        linalg.inv(m),
        linalg.det(m),
        positive(m).logdet(),
        linalg.matrix_power(m, 3),
    ],
    "factors": lambda x, m: [
        factor := linalg.cholesky(positive(m)),
        torch.cholesky_solve(m, factor),
        linalg.solve_triangular(m, m, upper=True, left=False),
    ],
    "densities": lambda x, m: [
        dist.MultivariateNormal(m[0], positive(m)).log_prob(x),
        dist.StudentT(2 + x * x, m[0]).log_prob(x),
        dist.Poisson(x.exp()).log_prob(PLACES),
    ],
    "detached": lambda x, m: [x.detach() * x, m.data * m],
    "written in place": lambda x, m: [written_in_place(x, m)],
    "branching": lambda x, m: [branching(x, m)],
}


def natively(fn, *arguments):
    return tc.scan(lambda carry, _: (carry, fn(*arguments)), (), length=1)[1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives_are_those_of_torch(name):
    def flat(run, z):
        return torch.cat([part.flatten().double() for part in run(z[:3], z[3:].reshape(3, 3))])

    generator = torch.Generator().manual_seed(0)
    for _ in range(4):
        z = torch.randn(12, dtype=torch.float64, generator=generator, requires_grad=True)
        results = []
        for y in (flat(lambda *parts: natively(FUNCTIONS[name], *parts), z), flat(FUNCTIONS[name], z)):
            (gradient,) = torch.autograd.grad(y.sin() @ torch.arange(1.0, len(y) + 1).double(), z, create_graph=True)
            results.append([y, gradient, *torch.autograd.grad(gradient @ z.detach().cos(), z)])
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)


def test_exp_and_log_are_right_to_the_last_digits_everywhere():
    extremes = [0, 1, -1, np.inf, -np.inf, np.nan, 709.7, 709.8, -745.2, 1.7e308, 1 + 1e-15]
    x = torch.tensor(
        [*extremes, *np.linspace(-700, 700, 1001), *np.logspace(-310, 308, 1001), *np.linspace(0.5, 2, 1001)]
    )
    found = torch.vmap(lambda x: natively(lambda x: torch.stack([x.exp(), x.log()]), x))(x)[:, 0]
    torch.testing.assert_close(found, torch.stack([x.exp(), x.log()], 1), rtol=5e-16, atol=1e-307, equal_nan=True)


def test_a_list_of_tensors_and_a_numpy_array_keep_their_derivatives():
    x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    y = natively(lambda x: np.array([1.0, 3.0]) @ torch.tensor([[x, 0], [1, x * x]]), x)
    assert y.tolist() == [[5, 12]] and torch.autograd.grad(y.sum(), x)[0] == 13


def test_a_branch_that_is_not_taken_keeps_its_nans_to_itself():
    x = torch.tensor([-1.0, 0.0, 4.0], dtype=torch.float64, requires_grad=True)
    y = natively(lambda x: torch.where(x > 0, x * x.log() + x.sqrt(), x), x)
    np.testing.assert_allclose(torch.autograd.grad(y.sum(), x)[0], [1, 1, np.log(4) + 1.25])


def test_a_value_that_the_function_refuses_is_nan():
    def checked(x):
        assert x > 0
        return 2 * x

    np.testing.assert_array_equal(
        torch.vmap(lambda x: natively(checked, x))(torch.tensor([-1.0, 3.0])), [[np.nan], [6]]
    )


def through_a_view(x):
    box = torch.zeros(2, dtype=torch.float64)
    first = box[0]
    box[0] = x
    return x * first.item()


def halved_until_small(x):
    while x > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * float(x),
        lambda x: x * x.tolist(),
        lambda x: x * (x.numpy() > 2).item(),
        lambda x: x * float(np.sqrt(np.asarray(x))),
        lambda x: np.exp(x),
        lambda x: torch.full((), x),
        lambda x: torch.arange(x).sum(),
        lambda x: (x + GRID)[x + GRID > 3].sum(),
        lambda x: torch.fft.fft(x + GRID).real,
        lambda x: torch.special.bessel_j0(x),
        lambda x: (x + GRID).sort().values,
        through_a_view,
        halved_until_small,
    ],
)
def test_what_cannot_be_followed_is_never_baked_in(fn):
    x = torch.tensor(3.0, dtype=torch.float64)
    with pytest.warns(tc.SpeedWarning, match="slow Python loop, as it"):
        assert natively(fn, x)[0].tolist() == fn(x).tolist()
