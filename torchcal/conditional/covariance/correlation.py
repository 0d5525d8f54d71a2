"""Fits the correlation of standard scores, by maximum likelihood through the native operators and their adjoints.

The couplings are those of `stack.CorrelationStack`, on a `Span`'s basis. Each keeps its intercept alone unless its own
test fires.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, optimize
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.conditional.covariance.rao import Span, rao
from torchcal.conditional.covariance.stack import unit_factor, unit_log_prob
from torchcal.conditional.covariance.variance import floor, weak_prior

_MOST_ROUNDS = 4
_MOST_STEPS = 500
_TOLERANCE = 1e-5  # of the gradient, in standard errors
_NEAR_ENOUGH = 0.05  # likewise, where rounding ends the search before that
_ENTRIES_PER_CHUNK = 2**20


class Correlation(NamedTuple):
    order: list[int]
    coef: np.ndarray  # (couplings, basis)
    white: np.ndarray  # the scores' innovations
    messages: list[str]


def fit_correlation(span: Span, z: np.ndarray, level: float) -> Correlation:
    """One coupling that moves can oblige a later one to move too, so the tests are repeated after each fit."""
    order = _order(span, z, level)
    z = z[:, order]
    later, earlier = np.tril_indices(len(order), -1)
    pooled = z.T * span.weights @ z + floor(len(order)) * np.eye(len(order))
    root = np.linalg.cholesky(pooled)
    inverse = np.linalg.inv(root)
    coef = np.zeros((len(later), span.basis.shape[1]))
    coef[:, 0] = -(inverse * root.diagonal())[later, earlier]
    white = z @ inverse.T
    moving = np.zeros(len(coef), dtype=bool)
    messages: list[str] = []
    for _ in range(_MOST_ROUNDS if level and len(coef) else 0):
        fired = rao(span, white[:, later] * z[:, earlier]).fires(level)
        if not (fired & ~moving).any():
            break
        moving |= fired
        coef, messages = _maximum(span, z, coef, moving)
        white = _innovations(span, z, coef)
    return Correlation(order, coef, white, messages)


def _order(span: Span, z: np.ndarray, level: float) -> list[int]:
    """Scores whose correlations move least come first, where those among them can stay exactly constant.

    The two scores of a pair tie, and their tails then decide. So nothing depends on the order of the columns.
    """
    movement = np.zeros(z.shape[1])
    for j in range(z.shape[1] - 1 if level else 0):
        statistics = rao(span, z[:, [j]] * z[:, j + 1 :]).statistic
        movement[j] += statistics.sum()
        movement[j + 1 :] += statistics
    return np.lexsort([span.weights @ np.square(z * z), movement]).tolist()


def _chunks(span: Span, z: np.ndarray) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Of the covariates, the scores and the weights."""
    length = max(1, _ENTRIES_PER_CHUNK // z.shape[1] ** 2)
    parts = (span.basis[:, 1:], z, span.rows * span.weights)
    return list(zip(*(span.on_device(part).contiguous().split(length) for part in parts), strict=True))


def _unbounded(span: Span, coef: np.ndarray) -> Tensor:
    return span.on_device(np.tile([-np.inf, np.inf], (len(coef), 1)))


def _innovations(span: Span, z: np.ndarray, coef: np.ndarray) -> np.ndarray:
    couplings = span.on_device(coef)
    bounds = _unbounded(span, coef)
    parts = [
        torch.linalg.solve_triangular(unit_factor(a, couplings, bounds), scores[..., None], upper=False)
        for a, scores, _ in _chunks(span, z)
    ]
    return as_numpy(torch.cat(parts)[..., 0])


def _maximum(span: Span, z: np.ndarray, start: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """By L-BFGS, in coordinates in which the information would be the identity if nothing moved."""
    information = _information(start[:, 0], z.shape[1])
    of_slopes = information[np.ix_(moving, moving)]
    to_intercepts, to_slopes = (_inverse_root(span.rows * part) for part in (information, of_slopes))
    prior = weak_prior(span)[1:, 1:]
    chunks = _chunks(span, z)
    bounds = _unbounded(span, start)

    def coefficients(x: np.ndarray) -> np.ndarray:
        coef = start.copy()
        coef[:, 0] += to_intercepts @ x[: len(coef)]
        coef[moving, 1:] += to_slopes @ x[len(coef) :].reshape(len(to_slopes), -1)
        return coef

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        coef = coefficients(x)
        pull = of_slopes @ coef[moving, 1:] @ prior
        value = np.vdot(pull, coef[moving, 1:]) / 2
        with torch.enable_grad():
            leaf = span.on_device(coef).requires_grad_()
            for a, scores, counts in chunks:
                part = -counts @ unit_log_prob(a, leaf, bounds, scores)
                part.backward()
                value += part.item()
        gradient = as_numpy(leaf.grad)
        return value, np.r_[gradient[:, 0] @ to_intercepts, (to_slopes.T @ (gradient[moving, 1:] + pull)).ravel()]

    options = {"maxiter": _MOST_STEPS, "gtol": _TOLERANCE, "ftol": 1e-14}
    size = len(start) + start[moving, 1:].size
    found = optimize.minimize(loss, np.zeros(size), jac=True, method="L-BFGS-B", options=options)
    has_arrived = abs(found.jac).max() < _NEAR_ENOUGH
    messages = [] if has_arrived else ["The search for the correlation stopped short. Look for outliers."]
    return coefficients(found.x), messages


def _information(couplings: np.ndarray, K: int) -> np.ndarray:
    """One row's, in constant couplings. With a root C of the correlation and A = C⁻¹ ∂C, it is ½ ⟨A + Aᵀ, A + Aᵀ⟩."""
    later, earlier = np.tril_indices(K, -1)
    T = np.eye(K)
    T[later, earlier] = -couplings
    L = linalg.solve_triangular(T, np.eye(K), lower=True)
    covariance = L @ L.T
    of_log_sd = L.T[later] * covariance[earlier] / covariance.diagonal()
    A = -(T * of_log_sd[:, None]) @ L
    A[np.arange(len(later)), later] += L[earlier]
    symmetric = (A + A.mT).reshape(len(later), -1)
    return symmetric @ symmetric.T / 2


def _inverse_root(matrix: np.ndarray) -> np.ndarray:
    size = np.sqrt(matrix.diagonal())
    values, vectors = np.linalg.eigh(matrix / size / size[:, None])
    return vectors / np.sqrt(np.maximum(values, floor(len(matrix)))) / size[:, None]
