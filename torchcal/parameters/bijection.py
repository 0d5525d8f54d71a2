"""The map from unconstrained, dimensionless coordinates z to parameter values."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from torchcal.arrays import hold

# The shares of a prior below an extent's `low` and `high`, which for a normal lie one standard deviation out.
LOW = 0.16
HIGH = 0.84
DRAWS_FOR_EXTENT = 200  # of a prior without quantiles. An extent only sets scales, so it may be rough


class Extent(NamedTuple):
    """Where the values of some columns lie. `origin` is NaN except on those that move in log(θ − origin)."""

    lower: np.ndarray
    upper: np.ndarray
    origin: np.ndarray
    low: np.ndarray  # the prior's 16%, 50% and 84% points
    median: np.ndarray
    high: np.ndarray

    @classmethod
    def from_bounds(cls, lower: np.ndarray, upper: np.ndarray) -> "Extent":
        """For columns of which nothing else is known."""
        bounded = np.isfinite(lower) & np.isfinite(upper)
        step = np.where(bounded, (upper - lower) / 2, 1.0)
        median = np.where(bounded, lower + step, np.clip(0.0, lower + step, upper - step))
        return cls(lower, upper, np.full(lower.shape, np.nan), median - step / 2, median, median + step / 2)


class Bijection(nn.Module):
    """θ = centre + scale · (z + softplus(a − z) − softplus(z − b)), with a and b the scaled bounds.

    The map is linear away from the bounds, so linear correlations stay linear, and approaches each bound
    exponentially. For priors that span decades it gives log(θ − origin) in place of θ.
    """

    lower: Tensor
    upper: Tensor
    origin: Tensor
    logarithmic: Tensor | None
    centre: Tensor
    scale: Tensor
    a: Tensor
    b: Tensor
    log_scale: Tensor

    def __init__(self, extent: Extent) -> None:
        super().__init__()
        logarithmic = ~np.isnan(extent.origin)
        origin = np.nan_to_num(extent.origin)
        with np.errstate(divide="ignore", invalid="ignore"):
            lower, upper, low, centre, high = (
                np.where(logarithmic, np.log(value - origin), value)
                for value in (extent.lower, extent.upper, extent.low, extent.median, extent.high)
            )
        scale = (high - low) / 8  # a quarter of a standard deviation: a wider bend curves the posterior's ridges
        a = (lower - centre) / scale
        b = (upper - centre) / scale
        self.bounded = bool(np.isfinite([a, b]).any())
        hold(self, lower=extent.lower, upper=extent.upper, centre=centre, scale=scale, a=a, b=b, origin=origin)
        hold(self, logarithmic=logarithmic if logarithmic.any() else None)
        hold(self, log_scale=np.log(-scale * np.expm1(a - b)).sum())

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """θ and log |det ∂θ/∂z|."""
        log_jacobian = self.log_scale
        if self.bounded:
            below = softplus(self.a - z, threshold=40)
            above = softplus(z - self.b, threshold=40)
            z = z + below - above
            log_jacobian = log_jacobian - (below + above).sum(-1)
        theta = torch.addcmul(self.centre, self.scale, z)
        if self.logarithmic is not None:
            exponent = torch.where(self.logarithmic, theta, 0)
            theta = torch.where(self.logarithmic, self.origin + exponent.exp(), theta)
            log_jacobian = log_jacobian + exponent.sum(-1)
        if self.bounded:  # rounding can overstep by an ulp
            theta = theta.clamp(self.lower, self.upper)
        return theta, log_jacobian.expand(z.shape[:-1])

    def inverse(self, theta: Tensor) -> Tensor:
        limits = torch.finfo(theta.dtype)
        if self.logarithmic is not None:
            theta = torch.where(self.logarithmic, (theta - self.origin).clamp(min=limits.tiny).log(), theta)
        y = (theta - self.centre) / self.scale
        below, above = ((-gap.expm1()).clamp(min=limits.eps).log() for gap in (self.a - y, y - self.b))
        return y + below - above
