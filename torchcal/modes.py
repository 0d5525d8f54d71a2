"""Changes to the process's global state, which last for one block and are safe among threads."""

import multiprocessing
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar, cast

import torch
from torch.distributions import Distribution

from torchcal.internals import outside_transforms, validates_by_default

Value = TypeVar("Value")


class _Setting(Generic[Value]):
    """A global value. Threads that need the same one run together, and one that needs another waits for them."""

    def __init__(self, read: Callable[[], Value], write: Callable[[Value], None]) -> None:
        self.read = read
        self.write = write
        self.needs: dict[int, Value] = {}  # by thread
        self.original = read()
        self.released = threading.Condition()

    @contextmanager
    def held_at(self, value: Value | None) -> Iterator[None]:
        """None says that this thread can do without for a while."""
        outer = self.needs.get(threading.get_ident())
        if value == outer:
            yield
            return
        try:
            self._need(value)
            yield
        finally:
            self._need(outer)

    def _need(self, value: Value | None) -> None:
        thread = threading.get_ident()
        with self.released:
            if self.needs.pop(thread, None) is not None and not self.needs:
                self.write(self.original)
                self.released.notify_all()
            if value is None:
                return
            self.released.wait_for(lambda: all(other == value for other in self.needs.values()))
            if not self.needs:
                self.original = self.read()
                self.write(value)
            self.needs[thread] = value


_SLOW_OPERATOR = ("ignore", re.compile("There is a performance drop because"), UserWarning, None, 0)


def _filter_slow_operators(is_filtered: bool) -> None:
    """`catch_warnings` is not safe among threads, and it and `filterwarnings` make Python repeat other warnings."""
    filters = cast(list[object], warnings.filters)
    if _SLOW_OPERATOR in filters:
        filters.remove(_SLOW_OPERATOR)
    if is_filtered:
        filters.insert(0, _SLOW_OPERATOR)


_SLOW_OPERATORS_FILTERED = _Setting(lambda: False, _filter_slow_operators)
_DTYPE = _Setting(torch.get_default_dtype, torch.set_default_dtype)
_VALIDATION = _Setting(validates_by_default, Distribution.set_default_validate_args)
_EXCLUSIVE = threading.RLock()


def default_dtype(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Users' callables run under this, so that the constants they make are not rounded to float32."""
    return _DTYPE.held_at(dtype)


def unvalidated() -> AbstractContextManager[None]:
    """A distribution that checks its arguments would raise for one invalid row, where we need NaN in that row."""
    return _VALIDATION.held_at(False)


def quiet_vmap() -> AbstractContextManager[None]:
    """For an operator that it cannot batch, vmap loops and asks for a report to PyTorch. Our users never called it."""
    return _SLOW_OPERATORS_FILTERED.held_at(True)


@contextmanager
def exclusive() -> Iterator[None]:
    """One thread at a time, for global state that cannot be shared. It may be nested.

    That is Pyro's handlers and parameter store, torch's global generators, gpytorch's settings and warning filters.
    """
    is_held = _EXCLUSIVE.acquire(blocking=False)
    try:
        if not is_held:
            with _DTYPE.held_at(None):  # the thread that has the lock may be waiting for another dtype
                is_held = _EXCLUSIVE.acquire()
        yield
    finally:
        if is_held:
            _EXCLUSIVE.release()


@contextmanager
def making_constants() -> Iterator[None]:
    """Tensors made under inference mode or inside a torch.func transform cannot be kept for use outside it."""
    with outside_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


@contextmanager
def start_method_left_open() -> Iterator[None]:
    """Making a multiprocessing lock, as Pyro's progress bars and joblib do, would fix the start method for good."""
    was_open = multiprocessing.get_start_method(allow_none=True) is None
    try:
        yield
    finally:
        if was_open:
            multiprocessing.set_start_method(None, force=True)
