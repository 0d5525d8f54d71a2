"""Undoes the selection of scores by survival to a late entry.

The first stage makes the entrants' scores standard, but the model says that it is those at time 0 that are. With
v = Σr/c and h the normal hazard at q(entry), the entrants have E z = −v h, E zzᵀ = Σ + v vᵀ q h and
E He₃(z) = −v³ (q² − 1) h. Their scores are given these moments. Weighting by 1/S would have infinite variance.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, hold
from torchcal.conditional.covariance.rao import Span
from torchcal.conditional.slope.design import Risk, Scores
from torchcal.conditional.slope.fit import Survival
from torchcal.io.savable import Record
from torchcal.likelihoods.densities import normal_hazard

_LEAST_VARIANCE = 0.01  # of the entrants' scores, which a linear fit could take below zero
_LAST_BEND = 3.0  # the score beyond which the Cornish-Fisher term is straight
_MOST_SKEWNESS = 0.9  # beyond 1 the Cornish-Fisher map would not increase


class Selection(nn.Module):
    """The entrants' mean and the change in their covariance, as K + K² predictors on [1, a − centre]."""

    centre: Tensor
    coef: Tensor
    bounds: Tensor
    skewness: Tensor

    def __init__(self, centre: ArrayLike, coef: ArrayLike, bounds: ArrayLike, skewness: ArrayLike) -> None:
        super().__init__()
        hold(self, centre=centre, coef=coef, bounds=bounds, skewness=skewness)

    @classmethod
    def implied(cls, span: Span, moves: np.ndarray, outcome: Survival, at: Risk, charted: np.ndarray) -> "Selection":
        """A moment follows the covariates only where the first stage's does, as `moves` says."""
        rows, K = at.r.shape
        v = as_numpy(at.c_slope)
        at_entry = at.index(outcome.entry)
        q, h = np.zeros((2, rows, 1))
        q[as_numpy(outcome.late), 0] = as_numpy(at_entry)
        h[as_numpy(outcome.late), 0] = as_numpy(normal_hazard(at_entry))

        free = np.c_[np.ones(len(moves)), np.outer(moves, np.ones(span.basis.shape[1] - 1))].T
        of_mean = span.regress(-v * h) * free[:, :K]
        mean = span.basis @ of_mean
        change = (v * q * h)[:, None] * v[:, :, None] - mean[:, None] * mean[:, :, None]
        coef = np.c_[of_mean, span.regress(change.reshape(rows, -1)) * free[:, K:]]
        values = span.basis @ coef
        third = span.weights @ (-(v**3) * (q * q - 1) * h - 3 * mean * v * v * q * h + 2 * mean**3)
        variance = (1 + coef[0, K :: K + 1]).clip(_LEAST_VARIANCE)
        bounds = np.stack([values.min(0), values.max(0)])
        return cls(span.centre, np.r_[coef[:1], span.mixing @ coef[1:]], bounds, charted * third / variance**1.5)

    def moments(self, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the standard deviation and the change in covariance."""
        K = len(self.skewness)
        values = (self.coef[0] + (a - self.centre) @ self.coef[1:]).clamp(*self.bounds)
        sd = (1 + values[..., K :: K + 1]).clamp(min=_LEAST_VARIANCE).sqrt()
        return values[..., :K], sd, values[..., K:].unflatten(-1, (K, K))

    def undone(self, standard: Scores, a: Tensor) -> Scores:
        u, correlation = standard
        mean, sd, change = self.moments(a)
        covariance = (correlation * sd[..., None, :] * sd[..., None] - change).clamp(-1, 1)
        # A chart has also removed the skewness: this is the Cornish-Fisher term, continued so that it increases.
        bend = torch.where(u.abs() < _LAST_BEND, u * u, 2 * _LAST_BEND * u.abs() - _LAST_BEND**2) - 1
        return Scores(mean + sd * (u + self.skewness.clamp(-_MOST_SKEWNESS, _MOST_SKEWNESS) / 6 * bend), covariance)

    def record(self) -> Record:
        return {name: values.tolist() for name, values in self.named_buffers()}
