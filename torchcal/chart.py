"""The monotone chart: the one definition of how coordinates α turn a response y into a score h.

    h = α₀ + Σ Iₖ(y) αₖ + offset + ε (y − median),    h′ = Σ Mₖ(y) αₖ + ε

with Iₖ the I-splines and Mₖ = Iₖ′.
"""

from typing import NamedTuple, TypedDict, Unpack

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from torchcal.arrays import ArrayLike, as_numpy, as_tensor, hold
from torchcal.errors import InputError
from torchcal.internals import plain_values
from torchcal.io.savable import Record
from torchcal.splines import BSplineBasis

_MARGIN = 1e-3  # of the span of y, by which the outer knots lie beyond the data
_FLOOR = 1e-8  # the least slope, relative to the span of y, so that its units do not matter
_MOST_KNOTS = 200
_MOST_STEPS = 100


class _Settings(TypedDict):
    knots: ArrayLike
    degree: int
    median: float
    transform: ArrayLike
    slope: float | None


class Geometry(NamedTuple):
    h: Tensor
    slope: Tensor
    lower: Tensor  # L, the score at the first knot
    upper: Tensor  # U, at the last


class Chart(nn.Module):
    """An increasing h(y), whose coefficients α are (..., size). Their leading axes broadcast against y.

    Args:
        knots: Increasing, from one end of the support to the other.
        degree: That of the Mₖ.
        median: The y at which the term in ε is zero, by default the median of the knots.
        transform: A matrix T, which makes the shape functions I(y) T. Where T α[1:] ≥ 0, h rises from −∞ to ∞, in
            straight lines beyond the knots.
        slope: A typical h′, of which ε is 10⁻⁸. By default one unit of h across the knots.
    """

    NAME = "direct-alpha"
    knots: Tensor
    transform: Tensor
    sums: Tensor
    at_median: Tensor  # the value basis there

    def __init__(
        self,
        knots: ArrayLike,
        degree: int = 3,
        median: float | None = None,
        transform: ArrayLike | None = None,
        slope: float | None = None,
    ) -> None:
        super().__init__()
        knots = as_numpy(knots).astype(float)
        if knots.ndim != 1 or len(knots) < 2 or not (np.isfinite(knots).all() and (np.diff(knots) > 0).all()):
            raise InputError(f"A chart needs two or more finite, strictly increasing knots, not {knots}.")
        if len(knots) > _MOST_KNOTS or degree not in range(6):
            raise InputError(f"A chart has up to {_MOST_KNOTS} knots and degree 0 to 5, not {len(knots)} and {degree}.")
        self.low = float(knots[0])
        self.high = float(knots[-1])
        self.span = float(knots[-1] - knots[0])
        self.degree = degree
        self.slope = slope
        self.median = float(np.median(knots) if median is None else median)
        self.floor = _FLOOR * (1 / self.span if slope is None else slope)
        self.basis = BSplineBasis((knots - self.low) / self.span, degree + 1)
        count = self.basis.size - 1
        transform = np.eye(count) if transform is None else as_numpy(transform).astype(float)
        if transform.ndim != 2 or len(transform) != count:
            raise InputError(f"The transform needs a row for each of {count} I-splines, and is {transform.shape}.")
        self.size = 1 + transform.shape[1]
        # Iₖ is the sum of the B-splines from k on.
        hold(self, knots=knots, transform=transform, sums=np.tri(count + 1, count, -1) @ transform)
        hold(self, at_median=self.bases(self.median)[0])

    @classmethod
    def placed(cls, y: ArrayLike, knots: int = 8, degree: int = 3) -> "Chart":
        """A chart of this `degree`, with that many `knots` at evenly spaced normal scores of the distinct `y`.

        Every y is strictly inside the two ends.
        """
        y = as_numpy(y).astype(float).ravel()
        if not np.isfinite(y).all() or len(distinct := np.unique(y)) < 2:
            raise InputError("A chart's knots need finite values that are not all the same.")
        if not isinstance(knots, int | np.integer) or not 2 <= knots <= _MOST_KNOTS:
            raise InputError(f"The number of knots is a whole number from 2 to {_MOST_KNOTS}, not {knots}.")
        # Values that differ by rounding alone count once.
        distinct = distinct[np.diff(distinct, prepend=-np.inf) > 1e-14 * abs(distinct)]
        reach = min(-special.ndtri(0.5 / len(distinct)), 3.0)
        places = np.quantile(distinct, special.ndtr(np.linspace(-reach, reach, knots)))
        places[[0, -1]] = y.min() - _MARGIN * np.ptp(y), y.max() + _MARGIN * np.ptp(y)
        return cls(places, degree, float(np.median(y)))

    def natural(self, slope: float | None = None) -> "Chart":
        """The same knots, with h″ = 0 at both ends. Otherwise the extreme y alone would set the slope of its tail.

        `slope` is as for `Chart`.
        """
        count = self.basis.size - 1
        if count < 4:
            return Chart(self.knots, self.degree, self.median, None, slope)
        ties = np.eye(count - 2)[np.r_[0, : count - 2, count - 3]] * as_numpy(self.widths())[:, None]
        return Chart(self.knots, self.degree, self.median, ties / ties.sum(0), slope)

    def bases(self, y: ArrayLike) -> tuple[Tensor, Tensor]:
        """[1, I(y) T] and [0, M(y) T] at `y`, each (..., size): the derivatives of h and of h′ in α."""
        u = (as_tensor(y, self.knots) - self.low) / self.span
        pad = torch.nn.functional.pad
        return pad(self.basis(u) @ self.sums, (1, 0), value=1.0), pad(self.basis(u, 1) @ self.sums / self.span, (1, 0))

    def curvatures(self, y: ArrayLike) -> Tensor:
        """(..., size): the derivative of h″ in α, at `y`."""
        u = (as_tensor(y, self.knots) - self.low) / self.span
        return torch.nn.functional.pad(self.basis(u, 2) @ self.sums / self.span**2, (1, 0))

    def endpoints(self) -> tuple[Tensor, Tensor]:
        """The value basis at the two ends, where every I-spline is exactly 0 and exactly 1."""
        one = self.transform.new_ones(1)
        sums = self.transform.sum(0)
        return torch.cat([one, torch.zeros_like(sums)]), torch.cat([one, sums])

    def floors(self, y: Tensor | float) -> Tensor | float:
        """The part of h at `y` that does not depend on α."""
        return self.floor * (y - self.median)

    def forward(self, y: ArrayLike, alpha: ArrayLike, offset: Tensor | float = 0.0) -> Geometry:
        y = as_tensor(y, self.knots)
        alpha = as_tensor(alpha, self.knots)
        if alpha.shape[-1:] != (self.size,):
            raise InputError(f"This chart has {self.size} coordinates, and alpha has shape {tuple(alpha.shape)}.")
        value, derivative = self.bases(y)
        lower, upper = self.endpoints()
        return Geometry(
            (value * alpha).sum(-1) + offset + self.floors(y),
            (derivative * alpha).sum(-1) + self.floor,
            alpha @ lower + offset + self.floors(self.low),
            alpha @ upper + offset + self.floors(self.high),
        )

    def inverse(self, h: ArrayLike, alpha: ArrayLike, offset: Tensor | float = 0.0) -> Tensor:
        """The y whose score is `h` − `offset` under the coefficients `alpha`, differentiable twice in h and α."""
        h = as_tensor(h, self.knots) - offset
        alpha = as_tensor(alpha, self.knots)
        target = h.masked_fill(h.isinf(), 0)
        with torch.no_grad():
            y = self._root(target, alpha)
        for _ in range(2):  # Newton steps at the root leave it there, and carry the implicit derivatives
            at = self(y, alpha)
            y = y - (at.h - target) / at.slope
        return torch.where(h.isinf(), h, y)

    def rough_inverse(self, h: Tensor, alpha: Tensor) -> Tensor:
        """About `inverse` at `h` and `alpha`, and quicker: it takes h as straight over each third of an interval."""
        thirds = self.knots[:-1, None] + self.knots.diff()[:, None] * self.knots.new_tensor([0, 1 / 3, 2 / 3])
        grid = torch.cat([thirds.flatten(), self.knots[-1:]])
        heights = alpha @ self.bases(grid)[0].mT + self.floors(grid)
        place = (heights[..., 1:-1] <= h[..., None]).sum(-1)
        low, high = (heights.expand(*place.shape, -1).gather(-1, place[..., None] + end)[..., 0] for end in (0, 1))
        return grid[place] + grid.diff()[place] * (h - low) / (high - low).clamp(min=torch.finfo(h.dtype).eps)

    def _root(self, h: Tensor, alpha: Tensor) -> Tensor:
        """Newton's method within the knot interval that holds the root, or the end beyond which it lies."""
        heights = alpha @ self.bases(self.knots)[0].mT + self.floors(self.knots)
        place = (heights <= h[..., None]).sum(-1)
        low = self.knots[(place - 1).clamp(min=0)]
        high = self.knots[place.clamp(max=len(self.knots) - 1)]
        y = (low + high) / 2
        tolerance = torch.finfo(h.dtype).eps ** 0.5 * (high - low)
        for _ in range(_MOST_STEPS):
            at = self(y, alpha)
            low = torch.where(at.h < h, y, low)
            high = torch.where(at.h < h, high, y)
            newton = y - (at.h - h) / at.slope
            last = y
            y = torch.where((newton >= low) & (newton <= high), newton, (low + high) / 2)
            if not plain_values((y - last).abs() > tolerance).any():
                break
        return y

    def widths(self) -> Tensor:
        """The I-splines' coefficients in the map h = y − low."""
        return self.basis.greville().diff() * self.span

    def record(self) -> Record:
        arrays = {"knots": self.knots.tolist(), "transform": self.transform.tolist()}
        return {"name": self.NAME, "degree": self.degree, "median": self.median, "slope": self.slope, **arrays}

    @classmethod
    def from_record(cls, name: str, **settings: Unpack[_Settings]) -> "Chart":
        if name != cls.NAME:
            raise InputError(f"The coefficients belong to the chart {name!r}, and cannot be read as {cls.NAME!r}.")
        return cls(**settings)

    def extra_repr(self) -> str:
        return f"{self.NAME}, {self.size} coordinates on [{self.low:g}, {self.high:g}]"
