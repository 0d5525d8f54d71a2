"""A lowered function gives torch's own values and gradients, far from the row that it was made at, or is refused."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from torchcal.execution.lowered import Lowered
from torchcal.execution.recording import UnrecordableError

GENERATOR = torch.Generator().manual_seed(0)
ROWS = 3 * torch.randn(41, 12, generator=GENERATOR, dtype=torch.float64)  # packs of every width, and a part of one
BASIS = torch.randn(300, 12, generator=GENERATOR, dtype=torch.float64).relu()
GROUP = torch.randint(12, (300,), generator=GENERATOR)


def with_gradient(fn):
    @torch.enable_grad()
    def both(rows):
        rows = rows.detach().requires_grad_()
        values = torch.vmap(fn)(rows).reshape(len(rows), -1)
        weights = torch.linspace(0.5, 2, values.shape[1], dtype=torch.float64)
        return values.detach(), *torch.autograd.grad((values * weights).sum(), rows)

    return both


def written_in_place(x):
    y = x.reshape(3, 4).T * 1
    y[1:3] += x[:3].exp()
    y[:, 0] = 2.0
    y[torch.tensor([3, 0])] = x[6:].view(2, 3)
    return y.neg_()


def gaussian(x):
    root = x[:9].view(3, 3)
    factor, failure = torch.linalg.cholesky_ex(root @ root.T + torch.eye(3))
    white = torch.linalg.solve_triangular(factor, x[9:, None], upper=False)
    return white.square().sum() + factor.diagonal().log().sum() + failure


FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * x.flip(0) / (1 + x[0] ** 2) - 3 / x + torch.addcmul(x, x, x.roll(1), value=2),
    "powers": lambda x: torch.stack([x**3, x**-2, x.abs() ** 0.5, x.abs() ** 1.3, 2**x, x.abs() ** x[0], x**0]),
    "elementary": lambda x: torch.stack(
        [x.sin(), x.tan(), x.tanh(), x.sinh(), x.asinh(), x.cosh(), x.atan(), x.expm1(), x.erf()]
    ),
    "logarithms": lambda x: torch.stack(
        [x.log(), x.log1p(), (1e-12 * x).log1p(), x.log10(), x.rsqrt(), x.xlogy(x + 1)]
    ),
    "gamma": lambda x: torch.stack([x.lgamma(), (1e3 * x.abs()).lgamma()]),
    "links": lambda x: torch.stack([x.sigmoid(), functional.softplus(9 * x), functional.logsigmoid(x), x.softmax(0)]),
    "bernoulli": lambda x: torch.distributions.Bernoulli(logits=9 * x, validate_args=False).log_prob(BASIS[0].sign()),
    "choices": lambda x: torch.where((x > 1) | ~(x >= x[0]) & x.isfinite(), x.clamp(-2, None), x.minimum(x[1]).relu()),
    "counts": lambda x: x * (x > 0).sum() + (x < 1).any() + x.floor().bool().all() + ((x > 0) + (x > 1)),
    "reductions": lambda x: torch.stack([x.mean(), x.amax(), x.logsumexp(0), x.view(3, 4).amin(0).sum(), x.var()]),
    "extremes": lambda x: x.view(3, 4).max(1).values * x.view(4, 3).min(0).indices - x.min(),
    "running": lambda x: torch.cat([x[:11].cumsum(0), x.view(2, 6).cumsum(0).flatten(), x.relu().cumprod(0)]),
    "products": lambda x: torch.cat([BASIS @ x, (x.view(3, 4) @ x.view(4, 3)).flatten(), (x @ x)[None]]),
    "groups": lambda x: (x[GROUP] - BASIS[:, 0]).square().sum() + x.gather(0, GROUP[:20]).exp().sum(),
    "padding": lambda x: functional.pad(x.view(3, 4).tril(), (1, 2), value=0.5),
    "in place": written_in_place,
    "gaussian": gaussian,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_torchs(name):
    both = with_gradient(FUNCTIONS[name])
    lowered = Lowered(both, [torch.linspace(0.1, 0.9, 12, dtype=torch.float64)[None]])
    torch.testing.assert_close(lowered(ROWS), list(both(ROWS)), rtol=1e-9, atol=1e-11, equal_nan=True)
    torch.testing.assert_close(lowered(ROWS[5:6]), [x[5:6] for x in lowered(ROWS)], rtol=0, atol=0, equal_nan=True)


def random_program(rng):
    """Each step adds a matrix of 3 by 4 to those so far, or writes into one through a view."""
    steps = [(STEPS[rng.integers(len(STEPS))], *rng.integers(1000, size=2)) for _ in range(6)]

    def program(x):
        values = [x.view(3, 4) * 1, x[:4].expand(3, 4), x.view(4, 3).T]
        for step, i, j in steps:
            values.append(step(values[i % len(values)], values[j % len(values)]))
        return torch.stack(values[-3:])

    return program


def through_views(a, b):
    a = a.clone()
    a.T[1:3].add_(b[:, :1].T)
    a.diagonal().copy_(b[0, 0].expand(3))
    a[2].clamp_max_(1)
    return a


STEPS = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp, through_views),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a <= b, a.tanh(), 2 - b),
    lambda a, b: (a == b) * a + (a != 0),
    lambda a, b: a.abs() - b.relu(),
    lambda a, b: a.clamp(-1, 1) * 0.5 + b.sigmoid(),
    lambda a, b: a.sum(0) - b.amax(1, keepdim=True),
    lambda a, b: a.cumsum(1).flip(0) + b.mean(),
    lambda a, b: a[[2, 2, 0]] * b[:, [1]],
    lambda a, b: a.masked_fill(b.isnan() | b.isinf(), 3.0),
    lambda a, b: (a @ b.T).tril() @ BASIS[:3, :4].exp() / 16,
]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_is_torchs_at_ties_and_where_numbers_are_not_finite(seed):
    rng = np.random.default_rng(seed)
    both = with_gradient(random_program(rng))
    rows = torch.tensor(rng.choice([-2, -1, -0.5, 0, 0, 1, 1, 2], (40, 12)))  # whose sums are exact, so ties stay ties
    rows[:20] = ROWS[:20] / 3
    rows[range(10, 30), rng.integers(12, size=20)] = torch.tensor(rng.choice([math.inf, -math.inf, math.nan], 20))
    values, gradient = Lowered(both, [ROWS[-1:]])(rows)
    true_values, true_gradient = both(rows)
    is_finite = true_values.isfinite()
    torch.testing.assert_close(values[is_finite], true_values[is_finite])
    is_limit = rows.isinf().any(1, keepdim=True)  # 2x − x is merged to x, which is infinite where torch has NaN
    assert not values[~is_finite & ~is_limit].isfinite().any()
    is_valid = is_finite.all(1) & true_gradient.isfinite().all(1)
    torch.testing.assert_close(gradient[is_valid], true_gradient[is_valid])


def test_what_is_not_finite_stays_so():
    def edges(x):
        return [torch.cat([0 * x, x - x, x.log1p(), x.clamp(-math.inf, 1), x.digamma(), (x + 1).logsumexp(1, True)], 1)]

    rows = torch.tensor([math.nan, math.inf, -math.inf, 0, -1, -2.5, 1e308], dtype=torch.float64)[:, None]
    torch.testing.assert_close(Lowered(edges, [ROWS[:1, :1]])(rows), edges(rows), equal_nan=True)


def test_an_input_may_serve_all_rows_or_have_one_for_each():
    lowered = Lowered(lambda x, each, shared: [each[:, None] * x + shared], [ROWS[:1], ROWS[:1, 0], ROWS[1]])
    torch.testing.assert_close(lowered(ROWS, ROWS[:, 3], ROWS[7]), [ROWS[:, 3:4] * ROWS + ROWS[7]])


def test_what_is_only_broadcast_is_computed_once():
    lowered = Lowered(lambda x: [(x.expand(-1, 1000) + 1).log().sum(1)], [ROWS[:1, :1]])
    assert len(lowered.code.instructions) < 10


COUNTER = torch.zeros(())
REFUSED = {
    "local_scalar_dense": lambda x: x if x[0, 0] > 0 else -x,
    "out of torch": lambda x: x * x.numpy().max(),
    "indexes by values": lambda x: x[x > 0].sum()[None],
    "on integers": lambda x: x.long() * x,
    "random": lambda x: x + torch.rand(()),
    "outlives": lambda x: x + COUNTER.add_(1),
    "sort": lambda x: x.sort().values,
    "too large": lambda x: (x[0, 0] * torch.ones(2000, 1) + torch.arange(2000)).sum()[None],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_it_gives_way(reason):
    with pytest.raises(UnrecordableError, match=reason):
        Lowered(lambda x: [REFUSED[reason](x)], [ROWS[:1]])
