"""Changes of a map that are no change of its shape."""

import itertools

import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Spectra

# The rows of `tangents`.
CONTRAST = 0
TURNS = slice(1, 4)
SHIFTS = slice(4, 7)
POSE = slice(1, 7)
TANGENTS = 9


def gradient(volume: Tensor) -> Tensor:
    """Along x, y and z, for each pixel."""
    spectra = Spectra(len(volume))
    k = 2j * torch.pi * torch.fft.fftfreq(len(volume), dtype=torch.float32)
    spectrum = spectra.of(volume) * (spectra.shell < spectra.shells - 1)
    return torch.stack(
        [spectra.volume(spectrum * along) for along in (k[: spectra.shells], k[:, None], k[:, None, None])]
    )


def positions(box: int) -> Tensor:
    """The x, y and z of each voxel, in pixels from the centre."""
    x = torch.arange(box, dtype=torch.float32) - box // 2
    return torch.stack(torch.meshgrid(x, x, x, indexing="ij")[::-1])


def radius(volume: Tensor) -> float:
    """The rms distance of the map's power from the centre, in units of the box."""
    power = volume.square() + 1e-30
    return float(((positions(len(volume)).square().sum(0) * power).sum() / power.sum()).sqrt()) / len(volume)


def motions(volume: Tensor) -> Tensor:
    """The derivatives by turns about x, y and z, in radians, by shifts along them, in pixels, and by magnification."""
    slope = gradient(volume)
    x = positions(len(volume))
    return -torch.cat([torch.linalg.cross(x, slope, dim=0), slope, (x * slope).sum(0, keepdim=True)])


def tangents(volume: Tensor) -> Tensor:
    """The derivatives by the contrast, the `motions`, and the sharpness (a B-factor)."""
    spectra = Spectra(len(volume))
    sharper = spectra.filtered(volume, (spectra.shell / spectra.shells).square().float())
    return torch.cat([volume[None], motions(volume), sharper[None]])


class RigidSpan:
    """The span of what a rigid molecule can show as differences between maps.

    It holds the consensus under any radial filter, its `motions` to second order, and every spherical map, which is
    what junk adds up to. Distances are those of the images, which have `precision` in each voxel, weighted by `mask`.
    """

    def __init__(self, consensus: Tensor, mask: Tensor, precision: Tensor) -> None:
        self.spectra = spectra = Spectra(len(consensus))
        self.mask = mask
        self.root = precision.sqrt()
        first = motions(consensus)
        second = (motions(volume)[axis:] for axis, volume in enumerate(first))
        point = (positions(spectra.box) == 0).all(0).float()
        shells = range(1, int(spectra.shell[precision > 0].max()) + 1)
        radial = (
            spectra.volume(spectrum * (spectra.shell == shell))
            for spectrum, shell in itertools.product(spectra.of(torch.stack([consensus, point])), shells)
        )
        volumes = itertools.chain(first, *second, radial)
        basis = torch.stack([(mask * spectra.filtered(volume, self.root)).flatten() for volume in volumes])
        self._basis = torch.nn.functional.normalize(basis, eps=1e-30)
        self._inverse = torch.linalg.pinv((self._basis @ self._basis.T).double(), rtol=1e-4, hermitian=True).float()

    def shape_of(self, changes: Tensor) -> Tensor:
        """Maps, (..., box, box, box), less their rigid part and what lies outside the mask."""
        whitened = self.shape_of_whitened(self.spectra.filtered(changes, self.root))
        return self.mask * self.spectra.filtered(whitened, torch.where(self.root > 0, 1 / self.root, 0))

    def shape_of_whitened(self, changes: Tensor) -> Tensor:
        """The same for maps whose noise is white."""
        masked = (self.mask * changes).flatten(-3)
        return (masked - masked @ self._basis.T @ self._inverse @ self._basis).view_as(changes)
