"""The folds of cross-fitting."""

import numpy as np
import pandas as pd

from torchcal.errors import InputError
from torchcal.formula.table import Column, Table
from torchcal.seeds import Seed


def deal(table: Table, folds: int | Column, groups: Column | None, seed: Seed) -> np.ndarray:
    """Each row's fold, from 0. Whole groups are shuffled and dealt out in turn, unless the folds are given."""
    group = group_numbers(table, groups)
    count = int(group.max(initial=-1)) + 1
    if isinstance(folds, str) or np.ndim(folds):
        fold = _numbered(table, "folds", folds)
        if len(np.unique(group * table.rows + fold)) > count:
            raise InputError("A group lies in more than one fold. Keep each group whole, or give a number of folds.")
        if not fold.any():
            raise InputError("Cross-fitting needs two or more folds, and all rows are in one.")
        return fold
    if not isinstance(folds, int | np.integer) or not 2 <= folds <= count:
        raise InputError(f"folds is a whole number from 2 to the number of groups, {count}, not {folds}.")
    return (np.random.default_rng(seed).permutation(count) % folds)[group]


def group_numbers(table: Table, groups: Column | None) -> np.ndarray:
    """Each row's group, from 0. By default each row is one."""
    return np.arange(table.rows) if groups is None else _numbered(table, "groups", groups)


def _numbered(table: Table, name: str, labels: Column) -> np.ndarray:
    return pd.factorize(table.argument(name, labels).column(name))[0]
