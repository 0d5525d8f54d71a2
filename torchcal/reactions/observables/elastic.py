"""Elastic scattering from an optical potential, as a Model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Scalar, UserData, as_numpy
from torchcal.errors import InputError
from torchcal.execution import require_arguments
from torchcal.models import Axes, Model
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import SPIN_HALF, Reaction, Workspace, coulomb_radius_of
from torchcal.reactions.observables.moments import MomentPredictor, Moments
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.solvers.amplitudes import ANGULAR, INTEGRAL, Angular, Integral
from torchcal.reactions.solvers.radial import Interaction
from torchcal.reactions.solvers.tuning import LONGEST_RADIUS, Settings, Tuner

_ANGLE = "centre-of-mass angle (degrees)"
_ENERGY = "laboratory energy (MeV)"
_AXES = {
    "dXS/dA": Axes(_ANGLE, "dσ/dΩ (b/sr)", 180 / np.pi, log_y=True),
    "dXS/dRuth": Axes(_ANGLE, "ratio to Rutherford", 180 / np.pi, log_y=True),
    "Ay": Axes(_ANGLE, "analysing power", 180 / np.pi),
    "sigma_total": Axes(_ENERGY, "total cross section (b)"),
    "sigma_reaction": Axes(_ENERGY, "reaction cross section (b)"),
}


class OpticalModel(Model):
    """What reaction models share: the solver's settings and the Coulomb radius."""

    def __init__(
        self,
        quantity: str,
        args_from_params: Callable[..., Sequence[Sequence[Scalar]]],
        params: Iterable[Parameter],
        coulomb_radius: float | Callable[[Workspace], float] | None,
        rtol: float,
        lmax: int | None,
        matching_radius: float | None,
        step: float | None,
    ) -> None:
        super().__init__(None, params)
        if quantity not in ANGULAR + INTEGRAL:
            raise InputError(f"The quantity {quantity!r} is not one of {', '.join(ANGULAR + INTEGRAL)}.")
        for name, value, low, high in (
            ("rtol", rtol, 1e-10, 0.1),
            ("lmax", lmax, 0, np.inf),
            ("matching_radius", matching_radius, 1, LONGEST_RADIUS),
            ("step", step, 1e-4, 2),
        ):
            if (value is not None or name == "rtol") and not (isinstance(value, Real) and low <= value <= high):
                raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
        require_arguments(args_from_params, ["workspace"], self.params, "args_from_params")
        self.quantity = quantity
        self.args_from_params = args_from_params
        self.coulomb_radius = coulomb_radius
        self.axes = _AXES[quantity]
        self.settings = Settings(rtol, step, matching_radius, None if lmax is None else int(lmax))

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> ScatteringPredictor:
        raise NotImplementedError

    def networks(self) -> list[nn.Module]:
        """Those of the user's functions that are modules."""
        return [module for module in self.children() if not isinstance(module, nn.ModuleList | Parameter)]

    def radius_of_charge(self, workspace: Workspace) -> float:
        radius: Any = self.coulomb_radius
        if radius is None or not workspace.reaction.charge_product:
            radius = coulomb_radius_of(workspace.reaction.target.A)
        elif callable(radius) and not isinstance(radius, Parameter):
            radius = radius(workspace)
        if not isinstance(radius, Real) or not 0 < radius < (self.settings.matching_radius or LONGEST_RADIUS):  # type: ignore[operator]
            raise InputError(
                f"coulomb_radius must be a fixed, positive number of fm inside the matching radius, not {radius!r}."
            )
        return float(radius)


class SolverOptions(TypedDict, total=False):
    """The arguments of `ElasticXS` that a global potential passes on to it."""

    coulomb_radius: float | Callable[[Workspace], float] | None
    rtol: float
    lmax: int | None
    matching_radius: float | None
    step: float | None


class ElasticXS(OpticalModel):
    """An observable of elastic scattering from a spherical optical potential.

    Args:
        quantity: "dXS/dA" (b/sr), "dXS/dRuth" or "Ay", for which x is the centre-of-mass angle in radians and `meta`
            has "reaction" and "Elab"; or "sigma_total" or "sigma_reaction" (b), for which x is Elab in MeV.
        central: The potential `f(r, *args)` in MeV, with r in fm.
        spin_orbit: Likewise, the one that multiplies l·σ, or None.
        args_from_params: `args_from_params(workspace, *values)` returns a tuple of arguments for each potential.
        params: The parameters whose values it takes.
        coulomb_radius: That of the uniform sphere whose potential is added: in fm, a function of the workspace, or by
            default Koning and Delaroche's.
        rtol: The relative accuracy for which the next three are chosen, unless they are given.
        lmax: The last partial wave.
        matching_radius, step: The end and the spacing of the radial grid, in fm.
    """

    def __init__(
        self,
        quantity: str,
        central: Callable[..., Tensor],
        spin_orbit: Callable[..., Tensor] | None,
        args_from_params: Callable[..., Sequence[Sequence[Scalar]]],
        params: Iterable[Parameter],
        coulomb_radius: float | Callable[[Workspace], float] | None = None,
        rtol: float = 1e-3,
        *,
        lmax: int | None = None,
        matching_radius: float | None = None,
        step: float | None = None,
    ) -> None:
        super().__init__(quantity, args_from_params, params, coulomb_radius, rtol, lmax, matching_radius, step)
        self.central = central
        self.spin_orbit = spin_orbit

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> ScatteringPredictor:
        meta = meta or {}
        reaction = _reaction_in(meta, with_energy=self.quantity in ANGULAR)
        if "ExIAS" in meta:
            raise InputError('This meta has "ExIAS", so the data are of (p,n) and not elastic. Use IsobaricAnalogPN.')
        if meta.get("quantity", self.quantity) != self.quantity:
            raise InputError(
                f"The data are {meta['quantity']} and the model gives {self.quantity}. Convert the data with "
                f'from_measurement(quantity=), or change the model; to predict another quantity, drop meta["quantity"].'
            )
        self._check_reaction(reaction)
        grid = checked_grid(x)
        if self.quantity in INTEGRAL:
            interactions = [self._interaction(reaction, energy) for energy in grid]
            tuners = [Tuner(i, partial(Integral, self.quantity, i), self.settings) for i in interactions]
        else:
            interaction = self._interaction(reaction, meta["Elab"])
            angles = checked_angles(grid)
            if reaction.charge_product and angles.min() == 0:
                raise InputError(f"The Coulomb amplitude of {reaction} is infinite at an angle of 0. Start above it.")
            tuners = [Tuner(interaction, partial(Angular, self.quantity, angles, interaction), self.settings)]
        return ScatteringPredictor(self.params, tuners, self.networks())

    def moments(self, meta: Mapping[str, UserData], *values: ArrayLike) -> Moments:
        """Volume integrals and radii at `meta`'s reaction and energy. The parameters' `values` may have leading
        dimensions.
        """
        predictor = MomentPredictor(self.params, self._interaction(_reaction_in(meta, with_energy=True), meta["Elab"]))
        result = predictor(*values)
        return Moments(*(result[..., i][()] for i in range(len(Moments._fields))))

    def _check_reaction(self, reaction: Reaction) -> None:
        if self.quantity == "dXS/dRuth" and not reaction.charge_product:
            raise InputError(f'{reaction} has no Rutherford cross section. Use "dXS/dA".')
        if self.quantity == "sigma_total" and reaction.charge_product:
            raise InputError(
                f'The total cross section of {reaction} is infinite, as both are charged. Use "sigma_reaction".'
            )
        if reaction.projectile == reaction.target:
            raise InputError(f"{reaction} is a pair of identical particles, whose exchange amplitude is not included.")
        projectile = reaction.projectile
        is_spin_zero = projectile.Z % 2 == projectile.N % 2 == 0
        if (self.spin_orbit is not None or self.quantity == "Ay") and not (is_spin_zero or projectile in SPIN_HALF):
            raise InputError(
                f"Only spins 0 and ½ are supported. To neglect the spin of {projectile}, pass spin_orbit=None."
            )

    def _interaction(self, reaction: Reaction, Elab: float) -> Interaction:
        workspace = Workspace(reaction, reaction.kinematics(Elab))
        spin_orbit = self.spin_orbit if reaction.projectile in SPIN_HALF else None
        return Interaction(workspace, self.central, spin_orbit, self.args_from_params, self.radius_of_charge(workspace))

    def __repr__(self) -> str:
        return f"ElasticXS[{self.quantity}]({', '.join(p.name for p in self.params)})"


def _reaction_in(meta: Mapping[str, UserData], with_energy: bool) -> Reaction:
    if not isinstance(reaction := meta.get("reaction"), Reaction) or (with_energy and "Elab" not in meta):
        raise InputError(
            'ElasticXS needs meta={"reaction": tc.reactions.Reaction(...), "Elab": MeV} '
            f"on the data set or in bind(); got {dict(meta)}."
        )
    return reaction


def checked_grid(x: ArrayLike) -> np.ndarray:
    grid = np.atleast_1d(np.array(as_numpy(x), dtype=float))
    if grid.ndim != 1 or not grid.size or not np.isfinite(grid).all():
        raise InputError(
            f"A reaction model needs a one-dimensional x of finite numbers; got shape {grid.shape}, or a NaN."
        )
    return grid


def checked_angles(angles: np.ndarray) -> np.ndarray:
    if angles.min() < 0 or angles.max() > np.pi * (1 + 1e-6):
        raise InputError(
            f"Angles must be in radians, from 0 to π, but these run from {angles.min():g} to {angles.max():g}. "
            "If they are degrees, convert them with np.deg2rad."
        )
    return angles
