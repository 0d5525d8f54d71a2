"""What the reaction models share: their settings, their parameters and the checks of their data."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import ClassVar, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from torchcal.arrays import Scalar, UserData, as_numpy
from torchcal.errors import InputError
from torchcal.models import Model, Predictor
from torchcal.parameters import Parameter, as_parameters, unique
from torchcal.reactions.kinematics import Nucleus, Reaction, Workspace, coulomb_radius_of, workspace_at
from torchcal.reactions.observables.functions import Function, as_function, parameters_in
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.quantities import ANALYSING_POWERS, INTEGRAL, LEGENDRE, TENSOR_POWERS, axes_of
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential, no_potential
from torchcal.reactions.solvers.tuning import LONGEST_RADIUS, Settings, Tuner

CoulombRadius = float | Parameter | Callable[..., Scalar] | None
Meta = Mapping[str, UserData]

# How far a level's energy in the data may be from the model's: in MeV, and as a fraction.
_LEVEL_TOLERANCE = (0.005, 0.03)


class GridOptions(TypedDict, total=False):
    lmax: int | None
    matching_radius: float | None
    step: float | None


class Accuracy(GridOptions, total=False):
    """The keywords that every reaction model takes, which `ElasticXS` describes."""

    rtol: float


class PublishedArguments:
    """An `args_from_params` that knows more of its potential, in whichever model it is used."""

    @property
    def coulomb_radius(self) -> CoulombRadius:
        """The default."""
        raise NotImplementedError

    @property
    def plausible_widths(self) -> tuple[float, ...]:
        """Of its parameters, as for a `Tuner`."""
        raise NotImplementedError


class OpticalModel(Model):
    """A reaction model. Parameters in `coulomb_radius` or `others` that are not among `params` are added after them."""

    quantities: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        quantity: str,
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius,
        others: Sequence[object] = (),
        **accuracy: Unpack[Accuracy],
    ) -> None:
        if coulomb_radius is None and isinstance(args_from_params, PublishedArguments):
            coulomb_radius = args_from_params.coulomb_radius
        listed = as_parameters(params)
        added = [p for p in unique(parameters_in([coulomb_radius, *others])) if p not in listed]
        super().__init__(None, listed + added)
        if quantity not in self.quantities:
            raise InputError(f"The quantity {quantity!r} is not one of {', '.join(self.quantities)}.")
        if not callable(args_from_params):
            raise InputError(f"args_from_params is a function f(workspace, *values), not {args_from_params!r}.")
        self.listed_count = len(listed)
        self.quantity = quantity
        self.axes = axes_of(quantity)
        self.settings = _checked_settings(accuracy)
        self.only_target: Nucleus | None = None
        self.args_from_params = args_from_params
        self.arguments = self.function(args_from_params, "args_from_params")
        is_fixed = not callable(coulomb_radius) or _takes_only_a_workspace(coulomb_radius)
        self.given_radius = (coulomb_radius,)  # in a tuple, so that a parameter is not registered twice
        self.varying_radius = None if is_fixed else self.function(coulomb_radius, "coulomb_radius")

    def bind(self, x: UserData, meta: Meta | None = None) -> Predictor:
        raise NotImplementedError

    @property
    def coulomb_radius(self) -> CoulombRadius:
        """As it was given, or the global potential's own."""
        return self.given_radius[0]

    def function(self, given: object, role: str) -> Function:
        """`given` as f(workspace, *values). If it is a network, it becomes a part of this module."""
        if isinstance(given, nn.Module) and not isinstance(given, Parameter):
            self.add_module(role, given)
        return as_function(given, role, self.params[: self.listed_count], self.params)

    def networks(self) -> list[nn.Module]:
        """Those of the user's functions that are modules."""
        return [module for module in self.children() if module is not self.held]

    def predictor(
        self, tuners: Sequence[Tuner], objection: str = "", params: list[Parameter] | None = None
    ) -> ScatteringPredictor:
        """Of all the model's parameters, or of `params` if the solver takes only the first of them."""
        params = self.params if params is None else params
        if isinstance(self.args_from_params, PublishedArguments):
            widths = (*self.args_from_params.plausible_widths, *len(params) * [np.inf])[: len(params)]
            tuners = [replace(tuner, plausible_widths=widths) for tuner in tuners]
        return ScatteringPredictor(params, tuners, self.networks(), objection=objection)

    def keep_to(self, target: Nucleus, role: str) -> None:
        """Refuses a second target for levels, given as `role`, which are those of one nucleus."""
        self.only_target = self.only_target or target
        if target != self.only_target:
            raise InputError(
                f"The levels in {role}= already serve {self.only_target}, and {target} has others. "
                "Make a model for each target, with the same params."
            )

    def radius_of_charge(self, workspace: Workspace) -> float | Function:
        radius: object = self.coulomb_radius
        if self.varying_radius is not None and workspace.reaction.charge_product:
            return self.varying_radius
        if radius is None or not workspace.reaction.charge_product:
            radius = coulomb_radius_of(workspace.reaction.target.A)
        elif callable(radius):
            radius = radius(workspace)
        if not isinstance(radius, Real) or not 0 < float(radius) < (self.settings.matching_radius or LONGEST_RADIUS):
            raise InputError(
                f"coulomb_radius must be a positive number of fm inside the matching radius, not {radius!r}."
            )
        return float(radius)

    def interaction(
        self, workspace: Workspace, central: Potential, spin_orbit: Potential | None, keeps_spin: bool = False
    ) -> Interaction:
        """With `keeps_spin`, waves of different j are told apart even if there is no spin-orbit force."""
        require_isotope(workspace.reaction)
        projectile = workspace.reaction.projectile
        if projectile.spin is None and (spin_orbit is not None or self.quantity in ANALYSING_POWERS):
            raise InputError(
                "Only spins 0, ½ and 1 are supported: even-even ions, n, p, d, t, ³He and ⁶Li. "
                f"To neglect the spin of {projectile}, pass spin_orbit=None."
            )
        if self.quantity in TENSOR_POWERS and projectile.spin != 1:
            raise InputError(f"{self.quantity} needs a projectile of spin 1, such as a deuteron, not {projectile}.")
        if projectile == workspace.reaction.target:
            raise InputError(
                f"{workspace.reaction} is a pair of identical particles, whose exchange amplitude is not included."
            )
        if spin_orbit is None and keeps_spin:
            spin_orbit = no_potential
        spin_orbit = spin_orbit if projectile.spin else None
        radius = self.radius_of_charge(workspace)
        published = self.args_from_params
        is_published = isinstance(published, PublishedArguments) and (
            not callable(radius) or self.coulomb_radius == published.coulomb_radius
        )
        return Interaction(workspace, central, spin_orbit, self.arguments, radius, is_published)

    def reaction_in(self, meta: Meta | None, with_energy: bool = True) -> Reaction:
        meta = meta or {}
        if not isinstance(reaction := meta.get("reaction"), Reaction) or (with_energy and "Elab" not in meta):
            raise InputError(
                f'{type(self).__name__} needs meta={{"reaction": tc.reactions.Reaction(...), "Elab": MeV}} '
                f"on the data set or in bind(); got {dict(meta)}."
            )
        return reaction

    def workspace_in(self, meta: Meta) -> Workspace:
        reaction = self.reaction_in(meta)
        return workspace_at(reaction, meta["Elab"])

    def points(self, x: UserData, meta: Meta | None) -> tuple[Reaction, list[float], np.ndarray | None]:
        """The reaction, its energies and any angles, for data that must be of the model's quantity."""
        meta = meta or {}
        reaction = self.reaction_in(meta, with_energy=self.quantity not in INTEGRAL)
        if "ExIAS" in meta:
            raise InputError('This meta has "ExIAS", so the data are of (p,n). Use IsobaricAnalogPN.')
        if meta.get("quantity", self.quantity) != self.quantity:
            raise InputError(
                f"The data are {meta['quantity']} and the model gives {self.quantity}. Convert the data with "
                f'from_measurement(quantity=), or change the model; to predict another quantity, drop meta["quantity"].'
            )
        grid = checked_grid(x)
        if self.quantity in INTEGRAL:
            return reaction, grid.tolist(), None
        return reaction, [meta["Elab"]], None if self.quantity in LEGENDRE else checked_angles(grid)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.quantity}]({', '.join(p.name for p in self.params)})"


def require_isotope(reaction: Reaction) -> None:
    if not reaction.target.A:
        raise InputError(f"{reaction.target} is a natural element, and this needs one isotope. Name it as (A, Z).")


def check_final_state(meta: Meta | None, excitation: float | None, is_transfer: bool = False) -> None:
    """Refuses data whose `meta` names another outgoing particle or level. With None, any level will do."""
    meta = meta or {}
    if "ejectile" in meta and (meta["ejectile"] != meta["reaction"].projectile) != is_transfer:
        kind, model = ("scattering", "ElasticXS or InelasticXS") if is_transfer else ("a transfer", "TransferXS")
        raise InputError(f'By meta["ejectile"] the data are of {kind}. Use {model}.')
    absolute, relative = _LEVEL_TOLERANCE
    if excitation is not None and not abs(meta.get("Ex", excitation) - excitation) <= absolute + relative * excitation:
        raise InputError(
            f"The data are of the level at {meta['Ex']:g} MeV, and the model is of that at {excitation:g} MeV. "
            'Use the model of their level; to predict another level, drop meta["Ex"].'
        )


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


def _checked_settings(accuracy: Accuracy) -> Settings:
    if unknown := accuracy.keys() - set(Settings._fields):
        raise TypeError(f"This reaction model has no argument {min(unknown)!r}.")
    settings = Settings(**accuracy)
    for name, value, low, high in (
        ("rtol", settings.rtol, 1e-10, 0.1),
        ("lmax", settings.lmax, 0, np.inf),
        ("matching_radius", settings.matching_radius, 1, LONGEST_RADIUS),
        ("step", settings.step, 1e-4, 2),
    ):
        if (value is not None or name == "rtol") and not (isinstance(value, Real) and low <= value <= high):
            raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return settings if settings.lmax is None else settings._replace(lmax=int(settings.lmax))


def _takes_only_a_workspace(function: Callable[..., Scalar]) -> bool:
    if isinstance(function, nn.Module):
        return False
    arguments = inspect.signature(function).parameters.values()
    is_open = any(argument.kind is argument.VAR_POSITIONAL for argument in arguments)
    return not is_open and sum(argument.default is argument.empty for argument in arguments) <= 1
