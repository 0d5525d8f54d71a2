"""The states that were found, and their files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.maps import Map
from torchcal.cryoem.states.verdict import Verdict
from torchcal.errors import InputError
from torchcal.io import PathLike, atomic_path, user_path
from torchcal.verdict import Judged


@dataclass(eq=False, repr=False)
class States(Judged):
    """The maps of the states, and how they came about.

    Args:
        maps: One for each state, filtered by its FSC, with raw half-maps.
        particles: Those that were used.
        mode: "linear" or "constant".
        latent: (particles, columns): as given, or the low-rank coordinates.
        targets: (states, columns): the states' places in `latent`.
        axes: (columns, d): from `latent` to the coordinates of the windows and the slopes.
        labels: (particles,): the nearest state of each.
        bandwidths: (states, shells): the windows' radii in those coordinates.
        verdict: Whether the states differ by more than noise, and whether the search for the latent ended.
        confounds: The latent's correlation with the "pose" and the "defocus", where it is high.
    """

    maps: list[Map]
    particles: Particles
    mode: str
    latent: np.ndarray
    targets: np.ndarray
    axes: np.ndarray
    labels: np.ndarray
    bandwidths: np.ndarray
    verdict: Verdict
    confounds: dict[str, float]

    def cautions(self) -> list[str]:
        """Reasons to doubt the latent: the verdict's notes and messages."""
        return [*self.verdict.notes, *self.verdict.messages]

    def __repr__(self) -> str:
        counts = np.bincount(self.labels, minlength=len(self.maps))
        lines = [f"state {i:3d}: {counts[i]} particles, {state}" for i, state in enumerate(self.maps)]
        return "\n".join([*lines, str(self.verdict)])

    def save(self, folder: PathLike) -> None:
        """Writes each state's map, half-maps and particles, latent.npy, targets.npy and report.html into `folder`."""
        from torchcal.cryoem.states.report import report  # matplotlib is slow to import

        for path in sorted(user_path(folder).glob("state_[0-9][0-9][0-9].mrc")):
            if int(path.stem[-3:]) >= len(self.maps):
                raise InputError(f"{path} is from a result with more states, and would pass for one of these. Move it.")
        for i, state in enumerate(self.maps):
            state.write(*(Path(folder, f"state_{i:03d}{part}.mrc") for part in ("", "_half1", "_half2")))
            for suffix in (".star",) if self.particles.records is None else (".star", ".cs"):
                self.particles[self.labels == i].write(Path(folder, f"state_{i:03d}{suffix}"))
        for name, array in (("latent.npy", self.latent), ("targets.npy", self.targets)):
            with atomic_path(Path(folder, name)) as path:
                np.save(path, array)
        with atomic_path(Path(folder, "report.html")) as path:
            path.write_text(report(self), encoding="utf-8")
