"""Finds smooths whose basis is too small for what is left in the residuals."""

import math

import numpy as np
from scipy.special import chdtrc

from torchcal.arrays import as_numpy
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table

_LEVEL = 1e-4  # strict, since a test that fires fails the verdict
_BINS_A_FUNCTION = 4  # so that they see what the basis cannot
_ROWS_A_BIN = 5  # the least, on average, for the statistic to be χ²


def small_bases(
    matrix: ModelMatrix,
    table: Table,
    pulls: np.ndarray,
    weights: np.ndarray,
    harmless: float,
    groups: np.ndarray | None = None,
) -> list[str]:
    """`pulls` are the weighted residuals. They should add up to about zero in bins that are finer than the knots.

    A pattern that explains only a `harmless` share of their variance is let pass, however many rows show it.
    Rows that have the same number in `groups` are related, and what they share is no evidence of a pattern.
    """
    seen = weights > 0
    group = (np.arange(len(seen)) if groups is None else groups)[seen]
    messages = []
    for basis in matrix.bases:
        if basis.kind != "smooth":
            continue
        cell = as_numpy(basis.rows(table)[1])[seen, 0] // basis.width  # each row's level
        most = (seen.sum() / _ROWS_A_BIN / basis.levels) ** (1 / len(basis.extents))
        bins = max(1, int(min(_BINS_A_FUNCTION * (basis.width + 1) ** (1 / len(basis.extents)), most)))
        for column in basis.extents:
            x = as_numpy(table.constant(column))[seen]
            cell = cell * bins + np.searchsorted(np.quantile(x, np.arange(1, bins) / bins), x)
        multiplier = math.prod(as_numpy(table.constant(name)) for name in basis.multipliers)
        if (share := _share_between(cell, group, (pulls * multiplier)[seen])) > harmless:
            messages.append(
                f"The basis of {basis.label} is too small: {share:.1%} of the residuals' variance follows its "
                "covariates. Raise its k=."
            )
    return messages


def _share_between(cell: np.ndarray, group: np.ndarray, pulls: np.ndarray) -> float:
    """Of their variance that lies between the cells, beyond chance. It is 0 unless a robust χ² test fires."""
    _, first, part = np.unique(cell * (group.max() + 1) + group, return_index=True, return_inverse=True)
    squares = np.bincount(cell[first], np.bincount(part, pulls) ** 2)  # a group's rows in a cell count as one
    used = squares > 0
    statistic = (np.bincount(cell, pulls)[used] ** 2 / squares[used]).sum()
    return float((statistic - used.sum()) / len(cell)) if chdtrc(used.sum(), statistic) < _LEVEL else 0.0
