"""Looks for modes that annealing has lost.

Along a ridge, the particles of a small mode lag behind β, and resampling replaces them by those of the large one.
Explorers climb from the prior straight to the nearest peak, whatever its mass, and then spread out around it.
"""

from itertools import islice

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.hamiltonian.metric import Dense
from torchcal.inference.hamiltonian.transition import transition
from torchcal.inference.targets.ascent import ascent
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.state import State
from torchcal.inference.targets.target import seed_from
from torchcal.inference.tempered.moves import Moves, adapted, extended

_EXPLORERS = 16  # in each population
_CLIMBING_STEPS = 80
_TRANSITIONS = 24
_KEPT_TRANSITIONS = 16  # the last, once the steps have settled
_LEAPS = 5
_FIRST_STEP = 0.05  # in the particles' widths
_ACCEPTANCE = 0.6
COST = _EXPLORERS * (2 + _CLIMBING_STEPS + _TRANSITIONS * _LEAPS)  # evaluations, for each population


def explored(moves: Moves, particles: State) -> State | None:
    """Points that the explorers visit around their peaks, or None if the density has no gradient to follow."""
    fits = moves.fits
    if not fits.has_gradient(particles.z[:, :_EXPLORERS]):
        return None
    z = fits.draw(_EXPLORERS, np.random.default_rng(seed_from(moves.generator)))
    fits.expect(z, COST / _EXPLORERS, gradient=True)
    explorers = _climbed(fits, z)

    metric = Dense(particles.z.std(1).diag_embed())
    steps = torch.full_like(explorers.log_prior, _FIRST_STEP)
    visited = []
    for _ in range(_TRANSITIONS):
        move = transition(fits, explorers, metric, steps, _LEAPS, moves.generator)
        explorers = move.state
        steps = adapted(steps, move.acceptance, _ACCEPTANCE)
        visited.append(explorers)
    return extended(*visited[-_KEPT_TRANSITIONS:])


def _climbed(fits: FitBatch, z: Tensor) -> State:
    def density(rows: Tensor) -> State:
        return State(*(field.flatten(0, 1) for field in fits(rows.view_as(z))))

    state = density(z.flatten(0, 1))
    for higher in islice(ascent(density, state), _CLIMBING_STEPS):
        state = higher
    return State(*(field.unflatten(0, z.shape[:2]) for field in state))
