"""Σ = A ⊗ B + s I on an m by n grid, through the eigenvectors of A and B."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcal.autograd import Saved
from torchcal.linalg.covariance import Covariance, Stage
from torchcal.linalg.indexing import Select
from torchcal.linalg.structure import Structure


class GridStructure(Structure):
    """`cells` is the point in each cell of the grid, row by row. Its matrices are A and then B, flat."""

    def __init__(self, shape: tuple[int, ...], cells: np.ndarray, modes: Sequence[np.ndarray]) -> None:
        super().__init__(len(cells), modes, [])
        self._plan_levels(list(modes), [cells])
        self.shape = shape
        self.block_entries = 20 * len(cells)
        self.onto_grid = Select(cells, len(cells))
        self.off_grid = Select(np.argsort(cells), len(cells))

    def base(self, variance: Tensor, modes: Tensor, matrices: Tensor) -> Covariance:
        rows = max(len(variance), len(matrices))
        A, B = (
            part.reshape(-1, n, n).expand(rows, n, n)
            for part, n in zip(matrices.split([n * n for n in self.shape], 1), self.shape, strict=True)
        )
        return Covariance([Kronecker(A, B, variance[:, :1, None].expand(rows, 1, 1), self)], self.size)

    def describe(self) -> str:
        return super().describe().replace("diagonal", "Kronecker product on a {} by {} grid".format(*self.shape))


class Kronecker(Stage):
    """Derivatives of eigenvectors are unbounded when eigenvalues crowd, as a smooth kernel's do.

    So the basis is held fixed. In it Σ = D^½ (I + E) D^½, where E is zero but has Σ's derivatives, and the series of
    (I + E)^(∓½) and log |I + E| to E² have the exact first and second derivatives. A third raises.
    """

    def __init__(self, A: Tensor, B: Tensor, noise: Tensor, grid: GridStructure) -> None:
        self.grid = grid
        self.a, self.Qa, self.dA = _spectrum(A)
        self.b, self.Qb, self.dB = _spectrum(B)
        self.a = self.a[:, :, None]
        self.b = self.b[:, None]
        self.ds = _variation(noise)
        eigenvalues = self.a * self.b + noise.detach()
        self.w = 1 / eigenvalues
        self.varies = A.requires_grad or B.requires_grad or noise.requires_grad
        self.logdet = eigenvalues.log().sum((1, 2)) + 0 * (self.dA.sum((1, 2)) + self.dB.sum((1, 2))).detach()
        if self.varies:
            da = self.dA.diagonal(dim1=1, dim2=2)[:, :, None]
            db = self.dB.diagonal(dim1=1, dim2=2)[:, None]
            wa = self.w * self.a
            wb = self.w * self.b
            diagonal = da * wb + db * wa + (da * db + self.ds) * self.w
            squares = (diagonal**2 - (da * wb) ** 2 - (db * wa) ** 2).sum((1, 2))
            squares = squares + (self.dA**2 * (wb @ wb.mT)).sum((1, 2)) + (self.dB**2 * (wa.mT @ wa)).sum((1, 2))
            self.logdet = self.logdet + diagonal.sum((1, 2)) - squares / 2

    def _power(self, X: Tensor, exponent: float) -> Tensor:
        """(I + E)^exponent X, for X of shape (count, rows, m, n)."""

        def E(X: Tensor) -> Tensor:
            X = X * self.w.sqrt()
            left = self.dA @ X
            return (left * self.b + (self.a * X + left) @ self.dB + self.ds * X) * self.w.sqrt()

        if not self.varies:
            return X
        once = E(X)
        return X + exponent * once + exponent * (exponent - 1) / 2 * E(once)

    def apply(self, vectors: Tensor, undo: bool) -> Tensor:
        vectors = vectors.transpose(0, 1)
        if undo:
            X = self.Qa.mT @ self.grid.onto_grid(vectors).unflatten(2, self.grid.shape) @ self.Qb
            return self._power(X * self.w.sqrt(), -0.5).flatten(2).transpose(0, 1)
        X = self._power(vectors.unflatten(2, self.grid.shape), 0.5) * self.w.rsqrt()
        return self.grid.off_grid((self.Qa @ X @ self.Qb.mT).flatten(2)).transpose(0, 1)

    def precision(self) -> Tensor:
        diagonal = self.grid.off_grid((self.Qa.square() @ self.w @ self.Qb.square().mT).flatten(1))
        return diagonal + _Derivatives.apply(0 * self.logdet, 0)[:, None]


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Eigenvalues, eigenvectors, and the matrix's variation in that basis. A matrix that is not finite gives NaN."""
    values, vectors = torch.linalg.eigh(matrix.detach().nan_to_num(0, 0, 0))
    return values, vectors, vectors.mT @ _variation(matrix) @ vectors


def _variation(value: Tensor) -> Tensor:
    return _Derivatives.apply(value, 2) - value.detach()


class _Derivatives(torch.autograd.Function):
    """The identity, which can be differentiated only `allowed` times."""

    @staticmethod
    def forward(value: Tensor, allowed: int) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.setting = inputs[1]

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor, None]:
        if not ctx.setting:
            raise NotImplementedError("The Kronecker path does not have this derivative.")
        return _Derivatives.apply(cotangent, ctx.setting - 1), None
