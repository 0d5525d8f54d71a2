"""Loads the compiled libraries, and hands a job to the right one."""

import ctypes
import inspect
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from torchcal.errors import TorchcalWarning
from torchcal.internals import parallel_for_address

Function = TypeVar("Function", bound=type[torch.autograd.Function])
Launch = TypeVar("Launch", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("torchcal", "FRAGMENT")


class LaunchError(RuntimeError):
    """CUDA refused to start a kernel."""


def _load() -> ModuleType | str:
    """The CPU kernels, or why there are none."""
    try:
        module = import_module("torchcal.ops._cpu")
        module.set_parallel_for(parallel_for_address())
    except (ImportError, OSError, AttributeError) as error:
        return f"the native module does not load ({error}). Install torchcal again, with a C++ compiler"
    return module


_cpu = _load()
_VECTOR_BYTES = 0 if isinstance(_cpu, str) else _cpu.limit_vector_bytes(64)
_FOLDER = Path(__file__ if isinstance(_cpu, str) else str(_cpu.__file__)).parent
_CUDA_LIBRARY = _FOLDER / "libtorchcal_cuda.so"


def cpu_kernels() -> str:
    """The vector instructions that the CPU kernels use."""
    if isinstance(_cpu, str):
        return f"not active: {_cpu}"
    return {64: "AVX-512", 32: "AVX2", 16: "128-bit vectors"}[_VECTOR_BYTES]


def has_wide_vectors() -> bool:
    """Whether the CPU kernels have at least four lanes of float64."""
    return _VECTOR_BYTES >= 32


def cuda_obstacles() -> list[str]:
    """What keeps every CUDA kernel from being tried."""
    obstacles = []
    if torch.version.cuda is None:
        obstacles.append("this build of torch has no CUDA")
    elif not torch.cuda.is_available():
        obstacles.append("torch finds no GPU or no driver")
    if isinstance(library := _cuda(), str):
        obstacles.append(library)
    return obstacles


@cache
def _cuda() -> ctypes.CDLL | str:
    if not _CUDA_LIBRARY.exists():
        reason = _CUDA_LIBRARY.with_name("why_no_cuda.txt")
        return "the CUDA kernels were not built" + (f", as {reason.read_text('utf-8')}" if reason.exists() else "")
    try:
        return ctypes.CDLL(str(_CUDA_LIBRARY))
    except OSError as error:
        return f"the CUDA kernels do not load ({error})"


@cache
def has_kernels(device_type: str) -> bool:
    """False where the twins must stand in. Being cached, it warns once."""
    if device_type not in ("cpu", "cuda"):
        return False
    if isinstance(library := _cpu if device_type == "cpu" else _cuda(), str):
        warnings.warn(f"Using slow plain-torch operators: {library}", TorchcalWarning, stacklevel=2)
    return not isinstance(library, str)


def quick_apply(function: Function) -> Function:
    """`Function.apply` inspects `forward` at every call, which costs more than a small kernel unless it is cached."""
    function.forward.__signature__ = inspect.signature(function.forward)  # type: ignore[attr-defined]
    return function


def recordable(outline: Callable[..., object]) -> Callable[[Launch], Launch]:
    """Makes an annotated function an operator of torch's, since a record would not see the launch inside it.

    `outline` takes the same arguments, and gives empty results. Derivatives are left to an `autograd.Function`.
    """

    def register(function: Launch) -> Launch:
        name = function.__name__
        _LIBRARY.define(torch.library.infer_schema(function, op_name=name, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"torchcal::{name}", outline, lib=_LIBRARY)
        return getattr(torch.ops.torchcal, name).default

    return register


def run(name: str, job: ctypes.Structure, device: torch.device) -> None:
    if device.type == "cpu":
        getattr(_cpu, name)(ctypes.addressof(job))
        return
    with torch.cuda.device(device):
        launch(_cuda(), name, job, device.index, torch.cuda.current_stream().cuda_stream)


def launch(library: ctypes.CDLL | str, name: str, job: ctypes.Structure, device: int, stream: int) -> None:
    function = getattr(library, name)
    function.restype = ctypes.c_char_p
    if error := function(ctypes.byref(job), ctypes.c_int(device), ctypes.c_void_p(stream)):
        raise LaunchError(f"CUDA refused {name}: {error.decode()}")
