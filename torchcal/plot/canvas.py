"""The figures and axes that the plots draw on."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.figure)


def spaced(count: int, most: int) -> np.ndarray:
    """Indices below `count`: all of them, or `most` that are evenly spaced."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def remark(ax: Axes, text: str) -> None:
    """Says what was left out, and leaves the title to the user."""
    ax.annotate(text, (1, 1), (0, 2), "axes fraction", "offset points", ha="right", va="bottom", fontsize="x-small")


def flat(axes: Axes | Sequence[Axes] | np.ndarray) -> list[Axes]:
    """Whatever `subplots` returned, as a list."""
    return list(np.array(axes, dtype=object).ravel())
