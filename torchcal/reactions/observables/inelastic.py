"""One-step inelastic scattering, as a Model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Unpack

import numpy as np
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import Reaction, Workspace
from torchcal.reactions.levels import Level
from torchcal.reactions.observables.functions import Number
from torchcal.reactions.observables.measured import Measured, MeasuredOptions
from torchcal.reactions.observables.model import CoulombRadius
from torchcal.reactions.quantities import ANALYSING_POWERS, LEGENDRE
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.inelastic import Excitation, InelasticWaves
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential
from torchcal.reactions.solvers.long_range import first_reach
from torchcal.reactions.solvers.radial import Grid, SphericalWaves
from torchcal.reactions.solvers.transitions import to_one_level
from torchcal.reactions.solvers.tuning import Tuner

_HIGHEST_MULTIPOLE = 12


class InelasticXS(Measured):
    """Excitation of a collective level of an even-even target, in the distorted-wave Born approximation.

    The transition potential is −δ dU/dr Y_λ, from the central potential U, plus the Coulomb multipole. Both distorted
    waves are of the entrance channel's potential.

    Args:
        quantity: "dXS/dA" (b/sr) or an analysing power, for which x is the angle; or "sigma" (b), for which x is Elab.
        central, spin_orbit, args_from_params, params, coulomb_radius: As for `ElasticXS`.
        level: The level that is excited. Its spin is the multipole λ, from 2 up, and its parity (−1)^λ.
        deformation: The length δ = βR in fm: a number, a parameter or `f(workspace, *values)`.
        coulomb_moment: √B(Eλ; 0 → λ) in e fm^λ, with the sign of δ, in the same ways. By default it is that of a
            uniform charge with the deformation δ, and 0 leaves Coulomb excitation out.
        settings: `rtol`, `lmax`, `step`, `matching_radius` and `compound`, as for `ElasticXS`. The last is "fitted" or
            False. If a `matching_radius` is given, Coulomb excitation ends there too.

    Example:
        ```python
        model = InelasticXS("dXS/dA", central, spin_orbit, arguments, params, level=Level(1.454, 2, 1), deformation=0.9)
        ```
    """

    quantities = ("dXS/dA", *ANALYSING_POWERS, *LEGENDRE, "sigma")

    def __init__(
        self,
        quantity: str,
        central: Potential,
        spin_orbit: Potential | None,
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius = None,
        *,
        level: Level,
        deformation: Number | Callable[..., Scalar],
        coulomb_moment: Number | Callable[..., Scalar] | None = None,
        **settings: Unpack[MeasuredOptions],
    ) -> None:
        others = [deformation, coulomb_moment]
        super().__init__(quantity, (central, spin_orbit), args_from_params, params, coulomb_radius, others, **settings)
        if not isinstance(level, Level):
            raise InputError(f"level is a tc.reactions.Level(energy, spin, parity), not {level!r}.")
        if level.spin not in range(2, _HIGHEST_MULTIPOLE + 1) or level.parity != (-1) ** level.spin or not level.energy:
            raise InputError(
                f"A change of shape excites levels above 0 MeV with spins from 2 to {_HIGHEST_MULTIPOLE} and natural "
                f"parity, such as 2+ and 3-, not {level}."
            )
        for role, given in (("deformation", deformation), ("coulomb_moment", coulomb_moment)):
            if isinstance(given, dict | tuple | list):
                raise InputError(f"{role} is one number here, since the level's spin is the multipole; got {given!r}.")
        self.excitation = Excitation(
            level,
            self.function(deformation, "deformation"),
            None if coulomb_moment is None else self.function(coulomb_moment, "coulomb_moment"),
            excites_by_charge=coulomb_moment != 0,
        )

    @property
    def level_energy(self) -> float:
        return self.excitation.level.energy

    def check(self, reaction: Reaction, angles: np.ndarray | None) -> None:
        if reaction.target.spin != 0:
            raise InputError(f"InelasticXS needs an even-even target, whose spin is 0, not {reaction.target}.")
        self.keep_to(reaction.target, "level")

    def tuner(self, quantity: str, interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        workspace = interaction.workspace
        if angles is None and workspace.kinematics.Ecm <= self.level_energy:
            return Tuner(interaction, partial(_BelowThreshold, interaction), self.settings, stacks=False)
        require_open(workspace, self.excitation.level)
        is_charged = self.excitation.excites_by_charge and workspace.reaction.charge_product > 0
        excitation = self.excitation._replace(excites_by_charge=is_charged)
        rtol = self.settings.rtol
        least_angle = None if angles is None else angles.min()
        reach = first_reach(workspace, self.level_energy, least_angle, rtol) if is_charged else 0.0
        build = partial(_observable, quantity, interaction, excitation, angles, rtol)
        return Tuner(interaction, build, self.settings, stacks=False, coupling=(excitation, rtol), reach=reach)


class _BelowThreshold(Observable):
    def __init__(self, interaction: Interaction, grid: Grid) -> None:
        super().__init__("sigma", SphericalWaves(interaction, grid))

    def of(self, solution: Tensor) -> Tensor:
        return 0 * solution.real[:, :1]


def require_open(workspace: Workspace, level: Level) -> None:
    if (shortfall := level.energy - workspace.kinematics.Ecm) >= 0:
        raise InputError(f"{workspace} is {shortfall:.3g} MeV below the threshold of the level {level}.")


def _observable(
    quantity: str, interaction: Interaction, excitation: Excitation, angles: np.ndarray | None, rtol: float, grid: Grid
) -> Observable:
    waves = InelasticWaves(interaction, excitation, rtol, grid)
    return to_one_level(quantity, angles, waves, waves.transitions)
