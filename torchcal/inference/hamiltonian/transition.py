"""One Hamiltonian transition of many rows at once."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.inference.hamiltonian.metric import Metric
from torchcal.inference.targets.state import State
from torchcal.inference.targets.steps import Density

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


def choose(log_weights: Tensor, uniforms: Tensor) -> Tensor:
    """One index along the last dimension, by the Gumbel-max trick."""
    return (log_weights - (-uniforms.log()).log()).argmax(-1)


def host_uniform(like: Tensor, generator: torch.Generator) -> float:
    """One number, such as decides how many steps to launch. Something else must be drawn before the next one."""
    if like.is_cpu:
        return float(uniform(like.new_empty(()), generator))
    # To read a draw the host would wait for the accelerator. The generator's state is the host's own.
    digest = hashlib.blake2b(generator.get_state().numpy().tobytes(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


class _Flight(NamedTuple):
    state: State
    momentum: Tensor
    lag: Tensor  # the time by which the momentum is behind the middle of the next step


def _leap(target: Density, flight: _Flight, metric: Metric, step: Tensor, beta: Tensor | float) -> tuple[_Flight, None]:
    momentum = torch.addcmul(flight.momentum, flight.lag, metric.pull(flight.state.gradient))
    state = target(torch.addcmul(flight.state.z, step, metric.push(momentum)), beta)
    return _Flight(state, momentum, step), None


def transition(
    target: Density,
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
    half = step / 2
    flight = _Flight(state, start, half)
    (end, momentum, _), _ = target.run(_leap, flight, metric, step, beta, rows=u.numel(), times=leaps)
    momentum = torch.addcmul(momentum, half, metric.pull(end.gradient))
    heating = (momentum.square().sum(-1) - start.square().sum(-1)) / 2
    error = (heating + state.log_density(beta) - end.log_density(beta)).nan_to_num(torch.inf, torch.inf)
    acceptance = (-error).exp().clamp(max=1)
    # Merely ending where the density is zero is an ordinary rejection.
    diverged = ~(torch.where(error.isfinite(), error, heating) < _DIVERGENCE)
    is_blocked = error.isinf() & ~diverged
    moved = end.where(uniform(error, generator) < acceptance, state)
    return Transition(moved, acceptance, diverged, is_blocked, end.z, momentum)
