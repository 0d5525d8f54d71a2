"""Whether trajectories should be longer or shorter, from the derivative in their length of how far they go."""

import math

import torch
from torch import Tensor

from torchcal.inference.hamiltonian.metric import Metric
from torchcal.inference.hamiltonian.transition import Transition

_MEMORY = 10  # transitions
_SLOW_JUMP = 1.6  # in variances. An independent draw jumps by 2.
_STEEPEST = 2.0


class PathCriterion:
    """For one window of the warm-up. `variance` is each coordinate's, as far as that is known."""

    def __init__(self, metric: Metric, variance: Tensor) -> None:
        self.metric = metric
        self.variance = variance
        self.count = 0
        self.usual_change = 0.0
        self.usual_jumps = torch.zeros_like(variance)

    def slope(self, start: Tensor, move: Transition, duration: float) -> float:
        """Of the log efficiency in the log path. While some coordinate lags, its efficiency is the one that counts."""
        self.count += 1
        rate = 1 / min(self.count, _MEMORY)
        change, change_slope = self._radial_change(start, move, duration)
        self.usual_change += rate * (change - self.usual_change)
        jumps, jump_slopes = self._jumps(start, move, duration)
        slowest = int(self.usual_jumps.argmin())  # by earlier moves, since this one's noise would bias its slope
        self.usual_jumps = self.usual_jumps.lerp(jumps, rate)
        if self.count > 2 and 0 < (usual := float(self.usual_jumps[slowest])) < _SLOW_JUMP / self._chance_shortfall(
            *start.shape
        ):
            # A mean squared jump of J variances gives J / (4 − J) effective draws, at a cost in proportion to the path.
            slope = float(4 / (4 - usual) * jump_slopes[slowest] - jumps[slowest]) / usual
        else:
            # Over √path. Without that cost, paths drift up wherever the criterion is flat.
            slope = (change_slope - change / 2) / (self.usual_change + 1e-300)
        # No derivative shows that a longer path more often ends beyond a wall.
        slope += 2 * math.log1p(-0.99 * float(move.is_blocked.float().mean()))
        return min(max(slope, -_STEEPEST), _STEEPEST)

    def _chance_shortfall(self, chains: int, ndim: int) -> float:
        """The factor by which noise alone lowers the least of so many estimated jumps, or all would seem to lag."""
        noise = 2 / math.sqrt(chains * min(self.count, 2 * _MEMORY))
        return math.exp(noise * math.sqrt(2 * math.log(ndim)))

    def _radial_change(self, start: Tensor, move: Transition, duration: float) -> list[float]:
        """The squared change in |z − mean|², and its derivative in log path (Hoffman, Radul and Sountsov, 2021)."""
        centre = (start.mean(0) + move.state.z.mean(0)) / 2
        before, after = self.metric.whiten(torch.cat([start, move.proposal]) - centre).chunk(2)
        change = after.square().sum(1) - before.square().sum(1)
        both = move.acceptance * change * torch.stack([change, 4 * duration * (after * move.momentum).sum(1)])
        return both.nan_to_num(0, 0, 0).mean(1).tolist()

    def _jumps(self, start: Tensor, move: Transition, duration: float) -> Tensor:
        """Each coordinate's mean squared jump over its variance, and the derivative of that in log path."""
        jump = move.proposal - start
        both = move.acceptance[:, None] * jump * torch.stack([jump, 2 * duration * self.metric.push(move.momentum)])
        return (both / self.variance).nan_to_num(0, 0, 0).mean(1)
