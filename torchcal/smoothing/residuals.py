"""Quantile residuals, Φ⁻¹(F(y)), which are standard normal under any family that is right."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution

from torchcal.arrays import as_numpy
from torchcal.likelihoods import distributions
from torchcal.seeds import seeded
from torchcal.smoothing.families.base import Observations
from torchcal.smoothing.families.cox import Lifetime
from torchcal.smoothing.families.parametric import unwrapped

_DRAWS = 2000
_ENTRIES_PER_CHUNK = 2**21
_EDGE = 1e-16


@torch.no_grad()
def quantile_residuals(rows: Distribution, y: Tensor, data: Observations, rng: np.random.Generator) -> np.ndarray:
    """Where F jumps at y, or y is censored, the probability is drawn evenly from what it might be."""
    rows = unwrapped(rows)
    if isinstance(rows, torch.distributions.Normal):
        return as_numpy((y - rows.loc) / rows.scale)
    below, upto = _probabilities(rows, y, data, rng)
    return stats.norm.ppf((below + (upto - below) * rng.random(len(y))).clip(_EDGE, 1 - _EDGE))


def _probabilities(
    rows: Distribution, y: Tensor, data: Observations, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """P(Y < y) and P(Y ≤ y)"""
    if isinstance(rows, Lifetime):
        is_event = data.known["event"] > 0
        before = rows.survival(y, just_before=True).where(is_event, rows.survival(y))
        return as_numpy(1 - before), as_numpy(1 - is_event * rows.survival(y))
    if isinstance(rows, torch.distributions.Categorical):
        upto = rows.probs.cumsum(-1).expand(len(y), -1).gather(-1, y.long()[:, None])[:, 0]
        return as_numpy(upto - rows.log_prob(y).exp()), as_numpy(upto)
    if (twin := _in_scipy(rows)) is not None:
        values = as_numpy(y)
        if isinstance(twin.dist, stats.rv_continuous):
            return twin.cdf(values), twin.cdf(values)
        gate = as_numpy(rows.gate) if isinstance(rows, distributions.ZeroInflatedPoisson) else 0
        below, upto = (gate * (count >= 0) + (1 - gate) * twin.cdf(count) for count in values.round() - [[1], [0]])
        return below, upto
    try:
        if rows.support is not None and not rows.support.is_discrete:
            return as_numpy(rows.cdf(y)), as_numpy(rows.cdf(y))
    except NotImplementedError:
        pass
    return _by_simulation(rows, y, rng)


def _in_scipy(rows: Distribution) -> "stats.rv_frozen | None":
    """For those whose distribution function torch lacks. For zero-inflated counts, that of the counts."""

    def negative_binomial(mean: Tensor, theta: Tensor) -> "stats.rv_frozen":
        return stats.nbinom(as_numpy(theta), as_numpy(theta / (theta + mean)))

    match rows:
        case distributions.NegativeBinomial():
            return negative_binomial(rows.mean, rows.theta)
        case distributions.ZeroInflatedNegativeBinomial():
            return negative_binomial(rows.rate, rows.theta)
        case distributions.ZeroInflatedPoisson() | torch.distributions.Poisson():
            return stats.poisson(as_numpy(rows.rate))
        case torch.distributions.Binomial():
            return stats.binom(as_numpy(rows.total_count).round(), as_numpy(rows.probs))
        case distributions.Gamma():
            return stats.gamma(as_numpy(1 / rows.scale), scale=as_numpy(rows.mean * rows.scale))
        case distributions.Beta():
            return stats.beta(as_numpy(rows.mean * rows.phi), as_numpy((1 - rows.mean) * rows.phi))
        case distributions.StudentT():
            return stats.t(*map(as_numpy, (rows.nu, rows.loc, rows.scale)))
    return None


def _by_simulation(rows: Distribution, y: Tensor, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """From y's rank among draws, which is exactly uniform."""
    below = np.zeros(len(y))
    upto = np.ones(len(y))
    with seeded(rng):
        for chunk in np.array_split(np.arange(_DRAWS), min(_DRAWS, 1 + _DRAWS * len(y) // _ENTRIES_PER_CHUNK)):
            draws = rows.sample(torch.Size([len(chunk)]))
            below += as_numpy((draws < y).sum(0))
            upto += as_numpy((draws <= y).sum(0))
    return below / (_DRAWS + 1), upto / (_DRAWS + 1)
