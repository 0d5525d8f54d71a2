"""Explores a small distant mode, of which the chains have too few distinct draws to show a mixture its shape."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.agreement import DistantModes
from torchcal.inference.tempered.mixture import Mixture
from torchcal.inference.tempered.moves import Moves, Populations

_SCOUTS = 128
_WALKS = 24  # of which the first half only spread the scouts out


def scouted(draws: Tensor, beta: Tensor, moves: Moves) -> dict[int, Tensor]:
    """Points all over the small modes, for each population whose `draws` have any. They serve only to teach."""
    rows = as_numpy(draws)
    modes = [DistantModes.of(own) for own in rows]
    visits = [np.flatnonzero(mode.hold(own)) for mode, own in zip(modes, rows, strict=True)]
    if not any(map(len, visits)):
        return {}
    evenly = np.arange(_SCOUTS) / _SCOUTS
    starts = [
        own[found[(evenly * len(found)).astype(int)]] if len(found) else own[(evenly * len(own)).astype(int)]
        for own, found in zip(draws, visits, strict=True)
    ]
    scouts = replace(Populations.at_prior(moves.fits(torch.stack(starts), gradient=False)), beta=beta)

    trail = []
    for walk in range(1, _WALKS + 1):
        before = scouts.particles
        # They start as copies of a few points, so at first they count for little, and the shape is nearly diagonal.
        weights = torch.full_like(before.log_prior, walk * draws.shape[-1] / 2 / _SCOUTS)
        scouts, _ = moves.walk(scouts.guided_by(Mixture.single(before.z, weights)))
        stayed = np.stack([mode.hold(own) for mode, own in zip(modes, as_numpy(scouts.particles.z), strict=True)])
        scouts = replace(scouts, particles=scouts.particles.where(torch.as_tensor(stayed, device=beta.device), before))
        trail.append(scouts.particles.z)
    points = torch.cat(trail[_WALKS // 2 :], 1)
    return {population: points[population] for population, found in enumerate(visits) if len(found)}
