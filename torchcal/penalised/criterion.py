"""The REML or Laplace score V(ρ) of ρ = log λ, with its gradient and its Hessian-vector product.

With H the penalised information and β the penalised mode, ∂V/∂ρⱼ = (qⱼ + tⱼ − dⱼ)/2, where
qⱼ = λⱼ βᵀSⱼβ/φ, tⱼ = tr(H⁻¹ dH/dρⱼ) and dⱼ = λⱼ tr(S⁺Sⱼ).
"""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from math import isfinite
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchcal.arrays import device_of
from torchcal.errors import InputError
from torchcal.likelihoods.families import Family
from torchcal.penalised.arrow import Arrow, Factor
from torchcal.penalised.design import Design, Layout, find_atoms
from torchcal.penalised.halving import halved
from torchcal.penalised.penalties import Entries, Penalties, PseudoDeterminant, rotated
from torchcal.penalised.pooling import Pool

_MOST_STEPS = 200
_MOST_HALVINGS = 50
_DECREMENT = 1e-9  # one more Newton step from here is exact to rounding
_ALIASED = 1e-11  # the share of a column's information that the others must leave to it
_DIFFERENCE = 1e-4  # in log λ, for a Hessian by central differences


class NoMode(InputError):
    """The penalised likelihood has no maximum that can be found at these smoothing parameters."""


class Criterion:
    """`name` describes a column for messages. `prior` is a log density of ρ, in torch, which V then includes.

    V also includes the priors of the `pools`. It is computed on the device of the `offset`.
    """

    design: Layout
    pools: Sequence[Pool] = ()

    def __init__(
        self,
        matrices: Sequence[sparse.csr_array],
        entries: Entries,
        family: Family,
        offset: Tensor | float = 0.0,
        coef: np.ndarray | None = None,
        name: Callable[[int], str] = "column {} of X".format,
        prior: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        n, p = matrices[0].shape
        entries, self.rotation, unit = rotated(entries, p)
        if self.rotation.nnz > p:
            matrices = [matrix @ self.rotation for matrix in matrices]
        self.design = design = Design(matrices, find_atoms(matrices, unit), device_of(offset))
        self.penalties = Penalties(entries, design)
        self.family = family
        self.name = name
        self.prior = prior
        zero = design.padding.new_zeros(n, len(matrices))
        self.base = zero + offset - family.origin
        self.coef = None if coef is None else design.packed(self.rotation.T @ coef)
        eta = zero if self.coef is None else self.base + design.times(self.coef)
        if not family.log_prob(eta).isfinite().all():
            raise InputError("The likelihood is zero at the starting coefficients. Give coef= where it is not.")
        slope, curvature = family.derivatives(eta, 2)[:2]
        weights = _positive(-curvature)
        self.gram = design.gram(weights).plus_diagonal(design.padding)
        self.working = design.transposed(slope + (weights * (eta - self.base)[:, None]).sum(-1))
        self.balance = self.penalties.balance(self.gram.diagonal())
        self.require_identified()

    def pooled(self, pools: Sequence[Pool]) -> Self:
        """The same criterion under these pools. A pool's axes are balanced alike, whatever each group's size."""
        if not pools:
            return self
        other = copy.copy(self)
        other.pools = pools
        other.prior = lambda rho: torch.stack([pool.log_prior(rho) for pool in pools]).sum()
        other.balance = self.balance.clone()
        for pool in pools:
            other.balance[pool.axes] = self.balance[pool.axes].median()
        return other

    def _describe(self, size: Tensor) -> str:
        """The column in which a vector of the solver's coefficients is largest."""
        return self.name(int(np.argmax(abs(self.rotation) @ self.design.by_column(size))))

    def require_identified(self) -> None:
        # Penalties as strong as this leave only their null spaces to the data, and are still far from rounding.
        matrix = self.penalties.added_to(self.gram, self.balance.exp())
        share = Factor(matrix).pivots.square() / matrix.diagonal()
        if (aliased := ~(share > _ALIASED)).any():
            first = aliased & (aliased.cumsum(0) == 1)
            cause = (
                "a combination of other columns"
                if matrix.diagonal()[first] > 0
                else "zero on every row that has weight"
            )
            raise InputError(
                f"The model is not identifiable: {self._describe(first.double())} is {cause}, and no penalty "
                "bounds it. Remove or penalise it; if it varies little beside its mean, centre it."
            )

    def at(self, rho: Tensor, near: "Point | None" = None) -> "Point":
        lam = rho.exp()
        if near is not None:
            return Point(self, rho, *self._mode(lam, near.coef, near.eta))
        coef = Factor(self.penalties.added_to(self.gram, lam)).solve(self.working) if self.coef is None else self.coef
        return Point(self, rho, *self._mode(lam, coef, self.base + self.design.times(coef)))

    def loss(self, lam: Tensor, coef: Tensor, eta: Tensor) -> float:
        return float(coef @ self.penalties.times(lam, coef) / 2 - self.family.log_prob(eta).sum())

    def factor(self, lam: Tensor, weights: Tensor) -> Factor:
        gram = self.gram if self.family.quadratic else self.design.gram(weights).plus_diagonal(self.design.padding)
        return Factor(self.penalties.added_to(gram, lam))

    def reporting_factor(self, point: "Point") -> Factor:
        """Of the information behind the covariance and the degrees of freedom."""
        return self.factor(point.lam, self.family.information(point.eta))

    def _mode(self, lam: Tensor, coef: Tensor, eta: Tensor) -> tuple[Tensor, Tensor, Factor]:
        """Newton's method. η is updated by differences, so that a large mean does not add noise to each score."""
        arrived = False
        for _ in range(_MOST_STEPS):
            slope, curvature = self.family.derivatives(eta, 2)[:2]
            factor = self.factor(lam, -curvature)
            if arrived:
                return coef, eta, factor
            if not isfinite(factor.logdet):
                factor = self.factor(lam, _positive(-curvature))
            if not isfinite(factor.logdet):
                raise self.unbounded(coef)
            gradient = self.design.transposed(slope) - self.penalties.times(lam, coef)
            step = factor.solve(gradient)
            move = self.design.times(step)
            if self.family.quadratic:
                return coef + step, eta + move, factor
            decrement = float(gradient @ step)
            arrived = decrement < _DECREMENT
            if arrived and (move.abs() > 1e-3 * (1 + eta.abs())).any():
                raise self.unbounded(step)
            length = 1.0 if arrived else self._step_length(lam, coef, eta, step, move, decrement)
            coef = coef + length * step
            eta = eta + length * move
        raise self.unbounded(step)

    def _step_length(
        self, lam: Tensor, coef: Tensor, eta: Tensor, step: Tensor, move: Tensor, decrement: float
    ) -> float:
        def attempt(length: float) -> tuple[float, float]:
            return self.loss(lam, coef + length * step, eta + length * move), length

        length = halved(attempt, self.loss(lam, coef, eta), tries=_MOST_HALVINGS, gain=1e-4 * decrement)
        if length is None:
            raise NoMode(
                "No step raises the penalised likelihood. Check that it is finite and that its derivatives are right."
            )
        return length

    def unbounded(self, direction: Tensor) -> NoMode:
        return NoMode(
            f"The likelihood keeps rising as {self._describe(direction.abs() * self.gram.diagonal().sqrt())} goes to "
            "infinity. This is perfect separation: it picks out rows whose outcomes are all alike, or all zero. "
            "Remove it, merge levels, or give it a penalty, as a random effect has."
        )


def _positive(weights: Tensor) -> Tensor:
    """The nearest positive semi-definite matrices, for likelihoods that are not concave."""
    if weights.shape[1] == 1:
        return weights.clamp(min=0)
    values, vectors = torch.linalg.eigh(weights.nan_to_num(0, 0, 0))
    return vectors * values.clamp(min=0)[:, None] @ vectors.mT


def _contract(tensor: Tensor, other: Tensor) -> Tensor:
    """Sums the last axes of (rows, ..., *axes) against (rows, *axes)."""
    shape = (len(other), *[1] * (tensor.ndim - other.ndim), -1)
    return (tensor.flatten(1 - other.ndim) * other.reshape(shape)).sum(-1)


class Point:
    """The mode at one ρ. Derivatives of the score are computed when first asked for."""

    def __init__(self, criterion: Criterion, rho: Tensor, coef: Tensor, eta: Tensor, factor: Factor) -> None:
        self.criterion = criterion
        self.design = criterion.design
        self.penalties = criterion.penalties
        self.rho = rho
        self.lam = rho.exp()
        self.coef = coef
        self.eta = eta
        self.factor = factor
        self.loss = criterion.loss(self.lam, coef, eta)
        self.pseudo = PseudoDeterminant(self.penalties, self.lam, factor.matrix)
        fit, self.scale = criterion.family.profile(self.loss, self.penalties.null_dimension)
        self.score = fit + (factor.logdet - self.pseudo.value) / 2
        if criterion.prior:
            self.score -= float(criterion.prior(rho))
        if not isfinite(self.score):
            raise NoMode("The score is not finite at these smoothing parameters. Try others, or rescale X and y.")

    @cached_property
    def q(self) -> Tensor:
        return self.lam * self.penalties.forms(self.coef, self.coef) / self.scale

    @cached_property
    def _third(self) -> tuple[Tensor, Tensor, Tensor]:
        """The likelihood's third derivative, the leverages, and u = H⁻¹ ∂log|H|/∂β."""
        third = self.criterion.family.derivatives(self.eta, 3)[2]
        leverages = self.design.leverages(self.factor.inverse)
        return third, leverages, self.factor.solve(-self.design.transposed(_contract(third, leverages)))

    @cached_property
    def t(self) -> Tensor:
        t = self.penalties.traces(self.factor.inverse)
        if not self.criterion.family.quadratic:  # H also moves through β, by dβ/dρⱼ = −λⱼH⁻¹Sⱼβ
            t = t - self.penalties.forms(self._third[2], self.coef)
        return self.lam * t

    @cached_property
    def prior_gradient(self) -> Tensor:
        prior = self.criterion.prior
        return -torch.autograd.functional.vjp(prior, self.rho)[1] if prior else torch.zeros_like(self.rho)

    def prior_hessian_times(self, v: Tensor) -> Tensor:
        prior = self.criterion.prior
        return -torch.autograd.functional.vhp(prior, self.rho, v)[1] if prior else torch.zeros_like(v)

    @cached_property
    def gradient(self) -> Tensor:
        return (self.q + self.t - self.pseudo.d) / 2 + self.prior_gradient

    def information(self, axes: Tensor) -> Tensor:
        """The expected ∂²V/∂ρⱼ² = ½ tr[(S⁺ − H⁻¹) λⱼSⱼ]², on the axes of a mask that lie in different atoms."""
        prior = self.pseudo.inverse(self.factor.matrix)
        blocks = prior.blocks - self.factor.inverse.blocks
        corner = prior.corner - self.factor.inverse.corner
        S = self.penalties.added_to(prior.zeros(), self.lam * axes)
        product = Arrow(blocks @ S.blocks @ blocks, S.links, corner @ S.corner @ corner)
        return (self.lam * self.penalties.traces(product) / 2).clamp(min=0)

    def under(self, criterion: Criterion) -> "Point":
        """The same mode, under a criterion that differs only in its prior."""
        return type(self)(criterion, self.rho, self.coef, self.eta, self.factor)

    @cached_property
    def _fourth(self) -> Tensor:
        return _contract(self.criterion.family.derivatives(self.eta, 4)[3], self._third[1])

    def hessian_times(self, v: Tensor) -> Tensor:
        """∇²V v, by implicit differentiation of the mode."""
        family = self.criterion.family
        design = self.design
        penalties = self.penalties
        factor = self.factor
        if family.order < 4 and not family.quadratic:
            return self.differenced_hessian_times(v)
        pull = penalties.times(self.lam * v, self.coef)
        dcoef = -factor.solve(pull)
        dq = v * self.q + 2 * self.lam * penalties.forms(dcoef, self.coef) / self.scale
        if family.estimates_scale:
            dq = dq - self.q * (self.coef @ pull) / (2 * self.loss)
        if family.quadratic:
            dt = penalties.traces(factor.inverse_change(penalties.added_to(factor.matrix.zeros(), self.lam * v)))
        else:
            third, _, u = self._third
            deta = design.times(dcoef)
            dH: Arrow = penalties.added_to(design.gram(-_contract(third, deta)), self.lam * v)
            dinverse = factor.inverse_change(dH)
            rows = _contract(self._fourth, deta) + _contract(third, design.leverages(dinverse))
            du = factor.solve(-design.transposed(rows) - dH.times(u))
            dt = penalties.traces(dinverse) - penalties.forms(du, self.coef) - penalties.forms(u, dcoef)
        return (dq + v * self.t + self.lam * dt - self.pseudo.change(v)) / 2 + self.prior_hessian_times(v)

    def differenced_hessian_times(self, v: Tensor) -> Tensor:
        """∇²V v, by central differences of the gradient."""
        if not v.any():
            return torch.zeros_like(v)
        h = _DIFFERENCE / v.abs().max()
        up, down = (self.criterion.at(self.rho + sign * h * v, self).gradient for sign in (1, -1))
        return (up - down) / (2 * h)
