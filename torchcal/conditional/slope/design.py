"""The marginal index q(t, a), the slopes r(a), and η = c q + rᵀz with c = √(1 + rᵀΣr)."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold, joined_columns
from torchcal.errors import InputError
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.memory import require_entries
from torchcal.penalised.penalties import Penalty
from torchcal.splines import BSplineBasis

_MOST_INTERVALS = 8
_TIMES_AN_INTERVAL = 5

Chosen = Tensor | slice  # some of the rows
ALL = slice(None)


def dense(matrix: ModelMatrix, table: Table, exclude: Collection[str] = ()) -> Tensor:
    size = matrix.size
    require_entries(8.0 * size * (table.rows + size), f"The terms have {size} coefficients, and holding them dense")
    return matrix.dense(table, exclude)


class Baseline(nn.Module):
    """q's part in u = log t: a cubic spline whose coefficients rise by positive steps, and straight beyond its knots.

    The log steps are `mixing` γ, in which the penalty on their differences is diagonal. Its null space is log-normal.
    """

    mixing: Tensor
    to_ramps: Tensor

    def __init__(self, knots: ArrayLike, centre: float, spread: float, mixing: ArrayLike, roughness: ArrayLike) -> None:
        super().__init__()
        self.basis = BSplineBasis(knots)
        self.centre = centre
        self.spread = spread
        self.roughness = np.array(roughness)
        widths = as_numpy(self.basis.greville().diff())
        hold(self, mixing=as_tensor(mixing), to_ramps=np.tri(self.basis.size)[:, 1:] * widths / spread)

    @classmethod
    def placed(cls, exits: np.ndarray, events: np.ndarray) -> "Baseline":
        u = np.log(exits)
        distinct = np.unique(u[events])
        if len(distinct) < 3:
            raise InputError(f"Events occur at {len(distinct)} distinct time(s). A survival model needs at least 3.")
        intervals = int(np.clip(len(distinct) // _TIMES_AN_INTERVAL, 1, _MOST_INTERVALS))
        differences = np.diff(np.eye(intervals + 2), axis=0)
        roughness, mixing = np.linalg.eigh(differences.T @ differences)
        roughness[0] = 0
        knots = np.quantile(distinct, np.linspace(0, 1, intervals + 1))
        return cls(knots, float(np.median(u)), float(u[events].std()), mixing, roughness)

    def forward(self, times: Tensor) -> Tensor:
        """(..., rows, steps): the ramps, which multiply the steps in q."""
        return (self.basis(times.log()) - self.basis(self.centre)) @ self.to_ramps

    def rates(self, times: Tensor) -> Tensor:
        """Their derivatives in t."""
        return (self.basis(times.log(), 1) @ self.to_ramps).clamp(min=0) / times[..., None]

    def record(self) -> Record:
        arrays = {
            "knots": self.basis.knots.tolist(),
            "mixing": self.mixing.tolist(),
            "roughness": self.roughness.tolist(),
        }
        return {"centre": self.centre, "spread": self.spread, **arrays}


class IndexRows(NamedTuple):
    """What q needs of some rows, each at one time."""

    X: Tensor
    offset: Tensor
    ramps: Tensor


class Scores(NamedTuple):
    z: Tensor  # (..., rows, K)
    covariance: Tensor  # (..., rows, K, K)


class SlopeDesign(nn.Module):
    """The coefficients, (..., size), are those of q's terms, then the baseline's, then each score's slope in turn."""

    def __init__(
        self, terms: ModelMatrix, baseline: Baseline | None, slope_terms: ModelMatrix, scores: list[str]
    ) -> None:
        super().__init__()
        self.terms = terms
        self.baseline = baseline
        self.slope_terms = slope_terms
        self.scores = scores
        self.first_slope = terms.size + (len(baseline.mixing) if baseline else 0)
        self.size = self.first_slope + slope_terms.size * len(scores)

    def penalties(self) -> list[Penalty]:
        starts = range(self.first_slope, self.size, self.slope_terms.size)
        of_slopes = [penalty for start in starts for penalty in self.slope_terms.penalties(start)]
        of_time = [Penalty(np.diag(self.baseline.roughness), self.terms.size)] if self.baseline else []
        return self.terms.penalties() + of_slopes + of_time

    def describe(self, column: int) -> str:
        if column < self.terms.size:
            return self.terms.describe(column)
        if column < self.first_slope:
            return "the baseline in time"
        score, place = divmod(column - self.first_slope, self.slope_terms.size)
        return f"{self.slope_terms.describe(place)} in the slope of {self.scores[score]}"

    def ramps(self, times: Tensor) -> Tensor:
        return self.baseline(times) if self.baseline else times.new_zeros(*times.shape, 0)

    def steps(self, coef: Tensor) -> Tensor:
        """Of the baseline."""
        gamma = coef[..., self.terms.size : self.first_slope]
        return (gamma @ self.baseline.mixing.mT).exp() if self.baseline else gamma

    def step_jacobian(self, coef: Tensor) -> Tensor:
        return self.steps(coef)[:, None] * self.baseline.mixing if self.baseline else coef.new_zeros(0, 0)

    def index(self, coef: Tensor, rows: IndexRows) -> Tensor:
        """(..., rows): q"""
        return (
            rows.offset
            + (rows.X @ coef[..., : self.terms.size, None] + rows.ramps @ self.steps(coef)[..., None])[..., 0]
        )

    def index_jacobian(self, coef: Tensor, rows: IndexRows) -> Tensor:
        """In the coefficients before the slopes'."""
        return joined_columns([rows.X, rows.ramps @ self.step_jacobian(coef)])

    def slopes(self, coef: Tensor, R: Tensor) -> Tensor:
        """(..., rows, K): r, from the slopes' model matrix R."""
        return R @ coef[..., self.first_slope :].unflatten(-1, (len(self.scores), -1)).mT

    def record(self) -> Record:
        return {
            "effects": self.terms.record(),
            "baseline": self.baseline and self.baseline.record(),
            "slope_effects": self.slope_terms.record(),
            "scores": self.scores,
        }

    @classmethod
    def from_record(cls, record: Record) -> "SlopeDesign":
        terms, slope_terms = (ModelMatrix.from_record(record[name]) for name in ("effects", "slope_effects"))
        return cls(terms, record["baseline"] and Baseline(**record["baseline"]), slope_terms, record["scores"])


class Risk:
    """η at given coefficients. R is the slopes' model matrix, and `chosen` picks rows of it and of the scores."""

    def __init__(self, design: SlopeDesign, coef: Tensor, R: Tensor, scores: Scores) -> None:
        self.design = design
        self.coef = coef
        self.R = R
        self.z = scores.z
        self.r = design.slopes(coef, R)
        pulled = (scores.covariance * self.r[..., None, :]).sum(-1)
        self.c = (1 + (pulled * self.r).sum(-1)).sqrt()
        self.c_slope = pulled / self.c[..., None]  # ∂c/∂r
        self.shift = (self.r * self.z).sum(-1)

    def index(self, rows: IndexRows) -> Tensor:
        return self.design.index(self.coef, rows)

    def eta(self, q: Tensor, chosen: Chosen = ALL) -> Tensor:
        return self.c[..., chosen] * q + self.shift[..., chosen]

    def jacobian(self, q: Tensor, rows: IndexRows, chosen: Chosen = ALL) -> Tensor:
        in_index = self.c[..., chosen, None] * self.design.index_jacobian(self.coef, rows)
        return self.with_slopes(in_index, self.z[..., chosen, :] + q[..., None] * self.c_slope[..., chosen, :], chosen)

    def with_slopes(self, in_index: Tensor, in_r: Tensor, chosen: Chosen) -> Tensor:
        """A Jacobian in all the coefficients, from its first columns and its derivative in r."""
        return joined_columns([in_index, (in_r[..., None] * self.R[..., chosen, None, :]).flatten(-2)])
