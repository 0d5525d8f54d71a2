"""Predictive scores, coverage and evidence."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from torchcal.arrays import Numbers, as_numpy, as_tensor, in_kind_of
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.likelihoods import Chi2
from torchcal.parameters.results import Samples
from torchcal.predictive.draws import draws_of
from torchcal.problem import Problem

LEVELS = np.linspace(0.02, 0.98, 49)
"""The probabilities of the central intervals in a coverage curve."""


def require_density(problem: Problem, purpose: str) -> None:
    """Refuses a `problem` with a `Chi2` constraint, which is not normalised. `purpose` completes the message."""
    if any(isinstance(constraint.likelihood, Chi2) for constraint in problem.constraints):
        raise InputError(f"Chi2 is not a normalised density, so it gives no {purpose}. Use Gaussian.")


@torch.no_grad()
def heldout_log_predictive(problem: Problem, samples: Samples) -> Numbers:
    """log p(the active points of `problem` | θ) for each row of `samples`, without the constraints' weights.

    On a complement it is conditional on the fitted points. It is a density in comparison space.
    """
    require_density(problem, "predictive score")
    return problem.log_likelihood(draws_of(problem, samples), weighted=False)


def log_posterior_predictive(log_densities: ArrayLike, logw: ArrayLike | None = None) -> float:
    """The log of the mean density, from the draws' `log_densities` and any unnormalised log weights `logw`."""
    values = as_numpy(log_densities)
    weights = np.zeros(values.shape) if logw is None else as_numpy(logw)
    if weights.shape != values.shape:
        raise InputError(f"There are {values.size} log densities and {weights.size} log weights. Give one for each.")
    return float(logsumexp(values + weights) - logsumexp(weights))


def coverage_curve(draws: ArrayLike, y: ArrayLike, levels: ArrayLike = LEVELS) -> Numbers:
    """For each level, the share of the points that lie inside that central interval of their draws.

    A point that equals some of its draws, as a count does, is inside by the share of those draws that are. So a
    correct model of counts follows the diagonal too: Czado, Gneiting and Held, Biometrics 65, 1254 (2009).

    Args:
        draws: (n, points) or (chain, draw, points), from the predictive distribution.
        y: (points,): the data.
        levels: Probabilities, between 0 and 1.
    """
    values = as_numpy(draws)
    observed = as_numpy(y)
    levels = as_numpy(levels)
    if values.ndim not in (2, 3) or values.shape[-1:] != observed.shape:
        raise InputError(f"Draws of shape {values.shape} do not match y of shape {observed.shape}. Use y[active].")
    if np.isnan(observed).any():
        raise InputError(f"y is NaN at {np.isnan(observed).sum()} point(s). Leave them out, with their draws.")
    values = values.reshape(-1, len(observed))
    if (invalid := np.isnan(values).any(1)).any():
        raise InputError(
            f"{invalid.sum()} of the {len(values)} draws are NaN, where the model is undefined. Drop them."
        )
    ends = np.array([(1 - levels) / 2, (1 + levels) / 2])
    low, high = np.quantile(values, ends, axis=0)
    inside = ((low <= observed) & (observed <= high)).astype(float)

    below = (values < observed).mean(0)
    tied = (values == observed).mean(0)
    start, stop = np.clip(ends[..., None], below, below + tied)
    np.divide(stop - start, tied, out=inside, where=tied > 0)
    return in_kind_of(as_tensor(inside.mean(-1)), draws)


def coverage_error(draws: ArrayLike, y: ArrayLike, levels: ArrayLike = LEVELS) -> float:
    """The largest miss of `coverage_curve` for these `draws`, `y` and `levels`."""
    return float(np.abs(as_numpy(coverage_curve(draws, y, levels)) - as_numpy(levels)).max())


def sharpness(draws: ArrayLike, transform: Callable[[ArrayLike], ArrayLike] | None = None) -> Numbers:
    """Each point's width from the 16th to the 84th percentile of `draws`, (n, points), after `transform`."""
    low, high = np.percentile(as_numpy(draws if transform is None else on_copies(transform, draws)), [16, 84], axis=0)
    return in_kind_of(as_tensor(high - low), draws)


class LogZ(NamedTuple):
    """The `value` of a log evidence, and its `error`."""

    value: float
    error: float


def logz_summary(log_z: ArrayLike, error: ArrayLike) -> LogZ:
    """The mean of the replicates `log_z`, with the larger of their half-range and their mean stated `error`."""
    values = np.atleast_1d(as_numpy(log_z))
    return LogZ(float(values.mean()), float(max(np.ptp(values) / 2, as_numpy(error).mean())))


def compare_logz(a: Sequence[float], b: Sequence[float], sigma: float = 2.0) -> str:
    """Which evidence leads by `sigma` combined errors: "a", "b", or else "tie".

    `a` and `b` are (log Z, error) pairs.
    """
    if abs(a[0] - b[0]) > sigma * math.hypot(a[1], b[1]):
        return "a" if a[0] > b[0] else "b"
    return "tie"
