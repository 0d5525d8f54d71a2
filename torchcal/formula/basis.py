"""One term of a formula, as its columns of the model matrix."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy, as_tensor, hold
from torchcal.errors import InputError
from torchcal.formula.margin import Margin
from torchcal.formula.surface import Kernels, Surface
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.penalised.dense import Tabulated
from torchcal.penalised.penalties import Penalty, Pooled

_MANY_ROWS = 100_000  # beyond which a curve is centred on its rounded column
_BINS_PER_INTERVAL = 1024
_ROUNDING = 2e-3  # of a function's spread


class Grouping(NamedTuple):
    """A factor: a term has separate coefficients for each of its levels."""

    column: str
    levels: list[str]
    baseline: bool = False  # the first level has no coefficient
    random: bool = False  # the levels are a sample, so a row may be from another

    @property
    def coded(self) -> list[str]:
        return self.levels[self.baseline :]

    def codes(self, table: Table, term: str) -> np.ndarray:
        """Each row's place among the coded levels. It is −1 for the baseline, and for a new random level."""
        if self.random:
            return table.known_codes(self.column, self.levels)
        return table.codes(self.column, self.levels, term) - self.baseline


class Cells(NamedTuple):
    """Combinations of several factors' levels, by their flat numbers. Any other had no rows in the fit."""

    coded: list[int]
    left: list[int]  # to the model's other terms


class Basis(nn.Module):
    """The functions ⊗ margins × Π multipliers − centre, with `width` coefficients for each of its `levels`.

    That covers linear, smooth and random terms.

    Args:
        label: The term, as the formula has it.
        kind: "linear", "smooth" or "random".
        margins: The splines along each of a smooth's columns.
        multipliers: The numeric columns that multiply it.
        groupings: The factors, each combination of whose levels has coefficients of its own.
        centred: Whether the constant function is left out.
        centre: (width,): the mean of each function over the data, which is taken off.
        kept: Which of the margins' products it has. By default all, but for the constant if it is `centred`.
        strengths: (penalties, width): the diagonal of each penalty on one level's coefficients.
        surface: A radial basis, in place of margins.
        cells: Which combinations of the levels have coefficients, if not all.
        shared: Whether all levels have the same smoothing parameters.
        monotone: 1 or −1 for a smooth that may only rise or fall.
    """

    centre: Tensor
    strengths: Tensor

    def __init__(
        self,
        label: str,
        kind: str,
        margins: Sequence[Margin] = (),
        multipliers: Sequence[str] = (),
        groupings: Sequence[Grouping] = (),
        centred: bool = False,
        centre: ArrayLike = 0.0,
        strengths: ArrayLike = (),
        kept: Sequence[int] | None = None,
        surface: Surface | None = None,
        cells: Cells | None = None,
        shared: bool = False,
        monotone: int = 0,
    ) -> None:
        super().__init__()
        self.label = label
        self.kind = kind
        self.centred = centred
        self.surface = surface
        self.cells = cells
        self.shared = shared or kind == "random"
        self.monotone = monotone
        self.margins: Modules[Margin] = Modules(margins)
        self.multipliers = list(multipliers)
        self.groupings = list(groupings)
        if kind == "random":
            self.groupings[0] = groupings[0]._replace(random=True)
        products = prod(len(margin.roughness) for margin in margins)
        self.kept = list(range(centred, products) if kept is None else kept)
        self.width = len(self.kept)
        self.levels = len(cells.coded) if cells else prod(len(grouping.coded) for grouping in groupings)
        self.size = self.levels * self.width
        hold(self, centre=np.full(self.width, centre, dtype=float))
        hold(self, strengths=as_numpy(strengths).astype(float).reshape(-1, self.width))

    def functions(self, table: Table) -> Tensor:
        """(..., rows, width): their values at a `table`, whatever each row's level."""
        factors = [margin(table.numbers(margin.column)) for margin in self.margins]
        values, *others = factors or [self.surface(table) if self.surface else self.centre.new_ones(table.rows, 1)]
        for other in others:
            values = (values[..., None] * other[..., None, :]).flatten(-2)
        is_a_run = self.kept[-1] - self.kept[0] + 1 == self.width
        values = values[..., slice(self.kept[0], self.kept[-1] + 1) if is_a_run else self.kept]
        for column in self.multipliers:
            values = values * as_tensor(table.numbers(column), values)[..., None]
        return values - self.centre

    def mean(self, table: Table, seen: np.ndarray | slice) -> Tensor:
        """(width,): of its functions over the rows of the `table` that are `seen`."""
        share = torch.zeros(table.rows, dtype=torch.float64)
        share[seen] = 1
        if table.rows > _MANY_ROWS and (rounded := self.tabulated(table)):
            return rounded.transposed(share) / share.sum()
        parts = [share[rows] @ self.functions(part) for rows, part in table.chunks(self.numeric_columns)]
        return torch.stack(parts).sum(0) / share.sum()

    def tabulated(self, table: Table) -> Tabulated | None:
        """A single curve's columns on a `table`, with each row moved to the mean of a narrow bin.

        It is None for any other term, and if that rounding would show.
        """
        if len(self.margins) != 1 or self.multipliers or self.groupings:
            return None
        (margin,) = self.margins
        x = margin.wrapped(table.constant(margin.column))
        knots = margin.low + margin.span * as_numpy(margin.basis.knots)
        places = np.interp(as_numpy(x), knots, _BINS_PER_INTERVAL * np.arange(len(knots)))
        index = torch.from_numpy(places.astype(np.int32))
        means = margin.low + index.bincount(x - margin.low) / index.bincount().clamp(min=1)
        rounded = Tabulated(self.functions(Table({margin.column: means})), index)
        checked = torch.cat([torch.arange(0, len(x), 1 + len(x) // 2000), x.argmin()[None], x.argmax()[None]])
        exact = self.functions(Table({margin.column: x[checked]}))
        errors = (rounded.values[index[checked]] - exact).square().mean(0) / exact.var(0)
        return rounded if errors.max() < _ROUNDING**2 else None

    @property
    def is_intercept(self) -> bool:
        """Whether it is the constant term."""
        return not (self.numeric_columns or self.groupings)

    @property
    def numeric_columns(self) -> list[str]:
        """Those along which it is smooth, and then its multipliers."""
        return [*self.extents, *self.multipliers]

    @property
    def extents(self) -> dict[str, tuple[float, float]]:
        """The data's range in each column along which it is smooth."""
        if self.surface:
            return dict(zip(self.surface.columns, map(tuple, self.surface.extent.tolist()), strict=True))
        return {margin.column: (margin.low, margin.low + margin.span) for margin in self.margins}

    def _entries(self, table: Table) -> tuple[Tensor, np.ndarray]:
        """The functions' values, which are zero for a row whose level has no coefficients, and each row's level."""
        values = self.functions(table)
        level = np.zeros(table.rows, dtype=np.int64)
        for grouping in self.groupings:
            codes = grouping.codes(table, self.label)
            values = values * as_tensor(codes >= 0, values)[:, None]
            level = level * len(grouping.coded) + codes.clip(0)
        if self.cells is None:
            return values, level
        if (empty := np.flatnonzero(~np.isin(level, self.cells.coded + self.cells.left))).size:
            raise InputError(
                f"The fit had no row with {self._cell(level[empty[0]])}, so it cannot predict {self.label} there."
            )
        is_coded = np.isin(level, self.cells.coded)
        return values * as_tensor(is_coded, values)[:, None], np.searchsorted(self.cells.coded, level) * is_coded

    @property
    def has_hull(self) -> bool:
        """Whether, over the data's range, its values are convex combinations of the rows of its margins' `mixing`."""
        is_irregular = self.surface or self.cells or any(margin.polynomial for margin in self.margins)
        return not is_irregular and not any(grouping.random for grouping in self.groupings)

    def increments(self) -> Tensor:
        """(ramps, width): a monotone smooth's weights on I-splines, from one level's coefficients. None is negative."""
        return self.monotone * self.margins[0].mixing[:, self.kept].diff(dim=0)

    def new_levels(self, table: Table) -> np.ndarray:
        """(rows,): which rows of the `table` are from a level of a random factor that the fit did not see."""
        found = [grouping.codes(table, self.label) < 0 for grouping in self.groupings if grouping.random]
        return np.any([np.zeros(table.rows, dtype=bool), *found], 0)

    def rows(self, table: Table) -> tuple[Tensor, Tensor]:
        """For each row of the `table`, its entries of the model matrix, (..., rows, width), and their columns."""
        values, level = self._entries(table)
        return values, torch.from_numpy(level[:, None] * self.width + np.arange(self.width)).to(values.device)

    def dense(self, table: Table) -> Tensor:
        """(..., rows, size): the model matrix of a `table`."""
        values, columns = self.rows(table)
        if not self.groupings:
            return values
        return values.new_zeros(*values.shape[:-1], self.size).scatter(-1, columns.expand_as(values), values)

    def times(self, table: Table, coef: Tensor) -> Tensor:
        """(..., rows): the model matrix of a `table` times `coef`, (..., size), without forming that matrix."""
        if not self.groupings:
            return (self._entries(table)[0] @ coef[..., None])[..., 0]
        values, columns = self.rows(table)
        return (coef[..., columns] * values).sum(-1)

    def penalties(self, start: int) -> list[Penalty]:
        """Those on its coefficients, for a model matrix in which this term's columns begin at `start`."""
        if self.shared:
            return [Penalty(sparse.diags_array(np.tile(row, self.levels)), start) for row in as_numpy(self.strengths)]
        return [Pooled(np.diag(diagonal), start, self.levels) for diagonal in as_numpy(self.strengths)]

    @property
    def axes(self) -> tuple[int, int]:
        """The shape of its smoothing parameters: penalties by levels."""
        return len(self.strengths), 1 if self.shared else self.levels

    def level_name(self, level: int) -> str:
        """The labels of the combination of the groupings' levels that has the number `level`."""
        return ", ".join(self.levels_at(level).values())

    def levels_at(self, level: int) -> dict[str, str]:
        """Each grouping's label, by its column, in the combination that has the number `level`."""
        return self._cell(self.cells.coded[level] if self.cells else level)

    def _cell(self, cell: int) -> dict[str, str]:
        places = np.unravel_index(cell, [len(grouping.coded) for grouping in self.groupings]) if self.groupings else ()
        return {grouping.column: grouping.coded[i] for grouping, i in zip(self.groupings, places, strict=True)}

    def describe(self, coefficient: int) -> str:
        """The term and the level to which the `coefficient` with that number belongs."""
        level, function = divmod(coefficient, self.width)
        places = [self.level_name(level)] if self.groupings else []
        places += [str(function + 1)] if self.kind == "linear" and self.margins else []
        return f"{self.label}[{', '.join(places)}]" if places else self.label

    def record(self) -> Record:
        return {
            "label": self.label,
            "kind": self.kind,
            "multipliers": self.multipliers,
            "centred": self.centred,
            "margins": [margin.record() for margin in self.margins],
            "groupings": [grouping._asdict() for grouping in self.groupings],
            "centre": self.centre.tolist(),
            "strengths": self.strengths.tolist(),
            "kept": self.kept,
            "surface": self.surface and self.surface.record(),
            "cells": self.cells and self.cells._asdict(),
            "shared": self.shared,
            "monotone": self.monotone,
        }

    @classmethod
    def from_record(cls, record: Record, kernels: "Kernels | None" = None) -> Self:
        margins = [Margin(**margin) for margin in record["margins"]]
        groupings = [Grouping(**grouping) for grouping in record["groupings"]]
        arguments: Record = record | {"margins": margins, "groupings": groupings}
        if record.get("surface"):
            arguments["surface"] = Surface.from_record(record["surface"], kernels or {})
        if record.get("cells"):
            arguments["cells"] = Cells(**record["cells"])
        return cls(**arguments)

    def extra_repr(self) -> str:
        return f"{self.label}, {self.size} coefficient(s)"
