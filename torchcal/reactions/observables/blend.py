"""Predictions that are made of others: sums over isotopes, compound parts and Legendre coefficients.

Each is a ratio of sums, whose terms are a weight times one or two points of the parts. That form stacks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.execution import Setup
from torchcal.models import Member, Predictor, compile_predictors
from torchcal.models.composite import own_values
from torchcal.parameters import Parameter
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.solvers.radial import Grid
from torchcal.reactions.solvers.tables import Tables


class Share(NamedTuple):
    """`weights` times a part, and times another if one is given.

    A number or a vector weights the parts point by point. A matrix maps their points to those of the result.
    """

    weights: np.ndarray | float
    part: Predictor
    times: Predictor | None = None


class _Sum(NamedTuple):
    """Terms weight · y[first] · y[second] that are added at each `point`, for y that ends in a 1."""

    point: np.ndarray
    weight: np.ndarray
    first: np.ndarray
    second: np.ndarray

    def moved(self, points: int, columns: int) -> "_Sum":
        first, second = (np.where(index < 0, index, index + columns) for index in (self.first, self.second))
        return _Sum(self.point + points, self.weight, first, second)


class _Ratio:
    def __init__(self, size: int, numerators: Sequence[_Sum], denominators: Sequence[_Sum]) -> None:
        self.size = size
        self.sums = [Tables(*map(np.concatenate, zip(*sums, strict=True))) for sums in (numerators, denominators)]

    def __call__(self, parts: Tensor) -> Tensor:
        y = nn.functional.pad(parts, (0, 1), value=1.0)
        numerator, denominator = (
            y.new_zeros(len(y), self.size).index_add(1, point, weight * y[:, first] * y[:, second])
            for point, weight, first, second in (tables.like(y) for tables in self.sums)
        )
        return numerator / denominator


class Blend(Predictor):
    """The sum of the `numerator` over that of any `denominator`. Each part has `part_size` points."""

    def __init__(
        self, params: Sequence[Parameter], part_size: int, numerator: Sequence[Share], denominator: Sequence[Share] = ()
    ) -> None:
        super().__init__(params)
        shares = [*numerator, *denominator]
        self.predictors = list(dict.fromkeys(p for share in shares for p in (share.part, share.times) if p is not None))
        self.part_size = part_size
        self.size = np.shape(shares[0].weights)[0] if np.ndim(shares[0].weights) == 2 else part_size
        one = _Sum(np.arange(self.size), np.ones(self.size), *np.full((2, self.size), -1))
        self.numerator = [self._sum(share) for share in numerator]
        self.denominator = [self._sum(share) for share in denominator] or [one]
        self.ratio = _Ratio(self.size, self.numerator, self.denominator)

    def _sum(self, share: Share) -> _Sum:
        if np.ndim(share.weights) == 2:
            point, column = np.indices(np.shape(share.weights)).reshape(2, -1)
        else:
            point = column = np.arange(self.size)
        first, second = (
            np.full(len(point), -1) if part is None else self.predictors.index(part) * self.part_size + column
            for part in (share.part, share.times)
        )
        return _Sum(point, np.ravel(share.weights) * np.ones(len(point)), first, second)

    @property
    def grids(self) -> list[Grid]:
        """Those of all its solves."""
        return [grid for part in self.predictors if isinstance(part, ScatteringPredictor) for grid in part.grids]

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        parts = [part.rows(own_values(part, self.params, values), mapped) for part in self.predictors]
        return self.ratio(torch.cat([p.to(values[0]).expand(len(values[0]), -1) if values else p for p in parts], 1))

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        parts: list[Member] = []
        numerators: list[_Sum] = []
        denominators: list[_Sum] = []
        points = columns = 0
        for blend, size, label in members:
            parts += [Member(part, blend.part_size, label) for part in blend.predictors]
            numerators += [terms.moved(points, columns) for terms in blend.numerator]
            denominators += [terms.moved(points, columns) for terms in blend.denominator]
            points += size
            columns += blend.part_size * len(blend.predictors)
        return _Blended(compile_predictors(parts, setup), _Ratio(points, numerators, denominators))


class _Blended(nn.Module):
    def __init__(self, parts: nn.Module, ratio: _Ratio) -> None:
        super().__init__()
        self.parts = parts
        self.ratio = ratio

    def forward(self, theta: Tensor) -> Tensor:
        return self.ratio(self.parts(theta))
