"""The metric that trajectories move in, as a root R of the inverse mass R Rᵀ. Its methods take rows.

Both kinds are the geometric mean of Cov(z) and Cov(gradient)⁻¹. For a Gaussian that is its covariance, from any
points that span the space, converged or not.
"""

import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchcal.devices import precise

_LEAST_STRETCH = 1.3  # of a direction's width over its diagonal one, or the reverse; less is mostly noise
_MOST_DIRECTIONS = 192
_MOST_POINTS = 512  # for a low-rank metric, whose cost is their cube
_RIDGE = 1e-5
_ENTRIES_FOR_FREE = 10_000  # of a dense root, in the time of the further calls that a low-rank one makes


class Dense(NamedTuple):
    root: Tensor  # (..., d, d)

    def push(self, momentum: Tensor) -> Tensor:
        """R p"""
        return momentum @ self.root.mT

    def pull(self, gradient: Tensor) -> Tensor:
        """Rᵀ g"""
        return gradient @ self.root

    def whiten(self, z: Tensor) -> Tensor:
        """R⁻¹ z"""
        return torch.linalg.solve(self.root, z.mT).mT


class LowRank(NamedTuple):
    """R = diag(scale) (I + U diag(stretch − 1) Uᵀ), with orthonormal columns U, as in nutpie."""

    scale: Tensor
    directions: Tensor
    stretch: Tensor

    def _stretched(self, x: Tensor, stretch: Tensor) -> Tensor:
        return torch.addmm(x, x @ self.directions * (stretch - 1), self.directions.mT)

    def push(self, momentum: Tensor) -> Tensor:
        return self.scale * self._stretched(momentum, self.stretch)

    def pull(self, gradient: Tensor) -> Tensor:
        return self._stretched(self.scale * gradient, self.stretch)

    def whiten(self, z: Tensor) -> Tensor:
        return self._stretched(z / self.scale, 1 / self.stretch)

    def quickest(self) -> "Metric":
        """The same metric, in the form that is cheaper to multiply by."""
        ndim, rank = self.directions.shape
        if ndim**2 > 2 * ndim * rank + _ENTRIES_FOR_FREE:
            return self
        return Dense(self.push(torch.eye(ndim, dtype=self.scale.dtype, device=self.scale.device)).mT.contiguous())


Metric: TypeAlias = Dense | LowRank


def spans(points: int, ndim: int) -> bool:
    """Whether this many of a chain's points can be trusted to span the space."""
    return points > 3 * ndim


def dense_root(z: Tensor, gradient: Tensor, complete: bool = False) -> Tensor:
    """`complete` promises that the points span the space."""
    scale, x, slope = _scaled(z, gradient)
    # The same ridge on both matrices leaves a direction that the points do not span at its diagonal scale.
    ridge = 1e-9 if complete or spans(*z.shape) else 0.3
    return (scale[:, None] * _root_of_mean(_covariance(x, ridge), _covariance(slope, ridge))).to(z)


def low_rank(z: Tensor, gradient: Tensor) -> LowRank:
    """Within the span of the points and their gradients, the directions that a diagonal gets most wrong."""
    scale, x, slope = _scaled(z, gradient)
    rows = torch.linspace(0, len(z) - 1, min(len(z), _MOST_POINTS), device=x.device).long()
    x, slope = ((values - values.mean(0))[rows] for values in (x, slope))
    basis, triangle = torch.linalg.qr(torch.cat([x, slope]).mT)
    ridge = _RIDGE * torch.eye(len(triangle), dtype=x.dtype, device=x.device)
    root = _root_of_mean(*(part @ part.mT / len(rows) + ridge for part in triangle.chunk(2, 1)))
    variances, vectors = torch.linalg.eigh(root @ root.mT)
    log_stretch = (variances.log() / 2).nan_to_num(0, 0, 0)
    kept = log_stretch.abs().argsort(descending=True)[:_MOST_DIRECTIONS]
    kept = kept[log_stretch[kept].abs() > math.log(_LEAST_STRETCH)]
    return LowRank(scale.to(z), (basis @ vectors[:, kept]).to(z), log_stretch[kept].exp().to(z))


def _scaled(z: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The best diagonal, and the points and gradients in its units."""
    z = precise(z)
    gradient = precise(gradient)
    # A few enormous gradients, far from the bulk, would set the scale for all.
    size = (gradient / gradient.abs().median(0).values.clamp(min=1e-100)).norm(dim=1)
    gradient = gradient * (10 * size.median() / size).clamp(max=1).nan_to_num(1)[:, None]
    scale = (z.std(0) / gradient.std(0)).sqrt()
    scale = torch.where(scale.isfinite() & (scale > 0), scale, 1.0)
    return scale, z / scale, gradient * scale


def _root_of_mean(spread: Tensor, stiffness: Tensor) -> Tensor:
    half, inverse_half = _powers(stiffness, 0.5, -0.5)
    return inverse_half @ _powers(half @ spread @ half, 0.25)[0]


def _covariance(x: Tensor, ridge: float) -> Tensor:
    covariance = torch.atleast_2d(x.T.cov())
    return covariance + torch.diag(ridge * covariance.diagonal() + 1e-30)


def _powers(matrix: Tensor, *exponents: float) -> list[Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return [vectors * values.clamp(min=1e-16 * values[-1]) ** exponent @ vectors.mT for exponent in exponents]
