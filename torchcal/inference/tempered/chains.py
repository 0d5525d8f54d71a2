"""Markov chains guided by a mixture, and the evidence from them.

The chains' draws and the mixture's proposals together give it by bridge sampling
(Meng and Wong, Statistica Sinica 6, 831, 1996).
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.hamiltonian.transition import uniform
from torchcal.inference.targets.target import State
from torchcal.inference.tempered.annealing import extended, take
from torchcal.inference.tempered.moves import Moves


class Chains:
    """Markov chains with a fixed kernel: a run of jumps, whose proposals are one batch, then a walk."""

    def __init__(self, moves: Moves) -> None:
        self.moves = moves

    def start(self, state: State) -> None:
        self.state, self.length = state, 0
        acceptance = self.moves.low_acceptance
        self.jumps = 16 if acceptance > 0.03 else 2
        self.kept = 2 ** int(np.clip(np.log2(0.7 * self.jumps * acceptance + 1e-9), 0, 3))
        self.z: list[Tensor] = []  # each (fits, chains, kept, d)
        self.log_ratios: list[Tensor] = []
        self.proposed: list[Tensor] = []
        self.diverged: list[Tensor] = []

    def advance(self) -> None:
        moves, chains = self.moves, self.state.z.shape[1]
        options = extended(self.state, moves.proposals(self.jumps * chains))
        log_ratio = moves.log_ratio(options).unflatten(1, (-1, chains))
        thresholds = log_ratio - uniform(log_ratio, moves.generator).log()
        current, step = log_ratio[:, 0], torch.zeros_like(log_ratio[:, 0], dtype=torch.long)
        steps = []
        for jump in range(1, self.jumps + 1):
            accepted = thresholds[:, jump] > current
            current, step = torch.where(accepted, log_ratio[:, jump], current), step.masked_fill(accepted, jump)
            if jump % (self.jumps // self.kept) == 0:
                steps.append(step)
        rows = torch.stack(steps, 2) * chains + torch.arange(chains, device=step.device)[:, None]
        self.z.append(options.z.take_along_dim(rows.flatten(1)[..., None], 1).unflatten(1, (chains, -1)))
        self.log_ratios.append(log_ratio.flatten(1).gather(1, rows.flatten(1)).view_as(rows))
        self.proposed.append(log_ratio[:, 1:].mT)
        self.state, diverged = moves.walk(take(options, rows[..., -1]))
        if moves.redraws:
            self.state = moves.redraw(self.state, self.jumps // 2)[0]
        self.diverged.append(diverged[..., None] & (torch.arange(self.kept, device=step.device) == self.kept - 1))
        self.length += self.kept

    def evidence(self) -> tuple[Tensor, Tensor]:
        return bridge(torch.cat(self.log_ratios, 2).double(), torch.cat(self.proposed, 2).double())


def bridge(drawn: Tensor, proposed: Tensor) -> tuple[Tensor, Tensor]:
    """log Z and its error, from log(target / mixture) at the target's draws and the mixture's: (fits, chains, n)."""
    odds = math.log(drawn.shape[2] / proposed.shape[2])
    log_z = drawn.flatten(1).median(1).values[:, None, None]
    for _ in range(100):
        above = torch.sigmoid(proposed - log_z + odds).mean(2) / math.exp(odds)
        below = torch.sigmoid(log_z - drawn - odds).mean(2)
        change = (above.mean(1) / below.mean(1)).log().clamp(-50, 50)
        log_z = log_z + change[:, None, None]
        if not (change.abs() > 1e-4).any():
            break
    # A few chains are cut into lengths, so that there are enough batches to estimate a spread.
    pieces = min(math.ceil(16 / drawn.shape[1]), drawn.shape[2], proposed.shape[2])
    above, below = (
        torch.cat([piece.mean(2) for piece in torch.sigmoid(terms).tensor_split(pieces, 2)], 1)
        for terms in (proposed - log_z + odds, log_z - drawn - odds)
    )
    by_batch = above / above.mean(1, keepdim=True) - below / below.mean(1, keepdim=True)
    error = by_batch.std(1) / math.sqrt(by_batch.shape[1]) + change.abs()
    return log_z[:, 0, 0], error.nan_to_num(torch.inf, torch.inf)
