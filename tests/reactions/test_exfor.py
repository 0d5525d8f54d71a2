import warnings

import numpy as np
import pytest
from exfor_text import ELASTIC, entry, subentry

import torchcal as tc
from torchcal.cli import main
from torchcal.reactions import DuplicateDataWarning, Reaction, read_exfor

POINTS = {"ANG-CM ADEG": [20.0, 60.0], "DATA-CM MB/SR": [1000.0, 100.0]}
AT_14 = {"EN MEV": 14.0}


@pytest.fixture
def read(tmp_path):
    def read(*subentries, common=AT_14, **options):
        (tmp_path / "a.x4").write_text(entry(*subentries, common=common))
        return read_exfor(tmp_path / "a.x4", **options)

    return read


def test_energies_units_and_fortran_numbers(read):
    data = {
        "EN KEV": ["1.4+4", "9.E 03", "1.4   +04", 9000.0],
        "COS-CM NO-DIM": ["-.5", "0.", "5.-1", 0.5],
        "DATA-CM MU-B/SR": ["0.2 E+02", "3.D0", "+ 40.", ""],
    }
    low, high = read(subentry(data), common=None).measurements
    assert (low.Einc, high.Einc, high.subentry, high.authors) == (9, 14, "X0001002", "A.Uthor, B.Uthor")
    assert high.x == pytest.approx([60, 120]) and high.y == pytest.approx([40e-6, 20e-6])
    assert low.y == pytest.approx([3e-6]) and "1 of the table's 4 rows" in low.notes[0]
    data = tc.from_measurement(high)
    assert (data.label, data.meta["reaction"].target, data.meta["Elab"]) == ("X0001002", (40, 20), 14)
    with pytest.raises(tc.InputError, match=r"It is of n \+ 40Ca"):
        tc.from_measurement(high, Reaction((48, 20), (1, 0)))
    with pytest.raises(tc.InputError, match="leave out ExIAS"):
        tc.from_measurement(high, ExIAS=6.0)


def test_pointers_in_a_table_of_two_records_a_row(read):
    data = {
        "ANG-CM ADEG": [20.0, 60.0],
        "ANG-CM AMIN": [30.0, ""],
        "DATA NO-DIM 1": [0.9, 0.2],
        "ERR-S PER-CENT 1": [10.0, 5.0],
        "DATA NO-DIM A": [-0.5, 0.25],
        "DATA ARB-UNITS 3": [1.0, 2.0],
        "ERR-S NO-DIM A": [0.01, ""],
    }
    codes = ["REACTION  1(20-CA-40(P,EL)20-CA-40,,DA,,RTH) Fig. (2)", "          A(20-CA-40(P,EL)20-CA-40,,"]
    codes += ["           POL/DA,,ANA)", "          3(20-CA-40(P,EL)20-CA-40,,DA,,REL)"]
    found = read(subentry(data, {"ERR-SYS PER-CENT A": 2.0}, None, codes))
    ratio, ay = found.measurements
    assert (ratio.quantity, ay.quantity, ratio.systematic_norm_err, ay.systematic_norm_err) == (
        "dXS/dRuth",
        "Ay",
        0,
        0.02,
    )
    assert ay.x == pytest.approx([20.5, 60]) and ay.y == pytest.approx([-0.5, 0.25])
    assert ratio.statistical_err == pytest.approx([0.09, 0.01]) and ay.statistical_err == pytest.approx([0.01, 0])
    assert [reason for _, reason in found.skipped] == ["relative data: 20-CA-40(P,EL)20-CA-40,,DA,,REL (pointer 3)"]


@pytest.mark.parametrize("heading", ["DATA", "DATA-CM"])
def test_laboratory_frame(read, heading):
    """At low energy on an equal mass, angles double and the cross section is divided by 4 cos θ."""
    data = {"ANG ADEG": [15.0, 60.0], f"{heading} B/SR": [1.0, 1.0], "ERR-S B/SR": [0.1, 0.1]}
    (m,) = read(subentry(data, reaction="(1-H-1(N,EL)1-H-1,,DA)"), common={"EN MEV": 0.1}).measurements
    factor = 1 / (4 * np.cos(np.deg2rad([15, 60]))) if heading == "DATA" else np.ones(2)
    assert m.x == pytest.approx([30, 120], rel=2e-3) and m.reported.x == pytest.approx([15, 60])
    assert m.y == pytest.approx(factor, rel=5e-3) and m.statistical_err == pytest.approx(0.1 * factor, rel=5e-3)


def test_cross_sections_against_energy_and_other_energy_headings(read):
    total, reaction, natural, momentum = read(
        subentry({"EN MEV": [20.0, 10.0], "DATA B": [2.0, 2.5]}, reaction="(20-CA-40(N,TOT),,SIG)"),
        subentry({"EN-CM MEV": [10.0], "DATA MB": [900.0]}, reaction="(20-CA-40(A,NON),,SIG)"),
        subentry(POINTS, {"EN MEV/A": 10.0}, "(26-FE-0(A,EL)26-FE-0,,DA)"),
        subentry(POINTS, {"MOM GEV/C": 0.5}),
        common=None,
    ).measurements
    data = tc.from_measurement(total)
    assert (list(data.x), list(data.y), data.meta["quantity"]) == ([10, 20], [2.5, 2], "sigma_total")
    assert (reaction.quantity, reaction.y[0], reaction.x[0]) == ("sigma_reaction", 0.9, pytest.approx(11, rel=1e-3))
    assert (natural.Einc, momentum.Einc) == (40, pytest.approx(124.76, abs=0.01))
    assert len(tc.from_measurement(natural).meta["reaction"].isotopes) == 4
    assert tc.from_measurement(natural, Reaction((56, 26), (4, 2))).y == pytest.approx([1, 0.1])


def test_the_analog_state(read):
    code, common = "(20-CA-48(P,N)21-SC-48,PAR,DA)", {"EN MEV": 35.0}
    found = read(
        subentry(POINTS, {"Q-VAL MEV": -7.175}, code + " IAS"),
        subentry(POINTS, {"E-LVL MEV": 6.67}, code),
        subentry(POINTS, {"E-LVL MEV": 10.5}, code + " Analog of the 2+ state"),
        common=common,
    )
    assert tc.from_measurement(*found.measurements).meta["ExIAS"] == pytest.approx(6.671, abs=0.002)
    assert [subentry for subentry, _ in found.skipped] == ["X0001003", "X0001004"]


@pytest.mark.parametrize(
    ("errors", "descriptions", "percent", "norm", "offset"),
    [
        ({"ERR-S": 3, "ERR-SYS": 4}, [], 3, 0.04, 0),
        ({"ERR-T": 5, "ERR-S": 3, "ERR-SYS": 4}, [], 3, 0.04, 0),
        ({"ERR-T": 5, "ERR-1": 4, "ERR-2": 2}, ["(ERR-1) Normalization", "(ERR-2) Dead time"], 5, 0, 0),
        ({"ERR-T": 5, "ERR-1": 4}, ["(ERR-T) Total error", "(ERR-1) Normalization"], 3, 0.04, 0),
        ({"ERR-T": 5, "ERR-SYS": 5}, [], 5, 0, 0),
        ({"ERR-T": 2, "ERR-1": 4}, ["(ERR-1) Scale"], 2, 0.04, 0),
        ({"ERR-T": 5, "ERR-1": 4}, ["(ERR-T) Statistical", "(ERR-1) Target thickness"], 5, 0.04, 0),
        ({"DATA-ERR": 5, "ERR-SYS": 4}, ["(DATA-ERR) Statistics and", " normalisation"], 3, 0.04, 0),
        ({"DATA-ERR": 5, "ERR-SYS": 4}, ["(DATA-ERR) Does not include normalisation"], 5, 0.04, 0),
        ({"ERR-S": 1, "ERR-SYS": 4, "ERR-1": 3}, ["(ERR-1) Solid angle"], 1, 0.04, 0),
        ({"ERR-S": 3, "ERR-1": 4, "ERR-2": 2}, ["(ERR-1,,,U) Flux", "(ERR-2,,,F) Other"], 5, 0.02, 0),
        ({"ERR-S": 3}, ["(ERR-1,,5.) Normalization"], 3, 0.05, 0),
        ({"ERR-DIG": 3, "DATA-ERR": 7}, ["(DATA-ERR).Data-point reader uncertainty"], 0, 0, 0),
        ({"+DATA-ERR": 4, "-DATA-ERR": -2}, [], 3, 0, 0),
        ({"ERR-S": 3, "ERR-SYS MB/SR": 2}, [], 3, 0, 0.002),
    ],
)
def test_each_error_counts_once(read, errors, descriptions, percent, norm, offset):
    common = {(key if " " in key else f"{key} PER-CENT"): float(value) for key, value in errors.items()}
    bib = [f"{'' if i else 'ERR-ANALYS':<11}{line}" for i, line in enumerate(descriptions)]
    data = tc.from_measurement(*read(subentry(POINTS, common, bib=bib)).measurements)
    assert data.y_err == pytest.approx(percent / 100 * data.y)
    assert (data.norm_err, data.offset_err) == (pytest.approx(norm), pytest.approx(offset))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"reaction": "(20-CA-40(N,EL)20-CA-40,,DA,,LEG/RSD)"}, "Legendre"),
        ({"reaction": "(20-CA-40(N,INL)20-CA-40,PAR,DA)"}, "no single level"),
        ({"reaction": "(20-CA-40(N,INL)20-CA-40,,DA)"}, "another quantity"),
        ({"reaction": "(20-CA-40(N,EL)20-CA-40,,DA,,,CALC)"}, "not measured"),
        ({"reaction": "((1-H-1(N,EL),,DA)/(6-C-12(N,EL),,DA))"}, "combination"),
        ({"reaction": "(20-CA-CMP(N,EL),,DA)"}, "not a nucleus"),
        ({"reaction": "(20-CA-40(N,EL)20-CA-40,,DA,,RTH)"}, "charge"),
        ({"reaction": "(1-H-1(A,EL)1-H-1,,DA)", "data": {"ANG ADEG": [9.0], "DATA B/SR": [1.0]}}, "too light"),
        ({"reaction": None}, "no REACTION"),
        ({"bib": ["STATUS     (TABLE)", "           (SPSDD,X0002002)"]}, "superseded by X0002002"),
        ({"data": {}}, "no data table"),
        ({"data": {"ANG-CM ADEG": [9.0], "DATA ARB-UNITS": [1.0]}}, "ARB-UNITS"),
        ({"data": {"COS-CM NO-DIM": [9.0], "DATA B/SR": [1.0]}}, "COS-CM runs"),
        ({"data": {"ANG-MIN ADEG": [9.0], "DATA B/SR": [1.0]}}, "no single angle"),
        ({"data": POINTS | {"DATA-MAX MB/SR": [5.0, ""]}}, "ambiguous"),
        ({"data": POINTS | {"TEMP K": [5.0, 9.0]}}, "depend on TEMP"),
        ({"common": {"E-LVL MEV": 3.7}}, "depend on E-LVL"),
        ({"common": {"EN KEV": 5.0}}, "EN is given more than once"),
        ({"common": {"ERR-T MEV": 5.0}}, "ERR-T is in MEV"),
    ],
)
def test_what_cannot_be_read_is_listed(read, changes, reason):
    found = read(subentry(**{"data": POINTS, "reaction": ELASTIC} | changes), subentry(POINTS))
    assert [m.subentry for m in found.measurements] == ["X0001003"]
    ((number, given),) = found.skipped
    assert number == "X0001002" and reason in given


def test_superseded_data_on_request(read):
    (m,) = read(subentry(POINTS, bib=["STATUS     (SPSDD)"]), superseded=True).measurements
    assert m.notes == ("Superseded or withdrawn.",)


def test_duplicates(read, tmp_path, capsys):
    def curve(scale, energy, points=8):
        data = {"ANG-CM ADEG": [10.0 * i for i in range(1, 9)], "DATA-CM MB/SR": [scale / i for i in range(1, 9)]}
        return subentry({key: values[:points] for key, values in data.items()}, {"EN MEV": energy})

    with pytest.warns(DuplicateDataWarning, match="X0001002 and X0001004"):
        found = read(curve(900, 35.0, 6), curve(920, 35.0), curve(900, 35.8), subentry({}), common=None)
    assert [m.subentry for m in found.distinct] == ["X0001003", "X0001004"]
    with warnings.catch_warnings(action="error"):
        assert main(["exfor", str(tmp_path), "--verbose"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "X0001004 n + 40Ca dXS/dA 35.8 8" in lines and "skipped X0001005: no data table" in lines
    assert "duplicate: X0001002 at 35 MeV and X0001004 at 35.8 MeV" in lines
    assert main(["exfor", str(tmp_path / "missing")]) == 2


def test_the_listing_has_a_line_for_each_level_however_many_there_are(read, tmp_path, capsys):
    levels = [round(1.001 + 0.1 * i, 3) for i in range(40)]
    data = {"E-LVL MEV": levels, "ANG-CM ADEG": [20.0] * 40, "DATA-CM MB/SR": [1.0] * 40}
    read(subentry(data, reaction="(82-PB-208(P,INL)82-PB-208,PAR,DA)"))
    assert main(["exfor", str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:-1] == [f"X0001002 p + 208Pb to {level} MeV dXS/dA 14 1" for level in levels]


def test_a_revision_dated_without_its_century_is_the_older(tmp_path):
    for date, energy in ((980512, 14.0), (20050101, 14.1)):
        (tmp_path / f"{date}.x4").write_text(entry(subentry(POINTS), common={"EN MEV": energy}, date=date))
    assert [m.Einc for m in read_exfor(tmp_path).measurements] == [14.1]


@pytest.mark.parametrize(
    "errors",
    [
        {"MONIT1-ERR PER-CENT": 3.0, "MONIT2-ERR PER-CENT": 4.0},
        {"MONIT B": 2.0, "MONIT-ERR MB": 60.0, "ERR-HL PER-CENT": 4.0},
        {"MONIT2 NO-DIM": 0.8, "MONIT2-ERR NO-DIM": 0.04},
    ],
)
def test_the_errors_of_monitors_are_a_normalisation(read, errors):
    (measurement,) = read(subentry(POINTS, errors)).measurements
    assert measurement.systematic_norm_err == pytest.approx(0.05)


def test_every_error_column_is_used_or_named_in_the_notes(read):
    headings = ["ERR-EDD PER-CENT", "DATA-ERR12 MB/SR", "MONIT3-ERR MB", "POL-BM-ERR PER-CENT", "ANG-ERR ADEG"]
    (measurement,) = read(subentry(POINTS, dict.fromkeys(headings, 2.0))).measurements
    assert all(heading.split()[0] in " ".join(measurement.notes) for heading in headings)
