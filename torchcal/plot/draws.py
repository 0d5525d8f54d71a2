"""Figures of the draws themselves."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from torchcal.errors import InputError
from torchcal.inference import Posterior
from torchcal.plot.canvas import figure_of, flat, remark, spaced

_USUAL_PARAMETERS = 12
_MOST_PARAMETERS = 20  # even if more are asked for
_MOST_CHAINS = 8
_MOST_POINTS = 5000


def corner(
    posterior: Posterior,
    names: Sequence[str] | None = None,
    figure: Figure | None = None,
    *,
    truths: Mapping[str, float] | None = None,
) -> Figure:
    """Histograms and pairwise scatter. Divergences are red.

    Args:
        posterior: What `tc.sample` returned.
        names: The columns to show, by default the first 12, and at most 20.
        figure: The figure to draw on, by default a new one.
        truths: Values to mark with lines, by the name of their column.
    """
    asked = _asked(posterior, names)
    truths = {} if truths is None else truths
    if not isinstance(truths, Mapping) or not set(truths) <= set(posterior.names):
        raise InputError(f"truths is a dict of values by the name of their column, such as {posterior.names[0]!r}.")
    shown = asked[: _MOST_PARAMETERS if names else _USUAL_PARAMETERS]
    columns = [posterior[name] for name in shown]
    n = len(shown)
    thinned = spaced(len(columns[0]), _MOST_POINTS)
    diverging = np.flatnonzero(posterior.diverging)
    diverging = diverging[spaced(len(diverging), _MOST_POINTS)]
    size = 1.5 + 1.35 * max(n, 2)
    figure = figure or Figure(figsize=(size, size))
    margin = 1 / size
    grid = figure.add_gridspec(
        n, n, left=margin, bottom=margin, right=1 - margin / 3, top=1 - margin / 2, wspace=0.08, hspace=0.08
    )
    limits = [_limits(values, truths.get(name)) for name, values in zip(shown, columns, strict=True)]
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
            if shown[row] in truths:
                axes.axhline(truths[shown[row]], color="black", linewidth=0.8)
        if shown[column] in truths:
            axes.axvline(truths[shown[column]], color="black", linewidth=0.8)
        axes.set_xlim(*limits[column])
        axes.xaxis.set_major_locator(MaxNLocator(3, prune="upper"))
        axes.tick_params(labelsize=8, labelbottom=row == n - 1, labelleft=column == 0)
        if row == n - 1:
            axes.tick_params("x", labelrotation=30)
            axes.set_xlabel(shown[column], parse_math=False)
        if column == 0 and row:
            axes.set_ylabel(shown[row], parse_math=False)
    notes = [] if posterior.converged else ["NOT CONVERGED"]
    if n < len(asked):
        notes.append(f"The first {n} of {len(asked)} parameters")
    if len(thinned) < len(columns[0]) and n > 1:
        remark(figure.axes[0], f"dots: {len(thinned):,} of {len(columns[0]):,} draws")
    figure.suptitle(". ".join(notes))
    return figure


def _limits(draws: np.ndarray, truth: float | None) -> tuple[float, float] | tuple[None, None]:
    values = draws if truth is None else np.append(draws, truth)
    margin = 0.03 * np.ptp(values)
    return (values.min() - margin, values.max() + margin) if margin else (None, None)


def trace(posterior: Posterior, names: Sequence[str] | None = None, axes: Sequence[Axes] | None = None) -> Figure:
    """The first eight chains of each column.

    Args:
        posterior: What `tc.sample` returned.
        names: The columns to show, by default the first 12, and without `axes` at most 20.
        axes: One for each column. By default there is a new figure.
    """
    asked = _asked(posterior, names)
    shown = asked if names else asked[:_USUAL_PARAMETERS]
    if axes is None:
        shown = shown[:_MOST_PARAMETERS]
        axes = Figure(figsize=(8, 0.8 + 1.2 * len(shown)), layout="constrained").subplots(len(shown), sharex=True)
    for ax, name in zip(flat(axes), shown, strict=True):
        ax.plot(posterior[name].reshape(len(posterior.chains), -1)[:_MOST_CHAINS].T, linewidth=0.5)
        ax.set_ylabel(name, parse_math=False)
    ax.set_xlabel("draw")
    counts = {"parameters": (len(shown), len(asked)), "chains": (_MOST_CHAINS, len(posterior.chains))}
    if notes := [f"{some} of {all_} {name}" for name, (some, all_) in counts.items() if some < all_]:
        remark(flat(axes)[0], "The first " + " and ".join(notes))
    return figure_of(ax)


def _asked(posterior: Posterior, names: Sequence[str] | None) -> list[str]:
    """The columns asked for, by default all. The name of a parameter with a shape stands for all its elements."""
    if not isinstance(posterior, Posterior):
        raise InputError(f"Expected the Posterior that tc.sample returns, not {type(posterior).__name__}.")
    if not names:
        return posterior.names
    columns = posterior.names
    shown = []
    for name in [names] if isinstance(names, str) else names:
        if not (found := [column for column in columns if column == name or column.startswith(f"{name}[")]):
            raise InputError(f"{name!r} is not one of the names {list(posterior.shapes)}.")
        shown += found
    return shown
