"""From one reaction's table to measurements in the centre of mass."""

import re
from collections.abc import Iterator

import numpy as np

from torchcal.reactions.exfor import uncertainties
from torchcal.reactions.exfor.final_states import LEVELS, final_state
from torchcal.reactions.exfor.reaction_code import ReactionCode, parsed
from torchcal.reactions.exfor.records import Item, Subentry
from torchcal.reactions.exfor.table import BARNS, DEGREES, MEV, PER_STERADIAN, PURE, Table, Unusable
from torchcal.reactions.kinematics import to_centre_of_mass
from torchcal.reactions.measurement import Measurement, Reported
from torchcal.reactions.quantities import ANALYSING_POWERS, INTEGRAL, LEGENDRE

_UNITS = dict.fromkeys(("dXS/dA", "legendre"), (PER_STERADIAN, "b/sr"))
_UNITS |= dict.fromkeys(("dXS/dRuth", "legendre_ratio", *ANALYSING_POWERS), (PURE, "no-dim"))
# These series are ½ Σ (2L + 1) a_L P_L and Σ (2L + 1) a_L P_L.
_LEGENDRE_WEIGHTS = {"LEG/2L2": 0.5, "LEG/RSL": 1.0}
# The middle stands for a range of energies that is no wider than this, in MeV or as a fraction.
_WIDEST_AVERAGE = (1.0, 0.4)
# An analysing power past these is in other units. They leave room for errors beyond the bounds of 1 and √3.
_LARGEST_AY = 1.5
_LARGEST_OF_SPIN_ONE = 2.2
_ENERGIES = ("EN", "EN-CM", "EN-MEAN", "EN-APRX", "MOM")
# Headings that describe the points, and do not tell one data set from another.
_DESCRIPTIVE = re.compile(r".*(ERR|RSL|NRM).*|(DATA|MONIT|ASSUM|MISC|FLAG|POL-|EN|ANG|COS).*|MOM|MOM-TR|q|THICKNESS")


def measurements(subentry: Subentry, reaction: Item, superseded: bool) -> Iterator[Measurement]:
    what = parsed(reaction.code)
    table = Table(subentry, reaction.pointer)
    notes = _status(table, superseded)
    if not (y_heading := table.first_of("DATA-CM", "DATA")):
        raise Unusable("no DATA column" if table.size else "no data table")
    units, y_units = _UNITS.get(what.quantity, (BARNS, "b"))
    y = table.read(y_heading, units)
    masses = (what.projectile.mass, what.target.mass)
    _check_variables(table, what)
    if (limit := table.first_of("DATA-MAX", "DATA-MIN")) and not np.isnan(y + table.read(limit, units)).all():
        raise Unusable(f"ambiguous: a row has both {y_heading} and {limit}")
    energy = _energies(table, what, masses, notes)
    x_heading, x, x_units = _abscissa(table, what, y_heading, energy)
    final = final_state(table, what)
    errors, error_notes = uncertainties.sources(table, y, units)
    usable = _usable_rows(what, y, ~np.isnan(x + y + energy + final.levels), errors, notes)
    notes += _remarks(table, what, x_heading, y_heading)
    authors, reference = (" ".join(next((i.code for i in table.under(k)), "").split()) for k in ("AUTHOR", "REFERENCE"))

    is_distribution = what.quantity not in INTEGRAL
    order = usable[np.lexsort((x[usable], energy[usable], final.levels[usable]))]
    is_new = (np.diff(final.levels[order]) != 0) | (is_distribution & (np.diff(energy[order]) != 0))
    for rows in np.split(order, np.flatnonzero(is_new) + 1):
        Einc = float(energy[rows[0]])
        level = float(final.levels[rows[0]])
        error = uncertainties.sorted_out(errors, rows)
        centred = x[rows]
        factor: float | np.ndarray = 1.0
        if x_heading in ("ANG", "COS"):
            angles, solid_angle = to_centre_of_mass(np.deg2rad(x[rows]), Einc, masses, final.masses(level))
            centred = np.rad2deg(angles)
            factor = solid_angle if what.quantity == "dXS/dA" and y_heading == "DATA" else factor
        elif what.modifier in _LEGENDRE_WEIGHTS:
            factor = _LEGENDRE_WEIGHTS[what.modifier] * (2 * x[rows] + 1)
        yield Measurement(
            subentry=subentry.number,
            projectile=what.projectile,
            target=what.target,
            quantity=what.quantity,
            Einc=Einc if is_distribution else None,
            x=centred,
            x_units=x_units,
            y=y[rows] * factor,
            y_units=y_units,
            statistical_err=error.independent * factor,
            systematic_norm_err=error.norm,
            systematic_offset_err=error.offset * factor if np.any(error.offset) else 0.0,
            reported=Reported(x[rows], y[rows], error.independent, x_heading, y_heading),
            ExIAS=level if what.process == "N" else None,
            pointer=reaction.pointer,
            authors=authors,
            reference=reference,
            notes=(*notes, *error_notes, *error.notes),
            Ex=level if what.process in ("INL", "P") else None,
            ejectile=final.ejectile if what.process == "P" else None,
        )


def _usable_rows(
    what: ReactionCode, y: np.ndarray, is_complete: np.ndarray, errors: list[uncertainties.Source], notes: list[str]
) -> np.ndarray:
    if (lacking := np.count_nonzero(~is_complete)) == len(y):
        raise Unusable("no row has an energy, an angle and a value")
    if lacking:
        notes.append(f"{lacking} of the table's {len(y)} rows lack a value, and are left out.")
    # An elastic or total cross section is never 0. Anything else may be, but then it has an error like its neighbours.
    has_error = np.any([error.size > 0 for error in errors if error.kind != "digitising"], 0)
    is_signed = what.quantity in (*ANALYSING_POWERS, *LEGENDRE)
    is_plausible = (has_error | ~has_error.any()) if is_signed else has_error & what.is_to_a_level
    is_placeholder = is_complete & (y == 0) & ~is_plausible
    if is_placeholder.any():
        notes.append(f"{is_placeholder.sum()} zero(s) stand for points that were not measured, and are left out.")
    if not (usable := np.flatnonzero(is_complete & ~is_placeholder)).size:
        raise Unusable("every value is a placeholder zero")
    largest = np.abs(y[usable]).max()
    if what.quantity in ANALYSING_POWERS and largest > (_LARGEST_AY if what.quantity == "Ay" else _LARGEST_OF_SPIN_ONE):
        raise Unusable(f"an analysing power of {largest:g}")
    return usable


def _abscissa(table: Table, what: ReactionCode, y_heading: str, energy: np.ndarray) -> tuple[str, np.ndarray, str]:
    """The heading and the values of x, and the units that it will have."""
    if what.quantity in INTEGRAL:
        return "EN", energy, "MeV"
    if what.quantity not in LEGENDRE:
        return *_angles(table, y_heading), "CM-degrees"
    heading = table.first_of("NUMBER-CM", "NUMBER")
    if heading is None or (heading, y_heading) == ("NUMBER", "DATA"):
        raise Unusable("a Legendre fit that is not marked as in the centre of mass")
    orders = table.read(heading, PURE)
    if ((orders % 1 > 0) | (orders < 0)).any():
        raise Unusable(f"a Legendre fit whose {heading} is not an order")
    # The first of relative coefficients is 1 by definition.
    return heading, np.where((orders == 0) & (what.quantity == "legendre_ratio"), np.nan, orders), "order"


def _status(table: Table, superseded: bool) -> list[str]:
    notes = []
    for item in table.under("STATUS"):
        status, *others = item.code.split(",")
        if status == "SPSDD":
            fate = f"by {others[0]}" if others and others[0] else "or withdrawn"
            if not superseded:
                raise Unusable(f"superseded {fate}")
            notes.append(f"Superseded {fate}.")
        elif meaning := {"PRELM": "Preliminary.", "OUTDT": "The normalisation is out of date."}.get(status):
            notes.append(meaning)
    return notes


def _remarks(table: Table, what: ReactionCode, x_heading: str, y_heading: str) -> list[str]:
    remarks = {
        "DATA beside centre-of-mass angles is read as in the centre of mass.": (
            what.quantity == "dXS/dA" and x_heading.endswith("-CM") and y_heading == "DATA"
        ),
        "Converted from the laboratory frame.": x_heading in ("ANG", "COS"),
        "A fit to an angular distribution: its coefficients are correlated, which the errors do not say.": (
            what.quantity in LEGENDRE
        ),
        "A polarisation, read as the analysing power.": what.is_polarisation,
        "Nonelastic, which lacks the compound-elastic part of the reaction cross section.": (
            what.quantity == "sigma_reaction" and not what.projectile.Z
        ),
        "Some points have a FLAG: see the entry.": "FLAG" in table.columns,
        "The entry has a CRITIQUE.": bool(table.under("CRITIQUE")),
    }
    return [remark for remark, applies in remarks.items() if applies]


def _check_variables(table: Table, what: ReactionCode) -> None:
    for heading, columns in table.columns.items():
        is_level = what.is_to_a_level and heading in (*LEVELS, "IAS-NUMB", "LVL-NUMB", "SPIN J", "PARITY", "MOMENTUM L")
        if _DESCRIPTIVE.fullmatch(heading) or is_level or (what.quantity in LEGENDRE and heading.startswith("NUMBER")):
            continue
        if heading not in LEVELS or any(np.nan_to_num(column.values).any() for column in columns):
            raise Unusable(f"ambiguous: the data also depend on {heading}")


def _energies(table: Table, what: ReactionCode, masses: tuple[float, float], notes: list[str]) -> np.ndarray:
    """In the laboratory."""
    if not (heading := table.first_of(*_ENERGIES)):
        return _middles(table, notes)
    m, M = masses
    if heading == "MOM":
        energy = np.hypot(table.read(heading, {f"{unit}/C": size for unit, size in MEV.items()}), m) - m
    else:
        energy = table.read(heading, MEV | {f"{unit}/A": size * what.projectile.A for unit, size in MEV.items()})
    if heading == "EN-CM":
        energy = energy * (m + M + energy / 2) / M
    if (energy <= 0).any():
        raise Unusable("an energy that is not positive")
    if heading != "EN":
        notes.append(f"The energy is from {heading}.")
    return energy


def _middles(table: Table, notes: list[str]) -> np.ndarray:
    if not {"EN-MIN", "EN-MAX"} <= table.columns.keys():
        raise Unusable("no single incident energy")
    low, high = (table.read(heading, MEV) for heading in ("EN-MIN", "EN-MAX"))
    middle = (low + high) / 2
    absolute, relative = _WIDEST_AVERAGE
    if ((low <= 0) | (high < low) | (high - low > np.maximum(np.minimum(absolute, middle), relative * middle))).any():
        raise Unusable("no single incident energy, but a wide range")
    notes.append("An average from EN-MIN to EN-MAX, placed at their middle.")
    return middle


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
