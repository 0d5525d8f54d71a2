"""How the data of one experiment miss a global potential, as a covariance.

The sizes for angular distributions are maximum-likelihood fits to the residuals of Koning and Delaroche's form on
nine targets from 10 to 200 MeV. Too few integral cross sections were among them, so theirs are typical values.
"""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, stats
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.declarations import Dataset
from torchcal.errors import RangeWarning
from torchcal.modes import default_dtype
from torchcal.parameters import Parameter
from torchcal.reactions import koning_delaroche, potentials
from torchcal.reactions.global_form import PotentialArguments
from torchcal.reactions.kinematics import Reaction, Workspace, momentum_transfer
from torchcal.reactions.observables.elastic import ElasticXS
from torchcal.reactions.quantities import ANGULAR

TYPES = {"dXS/dA": "dxs", "dXS/dRuth": "dxs", "Ay": "ay", "sigma_total": "sig_tot", "sigma_reaction": "sig_rxn"}
"""The quantities that a global fit takes, each with the type of data whose error scale it shares."""


class Sizes(NamedTuple):
    """Of what no change of the potential explains. They are relative for a cross section, and absolute for Ay."""

    independent: float  # of each point alone
    fine: float  # within a diffraction minimum
    broad: float
    normalisation: float
    own: float  # of each data set alone, in units of the fine and broad sizes
    fine_length: float  # in qR


SIZES = {
    "dxs": Sizes(independent=0.032, fine=0.052, broad=0.089, normalisation=0.06, own=0.45, fine_length=0.8),
    "ay": Sizes(independent=0.028, fine=0.02, broad=0.051, normalisation=0.0, own=0.85, fine_length=0.5),
    "sig_tot": Sizes(independent=0.005, fine=0.0, broad=0.023, normalisation=0.03, own=0.0, fine_length=1.0),
    "sig_rxn": Sizes(independent=0.02, fine=0.0, broad=0.06, normalisation=0.05, own=0.0, fine_length=1.0),
}
_BROAD_LENGTH = 6.0  # in qR, over two diffraction minima
_ENERGY_LENGTH = 0.35  # in log E
_BETWEEN_TARGETS = 0.25  # the variance that an experiment's targets share, beside 1 for each target's own

# By what fraction an experiment's own potential may differ from the global one, for each group of arguments.
_OWN_POTENTIAL = {
    (0,): 0.03,  # the real depth
    (1, 4): 0.013,  # the radius and the diffuseness of both volume terms
    (2, 5): 0.08,
    (3,): 0.3,  # the volume absorption, its radius and its diffuseness
    (4,): 0.03,
    (5,): 0.08,
    (6,): 0.17,  # the surface absorption, likewise
    (7,): 0.04,
    (8,): 0.09,
    (9,): 0.2,  # the spin-orbit term, likewise, and its absorption
    (10,): 0.05,
    (11,): 0.2,
    (12,): 0.3,
}
# The shares of its variance: for the whole experiment, for a target at nearby energies, and for nearby angles there.
_THROUGHOUT = 0.13
_BY_TARGET = 0.11
_BY_ANGLE = 0.33
_PAIRS = 64  # of draws of that potential, enough to span its effects to second order

# The mass numbers of rotors: neon to silicon, the rare earths and the actinides. A spherical potential misses their
# data in ways of its own, on which this error model is not checked.
_DEFORMED = (range(19, 29), range(150, 195), range(220, 300))

_MOST_NORMALISATIONS = 8  # in the usual size, by which a sound data set's median is off
_MOST_MISFIT = 4.0  # χ² per point of a sound data set, against the published potential


def is_deformed(A: float) -> bool:
    return any(round(A) in region for region in _DEFORMED)


def mean_mass_number(reaction: Reaction) -> float:
    return sum(share * isotope.target.A for share, isotope in reaction.isotopes)


def blur_of(data: Dataset) -> np.ndarray:
    """The error of each point that does not shrink with its value."""
    return np.hypot(_or_zero(data.y_err), _or_zero(data.offset_err)) * np.ones(len(data))


def is_misnormalised(data: Dataset, log_ratio: float) -> bool:
    """Whether the median of log(data/prediction) is beyond what a sound data set could have."""
    return 0 < _MOST_NORMALISATIONS * SIZES[TYPES[data.meta["quantity"]]].normalisation < abs(log_ratio)


class Miss:
    """One data set beside the published potential, which is close to any that fits.

    `responses`, (points, draws), are how its prediction changes with draws of the experiment's own potential. Slopes
    would not do: as a fit moves, its own slopes leave their span, and what is left over passes for information.
    """

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.kind = TYPES[data.meta["quantity"]]
        y = as_numpy(data.y)
        predictions = _under_own_potentials(data)
        self.unit = np.ones(len(y))
        if self.kind != "ay":
            blur = blur_of(data)
            self.unit = np.hypot(y, blur)
            y, predictions = (np.log(v + np.hypot(v, blur)) for v in (y, predictions))
        published, *others = predictions
        self.responses = (np.array(others) - published).T / np.sqrt(len(others))

        residual = y - published
        offset = float(np.median(residual))
        self.own_normalisation = offset if is_misnormalised(data, offset) else 0.0
        misfit = self.unit * residual
        chi2 = misfit @ np.linalg.solve(covariance([self]) + np.diag(blur_of(data) ** 2), misfit)
        self.is_sound = not self.own_normalisation and chi2 < _MOST_MISFIT * len(y)


def _changed(workspace: Workspace, *changes: Tensor) -> PotentialArguments:
    central, spin_orbit = koning_delaroche.arguments(workspace)
    numbers = [*central, *spin_orbit]
    for group, change in zip(_OWN_POTENTIAL, changes, strict=True):
        for i in group:
            numbers[i] = numbers[i] * change.exp()
    return tuple(numbers[: len(central)]), tuple(numbers[len(central) :])


@cache
def _changes() -> tuple[list[Parameter], Tensor]:
    """Parameters with narrow priors, for which a grid is quickly made; and rows of values, the first of them zero."""
    count = len(_OWN_POTENTIAL)
    z = stats.qmc.MultivariateNormalQMC(np.zeros(count), rng=0).random(_PAIRS)
    z = z @ np.linalg.inv(np.linalg.cholesky(z.T @ z / _PAIRS)).T
    rows = np.vstack([np.zeros(count), z, -z]) * list(_OWN_POTENTIAL.values())
    return [Parameter(f"change_{i}", stats.norm(0, 0.01)) for i in range(count)], torch.from_numpy(rows)


def _under_own_potentials(data: Dataset) -> np.ndarray:
    params, rows = _changes()
    model = ElasticXS(data.meta["quantity"], potentials.central, potentials.spin_orbit, _changed, params, rtol=0.03)
    with warnings.catch_warnings(action="ignore", category=RangeWarning), torch.no_grad(), default_dtype(rows.dtype):
        return as_numpy(model.bind(data.x, data.meta).rows(rows.unbind(1), mapped=True))


def covariance(experiment: Sequence[Miss]) -> np.ndarray:
    """Of the data sets of one experiment and type, end to end, with the systematic errors that they report."""
    kind = experiment[0].kind
    sizes = SIZES[kind]
    log_E, q, A, system, number = np.concatenate([_coordinates(miss.data, i) for i, miss in enumerate(experiment)], 1)
    is_same_set = number[:, None] == number
    is_same_system = system[:, None] == system
    nearby = _matern(log_E, _ENERGY_LENGTH)
    phase = q * 1.2 * A ** (1 / 3)
    broad = _matern(phase, _BROAD_LENGTH)

    in_angle = sizes.fine**2 * _matern(phase, sizes.fine_length) + sizes.broad**2 * broad
    between_sets = nearby * (is_same_system + _BETWEEN_TARGETS) + sizes.own**2 * is_same_set
    unexplained = sizes.independent**2 * np.eye(len(q)) + in_angle * between_sets
    if kind == "ay":  # it vanishes at forward angles, and so does its error
        unexplained *= np.outer(0.03 + np.tanh(q), 0.03 + np.tanh(q))

    responses = np.concatenate([miss.responses for miss in experiment])
    of_potential = responses @ responses.T * (_THROUGHOUT + nearby * (_BY_TARGET * is_same_system + _BY_ANGLE * broad))

    own_normalisation = np.array([miss.own_normalisation for miss in experiment])[number.astype(int)]
    normalisation = sizes.normalisation**2 + is_same_set * own_normalisation**2
    unit = np.concatenate([miss.unit for miss in experiment])
    reported = linalg.block_diag(*(_reported(miss.data) for miss in experiment))
    return np.outer(unit, unit) * (normalisation + unexplained + of_potential) + reported


def _coordinates(data: Dataset, number: int) -> np.ndarray:
    reaction = data.meta["reaction"]
    x = as_numpy(data.x)
    is_angular = data.meta["quantity"] in ANGULAR
    q = as_numpy(momentum_transfer(x, reaction.kinematics(data.meta["Elab"]).k)) if is_angular else 0.0
    A = mean_mass_number(reaction)
    system = 1000 * reaction.target.A + 2 * reaction.target.Z + reaction.projectile.Z
    return np.array(np.broadcast_arrays(np.log(data.meta["Elab"] if is_angular else x), q, A, system, number))


def _or_zero(size: Tensor | np.ndarray | float | None) -> np.ndarray:
    return as_numpy(0.0 if size is None else size)


def _reported(data: Dataset) -> np.ndarray:
    norm = _or_zero(data.norm_err) * as_numpy(data.y)
    offset = _or_zero(data.offset_err) * np.ones(len(data))
    return np.outer(norm, norm) + np.outer(offset, offset)


def _matern(x: np.ndarray, length: float) -> np.ndarray:
    distance = np.sqrt(3) * np.abs(x[:, None] - x) / length
    return (1 + distance) * np.exp(-distance)
