"""Measured distributions, and their conversion to data sets in the library's units."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import UserData, as_numpy
from torchcal.declarations import Dataset
from torchcal.errors import InputError
from torchcal.io.frames import real_tensor
from torchcal.reactions.kinematics import Nucleus, Reaction, analog_channel, rutherford, to_centre_of_mass
from torchcal.reactions.quantities import ANGULAR, INTEGRAL

_ATTRIBUTES = ("x", "x_units", "y", "y_units", "quantity", "statistical_err")
_BARNS = {"b": 1.0, "barn": 1.0, "barns": 1.0, "mb": 1e-3, "mu-b": 1e-6, "ub": 1e-6, "nb": 1e-9, "fm^2": 1e-2}
_PER_STERADIAN = {f"{area}/{sr}": size for area, size in _BARNS.items() for sr in ("sr", "ster")}
_PURE = dict.fromkeys(("no-dim", "unitless", "dimensionless", ""), 1.0)
_Y_UNITS = {"dXS/dA": _PER_STERADIAN, "dXS/dRuth": _PURE, "Ay": _PURE} | dict.fromkeys(INTEGRAL, _BARNS)
_RADIANS = {"cm-degrees": np.pi / 180, "lab-degrees": np.pi / 180, "cm-radians": 1.0, "lab-radians": 1.0}
_MEV = {"ev": 1e-6, "kev": 1e-3, "mev": 1.0, "gev": 1e3}


class Reported(NamedTuple):
    """A measurement's points before any change of frame, in degrees or MeV and in the measurement's `y_units`."""

    x: np.ndarray
    y: np.ndarray
    statistical_err: np.ndarray
    x_heading: str
    y_heading: str


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """An angular distribution at one energy, or a cross section against energy.

    Args:
        subentry, pointer: Its place in EXFOR. A pointer tells apart the reactions of one subentry.
        projectile, target: Each (A, Z). `target.A` is 0 for a natural element.
        quantity: As for `ElasticXS`.
        Einc: The laboratory energy of an angular distribution, in MeV.
        x, x_units: The angles or the energies.
        y, y_units: The measured values.
        statistical_err: In the units of y.
        systematic_norm_err: A fraction of y.
        systematic_offset_err: In the units of y.
        reported: The points before any change of frame.
        ExIAS: For a (p,n) reaction, the excitation energy of the analog state, in MeV.
        authors, reference: Whom to cite.
        notes: How errors and frames were read.
    """

    subentry: str
    projectile: Nucleus
    target: Nucleus
    quantity: str
    Einc: float | None
    x: np.ndarray
    x_units: str
    y: np.ndarray
    y_units: str
    statistical_err: np.ndarray
    systematic_norm_err: float | np.ndarray
    systematic_offset_err: float | np.ndarray
    reported: Reported
    ExIAS: float | None = None
    pointer: str = ""
    authors: str = ""
    reference: str = ""
    notes: tuple[str, ...] = ()

    @property
    def reaction(self) -> Reaction | None:
        """None for a natural element."""
        return Reaction(self.target, self.projectile) if self.target.A else None

    @property
    def process(self) -> str:
        """The reaction, as text."""
        return f"{self.target}(p,n)" if self.ExIAS is not None else f"{self.projectile} + {self.target}"

    def __repr__(self) -> str:
        energy = "" if self.Einc is None else f" at {self.Einc:g} MeV"
        return f"Measurement({self.subentry}: {self.process}{energy}, {self.quantity}, {len(self.y)} points)"


class Distribution(Protocol):
    """What any measurement must have, such as one of exfor_tools."""

    @property
    def x(self) -> ArrayLike: ...
    @property
    def x_units(self) -> str: ...
    @property
    def y(self) -> ArrayLike: ...
    @property
    def y_units(self) -> str: ...
    @property
    def quantity(self) -> str: ...
    @property
    def statistical_err(self) -> ArrayLike: ...


# What it may also have, and what stands in if it does not.
_EXTRAS = {
    "subentry": "",
    "reaction": None,
    "Einc": None,
    "Einc_units": "MeV",
    "ExIAS": None,
    "systematic_norm_err": None,
    "systematic_offset_err": None,
}


def _extra(m: Distribution, name: str) -> UserData:
    return getattr(m, name, _EXTRAS[name])


def from_measurement(
    m: Distribution, reaction: Reaction | None = None, quantity: str | None = None, ExIAS: float | None = None
) -> Dataset:
    """A data set in centre-of-mass radians (or MeV) and barns, with the `meta` that reaction models need.

    `m` comes from `read_exfor`, or has the attributes of an exfor_tools distribution and then needs `reaction`.
    `quantity` may turn "dXS/dA" into "dXS/dRuth" or back. `ExIAS`, in MeV, marks (p,n) to the analog state.
    """
    label = str(_extra(m, "subentry"))
    try:
        if missing := [name for name in _ATTRIBUTES if not hasattr(m, name)]:
            raise InputError(f"It has no {', '.join(missing)}. Pass one of read_exfor(path).measurements.")
        if isinstance(m, Measurement) and m.ExIAS is None and ExIAS is not None:
            raise InputError("It is not of (p,n), so leave out ExIAS.")
        ExIAS = _extra(m, "ExIAS") if ExIAS is None else ExIAS
        measured, quantity = _quantities(m.quantity, quantity, ExIAS)
        reaction = _reaction(m, reaction)
        factor = _unit(m.y_units, _Y_UNITS[measured], f"y_units for {measured}")
        meta: dict[str, UserData] = {"reaction": reaction, "quantity": quantity}
        if quantity in INTEGRAL:
            x = as_numpy(real_tensor(m.x, "x")) * _unit(m.x_units, _MEV, "x_units")
            meta |= {"Elab": x, "k": np.array([reaction.kinematics(energy).k for energy in x])}
        else:
            kinematics = reaction.kinematics(_energy(m))
            meta |= {"Elab": kinematics.Elab, "k": kinematics.k} | ({} if ExIAS is None else {"ExIAS": ExIAS})
            x, solid_angle = _angles(m, reaction, kinematics.Elab, ExIAS)
            factor = factor * solid_angle if measured == "dXS/dA" else factor
            if measured != quantity:
                if not reaction.charge_product or not x.all():
                    raise InputError(f"{reaction} has no Rutherford cross section at these angles.")
                factor = factor * as_numpy(rutherford(x, kinematics)) ** (1 if quantity == "dXS/dA" else -1)
    except InputError as error:
        raise InputError(f"Measurement {label!r}: {error}") from None

    def converted(values: ArrayLike) -> np.ndarray:
        return as_numpy(real_tensor(values, "A measurement")) * factor

    offset, norm = (_extra(m, f"systematic_{name}_err") for name in ("offset", "norm"))
    y_err = None if m.statistical_err is None else converted(m.statistical_err)
    return Dataset(x, converted(m.y), y_err, label, meta, norm, None if offset is None else converted(offset))


def _quantities(measured: str, wanted: str | None, ExIAS: float | None) -> tuple[str, str]:
    if measured == "XS":  # exfor_tools' name for any cross section against energy
        if wanted not in INTEGRAL:
            raise InputError('Say which cross section "XS" is: quantity="sigma_total" or "sigma_reaction".')
        measured = str(wanted)
    wanted = wanted or measured
    if measured not in ANGULAR + INTEGRAL:
        raise InputError(f"Its quantity {measured!r} is not one of {', '.join(ANGULAR + INTEGRAL)}.")
    if wanted != measured and {wanted, measured} != {"dXS/dA", "dXS/dRuth"}:
        raise InputError(f"{measured} cannot be converted to {wanted}.")
    if ExIAS is not None and not measured == wanted == "dXS/dA":
        raise InputError('With ExIAS, the quantity must be "dXS/dA".')
    return measured, wanted


def _reaction(m: Distribution, given: Reaction | None) -> Reaction:
    reaction = _extra(m, "reaction") if given is None else given
    if not isinstance(reaction, Reaction):
        cause = "Its target is a natural element" if isinstance(m, Measurement) and given is None else "It needs one"
        raise InputError(f"No reaction. {cause}: pass reaction=tc.reactions.Reaction(target=(A, Z), projectile=...).")
    if isinstance(m, Measurement) and (
        reaction.projectile != m.projectile or reaction.target != (m.target.A or reaction.target.A, m.target.Z)
    ):
        raise InputError(f"It is of {m.process}, but reaction= is {reaction}.")
    return reaction


def _energy(m: Distribution) -> float:
    if (energy := _extra(m, "Einc")) is None:
        raise InputError("It has no Einc, the laboratory energy.")
    return float(energy) * _unit(_extra(m, "Einc_units"), _MEV, "Einc_units")


def _angles(
    m: Distribution, reaction: Reaction, Elab: float, ExIAS: float | None
) -> tuple[np.ndarray, np.ndarray | float]:
    angles = as_numpy(real_tensor(m.x, "x")) * _unit(m.x_units, _RADIANS, "x_units")
    masses = None if ExIAS is None else analog_channel(reaction, Elab, ExIAS).reaction.masses
    if m.x_units.strip().lower().startswith("cm"):
        return angles, 1.0
    return to_centre_of_mass(angles, Elab, reaction.masses, masses and (masses[0], masses[1] + (ExIAS or 0)))


def _unit(name: object, sizes: dict[str, float], role: str) -> float:
    if (key := str(name).strip().lower()) not in sizes:
        raise InputError(f"{role} is {name!r}, and must be one of {', '.join(filter(None, sizes))}.")
    return sizes[key]
