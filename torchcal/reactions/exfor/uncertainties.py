"""Sorts a table's errors into an independent one, a normalisation and an offset, counting each once."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torchcal.reactions.exfor.records import fortran_number
from torchcal.reactions.exfor.table import BARNS, PER_STERADIAN, Table, Unusable

_HEADING = re.compile(r"DATA-ERR\d*|ERR-[A-Z0-9]+|MONIT\d*-ERR\d*")
# The last two are the parts that are due to a half-life and to the intensity of a decay.
_KNOWN = {"ERR-DIG": "digitising", "ERR-S": "independent", "ERR-SYS": "shared", "ERR-HL": "shared", "ERR-IDD": "shared"}
# The first of these in an error's description says what it is.
_KINDS = re.compile(
    r"(?P<digitising>digiti[sz]|point reader)"
    r"|(?P<total>total (?:rms )?(?:err|unc|=)|overall (?:err|unc))"
    r"|(?P<independent>statist|relative|random|point.to.point|not includ|exclud)"
    r"|(?P<shared>normali[sz]|scale|systemat|absolute|thickness|solid angle|integration|beam current|flux|calibrat)"
)
# Ratios of a total error to a systematic one. Between them, what a subtraction would leave is only rounding.
_CLEARLY_INSIDE = 1.05
_PERHAPS_INSIDE = 0.9


class Source(NamedTuple):
    heading: str
    kind: str  # a group of _KINDS, or "unknown"
    size: np.ndarray  # in the data's units; NaN where it is not given
    fraction: np.ndarray | None  # if it was given in per cent

    def at(self, rows: np.ndarray) -> "Source":
        return self._replace(size=self.size[rows], fraction=None if self.fraction is None else self.fraction[rows])

    @property
    def is_constant(self) -> bool:
        return _is_uniform(self.size if self.fraction is None else self.fraction)


class Errors(NamedTuple):
    independent: np.ndarray
    norm: float | np.ndarray
    offset: float | np.ndarray
    notes: list[str]


def sources(table: Table, y: np.ndarray, units: dict[str, float]) -> tuple[list[Source], list[str]]:
    """Every error of the data, and notes on how they were read."""
    described = {item.code.split(",")[0].lstrip("+-"): item for item in reversed(table.under("ERR-ANALYS"))}
    found = []
    notes = []
    for heading in filter(_HEADING.fullmatch, dict.fromkeys([*(h.lstrip("+-") for h in table.columns), *described])):
        item = described.get(heading)
        _, low, high, correlation = [*(item.code.split(",") if item else []), "", "", "", ""][:4]
        kind = _kind(heading, item.text if item else "", correlation.strip())
        sides = [side for side in (heading, f"+{heading}", f"-{heading}") if side in table.columns]
        if heading.startswith("MONIT") and {c.unit for side in sides for c in table.columns[side]} - {"PER-CENT"}:
            if (fraction := _of_monitor(table, heading, sides)) is None:
                notes.append(f"{heading} is in the units of a monitor whose value is not given, and is left out.")
            else:
                found.append(Source(heading, kind, fraction * np.abs(y), fraction))
        elif sides:
            found.append(_tabulated(table, heading, kind, sides, y, units))
            if sides != [heading]:
                notes.append(f"{heading} is the mean of its two sides.")
        elif kind == "shared" and (limit := _percentage(high)):
            found.append(Source(heading, kind, limit * np.abs(y), np.full(len(y), limit)))
            notes.append(f"{heading} is taken at its upper limit, {limit:.1%}.")
        elif low or high:
            notes.append(f"{heading} is given only as a range, and is left out.")
    if others := [h for h in table.columns if "ERR" in h and not _HEADING.fullmatch(h.lstrip("+-"))]:
        notes.append(f"Errors of other quantities, which are not used: {', '.join(others)}.")
    return found, notes


def _of_monitor(table: Table, heading: str, sides: list[str]) -> np.ndarray | None:
    """As a fraction of the monitor's value, if that is given."""
    monitor = heading.partition("-")[0]
    columns = [column for side in sides for column in table.columns[side]]
    used = {column.unit for column in columns + table.columns.get(monitor, [])}
    systems = (BARNS, PER_STERADIAN, {columns[0].unit: 1.0})
    units = next((system for system in systems if used <= set(system)), None)
    if monitor not in table.columns or units is None or not (value := np.abs(table.read(monitor, units))).all():
        return None
    return np.mean([np.abs(column.values) * units[column.unit] for column in columns], axis=0) / value


def _kind(heading: str, text: str, correlation: str) -> str:
    if heading.startswith("MONIT"):
        return "shared"
    if kind := _KNOWN.get(heading) or {"U": "independent", "F": "shared"}.get(correlation):
        return kind
    match = _KINDS.search(text := " ".join(text.lower().split()))
    kind = str(match.lastgroup) if match else "unknown"
    # An author's only error may be called "absolute", or begin with statistics and go on to list the rest.
    if heading in ("ERR-T", "DATA-ERR"):
        if re.search(r"not includ|exclud", text):
            return "independent"
        if (kind == "shared" and match and match[0] == "absolute") or (
            kind in ("independent", "shared")
            and {m.lastgroup for m in _KINDS.finditer(text)} >= {"independent", "shared"}
        ):
            return "total"
    return kind


def _percentage(text: str) -> float:
    try:
        return fortran_number(text or "0") / 100
    except ValueError:
        raise Unusable(f"ERR-ANALYS has {text!r} for a number") from None


def _tabulated(
    table: Table, heading: str, kind: str, sides: list[str], y: np.ndarray, units: dict[str, float]
) -> Source:
    columns = [column for side in sides for column in table.columns[side]]
    if unknown := [c.unit for c in columns if c.unit != "PER-CENT" and c.unit not in units]:
        raise Unusable(f"{heading} is in {unknown[0]}, unlike the data")

    def mean(parts: list[np.ndarray]) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nansum(np.abs(parts), 0) / (~np.isnan(parts)).sum(0)

    size = mean([c.values * (y / 100 if c.unit == "PER-CENT" else units[c.unit]) for c in columns])
    is_fraction = all(c.unit == "PER-CENT" for c in columns)
    return Source(heading, kind, size, mean([c.values / 100 for c in columns]) if is_fraction else None)


def sorted_out(everywhere: Iterable[Source], rows: np.ndarray) -> Errors:
    """The errors of one distribution. A point without one gets zero."""
    given = [source for source in (source.at(rows) for source in everywhere) if not np.isnan(source.size).all()]
    measured = [source for source in given if source.kind != "digitising"]
    shared = [source for source in measured if _moves_all_points(source)]
    own = [source for source in measured if not _moves_all_points(source)]
    # ERR-SYS is the sum of the systematic parts.
    shared = [source for source in shared if source.heading == "ERR-SYS"] or shared

    independent, is_overall, used = _independent(own, len(rows))
    notes = [f"The independent error is {_headings(used)}."] if used else []
    if shared and is_overall.any() and _may_hold_systematics(total := used[0]):
        names = _headings(shared)
        size = _quadrature([s.size for s in shared])
        smallest = np.min(independent[is_overall] / np.maximum(size[is_overall], 1e-300))
        if smallest > _CLEARLY_INSIDE and (total.kind == "total" or names == "ERR-SYS"):
            independent = np.sqrt(independent**2 - np.where(is_overall, size, 0) ** 2)
            notes.append(f"{names}, being part of {total.heading}, is subtracted from it in quadrature.")
        elif smallest > _PERHAPS_INSIDE:
            shared = []
            notes.append(f"{names} is left inside {total.heading}.")
        else:
            notes.append(f"{names} is larger than {total.heading}, and so is not part of it.")
    if shared:
        notes.append(f"The systematic error is {_headings(shared)}.")
    if rest := [s.heading for s in given if s.heading not in {counted.heading for counted in used + shared}]:
        notes.append(f"Not added: {', '.join(rest)}.")
    norm = _quadrature([s.fraction for s in shared if s.fraction is not None])
    offset = _quadrature([s.size for s in shared if s.fraction is None])
    return Errors(independent, _compact(norm), _compact(offset), notes)


def _independent(own: list[Source], count: int) -> tuple[np.ndarray, np.ndarray, list[Source]]:
    """The error of each point alone, the points at which it is an overall one, and the sources that it is from.

    An overall error already holds its parts. These serve at the points where it is blank.
    """
    overall = [s for s in own if s.heading in ("ERR-T", "DATA-ERR") or s.kind == "total"]
    overall.sort(key=lambda source: source.heading != "ERR-T")
    overall += [s for s in own if re.fullmatch(r"DATA-ERR\d+", s.heading) and s.kind == "unknown"]
    parts = [s for s in own if s.heading == "ERR-S"] if overall else own
    error = np.full(count, np.nan)
    used = []
    for source in overall:
        if (np.isnan(error) & ~np.isnan(source.size)).any():
            error = np.where(np.isnan(error), source.size, error)
            used.append(source)
    is_overall = ~np.isnan(error)
    if is_overall.all():
        return error, is_overall, used
    return np.where(is_overall, error, _quadrature([s.size for s in parts])), is_overall, used + parts


def _moves_all_points(source: Source) -> bool:
    return source.kind == "shared" and source.heading != "ERR-T" and (source.is_constant or source.heading == "ERR-SYS")


def _may_hold_systematics(source: Source) -> bool:
    return source.kind == "total" or (source.heading == "ERR-T" and source.kind != "independent")


def _headings(sources: list[Source]) -> str:
    return " and ".join(source.heading for source in sources)


def _quadrature(parts: list[np.ndarray]) -> np.ndarray:
    """fmax turns a blank into zero."""
    return np.sqrt(sum((np.fmax(part, 0) ** 2 for part in parts), np.zeros(1)))


def _is_uniform(values: np.ndarray) -> bool:
    return bool((values == values[0]).all())


def _compact(values: np.ndarray) -> float | np.ndarray:
    return float(values[0]) if _is_uniform(values) else values
