"""S matrix elements, transmission coefficients and wave functions, wave by wave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers
from torchcal.errors import InputError
from torchcal.reactions.solvers.amplitudes import Integral, Observable
from torchcal.reactions.solvers.coulomb import coulomb_table
from torchcal.reactions.solvers.interaction import Interaction, first_of
from torchcal.reactions.solvers.radial import Grid, SphericalWaves, channels
from torchcal.reactions.solvers.tables import Tables

_STENCIL = 8  # radii through which a wave is interpolated
_NEGLIGIBLE = 1e-12  # of the largest transmission coefficient


@dataclass(frozen=True, eq=False)
class PartialWaves:
    """The result of `model.partial_waves`, by rising l and then j. Leading dimensions are those of the values.

    Args:
        l, j: The orbital and the total angular momentum, one for each wave.
        S: The elastic S matrix, without the Coulomb phase: u → (i/2)(H⁻ − S H⁺).
        transmission: The flux that is absorbed, 1 − |S|². With coupled channels it is 1 − Σ|S|² over all of them.
        radial: What `wave_functions` calls.
    """

    l: np.ndarray
    j: np.ndarray
    S: Numbers
    transmission: Numbers
    radial: Callable[[ArrayLike], Numbers] = field(repr=False)

    @property
    def phase_shift(self) -> Numbers:
        """δ in S = exp(2iδ), in radians. It is complex, with a real part from −π/2 to π/2."""
        return (self.S.log() if isinstance(self.S, Tensor) else np.log(self.S)) / 2j

    def wave_functions(self, r: ArrayLike) -> Numbers:
        """u(r) at the radii `r` in fm, as (..., waves, radii). It tends to (i/2)(H⁻ − S H⁺)."""
        return self.radial(r)


def in_order(l: np.ndarray, j: np.ndarray, lmax: int) -> np.ndarray:
    """The indices of the waves up to `lmax`, by rising l and then j."""
    return np.lexsort((j, l))[: np.count_nonzero(l <= lmax)]


def listed_waves(lmax: int, spin: float) -> tuple[np.ndarray, np.ndarray]:
    l, j = channels(lmax, spin)
    order = in_order(l, j, lmax)
    return l[order], j[order]


class WaveTable(Observable):
    """Re(S − 1), Im(S − 1) and T of each wave up to `lmax`, from the flux balance that `integral` sums."""

    def __init__(self, integral: Integral, lmax: int) -> None:
        super().__init__("S", integral.waves)
        self.integral = integral
        self.tables = Tables(in_order(integral.l, integral.j, lmax))

    def of(self, solution: Tensor) -> Tensor:
        balance = self.integral.balance(solution)
        return balance.index_select(-1, *self.tables.like(balance)).flatten(1)

    def scale(self, reference: Tensor) -> Tensor:
        real, _, transmission = reference.unflatten(1, (3, -1)).unbind(1)
        size = torch.ones_like(real)
        floor = _NEGLIGIBLE * transmission.abs().amax(1, keepdim=True)
        return torch.cat([size, size, transmission.abs() + floor], 1) + 1e-300


class _Interpolated(SphericalWaves):
    """(rows, radii, channels): u at any radii, from the grid within it and from S beyond it."""

    def __init__(self, interaction: Interaction, r: np.ndarray, grid: Grid) -> None:
        super().__init__(interaction, grid)
        last = grid.points - 1
        if last < _STENCIL:
            raise InputError(f"Wave functions need more than {_STENCIL} radial points. Leave out the step.")
        position = r / grid.step
        is_inside = position <= last
        # The origin is a node too, where u is zero.
        nodes = np.clip(position.astype(int) - _STENCIL // 2 + 1, 0, last + 1 - _STENCIL)[:, None] + np.arange(_STENCIL)
        others = ~np.eye(_STENCIL, dtype=bool)
        gaps = np.where(others, nodes[:, :, None] - nodes[:, None], 1)
        lagrange = np.where(others, (position[:, None] - nodes)[:, None] / gaps, 1.0).prod(-1)
        weights = np.zeros((len(r), grid.points), dtype=complex)
        np.put_along_axis(weights, nodes, lagrange * is_inside[:, None], 1)

        F, G = np.zeros((2, len(r), len(self.l)))
        if len(outside := np.flatnonzero(~is_inside)):
            outside = outside[np.argsort(r[outside])]
            waves = coulomb_table(grid.lmax, self.kinematics.eta, self.kinematics.k * r[outside])
            F[outside], G[outside] = (wave[self.l].T for wave in waves)
        self.interpolation = Tables(weights[:, 1:], F + 0j, (G + 1j * F) / 2j)

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        weights, regular, outgoing = self.interpolation.like(first_of(values))
        shape, size, scattered, _ = self.distorted(values)
        return weights @ shape * size[:, None] + regular + scattered[:, None] * outgoing


class WaveFunctions(Observable):
    """The real and imaginary parts of u at the radii `r`, as (2, waves, radii) in a row."""

    def __init__(self, interaction: Interaction, r: np.ndarray, lmax: int, grid: Grid) -> None:
        waves = _Interpolated(interaction, r, grid)
        super().__init__("u", waves)
        self.tables = Tables(in_order(waves.l, waves.j, lmax))

    def of(self, solution: Tensor) -> Tensor:
        u = solution.index_select(-1, *self.tables.like(solution.real))
        return torch.view_as_real(u).permute(0, 3, 2, 1).flatten(1)

    def scale(self, reference: Tensor) -> Tensor:
        return reference.abs().amax(1, keepdim=True) + 1e-300
