"""A design without groups, held as one dense block for each predictor and read in runs that fit in the cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations_with_replacement, pairwise

import numpy as np
import torch
from torch import Tensor

from torchcal.penalised.arrow import Arrow
from torchcal.penalised.design import Layout

_ROWS_PER_CHUNK = 2048


class DenseDesign(Layout):
    """The `blocks` have the first of the `size` columns, in turn. They may be in float32: products are in float64."""

    def __init__(self, blocks: Sequence[Tensor], size: int) -> None:
        super().__init__(np.full(size, -1))
        self.blocks = blocks
        self.spans = [slice(*ends) for ends in pairwise([0, *accumulate(block.shape[1] for block in blocks)])]

    def _chunks(self) -> Iterator[tuple[slice, list[Tensor]]]:
        for start in range(0, len(self.blocks[0]), _ROWS_PER_CHUNK):
            rows = slice(start, start + _ROWS_PER_CHUNK)
            yield rows, [block[rows].double() for block in self.blocks]

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return combinations_with_replacement(range(len(self.blocks)), 2)

    def times(self, coef: Tensor) -> Tensor:
        values = coef.new_empty(len(self.blocks), len(self.blocks[0]))
        for rows, blocks in self._chunks():
            for i, (block, span) in enumerate(zip(blocks, self.spans, strict=True)):
                torch.mv(block, coef[span], out=values[i, rows])
        return values.mT

    def transposed(self, values: Tensor) -> Tensor:
        total = values.new_zeros(self.size)
        for rows, blocks in self._chunks():
            for i, (block, span) in enumerate(zip(blocks, self.spans, strict=True)):
                total[span].addmv_(block.mT, values[rows, i])
        return total

    def gram(self, weights: Tensor) -> Arrow:
        total = weights.new_zeros(self.size, self.size)
        for rows, blocks in self._chunks():
            for i, j in self._pairs():
                total[self.spans[i], self.spans[j]] += blocks[i].mT @ (weights[rows, i, j, None] * blocks[j])
        return self.as_arrow(total.triu() + total.triu(1).mT)

    def as_arrow(self, matrix: Tensor) -> Arrow:
        return Arrow(matrix.new_zeros(1, 0, 0), matrix.new_zeros(1, 0, self.size), matrix)

    def leverages(self, matrix: Arrow) -> Tensor:
        values = matrix.corner.new_empty(len(self.blocks[0]), len(self.blocks), len(self.blocks))
        for rows, blocks in self._chunks():
            for i, j in self._pairs():
                products = torch.linalg.vecdot(blocks[i] @ matrix.corner[self.spans[i], self.spans[j]], blocks[j])
                values[rows, i, j] = values[rows, j, i] = products
        return values
