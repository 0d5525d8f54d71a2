"""Users' functions get copies and give copies, so that nothing they write in place reaches our data."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor, nn

from torchcal.internals import is_mapped

Value = TypeVar("Value")


def copied(value: Value) -> Value:
    """For one call: a copy that shares no array or container with `value`. A tensor keeps its graph.

    An object that is known by its identity, such as a solver, stays itself, and so keeps what it has cached.
    """
    return _copied(value, with_objects=False)


def separate(value: Value) -> Value:
    """For one model or term to keep: as `copied`, and an object that holds arrays is copied too."""
    return _copied(value, with_objects=True)


def _copied(value: Any, with_objects: bool) -> Any:  # noqa: ANN401
    if isinstance(value, nn.Parameter):  # an optimiser must reach the one that is used
        return value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if type(value) is tuple:
        return tuple(_copied(item, with_objects) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(_copied(item, with_objects) for item in value)
    if isinstance(value, list):
        twin = copy.copy(value)
        twin[:] = [_copied(item, with_objects) for item in value]
        return twin
    if isinstance(value, dict):
        entries = copy.copy(value)
        entries.update({key: _copied(item, with_objects) for key, item in value.items()})
        return entries
    if _is_record(value) or (with_objects and _holds_arrays(value)):
        record = copy.copy(value)
        vars(record).update(copied(vars(value)))
        return record
    if not isinstance(value, Hashable) and hasattr(value, "copy"):  # a context, a set, a data frame, a sparse matrix
        return value.copy()
    return value


def _is_record(value: object) -> bool:
    """Whether it is no more than its attributes, so that a copy equals it."""
    has_fields = isinstance(value, SimpleNamespace) or is_dataclass(value)
    return has_fields and hasattr(value, "__dict__") and not isinstance(value, Hashable)


def _holds_arrays(value: object) -> bool:
    if isinstance(value, nn.Module):  # one with weights is trained with the problem, and so is shared
        return any(True for _ in value.buffers()) and not any(True for _ in value.parameters())
    if isinstance(value, type | ModuleType) or hasattr(value, "__del__"):  # a copy would free a resource twice
        return False
    if not isinstance(value, Hashable):  # it has a copy method of its own, if any
        return False
    return any(isinstance(item, np.ndarray | Tensor) for item in getattr(value, "__dict__", {}).values())


def kept(result: Value) -> Value:
    """What a user's function returned, which may be a buffer that its next call fills again."""
    if type(result) is tuple:
        return cast(Value, tuple(kept(item) for item in cast(tuple[object, ...], result)))
    return result if is_mapped(result) else copied(result)  # vmap's tensors do not outlive a call


def on_copies(fn: Callable[..., Value], /, *arguments: object, **keywords: object) -> Value:
    """Calls a user's function, which may write into its arguments and reuse its result."""
    return kept(fn(*copied(arguments), **copied(keywords)))
