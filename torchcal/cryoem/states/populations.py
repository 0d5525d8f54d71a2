"""How the particles are spread over the latent once its noise is allowed for, and whether they fall into classes.

A class is a part of the particles that a gap in the deconvolved density separates from the rest. Each class is searched
for a further gap, with the particles weighted by their probability of belonging to it.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, softmax

from torchcal.cryoem.states.density import Deconvolution, Measured, borne_out

MOST_CLASSES = 12  # more are the steps of a series, such as times
_SAMPLE = 20_000  # particles, which fix a share to 0.004 if they have no noise
_MOST_STEPS = 100
_LEAST_GAIN = 0.02  # in log likelihood, for a step
_LEAST_DOUBT = 0.04  # with less overlap of the classes, their gap is seen and not just inferred
_LEAST_CURVATURE = 0.005  # a squared correlation, below which it may be a flaw of the mixture
_CHANCE = 1e-4
_FLOOR = 1e-6  # of a class's variance, in units of that of all the particles


@dataclass(eq=False, repr=False)
class Populations:
    """The classes of the particles, and their density along the components. Junk does not count.

    Args:
        shares: (classes,): of the particles. A single class means that no gap was found.
        centres: (classes, components): the mean of each class.
        spreads: (classes,): the rms distance of its particles from that, without their noise.
        probability: (particles, classes): that each particle belongs to each class.
        grid, density: (components, cells): places along each component, and the deconvolved density there.
        plane, plane_density: (2, cells) and (cells, cells): the same for the first two together, if there are two.
    """

    shares: np.ndarray
    centres: np.ndarray
    spreads: np.ndarray
    probability: np.ndarray
    grid: np.ndarray
    density: np.ndarray
    plane: np.ndarray | None
    plane_density: np.ndarray | None

    @property
    def labels(self) -> np.ndarray:
        """The most probable class of each particle."""
        return self.probability.argmax(1)

    def __repr__(self) -> str:
        if len(self.shares) == 1:
            return "One population: no gap was found that separates classes."
        return (
            f"{len(self.shares)} classes, with {', '.join(f'{share:.1%}' for share in self.shares)} of the particles."
        )


class _Mixture(NamedTuple):
    """Gaussian classes of the points, before their noise."""

    shares: np.ndarray
    centres: np.ndarray
    covariances: np.ndarray


def find_populations(points: Measured, weights: np.ndarray, others: np.ndarray) -> Populations:
    """`others` is (particles, n): what the latent holds beside the `points`, uncorrelated with them."""
    dim = points.values.shape[1]
    axes = np.eye(dim)
    points = points.quieter(borne_out(points.along(axes[:, :1]), weights))
    profiles = [Deconvolution(points.along(axes[:, [i]]), weights) for i in range(dim)]
    plane = Deconvolution(points.along(axes[:, :2]), weights) if dim > 1 else None

    sample = np.random.default_rng(0).permutation(len(weights))[:_SAMPLE]
    mixture = _classes(points.rows(sample), weights[sample], others[sample])
    mixture = _Mixture(*(part[mixture.centres[:, 0].argsort()] for part in mixture))
    chunks = (points.rows(slice(start, start + _SAMPLE)) for start in range(0, len(weights), _SAMPLE))
    return Populations(
        shares=mixture.shares,
        centres=mixture.centres,
        spreads=np.sqrt(np.trace(mixture.covariances, axis1=1, axis2=2)),
        probability=np.concatenate([softmax(_score(mixture, chunk).log_joint, 0).T for chunk in chunks]),
        grid=np.stack([profile.grid[0] for profile in profiles]),
        density=np.stack([profile.density for profile in profiles]),
        plane=None if plane is None else plane.grid,
        plane_density=None if plane is None else plane.density,
    )


def _classes(points: Measured, weights: np.ndarray, others: np.ndarray) -> _Mixture:
    """`members` is (classes, points): each point's weight in each class."""
    members = weights[None]
    mixture = whole = _moments(points, members)
    while True:
        parts = np.concatenate([_split(points, member) for member in members])
        if len(parts) == len(members):
            return whole if _has_intermediates(points, members, others) else mixture
        if len(parts) > MOST_CLASSES:
            return whole
        mixture, members = _fitted(points, parts)


def _has_intermediates(points: Measured, members: np.ndarray, others: np.ndarray) -> bool:
    """Whether the particles between the classes have a shape of their own, as those on a curved path do.

    If only noise puts them there, their mean in the `others` is a blend of the classes' means.
    """
    weights = members.sum(0)
    probability = (members / weights).T
    doubt = 1 - (probability**2).sum(1)
    if not others.size or np.average(doubt, weights=weights) < _LEAST_DOUBT:
        return False
    root = np.sqrt(weights)[:, None]
    known = root * np.c_[probability, points.values]
    values = root * np.c_[doubt, others]
    doubt, *residuals = (values - known @ np.linalg.lstsq(known, values)[0]).T
    # The particles' count times this is χ², with a degree of freedom for each of the others.
    explained = np.square(np.linalg.qr(np.transpose(residuals)).Q.T @ doubt).sum() / (doubt @ doubt)
    return explained > max(_LEAST_CURVATURE, chdtri(len(residuals), _CHANCE) / weights.sum())


def _split(points: Measured, weights: np.ndarray) -> np.ndarray:
    """The weights on each side of the clearest gap, along a principal axis or between two; or else all of them."""
    axes = np.linalg.eigh(_moments(points, weights[None]).covariances[0])[1].T
    between = [(a + sign * b) / np.sqrt(2) for a, b in combinations(axes, 2) for sign in (1, -1)]
    lines = (points.along(direction[:, None]) for direction in [*axes, *between])
    gaps = [(gap, line) for line in lines if (gap := Deconvolution(line, weights).gap())]
    if not gaps:
        return weights[None]
    gap, line = max(gaps, key=lambda found: found[0].gain)
    is_beyond = line.values[:, 0] > gap.place
    return np.stack([weights * ~is_beyond, weights * is_beyond])


def _moments(points: Measured, members: np.ndarray) -> _Mixture:
    """Each class's covariance is that of its points less their noise, and at least a tenth of the first."""
    sizes = members.sum(1)
    centres = members @ points.values / sizes[:, None]
    offsets = points.values - centres[:, None]
    scatter = (members[..., None] * offsets).mT @ offsets / sizes[:, None, None]
    values, vectors = np.linalg.eigh(0.9 * scatter - np.tensordot(members, points.noise, 1) / sizes[:, None, None])
    covariances = 0.1 * scatter + (vectors * values.clip(0)[:, None]) @ vectors.mT
    return _Mixture(sizes / sizes.sum(), centres, covariances + _floor(points))


def _floor(points: Measured) -> np.ndarray:
    return _FLOOR * points.values.var(0).sum() * np.eye(points.values.shape[1])


class _Score(NamedTuple):
    """For each class and point."""

    log_joint: np.ndarray
    precision: np.ndarray  # the inverse of the class's covariance plus the point's noise
    pull: np.ndarray  # that, times the point's offset from the class's centre


def _score(mixture: _Mixture, points: Measured) -> _Score:
    covariance = mixture.covariances[:, None] + points.noise
    precision = np.linalg.inv(covariance)
    offset = points.values - mixture.centres[:, None]
    pull = np.einsum("cnij,cnj->cni", precision, offset)
    log_density = -((offset * pull).sum(-1) + np.linalg.slogdet(covariance)[1]) / 2
    return _Score(np.log(mixture.shares)[:, None] + log_density, precision, pull)


def _fitted(points: Measured, members: np.ndarray) -> tuple[_Mixture, np.ndarray]:
    """The mixture of greatest likelihood near `members`, and its members.

    This is expectation-maximisation for points that each have their own noise (Bovy, Hogg and Roweis, 2011).
    """
    weights = members.sum(0)
    mixture = _moments(points, members)
    floor = _floor(points)
    previous = -np.inf
    for _ in range(_MOST_STEPS):
        log_joint, precision, pull = _score(mixture, points)
        log_density = np.logaddexp.reduce(log_joint, 0)
        members = weights * np.exp(log_joint - log_density)
        if weights @ log_density - previous < _LEAST_GAIN:
            break
        previous = weights @ log_density

        sizes = members.sum(1)
        within = members / sizes[:, None]
        mean_pull = np.einsum("cn,cni->ci", within, pull)
        pull -= mean_pull[:, None]
        excess = (within[..., None] * pull).mT @ pull - np.einsum("cn,cnij->cij", within, precision)
        spread = mixture.covariances
        centres = mixture.centres + (spread @ mean_pull[..., None])[..., 0]
        mixture = _Mixture(sizes / sizes.sum(), centres, spread + spread @ excess @ spread + floor)
    return mixture, members
