"""The microscopic global nucleon potential of Whitehead, Lim and Holt, Phys. Rev. Lett. 127, 182502 (2021)."""

from types import SimpleNamespace

from torchcal.arrays import Scalar
from torchcal.reactions.global_form import Coefficient, Form, GlobalPotential, PotentialArguments
from torchcal.reactions.kinematics import Workspace

__all__ = ["PUBLISHED", "arguments", "coulomb_radius", "parameters"]

# The mean of their ensemble.
_COEFFICIENTS = {
    "uv0_p": Coefficient(53.654032, 3.2, "WLHReal_V0_p", 1.0),
    "uv1_p": Coefficient(0.30004229, 0.028, "WLHReal_V1_p", 0.009),
    "uv2_p": Coefficient(-0.0001192337, 0.00055, "WLHReal_V2_p", 0.0002),
    "uv3_p": Coefficient(2.1471e-06, 1.9e-06, "WLHReal_V3_p", 6e-07),
    "uv4_p": Coefficient(12.918411, 1.7, "WLHReal_V4_p", 0.5),
    "uv5_p": Coefficient(0.13308588, 0.016, "WLHReal_V5_p", 0.005),
    "uv6_p": Coefficient(0.0003328253, 0.00018, "WLHReal_V6_p", 6e-05),
    "rv0_p": Coefficient(1.3041479, 0.053, "WLHReal_r0_p", 0.02),
    "rv1_p": Coefficient(0.2938538, 0.067, "WLHReal_r1_p", 0.02),
    "rv2_p": Coefficient(0.0008039876, 0.00023, "WLHReal_r2_p", 7e-05),
    "rv3_p": Coefficient(6.8659e-06, 4.4e-06, "WLHReal_r3_p", 2e-06),
    "av0_p": Coefficient(0.77960266, 0.025, "WLHReal_a0_p", 0.008),
    "av1_p": Coefficient(0.0001182833, 0.00014, "WLHReal_a1_p", 5e-05),
    "av2_p": Coefficient(5.4588e-06, 4.3e-06, "WLHReal_a2_p", 2e-06),
    "av3_p": Coefficient(0.044548638, 0.059, "WLHReal_a3_p", 0.02),
    "av4_p": Coefficient(0.55716794, 0.068, "WLHReal_a4_p", 0.02),
    "uv0_n": Coefficient(52.691252, 3.2, "WLHReal_V0_n", 1.0),
    "uv1_n": Coefficient(0.2849593, 0.03, "WLHReal_V1_n", 0.009),
    "uv2_n": Coefficient(-0.0002654968, 0.00062, "WLHReal_V2_n", 0.0002),
    "uv3_n": Coefficient(2.6234e-06, 2.3e-06, "WLHReal_V3_n", 7e-07),
    "uv4_n": Coefficient(21.08958, 0.98, "WLHReal_V4_n", 0.3),
    "uv5_n": Coefficient(0.28478898, 0.042, "WLHReal_V5_n", 0.02),
    "uv6_n": Coefficient(0.0010745253, 0.00055, "WLHReal_V6_n", 0.0002),
    "rv0_n": Coefficient(1.297861, 0.054, "WLHReal_r0_n", 0.02),
    "rv1_n": Coefficient(0.31249232, 0.061, "WLHReal_r1_n", 0.02),
    "rv2_n": Coefficient(0.0008999731, 0.00039, "WLHReal_r2_n", 0.0002),
    "rv3_n": Coefficient(8.6727e-06, 6.8e-06, "WLHReal_r3_n", 2e-06),
    "av0_n": Coefficient(0.74127903, 0.03, "WLHReal_a0_n", 0.009),
    "av1_n": Coefficient(0.0008329878, 0.00054, "WLHReal_a1_n", 0.0002),
    "av2_n": Coefficient(1.02475e-05, 9.1e-06, "WLHReal_a2_n", 3e-06),
    "av3_n": Coefficient(0.27928683, 0.08, "WLHReal_a3_n", 0.03),
    "av4_n": Coefficient(0.87646037, 0.21, "WLHReal_a4_n", 0.06),
    "uw0_p": Coefficient(4.3701953, 1.2, "WLHImagVolume_W0_p", 0.4),
    "uw1_p": Coefficient(0.22677142, 0.062, "WLHImagVolume_W1_p", 0.02),
    "uw2_p": Coefficient(0.000338132, 0.00024, "WLHImagVolume_W2_p", 7e-05),
    "uw3_p": Coefficient(11.434093, 2.6, "WLHImagVolume_W3_p", 0.8),
    "uw4_p": Coefficient(0.077068475, 0.018, "WLHImagVolume_W4_p", 0.006),
    "rw0_p": Coefficient(0.65412717, 0.16, "WLHImagVolume_r0_p", 0.05),
    "rw1_p": Coefficient(46.084697, 18.0, "WLHImagVolume_r1_p", 6.0),
    "rw2_p": Coefficient(0.60996911, 0.15, "WLHImagVolume_r2_p", 0.05),
    "rw3_p": Coefficient(58.253062, 14.0, "WLHImagVolume_r3_p", 4.0),
    "rw4_p": Coefficient(0.64183497, 0.13, "WLHImagVolume_r4_p", 0.04),
    "rw5_p": Coefficient(1.5491e-06, 5.6e-07, "WLHImagVolume_r5_p", 2e-07),
    "aw0_p": Coefficient(0.56165428, 0.049, "WLHImagVolume_a0_p", 0.02),
    "aw1_p": Coefficient(0.27089157, 0.035, "WLHImagVolume_a1_p", 0.02),
    "aw2_p": Coefficient(14.369136, 3.0, "WLHImagVolume_a2_p", 0.9),
    "aw3_p": Coefficient(0.4184493, 0.046, "WLHImagVolume_a3_p", 0.02),
    "aw4_p": Coefficient(0.0024314838, 0.00074, "WLHImagVolume_a4_p", 0.0003),
    "uw0_n": Coefficient(2.8722966, 0.83, "WLHImagVolume_W0_n", 0.3),
    "uw1_n": Coefficient(0.24800753, 0.062, "WLHImagVolume_W1_n", 0.02),
    "uw2_n": Coefficient(0.0004858014, 0.00028, "WLHImagVolume_W2_n", 9e-05),
    "uw3_n": Coefficient(8.7072302, 1.5, "WLHImagVolume_W3_n", 0.5),
    "uw4_n": Coefficient(0.024618339, 0.035, "WLHImagVolume_W4_n", 0.02),
    "rw0_n": Coefficient(0.56298638, 0.076, "WLHImagVolume_r0_n", 0.03),
    "rw1_n": Coefficient(79.822156, 20.0, "WLHImagVolume_r1_n", 6.0),
    "rw2_n": Coefficient(0.72646013, 0.1, "WLHImagVolume_r2_n", 0.03),
    "rw3_n": Coefficient(86.51424, 19.0, "WLHImagVolume_r3_n", 6.0),
    "rw4_n": Coefficient(0.9175066, 0.12, "WLHImagVolume_r4_n", 0.04),
    "rw5_n": Coefficient(3.6419e-06, 1.4e-06, "WLHImagVolume_r5_n", 5e-07),
    "aw0_n": Coefficient(0.2391199, 0.052, "WLHImagVolume_a0_n", 0.02),
    "aw1_n": Coefficient(0.58498074, 0.04, "WLHImagVolume_a1_n", 0.02),
    "aw2_n": Coefficient(6.7877183, 2.8, "WLHImagVolume_a2_n", 0.8),
    "aw3_n": Coefficient(0.05293921, 0.029, "WLHImagVolume_a3_n", 0.009),
    "aw4_n": Coefficient(0.0005803378, 0.00032, "WLHImagVolume_a4_n", 0.0001),
    "us0_p": Coefficient(0.89824092, 0.32, "WLHImagSurface_W0_p", 0.1),
    "us1_p": Coefficient(0.035139039, 0.028, "WLHImagSurface_W1_p", 0.008),
    "us2_p": Coefficient(0.81356629, 0.84, "WLHImagSurface_W2_p", 0.3),
    "us3_p": Coefficient(0.12140996, 0.11, "WLHImagSurface_W3_p", 0.04),
    "rs0_p": Coefficient(0.95054073, 0.15, "WLHImagSurface_r0_p", 0.05),
    "rs1_p": Coefficient(0.43917971, 0.4, "WLHImagSurface_r1_p", 0.2),
    "rs2_p": Coefficient(0.003947669, 0.0036, "WLHImagSurface_r2_p", 0.002),
    "as0_p": Coefficient(0.76491064, 0.088, "WLHImagSurface_a0_p", 0.03),
    "us0_n": Coefficient(1.6408748, 0.45, "WLHImagSurface_W0_n", 0.2),
    "us1_n": Coefficient(0.039500175, 0.023, "WLHImagSurface_W1_n", 0.007),
    "us2_n": Coefficient(2.3554506, 1.1, "WLHImagSurface_W2_n", 0.3),
    "us3_n": Coefficient(0.14183646, 0.073, "WLHImagSurface_W3_n", 0.03),
    "rs0_n": Coefficient(1.2882812, 0.037, "WLHImagSurface_r0_n", 0.02),
    "rs1_n": Coefficient(1.4774733, 0.2, "WLHImagSurface_r1_n", 0.06),
    "rs2_n": Coefficient(0.0030997663, 0.0012, "WLHImagSurface_r2_n", 0.0004),
    "as0_n": Coefficient(0.85060766, 0.03, "WLHImagSurface_a0_n", 0.009),
    "uso0_p": Coefficient(9.6195981, 0.51, "WLHRealSpinOrbit_V0_p", 0.2),
    "uso1_p": Coefficient(0.0085112416, 0.00035, "WLHRealSpinOrbit_V1_p", 0.0002),
    "rso0_p": Coefficient(1.2762509, 0.057, "WLHRealSpinOrbit_r0_p", 0.02),
    "rso1_p": Coefficient(0.86857695, 0.087, "WLHRealSpinOrbit_r1_p", 0.03),
    "aso0_p": Coefficient(0.8032952, 0.043, "WLHRealSpinOrbit_a0_p", 0.02),
    "aso1_p": Coefficient(0.0003508356, 2.4e-05, "WLHRealSpinOrbit_a1_p", 7e-06),
    "uso0_n": Coefficient(9.6220335, 0.53, "WLHRealSpinOrbit_V0_n", 0.2),
    "uso1_n": Coefficient(0.0085454732, 0.00037, "WLHRealSpinOrbit_V1_n", 0.0002),
    "rso0_n": Coefficient(1.2794001, 0.058, "WLHRealSpinOrbit_r0_n", 0.02),
    "rso1_n": Coefficient(0.87347699, 0.088, "WLHRealSpinOrbit_r1_n", 0.03),
    "aso0_n": Coefficient(0.80605701, 0.044, "WLHRealSpinOrbit_a0_n", 0.02),
    "aso1_n": Coefficient(0.0003509748, 2.5e-05, "WLHRealSpinOrbit_a1_n", 8e-06),
}


def _radius(workspace: Workspace, c: SimpleNamespace) -> Scalar:
    """That of the real potential, which the charge has too."""
    E = workspace.kinematics.Elab
    return (c.rv0 - c.rv2 * E + c.rv3 * E**2) * workspace.reaction.target.A ** (1 / 3) - c.rv1


def _formula(workspace: Workspace, c: SimpleNamespace) -> PotentialArguments:
    A, Z = workspace.reaction.target
    is_proton = workspace.reaction.projectile.Z == 1
    sign = 1 if is_proton else -1
    E = workspace.kinematics.Elab
    size = A ** (1 / 3)
    asymmetry = (A - 2 * Z) / A
    Vv = c.uv0 - c.uv1 * E + c.uv2 * E**2 + c.uv3 * E**3 + sign * asymmetry * (c.uv4 - c.uv5 * E + c.uv6 * E**2)
    av = c.av0 - sign * c.av1 * E - c.av2 * E**2 - (c.av3 - c.av4 * asymmetry) * asymmetry
    Wv = c.uw0 + c.uw1 * E - c.uw2 * E**2 + (sign * c.uw3 - c.uw4 * E) * asymmetry
    Rw = (c.rw0 + (c.rw1 + c.rw2 * A) / (c.rw3 + A + c.rw4 * E) + c.rw5 * E**2) * size
    aw = c.aw0 + c.aw1 * E / (c.aw2 + E) + (c.aw3 - c.aw4 * E) * asymmetry
    has_surface = (E < 20) * (A > 100) if is_proton else E < 40
    # A positive depth absorbs, as in any optical potential. jitr 3.0.1 negates it, so that the tail creates flux.
    Ws = (c.us0 - c.us1 * E - (c.us2 - c.us3 * E) * asymmetry) * has_surface
    Rs = (c.rs0 - c.rs2 * E) * size - c.rs1
    spin_orbit = (c.uso0 - c.uso1 * A, c.rso0 * size - c.rso1, c.aso0 - c.aso1 * A)
    return (Vv, _radius(workspace, c), av, Wv, Rw, aw, Ws, Rs, c.as0), spin_orbit


_OF_RADIUS = ("rv0_p", "rv1_p", "rv2_p", "rv3_p")
_FORM = Form("Whitehead-Lim-Holt", _COEFFICIENTS, _formula, _radius, _OF_RADIUS, masses=(12, 242), energies=(0, 150))
PUBLISHED = _FORM.published
"""The published value of each coefficient, by name."""
parameters = _FORM.parameters
"""`parameters(names=None)`: those coefficients, or all, each with a normal prior about its published value."""
arguments = _FORM.arguments
"""`arguments(workspace, **coefficients)`: those of `potentials.central` and `potentials.spin_orbit`."""
coulomb_radius = _FORM.coulomb_radius
"""`coulomb_radius(workspace, **coefficients)`, in fm."""


class WhiteheadLimHolt(GlobalPotential):
    """`ElasticXS` with the global form of 92 coefficients, published for 12 ≤ A ≤ 242, up to 150 MeV.

    `params` are matched to coefficients by name, and by default are all of them. The others have their published values
    or those in `fixed`. `quantity` and the `settings` are as for `ElasticXS`.

    Example:
        ```python
        published = WhiteheadLimHolt("sigma_total", [])
        to_fit = WhiteheadLimHolt("dXS/dA", whitehead_lim_holt.parameters(["uv0_n", "uw0_n"]))
        ```
    """

    form = _FORM
