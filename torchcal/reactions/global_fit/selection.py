"""From EXFOR entries to the data sets of a global fit."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchcal.declarations import Dataset
from torchcal.errors import InputError, TorchcalWarning
from torchcal.reactions.exfor import DuplicateDataWarning, read_exfor
from torchcal.reactions.global_fit.discrepancy import TYPES, is_deformed
from torchcal.reactions.measurement import Measurement, from_measurement
from torchcal.reactions.quantities import ANGULAR

_MASSES = range(24, 210)  # of Koning and Delaroche's potential, about which the error model is built
_DEFAULT_TARGETS = "spherical isotopes (29 ≤ A ≤ 149 or 195 ≤ A ≤ 209)"


def select(
    entries: str | os.PathLike[str],
    energies: Sequence[float] = (10, 200),
    targets: Sequence[str] | None = None,
    fewest_points: int = 8,
    most_energies: int = 10,
    subentries: Sequence[str | int] | None = None,
) -> list[Dataset]:
    """The distinct elastic, total and reaction data of nucleons.

    Args:
        entries: An EXFOR file, folder or archive.
        energies: The range, in MeV.
        targets: Names such as "208Pb" or "natZr". By default, those of `subentries`, or else the spherical isotopes:
            29 ≤ A ≤ 149 and 195 ≤ A ≤ 209.
        fewest_points: Shorter angular distributions are left out.
        most_energies: A cross section against energy becomes at most this many averages.
        subentries: Numbers of entries or subentries, such as "O0032" or "13685002". By default all.

    Returns:
        A data set for each distribution, or cross section against energy, labelled by its subentry.
    """
    names = [_target_name(target) for target in as_texts(targets)]
    numbers = tuple(number.upper() for number in as_texts(subentries))
    low, high = energies
    with warnings.catch_warnings(action="ignore", category=DuplicateDataWarning):
        library = read_exfor(entries)
    chosen = []
    for m in library.distinct:
        is_of_nucleons = m.projectile.A == 1 and m.is_elastic and m.quantity in TYPES
        is_default_target = m.target.A in _MASSES and not is_deformed(m.target.A)
        is_of_target = str(m.target) in names if names else bool(numbers) or is_default_target
        if not (is_of_nucleons and is_of_target and m.subentry.startswith(numbers or "")):
            continue
        if m.Einc is None and ((m.x >= low) & (m.x <= high)).any():
            chosen.append(from_measurement(_positive(m.averaged(most_energies, (low, high)))))
        elif m.Einc is not None and low <= m.Einc <= high and len((kept := _positive(m)).y) >= fewest_points:
            chosen.append(from_measurement(kept))

    of_targets = " or ".join(names) or ("any target" if numbers else _DEFAULT_TARGETS)
    wanted = (
        f"distinct nucleon data on {of_targets} from {low:g} to {high:g} MeV, with {fewest_points} points or more "
        "in a distribution. `torchcal exfor` lists what there is."
    )
    if not chosen:
        raise InputError(
            f"None of the {len(library.measurements)} measurements in {entries} meets the selection: {wanted}"
        )
    if missing := [number for number in numbers if not any(data.label.startswith(number) for data in chosen)]:
        raise InputError(f"{missing[0]} has no {wanted}")
    if absent := set(names) - {str(data.meta["reaction"].target) for data in chosen}:
        warnings.warn(f"No data on {', '.join(sorted(absent))} meet the selection.", TorchcalWarning, stacklevel=2)
    for data in chosen:
        data.meta["title"] = described(data)
    return chosen


def as_texts(given: Sequence[str | int] | str | int | None) -> list[str]:
    """One name or number stands for a list of one."""
    return [str(given)] if isinstance(given, str | int) else [str(item) for item in given or []]


def described(data: Dataset) -> str:
    energy = f" at {data.meta['Elab']:g} MeV" if data.meta["quantity"] in ANGULAR else ""
    return f"{data.label}: {data.meta['reaction']}{energy}"


def _target_name(given: str) -> str:
    """As a `Nucleus` prints, from any of the usual spellings, such as Zr90 and zr-90."""
    mass = r"(?P<mass>\d+|nat)"
    symbol = r"(?P<symbol>[a-z]{1,2})"
    text = given.strip().lower()
    if not (match := re.fullmatch(f"{mass}-?{symbol}", text) or re.fullmatch(f"{symbol}-?{mass}", text)):
        raise InputError(f'A target is named as "90Zr" or "natZr", not {given!r}.')
    return match["mass"] + match["symbol"].capitalize()


def _positive(m: Measurement) -> Measurement:
    """A cross section that a subtraction left negative says nothing of a relative error."""
    kept = (m.y > 0) | (m.quantity == "Ay")
    if kept.all():
        return m
    return replace(
        m,
        x=m.x[kept],
        y=m.y[kept],
        statistical_err=np.broadcast_to(m.statistical_err, kept.shape)[kept],
        systematic_norm_err=np.broadcast_to(m.systematic_norm_err, kept.shape)[kept],
        systematic_offset_err=np.broadcast_to(m.systematic_offset_err, kept.shape)[kept],
    )
