"""What the library's own callables and compiled modules declare to a problem.

A user's function declares none of this, whatever attributes it happens to have.
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar

from torch import nn

Function = TypeVar("Function")

_BROADCASTING: list[object] = []


class Compiled(nn.Module):
    """A module that a problem evaluates on each batch of θ."""

    call_count = 0  # Python calls of users' functions, for each batch
    work_per_row: float = 0  # numbers held for each row, beyond its result
    solver_work: float = 0  # what a native solver adds to a row's work, in numbers gone through
    fallbacks: Sequence[str] = ()  # why a faster way could not be taken
    loop_advice: Sequence[str] = ()  # for each function that runs one row at a time


class CallFunction(Compiled):
    """A function of a context and values, which may stand for others like it."""

    broadcasts = False

    def likeness(self) -> Hashable:
        """Equal for functions that give the same results, so that one can be called for all."""
        return id(self)


def broadcasts(fn: Function) -> Function:
    """Marks a function, or a class of them, that acts point by point and broadcasts, so that it needs no vmap."""
    _BROADCASTING.append(fn)
    return fn


def is_broadcasting(fn: object) -> bool:
    if isinstance(fn, CallFunction):
        return fn.broadcasts
    return any(fn is marked or type(fn) is marked for marked in _BROADCASTING)
