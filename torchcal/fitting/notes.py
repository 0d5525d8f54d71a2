"""What someone who reads only means and standard deviations should be told."""

import numpy as np

from torchcal.inference import Posterior

_LEAST_SHARE = 0.03  # of the draws, in a group
_VALLEY = 0.005  # of the draws, which may lie between two groups
_FAR_ORIGIN = 1000  # times the range of x


def separate_solutions(posterior: Posterior) -> list[str]:
    found = {name: centres for name in posterior.names if (centres := _two_groups(posterior[name]))}
    if not found:
        return []
    name, (low, high) = next(iter(found.items()))
    return [
        f"There are separate solutions, so the means and sds of {', '.join(found)} say little: {name} is either about "
        f"{low:.6g} or about {high:.6g}. If two parts of the function can swap places, or a sign is arbitrary, give "
        "priors that pick one."
    ]


def _two_groups(draws: np.ndarray) -> tuple[float, float] | None:
    """Their medians, if the emptiest stretch between them is wider than the middle halves of both together."""
    levels = np.arange(_LEAST_SHARE, 1 - _LEAST_SHARE, _VALLEY)
    quantiles = np.quantile(draws, levels)
    widest = int(np.diff(quantiles).argmax())
    low = draws[draws <= quantiles[widest]]
    high = draws[draws >= quantiles[widest + 1]]
    middles = sum(np.ptp(np.quantile(group, [0.25, 0.75])) for group in (low, high))
    return (np.median(low), np.median(high)) if quantiles[widest + 1] - quantiles[widest] > middles else None


def far_origin(x: np.ndarray) -> list[str]:
    """For a fit that failed. Far from x = 0, an intercept and a slope are all but the same thing."""
    if not (abs(x).min(0) > _FAR_ORIGIN * np.ptp(x, axis=0)).any():
        return []
    return ["x lies far from zero, beside its range. Try first to measure it from an origin among the data."]
