"""Hamiltonian Monte Carlo with all chains in one batch."""

import math

import torch
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.convergence import Run
from torchcal.inference.hamiltonian.lengthening import Batch, begun, lengthen, warmed_up
from torchcal.inference.hamiltonian.transition import Transition
from torchcal.inference.request import Request
from torchcal.inference.targets.sizing import filling_chains, free_rows
from torchcal.inference.targets.subject import Subject
from torchcal.inference.targets.target import Target

_FREE_WORK = 48_000  # the numbers that a batch goes through in the time that calling torch takes anyway
_HEAVY_WORK = 50_000  # in one row, past which warming up more than the fewest chains is a waste
_MANY_COLUMNS = 2000  # up to which lowered code takes little longer for 16 rows than for 8


def usual_chains(subject: Subject, ess: float) -> int:
    """As many as come nearly free, but no more than can each have the 100 or so effective draws that R-hat needs."""
    if free_rows(subject):
        return filling_chains(subject, ess)
    if subject.is_looped or subject.work > _HEAVY_WORK:
        return 4
    most = 64 if ess >= 2000 and subject.ndim <= 50 else 32
    fills_lanes = ess >= 2000 and subject.ndim <= _MANY_COLUMNS and not subject.has_solvers
    return min(most, max(16 if fills_lanes else 8, 2 ** int(math.log2(_FREE_WORK / subject.work))))


def run(target: Target, request: Request) -> Run:
    chains = request.chains or usual_chains(target.subject, request.ess)
    ensemble, drawn = warmed_up(target, chains, request, is_batched=True)

    def draw(n: int, _: Tensor | None) -> Batch:
        moves: list[Transition] = []
        while len(moves) < n and not (moves and request.exhausted()):
            moves.append(ensemble.advance()[0])
            request.bar.update()
        theta = target.theta(torch.stack([move.state.z for move in moves], 1))
        return Batch(as_numpy(theta), as_numpy(torch.stack([move.diverged for move in moves], 1)))

    return lengthen(draw, ensemble, drawn or begun(ensemble, request), request)
