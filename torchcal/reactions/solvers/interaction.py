"""A user's potentials and other functions of the parameters, evaluated for rows of parameter values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.modes import quiet_vmap
from torchcal.reactions import potentials
from torchcal.reactions.kinematics import HBARC, Workspace
from torchcal.reactions.potentials import charged_sphere

Potential = Callable[..., Tensor]
Arguments = Callable[..., Sequence[Sequence[Scalar]]]
Result = TypeVar("Result")

DOUBLE = torch.zeros((), dtype=torch.float64)


def first_of(values: Sequence[Tensor]) -> Tensor:
    """A tensor with the dtype and device in which to compute."""
    return values[0] if values else DOUBLE


def for_each_row(one: Callable[..., tuple[Tensor, ...]], values: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`one(*point)` for values of shape (rows, *shape). Without values there is one row."""
    if not values or len(values[0]) == 1:
        return tuple(result[None] for result in one(*(value[0] for value in values)))
    with quiet_vmap():
        return torch.func.vmap(one)(*values)


def numbers_for_rows(function: Callable[..., Sequence[Scalar]], values: Sequence[Tensor]) -> Tensor:
    """(rows, numbers) from a `function(*point)` that returns floats and scalar tensors."""
    like = first_of(values)

    def one(*point: Tensor) -> tuple[Tensor]:
        return (torch.stack([like.new_zeros(()) + number for number in function(*point)]),)

    return for_each_row(one, values)[0]


def protected(function: Callable[..., Result], *arguments: object) -> Result:
    """The call, on copies unless the function is one of ours, which write into nothing."""
    is_ours = (getattr(function, "__module__", None) or "").startswith("torchcal.reactions.")
    return function(*arguments) if is_ours else on_copies(function, *arguments)


def no_potential(r: Tensor, *_: Scalar) -> Tensor:
    return torch.zeros_like(r)


@dataclass(frozen=True)
class Interaction:
    """A user's potentials for one reaction at one energy. The Coulomb radius is fixed, or `f(workspace, *values)`."""

    workspace: Workspace
    central: Potential
    spin_orbit: Potential | None
    args_from_params: Arguments
    coulomb_radius: float | Callable[..., Scalar]
    is_published: bool = False  # whether `args_from_params`, and any function for the radius, are of our own forms

    @property
    def is_usual(self) -> bool:
        return self.central is potentials.central and self.spin_orbit in (potentials.spin_orbit, no_potential, None)

    def usual_numbers(self, *values: Tensor) -> list[Scalar]:
        """If it `is_usual`, the numbers of `ops.woods_saxon_terms` in MeV and fm. The sphere's are 1 where fixed."""
        central, spin_orbit = self._arguments(values)
        radius = self.coulomb_radius(self.workspace, *values) if callable(self.coulomb_radius) else 1.0
        return [*_central_numbers(*central), *_spin_orbit_numbers(*spin_orbit), 1.0, radius, 1.0]

    @property
    def strength(self) -> float:
        """2μ/(ħc)², which turns MeV into 1/fm²."""
        return 2 * self.workspace.kinematics.mu / HBARC**2

    @property
    def spin(self) -> float:
        """The projectile's, which without a spin-orbit force is a spectator."""
        return 0.0 if self.spin_orbit is None else self.workspace.reaction.projectile.spin or 0.0

    def __call__(self, r: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The central potential, and any spin-orbit one, each (rows, radii), from values of shape (rows, *shape)."""
        return for_each_row(lambda *point: self.at_point(r, *point), values)

    def charge_radius(self, values: Sequence[Tensor]) -> Tensor:
        """(rows, 1), or (1, 1) if it is fixed."""
        if not callable(radius := self.coulomb_radius):
            return first_of(values).new_full((1, 1), radius)
        return numbers_for_rows(lambda *point: [radius(self.workspace, *point)], values)

    def fixed_coulomb(self, r: Tensor) -> Tensor:
        """The part of the Coulomb potential that does not depend on the parameters: all of it, or none."""
        if callable(self.coulomb_radius):
            return torch.zeros_like(r)
        return charged_sphere(r, self.workspace.reaction.charge_product, self.coulomb_radius)

    def with_varying_coulomb(self, central: Tensor, r: Tensor, values: Sequence[Tensor]) -> Tensor:
        """`central` and the rest of the Coulomb potential."""
        if not callable(self.coulomb_radius):
            return central
        return central + charged_sphere(r, self.workspace.reaction.charge_product, self.charge_radius(values))

    def at_point(self, r: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        forms = [self.central] if self.spin_orbit is None else [self.central, self.spin_orbit]
        return tuple(
            _checked(protected(f, r, *args), r) for f, args in zip(forms, self._arguments(values), strict=False)
        )

    def central_at_point(self, r: Tensor, *values: Tensor) -> Tensor:
        """At radii of any shape."""
        flat = r.flatten()
        return _checked(protected(self.central, flat, *self._arguments(values)[0]), flat).reshape(r.shape)

    def _arguments(self, values: Sequence[Tensor]) -> Sequence[Sequence[Scalar]]:
        arguments = self.args_from_params(self.workspace, *values)
        needed = 1 if self.spin_orbit in (None, no_potential) else 2
        if not isinstance(arguments, tuple | list) or not (
            needed <= len(arguments) <= 2 and isinstance(arguments[0], tuple | list)
        ):
            raise InputError(
                "args_from_params must return one tuple of arguments for each potential: "
                "(central_args, spin_orbit_args), or (central_args,) when spin_orbit is None."
            )
        return (arguments[0], ()) if needed == 1 else arguments


def _central_numbers(*arguments: Scalar) -> tuple[Scalar, ...]:
    volume = arguments[:6]
    return *volume, *_surface_numbers(*arguments[6:])


def _surface_numbers(W: Scalar = 0.0, R: Scalar = 1.0, a: Scalar = 1.0, V: Scalar = 0.0) -> tuple[Scalar, ...]:
    return V, R, a, W, R, a


def _spin_orbit_numbers(
    V: Scalar = 0.0,
    R: Scalar = 1.0,
    a: Scalar = 1.0,
    W: Scalar = 0.0,
    Rw: Scalar | None = None,
    aw: Scalar | None = None,
) -> tuple[Scalar, ...]:
    return V, R, a, W, R if Rw is None else Rw, a if aw is None else aw


def _checked(potential: Tensor, r: Tensor) -> Tensor:
    if not isinstance(potential, Tensor) or potential.shape != r.shape:
        raise InputError("A potential must return a torch tensor with one value, in MeV, for each radius in r.")
    return potential
