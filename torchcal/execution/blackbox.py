"""NumPy functions and external programs as callables of a problem."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any, NoReturn, Protocol, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import UserData, as_numpy, as_tensor
from torchcal.autograd import Saved
from torchcal.copies import copied
from torchcal.errors import InputError
from torchcal.execution.bridge import batched
from torchcal.execution.context import Context
from torchcal.internals import is_mapped, plain_values
from torchcal.parameters.joint import HasDensity, HasQuantiles

Arguments = dict[int | str, UserData]  # by position or by keyword
# The same, flattened: an argument's key is (name,), and an entry's of a context or a dict is (name, type, entry).
Leaves = dict[tuple[Any, ...], UserData]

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


class Pool(Protocol):
    """An Executor, or a multiprocessing Pool."""

    def map(self, fn: Callable[..., np.ndarray], points: Iterable[object], /) -> Iterable[np.ndarray]: ...


class BlackBox:
    """Wraps `fn`, a function of NumPy arrays and floats, for a model or term; or a joint prior, or just its logpdf.

    It is called once for each parameter point, on `pool` (an Executor or a multiprocessing Pool) if one is given.
    NaN marks a point where it fails. A problem that holds one has no gradient.
    """

    def __init__(self, fn: Callable[..., ArrayLike] | HasDensity, pool: Pool | None = None) -> None:
        update_wrapper(self, cast(Callable[..., ArrayLike], fn), updated=())
        self.fn: Callable[..., ArrayLike] = fn.logpdf if isinstance(fn, HasDensity) else fn
        self.pool = pool
        if isinstance(fn, HasQuantiles):
            self.prior_transform = BlackBox(fn.prior_transform)

    def logpdf(self, values: Tensor) -> Tensor:
        """The wrapped function of `values`, under the name that a joint prior needs."""
        return self(values)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"pool": None}  # a pool belongs to its process

    def __call__(self, *arguments: object, **keywords: object) -> Tensor:
        named: Arguments = dict(enumerate(arguments))
        named.update(keywords.items())
        leaves = _flattened(named)
        varying = [key for key, value in leaves.items() if _varies(value)]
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


def _varies(value: object) -> bool:
    return isinstance(value, Tensor) and (is_mapped(value) or value.requires_grad)


def _flattened(named: Arguments) -> Leaves:
    """Arguments by name, with contexts and mappings opened, since they hold tensors too."""
    leaves: Leaves = {}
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


def _plain(value: object) -> object:
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        return value
    array = np.asarray(plain_values(value) if isinstance(value, Tensor) else value)
    return array.item() if array.ndim == 0 else array


def _call(fn: Callable[..., ArrayLike], leaves: Leaves) -> np.ndarray:
    named: Arguments = {}
    for (name, *inner), value in copied(leaves).items():
        if inner:
            named.setdefault(name, {})[inner[1]] = value
        else:
            named[name] = value
    for name in {key[0] for key in leaves if key[1:2] == (Context,)}:
        named[name] = Context(named[name].__getitem__, named[name]["size"])
    positional = [named.pop(i) for i in range(sum(isinstance(name, int) for name in named))]
    result = fn(*positional, **cast(dict[str, UserData], named))
    return np.asarray(result, dtype=float).copy()  # it may be a buffer that the next call fills


class _NoGradient(torch.autograd.Function):
    """Raises where a plain copy would give a derivative of zero."""

    @staticmethod
    def forward(result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Saved, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Saved, *cotangents: Tensor) -> NoReturn:
        raise InputError('A tc.BlackBox has no gradient. Use tc.sample with method="tempered", or an emulator.')
