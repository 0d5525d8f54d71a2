"""The steps of a conditional covariance's fit: opening tests, location, scale, correlation, and tests of bends."""

from typing import NamedTuple

import numpy as np
import torch

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.covariance.bends import Power, Powers, Residuals
from torchcal.conditional.covariance.correlation import fit_correlation
from torchcal.conditional.covariance.rao import Span, rao, sizes
from torchcal.conditional.covariance.variance import fit_marginal, floor
from torchcal.errors import InputError

_LEVEL = 1e-3
_ENOUGH_ROWS = 300  # for tests at that level to miss no change that matters
_LOOSEST_LEVEL = 0.25
_LOOSENING = 6  # the power of the rows, at which the level is loosest from about 120 down
_BEND_LEVEL = 0.05  # once something moves. A needless power then costs little, and a missed one spoils an end
_HARMLESS_SHARE = 2e-3  # a bend that explains less is under 6% of a variance, or 0.045 of a correlation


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
    """Coefficients are on [1, b − centre], where b is the covariates and then their `powers`.

    Bounds are the ranges of their predictors on the training rows.
    """

    powers: list[Power]
    centre: np.ndarray
    reach: np.ndarray  # the largest |b − centre| of each column
    pooled: np.ndarray
    mixing: np.ndarray  # z is this times the scores that are modelled: the identity, unless some are collinear
    marginal_coef: np.ndarray  # of the K means, and then of the K values of log S²
    marginal_bounds: np.ndarray
    order: list[int] | None  # of the scores in the stack. Format 1 has None, and its stack has log d too
    coef: np.ndarray  # of the stack
    bounds: np.ndarray
    rows: float  # the number of equally weighted rows that the data were worth
    tests: list[RaoTest]
    messages: list[str]


def fit_moments(
    z: np.ndarray, a: np.ndarray, weights: np.ndarray, group: np.ndarray | None, device: torch.device
) -> Moments:
    """Linear in a at first. Powers of a covariate are added for as long as the residuals bend along it."""
    span = Span(a, weights, device)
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
    level = _level(span.rows)
    tests = _opening_tests(span, standard, level)
    moves = any(test.fired for test in tests)
    powers: list[Power] = []
    columns = a
    while True:
        fit = _fit_on(span, standard, level if moves else 0.0)
        residuals = Residuals(a, powers, span, fit.white, group)
        found = residuals.bends(_BEND_LEVEL if moves else min(level, _BEND_LEVEL))
        if not any(bend.can_be_followed for bend in found):
            found += residuals.waves()
        bend = next((bend for bend in found if bend.can_be_followed), None)
        if bend is None:
            break
        powers += bend.powers
        columns = as_numpy(Powers(powers)(as_tensor(a)))
        span = Span(columns, weights, device)
        moves = True
    messages = fit.messages
    if left := [bend for bend in found if bend.share > _HARMLESS_SHARE]:
        column = left[0].powers[0].column
        messages.append(f"The moments bend along covariate {column} too sharply to follow. Give harmonics or steps.")

    mixing = sd[:, None] * fit.mixing / sd
    location = fit.location * sd[:, None]
    location[:, 0] += np.linalg.solve(fit.mixing, mean / sd) * sd
    fit.log_variance[:, 0] += 2 * np.log(sd)
    reach = abs(columns - span.centre).max(0) * span.mixing.any(1)
    marginal = _on_covariates(span, np.r_[location, fit.log_variance])
    stack = _on_covariates(span, fit.couplings)
    return Moments(powers, span.centre, reach, pooled, mixing, *marginal, fit.order, *stack, span.rows, tests, messages)


def _level(rows: float) -> float:
    """With few rows a strict test misses a large change, which harms far more than a slope fitted to noise."""
    return float(np.clip(_LEVEL * (_ENOUGH_ROWS / rows) ** _LOOSENING, _LEVEL, _LOOSEST_LEVEL))


class _Fit(NamedTuple):
    """Of scores that are standard on the whole. Coefficients are on a span's basis."""

    mixing: np.ndarray
    location: np.ndarray
    log_variance: np.ndarray
    order: list[int]
    couplings: np.ndarray
    white: np.ndarray  # the residuals, which are independent and standard if the model is right
    messages: list[str]


def _fit_on(span: Span, z: np.ndarray, level: float) -> _Fit:
    """Each variance is fitted to its own score alone, so no correlation can leak into it."""
    K = z.shape[1]
    free, unmixing = _independent_part(span, z - span.basis @ span.regress(z) if level else z)
    z = z @ unmixing.T
    marginals = [fit_marginal(span, column, level, floor(K)) for column in z.T]
    location = np.stack([marginal.location for marginal in marginals])
    log_variance = np.stack([marginal.log_variance for marginal in marginals])
    residuals = z - span.basis @ location.T
    standard = residuals[:, free] / np.exp(span.basis @ log_variance[free].T / 2)
    correlation = fit_correlation(span, standard, level)
    order = [free[j] for j in correlation.order] + [j for j in range(K) if j not in free]
    couplings = np.pad(correlation.coef, [(0, K * (K - 1) // 2 - len(correlation.coef)), (0, 0)])
    messages = list(dict.fromkeys(message for part in marginals for message in part.messages)) + correlation.messages
    return _Fit(2 * np.eye(K) - unmixing, location, log_variance, order, couplings, correlation.white, messages)


def _independent_part(span: Span, residuals: np.ndarray) -> tuple[list[int], np.ndarray]:
    """Scores that span the rest, and the matrix that takes from each of the rest what those explain, which is all.

    A sum of scores has lighter tails than its parts, so it is the one to go.
    """
    K = residuals.shape[1]
    rows = residuals * np.sqrt(span.weights)[:, None]
    squares = residuals**2
    kurtosis = span.weights @ squares**2 / np.maximum(span.weights @ squares, floor(K)) ** 2
    root = np.asarray(np.linalg.qr(rows, mode="r"))
    free: list[int] = []
    unmixing = np.eye(K)
    for j in np.argsort(-kurtosis).tolist():
        coef = np.linalg.lstsq(root[:, free], root[:, j])[0]
        if np.square(root[:, j] - root[:, free] @ coef).sum() > floor(K):
            free.append(j)
        else:
            unmixing[j, free] = -coef
    return free, unmixing


def _opening_tests(span: Span, z: np.ndarray, level: float) -> list[RaoTest]:
    """They share the `level` by Bonferroni's rule."""
    K = z.shape[1]
    singles: list[tuple[int, ...]] = [(j,) for j in range(K)]
    batches = [("mean", singles, rao(span, z)), ("variance", singles, rao(span, sizes(z)))]
    for j in range(K - 1):
        batches.append(("pair", [(j, k) for k in range(j + 1, K)], rao(span, z[:, [j]] * z[:, j + 1 :])))
    level /= K * (K + 3) // 2
    return [
        RaoTest(kind, *row)
        for kind, scores, tested in batches
        for row in zip(scores, *(column.tolist() for column in (*tested, tested.fires(level))), strict=True)
    ]


def _on_covariates(span: Span, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients on [1, b − centre], and each predictor's range."""
    bounds = np.c_[coef[:, 0], coef[:, 0]]
    for i in np.flatnonzero(coef[:, 1:].any(1)):
        values = span.basis @ coef[i]
        bounds[i] = [values.min(), values.max()]
    return np.c_[coef[:, 0], coef[:, 1:] @ span.mixing.T], bounds
