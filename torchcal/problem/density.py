"""The compiled likelihood of a whole problem, on rows of θ."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.declarations import Constraint
from torchcal.execution import Setup
from torchcal.modes import default_dtype
from torchcal.problem.group import Group, grouped
from torchcal.problem.learned import LearnedGroup
from torchcal.problem.predictions import Placed, Predictions

_ENTRIES_PER_CHUNK = 2**22


class Density(nn.Module):
    """Its methods take (rows, ndim) and may give NaN, which stays in its own row."""

    groups: Any

    def __init__(self, constraints: Sequence[Constraint], setup: Setup) -> None:
        super().__init__()
        starts = np.cumsum([0, *map(len, constraints)])
        self.slices = [slice(start, end) for start, end in pairwise(starts)]
        placed = [Placed(constraint, i, starts[i]) for i, constraint in enumerate(constraints)]
        self.predictions = Predictions(placed, setup)
        rows = self.predictions(setup.probes[:3])
        self.groups = nn.ModuleList(
            (LearnedGroup if members[0].is_learned else Group)(members, setup, rows) for members in grouped(placed)
        )
        self.predictions.gives_scale = any("ym_scale" in piece.reads for g in self.groups for piece in g.pieces)

        views = [view for group in self.groups for view in group.views]
        entries = starts[-1] + sum(
            v.structure.entries_per_row + v.base_varies * v.structure.block_entries for v in views
        )
        entries += sum(getattr(module, "work_per_row", 0) for module in (*self.predictions.modules(), *self.groups))
        self.entries, self.factored = entries, sum(v.base_varies * v.structure.block_entries for v in views)
        self._size_chunks()

    def _size_chunks(self) -> None:
        # On a CPU, dense blocks are built and factored twice as fast in chunks that stay in the cache.
        on_cpu = all(buffer.is_cpu for buffer in self.buffers())
        self.chunk_rows = max(1, int(_ENTRIES_PER_CHUNK // (self.entries + 7 * on_cpu * self.factored)))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)._size_chunks()
        return self

    def _sum(self, score: Callable[..., Tensor], groups: Sequence[Group], theta: Tensor) -> Tensor:
        if len(theta) > self.chunk_rows:
            return torch.cat([self._sum(score, groups, chunk) for chunk in theta.split(self.chunk_rows)])
        if not groups or not len(theta):
            return 0 * theta.sum(-1)
        with default_dtype(theta.dtype):
            rows = self.predictions(theta)
            first, *others = (score(group, theta, rows) for group in groups)
            return sum(others, first)

    def forward(self, theta: Tensor) -> Tensor:
        def weighted(group: Group, *arguments: Any) -> Tensor:
            return group(*arguments) if group.weight == 1 else group.weight * group(*arguments)

        return self._sum(weighted, [group for group in self.groups if group.weight], theta)

    def unweighted(self, theta: Tensor) -> Tensor:
        return self._sum(lambda group, *arguments: group(*arguments), self.groups, theta)

    def chi2(self, theta: Tensor) -> Tensor:
        return self._sum(lambda group, *arguments: group.chi2(*arguments), self.groups, theta)

    def group_of(self, constraint: int) -> Group | None:
        """None for a constraint that has no active point."""
        number = range(len(self.slices))[constraint]
        return next((group for group in self.groups if number in group.numbers), None)


@contextmanager
def networks_on_the_cpu(density: Density, constraints: Sequence[Constraint], like: Tensor) -> Iterator[None]:
    """Compiling is done on the CPU in float64, but the user's networks have followed `density` to `like`."""
    has_moved = not like.is_cpu or like.dtype != torch.float64
    shared = nn.ModuleList(set(density.modules()) & set(nn.ModuleList(constraints).modules()) if has_moved else [])
    try:
        shared.to("cpu", torch.float64)
        yield
    finally:
        shared.to(like)
