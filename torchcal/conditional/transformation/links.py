"""The distribution F of a chart's h, and the likelihood of a row under it."""

import math

import numpy as np
import torch
from torch import Tensor

from torchcal.conditional.transformation.response import Kind
from torchcal.internals import plain_values
from torchcal.likelihoods.densities import log_normal_cdf, normal_hazard

_DEEP = -30.0  # a log probability, below which its exponential is left alone


class Link:
    """h is standard normal, and so is its own score."""

    median = 0.0

    def log_density(self, h: Tensor) -> Tensor:
        return -(h.square() + math.log(2 * math.pi)) / 2

    def log_cdf(self, h: Tensor) -> Tensor:
        return log_normal_cdf(h)

    def log_survival(self, h: Tensor) -> Tensor:
        return log_normal_cdf(-h)

    def score(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """z = Φ⁻¹(F(h)), and dz/dh."""
        return h, torch.ones_like(h)

    def of_score(self, z: Tensor) -> Tensor:
        return z

    def log_probs(self, kind: Tensor, h: Tensor, rise: Tensor) -> Tensor:
        """Of rows whose h is that at their `start`. `rise` is what h gains up to their `end`, or else its slope."""
        formulas = {
            Kind.EXACT: lambda: self.log_density(h) + rise.log(),
            Kind.BETWEEN: lambda: self._log_between(h, h + rise.where(kind == Kind.BETWEEN, 1)),
            Kind.BELOW: lambda: self.log_cdf(h),
            Kind.ABOVE: lambda: self.log_survival(h),
        }
        total = torch.zeros_like(h)
        for each in formulas.keys() & kinds_in(kind):
            total = torch.where(kind == each, formulas[each](), total)
        return total

    def _log_between(self, low: Tensor, high: Tensor) -> Tensor:
        """From the nearer tail, where the two probabilities are not both 1."""
        is_low = low + high < 2 * self.median
        larger = torch.where(is_low, self.log_cdf(high), self.log_survival(low))
        smaller = torch.where(is_low, self.log_cdf(low), self.log_survival(high))
        return larger + (-(smaller - larger).expm1()).log()


class Hazard(Link):
    """h is the log of the cumulative hazard, so that what is added to it multiplies the hazard."""

    median = math.log(math.log(2))

    def log_density(self, h: Tensor) -> Tensor:
        return h + self.log_survival(h)

    def log_cdf(self, h: Tensor) -> Tensor:
        return (-self.log_survival(h.clamp(min=_DEEP)).expm1()).log() + (h - _DEEP).clamp(max=0)

    def log_survival(self, h: Tensor) -> Tensor:
        """Where no row has any chance, it goes on in a straight line and does not overflow."""
        return -h.clamp(max=-_DEEP).exp() * (1 + (h + _DEEP).clamp(min=0))

    def score(self, h: Tensor) -> tuple[Tensor, Tensor]:
        is_low = h < self.median
        log_tail = torch.where(is_low, self.log_cdf(h), self.log_survival(h))
        depth = -normal_quantile(log_tail)
        rate = torch.where(is_low, (self.log_density(h) - log_tail).exp(), h.clamp(max=-_DEEP).exp())
        return torch.where(is_low, -depth, depth), rate / normal_hazard(depth)

    def of_score(self, z: Tensor) -> Tensor:
        """Far below zero the cumulative hazard is the probability itself."""
        return torch.where(z < -6, log_normal_cdf(z), (-log_normal_cdf(-z.clamp(min=-6))).log())


NORMAL = Link()
HAZARD = Hazard()


def kinds_in(kind: Tensor) -> set[int]:
    return set(np.flatnonzero(np.bincount(plain_values(kind).ravel())).tolist())


def normal_quantile(log_p: Tensor) -> Tensor:
    """Φ⁻¹(p) for p up to ½, however small. The Newton steps also carry the derivatives."""
    start = log_p.detach()
    z = torch.special.ndtri(start.clamp(min=_DEEP).exp()) - (-2 * start.clamp(max=_DEEP)).sqrt() + (-2 * _DEEP) ** 0.5
    for _ in range(3):
        z = z - (log_normal_cdf(z) - log_p) / normal_hazard(-z)
    return z
