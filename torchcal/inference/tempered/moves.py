"""The moves of the tempered sampler. Each leaves prior × likelihood^β as it is."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.hamiltonian.metric import Dense, dense_root
from torchcal.inference.hamiltonian.transition import transition, uniform
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import seed_from
from torchcal.inference.tempered.mixture import Mixture

# Below this acceptance of jumps the mixture is too rough a guide, and gradients are worth their cost.
_POOR_ACCEPTANCE = 0.15
_FEW_DIMENSIONS = 12  # in which a random walk goes as far as a trajectory, for the same cost
_STRAGGLERS = 0.1  # the share of populations that a decision for all of them may leave out

_FIRST_STRIDE = 0.5
_FIRST_STEP = 0.4
_ADAPTATION_RATE = 2.0  # of a log size, for each unit by which an acceptance misses its aim
_WALK_ACCEPTANCE = 0.4
_TRAJECTORY_ACCEPTANCE = 0.75
_FINAL_TRAJECTORY_ACCEPTANCE = 0.9  # at β = 1, where a divergence counts against the fit
_PATH = (1.0, 1.5)  # a trajectory's least length, in standard deviations, and the range of its random addition
_MOST_LEAPS = 24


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

    def by_mixture(self, values: Tensor) -> Tensor:
        """(populations, particles, ...) regrouped, with a row for each mixture."""
        return values.reshape(len(self.mixture.mean), -1, *values.shape[2:])

    def log_ratio(self, points: State) -> Tensor:
        """The log of the tempered target over the mixture."""
        log_mixture = self.mixture.log_prob(self.by_mixture(points.z)).view_as(points.log_prior)
        return points.log_density(self.beta) - log_mixture


def swapped_in_pairs(values: Tensor) -> Tensor:
    """Swaps each pair along the first dimension: the halves of a population, or the populations of a fit."""
    return values[torch.arange(len(values), device=values.device) ^ 1]


def take(particles: State, rows: Tensor) -> State:
    """The given `rows` of each population."""
    return State(*(field.take_along_dim(rows if field.ndim == 2 else rows[..., None], 1) for field in particles))


def extended(particles: State, more: State) -> State:
    return State(*(torch.cat(pair, 1) for pair in zip(particles, more, strict=True)))


class Moves:
    """Each takes populations and returns them moved. `fits` has one entry for each population."""

    def __init__(self, fits: FitBatch, generator: torch.Generator) -> None:
        self.fits = fits
        self.generator = generator

    def uses_gradients(self, populations: Populations) -> bool:
        is_rough = populations.low_acceptance < _POOR_ACCEPTANCE
        return self.fits.differentiable and is_rough and len(self.fits.free) > _FEW_DIMENSIONS

    def proposals(self, mixture: Mixture, count: int) -> State:
        """Independent draws from the mixture, `count` for each population."""
        z = mixture.sample(count * self.fits.count // len(mixture.mean), self.generator)
        return self.fits(z.reshape(self.fits.count, count, -1), gradient=False)

    def jump(self, populations: Populations) -> Populations:
        """To an independent draw from the mixture, which crosses between modes."""
        proposal = self.proposals(populations.mixture, populations.particles.z.shape[1])
        particles, acceptance = self._metropolis(populations, proposal)
        return replace(populations, particles=particles, acceptance=acceptance)

    def walk(self, populations: Populations) -> tuple[Populations, Tensor]:
        """To a nearby point, which reaches where the mixture is thin. Also says which particles diverged."""
        if self.uses_gradients(populations):
            return self._trajectory(populations)
        start = populations.particles
        strides = (populations.stride * 2 * uniform(start.log_prior, self.generator)).clamp(max=1)
        z = populations.mixture.nearby(populations.by_mixture(start.z), populations.by_mixture(strides), self.generator)
        particles, acceptance = self._metropolis(populations, self.fits(z.view_as(start.z), gradient=False))
        stride = populations.stride
        if populations.adapting:
            stride = _adapted(stride, acceptance, _WALK_ACCEPTANCE).clamp(max=1)
        return replace(populations, particles=particles, stride=stride), torch.zeros_like(strides, dtype=torch.bool)

    def hop(self, populations: Populations) -> Populations:
        """By a share of the difference between two particles of the other half, in all coordinates or in one.

        This follows narrow modes that the mixture has merged, and finds those that lie on a lattice with known ones.
        """
        start = populations.particles
        z = populations.by_mixture(start.z)
        _, count, ndim = z.shape
        first, second, size, how, which = uniform(z[..., :1].expand(-1, -1, 5), self.generator).split(1, -1)
        here, there = (swapped_in_pairs(z).take_along_dim((u * count).long(), 1) for u in (first, second))
        share = (2 - 7 * size).exp().clamp(max=1)  # the whole difference two times in seven, and else down to e⁻⁵
        moved = (how < 0.5) | ((which * ndim).long() == torch.arange(ndim, device=z.device))
        proposal = self.fits((z + moved * share * (here - there)).view_as(start.z), gradient=False)
        accepted = self._accepts(proposal.log_density(populations.beta) - start.log_density(populations.beta))
        return replace(populations, particles=proposal.where(accepted, start))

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
            accepted = self._accepts(populations.beta * (proposal.log_likelihood - particles.log_likelihood))
            particles = proposal.where(accepted, particles)
            moved = moved | accepted
        return replace(populations, particles=particles), moved

    def _accepts(self, log_odds: Tensor) -> Tensor:
        return uniform(log_odds, self.generator).log() < log_odds

    def _metropolis(self, populations: Populations, proposal: State) -> tuple[State, Tensor]:
        """For a proposal that is reversible for the mixture. Also gives each population's acceptance."""
        accepted = self._accepts(populations.log_ratio(proposal) - populations.log_ratio(populations.particles))
        return proposal.where(accepted, populations.particles), accepted.to(proposal.z).mean(1, keepdim=True)

    def _trajectory(self, populations: Populations) -> tuple[Populations, Tensor]:
        beta = populations.beta
        step = populations.step
        start = self.fits(populations.particles.z, beta)
        root = populations.root
        if root is None:
            root = torch.stack(list(map(dense_root, start.z, start.gradient)))
        path = _PATH[0] + _PATH[1] * float(uniform(step[0, 0], self.generator))
        leaps = min(max(1, round(path / float(step.median()))), _MOST_LEAPS)
        move = transition(self.fits, start, Dense(root), step, leaps, self.generator, beta)
        if populations.adapting:
            aim = torch.where(beta < 1, _TRAJECTORY_ACCEPTANCE, _FINAL_TRAJECTORY_ACCEPTANCE)
            step = _adapted(step, move.acceptance.mean(1, keepdim=True), aim)
        return replace(populations, particles=move.state, root=root, step=step), move.diverged


def _adapted(size: Tensor, acceptance: Tensor, aim: Tensor | float) -> Tensor:
    return size * (_ADAPTATION_RATE * (acceptance - aim)).exp()
