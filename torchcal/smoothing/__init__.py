"""Penalised regression, with smoothing parameters chosen by marginal likelihood."""

from torchcal.likelihoods.families import Family
from torchcal.penalised.fit import Fit, reml
from torchcal.penalised.penalties import Penalty
from torchcal.smoothing.effect import Effect
from torchcal.smoothing.gam import GAM

__all__ = ["GAM", "Effect", "Family", "Fit", "Penalty", "reml"]
