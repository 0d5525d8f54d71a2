"""Chapel Hill 89, the global nucleon potential of R. L. Varner and others, Phys. Rep. 201, 57 (1991)."""

from types import SimpleNamespace

from torchcal.arrays import Scalar
from torchcal.reactions.global_form import Coefficient, Form, GlobalPotential, PotentialArguments, logistic
from torchcal.reactions.kinematics import ALPHA, HBARC, Workspace

__all__ = ["PUBLISHED", "arguments", "coulomb_radius", "parameters"]

_COEFFICIENTS = {
    "V0": Coefficient(52.9, 1.8, "CH89RealCentral_V_0", 0.9),
    "Vt": Coefficient(13.1, 6.3, "CH89RealCentral_V_t", 4.0),
    "Ve": Coefficient(-0.299, 0.035, "CH89RealCentral_V_e", 0.02),
    "r0": Coefficient(1.25, 0.034, "CH89RealCentral_r_o", 0.02),
    "r0_0": Coefficient(-0.225, 0.13, "CH89RealCentral_r_o_0", 0.07),
    "a0": Coefficient(0.69, 0.03, "CH89RealCentral_a_0", 0.02),
    "rc": Coefficient(1.24, 0.13, "CH89Coulomb_r_c", 0.07),
    "rc_0": Coefficient(0.12, 0.13, "CH89Coulomb_r_c_0", 0.07),
    "Vso": Coefficient(5.9, 0.79, "CH89SpinOrbit_V_so", 0.4),
    "rso": Coefficient(1.34, 0.11, "CH89SpinOrbit_r_so", 0.06),
    "rso_0": Coefficient(-1.2, 0.49, "CH89SpinOrbit_r_so_0", 0.3),
    "aso": Coefficient(0.63, 0.042, "CH89SpinOrbit_a_so", 0.03),
    "Wv0": Coefficient(7.8, 4.9, "CH89ImagCentral_W_v0", 3.0),
    "Wve0": Coefficient(35.0, 23.0, "CH89ImagCentral_W_ve0", 20.0),
    "Wvew": Coefficient(16.0, 12.0, "CH89ImagCentral_W_vew", 6.0),
    "Ws0": Coefficient(10.0, 4.2, "CH89ImagCentral_W_s0", 3.0),
    "Wst": Coefficient(18.0, 11.0, "CH89ImagCentral_W_st", 6.0),
    "Wse0": Coefficient(36.0, 27.0, "CH89ImagCentral_W_se0", 20.0),
    "Wsew": Coefficient(37.0, 22.0, "CH89ImagCentral_W_sew", 20.0),
    "rw": Coefficient(1.33, 0.082, "CH89ImagCentral_r_w", 0.05),
    "rw_0": Coefficient(-0.42, 0.35, "CH89ImagCentral_r_w0", 0.2),
    "aw": Coefficient(0.69, 0.054, "CH89ImagCentral_a_w", 0.03),
}


def _radius(workspace: Workspace, c: SimpleNamespace) -> Scalar:
    return c.rc * workspace.reaction.target.A ** (1 / 3) + c.rc_0


def _formula(workspace: Workspace, c: SimpleNamespace) -> PotentialArguments:
    A, Z = workspace.reaction.target
    is_proton = workspace.reaction.projectile.Z == 1
    size = A ** (1 / 3)
    asymmetry = (1 if is_proton else -1) * (A - 2 * Z) / A
    mean_coulomb = 1.2 * Z * ALPHA * HBARC / _radius(workspace, c) if is_proton else 0.0
    E = workspace.kinematics.Elab - mean_coulomb
    Vv = c.V0 + c.Vt * asymmetry + c.Ve * E
    Wv = c.Wv0 * logistic((E - c.Wve0) / c.Wvew)
    Ws = (c.Ws0 + c.Wst * asymmetry) * logistic((c.Wse0 - E) / c.Wsew)
    Rw = c.rw * size + c.rw_0
    return (Vv, c.r0 * size + c.r0_0, c.a0, Wv, Rw, c.aw, Ws, Rw, c.aw), (c.Vso, c.rso * size + c.rso_0, c.aso)


_FORM = Form("Chapel Hill 89", _COEFFICIENTS, _formula, _radius, ("rc", "rc_0"), masses=(40, 209), energies=(10, 65))
PUBLISHED = _FORM.published
"""The published value of each coefficient, by name."""
parameters = _FORM.parameters
"""`parameters(names=None)`: those coefficients, or all, each with a normal prior about its published value."""
arguments = _FORM.arguments
"""`arguments(workspace, **coefficients)`: those of `potentials.central` and `potentials.spin_orbit`."""
coulomb_radius = _FORM.coulomb_radius
"""`coulomb_radius(workspace, **coefficients)`, in fm."""


class ChapelHill89(GlobalPotential):
    """`ElasticXS` with the global form of 22 coefficients, published for 40 ≤ A ≤ 209, from 10 to 65 MeV.

    `params` are matched to coefficients by name, and by default are all of them. The others have their published values
    or those in `fixed`. `quantity` and the `settings` are as for `ElasticXS`.

    Example:
        ```python
        published = ChapelHill89("sigma_total", [])
        to_fit = ChapelHill89("dXS/dA", chapel_hill.parameters(["V0", "Ws0"]))
        ```
    """

    form = _FORM
