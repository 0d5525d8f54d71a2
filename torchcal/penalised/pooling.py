"""A normal prior that ties together the log λ of groups, with a mean and a spread that all the groups estimate.

Twenty rows say little about their own λ: on its own it runs to infinity in a third of such groups.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# From groups that are all but alike, to groups whose amplitudes differ by orders of magnitude.
_SPREADS = torch.logspace(-1, 0.6, 65, dtype=torch.float64)
_LEAST_INFORMATION = 1e-12


@dataclass(frozen=True)
class Pool:
    """The ρ = log λ on these `axes` scatter about their own mean with the standard deviation `spread`."""

    axes: slice
    spread: float = 1.0

    def log_prior(self, rho: Tensor) -> Tensor:
        own = rho[self.axes]
        return -(own - own.mean()).square().sum() / (2 * self.spread**2)

    def likeliest_spread(self, rho: Tensor, gradient: Tensor, information: Tensor) -> float:
        """τ, given the score's `gradient` and expected curvature h on each axis.

        Each group then stands for a reading ρ − gradient/h of variance 1/h + τ². The likelihood of the readings is
        restricted, and τ has a gamma prior that peaks at 2/(groups − 1). So where the data cannot tell, a few
        groups are taken to differ, and many to be alike.
        """
        h = information[self.axes].clamp(min=_LEAST_INFORMATION)
        readings = rho[self.axes] - gradient[self.axes] / h

        def deviance(spread: float) -> float:
            weights = h / (1 + h * spread**2)
            residuals = readings - weights @ readings / weights.sum()
            of_readings = weights @ residuals.square() - weights.log().sum() + weights.sum().log()
            return float(of_readings) - 2 * (2 / (len(h) - 1) * math.log(spread) - spread)

        return min(_SPREADS.tolist(), key=deviance)
