"""Changes how far a target's hierarchies are non-centred, and carries a sampler's points over to the new z."""

import torch
from torch import Tensor

from torchcal.inference.targets.state import State, stacked
from torchcal.inference.targets.target import Target
from torchcal.parameters.centring import Centring


def recentred(target: Target, points: State, rows: int, stiff: bool = False) -> State:
    """Learns a centring from points of the posterior with their gradients, and gives them in its coordinates.

    They are evaluated again, so many `rows` at a time. `stiff` is as for `Centring.refitted`.
    """
    before = target.centring
    frames = target.subject.frames(target.whole(target.theta(points.z)))
    target.recentre(before.refitted(frames, points.gradient, _centrable(target), stiff))
    z = torch.where(_centrable(target), target.centring.standardised(frames), points.z)
    moved = stacked([target(part) for part in z.split(rows)])
    if moved.log_density().isfinite().all():
        return moved
    target.recentre(before)  # a point is still so far out that θ has lost its digits
    target(points.z[-rows:])  # the checkpoint's witnesses begin again
    return points


def carried_over(target: Target, z: Tensor, before: Centring) -> Tensor:
    """Points (..., ndim) under the centring `before`, in the target's present coordinates."""
    if before is target.centring:
        return z
    rows = z.reshape(-1, target.ndim)
    moved = target.z(target.subject.constrain(rows, before))
    return torch.where(_centrable(target) & moved.isfinite(), moved, rows).view_as(z)


def _centrable(target: Target) -> Tensor:
    return torch.as_tensor(target.subject.centrable, device=target.like.device)
