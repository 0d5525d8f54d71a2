"""The radial equations of many systems with one kind of potential, in a few solver calls.

The radial operator works in units of the step, so its rows may differ in everything but their size.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcal.ops import radial_ratio, woods_saxon_terms
from torchcal.reactions.kinematics import ALPHA, HBARC
from torchcal.reactions.observables.systems import Systems, UsualNumbers, Values
from torchcal.reactions.solvers.interaction import Interaction, first_of
from torchcal.reactions.solvers.radial import SphericalWaves
from torchcal.reactions.solvers.tables import Tables

Groups = Sequence[Sequence[SphericalWaves]]  # each of one size


class Equations:
    """Calling it gives ρ for each group, as (systems, rows, channels). `systems` are what calls users' functions."""

    systems: Sequence[Systems]

    def __init__(self, groups: Groups) -> None:
        self.channels = Tables(*(group[0].channels for group in groups))

    def potentials(self, values: Values) -> list[tuple[Tensor, Tensor]]:
        """For each group, the radial operator's first two arguments."""
        raise NotImplementedError

    def __call__(self, values: Values) -> list[Tensor]:
        pairs = zip(self.potentials(values), self.channels.like(first_of(values)), strict=True)
        return [radial_ratio(*potentials, channels) for potentials, channels in pairs]


def equations_of(groups: Groups, probes: Values) -> Equations:
    if groups[0][0].interaction.is_usual:
        try:
            return _Usual(groups, probes)
        except (TypeError, RuntimeError):  # an argument is complex, or is no single number
            pass
    return _General(groups, probes)


class _General(Equations):
    def __init__(self, groups: Groups, probes: Values) -> None:
        super().__init__(groups)
        self.systems = [
            Systems(_varying_terms, [w.interaction for w in group], np.array([w.grid.radii for w in group]), probes)
            for group in groups
        ]
        self.constants = [Tables([[[w.scale]] for w in group], [[w.free] for w in group]) for group in groups]

    def potentials(self, values: Values) -> list[tuple[Tensor, Tensor]]:
        found = []
        for systems, constants in zip(self.systems, self.constants, strict=True):
            scale, free = constants.like(first_of(values))
            central, *spin_orbit = systems(values)
            central = torch.addcmul(free, central, scale).to(free.dtype)
            found.append((central, (scale * spin_orbit[0]).to(free.dtype) if spin_orbit else torch.zeros_like(central)))
        return found


def _varying_terms(interaction: Interaction, r: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
    central, *spin_orbit = interaction(r, values)
    return interaction.with_varying_coulomb(central, r, values), *spin_orbit


class _Usual(Equations):
    """Woods-Saxon forms, which a native operator fills in from their numbers."""

    def __init__(self, groups: Groups, probes: Values) -> None:
        super().__init__(groups)
        waves = [w for group in groups for w in group]
        self.systems = [UsualNumbers([w.interaction for w in waves], probes)]
        self.units = Tables([[_units(w)] for w in waves])
        self.counts = list(map(len, groups))
        self.points = [group[0].grid.points for group in groups]
        self.potentials(probes)

    def potentials(self, values: Values) -> list[tuple[Tensor, Tensor]]:
        (numbers,) = self.systems[0](values)
        numbers = numbers.unflatten(-1, (-1, 3)) * self.units.like(first_of(values))[0]
        return list(map(woods_saxon_terms, numbers.split(self.counts), self.points))


def _units(waves: SphericalWaves) -> np.ndarray:
    """What takes `Interaction.usual_numbers` to those of the operator."""
    interaction = waves.interaction
    step = waves.grid.step
    well = [waves.scale, 1 / step, 1 / step]
    spin_orbit = [waves.scale / step**2, 1 / step, 1 / step]
    charge = interaction.workspace.reaction.charge_product * ALPHA * HBARC
    radius = 1.0 if callable(interaction.coulomb_radius) else interaction.coulomb_radius
    sphere = [waves.scale * charge / step, radius / step, (waves.kinematics.k * step) ** 2]
    return np.array([*4 * [well], *2 * [spin_orbit], sphere])
