"""Finds peaks of a target: a batched quasi-Newton climb, and Newton's method to finish."""

import torch
from torch import Tensor

from torchcal.inference.approximate.newton import newton
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import Target
from torchcal.progress import progress_bar

_MOST_ITERATIONS = 2000
REACH = 4.0  # the longest step in z: about a standard deviation of the prior
INVERSE_HESSIAN_ENTRIES = 2**25


def climb(target: Target, state: State, reach: Tensor, progress: bool) -> State:
    """BFGS on every row at once. A row whose step fails shortens it at the next call, while the others go on."""
    identity = torch.eye(state.z.shape[1], dtype=state.z.dtype, device=state.z.device)
    inverse = identity.repeat(len(state.z), 1, 1)
    fresh = torch.ones_like(state.log_prior, dtype=torch.bool)
    length = torch.ones_like(state.log_prior)
    with progress_bar("find_map", None, progress) as bar:
        for _ in range(_MOST_ITERATIONS):
            direction = (inverse @ state.gradient[..., None])[..., 0]
            s = direction * (length * (reach / direction.abs().amax(1)).clamp(max=1))[:, None]
            promised = (s * state.gradient).sum(1)
            # A start far behind the leader is dropped when it no longer promises to close the gap.
            gap = state.log_density().max() - state.log_density()
            rounding = torch.finfo(gap.dtype).eps * (1 + state.log_density().abs())
            if not (promised > rounding.clamp(min=1e-10) + 1e-5 * gap).any():
                break
            trial = target(state.z + s)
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
            bar.update()
    return state


def polish(target: Target, start: Tensor) -> Tensor:
    """The peak near `start`, to rounding."""

    def loss(z: Tensor) -> Tensor:
        return -torch.add(*target.log_densities(z))

    def with_gradient(z: Tensor) -> tuple[Tensor, Tensor]:
        state = target(z[None])
        return -state.log_density(), -state.gradient[0]

    tolerance = 1e-9 if start.dtype == torch.float64 else 1e-2
    return newton(loss, with_gradient, start, target.subject.chunk_rows, tolerance).z
