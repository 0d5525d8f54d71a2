"""Against the numbers that jitr_answers.py makes with jitr."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import CENTRAL, SPIN_ORBIT, optical_model

import torchcal as tc
from torchcal.reactions import Reaction, load_ensemble
from torchcal.reactions.kinematics import coulomb_radius_of, workspace_at

JITR = json.loads(Path(__file__).with_name("jitr_answers.json").read_text())
CASES = JITR["elastic"]


def reaction_of(case):
    return Reaction(case["target"], case["projectile"], case["relativistic"], case["masses"])


def bound(case, quantity, **options):
    model, values = optical_model(quantity, case["potential"], **options)
    Elab = case["kinematics"][0]
    x = [Elab] if quantity.startswith("sigma") else np.deg2rad(case["degrees"])
    return model.bind(x, {"reaction": reaction_of(case), "Elab": Elab}), values


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-3), ({"spread": 0.02}, 1e-3), ({"rtol": 1e-5}, 1e-4)])
def test_every_observable(name, options, tolerance):
    case = CASES[name]
    for quantity, expected in case["answers"].items():
        predictor, values = bound(case, quantity, **options)
        rtol, atol = {"Ay": (0, tolerance), "sigma_reaction": (tolerance, 1e-9)}.get(quantity, (tolerance, 0))
        np.testing.assert_allclose(predictor(*values), expected, rtol=rtol, atol=atol, err_msg=quantity)


@pytest.mark.parametrize("name", CASES)
def test_kinematics_and_tabulated_masses(name):
    case = CASES[name]
    np.testing.assert_allclose(reaction_of(case).kinematics(case["kinematics"][0]), case["kinematics"], rtol=1e-8)
    np.testing.assert_allclose(Reaction(case["target"], case["projectile"]).masses, case["masses"], rtol=1e-5)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "slopes" in case])
@pytest.mark.parametrize("quantity", ["dXS/dA", "Ay", "sigma_reaction"])
def test_derivatives(name, quantity):
    case = CASES[name]
    predictor, values = bound(case, quantity, rtol=1e-5)
    jacobian = torch.func.jacrev(lambda v: predictor(*v))(torch.tensor(values, dtype=torch.float64)).numpy()
    scale = 1 if quantity == "Ay" else np.array(case["answers"][quantity])
    for parameter, slopes in case["slopes"].items():
        found = jacobian[:, (CENTRAL + SPIN_ORBIT).index(parameter)] / scale
        expected = np.array(slopes[quantity]) / scale
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-4 * np.abs(expected).max(), err_msg=parameter)


@pytest.mark.parametrize("name", JITR["forms"])
def test_a_global_form_as_published_and_from_the_file_of_a_sample(name, tmp_path):
    (tmp_path / "parameters.json").write_text(json.dumps(JITR["forms"][name]["sample"]))
    ensemble = load_ensemble(tmp_path / "parameters.json")
    sample = {p.name: value for p, value in zip(ensemble.params, ensemble.samples[0], strict=True)}
    form = getattr(tc.reactions, name)
    for system in JITR["forms"][name]["systems"]:
        workspace = workspace_at(Reaction(system["target"], system["projectile"]), system["Elab"])
        for key, coefficients in (("published", {}), ("of_sample", sample)):
            central, spin_orbit = form.arguments(workspace, **coefficients)
            expected = np.array(system[key])
            if name == "whitehead_lim_holt":  # jitr negates its surface depth
                expected[CENTRAL.index("Wd")] *= -1
            found = [*central, *spin_orbit, form.coulomb_radius(workspace, **coefficients)]
            if not workspace.reaction.charge_product:  # no Coulomb radius matters
                found, expected = found[:-1], expected[:-1]
            np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=f"{workspace}, {key}")


def test_the_default_coulomb_radius_is_koning_and_delaroches():
    protons = [system for system in JITR["forms"]["koning_delaroche"]["systems"] if system["projectile"] == [1, 1]]
    assert [coulomb_radius_of(s["target"][0]) for s in protons] == pytest.approx([s["published"][-1] for s in protons])
