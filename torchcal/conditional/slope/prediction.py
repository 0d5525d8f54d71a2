"""A marginal-slope model's index, slopes and η on new rows, with their variances."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.conditional.groups import between_groups
from torchcal.conditional.slope.design import ALL, IndexRows, Risk, Scores, SlopeDesign, dense
from torchcal.conditional.slope.mixture import ScoreMixture
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.regression import standard_error
from torchcal.formula.table import Table


class Prediction(NamedTuple):
    value: Tensor
    variance: Tensor  # of its estimate
    between: Tensor  # groups, on a row from a new one

    @property
    def error(self) -> Tensor:
        return standard_error(self.variance + self.between)


AtTime = Callable[[IndexRows], Prediction]


@dataclass(frozen=True)
class Predictor:
    """On the rows of a `table`. Without the coefficients' `covariance`, the estimates' variances are left at zero."""

    design: SlopeDesign
    coef: Tensor
    covariance: Tensor | None
    mean_squares: Tensor
    table: Table
    exclude: Collection[str]

    def _variance(self, jacobian: Callable[[], Tensor], first: int = 0) -> Tensor:
        """Of what has this Jacobian in the coefficients from the `first` on."""
        if self.covariance is None:
            return self.coef.new_zeros(())
        rows = jacobian()
        span = slice(first, first + rows.shape[-1])
        return (rows @ self.covariance[span, span] * rows).sum(-1)

    def _between_indices(self) -> Tensor:
        return between_groups(self.design.terms, self.table, self.mean_squares, self.exclude)

    def _between_slopes(self) -> Tensor:
        """(..., rows, K)"""
        of_each = self.mean_squares[self.design.first_slope :].chunk(len(self.design.scores))
        return torch.stack([between_groups(self.design.slope_terms, self.table, m, self.exclude) for m in of_each], -1)

    def slopes(self) -> Prediction:
        design = self.design
        R = dense(design.slope_terms, self.table, self.exclude)
        variances = [self._variance(lambda: R, first) for first in range(design.first_slope, design.size, R.shape[-1])]
        return Prediction(design.slopes(self.coef, R), torch.stack(variances, -1), self._between_slopes())

    def marginal(self) -> AtTime:
        """q, which is the marginal index if the scores are normal."""
        between = self._between_indices()

        def at(rows: IndexRows) -> Prediction:
            variance = self._variance(lambda: self.design.index_jacobian(self.coef, rows))
            return Prediction(self.design.index(self.coef, rows), variance, between)

        return at

    def conditional(self, scores: Scores) -> AtTime:
        """η"""

        def eta(risk: Risk, q: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
            return risk.eta(q), risk.c, risk.z + q[..., None] * risk.c_slope, 0.0

        return self._of_index_and_slopes(scores, eta)

    def averaged(self, scores: Scores, mixture: ScoreMixture, given: ModelMatrix) -> AtTime:
        """The marginal index of scores that are not normal. Only the covariance of these `scores` is used."""
        return self._of_index_and_slopes(scores, partial(mixture, dense(given, self.table, self.exclude)))

    def _of_index_and_slopes(
        self, scores: Scores, function: Callable[[Risk, Tensor], tuple[Tensor, Tensor, Tensor, Tensor | float]]
    ) -> AtTime:
        """The `function` gives a value, its derivatives in q and in r, and any variance of its own."""
        risk = Risk(self.design, self.coef, dense(self.design.slope_terms, self.table, self.exclude), scores)
        of_index = self._between_indices()
        of_slopes = self._between_slopes()

        def at(rows: IndexRows) -> Prediction:
            value, in_q, in_r, own = function(risk, risk.index(rows))

            def jacobian() -> Tensor:
                return risk.with_slopes(in_q[..., None] * self.design.index_jacobian(self.coef, rows), in_r, ALL)

            return Prediction(value, self._variance(jacobian) + own, in_q**2 * of_index + (in_r**2 * of_slopes).sum(-1))

        return at
