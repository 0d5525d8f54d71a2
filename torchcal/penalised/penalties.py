"""Quadratic penalties: as users give them, in a basis where their null space is exact, and on the arrow."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.penalised.arrow import Arrow, Factor
from torchcal.penalised.blocks import Blocks, scattered
from torchcal.penalised.design import Layout
from torchcal.penalised.pooling import Pool

_NULL = 1e-12  # an eigenvalue this far below the largest is zero
_ROUNDING = 1e-14


Matrix: TypeAlias = ArrayLike | sparse.sparray | sparse.spmatrix


class Penalty(NamedTuple):
    """λ βᵀSβ on the columns from `start`. `S` is positive semi-definite, dense or scipy.sparse.

    `copies` repeats it along the columns that follow, each copy with a λ of its own.
    """

    S: Matrix
    start: int = 0
    copies: int = 1


class Pooled(Penalty):
    """A penalty whose copies' λ share a prior, which all of them estimate."""


def pools_of(penalties: Sequence[Penalty]) -> list[Pool]:
    ends = accumulate(penalty.copies for penalty in penalties)
    return [
        Pool(slice(end - penalty.copies, end))
        for penalty, end in zip(penalties, ends, strict=True)
        if isinstance(penalty, Pooled) and penalty.copies > 1
    ]


class Entries(NamedTuple):
    """The non-zero entries of all penalties. `axis` says whose each one is."""

    axis: np.ndarray
    row: np.ndarray
    column: np.ndarray
    value: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Sequence[np.ndarray]]) -> "Entries":
        empty = [np.empty(0, dtype=np.int64)] * 3 + [np.empty(0)]
        return cls(*(np.concatenate([a.ravel() for a in arrays]) for arrays in zip(empty, *parts, strict=True)))

    def take(self, kept: np.ndarray) -> "Entries":
        return Entries(*(field[kept] for field in self))


def entries_of(penalties: Sequence[Penalty], columns: int) -> Entries:
    parts = []
    count = 0
    for number, penalty in enumerate(penalties):
        if not isinstance(penalty, Penalty):
            raise InputError(f"Penalty {number} is a {type(penalty).__name__}. Give Penalty(S, start).")
        S, start, copies = penalty
        S = sparse.csr_array(S, dtype=float) if sparse.issparse(S) else as_numpy(S).astype(float)
        if S.ndim != 2 or S.shape[0] != S.shape[1]:
            raise InputError(f"Penalty {number} must be a square matrix, and has shape {S.shape}.")
        if start != int(start) or start < 0 or copies < 1 or start + copies * S.shape[0] > columns:
            raise InputError(
                f"Penalty {number} covers {copies * S.shape[0]} columns from {start}, and X has {columns}."
            )
        row, column = S.nonzero()
        if not len(row) or not np.isfinite(value := S[row, column]).all():
            raise InputError(f"Penalty {number} is all zeros, or has an entry that is not finite.")
        if abs(S - S.T).max() > 1e-8 * abs(value).max():
            raise InputError(f"Penalty {number} is not symmetric. Give S itself, not a difference matrix or a factor.")
        copy = np.arange(copies)[:, None]
        first = int(start) + S.shape[0] * copy
        parts.append([np.repeat(count + copy, len(row)), first + row, first + column, np.tile(value, copies)])
        count += copies
    return Entries.joined(parts)


def rotated(entries: Entries, columns: int) -> tuple[Entries, sparse.csr_array, np.ndarray]:
    """The entries in an orthogonal basis Q whose unpenalised columns have none; Q; and a label for each of its blocks.

    Otherwise a large λ would multiply the rounding errors of S in its null space.
    """
    blocks = Blocks(columns, entries.row, entries.column)
    parts = []
    rotations = []
    for members, block in blocks.by_width():
        own = entries.take(block[entries.row] >= 0)
        count, width = members.shape
        pairs, layer = np.unique(own.axis * count + block[own.row], return_inverse=True)
        axis, owner = np.divmod(pairs, count)
        S = blocks.stack(layer, *own[1:], (len(pairs), width))
        S = (S + S.mT) / 2
        spectra = np.linalg.eigvalsh(S)
        if (negative := spectra[:, 0] < -1e-8 * spectra[:, -1]).any():
            raise InputError(
                f"Penalty {axis[negative][0]} has a negative eigenvalue. It must be positive semi-definite."
            )
        total = np.zeros((count, width, width))
        # Unequal weights split repeated eigenvalues, so that penalties which commute all become diagonal.
        np.add.at(total, owner, S * ((2 + np.sin(axis)) / spectra[:, -1])[:, None, None])
        eigenvalues, Q = np.linalg.eigh(total)
        penalised = (eigenvalues > _NULL * eigenvalues[:, -1:])[owner]
        S = Q[owner].mT @ S @ Q[owner]
        kept = (abs(S) > _ROUNDING * spectra[:, -1, None, None]) & penalised[:, :, None] & penalised[:, None]
        pair, i, j = np.nonzero(kept & kept.mT)
        parts.append([axis[pair], members[owner[pair], i], members[owner[pair], j], S[pair, i, j]])
        rotations.append((members, Q))
    return Entries.joined(parts), scattered(columns, rotations), blocks.label


class Penalties:
    """S = Σ λⱼSⱼ in the order of a design's coefficients. An entry never links an atom to anything outside it."""

    def __init__(self, entries: Entries, design: Layout) -> None:
        self.count = int(entries.axis.max(initial=-1)) + 1
        width = design.width
        local = design.size - design.border
        row = design.slot[entries.row]
        column = design.slot[entries.column]
        order = np.argsort(row >= local, kind="stable")
        self.in_blocks = int((row < local).sum())
        axis = entries.axis[order]
        row = row[order]
        column = column[order]
        value = entries.value[order]
        place = np.where(
            row < local, row * width + column % max(width, 1), (row - local) * design.border + column - local
        )
        self.axis, self.row, self.column, self.value, self.place = map(design.tensor, (axis, row, column, value, place))
        uses = np.bincount(row, minlength=design.size)
        self.unpenalised = design.tensor((uses == 0).astype(float))
        self.null_dimension = int((self.unpenalised - design.padding).sum())
        self.is_diagonal = bool((row == column).all())

        atom = np.where(row < local, row // max(width, 1), -1)
        some_atom = np.zeros(self.count, dtype=np.int64)
        some_atom[axis] = atom
        self.border_axes = design.tensor(np.unique(axis[(atom < 0) | (atom != some_atom[axis])]))

    def _by_axis(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.count).index_add_(0, self.axis, values)

    def diagonal(self, lam: Tensor) -> Tensor:
        """Of S, if that `is_diagonal`."""
        return torch.zeros_like(self.unpenalised).index_add_(0, self.row, self._weighted(lam))

    def diagonal_traces(self, diagonal: Tensor) -> Tensor:
        """tr(M Sⱼ) for each j, from the `diagonal` of M, if S `is_diagonal`."""
        return self._by_axis(diagonal.index_select(0, self.row) * self.value)

    def _weighted(self, lam: Tensor) -> Tensor:
        return lam.index_select(0, self.axis) * self.value

    def added_to(self, matrix: Arrow, lam: Tensor) -> Arrow:
        values = self._weighted(lam)
        cut = self.in_blocks
        return Arrow(
            matrix.blocks.flatten().index_add(0, self.place[:cut], values[:cut]).view(matrix.blocks.shape),
            matrix.links,
            matrix.corner.flatten().index_add(0, self.place[cut:], values[cut:]).view(matrix.corner.shape),
        )

    def times(self, lam: Tensor, coef: Tensor) -> Tensor:
        """S β"""
        return torch.zeros_like(coef).index_add_(0, self.row, self._weighted(lam) * coef.index_select(0, self.column))

    def forms(self, left: Tensor, right: Tensor) -> Tensor:
        """aᵀSⱼb for each j."""
        return self._by_axis(left.index_select(0, self.row) * self.value * right.index_select(0, self.column))

    def traces(self, matrix: Arrow) -> Tensor:
        """tr(M Sⱼ) for each j."""
        cut = self.in_blocks
        entries = torch.cat([matrix.blocks.take(self.place[:cut]), matrix.corner.take(self.place[cut:])])
        return self._by_axis(entries * self.value)

    def balance(self, information: Tensor) -> Tensor:
        """The log λ at which each penalty is as strong as the data on its median column, given their information."""
        ratios = (information[self.row] / self.value).log()
        counted = (self.row == self.column) & ratios.isfinite()
        axis = as_numpy(self.axis[counted])
        ratio = as_numpy(ratios[counted])
        counts = np.bincount(axis, minlength=self.count)
        ordered = np.append(ratio[np.lexsort([ratio, axis])], 0.0)
        return as_tensor(ordered[np.where(counts, np.cumsum(counts) - 1 - counts // 2, -1)], information)


class PseudoDeterminant:
    """log |S|₊, with its gradient `d` in log λ."""

    def __init__(self, penalties: Penalties, lam: Tensor, like: Arrow) -> None:
        self.penalties = penalties
        self.lam = lam
        self.factor = None
        if not penalties.is_diagonal:
            self.factor = Factor(penalties.added_to(like.zeros().plus_diagonal(penalties.unpenalised), lam))
            self.value = self.factor.logdet
            self.d = lam * penalties.traces(self.factor.inverse)
        else:
            self.diagonal = penalties.diagonal(lam) + penalties.unpenalised
            self.value = float(self.diagonal.log().sum())
            self.d = lam * penalties.diagonal_traces(1 / self.diagonal)

    def inverse(self, like: Arrow) -> Arrow:
        """S⁺, wherever a penalty has entries."""
        if self.factor is not None:
            return self.factor.inverse
        return like.zeros().plus_diagonal(1 / self.diagonal)

    def change(self, direction: Tensor) -> Tensor:
        """The derivative of `d` along a direction in log λ."""
        if self.factor is None:
            relative = self.penalties.diagonal(self.lam * direction) / self.diagonal
            return direction * self.d - self.lam * self.penalties.diagonal_traces(relative / self.diagonal)
        change = self.penalties.added_to(self.factor.matrix.zeros(), self.lam * direction)
        return direction * self.d + self.lam * self.penalties.traces(self.factor.inverse_change(change))
