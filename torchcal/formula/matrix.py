"""The model matrix of a whole formula."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, pairwise
from math import prod

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from torchcal.arrays import Modules, as_tensor, joined_columns
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.surface import Kernels
from torchcal.formula.table import Table
from torchcal.io.savable import Record
from torchcal.penalised.penalties import Penalty

_LEAST_FREEDOM = 2.5  # Student's t has no variance on 2 or fewer


def known_labels(given: str | Collection[str], known: Collection[str]) -> list[str]:
    def plain(label: str) -> str:
        return re.sub(r"""[\s'"`]""", "", str(label)).replace("^", "**")

    spellings = {plain(label): label for label in known}
    given = [given] if isinstance(given, str) else given
    if unknown := [label for label in given if plain(label) not in spellings]:
        raise InputError(f"There is no term {unknown[0]!r}. The fitted terms are {list(known)}.")
    return [label if label in known else spellings[plain(label)] for label in given]


class ModelMatrix(nn.Module):
    """The terms' columns side by side. It is formed only for a fit, or where a model is small enough to be dense."""

    def __init__(self, bases: Iterable[Basis]) -> None:
        super().__init__()
        self.bases: Modules[Basis] = Modules(bases)
        self.starts = [0, *accumulate(basis.size for basis in self.bases)]
        self.size = self.starts[-1]

    def placed(self, exclude: Collection[str] = ()) -> list[tuple[Basis, slice]]:
        """Each term with its columns, but for those whose labels are in `exclude`."""
        spans = (slice(start, end) for start, end in pairwise(self.starts))
        return [(basis, span) for basis, span in zip(self.bases, spans, strict=True) if basis.label not in exclude]

    def labels(self, given: str | Collection[str]) -> list[str]:
        """The terms' own labels for one or several that a user gave, who may space or quote them otherwise."""
        return known_labels(given, [basis.label for basis in self.bases])

    def times(self, table: Table, coef: Tensor, exclude: Collection[str] = ()) -> Tensor:
        """(..., rows): X coef"""
        parts = (basis.times(table, coef[..., span]) for basis, span in self.placed(exclude))
        return sum(parts, coef.new_zeros(table.rows))

    def rows(self, table: Table, exclude: Collection[str] = ()) -> tuple[Tensor, Tensor]:
        """Each row's entries, (..., rows, width), and their columns, (rows, width)."""
        nothing = self.bases[0].centre.new_zeros(table.rows, 0)
        values = [nothing]
        columns = [nothing.long()]
        for basis, span in self.placed(exclude):
            entries, places = basis.rows(table)
            values.append(entries)
            columns.append(places + span.start)
        return joined_columns(values), torch.cat(columns, 1)

    def dense(self, table: Table, exclude: Collection[str] = ()) -> Tensor:
        """(..., rows, size), with zeros for the terms in `exclude`."""
        parts = [
            basis.centre.new_zeros(table.rows, basis.size) if basis.label in exclude else basis.dense(table)
            for basis in self.bases
        ]
        return joined_columns(parts)

    def new_level_variance(self, table: Table, mean_squares: Tensor, exclude: Collection[str] = ()) -> Tensor:
        """(..., rows): the variance of X coef between groups, on rows from a group that the fit did not see.

        Such a row has zeros in its group's terms. `mean_squares`, (..., size), are those of the coefficients. A
        variance that is estimated from few groups is widened to that of Student's t.
        """
        total = mean_squares.new_zeros(table.rows)
        for basis, is_new, between in self._with_new_levels(table, mean_squares, exclude):
            variance = (basis.functions(table).square() @ between[..., None])[..., 0]
            total = total + variance * as_tensor(is_new, variance)
        return total

    def new_level_draws(
        self, table: Table, mean_squares: Tensor, exclude: Collection[str], count: int, rng: np.random.Generator
    ) -> Tensor:
        """(count, rows): draws of that variance. Rows share them if they share a label, and not if they have none."""
        total = mean_squares.new_zeros(count, table.rows)
        for basis, is_new, between in self._with_new_levels(table, mean_squares, exclude):
            labels = np.stack([table.groups(grouping.column) for grouping in basis.groupings], 1)[is_new]
            group = np.unique(labels, axis=0, return_inverse=True)[1]
            coef = between.sqrt() * as_tensor(rng.standard_normal((count, group.max() + 1, basis.width)), between)
            total[:, is_new] += (coef[:, group] * basis.functions(table)[is_new]).sum(-1)
        return total

    def _with_new_levels(
        self, table: Table, mean_squares: Tensor, exclude: Collection[str]
    ) -> Iterator[tuple[Basis, np.ndarray, Tensor]]:
        """Each such term, its rows that are new, and the variance of a new level's coefficients."""
        for basis, span in self.placed(exclude):
            if (is_new := basis.new_levels(table)).any():
                typical = mean_squares[..., span].unflatten(-1, (basis.levels, basis.width)).mean(-2)
                freedom = max(basis.levels - 1, _LEAST_FREEDOM)
                yield basis, is_new, freedom / (freedom - 2) * typical

    def sparse(self, table: Table) -> sparse.csr_array:
        """For the engine. It is filled term by term, which takes half the memory of going through `rows`."""
        edges = [0, *accumulate(basis.width for basis in self.bases)]
        shape = (table.rows, edges[-1])
        values = np.empty(shape)
        columns = np.empty(shape, dtype=sparse.get_index_dtype(maxval=max(prod(shape), self.size)))
        for (basis, span), (left, right) in zip(self.placed(), pairwise(edges), strict=True):
            entries, places = basis.rows(table)
            values[:, left:right] = entries
            columns[:, left:right] = places + span.start
        pointers = np.arange(table.rows + 1, dtype=columns.dtype) * shape[1]
        return sparse.csr_array((values.ravel(), columns.ravel(), pointers), shape=(table.rows, self.size))

    def penalties(self, start: int = 0) -> list[Penalty]:
        return [penalty for basis, span in self.placed() for penalty in basis.penalties(start + span.start)]

    def owner(self, column: int) -> tuple[Basis, int]:
        """The term that has this column, and the column's place in it."""
        return next((basis, column - span.start) for basis, span in self.placed() if column < span.stop)

    def describe(self, column: int) -> str:
        basis, place = self.owner(column)
        return basis.describe(place)

    def record(self) -> list[Record]:
        return [basis.record() for basis in self.bases]

    @classmethod
    def from_record(cls, records: Iterable[Record], kernels: "Kernels | None" = None) -> "ModelMatrix":
        return cls(Basis.from_record(record, kernels) for record in records)
