"""(d,p) at zero range, in the post form without a remnant term."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.reactions.kinematics import Workspace
from torchcal.reactions.levels import Orbital
from torchcal.reactions.solvers.angular_momentum import clebsch_gordan, nine_j
from torchcal.reactions.solvers.bound import BoundSolver, BoundWave
from torchcal.reactions.solvers.inelastic import channel_index, overlaps, wave_pairs
from torchcal.reactions.solvers.interaction import Interaction, first_of, numbers_for_rows
from torchcal.reactions.solvers.radial import Grid, SphericalWaves, Waves
from torchcal.reactions.solvers.tables import Tables
from torchcal.reactions.solvers.transitions import Side, Transitions


class Neutron(NamedTuple):
    """Where the neutron ends. The functions take (workspace, *values)."""

    orbital: Orbital
    binding: float
    well: Callable[..., Sequence[Scalar]]  # the radius, the diffuseness and the spin-orbit depth
    spectroscopic_factor: Callable[..., Scalar]


class BoundNeutron(Waves):
    """The fields of a `BoundState`. `entrance` is the deuteron's interaction, and `exit` the proton's channel."""

    def __init__(self, entrance: Interaction, exit: Workspace, neutron: Neutron, grid: Grid) -> None:
        self.interaction = entrance
        self.neutron = neutron
        self.grid = grid
        self.l = np.zeros(1)
        self.work = 100 * grid.points
        target = entrance.workspace.reaction.masses[1]
        self.recoil = target / exit.reaction.masses[1]
        surface = 1.1 * entrance.workspace.reaction.target.A ** (1 / 3)
        self.solver = BoundSolver(neutron.orbital, neutron.binding, target * (1 - self.recoil), surface, grid)

    def wave(self, values: Sequence[Tensor]) -> BoundWave:
        well = numbers_for_rows(lambda *point: self.neutron.well(self.interaction.workspace, *point), values)
        return self.solver(*well.split(1, 1))

    def spectroscopic_factor(self, values: Sequence[Tensor]) -> Tensor:
        workspace = self.interaction.workspace
        return numbers_for_rows(lambda *point: [self.neutron.spectroscopic_factor(workspace, *point)], values)

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        _, depth, anc, rms_radius = self.wave(values)
        return torch.cat([depth, anc, anc * self.spectroscopic_factor(values).sqrt(), rms_radius], 1)


class TransferWaves(Waves):
    """S = −2i √(4 μ_d μ_p/ħ⁴ k_d k_p) D₀ Γ ∫ u_p(cr) u_n(r) u_d(r) dr/(cr), with c = M_A/M_B.

    Γ recouples (l_p ½) j_p and (l_n ½) j_n into the deuteron's (l_d 1) J, with all three at one angle.
    The spectroscopic factor follows the last element.
    """

    def __init__(self, deuteron: Interaction, proton: Interaction, neutron: Neutron, D0: float, grid: Grid) -> None:
        self.interaction = deuteron
        self.grid = grid
        self.bound = BoundNeutron(deuteron, proton.workspace, neutron, grid)
        l_n = int(neutron.orbital.l)
        j_n = neutron.orbital.j
        l_d, J, l_p, j_p = wave_pairs(grid.lmax, 1.0, 0.5, l_n, j_n)
        self.l = np.r_[np.ceil(J - 1), 0]
        recoil = self.bound.recoil
        self.before = SphericalWaves(deuteron, grid._replace(lmax=int(l_d.max())))
        self.after = SphericalWaves(proton, Grid(recoil * grid.step, grid.points, int(l_p.max())))
        self.work = len(self.before.l) * (6 * grid.points + 2 * len(self.after.l)) + self.bound.work
        d = self.before.kinematics
        p = self.after.kinematics
        self.transitions = Transitions(Side(d, 1.0, l_d, J), Side(p, 0.5, l_p, j_p), j_n, np.arange(len(J)))

        recoupling = np.sqrt(3 * (2 * j_p + 1) * (2 * j_n + 1)) * nine_j(l_p, 0.5, j_p, l_n, 0.5, j_n, l_d, 1, J)
        one_angle = np.sqrt((2 * l_p + 1) * (2 * l_n + 1) / (4 * np.pi)) * clebsch_gordan(l_p, 0, l_n, 0, l_d)
        flux = math.sqrt(deuteron.strength * proton.strength / (d.k * p.k))
        self.tables = Tables(
            grid.step / (recoil * grid.radii),
            channel_index(self.after, l_p, j_p),
            channel_index(self.before, l_d, J),
            -2j * flux * D0 * recoupling * one_angle,
        )

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        weights, exit, entrance, factor = self.tables.like(first_of(values))
        form = weights * self.bound.wave(values).u
        elements = factor * overlaps(self.after.distorted(values), form, self.before.distorted(values), exit, entrance)
        return torch.cat([elements, self.bound.spectroscopic_factor(values) + 0j], 1)
