"""Effect plots. This module imports matplotlib, and is loaded only to draw."""

from collections.abc import Callable
from math import ceil

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.penalised.fit import Fit

_Z = 1.96
_MOST_CURVES = 6
_MOST_LABELS = 20
_MOST_POINTS = 300
Estimate = Callable[[dict[str, np.ndarray], int], tuple[np.ndarray, np.ndarray]]


def figure(fit: Fit, matrix: ModelMatrix) -> Figure:
    shown = [(b, span.start) for b, span in matrix.placed() if b.margins or b.multipliers or b.groupings]
    if not shown:
        raise InputError("The model has only an intercept, so there is nothing to plot.")
    columns = min(len(shown), 3)
    rows = ceil(len(shown) / columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a column's name is text
        result = Figure(figsize=(4.5 * columns, 3.6 * rows), layout="constrained")
        for i, (effect, start) in enumerate(shown):
            axes = result.add_subplot(rows, columns, i + 1, title=effect.label)
            if effect.margins:
                (_curves if len(effect.margins) == 1 else _surface)(axes, effect, _estimate(effect, start, fit))
            else:
                _coefficients(axes, effect, fit, start)
    return result


def _estimate(effect: Basis, start: int, fit: Fit) -> Estimate:
    """The effect and its standard error on a grid, at one level, with other columns at their middle or at 1."""

    def estimate(grid: dict[str, np.ndarray], level: int) -> tuple[np.ndarray, np.ndarray]:
        fixed: dict[str, float | str] = {margin.column: margin.low + margin.span / 2 for margin in effect.margins}
        fixed |= dict.fromkeys(effect.multipliers, 1.0) | {g.column: g.levels[level] for g in effect.groupings}
        rows = len(next(iter(grid.values())))
        table = Table({column: np.full(rows, value) for column, value in fixed.items()} | grid)
        values, columns = effect.rows(table)
        value = (as_numpy(values) * fit.coef[start + as_numpy(columns)]).sum(1)
        return value, np.sqrt(as_numpy(fit.unconditional.of_rows(values, start + columns)))

    return estimate


def _curves(axes: Axes, effect: Basis, estimate: Estimate) -> None:
    (margin,) = effect.margins
    x = margin.low + margin.span * np.linspace(0, 1, 200)
    lines = []
    for level in range(min(effect.levels, _MOST_CURVES)):
        value, error = estimate({margin.column: x}, level)
        lines += axes.plot(x, value)
        axes.fill_between(x, value - _Z * error, value + _Z * error, color=lines[-1].get_color(), alpha=0.2, lw=0)
    axes.set(xlabel=margin.column, ylabel="effect, with 95% band")
    if effect.groupings:
        title = f"first {len(lines)} of {effect.levels}" if effect.levels > len(lines) else None
        axes.legend(lines, map(effect.level_name, range(len(lines))), title=title, fontsize="small")


def _surface(axes: Axes, effect: Basis, estimate: Estimate) -> None:
    first, second, *others = effect.margins
    x, y = np.meshgrid(*(margin.low + margin.span * np.linspace(0, 1, 50) for margin in (first, second)))
    value, _ = estimate({first.column: x.ravel(), second.column: y.ravel()}, 0)
    held = [f"{m.column} = {m.low + m.span / 2:.3g}" for m in others]
    held += [f"{g.column} = {g.levels[0]}" for g in effect.groupings]
    filled = axes.contourf(x, y, value.reshape(x.shape), levels=12)
    axes.figure.colorbar(filled, ax=axes, label=", ".join(["effect", *held]))
    axes.set(xlabel=first.column, ylabel=second.column)


def _coefficients(axes: Axes, effect: Basis, fit: Fit, start: int) -> None:
    order = np.argsort(fit.coef[start : start + effect.size])
    ranks = np.linspace(0, effect.size - 1, min(effect.size, _MOST_POINTS)).round().astype(int)
    chosen = start + order[ranks]
    error = np.sqrt(fit.unconditional.diagonal()[chosen])
    axes.errorbar(fit.coef[chosen], ranks, xerr=_Z * error, fmt=".", elinewidth=0.7)
    axes.axvline(0, color="grey", lw=0.7)
    axes.set(xlabel="coefficient, with 95% interval")
    if effect.size <= _MOST_LABELS:
        axes.set_yticks(ranks, [effect.level_name(i) for i in order], parse_math=False)
    else:
        axes.set(ylabel="rank")
