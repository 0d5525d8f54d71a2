"""How a response is recorded: within which bounds, and on which lattice.

Behind the recorded y is a continuous latent one. A logarithm sends a bound to infinity, which gives the warped response
w. But at a bound on which values are piled, the latent response goes on, and is censored.
"""

import math
from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchcal.io.savable import Record

SLACK = 0.04  # of a cell: how far a value may lie from its point of the lattice, as 0.083 does from 1/12
_ROUNDING = 1e-6  # likewise, for the edge of a cell

Support = tuple[float | None, float | None]


class Kind(IntEnum):
    """What a row says of w."""

    EXACT = 0
    BETWEEN = 1  # `start` and `end`
    BELOW = 2  # `start`
    ABOVE = 3
    NOTHING = 4


class Observed(NamedTuple):
    """What some rows say of w. `end` is `start`, but for the kind BETWEEN."""

    kind: Tensor
    start: Tensor
    end: Tensor
    log_jacobian: Tensor  # turns a density of w, or a cell's probability, into a density of y. −∞ outside the support


class Lattice(NamedTuple):
    """The values origin + k · step."""

    step: float
    origin: float

    def place(self, y: Tensor | float) -> Tensor:
        return (torch.as_tensor(y, dtype=None if isinstance(y, Tensor) else torch.float64) - self.origin) / self.step

    def value(self, k: Tensor) -> Tensor:
        """3 / 10 is the 0.3 that a user typed, and 3 × 0.1 is not."""
        return self.origin + (k / (1 / self.step) if self.step < 1 else k * self.step)


class WideCell(NamedTuple):
    """The cell at the end of a scale, such as a top rating, holds all who would have gone further.

    A smooth chart cannot rise steeply enough across it, so in w it is made wider.
    """

    value: float
    inner: float  # its edge that faces the other cells
    outer: float  # its other edge, as it was
    widened: float  # and as it is

    def widen(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """With the log of the slope."""
        across = (w - self.inner) / (self.outer - self.inner)
        log_slope = math.log((self.widened - self.inner) / (self.outer - self.inner))
        return w + (self.widened - self.outer) * across.clamp(0, 1), ((across > 0) & (across < 1)).to(w) * log_slope

    def narrow(self, w: Tensor) -> Tensor:
        return self._replace(outer=self.widened, widened=self.outer).widen(w)[0]


@dataclass(frozen=True)
class Response:
    """`censors` and `skips` are for the `lower` and the `upper` bound. A lattice skips one that is never recorded."""

    lower: float = -math.inf
    upper: float = math.inf
    censors: tuple[bool, bool] = (False, False)
    skips: tuple[bool, bool] = (False, False)
    lattice: Lattice | None = None
    wide_cells: tuple[WideCell, ...] = ()

    @property
    def support(self) -> Support:
        return (self.lower if self.lower > -math.inf else None, self.upper if self.upper < math.inf else None)

    @property
    def _poles(self) -> tuple[float, float]:
        """The ends of the latent response's range."""
        return -math.inf if self.censors[0] else self.lower, math.inf if self.censors[1] else self.upper

    @property
    def constraint(self) -> constraints.Constraint:
        """On the latent response."""
        low, high = self._poles
        if high < math.inf:
            return constraints.interval(low, high) if low > -math.inf else constraints.less_than(high)
        return constraints.greater_than(low) if low > -math.inf else constraints.real

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest value that can be recorded."""
        if self.lattice is None:
            return self.lower, self.upper
        first = (self.lattice.place(self.lower) + (SLACK if self.skips[0] else -SLACK)).ceil()
        last = (self.lattice.place(self.upper) + (-SLACK if self.skips[1] else SLACK)).floor()
        return float(self.lattice.value(first)) + 0.0, float(self.lattice.value(last))

    @cached_property
    def resolved(self) -> tuple[float, float]:
        """The range of w within which values are told apart. All that lies beyond an end is recorded as one value."""
        first, last = self.extremes
        if self.lattice is None and not any(self.censors):
            return -math.inf, math.inf
        if self.lattice is None:
            ends = [first if self.censors[0] else -math.inf, last if self.censors[1] else math.inf]
        else:
            ends = [first + self.lattice.step / 2, last - self.lattice.step / 2]
        low, high = self.warp(torch.tensor(ends, dtype=torch.float64, device="cpu"))[0]
        return float(low), float(high)

    def warp(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """w and log w′. Beyond the latent range they are ±∞ and −∞, with no gradient."""
        w, log_slope = self._without_poles(latent)
        for cell in self.wide_cells:
            w, log_stretch = cell.widen(w)
            log_slope = log_slope + log_stretch
        return w, log_slope

    def _without_poles(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self._poles
        is_outside = (latent <= low) | (latent >= high)
        if low == -math.inf and high == math.inf:
            return latent, torch.zeros_like(latent).masked_fill(is_outside, -math.inf)
        w = log_slope = torch.zeros_like(latent)
        for pole, sign in ((low, 1), (high, -1)):
            if math.isfinite(pole):
                log_gap = (sign * (latent - pole)).masked_fill(is_outside, 1).log()
                w = w + sign * log_gap
                log_slope = log_slope - log_gap
        if math.isfinite(high - low):
            log_slope = log_slope + math.log(high - low)
        w = w.masked_fill(latent <= low, -math.inf).masked_fill(latent >= high, math.inf)
        return w, log_slope.masked_fill(is_outside, -math.inf)

    def unwarp(self, w: Tensor) -> Tensor:
        for cell in reversed(self.wide_cells):
            w = cell.narrow(w)
        low, high = self._poles
        if high < math.inf:
            return low + (high - low) * w.sigmoid() if low > -math.inf else high - (-w).exp()
        return low + w.exp() if low > -math.inf else w

    def recorded(self, latent: Tensor) -> Tensor:
        """A value on the edge of two cells goes to the lower."""
        if self.lattice is not None:
            latent = self.lattice.value((self.lattice.place(latent) - 0.5 - _ROUNDING).ceil())
        return latent.clamp(*self.extremes)

    def edge(self, y: Tensor) -> Tensor:
        """The w at or below which the recorded value is at most y."""
        first, last = self.extremes
        latent = y
        margin = 0.0
        if self.lattice is not None:
            latent = self.lattice.value((self.lattice.place(y) + SLACK).floor() + 0.5)
            margin = SLACK * self.lattice.step
        w = self.warp(latent)[0]
        return w.masked_fill(y < first - margin, -math.inf).masked_fill(y >= last - margin, math.inf)

    def observed(self, y: Tensor, censored: Tensor | None = None) -> Observed:
        """Of recorded values. Those that are `censored` are known only to exceed y."""
        half = 0.0 if self.lattice is None else self.lattice.step / 2
        first, last = self.extremes
        value = y if self.lattice is None else self.recorded(y)
        is_first, is_last = (((value - end).abs() <= half) for end in (first, last))
        if self.lattice is None:
            start, log_jacobian = self.warp(y)
            end = start
            is_first = is_first & self.censors[0]
            is_last = is_last & self.censors[1]
            log_jacobian = log_jacobian.masked_fill(is_first | is_last, 0)
        else:
            start = self.warp(torch.where(is_first, value + half, value - half))[0]
            end = torch.where(is_first | is_last, start, self.warp(value + half)[0])
            log_jacobian = torch.full_like(y, -math.log(2 * half))
        inner = torch.full_like(y, Kind.EXACT if self.lattice is None else Kind.BETWEEN, dtype=torch.int64)
        kind = inner.masked_fill(is_first, Kind.BELOW).masked_fill(is_last, Kind.ABOVE)
        log_jacobian = log_jacobian.masked_fill(self.side(y) != 0, -math.inf)
        found = Observed(kind, start, end, log_jacobian)
        if censored is not None:
            edge = self.edge(y)
            above = torch.where(edge == -math.inf, Kind.NOTHING, Kind.ABOVE)
            exceeding = Observed(above, edge, edge, torch.zeros_like(y))
            applies = censored & (edge < math.inf)  # nothing exceeds the greatest value, so that is what it was
            found = Observed(*(torch.where(applies, *pair) for pair in zip(exceeding, found, strict=True)))
        is_lost = found.start.isinf() | found.end.isinf()
        return found._replace(start=found.start.masked_fill(is_lost, 0), end=found.end.masked_fill(is_lost, half))

    def side(self, y: Tensor) -> Tensor:
        """−1 or 1 for a value that is below or above all that can be recorded, and otherwise 0."""
        first, last = self.extremes
        if self.lattice is not None:
            return (y > last + self.lattice.step / 2).to(y) - (y < first - self.lattice.step / 2).to(y)
        low, high = self._poles
        return ((y > last) | (y >= high)).to(y) - ((y < first) | (y <= low)).to(y)

    def points(self, observed: Observed) -> Tensor:
        """One w for each row. Rows that share a cell are spread evenly over it."""
        return observed.start + even_shares(len(observed.kind)) * (observed.end - observed.start)

    def record(self) -> Record:
        lower, upper = self.support
        return asdict(self) | {
            "lower": lower,
            "upper": upper,
            "lattice": self.lattice and self.lattice._asdict(),
            "wide_cells": [cell._asdict() for cell in self.wide_cells],
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        lower, upper = limits((record["lower"], record["upper"]))
        lattice = record["lattice"] and Lattice(**record["lattice"])
        wide_cells = tuple(WideCell(**cell) for cell in record["wide_cells"])
        return cls(lower, upper, tuple(record["censors"]), tuple(record["skips"]), lattice, wide_cells)


def even_shares(count: int) -> Tensor:
    """Numbers that fill (0, 1) evenly, in no order that data would have. Seeded draws might be the user's own."""
    return torch.from_numpy(np.arange(count) * (5**0.5 - 1) / 2 % 1)


def limits(support: Support) -> tuple[float, float]:
    lower, upper = support
    return -math.inf if lower is None else float(lower), math.inf if upper is None else float(upper)
