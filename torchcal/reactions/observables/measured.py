"""From direct cross sections to what a scattering experiment sees."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, Unpack

import numpy as np
from scipy.special import eval_legendre, roots_legendre

from torchcal.arrays import UserData, as_numpy
from torchcal.errors import InputError
from torchcal.models import Predictor
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import NEUTRON, Reaction, Workspace, rutherford, workspace_at
from torchcal.reactions.levels import Level
from torchcal.reactions.observables.blend import Blend, Share
from torchcal.reactions.observables.compound import (
    COMPOUND_LIMIT,
    Compound,
    Fitted,
    FittedPart,
    checked_compound,
    refusal,
)
from torchcal.reactions.observables.model import (
    Accuracy,
    CoulombRadius,
    Meta,
    OpticalModel,
    check_final_state,
    checked_grid,
)
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.quantities import ANALYSING_POWERS, LEGENDRE
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential
from torchcal.reactions.solvers.tuning import Tuner

_HAVE_A_COMPOUND_PART = ("dXS/dA", "Ay", "iT11", "sigma", "sigma_elastic", *LEGENDRE)
_HIGHEST_ORDER = 200


class MeasuredOptions(Accuracy, total=False):
    compound: Compound


class Measured(OpticalModel):
    """Scattering to one level, with its compound part, and summed over the isotopes of a natural element.

    A subclass gives `tuner` and `check`.
    """

    computes_compound: ClassVar[bool] = False

    def __init__(
        self,
        quantity: str,
        forms: tuple[Potential, Potential | None],
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius,
        others: Sequence[object] = (),
        *,
        compound: Compound = None,
        **accuracy: Unpack[Accuracy],
    ) -> None:
        checked = checked_compound(compound, self.computes_compound)
        fitted = checked if isinstance(checked, Fitted) else ()
        super().__init__(quantity, args_from_params, params, coulomb_radius, [*others, fitted], **accuracy)
        self.central, self.spin_orbit = forms
        self.compound = checked
        self.solver_count = len([p for p in self.params if p not in fitted])

    @property
    def level_energy(self) -> float:
        # That of the level which is measured, in MeV.
        return 0.0

    @property
    def potential(self) -> tuple[Potential, Potential | None, Arguments, list[Parameter], CoulombRadius]:
        """All of its potential, for another model to take: `TransferXS("dXS/dA", *elastic.potential, ...)`."""
        listed = self.params[: self.listed_count]
        return self.central, self.spin_orbit, self.args_from_params, listed, self.coulomb_radius

    def tuner(self, quantity: str, interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        """For one quantity at one energy."""
        raise NotImplementedError

    def compound_tuner(self, levels: Sequence[Level], interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        raise NotImplementedError

    def check(self, reaction: Reaction, angles: np.ndarray | None) -> None:
        """Refuses what the model cannot compute."""

    def interaction_at(self, reaction: Reaction, Elab: float, keeps_spin: bool = False) -> Interaction:
        return self.interaction(workspace_at(reaction, Elab), self.central, self.spin_orbit, keeps_spin)

    def solver(self, tuners: Sequence[Tuner], objection: str = "") -> ScatteringPredictor:
        return self.predictor(tuners, objection, self.params[: self.solver_count])

    def bind(self, x: UserData, meta: Meta | None = None) -> Predictor:
        reaction, energies, angles = self.points(x, meta)
        check_final_state(meta, self.level_energy)
        projection = None
        if self.quantity in LEGENDRE:
            angles, projection = _projection(checked_grid(x), workspace_at(reaction, energies[0]))
        self.check(reaction, angles)
        is_nonelastic = self.quantity == "sigma_reaction" and bool((meta or {}).get("nonelastic"))
        has_compound = reaction.projectile == NEUTRON and (self.quantity in _HAVE_A_COMPOUND_PART or is_nonelastic)
        is_low = has_compound and min(energies) < COMPOUND_LIMIT
        objection = ""
        if is_low and self.compound is None:
            objection = refusal(workspace_at(reaction, min(energies)), self.computes_compound)

        def direct(quantity: str, isotope: Reaction) -> Predictor:
            tuners = [self.tuner(quantity, self.interaction_at(isotope, energy), angles) for energy in energies]
            return self.solver(tuners, objection)

        is_ratio = self.quantity in ANALYSING_POWERS
        is_plain = not (has_compound and self.compound) and reaction.target.A and projection is None
        if is_plain and len(self.params) == self.solver_count:
            return direct(self.quantity, reaction)
        summed = "dXS/dA" if is_ratio or projection is not None else self.quantity
        shares = [
            Share(abundance * self._unit(isotope, reaction, energies, angles), direct(summed, isotope))
            for abundance, isotope in reaction.isotopes
        ]
        compound = self._compound(reaction, energies, angles, -1.0 if is_nonelastic else 1.0) if has_compound else []
        size = len(energies) if angles is None else len(angles)
        if is_ratio:  # a compound nucleus forgets the beam's polarisation
            pairs = zip(shares, reaction.isotopes, strict=True)
            polarised = [share._replace(times=direct(self.quantity, isotope)) for share, (_, isotope) in pairs]
            return Blend(self.params, size, polarised, shares + compound)
        if projection is None:
            return Blend(self.params, size, shares + compound)
        coefficients, means = (
            [s._replace(weights=s.weights * matrix) for s in shares + compound] for matrix in projection
        )
        return Blend(self.params, size, coefficients, means if self.quantity == "legendre_ratio" else ())

    def _unit(
        self, isotope: Reaction, element: Reaction, energies: list[float], angles: np.ndarray | None
    ) -> np.ndarray | float:
        """An isotope's ratio to Rutherford is in units of its own, which depends a little on its mass."""
        if self.quantity != "dXS/dRuth" or angles is None:
            return 1.0
        own, common = (as_numpy(rutherford(angles, r.kinematics(energies[0]))) for r in (isotope, element))
        return own / common

    def _compound(
        self, reaction: Reaction, energies: list[float], angles: np.ndarray | None, sign: float
    ) -> list[Share]:
        if isinstance(self.compound, Fitted):
            if len(energies) > 1:
                raise InputError(
                    'compound="fitted" is for one energy. For a cross section against energy, give the levels.'
                )
            return [Share(sign, FittedPart(self.compound, angles, f"{reaction} at {energies[0]:g} MeV"))]
        is_low = np.less(energies, COMPOUND_LIMIT)
        if not self.compound or not is_low.any():
            return []
        if not reaction.target.A:
            raise InputError(f'Each isotope of {reaction.target} has levels of its own. Use compound="fitted".')
        self.keep_to(reaction.target, "compound")
        # A point above the limit repeats the lowest energy, and has no weight.
        solved = np.where(is_low, energies, min(energies)).tolist()
        interactions = [self.interaction_at(reaction, energy, keeps_spin=True) for energy in solved]
        return [
            Share(sign * is_low, self.solver([self.compound_tuner(self.compound, i, angles) for i in interactions]))
        ]


def _projection(orders: np.ndarray, workspace: Workspace) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Angles, and the matrices that take dσ/dΩ at them to a_L in Σ a_L P_L for these `orders`, and to a₀."""
    reaction, kinematics = workspace
    if reaction.charge_product:
        raise InputError(f"The Coulomb scattering of {reaction} has no Legendre series.")
    if (orders % 1).any() or not 0 <= orders.min() <= orders.max() <= _HIGHEST_ORDER:
        raise InputError(f"For Legendre coefficients x is their order, a whole number from 0 to {_HIGHEST_ORDER}.")
    # The quadrature is exact for the waves that pass within 15 fm of the surface.
    waves = kinematics.k * (1.25 * max(isotope.target.A for _, isotope in reaction.isotopes) ** (1 / 3) + 15) + 4
    cosines, weights = roots_legendre(math.ceil(waves + orders.max() / 2))
    L = orders.astype(int)[:, None]
    return np.arccos(cosines), ((L + 0.5) * eval_legendre(L, cosines) * weights, np.tile(weights / 2, (len(L), 1)))
