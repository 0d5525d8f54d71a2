"""The picture of a fitted curve."""

from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure

from torchcal import plot
from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.inference import Posterior
from torchcal.plot.canvas import remark, spaced
from torchcal.predictive import grid_draws
from torchcal.problem import Problem

_GRID = 300
_MOST_POINTS = 2000
_DRAWS = 1000


def draw(problem: Problem, posterior: Posterior, figure: Figure | None) -> Figure:
    (comparison,) = problem.constraints[0].comparisons
    data = comparison.data
    samples = posterior.samples[spaced(len(posterior.samples), _DRAWS)]
    if data.x.ndim > 1 or len(data) > _MOST_POINTS:
        return plot.fit(problem, posterior, figure)

    grid = data.x
    curves = as_numpy(grid_draws(problem, samples, grid, terms=[]))
    residuals = data.y - np.median(curves, axis=0)
    with suppress(InputError):  # a function may be tied to the data's own x
        fine = np.union1d(grid, np.linspace(grid.min(), grid.max(), _GRID))
        curves = as_numpy(grid_draws(problem, samples, fine, terms=[]))
        grid = fine
    sd = np.sqrt(as_numpy(problem.covariance(np.median(samples, axis=0))).diagonal())
    figure = figure or Figure(figsize=(7, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    plot.band(grid, curves, top, label="interval")
    top.errorbar(data.x, data.y, sd, fmt="o", markersize=3, elinewidth=0.8, color="black", label="data")
    top.legend(frameon=False)
    top.set_ylabel(data.meta.get("y_label", "y"), parse_math=False)
    bottom.axhspan(-2, 2, color="0.9", linewidth=0)
    bottom.axhline(0, color="0.5", linewidth=0.8)
    bottom.plot(data.x, residuals / sd, "o", markersize=3, color="black")
    bottom.set_xlabel(data.meta.get("x_label", "x"), parse_math=False)
    bottom.set_ylabel("residual (σ)")
    if not posterior.converged:
        remark(top, "NOT CONVERGED: see the summary")
    return figure
