"""Markov chains guided by a mixture, and the evidence from them.

The chains' draws and the mixture's proposals together give it by bridge sampling
(Meng and Wong, Statistica Sinica 6, 831, 1996).
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchcal.devices import precise
from torchcal.inference.hamiltonian.transition import uniform
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.state import State
from torchcal.inference.tempered.mixture import Noise
from torchcal.inference.tempered.moves import Guidance, Moves, Populations, extended, proposals, take

_JUMPS = 16
_FEW_JUMPS = 2  # where hardly any is accepted, and the walks do the work
_HOPELESS_ACCEPTANCE = 0.03
_DRAWS_PER_ACCEPTED_JUMP = 0.7  # more would mostly repeat each other
_MOST_KEPT = 8

_BRIDGE_ITERATIONS = 100
_BRIDGE_TOLERANCE = 1e-4
_FEWEST_BATCHES = 16  # from which to estimate a spread


@dataclass(frozen=True)
class Chains:
    """Markov chains with a fixed kernel: a run of jumps, whose proposals are one batch, then a walk.

    Each tuple has an entry for each run of jumps, of shape (populations, chains, ...).
    """

    populations: Populations  # whose particles are the ends of the chains
    jumps: int  # in a run
    kept: int  # draws from a run, evenly spaced
    z: tuple[Tensor, ...] = ()
    log_ratios: tuple[Tensor, ...] = ()  # log(target / mixture) at the draws
    proposed: tuple[Tensor, ...] = ()  # the same at every proposal, accepted or not
    diverged: tuple[Tensor, ...] = ()

    @classmethod
    def starting_at(cls, populations: Populations, rows: Tensor) -> "Chains":
        """One chain from each of these particles, with the moves' sizes held from now on."""
        acceptance = populations.low_acceptance
        jumps = _JUMPS if acceptance > _HOPELESS_ACCEPTANCE else _FEW_JUMPS
        distinct = np.clip(_DRAWS_PER_ACCEPTED_JUMP * jumps * acceptance, 1, _MOST_KEPT)
        kept = 2 ** int(np.log2(distinct))  # which divides the run
        return cls(replace(populations, particles=take(populations.particles, rows), adapting=False), jumps, kept)

    @property
    def length(self) -> int:
        return self.kept * len(self.z)

    @property
    def cost(self) -> int:
        """The evaluations of one `advanced`, if its walk needs no gradient."""
        redraws = self.jumps // 2 if self.populations.redraws else 0
        return (self.jumps + 1 + redraws) * self.populations.particles.log_prior.numel()

    def advanced(self, moves: Moves) -> "Chains":
        """After one more run of jumps and a walk."""
        populations = self.populations
        ends = populations.particles
        count = ends.z.shape[1]
        noise = moves.noise_for_draws(populations.mixture, self.jumps * count)
        coins = uniform(ends.log_prior[:, None].expand(-1, 1 + self.jumps, -1), moves.generator)
        ends, drawn = moves.fits.run(
            _jumps, ends, populations.guidance, noise, coins, self.kept, rows=noise.choice.numel()
        )
        z, log_ratios, proposed = drawn
        populations, diverged = moves.walk(replace(populations, particles=ends))
        if populations.redraws:
            populations, _ = moves.redraw(populations, self.jumps // 2)
        is_last = torch.arange(self.kept, device=z.device) == self.kept - 1
        return replace(
            self,
            populations=populations,
            z=(*self.z, z),
            log_ratios=(*self.log_ratios, log_ratios),
            proposed=(*self.proposed, proposed),
            diverged=(*self.diverged, diverged[..., None] & is_last),
        )

    def expect(self, moves: Moves, length: int) -> None:
        """Prepares for growing to that length."""
        runs = (length - self.length) / self.kept
        moves.fits.expect(self.populations.particles.z.repeat(1, self.jumps, 1), runs, gradient=False)
        moves.expect(self.populations, jumps=0, walks=runs)

    def evidence(self) -> tuple[Tensor, Tensor]:
        """Each population's log Z, and its error."""
        return bridge(precise(torch.cat(self.log_ratios, 2)), precise(torch.cat(self.proposed, 2)))


def _jumps(
    fits: FitBatch, ends: State, guidance: Guidance, noise: Noise, coins: Tensor, kept: int
) -> tuple[State, tuple[Tensor, Tensor, Tensor]]:
    """Also gives this run's entries of `Chains.z`, `log_ratios` and `proposed`."""
    count = ends.z.shape[1]
    # Option 0 of a chain is where it is, and option j is its j-th proposal.
    options = extended(ends, proposals(fits, guidance.mixture, noise))
    log_ratio = guidance.log_ratio(options).unflatten(1, (-1, count))
    rows = _chosen_options(log_ratio, coins, kept) * count + torch.arange(count, device=coins.device)[:, None]
    z = options.z.take_along_dim(rows.flatten(1)[..., None], 1).unflatten(1, (count, -1))
    at_draws = log_ratio.flatten(1).gather(1, rows.flatten(1)).view_as(rows)
    return take(options, rows[..., -1]), (z, at_draws, log_ratio[:, 1:].mT)


def _chosen_options(log_ratio: Tensor, coins: Tensor, kept: int) -> Tensor:
    """(populations, chains, kept): the option that each chain is at, under Metropolis's rule for each in turn."""
    jumps = log_ratio.shape[1] - 1
    thresholds = log_ratio - coins.log()
    current = log_ratio[:, 0]
    option = torch.zeros_like(current, dtype=torch.long)
    chosen = []
    for jump in range(1, jumps + 1):
        accepted = thresholds[:, jump] > current
        current = torch.where(accepted, log_ratio[:, jump], current)
        option = option.masked_fill(accepted, jump)
        if jump % (jumps // kept) == 0:
            chosen.append(option)
    return torch.stack(chosen, 2)


def bridge(drawn: Tensor, proposed: Tensor) -> tuple[Tensor, Tensor]:
    """log Z and its error, from log(target / mixture) at the target's draws and the mixture's: (fits, chains, n)."""
    odds = math.log(drawn.shape[2] / proposed.shape[2])
    log_z = drawn.flatten(1).median(1).values[:, None, None]
    for _ in range(_BRIDGE_ITERATIONS):
        above = torch.sigmoid(proposed - log_z + odds).mean(2) / math.exp(odds)
        below = torch.sigmoid(log_z - drawn - odds).mean(2)
        change = (above.mean(1) / below.mean(1)).log().clamp(-50, 50)
        log_z = log_z + change[:, None, None]
        if not (change.abs() > _BRIDGE_TOLERANCE).any():
            break
    # A few chains are cut into lengths, so that there are enough batches to estimate a spread.
    pieces = min(math.ceil(_FEWEST_BATCHES / drawn.shape[1]), drawn.shape[2], proposed.shape[2])
    above, below = (
        torch.cat([piece.mean(2) for piece in torch.sigmoid(terms).tensor_split(pieces, 2)], 1)
        for terms in (proposed - log_z + odds, log_z - drawn - odds)
    )
    by_batch = above / above.mean(1, keepdim=True) - below / below.mean(1, keepdim=True)
    error = by_batch.std(1) / math.sqrt(by_batch.shape[1]) + change.abs()
    return log_z[:, 0, 0], error.nan_to_num(torch.inf, torch.inf)
