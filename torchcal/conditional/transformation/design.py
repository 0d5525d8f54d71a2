"""A transformation model's coefficients: each multiplies one function of y by one function of the covariates.

The functions of y are a constant (location), a line (scale) and curves (shape), orthonormal over the data.
"""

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
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.memory import require_entries
from torchcal.penalised.penalties import Penalty

VARYING = ("location", "scale", "shape")

_CONSTANT = 0  # the places of these two among the functions of y
_LINE = 1
_MOST_COEFFICIENTS = 2000
_WIDEST_TERM = 64  # a term with more coefficients, or corners, moves the location alone
# Only the smoothest functions of y, and the smoothest columns of a term, interact.
_SHAPES = 5
_SHAPE_COLUMNS = 6
_SHRINKAGE = 0.1  # a line's penalty, relative to that of the gentlest curve


class Factors(NamedTuple):
    """Of some rows of data. Each coefficient β belongs to a pair (a, b), and over those pairs

    h = Σ value[a] covariates[b] β + shift,    h′ = Σ slope[a] covariates[b] β + the chart's floor.
    """

    value: Tensor  # (rows, functions of y)
    slope: Tensor  # their derivatives
    covariates: Tensor  # (rows, functions of the covariates)
    shift: Tensor  # (rows,): what does not depend on β

    def take(self, rows: Tensor) -> "Factors":
        return Factors(*(part[rows] for part in self))


class ChartDesign(nn.Module):
    """Which products of a function of y and a function of the covariates have a coefficient, and their penalties.

    In order: the constant with every column of the formula (location); the line and the curves with the intercept;
    and then, for each `moving` term, the line with its columns (scale) and a few curves with a few of them (shape).
    Scale and shape see numeric covariates clamped to `ranges`, so that finitely many constraints keep h increasing.

    `mixing` has the chart's coordinates of each function of y, and `roughness` their diagonal penalty.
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
    ) -> None:
        super().__init__()
        self.chart = chart
        self.location = location
        self.varying = varying
        self.ranges = ranges
        self.roughness = np.asarray(roughness, dtype=float)
        self.moving = ModelMatrix(
            _uncentred(basis) if _is_product(basis) else basis
            for basis in list(location.bases)[1:]
            if varying != "location" and _may_move(basis)
        )
        self.width = location.size + self.moving.size
        self.penalties = location.penalties()
        pairs = [(_CONSTANT, column) for column in range(location.size)] + [(_LINE, 0)]

        def add(functions: np.ndarray, columns: np.ndarray, strengths: np.ndarray) -> None:
            if len(functions):
                self.penalties.append(Penalty(np.diag(strengths.ravel()), len(pairs)))
                pairs.extend(product(functions.tolist(), columns.tolist()))

        curves = np.arange(_LINE + 1, len(self.roughness))
        add(curves, np.arange(1), self.roughness[curves, None])
        for basis, span in self.moving.placed():
            start = location.size + span.start
            strengths = _shrunk_strengths(basis)
            add(np.array([_LINE]), start + np.arange(basis.size), strengths[None])
            if varying == "shape":
                kept = np.flatnonzero(strengths <= np.sort(strengths[: basis.width])[:_SHAPE_COLUMNS][-1])
                add(curves[:_SHAPES], start + kept, np.outer(self.roughness[curves[:_SHAPES]], strengths[kept]))
        self.size = len(pairs)
        if self.size > _MOST_COEFFICIENTS:
            raise InputError(f"The model has {self.size} coefficients, above the limit of {_MOST_COEFFICIENTS}.")
        function, column = np.array(pairs).T
        hold(self, mixing=as_tensor(mixing), function=function, column=column)

    @classmethod
    def placed(
        cls, chart: Chart, location: ModelMatrix, varying: str, table: Table, y: Tensor, seen: np.ndarray
    ) -> "ChartDesign":
        """From the rows that are `seen`."""
        ranges = {
            column: [float(extreme) for extreme in table.constant(column)[seen].aminmax()]
            for basis in location.bases
            for column in _unbounded_columns(basis)
        }
        return cls(chart, location, varying, ranges, *_response_functions(chart, y[seen]))

    def covariates(self, table: Table) -> Tensor:
        """(..., rows, width): the formula's model matrix, and then the clamped columns of the moving terms."""
        require_entries(
            3.0 * table.rows * self.width, f"The model has {self.width} columns on {table.rows} rows, which"
        )
        moving = (basis.dense(self._clamped(basis, table)) for basis in self.moving.bases)
        return joined_columns([self.location.dense(table), *moving])

    def _clamped(self, basis: Basis, table: Table) -> Table:
        frame = {grouping.column: table.column(grouping.column) for grouping in basis.groupings}
        frame |= {margin.column: table.numbers(margin.column) for margin in basis.margins if margin.basis.cyclic}
        for name in _unbounded_columns(basis):
            frame[name] = as_tensor(table.numbers(name)).clamp(*self.ranges[name]) - self._origin(basis, name)
        return Table(frame)

    def _origin(self, basis: Basis, column: str) -> float:
        """A penalised product would depend on where its columns are zero, so they are measured from mid-range."""
        return float(np.mean(self.ranges[column])) if _is_product(basis) else 0.0

    def factors(self, y: Tensor, covariates: Tensor, offset: Tensor) -> Factors:
        value, slope = self.chart.bases(y)
        return Factors(value @ self.mixing, slope @ self.mixing, covariates, offset + self.chart.floors(y))

    def jacobians(self, rows: Factors) -> tuple[Tensor, Tensor]:
        """The derivatives of h and of h′ in the coefficients, each (..., rows, size)."""

        def chosen(part: Tensor, index: Tensor) -> Tensor:
            return part.mT.contiguous().index_select(-2, index)  # whole rows gather fastest

        covariates = chosen(rows.covariates, self.column)
        return (chosen(rows.value, self.function) * covariates).mT, (chosen(rows.slope, self.function) * covariates).mT

    def _grid(self, coef: Tensor) -> Tensor:
        """(..., functions of the covariates, functions of y), with zeros for the pairs that have no coefficient."""
        count = len(self.roughness)
        flat = coef.new_zeros(*coef.shape[:-1], self.width * count)
        return flat.index_add(-1, self.column * count + self.function, coef).unflatten(-1, (self.width, count))

    def alpha(self, covariates: Tensor, offset: Tensor, coef: Tensor) -> Tensor:
        """(..., rows, chart.size): the chart's coordinates."""
        return covariates @ (self._grid(coef) @ self.mixing.mT) + offset[..., None] * self.chart.endpoints()[0]

    def scores(self, rows: Factors, coef: Tensor) -> tuple[Tensor, Tensor]:
        """h and h′, without forming their `jacobians`."""
        weights = rows.covariates @ self._grid(coef)
        return (rows.value * weights).sum(-1) + rows.shift, (rows.slope * weights).sum(-1) + self.chart.floor

    def corners(self) -> list[Tensor]:
        """For each moving term, (corners, width): points whose convex hull holds its part of any row of covariates."""
        pad = torch.nn.functional.pad
        return [
            pad(self._corners(basis), (self.location.size + span.start, self.moving.size - span.stop))
            for basis, span in self.moving.placed()
        ]

    def _corners(self, basis: Basis) -> Tensor:
        corners = self.mixing.new_ones(1, 1)
        for margin in basis.margins:  # B-splines are positive and sum to one
            corners = torch.kron(corners, margin.mixing.contiguous())
        corners = corners[:, int(basis.centred) :].contiguous()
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
            "mixing": self.mixing.tolist(),
            "roughness": self.roughness.tolist(),
        }

    @classmethod
    def from_record(cls, record: Record) -> "ChartDesign":
        others = (record[name] for name in ("varying", "ranges", "mixing", "roughness"))
        return cls(Chart.from_record(**record["chart"]), ModelMatrix.from_record(record["effects"]), *others)


def _response_functions(chart: Chart, y: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The penalty is on the steps between neighbouring slopes, relative to the slope that makes y itself normal."""
    transform = as_numpy(chart.transform)
    line = (transform > 0).T @ as_numpy(chart.widths()) / chart.span
    even = as_numpy(Chart(np.arange(len(chart.knots)), chart.degree).widths())
    stretch = line / ((transform > 0).T @ even)
    steps = np.diff(np.diag(1 / line), axis=0) * np.sqrt(stretch[1:] * stretch[:-1])[:, None]
    values = as_numpy(chart.bases(np.quantile(as_numpy(y), (np.arange(500) + 0.5) / 500))[0])[:, 1:]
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
    return np.block([[np.ones(1), -mean @ shapes], [np.zeros((len(line), 1)), shapes]]), np.r_[0, 0, roughness]


def _uncentred(basis: Basis) -> Basis:
    return Basis(basis.label, basis.kind, multipliers=basis.multipliers, groupings=basis.groupings)


def _is_product(basis: Basis) -> bool:
    return basis.kind == "linear" and len(basis.multipliers) + len(basis.groupings) > 1


def _may_move(basis: Basis) -> bool:
    corners = basis.levels * prod(len(m.roughness) for m in basis.margins) * 2 ** len(basis.multipliers)
    return basis.kind != "random" and corners <= _WIDEST_TERM


def _unbounded_columns(basis: Basis) -> list[str]:
    return [*(margin.column for margin in basis.margins if not margin.basis.cyclic), *basis.multipliers]


def _shrunk_strengths(basis: Basis) -> np.ndarray:
    """One diagonal penalty of full rank, so that a term can leave the scale or the shape alone."""
    strengths = as_numpy(basis.strengths).sum(0)
    gentlest = strengths[strengths > 0].min() if strengths.any() else 1.0
    return np.tile(np.maximum(strengths / gentlest, _SHRINKAGE), basis.levels)
