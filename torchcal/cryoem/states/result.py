"""The states that were found, and their files."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from torchcal.cryoem.files.mrc import write_map
from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.maps import Map
from torchcal.cryoem.states.components import Components
from torchcal.cryoem.states.model import StateModel
from torchcal.cryoem.states.populations import Populations
from torchcal.cryoem.states.series import Trajectory
from torchcal.cryoem.states.table import particle_table, write_table
from torchcal.cryoem.states.verdict import Verdict
from torchcal.errors import InputError
from torchcal.io import PathLike, atomic_path, user_path
from torchcal.verdict import Judged

# Files that a user may well have made with another program.
_COMMON_NAMES = re.compile(r"(consensus|variance|component_\d|frame_\d{3})\.mrc|particles\.csv")


@dataclass(eq=False, repr=False)
class States(Judged):
    """The maps of the states, and how they came about.

    Args:
        maps: One for each state, filtered by its FSC, with raw half-maps.
        particles: Those that were used, in the order of the arrays below.
        mode: "linear" or "constant".
        latent: (particles, columns): as given, or the low-rank coordinates.
        latent_sd: Its uncertainty, likewise. None for a latent that was given without.
        targets: (states, columns): the states' places in `latent`.
        axes: (columns, components): from the centred `latent` to the coordinates of the windows and the slopes.
        labels: (particles,): the nearest state of each; among default states, the nearest of its class.
        bandwidths: (states, shells): the windows' radii in those coordinates.
        verdict: Whether the states differ by more than noise, and whether the search for the latent ended.
        confounds: The latent's correlation with the "pose", the "defocus" and the "optics group", where it is high.
        populations: The particles' classes, and their deconvolved density.
        consensus: The map of all particles but junk, filtered as the states are.
        components: Their maps and spectrum, and the variance map.
        trajectory: Along the first component, in the small box of the latent's fit.
        model: What `preimage` and `trajectory` need for other maps of these particles.
    """

    maps: list[Map]
    particles: Particles
    mode: str
    latent: np.ndarray
    latent_sd: np.ndarray | None
    targets: np.ndarray
    axes: np.ndarray
    labels: np.ndarray
    bandwidths: np.ndarray
    verdict: Verdict
    confounds: dict[str, float]
    populations: Populations
    consensus: Map
    components: Components
    trajectory: Trajectory
    model: StateModel

    def cautions(self) -> list[str]:
        """Reasons to doubt the latent: the verdict's notes and messages."""
        return [*self.verdict.notes, *self.verdict.messages]

    def table(self) -> pd.DataFrame:
        """A row for each particle: its image and uid, state, class, contrast, junk score, latent and coordinates."""
        return particle_table(self.particles, self.model.space, self.labels, self.populations)

    def __repr__(self) -> str:
        counts = np.bincount(self.labels, minlength=len(self.maps))
        lines = [f"state {i:3d}: {counts[i]} particles, {state}" for i, state in enumerate(self.maps)]
        return "\n".join([*lines, str(self.populations), str(self.verdict)])

    def save(self, folder: PathLike) -> None:
        """Writes the maps, the particles, the model and report.html into `folder`, in place of an earlier result."""
        from torchcal.cryoem.states.report import report  # matplotlib is slow to import

        folder = user_path(folder)
        spare_other_files(folder)
        for path in sorted(folder.glob("state_[0-9][0-9][0-9].mrc")):
            if int(path.stem[-3:]) >= len(self.maps):
                raise InputError(f"{path} is from a result with more states, and would pass for one of these. Move it.")
        self.model.save(folder / "model.nc")
        self._write_maps(folder)
        self._write_particles(folder)
        with atomic_path(folder / "report.html") as path:
            path.write_text(report(self), encoding="utf-8")

    def _write_maps(self, folder: Path) -> None:
        for stale in folder.glob("component_[0-9].mrc"):
            stale.unlink()
        volumes = {"consensus": self.consensus.volume, "variance": self.components.variance}
        volumes |= {f"component_{i}": volume for i, volume in enumerate(self.components.volumes)}
        for i, state in enumerate(self.maps):
            name = f"state_{i:03d}"
            volumes |= {name: state.volume, f"{name}_half1": state.half1, f"{name}_half2": state.half2}

        def write(name: str) -> None:
            write_map(folder / f"{name}.mrc", volumes[name], self.consensus.pixel_size)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(write, volumes))  # which raises any error
        self.trajectory.save(folder)

    def _write_particles(self, folder: Path) -> None:
        for i in range(len(self.maps)):
            for suffix in (".star",) if self.particles.records is None else (".star", ".cs"):
                self.particles[self.labels == i].write(folder / f"state_{i:03d}{suffix}")
        for name, array in (("latent.npy", self.latent), ("targets.npy", self.targets)):
            with atomic_path(folder / name) as path:
                np.save(path, array)
        write_table(folder / "particles.csv", self.table())


def spare_other_files(folder: Path) -> None:
    """Refuses a folder in which the states would replace something other than earlier states."""
    others = [path for path in sorted(folder.glob("*")) if _COMMON_NAMES.fullmatch(path.name)]
    if others and not (folder / "model.nc").exists():
        raise InputError(f"{others[0]} is not from earlier states, and these would replace it. Choose another folder.")
