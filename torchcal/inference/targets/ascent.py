"""A quasi-Newton climb of many points at once, each to its own peak."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchcal.inference.targets.state import State

REACH = 4.0  # the longest step in z: about a standard deviation of the prior


def ascent(density: Callable[[Tensor], State], state: State, reach: Tensor | float = REACH) -> Iterator[State]:
    """The rows after each step of BFGS. One whose step fails shortens it at the next call, while the others go on."""
    identity = torch.eye(state.z.shape[1], dtype=state.z.dtype, device=state.z.device)
    inverse = identity.repeat(len(state.z), 1, 1)
    fresh = torch.ones_like(state.log_prior, dtype=torch.bool)
    length = torch.ones_like(state.log_prior)
    while True:
        direction = (inverse @ state.gradient[..., None])[..., 0]
        s = direction * (length * (reach / direction.abs().amax(1)).clamp(max=1))[:, None]
        promised = (s * state.gradient).sum(1)
        # A start far behind the leader is dropped when it no longer promises to close the gap.
        gap = state.log_density().max() - state.log_density()
        rounding = torch.finfo(gap.dtype).eps * (1 + state.log_density().abs())
        if not (promised > rounding.clamp(min=1e-10) + 1e-5 * gap).any():
            return
        trial = density(state.z + s)
        improved = trial.log_density() >= state.log_density() + 1e-4 * promised
        y = state.gradient - trial.gradient
        sy = (s * y).sum(1)[:, None, None]
        learn = improved & (sy[:, 0, 0] > 0)
        scaled = torch.where(fresh[:, None, None], identity * sy / y.square().sum(1)[:, None, None], inverse)
        projector = identity - s[:, :, None] * y[:, None] / sy
        updated = projector @ scaled @ projector.mT + s[:, :, None] * s[:, None] / sy
        unlearnt = torch.where(improved[:, None, None], 2 * inverse, inverse)  # convex here: stride out
        inverse = torch.where(learn[:, None, None], updated, unlearnt)
        fresh = fresh & ~learn
        state = trial.where(improved, state)
        length = torch.where(improved, 1.0, length / 4)
        yield state
