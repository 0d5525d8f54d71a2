"""Elastic scattering from a spherical optical potential, as a Model."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import Numbers, UserData
from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.reactions.observables.model import CoulombRadius, Meta, check_final_state, checked_grid
from torchcal.reactions.observables.partial_waves import WaveFunctions
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.observables.scattering import Scattering
from torchcal.reactions.quantities import ANGULAR, RESONANCE_AVERAGES
from torchcal.reactions.solvers.amplitudes import Angular, Integral, Observable
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential
from torchcal.reactions.solvers.radial import Grid, SphericalFlux, SphericalWaves
from torchcal.reactions.solvers.transitions import SpinAngular, elastic_transitions
from torchcal.reactions.solvers.tuning import Settings, Tuner


class SolverOptions(TypedDict, total=False):
    """The arguments of `ElasticXS` that a global potential passes on to it."""

    coulomb_radius: CoulombRadius
    rtol: float
    lmax: int | None
    matching_radius: float | None
    step: float | None


class ElasticXS(Scattering):
    """An observable of elastic scattering from a spherical optical potential.

    Args:
        quantity: "dXS/dA" (b/sr), "dXS/dRuth", "Ay", "iT11", "T20", "T21" or "T22", for which x is the centre-of-mass
            angle in radians and `meta` has "reaction" and "Elab". Or "sigma_total", "sigma_elastic", "sigma_reaction"
            (b), the strength functions "S0" and "S1", or "R_prime" (fm), for which x is Elab in MeV.
        central: The potential `f(r, *args)` in MeV, with r in fm.
        spin_orbit: Likewise, the one that multiplies 2 l·s, or None.
        args_from_params: `args_from_params(workspace, *values)` returns a tuple of arguments for each potential.
        params: The parameters whose values it takes.
        coulomb_radius: That of the uniform sphere whose potential is added, in fm: a number, a parameter,
            `f(workspace)` or `f(workspace, *values)`. By default it is Koning and Delaroche's.
        rtol: The relative accuracy for which the next three are chosen, unless they are given.
        lmax: The last partial wave.
        matching_radius, step: The end and the spacing of the radial grid, in fm.
    """

    quantities = (*ANGULAR, "sigma_total", "sigma_elastic", "sigma_reaction", *RESONANCE_AVERAGES)

    def __init__(
        self,
        quantity: str,
        central: Potential,
        spin_orbit: Potential | None,
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius = None,
        rtol: float = 1e-3,
        *,
        lmax: int | None = None,
        matching_radius: float | None = None,
        step: float | None = None,
    ) -> None:
        super().__init__(
            quantity, args_from_params, params, coulomb_radius, Settings(rtol, step, matching_radius, lmax)
        )
        self.central = central
        self.spin_orbit = spin_orbit

    def bind(self, x: UserData, meta: Meta | None = None) -> ScatteringPredictor:
        reaction, energies, angles = self.points(x, meta)
        check_final_state(meta, 0.0)
        self.check_elastic(reaction, angles)
        return self.predictor(self.quantity, reaction, energies, angles)

    def tuner(self, quantity: str, interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        return Tuner(interaction, partial(_observable, quantity, interaction, angles), self.settings)

    def wave_functions(self, interaction: Interaction, lmax: int, values: Sequence[ArrayLike], r: ArrayLike) -> Numbers:
        radii = checked_grid(r)
        if radii.min() < 0 or interaction.workspace.kinematics.k * radii.max() > 1e5:
            raise InputError(
                f"Radii are in fm, from 0 to 1e5/k, but these run from {radii.min():g} to {radii.max():g}."
            )
        tuner = Tuner(interaction, partial(WaveFunctions, interaction, radii, lmax), self.settings)
        flat = self.once(tuner, lmax)(*values)
        parts = flat.reshape(*flat.shape[:-1], 2, -1, len(radii))
        return parts[..., 0, :, :] + 1j * parts[..., 1, :, :]


def _observable(quantity: str, interaction: Interaction, angles: np.ndarray | None, grid: Grid) -> Observable:
    if angles is None:
        flux = SphericalFlux(interaction, grid)
        return Integral(quantity, flux, flux.l, flux.j)
    waves = SphericalWaves(interaction, grid)
    if interaction.spin <= 0.5 and quantity in ("dXS/dA", "dXS/dRuth", "Ay"):
        return Angular(quantity, angles, waves)
    return SpinAngular(quantity, angles, waves, elastic_transitions(waves))
