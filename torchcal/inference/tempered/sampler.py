"""The default sampler: annealing finds the mass, and Markov chains guided by a mixture fitted to it measure it.

Each fit is done by two populations that share no particle and no mixture, and is trusted only if they agree.
"""

import math
import sys
import time
from datetime import timedelta

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.inference.convergence import LOG_Z_ERROR, Run, shortfall
from torchcal.inference.request import Request
from torchcal.inference.targets.anchored import Anchored
from torchcal.inference.targets.fits import Fits
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered.agreement import disagreement, discrepancy, width_shortfall
from torchcal.inference.tempered.annealing import Annealing, components, take
from torchcal.inference.tempered.chains import Chains
from torchcal.inference.tempered.mixture import Mixture
from torchcal.inference.tempered.moves import Moves, partners
from torchcal.seeds import torch_generator

_MOST_REFINEMENTS, _MOST_REFITS, _MOST_ROUNDS, _MOST_FITTED = 6, 2, 3, 4096
_GUARD_SHARE = 0.25
_MOST_GROWTH = 40  # of the chains, over what independent draws would need


def default_budget(ess: float, differentiable: bool) -> float:
    return max(ess, 4000) * (5000 if differentiable else 250)


def run(target: Target, request: Request) -> Run:
    if target.init is None and not target.problem.prior.can_draw:
        raise InputError(
            "A joint prior cannot be drawn from. Give a start as init=, or give the prior a prior_transform(u) method."
        )
    return run_all((Fits if target.init is None else Anchored)([target]), request)[0]


def run_all(fits: Fits, request: Request) -> list[Run]:
    """It plans by the target's budget, and never asks whether that is exhausted."""
    sampler = Tempered(fits, request.ess, request.chains, request.seed)
    checkpoint, bar = request.checkpoint, request.bar
    if not fits.differentiable and not checkpoint.resumed and fits.count == 1:
        projection = sampler.projection()
        if not bar.disable:
            print(projection, file=sys.stderr, flush=True)
    parts = sampler, sampler.moves, sampler.annealing, sampler.chains
    checkpoint.restore(*parts)
    if isinstance(sampler.fits, Anchored) and fits.first.init is not None:
        sampler.fits.reference = sampler.reference = sampler.reference or sampler.fits.around(fits.first.init)
    while sampler.phase != "done":
        sampler.advance()
        checkpoint.offer(*parts)
        bar.set_postfix_str(f"{sampler.phase}, β = {sampler.moves.beta.min():.2g}", refresh=False)
        bar.total, position = (sampler.goal, sampler.chains.length) if sampler.phase == "sampling" else (None, 0)
        bar.update(min(position, sampler.goal) - bar.n)
    return list(sampler.judged or sampler.judge()[0])


class Tempered:
    """Advances in short steps, between which its attributes and those of its parts hold all of its state."""

    def __init__(self, fits: Fits, ess: float, chains: int | None, seed: int) -> None:
        self.fits, self.ess, self.target = fits.repeated(2), ess, fits.first
        self.moves = Moves(self.fits, torch_generator(seed, fits.like.device))
        self.annealing, self.chains = Annealing(self.moves), Chains(self.moves)
        self.phase, self.rounds, self.goal = "starting", 0, 0
        self.reference: Mixture | None = None
        self.learnt: list[Tensor] = []  # each population's own earlier draws
        self.apart_log_z: np.ndarray | None = None  # their difference before they learnt from each other
        self.judged: tuple[Run, ...] = ()
        ndim, self.many_chains = len(fits.free), ess >= 2000 and fits.differentiable
        half = np.clip(max(ess / (8 if fits.differentiable else 32), 12 * ndim), 128, 1024)
        # Annealing takes some 30 evaluations of each particle, and should leave half of the budget.
        self.particles = 2 * int(np.clip(self.target.budget / 4 / (40 + 6 * ndim), 8, half))
        self.asked_chains = chains

    def projection(self) -> str:
        start = time.perf_counter()
        self.target(self.target.bijection.inverse(self.fits.like[:1]), gradient=False)
        seconds, ndim = time.perf_counter() - start, len(self.fits.free)
        calls = int(min(2 * self.particles * (16 + 8 * ndim) + self.ess * (2 + ndim), self.target.budget))
        return (
            f"Sampling without gradients. Expect about {float(f'{calls:.2g}'):,.0f} evaluations, and at most "
            f"{self.target.budget:,.0f}. One took {seconds:.2g} s, so one at a time they would take about "
            f"{timedelta(seconds=round(calls * seconds))}. max_evaluations= sets the limit; a lower ess= needs fewer."
        )

    def advance(self) -> None:
        steps = {"starting": self._start, "annealing": self._anneal, "refining": self._refine, "sampling": self._sample}
        steps[self.phase]()

    def _affords_sweep(self, reserve: float) -> bool:
        """Whether a jump and a walk of all particles would leave that share of the budget."""
        return self.target.evaluations + 4 * self.particles <= (1 - reserve) * self.target.budget

    def _start(self) -> None:
        self.annealing.start(self.particles, self.target.remaining / 8)
        self.phase, self.rounds, self.refits = "annealing", self.rounds + 1, 0

    def _anneal(self) -> None:
        if not self.annealing.finished and self._affords_sweep(0.15):
            self.annealing.advance()
            return
        self.reached = as_numpy(self.moves.beta).reshape(-1, 2).min(1)
        if (self.reached < 1).any():
            self.annealing.cool(torch.ones_like(self.moves.beta))
        self.state, self.growth = self.annealing.state, 1.0
        # Small modes and the mouths of funnels hold many more particles a little before β = 1 than at it.
        self.guard = self._fitted(self.annealing.warmer)
        if len(self.fits.hierarchical) and self._affords_sweep(0.3):
            self.state, moved = self.moves.redraw(self.state, 2)
            self.moves.redraws = bool(moved.double().mean() > 0.002)
        self._begin_refining()

    def _fitted(self, z: Tensor) -> Mixture:
        z = _thinned(z, max(_MOST_FITTED, 40 * z.shape[2]))
        count = components(z.shape[1] / 2, z.shape[2])  # a particle that did not move is there twice
        return Mixture.fit(z, torch.ones_like(z[..., 0]), count, self.moves.generator)

    def _begin_refining(self) -> None:
        self.phase, self.visited, self.acceptance, self.moves.adapting = "refining", [self.state.z], -1.0, True

    def _refine(self) -> None:
        """Fits a richer mixture to the particles as they move at β = 1, for as long as that pays."""
        moves, z = self.moves, torch.cat([*self.learnt, *self.visited[-6:]], 1)
        moves.set_mixture(self._fitted(z).blended(self.guard, _GUARD_SHARE))
        for _ in range(2):
            if self._affords_sweep(0.3):
                self.state = moves.walk(moves.jump(self.state))[0]
                if moves.redraws:
                    self.state = moves.redraw(self.state, 2)[0]
                self.visited.append(self.state.z)
        before, self.acceptance = self.acceptance, moves.low_acceptance
        levelled = self.acceptance < before + 0.02 and len(self.visited) > 6
        enough = self.acceptance > 0.55 or levelled or len(self.visited) > 2 * _MOST_REFINEMENTS
        # Annealing lags behind the mass in a funnel, so the particles may still be on their way down its neck.
        arriving = _drift(self.visited[-5:][0], self.state.z) > 4 and len(self.visited) < 6 * _MOST_REFINEMENTS
        if (enough and not arriving) or not self._affords_sweep(0.3):
            self._begin_sampling()

    def _begin_sampling(self) -> None:
        moves = self.moves
        count = math.ceil((self.asked_chains or (32 if self.many_chains or moves.uses_gradients else 8)) / 2)
        shape, like = (self.fits.count, count), self.state.z
        self.chains.start(
            take(self.state, torch.randint(like.shape[1], shape, generator=moves.generator, device=like.device))
        )
        self.least = max(self.ess / (2 * count), 110)  # R-hat needs about 100 effective draws from each chain
        self.phase, self.goal, moves.adapting = "sampling", math.ceil(self.growth * self.least), False

    def _sample(self) -> None:
        chains = self.chains
        spent = (
            self.target.remaining
            < (chains.jumps + 1 + self.moves.redraws * chains.jumps // 2) * chains.state.log_prior.numel()
        )
        if chains.length < self.goal and not (spent and chains.length >= 8):
            chains.advance()
            return
        runs, factor, apart = self.judge()
        affords_refit = self.target.remaining > max(self.target.evaluations / 2, 6 * self.ess)
        # A new round costs about twice all that went before it.
        if apart > 1 and self.rounds < _MOST_ROUNDS and self.target.remaining > 2 * self.target.evaluations:
            self._learn()
            self.phase, self.particles = "starting", 2 * self.particles
        elif 0.2 < apart <= 1 and self.apart_log_z is None and affords_refit:
            # They agree on nearly all the mass. What little one has missed it now learns from the other.
            self._learn()
            self.learnt.append(partners(self.learnt[-1]))
            self.apart_log_z = np.ptp(as_numpy(chains.evidence()[0]).reshape(-1, 2), axis=1).clip(max=2 * LOG_Z_ERROR)
            self._begin_refining()
        elif factor <= 1 or spent or chains.length >= _MOST_GROWTH * self.least:
            self.phase, self.judged = "done", runs
        elif factor > 4 and self.refits < _MOST_REFITS and affords_refit:
            # Chains linger where the mixture is thin, so their draws teach it just what it lacks.
            self._learn()
            self.refits, self.growth = self.refits + 1, 1.5 * self.growth
            self._begin_refining()
        elif chains.length >= 4 * self.least and chains.length * factor > 3 * _MOST_GROWTH * self.least:
            self.phase, self.judged = "done", runs
        else:
            self.goal = math.ceil(chains.length * min(max(1.1 * factor, 1.2), 2.5))

    def _learn(self) -> None:
        self.learnt.append(_thinned(torch.cat(self.chains.z, 2).flatten(1, 2), _MOST_FITTED))

    def judge(self) -> tuple[tuple[Run, ...], float, float]:
        """A run for each fit, the factor by which the chains fall short, and the populations' largest discrepancy."""
        z = torch.cat(self.chains.z, 2)
        shape = (len(z) // 2, 2 * z.shape[1], z.shape[2])
        draws = as_numpy(self.fits.theta(z.flatten(1, 2))).reshape(*shape, -1)
        diverged = as_numpy(torch.cat(self.chains.diverged, 2)).reshape(shape)
        log_z, errors = (as_numpy(values).reshape(-1, 2) for values in self.chains.evidence())
        # Two populations alone would give too noisy an error, so the spread within them is its floor.
        spreads = [
            np.ptp(log_z, axis=1),
            np.hypot(*errors.T),
            0 * log_z[:, 0] if self.apart_log_z is None else self.apart_log_z,
        ]
        error = np.nan_to_num(np.max(spreads, 0) / 2, nan=np.inf, posinf=np.inf)
        names = np.take(self.target.problem.names, self.fits.free).tolist()
        runs, factors, gaps = [], [], []
        for i, theta in enumerate(draws):
            (gap, column), widths = discrepancy(theta, log_z[i], errors[i]), width_shortfall(theta, self.ess)
            found = [disagreement(names[column], theta[..., column], log_z[i])] if gap > 0.5 else []
            factors.append(max(shortfall(theta, self.ess), (error[i] / LOG_Z_ERROR) ** 2, widths.max(), 2 * len(found)))
            if widths.max() > 4:
                found.append(
                    f"The tails of {names[widths.argmax()]} were visited too rarely to know its width. "
                    "If it is the spread of a hierarchy, write that in non-centred form, or as a covariance term. "
                    "Otherwise allow more evaluations."
                )
            if self.reached[i] < 1:
                found.append(f"Tempering was cut short at β = {self.reached[i]:.2g}. Allow more evaluations.")
            runs.append(Run(theta, diverged[i], float(log_z[i].mean()), float(error[i]), found))
            gaps.append(gap)
        return tuple(runs), max(factors), max(gaps)


def _thinned(z: Tensor, most: int) -> Tensor:
    return z[:, torch.linspace(0, z.shape[1] - 1, min(z.shape[1], most), device=z.device).long()]


def _drift(before: Tensor, after: Tensor) -> float:
    """The largest shift of a coordinate's mean, in standard errors, in all but the fastest tenth of populations."""
    shift = (after.mean(1) - before.mean(1)).abs() / after.std(1) * after.shape[1] ** 0.5
    return float(shift.nan_to_num(0, 0).amax(1).quantile(0.9))
