"""The states as one HTML page, with its pictures inside."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from matplotlib.figure import Figure

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.maps import Map
from torchcal.cryoem.states import figures
from torchcal.cryoem.states.components import Components
from torchcal.cryoem.states.model import StateModel
from torchcal.cryoem.states.populations import Populations
from torchcal.cryoem.states.series import Trajectory
from torchcal.cryoem.states.space import LAST
from torchcal.cryoem.states.verdict import Verdict

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; color: #222 }
img { display: block; max-width: 100%; margin: 1em 0 } td, th { padding: 0.1em 1em; text-align: right }
.good, .bad { padding: 0.6em 1em; border-left: 5px solid } .good { background: #e8f4ea } .bad { background: #fdecea }
"""
_IN_A_ROW = 8
_NO_CLASSES = """<p>Two peaks here are no evidence of two states. A component measures the change of the map, not an
angle or a distance, and that change levels off at the ends of a large motion. So a uniform swing piles up there.</p>"""
_BLENDS = "The particles fall into classes, so the frames between those are blends of them, not intermediates."


class Reported(Protocol):
    """What the page shows of a `States`."""

    maps: list[Map]
    particles: Particles
    mode: str
    targets: np.ndarray
    labels: np.ndarray
    bandwidths: np.ndarray
    verdict: Verdict
    populations: Populations
    consensus: Map
    components: Components
    trajectory: Trajectory
    model: StateModel

    def cautions(self) -> list[str]: ...


def report(states: Reported) -> str:
    sections = (section(states) for section in (_verdict, _populations, _motion, _states, _particles))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>States</title><style>{_STYLE}</style>
<h1>States of {html.escape(states.particles.path.name)}</h1>
<p>{len(states.particles)} particles. The consensus has {states.consensus}.
Local-{states.mode} fit in {len(states.components)} component(s).</p>
{"".join(sections)}</html>
"""


def _verdict(states: Reported) -> str:
    notes = [(str(states.verdict), states.verdict.accepted), *((text, False) for text in states.cautions())]
    if not states.verdict.accepted:
        notes.append(("So the differences below may be noise, which the pictures' colour scales enlarge.", False))
    tests = figures.tests(states.verdict, states.consensus.frequency[1])
    return f"""<h2>Verdict</h2>
{"".join(f'<p class="{"good" if good else "bad"}">{html.escape(text)}</p>' for text, good in notes)}
{_image(tests, "The half-set FSC of the differences, and the variance over the permutation null")}
"""


def _populations(states: Reported) -> str:
    populations = states.populations
    space = states.model.space
    classes = {
        "Class": range(len(populations.shares)),
        "Share, without junk": [f"{share:.1%}" for share in populations.shares],
        "Centre on the components": map(_numbers, populations.centres),
        "Spread": [f"{spread:.2g}" for spread in populations.spreads],
    }
    meaning = (
        "The latent was given without its noise, so the density is that of the particles, smoothed."
        if space.reported_sd is None
        else "The density is deconvolved: it is what would be seen if each particle's latent had no noise. "
        "The histogram is of each particle's best estimate, which noise scatters and draws towards the middle."
    )
    picture = figures.densities(
        populations, space.coordinates[:, LAST].numpy(), space.places(states.model.targets).numpy()
    )
    return f"""<h2>Populations</h2>
<p>{populations} {meaning} The circles are the states.</p>
{_table(classes) if len(populations.shares) > 1 else _NO_CLASSES}
{_image(picture, "The particles and their density along the components")}
"""


def _motion(states: Reported) -> str:
    components = states.components
    frames = list(states.trajectory.volumes)
    voxel = _most_varied(states)
    z, y, x = (index * len(frames[0]) // len(components.variance) for index in voxel)
    return f"""<h2>Where it moves</h2>
<p>All sections on this page pass through the voxel of greatest variance. A component is the change of the map for
one sd of its coordinate: red is a gain of density, and blue a loss. The latent's other directions are unused: they are
weaker, or they only follow the bend of a path that the components already trace.</p>
{_image(figures.motion(states.consensus.volume, components, voxel), "The consensus, the variance and the components")}
{_image(figures.spectrum(components, states.consensus.frequency[1]), "The components' variance and FSC")}
<h2>Trajectory</h2>
<p>{states.trajectory}. ChimeraX opens <code>trajectory.cxc</code> as a series. <code>torchcal trajectory</code> makes
others, in the full box, from <code>model.nc</code>. {_BLENDS if len(states.populations.shares) > 1 else ""}</p>
{_series(frames, "frame", (z, y, x))}
"""


def _states(states: Reported) -> str:
    space = states.model.space
    counts = np.bincount(states.labels, minlength=len(states.maps))
    good = np.bincount(states.labels, space.weights.numpy(), len(states.maps))
    places = space.places(states.model.targets).numpy()
    columns = {
        "State": range(len(counts)),
        "Particles": counts,
        "Of them junk": [f"{junk:.0%}" for junk in (counts - good) / counts.clip(1)],
        "Share, without junk": [f"{share:.1%}" for share in good / good.sum()],
        "Resolution (Å, FSC 0.143)": [f"{state.resolution:.2f}" for state in states.maps],
        "Place on the components": map(_numbers, places),
        "The same in latent.npy": map(_numbers, states.targets),
    }
    vouched = "The latent may have been fitted to these images, so a state's FSC counts only the consensus's signal."
    return f"""<h2>States</h2>
{_table(columns)}
<p>Where its window is wide, a state shares its detail with the others. The FSC of the differences, above, shows to
what resolution the states differ. Differences are shrunk where they are noisy, so measure an occupancy on a plain
reconstruction of the state's STAR file. {vouched if space.may_sort_noise else ""}</p>
{_series([state.volume for state in states.maps], "state", _most_varied(states))}
{_image(figures.fits(states.maps, states.consensus, states.bandwidths), "Each state's FSC and bandwidth")}
"""


def _particles(states: Reported) -> str:
    nuisances = states.model.space.nuisances
    junk = nuisances.junk.numpy()
    return f"""<h2>Particles</h2>
<p>{(junk > 0.5).mean():.1%} have a junk score above 0.5. <code>particles.csv</code> has a row for each particle.</p>
{_image(figures.nuisances(nuisances.contrast.numpy(), junk), "The particles' contrast and junk score")}
"""


def _most_varied(states: Reported) -> figures.Voxel:
    """Where nothing varies, the densest voxel."""
    variance = states.components.variance
    z, y, x = np.unravel_index((variance if variance.any() else states.consensus.volume).argmax(), variance.shape)
    return int(z), int(y), int(x)


def _series(volumes: Sequence[np.ndarray], name: str, voxel: figures.Voxel) -> str:
    rows = (range(len(volumes))[first : first + _IN_A_ROW] for first in range(0, len(volumes), _IN_A_ROW))
    return "".join(_image(figures.series(volumes, name, shown, voxel), f"Sections of the {name}s") for shown in rows)


def _table(columns: dict[str, Iterable[object]]) -> str:
    head = "".join(f"<th>{name}" for name in columns)
    rows = ("".join(f"<td>{cell}" for cell in row) for row in zip(*columns.values(), strict=True))
    return f"<table>{''.join(f'<tr>{line}' for line in (head, *rows))}</table>"


def _numbers(values: np.ndarray) -> str:
    return ", ".join(f"{value:.3g}" for value in values)


def _image(figure: Figure, description: str) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=90)
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{encoded}">'
