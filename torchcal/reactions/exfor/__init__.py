"""Reads raw entries of the EXFOR library."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchcal.errors import InputError, TorchcalWarning
from torchcal.reactions.exfor.distributions import measurements
from torchcal.reactions.exfor.duplicates import duplicated
from torchcal.reactions.exfor.files import files_in
from torchcal.reactions.exfor.records import Reader, Subentry, is_exfor
from torchcal.reactions.exfor.table import Unusable
from torchcal.reactions.measurement import Measurement

__all__ = ["DuplicateDataWarning", "Exfor", "Skipped", "read_exfor"]

_NAMED_IN_WARNING = 20


class DuplicateDataWarning(TorchcalWarning):
    """The same points appear twice, and a fit of both would count them twice."""


class Skipped(NamedTuple):
    subentry: str  # or the name of a file that is not EXFOR
    reason: str


@dataclass(frozen=True, repr=False)
class Exfor:
    """Every data set is in `measurements` or in `skipped`. `duplicates` has pairs of measurements."""

    measurements: list[Measurement]
    skipped: list[Skipped]
    duplicates: list[tuple[Measurement, Measurement]]

    @property
    def distinct(self) -> list[Measurement]:
        """`measurements` without the shorter, or else the later, of each pair of duplicates."""
        repeats = {first if len(first.y) < len(second.y) else second for first, second in self.duplicates}
        return [m for m in self.measurements if m not in repeats]

    def __repr__(self) -> str:
        return f"Exfor({len(self.measurements)} measurements, {len(self.skipped)} skipped)"


class _Revision(NamedTuple):
    """One copy of a subentry, and what was made of it."""

    date: str
    place: str
    measurements: list[Measurement]
    skipped: list[Skipped]


def read_exfor(path: str | os.PathLike[str], *, superseded: bool = False) -> Exfor:
    """Reads scattering, (p,n) and (d,p) data. A damaged entry is an error that names the file and the line.

    Args:
        path: An EXFOR file, a folder of them, or a tar or zip archive.
        superseded: Whether to read the sets that their authors have replaced or withdrawn.

    Returns:
        The `measurements`, in the centre of mass and in barns; the sets that were `skipped`, each with its reason; and
        the `duplicates`.

    Example:
        ```python
        on_lead = [m for m in read_exfor("entries/").distinct if m.target == (208, 82) and m.is_elastic]
        data = tc.from_measurement(on_lead[0])
        ```
    """
    path = Path(path).expanduser()
    others = []
    latest: dict[str, _Revision] = {}
    for name, file in files_in(path):
        if not (is_exfor(file) or name == str(path) or name.lower().endswith((".x4", ".exf"))):
            others.append(Skipped(name, "not an EXFOR file"))
            continue
        is_empty = True
        for subentry in Reader(name, file).subentries():
            is_empty = False
            kept = _Revision(subentry.date, subentry.place, *_interpreted(subentry, superseded))
            if other := latest.get(subentry.number):
                kept, dropped = (kept, other) if kept.date > other.date else (other, kept)
                others.append(Skipped(subentry.number, f"the copy at {dropped.place} repeats that at {kept.place}"))
            latest[subentry.number] = kept
        if is_empty:
            file.seek(0)
            if not is_exfor(file):
                raise InputError(f"{name}, line 1: expected ENTRY, but the file is empty.")
            others.append(Skipped(name, "no subentry with data"))
    if not latest:
        raise InputError(f"{path} holds no EXFOR data sets. An entry's first line starts with ENTRY.")

    revisions = [latest[number] for number in sorted(latest)]
    found = [m for revision in revisions for m in revision.measurements]
    skipped = [reason for revision in revisions for reason in revision.skipped]
    duplicates = list(duplicated(found))
    if duplicates:
        _warn_of(duplicates)
    return Exfor(found, skipped + others, duplicates)


def _warn_of(duplicates: list[tuple[Measurement, Measurement]]) -> None:
    names = list(dict.fromkeys(f"{a.subentry} and {b.subentry}" for a, b in duplicates))
    more = "; ..." if len(names) > _NAMED_IN_WARNING else ""
    warnings.warn(
        f"{len(duplicates)} measurement(s) repeat others: {'; '.join(names[:_NAMED_IN_WARNING])}{more}. "
        "Do not fit both. `.duplicates` has the pairs, and `.distinct` keeps one of each.",
        DuplicateDataWarning,
        stacklevel=3,
    )


def _interpreted(subentry: Subentry, superseded: bool) -> tuple[list[Measurement], list[Skipped]]:
    reactions = [item for item in subentry.items if item.keyword == "REACTION" and item.code]
    if not reactions or len({item.pointer for item in reactions}) < len(reactions):
        return [], [Skipped(subentry.number, "ambiguous: several REACTION codes" if reactions else "no REACTION")]
    found = []
    skipped = []
    for reaction in reactions:
        try:
            found += list(measurements(subentry, reaction, superseded))
        except (Unusable, InputError) as reason:
            pointer = f" (pointer {reaction.pointer})" if reaction.pointer else ""
            skipped.append(Skipped(subentry.number, f"{reason}{pointer}"))
    return found, skipped
