"""The check that errors are independent: whether residuals follow their neighbours'.

A model does not say which column is time, or which rows form a series. So rows are paired in each way that its columns
and the table's own order suggest, and all those pairings share one rate of false alarms.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from torchcal.arrays import as_numpy
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table

_FALSE_ALARM = 1e-3
_MATERIAL = 0.09  # a correlation that makes variances 1.2 times as large, so that a 95% interval covers 92.6%
_MOST_ROWS = 20_000  # in a pairing. A material correlation is then 13 standard errors
_MANY_LEVELS = 5  # a fixed factor with fewer is a treatment rather than a label of series
_TIED_LAGS = 3  # rows with the same x are all equally near, so each is paired with this many
_SLOW = 0.5  # a column's correlation with its next row, above which drift along the rows bears on its effect
_UNSORTED = 0.25  # the least share of steps that rise, and that fall, in a response by which rows were not sorted


class Pairs(NamedTuple):
    """The numbers of neighbouring rows, and in what sense they are neighbours."""

    first: np.ndarray
    second: np.ndarray
    where: str


def drift(
    matrix: ModelMatrix, table: Table, y: np.ndarray, counted: np.ndarray, residuals: np.ndarray, variance: np.ndarray
) -> str | None:
    """The message, if neighbours' residuals are surely and materially correlated.

    Args:
        matrix: The terms of one linear predictor.
        table: The data.
        y: The response.
        counted: The numbers of the rows that have weight.
        residuals: (1 + draws, rows). First the log likelihood's slope in that predictor, and then its changes under
            draws of the coefficients, over √draws. A fit takes part of the errors out of its residuals, which makes
            neighbours' products negative. The changes' products put back as much.
        variance: Of that slope on each row, under the model.
    """
    found = _pairings(matrix, table, y, counted)
    distinct = {pairs.first.tobytes() + pairs.second.tobytes(): pairs for pairs in found if len(pairs.first)}
    alarms = []
    for pairs in distinct.values():
        first = residuals[:, pairs.first]
        second = residuals[:, pairs.second]
        total = np.vdot(first, second)
        squares = (np.vdot(first, first) + np.vdot(second, second)) / 2
        # Counts that vary far less than their family allows have room for correlation.
        allowed = max(squares, variance[pairs.first].sum())
        # From the rows' own products, so that neither outliers nor noise that varies look like drift.
        error = np.linalg.norm(first[0] * second[0])
        if total > _MATERIAL * allowed and total > stats.norm.isf(_FALSE_ALARM / len(distinct)) * error:
            alarms.append((total / squares, pairs.where))
    if not alarms:
        return None
    correlation, where = max(alarms)
    return (
        f"{where}, each residual has a correlation of {correlation:.2f} with the next, so the intervals are too "
        "narrow. Either a term is missing or too stiff, or the errors drift: put the rows of each series in their "
        "order in time, and see ar1=."
    )


def _pairings(matrix: ModelMatrix, table: Table, y: np.ndarray, counted: np.ndarray) -> Iterator[Pairs]:
    factors = {
        grouping.column: table.codes(grouping.column, grouping.levels, basis.label)
        for basis in matrix.bases
        for grouping in basis.groupings
        if basis.kind != "linear" or len(grouping.levels) >= _MANY_LEVELS
    }
    smooth = {column for basis in matrix.bases if basis.kind == "smooth" for column in basis.extents}
    for column in dict.fromkeys(column for basis in matrix.bases for column in basis.numeric_columns):
        x = as_numpy(table.constant(column))
        yield from _as_listed(column, x, y, counted[:_MOST_ROWS])
        # A straight line is often fitted to what is known to be a curve, and sorting would find only that.
        if column in smooth:
            yield _sorted(f"Along {column}", x, np.zeros(len(x)), counted)
            for factor, series in factors.items():
                # Drift between the only two rows of a level is the same thing as that level's own effect.
                is_series = np.bincount(series[counted])[series[counted]] > 2
                yield _sorted(f"Along {column} within each level of {factor}", x, series, counted[is_series])


def _as_listed(column: str, x: np.ndarray, y: np.ndarray, rows: np.ndarray) -> Iterator[Pairs]:
    """What the table's order suggests. Sorting by the response correlates residuals too, so each case rules it out."""
    first = rows[:-1]
    second = rows[1:]
    steps = np.diff(x[rows])
    changes = np.diff(y[rows])
    where = "In the order of the rows"

    # A column that changes slowly: time, however coarse, or something that follows it.
    if steps @ steps < 2 * (1 - _SLOW) * len(steps) * x[rows].var() and _is_unsorted(changes):
        yield Pairs(first, second, where)

    # One series after another, each of three rows or more.
    advances = max(steps > 0, steps < 0, key=np.count_nonzero)
    restarts = _reversals(steps)
    if advances.sum() >= 2 * restarts and restarts <= _reversals(changes):
        yield Pairs(first[advances], second[advances], where)

    # One time after another, with the series in the same order at each.
    is_tied = steps == 0
    if restarts == 0 and is_tied.any() and _is_unsorted(changes[is_tied]):
        starts = np.flatnonzero(np.r_[True, ~is_tied])
        sizes = np.diff(starts, append=len(rows))
        is_repeated = np.repeat(np.r_[sizes[:-1] == sizes[1:], False], sizes)
        earlier = np.flatnonzero(is_repeated)
        later = earlier + np.repeat(sizes, sizes)[earlier]
        yield Pairs(rows[earlier], rows[later], f"Between rows in the same place at successive values of {column}")


def _reversals(steps: np.ndarray) -> int:
    """The number of steps against the usual direction."""
    return int(min((steps > 0).sum(), (steps < 0).sum()))


def _is_unsorted(changes: np.ndarray) -> bool:
    return _reversals(changes) > _UNSORTED * len(changes)


def _sorted(where: str, x: np.ndarray, series: np.ndarray, rows: np.ndarray) -> Pairs:
    """Neighbours in x within each series. Ties are shuffled, since the table may have sorted them by the response."""
    if len(rows) > _MOST_ROWS:  # one stretch, as thinning would part the neighbours
        place = (series + (x - x.min()) / (2 * np.ptp(x)))[rows]
        rows = rows[place <= np.partition(place, _MOST_ROWS)[_MOST_ROWS]]
    rows = np.random.default_rng(0).permutation(rows)
    rows = rows[np.lexsort((x[rows], series[rows]))]
    firsts = []
    seconds = []
    for lag in range(1, _TIED_LAGS + 1):
        first = rows[:-lag]
        second = rows[lag:]
        is_pair = (series[first] == series[second]) & ((x[first] == x[second]) | (lag == 1))
        firsts.append(first[is_pair])
        seconds.append(second[is_pair])
    return Pairs(np.concatenate(firsts), np.concatenate(seconds), where)
