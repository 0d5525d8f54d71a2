"""The global nucleon potential of A. J. Koning and J. P. Delaroche, Nucl. Phys. A 713, 231 (2003)."""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Unpack

import torch
from scipy import stats
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.reactions import potentials
from torchcal.reactions.kinematics import Workspace, coulomb_radius_of
from torchcal.reactions.observables.elastic import ElasticXS, SolverOptions

# The published value, and the fractional width of our default prior. A name ending in _n or _p serves that nucleon.
_COEFFICIENTS = {
    "v1_0": (59.30, 0.05),
    "v1_asym": (21.0, 0.25),
    "v1_A": (0.024, 0.4),
    "v2_0_n": (7.228e-3, 0.1),
    "v2_A_n": (1.48e-6, 1.0),
    "v2_0_p": (7.067e-3, 0.1),
    "v2_A_p": (4.23e-6, 0.5),
    "v3_0_n": (1.994e-5, 0.2),
    "v3_A_n": (2.0e-8, 0.5),
    "v3_0_p": (1.729e-5, 0.2),
    "v3_A_p": (1.136e-8, 0.5),
    "v4": (7e-9, 0.5),
    "rv_0": (1.3039, 0.03),
    "rv_A": (0.4054, 0.2),
    "av_0": (0.6778, 0.06),
    "av_A": (1.487e-4, 1.0),
    "w1_0_n": (12.195, 0.25),
    "w1_A_n": (0.0167, 0.5),
    "w1_0_p": (14.667, 0.25),
    "w1_A_p": (0.009629, 1.0),
    "w2_0": (73.55, 0.2),
    "w2_A": (0.0795, 0.5),
    "d1_0": (16.0, 0.2),
    "d1_asym": (16.0, 0.3),
    "d2_0": (0.0180, 0.2),
    "d2_step": (0.003802, 0.5),
    "d2_centre": (156.0, 0.05),
    "d2_width": (8.0, 0.1),
    "d3": (11.5, 0.2),
    "rd_0": (1.3424, 0.03),
    "rd_A": (0.01585, 0.5),
    "ad_0_n": (0.5446, 0.08),
    "ad_A_n": (1.656e-4, 1.0),
    "ad_0_p": (0.5187, 0.08),
    "ad_A_p": (5.205e-4, 0.4),
    "vso1_0": (5.922, 0.15),
    "vso1_A": (0.0030, 1.0),
    "vso2": (0.0040, 0.3),
    "rso_0": (1.1854, 0.05),
    "rso_A": (0.647, 0.25),
    "aso": (0.59, 0.08),
    "wso1": (-3.1, 0.3),
    "wso2": (160.0, 0.2),
}
PUBLISHED = {name: value for name, (value, _) in _COEFFICIENTS.items()}


def parameters() -> list[Parameter]:
    """The 43 coefficients, each held at its published value, with a normal prior about it."""
    return [Parameter(name, stats.norm(value, abs(value) * width)) for name, (value, width) in _COEFFICIENTS.items()]


def arguments(workspace: Workspace, **coefficients: Scalar) -> tuple[tuple[Scalar, ...], tuple[Scalar, ...]]:
    """For `potentials.central` and `potentials.spin_orbit`, at the reaction and energy of a `workspace`.

    `coefficients` are given by name, and the others have their published values.
    """
    reaction = workspace.reaction
    if reaction.projectile.A != 1:
        raise InputError(f"The Koning-Delaroche potential is for neutrons and protons, not {reaction.projectile}.")
    if unknown := coefficients.keys() - PUBLISHED.keys():
        raise InputError(f"{min(unknown)!r} is not a Koning-Delaroche coefficient. They are {', '.join(PUBLISHED)}.")
    A, Z = reaction.target
    is_proton = reaction.projectile.Z == 1
    suffix, sign = ("_p", 1) if is_proton else ("_n", -1)
    c = SimpleNamespace(**{name.removesuffix(suffix): value for name, value in (PUBLISHED | coefficients).items()})
    size = A ** (1 / 3)
    signed_A = sign * A
    asymmetry = sign * (A - 2 * Z) / A
    E = workspace.kinematics.Elab - (-8.4075 + 0.01378 * A if is_proton else -11.2814 + 0.02646 * A)  # above Fermi's

    # For protons each power of E is shifted, to first order, by the mean Coulomb potential.
    shift = 1.73 * Z / coulomb_radius_of(A) if is_proton else 0.0
    v2 = c.v2_0 + c.v2_A * signed_A
    v3 = c.v3_0 + c.v3_A * signed_A
    Vv = (c.v1_0 + c.v1_asym * asymmetry - c.v1_A * A) * (
        1 - v2 * (E - shift) + v3 * (E * (E - 2 * shift)) - c.v4 * (E * E * (E - 3 * shift))
    )
    Wv = (c.w1_0 + c.w1_A * A) * _rise(E, c.w2_0 + c.w2_A * A)
    d2 = c.d2_0 + c.d2_step / (1 + _exp((A - c.d2_centre) / c.d2_width))
    Wd = (c.d1_0 + c.d1_asym * asymmetry) * _rise(E, c.d3) * _exp(d2 * -E)
    Vso = (c.vso1_0 + c.vso1_A * A) * _exp(c.vso2 * -E)
    Wso = c.wso1 * _rise(E, c.wso2)
    Rv = c.rv_0 * size - c.rv_A
    av = c.av_0 - c.av_A * A
    Rd = (c.rd_0 - c.rd_A * size) * size
    ad = c.ad_0 + c.ad_A * signed_A
    return (Vv, Rv, av, Wv, Rv, av, Wd, Rd, ad), (Vso, c.rso_0 * size - c.rso_A, c.aso, Wso)


def _rise(E: Scalar, width: Scalar) -> Scalar:
    return 1 / (1 + (width / E) ** 2)


def _exp(x: Scalar) -> Scalar:
    return x.exp() if isinstance(x, torch.Tensor) else torch.e**x


@dataclass(frozen=True)
class _ByName:
    """Equal for equal names, so that models of different quantities share their solves."""

    names: tuple[str, ...]

    def __call__(self, workspace: Workspace, *values: Tensor) -> tuple[tuple[Scalar, ...], tuple[Scalar, ...]]:
        return arguments(workspace, **dict(zip(self.names, values, strict=True)))


class KoningDelaroche(ElasticXS):
    """`ElasticXS` with the global form. It was published for 24 ≤ A ≤ 209, from 1 keV to 200 MeV.

    `params` are matched to coefficients by name, and the rest keep their published values. By default all 43 are
    parameters. Give one model's `params` to another to fit several quantities with one potential.

    Args:
        quantity, settings: As for `ElasticXS`, whose keywords from `coulomb_radius` on are the settings.
    """

    def __init__(
        self, quantity: str = "dXS/dA", params: Iterable[Parameter] | None = None, **settings: Unpack[SolverOptions]
    ) -> None:
        params = parameters() if params is None else list(params)
        by_name = _ByName(tuple(p.name for p in params))
        super().__init__(quantity, potentials.central, potentials.spin_orbit, by_name, params, **settings)

    def __repr__(self) -> str:
        return f"KoningDelaroche[{self.quantity}]({len(self.params)} parameters)"
