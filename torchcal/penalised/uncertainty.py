"""The coefficients' covariance with the uncertainty of ρ = log λ in it.

Write β = β̂(ρ) + R(ρ) z, with R Rᵀ = V and z standard normal. Along a direction in which the penalty changes by Ṡ,
β̂ moves by −V Ṡ β̂ and R by −V Ṡ R/2. Both add variance, summed over the principal directions of ρ's own posterior.
This is the correction of Wood, Pya and Säfken (2016), JASA 111, 1548, with a root that needs no order of the columns.

That expansion sees nothing where λ has run to infinity, although a gentle curve may still be plausible. So a λ on the
border that the data leave in doubt is integrated out instead.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.penalised import selection
from torchcal.penalised.arrow import Arrow, Factor
from torchcal.penalised.criterion import NoMode, Point

_PRIOR_PRECISION = 0.1  # of ρ, where the score is flat: a linear expansion says nothing of larger changes
_IN_DOUBT = 1.5  # the score's curvature in ρ, for a curve with about three degrees of freedom beyond its line
_PRIOR_SIZE = 5.0  # the prior's median of such a curve's size, in standard errors
_REACH = 14.0  # of the grid in ρ, to each side
_SPACING = 0.25  # of that grid
_NULL = 1e-14
_RESOLVED = 1e-8


class Spread(NamedTuple):
    """A covariance blocks ⊕ 0 + root rootᵀ in the solver's order, in units of the scale φ."""

    blocks: Tensor
    root: Tensor

    def trace_with(self, matrix: Arrow) -> float:
        local, shared = self.root.tensor_split([len(self.root) - len(matrix.corner)])
        local = local.reshape(*matrix.links.shape[:2], self.root.shape[1])
        of_atoms = (local * (matrix.blocks @ local + 2 * matrix.links @ shared)).sum()
        return float((self.blocks * matrix.blocks).sum() + of_atoms + (shared * (matrix.corner @ shared)).sum())


def widened(point: Point, factor: Factor, integrates: bool = True) -> Spread:
    """`factor` is of the penalised information at this `point`, which minimises the score.

    Unless it `integrates`, every λ is expanded.
    """
    penalties = point.penalties
    nothing = factor.matrix.zeros()
    inverse = factor.block_inverse
    blocks = inverse.clone()
    stretch = torch.eye(len(factor.corner_root), dtype=inverse.dtype, device=inverse.device)
    shifts = []

    def pull(direction: Tensor) -> Tensor:
        return penalties.times(point.lam * direction, point.coef) / point.scale**0.5

    def of_atoms_roots(change: Arrow) -> Tensor:
        relative = inverse @ change.blocks / 2
        return relative @ inverse @ relative.mT

    joint = selection.joint_directions(point)
    hessian = _hessian(point, joint)
    is_expanded = joint.new_ones(len(joint), dtype=torch.bool)
    for i, direction in enumerate(joint):
        if integrates and hessian[i, i] < _IN_DOUBT and _is_alone_on_border(point, direction):
            stretch += _integrated(point, factor, direction)
            is_expanded[i] = False

    values, vectors = torch.linalg.eigh(hessian[is_expanded][:, is_expanded])
    for direction in (vectors * (values.abs() + _PRIOR_PRECISION).rsqrt()).mT @ joint[is_expanded]:
        change = penalties.added_to(nothing, point.lam * direction)
        relative = factor.corner_root.mT @ change.corner @ factor.corner_root / 2
        stretch += relative @ relative
        blocks += of_atoms_roots(change)
        shifts.append(factor.solve(pull(direction))[:, None])

    for direction in _within_atoms(point, joint):
        shift = inverse @ nothing.split(pull(direction))[0]
        blocks += shift @ shift.mT + of_atoms_roots(penalties.added_to(nothing, point.lam * direction))
    return Spread(blocks, torch.cat([factor.root() @ torch.linalg.cholesky(stretch), *shifts], 1))


def _hessian(point: Point, directions: Tensor) -> Tensor:
    """Of the score along these directions. If it cannot be had, it is so large that they add nothing."""
    with suppress(NoMode):
        rows = [directions @ point.hessian_times(direction) for direction in directions]
        if rows and (hessian := torch.stack(rows)).isfinite().all():
            return (hessian + hessian.mT) / 2
    return 1e30 * torch.eye(len(directions)).to(directions)


def _is_alone_on_border(point: Point, direction: Tensor) -> bool:
    in_atoms = point.penalties.axis[: point.penalties.in_blocks]
    is_pooled = any(direction[pool.axes].any() for pool in point.criterion.pools)
    return bool(direction.sum() == 1) and not is_pooled and not direction[in_atoms].any()


def _integrated(point: Point, factor: Factor, direction: Tensor) -> Tensor:
    """What one λ's posterior adds to the covariance of z on the border, where the likelihood is taken as quadratic.

    Write its penalty as L Lᵀ, and LᵀR = U diag(√m) Wᵀ. If λ becomes x λ, then along W, with b = UᵀLᵀβ̂ and
    k = (x − 1)/(1 − m + x m), z has the mean −√m k b and the variance 1 − m k.
    """
    S = point.penalties.added_to(factor.matrix.zeros(), point.lam * direction).corner
    own = S.diagonal() > 0
    sizes = S.diagonal()[own].sqrt()
    values, vectors = torch.linalg.eigh(S[own][:, own] / sizes / sizes[:, None])
    L = (sizes[:, None] * vectors * values.abs().sqrt())[:, values > _NULL * values[-1]]
    U, singular, Wt = torch.linalg.svd(L.mT @ factor.corner_root[own], full_matrices=False)
    m = singular.square()
    b = factor.matrix.split(point.coef)[1][own] @ L @ U / point.scale**0.5
    others = (1 - m).clamp(min=_NULL)  # the share of the precision that is from the data and from other penalties
    of_prior = U.mT @ L.mT @ point.pseudo.inverse(factor.matrix).corner[own][:, own] @ L @ U
    share = torch.linalg.eigvalsh(of_prior).clamp(0, 1)  # this penalty's, of the prior's precision
    share = share.masked_fill(share > 1 - 1e-11, 1)

    # At t = 0 the penalty is as strong as the data on its gentlest function, whose size has a half-Cauchy prior.
    balance = (1 / m - 1 / of_prior.diagonal())[m > _RESOLVED * m[0]].clamp(min=_NULL).max().log()
    t = torch.arange(min(-float(balance), 0) - _REACH, _REACH, _SPACING, dtype=m.dtype, device=m.device)
    x = (t + balance).exp()[:, None]
    divisor = others + x * m
    k = (x - 1) / divisor
    evidence = ((1 - share + x * share).log() - divisor.log() - k * b.square()).sum(1) / 2
    weights = (evidence - (t / 2 + math.log(_PRIOR_SIZE)).cosh().log()).softmax(0)
    means = singular * k * b
    return Wt.mT @ (means.mT * weights @ means + (-weights @ (m * k)).clamp(min=0).diag()) @ Wt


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
