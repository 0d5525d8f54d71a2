"""Compound-elastic scattering of neutrons: Hauser and Feshbach's formula, with Moldauer's width fluctuations.

Moldauer, Nucl. Phys. A 344, 185 (1980). Only the emission of a neutron to the listed levels competes.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import eval_legendre
from torch import Tensor

from torchcal.ops import radial_ratio
from torchcal.reactions.kinematics import BARN, after_exciting
from torchcal.reactions.levels import Level
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.angular_momentum import clebsch_gordan, is_triangle, sign, six_j
from torchcal.reactions.solvers.interaction import Interaction, first_of
from torchcal.reactions.solvers.radial import Grid, SphericalWaves, Waves, flux_balance
from torchcal.reactions.solvers.tables import Tables
from torchcal.reactions.solvers.transitions import grouped

# Moldauer's integral over t = exp(s − exp(−s)), by a plain sum in s. It is right to 1e-7.
_S, _STEP = np.linspace(-3, 16, 39, retstep=True)
_T = np.exp(_S - np.exp(-_S))
_DT = _STEP * _T * (1 + np.exp(-_S))
_LEAST = 1e-30  # of a transmission coefficient, so that its fractional power has a gradient


class Transmissions(Waves):
    """T for each open level and each wave, all in the entrance channel's potential."""

    def __init__(self, interaction: Interaction, levels: Sequence[Level], grid: Grid) -> None:
        self.interaction = interaction
        self.grid = grid
        self.levels = [level for level in levels if level.energy < interaction.workspace.kinematics.Ecm]
        each = [SphericalWaves(interaction, grid, after_exciting(interaction.workspace, x.energy)) for x in self.levels]
        self.scale = each[0].scale
        self.l = np.tile(each[0].l, len(each))
        self.j = np.tile(each[0].j, len(each))
        self.level = np.repeat(np.arange(len(each)), len(each[0].l))
        states = int(sum(2 * level.spin + 1 for level in levels))
        self.work = 30 * grid.points * len(each) + 5 * len(_T) * len(each[0].l) * states
        r, free, table, *matching = (np.stack(arrays) for arrays in zip(*(w.tables.arrays for w in each), strict=True))
        self.tables = Tables(r[0], free, table[0], *matching)

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        r, free, waves, *matching = self.tables.like(first_of(values))
        central, spin_orbit = (self.scale * u[:, None].to(free.dtype) for u in self.interaction(r, values))
        ratio = radial_ratio(free + central, spin_orbit.expand(-1, len(free), -1), waves)
        return flux_balance(ratio, *matching)[..., 2, :].flatten(1)


class CompoundElastic(Observable):
    """dσ/dΩ at the `angles`, or without them the integrated cross section. For each J and parity of the nucleus,

    σ_ab = (π/k²) g_J T_a T_b W_ab/ΣT, with W_ab = (1 + 2δ_ab/ν_a) ∫ dt Π_c (1 + 2t T_c/ν_c ΣT)^(−ν_c/2 − δ_ac − δ_bc),
    has the angular distribution Σ_L A_L(a) A_L(b) P_L/4π. So the sum over a and b is the square of a sum.
    """

    def __init__(self, angles: np.ndarray | None, waves: Transmissions) -> None:
        super().__init__("The compound-elastic cross section", waves)
        spins, parities = np.array([(level.spin, level.parity) for level in waves.levels]).T
        target = spins[0]
        J = np.arange((target + 0.5) % 1, waves.j.max() + target + 0.5)
        state, channel = np.nonzero(is_triangle(waves.j, spins[waves.level], J[:, None]))
        is_odd = parities[waves.level[channel]] * sign(waves.l[channel]) < 0
        members, exists = grouped(2 * state + is_odd)
        channels = channel[members]
        J = J[np.arange(len(members)) // 2, None, None]
        weights = np.pi / waves.interaction.workspace.kinematics.k**2 / BARN * (2 * J + 1) / (2 * (2 * target + 1))

        # Elastic channels come first, and the target's spin limits their number.
        elastic = slice(int(2 * target + 1))
        j = waves.j[channels[:, elastic], None]
        L = np.arange(0, 1 if angles is None else 2 * waves.grid.lmax + 1, 2)
        geometry = clebsch_gordan(j, 0.5, j, -0.5, L) * six_j(j, j, L, J, J, target)
        is_elastic = (exists & (waves.level[channels] == 0))[:, elastic, None]
        alignment = np.divide(geometry, geometry[..., :1], out=np.zeros(geometry.shape), where=is_elastic)
        shapes = np.ones((1, 1)) if angles is None else eval_legendre(L[:, None], np.cos(angles)) / (4 * np.pi)
        self.size = shapes.shape[1]
        self.tables = Tables(channels, 1.0 * exists, alignment, weights[..., 0], shapes, _T[:, None], _DT[:, None])

    def of(self, solution: Tensor) -> Tensor:
        channels, exists, alignment, weights, shapes, t, dt = self.tables.like(solution)
        T = (solution[:, channels] * exists).clamp(min=_LEAST)[:, :, None]  # (rows, J and parity, t, channels)
        total = T.sum(-1, keepdim=True)
        freedom = (1.78 + (T**1.212 - 0.78) * torch.exp(-0.228 * total)).clamp(max=2)
        growth = t * (2 * T / (freedom * total))
        measure = dt / total * torch.exp(-0.5 * (freedom * growth.log1p()).sum(-1, keepdim=True))
        elastic = slice(alignment.shape[1])
        damped = T[..., elastic] / (1 + growth[..., elastic])
        pairs = (damped @ alignment) ** 2 + (2 / freedom[..., elastic] * damped**2) @ alignment**2
        return ((measure * pairs).sum(2) * weights).sum(1) @ shapes
