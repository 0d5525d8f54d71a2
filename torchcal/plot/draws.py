"""Figures of the draws themselves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchcal.errors import InputError
from torchcal.inference import Posterior
from torchcal.plot.canvas import figure_of, flat

_MOST_PARAMETERS = 12
_MOST_POINTS = 5000


def corner(posterior: Posterior, names: Sequence[str] | None = None, figure: Figure | None = None) -> Figure:
    """Histograms and pairwise scatter. Divergences are red.

    Args:
        posterior: What `tc.sample` returned.
        names: The columns to show, by default the first 12.
        figure: The figure to draw on, by default a new one.
    """
    shown = _shown(posterior, names)
    columns = [posterior[name] for name in shown]
    n = len(shown)
    thinned = slice(None, None, 1 + len(columns[0]) // _MOST_POINTS)
    diverging = posterior.diverging.ravel()
    size = 1.5 + 1.35 * max(n, 2)
    figure = figure or Figure(figsize=(size, size))
    margin = 1 / size
    grid = figure.add_gridspec(
        n, n, left=margin, bottom=margin, right=1 - margin / 3, top=1 - margin / 2, wspace=0.08, hspace=0.08
    )
    limits = [(c.min() - 0.03 * np.ptp(c), c.max() + 0.03 * np.ptp(c)) if np.ptp(c) else (None, None) for c in columns]
    for row, column in np.argwhere(np.tri(n)).tolist():
        axes = figure.add_subplot(grid[row, column])
        x = columns[column]
        y = columns[row]
        if row == column:
            axes.hist(x, bins=40, color="C0")
            axes.set_yticks([])
        else:
            axes.plot(x[thinned], y[thinned], ".", markersize=2, markeredgewidth=0, alpha=0.3, color="C0")
            axes.plot(x[diverging], y[diverging], ".", markersize=2, color="C3")
            axes.set_ylim(*limits[row])
            axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.set_xlim(*limits[column])
        axes.xaxis.set_major_locator(MaxNLocator(3, prune="upper"))
        axes.tick_params(labelsize=8, labelbottom=row == n - 1, labelleft=column == 0)
        if row == n - 1:
            axes.tick_params("x", labelrotation=30)
            axes.set_xlabel(shown[column], parse_math=False)
        if column == 0 and row:
            axes.set_ylabel(shown[row], parse_math=False)
    notes = [] if posterior.converged else ["NOT CONVERGED"]
    if names is None and n < len(posterior.names):
        notes.append(f"The first {n} of {len(posterior.names)} parameters")
    figure.suptitle(". ".join(notes))
    return figure


def trace(posterior: Posterior, names: Sequence[str] | None = None, axes: Sequence[Axes] | None = None) -> Figure:
    """The first eight chains of each column.

    Args:
        posterior: What `tc.sample` returned.
        names: The columns to show, by default the first 12.
        axes: One for each column. By default there is a new figure.
    """
    shown = _shown(posterior, names)
    if axes is None:
        axes = Figure(figsize=(8, 0.8 + 1.2 * len(shown)), layout="constrained").subplots(len(shown), sharex=True)
    for ax, name in zip(flat(axes), shown, strict=True):
        ax.plot(posterior[name].reshape(len(posterior.chains), -1)[:8].T, linewidth=0.5)
        ax.set_ylabel(name, parse_math=False)
    ax.set_xlabel("draw")
    return figure_of(ax)


def _shown(posterior: Posterior, names: Sequence[str] | None) -> list[str]:
    """The columns to draw. The name of a parameter with a shape stands for all its elements."""
    if not isinstance(posterior, Posterior):
        raise InputError(f"Expected the Posterior that tc.sample returns, not {type(posterior).__name__}.")
    if not names:
        return posterior.names[:_MOST_PARAMETERS]
    shown = []
    for name in [names] if isinstance(names, str) else names:
        if not (found := [column for column in posterior.names if column == name or column.startswith(f"{name}[")]):
            raise InputError(f"{name!r} is not one of the names {list(posterior.shapes)}.")
        shown += found
    return shown
