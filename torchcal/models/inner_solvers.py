"""Lets a solver that a user's function calls join the verdict, although a problem cannot see it."""

from collections.abc import Callable
from contextvars import ContextVar
from threading import Event

_COMPLAINTS: ContextVar[list[str] | None] = ContextVar("complaints", default=None)
# Until a solver has been called there is none to find, and users' functions are spared the extra call.
_EVER_CALLED = Event()


def complaints_wanted() -> list[str] | None:
    """A predictor asks at each call. If there is a list, it checks itself at that call's values and adds to it."""
    _EVER_CALLED.set()
    return _COMPLAINTS.get()


def complaints_during(evaluate: Callable[[], object]) -> list[str]:
    if not _EVER_CALLED.is_set():
        return []
    complaints: list[str] = []
    token = _COMPLAINTS.set(complaints)
    try:
        evaluate()
    finally:
        _COMPLAINTS.reset(token)
    return list(dict.fromkeys(complaints))
