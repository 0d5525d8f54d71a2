"""Cholesky factors of many middling matrices at once, with matrices as the CPU's vector lanes.

LAPACK takes them one by one, and at this size reaches a small part of its speed. The twin is torch's `cholesky_ex`,
which also serves every derivative and every other device.
"""

import ctypes

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from torchcal.internals import is_transforming
from torchcal.ops import backend

_SIZES = range(32, 257)  # below them the call costs more than it saves, and above them the lanes leave the cache
_FEWEST = 6  # matrices, to fill most lanes


class _Job(ctypes.Structure):
    """Mirrors Job in cuda_ext/cholesky/job.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("matrices", "factors")),
        *((name, ctypes.c_int64) for name in ("count", "size")),
    )


def suits(matrices: Tensor) -> bool:
    """Whether `cholesky_factors` can take these, and is faster than its twin."""
    if matrices.shape[-1] not in _SIZES or matrices.shape[:-2].numel() < _FEWEST:
        return False
    is_plain = not (matrices.requires_grad or is_transforming() or unpack_dual(matrices).tangent is not None)
    return is_plain and matrices.is_cpu and matrices.dtype == torch.float64 and backend.has_wide_vectors()


@backend.recordable(outline=lambda matrices: matrices.new_empty(matrices.shape))
def cholesky_factors(matrices: Tensor) -> Tensor:
    """Of (..., n, n) in float64. One that is not positive definite has NaN from the pivot that failed."""
    matrices = matrices.resolve_neg().contiguous()
    factors = torch.empty_like(matrices)
    job = _Job(matrices.data_ptr(), factors.data_ptr(), matrices.shape[:-2].numel(), matrices.shape[-1])
    backend.run("cholesky_factor", job, matrices.device)
    return factors
