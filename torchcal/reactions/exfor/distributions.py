"""From one reaction's table to measurements in the centre of mass."""

import re
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import periodictable

from torchcal.reactions.exfor import uncertainties
from torchcal.reactions.exfor.reaction_code import Measured, measured
from torchcal.reactions.exfor.records import Item, Subentry
from torchcal.reactions.exfor.table import BARNS, DEGREES, MEV, PER_STERADIAN, PURE, Table, Unusable
from torchcal.reactions.kinematics import AMU, Nucleus, to_centre_of_mass
from torchcal.reactions.measurement import Measurement, Reported
from torchcal.reactions.quantities import INTEGRAL

_UNITS = {"dXS/dA": (PER_STERADIAN, "b/sr"), "dXS/dRuth": (PURE, "no-dim"), "Ay": (PURE, "no-dim")}
_ENERGIES = ("EN", "EN-CM", "EN-MEAN", "EN-APRX", "MOM")
_LEVELS = ("E-LVL", "E-EXC", "Q-VAL")
# Headings that describe the points, and do not tell one data set from another.
_DESCRIPTIVE = re.compile(r".*(ERR|RSL|NRM).*|(DATA|MONIT|ASSUM|MISC|FLAG|POL-|EN|ANG|COS).*|MOM|MOM-TR|q|THICKNESS")
_ANALOG = re.compile(r"\bIAS\b|analog", re.IGNORECASE)


def measurements(subentry: Subentry, reaction: Item, superseded: bool) -> Iterator[Measurement]:
    what = measured(reaction.code)
    table = Table(subentry, reaction.pointer)
    notes = _status(table, superseded)
    if not (y_heading := table.first_of("DATA-CM", "DATA")):
        raise Unusable("no DATA column" if table.size else "no data table")
    units, y_units = _UNITS.get(what.quantity, (BARNS, "b"))
    y = table.read(y_heading, units)
    masses = (_mass(what.projectile), _mass(what.target))
    _check_variables(table, what)
    if (limit := table.first_of("DATA-MAX", "DATA-MIN")) and not np.isnan(y + table.read(limit, units)).all():
        raise Unusable(f"ambiguous: a row has both {y_heading} and {limit}")
    energy = _energies(table, what, masses, notes)
    is_angular = what.quantity not in INTEGRAL
    x_heading, x = _angles(table, y_heading) if is_angular else ("EN", energy)
    ExIAS, exit = _analog_state(table, what, masses) if what.is_exchange else (None, None)

    usable = np.flatnonzero(~np.isnan(x + y + energy))
    if not usable.size:
        raise Unusable("no row has an energy, an angle and a value")
    if what.quantity == "Ay" and np.abs(y[usable]).max() > 1.5:
        raise Unusable(f"an analysing power of {np.abs(y[usable]).max():g}")
    if len(usable) < table.size:
        notes.append(f"{table.size - len(usable)} of the table's {table.size} rows lack a value, and are left out.")
    notes += _remarks(table, what, x_heading, y_heading)
    errors, error_notes = uncertainties.sources(table, y, units)
    authors, reference = (" ".join(next((i.code for i in table.under(k)), "").split()) for k in ("AUTHOR", "REFERENCE"))

    order = usable[np.lexsort((x[usable], energy[usable]))]
    for rows in np.split(order, np.flatnonzero(np.diff(energy[order])) + 1) if is_angular else [order]:
        Einc = float(energy[rows[0]])
        error = uncertainties.sorted_out(errors, rows)
        centred = x[rows]
        factor = cast(Any, 1.0)
        if is_angular and not x_heading.endswith("-CM"):
            angles, solid_angle = to_centre_of_mass(np.deg2rad(x[rows]), Einc, masses, exit)
            centred = np.rad2deg(angles)
            factor = solid_angle if what.quantity == "dXS/dA" and y_heading == "DATA" else factor
        yield Measurement(
            subentry.number,
            what.projectile,
            what.target,
            what.quantity,
            Einc if is_angular else None,
            centred,
            "CM-degrees" if is_angular else "MeV",
            y[rows] * factor,
            y_units,
            error.independent * factor,
            error.norm,
            error.offset * factor if np.any(error.offset) else 0.0,
            Reported(x[rows], y[rows], error.independent, x_heading, y_heading),
            ExIAS,
            reaction.pointer,
            authors,
            reference,
            (*notes, *error_notes, *error.notes),
        )


def _status(table: Table, superseded: bool) -> list[str]:
    notes = []
    for item in table.under("STATUS"):
        status, *others = item.code.split(",")
        if status == "SPSDD":
            notes.append(f"Superseded by {others[0]}." if others and others[0] else "Superseded or withdrawn.")
            if not superseded:
                raise Unusable(f"s{notes[-1][1:-1]}")
        elif meaning := {"PRELM": "Preliminary.", "OUTDT": "The normalisation is out of date."}.get(status):
            notes.append(meaning)
    return notes


def _remarks(table: Table, what: Measured, x_heading: str, y_heading: str) -> list[str]:
    remarks = {
        "DATA beside centre-of-mass angles is read as in the centre of mass.": (
            what.quantity == "dXS/dA" and x_heading.endswith("-CM") and y_heading == "DATA"
        ),
        "Converted from the laboratory frame.": x_heading in ("ANG", "COS"),
        "A polarisation, read as the analysing power.": what.is_polarisation,
        "Nonelastic, which lacks the compound-elastic part of the reaction cross section.": (
            what.quantity == "sigma_reaction" and not what.projectile.Z
        ),
        "Some points have a FLAG: see the entry.": "FLAG" in table.columns,
        "The entry has a CRITIQUE.": bool(table.under("CRITIQUE")),
    }
    return [remark for remark, applies in remarks.items() if applies]


def _mass(nucleus: Nucleus) -> float:
    return nucleus.mass if nucleus.A else periodictable.elements[nucleus.Z].mass * AMU


def _check_variables(table: Table, what: Measured) -> None:
    for heading, columns in table.columns.items():
        if _DESCRIPTIVE.fullmatch(heading) or (what.is_exchange and heading in (*_LEVELS, "IAS-NUMB")):
            continue
        if heading not in _LEVELS or any(np.nan_to_num(column.values).any() for column in columns):
            raise Unusable(f"ambiguous: the data also depend on {heading}")


def _energies(table: Table, what: Measured, masses: tuple[float, float], notes: list[str]) -> np.ndarray:
    """In the laboratory."""
    if not (heading := table.first_of(*_ENERGIES)):
        raise Unusable("no single incident energy")
    m, M = masses
    if heading == "MOM":
        energy = np.hypot(table.read(heading, {f"{unit}/C": size for unit, size in MEV.items()}), m) - m
    else:
        energy = table.read(heading, MEV | {f"{unit}/A": size * what.projectile.A for unit, size in MEV.items()})
    if heading == "EN-CM":
        energy = energy * (m + M + energy / 2) / M
    if (energy <= 0).any():
        raise Unusable("an energy that is not positive")
    notes += [f"The energy is from {heading}."] * (heading != "EN")
    return energy


def _angles(table: Table, y_heading: str) -> tuple[str, np.ndarray]:
    if not (heading := table.first_of("ANG-CM", "COS-CM", "ANG", "COS")):
        raise Unusable("no single angle")
    if y_heading == "DATA":  # with angles in both frames, it keeps its formal meaning
        heading = table.first_of("ANG", "COS") or heading
    values = table.read(heading, PURE if heading.startswith("COS") else DEGREES)
    low, high = (-1, 1) if heading.startswith("COS") else (0, 180)
    if ((values < low) | (values > high)).any():
        raise Unusable(f"{heading} runs from {np.nanmin(values):g} to {np.nanmax(values):g}")
    return heading, np.rad2deg(np.arccos(values)) if heading.startswith("COS") else values


def _analog_state(table: Table, what: Measured, masses: tuple[float, float]) -> tuple[float, tuple[float, float]]:
    """Its excitation energy, and the masses in the exit channel."""
    A, Z = what.target
    heading = table.first_of(*_LEVELS)
    texts = (item.text for item in table.under("REACTION", "EN-SEC", "LEVEL-PROP", "TITLE"))
    if not A or not heading or not ("IAS-NUMB" in table.columns or any(map(_ANALOG.search, texts))):
        raise Unusable("(p,n) to a level that is not marked as the analog state")
    if len(levels := np.unique(table.read(heading, MEV))) > 1:
        raise Unusable("ambiguous: (p,n) to several levels")
    neutron = Nucleus(1, 0).mass
    residual = Nucleus(A, Z + 1).mass
    ground_Q = sum(masses) - neutron - residual
    ExIAS = float(ground_Q - levels[0] if heading == "Q-VAL" else levels[0])
    # −Q is the Coulomb displacement energy, which follows the charge and the radius closely.
    if ExIAS < -0.05 or abs(ExIAS - ground_Q - (1.444 * (Z + 0.5) / A ** (1 / 3) - 1.13)) > 0.7:
        raise Unusable(f"(p,n) to a level at {ExIAS:.2f} MeV, which is not the analog of the ground state")
    return max(ExIAS, 0.0), (neutron, residual + ExIAS)
