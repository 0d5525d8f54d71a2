"""What a REACTION code, such as 82-PB-208(N,EL)82-PB-208,,DA, says was measured."""

import re
from typing import NamedTuple

import periodictable

from torchcal.reactions.exfor.table import Unusable
from torchcal.reactions.kinematics import SPIN_HALF, Nucleus

_CODE = re.compile(r"([^()]+)\(([^(),]+),([^(),]+)\)([^,]*),(.*)")
_PARTICLES = {"N": (1, 0), "P": (1, 1), "D": (2, 1), "T": (3, 1), "HE3": (3, 2), "A": (4, 2)}
# By process, branch, parameter and modifier.
_QUANTITIES = {
    ("EL", "", "DA", ""): "dXS/dA",
    ("EL", "", "DA", "RTH"): "dXS/dRuth",
    ("EL", "", "POL/DA", "ANA"): "Ay",
    ("EL", "", "POL/DA", ""): "Ay",  # in elastic scattering the polarisation equals it, by time reversal
    ("TOT", "", "SIG", ""): "sigma_total",
    ("NON", "", "SIG", ""): "sigma_reaction",
    ("N", "PAR", "DA", ""): "dXS/dA",
}
_MODIFIERS = {"REL": "relative data", "LEG": "a Legendre fit", "COS": "a cosine fit", "SPA": "a spectrum average"}


class Measured(NamedTuple):
    projectile: Nucleus
    target: Nucleus
    quantity: str
    is_exchange: bool
    is_polarisation: bool


def measured(code: str) -> Measured:
    code = code.replace(" ", "")
    if not (match := _CODE.fullmatch(code)):
        kind = "a ratio or other combination of reactions" if code.startswith("(") else "an unreadable REACTION"
        raise Unusable(f"{kind}: {code[:120]}")
    target, projectile, process, product, fields = match.groups()
    branch, parameter, particle, modifier, origin = [*fields.split(","), "", "", "", ""][:5]
    quantity = _QUANTITIES.get((process, branch, parameter, modifier))
    if quantity is None or particle or (process == "N" and projectile != "P"):
        reason = next((_MODIFIERS[part] for part in modifier.split("/") if part in _MODIFIERS), "another quantity")
        raise Unusable(f"{reason}: {code}")
    if origin not in ("", "EXP"):
        raise Unusable(f"derived, calculated or evaluated, not measured: {code}")
    beam = Nucleus(*_PARTICLES[projectile]) if projectile in _PARTICLES else _nucleus(projectile)
    nucleus = _nucleus(target)
    if process == "EL" and product not in ("", target):
        raise Unusable(f"elastic, but with another product: {code}")
    if not beam.A or (quantity == "Ay" and beam not in SPIN_HALF):
        raise Unusable(f"not defined for this projectile: {code}")
    if (quantity == "dXS/dRuth" and not beam.Z) or (quantity == "sigma_total" and beam.Z):
        raise Unusable(f"not defined for this projectile's charge: {code}")
    return Measured(beam, nucleus, quantity, process == "N", quantity == "Ay" and not modifier)


def _nucleus(code: str) -> Nucleus:
    if match := re.fullmatch(r"([0-9]{1,3})-([A-Z]{1,2})-([0-9]{1,3})", code):
        Z = int(match[1])
        A = int(match[3])
        if 1 <= Z <= 118 and periodictable.elements[Z].symbol.upper() == match[2] and (A == 0 or A >= Z):
            return Nucleus(A, Z)
    raise Unusable(f"{code} is not a nucleus in its ground state or a natural element")
