"""The moves of the tempered sampler. Each leaves prior × likelihood^β as it is.

`Moves` draws the random numbers, and the steps at the end of this file do the rest, as an accelerator can replay them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.execution.graphs import Step
from torchcal.inference.hamiltonian.metric import Dense, dense_root
from torchcal.inference.hamiltonian.transition import host_uniform, transition, uniform
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import seed_from
from torchcal.inference.tempered.mixture import Mixture, Noise
from torchcal.inference.tempered.schedule import FEW_DIMENSIONS

# Below this acceptance of jumps the mixture is too rough a guide, and gradients are worth their cost.
_POOR_ACCEPTANCE = 0.15
_STRAGGLERS = 0.1  # the share of populations that a decision for all of them may leave out

_FIRST_STRIDE = 0.5
_FIRST_STEP = 0.4
_ADAPTATION_RATE = 2.0  # of a log size, for each unit by which an acceptance misses its aim
_WALK_ACCEPTANCE = 0.4
_TRAJECTORY_ACCEPTANCE = 0.75
_FINAL_TRAJECTORY_ACCEPTANCE = 0.9  # at β = 1, where a divergence counts against the fit
_PATH = (1.0, 1.5)  # a trajectory's least length, in standard deviations, and the range of its random addition
_MOST_LEAPS = 24


class Guidance(NamedTuple):
    """Where each population is heading, and the likeness of that which guides it."""

    beta: Tensor
    mixture: Mixture

    def by_mixture(self, values: Tensor) -> Tensor:
        """(populations, particles, ...) regrouped, with a row for each mixture."""
        return values.reshape(len(self.mixture.mean), -1, *values.shape[2:])

    def log_ratio(self, points: State) -> Tensor:
        """The log of the tempered target over the mixture."""
        log_mixture = self.mixture.log_prob(self.by_mixture(points.z)).view_as(points.log_prior)
        return points.log_density(self.beta) - log_mixture


@dataclass(frozen=True)
class Populations:
    """The particles of some populations, with fields of shape (populations, particles, ...), and how they move.

    The other tensors are (populations, 1).
    """

    particles: State
    beta: Tensor
    mixture: Mixture  # one for each population or, while annealing, for each half of one
    stride: Tensor  # of a walk, from 0 to 1, which is a fresh draw from the component
    step: Tensor  # of a Hamiltonian trajectory
    acceptance: Tensor  # of the last jump
    root: Tensor | None = None  # of the trajectories' metric, made when first needed under each mixture
    redraws: bool = False  # whether `Moves.redraw` is of use
    adapting: bool = True  # whether the stride and the step follow their acceptance

    @classmethod
    def at_prior(cls, particles: State) -> "Populations":
        beta = particles.z.new_zeros(len(particles.z), 1)
        mixture = Mixture.single(particles.z, torch.ones_like(particles.log_prior))
        return cls(particles, beta, mixture, beta + _FIRST_STRIDE, beta + _FIRST_STEP, acceptance=beta + 1)

    @property
    def low_acceptance(self) -> float:
        """The acceptance of jumps that all but the worst populations reach."""
        return float(self.acceptance.quantile(_STRAGGLERS))

    def guided_by(self, mixture: Mixture) -> "Populations":
        return replace(self, mixture=mixture, root=None)

    @property
    def guidance(self) -> Guidance:
        return Guidance(self.beta, self.mixture)


def swapped_in_pairs(values: Tensor) -> Tensor:
    """Swaps each pair along the first dimension: the halves of a population, or the populations of a fit."""
    return values[torch.arange(len(values), device=values.device) ^ 1]


def take(particles: State, rows: Tensor) -> State:
    """The given `rows` of each population."""
    return State(*(field.take_along_dim(rows if field.ndim == 2 else rows[..., None], 1) for field in particles))


def extended(particles: State, *more: State) -> State:
    return State(*(torch.cat(parts, 1) for parts in zip(particles, *more, strict=True)))


class Moves:
    """Each takes populations and returns them moved. `fits` has one entry for each population."""

    def __init__(self, fits: FitBatch, generator: torch.Generator) -> None:
        self.fits = fits
        self.generator = generator

    def uses_gradients(self, populations: Populations) -> bool:
        can_gain = self.fits.differentiable and len(self.fits.free) > FEW_DIMENSIONS
        return can_gain and populations.low_acceptance < _POOR_ACCEPTANCE

    def expect(self, populations: Populations, jumps: float, walks: float) -> None:
        """Prepares for about that many more of each."""
        z = populations.particles.z
        if self.uses_gradients(populations):
            leaps = _leaps(populations, _PATH[0] + _PATH[1] / 2)
            self.fits.expect(z, walks * (1 + leaps), gradient=True)
            self.fits.expect(z, jumps, gradient=False)
        else:
            self.fits.expect(z, jumps + walks, gradient=False)

    def noise_for_draws(self, mixture: Mixture, count: int) -> Noise:
        """For `count` independent draws for each population."""
        return mixture.noise_for_draws(count * self.fits.count // len(mixture.mean), self.generator)

    def jump(self, populations: Populations) -> Populations:
        """To an independent draw from the mixture, which crosses between modes."""
        start = populations.particles
        noise = self.noise_for_draws(populations.mixture, start.z.shape[1])
        particles, acceptance = self._run(_jump, populations, noise)
        return replace(populations, particles=particles, acceptance=acceptance)

    def walk(self, populations: Populations) -> tuple[Populations, Tensor]:
        """To a nearby point, which reaches where the mixture is thin. Also says which particles diverged."""
        if self.uses_gradients(populations):
            return self._trajectory(populations)
        stride = populations.stride
        sizes = uniform(populations.particles.log_prior, self.generator)
        mixture = populations.mixture
        noise = mixture.noise_for_steps(sizes.numel() // len(mixture.mean), self.generator)
        particles, acceptance = self._run(_walk, populations, stride, sizes, noise)
        if populations.adapting:
            stride = adapted(stride, acceptance, _WALK_ACCEPTANCE).clamp(max=1)
        return replace(populations, particles=particles, stride=stride), torch.zeros_like(sizes, dtype=torch.bool)

    def hop(self, populations: Populations) -> Populations:
        """By a share of the difference between two particles of the other half, in all coordinates or in one.

        This follows narrow modes that the mixture has merged, and finds those that lie on a lattice with known ones.
        """
        z = populations.guidance.by_mixture(populations.particles.z)
        particles, _ = self._run(_hop, populations, uniform(z[..., :1].expand(-1, -1, 5), self.generator))
        return replace(populations, particles=particles)

    def _run(self, step: Step[State, Tensor], populations: Populations, *given: object) -> tuple[State, Tensor]:
        """The moved particles, and each population's acceptance."""
        coins = uniform(populations.particles.log_prior, self.generator)
        return self.fits.run(step, populations.particles, populations.guidance, coins, *given, rows=coins.numel())

    def redraw(self, populations: Populations, times: int) -> tuple[Populations, Tensor]:
        """To draws of a hierarchy from its prior, which reach the bottom of its funnel. Also says which ones moved."""
        particles = populations.particles
        count = particles.z.shape[1]
        columns = self.fits.hierarchical
        z = particles.z.repeat(1, times, 1)
        z[..., columns] = self.fits.draw(times * count, np.random.default_rng(seed_from(self.generator)))[..., columns]
        moved = torch.zeros_like(particles.log_prior, dtype=torch.bool)
        for parts in zip(*(field.split(count, 1) for field in self.fits(z, gradient=False)), strict=True):
            proposal = State(*parts)
            log_odds = populations.beta * (proposal.log_likelihood - particles.log_likelihood)
            accepted = uniform(log_odds, self.generator).log() < log_odds
            particles = proposal.where(accepted, particles)
            moved = moved | accepted
        return replace(populations, particles=particles), moved

    def _trajectory(self, populations: Populations) -> tuple[Populations, Tensor]:
        beta = populations.beta
        step = populations.step
        start, _ = self.fits.run(
            _with_gradients, populations.particles, beta, rows=populations.particles.log_prior.numel()
        )
        root = populations.root
        if root is None:
            root = torch.stack(list(map(dense_root, start.z, start.gradient)))
        leaps = _leaps(populations, _PATH[0] + _PATH[1] * host_uniform(step, self.generator))
        move = transition(self.fits, start, Dense(root), step, leaps, self.generator, beta)
        if populations.adapting:
            aim = torch.where(beta < 1, _TRAJECTORY_ACCEPTANCE, _FINAL_TRAJECTORY_ACCEPTANCE)
            step = adapted(step, move.acceptance.mean(1, keepdim=True), aim)
        return replace(populations, particles=move.state, root=root, step=step), move.diverged


def adapted(size: Tensor, acceptance: Tensor, aim: Tensor | float) -> Tensor:
    return size * (_ADAPTATION_RATE * (acceptance - aim)).exp()


def _leaps(populations: Populations, path: float) -> int:
    return min(max(1, round(path / float(populations.step.median()))), _MOST_LEAPS)


def proposals(fits: FitBatch, mixture: Mixture, noise: Noise) -> State:
    return fits(mixture.drawn(noise).reshape(fits.count, -1, len(fits.free)), gradient=False)


def _jump(fits: FitBatch, start: State, guidance: Guidance, coins: Tensor, noise: Noise) -> tuple[State, Tensor]:
    proposal = proposals(fits, guidance.mixture, noise)
    return _metropolis(start, proposal, guidance.log_ratio(proposal) - guidance.log_ratio(start), coins)


def _walk(
    fits: FitBatch, start: State, guidance: Guidance, coins: Tensor, stride: Tensor, sizes: Tensor, noise: Noise
) -> tuple[State, Tensor]:
    strides = (stride * 2 * sizes).clamp(max=1)
    z = guidance.mixture.nearby(guidance.by_mixture(start.z), guidance.by_mixture(strides), noise)
    proposal = fits(z.view_as(start.z), gradient=False)
    return _metropolis(start, proposal, guidance.log_ratio(proposal) - guidance.log_ratio(start), coins)


def _hop(fits: FitBatch, start: State, guidance: Guidance, coins: Tensor, uniforms: Tensor) -> tuple[State, Tensor]:
    z = guidance.by_mixture(start.z)
    _, count, ndim = z.shape
    first, second, size, how, which = uniforms.split(1, -1)
    here, there = (swapped_in_pairs(z).take_along_dim((u * count).long(), 1) for u in (first, second))
    share = (2 - 7 * size).exp().clamp(max=1)  # the whole difference two times in seven, and else down to e⁻⁵
    moved = (how < 0.5) | ((which * ndim).long() == torch.arange(ndim, device=z.device))
    proposal = fits((z + moved * share * (here - there)).view_as(start.z), gradient=False)
    return _metropolis(start, proposal, proposal.log_density(guidance.beta) - start.log_density(guidance.beta), coins)


def _with_gradients(fits: FitBatch, start: State, beta: Tensor) -> tuple[State, None]:
    return fits(start.z, beta), None


def _metropolis(start: State, proposal: State, log_odds: Tensor, coins: Tensor) -> tuple[State, Tensor]:
    """Also gives each population's acceptance."""
    accepted = coins.log() < log_odds
    return proposal.where(accepted, start), accepted.to(coins).mean(1, keepdim=True)
