"""The marginal index q(t, a), the slopes r(a), and η = c q + rᵀz with c = √(1 + rᵀΣr)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.coding import model_matrix
from torchcal.formula.effect import Effect
from torchcal.formula.table import Table
from torchcal.penalised.blocks import require_entries
from torchcal.penalised.penalties import Penalty
from torchcal.splines import BSplineBasis

_MOST_INTERVALS, _TIMES_AN_INTERVAL = 8, 5


def dense(effects: Sequence[Effect], table: Table) -> np.ndarray:
    size = sum(effect.size for effect in effects)
    require_entries(8.0 * size * (table.rows + size), f"The terms have {size} coefficients, which are held dense.")
    return model_matrix(effects, table).toarray()


class Baseline:
    """q's part in u = log t: a cubic spline whose coefficients rise by positive steps, and straight beyond its knots.

    The log steps are `mixing` γ, in which the penalty on their differences is diagonal. Its null space is log-normal.
    """

    def __init__(self, knots: Any, centre: float, spread: float, mixing: Any, roughness: Any) -> None:
        self.basis, self.centre, self.spread = BSplineBasis(knots), centre, spread
        self.mixing, self.roughness = np.array(mixing), np.array(roughness)

    @classmethod
    def placed(cls, exits: np.ndarray, events: np.ndarray) -> "Baseline":
        u, distinct = np.log(exits), np.unique(np.log(exits[events]))
        if len(distinct) < 3:
            raise InputError(f"Events occur at {len(distinct)} distinct time(s). A survival model needs at least 3.")
        intervals = int(np.clip(len(distinct) // _TIMES_AN_INTERVAL, 1, _MOST_INTERVALS))
        differences = np.diff(np.eye(intervals + 2), axis=0)
        roughness, mixing = np.linalg.eigh(differences.T @ differences)
        roughness[0] = 0
        knots = np.quantile(distinct, np.linspace(0, 1, intervals + 1))
        return cls(knots, float(np.median(u)), float(u[events].std()), mixing, roughness)

    def __call__(self, times: np.ndarray, derivative: int = 0) -> np.ndarray:
        """(rows, steps): what multiplies exp(mixing γ) in q, or in dq/du."""
        values = as_numpy(self.basis(np.log(times), derivative))
        if not derivative:
            values = values - as_numpy(self.basis(self.centre))
        ramps = values @ np.tri(self.basis.size)[:, 1:] * as_numpy(self.basis.greville().diff()) / self.spread
        return ramps.clip(0) if derivative else ramps

    def record(self) -> dict[str, Any]:
        arrays: Any = {"knots": self.basis.knots, "mixing": self.mixing, "roughness": self.roughness}
        return {"centre": self.centre, "spread": self.spread, **{name: a.tolist() for name, a in arrays.items()}}


class Rows(NamedTuple):
    """What q needs of some rows, each at one time."""

    X: np.ndarray
    offset: np.ndarray
    ramps: np.ndarray


class Scores(NamedTuple):
    z: np.ndarray  # (rows, K)
    covariance: np.ndarray  # (rows, K, K)


@dataclass
class SlopeDesign:
    """The coefficients are those of q's terms, then the baseline's, then each score's slope in turn."""

    effects: list[Effect]
    baseline: Baseline | None
    slope_effects: list[Effect]
    scores: list[str]

    @cached_property
    def edges(self) -> np.ndarray:
        index, slope = (sum(effect.size for effect in effects) for effects in (self.effects, self.slope_effects))
        return np.cumsum([index, len(self.mixing), slope * len(self.scores)])

    @property
    def mixing(self) -> np.ndarray:
        return self.baseline.mixing if self.baseline else np.empty((0, 0))

    def _placed(self) -> list[tuple[int, Effect, str]]:
        """Each effect's first column, and whose it is."""
        slopes = [(effect, f" in the slope of {score}") for score in self.scores for effect in self.slope_effects]
        placed = []
        for start, members in ((0, [(effect, "") for effect in self.effects]), (int(self.edges[1]), slopes)):
            for effect, owner in members:
                placed.append((start, effect, owner))
                start += effect.size
        return placed

    def penalties(self) -> list[Penalty]:
        of_time = [Penalty(np.diag(self.baseline.roughness), int(self.edges[0]))] if self.baseline else []
        return [penalty for start, effect, _ in self._placed() for penalty in effect.penalties(start)] + of_time

    def describe(self, column: int) -> str:
        for start, effect, owner in self._placed():
            if start <= column < start + effect.size:
                return effect.describe(column - start) + owner
        return "the baseline in time"

    def steps(self, coef: np.ndarray) -> np.ndarray:
        return np.exp(self.mixing @ coef[self.edges[0] : self.edges[1]])

    def index(self, coef: np.ndarray, rows: Rows) -> np.ndarray:
        return rows.X @ coef[: self.edges[0]] + rows.offset + rows.ramps @ self.steps(coef)

    def index_jacobian(self, coef: np.ndarray, rows: Rows) -> np.ndarray:
        """In the coefficients before the slopes'."""
        return np.c_[rows.X, rows.ramps @ (self.steps(coef)[:, None] * self.mixing)]

    def record(self) -> dict[str, Any]:
        return {
            "effects": [effect.record() for effect in self.effects],
            "baseline": self.baseline and self.baseline.record(),
            "slope_effects": [effect.record() for effect in self.slope_effects],
            "scores": self.scores,
        }

    @classmethod
    def from_record(cls, effects: Any, baseline: Any, slope_effects: Any, scores: list[str]) -> "SlopeDesign":
        index, slope = ([Effect.from_record(**effect) for effect in each] for each in (effects, slope_effects))
        return cls(index, baseline and Baseline(**baseline), slope, scores)


class Predictor:
    """η at given coefficients. R is the slopes' model matrix, and `chosen` picks rows of it and of the scores."""

    def __init__(self, design: SlopeDesign, coef: np.ndarray, R: np.ndarray, scores: Scores) -> None:
        self.design, self.coef, self.R, self.z = design, coef, R, scores.z
        self.r = R @ coef[design.edges[1] :].reshape(len(design.scores), -1).T
        pulled = np.einsum("njk,nk->nj", scores.covariance, self.r)
        self.c = np.sqrt(1 + np.einsum("nj,nj->n", pulled, self.r))
        self.c_slope, self.shift = pulled / self.c[:, None], np.einsum("nj,nj->n", self.r, self.z)

    def eta(self, q: np.ndarray, chosen: Any = slice(None)) -> np.ndarray:
        return self.c[chosen] * q + self.shift[chosen]

    def jacobian(self, q: np.ndarray, rows: Rows, chosen: Any = slice(None)) -> np.ndarray:
        in_index = self.c[chosen, None] * self.design.index_jacobian(self.coef, rows)
        return self.with_slopes(in_index, self.z[chosen] + q[:, None] * self.c_slope[chosen], chosen)

    def with_slopes(self, in_index: np.ndarray, in_r: np.ndarray, chosen: Any) -> np.ndarray:
        """A Jacobian in all the coefficients, from its first columns and its derivative in r."""
        return np.concatenate([in_index, *(column[:, None] * self.R[chosen] for column in in_r.T)], 1)
