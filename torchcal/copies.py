"""Users' functions get copies and give copies, so that nothing they write in place reaches our data."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from torchcal.internals import is_mapped

Value = TypeVar("Value")


def copied(value: Value) -> Value:
    """A copy that shares no array or container with `value`. A tensor keeps its graph.

    An object that is known by its identity, such as a solver or a network's weights, stays itself.
    """
    return _copied(value)


def _copied(value: Any) -> Any:  # noqa: ANN401
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) else value.clone()
    if isinstance(value, tuple):
        items = map(_copied, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items) if type(value) is tuple else value
    if isinstance(value, Hashable):
        return value
    if isinstance(value, dict | list):
        twin = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = _copied(item)
        return twin
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and hasattr(value, "__dict__")):
        record = copy.copy(value)
        vars(record).update(_copied(vars(value)))
        return record
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    return value.copy() if hasattr(value, "copy") else value  # sets, data frames and sparse matrices


def kept(result: Value) -> Value:
    """What a user's function returned, which may be a buffer that its next call fills again."""
    return result if is_mapped(result) else copied(result)  # vmap's tensors do not outlive a call


def on_copies(fn: Callable[..., Value], /, *arguments: object, **keywords: object) -> Value:
    """Calls a user's function, which may write into its arguments and reuse its result."""
    return kept(fn(*copied(arguments), **copied(keywords)))
