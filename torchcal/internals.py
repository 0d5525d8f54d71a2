"""Every private name of a dependency that the library needs, behind a public one.

A new release of torch or gpytorch may change these without notice, so each has a test.
"""

import copy
import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
from torch.utils._pytree import tree_map as tree_map

from torchcal.devices import has_float64

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def is_mapped(*values: object) -> bool:
    """Whether any value is being mapped over by vmap."""
    return any(isinstance(value, Tensor) and torch._C._functorch.is_batchedtensor(value) for value in values)


def is_transforming() -> bool:
    """Whether this runs inside vmap, grad or another transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


def is_only_mapping() -> bool:
    """Whether every transform of torch.func that this runs inside, if any, is a vmap."""
    stack = torch._C._functorch.get_interpreter_stack() or []
    return all(level.key() == torch._C._functorch.TransformType.Vmap for level in stack)


def outside_transforms() -> AbstractContextManager[object]:
    """Tensors made in this block belong to no enclosing transform."""
    return temporarily_clear_interpreter_stack()


@contextmanager
def outside_jit() -> Iterator[None]:
    """`torch.jit.trace` does not follow this block. Otherwise it follows even the inside of an `autograd.Function`."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def plain_values(tensor: Tensor) -> np.ndarray:
    """The numbers in a tensor, even inside a transform. Under vmap there is one more axis, in any place."""
    with torch._C._DisableFuncTorch():
        return torch.func.debug_unwrap(tensor).detach().cpu().numpy()


def parallel_for_address() -> int | None:
    """That of the C function through which native code uses torch's threads."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """What the end of a CUDA graph's capture tells the allocator. It raises if that has been told."""
    if device.type == "cuda":
        torch.cuda.memory._cuda_endAllocateToPool(device.index, pool)  # type: ignore[attr-defined]


def validates_by_default() -> bool:
    """Whether new distributions check their arguments."""
    return Distribution._validate_args


def stop_validating(distribution: Distribution) -> None:
    distribution._validate_args = False


def is_operator(value: object) -> bool:
    """Whether it is one of `torch.ops`, whose calls a record keeps whole."""
    return isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def times_written(tensor: Tensor) -> int:
    """How often it, or a view of its memory, has been changed in place."""
    return tensor._version


def mask_of(distribution: Distribution) -> Tensor | bool:
    """That of a Pyro distribution which `.mask()` made."""
    return distribution._mask  # type: ignore[attr-defined]


def enumerated_dimensions(site: Mapping[str, Any]) -> dict[int, int]:
    """For a site that ran under Pyro's enumeration, the number of the variable along each dimension."""
    return site["infer"].get("_dim_to_id", {})


def shallow_copy(module: AnyModule) -> AnyModule:
    """It shares the buffers and submodules, but setting one of them leaves the original alone."""
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    twin._modules = dict(module._modules)
    return twin


class Movable(nn.Module):
    """A module that is told when `.to()`, `.float()` or the like has reached it, even through a parent."""

    def moved(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.moved()
        return self


class Float64Buffers(nn.Module):
    """A module whose buffers follow its device but keep their precision. Its parameters follow both.

    On a device without float64 the buffers stay where they are.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = set(self.buffers())

        def placed(buffer: Tensor) -> Tensor:
            device = fn(buffer.new_empty(0, dtype=torch.float32)).device
            return buffer.to(device) if has_float64(device) else buffer

        return super()._apply(lambda tensor: placed(tensor) if tensor in buffers else fn(tensor), recurse)


def has_transform(prior: nn.Module) -> bool:
    """Whether a gpytorch prior is on some function of its hyperparameter."""
    return prior._transform is not None


class OperatorMode(TorchDispatchMode):
    """While it is entered, each of ATen's operators that would run is passed to `handle` instead."""

    def handle(self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return self.handle(func, args, kwargs or {})


def argument_names(operator: OpOverload) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def decomposition(operator: OpOverload) -> Callable[..., object] | None:
    """The operator in terms of simpler ones, if torch has that."""
    return getattr(operator, "impl_aten", None) if operator.namespace == "prims" else decomposition_table.get(operator)


@contextmanager
def outside_modes() -> Iterator[None]:
    """No enclosing mode, such as that of make_fx, sees what runs in this block."""
    with ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        yield
