"""Symmetric arrowhead matrices [[D, C], [Cᵀ, E]], with D block diagonal. Nothing here is atoms by atoms.

A vector is flat: each atom's entries in turn, and then the border's.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular


class Arrow(NamedTuple):
    blocks: Tensor  # D, (atoms, width, width)
    links: Tensor  # C, (atoms, width, border)
    corner: Tensor  # E, (border, border)

    def split(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        atoms, width, _ = self.links.shape
        return vector[: atoms * width].reshape(atoms, width, 1), vector[atoms * width :]

    def times(self, vector: Tensor) -> Tensor:
        local, shared = self.split(vector)
        links = self.links.flatten(0, 1)
        top = (self.blocks @ local).flatten() + links @ shared
        return torch.cat([top, local.flatten() @ links + self.corner @ shared])

    def diagonal(self) -> Tensor:
        return torch.cat([self.blocks.diagonal(dim1=1, dim2=2).flatten(), self.corner.diagonal()])

    def plus_diagonal(self, vector: Tensor) -> "Arrow":
        local, shared = self.split(vector)
        return Arrow(self.blocks + local[..., 0].diag_embed(), self.links, self.corner + shared.diag())

    def zeros(self) -> "Arrow":
        return Arrow(*(part.new_zeros(()).expand_as(part) for part in self))


class Factor:
    """The Cholesky factors of the blocks, as a batch, and of the Schur complement E − CᵀD⁻¹C."""

    def __init__(self, matrix: Arrow) -> None:
        self.matrix = matrix
        blocks, block_failures = cholesky_ex(matrix.blocks)
        whitener = _inverse(blocks)
        whitened = whitener @ matrix.links
        corner, corner_failure = cholesky_ex(matrix.corner - _contracted(whitened, whitened))
        self.pivots = torch.cat([_pivots(blocks, block_failures).flatten(), _pivots(corner, corner_failure)])
        self.logdet = float(2 * self.pivots.log().sum())  # not finite unless the matrix is positive definite
        self.block_inverse = whitener.mT @ whitener  # D⁻¹
        self.regression = whitener.mT @ whitened  # F = D⁻¹C
        self.corner_root = _inverse(corner).mT

    def solve(self, vector: Tensor) -> Tensor:
        local, shared = self.matrix.split(vector)
        regression = self.regression.flatten(0, 1)
        shared = self.corner_root @ ((shared - local.flatten() @ regression) @ self.corner_root)
        return torch.cat([(self.block_inverse @ local).flatten() - regression @ shared, shared])

    @cached_property
    def inverse(self) -> Arrow:
        """Those entries of the inverse that lie on the arrow, which are all that traces need."""
        corner = self.corner_root @ self.corner_root.mT
        links = -self.regression @ corner
        return Arrow(self.block_inverse - links @ self.regression.mT, links, corner)

    def inverse_change(self, change: Arrow) -> Arrow:
        """The derivative of `inverse` as the matrix moves along `change`."""
        F = self.regression
        inverse = self.inverse
        unexplained = change.links - change.blocks @ F
        dF = self.block_inverse @ unexplained
        schur = change.corner - _contracted(change.links, F) - _contracted(F, unexplained)
        corner = -inverse.corner @ schur @ inverse.corner
        links = -dF @ inverse.corner - F @ corner
        blocks = -self.block_inverse @ change.blocks @ self.block_inverse - links @ F.mT - inverse.links @ dF.mT
        return Arrow(blocks, links, corner)

    def root(self) -> Tensor:
        """R, of shape (size, border), such that the whole inverse is D⁻¹ ⊕ 0 + R Rᵀ."""
        return torch.cat([-self.regression.flatten(0, 1) @ self.corner_root, self.corner_root])


def _contracted(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten(0, 1).mT @ right.flatten(0, 1)


def _inverse(lower: Tensor) -> Tensor:
    return solve_triangular(lower, torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device), upper=False)


def _pivots(lower: Tensor, failure: Tensor) -> Tensor:
    """The diagonal, with a zero where the factorisation stopped."""
    stopped = torch.arange(1, lower.shape[-1] + 1, device=lower.device) == failure[..., None]
    return lower.diagonal(dim1=-2, dim2=-1).masked_fill(stopped, 0)
