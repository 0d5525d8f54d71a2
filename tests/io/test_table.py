import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import torchcal as tc
from torchcal.io import read_matrix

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
        (CLEAN + "30,1\n", "line 4 has 2 field"),
        (CLEAN + "30,,1\n", "line 4, column 'ratio': the cell is empty"),
        (CLEAN + "Total,1,1\n", "line 4, column 'angle': 'Total'"),
        (CLEAN + "#REF!,1,1\n", "line 4, column 'angle'"),
        (CLEAN.replace("ratio", "rate"), "'ratio'.*Line 1 has 'angle', 'rate', 'err'"),
        ("angle,ratio,err,ratio\n1,2,3,4\n", "more than one column named 'ratio'"),
        ("angle,ratio,err\n", "no rows"),
        ("", "no header"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(tc.InputError, match=message):
        read(tmp_path, text)


def test_decimal_settles_an_ambiguity(tmp_path):
    assert [read(tmp_path, "angle;ratio;err\n10;1,250;2\n", decimal=mark)[1] for mark in ",."] == [[1.25], [1250]]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(*[st.floats(0, 1e9).map(lambda v: round(v, 3))] * 3), min_size=1, max_size=4),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), (" ", ".")]),
)
def test_a_table_is_read_right_or_refused(tmp_path, rows, style):
    frame = pd.DataFrame(rows, columns=["angle", "ratio", "err"])
    try:
        found = read(tmp_path, frame.to_csv(sep=style[0], decimal=style[1], index=False))
    except tc.InputError as error:
        assert style[1] == "," and "thousands" in str(error)
    else:
        assert found == frame.to_numpy().T.tolist()


def test_data_frames():
    frame = pd.DataFrame({"E": [1, 2], "Angle": [3, 4], "y": [5.0, 6.0], "name": ["a", "b"]})
    data = tc.Dataset.from_frame(frame, x=["E", "angle"], y_err=0.1)
    np.testing.assert_array_equal(data.x, [[1, 3], [2, 4]])
    for x, message in [
        (frame.name, "'x' must hold real numbers"),
        (np.ma.masked_equal([1, -999], -999), "x is NaN"),
        (pd.Series(pd.to_datetime(["2020-01-01", None])), "convert dates"),
        (np.array([1j, 2]), "imaginary"),
        (frame.E[::-1], "in another order"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            tc.Dataset.from_frame({"x": x, "y": frame.y})


@pytest.mark.parametrize(
    "text", ["1.5,2\n3,4\n", "a;b\n1,5;2\n3;4\n", ",a,b\n0,1.5,2\n1,3,4\n", "latents\n\n1.5  2\n3  4\n"]
)
def test_a_matrix_with_or_without_a_header(tmp_path, text):
    (path := tmp_path / "z.csv").write_text(text)
    assert read_matrix(path)[1].tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize("text", ["nan,1.5\n3,4\n", "a,b\n1,x\n3,4\n", "1,2,3\n4,5,6\n7,8\n"])
def test_a_bad_row_of_a_matrix_is_never_taken_for_its_header(tmp_path, text):
    (path := tmp_path / "z.csv").write_text(text)
    with pytest.raises(tc.InputError, match="line"):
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
