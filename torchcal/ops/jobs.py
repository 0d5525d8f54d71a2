"""What the scattering operators share in handing tensors to a kernel, and in their rules for `vmap`."""

import ctypes
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchcal.ops import backend


def job_fields(pointers: Sequence[str], integers: Sequence[str]) -> list[tuple[str, type]]:
    """Those of a C struct that has its `pointers` first."""
    return [*((name, ctypes.c_void_p) for name in pointers), *((name, ctypes.c_int64) for name in integers)]


def run_job(name: str, job_type: type[ctypes.Structure], tensors: Mapping[str, Tensor], **sizes: int) -> None:
    """Runs a kernel on the memory of the `tensors`, unless `sizes` has no rows. Outputs must be contiguous."""
    if not sizes["rows"]:
        return
    # These names keep any copies alive until the kernel has them.
    plain = {key: tensor.resolve_conj().resolve_neg().contiguous() for key, tensor in tensors.items()}
    job = job_type(**sizes, **{key: tensor.data_ptr() for key, tensor in plain.items()})
    backend.run(name, job, next(iter(plain.values())).device)


def radial_sizes(central: Tensor) -> dict[str, int]:
    """The fields of a job that describe a potential of shape (..., points)."""
    rows = central.shape[:-1].numel()
    return {"rows": rows, "points": central.shape[-1], "is_double": central.dtype == torch.complex128}


def batch_first(size: int, in_dims: Sequence[int | None], inputs: Sequence[Tensor], constants: int = 0) -> list[Tensor]:
    """The `inputs` of a `vmap` rule, each with the mapped dimension first. The last `constants` stay as they are."""
    count = len(inputs) - constants
    if any(dim is not None for dim in in_dims[count:]):
        raise NotImplementedError("A radial solver cannot be mapped over its waves or blocks, which are constants.")
    pairs = zip(inputs[:count], in_dims[:count], strict=True)
    return [*(x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0) for x, dim in pairs), *inputs[count:]]
