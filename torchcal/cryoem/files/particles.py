"""The particles of a refinement, in RELION's conventions."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from torchcal.cryoem.files.cryosparc import read_cs, write_cs
from torchcal.cryoem.files.mrc import Stack, find_stacks
from torchcal.cryoem.files.star import read_star, write_star
from torchcal.errors import InputError
from torchcal.io import PathLike, user_path

_ANGLES = ["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]
_OPTIONS = {"rlnImagePixelSize": "--pixel-size", "rlnAmplitudeContrast": "--amplitude-contrast"}


@dataclass(eq=False, repr=False)
class Particles:
    """RELION's tables. A value is checked when it is first asked for, and the images stay on disk.

    Args:
        path: The file that they were read from.
        table: A row for each particle.
        optics: A row for each optics group, if the file has them.
        datadir: The root of the stack paths.
        uid: cryoSPARC's identifier of each particle.
        records: The rows of a .cs file, as they were read.
    """

    path: Path
    table: pd.DataFrame
    optics: pd.DataFrame | None
    datadir: Path | None = None
    uid: np.ndarray | None = None
    records: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray | slice) -> "Particles":
        uid, records = (None if values is None else values[rows] for values in (self.uid, self.records))
        return replace(self, table=self.table.iloc[rows], uid=uid, records=records)

    def __repr__(self) -> str:
        return f"Particles({len(self)} from {self.path})"

    def has(self, label: str) -> bool:
        """Whether the particles or their optics groups have the column `label`."""
        return label in self.table or (self.optics is not None and label in self.optics)

    def raw(self, label: str) -> pd.Series:
        """The column `label` of the particles, or else that of their optics groups."""
        if label in self.table:
            return self.table[label]
        if self.optics is None or label not in self.optics:
            remedy = f" Give it with {_OPTIONS[label]}." if label in _OPTIONS else ""
            raise InputError(f"{self.path} has no {label}.{remedy}")
        return self.optics[label].iloc[self.optics_row]

    def column(self, label: str, default: float | None = None) -> np.ndarray:
        """The column `label` as finite numbers, or `default` for every particle if there is no such column."""
        if default is not None and not self.has(label):
            return np.full(len(self), float(default))
        values = pd.to_numeric(self.raw(label), errors="coerce").to_numpy(float, na_value=np.nan)
        self._require(np.isfinite(values), label, "is not a number")
        return values

    def positive(self, label: str) -> np.ndarray:
        """The column `label`, whose values must be above zero."""
        values = self.column(label)
        self._require(values > 0, label, "must be positive")
        return values

    def _require(self, is_valid: np.ndarray, label: str, fault: str) -> None:
        if len(bad := np.flatnonzero(~is_valid)):
            raise InputError(f"{self.path}, particle {bad[0] + 1}: {label} '{self.raw(label).iloc[bad[0]]}' {fault}.")

    @cached_property
    def optics_row(self) -> np.ndarray:
        """Each particle's row in the table of optics groups."""
        if self.optics is None or (len(self.optics) == 1 and "rlnOpticsGroup" not in self.table):
            return np.zeros(len(self), int)
        is_in_both = "rlnOpticsGroup" in self.table and "rlnOpticsGroup" in self.optics
        if not is_in_both or not self.optics["rlnOpticsGroup"].is_unique:
            raise InputError(f"{self.path} needs rlnOpticsGroup in both tables, and one row for each optics group.")
        rows = pd.Index(self.optics["rlnOpticsGroup"]).get_indexer(self.column("rlnOpticsGroup"))
        self._require(rows >= 0, "rlnOpticsGroup", "is not in the optics table")
        return rows

    @cached_property
    def rotation(self) -> np.ndarray:
        """A = Z(psi) Y(tilt) Z(rot), which turns the map into the image's frame."""
        if not all(label in self.table for label in _ANGLES):
            raise InputError(
                f"{self.path} has no 3D poses (rlnAngleRot, rlnAngleTilt and rlnAnglePsi, or alignments3D/pose). "
                "Use the output of a 3D refinement."
            )
        angles = np.stack([self.column(label) for label in _ANGLES], 1)
        return Rotation.from_euler("ZYZ", angles, degrees=True).as_matrix().mT

    @cached_property
    def pixel_size(self) -> np.ndarray:
        """In Å."""
        if not self.has("rlnImagePixelSize") and self.has("rlnMagnification") and self.has("rlnDetectorPixelSize"):
            return 1e4 * self.positive("rlnDetectorPixelSize") / self.positive("rlnMagnification")
        return self.positive("rlnImagePixelSize")

    @cached_property
    def origin(self) -> np.ndarray:
        """(x, y) in Å: the particle's centre lies at minus this from the image's."""
        if self.has("rlnOriginXAngst") or self.has("rlnOriginYAngst"):
            return np.stack([self.column(f"rlnOrigin{axis}Angst") for axis in "XY"], 1)
        return np.stack([self.column(f"rlnOrigin{axis}", 0) * self.pixel_size for axis in "XY"], 1)

    @cached_property
    def half(self) -> np.ndarray:
        """0 or 1: the refinement's half-set, or a fixed random split if the file has no two. Copies stay together."""
        if len(np.unique(subset := self.column("rlnRandomSubset", 0))) == 1:
            image, names = pd.factorize(self.table["rlnImageName"], use_na_sentinel=False)
            return np.random.default_rng(0).permutation(len(names))[image] % 2
        self._require(np.isin(subset, (1, 2)), "rlnRandomSubset", "is neither 1 nor 2")
        return subset.astype(int) - 1

    @cached_property
    def images(self) -> tuple[list[Stack], np.ndarray, np.ndarray]:
        """The stacks, each particle's stack, and its place there, counted from 0."""
        names: dict[str, int] = {}
        stack, number = np.zeros((2, len(self)), int)
        for row, image in enumerate(self.table["rlnImageName"]):
            prefix, at, name = str(image).partition("@")
            name, prefix = (name, prefix) if at else (prefix, "1")
            name = name.removesuffix(":mrcs").removesuffix(":mrc")  # RELION's way to name a file's format
            stack[row] = names.setdefault(name, len(names))
            number[row] = int(prefix) if prefix.isdecimal() and len(prefix) < 18 else 0
        self._require(number > 0, "rlnImageName", "is not number@stack, with a number from 1")
        stacks = find_stacks(list(names), self.path, self.datadir)
        count, box = np.array([(s.count, s.box) for s in stacks])[stack].T
        if (beyond := number > count).any():
            self._require(~beyond, "rlnImageName", f"is out of range: the stack holds {count[beyond][0]} images")
        if self.has("rlnImageSize") and (differs := self.column("rlnImageSize") != box).any():
            self._require(~differs, "rlnImageSize", f"differs from the box of its stack, {box[differs][0]}")
        return stacks, stack, number - 1

    def write(self, path: PathLike) -> None:
        """Writes a STAR file to `path`, or a .cs file if it ends so, with all columns and stack paths as given."""
        if Path(path).suffix.lower() != ".cs":
            write_star(Path(path), self.table, self.optics)
        elif self.records is None:
            raise InputError(f"Only particles from a .cs file can be written as one, and these are from {self.path}.")
        else:
            write_cs(Path(path), self.records)


def read_particles(
    path: PathLike,
    datadir: PathLike | None = None,
    *,
    passthrough: PathLike | None = None,
    pixel_size: float | None = None,
    amplitude_contrast: float | None = None,
    invert: bool = False,
) -> Particles:
    """Reads the particles' tables. The images stay on disk.

    Args:
        path: A STAR file of RELION 3.0 to 5, or a cryoSPARC .cs file.
        datadir: The root of the stack paths. It is looked for if not given.
        passthrough: cryoSPARC's passthrough file. It too is looked for.
        pixel_size, amplitude_contrast: Replace the file's values. The size is in Å.
        invert: For dark particles on a light ground.

    Returns:
        The particles, which can be indexed by rows and written again.

    Example:
        ```python
        particles = tc.cryoem.read_particles("Class3D/job051/run_it025_data.star")
        chosen = particles[particles.column("rlnClassNumber") == 2]
        ```
    """
    path = user_path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.suffix.lower() == ".cs":
        table, optics, records = read_cs(path, user_path(passthrough) if passthrough else None)
    elif passthrough:
        raise InputError(f"A passthrough file goes with a .cs file, not with {path}.")
    else:
        table, optics = read_star(path)
        records = None
    if len(table) == 0:
        raise InputError(f"{path} has no particles.")
    uid = None if records is None else records["uid"]
    particles = Particles(path, table, optics, user_path(datadir) if datadir else None, uid, records)
    for label, value in ("rlnImagePixelSize", pixel_size), ("rlnAmplitudeContrast", amplitude_contrast):
        if value is not None:
            (table if optics is None or label in table else optics)[label] = value
    if invert:
        table["rlnCtfScalefactor"] = -particles.column("rlnCtfScalefactor", 1)
    return particles
