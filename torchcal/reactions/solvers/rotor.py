"""A rigid, axially deformed nucleus: its multipoles, and the channels that they couple."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import eval_legendre, roots_legendre
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.reactions.levels import Level
from torchcal.reactions.solvers.angular_momentum import is_triangle, multipole_element, projections
from torchcal.reactions.solvers.interaction import Interaction, first_of, for_each_row, numbers_for_rows
from torchcal.reactions.solvers.radial import entrance_waves
from torchcal.reactions.solvers.tables import Tables

MultipoleFunction = Callable[..., Mapping[int, Scalar]]


@dataclass(frozen=True)
class Rotor:
    """A ground-state band. The functions take (workspace, *values), and `deformed` lists the keys of `deformation`.

    Without a function, the Coulomb moments are those of a uniform charge with the same deformation. `charged` lists
    the multipoles that have one.
    """

    levels: tuple[Level, ...]
    max_multipole: int
    deformation: MultipoleFunction
    deformed: tuple[int, ...]
    coulomb_moments: MultipoleFunction | None
    charged: tuple[int, ...]

    @property
    def multipoles(self) -> range:
        """Those that connect any two of the levels."""
        return range(0, min(self.max_multipole, 2 * int(self.levels[-1].spin)) + 1, 2)


class Multipoles:
    """v_λ(r) in U(r − Σ δ_λ Y_λ0(θ′)) = Σ v_λ(r) P_λ(cos θ′), and the moments of the charge."""

    def __init__(self, interaction: Interaction, rotor: Rotor, step: float) -> None:
        self.interaction = interaction
        self.rotor = rotor
        # The shape is symmetric, so half of the nodes serve. A finer grid takes more, so that they too are checked.
        count = 6 + rotor.multipoles[-1] // 2 + max(rotor.deformed) + min(round(0.6 / step), 20)
        cosines, weights = (x[count:] for x in roots_legendre(2 * count))

        def harmonics(orders: Sequence[int]) -> np.ndarray:
            column = np.array(orders, dtype=int)[:, None]
            return np.sqrt((2 * column + 1) / (4 * np.pi)) * eval_legendre(column, cosines)

        orders = np.array(rotor.multipoles)[:, None]
        projection = (2 * orders + 1) * eval_legendre(orders, cosines) * weights
        self.tables = Tables(harmonics(rotor.deformed), projection + 0j)
        self.charge_tables = Tables(weights, weights * harmonics(rotor.charged), np.array(rotor.charged)[:, None] + 3.0)

    def _bulge(self, values: Sequence[Tensor]) -> Tensor:
        """(rows, angles): how far the surface lies outside the sphere."""
        lengths = self._numbers(self.rotor.deformation, self.rotor.deformed, values)
        return lengths @ self.tables.like(lengths)[0]

    def _numbers(self, function: MultipoleFunction, orders: Sequence[int], values: Sequence[Tensor]) -> Tensor:
        def listed(*point: Tensor) -> list[Scalar]:
            given = function(self.interaction.workspace, *point)
            return [given[order] for order in orders]

        return numbers_for_rows(listed, values)

    def nuclear(self, r: Tensor, values: Sequence[Tensor]) -> Tensor:
        """(rows, multipoles, radii), in MeV."""
        _, projection = self.tables.like(r)

        def deformed(bulge: Tensor, *point: Tensor) -> tuple[Tensor]:
            return (self.interaction.central_at_point(r - bulge[:, None], *point),)

        return projection @ for_each_row(deformed, [self._bulge(values), *values])[0].to(projection.dtype)

    def moments(self, values: Sequence[Tensor]) -> Tensor:
        """(rows, charged multipoles): M_λ = Z ⟨r^λ Y_λ0⟩ in e fm^λ."""
        if self.rotor.coulomb_moments is not None:
            return self._numbers(self.rotor.coulomb_moments, self.rotor.charged, values)
        weights, harmonics, powers = self.charge_tables.like(first_of(values))
        surface = (self.interaction.charge_radius(values) + self._bulge(values))[:, None]
        volume = (weights * surface**3).sum(-1) / 3
        return self.interaction.workspace.reaction.target.Z * (harmonics * surface**powers / powers).sum(-1) / volume


class Channels(NamedTuple):
    """A block of coupled channels for each entrance wave, by rising J. Arrays are (blocks, channels).

    Each block starts with its entrance wave, and is padded at its end with channels that do not exist.
    """

    J: np.ndarray
    level: np.ndarray
    l: np.ndarray
    j: np.ndarray
    exists: np.ndarray

    def part(self, blocks: slice) -> "Channels":
        return Channels(*(array[blocks] for array in self))


def coupled_channels(lmax: int, spin: float, level_spins: Sequence[float]) -> Channels:
    """With J up to lmax + s."""
    l_in, J = (column[:, None] for column in entrance_waves(lmax, spin))
    level, j_shift, l_shift = np.array(
        [(i, dj, dl) for i, I in enumerate(level_spins) for dj in projections(I) for dl in projections(spin)]
    ).T
    j = J + j_shift
    l = (j + l_shift).astype(int)
    exists = is_triangle(j, np.array(level_spins)[level.astype(int)], J) & is_triangle(j + l_shift, spin, j)
    exists &= (l - l_in) % 2 == 0
    is_entrance = (level == 0) & (l == l_in)
    kept = np.argsort(2 * ~exists + ~is_entrance, axis=1, kind="stable")[:, : exists.sum(1).max()]
    level, l, j, exists = (np.take_along_axis(x * exists, kept, 1) for x in (level.astype(int), l, j, exists))
    return Channels(J, level, l, j, exists.astype(bool))


def coupling_matrices(order: int, lmax: int, spin: float, level_spins: tuple[float, ...]) -> np.ndarray:
    """⟨P_λ⟩ between the `coupled_channels`, as (blocks, channels, channels)."""
    blocks, width = coupled_channels(lmax, spin, level_spins).l.shape
    # Tuning asks for many similar lmax in a row, and each is the head of a longer table.
    return _coupling_matrices(order, 2 ** math.ceil(math.log2(lmax + 1)), spin, level_spins)[:blocks, :width, :width]


@lru_cache(maxsize=16)
def _coupling_matrices(order: int, lmax: int, spin: float, level_spins: tuple[float, ...]) -> np.ndarray:
    J, level, l, j, exists = coupled_channels(lmax, spin, level_spins)
    I = np.array(level_spins)[level]
    connected = exists[:, :, None] & exists[:, None] & np.tri(l.shape[1], dtype=bool)
    for momentum in (l, j, I):
        connected &= is_triangle(momentum[:, :, None], order, momentum[:, None])
    block, after, before = np.nonzero(connected)
    sides = [(l[block, side], j[block, side], I[block, side]) for side in (after, before)]
    matrices = np.zeros(connected.shape)
    matrices[block, after, before] = matrices[block, before, after] = multipole_element(
        order, spin, J[block, 0], *sides
    )
    return matrices
