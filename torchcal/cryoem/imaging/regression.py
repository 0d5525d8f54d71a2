"""Least squares in every voxel, for many systems of weights, in as few passes as the memory allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.cryoem.imaging import budget, ranks
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.stream import Stream
from torchcal.ops.voxel import Slices, fresh, voxel_insert, voxel_solve
from torchcal.progress import progress_bar

# From particles and a range of systems to the data and density tables, as (particles, bands, systems, columns).
Tables = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


class Solution(NamedTuple):
    """Of one system, from half-set 1, half-set 2, and both if that was asked for."""

    values: list[Tensor]  # each the weighted average, and then the coefficients that were kept
    weights: list[Tensor]


@dataclass
class Regression:
    """A plan that fits the stream's budget, with `held` bytes set aside. Making one refuses what cannot fit."""

    stream: Stream
    lattice: Lattice
    systems: int = 1
    terms: int = 1
    kept: int = 0
    held: int = 0

    def __post_init__(self) -> None:
        held = self.held + self.stream.room
        self.chunk, self.depth = budget.cut(
            self.stream.budget, self.lattice.size, self.systems, self.terms, self.kept, held
        )

    def solve(
        self, tables: Tables, band: Tensor | None = None, ridge: float = 0.0, both: bool = False
    ) -> Iterator[Solution]:
        """The solution of each system in turn. `band` gives each shell's band of the tables."""
        lattice = self.lattice
        band_of = torch.zeros_like(lattice.shell_of_square) if band is None else band[lattice.shell_of_square]
        chunks = range(0, self.systems, self.chunk)
        slabs = range(0, lattice.size, self.depth)
        rank, count = ranks.place()
        images = len(chunks) * len(slabs) * len(self.stream.particles) / count
        with progress_bar("Inserting particles", images, rank == 0) as self.bar:
            for start in chunks:
                systems = slice(start, min(start + self.chunk, self.systems))
                if len(slabs) == 1:
                    whole = list(self._slab(tables, systems, 0, band_of, ridge, both))
                else:
                    shapes = ((1, 1 + self.kept, *lattice.shape), torch.complex64), ((1, *lattice.shape), torch.float32)
                    whole = [[torch.empty(shape, dtype=dtype) for shape, dtype in shapes] for _ in range(2 + both)]
                    for first in slabs:
                        for i, parts in enumerate(self._slab(tables, systems, first, band_of, ridge, both)):
                            for to, part in zip(whole[i], parts, strict=True):
                                to[..., first : first + self.depth, :, :] = part
                for i in range(systems.stop - start):
                    yield Solution([values[i] for values, _ in whole], [weights[i] for _, weights in whole])
                del whole

    def _slab(
        self, tables: Tables, systems: slice, first: int, band_of: Tensor, ridge: float, both: bool
    ) -> Iterator[list[Tensor]]:
        def solved(grid: Tensor) -> list[Tensor]:
            return [part.cpu() for part in voxel_solve(grid, self.terms, ridge, self.kept)]

        one, other = self._moments(tables, systems, first, band_of)
        yield from map(solved, (one, other))
        if both:
            one += other
            del other  # the last solution takes its memory
            yield solved(one)

    def _moments(self, tables: Tables, systems: slice, first: int, band_of: Tensor) -> list[Tensor]:
        stream = self.stream
        lattice = self.lattice
        channels = (systems.stop - systems.start) * self.terms * (self.terms + 5) // 2
        shape = min(self.depth, lattice.size - first), *lattice.shape[1:], channels
        grids = [fresh(shape, torch.float64, stream.device) for _ in range(2)]
        band_of = band_of.to(stream.device)
        per_particle = 32 * (int(band_of.max()) + 1) * channels  # the tables, and what makes them
        for half, batch in stream:
            step = max(1, min(stream.room // 2, 2**27) // per_particle)
            for part in (slice(i, i + step) for i in range(0, len(batch.rows), step)):
                data, density = (table.flatten(2).to(grids[0]) for table in tables(batch.rows[part], systems))
                for turn in stream.symmetry:
                    slices = Slices(lattice.pad * batch.planes[part] @ turn, data, density, band_of, first)
                    voxel_insert(grids[half], batch.values[part], batch.weights[part], slices)
            self.bar.update(len(batch.rows))
        return [ranks.total(grid) for grid in grids]


def unweighted(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
    ones = torch.ones(len(rows), 1, 1, 1, dtype=torch.float64)
    return ones, ones


def averages(solution: Solution, lattice: Lattice) -> list[Tensor]:
    """The real maps of the weighted averages."""
    return [lattice.to_map(values[0] * lattice.observed(weight)) for values, weight in zip(*solution, strict=True)]
