"""Coupled radial equations u″ = T u, with the radius measured in steps.

In each block of channels Tᵢ = Σₚ forms[i, p] couplings[p] is symmetric. As in `ops.radial`,

    wᵢ₊₁ = Uᵢ wᵢ − wᵢ₋₁,    U = 2 + T + T²/12 + T³/360 + T⁴/20160 + diag(T′)²/240

which is of sixth order in the step but for terms in the slopes of the couplings between channels. The ends are
w₀ = start w₁ and w_{N+1} = outer w_N + source, and the operator returns w_N. That is a symmetric block-tridiagonal
system, so the adjoint wave y solves it with the same pivots, and the gradient in Uᵢ is −yᵢ wᵢᵀ.
"""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.autograd import Mapped, Saved
from torchcal.ops import backend
from torchcal.ops.jobs import batch_first, job_fields, run_job


class Blocks(NamedTuple):
    """The constants of `coupled_wave`.

    Args:
        couplings: (blocks, terms, channels, channels), real and symmetric.
        start: (blocks, channels).
        sizes: (blocks,), how many channels each uses. The others must have no couplings, source or cotangent.
    """

    couplings: Tensor
    start: Tensor
    sizes: Tensor


def coupled_wave(forms: Tensor, slopes: Tensor, outer: Tensor, source: Tensor, blocks: Blocks) -> Tensor:
    """w_N, of shape (..., blocks, channels). Everything is in double precision.

    Args:
        forms, slopes: (..., N, terms), complex: the radial form of each coupling, and its change in a step.
        outer: (..., blocks, channels, channels), complex. Its symmetric part is used.
        source: (..., blocks, channels), complex.
        blocks: The couplings.
    """
    couplings, start, sizes = blocks
    count, terms, channels = couplings.shape[:3]
    rows = forms.shape[:-2]
    expected = (
        (forms, torch.complex128, (*rows, forms.shape[-2], terms)),
        (slopes, torch.complex128, forms.shape),
        (outer, torch.complex128, (*rows, count, channels, channels)),
        (source, torch.complex128, (*rows, count, channels)),
        (couplings, torch.float64, (count, terms, channels, channels)),
        (start, torch.float64, (count, channels)),
        (sizes, torch.int64, (count,)),
    )
    for tensor, dtype, shape in expected:
        if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, forms.device):
            raise ValueError(
                f"Expected {dtype} {tuple(shape)} on {forms.device}, "
                f"got {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}."
            )
    if couplings.requires_grad or start.requires_grad or not (forms.shape[-2] and couplings.numel()):
        raise ValueError("The blocks must be constants, with at least one channel, term and radius.")
    if forms.device.type != "cpu":
        return coupled_wave_twin(forms, slopes, outer, source, blocks)
    return _Wave.apply(forms, slopes, outer, source, couplings, start, sizes.clamp(1, channels))


def coupled_wave_twin(forms: Tensor, slopes: Tensor, outer: Tensor, source: Tensor, blocks: Blocks) -> Tensor:
    """`coupled_wave` in plain torch, of the same `forms`, `slopes`, `outer`, `source` and `blocks`."""
    couplings = blocks.couplings.to(forms.dtype)
    identity = torch.eye(couplings.shape[-1], dtype=forms.dtype, device=forms.device)

    def weight(i: int) -> Tensor:
        t = torch.einsum("...p,bpij->...bij", forms[..., i, :], couplings)
        slope = torch.einsum("...p,bpi->...bi", slopes[..., i, :], couplings.diagonal(0, -2, -1))
        square = t @ t
        return torch.diag_embed(2 + slope * slope / 240) + t + square @ (identity / 12 + t / 360 + square / 20160)

    ratio = weight(0) - torch.diag_embed(blocks.start)
    for i in range(1, forms.shape[-2]):
        ratio = weight(i) - torch.linalg.inv_ex(ratio).inverse
    return torch.linalg.solve_ex(ratio - (outer + outer.mT) / 2, source[..., None]).result[..., 0]


_ARRAYS = ("forms", "slopes", "outer", "source", "couplings", "start", "sizes")


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/coupled/job.h."""

    _fields_ = job_fields(
        (*_ARRAYS, "cotangent", "wave", "forms_grad", "slopes_grad"), ("rows", "points", "terms", "blocks", "channels")
    )


def _run(inputs: tuple[Tensor, ...], **others: Tensor) -> None:
    tensors = dict(zip(_ARRAYS, inputs, strict=True)) | others
    tensors["outer"] = (tensors["outer"] + tensors["outer"].mT) / 2
    rows = tensors["forms"].shape[:-2].numel()
    points = tensors["forms"].shape[-2]
    blocks, terms, channels, _ = tensors["couplings"].shape
    run_job("coupled_solve", _Job, tensors, rows=rows, points=points, terms=terms, blocks=blocks, channels=channels)


@backend.quick_apply
class _Wave(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        source = inputs[_ARRAYS.index("source")]
        wave = source.new_zeros(source.shape)
        _run(inputs, wave=wave)
        return wave

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(output, *inputs)

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        wave, *inputs = ctx.saved_tensors
        forms_grad, slopes_grad, source_grad = _Adjoint.apply(cotangent, *inputs)
        outer_grad = source_grad[..., None] * wave.conj()[..., None, :]
        return forms_grad, slopes_grad, (outer_grad + outer_grad.mT) / 2, source_grad, None, None, None

    @staticmethod
    def vmap(info: Mapped, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        return _Wave.apply(*batch_first(info.batch_size, in_dims, inputs, len(Blocks._fields))), 0


@backend.quick_apply
class _Adjoint(torch.autograd.Function):
    """The gradients in the forms, the slopes and the source, natively. Their own derivatives come from the twin."""

    @staticmethod
    def forward(cotangent: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        forms = inputs[0]
        forms_grad = forms.new_zeros(forms.shape)
        slopes_grad = forms.new_zeros(forms.shape)
        source_grad = forms.new_zeros(cotangent.shape)
        _run(inputs, cotangent=cotangent, wave=source_grad, forms_grad=forms_grad, slopes_grad=slopes_grad)
        return forms_grad, slopes_grad, source_grad

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Saved, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, couplings, start, sizes = ctx.saved_tensors
        blocks = Blocks(couplings, start, sizes)

        def adjoint(
            cotangent: Tensor, forms: Tensor, slopes: Tensor, outer: Tensor, source: Tensor
        ) -> tuple[Tensor, ...]:
            _, pull_back = torch.func.vjp(
                lambda f, s, b: coupled_wave_twin(f, s, outer, b, blocks), forms, slopes, source
            )[:2]
            return pull_back(cotangent)

        return *torch.func.vjp(adjoint, *inputs)[1](cotangents), None, None, None

    @staticmethod
    def vmap(
        info: Mapped, in_dims: tuple[int | None, ...], *inputs: Tensor
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        return _Adjoint.apply(*batch_first(info.batch_size, in_dims, inputs, len(Blocks._fields))), (0, 0, 0)
