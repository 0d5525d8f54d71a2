"""(d,p) transfer, as a Model."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, Scalar, UserData
from torchcal.errors import InputError
from torchcal.execution import failure
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import (
    NEUTRON,
    PROTON,
    Nucleus,
    Reaction,
    Workspace,
    stripping_channel,
    warn_of_estimates,
    workspace_at,
)
from torchcal.reactions.levels import Orbital, is_spin
from torchcal.reactions.observables.functions import Function, Number
from torchcal.reactions.observables.model import (
    Accuracy,
    CoulombRadius,
    Meta,
    OpticalModel,
    check_final_state,
    require_isotope,
)
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.quantities import ANALYSING_POWERS
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.angular_momentum import is_triangle
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential, protected
from torchcal.reactions.solvers.radial import Grid
from torchcal.reactions.solvers.transfer import BoundNeutron, Neutron, TransferWaves
from torchcal.reactions.solvers.transitions import to_one_level
from torchcal.reactions.solvers.tuning import Tuner

_LEAST_WELL = 0.6  # of the usual radius


class BoundState(NamedTuple):
    """The transferred neutron's. Leading dimensions are those of the parameters' values.

    Args:
        depth: That of the well which gives the binding energy, in MeV.
        single_particle_anc: b in u → b κr k_l(κr), with k₀(x) = exp(−x)/x, in fm^(−1/2).
        anc: The asymptotic normalisation coefficient, b times the root of the spectroscopic factor.
        rms_radius: In fm.
    """

    depth: Numbers
    single_particle_anc: Numbers
    anc: Numbers
    rms_radius: Numbers


class TransferXS(OpticalModel):
    """(d,p) to a bound state, at zero range and in the post form.

    The nucleon's potential, written as for `ElasticXS`, distorts the proton. Without `deuteron` it also gives the
    entrance channel, as the sum of a neutron's and a proton's at half the energy (Johnson and Soper's ADWA).

    Args:
        quantity: "dXS/dA" (b/sr) or an analysing power, for which x is the angle; or "sigma" (b), for which x is Elab.
        central, spin_orbit, args_from_params, params: The nucleon's potential. Each workspace is that of a nucleon.
        coulomb_radius, settings: As for `ElasticXS`. The settings are `rtol`, `lmax`, `matching_radius` and `step`.
        orbital: The neutron's.
        excitation: The energy of the final level, in MeV.
        binding: The neutron's binding energy in that level, in MeV. By default it comes from the table of masses.
        spectroscopic_factor: A number, a parameter or `f(workspace, *values)`.
        well: The radius and diffuseness (fm) and the spin-orbit depth (MeV) of the neutron's Woods-Saxon well, in the
            same ways. By default they are 1.25 A^(1/3), 0.65 and 6. Its depth is fitted to the binding energy.
        deuteron: (central, spin_orbit, args_from_params) of the deuteron's own potential, for the DWBA.
        spins: Those of the target and of the final level, unless the target is even-even.
        D0: The zero-range strength, in MeV fm^(3/2).

    Example:
        ```python
        model = TransferXS("dXS/dA", central, spin_orbit, koning_delaroche.arguments, [], orbital=Orbital(1, 1, 1.5))
        ```
    """

    quantities = ("dXS/dA", *ANALYSING_POWERS, "sigma")

    def __init__(
        self,
        quantity: str,
        central: Potential,
        spin_orbit: Potential | None,
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius = None,
        *,
        orbital: Orbital,
        excitation: float = 0.0,
        binding: float | None = None,
        spectroscopic_factor: Number | Callable[..., Scalar] = 1.0,
        well: Sequence[Number] | Callable[..., Sequence[Scalar]] | None = None,
        deuteron: tuple[Potential, Potential | None, Arguments] | None = None,
        spins: tuple[float, float] | None = None,
        D0: float = -125.0,
        **settings: Unpack[Accuracy],
    ) -> None:
        super().__init__(quantity, args_from_params, params, coulomb_radius, [spectroscopic_factor, well], **settings)
        if not isinstance(orbital, Orbital):
            raise InputError(f"orbital is a tc.reactions.Orbital(nodes, l, j), not {orbital!r}.")
        for name, number in (("excitation", excitation), ("binding", binding or 0), ("D0", D0)):
            if not isinstance(number, Real) or not math.isfinite(number) or excitation < 0:
                raise InputError(
                    f"{name} must be a fixed, finite number, and no level lies below 0 MeV; got {number!r}."
                )
        if not (well is None or callable(well) or (isinstance(well, Sequence) and len(well) == 3)):
            raise InputError(
                f"well is (radius, diffuseness, spin-orbit depth), or a function that gives them; got {well!r}."
            )
        if deuteron is not None and not (isinstance(deuteron, Sequence) and len(deuteron) == 3):
            raise InputError(f"deuteron is (central, spin_orbit, args_from_params), not {deuteron!r}.")
        if spins is not None and not (
            np.shape(spins) == (2,) and all(map(is_spin, spins)) and is_triangle(spins[0], orbital.j, spins[1])
        ):
            raise InputError(f"spins is (target, final level), which j = {orbital.j} must connect; got {spins!r}.")
        self.central = central
        self.spin_orbit = spin_orbit
        self.orbital = orbital
        self.excitation = excitation
        self.binding = binding
        self.spins = spins
        self.D0 = D0
        self.strength = self.function(spectroscopic_factor, "spectroscopic_factor")
        self.geometry = _usual_well if well is None else self.function(well, "well")
        self.d_central = None if deuteron is None else deuteron[0]
        self.d_spin_orbit = None if deuteron is None else deuteron[1]
        self.d_arguments = None if deuteron is None else self.function(deuteron[2], "deuteron")

    def bind(self, x: UserData, meta: Meta | None = None) -> ScatteringPredictor:
        reaction, energies, angles = self.points(x, meta)
        check_final_state(meta, self.excitation if self.binding is None else None, is_transfer=True)
        tuners = []
        for energy in energies:
            deuteron, proton, neutron = self._channels(workspace_at(reaction, energy))
            waves = partial(TransferWaves, deuteron, proton, neutron, self.D0 * math.sqrt(self._spin_factor(reaction)))
            build = partial(_observable, self.quantity, angles, waves)
            coupling = (proton.central, proton.spin_orbit, self.arguments, neutron, self.D0, self.spins)
            tuners.append(Tuner(deuteron, build, self.settings, stacks=False, coupling=coupling))
        return self.predictor(tuners)

    def bound_state(self, meta: Meta, *values: ArrayLike) -> BoundState:
        """The neutron's depth, ANC and radius for `meta`'s reaction. The `values` may have leading dimensions."""
        deuteron, proton, neutron = self._channels(self.workspace_in(meta))
        tuner = Tuner(deuteron, partial(_Bound, deuteron, proton.workspace, neutron), self.settings, stacks=False)
        result = ScatteringPredictor(self.params, [tuner], self.networks(), over_priors=False)(*values)
        return BoundState(*(result[..., i][()] for i in range(len(BoundState._fields))))

    def radius_of_charge(self, workspace: Workspace) -> float | Function:
        # A deuteron has that of its proton.
        if workspace.reaction.projectile == PROTON:
            return super().radius_of_charge(workspace)
        radius = super().radius_of_charge(_at_half_energy(workspace, PROTON))
        return _OfItsProton(radius) if callable(radius) else radius

    def _channels(self, workspace: Workspace) -> tuple[Interaction, Interaction, Neutron]:
        require_isotope(workspace.reaction)
        binding = self._binding(workspace.reaction.target)
        exit = stripping_channel(workspace, binding)
        proton = Interaction(exit, self.central, self.spin_orbit, self.arguments, self.radius_of_charge(exit))
        if self.d_central is not None and self.d_arguments is not None:
            deuteron = self.interaction(workspace, self.d_central, self.d_spin_orbit)
            arguments = self.d_arguments
        else:
            # Each nucleon has half of the deuteron's l, and half of its spin.
            spin_orbit = self.spin_orbit and _BothNucleons(self.spin_orbit, share=0.25)
            deuteron = self.interaction(workspace, _BothNucleons(self.central, share=1.0), spin_orbit)
            arguments = _AtHalfEnergy(self.arguments)
        self._check_well(workspace)
        neutron = Neutron(self.orbital, binding, self.geometry, self.strength)
        return replace(deuteron, args_from_params=arguments), proton, neutron

    def _check_well(self, workspace: Workspace) -> None:
        with failure("well"):
            radius = float(self.geometry(workspace, *(p.value.detach() for p in self.params))[0])
        usual = _usual_well(workspace)[0]
        if radius < _LEAST_WELL * usual and all(p.block is not None for p in self.params):
            raise InputError(
                f"The well has a radius of {radius:g} fm. Give the full one, r₀ A^(1/3), near {usual:.1f}."
            )

    def _binding(self, target: Nucleus) -> float:
        binding = self.binding
        if binding is None:
            residual = Nucleus(target.A + 1, target.Z)
            warn_of_estimates(target, residual)
            binding = target.mass + NEUTRON.mass - residual.mass - self.excitation
        if binding <= 0:
            raise InputError(f"The neutron is not bound to {target}: its binding energy is {binding:.3g} MeV.")
        return binding

    def _spin_factor(self, reaction: Reaction) -> float:
        if self.spins is None and reaction.target.spin != 0:
            raise InputError(f"{reaction.target} is not even-even, so give spins=(target, final level).")
        before, after = self.spins or (0, self.orbital.j)
        return (2 * after + 1) / ((2 * before + 1) * (2 * self.orbital.j + 1))


def _usual_well(workspace: Workspace, *_: Tensor) -> tuple[float, float, float]:
    return 1.25 * workspace.reaction.target.A ** (1 / 3), 0.65, 6.0


@dataclass(frozen=True)
class _BothNucleons:
    potential: Potential
    share: float

    def __call__(self, r: Tensor, neutron: Sequence[Scalar], proton: Sequence[Scalar]) -> Tensor:
        return self.share * (protected(self.potential, r, *neutron) + protected(self.potential, r, *proton))


@dataclass(frozen=True)
class _AtHalfEnergy:
    """The arguments of `_BothNucleons`."""

    args_from_params: Arguments

    def __call__(self, workspace: Workspace, *values: Tensor) -> list[Sequence[Scalar]]:
        arguments = [
            self.args_from_params(_at_half_energy(workspace, nucleon), *values) for nucleon in (NEUTRON, PROTON)
        ]
        return list(zip(*arguments, strict=True))


@dataclass(frozen=True)
class _OfItsProton:
    function: Function

    def __call__(self, workspace: Workspace, *values: Tensor) -> Scalar:
        return self.function(_at_half_energy(workspace, PROTON), *values)


def _at_half_energy(deuteron: Workspace, nucleon: Nucleus) -> Workspace:
    reaction, kinematics = deuteron
    alone = Reaction(reaction.target, nucleon, reaction.relativistic, (nucleon.mass, reaction.masses[1]))
    return workspace_at(alone, kinematics.Elab / 2)


class _Bound(Observable):
    def __init__(self, deuteron: Interaction, exit: Workspace, neutron: Neutron, grid: Grid) -> None:
        super().__init__("The bound state", BoundNeutron(deuteron, exit, neutron, grid))

    def of(self, solution: Tensor) -> Tensor:
        return solution


class _TimesSpectroscopicFactor(Observable):
    def __init__(self, single_particle: Observable) -> None:
        super().__init__(single_particle.quantity, single_particle.waves)
        self.single_particle = single_particle
        self.size = single_particle.size

    def of(self, solution: Tensor) -> Tensor:
        return self.single_particle.of(solution) * solution[:, -1:].real


def _observable(
    quantity: str, angles: np.ndarray | None, solver: Callable[[Grid], TransferWaves], grid: Grid
) -> Observable:
    waves = solver(grid)
    observable = to_one_level(quantity, angles, waves, waves.transitions)
    return observable if quantity in ANALYSING_POWERS else _TimesSpectroscopicFactor(observable)
