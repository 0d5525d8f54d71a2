"""Warm-up: brings the chains to the posterior, and sets the centring, metric, step size and path from all of them."""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch
from torch import Tensor

from torchcal.inference.hamiltonian.metric import Dense, LowRank, Metric, dense_root, low_rank, spans
from torchcal.inference.hamiltonian.mirror import mirrored
from torchcal.inference.hamiltonian.path import PathCriterion
from torchcal.inference.hamiltonian.transition import Transition, host_uniform, transition
from torchcal.inference.targets.recentring import recentred
from torchcal.inference.targets.state import State, stacked
from torchcal.inference.targets.target import Target

_FIRST_STEP = 0.3  # in posterior widths, as is the path
_FIRST_PATH = 1.5
_MOST_LEAPS = 1024  # as in Stan's deepest tree
_MOST_TUNED_LEAPS = 256  # in a mean path of the warm-up, where a poor metric would ask for any number
_MOST_DENSE = 50  # dimensions; above that the metric is a diagonal plus a few directions

# The approach to the posterior, in windows of a few short transitions.
_APPROACH_WINDOW = 8
_APPROACH_LEAPS = 5
_APPROACH_ACCEPTANCE = 0.7
_PATIENT_WINDOWS = 2  # before any chain is given up, or the approach ends
_MOST_APPROACH_WINDOWS = 40

# The tuning, with a new metric after each window but the last: the fewest transitions, and points of all chains.
_TUNING_WINDOWS = ((15, 120), (25, 240), (25, 0))
_LOW_RANK_WINDOWS = ((12, 120), (16, 240), (24, 480), (20, 200))
_PATH_RATE = 0.1
_ACCEPTANCE = 0.88  # high, since one step size must suit every chain


@dataclass(frozen=True)
class Tuned:
    """An ensemble between two transitions, as a checkpoint keeps it."""

    state: State
    metric: Metric
    step: float
    path: float
    random: Tensor  # the generator's state


@dataclass(frozen=True)
class Approaching:
    """Each chain descends with a step size of its own, until none is left far behind and all have levelled off."""

    steps: Tensor
    level: Tensor  # each chain's log density in the last window
    window: int = 0


@dataclass(frozen=True)
class Tuning:
    variance: Tensor  # of each coordinate, in the last window
    window: int = 0


@dataclass(frozen=True)
class Warming:
    """The warm-up between two of its windows."""

    tuned: Tuned
    stage: Approaching | Tuning


KINDS = (Warming, Approaching, Tuning, Tuned, Dense, LowRank)


class Ensemble:
    """Chains that share one metric, one step size and one mean path length."""

    def __init__(self, target: Target, chains: int, generator: torch.Generator, tuned: Tuned | None = None) -> None:
        """With `tuned` it goes on from there, with as many chains as that has."""
        self.target = target
        self.generator = generator
        self.has_low_rank = target.ndim > _MOST_DENSE
        if tuned is None:
            state = target(target.starts(chains, generator))
            target.require_gradient(state.z)
            tuned = Tuned(state, self._metric(state), _FIRST_STEP, _FIRST_PATH, generator.get_state())
        self.state = tuned.state
        self.metric = tuned.metric
        self.step = tuned.step
        self.path = tuned.path
        self.generator.set_state(tuned.random.cpu())
        self.chains = len(self.state.z)
        self.expect(0)  # a resumed run returns to its rung

    def tuned(self) -> Tuned:
        return Tuned(self.state, self.metric, self.step, self.path, self.generator.get_state())

    def advance(self) -> tuple[Transition, float]:
        """One transition, and its length. Jitter in the length breaks periodic orbits."""
        jitter = 0.4 + 1.2 * host_uniform(self.state.z, self.generator)
        leaps = min(max(1, round(jitter * self.path / self.step)), _MOST_LEAPS)
        move = transition(self.target, self.state, self.metric, self.step, leaps, self.generator)
        self.state = mirrored(self.target, move.state, self.generator)
        return move._replace(state=self.state), leaps * self.step

    def stretch_path(self, factor: float) -> None:
        self.path = max(self.path, min(factor * self.path, _MOST_LEAPS * self.step))

    def expect(self, transitions: float) -> None:
        """Tells the target how much work is to come."""
        self.target.expect(self.state.z, transitions * min(max(self.path / self.step, 1), _MOST_LEAPS))

    def warm_up(self, stage: Approaching | Tuning | None = None, later: float = 0) -> Iterator[Warming | None]:
        """Yields None after each transition, and its state after each window. `later` transitions will follow it."""
        windows = _LOW_RANK_WINDOWS if self.has_low_rank else _TUNING_WINDOWS
        lengths = [max(transitions, math.ceil(points / self.chains)) for transitions, points in windows]
        if stage is None:
            stage = Approaching(torch.full_like(self.state.log_prior, self.step), self.state.log_density())
            self.expect(later + sum(lengths))
        while isinstance(stage, Approaching):
            stage = yield from self._approach(stage)
            yield Warming(self.tuned(), stage)
        for window in range(stage.window, len(lengths)):
            if window != 1:  # the first window's step and path are those of a poor metric
                self.expect(later + sum(lengths[window:]))
            visited = yield from self._tune(lengths[window], stage.variance)
            if window + 1 < len(lengths):
                visited = self._recentred(visited)
                self.metric = self._adapted_metric(visited, settled=True)
            stage = Tuning(visited.z.var(0), window + 1)
            yield Warming(self.tuned(), stage)

    def _metric(self, points: State) -> Metric:
        if self.has_low_rank:
            return low_rank(points.z, points.gradient).quickest()
        return Dense(dense_root(points.z, points.gradient))

    def _adapted_metric(self, points: State, settled: bool) -> Metric:
        """Few chains cannot span many dimensions. They borrow the curvature from points around the best one."""
        if self.has_low_rank or not isinstance(self.metric, Dense) or spans(*points.z.shape):
            return self._metric(points)
        best = self.state.z[self.state.log_density().argmax()]
        around = self.target(best + torch.cat([self.metric.root.mT, -self.metric.root.mT]))
        if not around.log_density().isfinite().all():
            return self._metric(points)
        both = stacked([around, points]) if settled else around
        return Dense(dense_root(both.z, both.gradient, complete=True))

    def _recentred(self, points: State) -> State:
        """Learns a centring from points that end with the chains' own, and gives them in its coordinates."""
        target = self.target
        if not target.subject.centrable.any() or target.remaining < len(points.z):
            return points
        moved = recentred(target, points, self.chains)
        self.state = State(*(field[-self.chains :] for field in moved))
        return moved

    def _approach(self, stage: Approaching) -> Generator[None, None, Approaching | Tuning]:
        steps = stage.steps
        visited = []
        for _ in range(_APPROACH_WINDOW):
            move = transition(self.target, self.state, self.metric, steps, _APPROACH_LEAPS, self.generator)
            self.state = move.state
            steps = steps * (1.5 * (move.acceptance - _APPROACH_ACCEPTANCE)).exp()
            visited.append(self.state)
            yield
        visited = visited[_APPROACH_WINDOW // 2 :]
        level = torch.stack([s.log_density() for s in visited]).mean(0)
        # A chain is moved only if its mode is both low and light, and once it has stopped catching up.
        # Chains in modes of comparable mass stay apart, for R-hat to find. Widths go as 1/gradient.
        log_volume = -torch.stack([s.gradient for s in visited]).square().mean(0).log().sum(1) / 2
        gap = level.max() - level
        spread = math.sqrt(self.target.ndim / 2)  # of the log density, under a normal posterior
        typical_volume = log_volume[gap <= 3 * spread].median()
        behind = torch.minimum(gap, gap + typical_volume - log_volume) > 6 + 3 * spread
        is_patient = stage.window < _PATIENT_WINDOWS
        stuck = behind & (level - stage.level < gap / 4) & (not is_patient)
        ahead = (~behind).nonzero()[:, 0]
        chains = torch.arange(self.chains, device=level.device)
        source = torch.where(stuck, ahead[chains % len(ahead)], chains)
        has_arrived = not is_patient and not behind.any() and (level[source] - stage.level).median() < spread

        self.state = self.state.take(source)
        points = self._recentred(stacked([s.take(source) for s in visited]))
        self.metric = self._adapted_metric(points, settled=False)
        if has_arrived or stage.window + 1 == _MOST_APPROACH_WINDOWS:
            self.step = min(float(steps[source].median()), 1.0)
            return Tuning(points.z.var(0))
        level = points.log_density().view(-1, self.chains).mean(0)
        return replace(stage, steps=steps[source], level=level, window=stage.window + 1)

    def _tune(self, length: int, variance: Tensor) -> Generator[None, None, State]:
        visited = []
        steps = []
        paths = []
        criterion = PathCriterion(self.metric, variance)
        # A path that is too short soon grows, but past half a turn the criterion is mostly noise.
        self.path = min(self.path, max(self.path / 2, _FIRST_PATH))
        for i in range(length):
            start = self.state.z
            move, duration = self.advance()
            # A wall shortens the path, and the step only once the path is one step.
            is_walled = self.path < 1.5 * self.step and move.is_blocked.float().mean() > 0.5
            acceptance = move.acceptance if is_walled else move.acceptance.masked_fill(move.is_blocked, _ACCEPTANCE)
            self.step *= math.exp(3 * (float(acceptance.mean()) - _ACCEPTANCE) / math.sqrt(1 + i / 4))
            self.path *= math.exp(_PATH_RATE * criterion.slope(start, move, duration))
            self.path = min(max(self.path, self.step), _MOST_TUNED_LEAPS * self.step)
            visited.append(self.state)
            steps.append(self.step)
            paths.append(self.path)
            yield
        self.step = geometric_mean(steps[length // 2 :])
        self.path = geometric_mean(paths[length // 2 :])
        return stacked(visited)
