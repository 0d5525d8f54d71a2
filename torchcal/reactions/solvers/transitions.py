"""From elements of an S matrix to what is measured, for any spins, on a target of spin 0."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.reactions.kinematics import BARN, Kinematics
from torchcal.reactions.quantities import ANALYSING_POWERS
from torchcal.reactions.solvers.amplitudes import Observable, coulomb_amplitude, unit_area
from torchcal.reactions.solvers.angular_momentum import clebsch_gordan, projections, spherical_harmonics
from torchcal.reactions.solvers.coulomb import coulomb_phase
from torchcal.reactions.solvers.radial import SphericalWaves, Waves
from torchcal.reactions.solvers.tables import Tables


class Side(NamedTuple):
    """The entrance or the exit: its motion, the light particle's spin, and l and j for each element."""

    kinematics: Kinematics
    spin: float
    l: np.ndarray
    j: np.ndarray


class Transitions(NamedTuple):
    """The elements ⟨(l′ s′) j′ I; J | S − 1 | (l s) J⟩ to one level of spin I, and their places in a solution."""

    entrance: Side
    exit: Side
    level_spin: float
    places: np.ndarray
    is_elastic: bool = False


def elastic_transitions(waves: SphericalWaves) -> Transitions:
    side = Side(waves.kinematics, waves.interaction.spin, waves.l, waves.j)
    return Transitions(side, side, 0.0, np.arange(len(waves.l)), is_elastic=True)


class SpinAngular(Observable):
    """dσ/dΩ = Tr(f f†)/(2s + 1) and T_kq = Tr(f τ_kq f†)/Tr(f f†), with z along the beam and y along k × k′.

    f(m′, M; m) = Σ √(4π(2l + 1)) ⟨l 0 s m|J m⟩ ⟨l′ μ s′ m′|j′ m − M⟩ ⟨j′ m − M I M|J m⟩ Y_l′μ(θ, 0)
    i^(l − l′) exp(iσ_l + iσ_l′) (S − 1)/2ik, summed first over all but l′, and then over l′ for each angle.
    """

    def __init__(self, quantity: str, angles: np.ndarray, waves: Waves, transitions: Transitions) -> None:
        super().__init__(quantity, waves)
        self.size = len(angles)
        entrance, exit, level_spin, places, is_elastic = transitions
        self.states = len(projections(entrance.spin))
        m = projections(entrance.spin)[:, None, None]
        m_out = projections(exit.spin)[:, None]
        M = projections(level_spin)
        mu = (m - m_out - M).astype(int)
        l, J, l_out, j_out = (x[:, None, None, None] for x in (entrance.l, entrance.j, exit.l, exit.j))
        geometry = (
            np.sqrt(4 * np.pi * (2 * l + 1) / self.states)
            * clebsch_gordan(l, 0, entrance.spin, m, J)
            * clebsch_gordan(l_out, mu, exit.spin, m_out, j_out)
            * clebsch_gordan(j_out, m - M, level_spin, M, J)
        ).reshape(len(places), -1)
        sigma, sigma_out = (coulomb_phase(side.l.max(), side.kinematics.eta)[side.l] for side in (entrance, exit))
        phase = 1j ** ((entrance.l - exit.l) % 4) * np.exp(1j * (sigma + sigma_out)) / (2j * entrance.kinematics.k)

        unit = np.sqrt(unit_area(quantity, angles, entrance.kinematics))
        harmonics = spherical_harmonics(exit.l.max(), mu.ravel(), angles) / unit
        coulomb = coulomb_amplitude(angles, entrance.kinematics) if is_elastic else np.zeros(len(angles))
        offset = (mu == 0).reshape(-1, 1) * coulomb / unit / np.sqrt(self.states)
        members, is_member = grouped(exit.l)
        self.tables = Tables(
            places[members].ravel(),
            phase[members].ravel(),
            (geometry[members] * is_member[..., None]).transpose(0, 2, 1),
            harmonics.transpose(1, 2, 0),
            np.stack([offset.real, offset.imag], -1)[:, :, None],
            _polarisation(quantity, entrance.spin),
        )

    def of(self, solution: Tensor) -> Tensor:
        places, phase, geometry, harmonics, coulomb, operator = self.tables.like(solution.real)
        rows = len(solution)
        # Both sums have real coefficients, so rows and their real and imaginary parts lie side by side.
        elements = torch.view_as_real(solution.T.index_select(0, places) * phase[:, None])
        by_wave = geometry @ elements.reshape(len(geometry), -1, 2 * rows)
        parts = (harmonics @ by_wave.transpose(0, 1)).unflatten(2, (rows, 2)) + coulomb
        cross_section = (parts * parts).sum(0).sum(-1)
        if self.quantity not in ANALYSING_POWERS:
            return cross_section.T
        f = torch.view_as_complex(parts).reshape(self.states, -1)
        weighted = torch.view_as_real(operator.T @ f).reshape(parts.shape)
        return ((weighted * parts).sum(0).sum(-1) / cross_section).T


class Integrated(Observable):
    """σ = (π/k²) Σ (2J + 1)/(2s + 1) |S − 1|², to one level."""

    def __init__(self, quantity: str, waves: Waves, transitions: Transitions) -> None:
        super().__init__(quantity, waves)
        kinematics, spin, _, J = transitions.entrance
        self.tables = Tables(transitions.places, np.pi / kinematics.k**2 / BARN * (2 * J + 1) / (2 * spin + 1))

    def of(self, solution: Tensor) -> Tensor:
        places, weights = self.tables.like(solution.real)
        elements = solution.index_select(1, places)
        return (elements.real**2 + elements.imag**2) @ weights[:, None]


def to_one_level(quantity: str, angles: np.ndarray | None, waves: Waves, transitions: Transitions) -> Observable:
    if angles is None:
        return Integrated(quantity, waves, transitions)
    return SpinAngular(quantity, angles, waves, transitions)


def grouped(l: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the elements with each l, padded to one width, and which of them are not padding."""
    counts = np.bincount(l)
    is_member = np.arange(counts.max()) < counts[:, None]
    members = np.zeros(is_member.shape, dtype=int)
    members[is_member] = np.argsort(l, kind="stable")
    return members, is_member


def _polarisation(quantity: str, spin: float) -> np.ndarray:
    """The operator whose mean has the analysing power as its real part. ⟨m′|τ_kq|m⟩ = √(2k + 1) ⟨s m k q|s m′⟩."""
    m = projections(spin)
    factor, rank, q = {
        "Ay": (1j * np.sqrt(2 * (spin + 1) / (3 * spin)) if spin else 0, 1, 1),  # S_y/s
        "iT11": (1j, 1, 1),
        "T20": (1, 2, 0),
        "T21": (1, 2, 1),
        "T22": (1, 2, 2),
    }.get(quantity, (1, 0, 0))
    return factor * np.sqrt(2 * rank + 1) * (m[:, None] == m + q) * clebsch_gordan(spin, m, rank, q, spin) + 0j
