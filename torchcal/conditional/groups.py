"""The variance between groups, for rows whose own group's effect is not known."""

from collections.abc import Collection

import numpy as np
from torch import Tensor

from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table

Terms = str | Collection[str]  # the labels that `exclude` takes


def between_groups(matrix: ModelMatrix, table: Table, mean_squares: Tensor, exclude: Collection[str]) -> Tensor:
    """(..., rows): that of X coef. To exclude a random term is to ask about the population, as for a new group.

    `mean_squares` are those of the matrix's coefficients, and of any others after them.
    """
    variance = matrix.new_level_variance(table, mean_squares, exclude)
    excluded = [basis for basis in matrix.bases if basis.label in exclude]
    if not (unknown := {grouping.column for basis in excluded for grouping in basis.groupings if grouping.random}):
        return variance
    for column in unknown:
        table = table.replaced(column, np.full(table.rows, None))
    others = [basis.label for basis in matrix.bases if basis.label not in exclude]
    return variance + matrix.new_level_variance(table, mean_squares, others)
