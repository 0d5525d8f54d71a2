"""From a spherical potential to its S matrix, on one radial grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.ops import radial_ratio, radial_wave, wave_table
from torchcal.reactions.kinematics import Kinematics
from torchcal.reactions.solvers.angular_momentum import is_triangle, projections
from torchcal.reactions.solvers.coulomb import coulomb_waves, decaying_wave
from torchcal.reactions.solvers.interaction import Interaction, first_of
from torchcal.reactions.solvers.tables import Tables


class Grid(NamedTuple):
    """`reach` is the radius out to which Coulomb excitation is followed, or 0 if it ends with the grid."""

    step: float
    points: int
    lmax: int
    reach: float = 0.0

    @property
    def matching_radius(self) -> float:
        return self.step * self.points

    @property
    def radii(self) -> np.ndarray:
        return self.step * np.arange(1, self.points + 1)

    def __str__(self) -> str:
        reach = f", reach={self.reach:.0f}" if self.reach else ""
        return f"step={self.step:.3g}, matching_radius={self.matching_radius:.3g}, lmax={self.lmax}{reach}"


def channels(lmax: int, spin: float) -> tuple[np.ndarray, np.ndarray]:
    """l and j of each partial wave: j = l + s for all l, then j = l + s − 1, and so on."""
    l, j = np.broadcast_arrays(np.arange(lmax + 1), np.arange(lmax + 1) + projections(spin)[::-1, None])
    exists = is_triangle(l, spin, j)
    return l[exists], j[exists]


def entrance_waves(lmax: int, spin: float) -> tuple[np.ndarray, np.ndarray]:
    """l and J of the waves with J up to lmax + s, by rising J. That is how a reaction's sums are cut."""
    l, J = channels(lmax + int(2 * spin), spin)
    order = np.argsort(J, kind="stable")[: np.count_nonzero(lmax + spin >= J)]
    return l[order], J[order]


def spin_orbit_factor(l: ArrayLike, j: ArrayLike, spin: float) -> np.ndarray:
    """2 l·s = j(j + 1) − l(l + 1) − s(s + 1), which for spin ½ is l·σ."""
    return np.multiply(j, np.add(j, 1)) - np.multiply(l, np.add(l, 1)) - spin * (spin + 1)


def _to_recurrence(
    l: ArrayLike, kinematics: Kinematics, step: float, i: int, u: np.ndarray, du: np.ndarray
) -> np.ndarray:
    """A free wave `u` at radius i, whose derivative in kr is `du`, in the recurrence's variable w."""
    kh = kinematics.k * step
    barrier = np.multiply(l, np.add(l, 1)) / i**2
    coulomb = 2 * kinematics.eta * kh / i
    t = barrier + coulomb - math.copysign(kh**2, kinematics.Ecm)
    slope = -(2 * barrier + coulomb) / i
    curvature = (6 * barrier + 2 * coulomb) / i**2
    return (1 - t / 12 + t**2 / 160 + curvature / 240) * u + slope * kh / 120 * du


def outgoing_wave(lmax: int, kinematics: Kinematics, step: float, i: int) -> np.ndarray:
    """G + iF at radius i for each l, as w. It is not finite where it overflows."""
    F, G, dF, dG = coulomb_waves(lmax, kinematics.eta, kinematics.k * step * i)
    with np.errstate(invalid="ignore", over="ignore"):
        return _to_recurrence(np.arange(lmax + 1), kinematics, step, i, G + 1j * F, dG + 1j * dF)


def decay_ratio(l: int, kinematics: Kinematics, step: float, i: int) -> float:
    """wᵢ₊₁/wᵢ in a closed channel."""
    log_wave, slope = decaying_wave(l, kinematics.eta, kinematics.k * step * np.array([i, i + 1]))
    inner, outer = (_to_recurrence(l, kinematics, step, i + n, np.ones(()), slope[n]) for n in (0, 1))
    return float(np.exp(log_wave[1] - log_wave[0]) * outer / inner)


class Waves:
    """A solver on one grid. It gives a row of complex numbers for each parameter point, from which observables follow.

    `l` is the partial wave to which each number belongs, and `work` about how many are held in memory for a row.
    """

    interaction: Interaction
    grid: Grid
    l: np.ndarray
    work: int

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError


class Distorted(NamedTuple):
    """The waves F + (S − 1)(G + iF)/2i are `shape` times `size`, at all radii but the last."""

    shape: Tensor  # (rows, radii, channels)
    size: Tensor  # (rows, channels)
    scattered: Tensor  # S − 1
    potentials: tuple[Tensor, ...]


class SphericalWaves(Waves):
    """S − 1 in each of `channels`. `kinematics` is the motion in the potential, if not the interaction's own."""

    def __init__(self, interaction: Interaction, grid: Grid, kinematics: Kinematics | None = None) -> None:
        self.interaction = interaction
        self.grid = grid
        self.kinematics = kinematics = kinematics or interaction.workspace.kinematics
        self.work = 30 * grid.points
        self.l, self.j = channels(grid.lmax, interaction.spin)
        self.l_dot_sigma = spin_orbit_factor(self.l, self.j, interaction.spin)
        self.weight = (2 * self.j + 1) / (2 * interaction.spin + 1)
        self.scale = interaction.strength * grid.step**2
        coulomb = interaction.fixed_coulomb(torch.from_numpy(grid.radii))
        inner, outer = (outgoing_wave(grid.lmax, kinematics, grid.step, grid.points - n)[self.l] for n in (1, 0))
        # A wave that overflows under the barrier never reaches the potential.
        reaches = np.isfinite(inner) & np.isfinite(outer)
        norm = np.where(reaches, np.abs(inner), 1.0)
        inner = np.where(reaches, inner, 0.0) / norm
        outer = np.where(reaches, outer, 1.0) / norm
        self.free = (self.scale * coulomb.numpy() - (kinematics.k * grid.step) ** 2) + 0j
        self.channels = wave_table(*torch.tensor(np.array([self.l, self.l_dot_sigma]), dtype=torch.float64)).numpy()
        self.matching = np.array([inner, outer, -2j * inner.imag, -2j * outer.imag])
        self.tables = Tables(grid.radii, self.free, self.channels, *self.matching)
        self.wronskian = Tables((inner * outer.conj()).imag * norm)

    def _equation(self, values: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], list[Tensor]]:
        """The nuclear potentials, the radial operator's arguments, and the free waves at the last two radii."""
        r, free, waves, *matching = self.tables.like(first_of(values))
        central, *spin_orbit = potentials = self.interaction(r, values)
        central = self.interaction.with_varying_coulomb(central, r, values)
        central = torch.add(free, central, alpha=self.scale).to(free.dtype)
        coupling = (self.scale * spin_orbit[0]).to(free.dtype) if spin_orbit else torch.zeros_like(central)
        return potentials, (central, coupling, waves), matching

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        _, equation, matching = self._equation(values)
        return matched(radial_ratio(*equation), *matching)

    def distorted(self, values: Sequence[Tensor]) -> Distorted:
        potentials, equation, matching = self._equation(values)
        inner, outer, *_ = matching
        u, last = radial_wave(*equation).split([self.grid.points - 1, 1], 1)
        ratio = last[:, 0]
        size = self.wronskian.like(outer.real)[0] / (outer - ratio * inner)
        return Distorted(u, size, matched(ratio, *matching), potentials)


class SphericalFlux(SphericalWaves):
    """`flux_balance` in place of S − 1."""

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        _, equation, matching = self._equation(values)
        return flux_balance(radial_ratio(*equation), *matching)


def matched(ratio: Tensor, inner: Tensor, outer: Tensor, regular_inner: Tensor, regular_outer: Tensor) -> Tensor:
    """S − 1, since outside the potential u ∝ F + (S − 1)(G + iF)/2i."""
    return torch.addcmul(regular_outer, ratio, regular_inner, value=-1) / torch.addcmul(outer, ratio, inner, value=-1)


def flux_balance(ratio: Tensor, inner: Tensor, outer: Tensor, *regular: Tensor) -> Tensor:
    """(..., 3, channels): Re(S − 1), Im(S − 1) and the transmission coefficient 1 − |S|².

    The last comes from the flux at the matching radius, so it keeps its digits however far below the barrier.
    """
    scattered = matched(ratio, inner, outer, *regular)
    mismatch = torch.addcmul(outer, ratio, inner, value=-1)
    transmission = 4 * ratio.imag * (inner * outer.conj()).imag / (mismatch.real**2 + mismatch.imag**2)
    return torch.stack([scattered.real, scattered.imag, transmission], -2)
