"""The one progress bar."""

import sys
import threading
from typing import TextIO

from tqdm import std
from tqdm.auto import tqdm

_SECONDS_BEFORE_A_BAR = 2.0
_SECONDS_BEFORE_A_LINE = 5.0
_SPACING_OF_LINES = 3  # each comes this many times later than the last, so a job of a day writes nine


class _Bar(tqdm):
    """Redrawn in place, in a terminal or a notebook."""


class _Lines(std.tqdm):
    """For a log, which keeps all that is written to it."""

    monitor_interval = 0
    due = _SECONDS_BEFORE_A_LINE

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        elapsed = self.format_dict["elapsed"]
        if msg is None and elapsed >= self.due:
            self.due = _SPACING_OF_LINES * elapsed
            share = f"{self.n / self.total:.0%} after " if self.total else ""
            detail = f", {self.postfix}" if self.postfix else ""
            print(f"{self.desc}: {share}{self.format_interval(elapsed)}{detail}", file=self.fp, flush=True)
        return False  # nothing is left to be wiped


# tqdm's own lock is multiprocessing's, and making one fixes the start method.
_Bar.set_lock(threading.RLock())
_Lines.set_lock(_Bar.get_lock())


def progress_bar(description: str, total: float | None, show: bool = True) -> tqdm:
    """A bar on standard error that appears once the work has taken two seconds. A log gets a few plain lines."""
    show = show and sys.stderr is not None
    return (_Bar if show and _is_watched(sys.stderr) else _Lines)(
        desc=description,
        total=total,
        disable=not show,
        delay=_SECONDS_BEFORE_A_BAR,
        mininterval=0.5,
        miniters=0,
        leave=False,
        dynamic_ncols=True,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
    )


def _is_watched(stream: TextIO) -> bool:
    is_notebook = type(stream).__module__.startswith("ipykernel")
    return is_notebook or stream.isatty()
