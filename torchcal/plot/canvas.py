"""The figures and axes that the plots draw on."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def figure_of(ax: Axes) -> Figure:
    return cast(Figure, ax.figure)


def flat(axes: Axes | Sequence[Axes] | np.ndarray) -> list[Axes]:
    """Whatever `subplots` returned, as a list."""
    return list(np.array(axes, dtype=object).ravel())
