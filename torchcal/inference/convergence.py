"""Whether a set of chains can be trusted, from ArviZ's diagnostics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchcal.inference.advice import most_telling
from torchcal.inference.mixing import rhat_and_ess, suspects

RHAT_LIMIT = 1.01
DIVERGENT_SHARE = 0.002
LOG_Z_ERROR = 0.05

# So many chains are judged in groups, each of which began at one point (Margossian et al., "Nested R-hat", 2024).
MANY_CHAINS = 256
SUPERCHAINS = 32
_CHANCE_SPREAD = 2.5  # the factor by which the variance of 32 means is too high once in 100,000 times

_SUSPECTS = 48  # columns that are judged first, if there are many more


class Mixing(NamedTuple):
    """Each column's R-hat and bulk effective size."""

    rhat: np.ndarray
    ess: np.ndarray

    @classmethod
    def of(cls, chains: np.ndarray) -> "Mixing":
        if not is_nested(len(chains)):
            return cls(*rhat_and_ess(chains))
        # Chains that still remember a common start are worth no more than the spread of their superchains shows.
        nested, ess = rhat_and_ess(chains, SUPERCHAINS)
        with np.errstate(divide="ignore"):
            return cls(nested, np.minimum(ess, _CHANCE_SPREAD * SUPERCHAINS / (nested**2 - 1)))

    def shortfall(self, ess: float) -> float:
        """By what factor well-mixed chains must grow to meet the targets; at most 1 once they do."""
        factor = max(ess / self.ess.min(), (self.rhat.max() - 1) / (RHAT_LIMIT - 1))
        return float(factor) if np.isfinite([factor, self.rhat.max()]).all() else math.inf


@dataclass(frozen=True)
class Run:
    """What a sampler returns. Arrays are (chain, draw, ...)."""

    theta: np.ndarray
    diverging: np.ndarray
    log_z: float | None = None
    log_z_err: float | None = None
    complaints: list[str] = field(default_factory=list)
    mixing: Mixing | None = None  # if the sampler has already worked it out
    is_void: bool = False  # it stopped before it had real draws, so that diagnostics would only mislead
    unreached: float = 0.0  # mass that the draws are known to lack, over that which they hold, if it fails the verdict


def diagnostic(name: str, chains: np.ndarray, **options: object) -> np.ndarray:
    """ArviZ's `ess`, `rhat` or `mcse` of each column of (chain, draw, column)."""
    from arviz_stats.base import array_stats  # slow to import

    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(getattr(array_stats, name)(chains, chain_axis=0, draw_axis=1, **options))


def is_nested(chains: int) -> bool:
    """Whether so many chains form superchains, of adjacent ones."""
    return chains >= MANY_CHAINS and chains % SUPERCHAINS == 0


def rhat(chains: np.ndarray) -> np.ndarray:
    """The usual one needs about 100 effective draws from each chain. The nested one needs them from each superchain."""
    return Mixing.of(chains).rhat


def review(chains: np.ndarray, ess: float) -> tuple[float, Mixing | None]:
    """The shortfall. The mixing of all columns is worked out only if the likeliest to fail do not."""
    if chains.shape[2] > 4 * _SUSPECTS:
        factor = Mixing.of(chains[..., suspects(chains, _SUSPECTS)]).shortfall(ess)
        if factor > 1:
            return factor, None
    mixing = Mixing.of(chains)
    return mixing.shortfall(ess), mixing


def complaints(run: Run, names: Sequence[str], ess: float) -> list[str]:
    found = list(run.complaints)
    mixing = run.mixing or Mixing.of(run.theta)
    apart = np.nan_to_num(mixing.rhat, nan=np.inf, posinf=np.inf)
    size = np.nan_to_num(mixing.ess)
    if apart.max() > RHAT_LIMIT:
        found.append(
            f"The chains disagree about {names[apart.argmax()]} (R-hat {apart.max():.4g}, above {RHAT_LIMIT}). "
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
            f"If {names[column]} is the spread of a hierarchy, declare that with given=, or as a covariance term."
        )
    if run.log_z_err is not None and not run.log_z_err <= LOG_Z_ERROR:
        found.append(f"The error of log Z is {run.log_z_err:.2g}, above {LOG_Z_ERROR}. Allow more evaluations.")
    return found
