"""`torchcal exfor`: what is in EXFOR files."""

import re
import warnings
from collections import Counter
from itertools import groupby
from pathlib import Path

from torchcal.reactions import DuplicateDataWarning, Measurement, read_exfor

# An excitation function has a point or two at each of thousands of energies, and past this many it gets one line.
_MOST_LINES = 30
_LEAST_REACTION_WIDTH = 14


def exfor(path: Path, verbose: bool = False, superseded: bool = False) -> int:
    with warnings.catch_warnings(action="ignore", category=DuplicateDataWarning):  # all are listed below
        library = read_exfor(path, superseded=superseded)
    width = max((len(m.process) for m in library.measurements), default=0)
    width = max(width + 2, _LEAST_REACTION_WIDTH)
    lines = [f"{'subentry':<10}{'reaction':<{width}}{'quantity':<16}{'Elab (MeV)':<24}{'points':>6}"]
    for _, group in groupby(library.measurements, lambda m: (m.subentry, m.pointer, m.process)):
        together = list(group)
        for row in [together] if len(together) > _MOST_LINES else [[m] for m in together]:
            points = sum(len(m.y) for m in row)
            m = row[0]
            lines.append(f"{m.subentry:<10}{m.process:<{width}}{m.quantity:<16}{_energy(*row):<24}{points:>6}")
            lines += [f"{'':<10}{note}" for note in m.notes if verbose]
    lines += [
        f"duplicate: {a.subentry} at {_energy(a)} MeV and {b.subentry} at {_energy(b)} MeV"
        for a, b in library.duplicates
    ]
    if verbose:
        lines += [f"skipped {subentry}: {reason}" for subentry, reason in library.skipped]
    else:
        reasons = Counter(re.split(r":| \(pointer| by | at ", reason)[0] for _, reason in library.skipped)
        lines += [f"skipped {count}: {reason}" for reason, count in reasons.most_common()]
    lines.append(
        f"{len(library.measurements)} measurements, {len(library.skipped)} skipped"
        + ("" if verbose else "; --verbose names each, and says how errors were read")
    )
    for line in lines:  # an entry's text must not steer the terminal
        print("".join(character if character.isprintable() else "?" for character in line))
    return 0


def _energy(*measurements: Measurement) -> str:
    energies = [energy for m in measurements for energy in (m.x if m.Einc is None else [m.Einc])]
    return " to ".join(dict.fromkeys(f"{energy:g}" for energy in (energies[0], energies[-1])))
