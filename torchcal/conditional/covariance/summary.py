"""Says what moves in a fitted conditional covariance."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

_MOST_NAMED = 6
_ROUNDING = 1e-6  # of a standard deviation or a correlation, in single precision


def findings(means: np.ndarray, roots: np.ndarray, scores: Sequence[str], bent: Sequence[str]) -> list[str]:
    """From the means, and roots of the covariance, at covariates that span the fit's. `bent` are covariates."""
    sd = np.linalg.norm(roots, axis=-1)
    correlations = roots @ roots.mT / (sd[:, None] * sd[..., None])
    turns = np.ptp(correlations, axis=0) > _ROUNDING
    moving = {
        "mean": np.compress(np.ptp(means, axis=0) > _ROUNDING * sd.max(0), scores).tolist(),
        "variance": np.compress(np.ptp(sd, axis=0) > _ROUNDING * sd.max(0), scores).tolist(),
        "correlation": [f"({scores[j]}, {scores[k]})" for j, k in combinations(range(len(scores)), 2) if turns[j, k]],
    }
    found = [f"the {moment} moves for {_listed(names)}" for moment, names in moving.items() if names]
    if bent:
        found.append(f"bends along {_listed(bent)}")
    return found or ["nothing moves"]


def _listed(names: Sequence[str]) -> str:
    others = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {others} more" if others > 0 else "")
