"""Every native operator with its twin, inputs of any size, and the arithmetic that it cannot avoid."""

from collections.abc import Callable
from functools import partial
from math import isqrt
from typing import NamedTuple

import torch

from torchcal.ops import factors, radial, voxel, woods_saxon


class Case(NamedTuple):
    native: Callable
    twin: Callable
    inputs: list  # those that require a gradient get one
    flops: tuple  # of the value and, if there is one, of the adjoint

    def to(self, device):
        return self._replace(inputs=[x.detach().to(device).requires_grad_(x.requires_grad) for x in self.inputs])


def cotangent(value):
    phase = torch.arange(value.numel(), device=value.device).reshape(value.shape).remainder(7) - 3
    return (phase + 1j if value.is_complex() else phase).to(value.dtype)


def _radial(name, per_step, normal, size):
    rows, points, channels = 70 * size, 70, 67  # more points and channels than a block has threads
    re, im = normal(2, 2, rows, points)
    central, spin_orbit = torch.complex(re, im)
    l = torch.arange(channels).to(re) // 2
    waves = radial.wave_table(l, l * (-1) ** torch.arange(channels))
    inputs = [(0.02 * central - 0.2 - 0.05j).requires_grad_(), (0.001 * spin_orbit).requires_grad_(), waves]
    flops = tuple(n * rows * points * channels for n in per_step)
    return Case(getattr(radial, name), getattr(radial, f"{name}_twin"), inputs, flops)


def _woods_saxon(normal, size):
    rows, points = 700 * size, 70
    numbers = 0.1 * normal(rows, woods_saxon.TERMS, 3)
    inputs = [(numbers + numbers.new_tensor([0.2, 25.0, 2.0])).requires_grad_()]
    both = (partial(fn, points=points) for fn in (woods_saxon.woods_saxon_terms, woods_saxon.woods_saxon_terms_twin))
    return Case(*both, inputs, (250 * rows * points, 330 * rows * points))


def _factors(name, normal, size):
    rows, K, P, M = 70_001 * size, 4, 3, 10  # more rows than there are threads
    # Sixteenths make the predictors exact, so that rounding cannot put one on the other side of a bound.
    a, coef = ((16 * x).round() / 16 for x in (normal(rows, P), normal(M, 1 + P) / 2))
    inputs = [a.requires_grad_(), coef.requires_grad_(), a.new_tensor([[-0.6, 0.8]] * M)]
    inputs += [] if name == "factor_stack" else [normal(rows, K).requires_grad_()]
    per_row = 2 * M * P + (K**3 // 3 if name == "factor_stack" else K * (K + 2))
    return Case(getattr(factors, name), getattr(factors, f"{name}_twin"), inputs, (rows * per_row, 3 * rows * per_row))


def _slices(normal, size):
    """Two systems of three terms, as in a fit of two states in two latent dimensions."""
    particles, box = 16 * size, 16 * isqrt(size)
    planes = torch.linalg.qr(normal(particles, 3, 2).double()).Q.mT.contiguous()
    data, density = (normal(particles, 1, columns).double() for columns in (6, 12))
    tables = [planes, data, density, torch.zeros(box**2, dtype=torch.int64)]
    pixels, grid = (particles, box + 1, box // 2 + 1), (box, box, box // 2 + 1, 24)
    return tables, pixels, grid, 2 * 8 * grid[-1] * torch.Size(pixels).numel()


def _insert(normal, size):
    tables, pixels, shape, flops = _slices(normal, size)

    def into_zeros(insert, values, weights, *tables):
        grid = tables[0].new_zeros(shape)
        insert(grid, values, weights, voxel.Slices(*tables))
        return grid

    re, im, weights = normal(3, *pixels)
    both = (partial(into_zeros, fn) for fn in (voxel.voxel_insert, voxel.voxel_insert_twin))
    return Case(*both, [torch.complex(re, im), weights, *tables], (flops,))


def _gather(normal, size):
    tables, pixels, shape, flops = _slices(normal, size)
    grid, reach = normal(*shape), pixels[-1] - 1
    return Case(
        lambda held, *tables: voxel.voxel_gather(held, reach, voxel.Slices(*tables), grid.dtype),
        lambda held, *tables: voxel.voxel_gather_twin(held, reach, voxel.Slices(*tables)),
        [grid.double(), *tables],
        (flops,),
    )


def _solve(normal, size):
    voxels = 20_000 * size
    g, b = normal(voxels, 2, 3, 8).double(), normal(voxels, 12).double()
    grid = torch.cat([b, (g @ g.mT)[..., *torch.tril_indices(3, 3)].flatten(1)], 1)
    both = (partial(fn, terms=3, ridge=0.01, kept=2) for fn in (voxel.voxel_solve, voxel.voxel_solve_twin))
    return Case(*both, [grid], (2 * 50 * voxels,))


# The radial solver's operations for each step are counted in cuda_ext/radial/numerov.h.
BUILDERS = {
    "radial_ratio": partial(_radial, "radial_ratio", (61, 133)),
    "radial_wave": partial(_radial, "radial_wave", (101, 228)),
    "woods_saxon_terms": _woods_saxon,
    **{name: partial(_factors, name) for name in ("factor_stack", "factor_quadratic", "factor_log_prob")},
    "voxel_insert": _insert,
    "voxel_gather": _gather,
    "voxel_solve": _solve,
}


def case(name, dtype, size=1, seed=0):
    """On the CPU. The voxel grid is always in double precision."""
    return BUILDERS[name](partial(torch.randn, dtype=dtype, generator=torch.Generator().manual_seed(seed)), size)


def outputs(result):
    return list(result) if isinstance(result, tuple) else [result]
