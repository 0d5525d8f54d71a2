"""A covariance for each row, from its covariates a, by the modified Cholesky decomposition T Σ Tᵀ = D.

T is unit lower triangular with entries −φⱼₖ, and D = diag(d). The K(K + 1)/2 predictors φ₁₀, … and log d are packed as
the rows of a lower triangle, with log d on its diagonal. Each is `coef` · [1, a], clamped to its row of `bounds`.

    L = T⁻¹ √D,    rᵀΣr = Σ dₖ (T⁻ᵀr)ₖ²,    log N(z; 0, Σ) = −½ Σ (log 2πdⱼ + (Tz)ⱼ²/dⱼ)

The last two take O(K²) operations a row, and the native kernels store nothing for each row but the result.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from math import isqrt, log, pi

import numpy as np
import torch
from torch import Tensor

from torchcal.autograd import Mapped, Saved
from torchcal.internals import is_only_mapping, is_transforming
from torchcal.ops import backend
from torchcal.ops.trial import Kernel, Normal, with_gradients

_STACK, _QUADRATIC, _LOG_PROB = range(3)
_SCRATCH_BYTES = 2**28
_ROWS_A_WORKER = 4096
_CPU_WORKERS = 256
_GPU_WORKERS = 2**16

_INPUTS = ("covariates", "coef", "bounds", "vectors")


def factor_stack(a: Tensor, coef: Tensor, bounds: Tensor) -> Tensor:
    """L of shape (rows, K, K), from `a` (rows, P), `coef` (K(K + 1)/2, 1 + P) and `bounds` (K(K + 1)/2, 2)."""
    return _evaluate(_STACK, a, coef, bounds)


def factor_quadratic(a: Tensor, coef: Tensor, bounds: Tensor, r: Tensor) -> Tensor:
    """rᵀΣ(a)r of shape (rows,), for `r` of shape (rows, K). `a`, `coef` and `bounds` are as for `factor_stack`."""
    return _evaluate(_QUADRATIC, a, coef, bounds, r)


def factor_log_prob(a: Tensor, coef: Tensor, bounds: Tensor, z: Tensor) -> Tensor:
    """log N(z; 0, Σ(a)) of shape (rows,), for `z` of shape (rows, K).

    `a`, `coef` and `bounds` are as for `factor_stack`.
    """
    return _evaluate(_LOG_PROB, a, coef, bounds, z)


def factor_stack_twin(a: Tensor, coef: Tensor, bounds: Tensor) -> Tensor:
    """`factor_stack` in plain torch."""
    L: list[list[Tensor]] = []
    for j, (*phi, log_d) in enumerate(_predictors(a, coef, bounds)):
        below = [sum((phi[m] * L[m][k] for m in range(k + 1, j)), phi[k] * L[k][k]) for k in range(j)]
        L.append([*below, (log_d / 2).exp()])
    zero = torch.zeros_like(L[0][0])
    return torch.stack([x for row in L for x in row + [zero] * (len(L) - len(row))]).T.unflatten(1, (len(L), len(L)))


def factor_quadratic_twin(a: Tensor, coef: Tensor, bounds: Tensor, r: Tensor) -> Tensor:
    """`factor_quadratic` in plain torch."""
    u = list(r.unbind(1))
    total = r.new_zeros(())
    for j, (*phi, log_d) in reversed(list(enumerate(_predictors(a, coef, bounds)))):
        total = torch.addcmul(total, log_d.exp(), u[j].square())
        u[:j] = [torch.addcmul(u[k], phi[k], u[j]) for k in range(j)]
    return total


def factor_log_prob_twin(a: Tensor, coef: Tensor, bounds: Tensor, z: Tensor) -> Tensor:
    """`factor_log_prob` in plain torch."""
    columns = z.unbind(1)
    total = z.new_full((), z.shape[1] * log(2 * pi))
    for innovation, (*phi, log_d) in zip(columns, _predictors(a, coef, bounds), strict=True):
        for coupling, earlier in zip(phi, columns, strict=False):
            innovation = torch.addcmul(innovation, coupling, earlier, value=-1)
        total = torch.addcmul(total + log_d, innovation.square(), (-log_d).exp())
    return -total / 2


_TWINS: tuple[Callable[..., Tensor], ...] = factor_stack_twin, factor_quadratic_twin, factor_log_prob_twin


def _size(coef: Tensor) -> int:
    return isqrt(2 * len(coef))


def _predictors(a: Tensor, coef: Tensor, bounds: Tensor) -> list[tuple[Tensor, ...]]:
    raw = torch.addmm(coef[:, :1], coef[:, 1:], a.T)
    eta = raw.clamp(bounds[:, :1], bounds[:, 1:]).unbind()
    return [eta[j * (j + 1) // 2 :][: j + 1] for j in range(_size(coef))]


def _evaluate(kind: int, *inputs: Tensor) -> Tensor:
    a, coef, _, *vectors = inputs
    if a.dtype not in (torch.float32, torch.float64) or any(x.dtype != a.dtype for x in inputs):
        raise TypeError(f"Expected all float32 or all float64, got {[x.dtype for x in inputs]}.")
    if any(x.device != a.device for x in inputs):
        raise ValueError(f"Devices differ: {[x.device for x in inputs]}.")
    if any(x.ndim != 2 for x in inputs) or not (K := _size(coef)):
        raise ValueError(f"Expected matrices, got shapes {[tuple(x.shape) for x in inputs]}.")
    expected = [tuple(a.shape), (K * (K + 1) // 2, 1 + a.shape[1]), (len(coef), 2), *[(len(a), K)] * len(vectors)]
    if (shapes := [tuple(x.shape) for x in inputs]) != expected:
        raise ValueError(f"Expected shapes {expected} for {K} scores, got {shapes}.")
    if not is_only_mapping() or not len(a) or not KERNEL.serves(a.device):
        return _TWINS[kind](*inputs)
    return _Factors.apply(kind, *(x[None] for x in inputs)).squeeze(0)  # an index would copy the gradient


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/factors/rows.h."""

    _fields_ = [
        (name, ctypes.c_void_p)
        for name in (*_INPUTS, "result", "covariates_grad", "vectors_grad", "coef_grads", "scratch")
    ] + [(name, ctypes.c_int64) for name in ("rows", "width", "size", "workers", "kind", "is_double")]  # type: ignore[misc]


def _empty(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks for huge pages. Touching small ones for the first time can cost more than the kernel."""
    if not like.is_cpu or type(like) is not Tensor:  # as the stand-ins of a compiler are not
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, f"f{like.element_size()}"))


def _scratch_shape(a: Tensor, coef: Tensor) -> tuple[int, int]:
    """(slots, workers): the memory of each CUDA thread. The CPU kernel keeps its own."""
    slots = a.shape[1] + 3 * _size(coef) + 6 * len(coef) + coef.numel()
    wanted = min(len(a), _GPU_WORKERS) if a.is_cuda else min(len(a) // _ROWS_A_WORKER, _CPU_WORKERS)
    return slots, max(1, min(wanted, _SCRATCH_BYTES // (slots * a.element_size())))


def _run(name: str, kind: int, inputs: Sequence[Tensor], **others: Tensor | None) -> None:
    """Once for each copy. A tensor whose first axis has length 1 serves them all."""
    a, coef = (x[0] for x in inputs[:2])
    scratch = a.new_empty(_scratch_shape(a, coef))
    given = dict(zip(_INPUTS, inputs, strict=False), scratch=scratch[None]) | others
    tensors = {key: value.resolve_neg().contiguous() for key, value in given.items() if value is not None}
    job = _Job(
        rows=len(a),
        width=a.shape[1],
        size=_size(coef),
        workers=scratch.shape[1],
        kind=kind,
        is_double=a.dtype == torch.float64,
    )
    places = [(key, x.data_ptr(), (len(x) > 1) * x.stride(0) * x.element_size()) for key, x in tensors.items()]
    for copy in range(_copies(inputs)):
        for key, first, step in places:
            setattr(job, key, first + copy * step)
        backend.run(name, job, a.device)


def _copies(inputs: Iterable[Tensor]) -> int:
    return max(map(len, inputs))


def _empty_result(kind: int, inputs: Sequence[Tensor]) -> Tensor:
    a, coef = (x[0] for x in inputs[:2])
    return _empty(a, _copies(inputs), len(a), *[_size(coef)] * (2 if kind == _STACK else 0))


def _empty_gradients(
    kind: int, inputs: Sequence[Tensor], cotangent: Tensor, in_a: bool, in_vectors: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """In a; in the coefficients and their bounds, from each worker; and in the vectors. An unwanted one has no rows."""
    a, coef = (x[0] for x in inputs[:2])
    copies = _copies(inputs)
    return (
        _empty(a, copies, len(a) * in_a, a.shape[1]),
        coef.new_empty(copies, _scratch_shape(a, coef)[1], len(coef), coef.shape[1] + 2),
        _empty(a, copies, len(a) * in_vectors, _size(coef)),
    )


@backend.recordable(outline=_empty_result)
def factors_forward(kind: int, inputs: Sequence[Tensor]) -> Tensor:
    result = _empty_result(kind, inputs)
    _run("factors_forward", kind, inputs, result=result)
    return result


@backend.recordable(outline=_empty_gradients)
def factors_adjoint(
    kind: int, inputs: Sequence[Tensor], cotangent: Tensor, in_a: bool, in_vectors: bool
) -> tuple[Tensor, Tensor, Tensor]:
    a_grad, coef_grads, vectors_grad = _empty_gradients(kind, inputs, cotangent, in_a, in_vectors)
    wanted = {"covariates_grad": a_grad if in_a else None, "vectors_grad": vectors_grad if in_vectors else None}
    _run("factors_adjoint", kind, inputs, result=cotangent, coef_grads=coef_grads, **wanted)
    return a_grad, coef_grads, vectors_grad


@backend.quick_apply
class _Factors(torch.autograd.Function):
    """Every tensor has one more axis in front, of the copies that vmap asks for, or of length 1 if they share it.

    The first derivative is native. Higher ones come from the twin.
    """

    @staticmethod
    def forward(kind: int, *inputs: Tensor) -> Tensor:
        return factors_forward(kind, inputs)

    @staticmethod
    def setup_context(ctx: Saved, inputs: tuple[int, *tuple[Tensor, ...]], output: Tensor) -> None:
        ctx.setting = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def vmap(info: Mapped, dims: tuple[int | None, ...], kind: int, *inputs: Tensor) -> tuple[Tensor, int]:
        mapped = [x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip(inputs, dims[1:], strict=True)]
        shape = (info.batch_size, _copies(x[0] for x in mapped))
        merged = ((x if x.shape[:2] == (1, 1) else x.expand(*shape, -1, -1)).flatten(0, 1) for x in mapped)
        return _Factors.apply(kind, *merged).unflatten(0, shape), 0

    @staticmethod
    def backward(ctx: Saved, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        """A shared input gets a gradient from each copy, which autograd adds up."""
        inputs = ctx.saved_tensors
        copies = _copies(inputs)
        if torch.is_grad_enabled() or is_transforming():
            expanded = (x.expand(copies, -1, -1) for x in inputs)
            return None, *torch.func.vjp(torch.vmap(_TWINS[ctx.setting]), *expanded)[1](cotangent)
        _, in_a, _, _, *in_vectors = ctx.needs_input_grad
        a_grad, coef_grads, vectors_grad = factors_adjoint(ctx.setting, inputs, cotangent, in_a, any(in_vectors))
        coef_grad, bounds_grad = coef_grads.sum(1).tensor_split([-2], -1)
        of_vectors = [vectors_grad if is_wanted else None for is_wanted in in_vectors]
        return None, a_grad if in_a else None, coef_grad, bounds_grad, *of_vectors


def _exercise(normal: Normal) -> list[Tensor]:
    # Sixteenths make the predictors exact, so that rounding cannot put one on the other side of a bound.
    a, coef, vectors = (((8 * normal(*shape)).round() / 16).requires_grad_() for shape in [(70, 2), (6, 3), (70, 3)])
    bounds = a.new_tensor([[-0.6, 0.8]] * len(coef))
    return [
        *with_gradients(factor_stack(a, coef, bounds), [a, coef], normal),
        *with_gradients(factor_quadratic(a, coef, bounds, vectors), [a, coef, vectors], normal),
        *with_gradients(factor_log_prob(a, coef, bounds, vectors), [a, coef, vectors], normal),
    ]


KERNEL = Kernel("factors", _exercise)
