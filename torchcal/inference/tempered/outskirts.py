"""Measures the mass that a mixture's chains would miss, and fits components to cover it.

A mixture ends where its particles end. Past there, along a curved ridge or in the mouth of a funnel, the ratio
w = posterior / mixture rises so steeply that no chain ever goes, and nothing in the draws shows it. The *outskirts*
are where w is above a level. Surveyors are drawn to them by following

    posterior × min(1, w / level)²,

and importance sampling from a second mixture, fitted to the surveyors, gives the posterior's mass there. That is too
low while they are still spreading out, so any mass at all is a reason to go on.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.devices import precise
from torchcal.inference.hamiltonian.transition import uniform
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.state import State
from torchcal.inference.tempered.chains import bridge
from torchcal.inference.tempered.gaps import Gaps
from torchcal.inference.tempered.mixture import Mixture, affordable_components
from torchcal.inference.tempered.moves import Guidance, Moves, Populations, adapted, proposals, take
from torchcal.inference.tempered.schedule import FEW_DIMENSIONS

_LEVEL = 100  # over the particles' median w. Chains of the usual length seldom go farther
_PULL = 2  # the power of w, at which outskirts with a ten-thousandth of the mass rival the bulk
_STARTING_SHARE = 0.02  # of the particles, by each of two measures
_PLACES_PER_NEWCOMER = 2  # so that half of the surveyors stay where they are
_LOWER_MODE = 5.0  # in log density, below the lowest particle. One that is lower still has next to no mass

_WALKS = 4  # in a sweep, before its jump
MOVES_PER_SWEEP = _WALKS + 1
_FIRST_STRIDE = 0.3  # in widths of a component
_WALK_ACCEPTANCE = 0.3

# The surveyors' mixture serves for one sweep, so it is fitted roughly. A cover serves the chains.
_ROUGH_FIT = (16, 3)  # the most components, and the iterations
_COVERING_FIT = (24, 8)
_WIDENING = 1.5  # so that jumps reach beyond the surveyors
_COVER_THINNING = 3  # moves, of which one is accepted

_LARGEST_WEIGHT = 0.01  # the most mass that one lucky proposal may claim
# In many dimensions, proposals can miss outskirts that the surveyors crowd into. So the crowd counts too.
_MASS_IF_ALL_STAY = 0.02  # rather less than funnels and ridges with exact answers have


class Outskirts(NamedTuple):
    """What a survey found."""

    mass: Tensor  # for each fit
    column: Tensor  # of θ, for each fit: that in which the surveyors went farthest


@dataclass(frozen=True)
class Survey:
    """Surveyors between two sweeps. Its tensors have a leading dimension over the populations."""

    surveyors: State
    log_ratio: Tensor  # log w at each of them
    level: Tensor  # of log w
    log_z: Tensor
    mixture: Mixture  # the surveyors' own
    stride: Tensor
    trail: tuple[Tensor, ...] = ()  # their z after each move
    masses: tuple[Tensor, ...] = ()  # from each sweep, an estimate for each fit
    covers: int = 0  # that the chains' mixture has gained so far

    @classmethod
    def begun(cls, moves: Moves, populations: Populations, count: int) -> "Survey":
        particles = populations.particles
        guidance = populations.guidance
        log_ratio = guidance.log_ratio(particles)
        proposed = proposals(moves.fits, guidance.mixture, moves.noise_for_draws(guidance.mixture, count))
        log_z, _ = bridge(precise(log_ratio[:, None]), precise(guidance.log_ratio(proposed)[:, None]))

        rows = _foremost(particles.z, log_ratio, count)
        level = _level(populations)
        return cls(
            take(particles, rows),
            log_ratio.gather(1, rows),
            level,
            log_z[:, None].to(level),
            guidance.mixture,
            stride=torch.full_like(level, _FIRST_STRIDE),
        )

    def again(self, covered: Populations) -> "Survey":
        """Of a mixture that has gained a cover. The foremost surveyors go on, since the others would drift back."""
        log_ratio = covered.guidance.log_ratio(self.surveyors)
        rows = _foremost(self.surveyors.z, log_ratio, log_ratio.shape[1])
        return replace(
            self,
            surveyors=take(self.surveyors, rows),
            log_ratio=log_ratio.gather(1, rows),
            level=_level(covered),
            trail=(),
            masses=(),
            covers=self.covers + 1,
        )

    def joined_by(self, explorers: State, populations: Populations) -> "Survey":
        """Those that have reached the outskirts, at a density like the particles', take some surveyors' places."""
        count = self.log_ratio.shape[1]
        places = torch.arange(count, device=self.log_ratio.device)
        newcomers = take(explorers, (places // _PLACES_PER_NEWCOMER % explorers.z.shape[1]).expand_as(self.log_ratio))
        log_ratio = populations.guidance.log_ratio(newcomers)
        lowest = populations.particles.log_density().amin(1, keepdim=True) - _LOWER_MODE
        joins = (places % _PLACES_PER_NEWCOMER == 0) & (log_ratio > self.level) & (newcomers.log_density() > lowest)
        surveyors = newcomers.where(joins, self.surveyors)
        return replace(self, surveyors=surveyors, log_ratio=torch.where(joins, log_ratio, self.log_ratio))

    @property
    def mass(self) -> Tensor:
        masses = torch.stack(self.masses)
        if self.covers or self._has_many_dimensions:
            return masses.amax(0)  # the weights are so uneven that a lucky sweep is nearest the truth
        return masses[len(masses) // 2 :].mean(0)

    @property
    def _has_many_dimensions(self) -> bool:
        return self.surveyors.z.shape[2] > FEW_DIMENSIONS

    @property
    def cost(self) -> int:
        """The evaluations of one sweep."""
        return MOVES_PER_SWEEP * self.log_ratio.numel()

    def swept(self, moves: Moves, populations: Populations) -> "Survey":
        """After some walks, a new fit of the surveyors' mixture, and a jump."""
        guidance = populations.guidance
        survey = self._hopped(moves, populations)
        for _ in range(_WALKS if self.masses else 2 * _WALKS):  # at first they are copies of a few points
            survey = survey._walked(moves, guidance)
        mixture = _fitted(survey.trail[-MOVES_PER_SWEEP:], *_ROUGH_FIT, moves.generator)
        return replace(survey, mixture=mixture)._jumped(moves, guidance)

    def cover(self, generator: torch.Generator) -> Mixture:
        """Components for the outskirts, and for the way there."""
        return _fitted(self.trail[::_COVER_THINNING], *_COVERING_FIT, generator)

    def outskirts(self, fits: FitBatch, particles: State) -> Outskirts:
        bulk = fits.theta(particles.z)
        distance = (fits.theta(self.surveyors.z) - bulk.mean(1, keepdim=True)) / bulk.std(1, keepdim=True)
        return Outskirts(self.mass, _by_fit(distance.abs().mean(1)).nan_to_num(0).argmax(1))

    def _hopped(self, moves: Moves, populations: Populations) -> "Survey":
        """Across a gap between the particles. If several unknowns each have two modes, this finds rare pairings."""
        gaps = Gaps.of(populations.particles.z)
        if gaps.is_wide.sum(1).max() < 2:
            return self
        steps = gaps.steps(self.log_ratio.shape[1], moves.generator)
        proposal = moves.fits(self.surveyors.z + steps, gradient=False)
        survey, _ = self._moved(moves, proposal, populations.guidance.log_ratio(proposal), log_way_back=0.0)
        return survey

    def _walked(self, moves: Moves, guidance: Guidance) -> "Survey":
        """A plain random walk, since the chains' own is drawn back to the middle of its component."""
        strides = 2 * self.stride * uniform(self.log_ratio, moves.generator)
        noise = self.mixture.noise_for_draws(strides.shape[1], moves.generator)
        proposal = moves.fits(self.mixture.around(self.surveyors.z, strides, noise), gradient=False)
        survey, acceptance = self._moved(moves, proposal, guidance.log_ratio(proposal), log_way_back=0.0)
        return replace(survey, stride=adapted(self.stride, acceptance, _WALK_ACCEPTANCE))

    def _jumped(self, moves: Moves, guidance: Guidance) -> "Survey":
        """To draws from their mixture, which also measure the mass."""
        count = self.log_ratio.shape[1]
        proposal = proposals(moves.fits, self.mixture, moves.noise_for_draws(self.mixture, count))
        log_ratio = guidance.log_ratio(proposal)
        log_proposal = self.mixture.log_prob(proposal.z)
        weights = (proposal.log_density() - log_proposal - self.log_z).exp() / count
        mass = torch.where(log_ratio > self.level, weights.clamp(max=_LARGEST_WEIGHT), 0).sum(1)
        survey, _ = self._moved(moves, proposal, log_ratio, self.mixture.log_prob(self.surveyors.z) - log_proposal)
        if self._has_many_dimensions:
            mass = mass.maximum(_MASS_IF_ALL_STAY * (survey.log_ratio > self.level).to(mass).mean(1))
        return replace(survey, masses=(*self.masses, _by_fit(mass)))

    def _moved(
        self, moves: Moves, proposal: State, log_ratio: Tensor, log_way_back: Tensor | float
    ) -> tuple["Survey", Tensor]:
        """By Metropolis's rule. Also gives each population's acceptance."""
        gain = self._attraction(proposal, log_ratio) - self._attraction(self.surveyors, self.log_ratio)
        accepted = uniform(gain, moves.generator).log() < gain + log_way_back
        surveyors = proposal.where(accepted, self.surveyors)
        log_ratio = torch.where(accepted, log_ratio, self.log_ratio)
        survey = replace(self, surveyors=surveyors, log_ratio=log_ratio, trail=(*self.trail, surveyors.z))
        return survey, accepted.to(gain).mean(1, keepdim=True)

    def _attraction(self, points: State, log_ratio: Tensor) -> Tensor:
        return points.log_density() + _PULL * (log_ratio - self.level).clamp(max=0)


def _foremost(z: Tensor, log_ratio: Tensor, count: int) -> Tensor:
    """Rows to start from: half of them where w is highest, and half at the outermost points in each column."""
    ranks = z.argsort(1).argsort(1)
    depth = torch.minimum(ranks, ranks.shape[1] - 1 - ranks).amin(2)
    places = torch.arange(count // 2, device=z.device) % math.ceil(_STARTING_SHARE * z.shape[1])
    return torch.cat([measure.argsort(dim=1, stable=True)[:, places] for measure in (-log_ratio, depth)], 1)


def _level(populations: Populations) -> Tensor:
    return populations.guidance.log_ratio(populations.particles).quantile(0.5, 1, keepdim=True) + math.log(_LEVEL)


def _by_fit(values: Tensor) -> Tensor:
    """The mean over each fit's two populations."""
    return values.unflatten(0, (-1, 2)).mean(1)


def _fitted(trail: tuple[Tensor, ...], most: int, iterations: int, generator: torch.Generator) -> Mixture:
    z = torch.cat(trail, 1)
    components = min(affordable_components(z.shape[1], z.shape[2]), most)
    mixture = Mixture.fit(z, torch.ones_like(z[..., 0]), components, generator, iterations)
    return mixture._replace(root=_WIDENING * mixture.root)
