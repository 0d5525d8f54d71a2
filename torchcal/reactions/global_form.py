"""What global nucleon potentials share: named coefficients, a published range, and a model that takes them by name."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import ClassVar, NamedTuple, Unpack

from scipy import special, stats
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.errors import InputError, RangeWarning
from torchcal.parameters import Parameter, as_parameters
from torchcal.parameters.joint import PriorLike
from torchcal.reactions import potentials
from torchcal.reactions.kinematics import Workspace
from torchcal.reactions.observables.elastic import ElasticXS
from torchcal.reactions.observables.measured import MeasuredOptions
from torchcal.reactions.observables.model import CoulombRadius, PublishedArguments

PotentialArguments = tuple[tuple[Scalar, ...], tuple[Scalar, ...]]


class SolverOptions(MeasuredOptions, total=False):
    """The arguments of `ElasticXS` that a global potential passes on to it."""

    coulomb_radius: CoulombRadius


def logistic(x: Scalar) -> Scalar:
    return x.sigmoid() if isinstance(x, Tensor) else float(special.expit(x))


class Coefficient(NamedTuple):
    value: float  # as published
    width: float  # of the default prior, which is at least that of the published ensembles
    key: str  # in the files of those ensembles
    # Their widths are those of strongly correlated coefficients. Taken one by one, only this much is plausible.
    plausible_width: float

    @property
    def prior(self) -> PriorLike:
        return stats.norm(self.value, self.width)


@dataclass(frozen=True, eq=False)
class Form:
    """The functions take a workspace and the coefficients. A name that ends in _n or _p serves that nucleon."""

    name: str
    coefficients: Mapping[str, Coefficient]
    formula: Callable[[Workspace, SimpleNamespace], PotentialArguments]
    radius: Callable[[Workspace, SimpleNamespace], Scalar]
    of_radius: tuple[str, ...]  # the coefficients on which the Coulomb radius depends
    masses: tuple[int, int]
    energies: tuple[float, float]
    held: tuple[str, ...] = ()  # the coefficients that are not parameters by default

    @property
    def published(self) -> dict[str, float]:
        """The coefficients that are parameters by default."""
        return {name: c.value for name, c in self.coefficients.items() if name not in self.held}

    def parameters(self, names: Iterable[str] | None = None) -> list[Parameter]:
        """The coefficients with these `names`, or all in `PUBLISHED`, each with a normal prior about that value."""
        names = list(self.published if names is None else names)
        self.require_known(names)
        return [Parameter(name, self.coefficients[name].prior) for name in names]

    def require_known(self, names: Iterable[str]) -> None:
        if unknown := set(names) - self.coefficients.keys():
            raise InputError(
                f"{min(unknown)!r} is not a {self.name} coefficient. They are {', '.join(self.coefficients)}."
            )

    def arguments(self, workspace: Workspace, **coefficients: Scalar) -> PotentialArguments:
        """For `potentials.central` and `potentials.spin_orbit`, at the reaction and energy of a `workspace`.

        `coefficients` are given by name, and the others have their published values.
        """
        named = self._for_nucleon(workspace, coefficients)
        self._check_range(workspace)
        return self.formula(workspace, named)

    def coulomb_radius(self, workspace: Workspace, **coefficients: Scalar) -> Scalar:
        """In fm, for the same `workspace` and `coefficients` as `arguments`."""
        return self.radius(workspace, self._for_nucleon(workspace, coefficients))

    def _for_nucleon(self, workspace: Workspace, given: Mapping[str, Scalar]) -> SimpleNamespace:
        projectile = workspace.reaction.projectile
        if projectile.A != 1:
            raise InputError(f"The {self.name} potential is for neutrons and protons, not {projectile}.")
        self.require_known(given)
        suffix = "_p" if projectile.Z else "_n"
        return SimpleNamespace(**{n.removesuffix(suffix): given.get(n, c.value) for n, c in self.coefficients.items()})

    def _check_range(self, workspace: Workspace) -> None:
        """A workspace of tensors stands for others that were each checked when they were bound."""
        for name, value, (low, high), unit in (
            ("A", workspace.reaction.target.A, self.masses, ""),
            ("Elab", workspace.kinematics.Elab, self.energies, " MeV"),
        ):
            if not isinstance(value, Tensor) and not low <= value <= high:
                side = "below" if value < low else "above"
                message = f"The {self.name} potential was published for {name} from {low:g} to {high:g}{unit}"
                warnings.warn(f"{message}, and is used {side} that.", RangeWarning, stacklevel=1)


@dataclass(frozen=True)
class _ByName(PublishedArguments):
    """Equal for equal names, so that models of different quantities share their solves."""

    form_name: str
    names: tuple[str, ...]
    held: tuple[tuple[str, float], ...]
    form: Form = field(compare=False)

    @property
    def coulomb_radius(self) -> CoulombRadius:
        return (_VaryingRadius if set(self.names) & set(self.form.of_radius) else _FixedRadius)(self)

    @property
    def plausible_widths(self) -> tuple[float, ...]:
        self.form.require_known(self.names)
        return tuple(self.form.coefficients[name].plausible_width for name in self.names)

    def given(self, values: Iterable[Tensor]) -> dict[str, Scalar]:
        return dict(self.held) | dict(zip(self.names, values, strict=False))

    def __call__(self, workspace: Workspace, *values: Tensor) -> PotentialArguments:
        return self.form.arguments(workspace, **self.given(values))


@dataclass(frozen=True)
class _VaryingRadius:
    by_name: _ByName

    def __call__(self, workspace: Workspace, *values: Tensor) -> Scalar:
        return self.by_name.form.coulomb_radius(workspace, **self.by_name.given(values))


@dataclass(frozen=True)
class _FixedRadius:
    by_name: _ByName

    def __call__(self, workspace: Workspace) -> Scalar:
        return self.by_name.form.coulomb_radius(workspace, **self.by_name.given(()))


class GlobalPotential(ElasticXS):
    """By default all the `published` coefficients of its `form` are parameters."""

    form: ClassVar[Form]

    def __init__(
        self,
        quantity: str = "dXS/dA",
        params: Iterable[Parameter] | None = None,
        *,
        fixed: Mapping[str, float] | None = None,
        **settings: Unpack[SolverOptions],
    ) -> None:
        form = self.form
        fixed = fixed or {}
        listed = (
            form.parameters(n for n in form.published if n not in fixed) if params is None else as_parameters(params)
        )
        names = tuple(p.name for p in listed)
        by_name = _ByName(form.name, names, tuple(fixed.items()), form)
        super().__init__(quantity, potentials.central, potentials.spin_orbit, by_name, listed, **settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.quantity}]({len(self.params)} parameters)"
