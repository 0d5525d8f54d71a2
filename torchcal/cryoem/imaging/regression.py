"""Least squares in every voxel, for many systems of weights, in as few passes as the memory allows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.cryoem.imaging import budget, ranks
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.stream import Stream
from torchcal.ops.voxel import Slices, channels_of, fresh, new_solution, voxel_insert, voxel_solve_into
from torchcal.progress import progress_bar

# From particles and a range of systems to the data and density tables, as (particles, bands, systems, columns).
Tables = Callable[[Tensor, slice], tuple[Tensor, Tensor]]
Advance = Callable[[int], object]  # the progress bar, by a number of images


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
        stream = self.stream
        held = self.held + stream.room
        self.chunk, self.depth = budget.cut(
            stream.budget, self.lattice.size, self.systems, self.terms, self.kept, held, stream.device
        )

    def solve(
        self, tables: Tables, band: Tensor | None = None, ridge: float = 0.0, both: bool = False
    ) -> Iterator[Solution]:
        """The solution of each system in turn. `band` gives each shell's band of the tables."""
        lattice = self.lattice
        band_of = torch.zeros_like(lattice.shell_of_square) if band is None else band[lattice.shell_of_square]
        chunks = range(0, self.systems, self.chunk)
        rank, count = ranks.place()
        images = len(chunks) * math.ceil(lattice.size / self.depth) * len(self.stream.particles) / count
        with progress_bar("Inserting particles", images, rank == 0) as bar:
            for start in chunks:
                systems = slice(start, min(start + self.chunk, self.systems))
                whole = self._solved(tables, systems, band_of, ridge, both, bar.update)
                for i in range(systems.stop - start):
                    yield Solution([values[i] for values, _ in whole], [weights[i] for _, weights in whole])
                del whole

    def _solved(
        self, tables: Tables, systems: slice, band_of: Tensor, ridge: float, both: bool, advance: Advance
    ) -> list[tuple[Tensor, Tensor]]:
        """A slab at a time, all in the same memory, since new pages cost five times as much as clearing old ones."""
        lattice = self.lattice
        count = systems.stop - systems.start
        whole = [new_solution(count, self.kept, lattice.shape, torch.device("cpu")) for _ in range(2 + both)]
        shape = self.depth, *lattice.shape[1:], count * channels_of(self.terms)
        memory = [fresh(shape, torch.float64, self.stream.device) for _ in range(2)]
        for first in range(0, lattice.size, self.depth):
            one, other = grids = [grid[: lattice.size - first].zero_() if first else grid for grid in memory]
            self._insert(grids, tables, systems, first, band_of, advance)
            for solution, grid in zip(whole, grids, strict=False):
                voxel_solve_into(*solution, ranks.total(grid), self.terms, ridge, first)
            if both:
                voxel_solve_into(*whole[2], one.add_(other), self.terms, ridge, first)
        return whole

    def _insert(
        self, grids: list[Tensor], tables: Tables, systems: slice, first: int, band_of: Tensor, advance: Advance
    ) -> None:
        stream = self.stream
        lattice = self.lattice
        channels = grids[0].shape[-1]
        band_of = band_of.to(stream.device)
        per_particle = 32 * (int(band_of.max()) + 1) * channels  # the tables, and what makes them
        for half, batch in stream:
            step = max(1, min(stream.room // 2, 2**27) // per_particle)
            for part in (slice(i, i + step) for i in range(0, len(batch.rows), step)):
                data, density = (table.flatten(2).to(grids[0]) for table in tables(batch.rows[part], systems))
                for turn in stream.symmetry:
                    slices = Slices(lattice.pad * batch.planes[part] @ turn, data, density, band_of, first)
                    voxel_insert(grids[half], batch.values[part], batch.weights[part], slices)
            advance(len(batch.rows))


def unweighted(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
    ones = torch.ones(len(rows), 1, 1, 1, dtype=torch.float64)
    return ones, ones


def averages(solution: Solution, lattice: Lattice) -> list[Tensor]:
    """The real maps of the weighted averages."""
    return [lattice.to_map(values[0] * lattice.observed(weight)) for values, weight in zip(*solution, strict=True)]
