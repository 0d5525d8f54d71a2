"""One Hamiltonian transition of many rows at once, and the metric that it moves in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.inference.targets.state import State

_DIVERGENCE = 1000.0


class Transition(NamedTuple):
    state: State
    acceptance: Tensor
    diverged: Tensor
    proposal: Tensor
    momentum: Tensor  # at the proposal, in whitened coordinates


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device)


def transition(
    target: Callable[[Tensor, Tensor | float], State],
    state: State,
    root: Tensor,
    step: Tensor | float,
    leaps: int,
    generator: torch.Generator,
    beta: Tensor | float = 1.0,
) -> Transition:
    """`root` R gives the inverse mass R Rᵀ. One step in ten is short, which frees a row from a stiff spot."""
    u = uniform(state.log_prior, generator)
    step = (step * torch.minimum(0.7 + 0.5 * u, 0.05 + 6 * u))[..., None]
    start = torch.randn(state.z.shape, generator=generator, dtype=state.z.dtype, device=state.z.device)
    end = state
    momentum = start + step / 2 * (state.gradient @ root)
    for leap in range(1, leaps + 1):
        end = target(torch.addcmul(end.z, step, momentum @ root.mT), beta)
        momentum = torch.addcmul(momentum, step, end.gradient @ root, value=1 if leap < leaps else 0.5)
    heating = (momentum.square().sum(-1) - start.square().sum(-1)) / 2
    error = (heating + state.log_density(beta) - end.log_density(beta)).nan_to_num(torch.inf, torch.inf)
    acceptance = (-error).exp().clamp(max=1)
    # Merely ending where the density is zero is an ordinary rejection.
    diverged = ~(torch.where(error.isfinite(), error, heating) < _DIVERGENCE)
    return Transition(end.where(uniform(error, generator) < acceptance, state), acceptance, diverged, end.z, momentum)


def spans(points: int, ndim: int) -> bool:
    """Whether this many of a chain's points can be trusted to span the space."""
    return points > 3 * ndim


def metric_root(z: Tensor, gradient: Tensor, complete: bool = False) -> Tensor:
    """A root of the geometric mean of Cov(z) and Cov(gradient)⁻¹.

    For a Gaussian this is its covariance, from any points that span the space, converged or not.
    `complete` promises that these do.
    """
    z = z.double()
    gradient = gradient.double()
    # A few enormous gradients, far from the bulk, would set the scale for all.
    size = (gradient / gradient.abs().median(0).values.clamp(min=1e-100)).norm(dim=1)
    gradient = gradient * (10 * size.median() / size).clamp(max=1).nan_to_num(1)[:, None]
    scale = (z.std(0) / gradient.std(0)).sqrt()
    scale = torch.where(scale.isfinite() & (scale > 0), scale, 1.0)
    # The same ridge on both matrices leaves a direction that the points do not span at its diagonal scale.
    ridge = 1e-9 if complete or spans(*z.shape) else 0.3
    spread, stiffness = (_covariance(x, ridge) for x in (z / scale, gradient * scale))
    half = _power(stiffness, 0.5)
    inverse_half = _power(stiffness, -0.5)
    return scale[:, None] * inverse_half @ _power(half @ spread @ half, 0.25)


def _covariance(x: Tensor, ridge: float) -> Tensor:
    covariance = torch.atleast_2d(x.T.cov())
    return covariance + torch.diag(ridge * covariance.diagonal() + 1e-30)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=1e-16 * values[-1]) ** exponent @ vectors.mT
