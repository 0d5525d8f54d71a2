"""Turns a formula's terms into bases, with knots and levels from the data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod

import numpy as np

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.basis import Basis, Cells, Grouping
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.parsing import Declared, Variable
from torchcal.formula.placing import constant_column, placed_margin, placed_polynomial
from torchcal.formula.surface import Kernels, Process, ThinPlate
from torchcal.formula.table import Table
from torchcal.memory import require_entries
from torchcal.splines import BSplineBasis

_SHRINKAGE = 0.1  # a shrunk line's penalty, relative to that of the gentlest curve

Columns = frozenset[str]


@dataclass(frozen=True)
class _Data:
    table: Table
    seen: np.ndarray | slice

    def numbers(self, variable: Variable) -> np.ndarray:
        return as_numpy(self.table.constant(variable.column))[self.seen]

    def is_categorical(self, variable: Variable) -> bool:
        return self.table.is_categorical(variable.column) if variable.categorical is None else variable.categorical

    def grouping(self, column: str, baseline: bool = False) -> Grouping:
        if len(levels := self.table.levels(column)) < 2:
            raise constant_column(column)
        return Grouping(column, levels, baseline)


def model_matrix(
    terms: Sequence[Declared],
    table: Table,
    seen: np.ndarray | slice = slice(None),
    *,
    monotone: bool = False,
    kernels: "Kernels | None" = None,
    stretches: Mapping[str, float] | None = None,
) -> ModelMatrix:
    """Knots and centres follow the rows that are `seen`: those that have weight.

    `monotone` says that the caller keeps such smooths so. `kernels` are a user's own, by name, and `stretches`
    multiply the length scales of processes, by their labels.
    """
    data = _Data(table, seen)
    spanned = {frozenset([v.column]) for term in terms if _has_free_line(term) for v in term.variables}
    sampled = {term.variables[0].column for term in terms if term.kind == "random" and len(term.variables) == 1}
    has_intercept = any(not term.variables for term in terms)
    bases = []
    for term in terms:
        if term.monotone and not monotone:
            raise InputError(f"{term.label} is monotone, which only a GAM can fit.")
        if term.kind == "smooth" and term.form != "levels":
            _refuse_labels(term, table)
        if term.kind == "linear":
            basis = _linear(term, data, spanned)
        elif term.kind == "random":
            basis = _random(term, data)
        elif term.form == "levels":
            basis = _curves_of_levels(term, data)
        elif term.form in ("isotropic", "process"):
            basis = _radial(term, data, terms, sampled, kernels or {}, (stretches or {}).get(term.label, 1.0))
        else:
            basis = _product(term, data, terms, sampled)
        is_line = term.kind == "linear" and basis.multipliers and not (basis.groupings or basis.margins)
        # An interaction's margins are centred, and their products are left as they are.
        is_interaction = term.form == "interaction" and len(term.variables) > 1
        if (basis.centred and term.kind == "smooth" and not is_interaction) or (has_intercept and is_line):
            basis.centre += basis.mean(table, seen)
        bases.append(basis)
    return ModelMatrix(bases)


def _refuse_labels(term: Declared, table: Table) -> None:
    for column in (variable.column for variable in term.variables):
        if table.is_categorical(column):
            raise InputError(
                f"In {term.label}, the column {column!r} must hold numbers. For labels, write re({column}), or "
                f"by={column} for a curve for each."
            )


def _has_free_line(term: Declared) -> bool:
    is_whole = term.form in ("product", "isotropic") or (term.form == "interaction" and len(term.variables) == 1)
    return term.kind == "smooth" and is_whole and not (term.by or term.shrink or any(term.period))


def _subsets(columns: Collection[str]) -> Iterator[Columns]:
    return (frozenset(subset) for size in range(len(columns) + 1) for subset in combinations(columns, size))


def _linear(term: Declared, data: _Data, spanned: set[Columns]) -> Basis:
    """A factor loses its first level where the term without that factor is already in the model."""
    table = data.table
    factors = [v.column for v in term.variables if data.is_categorical(v)]
    numeric = [v for v in term.variables if v.column not in factors]
    numbers = frozenset(f"poly({v.column}, {v.degree})" if v.degree else v.column for v in numeric)
    columns = numbers | set(factors)
    for variable in numeric:
        if np.ptp(as_numpy(table.constant(variable.column))) == 0 and columns - {variable.column} in spanned:
            raise constant_column(variable.column)
    taken = {subset for subset in _subsets(factors) if numbers | subset in spanned}
    spanned.update(numbers | subset for subset in _subsets(factors))

    groupings = [data.grouping(factor, baseline=frozenset(factors) - {factor} in taken) for factor in factors]
    cells = _cells(term, groupings, taken, table) if len(factors) > 1 else None
    if cells is not None:
        groupings = [grouping._replace(baseline=False) for grouping in groupings]
    if (size := len(cells.coded) if cells else prod(len(grouping.coded) for grouping in groupings)) > table.rows:
        raise InputError(f"{term.label} has {size} coefficients for {table.rows} rows, so it is not identifiable.")
    margins = [placed_polynomial(v.column, data.numbers(v), v.degree) for v in numeric if v.degree]
    kept = np.flatnonzero(_functions([len(margin.roughness) for margin in margins]).all(0)).tolist()
    multipliers = [v.column for v in numeric if not v.degree]
    return Basis(term.label, "linear", margins, multipliers, groupings, kept=kept, cells=cells)


def _cells(term: Declared, groupings: list[Grouping], taken: set[Columns], table: Table) -> Cells | None:
    """For crossed factors that dropping first levels does not make identifiable, as in g:h alone or with an empty cell.

    A cell is then left to the other terms if one of them has just the factors that are off their first levels in it.
    """
    codes = [table.codes(grouping.column, grouping.levels, term.label) for grouping in groupings]
    shape = [len(grouping.levels) for grouping in groupings]
    found = np.unique(np.ravel_multi_index(codes, shape))
    contrasts = {grouping.column for grouping in groupings if grouping.baseline}
    if len(found) == prod(shape) and not any(contrasts <= subset for subset in taken):
        return None
    is_left = np.zeros(len(found), dtype=bool)
    is_off = np.array(np.unravel_index(found, shape)).T > 0
    for subset in taken:
        is_left |= (is_off == [grouping.column in subset for grouping in groupings]).all(1)
    if taken == {frozenset()}:  # any one cell will do, and the first may be empty
        is_left[0] = True
    if is_left.all():
        raise InputError(f"The model is not identifiable: the other terms already fit every cell of {term.label}.")
    return Cells(found[~is_left].tolist(), found[is_left].tolist())


def _by(term: Declared, data: _Data) -> tuple[list[str], list[Grouping]]:
    if (by := term.by) is None:
        return [], []
    if data.is_categorical(by):
        return [], [data.grouping(by.column)]
    if by.categorical is None and term.kind == "smooth" and data.table.column(by.column).dtype.kind in "iu":
        raise InputError(
            f"In {term.label}, the column {by.column!r} holds integers. Write by=C({by.column}) for a curve for each "
            f"value, or by=I({by.column}) for one curve that is multiplied by it."
        )
    return [by.column], []


def _random(term: Declared, data: _Data) -> Basis:
    multipliers, groupings = _by(term, data)
    # Of two columns, a factor labels the groups. The other is a slope's covariate, or a second random factor.
    first, *others = sorted(term.variables, key=lambda variable: not data.is_categorical(variable))
    if others and not data.is_categorical(first):
        raise InputError(f"In {term.label}, mark the column that labels the groups, as in C({first.column}).")
    factors = [first, *filter(data.is_categorical, others)]
    groupings = [*(data.grouping(factor.column)._replace(random=True) for factor in factors), *groupings]
    multipliers += [variable.column for variable in others if variable not in factors]
    size = prod(len(grouping.levels) for grouping in groupings)
    require_entries(100.0 * size, f"{term.label} has {size} coefficients, which")
    return Basis(term.label, "random", multipliers=multipliers, groupings=groupings, strengths=[[1.0]])


def _curves_of_levels(term: Declared, data: _Data) -> Basis:
    """All levels share their penalties: on their roughness, their heights and, at order 2, their slopes."""
    number, factor = sorted(term.variables, key=data.is_categorical)
    margin = placed_margin(number.column, data.numbers(number), term.k[0], order=term.order)
    strengths = np.vstack([as_numpy(margin.roughness), np.eye(term.order, len(margin.roughness))])
    grouping = data.grouping(factor.column)._replace(random=True)
    return Basis(term.label, "smooth", [margin], groupings=[grouping], strengths=strengths, shared=True)


def _functions(sizes: Sequence[int]) -> np.ndarray:
    """(margins, products): which of each margin's functions is in each product. Function 0 is constant."""
    return np.indices(sizes).reshape(len(sizes), prod(sizes))


def _product(term: Declared, data: _Data, terms: Sequence[Declared], sampled: set[str]) -> Basis:
    width = prod(term.k)
    require_entries(
        8.0 * width * (data.table.rows + width), f"{term.label} has {width} functions on {data.table.rows} rows, which"
    )
    multipliers, groupings = _by(term, data)
    margins = [
        placed_margin(v.column, data.numbers(v), k, period, spline)
        for v, k, period, spline in zip(term.variables, term.k, term.period, term.splines, strict=True)
    ]
    functions = _functions([len(margin.roughness) for margin in margins])
    strengths = np.stack([as_numpy(margin.roughness)[own] for margin, own in zip(margins, functions, strict=True)])
    if term.splines == ("ad",):
        strengths = strengths * _local_weights(term.penalties, strengths.shape[1])
    is_kept = functions.all(0) if term.form == "interaction" else functions.any(0) | bool(multipliers)
    is_kept &= ~_is_repeated(term, terms, functions > 0, strengths.sum(0) == 0)
    if not is_kept.any():
        raise InputError(f"The model is not identifiable: the other terms have every function of {term.label}.")
    strengths, groupings = _shrunk(term, strengths[:, is_kept], groupings, sampled)
    return Basis(
        term.label,
        "smooth",
        margins,
        multipliers,
        groupings,
        centred=not multipliers,
        strengths=strengths,
        kept=np.flatnonzero(is_kept).tolist(),
        monotone=term.monotone,
    )


def _local_weights(count: int, width: int) -> np.ndarray:
    """(count, width): bumps along an adaptive smooth's knots, which sum to one. Each has a λ of its own."""
    count = min(count, width - 2)
    if count < 2:
        return np.ones((1, width))
    degree = min(3, count - 1)
    bumps = BSplineBasis(np.linspace(0, 1, count + 1 - degree), degree)(np.linspace(0, 1, width - 2))
    return np.pad(as_numpy(bumps).T.round(12), ((0, 0), (2, 0)))


def _radial(
    term: Declared, data: _Data, terms: Sequence[Declared], sampled: set[str], kernels: Kernels, stretch: float
) -> Basis:
    multipliers, groupings = _by(term, data)
    columns = [variable.column for variable in term.variables]
    x = np.column_stack([data.numbers(variable) for variable in term.variables])
    k = term.k[0] if term.k else None
    surface: Process | ThinPlate
    if term.form == "process":
        surface = Process.placed(columns, x, k, term.kernel, kernels, stretch)
    else:
        surface = ThinPlate.placed(columns, x, k)
    strengths = as_numpy(surface.roughness)[None]
    is_kept = (np.arange(strengths.size) > 0) | bool(multipliers)
    if term.form == "isotropic":  # functions 1, 2, ... are the columns' lines
        is_line = np.eye(len(columns), strengths.size, 1, dtype=bool)
        is_kept &= ~_is_repeated(replace(term, k=()), terms, is_line, is_line.sum(0) > 0)
    strengths, groupings = _shrunk(term, strengths[:, is_kept], groupings, sampled)
    return Basis(
        term.label,
        "smooth",
        multipliers=multipliers,
        groupings=groupings,
        centred=not multipliers,
        strengths=strengths,
        kept=np.flatnonzero(is_kept).tolist(),
        surface=surface,
    )


def _is_repeated(term: Declared, terms: Sequence[Declared], varies: np.ndarray, is_straight: np.ndarray) -> np.ndarray:
    """Which of a smooth's functions to leave to other smooths: those of fewer columns, or earlier ones of as many.

    `varies`, (columns, functions), says what each function depends on. Where the other smooth is at least as fine, it
    takes all functions of those columns. Otherwise it takes only the straight ones, which no penalty would tell apart.
    """
    columns = [variable.column for variable in term.variables]
    own_k = dict(zip(columns, term.k, strict=False))
    repeated = np.zeros(len(is_straight), dtype=bool)
    place = [other.label for other in terms].index(term.label)
    for number, other in enumerate(terms):
        is_rival = other.kind == "smooth" and other.by == term.by and other.form not in ("levels", "process")
        theirs = [variable.column for variable in other.variables]
        if not is_rival or len(columns) == 1 or (len(theirs), number) >= (len(columns), place):
            continue
        their_k = {} if other.form == "isotropic" else dict(zip(theirs, other.k, strict=True))
        has_lines = not (other.shrink or any(other.period))
        for subset in [frozenset(theirs)] if other.form == "interaction" else _subsets(theirs):
            is_shared = subset <= set(columns) and (other.form != "isotropic" or len(subset) <= 1)
            if is_shared and (subset or term.form != "isotropic"):
                is_finer = all(their_k.get(name, 0) >= own_k.get(name, np.inf) for name in subset)
                is_left = np.where(
                    is_straight, has_lines, is_finer and _periods(other, subset) == _periods(term, subset)
                )
                repeated |= is_left & (np.isin(columns, list(subset)) == varies.T).all(1)
    return repeated


def _periods(term: Declared, columns: Columns) -> dict[str, bool | float]:
    return {v.column: period for v, period in zip(term.variables, term.period, strict=False) if v.column in columns}


def _shrunk(
    term: Declared, strengths: np.ndarray, groupings: list[Grouping], sampled: set[str]
) -> tuple[np.ndarray, list[Grouping]]:
    """With a penalty on the straight functions, where they need one. Curves of a `sampled` factor are then random."""
    strengths = strengths[strengths.any(1)]
    if groupings and term.shrink is not False:
        # A second penalty, on size. Tied to the roughness, it would flatten every curve whose line is not steep.
        if term.form != "process":
            strengths = np.vstack([strengths, np.ones(strengths.shape[1])])
        groupings = [grouping._replace(random=grouping.column in sampled) for grouping in groupings]
    elif term.shrink and len(strengths):
        gentlest = np.where(strengths > 0, strengths, np.inf).min(1, keepdims=True)
        strengths = strengths + _SHRINKAGE * gentlest * (strengths.sum(0) == 0)
    return strengths, groupings
