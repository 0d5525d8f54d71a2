"""From an S matrix to what is measured."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import legendre_p_all
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.reactions.kinematics import BARN, rutherford
from torchcal.reactions.solvers.coulomb import coulomb_phase
from torchcal.reactions.solvers.radial import Grid, Interaction, PartialWaves, Tables

ANGULAR = ("dXS/dA", "dXS/dRuth", "Ay")
INTEGRAL = ("sigma_total", "sigma_reaction")


class Observable:
    """One quantity at one energy, as a function of the parameter values. It never changes once built."""

    tables: Tables
    size = amplitudes = 1

    def __init__(self, quantity: str, interaction: Interaction, grid: Grid) -> None:
        self.quantity = quantity
        self.waves = PartialWaves(interaction, grid)

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        return self.of(self.waves(values))

    def of(self, scattered: Tensor) -> Tensor:
        """(rows, points) from S − 1."""
        raise NotImplementedError

    def error(self, value: Tensor, reference: Tensor) -> Tensor:
        """Each row's largest error: relative for cross sections, and absolute for the analysing power."""
        # The floor is for the reaction cross section of a real potential, which is zero.
        scale = 1.0 if self.quantity == "Ay" else reference.abs() + (1e-9 if self.quantity in INTEGRAL else 1e-300)
        return ((value - reference).abs() / scale).amax(-1).nan_to_num(torch.inf, torch.inf)


class Angular(Observable):
    """dσ/dΩ = |A|² + |B|² and Ay = 2 Im(A* B)/(|A|² + |B|²), from the non-flip and spin-flip amplitudes."""

    def __init__(self, quantity: str, angles: np.ndarray, interaction: Interaction, grid: Grid) -> None:
        super().__init__(quantity, interaction, grid)
        kinematics = interaction.workspace.kinematics
        phase = np.exp(2j * coulomb_phase(grid.lmax, kinematics.eta))
        coulomb = np.zeros(len(angles), dtype=complex)
        if kinematics.eta:
            s = np.sin(angles / 2) ** 2
            coulomb = -kinematics.eta / (2 * kinematics.k * s) * phase[0] * np.exp(-1j * kinematics.eta * np.log(s))
        area = BARN * (as_numpy(rutherford(angles, kinematics)) if quantity == "dXS/dRuth" else 1.0)
        self.tabulate(angles, phase / (2j * kinematics.k), coulomb, area)

    def tabulate(self, angles: np.ndarray, factor: np.ndarray, coulomb: np.ndarray, area: np.ndarray | float) -> None:
        """`factor` multiplies each l, `coulomb` is added to A, and `area` is the result's unit in fm²."""
        waves = self.waves
        unit = np.sqrt(area)
        legendre, derivative = legendre_p_all(waves.grid.lmax, np.cos(angles), diff_n=1)[:, waves.l]
        flip = -np.sign(waves.l_dot_sigma)[:, None] * np.sin(angles) * derivative  # ±P_l¹
        self.size = len(angles)
        self.amplitudes = 1 if waves.interaction.spin_orbit is None else 2
        basis = np.stack([waves.weight[:, None] * legendre, flip][: self.amplitudes], 1) / unit
        offset = np.stack([coulomb, 0 * coulomb][: self.amplitudes]) / unit
        self.tables = Tables(
            factor[waves.l], basis.reshape(len(basis), -1), np.stack([offset.real, offset.imag]).reshape(2, 1, -1)
        )

    def of(self, scattered: Tensor) -> Tensor:
        phase, basis, coulomb = self.tables.like(scattered.real)
        # The basis is real, so real and imaginary parts go through it side by side.
        parts = torch.view_as_real(scattered * phase).permute(2, 0, 1).contiguous() @ basis + coulomb
        return of_amplitudes(self.quantity, parts.unflatten(2, (self.amplitudes, -1)))


def of_amplitudes(quantity: str, parts: Tensor) -> Tensor:
    """`parts` is (real and imaginary, ..., A and any B, angles)."""
    cross_section = (parts * parts).sum(0).sum(-2)
    if quantity != "Ay":
        return cross_section
    if parts.shape[-2] == 1:
        return 0 * cross_section
    (a_re, b_re), (a_im, b_im) = (part.unbind(-2) for part in parts)
    return 2 * (a_re * b_im - a_im * b_re) / cross_section


class Integral(Observable):
    """σ_total = (2π/k²) Σ (j + ½)(1 − Re S) and σ_reaction = (π/k²) Σ (j + ½)(1 − |S|²)."""

    def __init__(self, quantity: str, interaction: Interaction, grid: Grid) -> None:
        super().__init__(quantity, interaction, grid)
        self.tables = Tables(np.pi / interaction.workspace.kinematics.k**2 / BARN * self.waves.weight[:, None])

    def of(self, scattered: Tensor) -> Tensor:
        return removed_flux(self.quantity, scattered) @ self.tables.like(scattered.real)[0]


def removed_flux(quantity: str, scattered: Tensor) -> Tensor:
    removed = -2 * scattered.real
    return removed - scattered.real**2 - scattered.imag**2 if quantity == "sigma_reaction" else removed
