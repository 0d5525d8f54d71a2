"""The default sampler: annealing finds the mass, and Markov chains guided by a mixture fitted to it measure it.

1. `Starting`: particles are drawn from the prior.
2. `Annealing`: they follow prior × likelihood^β as β rises from 0 to 1, and so find the modes.
3. `Refining`: a mixture of t distributions is fitted to them, until it is a good likeness of the posterior.
4. `Surveying`: the mass beyond that mixture's reach is measured, and covered by more components: see `outskirts`.
5. `Sampling`: chains propose from that mixture, which is now fixed. Their draws are the result, and give log Z.

Each fit is done twice, by two independent populations of particles, and is trusted only if they agree. If they do not,
or the chains are slow, the sampler goes back: see `Tempered._after_review`. That is the only place where one population
may learn from the other. While annealing, each population is in turn two halves, each moved under a mixture that was
fitted to the other, so that no particle's proposal depends on its own place.

Several fits can run as one batch, which goes through the phases together, at the pace of its worst fit. With a given
start, a broad distribution about it stands for the prior: see `from_start`.

The states are in `phases`, the moves in `moves`, and the thresholds in `schedule`.
"""

import math
import sys
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.inference.convergence import LOG_Z_ERROR, Run
from torchcal.inference.request import Request
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.recentring import carried_over, recentred
from torchcal.inference.targets.sizing import filling_chains, free_rows, leaders, shortest_chain
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered import annealing, explorers, version1
from torchcal.inference.tempered.budget import Budget
from torchcal.inference.tempered.chains import Chains
from torchcal.inference.tempered.from_start import BatchFromStart
from torchcal.inference.tempered.gaps import Gaps
from torchcal.inference.tempered.mixture import Mixture, affordable_components
from torchcal.inference.tempered.moves import Moves, Populations, swapped_in_pairs
from torchcal.inference.tempered.outskirts import Outskirts, Survey
from torchcal.inference.tempered.phases import (
    KINDS,
    Annealing,
    Finished,
    History,
    Phase,
    Refining,
    Round,
    Sampling,
    Snapshot,
    Starting,
    Surveying,
)
from torchcal.inference.tempered.review import Review, reviewed
from torchcal.inference.tempered.schedule import SCHEDULE, Schedule
from torchcal.inference.tempered.scouts import scouted
from torchcal.parameters.centring import Centring
from torchcal.seeds import torch_generator


def run(target: Target, request: Request) -> Run:
    """One fit, from the prior or from the target's given start."""
    if target.init is None and not target.subject.can_draw:
        raise InputError(
            "A joint prior cannot be drawn from. Give a start as init=, or give the prior a prior_transform(u) method."
        )
    (result,) = run_all(FitBatch([target]) if target.init is None else BatchFromStart([target]), request)
    return result


def run_all(fits: FitBatch, request: Request) -> tuple[Run, ...]:
    """Steps from phase to phase until the fits are finished, and offers each state to the checkpoint."""
    schedule = replace(SCHEDULE, hands_over=request.can_hand_over)
    sampler = Tempered(fits, request.ess, request.chains, request.seed, schedule)
    if (snapshot := request.checkpoint.restore(KINDS, version1.upgraded)) is not None:
        phase = sampler.resume(snapshot, request.checkpoint.has_more_budget)
    else:
        if not fits.differentiable and fits.count == 1:
            forecast = sampler.budget.forecast()  # it costs an evaluation, which must not depend on what is shown
            if sampler.target.subject.has_slow_calls and not request.bar.disable:
                print(forecast, file=sys.stderr, flush=True)
        phase = sampler.begin(request.known)
    while not isinstance(phase := sampler.step(phase), Finished):
        request.checkpoint.offer(sampler.snapshot(phase))
        request.exhausted()  # when the time is up this ends the budget, to which every phase attends
        _show(phase, request.bar)
    return phase.runs


class Tempered:
    """The step from each phase to the next.

    It keeps no state but its random generator. The count of evaluations, by which it plans, is the target's.
    """

    def __init__(self, fits: FitBatch, ess: float, chains: int | None, seed: int, schedule: Schedule) -> None:
        self.fits = fits.repeated(2)  # an entry for each population
        self.target = fits.first
        self.ndim = len(fits.free)
        self.ess = ess
        self.asked_chains = chains
        self.schedule = schedule
        self.budget = Budget(self.fits, ess, schedule)
        self.generator = torch_generator(seed, fits.like.device)
        self.moves = Moves(self.fits, self.generator)

    def begin(self, known: Tensor | None = None) -> Phase:
        if isinstance(self.fits, BatchFromStart):
            self.fits.place_reference()
        lessons = () if known is None else (known.expand(self.fits.count, -1, -1),)
        return Starting(History(self.budget.first_particles(), lessons=lessons, follows_others=known is not None))

    def snapshot(self, phase: Phase) -> Snapshot:
        reference = self.fits.reference if isinstance(self.fits, BatchFromStart) else None
        return Snapshot(phase, self.generator.get_state(), reference)

    def resume(self, snapshot: Snapshot, has_more_budget: bool) -> Phase:
        self.generator.set_state(snapshot.random.cpu())
        if isinstance(self.fits, BatchFromStart) and snapshot.reference is not None:
            self.fits.reference = snapshot.reference
        phase = snapshot.phase
        if has_more_budget and not isinstance(phase, Finished) and self._was_starved(phase):
            return Starting(replace(phase.history, particles=self.budget.first_particles(), rounds=0, log_z_gap=None))
        if isinstance(phase, Sampling):  # more draws may be wanted than before
            ideal_length = max(phase.ideal_length, self.ess / (2 * phase.chains.populations.particles.z.shape[1]))
            can_do_better = has_more_budget or ideal_length > phase.ideal_length
            if can_do_better and phase.outskirts and self._exceeds(phase.outskirts.mass, self.schedule.tolerated_mass):
                return self._started_survey(phase)
            return replace(phase, ideal_length=ideal_length, goal=max(phase.goal, math.ceil(ideal_length)))
        return phase

    def _was_starved(self, phase: Starting | Annealing | Refining | Surveying | Sampling) -> bool:
        """Whether a smaller budget left too few particles, or too little annealing, to build on."""
        if isinstance(phase, Refining | Surveying | Sampling) and (phase.round.beta_reached < 1).any():
            return True
        enough = min(self.budget.first_particles(), 2 * self.schedule.usual_particles[0])
        return phase.history.particles < enough

    def step(self, phase: Phase) -> Phase:
        """A short piece of work, after which the run is in the same phase or in another."""
        match phase:
            case Starting():
                return self._start(phase)
            case Annealing():
                return self._anneal(phase)
            case Refining():
                return self._refine(phase)
            case Surveying():
                return self._survey(phase)
            case Sampling():
                return self._sample(phase)
        return phase

    def _start(self, phase: Starting) -> Annealing:
        history = replace(phase.history, rounds=phase.history.rounds + 1)
        if (centring := self.target.ledger.centring) is not None:  # the prior is simplest non-centred
            self.target.recentre(self.target.non_centred)
            history = self._carried_over(history, centring)
        schedule = self.schedule
        started = annealing.start(self.moves, history, schedule.share_for_replacing * self.target.remaining)
        # Heavy rows go in chunks of one size in every phase, so the whole round may repay a rung that no phase would.
        constant, per_dimension = schedule.evaluations_per_particle
        for_chains = schedule.evaluations_per_ess * self.ess / (2 * history.particles)
        self.moves.expect(started.populations, jumps=constant + per_dimension * self.ndim + for_chains, walks=0)
        return started

    def _anneal(self, phase: Annealing) -> Annealing | Refining:
        """One sweep of moves or, once β is 1 or the budget is low, the handover to refining."""
        schedule = self.schedule
        if not annealing.is_over(phase) and self.budget.affords_sweep(phase.history, schedule.reserve_after_annealing):
            return annealing.swept(self.moves, phase)

        beta = phase.populations.beta
        beta_reached = as_numpy(beta).reshape(-1, 2).min(1)
        if (beta_reached < 1).any():  # the rest of the way is one step, which the verdict will report
            phase = annealing.cooled(self.moves, phase, torch.ones_like(beta))
        elif self._can_recentre(phase.history):
            phase = self._recentred(phase)
        this_round = Round(beta_reached, broad_mixture=self._mixture_of(phase.z_below_one))

        populations = phase.populations
        if len(self.fits.hierarchical) and self.budget.affords_sweep(phase.history, schedule.reserve_after_refining):
            populations, moved = self.moves.redraw(populations, schedule.redraws_per_sweep)  # a trial of that move
            populations = replace(populations, redraws=bool(moved.float().mean() > schedule.useful_redraws))
        return _refining(phase.history, this_round, populations)

    def _can_recentre(self, history: History) -> bool:
        """Fits that share a target share its coordinates, so only a lone one may change them."""
        has_hierarchy = self.target.subject.centrable.any() and self.fits.differentiable
        is_alone = self.fits.count == 2 and self.fits.fixed is None and bool((self.fits.weights == 1).all())
        return bool(
            has_hierarchy and is_alone and self.budget.affords_sweep(history, self.schedule.reserve_after_annealing)
        )

    def _recentred(self, phase: Annealing) -> Annealing:
        """Where the data pin effects down, their non-centred form is a thin curved ridge, whose end a mixture lacks."""
        target = self.target
        before = target.centring
        z = phase.populations.particles.z
        rows = z.flatten(0, 1)
        moved = recentred(target, target(rows), len(rows), stiff=True)
        particles = self.fits(moved.z.view_as(z), gradient=False)
        return replace(
            phase,
            history=self._carried_over(phase.history, before),
            populations=replace(phase.populations, particles=particles),
            z_below_one=carried_over(target, phase.z_below_one, before),
        )

    def _carried_over(self, history: History, before: Centring) -> History:
        return replace(history, lessons=tuple(carried_over(self.target, z, before) for z in history.lessons))

    def _refine(self, phase: Refining) -> Refining | Surveying | Sampling:
        """Fits the mixture to where the particles have been, and moves them under it, for as long as that pays."""
        schedule = self.schedule
        z = torch.cat([*phase.history.lessons, *phase.visited[-schedule.remembered_sweeps :]], 1)
        mixture = self._mixture_of(z, by_gaps=phase.history.follows_others)
        populations = phase.populations.guided_by(mixture.blended(phase.round.broad_mixture, schedule.broad_share))
        visited = phase.visited
        self.moves.expect(populations, jumps=schedule.sweeps_per_fit, walks=schedule.sweeps_per_fit)
        for _ in range(schedule.sweeps_per_fit):
            if self.budget.affords_sweep(phase.history, schedule.reserve_after_refining):
                populations = self._swept(populations)
                visited = (*visited, populations.particles.z)

        after = replace(phase, populations=populations, visited=visited, acceptance=populations.low_acceptance)
        can_go_on = self.budget.affords_sweep(phase.history, schedule.reserve_after_refining)
        if can_go_on and (self._may_improve(after, phase.acceptance) or self._is_drifting(visited)):
            return after
        return self._started_survey(after)

    def _swept(self, populations: Populations) -> Populations:
        populations, _ = self.moves.walk(self.moves.jump(populations))
        if populations.redraws:
            populations, _ = self.moves.redraw(populations, self.schedule.redraws_per_sweep)
        return populations

    def _may_improve(self, phase: Refining, earlier_acceptance: float | None) -> bool:
        """Whether another fit of the mixture is likely to repay its cost."""
        schedule = self.schedule
        acceptance = phase.populations.low_acceptance
        sweeps = len(phase.visited) - 1
        if acceptance > schedule.good_acceptance or sweeps >= schedule.most_sweeps:
            return False
        if earlier_acceptance is None or sweeps < schedule.remembered_sweeps:
            return True
        return acceptance >= earlier_acceptance + schedule.least_gain

    def _is_drifting(self, visited: tuple[Tensor, ...]) -> bool:
        """Annealing lags behind the mass in a funnel, so the particles may still be on their way down its neck."""
        schedule = self.schedule
        sweeps = len(visited) - 1
        drift = _drift(visited[max(0, sweeps - schedule.drift_sweeps)], visited[-1])
        return drift > schedule.significant_drift and sweeps < schedule.most_sweeps_while_drifting

    def _started_survey(self, phase: Refining | Sampling) -> Surveying | Sampling:
        """Trajectories go to the outskirts by themselves, and chains with no budget fail their verdict anyway."""
        populations = phase.populations
        if self.moves.uses_gradients(populations) or not self.budget.affords_survey():
            return self._started_chains(phase, None)
        survey = Survey.begun(self.moves, populations, self.budget.surveyors())
        surveying = Surveying(phase.history, phase.round, populations, survey)
        return self._with_explorers(surveying) if phase.round.catch_ups else surveying

    def _with_explorers(self, phase: Surveying) -> Surveying:
        """For particles that are known to have lagged."""
        found = explorers.explored(self.moves, phase.populations.particles) if self.budget.affords_explorers() else None
        return phase if found is None else replace(phase, survey=phase.survey.joined_by(found, phase.populations))

    def _survey(self, phase: Surveying) -> Refining | Surveying | Sampling:
        """One sweep of the surveyors or, after the last, what follows from it."""
        schedule = self.schedule
        survey = phase.survey
        has_found_mass = survey.covers > 0 or any(self._exceeds(m, schedule.negligible_mass) for m in survey.masses)
        sweeps = schedule.long_survey if has_found_mass else schedule.short_survey
        if len(survey.masses) < sweeps and self.budget.affords_surveying(survey, 1):
            return replace(phase, survey=survey.swept(self.moves, phase.populations))
        if not survey.masses:  # the time ran out
            return self._started_chains(phase, None)
        return self._after_survey(phase)

    def _after_survey(self, phase: Surveying) -> Refining | Surveying | Sampling:
        """The first case that applies decides. Chains whose outskirts hold too much fail their verdict."""
        schedule = self.schedule
        survey = phase.survey
        outskirts = survey.outskirts(self.fits, phase.populations.particles)
        if not self._exceeds(survey.mass, schedule.negligible_mass):
            return self._started_chains(phase, outskirts)

        # So little that a cover needs no check.
        if not self._exceeds(survey.mass, schedule.tolerated_mass):
            return self._started_chains(self._covered(phase), outskirts)

        if schedule.hands_over or not self.budget.affords_surveying(survey, schedule.long_survey):
            return self._started_chains(phase, outskirts)

        # The particles are not yet at the posterior, as when annealing lags in a funnel. The surveyors show the way.
        is_gross = bool(survey.mass.max() > schedule.gross_mass)
        if is_gross and phase.round.catch_ups < schedule.most_catch_ups:
            populations = self._covered(phase).populations
            for _ in range(schedule.jumps_to_catch_up):
                populations = self.moves.jump(populations)
            return _refining(phase.history, replace(phase.round, catch_ups=phase.round.catch_ups + 1), populations)

        if survey.covers < schedule.most_covers and not is_gross:
            covered = self._covered(phase)
            again = replace(covered, survey=survey.again(covered.populations))
            return again if survey.covers else self._with_explorers(again)
        return self._started_chains(phase, outskirts)

    def _covered(self, phase: Surveying) -> Surveying:
        mixture = phase.populations.mixture.blended(phase.survey.cover(self.generator), self.schedule.cover_share)
        return replace(phase, populations=phase.populations.guided_by(mixture))

    def _exceeds(self, mass: Tensor, limit: float) -> bool:
        """In any fit."""
        return float(mass.max()) * math.sqrt(self.ess) > limit

    def _started_chains(self, phase: Refining | Surveying | Sampling, outskirts: Outskirts | None) -> Sampling:
        schedule = self.schedule
        is_long = self.ess >= schedule.ess_for_many_chains and self.fits.differentiable
        usual = schedule.many_chains if is_long or self.moves.uses_gradients(phase.populations) else schedule.few_chains
        if free_rows(self.target.subject) and self.fits.count == 2:  # a lone fit on an accelerator
            usual = max(usual, filling_chains(self.target.subject, self.ess))
        count = math.ceil((self.asked_chains or usual) / 2)  # in each population
        device = self.fits.like.device
        rows = torch.randint(phase.history.particles, (self.fits.count, count), generator=self.generator, device=device)
        rows = rows[:, leaders(2 * count, device)[:count]]

        ideal_length = max(self.ess / (2 * count), shortest_chain(2 * count, schedule.shortest_chain))
        goal = math.ceil(schedule.length_after_refit**phase.round.refits * ideal_length)
        chains = Chains.starting_at(phase.populations, rows)
        return Sampling(phase.history, phase.round, phase.populations, chains, ideal_length, goal, outskirts)

    def _sample(self, phase: Sampling) -> Phase:
        """Lengthens the chains a little or, once they reach their goal or the budget's end, reviews them."""
        chains = phase.chains
        must_stop = self.budget.is_spent(chains) and chains.length >= self.schedule.shortest_judged_chain
        if chains.length < phase.goal and not must_stop:
            chains.expect(self.moves, phase.goal)
            return replace(phase, chains=chains.advanced(self.moves))
        return self._after_review(phase, reviewed(phase, self.fits, self.ess, self.schedule))

    def _after_review(self, phase: Sampling, review: Review) -> Phase:
        """The first case that applies decides. Going back drops the chains, but teaches their draws to the mixture.

        `review.discrepancy` is how far the populations differ beyond chance, and `review.shortfall` the factor by
        which the chains must still grow.
        """
        schedule = self.schedule
        history = phase.history
        length = phase.chains.length
        is_gross = review.discrepancy > schedule.gross_discrepancy
        is_slight = review.discrepancy > schedule.slight_discrepancy and not is_gross

        # Trajectories will follow the ridge sooner than a mixture can be made to.
        if schedule.hands_over and review.lacks_outskirts:
            return Finished(review.runs)

        # One population has missed a mode. Both anneal again, with more particles. If that cannot be afforded they do
        # not learn from each other either: both may have missed more, and agreeing would hide that from the verdict.
        if is_gross and history.rounds < schedule.most_rounds and self.budget.affords_round():
            taught = _taught(history, self._lesson(phase.chains))
            return Starting(replace(taught, particles=schedule.particle_growth * history.particles))

        # They agree on nearly all the mass. What little one has missed it learns from the other, once in a run.
        if is_slight and history.log_z_gap is None and self.budget.affords_refit():
            lesson = self._lesson(phase.chains)
            gap = review.log_z_gap.clip(max=2 * LOG_Z_ERROR)  # it widens the error, but never fails the fit by itself
            taught = replace(_taught(history, lesson, swapped_in_pairs(lesson)), log_z_gap=gap)
            return _refining(taught, phase.round, phase.populations)

        # Where the mixture is thin, most of a mode's share comes from stays too rare to be seen. So it is taught first.
        if review.has_small_mode and phase.round.refits == 0 and self.budget.affords_refit():
            return self._refitted(phase)

        # The targets are met, or cannot be, or there is no more to spend. The verdict says which.
        is_longest = length >= schedule.longest_chain * phase.ideal_length
        is_in_vain = review.lacks_outskirts and review.knows_log_z
        if review.shortfall <= 1 or is_in_vain or self.budget.is_spent(phase.chains) or is_longest:
            return Finished(review.runs)

        # Chains linger where the mixture is thin, so their draws teach it just what it lacks.
        # For a small distant mode they must first have run long enough to have some draws in it.
        can_forecast = length >= schedule.length_for_forecast * phase.ideal_length
        is_slow = review.slowness > schedule.shortfall_for_refit or (
            can_forecast and review.shortfall > max(schedule.shortfall_for_refit, review.slowness)
        )
        if is_slow and phase.round.refits < schedule.most_refits and self.budget.affords_refit():
            return self._refitted(phase)

        # At this rate they would never get there.
        if can_forecast and length * review.shortfall > schedule.hopeless_length * phase.ideal_length:
            return Finished(review.runs)

        growth = np.clip(schedule.margin * review.shortfall, *schedule.lengthening)
        return replace(phase, goal=math.ceil(length * growth))

    def _refitted(self, phase: Sampling) -> Refining:
        this_round = replace(phase.round, refits=phase.round.refits + 1)
        return _refining(_taught(phase.history, self._lesson(phase.chains)), this_round, phase.populations)

    def _lesson(self, chains: Chains) -> Tensor:
        """(populations, points, ndim): a selection of each population's draws, with extra ones of any small mode."""
        draws = torch.cat(chains.z, 2).flatten(1, 2)
        lesson = _thinned(draws, self.schedule.most_fitted_points)
        places = np.arange(0, lesson.shape[1], self.schedule.lesson_rows_per_distant_draw)
        for population, points in scouted(draws, chains.populations.beta, self.moves).items():
            lesson[population, places] = points[np.linspace(0, len(points) - 1, len(places), dtype=int)]
        return lesson

    def _mixture_of(self, z: Tensor, by_gaps: bool = False) -> Mixture:
        z = _thinned(z, max(self.schedule.most_fitted_points, self.schedule.fitted_points_per_dimension * self.ndim))
        components = affordable_components(z.shape[1] / 2, self.ndim)  # a particle that did not move is there twice
        labels = None
        if by_gaps and (gaps := Gaps.of(z)).is_wide.any():
            components = max(components, self.schedule.components_across_gaps)
            labels = gaps.sides()
        return Mixture.fit(z, torch.ones_like(z[..., 0]), components, self.generator, labels=labels)


def _refining(history: History, this_round: Round, populations: Populations) -> Refining:
    return Refining(history, this_round, populations, visited=(populations.particles.z,))


def _taught(history: History, *lessons: Tensor) -> History:
    return replace(history, lessons=(*history.lessons, *lessons))


def _thinned(z: Tensor, most: int) -> Tensor:
    return z[:, torch.linspace(0, z.shape[1] - 1, min(z.shape[1], most), device=z.device).long()]


def _drift(before: Tensor, after: Tensor) -> float:
    """The largest shift of a coordinate's mean, in standard errors, in all but the fastest tenth of populations."""
    shift = (after.mean(1) - before.mean(1)).abs() / after.std(1) * after.shape[1] ** 0.5
    shift = shift.nan_to_num(nan=0, posinf=0)  # a coordinate without spread has no standard error to judge by
    return float(shift.amax(1).quantile(0.9))


def _show(phase: Phase, bar: tqdm) -> None:
    """Only the chains know how far they have to go."""
    beta = f", β = {phase.populations.beta.min():.2g}" if isinstance(phase, Annealing) else ""
    bar.set_postfix_str(type(phase).__name__.lower() + beta, refresh=False)
    bar.total = phase.goal if isinstance(phase, Sampling) else None
    bar.update((min(phase.chains.length, phase.goal) if isinstance(phase, Sampling) else 0) - bar.n)
