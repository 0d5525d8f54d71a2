"""Probit models in which scores shift a row's risk and leave the average risk at its covariates alone."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from scipy import stats
from scipy.special import ndtr

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.folds import deal
from torchcal.conditional.slope.design import Baseline, Predictor, Rows, SlopeDesign, dense
from torchcal.conditional.slope.fit import Binary, Survival, maximise
from torchcal.conditional.slope.formulas import read_formulas
from torchcal.conditional.slope.sandwich import sandwich
from torchcal.conditional.slope.scores import Calibration, as_counts
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.formula.coding import effects_of
from torchcal.formula.table import Table, in_kind
from torchcal.io import Savable
from torchcal.seeds import Seed

_FOLDS = 5
_SETTINGS = ("formula", "scores", "slope", "given", "chart", "correct_entry")


class Estimate(NamedTuple):
    value: Any
    se: Any


class _Fitted(NamedTuple):
    design: SlopeDesign
    calibration: Calibration
    coef: np.ndarray
    covariance: np.ndarray
    freedom: int | None  # of a covariance from groups
    messages: list[str]


class MarginalSlope(Savable):
    """P(y = 1 | a, z) = Φ(η) or S(t | a, z) = Φ(−η), with η = q √(1 + rᵀΣr) + rᵀz, so that z averages out to Φ(±q).

    The formula has q's terms, and `slope` those of each score's r. The scores are calibrated to z | a ~ N(0, Σ(a)) on
    the terms of `given`, by default those of the other two: by a `chart` each, or else by location and scale alone.
    With late entry, `correct_entry` calibrates them for those alive at time 0, and not for those who lived to enter.
    """

    KIND = "MarginalSlope"

    def __init__(
        self,
        formula: str,
        scores: str | Sequence[str],
        slope: str = "1",
        given: str | None = None,
        *,
        chart: bool = True,
        correct_entry: bool = True,
    ) -> None:
        self.formula, self.slope, self.chart, self.correct_entry = formula, slope, chart, correct_entry
        self.scores = [scores] if isinstance(scores, str) else list(scores)
        self._formulas = read_formulas(formula, self.scores, slope, given)
        self.given, self.is_survival = self._formulas.given, len(self._formulas.outcome) > 1
        self._result: _Fitted | None = None

    @torch.no_grad()
    def fit(self, frame: Any, weights: Any = None, groups: Any = None, *, seed: Seed = 0) -> Self:
        """`weights` are sampling weights, and `groups` mark related rows. Each is an array or a column's name."""
        table, w, group = _training_rows(Table(frame), weights, groups)
        design, outcome = self._outcome(table, w)
        count = table.rows if group is None else int(group.max()) + 1
        folds = deal(table, min(_FOLDS, count), group, seed) if self.chart else None
        calibration, scores = Calibration.fitted(self.scores, self.given, table, w, folds)
        optimum, feedback = maximise(design, outcome, dense(design.slope_effects, table), scores), np.zeros(())
        if isinstance(outcome, Survival) and outcome.late.any() and self.correct_entry and not optimum.messages:
            optimum, feedback = calibration.correct_for_entry(table, outcome, scores, optimum)
        influence, messages = calibration.influence(table, w, scores, optimum), calibration.messages + optimum.messages
        covariance = sandwich(optimum, influence, feedback, group, robust=np.ptp(w) > 0)
        freedom = None if group is None else count - 1
        self._result = _Fitted(design, calibration, optimum.at.coef, covariance, freedom, messages)
        if messages:
            warnings.warn(" ".join(["The marginal-slope fit did not converge.", *messages]), ConvergenceWarning, 3)
        return self

    def _outcome(self, table: Table, weights: np.ndarray) -> tuple[SlopeDesign, Binary | Survival]:
        *times, y = (_numbers(table, name) for name in self._formulas.outcome)
        name, formulas = self._formulas.outcome[-1], self._formulas
        _require((y == 0) | (y == 1), f"The column {name!r} must hold 0 or 1")
        if not times and np.ptp(y) == 0:
            raise InputError(f"The column {name!r} is {y[0]:g} on every row, so there is no risk to estimate.")
        effects, slope_effects = (effects_of(formula.terms, table) for formula in (formulas.marginal, formulas.slope))
        if not times:
            design = SlopeDesign(effects, None, slope_effects, self.scores)
            return design, Binary(self._rows(design, table, None), y, weights)
        entry, leave, event = times[0] * (len(times) - 1), times[-1], y == 1
        _require((entry >= 0) & (leave > entry), "Times must have 0 ≤ entry < exit")
        design = SlopeDesign(effects, baseline := Baseline.placed(leave, event), slope_effects, self.scores)
        rows, late = self._rows(design, table, leave), entry > 0
        at_entry = Rows(rows.X[late], rows.offset[late], baseline(entry[late]))
        return design, Survival(rows, event, weights, baseline(leave[event], 1), late, at_entry)

    def _rows(self, design: SlopeDesign, table: Table, times: Any) -> Rows:
        offset = as_numpy(table.total(self._formulas.marginal.offsets))
        ramps = design.baseline(times) if design.baseline else np.empty((table.rows, 0))
        return Rows(dense(design.effects, table), offset, ramps)

    @property
    def _fitted(self) -> _Fitted:
        if self._result is None:
            raise InputError("This MarginalSlope is not fitted. Call .fit(frame) first.")
        return self._result

    @property
    def messages(self) -> list[str]:
        """Why the fit is not to be trusted. Empty if it converged."""
        return self._fitted.messages

    @property
    def converged(self) -> bool:
        """Whether the fit converged. If not, `messages` has the reasons."""
        return not self.messages

    @property
    def calibration(self) -> Calibration:
        """The first stage: its `charts`, and its `covariance` with that one's tests."""
        return self._fitted.calibration

    def calibrated_scores(self, frame: Any) -> Any:
        """(rows, K): z, from the first stage's fit to all rows."""
        return in_kind(self.calibration(Table(frame)).z, frame)

    def score_covariance(self, frame: Any) -> Any:
        """(rows, K, K): Σ(a), which is a correlation matrix."""
        return in_kind(self.calibration.correlation(Table(frame)), frame)

    def slopes(self, frame: Any) -> Estimate:
        """r and its standard error, each (rows, K)."""
        design, _, coef, covariance, *_ = self._fitted
        R = dense(design.slope_effects, Table(frame))
        places = np.arange(design.edges[1], design.edges[2]).reshape(len(self.scores), -1)
        se = np.stack([_se(R, covariance[np.ix_(place, place)]) for place in places], 1)
        return Estimate(in_kind(R @ coef[places].T, frame), in_kind(se, frame))

    def index(self, frame: Any, times: Any = None) -> Estimate:
        """q and its standard error."""
        return Estimate(*(in_kind(values, frame) for values in self._link(Table(frame), True, times)))

    def predict(self, frame: Any, marginal: bool = False, times: Any = None) -> Any:
        """P(y = 1) or S(t), given the row's scores or, if `marginal`, averaged over them.

        The shape is (rows, *times.shape). Without `times`, survival is to each row's own exit time.
        """
        return in_kind(ndtr(self._sign * self._link(Table(frame), marginal, times).value), frame)

    def interval(self, frame: Any, level: float = 0.95, marginal: bool = False, times: Any = None) -> tuple[Any, Any]:
        """The lower and upper limits of `predict`."""
        if not 0 < level < 1:
            raise InputError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")
        value, se = self._link(Table(frame), marginal, times)
        centre, half = self._sign * value, stats.t.ppf((1 + level) / 2, self._fitted.freedom or np.inf) * se
        return in_kind(ndtr(centre - half), frame), in_kind(ndtr(centre + half), frame)

    @property
    def _sign(self) -> int:
        return -1 if self.is_survival else 1

    def _link(self, table: Table, marginal: bool, times: Any) -> Estimate:
        design, calibration, coef, covariance, *_ = self._fitted
        if times is not None and not self.is_survival:
            raise InputError("times= is for a survival model, whose formula starts with Surv().")
        if times is None:
            shape, grid = (), [_numbers(table, self._formulas.outcome[-2]) if self.is_survival else np.ones(1)]
        else:
            shape, grid = np.shape(times), list(as_numpy(as_tensor(times)).reshape(-1, 1))
        if not all(((t >= 0) & (t < np.inf)).all() for t in grid):
            raise InputError("Times must be finite, and cannot be negative.")
        at = None if marginal else Predictor(design, coef, dense(design.slope_effects, table), calibration(table))
        rows, (values, errors) = self._rows(design, table, np.ones(1)), np.empty((2, table.rows, len(grid)))
        for i, t in enumerate(grid):
            if design.baseline:
                ramps = design.baseline(np.where(t > 0, t, 1))
                rows = rows._replace(ramps=np.broadcast_to(ramps, (table.rows, ramps.shape[1])))
            q = design.index(coef, rows)
            value, J = (at.eta(q), at.jacobian(q, rows)) if at else (q, design.index_jacobian(coef, rows))
            values[:, i] = np.where(t > 0, value, -np.inf)
            errors[:, i] = (t > 0) * _se(J, covariance[: J.shape[1], : J.shape[1]])
        return Estimate(values.reshape(table.rows, *shape), errors.reshape(table.rows, *shape))

    def __repr__(self) -> str:
        verdict = "not fitted"
        if self._result:
            verdict = " ".join(["converged" if self.converged else "NOT CONVERGED:", *self.messages])
        return f"MarginalSlope({self.formula!r}, {self.scores}, slope={self.slope!r}, given={self.given!r}, {verdict})"

    def record(self) -> dict[str, Any]:
        design, calibration, coef, covariance, freedom, messages = self._fitted
        return {
            "settings": {name: getattr(self, name) for name in _SETTINGS},
            "design": design.record(),
            "calibration": calibration.record(),
            "fit": {"coef": coef, "covariance": covariance, "freedom": freedom, "messages": messages},
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        model = cls(**record["settings"])
        stages = SlopeDesign.from_record(**record["design"]), Calibration.from_record(**record["calibration"])
        model._result = _Fitted(*stages, **record["fit"])
        return model


def _training_rows(table: Table, weights: Any, groups: Any) -> tuple[Table, np.ndarray, np.ndarray | None]:
    """Those that have weight; their weights; and their groups, numbered from 0."""
    w = np.ones(table.rows) if weights is None else _numbers(table.argument("weights", weights), "weights")
    _require(w >= 0, "Weights cannot be negative")
    if not (kept := w > 0).any():
        raise InputError("The data have no rows with weight.")
    group = None if groups is None else pd.factorize(table.argument("groups", groups).column("groups")[kept])[0]
    if group is not None and not group.any():
        raise InputError("All rows are in one group. Give each set of related rows its own.")
    if not kept.all():
        columns = {name: table.frame[name] for name in table.names}
        table = Table({name: _kept(values, kept) for name, values in columns.items()})
    return table, as_counts(w[kept]), group


def _kept(values: Any, kept: np.ndarray) -> Any:
    values = values if hasattr(values, "shape") else np.asarray(values)
    return values[kept] if values.shape else values


def _numbers(table: Table, name: str) -> np.ndarray:
    return as_numpy(table.numbers(name)).astype(float)


def _require(valid: np.ndarray, rule: str) -> None:
    if (bad := np.flatnonzero(~valid)).size:
        raise InputError(f"{rule}, but {len(bad)} row(s) break that, the first being row {bad[0]}.")


def _se(jacobian: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ni,ni->n", jacobian @ covariance, jacobian))
