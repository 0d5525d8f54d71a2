"""A transformation model's coefficients: each multiplies one function of y by one function of the covariates.

The functions of y are a constant (location), a line (scale) and curves (shape), orthonormal over the data.
"""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.chart import Chart
from torchcal.errors import InputError
from torchcal.formula.coding import model_matrix
from torchcal.formula.effect import Effect
from torchcal.formula.table import Table
from torchcal.penalised.blocks import require_entries
from torchcal.penalised.penalties import Penalty

VARYING = ("location", "scale", "shape")
_MOST_COEFFICIENTS = 2000
_WIDEST_TERM = 64  # a term with more coefficients, or corners, moves the location alone
_SHAPES, _SHAPE_COLUMNS = 5, 6  # only the smoothest functions of y and of a term interact
_SHRINKAGE = 0.1  # a line's penalty, relative to that of the gentlest curve


class Rows(NamedTuple):
    """h = Σ value[a] covariates[b] β + shift and h′ = Σ slope[a] covariates[b] β + floor, over the pairs (a, b)."""

    value: Tensor
    slope: Tensor
    covariates: Tensor
    shift: Tensor


class ChartDesign:
    """`mixing` has the chart's coordinates of each function of y, and `roughness` their diagonal penalty.

    Scale and shape see numeric covariates clamped to `ranges`, so that finitely many constraints keep h increasing.
    """

    def __init__(
        self,
        chart: Chart,
        effects: Sequence[Effect],
        varying: str,
        ranges: dict[str, Any],
        mixing: Any,
        roughness: Any,
    ) -> None:
        self.chart, self.effects, self.varying, self.ranges = chart, list(effects), varying, ranges
        self.mixing, self.roughness = as_tensor(mixing), np.asarray(roughness, dtype=float)
        self.starts = np.cumsum([0, *(effect.size for effect in effects)])
        self.moving = [
            Effect(e.label, e.kind, multipliers=e.multipliers, groupings=e.groupings) if _is_product(e) else e
            for e in effects[1:]
            if varying != "location" and _may_move(e)
        ]
        self.width = int(self.starts[-1]) + sum(effect.size for effect in self.moving)
        self.penalties = [p for e, start in zip(effects, self.starts, strict=False) for p in e.penalties(start)]
        self._pairs = [(0, column) for column in range(self.starts[-1])] + [(1, 0)]
        curves = np.arange(2, len(self.roughness))
        self._add(curves, np.arange(1), self.roughness[curves, None])
        start = self.starts[-1]
        for effect in self.moving:
            strengths = _shrunk_strengths(effect)
            self._add(np.array([1]), start + np.arange(effect.size), strengths[None])
            if varying == "shape":
                kept = np.flatnonzero(strengths <= np.sort(strengths[: effect.width])[:_SHAPE_COLUMNS][-1])
                self._add(curves[:_SHAPES], start + kept, np.outer(self.roughness[curves[:_SHAPES]], strengths[kept]))
            start += effect.size
        self.size = len(self._pairs)
        if self.size > _MOST_COEFFICIENTS:
            raise InputError(f"The model has {self.size} coefficients, above the limit of {_MOST_COEFFICIENTS}.")
        self.function, self.column = torch.tensor(self._pairs).T

    def _add(self, functions: np.ndarray, columns: np.ndarray, strengths: np.ndarray) -> None:
        if len(functions):
            self.penalties.append(Penalty(np.diag(strengths.ravel()), len(self._pairs)))
            self._pairs += product(functions.tolist(), columns.tolist())

    @classmethod
    def placed(
        cls, chart: Chart, effects: Sequence[Effect], varying: str, table: Table, y: Tensor, seen: np.ndarray
    ) -> "ChartDesign":
        ranges = {
            column: [float(extreme) for extreme in as_tensor(table.numbers(column)).detach()[seen].aminmax()]
            for effect in effects
            for column in _unbounded_columns(effect)
        }
        return cls(chart, effects, varying, ranges, *_response_functions(chart, y[seen]))

    def covariates(self, table: Table) -> Tensor:
        """(rows, width): the formula's model matrix, and then the clamped columns of the terms that move the scale."""
        require_entries(3.0 * table.rows * self.width, f"The model has {self.width} columns on {table.rows} rows.")
        parts = [model_matrix(self.effects, table).toarray()]
        for effect in self.moving:
            names = [*(m.column for m in effect.margins), *effect.multipliers, *(g.column for g in effect.groupings)]
            frame = {name: table.column(name) for name in names}
            for name in _unbounded_columns(effect):
                clamped = as_numpy(as_tensor(table.numbers(name))).clip(*self.ranges[name])
                frame[name] = clamped - self._origin(effect, name)
            parts.append(model_matrix([effect], Table(frame)).toarray())
        return torch.from_numpy(np.concatenate(parts, 1))

    def _origin(self, effect: Effect, column: str) -> float:
        """A penalised product would depend on where its columns are zero, so they are measured from mid-range."""
        return float(np.mean(self.ranges[column])) if _is_product(effect) else 0.0

    def rows(self, y: Tensor, covariates: Tensor, offset: Tensor) -> Rows:
        value, slope = self.chart.bases(y)
        return Rows(value @ self.mixing, slope @ self.mixing, covariates, offset + self.chart.floors(y))

    def matrices(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The derivatives of h and of h′ in the coefficients, each (rows, size)."""
        covariates = rows.covariates.mT.contiguous().index_select(0, self.column)  # whole rows gather fastest
        value, slope = (part.mT.contiguous().index_select(0, self.function) for part in (rows.value, rows.slope))
        return value.mul_(covariates).mT, slope.mul_(covariates).mT

    def _grid(self, coef: Tensor) -> Tensor:
        return coef.new_zeros(self.width, len(self.roughness)).index_put((self.column, self.function), coef)

    def alpha(self, covariates: Tensor, coef: Tensor) -> Tensor:
        """(rows, chart.size): the chart's coordinates."""
        return covariates @ (self._grid(coef) @ self.mixing.mT)

    def times(self, rows: Rows, coef: Tensor) -> tuple[Tensor, Tensor]:
        """`matrices(rows)` times the coefficients, without forming them."""
        weights = rows.covariates @ self._grid(coef)
        return torch.linalg.vecdot(rows.value, weights), torch.linalg.vecdot(rows.slope, weights)

    def cone(self) -> tuple[Tensor, Tensor]:
        """C and s: if C [β, slack] > 0 for some slack, h rises for all covariates. With a line's β, slack = s β does.

        A shape coordinate is a constant plus one function for each term, which lies between its values at the
        term's corners. The slack shares the constant out among the terms, each of which must then stay positive.
        """
        shapes = self.mixing[1:] / self.mixing[1:, 1:2]
        constant = shapes[:, self.function] * (self.column == 0)
        count, terms = len(shapes), len(self.moving)
        if not terms:
            return constant, constant[:0]
        shares = torch.block_diag(constant[:0], torch.eye(count * (terms - 1), dtype=shapes.dtype))
        shares = shares.reshape(terms - 1, count, shares.shape[1])
        rest = torch.nn.functional.pad(constant, (0, count * (terms - 1))) - shares.sum(0)
        blocks, start = [], int(self.starts[-1])
        for effect, share in zip(self.moving, [rest, *shares], strict=True):
            corners = torch.nn.functional.pad(self._corners(effect), (start, self.width - start - effect.size))
            block = share.repeat(len(corners), 1, 1)
            block[..., : self.size] += corners[:, None, self.column] * shapes[:, self.function]
            blocks.append(block.flatten(0, 1))
            start += effect.size
        return torch.cat(blocks), constant.repeat(terms - 1, 1) / terms

    def _corners(self, effect: Effect) -> Tensor:
        """Points whose convex hull holds the term's row of the model matrix, for any clamped covariates."""
        corners = torch.ones(1, 1, dtype=torch.float64)
        for margin in effect.margins:  # B-splines are positive and sum to one
            corners = torch.kron(corners, margin.mixing.contiguous())
        corners = corners[:, int(effect.centred) :].contiguous()
        for column in effect.multipliers:
            corners = torch.kron(as_tensor(self.ranges[column])[:, None] - self._origin(effect, column), corners)
        corners = torch.block_diag(*[corners - effect.centre] * effect.levels)
        return torch.nn.functional.pad(corners, (0, 0, 0, int(any(g.baseline for g in effect.groupings))))

    def describe(self, coefficient: int) -> str:
        if coefficient >= self.starts[-1]:
            return "the shape of the response"
        i = int(np.searchsorted(self.starts, coefficient, side="right")) - 1
        return self.effects[i].describe(coefficient - self.starts[i])

    def record(self) -> dict[str, Any]:
        return {
            "chart": self.chart.record(),
            "effects": [effect.record() for effect in self.effects],
            "varying": self.varying,
            "ranges": self.ranges,
            "mixing": self.mixing.tolist(),
            "roughness": self.roughness.tolist(),
        }

    @classmethod
    def from_record(cls, chart: dict[str, Any], effects: list[Any], **others: Any) -> "ChartDesign":
        return cls(Chart.from_record(**chart), [Effect.from_record(**effect) for effect in effects], **others)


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
    roughness, curves = np.zeros(0), curved
    if curved.size:
        curved = curved @ np.linalg.inv(np.linalg.cholesky(curved.T @ gram @ curved)).T
        _, singular, rotation = np.linalg.svd(steps @ curved)
        roughness, curves = (singular[::-1] / singular[-1]) ** 2, curved @ rotation[::-1].T
    shapes = np.c_[line / (values @ line).std(), curves]
    return np.block([[np.ones(1), -mean @ shapes], [np.zeros((len(line), 1)), shapes]]), np.r_[0, 0, roughness]


def _is_product(effect: Effect) -> bool:
    return effect.kind == "linear" and len(effect.multipliers) + len(effect.groupings) > 1


def _may_move(effect: Effect) -> bool:
    corners = effect.levels * prod(len(m.roughness) for m in effect.margins) * 2 ** len(effect.multipliers)
    return effect.kind != "random" and corners <= _WIDEST_TERM


def _unbounded_columns(effect: Effect) -> list[str]:
    return [*(margin.column for margin in effect.margins if not margin.basis.cyclic), *effect.multipliers]


def _shrunk_strengths(effect: Effect) -> np.ndarray:
    """One diagonal penalty of full rank, so that a term can leave the scale or the shape alone."""
    strengths = as_numpy(effect.strengths).sum(0)
    gentlest = strengths[strengths > 0].min() if strengths.any() else 1.0
    return np.tile(np.maximum(strengths / gentlest, _SHRINKAGE), effect.levels)
