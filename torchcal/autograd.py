"""What torch hands to the methods of an `autograd.Function`, for which it has no complete public type."""

from typing import Protocol

from torch import Tensor


class Saved(Protocol):
    """What a forward pass leaves for its backward pass."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    setting: int  # an argument that is no tensor

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class Mapped(Protocol):
    """What a vmap rule is told."""

    batch_size: int
