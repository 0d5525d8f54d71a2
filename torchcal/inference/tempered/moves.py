"""The moves of the tempered sampler, on particles of shape (fits, rows, d)."""

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.hamiltonian.transition import metric_root, transition, uniform
from torchcal.inference.targets.fits import Fits
from torchcal.inference.targets.target import State, seed_from
from torchcal.inference.tempered.mixture import Mixture

_MOST_LEAPS = 24
# Below this acceptance of jumps the mixture is too rough a guide, and gradients are worth their cost.
_POOR_ACCEPTANCE = 0.15
_FEW_DIMENSIONS = 12  # in which a random walk goes as far as a trajectory, for the same cost


def partners(values: Tensor) -> Tensor:
    """Swaps each pair along the first dimension: the halves of a population, or the populations of a fit."""
    return values[torch.arange(len(values), device=values.device) ^ 1]


class Moves:
    """Each move leaves prior × likelihood^β as it is. Their sizes adapt for as long as `adapting` is set.

    `mixture` has one entry for each fit, or one for each of several equal shares of a fit's rows.
    """

    mixture: Mixture

    def __init__(self, fits: Fits, generator: torch.Generator) -> None:
        self.fits, self.generator = fits, generator

    def reset(self) -> None:
        self.beta, self.adapting = self.fits.like.new_zeros(self.fits.count, 1), True
        self.stride, self.step = torch.full_like(self.beta, 0.5), torch.full_like(self.beta, 0.4)
        self.acceptance = torch.ones_like(self.beta)  # of jumps
        self.root: Tensor | None = None
        self.redraws = False

    @property
    def low_acceptance(self) -> float:
        """That of jumps, which all but the worst tenth of populations reach."""
        return float(self.acceptance.quantile(0.1))

    @property
    def uses_gradients(self) -> bool:
        rough = self.low_acceptance < _POOR_ACCEPTANCE
        return self.fits.differentiable and rough and len(self.fits.free) > _FEW_DIMENSIONS

    def set_mixture(self, mixture: Mixture) -> None:
        self.mixture, self.root = mixture, None

    def _shares(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.mixture.mean), -1, *values.shape[2:])

    def log_ratio(self, state: State) -> Tensor:
        """The log of the target over the mixture."""
        return state.log_density(self.beta) - self.mixture.log_prob(self._shares(state.z)).view_as(state.log_prior)

    def proposals(self, rows: int) -> State:
        z = self.mixture.sample(rows * self.fits.count // len(self.mixture.mean), self.generator)
        return self.fits(z.reshape(self.fits.count, rows, -1), gradient=False)

    def _metropolis(self, state: State, proposal: State) -> tuple[State, Tensor]:
        accepted = uniform(state.log_prior, self.generator).log() < self.log_ratio(proposal) - self.log_ratio(state)
        return proposal.where(accepted, state), accepted.to(state.z).mean(1, keepdim=True)

    def jump(self, state: State) -> State:
        """To an independent draw from the mixture, which crosses between modes."""
        state, self.acceptance = self._metropolis(state, self.proposals(state.z.shape[1]))
        return state

    def walk(self, state: State) -> tuple[State, Tensor]:
        """To a nearby point, which reaches where the mixture is thin. Also says which rows diverged."""
        if self.uses_gradients:
            return self._hamiltonian(state)
        stride = (self.stride * 2 * uniform(state.log_prior, self.generator)).clamp(max=1)
        z = self.mixture.nearby(self._shares(state.z), self._shares(stride), self.generator)
        state, acceptance = self._metropolis(state, self.fits(z.view_as(state.z), gradient=False))
        if self.adapting:
            self.stride = (self.stride * (2 * (acceptance - 0.4)).exp()).clamp(max=1)
        return state, torch.zeros_like(state.log_prior, dtype=torch.bool)

    def hop(self, state: State) -> State:
        """By a share of the difference between two particles of the other half, in all coordinates or in one.

        This follows narrow modes that the mixture has merged, and finds those that lie on a lattice with known ones.
        """
        z = self._shares(state.z)
        others, u = partners(z), uniform(z[..., :1].expand(-1, -1, 5), self.generator)
        first, second = (others.take_along_dim((u[..., i, None] * z.shape[1]).long(), 1) for i in (0, 1))
        share = (2 - 7 * u[..., 2:3]).exp().clamp(max=1)
        moved = (u[..., 3:4] < 0.5) | ((u[..., 4:] * z.shape[2]).long() == torch.arange(z.shape[2], device=z.device))
        proposal = self.fits((z + moved * share * (first - second)).view_as(state.z), gradient=False)
        gain = proposal.log_density(self.beta) - state.log_density(self.beta)
        return proposal.where(uniform(gain, self.generator).log() < gain, state)

    def redraw(self, state: State, times: int) -> tuple[State, Tensor]:
        """To draws of a hierarchy from its prior, which reach the bottom of its funnel. Also says which rows moved."""
        rows, columns = state.z.shape[1], self.fits.hierarchical
        z, moved = state.z.repeat(1, times, 1), torch.zeros_like(state.log_prior, dtype=torch.bool)
        z[..., columns] = self.fits.draw(times * rows, np.random.default_rng(seed_from(self.generator)))[..., columns]
        for fields in zip(*(field.split(rows, 1) for field in self.fits(z, gradient=False)), strict=True):
            proposal = State(*fields)
            gain = self.beta * (proposal.log_likelihood - state.log_likelihood)
            accepted = uniform(gain, self.generator).log() < gain
            state, moved = proposal.where(accepted, state), moved | accepted
        return state, moved

    def _hamiltonian(self, state: State) -> tuple[State, Tensor]:
        state = self.fits(state.z, self.beta)
        if self.root is None:
            self.root = torch.stack(list(map(metric_root, state.z, state.gradient))).to(state.z)
        path = 1 + 1.5 * float(uniform(self.step[0, 0], self.generator))
        leaps = min(max(1, round(path / float(self.step.median()))), _MOST_LEAPS)
        move = transition(self.fits, state, self.root, self.step, leaps, self.generator, self.beta)
        if self.adapting:
            aim = torch.where(self.beta < 1, 0.75, 0.9)
            self.step = self.step * (2 * (move.acceptance.mean(1, keepdim=True) - aim)).exp()
        return move.state, move.diverged
