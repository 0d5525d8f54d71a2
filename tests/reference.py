"""Reference answers from other programs. They live outside the repository, under TORCHCAL_REFERENCE."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import torchcal as tc
from torchcal.reactions import potentials

CENTRAL = ("Vv", "Rv", "av", "Wv", "Rw", "aw", "Wd", "Rd", "ad")
SPIN_ORBIT = ("Vso", "Rso", "aso", "Wso", "Rwso", "awso")


def path(relative):
    root = os.environ.get("TORCHCAL_REFERENCE")
    if not root:
        pytest.skip("TORCHCAL_REFERENCE is not set")
    return Path(root) / relative


def load(relative):
    return json.loads(path(relative).read_text())


def meta_of(case):
    projectile, target = case["projectile"], case["target"]
    reaction = tc.reactions.Reaction(
        (target["A"], target["Z"]),
        (projectile["A"], projectile["Z"]),
        relativistic=case["kinematics"]["convention"] == "semirelativistic",
        masses=(projectile["mass_MeV"], target["mass_MeV"]),
    )
    return {"reaction": reaction, "Elab": case["kinematics"]["Elab_MeV"]}


def optical_model(quantity, potential, spread=None, **settings):
    """All 15 numbers of a potential as parameters, with priors of this relative `spread` or none."""
    values = [potential[name] for name in CENTRAL + SPIN_ORBIT]
    params = [
        tc.Parameter(name, stats.norm(value, spread * abs(value) + 1e-9) if spread else None)
        for name, value in zip(CENTRAL + SPIN_ORBIT, values, strict=True)
    ]
    model = tc.reactions.ElasticXS(
        quantity,
        potentials.central,
        potentials.spin_orbit,
        lambda workspace, *v: (v[:9], v[9:]),
        params,
        coulomb_radius=potential.get("Rc"),
        **settings,
    )
    return model, values


def lead():
    """n + 208Pb at 13.9 MeV with fractional noise: the problem, and its reference posterior."""
    answer = load("reactions/problems.json")["lead"]
    degrees, y, y_err = np.loadtxt(path("reactions") / answer["data"], delimiter=",", skiprows=1).T
    *params, log_eps = (
        tc.Parameter(name, stats.norm(*p["prior"]["normal"]), bounds=(p["prior"].get("lower"), None))
        for name, p in answer["parameters"].items()
    )

    def arguments(workspace, Vv, rv, av, Wv, Wd, rd, ad):
        size = workspace.reaction.target.A ** (1 / 3)
        Rv = rv * size
        return (Vv, Rv, av, Wv, Rv, av, Wd, rd * size, ad), (6.05, 6.376, 0.59)

    model = tc.reactions.ElasticXS("dXS/dA", potentials.central, potentials.spin_orbit, arguments, params)
    reaction = tc.reactions.Reaction((208, 82), (1, 0), masses=answer["masses_MeV"])
    data = tc.Dataset(
        np.deg2rad(degrees), y / 1000, y_err / 1000, meta={"reaction": reaction, "Elab": answer["Elab_MeV"]}
    )
    constraint = tc.Constraint([tc.Comparison(data, model)], [tc.terms.noise_fraction(log_eps)])
    return tc.Problem([constraint]), answer


def beyond(name, projectile=None, Elab=None):
    """A case of reactions/beyond: the file, its `meta` and its angles."""
    case = load(f"reactions/beyond/{name}.json")
    light, heavy = projectile or case["projectile"], case["target"]
    masses = (931.49432 * light["mass_u"], 931.49432 * heavy["mass_u"])
    reaction = tc.reactions.Reaction((heavy["A"], heavy["Z"]), (light["A"], light["Z"]), False, masses)
    return case, {"reaction": reaction, "Elab": Elab or case.get("Elab_MeV")}, np.deg2rad(case.get("theta_deg", []))


def fixed_potential(potential):
    """(central, spin_orbit, args_from_params) from the numbers of a case."""
    arguments = tuple(potential[name] for name in CENTRAL), tuple(potential[name] for name in SPIN_ORBIT[:3])
    return potentials.central, potentials.spin_orbit, lambda workspace, *values: arguments
