"""Turns a formula's terms into bases, with knots and levels from the data."""

from collections.abc import Sequence
from math import prod

import numpy as np

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.basis import Basis, Grouping
from torchcal.formula.margin import Margin
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.parsing import Declared, Variable
from torchcal.formula.table import Table
from torchcal.memory import require_entries

_SHRINKAGE = 0.1  # a shrunk line's penalty, relative to that of the gentlest curve


def model_matrix(terms: Sequence[Declared], table: Table, seen: np.ndarray | slice = slice(None)) -> ModelMatrix:
    """Knots and centres follow the rows that are `seen`: those that have weight."""
    spanned = {frozenset([v.column]) for term in terms if _has_free_line(term) for v in term.variables}
    has_intercept = any(not term.variables for term in terms)
    sampled = {term.variables[0].column for term in terms if term.kind == "random"}
    bases = []
    for term in terms:
        if term.kind == "linear":
            basis = _linear(term, table, spanned)
        else:
            basis = _smooth(term, table, seen, sampled) if term.kind == "smooth" else _random(term, table)
        if basis.centred or (has_intercept and term.kind == "linear" and basis.multipliers and not basis.groupings):
            basis.centre += basis.rows(table)[0][seen].mean(0)
        bases.append(basis)
    return ModelMatrix(bases)


def _has_free_line(term: Declared) -> bool:
    return term.kind == "smooth" and not (term.by or term.shrink or any(term.period))


def _is_categorical(variable: Variable, table: Table) -> bool:
    return table.is_categorical(variable.column) if variable.categorical is None else variable.categorical


def _grouping(column: str, table: Table, baseline: bool = False) -> Grouping:
    if len(levels := table.levels(column)) < 2:
        raise InputError(f"The column {column!r} is constant, so it has no effect to estimate. Remove its term.")
    return Grouping(column, levels, baseline)


def _linear(term: Declared, table: Table, spanned: set[frozenset[str]]) -> Basis:
    """A factor loses its first level where the term without that factor is already in the model."""
    columns = frozenset(v.column for v in term.variables)
    multipliers = []
    groupings = []
    for variable in term.variables:
        column = variable.column
        rest = columns - {variable.column}
        if _is_categorical(variable, table):
            groupings.append(_grouping(column, table, baseline=rest in spanned))
            spanned.add(rest)
        elif np.ptp(as_numpy(table.constant(column))) == 0 and rest in spanned:
            raise InputError(f"The column {column!r} is constant, so it has no effect to estimate. Remove its term.")
        else:
            multipliers.append(column)
    spanned.add(columns)
    if (size := prod(len(grouping.coded) for grouping in groupings)) > table.rows:
        raise InputError(f"{term.label} has {size} coefficients for {table.rows} rows, so it is not identifiable.")
    return Basis(term.label, "linear", multipliers=multipliers, groupings=groupings)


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


def _random(term: Declared, table: Table) -> Basis:
    multipliers, groupings = _by(term, table)
    groupings = [_grouping(term.variables[0].column, table), *groupings]
    size = prod(len(grouping.levels) for grouping in groupings)
    require_entries(100.0 * size, f"{term.label} has {size} coefficients, which")
    return Basis(term.label, "random", multipliers=multipliers, groupings=groupings, strengths=[[1.0]])


def _smooth(term: Declared, table: Table, seen: np.ndarray | slice, sampled: set[str]) -> Basis:
    """The curves of a factor that is `sampled` are random too, if they shrink to zero."""
    width = prod(term.k)
    require_entries(
        8.0 * width * (table.rows + width), f"{term.label} has {width} functions on {table.rows} rows, which"
    )
    multipliers, groupings = _by(term, table)
    margins = [
        Margin.placed(v.column, as_numpy(table.constant(v.column))[seen], k, period)
        for v, k, period in zip(term.variables, term.k, term.period, strict=True)
    ]
    centred = not multipliers
    grids = np.meshgrid(*(as_numpy(margin.roughness) for margin in margins), indexing="ij")
    strengths = np.stack([grid.ravel()[int(centred) :] for grid in grids])
    is_straight = strengths.sum(0) == 0
    if groupings and term.shrink is not False:
        # A second penalty, on size. Tied to the roughness, it would flatten every curve whose line is not steep.
        strengths = np.vstack([strengths, np.ones_like(is_straight)])
        groupings = [grouping._replace(random=grouping.column in sampled) for grouping in groupings]
    elif term.shrink:
        gentlest = np.where(strengths > 0, strengths, np.inf).min(1, keepdims=True)
        strengths = strengths + _SHRINKAGE * gentlest * is_straight
    return Basis(term.label, "smooth", margins, multipliers, groupings, centred, strengths=strengths)
