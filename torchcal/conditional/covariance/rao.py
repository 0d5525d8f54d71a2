"""Score tests of whether the mean of a residual moves with covariates."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.special import chdtrc, ndtri
from scipy.stats import rankdata
from torch import Tensor

from torchcal.arrays import CPU, ArrayLike, as_tensor

_RANK = 1e-10  # the share of the largest eigenvalue below which one is rounding
_ENOUGH_GROUPS = 30  # a statistic cannot exceed their number
_ENTRIES_PER_CHUNK = 2**22


def as_counts(weights: np.ndarray) -> np.ndarray:
    """Sampling weights, scaled to add up to the number of equal rows that they are worth."""
    weights = weights / weights.max()
    return weights * (weights.sum() / (weights @ weights))


class Span:
    """The columns [1, a], as `basis` = [1, (a − centre) mixing], which is orthonormal under the weights.

    The weights add up to 1. `rows` is the number of equal ones that they are worth. Searches, which pass over the
    rows many times, do so on the `device`.
    """

    def __init__(self, a: np.ndarray, weights: np.ndarray, device: torch.device = CPU) -> None:
        self.device = device
        self.weights = weights / weights.sum()
        self.rows = 1 / (self.weights @ self.weights)
        self.centre = self.weights @ a
        centred = a - self.centre
        moves = np.ptp(a, axis=0) > 1e-15 * abs(self.centre)
        inverse_size = np.divide(1, abs(centred).max(0), out=np.zeros(a.shape[1]), where=moves)
        scaled = centred * inverse_size
        values, vectors = np.linalg.eigh(scaled.T * self.weights @ scaled)
        kept = values > 1e-13 * values.max(initial=0)
        self.mixing = inverse_size[:, None] * vectors[:, kept] / np.sqrt(values[kept])
        self.basis = np.c_[np.ones(len(a)), centred @ self.mixing]

    def on_device(self, values: ArrayLike) -> Tensor:
        return as_tensor(values).to(self.device)

    def regress(self, values: np.ndarray) -> np.ndarray:
        return self.basis.T @ (values.T * self.weights).T


class Tested(NamedTuple):
    statistic: np.ndarray
    df: np.ndarray
    p: np.ndarray
    p_koenker: np.ndarray

    def fires(self, level: float) -> np.ndarray:
        """Squares are skewed. In a small group, the robust test errs when they are low and Koenker's when high."""
        return np.maximum(self.p, self.p_koenker) < level


def koenker(span: Span, residuals: np.ndarray) -> np.ndarray:
    """The p-values of Koenker's (1981) form of `rao`, which takes every uᵢ² in Ω as their mean. One Ω serves all."""
    u = residuals - span.weights @ residuals
    a = span.basis[:, 1:] * span.weights[:, None]
    spread = span.weights @ (u * u)
    statistic = _form(u.T @ a, (a.T @ a)[None])[0] / np.where(_moves(span, residuals, spread), spread, np.inf)
    return chdtrc(max(a.shape[1], 1), statistic)


def rao(span: Span, residuals: np.ndarray, group: np.ndarray | None = None) -> Tested:
    """For each column u, centred: sᵀΩ⁺s, with bᵢ = wᵢ uᵢ aᵢ, s = Σ bᵢ and Ω = Σ bᵢ bᵢᵀ.

    If there are enough groups, the bᵢ of rows that have the same number in `group` are summed first.
    """
    w = span.weights
    u = residuals - w @ residuals
    a = span.basis[:, 1:] * w[:, None]
    n, p = a.shape
    count = u.shape[1]
    squares = u * u
    if group is not None and len(np.unique(group)) >= _ENOUGH_GROUPS:
        summing = sparse.csr_array((np.ones(n), (group, np.arange(n))))
        totals = (summing @ (a * column[:, None]) for column in u.T)
        omega = np.stack([b.T @ b for b in totals])
    elif count <= p:
        omega = np.stack([a.T * column @ a for column in squares.T])
    else:
        omega = np.zeros((count, p, p))
        step = max(1, _ENTRIES_PER_CHUNK // max(1, p * p))
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            omega += np.tensordot(squares[rows].T, a[rows, :, None] * a[rows, None], 1)
    statistic, df = _form(u.T @ a, omega * _moves(span, residuals, w @ squares)[:, None, None])
    return Tested(statistic, df, chdtrc(np.maximum(df, 1), statistic), koenker(span, residuals))


def _moves(span: Span, residuals: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Whether each column varies by more than rounding."""
    return variances > 1e-24 * (span.weights @ residuals) ** 2


def sizes(residuals: np.ndarray) -> np.ndarray:
    """Half-normal scores of the ranks of each column's |residuals|, after Fligner and Killeen (1976).

    They stand for squares in a test of scale. Where a variance moves far, a few squares dwarf the rest and hide it.
    """
    ranks = rankdata(abs(residuals).astype(np.float32), axis=0)  # so that rounding breaks no tie
    return ndtri((1 + ranks / (len(ranks) + 1)) / 2)


def _form(s: np.ndarray, omega: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(omega)
    kept = values > _RANK * values.max(1, keepdims=True, initial=0)
    return ((s[:, None] @ vectors)[:, 0] ** 2 / np.where(kept, values, np.inf)).sum(1), kept.sum(1)
