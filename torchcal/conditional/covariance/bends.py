"""Powers of the covariates, for moments that bend along them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.conditional.covariance.rao import Span, rao

_LEVEL = 1e-3  # of all the tests in one round
_MOST_ROWS = 50_000  # a bend that these do not show is under 3% of a variance
_ROWS_A_COLUMN = 10
_TAIL = 0.002  # of the rows at each end, where a polynomial would swing
_NEW = 1e-6  # the share of a power's variance that must lie outside the span


class Power(NamedTuple):
    """A Chebyshev polynomial of one covariate, which is held between `low` and `high`."""

    column: int
    exponent: int
    low: float
    high: float


class Powers(nn.Module):
    """Appends them to the covariates."""

    middle: Tensor
    radius: Tensor

    def __init__(self, powers: Sequence[Power]) -> None:
        super().__init__()
        self.columns = [power.column for power in powers]
        self.exponents = [power.exponent for power in powers]
        low = np.array([power.low for power in powers])
        high = np.array([power.high for power in powers])
        hold(self, middle=(low + high) / 2, radius=(high - low) / 2)

    def forward(self, a: Tensor) -> Tensor:
        if not self.columns:
            return a
        t = ((a[..., self.columns] - self.middle) / self.radius).clamp(-1, 1)
        polynomials = [torch.ones_like(t), t]
        while len(polynomials) <= max(self.exponents):
            polynomials.append(2 * t * polynomials[-1] - polynomials[-2])
        return torch.cat([a, *(polynomials[n][..., i, None] for i, n in enumerate(self.exponents))], -1)


class Bend(NamedTuple):
    powers: list[Power]  # the next two of one covariate
    share: float  # of the variance of a residual, a square or a product, that they explain


def strongest_bend(a: np.ndarray, powers: Sequence[Power], span: Span, white: np.ndarray) -> Bend | None:
    """Of those whose tests fire, in the `white` residuals of a fit on the `span` of `a` and its `powers`."""
    if span.rows < _ROWS_A_COLUMN * (span.basis.shape[1] + 2) or not white.size:
        return None
    rows = np.random.default_rng(0).permutation(len(a))[:_MOST_ROWS]
    within = Span(span.basis[rows, 1:], span.weights[rows])
    later, earlier = np.tril_indices(white.shape[1])
    moments = np.c_[white[rows], white[rows][:, later] * white[rows][:, earlier]]
    moments -= within.basis @ within.regress(moments)
    level = _LEVEL / max(1, moments.shape[1] * a.shape[1])
    bends = []
    for column, values in enumerate(a.T):
        low, high = np.quantile(values[rows], [_TAIL, 1 - _TAIL]).tolist()
        if low == high:
            continue
        highest = max((power.exponent for power in powers if power.column == column), default=1)
        candidates = [Power(column, highest + step, low, high) for step in (1, 2)]
        added = as_numpy(Powers(candidates)(as_tensor(a[rows])))[:, -2:]
        added -= within.basis @ within.regress(added)
        if not (is_new := within.weights @ added**2 > _NEW).any():
            continue
        tested = rao(Span(added[:, is_new], within.weights), moments)
        if (fired := tested.fires(level)).any():
            bends.append(Bend(candidates, tested.statistic[fired].max() / within.rows))
    return max(bends, key=lambda bend: bend.share, default=None)
