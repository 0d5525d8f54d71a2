"""Projectile, target, and their motion in the centre of mass."""

import math
import warnings
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
import periodictable
from numpy.typing import ArrayLike

from torchcal.arrays import Numbers, Scalar, as_tensor, in_kind_of
from torchcal.errors import AccuracyWarning, InputError
from torchcal.reactions.masses import AMU, abundances, is_tabulated, mass

HBARC = 197.3269804  # MeV fm
ALPHA = 1 / 137.0359991
BARN = 100.0  # fm²
SPIN_HALF = {(1, 0), (1, 1), (3, 1), (3, 2)}
SPIN_ONE = {(2, 1), (6, 3)}
HIGHEST_Z = 118
_MASS_TOLERANCE = 0.1  # of A atomic mass units, which catches masses in other units or in the wrong order
_EQUAL_SPEEDS = 0.005  # within which a frame and an ejectile move alike, as for a neutron on a proton


class Nucleus(NamedTuple):
    A: int
    Z: int

    @property
    def N(self) -> int:
        return self.A - self.Z

    @property
    def spin(self) -> float | None:
        """Of the ground state, if it is even-even or one of the light ions that we know."""
        if self.A and self.Z % 2 == self.N % 2 == 0:
            return 0.0
        return 0.5 if self in SPIN_HALF else 1.0 if self in SPIN_ONE else None

    @property
    def mass(self) -> float:
        """In MeV: the atomic mass less that of the electrons, or an estimate if none is tabulated."""
        return mass(*self)

    def __str__(self) -> str:
        return {(1, 0): "n", (1, 1): "p"}.get(self) or f"{self.A or 'nat'}{periodictable.elements[self.Z].symbol}"


class Kinematics(NamedTuple):
    """A collision at one energy.

    Args:
        Elab, Ecm: The energy in the laboratory and in the centre of mass, in MeV.
        mu: The reduced mass, in MeV.
        k: The wave number, in 1/fm.
        eta: The Sommerfeld parameter.
    """

    Elab: float
    Ecm: float
    mu: float
    k: float
    eta: float


class Reaction:
    """A beam on a nucleus, as `meta["reaction"]` names it for a model. Its `notes` say if a mass had to be estimated.

    Args:
        target: (A, Z). With A = 0 it is the natural element.
        projectile: (A, Z), such as (1, 0) for a neutron.
        relativistic: Whether the Schrödinger equation takes the relativistic momentum and reduced energy.
        masses: (projectile, target) in MeV. By default they come from the table of masses.

    Example:
        ```python
        reaction = Reaction(target=(208, 82), projectile=(1, 1))
        k = reaction.kinematics(Elab=30.0).k
        ```
    """

    def __init__(
        self,
        target: tuple[int, int],
        projectile: tuple[int, int],
        relativistic: bool = True,
        masses: tuple[float, float] | None = None,
    ) -> None:
        self.target = _nucleus("target", target, may_be_natural=True)
        self.projectile = _nucleus("projectile", projectile)
        self.relativistic = relativistic
        self.masses = (self.projectile.mass, self.target.mass) if masses is None else tuple(map(float, masses))
        self.notes = tuple(
            f"The mass of {nucleus} is a liquid-drop estimate, from the nearest isotope that is tabulated."
            for nucleus in (self.projectile, self.target)
            if masses is None and not is_tabulated(*nucleus)
        )
        if not self.target.A and masses is not None:
            raise InputError(f"Each isotope of {self.target} has its own mass. Leave out masses=.")
        expected = (self.projectile.A * AMU, self.target.A * AMU or self.target.mass)
        if len(self.masses) != 2 or not np.allclose(self.masses, expected, rtol=_MASS_TOLERANCE):
            raise InputError(
                f"masses= is (projectile, target) in MeV, near ({expected[0]:.0f}, {expected[1]:.0f}); got {masses}."
            )

    @property
    def charge_product(self) -> int:
        """The projectile's Z times the target's."""
        return self.projectile.Z * self.target.Z

    @property
    def isotopes(self) -> "list[tuple[float, Reaction]]":
        """Each isotope's abundance and reaction: for a target that is not natural, 1 and itself."""
        if self.target.A:
            return [(1.0, self)]
        Z = self.target.Z
        return [(share, Reaction((A, Z), self.projectile, self.relativistic)) for A, share in abundances(Z).items()]

    def kinematics(self, Elab: float) -> Kinematics:
        """At the laboratory energy `Elab`, in MeV."""
        if not isinstance(Elab, Real) or not 0 < (energy := float(Elab)) < math.inf:
            raise InputError(f"Elab must be a positive number of MeV, not {Elab!r}.")
        m, M = self.masses
        Ecm = energy * M / (m + M)
        if self.relativistic:
            momentum = M * math.sqrt(energy * (energy + 2 * m) / ((m + M) ** 2 + 2 * M * energy))
            mu = momentum**2 * (Ecm + m) / (Ecm * (Ecm + 2 * m))
        else:
            mu = m * M / (m + M)
            momentum = math.sqrt(2 * mu * Ecm)
        return Kinematics(energy, Ecm, mu, momentum / HBARC, self.charge_product * ALPHA * mu / momentum)

    def __repr__(self) -> str:
        return f"{self.projectile} + {self.target}" + " (estimated mass)" * bool(self.notes)


NEUTRON = Nucleus(1, 0)
PROTON = Nucleus(1, 1)
DEUTERON = Nucleus(2, 1)


class Workspace(NamedTuple):
    """What `args_from_params` may depend on, besides the parameters: the `reaction` and its `kinematics`."""

    reaction: Reaction
    kinematics: Kinematics

    def __str__(self) -> str:
        return f"{self.reaction} at {self.kinematics.Elab:g} MeV"


def workspace_at(reaction: Reaction, Elab: float) -> Workspace:
    return Workspace(reaction, reaction.kinematics(Elab))


def beam_with(reaction: Reaction, Ecm: float) -> Workspace:
    """The products of a reaction, as if the light one were a beam that gave them the energy `Ecm`."""
    m, M = reaction.masses
    return workspace_at(reaction, Ecm * (m + M) / M)


def after_exciting(workspace: Workspace, energy: float) -> Kinematics:
    """The motion once the target has taken `energy`, at the same reduced mass.

    In a closed channel Ecm is negative, and k is the rate of decay.
    """
    reaction, before = workspace
    if not energy:
        return before
    Ecm = before.Ecm - energy
    decay = math.sqrt(2 * before.mu * max(-Ecm, 1e-12)) / HBARC
    k = beam_with(reaction, Ecm).kinematics.k if Ecm > 0 else decay
    return Kinematics(before.Elab * Ecm / before.Ecm, Ecm, before.mu, k, before.eta * before.k / k)


def _nucleus(role: str, given: Sequence[int], may_be_natural: bool = False) -> Nucleus:
    try:
        A, Z = given
        is_nucleus = max(Z, 1) <= A or (may_be_natural and A == 0 and Z > 0)
        if int(A) == A and int(Z) == Z and 0 <= Z <= HIGHEST_Z and is_nucleus:
            return Nucleus(int(A), int(Z))
    except (TypeError, ValueError):
        pass
    raise InputError(f"The {role} is (A, Z), mass number first, such as (208, 82); got {given!r}.")


def coulomb_radius_of(A: Scalar) -> Scalar:
    """Koning and Delaroche's, in fm."""
    return (1.198 + 0.697 * A ** (-2 / 3) + 12.994 * A ** (-5 / 3)) * A ** (1 / 3)


def momentum_transfer(angles: ArrayLike, k: ArrayLike) -> Numbers:
    """q = 2k sin(θ/2) in 1/fm, at centre-of-mass `angles` in radians and the wave number `k` in 1/fm."""
    return in_kind_of(2 * as_tensor(k) * (as_tensor(angles) / 2).sin(), angles, k)


def rutherford(angles: ArrayLike, kinematics: Kinematics) -> Numbers:
    """The cross section in b/sr of point charges with these `kinematics`, at centre-of-mass `angles` in radians."""
    return (2 * kinematics.eta * kinematics.k / momentum_transfer(angles, kinematics.k) ** 2) ** 2 / BARN


def to_centre_of_mass(
    angles: np.ndarray, Elab: float, entrance: tuple[float, ...], exit: tuple[float, ...] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The ejectile's centre-of-mass angles, and dΩ_lab/dΩ_cm, which multiplies a laboratory cross section.

    `entrance` and `exit` are the masses of the light and the heavy partner. The boost is relativistic.
    """
    m, M = entrance
    m_out, M_out = exit or entrance
    s = (m + M) ** 2 + 2 * M * Elab
    if s <= (m_out + M_out) ** 2:
        raise InputError(f"{Elab:g} MeV is below the threshold of the reaction.")
    beta = math.sqrt(Elab * (Elab + 2 * m)) / (Elab + m + M)
    gamma = (Elab + m + M) / math.sqrt(s)
    momentum = math.sqrt((s - (m_out + M_out) ** 2) * (s - (m_out - M_out) ** 2) / (4 * s))
    g = beta * math.hypot(momentum, m_out) / momentum  # the frame's speed over the ejectile's speed in it
    if g > 1 + _EQUAL_SPEEDS or (g > 1 - _EQUAL_SPEEDS and np.max(angles) >= np.pi / 2):
        raise InputError("A laboratory angle does not fix the centre-of-mass angle, as the target is too light.")
    # tan θ_lab = sin θ / γ(cos θ + g)
    tilted = np.arctan2(gamma * np.sin(angles), np.cos(angles))
    theta = tilted + np.arcsin(np.minimum(g * np.sin(tilted), 1))
    cos = np.cos(theta)
    return theta, gamma * (1 + g * cos) / (np.sin(theta) ** 2 + (gamma * (cos + g)) ** 2) ** 1.5


def warn_of_estimates(*nuclei: Nucleus) -> None:
    """An estimated mass hardly changes elastic scattering, but a Q value may be off by MeV."""
    if estimated := [str(nucleus) for nucleus in nuclei if not is_tabulated(*nucleus)]:
        message = f"The Q value rests on an estimated mass of {' and '.join(estimated)}, and may be off by a few MeV."
        warnings.warn(message, AccuracyWarning, stacklevel=2)


def analog_channel(reaction: Reaction, Elab: float, ExIAS: float) -> Workspace:
    """The neutron and the residual nucleus after (p,n) to a state at `ExIAS`, as if the neutron were the beam."""
    target = reaction.target
    if reaction.projectile != PROTON or target.N <= target.Z:
        raise InputError(f"(p,n) to the analog state needs a proton on a target with N > Z, not {reaction}.")
    if not isinstance(ExIAS, Real) or not 0 <= (excitation := float(ExIAS)) < math.inf:
        raise InputError(f"ExIAS is the analog state's excitation energy in MeV, 0 or more; got {ExIAS!r}.")
    residual = Nucleus(target.A, target.Z + 1)
    warn_of_estimates(target, residual)
    # Only differences come from the table, so that a user's rounded masses leave Q alone.
    m, M = (
        given + after.mass - before.mass
        for given, before, after in zip(
            reaction.masses, (reaction.projectile, target), (NEUTRON, residual), strict=True
        )
    )
    Ecm = reaction.kinematics(Elab).Ecm + sum(reaction.masses) - m - M - excitation
    if Ecm <= 0:
        raise InputError(f"{reaction} at {Elab:g} MeV is {-Ecm:.3g} MeV below the threshold of the analog state.")
    return beam_with(Reaction(residual, NEUTRON, reaction.relativistic, (m, M)), Ecm)


def stripping_channel(workspace: Workspace, binding: float) -> Workspace:
    """The proton and the residual nucleus after (d,p) to a state with this `binding`, as if the proton were the beam.

    Mass is conserved, as the Schrödinger equation needs: the target gains what the deuteron loses.
    """
    reaction, kinematics = workspace
    if reaction.projectile != DEUTERON:
        raise InputError(f"(d,p) needs a deuteron, projectile=(2, 1), not {reaction}.")
    Ecm = kinematics.Ecm + binding - (NEUTRON.mass + PROTON.mass - DEUTERON.mass)
    if Ecm <= 0:
        raise InputError(f"{workspace} is {-Ecm:.3g} MeV below the threshold of (d,p) to this state.")
    residual = Nucleus(reaction.target.A + 1, reaction.target.Z)
    masses = (PROTON.mass, sum(reaction.masses) - PROTON.mass)
    return beam_with(Reaction(residual, PROTON, reaction.relativistic, masses), Ecm)
