"""How many chains and particles fill a device.

Only the kind of device and the problem's cost count, and never the clock or the free memory, so a seed repeats a run.
"""

import math

import torch
from torch import Tensor

from torchcal.inference.convergence import MANY_CHAINS, SUPERCHAINS, is_nested
from torchcal.inference.targets.subject import Subject
from torchcal.memory import entries_per_chunk

_FREE_NUMBERS = 2**21  # that a GPU's kernel goes through in a few times what its launch takes anyway
_FEW_CHAINS = (8, 64)
_MOST_CHAINS = 4096
_LEAST_ESS_PER_CHAIN = 12  # so that chains in separate modes, which count as one draw each, fall far short of `ess`
_SHORTEST_OF_MANY = 20  # draws, from which to estimate an autocorrelation


def free_rows(subject: Subject) -> float:
    """How many an accelerator evaluates in about the time of one. For a CPU it is none."""
    if subject.like.is_cpu or subject.is_looped or not subject.differentiable:
        return 0
    entries = entries_per_chunk(subject.like.device) / subject.chunk_rows
    return _FREE_NUMBERS / max(subject.work, entries)


def filling_chains(subject: Subject, ess: float) -> int:
    """For an accelerator: many short chains if it has room and enough draws are wanted, or else a few long ones."""
    rows = free_rows(subject)
    chains = min(rows, ess / _LEAST_ESS_PER_CHAIN, _MOST_CHAINS)
    if chains < MANY_CHAINS:
        fewest, most = _FEW_CHAINS
        chains = max(fewest, min(rows, most if ess >= 2000 else most / 2))
    return 2 ** int(math.log2(chains))


def shortest_chain(chains: int, alone: int) -> int:
    """In draws. `alone` is what a chain needs if R-hat judges it by itself."""
    return _SHORTEST_OF_MANY if is_nested(chains) else alone


def leaders(chains: int, device: torch.device) -> Tensor:
    """For each chain, which of the distinct starts it takes. Nested R-hat needs one start for a whole superchain."""
    return torch.arange(chains, device=device) // (chains // SUPERCHAINS if is_nested(chains) else 1)
