"""A matrix for each row of covariates, from the modified Cholesky decomposition and its native operators."""

from collections.abc import Sequence
from math import isqrt

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import hold
from torchcal.conditional.covariance.predictors import Clamped
from torchcal.ops import factors


class Stack(Clamped):
    """Any covariance: the couplings φ and the log variances d are packed as `torchcal.ops.factors` takes them."""

    def root(self, a: Tensor, coef: Tensor) -> Tensor:
        """(rows, K, K): times its transpose, it is the matrix."""
        return factors.factor_stack(a, coef, self.bounds(coef))

    def quadratic(self, a: Tensor, coef: Tensor, r: Tensor) -> Tensor:
        return factors.factor_quadratic(a, coef, self.bounds(coef), r)

    def log_prob(self, a: Tensor, coef: Tensor, z: Tensor) -> Tensor:
        return factors.factor_log_prob(a, coef, self.bounds(coef), z)


class CorrelationStack(Stack):
    """A correlation: that of uⱼ = Σ φⱼₖ uₖ + εⱼ with standard ε, where the scores are taken in some `order`.

    It has the couplings alone. Any d would cancel when the u are divided by their standard deviations.
    """

    order: Tensor
    places: Tensor  # of each score in that order

    def __init__(self, coef: ArrayLike, bounds: ArrayLike, reach: ArrayLike, order: Sequence[int]) -> None:
        # Close to a correlation of 1, the couplings are large and known only relative to their size.
        super().__init__(coef, bounds, reach, size=np.hypot(1, np.asarray(coef)[:, 0]))
        hold(self, order=np.array(order), places=np.argsort(order))

    def root(self, a: Tensor, coef: Tensor) -> Tensor:
        return unit_factor(a, coef, self.bounds(coef))[:, self.places]

    def quadratic(self, a: Tensor, coef: Tensor, r: Tensor) -> Tensor:
        packed = _packed(coef), _packed(self.bounds(coef))
        return factors.factor_quadratic(a, *packed, r[:, self.order] / _lengths(factors.factor_stack(a, *packed)))

    def log_prob(self, a: Tensor, coef: Tensor, z: Tensor) -> Tensor:
        return unit_log_prob(a, coef, self.bounds(coef), z[:, self.order])


def unit_factor(a: Tensor, couplings: Tensor, bounds: Tensor) -> Tensor:
    """(rows, K, K): the Cholesky factor of the correlation."""
    L = factors.factor_stack(a, _packed(couplings), _packed(bounds))
    return L / _lengths(L)[..., None]


def unit_log_prob(a: Tensor, couplings: Tensor, bounds: Tensor, z: Tensor) -> Tensor:
    """(rows,): the normal density of scores of unit variance."""
    packed = _packed(couplings), _packed(bounds)
    sd = _lengths(factors.factor_stack(a, *packed))
    return factors.factor_log_prob(a, *packed, z * sd) + sd.log().sum(1)


def _lengths(L: Tensor) -> Tensor:
    return torch.linalg.vector_norm(L, dim=-1)


def _packed(couplings: Tensor) -> Tensor:
    """With a row of zeros for each log d."""
    K = isqrt(2 * len(couplings)) + 1
    row, column = np.tril_indices(K)
    places = torch.as_tensor(np.flatnonzero(row > column), device=couplings.device)
    return couplings.new_zeros(len(row), couplings.shape[1]).index_add(0, places, couplings)


def lower_triangular(root: Tensor) -> Tensor:
    """L with L Lᵀ = root rootᵀ, by Gram-Schmidt on the rows. That product would lose a nearly collinear score."""
    columns = []
    for j in range(root.shape[-1]):
        direction = root[..., :1, :] / _lengths(root[..., :1, :])[..., None]
        column = (root * direction).sum(-1)
        root = (root - column[..., None] * direction)[..., 1:, :]
        columns.append(torch.nn.functional.pad(column, (j, 0)))
    return torch.stack(columns, -1)
