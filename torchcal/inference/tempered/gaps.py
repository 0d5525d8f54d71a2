"""The widest gap in each column of some points, which shows where modes part, and how to step between them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.inference.hamiltonian.transition import uniform

_WIDE = 1.0  # standard deviations
_FEWEST_BEYOND = 4  # points, since a tail has gaps too


class Gaps(NamedTuple):
    z: Tensor  # (populations, points, ndim)
    order: Tensor  # of the points, in each column
    below: Tensor  # (populations, ndim): the number of points below the gap
    is_wide: Tensor

    @classmethod
    def of(cls, z: Tensor) -> "Gaps":
        ordered, order = z.sort(1)
        inner = ordered[:, _FEWEST_BEYOND - 1 : z.shape[1] - _FEWEST_BEYOND + 1]
        width, place = (inner.diff(dim=1) / z.std(1, keepdim=True)).nan_to_num(0).max(1)
        return cls(z, order, place + _FEWEST_BEYOND, width > _WIDE)

    def sides(self) -> Tensor:
        """Like z: 1 above a wide gap, and otherwise 0."""
        return ((self.order.argsort(1) >= self.below[:, None]) & self.is_wide[:, None]).to(self.z)

    def steps(self, count: int, generator: torch.Generator) -> Tensor:
        """(populations, count, ndim), each as likely as its opposite.

        A step is the difference between two points that a wide gap parts, in the gap's column alone or in all of them.
        """
        z = self.z
        populations, points, ndim = z.shape
        column = torch.multinomial(self.is_wide.to(z) + 1e-6, count, replacement=True, generator=generator)
        below = self.below.gather(1, column)
        first, second, direction, extent = uniform(z.new_empty(4, populations, count), generator)
        population = torch.arange(populations, device=z.device)[:, None]
        low, high = (
            z[population, self.order[population, rank.long().clamp(max=points - 1), column]]
            for rank in (first * below, below + second * (points - below))
        )
        moves = (extent < 0.5)[..., None] | (column[..., None] == torch.arange(ndim, device=z.device))
        return (direction - 0.5).sign()[..., None] * (high - low) * moves
