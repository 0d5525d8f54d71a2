"""Whether a result can be trusted."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torchcal.display import preformatted
from torchcal.errors import ConvergenceWarning

_is_quiet = ContextVar("is_quiet", default=False)


@dataclass(frozen=True)
class Verdict:
    """What the checks of a result found. Every result has one, as `result.verdict`.

    Args:
        messages: Why the result is not to be trusted, each with a remedy. Empty if every check passed.
        notes: Advice that does not bear on that.
    """

    messages: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def converged(self) -> bool:
        """Whether every check passed."""
        return not self.messages

    def __bool__(self) -> bool:
        return self.converged

    def headed(self, subject: str) -> list[str]:
        """The lines with which the summary of a result opens, where `subject` says what that is."""
        status = "Converged" if self.converged else "NOT CONVERGED"
        return [f"{status}: {subject}", *self.messages, *(f"Note: {note}" for note in self.notes)]

    def __str__(self) -> str:
        finding = "converged" if self.converged else "NOT CONVERGED: " + " ".join(self.messages)
        return "; ".join([finding, *self.notes])


class Judged:
    """A result with a `verdict`, which a subclass gives as a field or as a property."""

    if TYPE_CHECKING:  # at run time a dataclass would take this for its field's default

        @property
        def verdict(self) -> Verdict: ...

    @property
    def converged(self) -> bool:
        """Whether every check passed. If not, `verdict.messages` has the reasons."""
        return self.verdict.converged

    def _repr_html_(self) -> str:
        return preformatted(repr(self))


def combined(parts: Iterable[tuple[str, Judged]]) -> Verdict:
    """The verdict on work that consists of these named parts."""
    verdicts = [(name, part.verdict) for name, part in parts]
    return Verdict(
        [f"{name}: {message}" for name, verdict in verdicts for message in verdict.messages],
        list(dict.fromkeys(note for _, verdict in verdicts for note in verdict.notes)),
    )


@contextmanager
def without_convergence_warnings() -> Iterator[None]:
    """For a fit that is a step of another. A warning filter would silence the fits of other threads too."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def warn_unless_converged(verdict: Verdict, subject: str, stacklevel: int = 2) -> None:
    """`stacklevel` counts from the caller, as it would for `warnings.warn`."""
    if not verdict.converged and not _is_quiet.get():
        warnings.warn(" ".join([f"{subject} did not converge.", *verdict.messages]), ConvergenceWarning, stacklevel + 1)
