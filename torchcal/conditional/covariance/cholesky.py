"""Fits zⱼ = Σ φⱼₖ(a) zₖ + εⱼ and log Var(εⱼ | a), the modified Cholesky decomposition of Pourahmadi (1999).

Coefficients are on a `Span`'s basis. A predictor keeps its intercept alone unless its own test fires.
"""

from typing import NamedTuple

import numpy as np

from torchcal.conditional.covariance.rao import Span, rao

LEVEL = 1e-3
_MOST_STEPS, _MOST_HALVINGS = 500, 60
_PRIOR_PRECISION = 1 / 4  # of log d about its average, on one row for each coefficient


class Stage(NamedTuple):
    coef: np.ndarray  # (predictors, basis)
    deviance: float  # a row's mean, without constants
    converged: bool


def floor(size: int) -> float:
    """The variance, of scores of unit variance, that rounding cannot tell from zero."""
    return 128 * size * float(np.finfo(float).eps)


def fit_cholesky(span: Span, z: np.ndarray, level: float) -> Stage:
    """z is centred and of about unit variance. The predictors come packed as `torchcal.ops.factors` takes them."""
    least, rows, variances = floor(z.shape[1]), [], []
    for j in range(z.shape[1]):
        couplings, innovation = _couplings(span, z[:, :j], z[:, j], level, least)
        variances.append(fit_variance(span, innovation, level, least))
        rows += [couplings, variances[-1].coef]
    return Stage(np.concatenate(rows), sum(v.deviance for v in variances), all(v.converged for v in variances))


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
        coef[:, 0], coef[moving, 1:] = found[: len(coef)], found[len(coef) :].reshape(moving.sum(), -1)
    return coef, residual


def _least_squares(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    weighted = X.T * weights
    inverse = np.linalg.pinv(weighted @ X, rtol=floor(1), hermitian=True)
    coef = inverse @ (weighted @ y)
    coef += inverse @ (weighted @ (y - X @ coef))  # regains what the normal equations lose to nearly collinear scores
    return coef, y - X @ coef


def fit_variance(span: Span, residual: np.ndarray, level: float, least: float) -> Stage:
    """log d by Fisher scoring, with step halving. A weak prior bounds it on a row that the mean fits exactly."""
    A, w, squares = span.basis, span.weights, residual**2
    variance, gamma = w @ squares, np.zeros(A.shape[1])
    gamma[0] = np.log(max(variance, least))
    if not level or variance <= least or not rao(span, squares[:, None]).fires(level)[0]:
        return Stage(gamma[None], gamma[0] + 1, True)
    leverage, squares = w * np.einsum("ij,ij->i", A, A), np.maximum(squares, least)
    prior = 2 * _PRIOR_PRECISION / span.rows * (A.T * leverage @ A)
    prior[0] = prior[:, 0] = 0
    information = np.eye(len(gamma)) + prior

    def evaluated(gamma: np.ndarray) -> tuple[float, np.ndarray]:
        log_d = A @ gamma
        with np.errstate(over="ignore"):
            ratio = squares * np.exp(-log_d)
        return w @ (log_d + ratio) + gamma @ prior @ gamma / 2, ratio

    deviance, ratio = evaluated(gamma)
    for _ in range(_MOST_STEPS):
        gradient = span.regress(ratio - 1) - prior @ gamma
        step = np.linalg.solve(information, gradient)
        if (decrement := gradient @ step) < 1e-13 * (1 + abs(deviance)):
            return Stage(gamma[None], deviance, True)
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            if (trial := evaluated(gamma + length * step))[0] <= deviance - 0.25 * length * decrement:
                break
        else:
            break
        gamma, (deviance, ratio) = gamma + length * step, trial
    return Stage(gamma[None], deviance, False)
