"""Averages the risk over scores that are not normal.

Φ(q) is the average of Φ(q c + rᵀz) only for a normal z. Every fit checks that on its own scores. Where it fails, the
average is taken over their own distribution, which has to be the same at all covariates.
"""

from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.conditional.slope.design import Risk, Scores
from torchcal.conditional.slope.fit import Binary, Optimum, Survival
from torchcal.conditional.slope.scores import FirstStage
from torchcal.conditional.transformation.links import NORMAL, normal_quantile
from torchcal.errors import InputError
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.likelihoods.densities import log_normal_cdf

_CUTS = special.ndtr(np.linspace(-4, 4, 63))  # quantiles of rᵀz
_CHECKED = (0.05, 0.5, 0.95)  # quantiles of q
_HARMLESS_ERROR = 0.03  # relative to the risk, or to its complement if that is less
_SELECTED_ERROR = 0.15  # survival to a late entry skews even normal scores
_STANDARD_ERRORS = 4.0
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


class ScoreMixture(nn.Module):
    """Normal components with these `means` and `shares`, and one covariance `within`, estimated from so many `rows`."""

    means: Tensor
    shares: Tensor
    within: Tensor

    def __init__(self, means: ArrayLike, shares: ArrayLike, within: ArrayLike, rows: float) -> None:
        super().__init__()
        hold(self, means=means, shares=shares, within=within)
        self.rows = rows

    @classmethod
    def of(cls, z: np.ndarray, weights: np.ndarray, slopes: np.ndarray) -> Self:
        """Each component is a thin slice across the typical `slopes`, so a binary score keeps its two values."""
        shift = z @ slopes
        slices = np.unique(np.searchsorted(np.quantile(shift, _CUTS), shift), return_inverse=True)[1]
        totals = np.bincount(slices, weights)
        means = np.stack([np.bincount(slices, weights * column) for column in z.T], 1) / totals[:, None]
        rest = z - means[slices]
        return cls(means, totals / weights.sum(), rest.T * weights @ rest / weights.sum(), float(weights.sum()))

    def forward(self, risk: Risk, q: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The index whose Φ is the average risk; its derivatives in q and in r; and its variance from the sampled z."""
        pulled = risk.r @ self.within
        sd = (1 + (pulled * risk.r).sum(-1, keepdim=True)).sqrt()
        each = ((risk.c * q)[..., None] + risk.r @ self.means.mT) / sd
        side = torch.where(q < 0, -1, 1).to(q)
        log_tails = log_normal_cdf(-side[..., None] * each)
        log_tail = (self.shares.log() + log_tails).logsumexp(-1)
        index = -side * normal_quantile(log_tail)
        log_density = NORMAL.log_density(index)[..., None]
        pulls = self.shares * (NORMAL.log_density(each) - log_density).exp() / sd
        total = pulls.sum(-1)
        in_r = (total * q)[..., None] * risk.c_slope + pulls @ self.means - (pulls * each).sum(-1, True) * pulled / sd
        deviations = (log_tails - log_density).exp() - (log_tail[..., None] - log_density).exp()
        return index, total * risk.c, in_r, deviations.square() @ self.shares / self.rows

    def record(self) -> Record:
        return {name: values.tolist() for name, values in self.named_buffers()} | {"rows": self.rows}


def needed_mixture(
    stage: FirstStage, table: Table, outcome: Binary | Survival, scores: Scores, optimum: Optimum, corrects_entry: bool
) -> ScoreMixture | None:
    """None if the scores can be taken as normal."""
    at = optimum.at
    weights = as_numpy(outcome.weights)
    levels = as_tensor(np.quantile(as_numpy(at.index(outcome.rows)), _CHECKED))
    error = _largest_error(at, levels, outcome.weights)
    is_normal = error < (_SELECTED_ERROR if corrects_entry else _HARMLESS_ERROR)
    if is_normal and not stage.tied(table).any():
        return None
    typical = at.r.mean(0)
    risks = torch.special.ndtr(at.c.mean() * levels + (scores.z @ typical)[:, None])
    if not corrects_entry and stage.is_alike_everywhere(table, weights, scores, risks):
        return ScoreMixture.of(as_numpy(scores.z), weights, as_numpy(typical))
    if is_normal:
        return None
    cause = "late entry selects them" if corrects_entry else "their distribution moves with the covariates"
    can_chart = not all(np.array(stage.is_charted) | stage.tied(table))
    raise InputError(
        f"The scores {stage.names} are so far from normal that marginal risks would be {error:.0%} off, and {cause}. "
        + ("Let each have its chart." if can_chart else "Put a discrete score in the formula, as a covariate.")
    )


def _largest_error(at: Risk, levels: Tensor, weights: Tensor) -> float:
    """Of Φ(q) as the average over the rows' scores, at some `levels` of q. An error within chance counts as none."""
    shares = weights / weights.sum()
    tails = torch.special.ndtr(-levels.abs())

    def tail(c: Tensor, shift: Tensor) -> Tensor:
        return torch.special.ndtr(-torch.where(levels < 0, -1, 1) * (c[:, None] * levels + shift[:, None]))

    sd = (at.c**2 - 1).sqrt()
    shape = at.shift / sd.clamp(min=torch.finfo(sd.dtype).eps)
    shape = (shape - shares @ shape) / (shares @ (shape - shares @ shape) ** 2).sqrt()
    errors = (shares @ tail(at.c, sd * shape) - tails).abs()
    c = (shares @ at.c**2).sqrt()[None]
    if_normal = tail(c, (c**2 - 1).sqrt() * as_tensor(_NODES))
    masses = as_tensor(_WEIGHTS / _WEIGHTS.sum())
    # Calibration has fixed the scores' mean and variance, so chance lies in what those two do not explain.
    fixed = as_tensor(np.stack([_NODES, (_NODES**2 - 1) / 2**0.5]))
    variance = masses @ (if_normal - tails) ** 2 - (fixed * masses @ if_normal).square().sum(0)
    chance = (variance.clamp(min=0) * (shares @ shares)).sqrt()
    return float(torch.where(errors > _STANDARD_ERRORS * chance, errors / tails, 0).max())
