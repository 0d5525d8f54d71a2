"""The compiled likelihood of a whole problem, on rows of θ."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Modules
from torchcal.declarations import Constraint
from torchcal.execution import Setup
from torchcal.execution.compiled import Compiled
from torchcal.internals import Movable
from torchcal.memory import entries_per_chunk, keep_freed_arrays
from torchcal.models import Model
from torchcal.problem.domain import Domain
from torchcal.problem.group import Group, grouped
from torchcal.problem.learned import LearnedGroup
from torchcal.problem.predictions import Placed, Predictions

# On a CPU, dense blocks are built and factored twice as fast in chunks that stay in the cache. So their entries count
# this many times more.
_BLOCK_SURCHARGE = 7


class Density(Movable):
    """The models and the groups of terms. An `Evaluation` runs them."""

    def __init__(self, constraints: Sequence[Constraint], setup: Setup) -> None:
        super().__init__()
        starts = np.cumsum([0, *map(len, constraints)])
        self.slices = [slice(start, end) for start, end in pairwise(starts)]
        placed = [Placed(constraint, i, starts[i]) for i, constraint in enumerate(constraints)]
        self.predictions = Predictions(placed, setup)
        rows = self.predictions(setup.probes[:3])
        self.groups: Modules[Group] = Modules(
            (LearnedGroup if members[0].is_learned else Group)(members, setup, rows) for members in grouped(placed)
        )
        self.predictions.gives_scale = any("ym_scale" in piece.reads for g in self.groups for piece in g.pieces)

        models = [m for m in nn.ModuleList(constraints).modules() if isinstance(m, Model) and m.domain is not None]
        self.domains: Modules[Domain] = Modules(Domain(model, setup) for model in models)

        views = [view for group in self.groups for view in group.views]
        self.factored = sum(view.structure.block_entries for view in views if view.base_varies)
        self.entries = starts[-1] + self.factored + sum(view.structure.entries_per_row for view in views)
        self.entries += sum(part.work_per_row for part in self.compiled())
        self.moved()
        keep_freed_arrays()

    def compiled(self) -> list[Compiled]:
        return [module for module in self.modules() if isinstance(module, Compiled)]

    def moved(self) -> None:
        device = self.predictions.stand_in.device
        entries = self.entries + (_BLOCK_SURCHARGE * self.factored if device.type == "cpu" else 0)
        self.chunk_rows = max(1, int(entries_per_chunk(device) // entries))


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
