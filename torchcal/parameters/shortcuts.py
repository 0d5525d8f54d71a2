"""Log probabilities with fewer passes over the points, for distributions whose arguments are mostly broadcast."""

import copy
import math
from typing import cast

import numpy as np
from torch import Tensor, distributions
from torch.distributions import Distribution

_LOG_TWO_PI = math.log(2 * math.pi)

# Families whose `log_prob` only broadcasts its arguments against the value.
_ELEMENTWISE = (
    distributions.Cauchy,
    distributions.Exponential,
    distributions.Gamma,
    distributions.Gumbel,
    distributions.Laplace,
    distributions.Normal,
    distributions.Poisson,
    distributions.StudentT,
)


def normal_total(distribution: Distribution, value: Tensor) -> Tensor | None:
    """The sum of its log probabilities, if it is the commonest case: a normal with one scale."""
    while isinstance(distribution, distributions.Independent):
        distribution = distribution.base_dist
    if type(distribution).log_prob is not distributions.Normal.log_prob:
        return None
    normal = cast(distributions.Normal, compact(distribution))
    if normal.scale.numel() != 1:
        return None
    residuals = (value - normal.loc).broadcast_to(np.broadcast_shapes(value.shape, distribution.batch_shape))
    scale = normal.scale.reshape(())
    return -(residuals.square().sum() / scale.square() + residuals.numel() * (2 * scale.log() + _LOG_TWO_PI)) / 2


def compact(distribution: Distribution) -> Distribution:
    """A plate repeats a scalar argument for each point. This takes it back, so that its logarithm is taken once."""
    if not any(type(distribution).log_prob is family.log_prob for family in _ELEMENTWISE):
        return distribution
    twin = copy.copy(distribution)
    for name, argument in vars(distribution).items():
        if isinstance(argument, Tensor) and 0 in argument.stride():
            setattr(twin, name, argument[tuple(slice(None if stride else 1) for stride in argument.stride())])
    return twin
