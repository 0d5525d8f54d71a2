"""One map from all particles."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import ndimage
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.cryoem.files.mrc import Stack, write_map
from torchcal.cryoem.files.particles import Particles, read_particles
from torchcal.cryoem.imaging.fourier import RESOLVED, Lattice, Spectra
from torchcal.cryoem.imaging.regression import Regression, averages, unweighted
from torchcal.cryoem.imaging.stream import SAME_LENGTH, Stream
from torchcal.errors import InputError, TorchcalWarning
from torchcal.io import PathLike, atomic_path, user_path

MAP_FILES = ("map.mrc", "half1.mrc", "half2.mrc", "fsc.csv")
_DARK_SKEWNESS = -0.5  # that of a map of noise is near 0, and that of a particle is several

Mask: TypeAlias = ArrayLike | PathLike | None


@dataclass(eq=False, repr=False)
class Map:
    """A reconstruction.

    Args:
        volume, half1, half2: From all particles and from each half-set, indexed [z, y, x].
        fsc: Between the half-sets, from shell 0 on, corrected for the mask if there was one.
        pixel_size: In Å.
    """

    volume: np.ndarray
    half1: np.ndarray
    half2: np.ndarray
    fsc: np.ndarray
    pixel_size: float

    @property
    def frequency(self) -> np.ndarray:
        """Of each shell, in 1/Å."""
        return np.arange(len(self.fsc)) / (len(self.volume) * self.pixel_size)

    @property
    def resolution(self) -> float:
        """In Å: that of the last shell before the FSC falls below 0.143."""
        unresolved = (shell for shell in range(2, len(self.fsc)) if self.fsc[shell] < RESOLVED)
        return float(1 / self.frequency[next(unresolved, len(self.fsc)) - 1])

    def __repr__(self) -> str:
        return f"box {len(self.volume)}, {self.pixel_size:.4g} Å a pixel, resolution {self.resolution:.2f} Å"

    def write(self, *paths: Path) -> None:
        """Writes the volume and the two half-maps as MRC files, to three `paths`."""
        for path, volume in zip(paths, (self.volume, self.half1, self.half2), strict=True):
            write_map(path, volume, self.pixel_size)

    def save(self, folder: PathLike) -> None:
        """Writes map.mrc, half1.mrc, half2.mrc and fsc.csv into `folder`, in place of any there."""
        *maps, curve = (Path(folder, name) for name in MAP_FILES)
        self.write(*maps)
        with atomic_path(curve) as path:
            np.savetxt(path, np.c_[self.frequency, self.fsc], "%.6f", ",", header="frequency_per_A,fsc", comments="")


def reconstruct(
    particles: Particles | PathLike,
    *,
    mask: Mask = None,
    sym: str = "C1",
    box: int | None = None,
    pad: int = 2,
    memory: float | str | None = None,
    device: torch.device | str = "cpu",
) -> Map:
    """The unfiltered map and its half-maps.

    Args:
        particles: What `read_particles` returned, or their file.
        mask: A file or an array, for the FSC alone.
        sym: A point group, such as "D3".
        box: A smaller size to downsample to, in pixels.
        pad: The oversampling of the Fourier grid.
        memory: The budget, in GB or as text such as "500MB".
        device: Where to compute, such as "cuda".

    Returns:
        The map, on RELION's grey scale, with the FSC of its half-maps and its `resolution`.

    Example:
        ```python
        consensus = tc.cryoem.reconstruct("Refine3D/job042/run_data.star", mask="mask.mrc")
        consensus.save("map")
        ```
    """
    stream = Stream(as_particles(particles), box, sym, memory, device)
    lattice = padded(stream, pad)
    spectra = Spectra(stream.box)
    mask = as_mask(mask, stream)
    (solution,) = Regression(stream, lattice, held=64 * stream.box**3).solve(unweighted, both=True)
    half1, half2, volume = averages(solution, lattice)
    check_contrast(volume)
    fsc = spectra.masked_fsc(spectra.of(half1), spectra.of(half2), mask)
    return Map(volume.numpy(), half1.numpy(), half2.numpy(), fsc.numpy(), stream.pixel_size)


def as_particles(particles: Particles | PathLike) -> Particles:
    return particles if isinstance(particles, Particles) else read_particles(particles)


def padded(stream: Stream, pad: int) -> Lattice:
    if pad not in (1, 2, 3):
        raise InputError(f"The padding is 1, 2 or 3, not {pad!r}.")
    return Lattice(stream.box, pad)


def as_mask(mask: Mask, stream: Stream) -> Tensor | None:
    """A mask over the images' field of view, in any box, on the stream's."""
    if mask is None:
        return None
    if isinstance(mask, str | os.PathLike):
        file = Stack.open(user_path(mask))
        # Programs that do not know the pixel size write 0 or 1.
        if file.spacing not in (0, 1) and abs(file.box * file.spacing / stream.length - 1) > SAME_LENGTH:
            raise InputError(f"{mask} spans {file.box * file.spacing:.1f} Å, and the images {stream.length:.1f} Å.")
        mask = file.volume()
    mask = as_numpy(mask).astype(np.float32)
    if mask.ndim != 3 or len(set(mask.shape)) != 1:
        raise InputError(f"The mask must be a cube, and has shape {mask.shape}.")
    if not (mask.min() >= -0.01 and 0 < mask.max() <= 1.01):
        raise InputError(f"A mask's values run from 0 to 1, and these run from {mask.min():.3g} to {mask.max():.3g}.")
    return resampled(torch.from_numpy(mask), stream.box)


def resampled(mask: Tensor, box: int) -> Tensor:
    step = len(mask) / box
    offset = len(mask) // 2 - step * (box // 2)
    return torch.from_numpy(ndimage.affine_transform(mask.numpy(), [step] * 3, offset, (box,) * 3, order=1))


def check_contrast(volume: Tensor) -> None:
    """A particle is a small dense part of its box, so the values of a map lean to the positive side."""
    deviation = volume - volume.mean()
    if deviation.pow(3).mean() < _DARK_SKEWNESS * deviation.std() ** 3:
        warnings.warn("The particle is darker than its surroundings. Pass --invert.", TorchcalWarning, stacklevel=3)
