"""The posterior covariance of a fit's coefficients, in a form whose size is linear in the number of groups."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.io.savable import Record
from torchcal.penalised.blocks import Blocks

_ENTRIES_PER_CHUNK = 2**21


@dataclass(frozen=True, eq=False)
class CoefficientCovariance:
    """V = local + root rootᵀ, with `local` block diagonal."""

    local: sparse.csr_array
    root: np.ndarray

    def diagonal(self) -> np.ndarray:
        return self.local.diagonal() + np.square(self.root).sum(1)

    def dense(self) -> np.ndarray:
        return self.local.toarray() + self.root @ self.root.T

    def blocks(self, members: np.ndarray) -> np.ndarray:
        """(blocks, width, width): the covariance within each row of `members`, which holds columns' numbers."""
        return self._local_blocks(members) + self.root[members] @ self.root[members].mT

    def _local_blocks(self, members: np.ndarray) -> np.ndarray:
        left, right = np.broadcast_arrays(members[:, :, None], members[:, None])
        return self.local[left.ravel(), right.ravel()].reshape(left.shape)

    def times(self, matrix: np.ndarray) -> np.ndarray:
        return self.local @ matrix + self.root @ (self.root.T @ matrix)

    def scaled(self, factor: float) -> "CoefficientCovariance":
        return CoefficientCovariance(factor * self.local, factor**0.5 * self.root)

    def of_matrix(self, rows: sparse.csr_array) -> np.ndarray:
        """xᵀV x for each row x."""
        return ((rows @ self.local) * rows).sum(1) + np.square(rows @ self.root).sum(1)

    def of_rows(self, values: Tensor, columns: Tensor) -> Tensor:
        """xᵀV x for each row x, which has these `values`, (..., rows, width), in these `columns`. Differentiable."""
        places = as_numpy(columns)
        by_level = (places != places[:1]).any(0)  # the others are in the same column on every row
        in_blocks = (np.diff(self.local.indptr) > 0)[places].any(0)
        shared_root = as_tensor(self.root[places[:1, ~by_level].ravel()], values)

        def of_chunk(x: Tensor, at: np.ndarray) -> Tensor:
            own_root = as_tensor(self.root[at[:, by_level]], x)
            spread = x[..., ~by_level] @ shared_root + (x[..., by_level, None] * own_root).sum(-2)
            variance = spread.square().sum(-1)
            if in_blocks.any():
                blocks = as_tensor(self._local_blocks(at[:, in_blocks]), x)
                variance = variance + (x[..., in_blocks, None] * blocks * x[..., None, in_blocks]).sum((-2, -1))
            return variance

        entries = (1 + by_level.sum()) * self.root.shape[1] + in_blocks.sum() ** 2
        length = max(1, _ENTRIES_PER_CHUNK // max(1, int(entries)))
        chunks = (slice(start, start + length) for start in range(0, len(places), length))
        return torch.cat(
            [values[..., :0, :].sum(-1), *(of_chunk(values[..., rows, :], places[rows]) for rows in chunks)], -1
        )

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, size): normal draws about zero."""
        draws = rng.standard_normal((count, self.root.shape[1])) @ self.root.T
        for members, _ in Blocks(len(self.root), *self.local.nonzero()).by_width():
            values, vectors = np.linalg.eigh(self._local_blocks(members))
            roots = vectors * np.sqrt(values.clip(0))[:, None]
            draws[:, members] += (roots @ rng.standard_normal((*members.shape, count))).transpose(2, 0, 1)
        return draws

    def record(self) -> Record:
        local = self.local.tocoo()
        return {"local": {"values": local.data, "rows": local.row, "columns": local.col}, "root": self.root}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        entries = record["local"]
        size = len(record["root"])
        local = sparse.csr_array((entries["values"], (entries["rows"], entries["columns"])), (size, size))
        return cls(local, record["root"])
