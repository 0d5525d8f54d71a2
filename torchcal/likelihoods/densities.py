"""Formulas that several likelihoods share, in problems and in regressions."""

import math

import torch
from torch import Tensor


def log_normal(residual: Tensor, sd: Tensor) -> Tensor:
    return -0.5 * (residual / sd) ** 2 - sd.log() - math.log(2 * math.pi) / 2


def log_normal_cdf(z: Tensor) -> Tensor:
    """log Φ(z). torch's log_ndtr has a gradient that is a difference of squares far below zero, and no vmap rule."""
    low = z.clamp(max=0)
    high = z.clamp(min=0)
    below = (torch.special.erfcx(-low / math.sqrt(2)) / 2).log() - low * low / 2
    return torch.where(z < 0, below, (-torch.erfc(high / math.sqrt(2)) / 2).log1p())


def normal_hazard(x: Tensor) -> Tensor:
    """φ(x) / Φ(−x)"""
    return (2 / math.pi) ** 0.5 / torch.special.erfcx(x / 2**0.5)


def times_log(count: Tensor, rate: Tensor) -> Tensor:
    """count · log(rate), which is 0 with a finite slope if both are, and NaN for any negative rate."""
    return count * torch.where((count == 0) & (rate == 0), 1, rate).log()


def log_poisson(count: Tensor, mean: Tensor) -> Tensor:
    return times_log(count, mean) - mean - (count + 1).lgamma()


def log_ways(hits: Tensor, misses: Tensor) -> Tensor:
    """The log of the binomial coefficient."""
    return (hits + misses + 1).lgamma() - (hits + 1).lgamma() - (misses + 1).lgamma()
