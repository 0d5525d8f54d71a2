"""The pictures of the report. Their margins are fixed, since a layout engine would take as long as the drawing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchcal.cryoem.imaging.fourier import RESOLVED
from torchcal.cryoem.maps import Map
from torchcal.cryoem.states.components import Components
from torchcal.cryoem.states.populations import Populations
from torchcal.cryoem.states.verdict import Verdict

Voxel = tuple[int, int, int]

_FREQUENCY = "frequency (1/Å)"
_TILE = 1.35  # inches


class Scale(NamedTuple):
    colour_map: str
    low: float
    high: float

    def painted(self, plane: np.ndarray) -> np.ndarray:
        """As RGBA, with the first row at the bottom."""
        return colormaps[self.colour_map]((plane[::-1] - self.low) / ((self.high - self.low) or 1), bytes=True)


def tests(verdict: Verdict, step: float) -> Figure:
    """`step` is the frequency of the first shell."""
    figure, (left, right) = _panels(2)
    frequency = step * np.arange(1, len(verdict.fsc))
    left.plot(frequency, verdict.fsc[1:], ".-")
    left.fill_between(frequency, -verdict.floor[1:], verdict.floor[1:], color="0.85", label="shuffled, 3 sd")
    left.set(title="Half-set FSC of the differences between states", xlabel=_FREQUENCY, ylim=(-0.5, 1))
    left.legend(loc="lower left")
    right.plot(frequency, verdict.variance_ratio[1:], ".-")
    right.axhline(1, color="0.5")
    right.set(title="Between-state variance over the permutation null", xlabel=_FREQUENCY, ylim=0)
    return figure


def densities(populations: Populations, points: np.ndarray, places: np.ndarray) -> Figure:
    """`points` and `places` are the coordinates of the particles and of the states."""
    dim = points.shape[1]
    figure, panels = _panels(dim + (dim > 1))
    for i, (axes, grid, density) in enumerate(zip(panels, populations.grid, populations.density, strict=False)):
        limits = _extent(grid, density, points[:, i], places[:, i])
        heights, edges = np.histogram(points[:, i], 60, limits, density=True)
        axes.stairs(heights, edges, fill=True, color="0.8", label="particles")
        axes.plot(grid, density, color="black", label="density")
        top = 1.35 * max(heights.max(), density.max())
        axes.set(xlabel=f"component {i}", xlim=limits, ylim=(0, top), yticks=[])
    panels[0].legend(loc="upper center", ncols=2, frameon=False)
    if populations.plane is None or populations.plane_density is None:
        _badges(panels[0], np.c_[places, np.full(len(places), 0.08 * panels[0].get_ylim()[1])])
        return figure
    plane = panels[-1]
    plane.pcolormesh(*populations.plane, populations.plane_density.T, cmap="Greys", shading="gouraud")
    plane.set(xlabel="component 0", ylabel="component 1", xlim=panels[0].get_xlim(), ylim=panels[1].get_xlim())
    _badges(plane, places[:, :2])
    return figure


def _extent(grid: np.ndarray, density: np.ndarray, points: np.ndarray, places: np.ndarray) -> tuple[float, float]:
    shown = np.r_[grid[density > 0.005 * density.max()], np.percentile(points, [0.5, 99.5]), places]
    margin = 0.1 * np.ptp(shown)
    return shown.min() - margin, shown.max() + margin


def _badges(axes: Axes, places: np.ndarray) -> None:
    for i, ((x, y), colour) in enumerate(zip(places, _state_colours(len(places)), strict=True)):
        badge = {"boxstyle": "circle", "facecolor": "white", "edgecolor": colour, "linewidth": 2}
        axes.text(x, y, str(i), ha="center", va="center", fontsize=8, bbox=badge)


def spectrum(components: Components, step: float) -> Figure:
    figure, (left, right) = _panels(2)
    count = len(components)
    others = len(components.spectrum) - count
    bars = range(count + others)
    left.bar(bars, components.spectrum, color=[f"C{i}" for i in range(count)] + ["0.7"] * others)
    left.set_xticks(bars, [str(i) for i in range(count)] + ["unused"] * others)
    left.set(title="Variance of the map", xlabel="component", ylabel="grey values²", xlim=(-1, max(len(bars), 3)))
    for i, fsc in enumerate(components.fsc):
        right.plot(step * np.arange(1, len(fsc)), fsc[1:], ".-", label=f"component {i}")
    right.axhline(RESOLVED, color="0.5", linestyle=":")
    right.set(title="Half-set FSC of each component", xlabel=_FREQUENCY, ylim=(-0.5, 1))
    right.legend(loc="lower left", ncols=2)
    return figure


def fits(maps: list[Map], consensus: Map, bandwidths: np.ndarray) -> Figure:
    figure, (left, right) = _panels(2)
    for state, widths, colour in zip(maps, bandwidths, _state_colours(len(maps)), strict=True):
        left.plot(state.frequency[1:], state.fsc[1:], color=colour)
        right.step(state.frequency, widths, where="mid", color=colour)
    left.plot(consensus.frequency[1:], consensus.fsc[1:], "--", color="black", label="consensus")
    left.axhline(RESOLVED, color="0.5", linestyle=":")
    left.set(title="Half-set FSC of each state", xlabel=_FREQUENCY)
    left.legend(loc="upper right")
    right.set(title="Window radius, in the coordinates", xlabel=_FREQUENCY, ylim=0)
    return figure


def nuisances(contrast: np.ndarray, junk: np.ndarray) -> Figure:
    figure, (left, right) = _panels(2)
    left.stairs(*np.histogram(contrast, 50), fill=True, color="0.6")
    left.set(title="Contrast", ylabel="particles")
    right.stairs(*np.histogram(junk, 50, (0, 1)), fill=True, color="0.6")
    right.set(title="Junk score")
    return figure


def motion(consensus: np.ndarray, components: Components, voxel: Voxel) -> Figure:
    hot = Scale("inferno", 0, components.variance.max())
    signed = _signed(np.abs(components.volumes).max())
    columns = {
        "consensus": _sections(consensus, voxel, _grey(consensus)),
        "variance": _sections(components.variance, voxel, hot),
        **{f"component {i}": _sections(volume, voxel, signed) for i, volume in enumerate(components.volumes)},
    }
    return _sheet(columns, _section_names(voxel))


def series(volumes: Sequence[np.ndarray], name: str, shown: range, voxel: Voxel) -> Figure:
    """Sections of the volumes that are `shown`, and one less the mean of them all."""
    mean = sum(volumes[1:], volumes[0]) / len(volumes)
    changes = np.stack([volume[voxel[0]] - mean[voxel[0]] for volume in volumes])
    grey = _grey(mean)
    signed = _signed(np.abs(changes).max())
    columns = {f"{name} {i}": [*_sections(volumes[i], voxel, grey), signed.painted(changes[i])] for i in shown}
    return _sheet(columns, [*_section_names(voxel), "less the mean"])


def _sections(volume: np.ndarray, voxel: Voxel, scale: Scale) -> list[np.ndarray]:
    return [scale.painted(volume.take(index, axis)) for axis, index in enumerate(voxel)]


def _section_names(voxel: Voxel) -> list[str]:
    return [f"{name} = {index}" for name, index in zip("zyx", voxel, strict=True)]


def _grey(volume: np.ndarray) -> Scale:
    return Scale("gray", volume.min(), volume.max())


def _signed(limit: float) -> Scale:
    return Scale("RdBu_r", -(limit or 1), limit or 1)


def _sheet(columns: dict[str, list[np.ndarray]], rows: list[str]) -> Figure:
    """The tiles as one image, on one pair of axes."""
    image = np.hstack([np.vstack(tiles) for tiles in columns.values()])
    margin = 0.35
    width, height = (margin + _TILE * len(tiles) for tiles in (columns, rows))
    figure = Figure((width, height))
    axes = figure.add_axes((margin / width, 0, 1 - margin / width, 1 - margin / height), frameon=False)
    axes.imshow(image, extent=(0, len(columns), len(rows), 0), interpolation="bilinear")
    axes.vlines(range(1, len(columns)), 0, len(rows), "white")
    axes.hlines(range(1, len(rows)), 0, len(columns), "white")
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows, rotation=90, va="center")
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    return figure


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    """In rows of up to three."""
    across = min(count, 3)
    down = -(-count // across)
    figure = Figure((11 if count > 1 else 7, 3.3 * down))
    grid = figure.add_gridspec(
        down, across, left=0.08, right=0.98, bottom=0.16 / down, top=1 - 0.1 / down, hspace=0.3, wspace=0.1 * across
    )
    return figure, [figure.add_subplot(grid[i]) for i in range(count)]


def _state_colours(count: int) -> np.ndarray:
    return colormaps["turbo"](np.linspace(0.08, 0.92, count))
