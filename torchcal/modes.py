"""Changes to torch's global modes, which last for one block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchcal.internals import outside_transforms, validates_by_default


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Users' callables run under this, so that the constants they make are not rounded to float32."""
    previous = torch.get_default_dtype()
    if previous == dtype:  # so that, of several threads, only the one that changed it changes it back
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def making_constants() -> Iterator[None]:
    """Tensors made under inference mode or inside a torch.func transform cannot be kept for use outside it."""
    with outside_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def unvalidated() -> Iterator[None]:
    """A distribution that checks its arguments would raise for one invalid row, where we need NaN in that row."""
    previous = validates_by_default()
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(previous)
