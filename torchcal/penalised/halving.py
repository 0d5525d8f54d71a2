"""The one line search."""

import math
from collections.abc import Callable
from typing import TypeVar

Trial = TypeVar("Trial")

_ROUNDING = 1e-12  # of a loss, relative to its size


def halved(
    attempt: Callable[[float], tuple[float, Trial]], before: float, *, tries: int, gain: float = 0.0, size: float = 0.0
) -> Trial | None:
    """The first trial, at the lengths 1, ½, ¼, ..., whose loss is below `before` by `gain` times that length.

    `attempt(length)` gives a loss and its trial. `size` is that of the loss's terms, in case they cancel.
    """
    allowance = _ROUNDING * max(abs(before), size)
    for length in (0.5**halvings for halvings in range(tries)):
        loss, trial = attempt(length)
        if math.isfinite(loss) and loss <= before - gain * length + allowance:
            return trial
    return None
