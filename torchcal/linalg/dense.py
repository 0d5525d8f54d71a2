"""Dense positive definite matrices, in batches."""

import torch
from torch import Tensor

from torchcal.autograd import Saved
from torchcal.ops.cholesky import cholesky_factors, suits


def cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Factors of (..., n, n) and their log determinants, NaN where a matrix is not positive definite."""
    if suits(matrix):
        factor = cholesky_factors(matrix)
        return factor, 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    factor, failure = torch.linalg.cholesky_ex(matrix)
    logdet = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    return factor, logdet.masked_fill(failure != 0, torch.nan)


def log_determinant(matrix: Tensor, factor: Tensor, logdet: Tensor) -> Tensor:
    """`logdet`, differentiated as ∂ log |Σ| = tr(Σ⁻¹ ∂Σ), which is half the work of going back through the factor."""
    return _LogDeterminant.apply(matrix, factor, logdet.detach())


def quadratic_form(matrix: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
    """rᵀ Σ⁻¹ r for each column r, differentiated likewise."""
    return _QuadraticForm.apply(matrix, factor, columns)


# Both give the factor no gradient, but use it in theirs, so that second derivatives go through it.
class _LogDeterminant(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, factor: Tensor, logdet: Tensor) -> Tensor:
        return logdet.clone()

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (factor,) = ctx.saved_tensors
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        return inverse.mT @ inverse * cotangent[..., None, None], None, None


class _QuadraticForm(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(factor, columns, upper=False).square().sum(-2)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        factor, columns = ctx.saved_tensors
        solved = torch.linalg.solve_triangular(factor, columns, upper=False)
        solved = torch.linalg.solve_triangular(factor.mT, solved, upper=True)
        weighted = solved * cotangent[..., None, :]
        return -weighted @ solved.mT, None, 2 * weighted
