import numpy as np
import pytest
from exfor_text import entry, subentry

import torchcal as tc
from torchcal.reactions import DuplicateDataWarning, KoningDelaroche, read_exfor

ANGLES = {"ANG-CM ADEG": [20.0, 40.0]}


@pytest.fixture
def read(tmp_path):
    def read(*subentries):
        (tmp_path / "a.x4").write_text(entry(*subentries, common={"EN MEV": 14.0}))
        return read_exfor(tmp_path).measurements

    return read


def test_each_level_is_a_measurement_that_only_its_own_model_takes(read):
    table = {
        "E-LVL KEV": [1454.0, 2459.0] * 2,
        "ANG-CM ADEG": [20.0, 20.0, 40.0, 40.0],
        "DATA-CM MB/SR": [9.0, 1.0, 7.0, 2.0],
    }
    first, second = read(subentry(table, reaction="(28-NI-58(P,INL)28-NI-58,PAR,DA)"))
    assert (first.Ex, second.Ex, first.is_elastic) == (1.454, 2.459, False) and first.y == pytest.approx([9e-3, 7e-3])
    data = tc.from_measurement(first)
    with pytest.raises(tc.InputError, match=r"level at 1\.454 MeV"):
        KoningDelaroche("dXS/dA", []).bind(data.x, data.meta)


def test_a_transfer_is_moved_to_the_centre_of_mass_with_its_q_value(read):
    table = {"ANG ADEG": [90.0], "DATA MB/SR": [1.0]}
    (m,) = read(subentry(table, {"Q-VAL MEV": 0.9}, "(20-CA-48(D,P)20-CA-49,PAR,DA)"))
    assert m.Ex == pytest.approx(2.922 - 0.9, abs=2e-3) and tc.from_measurement(m).meta["ejectile"] == (1, 1)
    # At a right angle, cos θ is minus the frame's speed over the proton's.
    Ecm = 14 * 47.94 / 49.95
    speeds = np.sqrt(2.014 * 1.007 / (47.94 * 48.95) * Ecm / (Ecm + 0.9))
    assert m.x[0] == pytest.approx(np.rad2deg(np.arccos(-speeds)), abs=0.04)  # relativity adds 1%


@pytest.mark.parametrize(
    ("code", "quantity"), [(",POL/DA,,VAP", "iT11"), ("21,POL/DA,,TAP", "T21"), (",POL/DA,,ANA", "Ay")]
)
def test_deuteron_analysing_powers(read, code, quantity):
    (m,) = read(subentry(ANGLES | {"DATA NO-DIM": [0.1, -0.2]}, reaction=f"(28-NI-58(D,EL)28-NI-58,{code})"))
    assert tc.from_measurement(m).meta["quantity"] == quantity


def test_integrated_and_averaged_cross_sections(tmp_path):
    ranges = {"EN-MIN MEV": [1.0, 1.2], "EN-MAX MEV": [1.2, 1.4], "DATA B": [6.4, 6.0]}
    wide = ranges | {"EN-MAX MEV": [1.2, 9.0]}
    tables = [subentry(table, reaction="(41-NB-93(N,TOT),,SIG,,AV)") for table in (ranges, wide)]
    tables += [
        subentry({"EN MEV": [3.0], "DATA B": [2.0]}, reaction=f"(41-NB-93(N,{kind}),,SIG)") for kind in ("EL", "NON")
    ]
    (tmp_path / "a.x4").write_text(entry(*tables))
    library = read_exfor(tmp_path)
    average, elastic, nonelastic = library.measurements
    assert average.x == pytest.approx([1.1, 1.3]) and "wide range" in library.skipped[0].reason
    assert elastic.quantity == "sigma_elastic" and tc.from_measurement(nonelastic).meta["nonelastic"]


@pytest.mark.parametrize(
    ("modifier", "unit", "quantity", "expected"),
    [
        ("LEG", "B/SR", "legendre", [1, 0.5, 0.2]),
        ("LEG/2L2", "B/SR", "legendre", [0.5, 0.75, 0.5]),
        ("LEG/RS", "NO-DIM", "legendre_ratio", [0.5, 0.2]),
        ("LEG/RSL", "NO-DIM", "legendre_ratio", [1.5, 1.0]),
    ],
)
def test_legendre_series_come_in_one_convention(read, modifier, unit, quantity, expected):
    table = {"NUMBER-CM NO-DIM": [0.0, 1.0, 2.0], f"DATA {unit}": [1.0, 0.5, 0.2]}
    data = tc.from_measurement(*read(subentry(table, reaction=f"(26-FE-56(N,EL)26-FE-56,,DA,,{modifier})")))
    assert data.meta["quantity"] == quantity and data.y == pytest.approx(expected)
    assert KoningDelaroche(quantity, []).bind(data.x, data.meta)().shape == data.y.shape


def test_a_legendre_fit_repeats_the_distribution_that_it_fits(read):
    measured = subentry({"ANG-CM ADEG": [20.0 * i for i in range(1, 7)], "DATA-CM B/SR": [1 / i for i in range(1, 7)]})
    fit = subentry({"NUMBER-CM NO-DIM": [0.0], "DATA B/SR": [0.3]}, reaction="(20-CA-40(N,EL)20-CA-40,,DA,,LEG)")
    with pytest.warns(DuplicateDataWarning):
        read(measured, fit)


@pytest.mark.parametrize(
    ("code", "unit", "errors", "kept"),
    [
        ("DA", "MB/SR", [0.1, 0.0], 1),
        ("DA", "MB/SR", [0.1, 0.1], 1),
        ("POL/DA,,ANA", "NO-DIM", [0.1, 0.0], 1),
        ("POL/DA,,ANA", "NO-DIM", [0.1, 0.1], 2),
    ],
)
def test_placeholder_zeros_are_left_out(read, code, unit, errors, kept):
    table = ANGLES | {f"DATA-CM {unit}": [0.5, 0.0], f"DATA-ERR {unit}": errors}
    (m,) = read(subentry(table, reaction=f"(20-CA-40(P,EL)20-CA-40,,{code})"))
    assert len(m.y) == kept and ("zero" in " ".join(m.notes)) == (kept == 1)
