"""The usual Woods-Saxon forms. Depths are positive for attraction and absorption, and radii are full radii."""

import torch
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.reactions.kinematics import ALPHA, HBARC


def woods_saxon(r: Tensor, R: Scalar, a: Scalar) -> Tensor:
    """f = 1 / (1 + exp((r − R)/a)) at the radius `r`, for a nucleus of radius `R` and diffuseness `a`, all in fm."""
    return torch.sigmoid((R - r) / a)


def surface(r: Tensor, R: Scalar, a: Scalar) -> Tensor:
    """4 f (1 − f) = −4a df/dr, which is 1 at r = R. `r`, `R` and `a` are as for `woods_saxon`."""
    return 4 * _peak(r, R, a)


def thomas(r: Tensor, R: Scalar, a: Scalar) -> Tensor:
    """(2 fm²/r) df/dr, the shape of a spin-orbit potential that multiplies l·σ.

    `r`, `R` and `a` are as for `woods_saxon`.
    """
    return _peak(r, R, a) / (r * (-0.5 * a))


def central(
    r: Tensor,
    Vv: Scalar,
    Rv: Scalar,
    av: Scalar,
    Wv: Scalar,
    Rw: Scalar,
    aw: Scalar,
    Wd: Scalar = 0.0,
    Rd: Scalar = 1.0,
    ad: Scalar = 1.0,
    Vd: Scalar = 0.0,
) -> Tensor:
    """−Vv f(Rv, av) − i Wv f(Rw, aw) − (Vd + i Wd) surface(Rd, ad)

    Args:
        r: The radius, in fm.
        Vv, Wv, Wd: The real volume, imaginary volume and imaginary surface depths, in MeV.
        Rv, Rw, Rd: Their radii, in fm.
        av, aw, ad: Their diffusenesses, in fm.
        Vd: The real surface depth, which a dispersive potential has.
    """
    volume = woods_saxon(r, Rv, av)
    absorption = -Wv * (volume if Rw is Rv and aw is av else woods_saxon(r, Rw, aw))
    if not _is_zero(Wd):
        absorption = torch.sub(absorption, Wd * _peak(r, Rd, ad), alpha=4)
    real = -Vv * volume if _is_zero(Vd) else -Vv * volume - Vd * surface(r, Rd, ad)
    return torch.complex(real, absorption)


def spin_orbit(
    r: Tensor,
    Vso: Scalar,
    Rso: Scalar,
    aso: Scalar,
    Wso: Scalar = 0.0,
    Rwso: Scalar | None = None,
    awso: Scalar | None = None,
) -> Tensor:
    """Vso thomas(Rso, aso) + i Wso thomas(Rwso, awso). The second geometry defaults to the first.

    Args:
        r: The radius, in fm.
        Vso, Wso: The real and imaginary depths, in MeV.
        Rso, Rwso: Their radii, in fm.
        aso, awso: Their diffusenesses, in fm.
    """
    shape = thomas(r, Rso, aso)
    if _is_zero(Wso):
        return Vso * shape
    if Rwso is None and awso is None:
        return torch.complex(Vso * shape, Wso * shape)
    return torch.complex(Vso * shape, Wso * thomas(r, Rso if Rwso is None else Rwso, aso if awso is None else awso))


def charged_sphere(r: Tensor, charge_product: float, Rc: Scalar) -> Tensor:
    """The Coulomb potential of a uniform sphere. `ElasticXS` adds it itself.

    Args:
        r, Rc: The radius, and that of the sphere, in fm.
        charge_product: Z₁Z₂.
    """
    return charge_product * ALPHA * HBARC * torch.where(r < Rc, (3 - (r / Rc) ** 2) / (2 * Rc), 1 / r)


def _peak(r: Tensor, R: Scalar, a: Scalar) -> Tensor:
    f = woods_saxon(r, R, a)
    return torch.addcmul(f, f, f, value=-1)


def _is_zero(depth: Scalar) -> bool:
    return not isinstance(depth, Tensor) and depth == 0
