"""Central slices of several volumes at once, in units of the noise, and their adjoint.

A fit takes a dozen slices of each particle in each of its passes. Their volumes are small changes to the consensus, and
need be right to a few percent only. So the nearest voxel of a fine grid will do, and is ten times as fast.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.cryoem.imaging import ranks
from torchcal.cryoem.imaging.fourier import Spectra
from torchcal.cryoem.imaging.stream import Batch, Stream

_FINEST_GRID = 128  # unless that would be less than twice the box
_PIXELS_AT_ONCE = 2**16  # on the CPU, whose cache then holds their slices


class Grid:
    """The half of a box's Fourier transform with x ≥ 0, sampled on `size` points along each axis, and flattened."""

    def __init__(self, box: int, device: torch.device, size: int | None = None) -> None:
        self.box = box
        self.device = device
        self.size = size or max(2 * box, min(4 * (3 * box // 4), _FINEST_GRID))
        self.shape = self.size, self.size, self.size // 2 + 1
        self.voxels = self.shape[0] * self.shape[1] * self.shape[2]
        x = torch.arange(box, device=device) - box // 2
        place = x % self.size
        self._inside = place[:, None, None], place[:, None], place
        # These signs move the origin of the frequencies z and y to the middle of the grid.
        sign = 1 - 2 * (x % 2)
        self._centring = sign[:, None, None] * sign[:, None]

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, self.voxels, dtype=torch.complex64, device=self.device)

    def transform(self, volumes: Tensor) -> Tensor:
        grids = self.zeros(len(volumes))
        padded = torch.zeros([self.size] * 3, dtype=torch.float32, device=self.device)
        for grid, volume in zip(grids, volumes, strict=True):
            padded[self._inside] = volume.to(padded) * self._centring
            grid.copy_(torch.fft.rfftn(padded).flatten())
        return grids

    def adjoint(self, grids: Tensor) -> Tensor:
        """Of `transform`, summed over the ranks. It spoils `grids`."""
        grids = grids.view(-1, *self.shape)
        grids[..., 0] *= 2  # the inverse transform counts every other plane twice
        volumes = [torch.fft.irfftn(grid, [self.size] * 3, norm="forward")[self._inside] for grid in grids]
        return ranks.total((torch.stack(volumes) * self._centring / 2).cpu())

    def nearest(self, frequencies: Tensor, planes: Tensor) -> tuple[Tensor, Tensor]:
        """The voxel of each particle's pixels, flattened; and their signs, −1 where it is that of the Friedel mate."""
        half = self.size // 2
        x, y, z = (planes.permute(2, 0, 1) * (self.size / self.box) @ frequencies.T).round_().clamp_(1 - half, half - 1)
        sign = torch.ones_like(x).copysign_(x)
        offset = x.int().add_(y.int(), alpha=self.shape[2]).add_(z.int(), alpha=self.shape[2] * self.size)
        return offset.mul_(sign.int()).add_(half * self.shape[2] * (1 + self.size)).flatten().long(), sign


class Images(NamedTuple):
    """A few whitened images, each as a row of pixels in the order of their rings.

    A pixel that lies at x < 0 in the map is replaced by its Friedel mate. Inner products do not notice.
    """

    rows: Tensor
    pixels: Tensor  # (pixels,): their flat places in a `Batch`
    rings: Tensor  # (pixels,)
    frequencies: Tensor  # (pixels, 2)
    planes: Tensor  # (particles, 2, 3)
    voxels: Tensor  # (particles · pixels,): in the `Grid` of their stream
    sign: Tensor  # (particles, pixels): −1 for a Friedel mate
    gain: Tensor  # (particles, pixels): |CTF| over the sd of the noise
    values: Tensor  # (particles, pixels), complex

    def design(self, *transforms: Tensor) -> Tensor:
        """(particles, columns, 2 pixels): the slices of all `transforms` and, as the last column, the image."""
        columns = self.values.new_empty(sum(map(len, transforms)) + 1, len(self.voxels))
        for source, to in zip(transforms, columns[:-1].split([len(part) for part in transforms]), strict=True):
            torch.gather(source, 1, self.voxels.expand(len(source), -1), out=to)
        columns[-1] = self.values.flatten()
        design = torch.view_as_real(columns).view(len(columns), len(self.rows), -1)
        design[:-1] *= torch.stack([self.gain, self.gain], 2).flatten(1)
        return design.transpose(0, 1)

    def slices_at(self, planes: Tensor, grid: Grid, transforms: Tensor) -> Tensor:
        """The columns that `transforms` would have in the design if the poses were `planes`."""
        voxels, sign = grid.nearest(self.frequencies, planes)
        slices = transforms.gather(1, voxels.expand(len(transforms), -1)).unflatten(1, sign.shape)
        return _scaled(slices, self.gain, sign * self.sign).flatten(2).transpose(0, 1)

    def unmirrored(self, row: Tensor) -> Tensor:
        """The complex pixels of one combination of the design's columns, (particles, 2 pixels)."""
        return torch.view_as_complex(_scaled(_complex(row), torch.ones_like(self.gain), self.sign))

    def back_project(self, grid: Grid, sums: Tensor, columns: Tensor, symmetry: Tensor) -> None:
        """Adds to `sums` the adjoint of the slices, applied to `columns`, (particles, len(sums), 2 pixels)."""
        values = _complex(columns).transpose(0, 1)
        for turn in symmetry.to(self.planes):
            voxels, sign = grid.nearest(self.frequencies, self.planes @ turn)
            terms = torch.view_as_complex(_scaled(values, self.gain, sign * self.sign))
            sums.scatter_add_(1, voxels.expand(len(sums), -1), terms.flatten(1))


@dataclass(frozen=True)
class Whitened:
    """The images of `stream` from shell 1 to `last_shell`, with noise of unit variance in each real number."""

    stream: Stream
    last_shell: int
    spectrum: Tensor  # (shells,): the noise's mean square in a complex pixel
    level: Tensor  # (particles,): a factor on that

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.stream.box, self.stream.device)

    def of_half(self, wanted: int | None) -> Iterator[Images]:
        """None stands for both."""
        for _, batch in self.stream.of_half(wanted):
            most = len(batch.rows) if batch.values.is_cuda else max(1, _PIXELS_AT_ONCE // self.last_shell**2)
            for start in range(0, len(batch.rows), most):
                rows, values, weights, planes = (part[start : start + most] for part in batch[:-1])
                yield self.images(Batch(rows, values, weights, planes, batch.rings))

    def images(self, batch: Batch) -> Images:
        pixels, frequencies = _half_disc(batch.rings, self.last_shell)
        rings = batch.rings.flatten()[pixels]
        noise = torch.outer(self.level[batch.rows].to(batch.weights), self.spectrum.to(batch.weights)[rings])
        root = (2 / noise).sqrt()
        chosen = pixels.expand(len(batch.rows), -1)
        ctf = batch.weights.flatten(1).gather(1, chosen).sqrt()
        planes = batch.planes.float()
        voxels, sign = self.grid.nearest(frequencies, planes)
        values = _scaled(batch.values.flatten(1).gather(1, chosen), root / ctf.clamp(min=1e-10), sign)
        gain = ctf * root
        return Images(batch.rows, pixels, rings, frequencies, planes, voxels, sign, gain, torch.view_as_complex(values))

    def precision(self, weights: Tensor) -> Tensor:
        """What the mean particle tells of each voxel of a map's orthonormal transform, laid out as by `Spectra`.

        A poorly seen voxel gets a tenth of its shell's mean, so that a fit takes no long step there.
        """
        stream = self.stream
        grid = Grid(stream.box, stream.device, stream.box + stream.box % 2)
        sums = grid.zeros(1)
        for images in self.of_half(None):
            gain = images.gain * weights[images.rows, None].to(images.gain)
            images.back_project(grid, sums, torch.stack([gain, 0 * gain], -1).flatten(1)[:, None], stream.symmetry)
        spectra = Spectra(stream.box)
        precision = spectra.of(grid.adjoint(sums)[0]).abs() / float(weights.sum() * len(stream.symmetry))
        mean = spectra.sums(precision) / spectra.counts
        mean[0] = mean[1]  # which is not seen either, and must not be divided by
        return precision.maximum(spectra.spread(0.1 * mean)) * (spectra.shell <= self.last_shell)


def _half_disc(rings: Tensor, last_shell: int) -> tuple[Tensor, Tensor]:
    """The flat places of one pixel of each Friedel pair, ring by ring, and their frequencies (x, y)."""
    reach = rings.shape[1] - 1
    place = rings.flatten().argsort(stable=True)
    x = place % (reach + 1)
    y = place // (reach + 1) - reach
    used = (rings.flatten()[place] <= last_shell) & ((x > 0) | (y > 0))
    return place[used], torch.stack([x, y], 1)[used].float()


def _scaled(values: Tensor, factor: Tensor, sign: Tensor) -> Tensor:
    """The real and imaginary parts of `values` times `factor`, conjugated where `sign` is −1."""
    return torch.view_as_real(values) * torch.stack([factor, factor * sign], -1)


def _complex(rows: Tensor) -> Tensor:
    return torch.view_as_complex(rows.unflatten(-1, (-1, 2)))
