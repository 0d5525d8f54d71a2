"""From the S matrix of a spherical potential to what is measured."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import legendre_p_all
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.reactions.kinematics import BARN, Kinematics, rutherford
from torchcal.reactions.quantities import ANALYSING_POWERS
from torchcal.reactions.solvers.coulomb import coulomb_phase
from torchcal.reactions.solvers.radial import SphericalWaves, Waves
from torchcal.reactions.solvers.tables import Tables


class Observable:
    """One quantity at one energy, as a function of the parameter values. It never changes once built."""

    tables: Tables
    size = 1

    def __init__(self, quantity: str, waves: Waves) -> None:
        self.quantity = quantity
        self.waves = waves

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        return self.of(self.waves(values))

    def of(self, solution: Tensor) -> Tensor:
        """(rows, points) from what its waves give."""
        raise NotImplementedError

    def scale(self, reference: Tensor) -> Tensor | float:
        """That against which errors are measured: a cross section itself, and 1 for an analysing power."""
        return 1.0 if self.quantity in ANALYSING_POWERS else reference.abs() + 1e-300

    def error(self, value: Tensor, reference: Tensor) -> Tensor:
        """Each row's largest."""
        return ((value - reference).abs() / self.scale(reference)).amax(-1).nan_to_num(torch.inf, torch.inf)


def coulomb_amplitude(angles: np.ndarray, kinematics: Kinematics) -> np.ndarray:
    """That of point charges, in fm."""
    if not (eta := kinematics.eta):
        return np.zeros(len(angles), dtype=complex)
    s = np.sin(angles / 2) ** 2
    return -eta / (2 * kinematics.k * s) * np.exp(2j * coulomb_phase(0, eta) - 1j * eta * np.log(s))


def unit_area(quantity: str, angles: np.ndarray, kinematics: Kinematics) -> np.ndarray | float:
    """The cross section in fm²/sr that counts as 1."""
    return BARN * (as_numpy(rutherford(angles, kinematics)) if quantity == "dXS/dRuth" else 1.0)


class Angular(Observable):
    """For spins 0 and ½: dσ/dΩ = |A|² + |B|² and Ay = 2 Im(A* B)/(|A|² + |B|²), from the non-flip and spin-flip
    amplitudes. `SpinAngular` gives the same at several times the cost.
    """

    waves: SphericalWaves

    def __init__(self, quantity: str, angles: np.ndarray, waves: SphericalWaves) -> None:
        super().__init__(quantity, waves)
        kinematics = waves.kinematics
        factor = np.exp(2j * coulomb_phase(waves.grid.lmax, kinematics.eta)) / (2j * kinematics.k)
        self.tabulate(angles, factor, coulomb_amplitude(angles, kinematics), unit_area(quantity, angles, kinematics))

    def tabulate(self, angles: np.ndarray, factor: np.ndarray, coulomb: np.ndarray, area: np.ndarray | float) -> None:
        """`factor` multiplies each l, `coulomb` is added to A, and `area` is the result's unit in fm²."""
        waves = self.waves
        unit = np.sqrt(area)
        legendre, derivative = legendre_p_all(waves.grid.lmax, np.cos(angles), diff_n=1)[:, waves.l]
        flip = -np.sign(waves.l_dot_sigma)[:, None] * np.sin(angles) * derivative  # ±P_l¹
        self.size = len(angles)
        self.amplitudes = 2 if waves.interaction.spin else 1
        basis = np.stack([waves.weight[:, None] * legendre, flip][: self.amplitudes], 1) / unit
        offset = np.stack([coulomb, 0 * coulomb][: self.amplitudes]) / unit
        self.tables = Tables(
            factor[waves.l], basis.reshape(len(basis), -1), np.stack([offset.real, offset.imag]).reshape(2, 1, -1)
        )

    def of(self, solution: Tensor) -> Tensor:
        phase, basis, coulomb = self.tables.like(solution.real)
        # The basis is real, so real and imaginary parts go through it side by side.
        parts = torch.view_as_real(solution * phase).permute(2, 0, 1).contiguous() @ basis + coulomb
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
    """A function of the `flux_balance` of entrance waves with the angular momenta `l` and `j`.

    With g = (2j + 1)/(2s + 1), σ_total = (2π/k²) Σ g (1 − Re S) and σ_reaction = (π/k²) Σ g T. All but R′ are linear.
    """

    def __init__(self, quantity: str, waves: Waves, l: np.ndarray, j: np.ndarray) -> None:
        super().__init__(quantity, waves)
        self.l = l
        self.j = j
        weight = (2 * j + 1) / (2 * waves.interaction.spin + 1)
        reaction, kinematics = waves.interaction.workspace
        area = np.pi / kinematics.k**2 / BARN * weight
        # Strength functions are reduced to 1 eV, and the p wave's by its penetrability at the customary radius.
        reduced = weight / (2 * np.pi * np.sqrt(1e6 * kinematics.Ecm))
        x = 1.35 * reaction.target.A ** (1 / 3) * kinematics.k
        of_real, of_transmission = {
            "sigma_total": (-2 * area, 0),
            "sigma_elastic": (-2 * area, -area),
            "sigma_reaction": (0, area),
            "sigma_absorption": (0, area),
            "S0": (0, reduced * (l == 0)),
            "S1": (0, reduced * (l == 1) / 3 * (1 + x**2) / x**2),
            "R_prime": ((l == 0) / (2 * kinematics.k), 0),
        }[quantity]
        self.tables = Tables(np.stack(np.broadcast_arrays(of_real, 0.0, of_transmission)))

    def balance(self, solution: Tensor) -> Tensor:
        return solution

    def of(self, solution: Tensor) -> Tensor:
        balance = self.balance(solution)
        return of_balance(self.quantity, balance, *self.tables.like(balance))[:, None]


def of_balance(quantity: str, balance: Tensor, weights: Tensor) -> Tensor:
    if quantity == "R_prime":  # |1 − S|/2k of the s wave
        return (balance[..., :2, :] * weights[..., :1, :]).sum(-1).norm(dim=-1)
    return (balance * weights).sum((-2, -1))
