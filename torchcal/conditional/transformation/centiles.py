"""The centile plot of a transformation model."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from torchcal.arrays import Numbers, as_numpy
from torchcal.errors import InputError
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Frame, Table

_POINTS = 200
_MOST_ROWS = 5000


def figure(
    quantile: Callable[[Frame, ArrayLike], Numbers], formula: Formula, table: Table, x: str | None, levels: ArrayLike
) -> Figure:
    kinds = {
        v.column: v.categorical or table.is_categorical(v.column)
        for term in formula.terms
        for v in (*term.variables, term.by)
        if v and (term.kind != "random" or v is term.by)  # with no group, the centiles are the population's
    } | dict.fromkeys(formula.offsets, False)
    numeric = [name for name, categorical in kinds.items() if not categorical]
    x = next(iter(numeric), None) if x is None else x
    if x is None or x not in numeric:
        raise InputError(f"Centiles are drawn along a numeric covariate. This model has {numeric}, and x is {x!r}.")
    along = as_numpy(table.numbers(x))
    y = as_numpy(table.numbers(formula.response))
    grid = {
        name: np.repeat(table.column(name).mode().iloc[0] if categorical else table.column(name).median(), _POINTS)
        for name, categorical in kinds.items()
    } | {x: np.linspace(along.min(), along.max(), _POINTS)}
    levels = np.atleast_1d(as_numpy(levels))
    result = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = result.subplots()
    shown = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    axes.scatter(along[shown], y[shown], s=6, color="0.7", linewidths=0, rasterized=True)
    for level, curve in zip(levels, as_numpy(quantile(grid, levels)), strict=True):
        axes.plot(grid[x], curve, color="C0", linewidth=2 if level == 0.5 else 1)
        axes.annotate(f" {100 * level:g}%", (grid[x][-1], curve[-1]), va="center", fontsize="x-small")
    axes.margins(x=0.06)
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(formula.response, parse_math=False)
    return result
