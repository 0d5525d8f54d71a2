"""Nuclear masses in MeV: the atomic ones of `periodictable` less the electrons, or else an estimate."""

from functools import cache

import periodictable
from periodictable import constants

from torchcal.errors import InputError

AMU = 931.49410242  # MeV
_FARTHEST = 40  # neutrons beyond the table, which reaches past any drip line


def is_tabulated(A: int, Z: int) -> bool:
    return (A, Z) == (1, 0) or (Z > 0 and (A == 0 or A in periodictable.elements[Z].isotopes))


@cache
def mass(A: int, Z: int) -> float:
    """With A = 0, the mean of the natural element."""
    if (A, Z) == (1, 0):
        return periodictable.n.mass * AMU
    if is_tabulated(A, Z):
        element = periodictable.elements[Z]
        return ((element[A] if A else element).mass - Z * constants.electron_mass) * AMU
    nearest = min(periodictable.elements[Z].isotopes if Z else [], key=lambda known: abs(known - A), default=None)
    if nearest is None or abs(nearest - A) > min(_FARTHEST, Z):
        raise InputError(f"No mass is tabulated for (A, Z) = {(A, Z)}, or near it. Give masses=(m, M) in MeV.")
    return mass(nearest, Z) + (A - nearest) * mass(1, 0) - (_liquid_drop(A, Z) - _liquid_drop(nearest, Z))


def abundances(Z: int) -> dict[int, float]:
    """The share of each mass number in the natural element."""
    percentages = {isotope.isotope: isotope.abundance for isotope in periodictable.elements[Z] if isotope.abundance}
    if not percentages:
        raise InputError(f"{periodictable.elements[Z].symbol} has no natural composition. Name the isotope as (A, Z).")
    return {A: percentage / sum(percentages.values()) for A, percentage in percentages.items()}


def _liquid_drop(A: int, Z: int) -> float:
    """Weizsäcker's binding energy."""
    pairing = 0 if A % 2 else (-1) ** Z * 11.18 / A**0.5
    return 15.75 * A - 17.8 * A ** (2 / 3) - 0.711 * Z * (Z - 1) / A ** (1 / 3) - 23.7 * (A - 2 * Z) ** 2 / A + pairing
