"""Measured distributions, and their conversion to data sets in the library's units."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import UserData, as_numpy
from torchcal.declarations import Dataset
from torchcal.errors import InputError
from torchcal.io.frames import real_tensor
from torchcal.reactions.kinematics import Nucleus, Reaction, analog_channel, rutherford, to_centre_of_mass
from torchcal.reactions.quantities import ANALYSING_POWERS, CROSS_SECTIONS, INTEGRAL, LEGENDRE

_ATTRIBUTES = ("x", "x_units", "y", "y_units", "quantity", "statistical_err")
_BARNS = {"b": 1.0, "barn": 1.0, "barns": 1.0, "mb": 1e-3, "mu-b": 1e-6, "ub": 1e-6, "nb": 1e-9, "fm^2": 1e-2}
_PER_STERADIAN = {f"{area}/{sr}": size for area, size in _BARNS.items() for sr in ("sr", "ster")}
_PURE = dict.fromkeys(("no-dim", "unitless", "dimensionless", ""), 1.0)
_Y_UNITS = dict.fromkeys(("dXS/dA", "legendre"), _PER_STERADIAN) | dict.fromkeys(CROSS_SECTIONS, _BARNS)
_Y_UNITS |= dict.fromkeys(("dXS/dRuth", "legendre_ratio", *ANALYSING_POWERS), _PURE)
_RADIANS = {"cm-degrees": np.pi / 180, "lab-degrees": np.pi / 180, "cm-radians": 1.0, "lab-radians": 1.0}
_MEV = {"ev": 1e-6, "kev": 1e-3, "mev": 1.0, "gev": 1e3}
# A window of energy is wide enough to average resonances, in MeV, but narrow beside the size resonances, as a fraction.
_WINDOW = (0.5, 0.1)
_PIECES = 4  # of a window, whose scatter says how well it has averaged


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
        x, x_units: The angles, the energies, or the orders of Legendre coefficients.
        y, y_units: The measured values.
        statistical_err: In the units of y.
        systematic_norm_err: A fraction of y.
        systematic_offset_err: In the units of y.
        reported: The points before any change of frame.
        ExIAS: For a (p,n) reaction, the excitation energy of the analog state, in MeV.
        authors, reference: Whom to cite.
        notes: How errors and frames were read.
        Ex: For inelastic scattering or (d,p), the energy of the final level, in MeV.
        ejectile: For (d,p), the proton.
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
    Ex: float | None = None
    ejectile: Nucleus | None = None

    @property
    def reaction(self) -> Reaction:
        """Its projectile on its target."""
        return Reaction(self.target, self.projectile)

    @property
    def is_elastic(self) -> bool:
        """Whether `ElasticXS` is its model: it is of no excited level, (p,n) or (d,p)."""
        return self.ExIAS is None and self.ejectile is None and not self.Ex

    @property
    def process(self) -> str:
        """The reaction, as text."""
        if self.ExIAS is not None:
            return f"{self.target}(p,n)"
        kind = f"{self.target}(d,p)" if self.ejectile else f"{self.projectile} + {self.target}"
        return kind if self.Ex is None else f"{kind} to {self.Ex:g} MeV"

    def averaged(self, count: int = 10, energies: tuple[float, float] = (0, np.inf)) -> "Measurement":
        """A cross section against energy as at most `count` averages, within the range `energies` in MeV.

        An optical model describes the average over resonances, so a fluctuating cross section must not be thinned.
        The windows are evenly spread in log E, and at most 0.5 MeV or 10% wide. Each error includes what is left of
        the fluctuations. A set of no more than `count` points stays as it is.
        """
        inside = np.flatnonzero((self.x >= energies[0]) & (self.x <= energies[1]))
        if self.quantity not in INTEGRAL or not inside.size or count < 1:
            raise InputError(f"{self} has no cross section from {energies[0]:g} to {energies[1]:g} MeV to average.")
        windows = _windows(self.x, inside, count) if len(inside) > count else list(inside[:, None])
        weights = [_spans(self.x[rows]) for rows in windows]

        def means(values: ArrayLike) -> np.ndarray:
            spread = np.broadcast_to(values, self.y.shape)
            return np.array([w @ spread[rows] for rows, w in zip(windows, weights, strict=True)])

        notes = (f"Averaged over {len(windows)} windows of energy.",) if len(inside) > count else ()
        errors = [
            np.hypot(np.linalg.norm(w * self.statistical_err[rows]), _fluctuation(self.x[rows], self.y[rows], w))
            for rows, w in zip(windows, weights, strict=True)
        ]
        return replace(
            self,
            x=means(self.x),
            y=means(self.y),
            statistical_err=np.array(errors),
            systematic_norm_err=means(self.systematic_norm_err),
            systematic_offset_err=means(self.systematic_offset_err),
            notes=self.notes + notes,
        )

    def __repr__(self) -> str:
        energy = "" if self.Einc is None else f" at {self.Einc:g} MeV"
        return f"Measurement({self.subentry}: {self.process}{energy}, {self.quantity}, {len(self.y)} points)"


def _windows(x: np.ndarray, inside: np.ndarray, count: int) -> list[np.ndarray]:
    edges = np.geomspace(x[inside].min(), x[inside].max(), count + 1)
    bins = np.searchsorted(edges[1:-1], x[inside])
    windows = []
    for rows in (inside[bins == i] for i in np.unique(bins)):
        centre = x[rows[len(rows) // 2]]
        windows.append(rows[np.abs(x[rows] - centre) <= max(_WINDOW[0], _WINDOW[1] * centre) / 2])
    return windows


def _spans(x: np.ndarray) -> np.ndarray:
    """Each point's share of the energies, since a resonance is often measured more densely than the rest."""
    spans = np.gradient(x) if np.ptp(x) else np.ones(len(x))
    return spans / spans.sum()


def _fluctuation(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
    """The standard error of a window's mean, from the scatter of its pieces about a line."""
    pieces = np.array_split(np.arange(len(x)), _PIECES)
    if len(x) < 2 * _PIECES or not all(weights[piece].any() for piece in pieces):
        return 0.0
    means = np.array([np.average(y[piece], weights=weights[piece]) for piece in pieces])
    place = np.arange(_PIECES)
    residuals = means - np.polyval(np.polyfit(place, means, 1), place)
    return float(np.sqrt(residuals @ residuals / (_PIECES - 2) / _PIECES))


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
    "Ex": None,
    "ejectile": None,
    "systematic_norm_err": None,
    "systematic_offset_err": None,
}


def _extra(m: Distribution, name: str) -> UserData:
    return getattr(m, name, _EXTRAS[name])


def from_measurement(
    m: Distribution, reaction: Reaction | None = None, quantity: str | None = None, ExIAS: float | None = None
) -> Dataset:
    """A data set in centre-of-mass radians (or MeV) and barns, with the `meta` that reaction models need.

    Args:
        m: From `read_exfor`, or anything with the attributes of an exfor_tools distribution.
        reaction: Needed if `m` has none. For a natural element it may name an isotope that stands for it.
        quantity: Turns "dXS/dA" into "dXS/dRuth" or back, or says which cross section exfor_tools' "XS" is.
        ExIAS: Marks (p,n) to the analog state at this excitation energy, in MeV.

    Example:
        ```python
        data = tc.from_measurement(read_exfor("O0208.x4").measurements[0], quantity="dXS/dRuth")
        ```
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
        meta |= {name: value for name in ("Ex", "ejectile") if (value := _extra(m, name)) is not None}
        if quantity == "sigma_reaction" and isinstance(m, Measurement) and not reaction.charge_product:
            meta["nonelastic"] = True
        if quantity in LEGENDRE:
            x = as_numpy(real_tensor(m.x, "x"))
            meta |= {"Elab": _energy(m), "k": reaction.kinematics(_energy(m)).k}
        elif quantity in INTEGRAL:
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
    if measured not in _Y_UNITS:
        raise InputError(f"Its quantity {measured!r} is not one of {', '.join(_Y_UNITS)}.")
    if wanted != measured and {wanted, measured} != {"dXS/dA", "dXS/dRuth"}:
        raise InputError(f"{measured} cannot be converted to {wanted}.")
    if ExIAS is not None and not measured == wanted == "dXS/dA":
        raise InputError('With ExIAS, the quantity must be "dXS/dA".')
    return measured, wanted


def _reaction(m: Distribution, given: Reaction | None) -> Reaction:
    reaction = _extra(m, "reaction") if given is None else given
    if not isinstance(reaction, Reaction):
        raise InputError(
            "No reaction. It needs one: pass reaction=tc.reactions.Reaction(target=(A, Z), projectile=...)."
        )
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
    if _extra(m, "Ex") or _extra(m, "ejectile"):
        raise InputError("Give the angles of an excited level or a transfer in the centre of mass.")
    return to_centre_of_mass(angles, Elab, reaction.masses, masses and (masses[0], masses[1] + (ExIAS or 0)))


def _unit(name: object, sizes: dict[str, float], role: str) -> float:
    if (key := str(name).strip().lower()) not in sizes:
        raise InputError(f"{role} is {name!r}, and must be one of {', '.join(filter(None, sizes))}.")
    return sizes[key]
