"""From a potential to its S matrix, on one radial grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.errors import InputError
from torchcal.modes import making_constants
from torchcal.ops import radial_ratio, radial_wave, wave_table
from torchcal.reactions.kinematics import HBARC, Workspace
from torchcal.reactions.potentials import charged_sphere
from torchcal.reactions.solvers.coulomb import coulomb_waves


class Grid(NamedTuple):
    step: float
    points: int
    lmax: int

    @property
    def matching_radius(self) -> float:
        return self.step * self.points

    def __str__(self) -> str:
        return f"step={self.step:.3g}, matching_radius={self.matching_radius:.3g}, lmax={self.lmax}"


@dataclass(frozen=True)
class Interaction:
    """A user's potentials for one reaction at one energy."""

    workspace: Workspace
    central: Callable[..., Tensor]
    spin_orbit: Callable[..., Tensor] | None
    args_from_params: Callable[..., Sequence[Sequence[Scalar]]]
    coulomb_radius: float

    @property
    def strength(self) -> float:
        """2μ/(ħc)², which turns MeV into 1/fm²."""
        return 2 * self.workspace.kinematics.mu / HBARC**2

    def __call__(self, r: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The central potential, and any spin-orbit one, each (rows, radii), from values of shape (rows, *shape)."""
        if not values or len(values[0]) == 1:
            return tuple(u[None] for u in self._one(r, *(value[0] for value in values)))
        return torch.func.vmap(lambda *point: self._one(r, *point))(*values)

    def _one(self, r: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        potentials = [self.central] if self.spin_orbit is None else [self.central, self.spin_orbit]
        arguments = self.args_from_params(self.workspace, *values)
        if not isinstance(arguments, tuple | list) or not (
            len(potentials) <= len(arguments) <= 2 and isinstance(arguments[0], tuple | list)
        ):
            raise InputError(
                "args_from_params must return one tuple of arguments for each potential: "
                "(central_args, spin_orbit_args), or (central_args,) when spin_orbit is None."
            )
        results = tuple(potential(r, *args) for potential, args in zip(potentials, arguments, strict=False))
        if not all(isinstance(u, Tensor) and u.shape == r.shape for u in results):
            raise InputError("A potential must return a torch tensor with one value, in MeV, for each radius in r.")
        return results


class Tables:
    """Constants, made once in double precision and copied to each dtype and device that asks for them."""

    def __init__(self, *arrays: ArrayLike) -> None:
        self.arrays = [np.asarray(array) for array in arrays]
        self.copies: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}

    def like(self, real: Tensor) -> list[Tensor]:
        if (key := (real.dtype, real.device)) not in self.copies:
            with making_constants():
                dtypes = {"c": real.dtype.to_complex(), "f": real.dtype, "i": torch.int64}
                self.copies[key] = [
                    torch.tensor(a, dtype=dtypes[a.dtype.kind], device=real.device) for a in self.arrays
                ]
        return self.copies[key]


class PartialWaves:
    """S − 1 in each channel: j = l + ½ for all l, then j = l − ½ for l ≥ 1 if there is a spin-orbit force."""

    def __init__(self, interaction: Interaction, grid: Grid) -> None:
        self.interaction = interaction
        self.grid = grid
        l = np.arange(grid.lmax + 1)
        if interaction.spin_orbit is None:
            self.l = l
            self.l_dot_sigma = 0 * l
            self.weight = 2 * l + 1
        else:
            self.l = np.r_[l, l[1:]]
            self.l_dot_sigma = np.r_[l, -l[1:] - 1]
            self.weight = np.r_[l + 1, l[1:]]
        self.scale = interaction.strength * grid.step**2
        r = grid.step * torch.arange(1, grid.points + 1, dtype=torch.float64)
        reaction, kinematics = interaction.workspace
        coulomb = charged_sphere(r, reaction.charge_product, interaction.coulomb_radius)
        inner = self._outgoing(grid.points - 1)[self.l]
        outer = self._outgoing(grid.points)[self.l]
        # A wave that overflows under the barrier never reaches the potential.
        reaches = np.isfinite(inner) & np.isfinite(outer)
        norm = np.where(reaches, np.abs(inner), 1.0)
        inner = np.where(reaches, inner, 0.0) / norm
        outer = np.where(reaches, outer, 1.0) / norm
        self.tables = Tables(
            r,
            (self.scale * coulomb.numpy() - (kinematics.k * grid.step) ** 2) + 0j,
            wave_table(*torch.tensor(np.array([self.l, self.l_dot_sigma]), dtype=torch.float64)),
            inner,
            outer,
            -2j * inner.imag,
            -2j * outer.imag,
        )
        self.wronskian = Tables((inner * outer.conj()).imag * norm)

    def _outgoing(self, i: int) -> np.ndarray:
        """G + iF at radius i, in the recurrence's variable w."""
        kinematics = self.interaction.workspace.kinematics
        l = np.arange(self.grid.lmax + 1)
        kh = kinematics.k * self.grid.step
        F, G, dF, dG = coulomb_waves(self.grid.lmax, kinematics.eta, kh * i)
        barrier = l * (l + 1) / i**2
        coulomb = 2 * kinematics.eta * kh / i
        t = barrier + coulomb - kh**2
        slope = -(2 * barrier + coulomb) / i
        curvature = (6 * barrier + 2 * coulomb) / i**2
        with np.errstate(invalid="ignore", over="ignore"):
            return (1 - t / 12 + t**2 / 160 + curvature / 240) * (G + 1j * F) + slope * kh / 120 * (dG + 1j * dF)

    def _equation(self, values: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], list[Tensor]]:
        """The potentials, the radial operator's arguments, and the free waves at the last two radii."""
        r, free, waves, *matching = self.tables.like(values[0] if values else DOUBLE)
        central, *spin_orbit = potentials = self.interaction(r, values)
        central = torch.add(free, central, alpha=self.scale).to(free.dtype)
        coupling = (self.scale * spin_orbit[0]).to(free.dtype) if spin_orbit else torch.zeros_like(central)
        return potentials, (central, coupling, waves), matching

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        _, equation, matching = self._equation(values)
        return matched(radial_ratio(*equation), *matching)

    def distorted(self, values: Sequence[Tensor]) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
        """`radial_wave`, the factor that makes it (i/2)(H⁻ − S H⁺) in each channel, and the potentials."""
        potentials, equation, (inner, outer, *_) = self._equation(values)
        u = radial_wave(*equation)
        return u, self.wronskian.like(outer.real)[0] / (outer - u[:, -1] * inner), potentials


def matched(ratio: Tensor, inner: Tensor, outer: Tensor, regular_inner: Tensor, regular_outer: Tensor) -> Tensor:
    """S − 1, since outside the potential u ∝ F + (S − 1)(G + iF)/2i."""
    return torch.addcmul(regular_outer, ratio, regular_inner, value=-1) / torch.addcmul(outer, ratio, inner, value=-1)


DOUBLE = torch.zeros((), dtype=torch.float64)
