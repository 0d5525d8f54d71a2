"""Writes jitr_answers.json: what jitr 3.0.1 (Kyle Beyer, BSD 3-Clause) computes for the cases of test_against_jitr.py.

    make .venv-jitr/installed
    .venv-jitr/bin/python tests/reactions/jitr_answers.py

jitr solves by the R-matrix method, and shares no code with torchcal. Cross sections are written in b and b/sr.
It takes about three minutes.
"""

import json
import math
import tempfile
from pathlib import Path

import jitr
import numpy as np
from jitr.data import data_dir
from jitr.optical_potentials import chuq, kduq, wlh
from jitr.optical_potentials.potential_forms import coulomb_charged_sphere
from jitr.xs.elastic import DifferentialWorkspace

N, P, ALPHA = (1, 0), (1, 1), (4, 2)
NAMES = ("Vv", "Rv", "av", "Wv", "Rw", "aw", "Wd", "Rd", "ad", "Vso", "Rso", "aso", "Wso", "Rwso", "awso", "Rc")
NO_ABSORPTION = {"Wv": 0.0, "Wd": 0.0, "Wso": 0.0}
# The projectile, the target, Elab, whether it is relativistic, the last angle, and changes to the potential.
CASES = {
    "n + 16O, light": (N, (16, 8), 7.0, False, 175, {}),
    "n + 44Ca, real potential": (N, (44, 20), 11.0, False, 175, NO_ABSORPTION),
    "n + 120Sn, slow": (N, (120, 50), 0.8, False, 175, {}),
    "n + 208Pb": (N, (208, 82), 17.0, True, 175, {}),
    "n + 56Fe, fast": (N, (56, 26), 100.0, True, 120, {}),
    "p + 12C, slow": (P, (12, 6), 4.0, False, 175, {}),
    "p + 58Ni": (P, (58, 28), 30.0, True, 175, {"Rw": 4.9, "aw": 0.6, "Rwso": 4.2, "awso": 0.5}),
    "p + 90Zr, fast": (P, (90, 40), 65.0, True, 175, {}),
    "p + 208Pb, at the barrier": (P, (208, 82), 11.0, False, 175, {}),
    "p + 120Sn, fastest": (P, (120, 50), 190.0, True, 55, {}),
    "alpha + 40Ca": (ALPHA, (40, 20), 26.0, False, 175, {}),
    "alpha + 208Pb, at the barrier": (ALPHA, (208, 82), 23.0, True, 175, {}),
}
BASIS = 180  # functions. With charges the error falls only as a power of it
TAIL = 14.0  # fm, from the surface to the end of the basis
WITH_SLOPES = ("n + 208Pb", "p + 58Ni")
SYSTEMS = [((40, 20), 12.0), ((120, 50), 18.0), ((158, 64), 35.0), ((208, 82), 60.0)]


def kd_numbers(projectile, target, Elab, file=None):
    central, spin_orbit, (_, Rc) = kduq.Global(projectile, file).get_params(*target, Elab)
    return [*central, *spin_orbit[:4], Rc]


def ch89_numbers(projectile, target, Elab, file=None):
    (V, Wv, Ws, R, a, Rw, aw), spin_orbit, (_, Rc) = chuq.Global(file).get_params(projectile, target, Elab)
    return [V, R, a, Wv, Rw, aw, Ws, Rw, aw, *spin_orbit, Rc]


def wlh_numbers(projectile, target, Elab, file=None):
    central, spin_orbit, (_, Rc) = wlh.Global(projectile, file).get_params(*target, Elab)
    return [*central, *spin_orbit, Rc]


def potential_of(projectile, target, Elab):
    if projectile == ALPHA:
        R = 1.4 * target[0] ** (1 / 3)
        return dict(zip(NAMES, [160.0, R, 0.58, 18.0, R, 0.55, 0.0, R, 0.6, *2 * [0.0, R, 0.6], 0.95 * R], strict=True))
    central, spin_orbit, _ = kduq.Global(projectile).get_params(*target, Elab)
    Rc = 1.25 * target[0] ** (1 / 3)
    return {name: round(value, 3) for name, value in zip(NAMES, [*central, *spin_orbit, Rc], strict=True)}


def observables(workspace, potential):
    r = workspace.radial_grid()
    *numbers, Rc = potential.values()
    charges = workspace.reaction.projectile.Z * workspace.reaction.target.Z
    coulomb = coulomb_charged_sphere(r, charges, Rc) if charges else None
    xs = workspace.xs(kduq.central(r, *numbers[:9]), kduq.spin_orbit(r, *numbers[9:]), coulomb)
    found = {"dXS/dA": xs.dsdo / 1000, "sigma_reaction": np.array([xs.rxn / 1000])}
    if potential["Vso"]:
        found["Ay"] = xs.Ay
    if charges:
        return found | {"dXS/dRuth": xs.dsdo / workspace.rutherford_xs(workspace.angles)}
    return found | {"sigma_total": np.array([xs.t / 1000])}


def slopes(workspace, potential, name):
    step = 1e-5 * potential[name]
    above, below = (observables(workspace, potential | {name: potential[name] + s}) for s in (step, -step))
    return {quantity: (above[quantity] - below[quantity]) / (2 * step) for quantity in above}


def elastic(name):
    projectile, target, Elab, relativistic, last_angle, changes = CASES[name]
    reaction = jitr.reactions.ElasticReaction(target, projectile)
    kinematics = reaction.kinematics(Elab, relativistic)
    potential = potential_of(projectile, target, Elab) | changes
    degrees = np.linspace(5, last_angle, 21)
    radius = potential["Rv"] + TAIL
    lmax = math.ceil(kinematics.k * radius) + 2
    workspace = DifferentialWorkspace.build_from_system(
        reaction, kinematics, radius, jitr.rmatrix.Solver(BASIS), lmax, np.deg2rad(degrees), smatrix_abs_tol=0
    )
    case = {
        "target": target,
        "projectile": projectile,
        "relativistic": relativistic,
        "masses": [reaction.projectile.m0, reaction.target.m0],
        "kinematics": [kinematics.Elab, kinematics.Ecm, kinematics.mu, kinematics.k, kinematics.eta],
        "potential": potential,
        "degrees": degrees,
        "answers": observables(workspace, potential),
    }
    if name in WITH_SLOPES:
        case["slopes"] = {number: slopes(workspace, potential, number) for number in ("Vv", "Rv", "av", "Wd", "Vso")}
    return case


def scrambled(entries, rng):
    """A made-up sample with the names and the nesting of a published one. No two of its factors are alike."""
    if isinstance(entries, dict):
        return {name: scrambled(value, rng) for name, value in entries.items()}
    return float(f"{entries * rng.uniform(0.95, 1.05):.4g}")


def global_form(numbers, ensemble):
    sample = scrambled(json.loads((data_dir / ensemble / "0/parameters.json").read_text()), np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "parameters.json")).write_text(json.dumps(sample))
        systems = [
            {
                "target": target,
                "projectile": projectile,
                "Elab": Elab,
                "published": numbers(projectile, target, Elab),
                "of_sample": numbers(projectile, target, Elab, file),
            }
            for projectile in (N, P)
            for target, Elab in SYSTEMS
        ]
    return {"sample": sample, "systems": systems}


def as_text(thing, depth=3):
    """JSON to ten digits, with a line for each entry down to that `depth`."""
    if depth and isinstance(thing, dict):
        return "{\n" + ",\n".join(f'"{key}": {as_text(value, depth - 1)}' for key, value in thing.items()) + "\n}"
    exact = json.dumps(thing, default=np.ndarray.tolist)
    return json.dumps(json.loads(exact, parse_float=lambda digits: float(f"{float(digits):.10g}")))


if __name__ == "__main__":
    answers = {
        "elastic": {name: elastic(name) for name in CASES},
        "forms": {
            "koning_delaroche": global_form(kd_numbers, "KDUQFederal"),
            "chapel_hill": global_form(ch89_numbers, "CHUQFederal"),
            "whitehead_lim_holt": global_form(wlh_numbers, "WLHSamples"),
        },
    }
    Path(__file__).with_suffix(".json").write_text(as_text(answers) + "\n")
