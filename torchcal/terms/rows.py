"""Errors that correlate several observables at each point, and no point with another."""

import copy
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor, nn
from torch.func import functional_call

from torchcal.arrays import StateDict, UserData, as_numpy, as_tensor, freeze, hold, numeric_or_opaque
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution import Call, CallFunction, Context
from torchcal.parameters import Parameter
from torchcal.parameters.joint import PriorLike
from torchcal.terms.term import Coords, On, Points, Term


@runtime_checkable
class HasFactor(Protocol):
    def factor(self, a: Tensor) -> ArrayLike:
        """(points, K, K): a root L of each point's covariance L Lᵀ."""


class RowFactors(nn.Module):
    """A module with a `factor` that knows how to read its covariates, and what priors suit its coefficients."""

    def covariates(self, a: ArrayLike) -> Tensor:
        """`a` as the tensor that `factor` would make of it."""
        raise NotImplementedError

    def factor_priors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The mean and sd of a weak normal prior, for each named parameter on which `factor` depends."""
        raise NotImplementedError


def row_covariance(
    covariance: HasFactor,
    a: ArrayLike | Coords = None,
    on: On = None,
    coords: Coords = None,
    *,
    sampled: bool = False,
    prefix: str = "row_covariance",
) -> "RowCovariance":
    """Adds L(aᵢ) L(aᵢ)ᵀ between K comparisons at their i-th point, in comparison space.

    Args:
        covariance: Gives L as `covariance.factor(a)`, of shape (points, K, K). If it is an `nn.Module`, its weights
            are among the problem's, and an optimiser trains them with it. Anything else is evaluated once.
        a: The covariates, with a row for each point. Without it they are x, through `coords`.
        on: The K comparisons, in the order of L's rows. By default, those of the constraint.
        coords: A function that makes the covariates from x.
        sampled: Makes the module's coefficients unknowns of the problem, and leaves the module itself alone. They
            have weak normal priors, unless `Problem(priors=[(term.params, prior)])` gives another.
        prefix: Of those unknowns' names.
    """
    if not isinstance(covariance, HasFactor):
        raise InputError(f"row_covariance needs an object with .factor(a), not {type(covariance).__name__}.")
    if callable(a) and coords is None:
        return row_covariance(covariance, None, on, a, sampled=sampled, prefix=prefix)
    if callable(a) or (a is not None and coords is not None):
        raise InputError("Give row_covariance the covariates as a= or through coords=, not both.")
    priors = _priors(covariance) if sampled else {}
    return RowCovariance(_Roots(covariance, a, list(priors)), priors, prefix, on, coords)


def _priors(covariance: HasFactor) -> dict[str, tuple[Tensor, Tensor]]:
    if isinstance(covariance, RowFactors):
        return covariance.factor_priors()
    weights = covariance.named_parameters() if isinstance(covariance, nn.Module) else ()
    priors = {name: (weight.detach(), torch.ones_like(weight)) for name, weight in weights if weight.requires_grad}
    if not priors:
        raise InputError(
            f"sampled=True needs an nn.Module with weights, and this {type(covariance).__name__} has none."
        )
    return priors


class _Factor(nn.Module):
    """`factor` as a forward method, which is what `functional_call` calls."""

    def __init__(self, covariance: HasFactor) -> None:
        super().__init__()
        self.covariance = covariance

    def forward(self, a: Tensor) -> Tensor:
        return as_tensor(on_copies(self.covariance.factor, a))


class _Roots(nn.Module):
    """L at any covariates, with values in place of the `sampled` weights."""

    def __init__(self, covariance: HasFactor, a: ArrayLike | None, sampled: list[str]) -> None:
        super().__init__()
        self.factor = freeze(copy.deepcopy(_Factor(covariance))).cpu() if sampled else _Factor(covariance)
        self.sampled = [f"covariance.{name}" for name in sampled]
        self.varies = bool(sampled or list(self.parameters()))
        if a is not None and self.varies:  # only a tensor in gives a gradient out
            a = covariance.covariates(a) if isinstance(covariance, RowFactors) else numeric_or_opaque(a)
        self.a = a
        self.register_load_state_dict_pre_hook(_Roots._keep_unsaved)

    def _keep_unsaved(self, state: StateDict, prefix: str, *_: object) -> None:
        """Version 1 saved nothing of the covariance."""
        if not state:
            state.update(self.state_dict(prefix=prefix))

    def at(self, a: UserData, values: Sequence[Tensor] = ()) -> Tensor:
        """(points, K, K)"""
        if isinstance(a, Tensor) and (weight := next(self.parameters(), None)) is not None:
            a = a.to(weight)
        if not values:
            return self.factor(a)
        return functional_call(self.factor, dict(zip(self.sampled, values, strict=True)), (a,))

    @torch.no_grad()
    def covariates(self, c: Context) -> UserData:
        """A row for each point, checked against the comparisons in the context."""
        a: UserData = c.x if self.a is None else self.a
        L = self.at(a)
        if L.ndim != 3 or not L.isfinite().all():
            raise InputError(f".factor(a) must give finite numbers of shape (points, K, K), not {tuple(L.shape)}.")
        K = L.shape[1]
        if self.a is None and len(L) % K == 0:  # x has each point once for each observable
            copies = L.unflatten(0, (K, -1))
            L = copies[0]
            a = a[: len(L)]
            if ((copies - L).abs() > 1e-6 * L.norm(dim=-1, keepdim=True)).any():
                raise InputError(f"row_covariance needs the same covariates in each of {K} comparisons.")
        if len(L) * K != len(c):
            raise InputError(f"row_covariance has {len(L)} rows of {K} observables, and is on {len(c)} points.")
        return a

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        """The whole matrix, which a problem does not form."""
        L = self.at(self.covariates(c), values)
        return (L @ L.mT).permute(1, 2, 0).diag_embed().transpose(1, 2).reshape(len(c), len(c))


class _Blocks(CallFunction):
    """The entries of each point's block, flat."""

    a: Tensor

    def __init__(self, roots: _Roots, a: Tensor) -> None:
        super().__init__()
        self.roots = roots
        if isinstance(a, Tensor):
            hold(self, a=a)
        else:
            self.a = a

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        L = self.roots.at(self.a, values)
        return (L @ L.mT).flatten()


class _Spread(CallFunction):
    """One observable's standard deviation, with x as the covariates."""

    def __init__(self, roots: _Roots, observable: int) -> None:
        super().__init__()
        self.roots = roots
        self.observable = observable

    def forward(self, c: Context, *values: Tensor) -> Tensor:
        return self.roots.at(c.x, values)[:, self.observable].norm(dim=-1)


class RowCovariance(Term):
    fn: _Roots

    def __init__(
        self, roots: _Roots, priors: dict[str, tuple[Tensor, Tensor]], prefix: str, on: On, coords: Coords
    ) -> None:
        params = [
            Parameter(f"{prefix}_{name.removesuffix('.raw')}", shape=mean.shape, value=mean)
            for name, (mean, _) in priors.items()
        ]
        for parameter in params:
            parameter.is_auto_named = True
        super().__init__(roots, params, on=on, coords=coords, name="row_covariance")
        self.priors = [stats.norm(as_numpy(mean).ravel(), as_numpy(sd).ravel()) for mean, sd in priors.values()]

    def default_priors(self, context: Context) -> list[tuple[Parameter, PriorLike]]:
        return list(zip(self.params, self.priors, strict=True))

    def blocks(self, grids: Sequence[np.ndarray], context: Context) -> Call:
        """The call that gives the blocks' entries. `grids` has the x of each comparison that the term is on."""
        if not all(_same_points(grids[0], x) for x in grids[1:]):
            raise InputError(f"The comparisons of {self} must have the same x, in the same order. Mask missing values.")
        a = self.fn.covariates(context)
        with torch.no_grad():
            points, K, _ = self.fn.at(a).shape
        if len(grids) != K:
            raise InputError(f"{self} has {K} observables, and is on {len(grids)} comparison(s).")
        return Call(_Blocks(self.fn, a), self.params, np.zeros(points * K * K, dtype=np.int64), f"the term {self}")

    def marginal(self, support: Sequence[Points], comparison: Points) -> Term:
        """Its independent errors on one comparison alone, as a function of x."""
        spread = _Spread(self.fn, list(support).index(comparison))
        return Term(spread, self.params, "diag", comparison, self.coords, name=self.name)


def _same_points(x: np.ndarray, other: np.ndarray) -> bool:
    if x.shape != other.shape or x.dtype.kind != "f" or other.dtype.kind != "f":
        return np.array_equal(x, other)
    return bool((abs(x - other) <= 1e-9 * np.ptp(x, axis=0)).all())
