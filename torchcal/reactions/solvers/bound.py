"""A neutron bound in a Woods-Saxon well, whose depth is fitted to the binding energy."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import roots_legendre
from torch import Tensor

from torchcal.internals import plain_values
from torchcal.ops import radial_wave, wave_table
from torchcal.reactions.kinematics import HBARC, Kinematics
from torchcal.reactions.levels import Orbital
from torchcal.reactions.potentials import thomas, woods_saxon
from torchcal.reactions.solvers.coulomb import decaying_wave
from torchcal.reactions.solvers.radial import Grid, decay_ratio, spin_orbit_factor
from torchcal.reactions.solvers.tables import Tables

_MOST_STEPS = 60
_NEAR = 0.02  # radians of mismatch, from which one more step ends the search
# Newton's steps from the solution give its derivatives. Their slope is right to 1e-4, and two steps square that.
_DIFFERENTIATED_STEPS = 2
_LARGEST_MISMATCH = 1e-4  # radians


class BoundWave(NamedTuple):
    """For each row: u on the grid, normalised and positive far out, and the depth, the ANC and the rms radius."""

    u: Tensor
    depth: Tensor
    anc: Tensor
    rms_radius: Tensor


class BoundSolver:
    """Solves outwards and inwards to a point near the surface, and makes the two phases agree.

    The phase counts nodes, so it rises steadily with the depth and picks out the orbital from any start.
    """

    def __init__(self, orbital: Orbital, binding: float, mu: float, surface: float, grid: Grid) -> None:
        self.orbital = orbital
        self.binding = binding
        self.step = grid.step
        self.strength = 2 * mu / HBARC**2
        self.spin_orbit = float(spin_orbit_factor(orbital.l, orbital.j, 0.5))
        self.join = min(max(round(surface / grid.step), 2), grid.points - 2)
        l = orbital.l
        kappa = math.sqrt(self.strength * binding)
        closed = Kinematics(-binding, -binding, mu, kappa, 0.0)

        # The tail beyond the grid, in units of u at the last radius.
        end = grid.matching_radius
        nodes, weights = roots_legendre(48)
        span = math.log(1 + 20 / (kappa * end)) / 2
        r = (end + grid.step / 2) * np.exp(span * (1 + nodes))
        log_wave = decaying_wave(l, 0.0, kappa * np.r_[end, r])[0]
        tail = span * weights * r * np.exp(2 * (log_wave[1:] - log_wave[0]))
        self.tail_norm = float(tail.sum())
        self.tail_square_radius = float(tail @ r**2)
        self.free_wave_at_end = math.exp(log_wave[0])

        # Run backwards, the operator takes the barrier with the potential and starts on the decaying wave.
        self.tables = Tables(
            grid.radii,
            wave_table(*torch.tensor([[l], [0]], dtype=torch.float64)),
            l * (l + 1) / np.arange(1, grid.points + 1) ** 2,
            [[0.0], [0.0], [decay_ratio(int(l), closed, grid.step, grid.points)]],
        )

    def __call__(self, radius: Tensor, diffuseness: Tensor, spin_orbit_depth: Tensor) -> BoundWave:
        """From columns of shape (rows, 1). A row for which no depth is found is NaN."""
        r = self.tables.like(radius)[0]
        scale = self.strength * self.step**2
        well = scale * woods_saxon(r, radius, diffuseness)
        rest = scale * (self.binding + self.spin_orbit * spin_orbit_depth * thomas(r, radius, diffuseness))
        with torch.no_grad():
            # That of a square well a little wider.
            phase = math.pi * (self.orbital.nodes + 0.45 * self.orbital.l + 0.9)
            depth = self._searched(self.binding + (phase / (radius + diffuseness)) ** 2 / self.strength, well, rest)
        for _ in range(_DIFFERENTIATED_STEPS):
            depth = _newton(depth, *self._shoot(depth, well, rest)[1:])
        u, mismatch, _ = self._shoot(depth, well, rest)
        last = u[:, -1:]
        norm = self.step * (u * u).sum(1, keepdim=True) + self.tail_norm * last**2
        square_radius = self.step * (u * u * r * r).sum(1, keepdim=True) + self.tail_square_radius * last**2
        failed = torch.where(mismatch.abs() < _LARGEST_MISMATCH, 0.0, torch.nan)
        u = u * (last.sign() / norm.sqrt() + failed)
        return BoundWave(u, depth + failed, u[:, -1:] / self.free_wave_at_end, (square_radius / norm).sqrt() + failed)

    def _searched(self, depth: Tensor, well: Tensor, rest: Tensor) -> Tensor:
        """Newton's method, kept within a bracket: where the join is under a barrier the phase rises in steps."""
        low = torch.zeros_like(depth)
        high = torch.full_like(depth, torch.inf)
        for _ in range(_MOST_STEPS):
            _, mismatch, slope = self._shoot(depth, well, rest)
            low = torch.where(mismatch < 0, depth, low)
            high = torch.where(mismatch < 0, high, depth)
            is_far = mismatch.abs() > _NEAR
            depth = _newton(depth, mismatch, slope)
            depth = torch.where(is_far & ((depth <= low) | (depth >= high)), (low + high) / 2, depth)
            if not plain_values(is_far).any():
                break
        return depth

    def _shoot(self, depth: Tensor, well: Tensor, rest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The wave, by how much its phases at the join differ from the orbital's, and the slope of that in depth."""
        _, outwards, barrier, inwards = self.tables.like(depth)
        m = self.join
        t = rest - depth * well
        inside, ratio = _solved(t[:, : m + 1], outwards)
        outside, inverse_ratio = _solved((t + barrier)[:, m - 1 :].flip(1), inwards)
        nodes = _sign_changes(inside) + _sign_changes(outside) + (inverse_ratio < 0)
        outside = outside.flip(1) / inverse_ratio

        # Prüfer's angle has cot θ = u′/Ku, for any wave number K. One near that in the well keeps it nearly linear.
        Kh = (0.5 * self.strength * depth.detach()).sqrt() * self.step
        cot_inside = (ratio - 1) / Kh
        cot_outside = (1 / inverse_ratio - 1) / Kh
        mismatch = cot_outside.atan() - cot_inside.atan() + math.pi * (nodes - self.orbital.nodes).to(depth.dtype)
        with torch.no_grad():
            from_inside = (well[:, :m] * inside**2).sum(1, keepdim=True) / (1 + cot_inside**2)
            from_outside = (well[:, m:] * outside**2).sum(1, keepdim=True) / (1 + cot_outside**2)
        return torch.cat([inside, outside], 1), mismatch, (from_inside + from_outside) / Kh


def _newton(depth: Tensor, mismatch: Tensor, slope: Tensor) -> Tensor:
    """A step in √depth, in which the phase is nearly linear."""
    return depth * (1 - mismatch / (2 * depth * slope)).clamp(0.7, 1.4) ** 2


def _solved(t: Tensor, waves: Tensor) -> tuple[Tensor, Tensor]:
    """`radial_wave` of one real channel, as the wave and the last ratio."""
    central = t.to(t.dtype.to_complex())
    u = radial_wave(central, torch.zeros_like(central), waves)[..., 0].real
    return u[:, :-1], u[:, -1:]


def _sign_changes(u: Tensor) -> Tensor:
    return (u[:, 1:] * u[:, :-1] < 0).sum(1, keepdim=True)
