"""The length scales of Gaussian processes: their choice, and its uncertainty.

Each process has one stretch, a factor on all its lengths. Its basis moves with that, so every value needs a new fit.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from torchcal.arrays import as_numpy
from torchcal.formula.basis import Basis
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.surface import Kernels, Process
from torchcal.penalised.covariance import CoefficientCovariance
from torchcal.penalised.fit import Fit
from torchcal.smoothing.families.base import Response
from torchcal.smoothing.predictors import Predictors

_STRETCHES_TRIED = 6
_TOLERANCE = 0.1  # of a log stretch
_FINE_GRID = 200
_NEGLIGIBLE = 1e-4  # a function's size, beside the largest. To imitate another kernel with it would extrapolate wildly


class Estimate(NamedTuple):
    response: Response
    predictors: Predictors
    fit: Fit


AtLogStretches = Callable[[Mapping[str, float]], Estimate]  # by the terms' labels


class _Chosen(NamedTuple):
    estimate: Estimate
    log_stretch: float
    mean: float  # of its posterior, under a flat prior
    sd: float


def with_chosen_lengths(at: AtLogStretches, kernels: Kernels) -> Estimate:
    """One process after another. The uncertainty comes from two more fits for each, on either side."""
    best = at({})
    chosen: dict[str, float] = {}
    posteriors = {}
    for basis in best.predictors.matrix.bases:
        if isinstance(basis.surface, Process) and (span := basis.surface.log_stretches(kernels)):
            best, chosen[basis.label], mean, sd = _search(at, chosen, basis.label, span, best)
            posteriors[basis.label] = (mean, sd, span)
    others = [
        _second_moment(at(chosen | {label: np.clip(mean + side * len(chosen) ** 0.5 * sd, *span)}), best)
        for label, (mean, sd, span) in posteriors.items()
        for side in (-1, 1)
    ]
    if not others:
        return best
    root = np.transpose(np.linalg.qr(np.hstack(others).T / len(others) ** 0.5, mode="r"))
    return best._replace(fit=replace(best.fit, unconditional=CoefficientCovariance(best.fit.unconditional.local, root)))


def _search(
    at: AtLogStretches, others: dict[str, float], label: str, span: tuple[float, float], unstretched: Estimate
) -> _Chosen:
    best = unstretched
    scores = {0.0: best.fit.score}

    def score(log_stretch: float) -> float:
        nonlocal best
        found = at(others | {label: log_stretch})
        best = found if found.fit.score < best.fit.score else best
        return scores.setdefault(log_stretch, found.fit.score)

    grid = np.linspace(*span, _STRETCHES_TRIED)
    middle = grid[np.argmin([score(point) for point in grid])]
    bounds = np.clip(middle + (grid[1] - grid[0]) * np.array([-1, 1]), *span)
    optimize.minimize_scalar(score, bounds=bounds, method="bounded", options={"xatol": _TOLERANCE})

    # The root of the score's rise is straight on either side of a normal peak, so few points give it well.
    tried = sorted(scores)
    fine = np.linspace(*span, _FINE_GRID)
    rise = np.interp(fine, tried, np.sqrt([scores[point] - min(scores.values()) for point in tried])) ** 2
    weights = special.softmax(-rise)
    mean = weights @ fine
    return _Chosen(best, min(scores, key=scores.__getitem__), mean, np.sqrt(weights @ (fine - mean) ** 2))


def _second_moment(other: Estimate, best: Estimate) -> np.ndarray:
    """A root of that of the `other` fit's posterior, about the `best` one's coefficients and on its basis."""
    posterior = np.c_[as_numpy(other.fit.coef), other.fit.unconditional.root]
    moved = _on_basis(posterior, other.predictors.matrix, best.predictors.matrix)
    moved[:, 0] -= as_numpy(best.fit.coef)
    return moved


def _on_basis(coef: np.ndarray, old: ModelMatrix, new: ModelMatrix) -> np.ndarray:
    """Columns of coefficients on the `new` matrix, whose processes best match the `old` ones at their knots."""
    parts = []
    for (basis, span), target in zip(old.placed(), new.bases, strict=True):
        part = coef[span]
        if isinstance(basis.surface, Process):
            change = linalg.lstsq(_at_knots(target), _at_knots(basis), cond=_NEGLIGIBLE)[0]
            part = (change @ part.reshape(basis.levels, basis.width, -1)).reshape(target.size, -1)
        parts.append(part)
    return np.concatenate(parts)


def _at_knots(basis: Basis) -> np.ndarray:
    surface = basis.surface
    assert surface is not None
    values = as_numpy(surface.parts(surface.knots) @ surface.mixing)[:, basis.kept]
    return values - values.mean(0) if basis.centred else values
