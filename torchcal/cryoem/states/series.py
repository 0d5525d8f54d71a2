"""Maps at equal steps along a path through the latent."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.files.mrc import write_map
from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.maps import Mask, as_mask, as_particles, padded
from torchcal.cryoem.states import local
from torchcal.cryoem.states.inputs import MOST_STATES
from torchcal.cryoem.states.model import StateModel, as_model, check_length, in_order_of
from torchcal.cryoem.states.space import LAST
from torchcal.errors import InputError
from torchcal.io import PathLike, atomic_path, user_path

FRAMES = 8
_ENDS = (2, 98)  # of a component, as percentiles of the particles


@dataclass(eq=False, repr=False)
class Trajectory:
    """A series of maps.

    Args:
        volumes: (frames, box, box, box): each filtered by its FSC.
        pixel_size: In Å.
        places: (frames, n): the frames' coordinates, on one component or on all.
        path: Which component or states it follows, in words.
    """

    volumes: np.ndarray
    pixel_size: float
    places: np.ndarray
    path: str

    def __len__(self) -> int:
        return len(self.volumes)

    def __repr__(self) -> str:
        return f"{len(self)} frames {self.path}, box {self.volumes.shape[1]}, {self.pixel_size:.4g} Å a pixel"

    def save(self, folder: PathLike) -> None:
        """Writes frame_000.mrc, ... and trajectory.cxc, which ChimeraX opens, in place of any series in `folder`."""
        folder = user_path(folder)
        paths = [folder / f"frame_{i:03d}.mrc" for i in range(len(self))]
        for path, volume in zip(paths, self.volumes, strict=True):
            write_map(path, volume, self.pixel_size)
        with atomic_path(folder / "trajectory.cxc") as script:
            script.write_text(f"# {len(self)} frames {self.path}\nopen frame_[0-9][0-9][0-9].mrc vseries true\n")
        for stale in set(folder.glob("frame_[0-9][0-9][0-9].mrc")) - set(paths):
            stale.unlink()


def trajectory(
    particles: Particles | PathLike,
    model: StateModel | PathLike,
    *,
    along: int | None = None,
    between: Sequence[int] | None = None,
    frames: int = FRAMES,
    mask: Mask = None,
    box: int | None = None,
    pad: int = 2,
    memory: float | str | None = None,
    device: torch.device | str = "cpu",
) -> Trajectory:
    """Maps along a component or between two states. Each is fitted as a state is, so parts can move on curves.

    Args:
        particles: Those of the model, or their file.
        model: The `model` of some `States`, or its file.
        along: The number of a component, by default 0. The path spans the states and 96% of the particles.
        between: Or the numbers of two states, which a straight line in the coordinates joins.
        frames: The number of maps.
        mask, box, pad, memory, device: As for `preimage`.

    Returns:
        The maps, whose `save` writes a series that ChimeraX opens.

    Example:
        ```python
        tc.cryoem.trajectory("run_data.star", "states/model.nc", between=(0, 7)).save("movie")
        ```
    """
    model = as_model(model)
    route = route_of(model, along, between, frames)
    stream = Stream(in_order_of(model, as_particles(particles)), box, model.sym, memory, device)
    check_length(model, stream)
    return route.maps(stream, padded(stream, pad), as_mask(mask, stream))


@dataclass(frozen=True)
class Route:
    """The frames' places, before any image is read."""

    model: StateModel
    fit: local.LocalFit
    description: str

    def maps(self, stream: Stream, lattice: Lattice, mask: Tensor | None) -> Trajectory:
        frames, dim = self.fit.targets.shape
        windows = self.model.windows
        # The same windows in every frame, or the sharpness would flicker.
        rungs = windows[lattice.bands(len(windows))].expand(frames, -1)
        plan = local.plan(stream, lattice, frames, dim, linear=True)
        _, *maps = self.fit.maps(plan, rungs, mask, self.model.space.may_sort_noise)
        volumes = np.stack([frame.volume for frame in maps])
        return Trajectory(volumes, stream.pixel_size, self.fit.targets.numpy(), self.description)


def route_of(
    model: StateModel, along: int | None = None, between: Sequence[int] | None = None, frames: int = FRAMES
) -> Route:
    """Along a component the fit ignores the other coordinates, so that they go wherever the particles take them."""
    if not isinstance(frames, Integral) or not 2 <= frames <= MOST_STATES:
        raise InputError(f"The number of frames must be from 2 to {MOST_STATES}, not {frames!r}.")
    space = model.space
    places = space.places(model.targets).numpy()
    if between is None:
        component = _one_of(along or 0, space.axes.shape[1], "component")
        coordinates = space.coordinates[..., [component]]
        values = coordinates[:, LAST, 0].numpy()
        bulk = np.percentile(values, _ENDS, weights=space.weights.numpy(), method="inverted_cdf")
        spanned = np.r_[bulk, places[:, component]]  # a rare class lies beyond the bulk
        ends = np.array([[spanned.min()], [spanned.max()]])
        description = f"along component {component}"
    elif along is not None:
        raise InputError("A trajectory runs along a component or between two states, not both.")
    elif np.shape(between) != (2,) or between[0] == between[1]:
        raise InputError(f"A trajectory runs between two different states, such as (0, 7), not {between!r}.")
    else:
        first, last = (_one_of(state, len(model.targets), "state") for state in between)
        coordinates = space.coordinates
        ends = places[[first, last]]
        description = f"from state {first} to state {last}"
    fit = local.LocalFit(coordinates, torch.from_numpy(np.linspace(*ends, frames)), space.weights)
    return Route(model, fit, description)


def _one_of(number: int, count: int, name: str) -> int:
    if not isinstance(number, Integral) or not 0 <= number < count:
        raise InputError(f"The model has no {name} {number!r}: its {name}s are numbered from 0 to {count - 1}.")
    return int(number)
