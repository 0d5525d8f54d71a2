"""The coefficients' covariance with the uncertainty of ρ = log λ in it.

Write β = β̂(ρ) + R(ρ) z, with R Rᵀ = V and z standard normal. Along a direction in which the penalty changes by Ṡ,
β̂ moves by −V Ṡ β̂ and R by −V Ṡ R/2. Both add variance, summed over the principal directions of ρ's own posterior.
This is the correction of Wood, Pya and Säfken (2016), JASA 111, 1548, with a root that needs no order of the columns.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.penalised import selection
from torchcal.penalised.arrow import Arrow, Factor
from torchcal.penalised.criterion import NoMode, Point

_PRIOR_PRECISION = 0.1  # of ρ, where the score is flat: a linear expansion says nothing of larger changes


class Spread(NamedTuple):
    """A covariance blocks ⊕ 0 + root rootᵀ in the solver's order, in units of the scale φ."""

    blocks: Tensor
    root: Tensor

    def trace_with(self, matrix: Arrow) -> float:
        local, shared = self.root.tensor_split([len(self.root) - len(matrix.corner)])
        local = local.reshape(*matrix.links.shape[:2], self.root.shape[1])
        of_atoms = (local * (matrix.blocks @ local + 2 * matrix.links @ shared)).sum()
        return float((self.blocks * matrix.blocks).sum() + of_atoms + (shared * (matrix.corner @ shared)).sum())


def widened(point: Point, factor: Factor) -> Spread:
    """`factor` is of the penalised information at this `point`, which minimises the score."""
    penalties = point.penalties
    nothing = factor.matrix.zeros()
    inverse = factor.block_inverse
    blocks = inverse.clone()
    stretch = torch.eye(len(factor.corner_root), dtype=inverse.dtype)
    shifts = []

    def pull(direction: Tensor) -> Tensor:
        return penalties.times(point.lam * direction, point.coef) / point.scale**0.5

    def of_atoms_roots(change: Arrow) -> Tensor:
        relative = inverse @ change.blocks / 2
        return relative @ inverse @ relative.mT

    joint = selection.joint_directions(point)
    for direction in _principal(point, joint):
        change = penalties.added_to(nothing, point.lam * direction)
        relative = factor.corner_root.mT @ change.corner @ factor.corner_root / 2
        stretch += relative @ relative
        blocks += of_atoms_roots(change)
        shifts.append(factor.solve(pull(direction))[:, None])

    for direction in _within_atoms(point, joint):
        shift = inverse @ nothing.split(pull(direction))[0]
        blocks += shift @ shift.mT + of_atoms_roots(penalties.added_to(nothing, point.lam * direction))
    return Spread(blocks, torch.cat([factor.root() @ torch.linalg.cholesky(stretch), *shifts], 1))


def _principal(point: Point, directions: Tensor) -> Tensor:
    """Independent changes of ρ, each of one posterior standard deviation, that span these directions."""
    with suppress(NoMode):
        rows = [directions @ point.hessian_times(direction) for direction in directions]
        if rows and (hessian := torch.stack(rows)).isfinite().all():
            values, vectors = torch.linalg.eigh((hessian + hessian.mT) / 2)
            return (vectors * (values.abs() + _PRIOR_PRECISION).rsqrt()).mT @ directions
    return directions[:0]


def _within_atoms(point: Point, joint: Tensor) -> list[Tensor]:
    """One standard deviation on each axis that is an atom's own. Atoms are independent, so they share a vector."""
    remaining = joint[joint.sum(1) == 1].sum(0) == 0
    directions = []
    for pool in point.criterion.pools:
        members = torch.zeros_like(remaining)
        members[pool.axes] = remaining[pool.axes]
        remaining = remaining & ~members
        directions.append(members * (point.information(members) + pool.spread**-2).rsqrt())
    if remaining.any():
        directions.append(remaining * (point.information(remaining) + _PRIOR_PRECISION).rsqrt())
    return directions
