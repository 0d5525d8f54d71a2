"""The border between users' arrays and the library's tensors."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from torchcal.copies import copied, kept
from torchcal.devices import has_float64, precise
from torchcal.errors import InputError, brief
from torchcal.internals import AnyModule, is_mapped, is_transforming, tree_map
from torchcal.modes import default_dtype, exclusive

# What users give for numbers: a number, a nested list, a NumPy array, a pandas object or a tensor.
ArrayLike: TypeAlias = Tensor | npt.ArrayLike
# What they get back: a tensor if they gave one, and otherwise NumPy, or a float for a single number.
Array: TypeAlias = Tensor | np.ndarray
Numbers: TypeAlias = Array | float

Scalar: TypeAlias = float | Tensor

# A data set's x, or a value in its meta. These really can be anything: only the user's own functions interpret them.
UserData: TypeAlias = Any

StateDict = dict[str, Any]  # tensors, and modules' extra state

CPU = torch.device("cpu")

Converter = Callable[[object], object]
Result = TypeVar("Result")


def as_tensor(value: object, like: Tensor | None = None) -> Tensor:
    """`value` with the dtype and device of `like`, by default `precise`. A tensor keeps its graph."""
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value, dtype=np.float64))
    return precise(value) if like is None else value.to(like)


def as_numpy(value: object) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def device_of(*values: object) -> torch.device:
    """That of the first tensor that is not on the CPU, or else the CPU."""
    return next((value.device for value in values if isinstance(value, Tensor) and not value.is_cpu), CPU)


def device_for_float64(*values: object) -> torch.device:
    """Where to compute on these in float64: on their own device, if it can."""
    device = device_of(*values)
    return device if has_float64(device) else CPU


def beside(result: Tensor, *inputs: object) -> Tensor:
    """On the device of the `inputs`, in float32 if that has nothing wider."""
    device = device_of(*inputs)
    return result.to(device, result.dtype if has_float64(device) else torch.float32)


def copied_to(device: torch.device, host: Result) -> Result:
    """Modules and tensors of the CPU, in nested tuples or dicts, as they would be on `device`."""

    def move(leaf: object) -> object:
        if isinstance(leaf, nn.Module):
            return copy.deepcopy(leaf).to(device)
        return leaf.to(device) if isinstance(leaf, Tensor) else leaf

    return host if device == CPU else tree_map(move, host)


def numeric_or_opaque(value: UserData) -> UserData:
    """A float64 tensor if `value` is an array of real numbers, and otherwise `value` itself."""
    if isinstance(value, Tensor):
        return value if value.is_complex() else value.to(torch.float64)
    try:
        return as_tensor(value) if np.asarray(value).dtype.kind in "fiub" else value
    except ValueError:  # ragged
        return value


def in_kind_of(result: Tensor, *inputs: object) -> Numbers:
    """A tensor if any input was one, or if vmap maps over the result; otherwise NumPy, or a float."""
    if any(isinstance(value, Tensor) for value in inputs) or is_mapped(result):
        return result
    return result.item() if result.ndim == 0 else as_numpy(result)


def array_in_kind_of(result: Tensor, *inputs: object) -> Array:
    """As `in_kind_of`, for a result that has at least one axis."""
    return cast(Array, in_kind_of(result, *inputs))


def is_constant(tensor: Tensor) -> bool:
    """Whether it is data, which can be checked. What a sampler or a transform varies may be NaN in some rows."""
    return not is_transforming() and not (tensor.requires_grad and torch.is_grad_enabled())


def joined_columns(parts: Sequence[Tensor]) -> Tensor:
    """Along their last axis, with the other axes broadcast."""
    leading = torch.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part.expand(*leading, -1) for part in parts], -1)


def power_of_two(sizes: Tensor) -> Tensor:
    """The nearest one. As a unit it changes no digit of a value."""
    return sizes.log2().round().exp2()


def hold(module: nn.Module, **arrays: object) -> None:
    """Gives `module` its own copies of constants, which follow `.to()` and stay out of the state dict."""
    for name, value in arrays.items():
        own = None if value is None else torch.tensor(np.array(as_numpy(value)))
        module.register_buffer(name, own, persistent=False)


def refer(module: nn.Module, **objects: object) -> None:
    """Sets attributes that `module` does not own: `.to()` and the state dict pass them by."""
    module.__dict__.update(objects)


def call_on_data(fn: Callable[..., Result], arguments: Callable[[Converter], object]) -> Result:
    """Calls a function of the data alone, which may be written in torch or in NumPy.

    `arguments(convert)` builds its argument, passing each entry through `convert`, which copies it.
    """
    with exclusive(), default_dtype(torch.float64), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "__array_wrap__", DeprecationWarning)  # a NumPy function on a tensor
        try:
            return kept(fn(arguments(copied)))
        except (TypeError, AttributeError) as error:
            on_tensors = error
        try:
            return kept(fn(arguments(lambda value: copied(as_numpy(value) if isinstance(value, Tensor) else value))))
        except InputError:
            raise
        except Exception as on_arrays:
            # Only its author knows which of the two it was written for.
            raise TypeError(f"{on_tensors} (given tensors); {brief(on_arrays)} (given NumPy)") from on_tensors


def freeze(module: AnyModule) -> AnyModule:
    """Turns a module's parameters into constants, which follow `.to()` and which no optimiser finds."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            delattr(owner, name)
            owner.register_buffer(name, parameter.detach(), persistent=False)
    return module


class Modules(nn.ModuleList, Generic[AnyModule]):
    """An `nn.ModuleList` that tells type checkers what it holds."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[AnyModule]: ...

        def __getitem__(self, index: int) -> AnyModule: ...  # type: ignore[override]
