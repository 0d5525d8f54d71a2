"""What a user should know about a fit, even one that converged."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

_WIDENED_BY_A_CUT = 1.1  # an angle's standard deviation on the line, over that on the circle


def most_telling(theta: np.ndarray, marked: np.ndarray) -> int:
    """The column whose distribution differs most between the marked rows and the rest."""
    if marked.all():
        return 0
    return int(stats.ks_2samp(theta[marked], theta[~marked], method="asymp").statistic.argmax())


def mostly_invalid(theta: np.ndarray, valid: np.ndarray, names: Sequence[str]) -> list[str]:
    """From draws of the prior, and which of them have a likelihood above zero."""
    if not 0 < valid.mean() < 0.5:
        return []
    column = most_telling(theta, valid)
    return [
        f"The likelihood is zero or undefined at {1 - valid.mean():.1%} of the draws from the prior. {names[column]} "
        f"decides this most: it was defined from {theta[valid, column].min():.3g} to {theta[valid, column].max():.3g} "
        "among those draws. Unless the data rule that part out, mend the model or bound the prior, since log Z counts "
        "it as zero."
    ]


def against_bounds(theta: np.ndarray, bounds: np.ndarray, names: Sequence[str]) -> list[str]:
    """Names the parameters whose density at a bound is at least half of its mean over their range."""
    near = np.zeros(bounds.shape, dtype=bool)
    for i in np.flatnonzero(np.isfinite(bounds).any(1)):
        reach = np.ptp(np.quantile(theta[:, i], [0.01, 0.99])) / 20
        distances = np.abs(theta[:, i, None] - bounds[i])
        # Under a long tail, that reach alone would take in the peak.
        near[i] = (distances < np.minimum(reach, np.median(distances, 0) / 10)).mean(0) > 0.025
    found = [f"{names[i]} ({('lower', 'upper')[side]}, {bounds[i, side]:g})" for i, side in np.argwhere(near)]
    if not found:
        return []
    return [
        f"The posterior has mass against a bound of {_listed(found)}, so the result depends on that bound. "
        "Widen it, or if it is physical, quote a limit in place of a mean and width."
    ]


def across_cuts(theta: np.ndarray, is_angle: np.ndarray, names: Sequence[str]) -> list[str]:
    """Gives the mean direction of each angle whose draws lie at both ends of its turn."""
    found = []
    for i in np.flatnonzero(is_angle).tolist():
        spread = stats.circstd(theta[:, i])
        if theta[:, i].std() > _WIDENED_BY_A_CUT * spread:
            found.append(f"{names[i]} is {stats.circmean(theta[:, i], np.pi, -np.pi):.4g} +- {spread:.2g}")
    if not found:
        return []
    return [
        f"The table misleads for an angle whose draws lie at both ends of its turn. On the circle, {_listed(found)}."
    ]


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:8]) + (f" and {len(items) - 8} more" if len(items) > 8 else "")
