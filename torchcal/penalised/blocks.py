"""Sparse symmetric matrices as stacks of their diagonal blocks."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from torchcal.memory import require_entries


def components(size: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A label for each of `size` nodes, shared by those that the edges connect."""
    edges = sparse.coo_array((np.ones(len(first), dtype=bool), (first, second)), shape=(size, size))
    return connected_components(edges, directed=False)[1].astype(np.int64)


def rank_within(labels: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same label."""
    counts = np.bincount(labels)
    rank = np.empty(len(labels), dtype=np.int64)
    rank[np.argsort(labels, kind="stable")] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    return rank


class Blocks:
    """The sets of indices that entries at (row, column) connect."""

    def __init__(self, size: int, row: np.ndarray, column: np.ndarray) -> None:
        self.size = size
        self.label = components(size, row, column)
        self.rank = rank_within(self.label)
        self.width = np.bincount(self.label)[self.label]
        widest = self.width.max(initial=0)
        require_entries(8.0 * widest**2, f"A matrix joins {widest} entries into one dense block, which")

    def by_width(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each width: the blocks' indices, as (blocks, width), and each index's block among them, or −1."""
        for width in np.unique(self.width):
            found = np.flatnonzero(self.width == width)
            members = found[np.argsort(self.label[found], kind="stable")].reshape(-1, width)
            block = np.full(self.size, -1)
            block[members] = np.arange(len(members))[:, None]
            yield members, block

    def stack(
        self, layer: np.ndarray, row: np.ndarray, column: np.ndarray, value: np.ndarray, shape: Sequence[int]
    ) -> np.ndarray:
        """(*shape, width): the sum of the entries, each in its `layer`. A negative layer drops one."""
        stacked = np.zeros((*shape, shape[1]))
        kept = layer >= 0
        np.add.at(stacked, (layer[kept], self.rank[row[kept]], self.rank[column[kept]]), value[kept])
        return stacked


def scattered(size: int, stacks: Sequence[tuple[np.ndarray, np.ndarray]]) -> sparse.csr_array:
    """The sparse matrix with these (indices, stacked blocks). A negative index drops its row and column."""
    parts = [np.broadcast_arrays(members[:, :, None], members[:, None], values) for members, values in stacks]
    row, column, value = (np.concatenate([part[i].ravel() for part in parts]) for i in range(3))
    kept = (row >= 0) & (column >= 0) & (value != 0)
    return sparse.csr_array((value[kept], (row[kept], column[kept])), shape=(size, size))
