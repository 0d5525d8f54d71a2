"""Effect plots. This module imports matplotlib, and is loaded only to draw."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import ceil

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.penalised.fit import Fit

_MOST_CURVES = 6
_MOST_LABELS = 20
_MOST_POINTS = 300
_MOST_RESIDUALS = 5000

OnGrid = Callable[[dict[str, np.ndarray], int], tuple[np.ndarray, np.ndarray]]


def figure(fit: Fit, matrix: ModelMatrix, quantile: float) -> Figure:
    """A 95% interval reaches `quantile` standard errors to each side."""
    shown = [(b, span.start) for b, span in matrix.placed() if not b.is_intercept]
    if not shown:
        raise InputError("The model has only an intercept, so there is nothing to plot.")
    with _panels(len(shown)) as (result, panels):
        for axes, (effect, start) in zip(panels, shown, strict=True):
            axes.set(title=effect.label)
            if len(effect.extents) == 1:
                _curves(axes, effect, _on_grid(effect, start, fit), quantile)
            elif effect.extents:
                _surface(axes, effect, _on_grid(effect, start, fit))
            else:
                _coefficients(axes, effect, fit, start, quantile)
    return result


def check_figure(residuals: np.ndarray, against: dict[str, np.ndarray]) -> Figure:
    kept = np.flatnonzero(np.isfinite(residuals))
    shown = kept[:: 1 + len(kept) // _MOST_RESIDUALS]
    with _panels(1 + len(against)) as (result, (axes, *others)):
        axes.set(xlabel="normal quantile", ylabel="quantile residual")
        ranks = np.arange(1, len(shown) + 1)
        order_statistics = stats.beta(ranks, ranks[::-1])
        expected, low, high = (stats.norm.ppf(order_statistics.ppf(p)) for p in (0.5, 0.025, 0.975))
        axes.fill_between(expected, low, high, color="grey", alpha=0.3, lw=0)
        axes.plot(expected, np.sort(residuals[shown]), ".", ms=3)
        for axes, (name, x) in zip(others, against.items(), strict=True):
            axes.set(xlabel=name, ylabel="quantile residual")
            axes.plot(x[shown], residuals[shown], ".", ms=3, alpha=0.5)
            runs = np.array_split(kept[np.argsort(x[kept])], np.clip(len(kept) // 20, 1, 30))
            axes.plot([x[run].mean() for run in runs], [residuals[run].mean() for run in runs], color="black")
            axes.axhline(0, color="grey", lw=0.7)
    return result


@contextmanager
def _panels(count: int) -> Iterator[tuple[Figure, list[Axes]]]:
    columns = min(count, 3)
    rows = ceil(count / columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a column's name is text
        result = Figure(figsize=(4.5 * columns, 3.6 * rows), layout="constrained")
        yield result, [result.add_subplot(rows, columns, i + 1) for i in range(count)]


def _on_grid(effect: Basis, start: int, fit: Fit) -> OnGrid:
    """The effect and its standard error on a grid, at one level, with other columns at their middle or at 1."""

    def estimate(grid: dict[str, np.ndarray], level: int) -> tuple[np.ndarray, np.ndarray]:
        fixed: dict[str, float | str] = {column: sum(ends) / 2 for column, ends in effect.extents.items()}
        fixed |= dict.fromkeys(effect.multipliers, 1.0) | effect.levels_at(level)
        rows = len(next(iter(grid.values())))
        table = Table({column: np.full(rows, value) for column, value in fixed.items()} | grid)
        values, columns = effect.rows(table)
        value = (as_numpy(values) * fit.coef[start + as_numpy(columns)]).sum(1)
        return value, np.sqrt(as_numpy(fit.unconditional.of_rows(values, start + columns)))

    return estimate


def _curves(axes: Axes, effect: Basis, estimate: OnGrid, quantile: float) -> None:
    ((column, ends),) = effect.extents.items()
    x = np.linspace(*ends, 200)
    lines = []
    for level in range(min(effect.levels, _MOST_CURVES)):
        value, error = estimate({column: x}, level)
        lines += axes.plot(x, value)
        half = quantile * error
        axes.fill_between(x, value - half, value + half, color=lines[-1].get_color(), alpha=0.2, lw=0)
    axes.set(xlabel=column, ylabel="effect, with 95% interval")
    if effect.groupings:
        title = f"first {len(lines)} of {effect.levels}" if effect.levels > len(lines) else None
        axes.legend(lines, map(effect.level_name, range(len(lines))), title=title, fontsize="small")


def _surface(axes: Axes, effect: Basis, estimate: OnGrid) -> None:
    first, second, *others = effect.extents
    x, y = np.meshgrid(*(np.linspace(*effect.extents[column], 50) for column in (first, second)))
    value, _ = estimate({first: x.ravel(), second: y.ravel()}, 0)
    held = [f"{column} = {sum(effect.extents[column]) / 2:.3g}" for column in others]
    held += [f"{column} = {level}" for column, level in effect.levels_at(0).items()]
    filled = axes.contourf(x, y, value.reshape(x.shape), levels=12)
    axes.figure.colorbar(filled, ax=axes, label=", ".join(["effect", *held]))
    axes.set(xlabel=first, ylabel=second)


def _coefficients(axes: Axes, effect: Basis, fit: Fit, start: int, quantile: float) -> None:
    """A fixed factor's levels keep their own order, from the top, as they may be years or doses. Others are ranked."""
    is_labelled = effect.size <= _MOST_LABELS
    if is_labelled and effect.kind == "linear":
        order = np.arange(effect.size)[::-1]
    else:
        order = np.argsort(fit.coef[start : start + effect.size])
    ranks = np.linspace(0, effect.size - 1, min(effect.size, _MOST_POINTS)).round().astype(int)
    chosen = start + order[ranks]
    error = np.sqrt(fit.unconditional.diagonal()[chosen])
    axes.errorbar(fit.coef[chosen], ranks, xerr=quantile * error, fmt=".", elinewidth=0.7)
    axes.axvline(0, color="grey", lw=0.7)
    axes.set(xlabel="coefficient, with 95% interval")
    if is_labelled:
        axes.set_yticks(ranks, [effect.level_name(i) for i in order], parse_math=False)
    else:
        axes.set(ylabel="rank")
