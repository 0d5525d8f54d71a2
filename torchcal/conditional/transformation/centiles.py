"""The centile plot of a transformation model."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from torchcal.arrays import Numbers, as_numpy
from torchcal.errors import InputError
from torchcal.formula.expressions import columns_in
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Frame, Table

_POINTS = 200
_MOST_ROWS = 5000


def figure(
    quantile: Callable[[Frame, ArrayLike], Numbers], formula: Formula, table: Table, x: str | None, levels: ArrayLike
) -> Figure:
    is_factor = _columns(formula, table)
    numeric = [name for name in is_factor if not is_factor[name]]
    x = next(iter(numeric), None) if x is None else x
    if x is None or x not in numeric:
        raise InputError(f"Centiles are drawn along a numeric covariate. This model has {numeric}, and x is {x!r}.")
    along = as_numpy(table.numbers(x))
    y = as_numpy(table.numbers(formula.response))
    others = {
        name: table.column(name).mode().iloc[0] if is_factor[name] else float(np.median(table.constant(name)))
        for name in is_factor
        if name != x
    }
    grid = {name: np.repeat(value, _POINTS) for name, value in others.items()}
    grid[x] = np.linspace(along.min(), along.max(), _POINTS)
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
    if others:
        held = (f"{name} = {value}" if is_factor[name] else f"{name} = {value:.4g}" for name, value in others.items())
        axes.set_title(f"Centiles at {', '.join(held)}", parse_math=False, fontsize="medium", wrap=True)
    return result


def _columns(formula: Formula, table: Table) -> dict[str, bool]:
    """Those that the terms read, and whether each is a factor. age and log(age) must move together."""
    variables = [
        variable
        for term in formula.terms
        for variable in (*term.variables, term.by)
        if variable and (term.kind != "random" or variable is term.by)  # with no group, they are the population's
    ]
    declared = {variable.column for variable in variables if variable.categorical}
    names = [*(variable.column for variable in variables), *formula.offsets]
    columns = (column for name in names for column in ([name] if name in table.names else columns_in(name)))
    return {column: column in declared or table.is_categorical(column) for column in columns}
