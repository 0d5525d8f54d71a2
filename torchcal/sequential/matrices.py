"""Linear algebra on arrays of expressions, written out entry by entry."""

from collections.abc import Mapping, Sequence

import numpy as np

from torchcal.sequential.expressions import ONE, ZERO, Expr, sqrt, total, where


def solve_lower(matrix: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Reads the lower triangle alone."""
    x = b.copy()
    for i in range(len(matrix)):
        for j in range(i):
            x[i] = x[i] - x[j] * matrix[i, j]
        x[i] = x[i] / matrix[i, i]
    return x


def cholesky(matrix: np.ndarray) -> np.ndarray:
    """The lower factor, from the lower triangle. It has NaNs where the matrix is not positive definite."""
    factor = np.full(matrix.shape, ZERO)
    for i, j in zip(*np.tril_indices(len(matrix)), strict=True):
        rest = matrix[i, j] - total(factor[i, :j] * factor[j, :j])
        factor[i, j] = sqrt(rest) if i == j else rest / factor[j, j]
    return factor


def _eliminated(rows: np.ndarray) -> tuple[np.ndarray, Expr]:
    """Gaussian elimination with partial pivoting, to an upper triangle on the left. Also the sign of the swaps."""
    rows = rows.copy()
    sign = ONE
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            if rows[i, k] is not ZERO:
                swaps = abs(rows[i, k]) > abs(rows[k, k])
                sign = where(swaps, -sign, sign)
                for j in range(k, rows.shape[1]):
                    rows[k, j], rows[i, j] = where(swaps, rows[i, j], rows[k, j]), where(swaps, rows[k, j], rows[i, j])
        for i in range(k + 1, len(rows)):
            if rows[i, k] is not ZERO:
                rows[i, k + 1 :] -= rows[k, k + 1 :] * (rows[i, k] / rows[k, k])
    return rows, sign


def solve(matrix: np.ndarray, b: np.ndarray) -> np.ndarray:
    size = len(matrix)
    rows, _ = _eliminated(np.hstack([matrix, b.reshape(size, -1)]))
    return solve_lower(rows[::-1, size - 1 :: -1], rows[::-1, size:])[::-1].reshape(b.shape)


def signed_pivots(matrix: np.ndarray) -> list[Expr]:
    """Their product is the determinant."""
    rows, sign = _eliminated(matrix)
    return [sign * rows[0, 0], *rows.diagonal()[1:]]


class SparseLU:
    """Factors with pivots on the diagonal, which suits a matrix that the diagonal dominates.

    The next pivot is always the one that can fill in the fewest entries (Markowitz's rule).

    Args:
        rows: The entries of each row that are not zero, by their columns. They include the diagonal.
    """

    def __init__(self, rows: Sequence[Mapping[int, Expr]]) -> None:
        remaining = {i: dict(row) for i, row in enumerate(rows)}
        columns = {j: {i for i, row in remaining.items() if j in row} for j in remaining}
        self.inverse_pivots: dict[int, Expr] = {}
        self.lower: dict[int, dict[int, Expr]] = {}  # by column
        self.upper: dict[int, dict[int, Expr]] = {}  # by row
        while remaining:
            k = min(remaining, key=lambda k: (len(remaining[k]) - 1) * (len(columns[k]) - 1))
            pivot_row = self.upper[k] = remaining.pop(k)
            self.inverse_pivots[k] = 1 / pivot_row.pop(k)
            self.lower[k] = {i: remaining[i].pop(k) * self.inverse_pivots[k] for i in sorted(columns.pop(k) - {k})}
            for j, entry in pivot_row.items():
                columns[j] = (columns[j] - {k}) | self.lower[k].keys()
                for i, factor in self.lower[k].items():
                    remaining[i][j] = remaining[i].get(j, ZERO) - factor * entry

    def solve(self, b: Sequence[Expr]) -> list[Expr]:
        x = list(b)
        for k, column in self.lower.items():
            for i, factor in column.items():
                x[i] -= factor * x[k]
        for k, row in reversed(self.upper.items()):
            for j, entry in row.items():
                x[k] -= entry * x[j]
            x[k] *= self.inverse_pivots[k]
        return x
