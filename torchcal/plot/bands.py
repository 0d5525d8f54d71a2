"""Data beside the posterior predictive."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import ndtr
from torch import Tensor

from torchcal import transforms
from torchcal.arrays import Array, as_numpy
from torchcal.declarations import Comparison
from torchcal.errors import InputError
from torchcal.parameters.results import BestFit, Samples
from torchcal.plot.canvas import figure_of, remark, spaced
from torchcal.predictive import predictive_band, predictive_draws
from torchcal.predictive.draws import draws_of
from torchcal.problem import Problem
from torchcal.verdict import Judged

_DRAWS = 2000
_FEWEST_DRAWS = 400
_MOST_ENTRIES = 4 * 10**7  # draws times points
_ENTRIES_AT_ONCE = 10**6
_MOST_POINTS = 2000  # in a panel
_MOST_PANELS = 12
_MOST_SERIES = 12  # more points than this at one x are a group, and not one from each of several curves
_LEVELS = 100 * ndtr(np.arange(-2, 3))  # the percentiles of -2 to 2 standard deviations


class _Panel(NamedTuple):
    comparison: Comparison
    points: np.ndarray  # those of its points that are shown
    bands: np.ndarray  # (levels, points)
    active: np.ndarray  # (points,)


def fit(problem: Problem, samples: Samples | BestFit, figure: Figure | None = None) -> Figure:
    """For each comparison: the data, the 68% and 95% predictive bands, and the residuals in units of the band.

    Masked points are predicted given the fitted ones. At most 12 comparisons are shown, and 2,000 points of each.

    Args:
        problem: A `tc.Problem`.
        samples: A posterior, draws, a mode or one θ.
        figure: The figure to draw on, by default a new one.
    """
    if not isinstance(problem, Problem):
        raise InputError(f"plot.fit takes a Problem and then its posterior, not a {type(problem).__name__} first.")
    notes = ["NOT CONVERGED"] if isinstance(samples, Judged) and not samples.converged else []
    theta = samples.theta if isinstance(samples, BestFit) else samples
    draws = as_numpy(draws_of(problem, theta)).reshape(-1, problem.ndim)
    panels = _panels(problem, draws)
    total = sum(len(c.comparisons) for c in problem.constraints)
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = figure or Figure(figsize=(3 + 5 * columns, 1 + 4.5 * rows), layout="constrained")
    for cell, panel in zip(figure.add_gridspec(rows, columns), panels, strict=False):  # type: ignore[call-overload]
        top, bottom = cell.subgridspec(2, 1, height_ratios=(3, 1)).subplots(sharex=True)
        _draw(top, bottom, panel)
    figure.axes[0].legend(frameon=False)
    if total > len(panels):
        notes.append(f"The first {len(panels)} of {total} comparisons")
    if notes:
        figure.suptitle(". ".join(notes))
    return figure


def band(
    x: ArrayLike,
    draws: Array | Iterable[ArrayLike],
    ax: Axes | None = None,
    color: str = "C0",
    label: str = "predictive",
) -> Figure:
    """The median and the 68% and 95% bands of draws.

    Args:
        x: (points,)
        draws: (n, points) or (chain, draw, points)
        ax: The axes to draw on. By default there is a new figure.
        color, label: As in matplotlib.
    """
    x = as_numpy(x)
    rows = [as_numpy(row) for row in ([draws] if isinstance(draws, Tensor | np.ndarray) else draws)]
    if x.ndim != 1 or x.shape != rows[0].shape[-1:]:
        raise InputError(
            f"x has shape {x.shape}, but each draw has shape {rows[0].shape[-1:]}. "
            "Under a mask, the draws are at x[constraint.active]."
        )
    ax = ax or Figure(layout="constrained").subplots()
    shown = np.argsort(x)[spaced(len(x), _MOST_POINTS)]
    bands = predictive_band([row[..., shown].reshape(-1, len(shown)) for row in rows], _LEVELS.tolist())
    _shade(ax, x[shown], as_numpy(bands), color, label)
    if len(shown) < len(x):
        remark(ax, f"{len(shown):,} of {len(x):,} points")
    return figure_of(ax)


def _shade(ax: Axes, x: np.ndarray, bands: np.ndarray, color: str, label: str | None) -> None:
    order = np.argsort(x)
    for width, share in ((2, "95%"), (1, "68%")):
        low, high = bands[[2 - width, 2 + width]][:, order]
        entry = None if label is None else f"{share} {label}"
        ax.fill_between(x[order], low, high, color=color, alpha=0.4 / width, linewidth=0, label=entry)
    ax.plot(x[order], bands[2, order], color=color, linewidth=1.2)


def _series(x: np.ndarray, bands: np.ndarray) -> list[np.ndarray]:
    """The points of each curve. Where one x has different predictions, its k-th occurrence is on the k-th curve."""
    order = np.argsort(x, kind="stable")
    is_repeat = np.diff(x[order]) == 0
    half_width = (bands[3] - bands[1]) / 2
    differs = np.abs(np.diff(bands[2, order])) > half_width[order[1:]]
    occurrence = np.arange(len(x)) - np.searchsorted(x[order], x[order])
    if not (is_repeat & differs).any() or occurrence.max() >= _MOST_SERIES:
        return [order]
    return [order[occurrence == k] for k in range(occurrence.max() + 1)]


def _panels(problem: Problem, draws: np.ndarray) -> list[_Panel]:
    counts = np.cumsum([len(constraint.comparisons) for constraint in problem.constraints])
    shown = problem.constraints[: np.searchsorted(counts, _MOST_PANELS) + 1]
    if len(shown) < len(problem.constraints):  # constraints are independent, so the others need not be evaluated
        part = problem.with_constraints(shown)
        return _panels(part, draws[:, problem.columns(part.params)])
    count = np.clip(_MOST_ENTRIES // sum(map(len, shown)), _FEWEST_DRAWS, _DRAWS)
    draws = draws[np.linspace(0, len(draws) - 1, count, dtype=int)]
    panels: list[_Panel] = []
    for number, constraint in enumerate(shown):
        comparisons = list(constraint.comparisons)[: _MOST_PANELS - len(panels)]
        points = [spaced(len(comparison), _MOST_POINTS) for comparison in comparisons]
        places = [whole[own] for whole, own in zip(constraint.split(np.arange(len(constraint))), points, strict=False)]
        bands = _bands(problem, draws, number, np.concatenate(places))
        for comparison, own, place in zip(comparisons, points, places, strict=True):
            panels.append(_Panel(comparison, own, bands[:, place], constraint.active[place]))
    return panels


def _bands(problem: Problem, samples: np.ndarray, number: int, wanted: np.ndarray) -> np.ndarray:
    """Percentiles at all of a constraint's points. They are NaN where there are none, and at points not `wanted`."""
    constraints = list(problem.constraints)
    constraint = constraints[number]
    bands = np.full((len(_LEVELS), len(constraint)), np.nan)
    sources = [problem]
    constraints[number] = constraint.complement().masked(constraint.split(as_numpy(constraint.y.isfinite())))
    if constraints[number].active.any():
        with suppress(InputError):  # points may have been masked because they have no errors to predict with
            sources.append(problem.with_constraints(constraints))
    rng = np.random.default_rng(0)
    parts = np.array_split(samples, min(len(samples), 1 + len(samples) * len(constraint) // _ENTRIES_AT_ONCE))
    for source in sources:
        active = np.flatnonzero(source.constraints[number].active)
        if (is_wanted := np.isin(active, wanted)).any():
            drawn = (as_numpy(predictive_draws(source, part, number, seed=rng)) for part in parts)
            draws = np.vstack([rows[:, is_wanted] for rows in drawn])
            percentile = np.nanpercentile if np.isnan(draws).any() else np.percentile  # which is much faster
            bands[:, active[is_wanted]] = percentile(draws, _LEVELS, axis=0)
    return bands


def _draw(top: Axes, bottom: Axes, panel: _Panel) -> None:
    comparison, shown, bands, active = panel
    data = comparison.data
    space = comparison.space
    axes = comparison.model.axes
    x = comparison.read("x")
    has_axis = isinstance(x, Tensor) and x.ndim == 1
    x = as_numpy(x)[shown] * axes.x_factor if has_axis else shown
    y = as_numpy(comparison.y)[shown]
    y_err = as_numpy(comparison.y_err)[shown]
    y_label = f"{space}({axes.y_label})"
    half_width = (bands[3] - bands[1]) / 2  # of counts, it can be zero
    residual = (y - bands[2]) / np.where(half_width > 0, half_width, np.nan)
    if space.inverse_fn is not None:
        y = as_numpy(data.y)[shown]
        y_err = as_numpy(data.y_err)[shown]
        y_label = axes.y_label
        bands = as_numpy(space.inverse(bands))
        if (axes.log_y and (y > 0).all()) or space is transforms.log:
            top.set_yscale("log")

    for number, series in enumerate(_series(x, bands)):
        _shade(top, x[series], bands[:, series], "C0", None if number else "predictive")
    for width in (2, 1):
        bottom.axhspan(-width, width, color="C0", alpha=0.4 / width, linewidth=0)
    for points, colour, name in ((active, "black", "fitted"), (~active, "C3", "not fitted")):
        if points.any():
            errors = np.nan_to_num(y_err[points]) if y_err[points].any() else None
            top.errorbar(x[points], y[points], errors, fmt="o", ms=2.5, elinewidth=0.8, color=colour, label=name)
            bottom.plot(x[points], residual[points], "o", markersize=2.5, color=colour)
    if len(shown) < len(data):
        remark(top, f"{len(shown):,} of {len(data):,} points")
    top.set_title(data.meta.get("title", data.label), parse_math=False)
    top.set_ylabel(data.meta.get("y_label", y_label), parse_math=False)
    bottom.set_xlabel(data.meta.get("x_label", axes.x_label) if has_axis else "point", parse_math=False)
    bottom.set_ylabel("residual (σ)")
