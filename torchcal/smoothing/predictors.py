"""The model matrices of one fit, in the forms that the engine takes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.memory import require_entries
from torchcal.penalised.dense import DenseDesign, Stored
from torchcal.penalised.design import Design, Layout, find_atoms

_LONG = 50_000  # rows
_ROWS_PER_COLUMN = 200  # in a long design
_DENSE_COLUMNS = 64  # beside twice those that a row touches. More are worth sorting into groups


class Predictors:
    """`matrix` has the terms of all linear predictors in turn, and `owners` says whose each term is.

    `offsets`, (rows, formulas), has a column for each predictor that has a formula. The others are one number each.
    The columns are evaluated on the host, and the designs lie on the device of the `offsets`.
    """

    def __init__(self, matrix: ModelMatrix, owners: Sequence[int], table: Table, offsets: Tensor) -> None:
        self.matrix = matrix
        self.owners = owners
        self.table = table
        self.offsets = offsets
        self.device = offsets.device
        self.parts = [
            ModelMatrix(basis for basis, owner in zip(matrix.bases, owners, strict=True) if owner == number)
            for number in range(offsets.shape[1])
        ]
        self.constants = matrix.size - sum(part.size for part in self.parts)
        self.is_dense = matrix.size <= _DENSE_COLUMNS + 2 * sum(basis.width for basis in matrix.bases)
        self.is_long = self.is_dense and table.rows >= max(_LONG, _ROWS_PER_COLUMN * matrix.size)

    @property
    def intercepts(self) -> dict[int, int]:
        """Their columns, by predictor."""
        pairs = zip(self.owners, self.matrix.placed(), strict=True)
        return {owner: span.start for owner, (basis, span) in pairs if basis.is_intercept}

    def describe(self, column: int) -> str:
        """For messages about unpenalised columns, which in a smooth are the straight ones."""
        basis, place = self.matrix.owner(column)
        return f"the straight part of {basis.describe(place)}" if basis.kind == "smooth" else basis.describe(place)

    @cached_property
    def sparse(self) -> list[sparse.csr_array]:
        """Each with all the columns."""
        matrices = []
        start = 0
        for part in self.parts:
            own = part.sparse(self.table)
            shape = (self.table.rows, self.matrix.size)
            matrices.append(
                sparse.csr_array((own.data, own.indices + start if start else own.indices, own.indptr), shape)
            )
            matrices[-1].eliminate_zeros()
            start += part.size
        return matrices

    @cached_property
    def dense(self) -> DenseDesign:
        """A long one is rounded to float32, which halves it. Its columns are centred, so that costs few digits."""
        rows = self.table.rows
        require_entries(
            (1 if self.is_long else 4.0) * rows * self.matrix.size, f"The model's {self.matrix.size} columns"
        )
        return DenseDesign([[self._stored(part)] for part in self.parts], rows, self.matrix.size)

    def _stored(self, matrix: ModelMatrix) -> Stored:
        values = torch.ones(self.table.rows, matrix.size, dtype=torch.float32 if self.is_long else torch.float64)
        for basis, span in matrix.placed():
            if basis.is_intercept:
                continue
            labels = [grouping.column for grouping in basis.groupings]
            for rows, chunk in self.table.chunks(basis.numeric_columns, labels):
                values[rows, span] = basis.dense(chunk)
        return Stored(values.to(self.device))

    @cached_property
    def rounded(self) -> DenseDesign:
        """Of a long table with one predictor. A curve's column is rounded to a thousandth of a knot's interval."""
        parts: list[Stored] = []
        for basis in self.matrix.bases:
            curve = basis.tabulated(self.table)
            parts.append(curve.to(self.device) if curve else self._stored(ModelMatrix([basis])))
        return DenseDesign([parts], self.table.rows, self.matrix.size)

    @cached_property
    def design(self) -> Layout:
        if self.is_dense:
            return self.dense
        size = self.matrix.size - self.constants
        atom = find_atoms([matrix[:, :size] for matrix in self.sparse], np.arange(size))
        return Design(self.sparse, np.r_[atom, np.full(self.constants, -1)], self.device)

    def at(self, coef: ArrayLike) -> list[Tensor]:
        """Each linear predictor."""
        coef = as_tensor(coef, self.offsets)
        # From the most exact form that is already built.
        designs = [vars(self)[name] for name in ("dense", "rounded") if name in vars(self)]
        if designs and "sparse" not in vars(self):
            products = designs[0].times(coef)
        else:
            products = as_tensor(np.column_stack([matrix @ as_numpy(coef) for matrix in self.sparse]), coef)
        return [*(products + self.offsets).mT.contiguous(), *coef[len(coef) - self.constants :]]
