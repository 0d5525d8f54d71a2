"""Carries particles from the prior (β = 0) to the posterior (β = 1), by sequential Monte Carlo.

Each population has two halves. Each half proposes from the mixture fitted to the other, since a mixture fitted to
the particles that it moves would bias them.
"""

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.hamiltonian.transition import uniform
from torchcal.inference.targets.target import State, seed_from
from torchcal.inference.tempered.mixture import Mixture
from torchcal.inference.tempered.moves import Moves, partners

_KEPT = 0.75  # the share of the effective sample that a step in β keeps
_REMEMBERED_STAGES = 4
_MOST_STAGES, _MOST_SWEEPS, _MOST_COMPONENTS, _MOST_REDRAWS = 300, 12, 24, 30


def components(points: float, ndim: int) -> int:
    return int(np.clip(points // (8 + ndim * (ndim + 1)), 1, _MOST_COMPONENTS))


def take(state: State, rows: Tensor) -> State:
    return State(*(field.take_along_dim(rows if field.ndim == 2 else rows[..., None], 1) for field in state))


def extended(state: State, more: State) -> State:
    return State(*(torch.cat(pair, 1) for pair in zip(state, more, strict=True)))


class Annealing:
    """`warmer` holds each population's particles from its last few stages below β = 1."""

    def __init__(self, moves: Moves) -> None:
        self.moves = moves

    def start(self, particles: int, spare: float) -> None:
        """Draws particles where the density is not zero. Replacing the others may take `spare` rows a population."""
        fits, rng = self.moves.fits, np.random.default_rng(seed_from(self.moves.generator))
        self.moves.reset()
        state = first = fits(fits.draw(particles, rng), gradient=False)
        for _ in range(int(min(spare / particles, _MOST_REDRAWS))):
            if (state.log_density().isfinite().sum(1) >= particles / 2).all():
                break
            state = _valid_first(extended(state, fits(fits.draw(particles, rng), gradient=False)), particles)
        found = state.log_density().isfinite().sum(1, keepdim=True)
        if not found.all():
            raise fits.first.nowhere_finite(fits.first.evaluations // fits.count)
        if fits.first.init is None and len(fits.members) == 1 and fits.fixed is None:
            fits.first.survey(first.z.flatten(0, 1), first.log_density().isfinite().flatten())
        # Valid particles are dealt to the two halves in turn, and repeated if there are too few.
        dealt = torch.arange(particles, device=found.device).view(-1, 2).mT.flatten() % found
        self.state, self.stage, self.sweep = take(_valid_first(state, particles), dealt), 0, 0
        self.warmer = torch.cat([self.state.z] * _REMEMBERED_STAGES, 1)

    @property
    def finished(self) -> bool:
        """It may give up with β below 1."""
        return not self.sweep and (bool((self.moves.beta == 1).all()) or self.stage == _MOST_STAGES)

    def advance(self) -> None:
        """One sweep of moves. β rises once the particles have forgotten where they were, or no longer forget."""
        if not self.sweep:
            self.cool(self._next_beta())
            self.origin, self.memory, self.stage = self.state, 1.0, self.stage + 1
        self.state, self.sweep = self.moves.jump(self.state), self.sweep + 1
        # The rougher the mixture, the more kinds of move are worth their cost.
        acceptance = self.moves.low_acceptance
        if acceptance < 0.65:
            self.state = self.moves.walk(self.state)[0]
        if acceptance < 0.5 and not self.moves.uses_gradients:
            self.state = self.moves.hop(self.state)
        before, self.memory = self.memory, _memory(self.origin, self.state)
        if self.memory < 0.6 or (self.sweep > 2 and before - self.memory < 0.02) or self.sweep == _MOST_SWEEPS:
            self.sweep = 0

    def _halves(self, values: Tensor) -> Tensor:
        return values.reshape(2 * len(values), -1, *values.shape[2:])

    def _next_beta(self) -> Tensor:
        values = self.state.log_likelihood.double()
        finite, beta = values.isfinite().sum(1, keepdim=True), self.moves.beta.double()

        def is_gentle(log_step: Tensor) -> Tensor:
            weights = (log_step.exp() * values).softmax(1)
            return 1 / weights.square().sum(1, keepdim=True) >= _KEPT * finite

        whole = (1 - beta).clamp(min=1e-300).log()
        low, high = torch.where(beta > 0, torch.minimum(beta.log() - 8, whole), -700.0), whole
        for _ in range(16):
            middle = (low + high) / 2
            gentle = is_gentle(middle)
            low, high = torch.where(gentle, middle, low), torch.where(gentle, high, middle)
        return torch.where(is_gentle(whole), 1.0, beta + low.exp()).to(self.moves.beta)

    def cool(self, beta: Tensor) -> None:
        """Raises β, fits the mixtures to the reweighted particles, and resamples each half."""
        moves, z = self.moves, self._halves(self.state.z)
        latest = torch.cat([self.warmer[:, self.state.z.shape[1] :], self.state.z], 1)
        self.warmer = torch.where(moves.beta[..., None] < 1, latest, self.warmer)
        log_weights = ((beta - moves.beta) * self.state.log_likelihood).nan_to_num(-torch.inf, neginf=-torch.inf)
        weights = self._halves(log_weights).softmax(1)
        size = 1 / weights.square().sum(1, keepdim=True)
        count = min(components(float(size.median()), z.shape[-1]), 16)
        fitted = Mixture.fit(z, weights * size, count, moves.generator, iterations=4)
        moves.beta = beta
        moves.set_mixture(Mixture(*map(partners, fitted)))
        n, cumulative = z.shape[1], weights.cumsum(1)
        marks = (torch.arange(1, n + 1, device=z.device) - uniform(size, moves.generator)) / n
        chosen = torch.searchsorted(cumulative, marks * cumulative[:, -1:]).clamp(max=n - 1)
        chosen[1::2] += n
        self.state = take(self.state, chosen.reshape(len(beta), -1))


def _valid_first(state: State, count: int) -> State:
    return take(state, (~state.log_density().isfinite()).byte().argsort(dim=1, stable=True)[:, :count])


def _memory(before: State, after: State) -> float:
    """The largest correlation over the coordinates and the likelihood's rank, in all but the slowest tenth of fits."""
    a, b = (torch.cat([s.z, s.log_likelihood.argsort(1).argsort(1)[..., None]], -1) for s in (before, after))
    correlation = torch.cosine_similarity(a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True), dim=1, eps=1e-30)
    return float(correlation.nan_to_num(1).amax(1).quantile(0.9))
