"""The first stage of a marginal-slope fit: calibrated scores, their correlation, and the effect of their errors."""

from dataclasses import dataclass
from itertools import combinations
from math import factorial
from typing import Any

import numpy as np
import torch
from scipy.special import eval_hermitenorm as hermite

from torchcal.arrays import as_numpy
from torchcal.conditional.covariance.model import ConditionalCovariance
from torchcal.conditional.covariance.rao import Span
from torchcal.conditional.slope.design import Predictor, Scores, dense
from torchcal.conditional.slope.entry import Selection
from torchcal.conditional.slope.fit import Optimum, Survival, maximise
from torchcal.conditional.transformation.model import FEWEST_VALUES, TransformationModel
from torchcal.errors import InputError
from torchcal.formula.coding import effects_of
from torchcal.formula.effect import Effect
from torchcal.formula.parsing import parse
from torchcal.formula.table import Table

_MOST_ROUNDS, _SETTLED = 60, 0.02  # standard errors


@dataclass
class Calibration:
    """Without `charts`, the scores are standardised by the location and scale of `covariance`."""

    names: list[str]
    effects: list[Effect]
    charts: list[TransformationModel]
    covariance: ConditionalCovariance
    selection: Selection | None = None

    @classmethod
    def fitted(
        cls, names: list[str], given: str, table: Table, weights: np.ndarray, folds: np.ndarray | None
    ) -> tuple["Calibration", Scores]:
        """With `folds` the scores are charted, and those returned are cross-fitted."""
        stage = cls(names, effects_of(parse(f"y ~ {given}").terms, table), [], ConditionalCovariance())
        if folds is None:
            values = stage._values(table)
        else:
            if few := [name for name in names if len(table.numbers(name).unique()) < FEWEST_VALUES]:
                raise InputError(f"The score {few[0]!r} has too few distinct values for a chart. Pass chart=False.")
            counts = as_counts(weights)
            stage.charts = [TransformationModel(f"`{name}` ~ {given}").fit(table.frame, counts) for name in names]
            values = np.stack([as_numpy(c.cross_fit(table.frame, counts, folds=folds).score) for c in stage.charts], 1)
        a = stage.covariates(table)
        stage.covariance.fit(values, a, weights)
        return stage, stage._standardised(values, a)

    @property
    def messages(self) -> list[str]:
        found = [f"The chart of {n}: {m}" for n, c in zip(self.names, self.charts, strict=False) for m in c.messages]
        return found + ["The scores' covariance did not converge."] * (not self.covariance.converged)

    def covariates(self, table: Table) -> np.ndarray:
        """With the squares of linear terms: between unit variances, a coupling φ leaves d = 1 − φ²."""
        linear = [effect for effect in self.effects if effect.kind == "linear" and effect.multipliers]
        return np.c_[dense(self.effects, table), dense(linear, table) ** 2 if linear else np.empty((table.rows, 0))]

    @torch.no_grad()
    def _values(self, table: Table) -> np.ndarray:
        columns = [chart.score(table.frame) for chart in self.charts] or map(table.numbers, self.names)
        return np.stack([as_numpy(column) for column in columns], 1).astype(float)

    def _standardised(self, values: np.ndarray, a: np.ndarray) -> Scores:
        covariance = self.covariance.covariance(a)
        sd = np.sqrt(covariance.diagonal(axis1=1, axis2=2))
        z = values if self.charts else (values - self.covariance.mean(a)) / sd
        return Scores(z, covariance / (sd[:, None] * sd[:, :, None]))

    def _scores(self, values: np.ndarray, table: Table) -> Scores:
        standard = self._standardised(values, a := self.covariates(table))
        return self.selection.undone(standard, self._located(a)) if self.selection else standard

    def correlation(self, table: Table) -> np.ndarray:
        return self._scores(np.zeros(len(self.names)), table).covariance

    def __call__(self, table: Table) -> Scores:
        return self._scores(self._values(table), table)

    def _located(self, a: np.ndarray) -> np.ndarray:
        """The columns on which the scores' location and scale were fitted."""
        return a[:, : sum(effect.size for effect in self.effects)] if self.charts else a

    def _moving(self, a: np.ndarray) -> np.ndarray:
        """(2, K): whether each score's location and scale were fitted to the covariates."""
        if self.charts:
            return np.ones((2, len(self.names)), dtype=bool)
        variances = self.covariance.covariance(a).diagonal(axis1=1, axis2=2)
        return np.stack([_moves(self.covariance.mean(a)), _moves(variances)])

    def correct_for_entry(
        self, table: Table, outcome: Survival, standard: Scores, optimum: Optimum
    ) -> tuple[Optimum, np.ndarray]:
        """Alternates `selection` and the fit. Also gives the derivative of the fit's gradient through `selection`."""
        design, R, moving = optimum.at.design, optimum.at.R, self._moving(a := self.covariates(table))
        span = Span(a := self._located(a), outcome.weights)
        moves = np.r_[moving[0], (_moves(standard.covariance) | np.diag(moving[1])).ravel()]

        def corrected(at: Predictor) -> tuple[Selection, Scores]:
            selection = Selection.implied(span, moves, outcome, at, bool(self.charts))
            return selection, selection.undone(standard, a)

        for _ in range(_MOST_ROUNDS):
            before, (self.selection, scores) = optimum.at.coef, corrected(optimum.at)
            optimum = maximise(design, outcome, R, scores, optimum)
            step = optimum.at.coef - before
            if optimum.messages or step @ optimum.information @ step < _SETTLED**2:
                break
        else:
            optimum.messages.append("The correction for late entry did not settle. See correct_entry=.")

        def gradient(change: Any) -> Any:
            moved = corrected(Predictor(design, optimum.at.coef + change, R, scores))[1]
            return sum(p.slope @ p.jacobian for p in outcome.pieces(Predictor(design, optimum.at.coef, R, moved)))

        steps, here = 1e-3 / np.sqrt(optimum.information.diagonal() + optimum.penalty), gradient(0)
        return optimum, np.stack([gradient(change) - here for change in np.diag(steps)], 1) / steps

    def influence(self, table: Table, weights: np.ndarray, scores: Scores, optimum: Optimum) -> np.ndarray:
        """(rows, coefficients): what each row adds to the second stage's gradient by being in the first.

        Calibration makes the Hermite moments Heₖ₊₁(z) vanish on the span of the covariates. To first order it does so
        by moving z by −Heₖ(z) P[Heₖ₊₁(z)]/(k + 1)!, with P the projection on that span, or on constants for the shape.
        """
        a, (z, correlation), at = self.covariates(table), scores, optimum.at
        span = Span(a, weights)
        by_shift, by_c, total = np.zeros((3, len(z), len(at.coef)))
        for piece in optimum.pieces:
            weighted = -piece.information[:, None] * piece.jacobian
            by_shift[piece.chosen] += piece.by_shift * weighted
            by_c[piece.chosen] += piece.by_c[:, None] * weighted

        def projected(response: np.ndarray, rate: np.ndarray, moment: np.ndarray, moves: Any) -> np.ndarray:
            basis = span.basis if moves else span.basis[:, :1]
            return (span.weights * moment)[:, None] * basis @ (basis.T * rate @ response)

        moves = self._moving(a)
        r = at.r * self.selection.moments(self._located(a))[1] if self.selection else at.r
        for j, score in enumerate(z.T):
            for k in range(4 if self.charts else 2):
                moment = hermite(k + 1, score) / factorial(k + 1)
                total -= projected(by_shift, r[:, j] * hermite(k, score), moment, k < 2 and moves[k, j])
        for j, k in combinations(range(z.shape[1]), 2):
            rho = correlation[:, j, k]
            moment = z[:, j] * z[:, k] - rho * (z[:, j] ** 2 + z[:, k] ** 2) / 2
            total += projected(by_c, r[:, j] * r[:, k] / at.c, moment, _moves(rho))
        return total

    def record(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "effects": [effect.record() for effect in self.effects],
            "charts": [chart.record() for chart in self.charts],
            "covariance": self.covariance.record(),
            "selection": self.selection and self.selection.record(),
        }

    @classmethod
    def from_record(cls, names: list[str], effects: Any, charts: Any, covariance: Any, selection: Any) -> "Calibration":
        return cls(
            names,
            [Effect.from_record(**effect) for effect in effects],
            [TransformationModel.from_record(chart) for chart in charts],
            ConditionalCovariance.from_record(covariance),
            selection and Selection(**{name: np.array(values) for name, values in selection.items()}),
        )


def as_counts(weights: np.ndarray) -> np.ndarray:
    """Sampling weights, scaled to add up to the number of equal rows that they are worth."""
    weights = weights / weights.max()
    return weights * (weights.sum() / (weights @ weights))


def _moves(values: np.ndarray) -> Any:
    return np.ptp(values, axis=0) > 1e-13 * abs(values).max(0)
