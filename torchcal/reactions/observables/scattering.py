"""What models of elastic scattering share, whether the target is spherical or not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from torchcal.arrays import Numbers, as_numpy
from torchcal.errors import InputError
from torchcal.reactions.kinematics import NEUTRON, Reaction
from torchcal.reactions.observables.measured import Measured
from torchcal.reactions.observables.model import Meta, checked_grid
from torchcal.reactions.observables.moments import MomentPredictor, Moments
from torchcal.reactions.observables.partial_waves import PartialWaves, WaveTable, listed_waves
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.quantities import RESONANCE_AVERAGES
from torchcal.reactions.solvers.amplitudes import Integral, Observable
from torchcal.reactions.solvers.interaction import Interaction
from torchcal.reactions.solvers.radial import Grid
from torchcal.reactions.solvers.tuning import MOST_WAVES, Tuner

# The waves that are listed pass within this many fm of the surface, with a few more for low energies.
_MARGIN = 9.0
_SPARE_WAVES = 5
# The list is complete once its last wave is below these multiples of `rtol`. Until then it grows by that factor.
_LAST_TRANSMISSION = 1e-3  # of the largest
_LAST_SCATTERING = 0.1
_GROWTH = 1.3


class Scattering(Measured):
    """A model with an elastic channel."""

    def check(self, reaction: Reaction, angles: np.ndarray | None) -> None:
        is_charged = reaction.charge_product
        if self.quantity == "dXS/dRuth" and not is_charged:
            raise InputError(f'{reaction} has no Rutherford cross section. Use "dXS/dA".')
        if self.quantity in ("sigma_total", "sigma_elastic", "sigma") and is_charged:
            raise InputError(
                f'The {self.quantity} of {reaction} is infinite, as both are charged. Use "sigma_reaction".'
            )
        if self.quantity in RESONANCE_AVERAGES and reaction.projectile != NEUTRON:
            raise InputError(f"{self.quantity} is defined for neutrons, not for {reaction}.")
        if is_charged and angles is not None and angles.min() == 0:
            raise InputError(f"The Coulomb amplitude of {reaction} is infinite at an angle of 0. Start above it.")

    def moments(self, meta: Meta, *values: ArrayLike) -> Moments:
        """The central potential's volume integrals and radii, at `meta`'s reaction and energy.

        The parameters' `values` may have leading dimensions, which each field of the result then has too.
        """
        result = MomentPredictor(self.params, self.interaction_at(self.reaction_in(meta), meta["Elab"]))(*values)
        return Moments(*(result[..., i][()] for i in range(len(Moments._fields))))

    def partial_waves(self, meta: Meta, *values: ArrayLike) -> PartialWaves:
        """S and the transmission coefficient of each wave that matters, at `meta`'s reaction and energy.

        The parameters' `values` may have leading dimensions, and tensors give tensors with gradients. `rtol` bounds
        the error of S, and the relative error of each transmission coefficient down to 1e-12 of the largest.
        """
        values = self.or_held(values)
        interaction = self.interaction_at(self.reaction_in(meta), meta["Elab"], keeps_spin=True)
        reaction, kinematics = interaction.workspace
        lmax = self.settings.lmax
        if lmax is None:
            lmax = math.ceil(kinematics.k * (1.25 * reaction.target.A ** (1 / 3) + _MARGIN)) + _SPARE_WAVES
        tuner = self.tuner("sigma_absorption", interaction, None)
        while True:
            l, j = listed_waves(lmax, interaction.spin)
            table = self.once(replace(tuner, build=partial(_wave_table, tuner.build, lmax)), lmax)(*values)
            real, imaginary, transmission = (table[..., n * len(l) : (n + 1) * len(l)] for n in range(3))
            T = np.abs(as_numpy(transmission))
            # Coulomb excitation scatters every wave, however high.
            last_scattered = 0.0 if tuner.reach else np.abs(as_numpy(real + 1j * imaginary))[..., -1].max()
            rtol = self.settings.rtol
            is_absorbed = not (T[..., -1] <= _LAST_TRANSMISSION * rtol * T.max(-1)).all()
            is_complete = not is_absorbed and last_scattered <= _LAST_SCATTERING * rtol
            if is_complete or self.settings.lmax is not None or lmax >= MOST_WAVES:
                break
            lmax = min(math.ceil(_GROWTH * lmax), MOST_WAVES)
        radial = partial(self.wave_functions, interaction, lmax, values)
        return PartialWaves(l, j, 1 + real + 1j * imaginary, transmission, radial)

    def transmission_table(self, meta: Meta, energies: ArrayLike, *values: ArrayLike) -> pd.DataFrame:
        """Transmission coefficients for `meta`'s reaction at the laboratory `energies` in MeV.

        The parameters' `values` are columns of draws. The table has a row for each draw, energy and wave, in that
        order, with the columns draw, Elab, Ecm, l, j and T. `to_csv` writes it for a Hauser-Feshbach code.
        """
        reaction = self.reaction_in(meta, with_energy=False)
        tables = []
        for energy in checked_grid(energies).tolist():
            waves = self.partial_waves({"reaction": reaction, "Elab": energy}, *values)
            T = as_numpy(waves.transmission).reshape(-1, len(waves.l))
            draw, wave = np.indices(T.shape).reshape(2, -1)
            place = {"draw": draw, "Elab": energy, "Ecm": reaction.kinematics(energy).Ecm}
            tables.append(pd.DataFrame(place | {"l": waves.l[wave], "j": waves.j[wave], "T": T.ravel()}))
        return pd.concat(tables).sort_values("draw", kind="stable", ignore_index=True)

    def wave_functions(self, interaction: Interaction, lmax: int, values: Sequence[ArrayLike], r: ArrayLike) -> Numbers:
        raise InputError("Wave functions are given for a spherical potential alone.")

    def once(self, tuner: Tuner, lmax: int) -> ScatteringPredictor:
        """A predictor for one call, of all waves up to `lmax`."""
        return ScatteringPredictor(self.params, [replace(tuner, least_lmax=lmax)], self.networks(), over_priors=False)


def _wave_table(integral: Callable[[Grid], Observable], lmax: int, grid: Grid) -> WaveTable:
    return WaveTable(cast(Integral, integral(grid)), lmax)
