"""How the data of one experiment miss a global potential, as a covariance.

The shapes are maximum-likelihood fits to the residuals of Koning and Delaroche's form on nine targets from 10 to
200 MeV. The sizes are larger than those fits, so that fits to disjoint experiments agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, stats
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.declarations import Dataset
from torchcal.parameters import Parameter
from torchcal.reactions import potentials
from torchcal.reactions.global_form import GlobalPotential, PotentialArguments
from torchcal.reactions.kinematics import Workspace, momentum_transfer
from torchcal.reactions.observables.elastic import ElasticXS
from torchcal.reactions.quantities import ANGULAR
from torchcal.reactions.solvers.interaction import Arguments


class Miss(NamedTuple):
    """What no change of the potential explains. Sizes are relative for a cross section, and absolute for Ay."""

    size: float
    independent: float  # the share of each point alone, in units of the size
    own: float  # and of each data set alone
    fine: float  # a correlation length in qR, within a diffraction minimum
    normalisation: float


MISSES = {
    "dxs": Miss(size=0.18, independent=0.4, own=0.45, fine=0.8, normalisation=0.07),
    "ay": Miss(size=0.09, independent=0.75, own=0.85, fine=0.5, normalisation=0.0),
    "sig_tot": Miss(size=0.015, independent=0.3, own=0.0, fine=1.0, normalisation=0.03),
    "sig_rxn": Miss(size=0.04, independent=0.5, own=0.0, fine=1.0, normalisation=0.05),
}
_BROAD = 6.0  # a correlation length in qR, over two diffraction minima
_ENERGY_LENGTH = 0.35  # in log E
_BETWEEN_TARGETS = 0.25  # the variance that an experiment's targets share, beside 1 for each target's own
# By what fraction an experiment's own best potential differs from the global one, for each group of arguments.
_OWN_POTENTIAL = {
    (0,): 0.03,  # the real depth
    (1, 4): 0.013,  # the radius and the diffuseness of the volume terms
    (2, 5): 0.08,
    (3,): 0.3,  # the volume absorption
    (6,): 0.17,  # the surface absorption, its radius and its diffuseness
    (7,): 0.04,
    (8,): 0.09,
    (9,): 0.2,  # the spin-orbit depth, radius and diffuseness
    (10,): 0.05,
    (11,): 0.2,
}
_CHANGE = 0.02  # for the slopes in those arguments


@dataclass(frozen=True)
class _Changed:
    """A global potential's arguments at fixed coefficients, each group times 1 + its change."""

    arguments: Arguments
    coefficients: tuple[float, ...]

    def __call__(self, workspace: Workspace, *changes: Tensor) -> PotentialArguments:
        central, spin_orbit = self.arguments(workspace, *self.coefficients)
        numbers = [*central, *spin_orbit]
        for group, change in zip(_OWN_POTENTIAL, changes, strict=True):
            for i in group:
                numbers[i] = numbers[i] * (1 + change)
        return tuple(numbers[: len(central)]), tuple(numbers[len(central) :])


class OwnPotential:
    """The first-order response of data to each change in `_OWN_POTENTIAL`, about the centre of a model's priors."""

    def __init__(self, model: GlobalPotential) -> None:
        centre = tuple(float(p.extent.median[0]) if p.block else p.value.item() for p in model.params)
        self.arguments = _Changed(model.arguments, centre)
        self.changes = [Parameter(f"change_{i}", stats.norm(0, _CHANGE / 2)) for i in range(len(_OWN_POTENTIAL))]

    def __call__(self, data: Dataset, is_relative: bool) -> np.ndarray:
        """(points, changes)"""
        forms = (potentials.central, potentials.spin_orbit)
        model = ElasticXS(data.meta["quantity"], *forms, self.arguments, self.changes, rtol=0.03)
        steps = _CHANGE * np.eye(len(self.changes))
        values = as_numpy(model.bind(data.x, data.meta)(*np.vstack([steps, -steps]).T))
        above, below = np.split(np.log(values) if is_relative else values, 2)
        return (above - below).T / (2 * _CHANGE) * list(_OWN_POTENTIAL.values())


def covariance(experiment: Sequence[Dataset], kind: str, own_potential: OwnPotential) -> np.ndarray:
    """Of the data sets of one experiment and `kind`, end to end, with the systematic errors that they report."""
    miss = MISSES[kind]
    is_relative = kind != "ay"
    y, log_E, q, A, system, number = np.concatenate([_coordinates(data, i) for i, data in enumerate(experiment)], 1)
    is_same_set = number[:, None] == number
    nearby = _matern(log_E, _ENERGY_LENGTH)
    is_same_system = system[:, None] == system

    phase = q * 1.2 * A ** (1 / 3)
    in_angle = _matern(phase, miss.fine) + 1.4 * _matern(phase, _BROAD)
    between_sets = nearby * (is_same_system + _BETWEEN_TARGETS) + miss.own**2 * is_same_set
    # An analysing power vanishes at forward angles, and so does its error.
    size = miss.size * (np.ones(len(y)) if is_relative else 0.03 + np.tanh(q))
    unexplained = np.outer(size, size) * (miss.independent**2 * np.eye(len(y)) + in_angle * between_sets)

    response = np.concatenate([own_potential(data, is_relative) for data in experiment])
    of_potential = response @ response.T * (1 + nearby * is_same_system) / 2
    unit = y if is_relative else np.ones(len(y))
    reported = linalg.block_diag(*map(_reported, experiment))
    return np.outer(unit, unit) * (miss.normalisation**2 + unexplained + of_potential) + reported


def _coordinates(data: Dataset, number: int) -> np.ndarray:
    reaction = data.meta["reaction"]
    is_angular = data.meta["quantity"] in ANGULAR
    q = as_numpy(momentum_transfer(data.x, data.meta["k"])) if is_angular else 0.0
    energy = data.meta["Elab"] if is_angular else as_numpy(data.x)
    A = sum(share * isotope.target.A for share, isotope in reaction.isotopes)
    system = 1000 * reaction.target.A + 2 * reaction.target.Z + reaction.projectile.Z
    return np.array(np.broadcast_arrays(as_numpy(data.y), np.log(energy), q, A, system, number))


def _reported(data: Dataset) -> np.ndarray:
    y = as_numpy(data.y)
    norm, offset = (
        np.zeros(len(y)) + (0 if size is None else as_numpy(size)) for size in (data.norm_err, data.offset_err)
    )
    return np.outer(norm * y, norm * y) + np.outer(offset, offset)


def _matern(x: np.ndarray, length: float) -> np.ndarray:
    distance = np.sqrt(3) * np.abs(x[:, None] - x) / length
    return (1 + distance) * np.exp(-distance)
