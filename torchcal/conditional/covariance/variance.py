"""Fits one score's mean and log variance, on a `Span`'s basis. Each keeps its intercept alone unless its test fires."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.covariance.rao import Span, rao, sizes
from torchcal.penalised.penalties import Penalty
from torchcal.penalised.reduced import Reducible, maximise

_MOST_ROUNDS = 6
_SETTLED = 0.1  # a squared change of the mean, in standard errors
_MOST_STEPS = 500
_PRIOR_PRECISION = 1 / 4  # of a predictor about its average, on one row for each coefficient


class Marginal(NamedTuple):
    location: np.ndarray
    log_variance: np.ndarray
    messages: list[str]


def floor(size: int) -> float:
    """The variance, of scores of unit variance, that rounding cannot tell from zero."""
    return 128 * size * float(np.finfo(float).eps)


def weak_prior(span: Span) -> np.ndarray:
    """A precision for a predictor's slopes, as from one row for each. It bounds the predictor on a lone row."""
    leverage = span.weights * np.einsum("ij,ij->i", span.basis, span.basis)
    prior = _PRIOR_PRECISION * (span.basis.T * leverage @ span.basis)
    prior[0] = prior[:, 0] = 0
    return prior


def fit_marginal(span: Span, z: np.ndarray, level: float, least: float) -> Marginal:
    """The two in turn. An unweighted mean would carry the noise of the wide rows into the variance of narrow ones."""
    moves = rao(span, z[:, None]).fires(level)[0]
    location = span.regress(z) * moves
    for remaining in reversed(range(_MOST_ROUNDS)):
        residual = z - span.basis @ location
        log_variance, messages = _fit_variance(span, residual, level, least)
        if not remaining or not log_variance[1:].any():
            break
        inverse_sd = np.exp(-span.basis @ log_variance / 2)
        moves = moves or rao(span, (residual * inverse_sd)[:, None]).fires(level)[0]
        free = slice(None if moves else 1)
        scale = np.sqrt(span.rows * span.weights) * inverse_sd
        scaled = span.basis[:, free] * scale[:, None]
        step = np.linalg.lstsq(scaled, residual * scale)[0]
        if np.square(scaled @ step).sum() < _SETTLED:
            break
        location[free] += step
    return Marginal(location, log_variance, messages)


def _fit_variance(span: Span, residual: np.ndarray, level: float, least: float) -> tuple[np.ndarray, list[str]]:
    squares = residual**2
    variance = span.weights @ squares
    gamma = np.zeros(span.basis.shape[1])
    gamma[0] = np.log(max(variance, least))
    if not level or variance <= least or not rao(span, sizes(residual[:, None])).fires(level)[0]:
        return gamma, []
    found = maximise(_LogVariance(span, np.maximum(squares, least)), as_tensor(gamma), np.zeros(1), select=False)
    messages = ["The search for a log variance stopped short. Look for outliers."] if found.messages else []
    return as_numpy(found.coef), messages


class _LogVariance(Reducible):
    """Of log d = basis · γ, in which the likelihood is concave."""

    tolerance = 1e-10

    def __init__(self, span: Span, squares: np.ndarray) -> None:
        self.basis = span.on_device(span.basis)
        self.halves = span.on_device(span.rows * span.weights / 2)
        self.squares = span.on_device(squares)
        self.most_passes = _MOST_STEPS
        self.penalties = [Penalty(weak_prior(span))]

    def log_likelihood(self, coef: Tensor) -> float:
        log_d = self.basis @ coef.to(self.basis)
        return -float(self.halves @ (log_d + self.squares * (-log_d).exp()))

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        ratio = self.squares * (self.basis @ -coef.to(self.basis)).exp()
        return self.basis.mT * (self.halves * ratio) @ self.basis, (self.halves * (ratio - 1)) @ self.basis
