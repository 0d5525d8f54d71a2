"""Warm-up: brings the chains to the posterior, and sets the metric, step size and path length from all of them."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from statistics import geometric_mean

import torch
from torch import Tensor

from torchcal.inference.hamiltonian.transition import Transition, metric_root, spans, transition, uniform
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import Target

_FIRST_STEP = 0.3  # in posterior widths, as is the path
_FIRST_PATH = 1.5
_MOST_LEAPS = 256

# The approach to the posterior, in windows of a few short transitions.
_APPROACH_WINDOW = 8
_APPROACH_LEAPS = 5
_APPROACH_ACCEPTANCE = 0.7
_PATIENT_WINDOWS = 2  # before any chain is given up, or the approach ends
_MOST_APPROACH_WINDOWS = 40

# The tuning, with a new metric after each window but the last.
_TUNING_WINDOWS = (15, 25, 25)
_ACCEPTANCE = 0.92  # high, since one step size must suit every chain


@dataclass(frozen=True)
class Tuned:
    """An ensemble after its warm-up, as a checkpoint keeps it."""

    state: State
    root: Tensor
    step: float
    path: float
    random: Tensor  # the generator's state


class Ensemble:
    """Chains that share one metric, one step size and one mean path length."""

    def __init__(self, target: Target, chains: int, generator: torch.Generator) -> None:
        self.target = target
        self.generator = generator
        self.state = target(target.starts(chains, generator))
        target.require_gradient(self.state.z)
        self.root = self._metric([self.state])
        self.step = _FIRST_STEP
        self.path = _FIRST_PATH

    def tuned(self) -> Tuned:
        return Tuned(self.state, self.root, self.step, self.path, self.generator.get_state())

    def resume(self, tuned: Tuned) -> None:
        self.state = tuned.state
        self.root = tuned.root
        self.step = tuned.step
        self.path = tuned.path
        self.generator.set_state(tuned.random.cpu())

    def advance(self) -> tuple[Transition, float]:
        """One transition, and its length. Jitter in the length breaks periodic orbits."""
        jitter = 0.6 + 0.8 * float(uniform(self.root[0, 0], self.generator))
        leaps = min(max(1, round(jitter * self.path / self.step)), _MOST_LEAPS)
        move = transition(self.target, self.state, self.root, self.step, leaps, self.generator)
        self.state = move.state
        return move, leaps * self.step

    def warm_up(self) -> Iterator[None]:
        """Yields after each transition."""
        yield from self._approach()
        for number, length in enumerate(_TUNING_WINDOWS, 1):
            visited = yield from self._tune(length)
            if number < len(_TUNING_WINDOWS):
                self.root = self._adapted_metric(visited, settled=True)

    def _metric(self, states: list[State]) -> Tensor:
        z = torch.cat([s.z for s in states])
        gradient = torch.cat([s.gradient for s in states])
        return metric_root(z, gradient).to(z)

    def _adapted_metric(self, states: list[State], settled: bool) -> Tensor:
        """Few chains cannot span many dimensions. They borrow the curvature from points around the best one."""
        chains, ndim = self.state.z.shape
        if spans(chains * len(states), ndim):
            return self._metric(states)
        best = self.state.z[self.state.log_density().argmax()]
        around = self.target(best + torch.cat([self.root.mT, -self.root.mT]))
        if not around.log_density().isfinite().all():
            return self._metric(states)
        points = [around, *states] if settled else [around]
        z = torch.cat([s.z for s in points])
        gradient = torch.cat([s.gradient for s in points])
        return metric_root(z, gradient, complete=True).to(z)

    def _approach(self) -> Iterator[None]:
        """Each chain descends with a step size of its own, until none is left far behind and all have levelled off."""
        steps = torch.full_like(self.state.log_prior, self.step)
        ndim = self.state.z.shape[1]
        level = self.state.log_density()
        for window in range(_MOST_APPROACH_WINDOWS):
            visited = []
            for _ in range(_APPROACH_WINDOW):
                move = transition(self.target, self.state, self.root, steps, _APPROACH_LEAPS, self.generator)
                self.state = move.state
                steps = steps * (1.5 * (move.acceptance - _APPROACH_ACCEPTANCE)).exp()
                visited.append(self.state)
                yield
            visited = visited[_APPROACH_WINDOW // 2 :]
            before = level
            level = torch.stack([s.log_density() for s in visited]).mean(0)
            # A chain is moved only if its mode is both low and light, and once it has stopped catching up.
            # Chains in modes of comparable mass stay apart, for R-hat to find. Widths go as 1/gradient.
            log_volume = -torch.stack([s.gradient for s in visited]).square().mean(0).log().sum(1) / 2
            gap = level.max() - level
            spread = math.sqrt(ndim / 2)  # of the log density, under a normal posterior
            typical_volume = log_volume[gap <= 3 * spread].median()
            behind = torch.minimum(gap, gap + typical_volume - log_volume) > 6 + 3 * spread
            stuck = behind & (level - before < gap / 4) & (window >= _PATIENT_WINDOWS)
            ahead = (~behind).nonzero()[:, 0]
            chains = torch.arange(len(level), device=level.device)
            source = torch.where(stuck, ahead[chains % len(ahead)], chains)
            self.state = self.state.take(source)
            steps = steps[source]
            level = level[source]
            self.root = self._adapted_metric([s.take(source) for s in visited], settled=False)
            if window >= _PATIENT_WINDOWS and not behind.any() and (level - before).median() < spread:
                break
        self.step = min(float(steps.median()), 1.0)

    def _tune(self, length: int) -> Generator[None, None, list[State]]:
        visited = []
        steps = []
        paths = []
        usual = 0.0
        for i in range(length):
            start = self.state.z
            move, duration = self.advance()
            self.step *= math.exp(3 * (float(move.acceptance.mean()) - _ACCEPTANCE) / math.sqrt(1 + i / 4))
            criterion, slope = self._chees(start, move, duration)
            usual += (criterion - usual) / min(i + 1, 10)
            # Climbs criterion / √path. Without the cost, paths drift up wherever the criterion is flat.
            self.path *= math.exp(0.08 * min(max((slope - criterion / 2) / (usual + 1e-300), -2), 2))
            self.path = min(max(self.path, self.step), _MOST_LEAPS * self.step)
            visited.append(self.state)
            steps.append(self.step)
            paths.append(self.path)
            yield
        self.step = geometric_mean(steps[length // 2 :])
        self.path = geometric_mean(paths[length // 2 :])
        return visited

    def _chees(self, start: Tensor, move: Transition, duration: float) -> tuple[float, float]:
        """The squared change in |z − mean|², and its derivative in log path (Hoffman, Radul and Sountsov, 2021)."""
        centre = (start.mean(0) + move.state.z.mean(0)) / 2
        before, after = torch.linalg.solve(self.root, torch.cat([start, move.proposal]).sub(centre).mT).mT.chunk(2)
        change = after.square().sum(1) - before.square().sum(1)
        both = move.acceptance * change * torch.stack([change, 4 * duration * (after * move.momentum).sum(1)])
        criterion, slope = both.nan_to_num(0, 0, 0).mean(1).tolist()
        return criterion, slope
