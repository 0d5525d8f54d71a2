"""Lets a solver that a user's function calls join the verdict, although a problem cannot see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Watch:
    checks: bool
    saw_a_solver: bool = False
    complaints: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # why one gave up


_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


def complaints_wanted() -> list[str] | None:
    """A predictor asks at each call. If there is a list, it checks itself at that call's values and adds to it."""
    if (watch := _WATCH.get()) is None:
        return None
    watch.saw_a_solver = True
    return watch.complaints if watch.checks else None


def note_failure(cause: str | None) -> None:
    """For a predictor that has checked itself."""
    if (watch := _WATCH.get()) is not None and cause:
        watch.failures.append(cause)


@contextmanager
def watching(checks: bool) -> Iterator[Watch]:
    """Notes the solvers that are called in this block. With `checks`, they also check themselves."""
    token = _WATCH.set(watch := Watch(checks))
    try:
        yield watch
    finally:
        _WATCH.reset(token)
