"""NumPy functions and external programs as callables of a problem."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.execution.bridge import batched, is_mapped
from torchcal.execution.context import Context

_ENTRIES = ("x", "y", "y_err", "ym", "slope", "y_scale", "ym_scale")
_called: ContextVar[list["BlackBox"] | None] = ContextVar("called", default=None)


@contextmanager
def watching_for_black_boxes() -> Iterator[list["BlackBox"]]:
    """Collects those called on parameter values, however deep inside other functions."""
    called: list[BlackBox] = []
    token = _called.set(called)
    try:
        yield called
    finally:
        _called.reset(token)


class BlackBox:
    """Wraps a function of NumPy arrays and floats, for a model or term; or a joint prior, or just its logpdf.

    It is called once for each parameter point, on `pool` (an Executor or a multiprocessing Pool) if one is given.
    NaN marks a point where it fails. A problem that holds one has no gradient.
    """

    def __init__(self, fn: Any, pool: Executor | Any = None) -> None:
        update_wrapper(self, fn, updated=())
        self.fn, self.pool = getattr(fn, "logpdf", fn), pool
        if hasattr(fn, "prior_transform"):
            self.prior_transform = BlackBox(fn.prior_transform)

    def logpdf(self, values: Tensor) -> Tensor:
        """The wrapped function, under the name that a joint prior needs."""
        return self(values)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"pool": None}  # a pool belongs to its process

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        named = dict(enumerate(arguments)) | keywords  # type: ignore[operator]
        leaves = _flattened(named)
        varying = [key for key, value in leaves.items() if is_mapped(value) or getattr(value, "requires_grad", False)]
        if (called := _called.get()) is not None and varying:
            called.append(self)
        fixed = {key: _plain(value) for key, value in leaves.items() if key not in varying}
        like = next((leaves[key] for key in varying), None)
        dimensions = like.ndim if like is not None else 0

        def rows(*tensors: Tensor) -> Tensor:
            leading = tensors[0].shape[: tensors[0].ndim - dimensions] if tensors else torch.Size()
            arrays = [as_numpy(t).reshape(leading.numel(), *t.shape[len(leading) :]) for t in tensors]
            points = [
                fixed | {key: _plain(array[i]) for key, array in zip(varying, arrays, strict=True)}
                for i in range(leading.numel())
            ]
            results = list((self.pool.map if self.pool else map)(partial(_call, self.fn), points))
            values = np.stack(np.broadcast_arrays(*results))  # a lone NaN stands for a whole result
            result = as_tensor(values.reshape(leading + values.shape[1:]), tensors[0] if tensors else None)
            return _NoGradient.apply(result, *tensors)

        return batched(rows)(*(leaves[key] for key in varying))


def _flattened(named: Mapping[Any, Any]) -> dict[tuple[Any, ...], Any]:
    """Arguments by name, with contexts and mappings opened, since they hold tensors too."""
    leaves: dict[tuple[Any, ...], Any] = {}
    for name, value in named.items():
        if isinstance(value, Context):
            names = [*_ENTRIES, *(f"meta:{key}" for key in sorted(value.read("meta"), key=str))]
            entries = {entry: value.read(entry) for entry in names} | {"size": len(value)}
            leaves |= {(name, Context, entry): item for entry, item in entries.items()}
        elif isinstance(value, Mapping) and value:
            leaves |= {(name, dict, key): item for key, item in value.items()}
        else:
            leaves[name,] = dict(value) if isinstance(value, Mapping) else value
    return leaves


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        return value
    with torch._C._DisableFuncTorch():
        array = np.array(as_numpy(value))  # a copy, which the function may change
    return array.item() if array.ndim == 0 else array


def _call(fn: Callable[..., Any], leaves: dict[tuple[Any, ...], Any]) -> np.ndarray:
    named: dict[Any, Any] = {}
    for (name, *inner), value in leaves.items():
        if inner:
            named.setdefault(name, {})[inner[1]] = value
        else:
            named[name] = value
    for name in {key[0] for key in leaves if key[1:2] == (Context,)}:
        named[name] = Context(named[name].__getitem__, named[name]["size"])
    positional = [named.pop(i) for i in range(sum(isinstance(name, int) for name in named))]
    return np.asarray(fn(*positional, **named), dtype=float)


class _NoGradient(torch.autograd.Function):
    """Raises where a plain copy would give a derivative of zero."""

    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        raise InputError('A tc.BlackBox has no gradient. Use tc.sample with method="tempered", or an emulator.')
