"""Recognises a separable process on a complete grid with equal noise, which need not be dense."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy, as_tensor
from torchcal.execution import Call, Calls, Setup
from torchcal.linalg.indexing import joined
from torchcal.problem.predictions import Placed

_ROUNDING = 4e-16  # by which equal errors may differ after the delta method


class Grid(NamedTuple):
    cells: np.ndarray  # the point in each cell, row by row
    sides: list[list[Call]]  # for A and for B, the calls whose product it is


def separable_grid(placed: Sequence[Placed], active: np.ndarray) -> Grid | None:
    matrices = [term for p in placed for term in p.constraint.terms if term.kind == "matrix"]
    if len(placed) != 1 or len(matrices) != 1 or not (parts := matrices[0].separated()):
        return None
    (p,) = placed
    (term,) = matrices
    constraint = p.constraint
    diagonals = [t for t in constraint.terms if t.kind == "diag"]
    errors = np.concatenate([as_numpy(c.y_err) for c in p.comparisons])[constraint.active] * constraint.statistical
    has_noise = bool(errors[0] or diagonals)
    is_equal = np.ptp(errors) <= _ROUNDING * errors[0] and all(t.is_uniform for t in diagonals)
    spans_all = all(len(p.support(t)) == len(p.comparisons) for t in (term, *diagonals))
    if not (has_noise and is_equal and spans_all):
        return None
    points = joined([p.points_of[c] for c in p.support(term)])
    kept = np.isin(points, active)
    x = as_numpy(p.context(term).x).reshape(len(points), -1)[kept]
    sides = []
    indices = []
    for columns, factors in parts:
        _, first, index = np.unique(x[:, columns], axis=0, return_index=True, return_inverse=True)
        read = {"x": as_tensor(x[first])}.__getitem__
        sides.append([Call(fn, params, first, f"the term {term}", read, matrix=True) for fn, params in factors])
        indices.append(index.ravel())
    m, n = (len(side[0].points) for side in sides)
    cell = indices[0] * n + indices[1]
    return Grid(points[kept][np.argsort(cell)], sides) if len(np.unique(cell)) == len(cell) == m * n else None


class GridPieces(nn.Module):
    """Stands in for the matrix terms' `Pieces`, and gives the two small matrices."""

    def __init__(self, grid: Grid, setup: Setup) -> None:
        super().__init__()
        self.supports = [grid.cells]
        self.shape = tuple(len(side[0].points) for side in grid.sides)
        self.reads = set[str]()
        self.sides: Modules[Modules[Calls]] = Modules(
            Modules(Calls([call], setup) for call in side) for side in grid.sides
        )
        self.varying = [0] if any(calls.varying for side in self.sides for calls in side) else []

    def forward(self, theta: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([reduce(torch.mul, [calls(theta, rows) for calls in side]) for side in self.sides], 1)
