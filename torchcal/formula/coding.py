"""Turns a formula's terms into effects, with knots and levels from the data, and effects into a model matrix."""

from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from scipy import sparse

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.effect import Effect, Grouping
from torchcal.formula.margin import Margin
from torchcal.formula.parsing import Declared, Variable
from torchcal.formula.table import Table
from torchcal.penalised.blocks import require_entries

_SHRINKAGE = 0.1  # a shrunk line's penalty, relative to that of the gentlest curve


@torch.no_grad()
def effects_of(terms: Sequence[Declared], table: Table, seen: Any = slice(None)) -> list[Effect]:
    """Knots follow the rows that are `seen`: those that have weight."""
    effects, spanned = [], {frozenset([v.column]) for term in terms if _has_free_line(term) for v in term.variables}
    intercept = any(not term.variables for term in terms)
    for term in terms:
        if term.kind == "linear":
            effect = _linear(term, table, spanned)
        else:
            effect = _smooth(term, table, seen) if term.kind == "smooth" else _random(term, table)
        if effect.centred or (intercept and term.kind == "linear" and effect.multipliers and not effect.groupings):
            effect.centre += effect.rows(table)[0][seen].mean(0)
        effects.append(effect)
    return effects


@torch.no_grad()
def model_matrix(effects: Sequence[Effect], table: Table, exclude: Collection[str] = ()) -> sparse.csr_array:
    starts = np.cumsum([0, *(effect.size for effect in effects)])
    kept = [(effect, start) for effect, start in zip(effects, starts, strict=False) if effect.label not in exclude]
    edges = np.cumsum([0, *(effect.width for effect, _ in kept)])
    shape = table.rows, int(edges[-1])
    values, columns = (
        np.empty(shape),
        np.empty(shape, dtype=sparse.get_index_dtype(maxval=max(prod(shape), starts[-1]))),
    )
    for (effect, start), edge in zip(kept, edges, strict=False):
        entries, places = effect.rows(table)
        values[:, edge : edge + effect.width], columns[:, edge : edge + effect.width] = entries, places + start
    pointers = np.arange(table.rows + 1, dtype=columns.dtype) * shape[1]
    return sparse.csr_array((values.ravel(), columns.ravel(), pointers), shape=(table.rows, starts[-1]))


def _has_free_line(term: Declared) -> bool:
    return term.kind == "smooth" and not (term.by or term.shrink or any(term.period))


def _is_categorical(variable: Variable, table: Table) -> bool:
    return table.is_categorical(variable.column) if variable.categorical is None else variable.categorical


def _grouping(column: str, table: Table, baseline: bool = False) -> Grouping:
    if len(levels := table.levels(column)) < 2:
        raise InputError(f"The column {column!r} is constant, so it has no effect to estimate. Remove its term.")
    return Grouping(column, levels, baseline)


def _linear(term: Declared, table: Table, spanned: set[frozenset[str]]) -> Effect:
    """A factor loses its first level where the term without that factor is already in the model."""
    columns, multipliers, groupings = frozenset(v.column for v in term.variables), [], []
    for variable in term.variables:
        column, rest = variable.column, columns - {variable.column}
        if _is_categorical(variable, table):
            groupings.append(_grouping(column, table, baseline=rest in spanned))
            spanned.add(rest)
        elif np.ptp(as_numpy(table.numbers(column).double())) == 0 and rest in spanned:
            raise InputError(f"The column {column!r} is constant, so it has no effect to estimate. Remove its term.")
        else:
            multipliers.append(column)
    spanned.add(columns)
    if (size := prod(len(grouping.coded) for grouping in groupings)) > table.rows:
        raise InputError(f"{term.label} has {size} coefficients for {table.rows} rows, so it is not identifiable.")
    return Effect(term.label, "linear", multipliers=multipliers, groupings=groupings)


def _by(term: Declared, table: Table) -> tuple[list[str], list[Grouping]]:
    if (by := term.by) is None:
        return [], []
    if _is_categorical(by, table):
        return [], [_grouping(by.column, table)]
    if by.categorical is None and term.kind == "smooth" and table.column(by.column).dtype.kind in "iu":
        raise InputError(
            f"In {term.label}, the column {by.column!r} holds integers. Write by=C({by.column}) for a curve for each "
            f"value, or by=I({by.column}) for one curve that is multiplied by it."
        )
    return [by.column], []


def _random(term: Declared, table: Table) -> Effect:
    multipliers, groupings = _by(term, table)
    groupings = [_grouping(term.variables[0].column, table), *groupings]
    size = prod(len(grouping.levels) for grouping in groupings)
    require_entries(100.0 * size, f"{term.label} has {size} coefficients.")
    return Effect(term.label, "random", multipliers=multipliers, groupings=groupings, strengths=[[1.0]])


def _smooth(term: Declared, table: Table, seen: Any) -> Effect:
    width = prod(term.k)
    require_entries(8.0 * width * (table.rows + width), f"{term.label} has {width} functions on {table.rows} rows.")
    multipliers, groupings = _by(term, table)
    margins = [
        Margin.placed(v.column, as_numpy(as_tensor(table.numbers(v.column)))[seen], k, period)
        for v, k, period in zip(term.variables, term.k, term.period, strict=True)
    ]
    centred = not multipliers
    grids = np.meshgrid(*(as_numpy(margin.roughness) for margin in margins), indexing="ij")
    strengths = np.stack([grid.ravel()[int(centred) :] for grid in grids])
    if bool(groupings) if term.shrink is None else term.shrink:
        gentlest = np.where(strengths > 0, strengths, np.inf).min(1, keepdims=True)
        strengths = strengths + _SHRINKAGE * gentlest * (strengths.sum(0) == 0)
    return Effect(term.label, "smooth", margins, multipliers, groupings, centred, strengths=strengths)
