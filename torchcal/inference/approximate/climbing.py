"""Finds peaks of a target: a batched quasi-Newton climb, and Newton's method to finish."""

from itertools import islice

import torch
from torch import Tensor

from torchcal.inference.approximate.newton import newton
from torchcal.inference.targets.ascent import ascent
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import Target
from torchcal.progress import progress_bar

_MOST_ITERATIONS = 2000
INVERSE_HESSIAN_ENTRIES = 2**25


def climb(target: Target, state: State, reach: Tensor, progress: bool) -> State:
    """Every row to its own peak."""
    with progress_bar("find_map", None, progress) as bar:
        for higher in islice(ascent(target, state, reach), _MOST_ITERATIONS):
            state = higher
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
