"""Where the states lie if the user does not say."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.states.populations import Populations
from torchcal.cryoem.states.space import LAST, Space
from torchcal.preimage.latent import diffusion_map, medoids, nearest
from torchcal.seeds import torch_generator

USUAL_STATES = 8
_LEAST_SHARE = 0.02  # of the particles, for each state
_COMPACT = 0.3  # a class needs one state if its spread is below this share of the distance to the next class
_SAMPLE = 8000
_TRIES = 10


class Targets(NamedTuple):
    latent: Tensor  # (states, columns)
    labels: Tensor  # (particles,): the state of each


def given_targets(space: Space, latent: Tensor) -> Targets:
    return Targets(latent, nearest(space.coordinates[:, LAST], space.places(latent)))


def default_targets(space: Space, populations: Populations, count: int | None, seed: int) -> Targets:
    """Each class has states of its own: one at its centre, or several medoids. Too few states ignore the classes."""
    everyone = torch.arange(len(space.points))
    classes = [everyone[populations.labels == c] for c in range(len(populations.shares))]
    if len(classes) == 1 or len(classes) > (count or len(classes)) or not all(map(len, classes)):
        return given_targets(space, _medoids(space, everyone, count or USUAL_STATES, count is None, seed))

    targets = space.points[:0]
    labels = torch.empty_like(everyone)
    for c, (rows, states) in enumerate(zip(classes, _allotted(space, populations, classes, count), strict=True)):
        own = _centre(space, populations, c) if states == 1 else _medoids(space, rows, states, count is None, seed)
        labels[rows] = len(targets) + nearest(space.coordinates[rows, LAST], space.places(own))
        targets = torch.cat([targets, own])
    return Targets(targets, labels)


def _allotted(space: Space, populations: Populations, classes: list[Tensor], count: int | None) -> np.ndarray:
    """The number of states of each class. One at a time, they go to the class whose states are then largest."""
    sizes = np.array([len(rows) for rows in classes])
    most = np.array([_distinct(space.coordinates[rows, LAST]) for rows in classes])
    if count is None:
        distances = np.linalg.norm(populations.centres[:, None] - populations.centres, axis=-1)
        most[populations.spreads < _COMPACT * np.sort(distances)[:, 1]] = 1
    states = np.ones_like(sizes)
    while states.sum() < min(count or USUAL_STATES, most.sum()):
        states[(sizes / (states + 1) * (states < most)).argmax()] += 1
    return states


def _centre(space: Space, populations: Populations, c: int) -> Tensor:
    """(1, columns). The mean of a class's particles is drawn towards the other classes by their noise; this is not."""
    weights = space.weights * torch.from_numpy(populations.probability[:, c])
    mean = weights[None] @ space.points / weights.sum()
    return mean + (torch.from_numpy(populations.centres[c]) - space.places(mean)) @ space.axes.pinverse()


def _medoids(space: Space, rows: Tensor, count: int, may_drop: bool, seed: int) -> Tensor:
    """The latent of particles that stand for the `rows`, in order along their path.

    Clustering gives outliers states of their own. Those are left out, and the rest are clustered again. Junk does not
    count towards a state's size.
    """
    points = space.coordinates[:, LAST]
    least = _LEAST_SHARE * len(points)
    fewest = min(least, float(space.weights[rows].sum()) / (2 * count))
    shuffled = rows[torch.randperm(len(rows), generator=torch_generator(seed))]
    candidates = shuffled[space.weights[shuffled] > 0.5][:_SAMPLE]
    if _distinct(points[candidates]) < count:
        candidates = shuffled
        count = min(count, _distinct(points[rows]))

    def sizes(chosen: Tensor) -> Tensor:
        return nearest(points[rows], points[chosen]).bincount(space.weights[rows], len(chosen))

    for _ in range(_TRIES):
        chosen = candidates[torch.as_tensor(medoids(points[candidates], count, seed))]
        is_small = sizes(chosen) < fewest
        candidates = candidates[~is_small[nearest(points[candidates], points[chosen])]]
        if not is_small.any() or _distinct(points[candidates]) < count:
            break
    while may_drop and len(chosen) > 1 and (smallest := sizes(chosen).min(0)).values < least:
        chosen = chosen[chosen != chosen[smallest.indices]]

    chosen = chosen[torch.as_tensor(diffusion_map(points[chosen], 1, seed))[:, 0].argsort()]
    runs_forwards = points[chosen[0], 0] < points[chosen[-1], 0]
    return space.points[chosen if runs_forwards else chosen.flip(0)]


def _distinct(points: Tensor) -> int:
    return len(np.unique(points.numpy(), axis=0))
