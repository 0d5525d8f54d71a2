"""One-step excitation of a collective level, in the distorted-wave Born approximation."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.reactions.kinematics import after_exciting
from torchcal.reactions.levels import Level
from torchcal.reactions.solvers.angular_momentum import is_triangle, multipole_element
from torchcal.reactions.solvers.interaction import Interaction, first_of, for_each_row, numbers_for_rows
from torchcal.reactions.solvers.long_range import (
    OuterIntegrals,
    inner_weights,
    last_wave,
    multipole_shape,
    multipole_strength,
)
from torchcal.reactions.solvers.radial import Distorted, Grid, SphericalWaves, Waves, entrance_waves
from torchcal.reactions.solvers.tables import Tables
from torchcal.reactions.solvers.transitions import Side, Transitions

# A derivative of fourth order, from these offsets in steps.
_OFFSETS = np.array([-2, -1, 1, 2]) / 16
_DERIVATIVE = np.array([1, -8, 8, -1]) / 12 * 16


def wave_pairs(lmax: int, spin: float, spin_out: float, l_transfer: int, j_transfer: float) -> tuple[np.ndarray, ...]:
    """(l, J, l′, j′) for each pair of waves that a transfer connects, with J up to lmax + s, by rising J."""
    l, J = (column[:, None, None] for column in entrance_waves(lmax, spin))
    l_out = l + np.arange(-l_transfer, l_transfer + 1, 2)[:, None]
    j_out = l_out + np.arange(-spin_out, spin_out + 0.5)
    l, J, l_out, j_out = np.broadcast_arrays(l, J, l_out, j_out)
    allowed = (
        is_triangle(l, l_transfer, l_out) & is_triangle(l_out, spin_out, j_out) & is_triangle(J, j_transfer, j_out)
    )
    return l[allowed], J[allowed], l_out[allowed], j_out[allowed]


def channel_index(waves: SphericalWaves, l: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Where each (l, j) lies among the channels of `waves`."""
    spin = waves.interaction.spin
    table = np.zeros((waves.grid.lmax + 1, int(2 * spin) + 1), dtype=int)
    table[waves.l, (waves.j - waves.l + spin).astype(int)] = np.arange(len(waves.l))
    return table[l, (j - l + spin).astype(int) if spin else 0]


def overlaps(after: Distorted, form: Tensor, before: Distorted, exit: Tensor, entrance: Tensor) -> Tensor:
    """Σ u′ form u over all radii but the last, for the pairs of channels with these indices."""
    # One product for all pairs of channels is quicker than gathering the waves of those that are needed.
    products = (form[:, :-1, None] * after.shape).mT @ before.shape
    chosen = products.flatten(1).index_select(1, exit * products.shape[-1] + entrance)
    return chosen * after.size.index_select(1, exit) * before.size.index_select(1, entrance)


class Excitation(NamedTuple):
    """A level, with its deformation length and its Coulomb moment as functions `f(workspace, *values)`.

    Without a function, the moment is that of a uniform charge with the same deformation.
    """

    level: Level
    deformation: Callable[..., Tensor | float]
    coulomb_moment: Callable[..., Tensor | float] | None
    excites_by_charge: bool


class InelasticWaves(Waves):
    """S = −2i (2μ/ħ²)/√(k k′) ⟨P_λ⟩ ∫ u′ v_λ u dr, where v_λ = −δ √((2λ + 1)/4π) dU/dr + the Coulomb multipole.

    Waves past lmax feel the Coulomb multipole alone, and their integrals are constants.
    """

    def __init__(self, interaction: Interaction, excitation: Excitation, rtol: float, grid: Grid) -> None:
        self.interaction = interaction
        self.excitation = excitation
        self.grid = grid
        self.order = order = int(excitation.level.spin)
        spin = interaction.spin
        before = interaction.workspace.kinematics
        after = after_exciting(interaction.workspace, excitation.level.energy)
        l, J, l_out, j_out = wave_pairs(last_wave(grid, before), spin, spin, order, order)
        self.l = np.ceil(J - spin)
        self.transitions = Transitions(
            Side(before, spin, l, J), Side(after, spin, l_out, j_out), order, np.arange(len(l))
        )
        near = self.l <= grid.lmax
        self.before = SphericalWaves(interaction, grid._replace(lmax=int(l[near].max())))
        self.after = SphericalWaves(interaction, grid._replace(lmax=int(l_out[near].max())), after)
        self.work = len(self.after.l) * (6 * grid.points + 2 * len(self.before.l)) + 20 * len(l)

        coupling = multipole_element(order, spin, J, (l_out, j_out, np.array(order)), (l, J, np.array(0)))
        factor = -2j * interaction.strength * coupling
        self.tables = Tables(
            grid.radii,
            grid.radii + grid.step * _OFFSETS[:, None],
            _DERIVATIVE[:, None] / grid.step,
            grid.step * inner_weights(grid.points) / math.sqrt(before.k * after.k),
            channel_index(self.after, l_out[near], j_out[near]),
            channel_index(self.before, l[near], J[near]),
            factor[near],
        )
        if excitation.excites_by_charge:
            near_lmax = max(self.before.grid.lmax, self.after.grid.lmax)
            integrals = OuterIntegrals([before, after], grid, near_lmax, max(l.max(), l_out.max()), rtol)

            def integral(kinds: str, chosen: np.ndarray, whole: bool = False) -> np.ndarray:
                ones = np.ones(np.count_nonzero(chosen), dtype=int)
                return factor[chosen] * integrals(kinds, order, (ones, l_out[chosen]), (0 * ones, l[chosen]), whole)

            FF, FG, GF, GG = (integral(kinds, near) for kinds in ("FF", "FG", "GF", "GG"))
            # Outside the grid u = F + (S − 1) H/2i, with H = G + iF.
            FH = FG + 1j * FF
            HF = GF + 1j * FF
            HH = GG + 1j * (FG + GF) - FF
            self.outer = Tables(FF, FH / 2j, HF / 2j, HH / -4, integral("FF", ~near, whole=True))

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        r, nearby, derivative, weights, exit, entrance, factor = self.tables.like(first_of(values))
        workspace = self.interaction.workspace
        before = self.before.distorted(values)
        after = self.after.distorted(values)
        length = numbers_for_rows(lambda *point: [self.excitation.deformation(workspace, *point)], values)
        (potential,) = for_each_row(lambda *point: (self.interaction.central_at_point(nearby, *point),), values)
        form = -length * math.sqrt((2 * self.order + 1) / (4 * math.pi)) * (derivative * potential).sum(1)
        if not self.excitation.excites_by_charge:
            return factor * overlaps(after, form * weights, before, exit, entrance)

        radius = self.interaction.charge_radius(values)
        if (given := self.excitation.coulomb_moment) is None:
            moment = 3 * workspace.reaction.target.Z / (4 * math.pi) * radius ** (self.order - 1) * length
        else:
            moment = numbers_for_rows(lambda *point: [given(workspace, *point)], values)
        strength = multipole_strength(self.order, workspace.reaction.projectile.Z) * moment
        form = form + strength * multipole_shape(r, r.new_tensor(self.order), radius)
        FF, FH, HF, HH, far = self.outer.like(r)
        S = before.scattered.index_select(1, entrance)
        S_out = after.scattered.index_select(1, exit)
        outside = FF + S * FH + S_out * (HF + S * HH)
        near = factor * overlaps(after, form * weights, before, exit, entrance) + strength * outside
        return torch.cat([near, strength * far], 1)
