"""Whether a set of chains can be trusted, from ArviZ's diagnostics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torchcal.inference.advice import most_telling

RHAT_LIMIT = 1.01
DIVERGENT_SHARE = 0.002
LOG_Z_ERROR = 0.05


@dataclass(frozen=True)
class Run:
    """What a sampler returns. Arrays are (chain, draw, ...)."""

    theta: np.ndarray
    diverging: np.ndarray
    log_z: float | None = None
    log_z_err: float | None = None
    complaints: list[str] = field(default_factory=list)


def diagnostic(name: str, chains: np.ndarray, **options: object) -> np.ndarray:
    """ArviZ's `ess`, `rhat` or `mcse` of each column of (chain, draw, column)."""
    from arviz_stats.base import array_stats  # slow to import

    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(getattr(array_stats, name)(chains, chain_axis=0, draw_axis=1, **options))


def shortfall(chains: np.ndarray, ess: float) -> float:
    """By what factor well-mixed chains must grow to meet the targets; at most 1 once they do."""
    rhat = diagnostic("rhat", chains).max()
    factor = max(ess / diagnostic("ess", chains).min(), (rhat - 1) / (RHAT_LIMIT - 1))
    return float(factor) if np.isfinite([factor, rhat]).all() else math.inf


def complaints(run: Run, names: Sequence[str], ess: float) -> list[str]:
    found = list(run.complaints)
    rhat = np.nan_to_num(diagnostic("rhat", run.theta), nan=np.inf, posinf=np.inf)
    size = np.nan_to_num(diagnostic("ess", run.theta))
    if rhat.max() > RHAT_LIMIT:
        found.append(
            f"The chains disagree about {names[rhat.argmax()]} (R-hat {rhat.max():.4g}, above {RHAT_LIMIT}). "
            "There may be separate modes: look at the corner plot, and use priors that pick one"
            + (', or method="tempered".' if run.log_z is None else ".")
        )
    if size.min() < ess:
        found.append(
            f"{names[size.argmin()]} has {size.min():.0f} effective samples of the {ess:.0f} asked for. "
            "Allow more evaluations, or reparametrise it."
        )
    if run.diverging.mean() > DIVERGENT_SHARE:
        theta = run.theta.reshape(-1, len(names))
        diverged = run.diverging.ravel()
        column = most_telling(theta, diverged)
        found.append(
            f"{diverged.mean():.1%} of the moves diverged, mostly where {names[column]} is near "
            f"{np.median(theta[diverged, column]):.3g}, so a narrow part of the posterior may be missed. "
            f"If {names[column]} is the spread of a hierarchy, write that in non-centred form, or as a covariance term."
        )
    if run.log_z_err is not None and not run.log_z_err <= LOG_Z_ERROR:
        found.append(f"The error of log Z is {run.log_z_err:.2g}, above {LOG_Z_ERROR}. Allow more evaluations.")
    return found
