"""What a REACTION code, such as 82-PB-208(N,EL)82-PB-208,,DA, says was measured."""

import re
from typing import NamedTuple

import periodictable

from torchcal.reactions.exfor.table import Unusable
from torchcal.reactions.kinematics import HIGHEST_Z, Nucleus
from torchcal.reactions.quantities import ANALYSING_POWERS, LEGENDRE

_CODE = re.compile(r"([^()]+)\(([^(),]+),([^(),]+)\)([^,]*),(.*)")
_PARTICLES = {"N": (1, 0), "P": (1, 1), "D": (2, 1), "T": (3, 1), "HE3": (3, 2), "A": (4, 2)}
# By branch, parameter and modifier, for scattering or a transfer to one level.
_QUANTITIES = {
    ("", "DA", ""): "dXS/dA",
    ("", "SIG", ""): "sigma",
    ("", "POL/DA", "ANA"): "Ay",
    ("", "POL/DA", "VAP"): "iT11",
    ("20", "POL/DA", "TAP"): "T20",
    ("21", "POL/DA", "TAP"): "T21",
    ("22", "POL/DA", "TAP"): "T22",
    ("", "DA", "LEG"): "legendre",
    ("", "DA", "LEG/2L2"): "legendre",
    ("", "DA", "LEG/RS"): "legendre_ratio",
    ("", "DA", "LEG/RSL"): "legendre_ratio",
}
_ELASTIC = _QUANTITIES | {
    ("", "DA", "RTH"): "dXS/dRuth",
    ("", "SIG", ""): "sigma_elastic",
    ("", "POL/DA", ""): "Ay",  # the polarisation equals it, by time reversal
}
_BY_PROCESS = {
    "EL": _ELASTIC,
    "INL": _QUANTITIES,
    "P": _QUANTITIES,
    "N": {("", "DA", ""): "dXS/dA"},
    "TOT": {("", "SIG", ""): "sigma_total"},
    "NON": {("", "SIG", ""): "sigma_reaction"},
}
_TO_A_LEVEL = ("INL", "P", "N")
_BEAMS = {"N": "P", "P": "D"}  # of (p,n) and (d,p)
_OF_NEUTRAL_BEAMS = ("sigma_total", "sigma_elastic", *LEGENDRE)
_MODIFIERS = {"REL": "relative data", "LEG": "another Legendre fit", "COS": "a cosine fit", "SPA": "a spectrum average"}


class ReactionCode(NamedTuple):
    projectile: Nucleus
    target: Nucleus
    quantity: str
    process: str
    modifier: str

    @property
    def is_to_a_level(self) -> bool:
        return self.process in _TO_A_LEVEL

    @property
    def is_polarisation(self) -> bool:
        return self.quantity == "Ay" and not self.modifier


def parsed(code: str) -> ReactionCode:
    code = code.replace(" ", "")
    if not (match := _CODE.fullmatch(code)):
        kind = "a ratio or other combination of reactions" if code.startswith("(") else "an unreadable REACTION"
        raise Unusable(f"{kind}: {code[:120]}")
    target, projectile, process, product, fields = match.groups()
    branch, parameter, particle, modifier, origin = [*fields.split(","), "", "", "", ""][:5]
    is_partial = "PAR" in branch.split("/")
    # AV marks an average over energy, which is what an optical model gives.
    branch, modifier = (
        "/".join(p for p in field.split("/") if p != left) for field, left in ((branch, "PAR"), (modifier, "AV"))
    )
    quantity = _BY_PROCESS.get(process, {}).get((branch, parameter, modifier))
    if (
        quantity is None
        or particle
        or is_partial != (process in _TO_A_LEVEL)
        or _BEAMS.get(process, projectile) != projectile
    ):
        reason = next((_MODIFIERS[part] for part in modifier.split("/") if part in _MODIFIERS), "another quantity")
        raise Unusable(f"{reason}: {code}")
    if origin not in ("", "EXP"):
        raise Unusable(f"derived, calculated or evaluated, not measured: {code}")
    beam = Nucleus(*_PARTICLES[projectile]) if projectile in _PARTICLES else _nucleus(projectile)
    what = ReactionCode(beam, _nucleus(target), quantity, process, modifier)
    if process in ("EL", "INL") and product not in ("", target):
        raise Unusable(f"scattering, but with another product: {code}")
    if process in ("INL", "P") and not what.target.A:
        raise Unusable(f"ambiguous: a level of a natural element: {code}")
    spins = (0.5,) if what.is_polarisation else (0.5, 1) if quantity == "Ay" else (1,)
    if not beam.A or (quantity in ANALYSING_POWERS and beam.spin not in spins):
        raise Unusable(f"not defined for this projectile: {code}")
    if (quantity == "dXS/dRuth" and not beam.Z) or (quantity in _OF_NEUTRAL_BEAMS and beam.Z):
        raise Unusable(f"not defined for this projectile's charge: {code}")
    return what


def _nucleus(code: str) -> Nucleus:
    if match := re.fullmatch(r"([0-9]{1,3})-([A-Z]{1,2})-([0-9]{1,3})", code):
        Z = int(match[1])
        A = int(match[3])
        if 1 <= Z <= HIGHEST_Z and periodictable.elements[Z].symbol.upper() == match[2] and (A == 0 or A >= Z):
            return Nucleus(A, Z)
    raise Unusable(f"{code} is not a nucleus in its ground state or a natural element")
