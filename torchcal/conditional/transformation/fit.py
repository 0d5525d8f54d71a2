"""Fits a transformation model, and scores rows under fits that left them out.

The model is an increasing map h(y, x) from the response to a standard normal score, called a chart. So a row's log
likelihood is −h²/2 + log h′, where h′ = ∂h/∂y. Each coefficient in β multiplies a function of y by a function of the
covariates: a row's `Factors` are those functions' values, and `ChartDesign` has the pairs and their order. Both h and
h′ are thus linear in β, and the likelihood is concave. With row weights w, the fit maximises

    Σ w (−h²/2 + s log h′) − ½ Σ λⱼ βᵀSⱼβ + b Σ log(faces of the cone).

The last sum is a barrier that keeps h increasing at all covariates, not only at the data's. The β for which it does
form a cone, whose faces are linear in β and in a few auxiliary unknowns, the slack: see `cone`. The barrier acts like
a few more observations of h′. The share s < 1 makes up for those and for the fitted location: see `Weighting`.

`penalised.reduced.maximise` does the search, and chooses λ. In each pass over the rows it asks `ChartLikelihood` for a
quadratic approximation, and steps to its maximum. Here `coef` is always β followed by the slack.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.transformation.cone import Cone
from torchcal.conditional.transformation.design import ChartDesign, Factors
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.formula.basis import Basis
from torchcal.penalised.fit import reml
from torchcal.penalised.reduced import Barrier, Maximum, Reducible, maximise
from torchcal.verdict import Verdict, warn_unless_converged

_BARRIER_ROWS = 2.0  # the observations that the whole barrier is worth
_LEAST_BARRIER_SHARE = 1e-5  # of the rows; with less, the maximum can be too near a face to resolve
_MOST_BARRIER_SHARE = 0.1
# `reml` measures a step by how far it moves each row, and the faces are rows to it. Shrinking them leaves the data to
# set that measure, and changes the barrier by a constant only.
_FACE_SCALE = 1e-3
_MOST_PASSES = 60
_ENTRIES_PER_CHUNK = 2**17  # of a Jacobian, which then stays in the cache
_FEWEST_ROWS_PER_CHUNK = 256

# Leaving a row out takes one Newton step, unless that changes its h′ by this share or it has this much leverage.
_MOST_CHANGE = 0.5
_MOST_LEVERAGE = 0.9


class Solution(NamedTuple):
    coef: Tensor
    covariance: Tensor  # of β alone, given λ
    log_lambda: np.ndarray
    edf: float
    messages: list[str]


class Weighting(NamedTuple):
    """The s and the b of the objective."""

    slope_share: float
    face_weight: float

    @classmethod
    def of(cls, design: ChartDesign, cone: Cone, rows: float) -> "Weighting":
        """The weights on log h′ and on the faces add up to the rows less the unpenalised location coefficients.

        That is REML's n − p. With n, fitting the location would shrink the scale.
        """
        unpenalised = sum(basis.levels * _unpenalised_columns(basis) for basis in design.location.bases)
        if rows < unpenalised + 1:
            raise InputError(f"The formula has {unpenalised} unpenalised coefficients, too many for {rows:g} rows.")
        barrier = min(max(_BARRIER_ROWS, _LEAST_BARRIER_SHARE * rows), _MOST_BARRIER_SHARE * (rows - unpenalised))
        return cls(1 - (unpenalised + barrier) / rows, barrier / len(cone.faces))


def _unpenalised_columns(basis: Basis) -> int:
    """Of a term's basis, which is repeated for each level of its factor."""
    return int((basis.strengths.sum(0) == 0).sum())


class ChartLikelihood(Reducible):
    """Of some weighted rows, in float64 on the CPU."""

    tolerance = 1e-8

    def __init__(self, design: ChartDesign, cone: Cone, rows: Factors, weights: Tensor) -> None:
        self.design = design
        self.cone = cone
        self.rows = rows
        self.weights = weights
        self.penalties = design.penalties
        self.most_passes = _MOST_PASSES
        self.slope_share, face_weight = Weighting.of(design, cone, float(weights.sum()))
        self.barrier = Barrier(_FACE_SCALE * cone.faces, face_weight)

    def describe(self, column: int) -> str:
        return self.design.describe(column)

    def scores(self, rows: Factors, coef: Tensor) -> tuple[Tensor, Tensor]:
        """h and h′"""
        return self.design.scores(rows, coef[: self.design.size])

    def _chunks(self) -> Iterator[tuple[Factors, Tensor]]:
        length = max(_FEWEST_ROWS_PER_CHUNK, _ENTRIES_PER_CHUNK // self.design.size)
        for *parts, weights in zip(*(part.split(length) for part in (*self.rows, self.weights)), strict=True):
            yield Factors(*parts), weights

    def log_likelihood(self, coef: Tensor) -> float:
        total = coef.new_zeros(())
        for rows, weights in self._chunks():
            h, slope = self.scores(rows, coef)
            # The span takes y's units out of the total, whose size sets what counts as rounding.
            total += weights @ (self.slope_share * (slope * self.design.chart.span).log() - h.square() / 2)
        return float(total)

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """With rows A = √w ∂h/∂β and B = √(w s) ∂log h′/∂β, the information is AᵀA + BᵀB, exactly."""
        size = self.design.size
        information = coef.new_zeros(size, size)
        gradient = coef.new_zeros(size)
        for rows, weights in self._chunks():
            h, slope = self.scores(rows, coef)
            on_h = weights.sqrt()
            on_log_slope = on_h * self.slope_share**0.5
            scaled = rows._replace(value=rows.value * on_h[:, None], slope=rows.slope * (on_log_slope / slope)[:, None])
            A, B = self.design.jacobians(scaled)
            information.addmm_(A.mT, A).addmm_(B.mT, B)
            gradient += on_log_slope @ B - (on_h * h) @ A
        slack = self.cone.slack_size  # of which the data say nothing
        return nn.functional.pad(information, (0, slack, 0, slack)), nn.functional.pad(gradient, (0, slack))

    def fit(self) -> Solution:
        """With λ chosen. The Gaussian start is near enough to the maximum to choose the first λ there."""
        return self._solution(maximise(self, self._gaussian_start(), starts_near=True))

    def _gaussian_start(self) -> Tensor:
        """h = (y − f(x)) / σ, from an additive model. That fit also refuses a formula that is not identifiable."""
        location = self.design.location
        X = as_numpy(self.rows.covariates[:, : location.size])
        line = as_numpy(self.rows.value[:, 1])  # the functions of y begin with 1 and y, standardised
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = reml(X, line, location.penalties(), weights=self.weights, progress=False, name=self.describe)
        sd = (fit.scale / float(self.weights.mean())) ** 0.5
        coef = torch.zeros(self.design.size, dtype=torch.float64)
        coef[: location.size] = as_tensor(-fit.coef / sd)
        coef[location.size] = 1 / sd  # the line's
        return self.cone.with_even_slack(coef)

    def _solution(self, maximum: Maximum) -> Solution:
        fit = maximum.last.fit
        size = self.design.size
        # The engine keeps a covariance as a sparse part plus one of low rank.
        covariance = as_tensor(fit.local.toarray() + fit.root @ fit.root.T)[:size, :size]
        warn_unless_converged(Verdict(maximum.messages), "The transformation model", stacklevel=4)
        return Solution(
            maximum.coef, covariance, as_numpy(fit.log_lambda), float(fit.edf[:size].sum()), maximum.messages
        )

    def without(self, left_out: Tensor, solution: Solution) -> Solution:
        """The fit to the other rows, from `solution` and with its λ."""
        others = ChartLikelihood(self.design, self.cone, self.rows.take(~left_out), self.weights[~left_out])
        return self._solution(maximise(others, solution.coef, solution.log_lambda, select=False))

    def leave_one_out(self, solution: Solution) -> tuple[Tensor, Tensor]:
        """Each row's h and h′ under the fit without it."""
        parts = [self._one_step_without(rows, weights, solution) for rows, weights in self._chunks()]
        h, slope, is_near = (torch.cat(column) for column in zip(*parts, strict=True))
        for row in (~is_near).nonzero()[:, 0]:
            left_out = torch.arange(len(h)) == row
            try:
                refit = self.without(left_out, solution)
            except InputError as error:
                raise InputError(f"The rows other than row {int(row)} cannot be fitted alone. {error}") from error
            h[left_out], slope[left_out] = self.scores(self.rows.take(left_out), refit.coef)
        return h, slope

    def _one_step_without(self, rows: Factors, weights: Tensor, solution: Solution) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's h and h′ after one Newton step away from it, and whether one step is enough.

        A row enters through the pair u = (h, log h′), with Jacobian X and with the gradient g = (−h, 1). Taking it out
        is a change of rank 2 to the covariance V. By Woodbury's identity u moves by −(I − L)⁻¹ L g, with L = w X V Xᵀ.
        The row's log h′ counts in full here, not by the share s: what s takes off belongs to the fit as a whole, and
        is the same in the fit without the row.
        """
        h, slope = self.scores(rows, solution.coef)
        of_h, of_slope = self.design.jacobians(rows)
        X = torch.stack([of_h, of_slope / slope[:, None]], 1)
        leverage = weights[:, None, None] * (X @ solution.covariance @ X.mT)
        gradient = torch.stack([-h, torch.ones_like(h)], 1)[..., None]
        change = -torch.linalg.solve_ex(torch.eye(2) - leverage, leverage @ gradient).result[..., 0]
        is_near = (change[:, 1].abs() < _MOST_CHANGE) & (leverage[:, 0, 0] < _MOST_LEVERAGE)
        return h + change[:, 0], slope * (1 + change[:, 1]), is_near
