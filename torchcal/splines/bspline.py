"""B-splines, as a table of polynomial pieces that torch can evaluate and differentiate."""

from math import factorial, perm

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import BSpline
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.errors import InputError


class BSplineBasis(nn.Module):
    """The B-splines of one degree on increasing `knots`, of which the first and last are the ends of the range.

    Beyond the ends each function continues as a straight line or, if `cyclic`, repeats. Calling it on x gives
    (..., size), the value of each function, differentiable in x.

    Example:
        ```python
        basis = BSplineBasis([0, 0.3, 0.6, 1])
        values, slopes = basis(x), basis(x, derivative=1)
        ```
    """

    knots: Tensor
    taylor: Tensor  # (power, interval, the degree + 1 functions that are not zero there)

    def __init__(self, knots: ArrayLike, degree: int = 3, cyclic: bool = False) -> None:
        super().__init__()
        knots = as_numpy(knots).astype(float)
        if knots.ndim != 1 or len(knots) < 2 or not (np.isfinite(knots).all() and (np.diff(knots) > 0).all()):
            raise InputError(f"A spline needs two or more finite, strictly increasing knots, not {knots}.")
        if degree < 1:
            raise InputError(f"A spline's degree is at least 1, not {degree}.")
        intervals = len(knots) - 1
        self.degree = degree
        self.cyclic = cyclic
        self.size = intervals + (0 if cyclic else degree)
        turns, place = np.divmod(np.arange(-degree, intervals + degree + 1), intervals)
        extended = knots[place] + turns * (knots[-1] - knots[0]) if cyclic else np.pad(knots, degree, "edge")
        # Functions degree + 1 apart never overlap, so that degree + 1 splines hold them all.
        combs = BSpline(extended, np.eye(degree + 1)[np.arange(intervals + degree) % (degree + 1)], degree)
        active = (np.arange(intervals)[:, None] + np.arange(degree + 1)) % (degree + 1)
        taylor = [np.take_along_axis(combs(extended[degree:][:intervals], p), active, 1) for p in range(degree + 1)]
        hold(self, knots=knots, taylor=np.stack([values / factorial(p) for p, values in enumerate(taylor)]))

    def forward(self, x: ArrayLike, derivative: int = 0) -> Tensor:
        """(..., size): each function, or its derivative, at x."""
        x = as_tensor(x, self.knots)
        low = self.knots[0]
        high = self.knots[-1]
        if self.cyclic:
            return self.pieces(low + (x - low) % (high - low), derivative)
        inside = torch.where(x < low, low, torch.where(x > high, high, x))
        values = self.pieces(inside, derivative)
        beyond = (x - inside)[..., None]
        if derivative == 0:
            return torch.addcmul(values, beyond, self.pieces(inside, 1))
        return values if derivative == 1 else values * (beyond == 0)

    def pieces(self, x: Tensor, derivative: int = 0) -> Tensor:
        """As a call, but beyond the ends the last polynomial pieces continue."""
        interval = torch.bucketize(x.detach().contiguous(), self.knots[1:-1], right=True)
        t = (x - self.knots[interval])[..., None]
        values = x.new_zeros(*x.shape, self.degree + 1)
        for power in range(self.degree, derivative - 1, -1):
            values = torch.addcmul((perm(power, derivative) * self.taylor[power])[interval], values, t)
        columns = (interval[..., None] + torch.arange(self.degree + 1, device=x.device)) % self.size
        return x.new_zeros(*x.shape, self.size).scatter_add(-1, columns, values)

    def gram_root(self, derivative: int = 0) -> Tensor:
        """R with RᵀR = ∫ B⁽ᵈ⁾ B⁽ᵈ⁾ᵀ dx over the range, by exact quadrature."""
        nodes, weights = (as_tensor(a, self.knots) for a in np.polynomial.legendre.leggauss(self.degree + 1))
        half = self.knots.diff()[:, None] / 2
        values = self(self.knots[:-1, None] + half * (nodes + 1), derivative)
        return ((half * weights).sqrt()[..., None] * values).flatten(0, 1)

    def greville(self) -> Tensor:
        """The coefficients of the function f(x) = x."""
        if self.cyclic:
            raise InputError("A cyclic spline cannot hold the function f(x) = x.")
        repeats = self.degree - 1
        padded = torch.cat([self.knots[:1].expand(repeats), self.knots, self.knots[-1:].expand(repeats)])
        return padded.unfold(0, self.degree, 1).mean(1)

    def extra_repr(self) -> str:
        return f"size={self.size}, degree={self.degree}, cyclic={self.cyclic}"
