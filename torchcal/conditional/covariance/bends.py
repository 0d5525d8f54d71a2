"""Powers and broken lines of the covariates, for moments that bend along them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.conditional.covariance.rao import Span, koenker, rao, sizes

_MOST_ROWS = 50_000  # a bend that these do not show is under 3% of a variance
_MOST_ROWS_FOR_WAVES = 10_000
_WAVE_LEVEL = 1e-4  # strict, since a needless broken line costs many coefficients
_HIGHEST_POWER = 7
_RAMPS = 32  # the pieces of a broken line. One that is three times as fine is tested, but not fitted
_ROWS_A_RAMP = 20
_ROWS_A_COLUMN = 10
_TAIL = 0.002  # of the rows at each end, where a polynomial would swing
_NEW = 1e-6  # the share of a power's variance that must lie outside the span
_QUANTILES = 13  # between which normal scores are interpolated
_ALREADY_NORMAL = 0.985  # a covariate's correlation with its normal scores. A uniform one has 0.977


class Power(NamedTuple):
    """A Chebyshev polynomial of one covariate, on an axis that takes its `knots` to `places`, from −1 to 1.

    The axis is straight between the knots, and flat beyond them.
    """

    column: int
    exponent: int
    knots: list[float]
    places: list[float]


class Powers(nn.Module):
    """Appends them to the covariates."""

    starts: Tensor
    widths: Tensor
    rises: Tensor

    def __init__(self, powers: Sequence[Power]) -> None:
        super().__init__()
        self.columns = [power.column for power in powers]
        self.exponents = [power.exponent for power in powers]
        shape = (len(powers), max((len(power.knots) - 1 for power in powers), default=0))
        starts = np.zeros(shape)
        widths = np.ones(shape)
        rises = np.zeros(shape)
        for i, power in enumerate(powers):
            pieces = slice(len(power.knots) - 1)
            starts[i, pieces] = power.knots[:-1]
            widths[i, pieces] = np.diff(power.knots)
            rises[i, pieces] = np.diff(power.places)
        hold(self, starts=starts, widths=widths, rises=rises)

    def forward(self, a: Tensor) -> Tensor:
        if not self.columns:
            return a
        t = (((a[..., self.columns, None] - self.starts) / self.widths).clamp(0, 1) * self.rises).sum(-1) - 1
        polynomials = [torch.ones_like(t), t]
        while len(polynomials) <= max(self.exponents):
            polynomials.append(2 * t * polynomials[-1] - polynomials[-2])
        return torch.cat([a, *(polynomials[n][..., i, None] for i, n in enumerate(self.exponents))], -1)


class Bend(NamedTuple):
    powers: list[Power]  # of one covariate
    share: float  # of the variance of a residual, a square or a product, that they explain. Each pays as in AIC

    @property
    def can_be_followed(self) -> bool:
        return self.powers[-1].exponent <= _HIGHEST_POWER and len(self.powers) <= _RAMPS


class Residuals:
    """The `white` ones of a fit on the `span` of `a` and its `powers`, with their squares and their products."""

    def __init__(
        self, a: np.ndarray, powers: Sequence[Power], span: Span, white: np.ndarray, group: np.ndarray | None
    ) -> None:
        rows = np.random.default_rng(0).permutation(len(a))[:_MOST_ROWS]
        white = white[rows]
        self.a = a[rows]
        self.powers = powers
        self.group = None if group is None else group[rows]
        self.span = Span(span.basis[rows, 1:], span.weights[rows])
        self.scores = white.shape[1]
        later, earlier = np.tril_indices(self.scores)
        moments = np.c_[sizes(white), white, white[:, later] * white[:, earlier]]
        self.moments = moments - self.span.basis @ self.span.regress(moments)

    def bends(self, level: float) -> list[Bend]:
        """The next powers whose tests fire, strongest first. They share the `level`."""
        axes = [axis for column, values in enumerate(self.a.T) for axis in _axes(column, values)]
        return self._fired([each for axis in axes for each in _next_powers(axis, self.powers)], level, _MOST_ROWS)

    def waves(self) -> list[Bend]:
        """Likewise for broken lines, which see what low powers are blind to, such as several seasons."""
        candidates = []
        for column, values in enumerate(self.a.T):
            has_ramps = any(power.column == column and _is_ramp(power) for power in self.powers)
            pieces = min(_RAMPS * (3 if has_ramps else 1), int(self.span.rows / _ROWS_A_RAMP))
            knots = np.unique(np.quantile(values, np.linspace(0, 1, pieces + 1), method="nearest")).tolist()
            is_new = not has_ramps or len(knots) > _RAMPS + 1
            if is_new and len(knots) > _HIGHEST_POWER:
                candidates.append([Power(column, 1, list(ends), [-1.0, 1.0]) for ends in pairwise(knots)])
        return self._fired(candidates, _WAVE_LEVEL, _MOST_ROWS_FOR_WAVES)

    def _fired(self, candidates: list[list[Power]], level: float, rows: int) -> list[Bend]:
        span = self.span if rows >= len(self.a) else Span(self.span.basis[:rows, 1:], self.span.weights[:rows])
        a = as_tensor(self.a[:rows])
        group = None if self.group is None else self.group[:rows]
        found = []
        for candidate in candidates:
            if not self.scores or span.rows < _ROWS_A_COLUMN * (span.basis.shape[1] + len(candidate)):
                continue
            added = as_numpy(Powers(candidate)(a))[:, a.shape[1] :]
            added -= span.basis @ span.regress(added)
            if not (is_new := span.weights @ added**2 > _NEW).any():
                continue
            # Sizes also follow a shape that moves, which no power can mend. So they only find a first bend.
            is_first = all(power.column != candidate[0].column for power in self.powers)
            moments = self.moments[:rows, 0 if is_first else self.scores :]
            new = Span(added[:, is_new], span.weights)
            own_level = level / (moments.shape[1] * len(candidates))
            # Both forms of the test must fire, and the quick one rules out nearly all.
            if not (is_suspect := koenker(new, moments) < own_level).any():
                continue
            tested = rao(new, moments[:, is_suspect], group)
            if (fired := tested.fires(own_level)).any():
                found.append(Bend(candidate, (tested.statistic - 2 * tested.df)[fired].max() / span.rows))
        return sorted(found, key=lambda bend: -bend.share)


def _is_ramp(power: Power) -> bool:
    return power.exponent == 1 and len(power.knots) == 2


def _axes(column: int, values: np.ndarray) -> list[Power]:
    """The covariate's own, and that of its normal scores, each with the highest power that every fit has of it.

    No polynomial resolves the end of a skewed covariate where most rows crowd. Its normal scores spread them out, as
    a logarithm would, and they do not depend on its origin.
    """
    ordered = np.sort(values)
    ends = np.quantile(ordered, [_TAIL, 1 - _TAIL])
    if ends[0] == ends[1]:
        return []
    own = Power(column, 1, ends.tolist(), [-1.0, 1.0])
    reach = -ndtri(max(_TAIL, 1 / len(values)))
    ranks = (ndtr(np.linspace(-reach, reach, _QUANTILES)) * (len(values) - 1)).round().astype(int)
    knots = np.unique(ordered[ranks])
    if len(knots) < 3:
        return [own]
    scores = ndtri((np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / (2 * len(values)))
    places = 2 * (scores - scores[0]) / np.ptp(scores) - 1
    if np.corrcoef(values, np.interp(values, knots, places))[0, 1] > _ALREADY_NORMAL:
        return [own]
    return [own, Power(column, 0, knots.tolist(), places.tolist())]


def _next_powers(axis: Power, powers: Sequence[Power]) -> list[list[Power]]:
    """Two at a time, an even and an odd one. The first power of normal scores is also offered alone."""
    on_axis = [power for power in powers if (power.column, power.knots) == (axis.column, axis.knots)]
    highest = max(power.exponent for power in [axis, *on_axis])
    pair = [axis._replace(exponent=highest + step) for step in (1, 2)]
    return [pair] if highest else [pair[:1], pair]
