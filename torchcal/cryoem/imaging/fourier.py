"""Between real volumes and the half grids of the voxel operators, and correlations over shells."""

from functools import cached_property

import torch
from torch import Tensor

from torchcal.ops.voxel import fresh
from torchcal.seeds import torch_generator

RESOLVED = 0.143  # the half-set FSC at which the map of all particles correlates 0.5 with the truth
_FLOOR = 1e-3  # of a voxel's weight, over its shell's mean
_BLOCK = 2**18  # voxels that are transformed at once
_RANDOMISED_BELOW = 0.8  # the unmasked FSC at which the random phases start, as in RELION
_SPILL = 2  # shells, over which a mask smears the start of those phases


class Lattice:
    """The Fourier voxels of a box that is padded `pad` times. Shells are counted on the unpadded box."""

    def __init__(self, box: int, pad: int = 1) -> None:
        self.box = box
        self.pad = pad
        self.size = box * pad
        self.shells = box // 2 + 1
        self.shape = self.size, self.size, self.size // 2 + 1
        squares = torch.arange(self.size**2 // 4 + 1)
        self.shell_of_square = (squares.sqrt() / pad).round().long().clamp(max=self.shells - 1)

    @cached_property
    def shell(self) -> Tensor:
        """The shell of each voxel. Those outside the sphere have the number `shells`."""
        k = (torch.arange(self.size) - self.size // 2).square()
        squares = k[:, None, None] + k[:, None] + torch.arange(self.shape[2]).square()
        table = torch.cat([self.shell_of_square, torch.tensor([self.shells])])
        return table[squares.clamp_(max=len(table) - 1)]

    @cached_property
    def counts(self) -> Tensor:
        return self.shell.flatten().bincount()[: self.shells].double()

    def bands(self, count: int) -> Tensor:
        """Which of `count` entries serves each shell: its own, or the last for the shells beyond."""
        return torch.arange(self.shells).clamp(max=count - 1)

    def sums(self, values: Tensor) -> Tensor:
        """Over each shell, with leading dimensions kept."""
        planes = values.flatten(-2)  # threads share these, and short sums keep their precision
        sums = planes.new_zeros(*planes.shape[:-1], self.shells + 1)
        return sums.scatter_add_(-1, self.shell.flatten(1).expand_as(planes), planes)[..., :-1].double().sum(-2)

    def spread(self, per_shell: Tensor) -> Tensor:
        return torch.nn.functional.pad(per_shell.float(), (0, 1))[..., self.shell]

    def across(self, values: Tensor, direction: Tensor) -> Tensor:
        """`values` less their part along `direction` in each shell."""
        share = self.sums(dot(values, direction)) / self.sums(dot(direction, direction)).clamp(min=1e-300)
        return values - self.spread(share) * direction

    def observed(self, weight: Tensor) -> Tensor:
        """A factor that raises each voxel's weight to a thousandth of its shell's mean, and so has no units."""
        floor = self.spread(_FLOOR * self.sums(weight) / self.counts).clamp_(min=1e-30)
        return torch.div(weight, floor.clamp_(min=weight), out=floor)

    @cached_property
    def sphere(self) -> Tensor:
        """A soft mask that falls to zero outside the box's inscribed sphere."""
        x = (torch.arange(self.box, dtype=torch.float32) - self.box // 2).square()
        outside = (x[:, None, None] + x[:, None] + x).sqrt() - self.box / 2
        return (1 + torch.cos(torch.pi * (outside / 3).clamp(0, 1))) / 2

    @cached_property
    def _gridding(self) -> Tensor:
        """Trilinear interpolation multiplies a map by the transform of its stencil, which this undoes."""
        x = torch.sinc((torch.arange(self.box, dtype=torch.float32) - self.box // 2) / self.size).square()
        return self.sphere / (x[:, None, None] * x[:, None] * x)

    @cached_property
    def _centring(self) -> Tensor:
        """`_gridding` and, on an even grid, the signs (−1)^(y + z) that move the frequencies' origin to its middle."""
        sign = 1 - 2 * ((torch.arange(self.box) - self.box // 2) % 2)
        return self._gridding if self.size % 2 else self._gridding * (sign[:, None, None] * sign[:, None])

    def to_map(self, grid: Tensor) -> Tensor:
        """The real map, from gridded values.

        It is transformed an axis at a time, a few planes at once so that they stay in the cache, dropping the padding.
        """
        grid = torch.fft.ifftshift(grid, (-3, -2)) if self.size % 2 else grid
        middle = self.box // 2
        step = max(1, _BLOCK // grid[..., 0, :, :].numel())

        def unpadded(values: Tensor, dim: int, out: Tensor | None = None) -> Tensor:
            parts = values.narrow(dim, self.size - middle, middle), values.narrow(dim, 0, self.box - middle)
            return torch.cat(parts, dim, out=out)

        rows = fresh((*grid.shape[:-2], self.box, self.shape[2]), grid.dtype, grid.device)
        for planes, out in zip(grid.split(step, -3), rows.split(step, -3), strict=True):
            unpadded(torch.fft.ifft(planes, dim=-2), -2, out)
        volume = fresh((*grid.shape[:-3], *[self.box] * 3), grid.dtype.to_real(), grid.device)
        for planes, out in zip(rows.split(step, -2), volume.split(step, -2), strict=True):
            unpadded(torch.fft.irfft(unpadded(torch.fft.ifft(planes, dim=-3), -3), self.size), -1, out)
        return volume.mul_(self._centring)

    def to_grid(self, volume: Tensor) -> Tensor:
        """The channels from which `voxel_gather` takes the central slices of a map."""
        padded = torch.nn.functional.pad(volume * self._gridding, (0, self.size - self.box) * 3)
        grid = torch.fft.fftshift(torch.fft.rfftn(padded.roll([-(self.box // 2)] * 3, (0, 1, 2))), (0, 1))
        grid[..., 0] /= 2
        return torch.view_as_real(grid).double().contiguous()


class Spectra(Lattice):
    """Shells in the order of `rfftn`, for filters and correlations, which need no origin."""

    @cached_property
    def shell(self) -> Tensor:
        k = torch.fft.fftfreq(self.box, 1 / self.box, dtype=torch.float32).square()
        radius = (k[:, None, None] + k[:, None] + k[: self.shape[2]]).sqrt()
        return radius.round().long().clamp(max=self.shells)

    def of(self, volume: Tensor) -> Tensor:
        return torch.fft.rfftn(volume, dim=(-3, -2, -1))

    def volume(self, spectrum: Tensor) -> Tensor:
        return torch.fft.irfftn(spectrum, [self.box] * 3)

    def filtered(self, volumes: Tensor, gain: Tensor) -> Tensor:
        """With a `gain` for each voxel of their spectra."""
        return self.volume(self.of(volumes) * gain)

    def fsc(self, a: Tensor, b: Tensor) -> Tensor:
        def inner(u: Tensor, v: Tensor) -> Tensor:
            terms = dot(u, v)
            terms[..., 0] /= 2  # this plane holds its own mates
            return self.sums(terms)

        return inner(a, b) / (inner(a, a) * inner(b, b)).sqrt().clamp(min=1e-300)

    def masked_fsc(self, a: Tensor, b: Tensor, mask: Tensor | None) -> Tensor:
        """Less the correlation that the mask creates, as measured with random phases (Chen et al., 2013)."""
        plain = self.fsc(a, b)
        if mask is None:
            return plain
        masked = self.fsc(*(self.of(mask * self.volume(half)) for half in (a, b)))
        start = next((shell for shell in range(1, self.shells) if plain[shell] < _RANDOMISED_BELOW), self.shells)
        generator = torch_generator(0)
        scrambled = []
        for half in (a, b):
            phase = self.of(torch.randn(mask.shape, generator=generator, dtype=mask.dtype)).sgn()
            scrambled.append(self.of(mask * self.volume(torch.where(self.shell >= start, half * phase, half))))
        false = self.fsc(*scrambled)
        corrected = ((masked - false) / (1 - false).clamp(min=1e-6)).clamp(-1, 1)
        return torch.where(torch.arange(self.shells) < start + _SPILL, masked, corrected)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Re a b̄."""
    return torch.addcmul(a.real * b.real, a.imag, b.imag)


def wiener(fsc: Tensor) -> Tensor:
    """The factor of least squared error for the map of both half-sets."""
    return 2 * fsc.relu() / (1 + fsc.relu())
