"""Central slices into a Fourier volume and out of it, and a weighted least-squares fit in every voxel.

A grid of size G holds frequencies (x, y, z) at `[z + G//2 − first, y + G//2, x]`, for x ≥ 0 and the planes from `first`
on. Its last axis holds float64 channels: the real parts of the data columns, their imaginary parts, and the density
columns. Pixel (kx, ky) is stored at `[ky + reach, kx]`, for kx ≥ 0, and lies at kx·plane₀ + ky·plane₁. With s the
trilinear share of a voxel, insertion adds

    s · value · data[particle, band, :]    and    s · weight · density[particle, band, :]

for each pixel and for its Friedel mate. The column kx = 0 holds its own mates, so it counts twice.
A voxel's band is `band_of[x² + y² + z²]`, and voxels beyond that table are left alone.
"""

import ctypes
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchcal.ops import backend
from torchcal.ops.trial import Kernel, Normal

MOST_TERMS = 12


class Slices(NamedTuple):
    """Where particles' pixels go, and with what coefficients."""

    planes: Tensor  # (particles, 2, 3)
    data: Tensor  # (particles, bands, data columns)
    density: Tensor  # (particles, bands, density columns)
    band_of: Tensor
    first: int = 0


def fresh(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros from the start of a cache line. NumPy's are untouched huge pages, with far fewer faults than torch's."""
    if device.type != "cpu" or not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = np.zeros(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)


def voxel_insert(grid: Tensor, values: Tensor, weights: Tensor, slices: Slices) -> None:
    """Adds complex `values` and real `weights`, of shape (particles, 2 reach + 1, reach + 1), to `grid` in place."""
    _check(grid, values, weights, slices)
    if KERNEL.serves(grid.device):
        _run("voxel_insert", grid, values.resolve_conj().contiguous(), weights.resolve_neg().contiguous(), slices)
    else:
        voxel_insert_twin(grid, values, weights, slices)


def voxel_gather(grid: Tensor, reach: int, slices: Slices, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """The adjoint of `voxel_insert`: values and weights. With the plane x = 0 halved, it interpolates the grid."""
    weights = grid.new_zeros(len(slices.planes), 2 * reach + 1, reach + 1, dtype=dtype)
    values = torch.zeros_like(weights, dtype=dtype.to_complex())
    _check(grid, values, weights, slices)
    if not KERNEL.serves(grid.device):
        exact_values, exact_weights = voxel_gather_twin(grid, reach, slices)
        return exact_values.to(values), exact_weights.to(weights)
    _run("voxel_gather", grid, values, weights, slices)
    return values, weights


def voxel_solve(grid: Tensor, terms: int, ridge: float, kept: int = 1) -> tuple[Tensor, Tensor]:
    """Solves A x = b for each system of each voxel, with ridge · A₀₀ added to the diagonal of the slopes alone.

    A system has `terms` data columns, b, and the rows of A's lower triangle as its density columns. Returns the
    average b₀/A₀₀ followed by the first `kept` elements of x, as (systems, 1 + kept, ...), and A₀₀, as (systems, ...).
    Both are in single precision. Where A₀₀ is zero, so is the solution.
    """
    solution, weight = new_solution(_systems(grid, terms, kept), kept, grid.shape[:-1], grid.device)
    voxel_solve_into(solution, weight, grid, terms, ridge)
    return solution, weight


def new_solution(systems: int, kept: int, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    return fresh((systems, 1 + kept, *shape), torch.complex64, device), fresh((systems, *shape), torch.float32, device)


def voxel_solve_into(solution: Tensor, weight: Tensor, grid: Tensor, terms: int, ridge: float, first: int = 0) -> None:
    """`voxel_solve`, written to a `new_solution` on any device. The grid holds its planes from `first` on."""
    kept = solution.shape[1] - 1
    systems = _systems(grid, terms, kept)
    _require_grid(grid)
    _refuse_derivatives(grid)
    slab = solution[:, :, first : first + len(grid)]
    slab_weight = weight[:, first : first + len(grid)]
    if not (
        (solution.dtype, weight.dtype) == (torch.complex64, torch.float32)
        and solution.is_contiguous()
        and weight.is_contiguous()
        and solution[:, 0].shape == weight.shape
        and slab_weight.shape == (systems, *grid.shape[:-1])
    ):
        raise ValueError(f"A solution of shape {tuple(solution.shape)} cannot hold that of a grid {tuple(grid.shape)}.")
    is_native = KERNEL.serves(grid.device)
    if not is_native or {solution.device, weight.device} != {grid.device}:
        parts = (voxel_solve if is_native else voxel_solve_twin)(grid, terms, ridge, kept)
        for to, part in zip((slab, slab_weight), parts, strict=True):
            to.copy_(part)
    elif slab_weight.numel():
        pointers = (tensor.data_ptr() for tensor in (grid, slab, slab_weight))
        job = _SolveJob(*pointers, slab_weight[0].numel(), weight[0].numel(), systems, terms, kept, ridge)
        backend.run("voxel_solve", job, grid.device)


def channels_of(terms: int) -> int:
    """Of one system: the real and the imaginary parts of b, and the lower triangle of A."""
    return 2 * terms + terms * (terms + 1) // 2


def _systems(grid: Tensor, terms: int, kept: int) -> int:
    width = channels_of(terms)
    if not 0 <= kept <= terms or not 1 <= terms <= MOST_TERMS or grid.shape[-1] % width:
        raise ValueError(f"Cannot keep {kept} of {terms} terms (at most {MOST_TERMS}) from {grid.shape[-1]} channels.")
    return grid.shape[-1] // width


def voxel_insert_twin(grid: Tensor, values: Tensor, weights: Tensor, slices: Slices) -> None:
    """`voxel_insert` in plain torch."""
    for pixel, voxel, share, sign, data, density in _stencil(grid, values.shape[-1] - 1, slices):
        value = share * values.flatten()[pixel, None]
        weight = share * weights.flatten()[pixel, None]
        terms = torch.cat([value.real * data, sign * value.imag * data, weight * density], 1)
        grid.view(-1, grid.shape[-1]).index_add_(0, voxel, terms)


def voxel_gather_twin(grid: Tensor, reach: int, slices: Slices) -> tuple[Tensor, Tensor]:
    """`voxel_gather` in plain torch."""
    sums = grid.new_zeros(len(slices.planes) * (2 * reach + 1) * (reach + 1), 3)
    for pixel, voxel, share, sign, data, density in _stencil(grid, reach, slices):
        re, im, weight = grid.flatten(0, 2)[voxel].split([data.shape[1], data.shape[1], density.shape[1]], 1)
        terms = torch.stack([(re * data).sum(1), sign * (im * data).sum(1), (weight * density).sum(1)], 1)
        sums = sums.index_add(0, pixel, share * terms)
    re, im, weight = sums.view(-1, 2 * reach + 1, reach + 1, 3).unbind(-1)
    return torch.complex(re, im), weight


def voxel_solve_twin(grid: Tensor, terms: int, ridge: float, kept: int = 1) -> tuple[Tensor, Tensor]:
    """`voxel_solve` in plain torch, in double precision."""
    systems = grid.shape[-1] // channels_of(terms)
    blocks = grid.tensor_split([systems * terms, 2 * systems * terms], -1)
    re, im, packed = (block.unflatten(-1, (systems, -1)).movedim(-2, 0) for block in blocks)
    q = torch.arange(terms, device=grid.device)
    row = torch.maximum(q[:, None], q)
    column = torch.minimum(q[:, None], q)
    weight = packed[..., 0]
    total = torch.where(weight > 0, weight, torch.inf)[..., None]
    b = torch.complex(re / total, im / total)
    a = packed[..., row * (row + 1) // 2 + column] / total[..., None] + ridge * torch.diag(q > 0).to(grid)
    # Symmetric elimination of the slopes, with the intercept first, as in the kernel.
    diagonal = a.diagonal(0, -2, -1)
    rows = torch.cat([a, torch.view_as_real(b)], -1)
    for i in range(terms):
        pivot = rows[..., i, i]
        unit = rows[..., i, :] / torch.where(pivot > 1e-10 * diagonal[..., i], pivot, torch.inf)[..., None]
        rows = torch.where((q == i)[:, None], unit[..., None, :], rows - rows[..., i, None] * unit[..., None, :])
    x = torch.complex(rows[..., :kept, -2], rows[..., :kept, -1])
    return torch.cat([b[..., :1], x], -1).movedim(-1, 1), weight


def _stencil(grid: Tensor, reach: int, slices: Slices) -> Iterator[tuple[Tensor, Tensor, Tensor, int, Tensor, Tensor]]:
    """For each corner: pixels, their voxels, shares, the sign of the frequency, and the rows of the two tables."""
    depth, size, width, _ = grid.shape
    k = torch.arange(-reach, reach + 1).to(grid)
    points = (torch.cartesian_prod(k, k[reach:]).flip(1) @ slices.planes).flatten(0, 1)
    for sign in (1, -1):
        near = (sign * points[:, 0] > -1).nonzero()[:, 0]
        cell = (sign * points[near]).floor()
        fraction = sign * points[near] - cell
        for corner in grid.new_tensor(list(itertools.product((0, 1), repeat=3))):
            x, y, z = (cell + corner).long().unbind(1)
            row = y + size // 2
            plane = z + size // 2 - slices.first
            square = x * x + y * y + z * z
            held = (x >= 0) & (x < width) & (row >= 0) & (row < size) & (plane >= 0) & (plane < depth)
            held &= square < len(slices.band_of)
            share = (1 - (fraction[held] - corner).abs()).prod(1, keepdim=True)
            entry = near[held] // (len(k) * (reach + 1)), slices.band_of[square[held]]
            voxel = ((plane * size + row) * width + x)[held]
            yield near[held], voxel, share, sign, slices.data[entry], slices.density[entry]


def _require_grid(grid: Tensor) -> None:
    if grid.dtype != torch.float64 or not grid.is_contiguous():
        raise TypeError("The grid must be a contiguous float64 tensor.")


def _refuse_derivatives(*tensors: Tensor) -> None:
    for tensor in tensors:
        if (tensor.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("The native voxel operators have no derivatives. Their twins do.")


def _check(grid: Tensor, values: Tensor, weights: Tensor, slices: Slices) -> None:
    planes, data, density, band_of, _ = slices
    tensors = grid, values, weights, planes, data, density, band_of
    _require_grid(grid)
    _refuse_derivatives(*tensors)
    if weights.dtype not in (torch.float32, torch.float64) or values.dtype != weights.dtype.to_complex():
        raise TypeError(f"Expected complex values and real weights of one precision: {values.dtype}, {weights.dtype}.")
    if {planes.dtype, data.dtype, density.dtype} != {torch.float64} or band_of.dtype != torch.int64:
        raise TypeError("The planes and the tables must be float64, and band_of int64.")
    if len({tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"Devices differ: {[str(tensor.device) for tensor in tensors]}.")
    if not (
        [tensor.ndim for tensor in tensors] == [4, 3, 3, 3, 3, 3, 1]
        and values.shape == weights.shape == (len(planes), 2 * values.shape[2] - 1, values.shape[2])
        and planes.shape[1:] == (2, 3)
        and data.shape[:2] == density.shape[:2] == (len(planes), data.shape[1])
        and grid.shape[2:] == (grid.shape[1] // 2 + 1, 2 * data.shape[2] + density.shape[2])
    ):
        raise ValueError(f"The shapes do not fit together: {[tuple(tensor.shape) for tensor in tensors]}.")
    if ((band_of < 0) | (band_of >= data.shape[1])).any():
        raise ValueError(f"band_of must index the tables' {data.shape[1]} band(s).")
    area = torch.linalg.cross(planes[:, 0], planes[:, 1]).norm(dim=1)
    if not ((area > 1e-6) & (planes.abs().flatten(1).amax(1) < 1e6)).all():
        raise ValueError("Each plane needs two finite, independent axes.")


_POINTERS = ("grid", "values", "weights", "planes", "data", "density", "band_of")
_SIZES = ("particles", "reach", "size", "first", "depth", "radii", "bands", "data_columns", "density_columns")


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/voxel/moments.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int64) for name in (*_SIZES, "is_double")),
    )


class _SolveJob(ctypes.Structure):
    """Mirrors SolveJob."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("moments", "solution", "weight")),
        *((name, ctypes.c_int64) for name in ("voxels", "stride", "systems", "terms", "kept")),
        ("ridge", ctypes.c_double),
    )


def _run(name: str, grid: Tensor, values: Tensor, weights: Tensor, slices: Slices) -> None:
    if values.numel() == 0 or grid.numel() == 0:
        return
    planes, data, density, band_of = (tensor.resolve_neg().contiguous() for tensor in slices[:4])
    job = _Job(
        *(tensor.data_ptr() for tensor in (grid, values, weights, planes, data, density, band_of)),
        particles=len(planes),
        reach=values.shape[2] - 1,
        size=grid.shape[1],
        first=slices.first,
        depth=len(grid),
        radii=len(band_of),
        bands=data.shape[1],
        data_columns=data.shape[2],
        density_columns=density.shape[2],
        is_double=weights.dtype == torch.float64,
    )
    backend.run(name, job, grid.device)


def _exercise(normal: Normal) -> list[Tensor]:
    """One system of two terms, so that all three operators work on the same grid."""
    particles = 12
    reach = 3
    planes = torch.linalg.qr(normal(particles, 3, 2).double()).Q.mT
    slope = normal(particles, 1, 1).double()
    data = torch.cat([slope**0, slope], -1)
    density = torch.cat([data, slope**2], -1)
    slices = Slices(planes, data, density, band_of=planes.new_zeros(reach**2 + 1, dtype=torch.int64))
    re, im, weights = normal(3, particles, 2 * reach + 1, reach + 1)
    grid = planes.new_zeros(8, 8, 5, 7)
    voxel_insert(grid, torch.complex(re, im), weights.abs(), slices)
    return [grid.to(re), *voxel_gather(grid, reach, slices, re.dtype), *voxel_solve(grid, terms=2, ridge=1.0, kept=2)]


KERNEL = Kernel("voxel", _exercise)
