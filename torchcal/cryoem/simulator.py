"""Particles of a molecule made of Gaussians, whose projections are exact."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import mrcfile
import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from torchcal.cryoem.files.mrc import Stack
from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.optics import Optics, Transfer
from torchcal.errors import InputError
from torchcal.io import PathLike, atomic_path, user_path
from torchcal.seeds import Seed

# In units of the box: a helix, an arm that swings in the plane z = const about its top, and a foot that slides.
_TURN = np.linspace(0, 3.5 * np.pi, 16)
_BODY = np.c_[0.11 * np.cos(_TURN) - 0.06, 0.11 * np.sin(_TURN), np.linspace(-0.2, 0.2, 16)]
_HINGE = np.array([-0.02, -0.02, 0.12])
_ARM = np.linspace(0.08, 0.34, 7)
_FOOT = np.array([[0.1, 0.0, -0.2], [0.15, 0.0, -0.2], [0.2, 0.0, -0.18], [0.15, 0.0, -0.14]])
_WIDTH = 0.04
_LENGTH = 128.0


@dataclass(eq=False)
class Simulation:
    """What `simulate` made.

    Args:
        path: The STAR file.
        latent: Each particle's true coordinates, from −1 to 1: the arm's, and the foot's if it moves.
        box, swing: As they were given.
    """

    path: Path
    latent: np.ndarray
    box: int
    swing: float

    def volume(self, latent: ArrayLike) -> np.ndarray:
        """The true map at the coordinates `latent`."""
        x, y, z = self._profiles(self._atoms(np.reshape(latent, (1, -1))))[0].unbind(1)
        return torch.einsum("az,ay,ax->zyx", z, y, x).numpy()

    def _atoms(self, latent: np.ndarray) -> np.ndarray:
        angle = np.deg2rad(self.swing / 2) * latent[:, :1]
        slide = 0.08 * latent[:, 1:].sum(1)
        arm = _HINGE + _ARM[:, None] * np.stack([np.cos(angle), np.sin(angle), 0 * angle], -1)
        foot = _FOOT + slide[:, None, None] * np.array([0, 1, 0])
        return np.concatenate([np.broadcast_to(_BODY, (len(latent), *_BODY.shape)), arm, foot], 1)

    def _profiles(self, centres: np.ndarray) -> torch.Tensor:
        axis = (torch.arange(self.box, dtype=torch.float32) - self.box // 2) / self.box
        return ((axis - torch.tensor(centres).float()[..., None]) / _WIDTH).square().clamp(max=80).div(-2).exp()


def simulate(
    folder: PathLike,
    count: int = 2000,
    box: int = 32,
    snr: float = 0.3,
    swing: float = 40.0,
    motions: int = 1,
    seed: Seed = None,
) -> Simulation:
    """Images of a particle with moving parts, whose truth is known.

    Args:
        folder: Gets particles.star and particles.mrcs, and must not hold them yet.
        count: The number of particles.
        box: The size of an image, in pixels.
        snr: The variance of the noise-free images, over the whole box, divided by that of the white noise.
        swing: The angle through which the arm swings, in degrees. 0 gives a rigid particle.
        motions: With 2, the foot slides too.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
    """
    star = user_path(folder) / "particles.star"
    stack = user_path(folder) / "particles.mrcs"
    if star.exists() or stack.exists():
        raise InputError(f"{folder} already holds particles. Choose another folder.")
    if motions not in (1, 2) or count < 1 or not snr > 0:
        raise InputError("A simulation takes 1 or 2 motions, and a positive count and snr.")
    rng = np.random.default_rng(seed)
    truth = Simulation(star, rng.uniform(-1, 1, (count, motions)), box, swing)
    particles = _particles(star, count, box, rng)
    k = np.stack(np.meshgrid(np.fft.rfftfreq(box), np.fft.fftfreq(box)), -1).reshape(-1, 2) * box / _LENGTH
    transfer = Transfer(Optics(particles), 0, k)
    noise_sd = None
    with atomic_path(stack) as path, _new_stack(path, count, box) as file:
        for rows in np.array_split(np.arange(count), -(-count // 500)):
            seen = truth._atoms(truth.latent[rows]) @ particles.rotation[rows, :2].mT
            x, y = truth._profiles(seen - particles.origin[rows, None] / _LENGTH).unbind(2)
            spectra = torch.fft.rfft2(np.sqrt(2 * np.pi) * _WIDTH * box * y.mT @ x)
            images = torch.fft.irfft2(spectra * transfer.ctf(rows).view(spectra.shape), (box, box)).numpy()
            noise_sd = images.std() / np.sqrt(snr) if noise_sd is None else noise_sd
            file.write((images + noise_sd * rng.standard_normal(images.shape, np.float32)).astype(np.float32).tobytes())
    particles.write(star)
    return truth


def _new_stack(path: Path, count: int, box: int) -> BinaryIO:
    """Open at its first image. Writing through a memory map would end the process on a full disk."""
    with mrcfile.new_mmap(path, (count, box, box), mrc_mode=2) as stack:
        stack.set_image_stack()
        stack.voxel_size = _LENGTH / box
    file = path.open("r+b")
    file.seek(Stack.open(path).offset)
    return file


def _particles(path: Path, count: int, box: int, rng: np.random.Generator) -> Particles:
    table = pd.DataFrame({"rlnImageName": [f"{i + 1}@particles.mrcs" for i in range(count)], "rlnOpticsGroup": 1})
    table[["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]] = Rotation.random(count, rng=rng).as_euler("ZYZ", True)
    table[["rlnOriginXAngst", "rlnOriginYAngst"]] = rng.uniform(-4, 4, (count, 2))
    table[["rlnDefocusU", "rlnDefocusV"]] = rng.uniform(8000, 20000, (count, 1)) + np.array([300, -300])
    table["rlnDefocusAngle"] = rng.uniform(0, 180, count)
    table["rlnRandomSubset"] = 1 + np.arange(count) % 2
    optics = {
        "rlnOpticsGroupName": "opticsGroup1",
        "rlnOpticsGroup": 1,
        "rlnVoltage": 300.0,
        "rlnSphericalAberration": 2.7,
        "rlnAmplitudeContrast": 0.1,
        "rlnImagePixelSize": _LENGTH / box,
        "rlnImageSize": box,
        "rlnImageDimensionality": 2,
    }
    return Particles(path, table, pd.DataFrame([optics]))
