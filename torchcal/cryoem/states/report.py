"""The states as one HTML page, with its pictures inside."""

import base64
import html
import io
from typing import Protocol

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.maps import Map
from torchcal.cryoem.states.verdict import Verdict

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; color: #222 }
img { max-width: 100% } td, th { padding: 0.1em 1em; text-align: right }
.good, .bad { padding: 0.6em 1em; border-left: 5px solid } .good { background: #e8f4ea } .bad { background: #fdecea }
"""
_IN_A_ROW = 8


class Reported(Protocol):
    """What the page shows of a `States`."""

    maps: list[Map]
    particles: Particles
    mode: str
    latent: np.ndarray
    targets: np.ndarray
    axes: np.ndarray
    labels: np.ndarray
    bandwidths: np.ndarray
    verdict: Verdict

    def cautions(self) -> list[str]: ...


def report(states: Reported) -> str:
    counts = np.bincount(states.labels, minlength=len(states.maps))
    notes = [(str(states.verdict), states.verdict.accepted), *((text, False) for text in states.cautions())]
    rows = (
        f"<tr><td>{i}<td>{counts[i]}<td>{state.resolution:.2f}<td>{', '.join(f'{z:.3g}' for z in states.targets[i])}"
        for i, state in enumerate(states.maps)
    )
    pictures = (_slices(states, first) for first in range(0, len(states.maps), _IN_A_ROW))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>States</title><style>{_STYLE}</style>
<h1>States of {html.escape(states.particles.path.name)}</h1>
<p>{len(states.particles)} particles, box {len(states.maps[0].volume)}, {states.maps[0].pixel_size:.4g} Å a pixel.
Local-{states.mode} fit in {states.axes.shape[1]} coordinate(s).</p>
<h2>Verdict</h2>
{"".join(f'<p class="{"good" if good else "bad"}">{html.escape(text)}</p>' for text, good in notes)}
{_image(_tests(states), "The half-set FSC of the differences, and the variance over the permutation null")}
<h2>States</h2>
<table><tr><th>State<th>Nearest particles<th>Resolution (Å, FSC 0.143)
<th>Target (as in latent.npy){"".join(rows)}</table>
<p>Where its window is wide, a state shares its detail with the others. The FSC of the differences, above, shows to
what resolution the states differ.</p>
<h2>Slices</h2>
<p>Through the voxel where the states differ most. The last row is the difference from their mean.</p>
{"".join(_image(figure, "Slices of the states") for figure in pictures)}
<h2>Latent, FSC and bandwidths</h2>
{_image(_fit(states), "The latent coordinates, and each state's FSC and bandwidth")}
</html>
"""


def _image(figure: Figure, description: str) -> str:
    ConstrainedLayoutEngine().execute(figure)  # a figure that keeps an engine is drawn twice
    figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{encoded}">'


def _slices(states: Reported, first: int) -> Figure:
    volumes = [state.volume for state in states.maps]
    mean = sum(volumes[1:], volumes[0]) / len(volumes)
    variance = sum(((volume - mean) ** 2 for volume in volumes), 1e-9 * mean**2)
    z, y, x = np.unravel_index(variance.argmax(), mean.shape)
    shown = volumes[first : first + _IN_A_ROW]
    box = len(mean)
    figure = Figure((0.8 + 1.4 * len(shown), 6))
    grey = {"cmap": "gray", "vmin": mean.min(), "vmax": mean.max()}
    limit = max(np.abs(volume[z] - mean[z]).max() for volume in volumes) or 1
    rows = {
        f"z = {z}": ([volume[z] for volume in shown], grey),
        f"y = {y}": ([volume[:, y] for volume in shown], grey),
        f"x = {x}": ([volume[..., x] for volume in shown], grey),
        "less the mean": ([volume[z] - mean[z] for volume in shown], {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}),
    }
    for axes, (label, (planes, colours)) in zip(figure.subplots(4), rows.items(), strict=True):
        axes.imshow(np.hstack(planes), origin="lower", **colours)
        axes.vlines(box * np.arange(1, len(shown)) - 0.5, -0.5, box - 0.5, "white")
        axes.set(ylabel=label, xticks=[], yticks=[])
    top = figure.axes[0]
    top.set_xticks(box * (np.arange(len(shown)) + 0.5), [f"state {first + i}" for i in range(len(shown))])
    top.xaxis.tick_top()
    return figure


def _tests(states: Reported) -> Figure:
    verdict = states.verdict
    figure = Figure((11, 3.2))
    left, right = figure.subplots(1, 2)
    frequency = states.maps[0].frequency[1 : len(verdict.fsc)]
    left.plot(frequency, verdict.fsc[1:], ".-")
    left.fill_between(frequency, -verdict.floor[1:], verdict.floor[1:], color="0.85", label="shuffled, 3 sd")
    left.set(title="Half-set FSC of the differences between states", xlabel="frequency (1/Å)", ylim=(-0.5, 1))
    left.legend()
    right.plot(frequency, verdict.variance_ratio[1:], ".-")
    right.axhline(1, color="0.5")
    right.set(title="Between-state variance over the permutation null", xlabel="frequency (1/Å)", ylim=0)
    return figure


def _fit(states: Reported) -> Figure:
    figure = Figure((12, 3.8))
    latent, fsc, width = figure.subplots(1, 3)
    colours = colormaps["turbo"](np.linspace(0.08, 0.92, len(states.maps)))
    rows = np.random.default_rng(0).permutation(len(states.latent))[:5000]
    points = states.latent[rows] @ states.axes
    targets = states.targets @ states.axes
    if points.shape[1] == 1:
        heights = latent.hist(points[:, 0], 60, color="0.8")[0]
        targets = np.c_[targets, np.full(len(targets), heights.max() / 2)]
    else:
        latent.scatter(*points.T[:2], 4, colours[states.labels[rows]], alpha=0.4, linewidths=0)
    vertical = "fitted coordinate 2" if points.shape[1] > 1 else "particles"
    latent.set(title="Latent, turned and scaled", xlabel="fitted coordinate 1", ylabel=vertical)
    for i, (state, colour) in enumerate(zip(states.maps, colours, strict=True)):
        badge = {"boxstyle": "circle", "facecolor": "white", "edgecolor": colour, "linewidth": 2}
        latent.annotate(str(i), targets[i, :2], ha="center", va="center", bbox=badge, annotation_clip=False)
        fsc.plot(state.frequency[1:], state.fsc[1:], color=colour)
        width.step(state.frequency, states.bandwidths[i], where="mid", color=colour)
    fsc.axhline(0.143, color="0.5", linestyle=":")
    fsc.set(title="Half-set FSC of each state", xlabel="frequency (1/Å)")
    width.set(title="Window radius, in the fitted coordinates", xlabel="frequency (1/Å)", ylim=0)
    return figure
