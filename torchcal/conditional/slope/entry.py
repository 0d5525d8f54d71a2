"""Undoes the selection of scores by survival to a late entry.

The first stage makes the entrants' scores standard, but the model says that it is those at time 0 that are. With
v = Σr/c and h the normal hazard at q(entry), the entrants have E z = −v h, E zzᵀ = Σ + v vᵀ q h and
E He₃(z) = −v³ (q² − 1) h. Their scores are given these moments. Weighting by 1/S would have infinite variance.
"""

from typing import Any, NamedTuple

import numpy as np

from torchcal.conditional.covariance.rao import Span
from torchcal.conditional.slope.design import Predictor, Scores
from torchcal.conditional.slope.fit import Survival, hazard

_LEAST_VARIANCE = 0.01


class Selection(NamedTuple):
    """The entrants' mean and the change in their covariance, as K + K² predictors on [1, a − centre]."""

    centre: np.ndarray
    coef: np.ndarray
    bounds: np.ndarray
    skewness: np.ndarray

    @classmethod
    def implied(cls, span: Span, moves: np.ndarray, outcome: Survival, at: Predictor, charted: bool) -> "Selection":
        """A moment follows the covariates only where the first stage's does, as `moves` says."""
        (n, K), v, q = at.r.shape, at.c_slope, np.zeros(len(at.r))
        q[outcome.late] = at.design.index(at.coef, outcome.entry)
        h, q = (hazard(q) * outcome.late)[:, None], q[:, None]
        free = np.c_[np.ones(len(moves)), np.outer(moves, np.ones(span.basis.shape[1] - 1))].T
        of_mean = span.regress(-v * h) * free[:, :K]
        mean = span.basis @ of_mean
        change = (v * q * h)[:, None] * v[:, :, None] - mean[:, None] * mean[:, :, None]
        coef = np.c_[of_mean, span.regress(change.reshape(n, -1)) * free[:, K:]]
        values = span.basis @ coef
        third = span.weights @ (-(v**3) * (q * q - 1) * h - 3 * mean * v * v * q * h + 2 * mean**3)
        variance = (1 + coef[0, K :: K + 1]).clip(_LEAST_VARIANCE)
        bounds = np.stack([values.min(0), values.max(0)])
        return cls(span.centre, np.r_[coef[:1], span.mixing @ coef[1:]], bounds, charted * third / variance**1.5)

    def moments(self, a: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the standard deviation and the change in covariance."""
        K, values = len(self.skewness), (self.coef[0] + (a - self.centre) @ self.coef[1:]).clip(*self.bounds)
        sd = np.sqrt((1 + values[:, K :: K + 1]).clip(_LEAST_VARIANCE))
        return values[:, :K], sd, values[:, K:].reshape(-1, K, K)

    def undone(self, standard: Scores, a: np.ndarray) -> Scores:
        (u, correlation), (mean, sd, change) = standard, self.moments(a)
        covariance = (correlation * sd[:, None] * sd[:, :, None] - change).clip(-1, 1)
        # A chart has also removed the skewness: this is the Cornish-Fisher term, continued so that it increases.
        bend = np.where(abs(u) < 3, u * u, 6 * abs(u) - 9) - 1
        return Scores(mean + sd * (u + self.skewness.clip(-0.9, 0.9) / 6 * bend), covariance)

    def record(self) -> dict[str, Any]:
        return {name: values.tolist() for name, values in self._asdict().items()}
