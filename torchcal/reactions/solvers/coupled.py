"""Rotational coupled channels, on one radial grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.ops import Blocks, coupled_wave, wave_table
from torchcal.reactions.kinematics import after_exciting
from torchcal.reactions.solvers.amplitudes import Integral
from torchcal.reactions.solvers.interaction import Interaction, first_of
from torchcal.reactions.solvers.long_range import (
    OuterIntegrals,
    inner_weights,
    last_wave,
    multipole_shape,
    multipole_strength,
)
from torchcal.reactions.solvers.radial import Grid, Waves, decay_ratio, outgoing_wave, spin_orbit_factor
from torchcal.reactions.solvers.rotor import Channels, Multipoles, Rotor, coupled_channels, coupling_matrices
from torchcal.reactions.solvers.tables import Tables
from torchcal.reactions.solvers.transitions import Side, Transitions

_FAR_ORDER = 4  # of the Coulomb coupling, in the waves that miss the nucleus


class Boundary(NamedTuple):
    """What lies beyond the grid, for each block: w_N = outer w_{N−1} + source, and S − 1 = offset + gain w_{N−1}."""

    outer: Tensor
    source: Tensor
    offset: Tensor
    gain: Tensor


class CoupledWaves(Waves):
    """For each block of `channels`, S − 1 from its entrance wave to each channel, and then the flux that is absorbed.

    Blocks past lmax feel the Coulomb multipoles alone. The solve is in double precision, whatever the values are.
    """

    def __init__(self, interaction: Interaction, rotor: Rotor, rtol: float, grid: Grid) -> None:
        self.interaction = interaction
        self.rotor = rotor
        self.grid = grid
        self.multipoles = Multipoles(interaction, rotor, grid.step)
        self.motions = [after_exciting(interaction.workspace, level.energy) for level in rotor.levels]
        self.scale = interaction.strength * grid.step**2
        spin = interaction.spin
        level_spins = tuple(level.spin for level in rotor.levels)
        lmax = last_wave(grid, self.motions[0])
        self.channels = coupled_channels(lmax, spin, level_spins)
        blocks, width = self.channels.l.shape
        block_l = np.ceil(self.channels.J[:, 0] - spin)
        self.l = np.repeat(block_l, width + 1)
        count = int((block_l <= grid.lmax).sum())
        near = self.channels.part(slice(count))
        self.work = 200 * grid.points + (30 if rotor.charged else 4) * count * width**2 + 40 * blocks * width

        def coupling(order: int, lmax: int) -> np.ndarray:
            matrices = coupling_matrices(order, lmax, spin, level_spins)
            return np.pad(matrices, [(0, 0), *2 * [(0, width - matrices.shape[1])]])

        # The terms of the equation: the multipoles, and then the spin-orbit force, the barrier and the energy.
        energy = np.array([math.copysign(motion.k**2, motion.Ecm) for motion in self.motions])[near.level]
        diagonals = (spin_orbit_factor(near.l, near.j, spin), near.l * (near.l + 1), energy)
        couplings = [coupling(order, grid.lmax) for order in rotor.multipoles]
        couplings += [(diagonal * near.exists)[:, None] * np.eye(width) for diagonal in diagonals]
        start = wave_table(*2 * [torch.tensor(near.l, dtype=torch.float64)])[2]
        self.blocks = Tables(np.stack(couplings, 1), start, near.exists.sum(1))
        i = np.arange(1.0, grid.points)
        self.tables = Tables(
            grid.radii,
            interaction.fixed_coulomb(torch.from_numpy(grid.radii)),
            np.stack([i**-2, np.full(len(i), -(grid.step**2))], 1) + 0j,
            np.stack([-2 * i**-3, 0 * i], 1) + 0j,
        )
        self.free = Tables(*self._free_waves(near))
        self.fixed_boundary: Tables | None = None
        if rotor.charged:
            matrices = [coupling(order, lmax) for order in rotor.charged]
            self._tabulate_charge(matrices, count, rtol)
        else:
            nothing = torch.zeros(1, count, width, width, dtype=torch.float64)
            self.fixed_boundary = Tables(*self._boundary(nothing, nothing, nothing))

    def _free_waves(self, near: Channels) -> list[np.ndarray]:
        """F and G at the last radius but one, the same at the last, and 1 in the channels that carry flux."""
        grid = self.grid
        waves = np.zeros((2, *near.l.shape), dtype=complex)
        waves[0] = 1.0
        for level, motion in enumerate(self.motions):
            chosen = near.exists & (near.level == level)
            l = near.l[chosen]
            if motion.Ecm <= 0:
                ratios = [decay_ratio(n, motion, grid.step, grid.points - 1) for n in range(l.max() + 1)]
                waves[1, chosen] = np.array(ratios)[l]
                continue
            inner, outer = (outgoing_wave(l.max(), motion, grid.step, grid.points - n)[l] for n in (1, 0))
            with np.errstate(invalid="ignore", over="ignore"):
                # With the recurrence's own Wronskian, S is unitary to rounding for a real potential.
                norm = np.sqrt((inner.real * outer.imag - inner.imag * outer.real) / grid.step)
                reaches = np.abs(inner) < 1e150
                waves[:, chosen] = np.where(reaches, [inner / norm, outer / norm], [[1.0], [0.0]])
        return [waves[0].imag, waves[0].real, waves[1].imag, waves[1].real, 1.0 * (waves.imag != 0).any(0)]

    def _tabulate_charge(self, matrices: list[np.ndarray], count: int, rtol: float) -> None:
        """For a unit of each Coulomb moment: its form on the grid, and its integrals beyond."""
        orders = self.rotor.charged
        _, level, l, _, _ = self.channels
        integrals = OuterIntegrals(self.motions, self.grid, l[:count].max(), l.max(), rtol)
        strengths = [multipole_strength(order, self.interaction.workspace.reaction.projectile.Z) for order in orders]

        def outside(kinds: str, blocks: slice, whole: bool = False) -> np.ndarray:
            result = np.stack(
                [-self.interaction.strength * s * m[blocks] for s, m in zip(strengths, matrices, strict=True)]
            )
            for order, matrix in zip(orders, result, strict=True):
                block, after, before = nonzero = np.nonzero(matrix)
                sides = [(level[blocks][block, side], l[blocks][block, side]) for side in (after, before)]
                matrix[nonzero] *= integrals(kinds, order, sides[0], sides[1], whole)
            return result

        placed = np.equal.outer(self.rotor.multipoles, orders) * strengths
        self.charge = Tables(np.array(orders, dtype=float)[:, None], inner_weights(self.grid.points), placed)
        self.near_integrals = Tables(*(outside(kinds, slice(count)) for kinds in ("FF", "GF", "GG")))
        self.far_integrals = Tables(outside("FF", slice(count, None), whole=True))

    def _boundary(self, FF: Tensor, GF: Tensor, GG: Tensor) -> Boundary:
        """From the integrals of −2μV/ħ² beyond the grid, each (rows, blocks, channels, channels).

        The wave is Fα + Gβ at the grid's end and Fa + Gb far out. To first order α = Da + GG β and b = FF a + Dᵀβ, with
        D = 1 + GF, and in that form flux is conserved exactly. Far out a = e + ib and S − 1 = 2ib, for the entrance e.
        """
        F_inner, G_inner, F_outer, G_outer, is_open = self.free.like(FF)
        identity = torch.eye(FF.shape[-1], dtype=FF.dtype, device=FF.device)
        D = torch.diag_embed(is_open) + GF + 0j
        # b = b_free + b_gain β, and α = α_free + α_gain β
        solved = torch.linalg.solve_ex(identity - 1j * FF, torch.cat([FF[..., :1] + 0j, D.mT], -1)).result
        b_free, b_gain = solved.split([1, FF.shape[-1]], -1)
        alpha_free = D[..., :1] + 1j * D @ b_free
        alpha_gain = GG + 1j * D @ b_gain
        # Dividing the outgoing waves by their size keeps those under the barrier in range.
        size = torch.hypot(F_inner, G_inner)[:, None]
        inverse = torch.linalg.inv_ex((torch.diag_embed(G_inner) + F_inner[..., None] * alpha_gain) / size).inverse
        outer = (torch.diag_embed(G_outer) + F_outer[..., None] * alpha_gain) / size @ inverse
        gain = 2j * b_gain / size @ inverse
        regular = F_inner[..., None] * alpha_free
        source = F_outer[..., None] * alpha_free - outer @ regular
        return Boundary(outer, source[..., 0], (2j * b_free - gain @ regular)[..., 0], gain)

    def _far(self, moments: Tensor) -> Tensor:
        """S − 1 = 2iK/(1 − iK) as a series in the Coulomb integrals K. A quick pass has that second order too."""
        (integrals,) = self.far_integrals.like(moments)
        term = torch.einsum("rp,pbi->bir", moments, integrals[..., 0])
        total = 2j * term
        for power in range(2, _FAR_ORDER + 1):
            term = ((integrals @ term) * moments.T[:, None, None]).sum(0)
            total = total + 2 * 1j**power * term
        return torch.nn.functional.pad(total.permute(2, 0, 1), (0, 1))

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        precision = first_of(values).dtype.to_complex()
        r, *_ = self.tables.like(first_of(values))
        multipoles = self.multipoles.nuclear(r, values).to(torch.complex128)
        _, *spin_orbit = self.interaction(r, values)
        r, coulomb, free_forms, free_slopes = self.tables.like(multipoles.real)
        monopole = self.interaction.with_varying_coulomb(multipoles[:, 0] + coulomb, r, values)
        multipoles = torch.cat([monopole[:, None], multipoles[:, 1:]], 1)
        far = []
        if self.fixed_boundary is not None:
            boundary = Boundary(*self.fixed_boundary.like(r))
        else:
            moments = self.multipoles.moments(values).double()
            orders, weights, placed = self.charge.like(r)
            shapes = multipole_shape(r, orders, self.interaction.charge_radius(values).double()[..., None])
            multipoles = multipoles + placed @ (moments[..., None] * shapes * weights)
            boundary = self._boundary(*(torch.tensordot(moments, table, 1) for table in self.near_integrals.like(r)))
            far = [self._far(moments)]

        rows = len(multipoles)
        spin_part = spin_orbit[0][:, None] if spin_orbit else torch.zeros_like(multipoles[:, :1])
        forms = self.scale * torch.cat([multipoles, spin_part.to(torch.complex128)], 1).mT
        slopes = (forms[:, 1:] - torch.cat([forms[:, :1], forms[:, :-2]], 1)) / 2
        wave = coupled_wave(
            torch.cat([forms[:, :-1], free_forms.expand(rows, -1, -1)], -1),
            torch.cat([slopes, free_slopes.expand(rows, -1, -1)], -1),
            boundary.outer.expand(rows, -1, -1, -1),
            boundary.source.expand(rows, -1, -1),
            Blocks(*self.blocks.like(r)),
        )
        scattered = boundary.offset + (boundary.gain * wave[..., None, :]).sum(-1)
        absorbed = -2 * scattered[..., :1].real - (scattered.real**2 + scattered.imag**2).sum(-1, keepdim=True)
        # A real potential absorbs nothing, and rounding must not pass for a cross section.
        absorbed = absorbed - absorbed.detach() * (forms.imag == 0).all(1).all(1)[:, None, None]
        return torch.cat([torch.cat([scattered, absorbed + 0j], -1), *far], 1).flatten(1).to(precision)

    def transitions(self, level: int) -> Transitions:
        J, levels, l, j, exists = self.channels
        block, channel = np.nonzero(exists & (levels == level))
        spin = self.interaction.spin
        return Transitions(
            Side(self.motions[0], spin, l[block, 0], J[block, 0]),
            Side(self.motions[level], spin, l[block, channel], j[block, channel]),
            self.rotor.levels[level].spin,
            block * (l.shape[1] + 1) + channel,
            is_elastic=level == 0,
        )


class CoupledIntegral(Integral):
    """The reaction cross section includes the excited levels. Absorption and strength functions do not."""

    def __init__(self, quantity: str, waves: CoupledWaves) -> None:
        J, level, l, _, _ = waves.channels
        super().__init__(quantity, waves, l[:, 0], J[:, 0])
        self.counted = Tables((level > 0) * float(quantity in ("sigma_reaction", "sigma_elastic")))

    def balance(self, solution: Tensor) -> Tensor:
        (is_counted,) = self.counted.like(solution.real)
        blocks = solution.unflatten(1, (len(self.l), -1))
        scattered = blocks[..., :-1]
        lost = blocks[..., -1].real + (is_counted * (scattered.real**2 + scattered.imag**2)).sum(-1)
        return torch.stack([scattered[..., 0].real, scattered[..., 0].imag, lost], 1)
