"""A transformation model on given rows, as a torch Transform and as a Pyro distribution."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Transform, constraints

from torchcal.arrays import as_tensor
from torchcal.conditional.transformation.law import Law
from torchcal.conditional.transformation.links import NORMAL
from torchcal.conditional.transformation.response import Response

_LEVELS = np.linspace(-8, 8, 9)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_POINTS_PER_CHUNK = 2**16
_EXACT_CELLS = 24  # on each side of the median. Further out a step is small beside the value


class ChartTransform(Transform):
    """The latent y to its normal score. `law()` is made at each use, so one transform serves many backward passes."""

    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, response: Response, law: Callable[[], Law], shape: Sequence[int], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.response = response
        self.law = law
        self.shape = torch.Size(shape)
        self.domain = response.constraint

    @property
    def alpha(self) -> Tensor:
        """(*shape, chart.size): the chart's coordinates."""
        return self.law().charts.alpha.expand(*self.shape, -1)

    def with_cache(self, cache_size: int = 1) -> "ChartTransform":
        return ChartTransform(self.response, self.law, self.shape, cache_size)

    def _call(self, y: Tensor) -> Tensor:
        law = self.law()
        return law.score(self.response.warp(as_tensor(y, law.group_sd))[0])[0]

    def _inverse(self, score: Tensor) -> Tensor:
        law = self.law()
        return self.response.unwarp(law.inverse(as_tensor(score, law.group_sd)))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        law = self.law()
        w, log_slope = self.response.warp(as_tensor(x, law.group_sd))
        return law.score(w)[1].log() + log_slope

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return torch.broadcast_shapes(shape, self.shape)

    inverse_shape = forward_shape


class ChartDistribution(TorchDistribution):
    """Of the recorded y. `like` has its dtype and its device."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, score: ChartTransform, like: Tensor) -> None:
        self.score = score
        self.response = score.response
        self.like = like
        super().__init__(score.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return self.response.constraint

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "ChartDistribution":
        return ChartDistribution(ChartTransform(self.response, self.score.law, batch_shape), self.like)

    def _broadcast(self, value: Tensor) -> Tensor:
        value = as_tensor(value, self.like)
        return value.expand(self.score.forward_shape(value.shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.score.law().log_prob(self.response.observed(self._broadcast(value)))

    def cdf(self, value: Tensor) -> Tensor:
        z = self.score.law().score(self.response.edge(self._broadcast(value)))[0]
        return torch.erfc(-z / math.sqrt(2)) / 2

    def at_score(self, z: Tensor) -> Tensor:
        return self.response.recorded(self.score.inv(self._broadcast(z)))

    def icdf(self, value: Tensor) -> Tensor:
        return self.at_score(torch.special.ndtri(as_tensor(value)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.at_score(self.like.new_empty((*sample_shape, *self.batch_shape)).normal_())

    @property
    def mean(self) -> Tensor:
        return self._moments()[0]

    @property
    def variance(self) -> Tensor:
        return self._moments()[1]

    def _moments(self) -> tuple[Tensor, Tensor]:
        """By quadrature in w."""
        law = self.score.law()
        levels = as_tensor(_LEVELS, self.like).reshape(-1, *[1] * len(self.batch_shape))
        quantiles = law.inverse(self._broadcast(levels))
        median = self.response.recorded(self.response.unwarp(quantiles[len(levels) // 2]))
        breaks = [part.clamp(quantiles[0], quantiles[-1]) for part in self._breaks(law, median)]
        edges = torch.cat([quantiles, *breaks]).sort(0).values
        half = edges.diff(dim=0) / 2
        total = shift = square = torch.zeros_like(median)
        rule = as_tensor(np.stack([_NODES, _WEIGHTS]), half).reshape(2, -1, *[1] * half.ndim)
        for node, weight in rule.split(max(1, _POINTS_PER_CHUNK // max(1, half.numel())), 1):
            w = edges[:-1] + half * (node + 1)
            z, slope = law.score(w)
            mass = weight * half * slope * NORMAL.log_density(z).exp()
            deviation = self.response.recorded(self.response.unwarp(w)) - median
            total = total + mass.sum((0, 1))
            shift = shift + (mass * deviation).sum((0, 1))
            square = square + (mass * deviation**2).sum((0, 1))
        return median + shift / total, square / total - (shift / total) ** 2

    def _breaks(self, law: Law, median: Tensor) -> list[Tensor]:
        """The w at which the integrand may turn or jump, so that neither a narrow peak nor a gap is missed."""
        upright = (-1, *[1] * len(self.batch_shape))
        knots = law.charts.origin + law.design.chart.knots.reshape(upright) / law.charts.rate
        breaks = [knots]
        if law.widening is not None:
            breaks.append(law.inverse(law.widening.heights.expand(*self.batch_shape, -1).movedim(-1, 0)))
        if self.response.lattice is None:
            bounds = median.new_tensor([self.response.lower, self.response.upper])
            return [*breaks, self.response.warp(bounds)[0].reshape(upright)]
        steps = torch.arange(-_EXACT_CELLS, _EXACT_CELLS).to(median).reshape(upright)
        return [*breaks, self.response.edge(median + self.response.lattice.step * steps)]
