"""Log probabilities that are −inf outside their support.

Distributions cannot validate in a batch, and without that they carry their formula past the edge: an exponential's
density goes on rising below zero. That holds too for one inside another, whose own support does not show the edge, as
when an exponential is shifted or is part of a mixture.
"""

import copy
import math
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchcal.parameters.supports import edges, has_edges


def guarded(distribution: Distribution) -> Distribution:
    """A copy whose parts check their values. Whoever scores it answers for its own support."""
    parts = {name: part for name, part in vars(distribution).items() if isinstance(part, Distribution)}
    if not parts:
        return distribution
    twin = copy.copy(distribution)
    for name, part in parts.items():
        vars(twin)[name] = checking = copy.copy(guarded(part))
        vars(checking)["log_prob"] = partial(checked_log_prob, part)
    return twin


def checked_log_prob(distribution: Distribution, value: Tensor) -> Tensor:
    try:
        support = distribution.support or constraints.real
    except NotImplementedError:
        support = constraints.real
    if not has_edges(support) or distribution.event_shape:
        return guarded(distribution).log_prob(value)
    lower, upper = edges(support)
    is_outside = (value < lower) | (value > upper)
    if not support.is_discrete:  # a NaN out there would reach the gradient of a mixture's other parts
        value = torch.where(is_outside, _inside(lower, upper), value)
    return guarded(distribution).log_prob(value).masked_fill(is_outside, -torch.inf)


def _inside(lower: Tensor | float, upper: Tensor | float) -> Tensor | float:
    has_lower, has_upper = (isinstance(edge, Tensor) or math.isfinite(edge) for edge in (lower, upper))
    if has_lower and has_upper:
        return (lower + upper) / 2
    return lower + 1 if has_lower else upper - 1
