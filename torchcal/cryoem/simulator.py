"""Particles of a molecule made of Gaussians, whose projections are exact."""

from dataclasses import dataclass, replace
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
_LENGTH = 128.0  # of the box, in Å
_PREFERRED_VIEW = (40.0, 65.0)  # rot and tilt, in degrees
_IN_A_MICROGRAPH = 50
# In Å: the inverse frequencies over which the power of the ice, and that of an uneven background, fall by a factor e.
_ICE_LENGTH = 15.0
_BACKGROUND_LENGTH = 50.0


@dataclass(frozen=True)
class Imperfections:
    """What real particles have and their file does not say. By default, none. Each sd is that of a normal distribution.

    Args:
        coloured: Whether the noise has ice under the CTF, and rises at low frequency.
        contrast_sd: Of the logarithm of each particle's signal.
        noise_sd: Of the logarithm of the noise, which each 50 particles share as those of a micrograph do.
        bfactor_sd: Of each particle's B-factor, in Å².
        angle_sd, shift_sd, defocus_sd: Of the file's errors: in degrees about each axis, in Å along each, and in Å.
        preferred: The share of the particles that are seen from about one direction.
        junk: The share of the picks that hold no particle. Half of them are empty, and half show a lump of ice.
        neighbours: The number of other particles at the edge of each image.
    """

    coloured: bool = False
    contrast_sd: float = 0.0
    noise_sd: float = 0.0
    bfactor_sd: float = 0.0
    angle_sd: float = 0.0
    shift_sd: float = 0.0
    defocus_sd: float = 0.0
    preferred: float = 0.0
    junk: float = 0.0
    neighbours: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < np.inf:
                raise InputError(f"{name} must be 0 or a positive number, not {value}.")
        if max(self.preferred, self.junk) > 1 or self.neighbours % 1:
            raise InputError("preferred and junk are shares, from 0 to 1, and neighbours is a whole number.")

    @classmethod
    def ordinary(cls, **changes: float) -> "Imperfections":
        """Those that the refinement of a clean data set leaves: errors of 2° and 1 Å, among others.

        Args:
            changes: Values to take instead, such as `junk=0.1`.
        """
        usual = cls(coloured=True, contrast_sd=0.2, angle_sd=2.0, shift_sd=1.0, defocus_sd=200.0)
        return replace(usual, **changes)  # type: ignore[arg-type]


@dataclass(eq=False)
class Simulation:
    """What `simulate` made.

    Args:
        path: The STAR file.
        latent: Each particle's true coordinates: the arm's and, if it moves, the foot's, from −1 to 1; and last, if the
            foot may be absent, 1 where it is there and 0 where not.
        box, swing, absent: As they were given.
        contrast: The factor on each particle's signal.
        junk: Whether each image is junk.
    """

    path: Path
    latent: np.ndarray
    box: int
    swing: float
    absent: float = 0.0
    contrast: np.ndarray | None = None
    junk: np.ndarray | None = None

    def volume(self, latent: ArrayLike) -> np.ndarray:
        """The true map at the coordinates `latent`."""
        centres, heights = self._atoms(np.reshape(latent, (1, -1)))
        x, y, z = self._profiles(centres)[0].unbind(1)
        return torch.einsum("az,ay,ax->zyx", z * torch.tensor(heights).T.float(), y, x).numpy()

    def _atoms(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres of the Gaussians, (particles, atoms, 3), and their heights."""
        angle = np.deg2rad(self.swing / 2) * latent[:, :1]
        slide = 0.08 * (latent[:, 1:-1] if self.absent else latent[:, 1:]).sum(1)
        arm = _HINGE + _ARM[:, None] * np.stack([np.cos(angle), np.sin(angle), 0 * angle], -1)
        foot = _FOOT + slide[:, None, None] * np.array([0, 1, 0])
        centres = np.concatenate([np.broadcast_to(_BODY, (len(latent), *_BODY.shape)), arm, foot], 1)
        heights = np.ones(centres.shape[:2])
        if self.absent:
            heights[:, -len(_FOOT) :] = latent[:, -1:]
        return centres, heights

    def _projections(self, latent: np.ndarray, rotation: np.ndarray, centre: np.ndarray) -> torch.Tensor:
        """`centre` is the molecule's place in each image, in units of the box."""
        centres, heights = self._atoms(latent)
        return self._drawn(centres @ rotation[:, :2].mT + centre[:, None], heights)

    def _drawn(self, centres: np.ndarray, heights: np.ndarray) -> torch.Tensor:
        x, y = self._profiles(centres).unbind(2)
        return np.sqrt(2 * np.pi) * _WIDTH * self.box * (y * torch.tensor(heights).float()[..., None]).mT @ x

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
    *,
    absent: float = 0.0,
    imperfections: Imperfections | None = None,
) -> Simulation:
    """Images of a particle with moving parts, whose truth is known.

    Args:
        folder: Gets particles.star and particles.mrcs, and must not hold them yet.
        count: The number of particles.
        box: The size of an image, in pixels.
        snr: The variance of the noise-free images, over the whole box, divided by that of the noise.
        swing: The angle through which the arm swings, in degrees. 0 gives a rigid particle.
        motions: With 2, the foot slides too.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        absent: The share of the particles that lack the foot.
        imperfections: Of real data, such as `Imperfections.ordinary(junk=0.1)`. By default there are none.

    Returns:
        The truth, and the `path` of the STAR file.

    Example:
        ```python
        truth = tc.cryoem.simulate("simulated", count=4000, snr=0.05, absent=0.3, seed=0)
        states = tc.cryoem.preimage(truth.path)
        ```
    """
    star = user_path(folder) / "particles.star"
    stack = user_path(folder) / "particles.mrcs"
    if star.exists() or stack.exists():
        raise InputError(f"{folder} already holds particles. Choose another folder.")
    if motions not in (1, 2) or count < 1 or not snr > 0:
        raise InputError("A simulation takes 1 or 2 motions, and a positive count and snr.")
    if not 0 <= absent < 1:
        raise InputError(f"The share of particles without the foot must be from 0 to below 1, not {absent}.")
    rng = np.random.default_rng(seed)
    truth = Simulation(star, rng.uniform(-1, 1, (count, motions)), box, swing, absent)
    if absent:
        truth.latent = np.c_[truth.latent, rng.random(count) >= absent]
    imperfections = imperfections or Imperfections()
    particles = _particles(star, count, box, imperfections.preferred, rng)
    specimen = _Specimen(truth, particles, imperfections, rng)
    noise_sd = None
    with atomic_path(stack) as path, _new_stack(path, count, box) as file:
        for rows in np.array_split(np.arange(count), -(-count // 500)):
            ctf = specimen.ctf(rows)
            molecules = specimen.molecules(rows)
            noise_sd = _filtered(molecules, ctf).std() / np.sqrt(snr) if noise_sd is None else noise_sd
            images = _filtered(specimen.scenes(molecules, rows), ctf) + noise_sd * specimen.noise(rows, ctf)
            file.write(images.astype(np.float32).tobytes())
    particles.write(star)
    truth.contrast = specimen.contrast
    truth.junk = specimen.is_junk
    return truth


class _Specimen:
    """What is really in the microscope, of which `recorded` is the file's account."""

    def __init__(self, truth: Simulation, recorded: Particles, flaws: Imperfections, rng: np.random.Generator) -> None:
        count = len(recorded)
        self.truth = truth
        self.flaws = flaws
        self.noise_rng = rng
        (self.rng,) = rng.spawn(1)  # so that a seed gives the same white noise whatever the imperfections
        normal = self.rng.normal
        turns = Rotation.from_rotvec(normal(0, flaws.angle_sd, (count, 3)), degrees=True)
        self.rotation = turns.as_matrix() @ recorded.rotation
        self.origin = recorded.origin + normal(0, flaws.shift_sd, (count, 2))
        self.contrast = self.rng.lognormal(-(flaws.contrast_sd**2) / 2, flaws.contrast_sd, count)
        self.level = self.rng.lognormal(0, flaws.noise_sd, count)[np.arange(count) // _IN_A_MICROGRAPH]
        self.bfactor = normal(0, flaws.bfactor_sd, count)
        self.is_junk = self.rng.random(count) < flaws.junk
        actual = Particles(recorded.path, recorded.table.copy(), recorded.optics)
        actual.table[["rlnDefocusU", "rlnDefocusV"]] += normal(0, flaws.defocus_sd, (count, 1))
        k = np.stack(np.meshgrid(np.fft.rfftfreq(truth.box), np.fft.fftfreq(truth.box)), -1) * truth.box / _LENGTH
        self.frequency = torch.tensor(np.linalg.norm(k, axis=-1), dtype=torch.float32)
        self.transfer = Transfer(Optics(actual), 0, k.reshape(-1, 2))

    def ctf(self, rows: np.ndarray) -> torch.Tensor:
        envelope = torch.exp(-torch.tensor(self.bfactor[rows, None, None]).float() * self.frequency**2 / 4)
        return self.transfer.ctf(rows).view_as(envelope) * envelope

    def molecules(self, rows: np.ndarray) -> torch.Tensor:
        return self.truth._projections(self.truth.latent[rows], self.rotation[rows], -self.origin[rows] / _LENGTH)

    def scenes(self, molecules: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """With junk in the place of some molecules, neighbours beside them, and each one's contrast."""
        rng = self.rng
        truth = self.truth
        scenes = molecules * torch.tensor(~self.is_junk[rows, None, None])
        if (is_ice := self.is_junk[rows] & (rng.random(len(rows)) < 0.5)).any():
            # A random walk of Gaussians makes a lump of the molecule's size, with more than its mass.
            walk = rng.normal(0, _WIDTH, (is_ice.sum(), 30, 2)).cumsum(1)
            scenes[is_ice] = truth._drawn(walk - walk.mean(1, keepdims=True), rng.uniform(0.5, 2, walk.shape[:2]))
        for _ in range(int(self.flaws.neighbours)):
            place = rng.uniform(0.55, 0.75, len(rows)) * np.exp(2j * np.pi * rng.random(len(rows)))
            rotation = Rotation.random(len(rows), rng=rng).as_matrix()
            scenes += truth._projections(rng.choice(truth.latent, len(rows)), rotation, np.c_[place.real, place.imag])
        return scenes * torch.tensor(self.contrast[rows, None, None]).float()

    def noise(self, rows: np.ndarray, ctf: torch.Tensor) -> np.ndarray:
        """Of variance 1 in a typical micrograph."""
        box = self.truth.box
        noise = self.noise_rng.standard_normal((len(rows), box, box), np.float32)
        if self.flaws.coloured:
            ice = 2 * ctf.square() * torch.exp(-self.frequency * _ICE_LENGTH)
            power = 1 + ice + 5 * torch.exp(-self.frequency * _BACKGROUND_LENGTH)
            noise = _filtered(torch.from_numpy(noise), (power / power.mean()).sqrt())
        return noise * self.level[rows, None, None].astype(np.float32)


def _filtered(images: torch.Tensor, gain: torch.Tensor) -> np.ndarray:
    return torch.fft.irfft2(torch.fft.rfft2(images) * gain, images.shape[1:]).numpy()


def _new_stack(path: Path, count: int, box: int) -> BinaryIO:
    """Open at its first image. Writing through a memory map would end the process on a full disk."""
    with mrcfile.new_mmap(path, (count, box, box), mrc_mode=2) as stack:
        stack.set_image_stack()
        stack.voxel_size = _LENGTH / box
    file = path.open("r+b")
    file.seek(Stack.open(path).offset)
    return file


def _particles(path: Path, count: int, box: int, preferred: float, rng: np.random.Generator) -> Particles:
    table = pd.DataFrame({"rlnImageName": [f"{i + 1}@particles.mrcs" for i in range(count)], "rlnOpticsGroup": 1})
    table[["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]] = Rotation.random(count, rng=rng).as_euler("ZYZ", True)
    table[["rlnOriginXAngst", "rlnOriginYAngst"]] = rng.uniform(-4, 4, (count, 2))
    table[["rlnDefocusU", "rlnDefocusV"]] = rng.uniform(8000, 20000, (count, 1)) + np.array([300, -300])
    table["rlnDefocusAngle"] = rng.uniform(0, 180, count)
    if preferred:
        stuck = rng.random(count) < preferred
        table.loc[stuck, ["rlnAngleRot", "rlnAngleTilt"]] = rng.normal(_PREFERRED_VIEW, 12, (stuck.sum(), 2))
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
