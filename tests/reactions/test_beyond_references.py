"""Against Frescox, with the default tolerance unless the reference's own grid is part of its answer."""

import numpy as np
import pytest
from reference import beyond, fixed_potential, load

import torchcal as tc
from torchcal.reactions import CoupledXS, ElasticXS, InelasticXS, Level, Orbital, TransferXS, potentials

TOLERANCE = 2e-3
LEVELS = [(0, "0+"), (1, "2+"), (2, "4+")]
# Frescox's main tables end the Coulomb coupling at 30 fm and J = 40.5.
CUT = {"matching_radius": 30.0, "lmax": 40}


def assert_millibarns(barns, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(1000 * barns, expected, rtol=tolerance)


def assert_analysing_power(value, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(value, expected, rtol=0, atol=tolerance)


def test_deuteron_elastic_scattering():
    case, meta, angles = beyond("deuteron_elastic_Ni58_21.6MeV")

    def value(quantity, x=angles):
        return ElasticXS(quantity, *fixed_potential(case["potential"]), [], case["Rc"]).bind(x, meta)()

    assert_millibarns(value("dXS/dA"), case["dXS_dA_mb_sr"])
    assert_millibarns(value("sigma_reaction", [21.6]), case["sigma_reaction_mb"])
    for quantity in ("iT11", "T20", "T21", "T22"):
        assert_analysing_power(value(quantity), case[quantity])
    assert_analysing_power(value("Ay"), 2 / np.sqrt(3) * np.array(case["iT11"]))


@pytest.mark.parametrize(("name", "charge"), [("neutron", 0), ("proton", 1)])
def test_partial_waves(name, charge):
    nucleon = load("reactions/beyond/transmission_Zr90.json")[name]
    case, meta, _ = beyond("transmission_Zr90", nucleon | {"A": 1, "Z": charge})
    model = ElasticXS("sigma_reaction", *fixed_potential(nucleon["potential"]), [], case["Rc"])
    for energy in nucleon["energies"]:
        waves = model.partial_waves(meta | {"Elab": energy["Elab_MeV"]})
        l, j, T, real, imaginary = np.array(energy["waves"]).T
        places = [list(zip(waves.l, waves.j, strict=True)).index(wave) for wave in zip(l, j, strict=True)]
        np.testing.assert_allclose(
            waves.transmission[places], T, rtol=TOLERANCE, atol=1e-12
        )  # the reference's rounding
        np.testing.assert_allclose(waves.S[places], real + 1j * imaginary, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(("quantity", "key"), [("S0", "S0"), ("S1", "S1"), ("R_prime", "R_prime_fm")])
def test_strength_functions(quantity, key):
    neutron = load("reactions/beyond/transmission_Zr90.json")["neutron"]
    case, meta, _ = beyond("transmission_Zr90", neutron | {"A": 1, "Z": 0})
    value = ElasticXS(quantity, *fixed_potential(neutron["potential"]), []).bind([0.01], meta)()
    np.testing.assert_allclose(value, case["at_10_keV"][key], rtol=TOLERANCE)


def one_step(quantity, **options):
    case, meta, angles = beyond("inelastic_dwba_p_Ni58_30MeV_2plus")
    options = {"level": Level(1.454, 2, 1), "deformation": case["deformation_length_fm"]} | options
    model = InelasticXS(quantity, *fixed_potential(case["potential"]), [], case["Rc"], **options)
    return model.bind([meta["Elab"]] if quantity == "sigma" else angles, meta)()


def test_one_step_excitation():
    case = beyond("inelastic_dwba_p_Ni58_30MeV_2plus")[0]
    expected = case["nuclear_only"]
    assert_millibarns(one_step("dXS/dA", coulomb_moment=0), expected["dXS_dA_mb_sr"])
    assert_millibarns(one_step("sigma", coulomb_moment=0), expected["sigma_mb"])
    assert_analysing_power(one_step("Ay", coulomb_moment=0), expected["Ay"])
    expected = case["nuclear_and_coulomb_matched_at_200_fm"]
    assert_millibarns(one_step("dXS/dA", coulomb_moment=26.4), expected["dXS_dA_mb_sr"])


def test_one_step_excitation_cut_at_the_matching_radius():
    expected = beyond("inelastic_dwba_p_Ni58_30MeV_2plus")[0]["nuclear_and_coulomb"]
    with pytest.warns(tc.AccuracyWarning, match="matching_radius=30"):
        values = [one_step(quantity, coulomb_moment=26.4, **CUT) for quantity in ("dXS/dA", "Ay", "sigma")]
    assert_millibarns(values[0], expected["dXS_dA_mb_sr"])
    assert_analysing_power(values[1], expected["Ay"])
    assert_millibarns(values[2], expected["sigma_mb"])


@pytest.mark.parametrize("approximation", ["dwba", "adwa"])
def test_transfer(approximation):
    case, meta, angles = beyond("transfer_dp_Ca48_19.3MeV")
    expected, bound = case[approximation], case["bound_state"]

    def nucleon(workspace):
        if workspace.reaction.target.A == 49:
            return fixed_potential(case["exit_potential"])[2](workspace)
        assert workspace.kinematics.Elab == 19.3 / 2
        potential = expected["entrance_potential"][workspace.reaction.projectile.Z]
        return fixed_potential(potential | {"Vso": 4 * potential["Vso"]})[2](workspace)

    def model(quantity):
        options = {"orbital": Orbital(1, 1, 1.5), "well": (bound["R"], bound["a"], bound["Vso"])}
        options["deuteron"] = fixed_potential(expected["entrance_potential"]) if approximation == "dwba" else None
        return TransferXS(quantity, potentials.central, potentials.spin_orbit, nucleon, [], case["Rc"], **options)

    assert_millibarns(model("dXS/dA").bind(angles, meta)(), expected["dXS_dA_mb_sr"])
    assert_millibarns(model("sigma").bind([19.3], meta)(), expected["sigma_mb"])
    assert_analysing_power(model("iT11").bind(angles, meta)(), expected["iT11"])
    anc = bound["single_particle_ANC_fm_m12"]
    state = model("sigma").bound_state(meta)
    np.testing.assert_allclose(state, [bound["fitted_depth_MeV"], anc, anc, bound["rms_radius_fm"]], rtol=TOLERANCE)


def rotor(name, quantity, level=0, **options):
    case, meta, angles = beyond(name)
    moments = case["coulomb_matrix_elements_e_fm_lambda"] or {}
    options = {
        "levels": [Level(member["Ex_MeV"], member["spin"], member["parity"]) for member in case["levels"]],
        "deformation": {int(order): length for order, length in case["deformation_lengths_fm"].items()},
        "coulomb_moments": {int(order): moment for order, moment in moments.items()},
        "max_multipole": 4,
    } | options
    model = CoupledXS(quantity, *fixed_potential(case["potential"]), [], case["Rc"], level=level, **options)
    return model.bind([meta["Elab"]] if quantity.startswith("sigma") else angles, meta)()


@pytest.mark.parametrize(("level", "label"), LEVELS)
def test_neutrons_on_a_rotor(level, label):
    name = "rotational_n_W184_3.4MeV"
    case = beyond(name)[0]
    assert_millibarns(rotor(name, "dXS/dA", level), case[f"dXS_dA_{label}_mb_sr"])
    assert_analysing_power(rotor(name, "Ay", level), case[f"Ay_{label}"])
    expected = case["with_multipoles_to_8_second_code_only"][f"dXS_dA_{label}_mb_sr"]
    assert_millibarns(rotor(name, "dXS/dA", level, max_multipole=8), expected)
    if level:
        assert_millibarns(rotor(name, "sigma", level), case[f"sigma_{label}_mb"])
    else:
        assert_millibarns(rotor(name, "sigma_total"), case["sigma_total_mb"])
        assert_millibarns(rotor(name, "sigma_absorption"), case["sigma_absorption_mb"])


@pytest.mark.parametrize(
    ("level", "label"), [LEVELS[0], *(pytest.param(*x, marks=pytest.mark.slow) for x in LEVELS[1:])]
)
def test_protons_on_a_rotor(level, label):
    name = "rotational_charged_p_Sm154_35MeV"
    case = beyond(name)[0]
    # What the reference leaves out beyond 200 fm falls as 1/r², so its change since 150 fm says how much that is.
    tolerance = TOLERANCE + case["accuracy"]["150_fm_against_200_fm"][level] / ((200 / 150) ** 2 - 1)
    assert_millibarns(rotor(name, "dXS/dA", level), case["matched_at_200_fm"][f"dXS_dA_{label}_mb_sr"], tolerance)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchcal.AccuracyWarning")
def test_protons_on_a_rotor_cut_at_200_fm():
    name = "rotational_charged_p_Sm154_35MeV"
    expected = beyond(name)[0]["matched_at_200_fm"]["dXS_dA_2+_mb_sr"]
    assert_millibarns(rotor(name, "dXS/dA", 1, matching_radius=200.0, lmax=300, step=0.25), expected, 5e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchcal.AccuracyWarning")
@pytest.mark.parametrize(("level", "label"), LEVELS)
def test_protons_on_a_rotor_cut_at_the_matching_radius(level, label):
    name = "rotational_charged_p_Sm154_35MeV"
    case = beyond(name)[0]
    tolerance = 5e-3 if level == 1 else TOLERANCE
    assert_millibarns(rotor(name, "dXS/dA", level, **CUT), case[f"dXS_dA_{label}_mb_sr"], tolerance)
    assert_analysing_power(rotor(name, "Ay", level, **CUT), case[f"Ay_{label}"], tolerance)
    quantity, key = ("sigma", f"sigma_{label}_mb") if level else ("sigma_absorption", "sigma_absorption_mb")
    assert_millibarns(rotor(name, quantity, level, **CUT), case[key], tolerance)
