"""Fits zⱼ = Σ φⱼₖ(a) zₖ + εⱼ and log Var(εⱼ | a), the modified Cholesky decomposition of Pourahmadi (1999).

Coefficients are on a `Span`'s basis. A predictor keeps its intercept alone unless its own test fires.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.covariance.rao import Span, rao
from torchcal.penalised.penalties import Penalty
from torchcal.penalised.reduced import Reducible, maximise

LEVEL = 1e-3
_MOST_STEPS = 500
_PRIOR_PRECISION = 1 / 4  # of log d about its average, on one row for each coefficient


class Stage(NamedTuple):
    coef: np.ndarray  # (predictors, basis)
    deviance: float  # a row's mean, without constants
    messages: list[str]


def floor(size: int) -> float:
    """The variance, of scores of unit variance, that rounding cannot tell from zero."""
    return 128 * size * float(np.finfo(float).eps)


def fit_cholesky(span: Span, z: np.ndarray, level: float) -> Stage:
    """z is centred and of about unit variance. The predictors come packed as `torchcal.ops.factors` takes them."""
    least = floor(z.shape[1])
    rows = []
    variances = []
    for j in range(z.shape[1]):
        couplings, innovation = _couplings(span, z[:, :j], z[:, j], level, least)
        variances.append(fit_variance(span, innovation, level, least))
        rows += [couplings, variances[-1].coef]
    return Stage(np.concatenate(rows), sum(v.deviance for v in variances), [m for v in variances for m in v.messages])


def _couplings(
    span: Span, earlier: np.ndarray, score: np.ndarray, level: float, least: float
) -> tuple[np.ndarray, np.ndarray]:
    coef = np.zeros((earlier.shape[1], span.basis.shape[1]))
    if not len(coef):
        return coef, score
    coef[:, 0], residual = _least_squares(earlier, score, span.weights)
    if not level or span.weights @ residual**2 <= least:
        return coef, residual
    moving = rao(span, residual[:, None] * earlier).fires(level)
    if moving.any():
        products = (earlier[:, moving, None] * span.basis[:, None, 1:]).reshape(len(score), -1)
        found, residual = _least_squares(np.c_[earlier, products], score, span.weights)
        coef[:, 0] = found[: len(coef)]
        coef[moving, 1:] = found[len(coef) :].reshape(moving.sum(), -1)
    return coef, residual


def _least_squares(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weighted = X.T * weights
    inverse = np.linalg.pinv(weighted @ X, rtol=floor(1), hermitian=True)
    coef = inverse @ (weighted @ y)
    coef += inverse @ (weighted @ (y - X @ coef))  # regains what the normal equations lose to nearly collinear scores
    return coef, y - X @ coef


def fit_variance(span: Span, residual: np.ndarray, level: float, least: float) -> Stage:
    """log d, which is constant unless its test fires."""
    squares = residual**2
    variance = span.weights @ squares
    gamma = np.zeros(span.basis.shape[1])
    gamma[0] = np.log(max(variance, least))
    if not level or variance <= least or not rao(span, squares[:, None]).fires(level)[0]:
        return Stage(gamma[None], gamma[0] + 1, [])
    likelihood = _LogVariance(span, np.maximum(squares, least))
    found = maximise(likelihood, as_tensor(gamma), np.zeros(1), select=False)
    gamma = as_numpy(found.coef)
    deviance = (gamma @ likelihood.prior @ gamma - 2 * likelihood.log_likelihood(found.coef)) / span.rows
    return Stage(gamma[None], deviance, found.messages)


class _LogVariance(Reducible):
    """Of log d = basis · γ, by Fisher scoring. A weak prior bounds it on a row that the mean fits exactly."""

    tolerance = 1e-10

    def __init__(self, span: Span, squares: np.ndarray) -> None:
        self.span = span
        self.squares = squares
        self.most_passes = _MOST_STEPS
        leverage = span.weights * np.einsum("ij,ij->i", span.basis, span.basis)
        self.prior = _PRIOR_PRECISION * (span.basis.T * leverage @ span.basis)
        self.prior[0] = self.prior[:, 0] = 0
        self.penalties = [Penalty(self.prior)]

    def log_likelihood(self, coef: Tensor) -> float:
        log_d = self.span.basis @ as_numpy(coef)
        with np.errstate(over="ignore"):
            return -self.span.rows / 2 * self.span.weights @ (log_d + self.squares * np.exp(-log_d))

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """The basis is orthonormal, so the expected information is a multiple of the identity."""
        ratio = self.squares * np.exp(-self.span.basis @ as_numpy(coef))
        half_rows = self.span.rows / 2
        return as_tensor(half_rows * np.eye(len(coef))), as_tensor(half_rows * self.span.regress(ratio - 1))
