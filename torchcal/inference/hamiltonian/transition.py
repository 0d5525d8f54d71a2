"""One Hamiltonian transition of many rows at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.inference.hamiltonian.metric import Metric
from torchcal.inference.targets.state import State

_DIVERGENCE = 1000.0


class Transition(NamedTuple):
    state: State
    acceptance: Tensor
    diverged: Tensor
    is_blocked: Tensor  # it ended where the density is zero, which no shorter step would mend
    proposal: Tensor
    momentum: Tensor  # at the proposal, in whitened coordinates


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device)


def transition(
    target: Callable[[Tensor, Tensor | float], State],
    state: State,
    metric: Metric,
    step: Tensor | float,
    leaps: int,
    generator: torch.Generator,
    beta: Tensor | float = 1.0,
) -> Transition:
    """One step in ten is short, which frees a row from a stiff spot."""
    u = uniform(state.log_prior, generator)
    step = (step * torch.minimum(0.7 + 0.5 * u, 0.05 + 6 * u))[..., None]
    start = torch.randn(state.z.shape, generator=generator, dtype=state.z.dtype, device=state.z.device)
    end = state
    momentum = start + step / 2 * metric.pull(state.gradient)
    for leap in range(1, leaps + 1):
        end = target(torch.addcmul(end.z, step, metric.push(momentum)), beta)
        momentum = torch.addcmul(momentum, step, metric.pull(end.gradient), value=1 if leap < leaps else 0.5)
    heating = (momentum.square().sum(-1) - start.square().sum(-1)) / 2
    error = (heating + state.log_density(beta) - end.log_density(beta)).nan_to_num(torch.inf, torch.inf)
    acceptance = (-error).exp().clamp(max=1)
    # Merely ending where the density is zero is an ordinary rejection.
    diverged = ~(torch.where(error.isfinite(), error, heating) < _DIVERGENCE)
    is_blocked = error.isinf() & ~diverged
    moved = end.where(uniform(error, generator) < acceptance, state)
    return Transition(moved, acceptance, diverged, is_blocked, end.z, momentum)
