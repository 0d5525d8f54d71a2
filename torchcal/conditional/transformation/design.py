"""A transformation model's coefficients: each multiplies one function of y by one function of the covariates.

The functions of y are a constant (location), a line (scale) and curves (shape), orthonormal over the data.

If the terms act on the response itself, the chart is one of u = (w − m(x)) / s(x). The coefficients of location and
scale are then those of −m and of −log s, and so stand before the chart and not in it. Random terms always shift h.
"""

from collections.abc import Collection, Iterable
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import linalg
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold, joined_columns
from torchcal.chart import Chart
from torchcal.conditional.transformation.links import HAZARD, NORMAL, kinds_in
from torchcal.conditional.transformation.response import Kind, Observed
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.memory import require_entries
from torchcal.penalised.penalties import Penalty

VARYING = ("location", "scale", "shape")
ACTS_ON = ("score", "hazard", "response")
QUANTILES = 500  # of the data, which stand for all of them in setting up a chart

_CONSTANT = 0  # the places of these two among the functions of y
_LINE = 1
_SHIFT = -2  # and of the derivatives of h in −m and in −log s, which follow them
_STRETCH = -1
_MOST_COEFFICIENTS = 2000
_VALUES_PER_CHUNK = 2**13
_WIDEST_TERM = 64  # a term with more coefficients, or corners, moves the location alone
# Only the smoothest functions of y, and the smoothest columns of a term, interact.
_SHAPES = 5
_SHAPE_COLUMNS = 6
_SHRINKAGE = 0.1  # a line's penalty, relative to that of the gentlest curve


class Action(NamedTuple):
    """What the terms act `on`. The other fields are for the response, and come from a rough fit."""

    on: str = "score"
    centre: float = 0.0  # m and s at coefficients of zero
    spread: float = 1.0
    freedom: float = 0.0  # the degrees of freedom that m takes


class RowCharts(NamedTuple):
    """On each row, h is the chart with coordinates `alpha` at u = (w − origin) rate."""

    alpha: Tensor  # (..., rows, chart.size)
    origin: Tensor
    rate: Tensor

    def split(self, length: int) -> list["RowCharts"]:
        parts = self.alpha.split(length, -2), self.origin.split(length, -1), self.rate.split(length, -1)
        return [RowCharts(*chunk) for chunk in zip(*parts, strict=True)]

    def beside(self, values: Tensor) -> Iterable[tuple["RowCharts", Tensor]]:
        """Runs of the rows with their `values`, (..., rows), so that a basis is never held for all of those."""
        if values.shape[-1:] != self.rate.shape[-1:]:
            return [(self, values)]
        length = max(1, _VALUES_PER_CHUNK // max(1, values.shape[:-1].numel()))
        return zip(self.split(length), values.split(length, -1), strict=True)


class Factors(NamedTuple):
    """Of some rows of data. Each coefficient belongs to a pair (a, b), and the derivatives in it are

    ∂h = value[a] covariates[b],    ∂rise = slope[a] covariates[b].
    """

    value: Tensor  # (rows, functions of y)
    slope: Tensor
    covariates: Tensor  # (rows, functions of the covariates)


class ChartDesign(nn.Module):
    """Which products of a function of y and a function of the covariates have a coefficient, and their penalties.

    In order: the constant with every column of the formula (location); the line and the curves with the intercept;
    and then, for each `moving` term, the line with its columns (scale) and a few curves with a few of them (shape).
    Scale and shape see numeric covariates clamped to `ranges`, so that finitely many constraints keep h increasing.

    `mixing` has the chart's coordinates of each function of y, and `roughness` their diagonal penalty. `action`
    says what the terms act on.
    """

    mixing: Tensor
    function: Tensor  # each coefficient's function of y
    column: Tensor  # and its function of the covariates

    def __init__(
        self,
        chart: Chart,
        location: ModelMatrix,
        varying: str,
        ranges: dict[str, list[float]],
        mixing: ArrayLike,
        roughness: ArrayLike,
        action: Action,
    ) -> None:
        super().__init__()
        self.chart = chart
        self.location = location
        self.varying = varying
        self.action = action
        self.slides = action.on == "response"
        self.link = HAZARD if action.on == "hazard" else NORMAL
        self.ranges = ranges
        self.roughness = np.asarray(roughness, dtype=float)
        self.moving = ModelMatrix(
            _uncentred(basis) if _is_product(basis) else basis
            for basis in list(location.bases)[1:]
            if varying != "location" and _may_move(basis)
        )
        self.width = location.size + self.moving.size
        self.penalties = location.penalties()
        self.count = len(self.roughness) + 2  # of the functions of y
        pairs = [
            (self.count + _SHIFT if self.slides and not is_random(basis) else _CONSTANT, column)
            for basis, span in location.placed()
            for column in range(span.start, span.stop)
        ] + [(_LINE, 0)]
        scale = self.count + _STRETCH if self.slides else _LINE

        def add(functions: np.ndarray, columns: np.ndarray, strengths: np.ndarray) -> None:
            if len(functions):
                self.penalties.append(Penalty(np.diag(strengths.ravel()), len(pairs)))
                pairs.extend(product(functions.tolist(), columns.tolist()))

        curves = np.arange(_LINE + 1, len(self.roughness))
        add(curves, np.arange(1), self.roughness[curves, None])
        for basis, span in self.moving.placed():
            start = location.size + span.start
            strengths = _shrunk_strengths(basis)
            add(np.array([scale]), start + np.arange(basis.size), strengths[None])
            if varying == "shape":
                kept = np.flatnonzero(strengths <= np.sort(strengths[: basis.width])[:_SHAPE_COLUMNS][-1])
                add(curves[:_SHAPES], start + kept, np.outer(self.roughness[curves[:_SHAPES]], strengths[kept]))
        self.size = len(pairs)
        if self.size > _MOST_COEFFICIENTS:
            raise InputError(f"The model has {self.size} coefficients, above the limit of {_MOST_COEFFICIENTS}.")
        function, column = np.array(pairs).T
        hold(self, mixing=nn.functional.pad(as_tensor(mixing), (0, 2)), function=function, column=column)
        self.members = [np.flatnonzero(function == each) for each in range(self.count)]

    @classmethod
    def placed(
        cls,
        chart: Chart,
        location: ModelMatrix,
        varying: str,
        action: Action,
        table: Table,
        seen: np.ndarray,
        y: Tensor,
    ) -> "ChartDesign":
        """From the rows of the `table` that are `seen`, and the values `y` that the chart will get."""
        ranges = {
            column: [float(extreme) for extreme in table.constant(column)[seen].aminmax()]
            for basis in location.bases
            if _may_move(basis)
            for column in _unbounded_columns(basis)
        }
        return cls(chart, location, varying, ranges, *_response_functions(chart, y, action.on == "response"), action)

    def covariates(self, table: Table, exclude: Collection[str] = ()) -> Tensor:
        """(..., rows, width): the formula's model matrix, and then the clamped columns of the moving terms."""
        require_entries(
            3.0 * table.rows * self.width, f"The model has {self.width} columns on {table.rows} rows, which"
        )
        moving = (
            self._without(basis, table.rows) if basis.label in exclude else basis.dense(self._clamped(basis, table))
            for basis in self.moving.bases
        )
        return joined_columns([self.location.dense(table, exclude), *moving])

    def _without(self, basis: Basis, rows: int) -> Tensor:
        """h is known to increase only within a term's corners, and those of s(x, by=w) need not enclose zero."""
        for column in basis.multipliers if basis.margins else ():
            if not self.ranges[column][0] <= 0 <= self.ranges[column][1]:
                raise InputError(f"{basis.label} cannot be excluded: that sets {column} to 0, beyond the fit's range.")
        return self.mixing.new_zeros(rows, basis.size)

    def _clamped(self, basis: Basis, table: Table) -> Table:
        frame = {grouping.column: table.column(grouping.column) for grouping in basis.groupings}
        frame |= {margin.column: table.numbers(margin.column) for margin in basis.margins if margin.basis.cyclic}
        for name in _unbounded_columns(basis):
            frame[name] = as_tensor(table.numbers(name)).clamp(*self.ranges[name]) - self._origin(basis, name)
        return Table(frame)

    def _origin(self, basis: Basis, column: str) -> float:
        """A penalised product would depend on where its columns are zero, so they are measured from mid-range."""
        return float(np.mean(self.ranges[column])) if _is_product(basis) else 0.0

    def scale_penalties(self, start: int) -> list[Penalty]:
        """Those of the scale, for a matrix in which the moving terms' columns begin at `start`."""
        return [Penalty(np.diag(_shrunk_strengths(basis)), start + span.start) for basis, span in self.moving.placed()]

    def grid(self, coef: Tensor) -> Tensor:
        """(..., functions of the covariates, functions of y): the coefficients, with zeros for pairs that have none."""
        flat = coef.new_zeros(*coef.shape[:-1], self.width * self.count)
        return flat.index_add(-1, self.column * self.count + self.function, coef).unflatten(-1, (self.width, -1))

    def row_charts(self, covariates: Tensor, offset: Tensor, coef: Tensor) -> RowCharts:
        grid = self.grid(coef)
        alpha = covariates @ (grid @ self.mixing.mT) + offset[..., None] * self.chart.endpoints()[0]
        shift, stretch = (covariates @ grid[..., _SHIFT:]).unbind(-1)
        _, centre, spread, _ = self.action
        return RowCharts(alpha, centre - spread * shift, stretch.exp() / spread)

    def heights(self, charts: RowCharts, w: Tensor) -> tuple[Tensor, Tensor]:
        """h and dh/dw"""
        parts = [self.chart(u, rows.alpha) for rows, u in charts.beside((w - charts.origin) * charts.rate)]
        return torch.cat([at.h for at in parts], -1), torch.cat([at.slope for at in parts], -1) * charts.rate

    def inverse(self, charts: RowCharts, h: Tensor) -> Tensor:
        u = torch.cat([self.chart.inverse(part, rows.alpha) for rows, part in charts.beside(h)], -1)
        return charts.origin + u / charts.rate

    def sensitivities(self, charts: RowCharts, u: Tensor) -> Tensor:
        """(..., rows, functions of y): the `value` of `Factors`, at the chart's own u."""
        value, slope = self.chart.bases(u)
        return self._functions(charts, u, value, (slope * charts.alpha).sum(-1))

    def _functions(self, charts: RowCharts, u: Tensor, basis: Tensor, tilt: Tensor) -> Tensor:
        """The derivatives of `basis` · α, whose own derivative in u is `tilt`."""
        by_shift = tilt * charts.rate * self.action.spread
        return joined_columns([basis @ self.mixing[:, :_SHIFT], by_shift[..., None], (tilt * u)[..., None]])

    def factors(self, observed: Observed, covariates: Tensor, charts: RowCharts) -> Factors:
        start, end = ((w - charts.origin) * charts.rate for w in (observed.start, observed.end))
        basis, derivative = self.chart.bases(start)
        tilt = (derivative * charts.alpha).sum(-1)
        value = self._functions(charts, start, basis, tilt)
        bend = (self.chart.curvatures(start) * charts.alpha).sum(-1) if self.slides else torch.zeros_like(tilt)
        # The slope in w is that in u times the rate, which the scale also moves.
        of_rate = nn.functional.pad(tilt[..., None], (self.count - 1, 0))
        slope = (self._functions(charts, start, derivative, bend) + of_rate) * charts.rate[..., None]
        if Kind.BETWEEN in kinds_in(observed.kind):
            is_between = (observed.kind == Kind.BETWEEN)[..., None]
            slope = torch.where(is_between, self.sensitivities(charts, end) - value, slope)
        return Factors(value, slope, covariates)

    def jacobians(self, rows: Factors) -> tuple[Tensor, Tensor]:
        """The derivatives of h and of its rise in the coefficients, each (..., rows, size)."""

        def chosen(part: Tensor, index: Tensor) -> Tensor:
            return part.mT.contiguous().index_select(-2, index)  # whole rows gather fastest

        covariates = chosen(rows.covariates, self.column)
        return (chosen(rows.value, self.function) * covariates).mT, (chosen(rows.slope, self.function) * covariates).mT

    def reduced(self, covariates: Tensor, covariance: Tensor) -> Tensor:
        """The coefficients' `covariance`, as one for each row between what multiplies its functions of y."""
        columns = covariates[..., self.column]
        belongs = (self.function[:, None] == torch.arange(self.count, device=columns.device)).to(columns)
        return torch.stack([(columns[..., own] @ covariance[own] * columns) @ belongs for own in self.members], -1)

    def corners(self) -> list[Tensor]:
        """For each moving term, (corners, width): points whose convex hull holds its part of any row of covariates."""
        if self.slides and self.varying != "shape":  # then no term is in the chart's slope
            return []
        pad = torch.nn.functional.pad
        return [
            pad(self._corners(basis), (self.location.size + span.start, self.moving.size - span.stop))
            for basis, span in self.moving.placed()
        ]

    def _corners(self, basis: Basis) -> Tensor:
        corners = self.mixing.new_ones(1, 1)
        for margin in basis.margins:  # B-splines are positive and sum to one
            corners = torch.kron(corners, margin.mixing.contiguous())
        corners = corners[:, basis.kept].contiguous()
        for column in basis.multipliers:
            corners = torch.kron(
                as_tensor(self.ranges[column], corners)[:, None] - self._origin(basis, column), corners
            )
        corners = torch.block_diag(*[corners - basis.centre] * basis.levels)
        has_baseline = any(grouping.baseline for grouping in basis.groupings)  # whose rows are all zero
        return torch.nn.functional.pad(corners, (0, 0, 0, int(has_baseline)))

    def describe(self, coefficient: int) -> str:
        return self.location.describe(coefficient) if coefficient < self.location.size else "the shape of the response"

    def record(self) -> Record:
        return {
            "chart": self.chart.record(),
            "effects": self.location.record(),
            "varying": self.varying,
            "ranges": self.ranges,
            "mixing": self.mixing[:, :_SHIFT].tolist(),
            "action": self.action._asdict(),
            "roughness": self.roughness.tolist(),
        }

    @classmethod
    def from_record(cls, record: Record) -> "ChartDesign":
        others = {name: record[name] for name in ("varying", "ranges", "mixing", "roughness")}
        action = Action(**record.get("action", {}))  # in format 1 the terms act on the score
        location = ModelMatrix.from_record(record["effects"])
        return cls(Chart.from_record(**record["chart"]), location, action=action, **others)


def _response_functions(chart: Chart, y: Tensor, slides: bool) -> tuple[np.ndarray, np.ndarray]:
    """The penalty is on the steps between neighbouring slopes, relative to the slope that makes y itself normal.

    The functions have a mean of zero or, if the chart `slides`, are zero at zero, which makes m the median.
    """
    transform = as_numpy(chart.transform)
    line = (transform > 0).T @ as_numpy(chart.widths()) / chart.span
    even = as_numpy(Chart(np.arange(len(chart.knots)), chart.degree).widths())
    stretch = line / ((transform > 0).T @ even)
    steps = np.diff(np.diag(1 / line), axis=0) * np.sqrt(stretch[1:] * stretch[:-1])[:, None]
    values = as_numpy(chart.bases(np.quantile(as_numpy(y), (np.arange(QUANTILES) + 0.5) / QUANTILES))[0])[:, 1:]
    mean = values.mean(0)
    # A trace of the identity keeps this regular when pinned knots reach beyond the data.
    gram = (values - mean).T @ (values - mean) / len(values) + 1e-8 * np.eye(len(line))
    curved = linalg.null_space((gram @ line)[None])
    roughness = np.zeros(0)
    curves = curved
    if curved.size:
        curved = curved @ np.linalg.inv(np.linalg.cholesky(curved.T @ gram @ curved)).T
        _, singular, rotation = np.linalg.svd(steps @ curved)
        roughness = (singular[::-1] / singular[-1]) ** 2
        curves = curved @ rotation[::-1].T
    shapes = np.c_[line / (values @ line).std(), curves]
    centre = as_numpy(chart.bases(0.0)[0])[1:] if slides else mean
    return np.block([[np.ones(1), -centre @ shapes], [np.zeros((len(line), 1)), shapes]]), np.r_[0, 0, roughness]


def _uncentred(basis: Basis) -> Basis:
    return Basis(basis.label, basis.kind, multipliers=basis.multipliers, groupings=basis.groupings)


def _is_product(basis: Basis) -> bool:
    return basis.kind == "linear" and len(basis.multipliers) + len(basis.groupings) > 1


def is_random(basis: Basis) -> bool:
    return any(grouping.random for grouping in basis.groupings)


def _may_move(basis: Basis) -> bool:
    if not basis.has_hull:
        return False
    corners = basis.levels * prod(len(m.roughness) for m in basis.margins) * 2 ** len(basis.multipliers)
    return corners <= _WIDEST_TERM


def _unbounded_columns(basis: Basis) -> list[str]:
    return [*(margin.column for margin in basis.margins if not margin.basis.cyclic), *basis.multipliers]


def _shrunk_strengths(basis: Basis) -> np.ndarray:
    """One diagonal penalty of full rank, so that a term can leave the scale or the shape alone."""
    strengths = as_numpy(basis.strengths).sum(0)
    gentlest = strengths[strengths > 0].min() if strengths.any() else 1.0
    return np.tile(np.maximum(strengths / gentlest, _SHRINKAGE), basis.levels)
