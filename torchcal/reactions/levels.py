"""Levels of a nucleus, and the orbitals of a nucleon in one."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

from torchcal.errors import InputError

_HIGHEST_LEVEL = 30.0  # MeV. Anything above it is in keV
_HIGHEST_SPIN = 30


def is_spin(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= _HIGHEST_SPIN and 2 * float(value) % 1 == 0


@dataclass(frozen=True)
class Level:
    """A level of the target.

    Args:
        energy: Above the ground state, in MeV.
        spin: In units of ħ.
        parity: 1 or −1.
    """

    energy: float
    spin: float
    parity: int

    def __post_init__(self) -> None:
        is_energy = isinstance(self.energy, Real) and 0 <= float(self.energy) < _HIGHEST_LEVEL
        if not (is_energy and is_spin(self.spin) and self.parity in (1, -1)):
            raise InputError(
                "A Level is (energy, spin, parity), such as Level(1.454, 2, 1): in MeV and not keV, with a whole or "
                f"half spin and a parity of 1 or -1; got {(self.energy, self.spin, self.parity)}."
            )

    def __str__(self) -> str:
        return f"{self.spin:g}{'+' if self.parity > 0 else '-'} at {self.energy:g} MeV"


def level_scheme(levels: Iterable[Level], role: str) -> tuple[Level, ...]:
    scheme = tuple(levels) if isinstance(levels, Iterable) else ()
    if not scheme or not all(isinstance(level, Level) for level in scheme):
        raise InputError(f"{role} is a list of tc.reactions.Level(energy, spin, parity); got {levels!r}.")
    if scheme[0].energy or not all(level.energy for level in scheme[1:]):
        raise InputError(f"{role} must have the ground state first, and no other level at 0 MeV.")
    if len(set(scheme)) < len(scheme):
        raise InputError(f"{role} lists a level twice.")
    return scheme


@dataclass(frozen=True)
class Orbital:
    """A single-particle state: 2p3/2 is `Orbital(nodes=1, l=1, j=1.5)`.

    Args:
        nodes: Those of the radial wave function, without the origin and infinity.
        l, j: The orbital and the total angular momentum.
    """

    nodes: int
    l: int
    j: float

    def __post_init__(self) -> None:
        are_counts = all(is_spin(n) and n % 1 == 0 for n in (self.nodes, self.l))
        if not (are_counts and is_spin(self.j) and abs(self.j - self.l) == 0.5):
            raise InputError(
                "An Orbital is (nodes, l, j), with j = l ± 0.5, such as Orbital(1, 1, 1.5) for 2p3/2; "
                f"got {(self.nodes, self.l, self.j)}."
            )
