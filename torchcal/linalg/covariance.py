"""A batch of covariances Σ = C Cᵀ, with C a product of stages that are each cheap to apply and to undo.

Stages act on vectors of shape (rows, count, points). A stage with one row serves all rows.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from torchcal.linalg.dense import cholesky, log_determinant, quadratic_form
from torchcal.linalg.indexing import Partition


class Stage:
    logdet: Tensor  # (rows,)

    def apply(self, vectors: Tensor, undo: bool) -> Tensor:
        raise NotImplementedError

    def precision(self) -> Tensor:
        """For a stage that comes before any low-rank one, the diagonal of its inverse: 1 where it does not act."""
        raise NotImplementedError

    def downdate(self) -> Tensor | None:
        """For a low-rank stage, the columns A for which undoing it twice over is I − A Aᵀ."""
        return None

    def __call__(self, vectors: Tensor, undo: bool) -> Tensor:
        if len(self.logdet) == 1 and len(vectors) > 1:  # more right-hand sides, not more copies of the factor
            return self.apply(vectors.flatten(0, 1)[None], undo).reshape(vectors.shape)
        return self.apply(vectors, undo)


class Diagonal(Stage):
    def __init__(self, variance: Tensor) -> None:
        self.size = variance.shape[1]
        self.is_uniform = self.size > 1 and not variance.stride(1)  # one number for all points, which is worked on once
        variance = variance[:, :1] if self.is_uniform else variance
        self.inverse_sd = variance.rsqrt()[:, None]
        self.logdet = self.size * variance[:, 0].log() if self.is_uniform else variance.log().sum(-1)

    def apply(self, vectors: Tensor, undo: bool) -> Tensor:
        return vectors * self.inverse_sd if undo else vectors / self.inverse_sd

    def precision(self) -> Tensor:
        return self.inverse_sd[:, 0].square().expand(-1, self.size)


class Blocks(Stage):
    """Dense blocks, given for each bucket of the partition as (rows, groups, width, width)."""

    def __init__(self, partition: Partition, matrices: Sequence[Tensor]) -> None:
        self.partition = partition
        self.matrices = matrices
        self.factors, self.logdets = zip(*map(cholesky, matrices), strict=True)
        self.logdet = torch.cat(self.logdets, -1).sum(-1)

    def precision(self) -> Tensor:
        parts = [torch.cholesky_inverse(factor).diagonal(dim1=-2, dim2=-1) for factor in self.factors]
        return self.partition.merge(parts, self.logdet.new_ones(self.partition.size))

    def direct_logdet(self) -> Tensor:
        return torch.cat(list(map(log_determinant, self.matrices, self.factors, self.logdets)), -1).sum(-1)

    def direct_mahalanobis(self, residual: Tensor) -> Tensor:
        columns = (part[..., None] for part in self.partition.split(residual))
        return torch.cat(list(map(quadratic_form, self.matrices, self.factors, columns)), 1).sum((1, 2))

    def apply(self, vectors: Tensor, undo: bool) -> Tensor:
        parts = []
        for factor, part in zip(self.factors, self.partition.split(vectors), strict=True):
            columns = part.permute(0, 2, 3, 1)
            columns = solve_triangular(factor, columns, upper=False) if undo else factor @ columns
            parts.append(columns.permute(0, 3, 1, 2))
        return self.partition.merge(parts, vectors)


class RankOne(Stage):
    """I + u uᵀ in each group. With s² = 1 + uᵀu its root is I + u uᵀ/(1 + s), undone by I − u uᵀ/(s + s²)."""

    def __init__(self, partition: Partition, modes: Tensor) -> None:
        self.partition = partition
        self.modes = partition.split(modes)
        norms = [u.square().sum(-1, keepdim=True) for u in self.modes]
        self.roots = [(1 + norm).sqrt() for norm in norms]
        self.logdet = torch.cat(norms, 2).log1p().sum((1, 2, 3))
        self.columns = modes

    def downdate(self) -> Tensor:
        return self.partition.merge([u / s for u, s in zip(self.modes, self.roots, strict=True)], self.columns)

    def apply(self, vectors: Tensor, undo: bool) -> Tensor:
        parts = []
        for u, s, v in zip(self.modes, self.roots, self.partition.split(vectors), strict=True):
            along = (u * v).sum(-1, keepdim=True) / (1 + s)
            parts.append(v + u * (-along / s if undo else along))
        return self.partition.merge(parts, vectors)


class LowRank(Stage):
    """I + U Uᵀ in each group. With L Lᵀ = I + UᵀU, a root is I + U (I + L)⁻¹ Uᵀ, undone by I − U (I + L)⁻ᵀ L⁻¹ Uᵀ.

    The quadratic form is then a sum of squares. Woodbury's difference of two forms cancels when a mode is large.
    """

    def __init__(self, partition: Partition, modes: Tensor) -> None:
        self.partition = partition
        self.modes = [u.permute(0, 2, 3, 1) for u in partition.split(modes)]
        self.identity = torch.eye(modes.shape[1], dtype=modes.dtype, device=modes.device)
        self.factors, logdets = zip(*(cholesky(self.identity + u.mT @ u) for u in self.modes), strict=True)
        self.logdet = torch.cat(logdets, -1).sum(-1)
        self.columns = modes

    def downdate(self) -> Tensor:
        parts = [solve_triangular(L, u.mT, upper=False) for L, u in zip(self.factors, self.modes, strict=True)]
        return self.partition.merge([part.transpose(1, 2) for part in parts], self.columns)

    def apply(self, vectors: Tensor, undo: bool) -> Tensor:
        parts = []
        for u, factor, v in zip(self.modes, self.factors, self.partition.split(vectors), strict=True):
            along = u.mT @ v.permute(0, 2, 3, 1)
            if undo:
                along = solve_triangular(factor, along, upper=False)
                along = -solve_triangular(self.identity + factor.mT, along, upper=True)
            else:
                along = solve_triangular(self.identity + factor, along, upper=False)
            parts.append(v + (u @ along).permute(0, 3, 1, 2))
        return self.partition.merge(parts, vectors)


class Covariance:
    """Factored covariances of `size` points. Methods take (rows, points) or (rows, count, points)."""

    def __init__(self, stages: Sequence[Stage], size: int) -> None:
        self.stages = list(stages)
        self.size = size
        self.logdet = sum((stage.logdet for stage in stages[1:]), stages[0].logdet)
        # Dense blocks alone need no derivative of their factors.
        only = stages[0]
        self.direct = only if len(stages) == 1 and isinstance(only, Blocks) and only.logdet.requires_grad else None
        if self.direct:
            self.logdet = self.direct.direct_logdet()

    def _through(self, stages: Sequence[Stage], vectors: Tensor, undo: bool) -> Tensor:
        result = vectors if vectors.ndim == 3 else vectors[:, None]
        for stage in stages:
            result = stage(result, undo)
        return result if vectors.ndim == 3 else result.squeeze(1)

    def whiten(self, residual: Tensor) -> Tensor:
        """C⁻¹ r"""
        return self._through(self.stages, residual, undo=True)

    def color(self, noise: Tensor) -> Tensor:
        """C z"""
        return self._through(self.stages[::-1], noise, undo=False)

    def mahalanobis(self, residual: Tensor) -> Tensor:
        """rᵀ Σ⁻¹ r"""
        if self.direct and residual.shape[:-1] == self.logdet.shape:
            return self.direct.direct_mahalanobis(residual)
        only = self.stages[0] if len(self.stages) == 1 else None
        if isinstance(only, Diagonal) and only.is_uniform and residual.ndim == 2:
            return residual.square().sum(-1) * only.inverse_sd[:, 0, 0].square()
        return self.whiten(residual).square().sum(-1)

    def solve(self, residual: Tensor) -> Tensor:
        """Σ⁻¹ r"""
        whitened, transpose = torch.func.vjp(self.whiten, residual)[:2]
        return transpose(whitened)[0]

    def multiply(self, vectors: Tensor) -> Tensor:
        """Σ v"""
        return self.color(torch.func.vjp(self.color, torch.zeros_like(vectors))[1](vectors)[0])

    def precision(self) -> Tensor:
        """The diagonal of Σ⁻¹."""
        result = self.logdet.new_ones(())
        for i, stage in enumerate(self.stages):
            if (columns := stage.downdate()) is None:
                result = result * stage.precision()
            else:
                transpose = torch.func.vjp(partial(self._through, self.stages[:i], undo=True), columns)[1]
                result = result - transpose(columns)[0].square().sum(1)
        return result

    def left_out(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Each residual from its prediction by the others, in that prediction's standard deviations; and 1/sd²."""
        precision = self.precision()
        return self.solve(residual) * precision.rsqrt(), precision

    def dense(self) -> Tensor:
        root = self.color(torch.eye(self.size, dtype=self.logdet.dtype, device=self.logdet.device)[None])
        return root.mT @ root
