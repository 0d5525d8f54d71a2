"""A chart at given coordinates, as a torch Transform and as a Pyro distribution."""

from collections.abc import Callable, Sequence
from math import pi

import numpy as np
import torch
from pyro.distributions import Normal, TransformedDistribution
from torch import Tensor
from torch.distributions import Transform, constraints

from torchcal.arrays import as_tensor
from torchcal.chart import Chart

_LEVELS = np.linspace(-8, 8, 9)
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_ROWS_PER_CHUNK = 256


class ChartTransform(Transform):
    """y to its normal score. `coordinates()` gives the chart's α, which broadcasts to (*shape, chart.size)."""

    domain = codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(
        self, chart: Chart, coordinates: Callable[[], Tensor], shape: Sequence[int], cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.chart = chart
        self.coordinates = coordinates
        self.shape = torch.Size(shape)

    @property
    def alpha(self) -> Tensor:
        """Made at each use, so that the same transform can serve many backward passes."""
        return self.coordinates().expand(*self.shape, -1)

    def with_cache(self, cache_size: int = 1) -> "ChartTransform":
        return ChartTransform(self.chart, self.coordinates, self.shape, cache_size)

    def _call(self, y: Tensor) -> Tensor:
        infinite = y.isinf()
        return torch.where(infinite, y, self.chart(y.masked_fill(infinite, 0), self.alpha).h)

    def _inverse(self, h: Tensor) -> Tensor:
        return self.chart.inverse(h, self.alpha)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.chart(x.masked_fill(x.isinf(), 0), self.alpha).slope.log()

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return torch.broadcast_shapes(shape, self.shape)

    inverse_shape = forward_shape


class ChartDistribution(TransformedDistribution):
    """The y whose score is standard normal."""

    def __init__(self, score: ChartTransform) -> None:
        self.score = score
        super().__init__(Normal(score.chart.knots.new_zeros(score.shape), 1.0), [score.inv])

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "ChartDistribution":
        return ChartDistribution(ChartTransform(self.score.chart, self.score.coordinates, batch_shape))

    @property
    def mean(self) -> Tensor:
        return self._moments()[0]

    @property
    def variance(self) -> Tensor:
        return self._moments()[1]

    def _moments(self) -> Tensor:
        chunks = self.score.alpha.reshape(-1, self.score.chart.size).split(_ROWS_PER_CHUNK)
        return torch.cat([_moments(self.score.chart, alpha) for alpha in chunks], 1).reshape(2, *self.batch_shape)


def _moments(chart: Chart, alpha: Tensor) -> Tensor:
    """By quadrature between the knots and fixed scores, so that neither a narrow peak nor a gap is missed."""
    quantiles = chart.inverse(_LEVELS[:, None], alpha)
    edges = torch.cat([quantiles, chart.knots[:, None].clamp(quantiles[0], quantiles[-1])]).sort(0).values
    half = edges.diff(dim=0) / 2
    median = quantiles[len(quantiles) // 2]
    y = edges[:-1] + half * (as_tensor(_NODES, alpha)[:, None, None] + 1)
    at = chart(y, alpha)
    mass = as_tensor(_WEIGHTS, alpha)[:, None, None] * half * at.slope * (-at.h.square() / 2).exp() / (2 * pi) ** 0.5
    shift = (mass * (y - median)).sum((0, 1))
    return torch.stack([median + shift, (mass * (y - median - shift).square()).sum((0, 1))])
