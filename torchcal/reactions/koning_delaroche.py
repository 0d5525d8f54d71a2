"""The global nucleon potential of A. J. Koning and J. P. Delaroche, Nucl. Phys. A 713, 231 (2003)."""

from types import SimpleNamespace

import torch

from torchcal.arrays import Scalar
from torchcal.reactions.global_form import Coefficient, Form, GlobalPotential, PotentialArguments, logistic
from torchcal.reactions.kinematics import Workspace

__all__ = ["PUBLISHED", "arguments", "coulomb_radius", "parameters"]

_COEFFICIENTS = {
    "v1_0": Coefficient(59.3, 3.0, "KDHartreeFock_V1_0", 3.0),
    "v1_asym": Coefficient(21.0, 6.8, "KDHartreeFock_V1_asymm", 5.2),
    "v1_A": Coefficient(0.024, 0.015, "KDHartreeFock_V1_A", 0.0096),
    "v2_0_n": Coefficient(0.007228, 0.0013, "KDHartreeFock_V2_0_n", 0.00072),
    "v2_A_n": Coefficient(1.48e-06, 7.1e-06, "KDHartreeFock_V2_A_n", 1.5e-06),
    "v2_0_p": Coefficient(0.007067, 0.0016, "KDHartreeFock_V2_0_p", 0.00071),
    "v2_A_p": Coefficient(4.23e-06, 9.6e-06, "KDHartreeFock_V2_A_p", 2.1e-06),
    "v3_0_n": Coefficient(1.994e-05, 1.3e-05, "KDHartreeFock_V3_0_n", 4e-06),
    "v3_A_n": Coefficient(2e-08, 3.7e-08, "KDHartreeFock_V3_A_n", 1e-08),
    "v3_0_p": Coefficient(1.729e-05, 1.4e-05, "KDHartreeFock_V3_0_p", 3.5e-06),
    "v3_A_p": Coefficient(1.136e-08, 6.2e-08, "KDHartreeFock_V3_A_p", 5.7e-09),
    "v4": Coefficient(7e-09, 3.2e-08, "KDHartreeFock_V4_0", 3.5e-09),
    "rv_0": Coefficient(1.3039, 0.044, "KDHartreeFock_r_0", 0.039),
    "rv_A": Coefficient(0.4054, 0.19, "KDHartreeFock_r_A", 0.081),
    "av_0": Coefficient(0.6778, 0.041, "KDHartreeFock_a_0", 0.041),
    "av_A": Coefficient(0.0001487, 0.00034, "KDHartreeFock_a_A", 0.00015),
    "w1_0_n": Coefficient(12.195, 4.4, "KDImagVolume_W1_0_n", 3.0),
    "w1_A_n": Coefficient(0.0167, 0.042, "KDImagVolume_W1_A_n", 0.0083),
    "w1_0_p": Coefficient(14.667, 5.7, "KDImagVolume_W1_0_p", 3.7),
    "w1_A_p": Coefficient(0.009629, 0.045, "KDImagVolume_W1_A_p", 0.0096),
    "w2_0": Coefficient(73.55, 31.0, "KDImagVolume_W2_0", 15.0),
    "w2_A": Coefficient(0.0795, 0.28, "KDImagVolume_W2_A", 0.04),
    "d1_0": Coefficient(16.0, 7.6, "KDImagSurface_D1_0", 3.2),
    "d1_asym": Coefficient(16.0, 12.0, "KDImagSurface_D1_asymm", 4.8),
    "d2_0": Coefficient(0.018, 0.032, "KDImagSurface_D2_0", 0.0036),
    "d2_step": Coefficient(0.003802, 0.032, "KDImagSurface_D2_A", 0.0019),
    "d2_centre": Coefficient(156.0, 180.0, "KDImagSurface_D2_A3", 7.8),
    "d2_width": Coefficient(8.0, 7.8, "KDImagSurface_D2_A2", 0.8),
    "d3": Coefficient(11.5, 5.1, "KDImagSurface_D3_0", 2.3),
    "rd_0": Coefficient(1.3424, 0.089, "KDImagSurface_r_0", 0.04),
    "rd_A": Coefficient(0.01585, 0.019, "KDImagSurface_r_A", 0.0079),
    "ad_0_n": Coefficient(0.5446, 0.045, "KDImagSurface_a_0_n", 0.044),
    "ad_A_n": Coefficient(0.0001656, 0.00064, "KDImagSurface_a_A_n", 0.00017),
    "ad_0_p": Coefficient(0.5187, 0.042, "KDImagSurface_a_0_p", 0.041),
    "ad_A_p": Coefficient(0.0005205, 0.00072, "KDImagSurface_a_A_p", 0.00021),
    "vso1_0": Coefficient(5.922, 1.7, "KDRealSpinOrbit_V1_0", 0.89),
    "vso1_A": Coefficient(0.003, 0.016, "KDRealSpinOrbit_V1_A", 0.003),
    "vso2": Coefficient(0.004, 0.0052, "KDRealSpinOrbit_V2_0", 0.0012),
    "rso_0": Coefficient(1.1854, 0.064, "KDRealSpinOrbit_r_0", 0.059),
    "rso_A": Coefficient(0.647, 0.28, "KDRealSpinOrbit_r_A", 0.16),
    "aso": Coefficient(0.59, 0.048, "KDRealSpinOrbit_a_0", 0.047),
    "wso1": Coefficient(-3.1, 2.3, "KDImagSpinOrbit_W1_0", 0.93),
    "wso2": Coefficient(160.0, 110.0, "KDImagSpinOrbit_W2_0", 32.0),
    "rc_0": Coefficient(1.198, 0.13, "KDCoulomb_r_C_0", 0.036),
    "rc_A": Coefficient(0.697, 0.73, "KDCoulomb_r_C_A", 0.21),
    "rc_A2": Coefficient(12.994, 14.0, "KDCoulomb_r_C_A2", 3.9),
}
_OF_RADIUS = ("rc_0", "rc_A", "rc_A2")


def _radius(workspace: Workspace, c: SimpleNamespace) -> Scalar:
    A = workspace.reaction.target.A
    return (c.rc_0 + c.rc_A * A ** (-2 / 3) + c.rc_A2 * A ** (-5 / 3)) * A ** (1 / 3)


def _formula(workspace: Workspace, c: SimpleNamespace) -> PotentialArguments:
    A, Z = workspace.reaction.target
    is_proton = workspace.reaction.projectile.Z == 1
    sign = 1 if is_proton else -1
    size = A ** (1 / 3)
    signed_A = sign * A
    asymmetry = sign * (A - 2 * Z) / A
    E = workspace.kinematics.Elab - (-8.4075 + 0.01378 * A if is_proton else -11.2814 + 0.02646 * A)  # above Fermi's

    # For protons each power of E is shifted, to first order, by the mean Coulomb potential.
    shift = 1.73 * Z / _radius(workspace, c) if is_proton else 0.0
    v2 = c.v2_0 + c.v2_A * signed_A
    v3 = c.v3_0 + c.v3_A * signed_A
    Vv = (c.v1_0 + c.v1_asym * asymmetry - c.v1_A * A) * (
        1 - v2 * (E - shift) + v3 * (E * (E - 2 * shift)) - c.v4 * (E * E * (E - 3 * shift))
    )
    Wv = (c.w1_0 + c.w1_A * A) * _rise(E, c.w2_0 + c.w2_A * A)
    d2 = c.d2_0 + c.d2_step * logistic((c.d2_centre - A) / c.d2_width)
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


_FORM = Form(
    "Koning-Delaroche",
    _COEFFICIENTS,
    _formula,
    _radius,
    _OF_RADIUS,
    masses=(24, 209),
    energies=(0.001, 200),
    held=_OF_RADIUS,
)
PUBLISHED = _FORM.published
"""The published value of each coefficient, by name."""
parameters = _FORM.parameters
"""`parameters(names=None)`: those coefficients, or all, each with a normal prior about its published value."""
arguments = _FORM.arguments
"""`arguments(workspace, **coefficients)`: those of `potentials.central` and `potentials.spin_orbit`."""
coulomb_radius = _FORM.coulomb_radius
"""`coulomb_radius(workspace, **coefficients)`, in fm."""


class KoningDelaroche(GlobalPotential):
    """`ElasticXS` with the global form of 43 coefficients, published for 24 ≤ A ≤ 209, from 1 keV to 200 MeV.

    `params` are matched to coefficients by name, and by default are all of them. The others have their published values
    or those in `fixed`. `quantity` and the `settings` are as for `ElasticXS`.

    Example:
        ```python
        published = KoningDelaroche("sigma_total", [])
        to_fit = KoningDelaroche("dXS/dA", koning_delaroche.parameters(["v1_0", "d1_0"]))
        ```
    """

    form = _FORM
