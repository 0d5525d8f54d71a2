"""Warms Hamiltonian chains up and lengthens them until they meet their targets, with checkpoints on the way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.agreement import excursion_shortfall, unwrapped
from torchcal.inference.checkpoint import Attributes
from torchcal.inference.convergence import DIVERGENT_SHARE, Run, review
from torchcal.inference.hamiltonian.adaptation import KINDS, Ensemble, Tuned, Warming
from torchcal.inference.hamiltonian.metric import Dense
from torchcal.inference.request import Request
from torchcal.inference.targets.sizing import shortest_chain
from torchcal.inference.targets.target import Target
from torchcal.seeds import torch_generator

_DRAWS_AT_ONCE = 20
_SHORTEST = 100  # draws in a chain, for R-hat to mean anything
_SHORTEST_JUDGED = 8  # drawn even past the budget, so that there is something to judge
_LONGEST = 2000  # or, if that is more, `_MOST_GROWTH` times what independent draws would need
_MOST_GROWTH = 20
_MARGIN = 1.05  # on the estimated shortfall, so that one more round is usually the last
_LEAST_EXTENSION = 0.1
_REPORTED_SHORTFALL = 1.5  # in the draws that a width needs
_USUAL_GROWTH = 2.5  # over what independent draws would need, for a forecast of the work

# The warm-up sets the path by single jumps, which flatter a coordinate that crawls. If the first draws show that,
# they are set aside and the path is stretched.
_CRAWLING = 0.1  # effective samples for each draw
_BRISK = 0.3
_MOST_STRETCH = 3.0
_APART_RHAT = 1.5  # of chains in separate modes, which no path helps

# While too many moves diverge, the step is shortened.
_DIVERGENCE_POWER = 3.5  # of the step, to which their share is roughly in proportion
_SHORTENINGS = (0.45, 0.7)  # the strongest and the mildest
_MOST_SHORTENINGS = 3
_KEPT_EXCESS = 2.0  # over the share that is allowed. With more, the draws so far are dropped
_LONGEST_STICKING = 30  # moves for which one chain may diverge in a stiff spot, and still say little of the whole run


@dataclass(frozen=True)
class Drawn:
    """All that is needed to go on drawing."""

    tuned: Tuned
    positions: Tensor | None  # of chains that are not the ensemble's own, in its whitened coordinates
    goal: int  # the length at which the chains are next judged
    theta: tuple[np.ndarray, ...] = ()  # each (chains, draws, ndim)
    diverging: tuple[np.ndarray, ...] = ()
    shortenings: int = 0
    shortened_at: int = 0  # the length at which the step last changed
    crawled: "Batch | None" = None  # the draws from before the path was stretched, if it has been

    @property
    def length(self) -> int:
        return sum(part.shape[1] for part in self.theta)

    @property
    def may_shorten(self) -> bool:
        return self.shortenings < _MOST_SHORTENINGS

    def extended(self, batch: "Batch") -> "Drawn":
        theta = (*self.theta, batch.theta)
        return replace(self, positions=batch.positions, theta=theta, diverging=(*self.diverging, batch.diverging))

    def dropped(self, ensemble: Ensemble, goal: int) -> "Drawn":
        """To begin again, after the ensemble was retuned."""
        return replace(self, tuned=ensemble.tuned(), goal=goal, theta=(), diverging=(), shortened_at=0)

    def salvaged(self) -> "Drawn":
        """For a run that was cut short, and may have little else than the draws that crawled."""
        if self.crawled is None:
            return self
        theta = (self.crawled.theta, *self.theta)
        return replace(self, theta=theta, diverging=(self.crawled.diverging, *self.diverging), crawled=None)

    def _recent(self) -> np.ndarray:
        """Which moves with the present step diverged."""
        return np.concatenate(self.diverging, 1)[:, self.shortened_at :]

    def diverges(self, is_judged: bool) -> bool:
        """Whether too many moves with the present step diverged or, between reviews, clearly too many."""
        if self.length == self.shortened_at:
            return False
        recent = self._recent()
        allowed = DIVERGENT_SHARE * recent.size
        by_chance = 2 + 2 * allowed**0.5 + _sticking(recent)
        return recent.sum() > allowed + (0 if is_judged else by_chance)

    def shortening(self) -> float:
        """The factor on the step that should leave half of the divergences that are allowed."""
        recent = self._recent()
        share = max(recent.sum() - _sticking(recent), 1) / recent.size
        return float(np.clip((DIVERGENT_SHARE / 2 / share) ** (1 / _DIVERGENCE_POWER), *_SHORTENINGS))

    def excess(self) -> float:
        """The share of all moves that diverged, over what is allowed."""
        return float(np.concatenate(self.diverging, 1).mean() / DIVERGENT_SHARE)


def _sticking(diverging: np.ndarray) -> int:
    """How many of these divergences one spell of one chain may explain."""
    return int(min(diverging.sum(1).max(), _LONGEST_STICKING))


class Batch(NamedTuple):
    """Some more draws of each chain."""

    theta: np.ndarray
    diverging: np.ndarray
    positions: Tensor | None = None


Draw = Callable[[int, Tensor | None], Batch]


def warmed_up(target: Target, chains: int, request: Request, is_batched: bool) -> tuple[Ensemble, Drawn | None]:
    """Also gives what a checkpoint has drawn. `is_batched` says that the ensemble itself will do the drawing."""
    stored: Warming | Drawn | None = request.checkpoint.restore([Drawn, Batch, *KINDS], _from_version_1)
    generator = torch_generator(request.seed, target.like.device)
    ensemble = Ensemble(target, chains, generator, None if stored is None else stored.tuned)
    if isinstance(stored, Drawn):
        return ensemble, stored
    request.bar.set_postfix_str("warming up", refresh=False)
    later = _USUAL_GROWTH * _first_goal(request.ess, ensemble.chains) if is_batched else 0
    for warming in ensemble.warm_up(None if stored is None else stored.stage, later):
        request.bar.update(0)
        if warming is not None:
            request.checkpoint.offer(warming)
        if request.exhausted():
            request.checkpoint.freeze()  # a larger budget must go on with the warm-up
            break
    request.bar.set_postfix_str("", refresh=False)
    return ensemble, None


def begun(ensemble: Ensemble, request: Request, positions: Tensor | None = None) -> Drawn:
    chains = ensemble.chains if positions is None else len(positions)
    return Drawn(ensemble.tuned(), positions, _first_goal(request.ess, chains))


def _first_goal(ess: float, chains: int) -> int:
    return max(shortest_chain(chains, _SHORTEST), math.ceil(ess / chains))


def lengthen(draw: Draw, ensemble: Ensemble, drawn: Drawn, request: Request) -> Run:
    """`draw(n, positions)` continues each chain by up to n draws. Chains with `positions` go one after another."""
    steps = _Steps(draw, ensemble, request, chains=ensemble.chains if drawn.positions is None else len(drawn.positions))
    while True:
        request.checkpoint.offer(drawn)
        if is_spent := request.exhausted():
            drawn = drawn.salvaged()
        if drawn.length >= drawn.goal or (is_spent and drawn.length >= _SHORTEST_JUDGED):
            drawn = replace(drawn, theta=(np.concatenate(drawn.theta, 1),))  # the parts are set free
            outcome = steps.after_review(drawn, is_spent)
            if isinstance(outcome, Run):
                return outcome
            drawn = outcome
        else:
            drawn = steps.between_reviews(drawn, is_spent)


class _Steps:
    """From one state of the chains to the next. They retune the ensemble in place."""

    def __init__(self, draw: Draw, ensemble: Ensemble, request: Request, chains: int) -> None:
        self.draw = draw
        self.ensemble = ensemble
        self.request = request
        self.chains = chains
        self.first_goal = _first_goal(request.ess, chains)
        self.longest = max(_LONGEST, math.ceil(_MOST_GROWTH * request.ess / chains))

    def between_reviews(self, drawn: Drawn, is_spent: bool) -> Drawn:
        foreseen = max(drawn.goal, self.first_goal)
        if drawn.may_shorten and not is_spent and drawn.diverges(is_judged=False):
            return self._with_shorter_step(drawn, foreseen)
        return self._extended(drawn, foreseen)

    def after_review(self, drawn: Drawn, is_spent: bool) -> Drawn | Run:
        """The first case that applies decides."""
        length = drawn.length
        factor, run = _reviewed(drawn, self.ensemble.target, self.request.ess)
        diverges = drawn.diverges(is_judged=True)
        if not diverges:  # more moves with this step will bring the share down
            factor = max(factor, drawn.excess())
        must_shorten = diverges and drawn.may_shorten and not is_spent

        is_hopeless = length >= self.longest / 5 and length * factor > 2 * self.longest  # as in separate modes
        is_complete = factor <= 1 or length >= self.longest or is_spent or is_hopeless
        if is_complete and not (must_shorten and drawn.excess() > 1):
            return run

        is_first_review = length == self.first_goal and drawn.crawled is None
        if is_first_review and not is_complete and drawn.positions is None and (stretch := _stretch(run)) > 1:
            return self._with_longer_path(drawn, stretch)

        extension = min(max(_MARGIN * factor - 1, _LEAST_EXTENSION) * length, 2 * length, self.longest - length)
        drawn = replace(drawn, goal=drawn.goal + math.ceil(extension))
        foreseen = math.ceil(min(factor * length, self.longest))
        return self._with_shorter_step(drawn, foreseen) if must_shorten else self._extended(drawn, foreseen)

    def _with_longer_path(self, drawn: Drawn, stretch: float) -> Drawn:
        self.ensemble.stretch_path(stretch)
        if drawn.shortenings:  # a longer path has as many more chances to diverge
            self.ensemble.step *= stretch ** (-1 / _DIVERGENCE_POWER)
        crawled = Batch(drawn.theta[0], np.concatenate(drawn.diverging, 1))
        return replace(drawn.dropped(self.ensemble, self.first_goal), crawled=crawled)

    def _with_shorter_step(self, drawn: Drawn, foreseen: int) -> Drawn:
        self.ensemble.step *= drawn.shortening()
        drawn = replace(drawn, shortenings=drawn.shortenings + 1, shortened_at=drawn.length)
        if drawn.excess() > _KEPT_EXCESS or drawn.length >= self.longest:
            return drawn.dropped(self.ensemble, self.first_goal)
        return self._extended(drawn, foreseen)

    def _extended(self, drawn: Drawn, foreseen: int) -> Drawn:
        """By one batch. `foreseen` is the length at which the chains will probably end."""
        if drawn.positions is None:
            self.ensemble.expect(foreseen - drawn.length)
        self.request.bar.total = drawn.goal if drawn.positions is None else drawn.goal * self.chains
        batch = self.draw(min(drawn.goal - drawn.length, _DRAWS_AT_ONCE), drawn.positions)
        return replace(drawn.extended(batch), tuned=self.ensemble.tuned())


def _reviewed(drawn: Drawn, target: Target, ess: float) -> tuple[float, Run]:
    """The factor by which the chains must grow, and what they would report if they stopped now."""
    (theta,) = drawn.theta
    factor, mixing = review(theta, ess)
    unsettled, column = excursion_shortfall(unwrapped(theta, target.is_angle), ess) if factor <= 1 else (0, 0)
    complaints = []
    if unsettled > _REPORTED_SHORTFALL:
        complaints.append(
            f"A small distant mode sets the width of {target.names[column]}, and was visited too rarely to know its "
            'share. Use method="tempered", or fit each mode within bounds.'
        )
    return max(factor, unsettled), Run(theta, np.concatenate(drawn.diverging, 1), complaints=complaints, mixing=mixing)


def _stretch(run: Run) -> float:
    """The factor on the path. A crawling chain's effective samples grow as its square."""
    if run.mixing is None or not run.mixing.rhat.max() < _APART_RHAT:
        return 1.0
    share = run.mixing.ess.min() / run.diverging.size
    return min(math.sqrt(_BRISK / share), _MOST_STRETCH) if share < _CRAWLING else 1.0


def _from_version_1(drawn: Attributes, ensemble: Attributes, walkers: Attributes | None = None) -> Drawn:
    tuned = Tuned(ensemble["state"], Dense(ensemble["root"]), ensemble["step"], ensemble["path"], ensemble["generator"])
    positions = None if walkers is None else torch.stack(walkers["positions"])
    return Drawn(tuned, positions, drawn["goal"], tuple(drawn["theta"]), tuple(drawn["diverging"]))
