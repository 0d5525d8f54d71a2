"""Carries particles from the prior (β = 0) to the posterior (β = 1), by sequential Monte Carlo.

Each population has two halves. Each half proposes from the mixture fitted to the other, since a mixture fitted to
the particles that it moves would bias them.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal.devices import precise
from torchcal.inference.hamiltonian.transition import uniform
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import seed_from
from torchcal.inference.tempered.mixture import Mixture, affordable_components
from torchcal.inference.tempered.moves import Moves, Populations, extended, swapped_in_pairs, take
from torchcal.inference.tempered.phases import Annealing, History

_MOST_REPLACEMENTS = 30  # rounds of new draws for the invalid ones
_KEPT = 0.75  # the share of the effective sample that a step in β keeps
_BISECTIONS = 16  # of that step's logarithm
_SMALLEST_LOG_STEP = -8.0  # relative to log β, so that β cannot stall
_SMALLEST_LOG_BETA = -700.0  # near the end of float64
_MOST_STAGES = 300
_REMEMBERED_STAGES = 4
_SWEEPS_TO_COME = 2  # for each stage so far: a guess that the rest takes about as long again

# A stage's mixture is used briefly, so it is kept simple and fitted roughly.
_MOST_COMPONENTS = 16
_FIT_ITERATIONS = 4

# The rougher the mixture, the more kinds of move are worth their cost.
_ACCEPTANCE_FOR_WALKS = 0.65
_ACCEPTANCE_FOR_HOPS = 0.5

# A stage ends when the particles' correlation with where they were is this low, or has stopped falling.
_FORGOTTEN = 0.6
_LEAST_FORGETTING = 0.02
_FEWEST_SWEEPS_TO_STALL = 3
_MOST_SWEEPS = 12


def start(moves: Moves, history: History, spare: float) -> Annealing:
    """Draws particles where the density is not zero. Replacing the others may take `spare` rows a population."""
    fits = moves.fits
    count = history.particles
    rng = np.random.default_rng(seed_from(moves.generator))
    drawn = first = fits(fits.draw(count, rng), gradient=False)
    for _ in range(int(min(spare / count, _MOST_REPLACEMENTS))):
        if (drawn.log_density().isfinite().sum(1) >= count / 2).all():
            break
        drawn = _valid_first(extended(drawn, fits(fits.draw(count, rng), gradient=False)), count)

    valid = drawn.log_density().isfinite().sum(1, keepdim=True)
    if not valid.all():
        raise fits.first.nowhere_finite(fits.first.evaluations // fits.count)
    if fits.follows_one_prior:
        fits.first.survey(first.z.flatten(0, 1), first.log_density().isfinite().flatten())

    # Valid particles are dealt to the two halves in turn, and repeated if there are too few.
    dealt = torch.arange(count, device=valid.device).view(-1, 2).mT.flatten() % valid
    particles = take(_valid_first(drawn, count), dealt)
    z_below_one = torch.cat([particles.z] * _REMEMBERED_STAGES, 1)
    return Annealing(history, Populations.at_prior(particles), z_below_one, origin=particles)


def is_over(phase: Annealing) -> bool:
    """It may give up with β below 1."""
    return not phase.sweep and (bool((phase.populations.beta == 1).all()) or phase.stage == _MOST_STAGES)


def swept(moves: Moves, phase: Annealing) -> Annealing:
    """After one more sweep of moves, which begins a new stage if the last one is over."""
    if not phase.sweep:
        phase = cooled(moves, phase, _next_beta(phase.populations))
        phase = replace(phase, origin=phase.populations.particles, memory=1.0, stage=phase.stage + 1)

    sweeps = _SWEEPS_TO_COME * phase.stage
    moves.expect(phase.populations, jumps=sweeps, walks=sweeps)
    populations = moves.jump(phase.populations)
    acceptance = populations.low_acceptance
    if acceptance < _ACCEPTANCE_FOR_WALKS:
        populations, _ = moves.walk(populations)
    if acceptance < _ACCEPTANCE_FOR_HOPS and not moves.uses_gradients(populations):
        populations = moves.hop(populations)

    sweep = phase.sweep + 1
    memory = _memory(phase.origin, populations.particles)
    has_stalled = sweep >= _FEWEST_SWEEPS_TO_STALL and phase.memory - memory < _LEAST_FORGETTING
    stage_is_over = memory < _FORGOTTEN or has_stalled or sweep == _MOST_SWEEPS
    return replace(phase, populations=populations, memory=memory, sweep=0 if stage_is_over else sweep)


def cooled(moves: Moves, phase: Annealing, beta: Tensor) -> Annealing:
    """Raises β, fits the mixtures to the reweighted particles, and resamples each half."""
    before = phase.populations
    particles = before.particles
    latest = torch.cat([phase.z_below_one[:, particles.z.shape[1] :], particles.z], 1)
    z_below_one = torch.where(before.beta[..., None] < 1, latest, phase.z_below_one)

    z = _halves(particles.z)
    log_weights = ((beta - before.beta) * particles.log_likelihood).nan_to_num(-torch.inf, neginf=-torch.inf)
    weights = _halves(log_weights).softmax(1)
    effective = 1 / weights.square().sum(1, keepdim=True)
    components = min(affordable_components(float(effective.median()), z.shape[-1]), _MOST_COMPONENTS)
    fitted = Mixture.fit(z, weights * effective, components, moves.generator, _FIT_ITERATIONS)

    # Systematic resampling: evenly spaced marks on the cumulative weights, with one random shift.
    count = z.shape[1]
    cumulative = weights.cumsum(1)
    marks = (torch.arange(1, count + 1, device=z.device) - uniform(effective, moves.generator)) / count
    chosen = torch.searchsorted(cumulative, marks * cumulative[:, -1:]).clamp(max=count - 1)
    chosen[1::2] += count  # a second half's rows follow the first's
    after = replace(before, particles=take(particles, chosen.reshape(len(beta), -1)), beta=beta)
    return replace(phase, populations=after.guided_by(Mixture(*map(swapped_in_pairs, fitted))), z_below_one=z_below_one)


def _halves(values: Tensor) -> Tensor:
    return values.reshape(2 * len(values), -1, *values.shape[2:])


def _next_beta(populations: Populations) -> Tensor:
    """For each population, the largest β whose weights keep enough of the effective sample."""
    log_likelihood = precise(populations.particles.log_likelihood)
    valid = log_likelihood.isfinite().sum(1, keepdim=True)
    beta = precise(populations.beta)

    def is_gentle(log_step: Tensor) -> Tensor:
        weights = (log_step.exp() * log_likelihood).softmax(1)
        return 1 / weights.square().sum(1, keepdim=True) >= _KEPT * valid

    whole_way = (1 - beta).clamp(min=1e-300).log()
    low = torch.where(beta > 0, torch.minimum(beta.log() + _SMALLEST_LOG_STEP, whole_way), _SMALLEST_LOG_BETA)
    high = whole_way
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        gentle = is_gentle(middle)
        low = torch.where(gentle, middle, low)
        high = torch.where(gentle, high, middle)
    return torch.where(is_gentle(whole_way), 1.0, beta + low.exp()).to(populations.beta)


def _valid_first(particles: State, count: int) -> State:
    return take(particles, (~particles.log_density().isfinite()).byte().argsort(dim=1, stable=True)[:, :count])


def _memory(before: State, after: State) -> float:
    """The largest correlation over the coordinates and the likelihood's rank, in all but the slowest tenth of fits."""
    a, b = (torch.cat([s.z, s.log_likelihood.argsort(1).argsort(1)[..., None]], -1) for s in (before, after))
    correlation = torch.cosine_similarity(a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True), dim=1, eps=1e-30)
    return float(correlation.nan_to_num(1).amax(1).quantile(0.9))
