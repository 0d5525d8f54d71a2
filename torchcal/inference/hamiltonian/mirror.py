"""Carries angles across the cut in their circle, where no trajectory can go."""

import torch

from torchcal.arrays import as_tensor
from torchcal.inference.hamiltonian.transition import choose, uniform
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import Target


def mirrored(target: Target, state: State, generator: torch.Generator) -> State:
    """A Metropolis move of one angle in each row, to as far from the cut on its other side.

    Angles near the cut are the likeliest to be chosen, by a rule that the move itself leaves as it is.
    """
    columns, middles = target.subject.angles
    if not len(columns):
        return state
    places = torch.as_tensor(columns, device=state.z.device)
    offsets = state.z[:, places] - as_tensor(middles, state.z)
    chosen = choose(offsets.abs(), uniform(offsets, generator))[:, None]
    proposal = target(state.z.scatter_add(1, places[chosen], -2 * offsets.gather(1, chosen)))
    gain = proposal.log_density() - state.log_density()
    return proposal.where(uniform(gain, generator).log() < gain, state)
