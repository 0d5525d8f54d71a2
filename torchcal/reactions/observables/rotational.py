"""Scattering from a deformed nucleus, with its rotational band coupled, as a Model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import torch

from torchcal.arrays import Scalar
from torchcal.errors import InputError
from torchcal.execution import failure
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import Reaction, Workspace
from torchcal.reactions.levels import Level, level_scheme
from torchcal.reactions.observables.functions import Function, Number
from torchcal.reactions.observables.inelastic import require_open
from torchcal.reactions.observables.measured import MeasuredOptions
from torchcal.reactions.observables.model import CoulombRadius, require_isotope
from torchcal.reactions.observables.scattering import Scattering
from torchcal.reactions.quantities import ANALYSING_POWERS, ANGULAR, INTEGRAL, LEGENDRE
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.coupled import CoupledIntegral, CoupledWaves
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential
from torchcal.reactions.solvers.long_range import first_reach
from torchcal.reactions.solvers.radial import Grid
from torchcal.reactions.solvers.rotor import Rotor
from torchcal.reactions.solvers.transitions import to_one_level
from torchcal.reactions.solvers.tuning import Tuner

ByMultipole = Mapping[int, Number] | Callable[..., Mapping[int, Scalar]]

_HIGHEST_SPIN = 12
_OF_ONE_LEVEL = ("dXS/dA", *LEGENDRE, *ANALYSING_POWERS, "sigma")
# Coulomb excitation reaches elastic scattering at second order, where it is lost beside Rutherford's at smaller angles.
_LEAST_ELASTIC_ANGLE = np.deg2rad(15)


class CoupledXS(Scattering):
    """Scattering from an even-even rigid rotor, with the levels of its ground-state band coupled to all orders.

    The central potential is U(r − Σ δ_λ Y_λ0(θ′)), with θ′ from the nucleus's axis. The spin-orbit one is spherical.

    Args:
        quantity: As for `ElasticXS`, or "sigma" (b) for the cross section of `level`, or "sigma_absorption" (b) for the
            flux that leaves all the levels. "sigma_reaction" is that plus the excited levels' own.
        central, spin_orbit, args_from_params, params, coulomb_radius: As for `ElasticXS`.
        levels: The band 0+, 2+, 4+ and so on, as far as it is coupled. A level may lie above the beam's energy.
        level: The index in `levels` of the one that is measured.
        deformation: The lengths δ_λ = β_λ R in fm, as {λ: a number or a parameter}, or `f(workspace, *values)` that
            returns such a mapping. Each λ is even.
        max_multipole: The last that is kept in the expansion of the potential.
        coulomb_moments: √B(Eλ; 0 → λ) in e fm^λ, with its sign, in the same ways. By default they are those of a
            uniform charge of the same shape, and {} leaves Coulomb excitation out.
        settings: `rtol`, `lmax`, `step`, `matching_radius` and `compound`, as for `ElasticXS`. The last is "fitted" or
            False. If a `matching_radius` is given, Coulomb excitation ends there too.

    Example:
        ```python
        model = CoupledXS("dXS/dA", central, spin_orbit, arguments, params, levels=band, level=1, deformation={2: 1.6})
        ```
    """

    quantities = ANGULAR + LEGENDRE + INTEGRAL

    # Named again, so that the reference lists them here.
    potential = Scattering.potential
    moments = Scattering.moments
    partial_waves = Scattering.partial_waves
    transmission_table = Scattering.transmission_table

    def __init__(
        self,
        quantity: str,
        central: Potential,
        spin_orbit: Potential | None,
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius = None,
        *,
        levels: Sequence[Level],
        deformation: ByMultipole,
        level: int = 0,
        max_multipole: int = 8,
        coulomb_moments: ByMultipole | None = None,
        **settings: Unpack[MeasuredOptions],
    ) -> None:
        others = [deformation, coulomb_moments]
        super().__init__(quantity, (central, spin_orbit), args_from_params, params, coulomb_radius, others, **settings)
        band = level_scheme(levels, "levels")
        if [(member.spin, member.parity) for member in band] != [(2 * i, 1) for i in range(len(band))]:
            raise InputError(f"levels is a ground-state band, 0+, 2+, 4+ and so on; got {', '.join(map(str, band))}.")
        if band[-1].spin > _HIGHEST_SPIN:
            raise InputError(f"Levels up to {_HIGHEST_SPIN}+ can be coupled, not {band[-1]}.")
        if level not in range(len(band)):
            raise InputError(f"level is an index into levels, from 0 to {len(band) - 1}, not {level!r}.")
        if level and quantity not in _OF_ONE_LEVEL:
            raise InputError(f"An excited level has {', '.join(_OF_ONE_LEVEL)}. For {quantity}, leave level at 0.")
        if max_multipole not in range(2, 2 * _HIGHEST_SPIN + 1):
            raise InputError(f"max_multipole is a whole number from 2 to {2 * _HIGHEST_SPIN}, not {max_multipole!r}.")
        self.level = int(level)
        moments = None if coulomb_moments is None else self.function(coulomb_moments, "coulomb_moments")
        self.rotor = Rotor(band, int(max_multipole), self.function(deformation, "deformation"), (), moments, ())

    @property
    def level_energy(self) -> float:
        return self.rotor.levels[self.level].energy

    def check(self, reaction: Reaction, angles: np.ndarray | None) -> None:
        require_isotope(reaction)
        if not self.level:
            super().check(reaction, angles)

    def tuner(self, quantity: str, interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        workspace = interaction.workspace
        rotor = self._rotor_for(workspace)
        if angles is not None:
            require_open(workspace, rotor.levels[self.level])
        rtol = self.settings.rtol
        reach = 0.0
        if rotor.charged:
            least_angle = _LEAST_ELASTIC_ANGLE if quantity == "sigma_absorption" else None
            if angles is not None:
                least_angle = angles.min() if self.level else max(angles.min(), _LEAST_ELASTIC_ANGLE)
            reach = first_reach(workspace, rotor.levels[1].energy, least_angle, rtol)
        build = partial(_observable, quantity, interaction, rotor, self.level, angles, rtol)
        return Tuner(interaction, build, self.settings, stacks=False, coupling=(rotor, rtol), reach=reach)

    def _rotor_for(self, workspace: Workspace) -> Rotor:
        if workspace.reaction.target.spin != 0:
            raise InputError(f"CoupledXS needs an even-even target, whose spin is 0, not {workspace.reaction.target}.")
        self.keep_to(workspace.reaction.target, "levels")
        rotor = self.rotor
        charged = tuple(rotor.multipoles[1:]) if workspace.reaction.charge_product else ()
        if charged and rotor.coulomb_moments is not None:
            given = self._orders(rotor.coulomb_moments, "coulomb_moments", workspace)
            charged = tuple(order for order in charged if order in given)
        return replace(rotor, deformed=self._orders(rotor.deformation, "deformation", workspace), charged=charged)

    def _orders(self, function: Function, role: str, workspace: Workspace) -> tuple[int, ...]:
        """The multipoles for which `function` gives a value."""
        with failure(role):
            given = function(workspace, *(torch.ones(p.shape, dtype=torch.float64) for p in self.params))
        if not isinstance(given, Mapping) or not all(order in range(2, 2 * _HIGHEST_SPIN + 1, 2) for order in given):
            raise InputError(f"{role} maps even multipoles to values, such as {{2: 1.6, 4: -0.4}}; got {given!r}.")
        if role == "deformation" and not given:
            raise InputError("deformation is empty. For a spherical nucleus use ElasticXS, or {2: 0}.")
        return tuple(sorted(map(int, given)))


def _observable(
    quantity: str,
    interaction: Interaction,
    rotor: Rotor,
    level: int,
    angles: np.ndarray | None,
    rtol: float,
    grid: Grid,
) -> Observable:
    waves = CoupledWaves(interaction, rotor, rtol, grid)
    if angles is None and quantity != "sigma":
        return CoupledIntegral(quantity, waves)
    return to_one_level(quantity, angles, waves, waves.transitions(level))
