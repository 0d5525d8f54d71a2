"""What is known of ATen's operators and their tensors, for this package and for `execution.lowered`."""

import torch
from torch import Tensor

from torchcal.internals import OpOverload

# Their results do not depend on their arguments' values.
OF_SHAPE_ALONE = {
    *("zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"),
    *("new_empty_strided", "is_same_size"),
}
# These only move numbers about, to places that their other arguments give.
MOVING = {
    *("cat", "stack", "clone", "index", "index_select", "gather", "take", "flip", "roll", "repeat", "diag_embed"),
    *("tril", "triu", "constant_pad_nd", "masked_select", "index_copy", "index_fill", "scatter", "slice_scatter"),
    "select_scatter",
}
_VIEWS = {"unsafe_view", "unsafe_split"}  # though their schemas do not say so


def name_of(operator: OpOverload) -> str:
    """The same for its overloads, and for its form that works in place."""
    return str(operator.overloadpacket.__name__).strip("_")


def makes_view(operator: OpOverload) -> bool:
    return operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) in _VIEWS


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []


def memory_of(tensor: Tensor) -> int:
    """Equal for a tensor and its views."""
    return tensor.untyped_storage().data_ptr()


def memory_length(tensor: Tensor) -> int:
    """How many numbers that memory holds."""
    return tensor.untyped_storage().nbytes() // tensor.element_size()
