"""Particle images as batches of centred, CTF-weighted spectra."""

import copy
import math
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging import budget, ranks
from torchcal.cryoem.imaging.optics import Optics, Transfer
from torchcal.cryoem.imaging.symmetry import point_group
from torchcal.errors import InputError, TorchcalWarning
from torchcal.ops.voxel import Slices, fresh, voxel_gather

SMALLEST_BOX = 8
SAME_LENGTH = 0.02  # by which two fields of view may differ, as they do once a pixel size has been calibrated


class Batch(NamedTuple):
    """Particles of one half-set and one image geometry, in the layout of the voxel operators."""

    rows: Tensor
    values: Tensor  # CTF · image
    weights: Tensor  # CTF²
    planes: Tensor  # in the voxels of an unpadded grid
    rings: Tensor  # the shell of each pixel

    def project(self, grid: Tensor, pad: int) -> Tensor:
        """The central slices of `Lattice.to_grid(volume)`."""
        ones = grid.new_ones(len(self.rows), 1, 1)
        everywhere = self.rings.new_zeros(grid.shape[1] ** 2)
        slices = Slices(pad * self.planes, ones, ones[..., :0], everywhere)
        return voxel_gather(grid, self.values.shape[2] - 1, slices, torch.float32)[0]


class Stream:
    """This rank's share of the particles. Making one checks everything but the pixels themselves."""

    def __init__(
        self,
        particles: Particles,
        box: int | None = None,
        sym: str = "C1",
        memory: float | str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.particles = particles
        self.device = _usable(device)
        self.rotation = particles.rotation
        self.origin = particles.origin
        self.half = particles.half
        self.optics = Optics(particles)
        self.stacks, self.stack, self.place = particles.images
        if not self.optics.has_ctf:
            warnings.warn(f"{particles.path} has no defocus, so no CTF is corrected.", TorchcalWarning, stacklevel=3)
        self.symmetry = torch.tensor(point_group(sym), device=self.device)
        self.budget = budget.in_bytes(memory, self.device)
        if len(particles) < 2:
            raise InputError(f"{particles.path} has one particle, and two half-sets need more.")
        geometry = np.column_stack([np.array([s.box for s in self.stacks])[self.stack], particles.pixel_size])
        self.geometries, self.geometry, counts = np.unique(geometry, axis=0, return_inverse=True, return_counts=True)
        full_box, pixel_size = self.geometries[counts.argmax()]
        self.full_box = int(full_box)
        self.length = float(full_box * pixel_size)
        self.box = self.full_box if box is None else box
        if not SMALLEST_BOX <= self.box <= self.full_box:
            raise InputError(f"The box must be from {SMALLEST_BOX} to the images' {self.full_box}, not {self.box}.")
        # Room for batches. A large one spreads the cost of bringing the grid through the cache.
        self.room = min(self.budget // 5, 2**30)
        self.batch_size = self._fitting(14 * self.box**2, 2500)
        self._saved: _Saved | None = None

    @property
    def pixel_size(self) -> float:
        return self.length / self.box

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        """Half-sets and batches. The next batch may reuse the memory of the last."""
        return self._read() if self._saved is None else self._saved.load(self.device, None)

    def of_half(self, half: int | None) -> Iterator[tuple[int, Batch]]:
        """Of a saved stream. None stands for both."""
        assert self._saved is not None
        return self._saved.load(self.device, half)

    def saved(self, box: int, change: Callable[[int, Batch], Batch] | None = None) -> "Stream":
        """The same particles in a smaller box, or changed, in a temporary file, for work of many passes."""
        other = copy.copy(self)
        if box != self.box or self._saved is None:
            other.box = box
            other._saved = None
            other.batch_size = self._fitting(400 * box**2, 500)
        other._saved = _Saved((half, change(half, batch) if change else batch) for half, batch in other)
        return other

    def cropped(self, box: int) -> "Stream":
        """A saved stream in a smaller box, without reading the images again."""
        if box == self.box:
            return self

        def crop(half: int, batch: Batch) -> Batch:
            middle = batch.rings.shape[1] - 1
            reach = int((batch.rings[middle] <= (box - 1) // 2).sum()) - 1
            near = ..., slice(middle - reach, middle + reach + 1), slice(reach + 1)
            rings = batch.rings[near]
            inside = rings <= box // 2
            values = batch.values[near] * inside * (box / self.box) ** 3  # which keeps the map's grey values
            return Batch(batch.rows, values, batch.weights[near] * inside, batch.planes, rings.clamp(max=box // 2))

        other = self.saved(self.box, crop)
        other.box = box
        return other

    def _fitting(self, bytes_each: int, most: int) -> int:
        return max(1, min(most, self.room // 2 // bytes_each))

    def _read(self) -> Iterator[tuple[int, Batch]]:
        rank, count = ranks.place()
        order = np.lexsort((self.place, self.stack, self.optics.group, self.half, self.geometry))
        order = np.array_split(order, count)[rank]
        for alike in _runs(order, self.geometry):
            sampling = _Sampling(self, *self.geometries[self.geometry[alike[0]]])
            for half in _runs(alike, self.half):
                for rows in np.split(half, range(self.batch_size, len(half), self.batch_size)):
                    yield int(self.half[rows[0]]), sampling.batch(rows)


class _Sampling:
    """The frequencies that images of one box and pixel size give to the map."""

    def __init__(self, stream: Stream, box: float, pixel_size: float) -> None:
        self.stream = stream
        self.box = int(box)
        self.pixel_size = pixel_size
        self.step = stream.length / (box * pixel_size)
        self.reach = reach = min((self.box - 1) // 2, int((stream.box - 1) / 2 / self.step + 1e-6))
        kx, ky = np.meshgrid(np.arange(reach + 1), np.arange(-reach, reach + 1))
        radius = np.hypot(kx, ky)
        # Of each Friedel pair, one pixel counts.
        used = (radius * self.step <= stream.box / 2) & (radius <= box / 2) & ((kx > 0) | (ky >= 0))
        share = np.where(radius > 0, used, 0.5).ravel()
        self.k = np.stack([kx.ravel(), ky.ravel()], 1) / (box * pixel_size)
        self.share = torch.tensor(share, dtype=torch.float32, device=stream.device)
        self.rings = torch.tensor(np.round(radius * self.step).clip(max=stream.box // 2), device=stream.device).long()
        # The map's grey values do not depend on the box that it is given.
        self.gain = (pixel_size * stream.full_box / stream.length) ** 2 * (stream.box / stream.full_box) ** 3
        self.transfer: Transfer | None = None
        shape = stream.batch_size, len(self.k)
        self.values, self.weights = (fresh(shape, dtype, stream.device) for dtype in (torch.complex64, torch.float32))

    def batch(self, rows: np.ndarray) -> Batch:
        stream = self.stream
        shape = (len(rows), *self.rings.shape)
        values = self.values[: len(rows)]
        weights = self.weights[: len(rows)]
        done = 0
        cached = 2**22 if values.is_cuda else 2**19 * min(torch.get_num_threads(), 8)  # pixels
        few = max(1, cached // self.box**2)
        for run in _runs(rows, stream.optics.group):
            for part in np.array_split(run, math.ceil(len(run) / few)):
                self._fill(part, values[done : done + len(part)], weights[done : done + len(part)])
                done += len(part)
        planes = self.step * stream.optics.magnification[stream.optics.group[rows]].mT @ stream.rotation[rows, :2]
        planes = torch.tensor(planes, device=stream.device)
        return Batch(torch.tensor(rows), values.view(shape), weights.view(shape), planes, self.rings)

    def _fill(self, rows: np.ndarray, values: Tensor, weights: Tensor) -> None:
        stream = self.stream
        reach = self.reach
        group = stream.optics.group[rows[0]]
        if self.transfer is None or self.transfer.group != group:
            self.transfer = Transfer(stream.optics, group, self.k, stream.device)
            self.common = torch.polar(self.gain * self.share, -self.transfer.odd)
        parts = [stream.stacks[stream.stack[run[0]]].read(stream.place[run]) for run in _runs(rows, stream.stack)]
        spectra = torch.fft.rfft2(torch.from_numpy(np.concatenate(parts) if parts[1:] else parts[0]).to(stream.device))
        if len(bad := rows[(~spectra[:, 0, 0].isfinite()).cpu().numpy()]):
            raise InputError(
                f"The image {stream.particles.table.rlnImageName.iloc[bad[0]]} has NaN or infinite pixels."
            )
        centre = torch.tensor(self.box // 2 - stream.origin[rows] / self.pixel_size, device=stream.device)
        k = torch.arange(-reach, reach + 1, device=stream.device)
        shift = torch.exp(2j * torch.pi / self.box * centre[..., None] * k).to(values)
        image = values.view(-1, *self.rings.shape)
        torch.mul(spectra[:, self.box - reach :, : reach + 1], shift[:, 1, :reach, None], out=image[:, :reach])
        torch.mul(spectra[:, : reach + 1, : reach + 1], shift[:, 1, reach:, None], out=image[:, reach:])
        image *= shift[:, 0, None, reach:]
        values *= self.common
        ctf = self.transfer.ctf(rows)
        values *= stream.optics.scale[rows, None].sign().to(ctf) if stream.optics.premultiplied[group] else ctf
        torch.mul(ctf.square_(), self.share, out=weights)


class _Saved:
    def __init__(self, batches: Iterator[tuple[int, Batch]]) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.halves = []
        weakref.finalize(self, self.file.close)
        for half, batch in batches:
            self.halves.append((half, self.file.tell()))
            for tensor in batch:
                np.save(self.file, tensor.cpu().numpy())

    def load(self, device: torch.device, wanted: int | None) -> Iterator[tuple[int, Batch]]:
        for half, offset in self.halves:
            if wanted not in (None, half):
                continue
            self.file.seek(offset)
            rows, *others = (torch.from_numpy(np.load(self.file)) for _ in Batch._fields)
            yield half, Batch(rows, *(tensor.to(device) for tensor in others))


def _runs(rows: np.ndarray, key: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, np.flatnonzero(np.diff(key[rows])) + 1) if len(rows) else []


def _usable(name: torch.device | str) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=name)
        probe.item()
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from None
    return probe.device
