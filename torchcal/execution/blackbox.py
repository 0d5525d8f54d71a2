"""NumPy functions and external programs as callables of a problem."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any, NamedTuple, NoReturn, Protocol, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import UserData, as_numpy, as_tensor
from torchcal.autograd import Saved
from torchcal.copies import copied
from torchcal.errors import InputError, TorchcalWarning
from torchcal.execution.bridge import batched
from torchcal.execution.context import Context
from torchcal.internals import is_mapped, plain_values
from torchcal.parameters.joint import HasDensity, HasQuantiles

Arguments = dict[int | str, UserData]  # by position or by keyword
# The same, flattened: an argument's key is (name,), and an entry's of a context or a dict is (name, type, entry).
Leaves = dict[tuple[Any, ...], UserData]

_SLOW_CALL = 1e-3  # seconds
_ROUNDING = 1e-10  # of a row's largest value: that of vector instructions, which a difference of large terms magnifies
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


class _Result(NamedTuple):
    values: np.ndarray  # a copy, since the next call may fill the function's own array again
    original: np.ndarray | None  # that array, unless it is in another process


class Pool(Protocol):
    """An Executor, or a multiprocessing Pool."""

    def map(self, fn: Callable[..., _Result], points: Iterable[object], /) -> Iterable[_Result]: ...


class BlackBox:
    """Lets NumPy code or another program be a model's or a term's function, or a joint prior.

    It is called once for each parameter point. A problem that holds one has no gradient.

    Args:
        fn: A function of NumPy arrays and floats, which gives NaN where it fails. Or a joint prior, or just its logpdf.
        pool: An Executor or a multiprocessing Pool, on which the points are then computed.

    Example:
        ```python
        model = tc.Model(tc.BlackBox(lambda x, k: scipy.special.j0(k * x)), [k])
        ```
    """

    is_slow = True  # so that a fit foretells its wait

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

    def _results(self, points: list[Leaves]) -> list[np.ndarray]:
        call = partial(_call, self.fn, os.getpid())
        if self.pool:
            results = list(self.pool.map(call, points))
            if not _share_a_buffer(results):
                return [result.values for result in results]
            self.pool = None
            name = getattr(self.fn, "__name__", "A black box")
            warnings.warn(
                f"{name} fills one array at every call, so threads would mix its results. It now runs without them. "
                "Return a new array, or use a pool of processes.",
                TorchcalWarning,
                stacklevel=2,
            )
        return [call(point).values for point in points]

    def _rows(self, fixed: Leaves, varying: Leaves, count: int) -> np.ndarray:
        """(count, ...): a result for each row of the `varying` arguments."""
        points = [fixed | {key: _plain(rows[i]) for key, rows in varying.items()} for i in range(count)]
        return np.stack(np.broadcast_arrays(*self._results(points)))  # a lone NaN stands for a whole result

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
            values = self._rows(fixed, dict(zip(varying, arrays, strict=True)), leading.numel())
            result = as_tensor(values.reshape(leading + values.shape[1:]), tensors[0] if tensors else None)
            return _NoGradient.apply(result, *tensors)

        return batched(rows)(*(leaves[key] for key in varying))


class Broadcasting(BlackBox):
    """A NumPy function of x and some numbers. It gets a column of each number, for as long as that gives the same.

    Most such functions broadcast, which is a hundred times faster than a call for each point. One that branches, or
    that sums over its result, does not. So some rows of every batch are also computed alone.
    """

    def __init__(self, fn: Callable[..., ArrayLike], name: str) -> None:
        super().__init__(fn)
        self.__name__ = name
        self.takes_columns = True
        self.is_slow = False

    def _rows(self, fixed: Leaves, varying: Leaves, count: int) -> np.ndarray:
        checked = [0, count // 2, count - 1]
        with np.errstate(all="ignore"):  # a sampler strays far, and an overflow there is only a poor fit
            if self.takes_columns and count > len(checked) and all(rows.ndim == 1 for rows in varying.values()):
                alone = super()._rows(fixed, {key: rows[checked] for key, rows in varying.items()}, len(checked))
                columns = {key: rows[:, None] for key, rows in varying.items()}
                with suppress(Exception):
                    together = _call(self.fn, os.getpid(), fixed | columns).values
                    if together.shape == (count, *alone.shape[1:]) and _is_same(together[checked], alone):
                        return together
                self.takes_columns = False
            start = time.perf_counter()
            values = super()._rows(fixed, varying, count)
        self.is_slow = not self.takes_columns and time.perf_counter() - start > _SLOW_CALL * count
        return values


def _is_same(found: np.ndarray, expected: np.ndarray) -> bool:
    rounding = _ROUNDING * np.nan_to_num(abs(expected), posinf=0).max(-1, keepdims=True)
    return bool(np.isclose(found, expected, rtol=0, atol=rounding, equal_nan=True).all())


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


def _share_a_buffer(results: list[_Result]) -> bool:
    """One array of NaN may stand for every failure."""
    arrays = [result.original for result in results if result.original is not None]
    addresses = [array.ctypes.data for array in arrays if array.size and not np.isnan(array).all()]
    return len(set(addresses)) < len(addresses)


def _call(fn: Callable[..., ArrayLike], caller: int, leaves: Leaves) -> _Result:
    """`caller` is the id of the process that asks."""
    named: Arguments = {}
    for (name, *inner), value in copied(leaves).items():
        if inner:
            named.setdefault(name, {})[inner[1]] = value
        else:
            named[name] = value
    for name in {key[0] for key in leaves if key[1:2] == (Context,)}:
        named[name] = Context(named[name].__getitem__, named[name]["size"])
    positional = [named.pop(i) for i in range(sum(isinstance(name, int) for name in named))]
    returned = fn(*positional, **cast(dict[str, UserData], named))
    if np.iscomplexobj(returned):
        raise InputError("A black box returned complex numbers. Return real and imaginary parts as separate points.")
    result = np.asarray(returned, dtype=float)
    return _Result(result.copy(), result if os.getpid() == caller else None)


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
