"""How much work the default sampler takes on, given the evaluations that it may spend."""

import time
from datetime import timedelta

import numpy as np

from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.sizing import free_rows
from torchcal.inference.tempered import explorers
from torchcal.inference.tempered.chains import Chains
from torchcal.inference.tempered.outskirts import MOVES_PER_SWEEP, Survey
from torchcal.inference.tempered.phases import History
from torchcal.inference.tempered.schedule import SCHEDULE, Schedule


def default_budget(ess: float, differentiable: bool) -> float:
    per_sample = SCHEDULE.budget_with_gradients if differentiable else SCHEDULE.budget_without_gradients
    return max(ess, SCHEDULE.least_budgeted_ess) * per_sample


class Budget:
    """`fits` has an entry for each population. Only a lone fit has a limit."""

    def __init__(self, fits: FitBatch, ess: float, schedule: Schedule) -> None:
        self.fits = fits
        self.target = fits.first
        self.ndim = len(fits.free)
        self.ess = ess
        self.schedule = schedule

    def first_particles(self) -> int:
        """In each population, which is two halves."""
        schedule = self.schedule
        ess_per_particle = schedule.ess_per_particle if self.fits.differentiable else schedule.ess_per_costly_particle
        wanted = max(self.ess / ess_per_particle, schedule.particles_per_dimension * self.ndim)
        constant, per_dimension = schedule.evaluations_per_particle
        affordable = self.target.budget / 4 / (constant + per_dimension * self.ndim)  # two populations, of two halves
        free = min(free_rows(self.target.subject) / (2 * self.fits.count), schedule.most_free_particles)
        wanted = max(np.clip(wanted, *schedule.usual_particles), free)
        return 2 * int(np.clip(affordable, schedule.fewest_particles, wanted))

    def affords_sweep(self, history: History, reserve: float) -> bool:
        """Whether a jump and a walk of both populations would leave that share of the budget."""
        return self.target.evaluations + 4 * history.particles <= (1 - reserve) * self.target.budget

    def surveyors(self) -> int:
        """In each population."""
        schedule = self.schedule
        affordable = schedule.share_for_surveying * self.target.remaining / self._cost_of_a_short_survey(1)
        constant, per_entry = schedule.surveyors
        return int(np.clip(min(constant + per_entry * self.ndim**2, affordable), *schedule.surveyor_limits))

    def _cost_of_a_short_survey(self, surveyors: int) -> int:
        """For both populations. The first sweep is about twice as long as the others."""
        return 2 * surveyors * MOVES_PER_SWEEP * (self.schedule.short_survey + 1)

    def affords_survey(self) -> bool:
        """With as much again left for the chains."""
        return 2 * self._cost_of_a_short_survey(self.surveyors()) <= self.target.remaining

    def affords_surveying(self, survey: Survey, sweeps: int) -> bool:
        reserve = self.schedule.reserve_after_annealing
        return self.target.evaluations + (sweeps + 1) * survey.cost <= (1 - reserve) * self.target.budget

    def affords_explorers(self) -> bool:
        return (
            self.fits.differentiable and self.schedule.share_for_surveying * self.target.remaining >= 2 * explorers.COST
        )

    def affords_round(self) -> bool:
        return self.target.remaining > self.schedule.cost_of_a_round * self.target.evaluations

    def affords_refit(self) -> bool:
        cost = self.schedule.cost_of_a_refit * self.target.evaluations
        return self.target.remaining > max(cost, self.schedule.refit_evaluations_per_ess * self.ess)

    def is_spent(self, chains: Chains) -> bool:
        return self.target.remaining < chains.cost

    def forecast(self) -> str:
        """How long a fit without gradients will take, from the time of one evaluation."""
        start = time.perf_counter()
        self.target(self.fits.like.new_zeros(1, self.ndim), gradient=False)
        seconds = time.perf_counter() - start
        constant, per_dimension = self.schedule.forecast_per_particle
        before_chains = 2 * self.first_particles() * (constant + per_dimension * self.ndim)
        before_chains += self._cost_of_a_short_survey(self.surveyors())
        calls = int(min(before_chains + self.ess * (2 + self.ndim), self.target.budget))
        return (
            f"Sampling without gradients. Expect about {float(f'{calls:.2g}'):,.0f} evaluations, and at most "
            f"{self.target.budget:,.0f}. One took {seconds:.2g} s, so one at a time they would take about "
            f"{timedelta(seconds=round(calls * seconds))}. max_evaluations= sets the limit; a lower ess= needs fewer."
        )
