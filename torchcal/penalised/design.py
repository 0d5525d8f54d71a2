"""Finds the arrowhead in a model matrix, and multiplies by it in that form."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.memory import require_entries
from torchcal.penalised.arrow import Arrow
from torchcal.penalised.blocks import components, rank_within, scattered

_ALWAYS_DENSE = 32  # columns


def find_atoms(matrices: Sequence[sparse.csr_array], unit: np.ndarray) -> np.ndarray:
    """Each column's atom, or −1 on the border, such that no row touches two atoms. Columns of a `unit` stay together.

    The units that touch most rows move to the border, for as long as that could lower the cost of a factorisation.
    """
    n, p = matrices[0].shape
    best = np.full(p, -1)
    least = _cost(n, 0, 0, p)
    if p <= _ALWAYS_DENSE:
        return best
    widths = np.bincount(unit)
    membership = sparse.csr_array((np.ones(p, dtype=bool), (np.arange(p), unit)))
    touches = sum(matrix.astype(bool) for matrix in matrices) @ membership
    degree = np.bincount(touches.indices, minlength=len(widths))
    order = np.argsort(-degree, kind="stable")
    row = np.repeat(np.arange(n), np.diff(touches.indptr))
    touched = touches.indices
    moved = int((degree > n / 2).sum())
    while moved < len(order) and _cost(n, 1, 1, widths[order[:moved]].sum()) < least:
        shared = np.zeros(len(widths), dtype=bool)
        shared[order[:moved]] = True
        kept = ~shared[touched]
        row = row[kept]
        touched = touched[kept]
        same_row = row[1:] == row[:-1]
        atom = np.where(shared, -1, components(len(widths), touched[1:][same_row], touched[:-1][same_row]))[unit]
        sizes = np.bincount(atom[atom >= 0])
        # Atoms are padded to one width, so a few wide ones are cheaper on the border.
        limits, counts = np.unique(sizes[sizes > 0], return_counts=True)
        costs = _cost(n, np.cumsum(counts), limits, p - np.cumsum(limits * counts))
        if costs.min() < least:
            best = np.where((atom >= 0) & (sizes[atom] <= limits[costs.argmin()]), atom, -1)
            least = costs.min()
        moved += 1 + moved // 4
    best[best >= 0] = np.unique(best[best >= 0], return_inverse=True)[1]
    return best


def _cost(rows: int, atoms: np.ndarray | int, width: np.ndarray | int, border: np.ndarray | int) -> np.ndarray:
    return np.asarray((rows + 1.0 * atoms * width) * (1.0 * width + border) ** 2 + (1.0 * border) ** 3)


class Layout:
    """One matrix for each linear predictor, all in the same coefficients. Values on rows are (rows, predictors).

    Coefficients are in the order of an `Arrow`: `slot` has each column's place, and unused places are padding.
    The structure is found on the host, and all the arithmetic of a fit then happens on the `device`.
    """

    def __init__(self, atom: np.ndarray, device: torch.device) -> None:
        self.device = device
        local = np.flatnonzero(atom >= 0)
        rank = rank_within(atom[local])
        self.atoms = max(int(atom.max()) + 1, 1)
        self.width = int(rank.max(initial=-1)) + 1
        self.border = len(atom) - len(local)
        self.size = self.atoms * self.width + self.border
        self.slot = np.empty(len(atom), dtype=np.int64)
        self.slot[local] = atom[local] * self.width + rank
        self.slot[atom < 0] = np.arange(self.size - self.border, self.size)
        self.padding = 1 - self.packed(np.ones(len(atom)))

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def packed(self, values: np.ndarray) -> Tensor:
        vector = np.zeros(self.size)
        vector[self.slot] = values
        return self.tensor(vector)

    def by_column(self, values: Tensor) -> np.ndarray:
        """The inverse of `packed`, along the first axis."""
        return as_numpy(values)[self.slot]

    def unpacked(self, blocks: Tensor, corner: Tensor) -> sparse.csr_array:
        """A block-diagonal matrix, in the columns' own order."""
        column = np.full(self.size, -1)
        column[self.slot] = np.arange(len(self.slot))
        local, shared = np.split(column, [self.size - self.border])
        stacks = [(local.reshape(self.atoms, self.width), as_numpy(blocks)), (shared[None], as_numpy(corner)[None])]
        return scattered(len(self.slot), stacks)

    def times(self, coef: Tensor) -> Tensor:
        """X β"""
        raise NotImplementedError

    def transposed(self, values: Tensor) -> Tensor:
        """Xᵀ v"""
        raise NotImplementedError

    def gram(self, weights: Tensor) -> Arrow:
        """Xᵀ W X, with a symmetric W of shape (rows, predictors, predictors)."""
        raise NotImplementedError

    def leverages(self, matrix: Arrow) -> Tensor:
        """(rows, predictors, predictors): Xᵢ M Xᵢᵀ for each row i."""
        raise NotImplementedError


class Design(Layout):
    """Each atom's rows are cut into chunks of one length, so that all products are batched whatever their sizes."""

    def __init__(self, matrices: Sequence[sparse.csr_array], atom: np.ndarray, device: torch.device) -> None:
        super().__init__(atom, device)
        n = matrices[0].shape[0]
        self.predictors = len(matrices)
        require_entries(
            (4.0 * n * self.predictors + 8.0 * self.size) * (self.width + self.border),
            f"The design has {self.border} columns that are shared between groups of rows, and holding them dense",
        )
        local = np.flatnonzero(atom >= 0)
        shared = np.flatnonzero(atom < 0)
        rank = rank_within(atom[local])
        entries = [matrix[:, local].tocoo() for matrix in matrices]
        row_atom = np.zeros(n, dtype=np.int64)
        for part in entries:
            row_atom[part.row] = atom[local][part.col]
        self.length = -(-n // self.atoms)
        chunks = -(-np.bincount(row_atom, minlength=self.atoms) // self.length)
        place = (np.cumsum(chunks) - chunks)[row_atom] * self.length + rank_within(row_atom)
        self.place = self.tensor(place)
        self.owner = self.tensor(np.repeat(np.arange(self.atoms), chunks))
        A, B = (np.zeros((chunks.sum() * self.length, self.predictors, k)) for k in (self.width, self.border))
        for i, (matrix, part) in enumerate(zip(matrices, entries, strict=True)):
            A[place[part.row], i, rank[part.col]] = part.data
            B[place, i] = matrix[:, shared].toarray()
        self.local = self.tensor(A)
        self.shared = self.tensor(B)

    def _chunked(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.owner), self.length * self.predictors, values.shape[-1])

    def _padded(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.local), *values.shape[1:]).index_copy_(0, self.place, values)

    def _by_atom(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.atoms, *values.shape[1:]).index_add_(0, self.owner, values)

    def times(self, coef: Tensor) -> Tensor:
        local = coef[: self.size - self.border].reshape(self.atoms, self.width, 1).index_select(0, self.owner)
        values = (self._chunked(self.local) @ local).reshape(-1, self.predictors)
        return (values + self.shared @ coef[self.size - self.border :]).index_select(0, self.place)

    def transposed(self, values: Tensor) -> Tensor:
        values = self._padded(values)
        local = self._by_atom(self._chunked(values[..., None]).mT @ self._chunked(self.local))
        return torch.cat([local.flatten(), values.flatten() @ self.shared.flatten(0, 1)])

    def gram(self, weights: Tensor) -> Arrow:
        weights = self._padded(weights)
        weigh = torch.mul if self.predictors == 1 else torch.matmul
        weighted = self._chunked(weigh(weights, self.local)).mT
        return Arrow(
            self._by_atom(weighted @ self._chunked(self.local)),
            self._by_atom(weighted @ self._chunked(self.shared)),
            self.shared.flatten(0, 1).mT @ weigh(weights, self.shared).flatten(0, 1),
        )

    def leverages(self, matrix: Arrow) -> Tensor:
        A = self._chunked(self.local)
        B = self._chunked(self.shared)
        links = matrix.links[self.owner]
        local = (A @ matrix.blocks[self.owner] + 2 * (B @ links.mT)).reshape(self.local.shape)
        products = torch.linalg.vecdot(local[:, :, None], self.local[:, None])
        products += torch.linalg.vecdot((self.shared @ matrix.corner)[:, :, None], self.shared[:, None])
        return ((products + products.mT) / 2).index_select(0, self.place)
