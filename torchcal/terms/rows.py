"""Errors that correlate several observables at each point, and no point with another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.execution import Context
from torchcal.terms.term import Term


def row_covariance(covariance: Any, a: Any = None, on: Any = None, coords: Any = None) -> "RowCovariance":
    """Adds L(aᵢ) L(aᵢ)ᵀ between K comparisons at their i-th point, in comparison space, with L = `covariance.factor`.

    `a` has the covariates of each point. Without it they are x, through `coords`. `on` gives the comparisons' order.
    """
    if not callable(getattr(covariance, "factor", None)):
        raise InputError(f"row_covariance needs an object with .factor(a), not {type(covariance).__name__}.")
    if callable(a) and coords is None:
        a, coords = None, a
    if a is not None and coords is not None:
        raise InputError("Give row_covariance the covariates as a= or through coords=, not both.")
    return RowCovariance(_Stack(covariance, a), on=on, coords=coords, name="row_covariance")


class _Stack:
    def __init__(self, covariance: Any, a: Any) -> None:
        self.covariance, self.a = covariance, a

    @torch.no_grad()
    def blocks(self, c: Context) -> Tensor:
        """(points, K, K)"""
        L = as_tensor(self.covariance.factor(c.x if self.a is None else self.a))
        if L.ndim != 3 or not L.isfinite().all():
            raise InputError(f".factor(a) must give finite numbers of shape (points, K, K), not {tuple(L.shape)}.")
        K = L.shape[1]
        if self.a is None and len(L) % K == 0:  # x has each point once for each observable
            L, copies = L[: len(L) // K], L.unflatten(0, (K, -1))
            if ((copies - L).abs() > 1e-6 * L.norm(dim=-1, keepdim=True)).any():
                raise InputError(f"row_covariance needs the same covariates in each of {K} comparisons.")
        if len(L) * K != len(c):
            raise InputError(f"row_covariance has {len(L)} rows of {K} observables, and is on {len(c)} points.")
        return L @ L.mT

    def __call__(self, c: Context) -> Tensor:
        """The whole matrix, which a problem does not form."""
        return self.blocks(c).permute(1, 2, 0).diag_embed().transpose(1, 2).reshape(len(c), len(c))


class RowCovariance(Term):
    fn: Any

    def blocks(self, support: Sequence[Any], context: Context) -> Tensor:
        first, *others = (as_numpy(comparison.read("x")) for comparison in support)
        if not all(_same_points(first, x) for x in others):
            raise InputError(f"The comparisons of {self} must have the same x, in the same order. Mask missing values.")
        blocks = self.fn.blocks(context)
        if blocks.shape[1] != len(support):
            raise InputError(f"{self} has {blocks.shape[1]} observables, and is on {len(support)} comparison(s).")
        return blocks

    def marginal(self, support: Sequence[Any], comparison: Any) -> Term:
        """Its independent errors on one comparison alone, as a function of x."""
        observable = list(support).index(comparison)

        def sd(c: Context) -> Tensor:
            return as_tensor(self.fn.covariance.factor(c.x))[:, observable].norm(dim=-1)

        return Term(sd, kind="diag", on=comparison, coords=self.coords, constant=True, name=self.name)


def _same_points(x: np.ndarray, other: np.ndarray) -> bool:
    if x.shape != other.shape or x.dtype.kind != "f" or other.dtype.kind != "f":
        return np.array_equal(x, other)
    return bool((abs(x - other) <= 1e-9 * np.ptp(x, axis=0)).all())
