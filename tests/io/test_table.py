import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchcal as tc
from torchcal.io.tables import FileFrame, cells, read_matrix

CLEAN = "angle,ratio,err\n10,1250.5,0.25\n20,-0.5,1e-3\n"
SAME = {
    "semicolons and decimal commas": "angle;ratio;err\n10;1250,5;0,25\n20;-0,5;1E-3\n",
    "thousands": "angle;ratio;err\n10;1.250,5;0,25\n20;−0,5;0,001\n",
    "quoted decimal commas": 'angle,ratio,err\n10,"1250,5","0,25"\n20,"-0,5","0,001"\n',
    "title and blank rows": "Run 7, angle scan\n\n,,\n" + CLEAN.replace("\n20", "\n\n,,\n20") + "\n\n",
    "case, spaces, mark and CRLF": "\ufeff Angle , RATIO , Err\r\n10, 1250.5 ,0.25\r\n20,-0.5,1e-3\r\n",
    "tabs and other columns": "note\terr\tangle\tratio\t\nok, good\t0.25\t10\t1250.5\t\n\t1e-3\t20\t-0.5\t\n",
    "a row of units": CLEAN.replace("err\n", "err\ndeg,1/s,-\n"),
    "bracketed units": CLEAN.replace("err\n", "err\n[°],(10^3 1/s),(1/s)\n"),
    "numpy.savetxt": "# angle ratio err\n10   1250.5 0.25\n# a comment\n20   -0.5   1D-3\n",
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "Windows-1252": ("Scan at 20 °C – µ\n" + CLEAN).encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "a quote left open": 'angle,ratio,err,note\n10,1250.5,0.25,"lamp\n20,-0.5,1e-3,"fine"\n',
    "a note on two lines": 'note,angle,ratio,err\n"lamp, old\nreplaced",10,1250.5,0.25\n,20,-0.5,1e-3\n',
    "labels that all have a #": "run,angle,ratio,err\n#A1,10,1250.5,0.25\n# dark, 2\n#2,20,-0.5,1e-3\n",
    "a row commented out": "run,angle,ratio,err\n1,10,1250.5,0.25\n#2,15,99,1\n3,20,-0.5,1e-3\n",
    "a label commented out": "run,angle,ratio,err\na,10,1250.5,0.25\n# b,15,99,1\nc,20,-0.5,1e-3\n",
    "summaries": CLEAN + "Total:,1250,0.251\nMean,625.0,\nmax,1250.5,0.25\n",
    "a total at the top": CLEAN.replace("err\n", "err\nTotal,1250,0.251\n"),
    "a dog called Max": "dog,angle,ratio,err\nRex,10,1250.5,0.25\nMax,20,-0.5,1e-3\n",
    "a quantity called total": "kind,angle,ratio,err\ntotal,10,1250.5,0.25\ntotal,20,-0.5,1e-3\n",
    "a note at the foot": CLEAN + "\nSource: the logbook\n",
}


def read(tmp_path, text, **options):
    (path := tmp_path / "run.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    data = tc.Dataset.from_csv(path, x="angle", y="ratio", y_err="err", **options)
    return [data.x.tolist(), data.y.tolist(), data.y_err.tolist()]


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, SAME[name]) == read(tmp_path, CLEAN) == [[10, 20], [1250.5, -0.5], [0.25, 0.001]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("angle;ratio;err\n10;1,250;2\n", "line 2, column 'ratio'.*decimal mark or separate thousands"),
        ("angle;ratio;err\n10;1.250;0,5\n", "line 2, column 'ratio'.*decimal mark or separate thousands"),
        ("angle,ratio,err\n10,1,5,0,25\n", "line 2 has 5 field"),
        (CLEAN.replace("err\n", "err\n<5,1.2(3),\n"), "line 2, column 'angle': '<5'"),
        (CLEAN.replace("err\n", "err\nNaN,NaN,NaN\n"), "line 2, column 'angle': 'NaN'"),
        ("angle ratio err\n1 2 3 4\n2 5 6 7\n3 5 6 7\n", "line 2 has 4 field"),
        (CLEAN + "30,1\n", "line 4 has 2 field"),
        (CLEAN + "30,,1\n", "line 4, column 'ratio': the cell is empty"),
        (CLEAN + "Total,1,1\n", "line 4: 'Total' looks like a summary"),
        (CLEAN + "6,3,1\n12,417.6666666667,0.417\n", "line 5 is the mean"),
        ("run,angle,ratio,err\na,1,2,1\na,2,5,1\na total,3,7,9\nb,1,1,1\n", "line 4: 'a total' looks like"),
        ("run,angle,ratio,err\n" + "a,1,2,\nb,2,5,\nMean,9,3.5,\n" * 2, "line 4: 'Mean' looks like"),
        (CLEAN + "avg,625,\nCV%,60.9,27.3\n", "line 5 comes after the summary 'avg'"),
        ("site,angle,ratio,err\nEverywhere,7,40,3\na,1,10,1\nb,2,25,1\nc,4,5,1\n", "line 2 is the sum"),
        ("angle;ratio;err\n1;987;1\n2;1.234;1\n", "line 3, column 'ratio'.*separate thousands"),
        ("angle,ratio,err\nNov-23,2,3\n", "'Nov-23'.*date_format"),
        (CLEAN + "5,12%,1\n", "'12%' is in per cent"),
        (CLEAN + "5,1,1\n35,1251,1.251\n", "line 5 is the sum"),
        (CLEAN.replace("err\n", "err\nNA,NA,NA\n"), "line 2, column 'angle': 'NA'"),
        ("run,angle,ratio,err\n#A1,1,2,3\nB2,4,5,6\n", "line 2: '#A1' could be a label"),
        ('angle,ratio,err,note\n1,2,3,"\n4,5,6,"\n7,8,9,\n', "line 2: a quotation mark"),
        ('note,angle,ratio,err\n"a\nb",1,2,3\nc,4,x,6\n', "line 4, column 'ratio'"),
        ("angle,ratio,err\n1,2.0(1),3\n4,5,6\n", "line 3, column 'ratio': '5' has no error"),
        ("angle,ratio,err\n01/02/2024,2,3\n01/03/2024,5,6\n", "line 2.*day or the month first.*date_format"),
        ("angle,ratio,err\n2024-02-28,2,3\n2024-02-30,5,6\n", "line 3.*not a date"),
        ("angle,ratio,err\n23:50:00,2,3\n00:10:00,5,6\n", "line 3.*next day"),
        ("angle,ratio,err\n2024-01-01 10:00Z,2,3\n2024-01-01 11:00,5,6\n", "line 3.*no time zone"),
        ("angle,ratio,err\n2024-01-01 10:00Z,2,3\n?,1,1\n2024-01-01 11:00,5,6\n", "line 4.*no time zone"),
        (CLEAN + "#REF!,1,1\n", "line 4, column 'angle'"),
        (CLEAN.replace("ratio", "rate"), "'ratio'.*Line 1 has 'angle', 'rate', 'err'"),
        ("angle,ratio,err,ratio\n1,2,3,4\n", "more than one column named 'ratio'"),
        ("angle,ratio,err\n", "no rows"),
        ("", "no header"),
        (b"\xd0\xcf\x11\xe0\0\0", "neither text nor"),
        (b"PK\x03\x04 cut short", "damaged"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(tc.InputError, match=message):
        read(tmp_path, text)


def test_decimal_settles_an_ambiguity(tmp_path):
    assert [read(tmp_path, "angle;ratio;err\n10;1,250;2\n", decimal=mark)[1] for mark in ",."] == [[1.25], [1250]]


def test_an_unknown_word_under_the_header_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(tc.TorchcalWarning, match="line 2 .*'lost'"):
        assert read(tmp_path, CLEAN.replace("err\n", "err\nlost,lost,lost\n")) == read(tmp_path, CLEAN)


def test_subtotals_are_left_out(tmp_path):
    text = "run,angle,ratio,err\na,1,2,1\na,2,5,1\na Total,3,7,2\nb,3,1,1\nb,5,2,1\nb Total,8,3,2\nGrand Total,11,10,4"
    assert read(tmp_path, text)[0] == [1, 2, 3, 5]


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_an_average_rating_is_no_summary_even_where_it_is_the_mean(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(1, 6, (90, 2)), columns=["x", "y"])
    frame["rating"] = rng.permutation(["good", "average", "n"] * 30)
    frame["note"] = [f"about the mean of {i}" for i in range(90)]
    frame.to_csv(tmp_path / "survey.csv", index=False)
    assert tc.Dataset.from_csv(tmp_path / "survey.csv").y.tolist() == frame.y.tolist()


def column(tmp_path, x, y=None, **options):
    rows = zip(x, y or range(len(x)), strict=True)
    (path := tmp_path / "run.csv").write_text("x;y\n" + "".join(f"{a};{b}\n" for a, b in rows), encoding="utf-8")
    return tc.Dataset.from_csv(path, **options)


@pytest.mark.parametrize(
    ("cell", "value", "error"),
    [
        ("1.23(4)", 1.23, 0.04),
        ("−1,234(56)e-3", -1.234e-3, 5.6e-5),
        ("12.3 (1.5)", 12.3, 1.5),
        ("370(20)", 370, 20),
        ("1.23 ± 0.04", 1.23, 0.04),
        ("1,5+/-0,25", 1.5, 0.25),
        ("1e3 +- 2e1", 1000, 20),
        ("(1.2 ± 0.1)E5", 1.2e5, 1e4),
    ],
)
def test_a_value_with_its_error(tmp_path, cell, value, error):
    data = column(tmp_path, [cell], [cell], decimal="," if "," in cell else None)
    assert [data.y, data.y_err, data.x, data.meta["x_err"]] == pytest.approx([value, error] * 2)


@pytest.mark.parametrize(
    ("cells", "options", "x", "unit", "origin"),
    [
        (["2024-03-01", "2024-02-27 12:00"], {}, [2.5, 0], "days", "2024-02-27 12:00:00"),
        (["02.01.2024", "03.02.2024"], {}, [0, 32], "days", "2024-01-02 00:00:00"),
        (["1/2/2024 6:00 PM", "1/13/2024 6:00 AM"], {}, [0, 10.5], "days", "2024-01-02 18:00:00"),
        (["1/2/2024", "13/2/2024"], {"time_origin": "2024-01-31"}, [1, 13], "days", "2024-01-31"),
        (["1/2/24", "2/2/24"], {"date_format": "%m/%d/%y"}, [0, 31], "days", "2024-01-02 00:00:00"),
        (["27-Feb-24", "Mar 1, 2024"], {}, [0, 3], "days", "2024-02-27 00:00:00"),
        (["2024-03-31T01:30+01:00", "2024-03-31T03:30+02:00"], {"time_unit": "hours"}, [0, 1], "hours", None),
        (["0:00:30.5", "25:00:00"], {}, [30.5, 90_000], "seconds", "00:00:00"),
        (["11:30 am", "12:15 pm"], {"time_unit": "minutes", "time_origin": "11:00"}, [30, 75], "minutes", "11:00"),
        (["01:30", "45:00"], {"date_format": "%M:%S"}, [90, 2700], "seconds", "00:00:00"),
    ],
)
def test_dates_and_times(tmp_path, cells, options, x, unit, origin):
    for data in (column(tmp_path, cells, **options), tc.Dataset.from_frame({"x": cells, "y": [0, 1]}, **options)):
        assert data.x.tolist() == x
        assert data.meta == {"x_unit": unit, "x_origin": origin or "2024-03-31 00:30:00"}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook(tmp_path):
    day = datetime.datetime(2024, 2, 28)
    rows = [["Run 7"], [], [None, "x", "y"], [None, day, 0.1 + 0.25], [None, day + datetime.timedelta(2), "1.5"]]
    path = workbook(tmp_path / "run.xlsx", notes=[["To do"]], first=[*rows, ["Total", None, 1.85]])
    data = tc.Dataset.from_csv(path)
    assert (data.x.tolist(), data.y.tolist()) == ([0, 2], [0.35, 1.5])
    workbook(path, first=rows, second=[["x", "y"], [datetime.timedelta(hours=30), 2], [datetime.time(0, 1), "#DIV/0!"]])
    with pytest.raises(tc.InputError, match=r"'first'.*'second'.*sheet="):
        tc.Dataset.from_csv(path)
    with pytest.raises(tc.InputError, match="sheet 'second', line 3, column 'y': '#DIV/0!'"):
        tc.Dataset.from_csv(path, sheet="second")


def test_a_formula_without_a_saved_value(tmp_path):
    with pytest.raises(tc.InputError, match=r"line 2, column 'y'.*formula"):
        tc.Dataset.from_csv(workbook(tmp_path / "run.xlsx", first=[["x", "y"], [1, "=A2"], [2, "=A3"]]))


def test_a_table_past_the_limits_is_refused_unread(tmp_path, monkeypatch):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(cells.MOST_BYTES + 1)
    with pytest.raises(tc.InputError, match="more than 1 GiB"):
        tc.Dataset.from_csv(path)
    path.write_text("x,y\n" + "1,2\n" * 10_000 + "," * 16_000 + "3")
    with pytest.raises(tc.InputError, match="10,001 rows by 16,001 columns"):
        tc.Dataset.from_csv(path)
    monkeypatch.setattr(cells, "MOST_BYTES", 10**5)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", bytes(10**6))
    with pytest.raises(tc.InputError, match="the limit for a table"):
        tc.Dataset.from_csv(path)


def test_a_frame_for_a_regression(tmp_path):
    (path := tmp_path / "trial.csv").write_text(
        "Trial 4, spring\nRate;100\n\nDose;arm;day;cured;weight\nmg;;;;kg\n"
        "1,5;a;1970-01-03;TRUE;70\n2;b;1970-01-05;FALSE;?\n3;a;1970-01-06;TRUE;72\n"
    )
    frame = FileFrame(path)
    assert list(frame) == ["Dose", "arm", "day", "cured", "weight"]
    found = [frame[name].tolist() for name in ("dose", "arm", "day", "cured")]
    assert found == [[1.5, 2, 3], ["a", "b", "a"], [2, 4, 5], [True, False, True]]
    with pytest.raises(tc.InputError, match="line 7, column 'weight'"):
        frame.require_sound("weight")


NOTES = st.sampled_from(["fine", "", "a, b; c", '5" pipe', "two\nlines", "é µ", "#4", "NA", "Max"])


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.integers(1, 10**9).map(lambda n: n / 1000)] * 3, NOTES), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (",", ","), (";", ","), (";", "."), ("\t", ","), ("|", "."), (" ", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([0, 1, 2]),
    st.sampled_from(["", "Run 7, second try\n\n", "# by the logger\n"]),
    st.booleans(),
)
def test_a_table_in_any_dialect_is_read_right(tmp_path, rows, style, encoding, newline, quoting, title, has_total):
    frame = pd.DataFrame(rows, columns=["angle", "ratio", "err", "note"]).replace({"note": {"": "-"}})
    expected = frame.iloc[:, :3].to_numpy().T.tolist()
    if has_total and len(rows) > 1:
        frame.loc[len(frame)] = [*frame.iloc[:, :3].sum().round(3), "Total"]
    text = title + frame.to_csv(sep=style[0], decimal=style[1], index=False, quoting=quoting, lineterminator="\n")
    try:
        found = read(tmp_path, text.replace("\n", newline).encode(encoding))
    except tc.InputError as error:
        assert (style[1] == "," and "thousands" in str(error)) or "of the other rows" in str(error)
    else:
        assert found == expected
        assert FileFrame(tmp_path / "run.csv")["ratio"].tolist() == expected[1]


def test_data_frames():
    frame = pd.DataFrame({"E": [1, 2], "Angle": [3, 4], "y": [5.0, 6.0], "name": ["a", "b"]})
    data = tc.Dataset.from_frame(frame, x=["E", "angle"], y_err=0.1)
    np.testing.assert_array_equal(data.x, [[1, 3], [2, 4]])
    for x, message in [
        (frame.name, "'x' must hold real numbers"),
        (np.ma.masked_equal([1, -999], -999), "x is NaN"),
        (pd.Series(pd.to_datetime(["2020-01-01", None])), "row 1 is missing"),
        (np.array([1j, 2]), "imaginary"),
        (frame.E[::-1], "in another order"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            tc.Dataset.from_frame({"x": x, "y": frame.y})


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,4\n",
        "a;b\n1,5;2\n3;4\n",
        ",a,b\n0,1.5,2\n1,3,4\n",
        "index,a,b\n7,1.5,2\n9,3,4\n",
        '"a" "b"\n"1" 1.5 2\n"2" 3 4\n',
        "0,1\n1.5,2\n3,4.0\n",
        "# z1 z2\n1.5 2\n3 4\n",
        "1.5, 2\n3, 4",
        "1,5 2\n3 4\n",
        "latents\n\n1.5  2\n3  4\n",
    ],
)
def test_a_matrix_with_or_without_a_header(tmp_path, text):
    (path := tmp_path / "z.csv").write_text(text)
    assert read_matrix(path)[1].tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize("text", ["nan,1.5\n3,4\n", "a,b\n1,x\n3,4\n", "1,2,3\n4,5,6\n7,8\n"])
def test_a_bad_row_of_a_matrix_is_never_taken_for_its_header(tmp_path, text):
    (path := tmp_path / "z.csv").write_text(text)
    with pytest.raises(tc.InputError, match="line"):
        read_matrix(path)


def test_row_numbers_are_no_coordinate(tmp_path):
    (path := tmp_path / "z.csv").write_text("frame,z\n" + "".join(f"{i},0.5\n" for i in range(10)))
    with pytest.raises(tc.InputError, match="counts its rows"):
        read_matrix(path)


def test_a_missing_column_shows_the_header_as_the_rows_split_it(tmp_path):
    (tmp_path / "a.csv").write_text("Cooling run\nTime (min);Temp (C);Error\n0;81,2;0,5\n")
    with pytest.raises(tc.InputError, match=r"'time', 'temp'. Line 2 has 'Time \(min\)', 'Temp \(C\)', 'Error'"):
        tc.Dataset.from_csv(tmp_path / "a.csv", x="time", y="temp")


def test_columns_given_apart_keep_their_masks_and_their_rows():
    with pytest.raises(tc.InputError, match="y is NaN"):
        tc.Dataset([1, 2], np.ma.masked_equal([1, -999], -999))
    with pytest.raises(tc.InputError, match="x has the rows of y in another order"):
        tc.Dataset(pd.Series([2, 1]).sort_values(), pd.Series([5, 6]))
