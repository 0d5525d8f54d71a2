"""Every private name of a dependency that the library needs, behind a public one.

A new release of torch, gpytorch or torchdiffeq may change these without notice, so each has a test.
"""

import copy
import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributions import Distribution

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def is_mapped(*values: object) -> bool:
    """Whether any value is being mapped over by vmap."""
    return any(isinstance(value, Tensor) and torch._C._functorch.is_batchedtensor(value) for value in values)


def is_transforming() -> bool:
    """Whether this runs inside vmap, grad or another transform of torch.func."""
    return torch._C._are_functorch_transforms_active()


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
    """A module whose buffers follow its device but keep their precision. Its parameters follow both."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = set(self.buffers())
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device) if tensor in buffers else fn(tensor), recurse)


def has_transform(prior: nn.Module) -> bool:
    """Whether a gpytorch prior is on some function of its hyperparameter."""
    return prior._transform is not None


class DormandPrince:
    """torchdiffeq's 5(4) step and interpolant, with the dtype and device of `like`."""

    def __init__(self, like: Tensor) -> None:
        from torchdiffeq._impl import dopri5, interp, rk_common

        tableau = dopri5.Dopri5Solver.tableau
        parts = ([row.to(like) for row in part] if isinstance(part, list) else part.to(like) for part in tableau)
        self.tableau = type(tableau)(*parts)
        self.middle = dopri5.Dopri5Solver.mid.to(like)
        self.zero = like.new_zeros(())
        self.one = like.new_ones(())
        self._step = rk_common._runge_kutta_step
        self._fit = interp._interp_fit

    def unit_step(self, rhs: Callable[[Tensor, Tensor], Tensor], y: Tensor, slope: Tensor) -> tuple[Tensor, ...]:
        """From time 0 to 1: the new y, its slope, its error, and the slopes of all stages along a last axis."""
        return self._step(lambda s, y, perturb=None: rhs(s, y), y, slope, self.zero, self.one, self.one, self.tableau)

    def interpolant(self, start: Tensor, end: Tensor, stages: Tensor) -> list[Tensor]:
        """The coefficients of a unit step's polynomial, the constant first."""
        return self._fit(start, end, start + stages @ self.middle, stages[..., 0], stages[..., -1], 1.0)
