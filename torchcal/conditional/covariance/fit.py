"""The three steps of a conditional covariance's fit: opening tests, location and scale, and the Cholesky stack."""

from typing import NamedTuple

import numpy as np

from torchcal.conditional.covariance.cholesky import LEVEL, Stage, fit_cholesky, fit_variance, floor
from torchcal.conditional.covariance.rao import Span, rao
from torchcal.errors import InputError


class RaoTest(NamedTuple):
    """Whether a "mean", a "variance" or a "pair"'s covariance moves. It fires if both p are below its level."""

    kind: str
    scores: tuple[int, ...]
    statistic: float
    df: int
    p: float
    p_koenker: float
    fired: bool


class Moments(NamedTuple):
    """Coefficients are on [1, a − centre], and bounds are the ranges of their predictors on the training rows."""

    centre: np.ndarray
    reach: np.ndarray  # the largest |a − centre| of each covariate
    pooled: np.ndarray
    marginal_coef: np.ndarray  # of the K means, and then of the K values of log S²
    marginal_bounds: np.ndarray
    coef: np.ndarray  # with `bounds`, as torchcal.ops.factors takes them
    bounds: np.ndarray
    rows: float  # the number of equally weighted rows that the data were worth
    tests: list[RaoTest]
    messages: list[str]


def fit_moments(z: np.ndarray, a: np.ndarray, weights: np.ndarray) -> Moments:
    span = Span(a, weights)
    K = z.shape[1]
    if span.basis.shape[1] + K > len(z):
        raise InputError(f"{len(z)} rows are too few for {K} score(s) and {span.basis.shape[1] - 1} covariate(s).")
    mean = span.weights @ z
    with np.errstate(over="ignore", invalid="ignore"):
        pooled = (z - mean).T * span.weights @ (z - mean)
    sd = np.sqrt(pooled.diagonal())
    if (bad := np.flatnonzero(~(np.isfinite(sd) & (sd > 0) & (np.ptp(z, axis=0) > 0)))).size:
        raise InputError(f"Score {bad[0]} is constant, or too large or small to square. Remove or rescale it.")

    standard = (z - mean) / sd
    tests = _opening_tests(span, standard)
    level = LEVEL if any(test.fired for test in tests) else 0.0
    location = span.regress(standard).T * rao(span, standard).fires(level)[:, None]
    scale, cholesky = _scale_and_cholesky(span, standard - span.basis @ location.T, level)

    location *= sd[:, None]
    location[:, 0] += mean
    scale.coef[:, 0] += 2 * np.log(sd)
    messages = ["The search for a log variance stopped short. Look for outliers."] * bool(
        scale.messages + cholesky.messages
    )
    reach = abs(a - span.centre).max(0) * span.mixing.any(1)
    marginal = _on_covariates(span, np.r_[location, scale.coef])
    return Moments(
        span.centre, reach, pooled, *marginal, *_on_covariates(span, cholesky.coef), span.rows, tests, messages
    )


def _opening_tests(span: Span, z: np.ndarray) -> list[RaoTest]:
    """They share LEVEL by Bonferroni's rule."""
    K = z.shape[1]
    singles: list[tuple[int, ...]] = [(j,) for j in range(K)]
    batches = [("mean", singles, rao(span, z)), ("variance", singles, rao(span, z * z))]
    for j in range(K - 1):
        batches.append(("pair", [(j, k) for k in range(j + 1, K)], rao(span, z[:, [j]] * z[:, j + 1 :])))
    level = LEVEL / (K * (K + 3) // 2)
    return [
        RaoTest(kind, *row)
        for kind, scores, tested in batches
        for row in zip(scores, *(column.tolist() for column in (*tested, tested.fires(level))), strict=True)
    ]


def _scale_and_cholesky(span: Span, z: np.ndarray, level: float) -> tuple[Stage, Stage]:
    """The scale step suits a fixed correlation of moving variances, and can spoil a linear coupling. BIC decides."""
    K = z.shape[1]
    variances = [fit_variance(span, column, level, floor(K)) for column in z.T]
    coef = np.concatenate([variance.coef for variance in variances])
    scales = [Stage(coef, coef[:, 0].sum(), [message for variance in variances for message in variance.messages])]
    if K > 1 and coef[:, 1:].any():
        constant = np.zeros_like(coef)
        constant[:, 0] = np.log(np.maximum(span.weights @ z**2, floor(K)))
        scales.append(Stage(constant, constant[:, 0].sum(), []))
    fits = [(s, fit_cholesky(span, z / np.exp(span.basis @ s.coef.T / 2), level * (K > 1))) for s in scales]

    def bic(stages: tuple[Stage, Stage]) -> float:
        return sum(span.rows * s.deviance + np.log(span.rows) * np.count_nonzero(s.coef[:, 1:]) for s in stages)

    return min(fits, key=bic)


def _on_covariates(span: Span, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients on [1, a − centre], and each predictor's range."""
    bounds = np.c_[coef[:, 0], coef[:, 0]]
    for i in np.flatnonzero(coef[:, 1:].any(1)):
        values = span.basis @ coef[i]
        bounds[i] = [values.min(), values.max()]
    return np.c_[coef[:, 0], coef[:, 1:] @ span.mixing.T], bounds
