"""Elastic scattering from a spherical optical potential, as a Model."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import Numbers
from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.reactions.levels import Level
from torchcal.reactions.observables.compound import Compound, check_completeness
from torchcal.reactions.observables.model import Accuracy, CoulombRadius, checked_grid
from torchcal.reactions.observables.partial_waves import WaveFunctions
from torchcal.reactions.observables.scattering import Scattering
from torchcal.reactions.quantities import ANGULAR, LEGENDRE, RESONANCE_AVERAGES
from torchcal.reactions.solvers.amplitudes import Angular, Integral, Observable
from torchcal.reactions.solvers.compound import CompoundElastic, Transmissions
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential
from torchcal.reactions.solvers.radial import Grid, SphericalFlux, SphericalWaves
from torchcal.reactions.solvers.transitions import SpinAngular, elastic_transitions
from torchcal.reactions.solvers.tuning import Tuner


class ElasticXS(Scattering):
    """An observable of elastic scattering from a spherical optical potential.

    Args:
        quantity: "dXS/dA" (b/sr), "dXS/dRuth", "Ay", "iT11", "T20", "T21" or "T22", for which x is the centre-of-mass
            angle in radians and `meta` has "reaction" and "Elab". Or "sigma_total", "sigma_elastic", "sigma_reaction"
            (b), the strength functions "S0" and "S1", or "R_prime" (fm), for which x is Elab in MeV. Or "legendre"
            (b/sr) or "legendre_ratio", for which x is the order L of a_L or a_L/a₀ in dσ/dΩ = Σ a_L P_L.
        central: The potential `f(r, *args)` in MeV, with r in fm.
        spin_orbit: Likewise, the one that multiplies 2 l·s, or None.
        args_from_params: `args_from_params(workspace, *values)` returns a tuple of arguments for each potential.
        params: The parameters whose values it takes.
        coulomb_radius: That of the uniform sphere whose potential is added, in fm: a number, a parameter,
            `f(workspace)` or `f(workspace, *values)`. By default it is Koning and Delaroche's.
        rtol: The relative accuracy for which lmax, the matching radius and the step are chosen, unless they are given.
        compound: For neutrons below 10 MeV, whose measured scattering has a compound-elastic part: the target's levels,
            to compute it; "fitted", to add three parameters for it; or False, if the data are corrected for it.
        lmax: The last partial wave.
        matching_radius, step: The end and the spacing of the radial grid, in fm.

    Example:
        ```python
        V = tc.Parameter("V", bounds=(40, 60))
        model = ElasticXS("dXS/dA", potentials.central, None, lambda workspace, V: [(V, 4, 0.6, 5, 4, 0.6)], [V])
        meta = {"reaction": Reaction(target=(40, 20), projectile=(1, 0)), "Elab": 14.0}
        cross_sections = model.bind(np.deg2rad([20, 40]), meta)(50.0)
        ```
    """

    computes_compound = True
    quantities = (*ANGULAR, *LEGENDRE, "sigma_total", "sigma_elastic", "sigma_reaction", *RESONANCE_AVERAGES)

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
        rtol: float = 1e-3,
        *,
        compound: Compound = None,
        lmax: int | None = None,
        matching_radius: float | None = None,
        step: float | None = None,
    ) -> None:
        accuracy = Accuracy(rtol=rtol, lmax=lmax, matching_radius=matching_radius, step=step)
        forms = (central, spin_orbit)
        super().__init__(quantity, forms, args_from_params, params, coulomb_radius, compound=compound, **accuracy)

    def tuner(self, quantity: str, interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        return Tuner(interaction, partial(_observable, quantity, interaction, angles), self.settings)

    def compound_tuner(self, levels: Sequence[Level], interaction: Interaction, angles: np.ndarray | None) -> Tuner:
        target = interaction.workspace.reaction.target
        if (2 * levels[0].spin - target.A) % 2 or any((level.spin - levels[0].spin) % 1 for level in levels):
            raise InputError(f"The spins in compound= must all be {'half' if target.A % 2 else 'whole'} for {target}.")
        check_completeness(levels, interaction.workspace)
        build = partial(_compound_elastic, interaction, levels, angles)
        return Tuner(interaction, build, self.settings, stacks=False, coupling=tuple(levels))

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


def _compound_elastic(
    interaction: Interaction, levels: Sequence[Level], angles: np.ndarray | None, grid: Grid
) -> Observable:
    return CompoundElastic(angles, Transmissions(interaction, levels, grid))


def _observable(quantity: str, interaction: Interaction, angles: np.ndarray | None, grid: Grid) -> Observable:
    if angles is None:
        flux = SphericalFlux(interaction, grid)
        return Integral(quantity, flux, flux.l, flux.j)
    waves = SphericalWaves(interaction, grid)
    if interaction.spin <= 0.5 and quantity in ("dXS/dA", "dXS/dRuth", "Ay"):
        return Angular(quantity, angles, waves)
    return SpinAngular(quantity, angles, waves, elastic_transitions(waves))
