"""A fitted GAM as text."""

from collections.abc import Iterable, Sequence

import numpy as np

_MOST_LINES = 50


def table(header: Sequence[str], rows: Iterable[tuple[Sequence[float], str]]) -> list[str]:
    """Each row is its numbers and its term. NaN is left blank."""
    lines = [
        " ".join(f"{'':12}" if np.isnan(value) else f"{value:12.5g}" for value in values) + f"  {name}"
        for values, name in rows
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more: see coefficients() and term_tests()"]
    return ["", " ".join(f"{name:>12}" for name in header) + "  term", *lines] if lines else []
