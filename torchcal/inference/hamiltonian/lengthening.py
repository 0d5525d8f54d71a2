"""Lengthens Hamiltonian chains until they meet their targets, with a checkpoint between batches of draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.checkpoint import Attributes
from torchcal.inference.convergence import Run, shortfall
from torchcal.inference.hamiltonian.adaptation import Ensemble, Tuned
from torchcal.inference.request import Request

_DRAWS_AT_ONCE = 20
_SHORTEST = 100  # draws in a chain, for R-hat to mean anything
_LONGEST = 2000  # or, if that is more, `_MOST_GROWTH` times what independent draws would need
_MOST_GROWTH = 20
_MARGIN = 1.05  # on the estimated shortfall, so that one more round is usually the last
_LEAST_EXTENSION = 0.1


@dataclass(frozen=True)
class Drawn:
    """All that is needed to go on drawing."""

    tuned: Tuned
    positions: Tensor | None  # of chains that are not the ensemble's own, in its whitened coordinates
    goal: int  # the length at which the chains are next judged
    theta: tuple[np.ndarray, ...] = ()  # each (chains, draws, ndim)
    diverging: tuple[np.ndarray, ...] = ()

    @property
    def length(self) -> int:
        return sum(part.shape[1] for part in self.theta)


class Batch(NamedTuple):
    """Some more draws of each chain."""

    theta: np.ndarray
    diverging: np.ndarray
    positions: Tensor | None = None


def lengthen(
    draw: Callable[[int, Tensor | None], Batch],
    ensemble: Ensemble,
    chains: int,
    request: Request,
    positions: Tensor | None = None,
) -> Run:
    """`draw(n, positions)` continues each chain by n draws. Chains with `positions` are drawn one after another."""
    longest = max(_LONGEST, math.ceil(_MOST_GROWTH * request.ess / chains))
    drawn = request.checkpoint.restore([Drawn, Tuned], _from_version_1)
    if drawn is None:
        drawn = Drawn(ensemble.tuned(), positions, max(_SHORTEST, math.ceil(request.ess / chains)))
    ensemble.resume(drawn.tuned)
    while True:
        request.checkpoint.offer(drawn)
        length = drawn.length
        goal = drawn.goal
        if length >= goal or (length and request.exhausted()):
            theta = np.concatenate(drawn.theta, 1)
            factor = shortfall(theta, request.ess)
            # Chains in separate modes never agree.
            is_hopeless = length >= longest / 5 and length * factor > 2 * longest
            if factor <= 1 or length >= longest or request.exhausted() or is_hopeless:
                return Run(theta, np.concatenate(drawn.diverging, 1))
            goal += math.ceil(min(max(_MARGIN * factor - 1, _LEAST_EXTENSION) * length, length, longest - length))
        request.bar.total = goal if positions is None else goal * chains
        batch = draw(min(goal - length, _DRAWS_AT_ONCE), drawn.positions)
        drawn = Drawn(
            ensemble.tuned(), batch.positions, goal, (*drawn.theta, batch.theta), (*drawn.diverging, batch.diverging)
        )


def _from_version_1(drawn: Attributes, ensemble: Attributes, walkers: Attributes | None = None) -> Drawn:
    tuned = Tuned(*(ensemble[name] for name in ("state", "root", "step", "path", "generator")))
    positions = None if walkers is None else torch.stack(walkers["positions"])
    return Drawn(tuned, positions, drawn["goal"], tuple(drawn["theta"]), tuple(drawn["diverging"]))
