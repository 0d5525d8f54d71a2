"""Figures that check an error model or a sampler."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import stats

from torchcal.arrays import as_numpy
from torchcal.diagnostics import LEVELS, coverage_curve
from torchcal.plot.canvas import figure_of, flat, remark, spaced
from torchcal.problem import Problem
from torchcal.workflows import Calibration

_MOST_PANELS = 12
_MOST_POINTS = 1000  # along a side of a matrix


def coverage(draws: ArrayLike, y: ArrayLike, ax: Axes | None = None, label: str | None = None) -> Figure:
    """The share of points inside each central interval. Below the diagonal is overconfident.

    Args:
        draws: (n, points) or (chain, draw, points), from the predictive distribution.
        y: (points,): the data.
        ax: The axes to draw on. By default there is a new figure.
        label: For the legend.
    """
    ax = ax or Figure(figsize=(4.5, 4.5), layout="constrained").subplots()
    if not ax.lines:
        points = len(as_numpy(y))
        low, high = np.array(stats.binom(points, LEVELS).interval(0.95)) / points
        ax.fill_between(LEVELS, low, high, color="0.9", label="95% range for independent points")
        ax.plot([0, 1], [0, 1], color="0.5", linewidth=0.8)
    ax.plot(LEVELS, as_numpy(coverage_curve(draws, y)), label=label)
    ax.set(xlabel="nominal coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
    for text in ax.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return figure_of(ax)


def ranks(calibration: Calibration, axes: Sequence[Axes] | None = None) -> Figure:
    """Rank histograms over their 99% range. A ∪ means too narrow a posterior, a ∩ too wide, and a slope a bias.

    Args:
        calibration: What `simulation_based_calibration` returned.
        axes: One for each quantity. By default there is a new figure, of the first 12.
    """
    counts, shares = calibration.histograms()
    if axes is None:
        rows = math.ceil(min(len(counts), _MOST_PANELS) / 4)
        columns = min(len(counts), 4)
        figure = Figure(figsize=(2.6 * columns, 2.3 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(min(len(counts), _MOST_PANELS))]
    edges = np.cumsum([0, *shares])
    low, high = stats.binom(len(calibration.ranks), shares).interval(0.99)
    for ax, name, count in zip(flat(axes), calibration.quantities, counts, strict=False):
        ax.stairs(high, edges, baseline=low, fill=True, color="0.88")
        ax.stairs(count, edges, color="C0", linewidth=1.5)
        ax.set_xlabel(f"rank of {name}", parse_math=False)
    if len(flat(axes)) < len(counts):
        remark(flat(axes)[0], f"The first {len(flat(axes))} of {len(counts)} quantities")
    return figure_of(ax)


def covariance(
    problem: Problem, theta: ArrayLike, constraint: int = 0, ax: Axes | None = None, correlation: bool = True
) -> Figure:
    """The correlation or the covariance of a constraint's active points, or of 1,000 of them.

    Args:
        problem: A `tc.Problem`.
        theta: One θ, (ndim,), in the order of `problem.names`.
        constraint: Its number in the problem.
        ax: The axes to draw on. By default there is a new figure.
        correlation: False for the covariance.
    """
    ax = ax or Figure(figsize=(5.5, 4.5), layout="constrained").subplots()
    whole = problem.constraints[constraint]
    active = np.flatnonzero(whole.active)
    if len(active) > _MOST_POINTS:
        is_shown = np.isin(np.arange(len(whole)), active[spaced(len(active), _MOST_POINTS)])
        part = problem.with_constraints([replace(whole, masks=tuple(whole.split(is_shown)), given=None)])
        matrix = as_numpy(part.covariance(as_numpy(problem.by_name(theta))[problem.columns(part.params)]))
        remark(ax, f"{_MOST_POINTS:,} of {len(active):,} points")
    else:
        matrix = as_numpy(problem.covariance(theta, constraint))
    if correlation:
        matrix = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
    end = len(active) - 0.5
    largest = np.abs(matrix).max()
    image = ax.imshow(matrix, cmap="RdBu_r", extent=(-0.5, end, end, -0.5), vmin=-largest, vmax=largest)
    ax.figure.colorbar(image, ax=ax, label="correlation" if correlation else "covariance")
    ax.set(xlabel="point", ylabel="point")
    return figure_of(ax)
