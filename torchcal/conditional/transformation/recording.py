"""Reads a response from the data, and finds the lattice that it was recorded on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.outcome import read_events, require_rows
from torchcal.conditional.transformation.response import SLACK, Lattice, Response, Support, limits
from torchcal.formula.table import Table

# Ties are worth modelling if this share of the rows repeat another, and two rows are equal with this chance.
_LEAST_REPEATS = 0.1
_LEAST_COINCIDENCE = 1e-3
_MOST_CELLS = 10**5  # any values would fit a lattice that is fine enough
_ENOUGH_TO_SKIP = 10  # rows next to a bound, with none on it


class Recorded(NamedTuple):
    y: Tensor
    censored: Tensor | None = None  # whether the response is known only to exceed y
    entry: Tensor | None = None  # what it had to exceed for the row to be in the data

    @classmethod
    def read(cls, table: Table, columns: list[str], like: Tensor | None, *, is_whole: bool) -> "Recorded":
        """`columns` are the formula's left side. Unless it `is_whole`, the event and the entry may be absent."""
        if len(columns) == 1:
            return cls(as_tensor(table.numbers(columns[0]), like))
        *entry, leave, event = columns
        y = as_tensor(table.numbers(leave), like)
        found = cls(y)
        if is_whole or table.has(event):
            found = found._replace(censored=(read_events(table, event) == 0).to(y.device))
        if entry and (is_whole or table.has(entry[0])):
            found = found._replace(entry=as_tensor(table.numbers(entry[0]), y))
        return found

    def of_rows(self, rows: np.ndarray) -> "Recorded":
        return Recorded(*(None if part is None else part[rows] for part in self))  # type: ignore[arg-type]

    @property
    def uncensored(self) -> Tensor:
        return torch.ones_like(self.y, dtype=torch.bool) if self.censored is None else ~self.censored

    def require_order(self) -> None:
        if self.entry is not None:
            require_rows(self.entry < self.y, "Each entry must come before its exit")


def response_for(recorded: Recorded, support: Support, lattice: Lattice | None) -> Response:
    lower, upper = limits(support)
    y = recorded.y
    require_rows((y >= lower) & (y <= upper), f"The response must lie within support={support}")
    values = as_numpy(y[recorded.uncensored | (y == upper)])
    censors, skips = zip(*(_at_bound(abs(values - bound), lattice) for bound in (lower, upper)), strict=True)
    return Response(lower, upper, censors, skips, lattice)


def _at_bound(distances: np.ndarray, lattice: Lattice | None) -> tuple[bool, bool]:
    """Whether it censors, and whether the lattice skips it, as times that are recorded at a period's end skip 0."""
    if lattice is None:
        return bool((distances == 0).any()), False
    on, next_to = (int((abs(distances / lattice.step - cells) <= SLACK).sum()) for cells in (0, 1))
    # Rounding alone puts half a cell on the bound.
    return on > next_to + 2 * on**0.5, on == 0 and next_to >= _ENOUGH_TO_SKIP


def found_lattice(y: np.ndarray, counts: np.ndarray) -> Lattice | None:
    """The coarsest one that holds every value, if there are enough ties for it to matter."""
    values, which = np.unique(y, return_inverse=True)
    # Ties at an extreme may be those of a bound.
    ties = np.maximum(np.bincount(which), np.bincount(which, counts))[1:-1]
    rows = ties.sum()
    if not rows or (ties - 1).sum() < _LEAST_REPEATS * rows or ties @ (ties - 1) < _LEAST_COINCIDENCE * rows**2:
        return None
    gaps = np.diff(values)
    gaps = gaps[gaps > 1e-12 * abs(values).max()]  # as between 0.3 and 0.1 + 0.2
    if not len(gaps):
        return None
    typical = gaps[gaps < 1.5 * gaps.min()].mean()
    if (cells := np.round(gaps / typical).sum()) > _MOST_CELLS:
        return None
    step = float(np.ptp(values) / cells)
    for candidate in (1 / max(round(1 / step), 1), float(f"{step:.3g}"), step):
        if abs(candidate / step - 1) < SLACK and not _off(lattice := _through(values, candidate), values).any():
            return lattice
    return None


def given_lattice(y: np.ndarray, resolution: float) -> Lattice:
    lattice = _through(y, resolution)
    require_rows(~_off(lattice, y), f"With resolution={resolution:g}, the responses must differ by multiples of it")
    return lattice


def _through(values: np.ndarray, step: float) -> Lattice:
    from_zero = Lattice(step, 0.0)
    return Lattice(step, float(values[0] % step)) if _off(from_zero, values[:1]).any() else from_zero


def _off(lattice: Lattice, values: np.ndarray) -> np.ndarray:
    places = (values - lattice.origin) / lattice.step
    return abs(places - places.round()) > SLACK
