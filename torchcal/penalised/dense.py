"""A design without groups, which is read in runs of rows that fit in the cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations_with_replacement, pairwise

import numpy as np
import torch
from torch import Tensor

from torchcal.penalised.arrow import Arrow
from torchcal.penalised.design import Layout

_ROWS_PER_RUN = 2048
_ENTRIES_PER_LAUNCH = 2**25  # an accelerator gains nothing from its cache, and pays for each launch


def _runs(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    length = _ROWS_PER_RUN if device.type == "cpu" else max(_ROWS_PER_RUN, _ENTRIES_PER_LAUNCH // columns)
    return (slice(start, start + length) for start in range(0, rows, length))


class Stored:
    """Some columns. Their `values` may be in float32: products are in float64."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.width = values.shape[1]

    def at(self, rows: slice) -> Tensor:
        return self.values[rows].double()

    def times(self, coef: Tensor) -> Tensor:
        return torch.cat([self.at(rows) @ coef for rows in _runs(len(self.values), self.width, coef.device)])

    def transposed(self, vector: Tensor) -> Tensor:
        return torch.stack(
            [vector[rows] @ self.at(rows) for rows in _runs(len(vector), self.width, vector.device)]
        ).sum(0)


class Tabulated(Stored):
    """Columns whose rows are all among a few `values`. `index` says which each is."""

    def __init__(self, values: Tensor, index: Tensor) -> None:
        super().__init__(values.contiguous())
        self.index = index

    def to(self, device: torch.device) -> "Tabulated":
        return Tabulated(self.values.to(device), self.index.to(device))

    def at(self, rows: slice) -> Tensor:
        return self.values.index_select(0, self.index[rows])

    def times(self, coef: Tensor) -> Tensor:
        return (self.values @ coef).index_select(0, self.index)

    def transposed(self, vector: Tensor) -> Tensor:
        return self.index.bincount(vector, len(self.values)) @ self.values


class DenseDesign(Layout):
    """Each of the `predictors` is some sets of columns. Together they are the first of the `size` columns, in turn."""

    def __init__(self, predictors: Sequence[Sequence[Stored]], rows: int, size: int) -> None:
        super().__init__(np.full(size, -1), predictors[0][0].values.device)
        self.predictors = predictors
        self.rows = rows
        widths = (sum(part.width for part in parts) for parts in predictors)
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(widths)])]

    def blocks(self, rows: slice) -> list[Tensor]:
        """These rows of each predictor's own columns."""
        found = ([part.at(rows) for part in parts] for parts in self.predictors)
        return [torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in found]

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return combinations_with_replacement(range(len(self.predictors)), 2)

    def times(self, coef: Tensor) -> Tensor:
        values = coef.new_zeros(len(self.predictors), self.rows)
        for total, parts, span in zip(values, self.predictors, self.spans, strict=True):
            for part, own in zip(parts, coef[span].split([part.width for part in parts]), strict=True):
                total += part.times(own)
        return values.mT

    def transposed(self, values: Tensor) -> Tensor:
        pairs = zip(self.predictors, values.mT.contiguous(), strict=True)
        found = torch.cat([part.transposed(vector) for parts, vector in pairs for part in parts])
        return torch.nn.functional.pad(found, (0, self.size - len(found)))

    def gram(self, weights: Tensor) -> Arrow:
        total = weights.new_zeros(self.size, self.size)
        for rows in _runs(self.rows, self.size, self.device):
            blocks = self.blocks(rows)
            for i, j in self._pairs():
                total[self.spans[i], self.spans[j]] += blocks[i].mT @ (weights[rows, i, j, None] * blocks[j])
        return self.as_arrow(total.triu() + total.triu(1).mT)

    def as_arrow(self, matrix: Tensor) -> Arrow:
        return Arrow(matrix.new_zeros(1, 0, 0), matrix.new_zeros(1, 0, self.size), matrix)

    def leverages(self, matrix: Arrow) -> Tensor:
        values = matrix.corner.new_empty(self.rows, len(self.predictors), len(self.predictors))
        for rows in _runs(self.rows, self.size, self.device):
            blocks = self.blocks(rows)
            for i, j in self._pairs():
                products = torch.linalg.vecdot(blocks[i] @ matrix.corner[self.spans[i], self.spans[j]], blocks[j])
                values[rows, i, j] = values[rows, j, i] = products
        return values
