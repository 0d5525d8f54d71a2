"""Whatever text our parsers are given, they return a result or raise an InputError, within a cap on memory and work."""

import sys
import tracemalloc
import warnings
from contextlib import contextmanager, suppress

import pytest
from exfor_text import entry, subentry
from hypothesis import given, settings
from hypothesis import strategies as st

import torchcal as tc
from torchcal.formula.parsing import parse
from torchcal.io.tables import FileFrame, read_matrix

MOST_BYTES = 10**8
MOST_SECONDS = 20  # of CPU time. It catches a hang, where a result takes milliseconds

TABLE = (
    'Run 7\nrun,x,y,note\n,d,V,\na,2024-01-02,1.5(2),"b, c"\n#b,2024-01-03,2.5(1),\nc,2024-01-05,3e0(1),d\nSum,,7.0,\n'
)
MATRIX = "0;1\n1,5;2\n3;4,25\n5;1\n"
ENTRY = entry(
    subentry(
        {"ANG-CM ADEG": [20.0, 60.0], "DATA-CM MB/SR": [1000.0, 100.0], "ERR-T PER-CENT": [5.0, 6.0]},
        {"MONIT B": 2.0, "MONIT-ERR MB": 60.0},
        bib=["ERR-ANALYS (ERR-1,1.,3.,F) Normalisation"],
    ),
    common={"EN MEV": 14.0},
)
FORMULA = "y ~ a*b + s(x, k=5, by=g) + te(x, z, k=(4, 5), period=[None, 2]) + re(`a b`) + offset(w) - 1"
PIECES = [
    *",;\t|\n\r \"'#()[]{}`~+-*/:.=^%±0919eEx\0é",
    *["NA", "Total", "mean", "1e999", "-1e308", "12:30", "1/2/2024", "0000-00-00", "9999-12-31", "999999:00:00", "()"],
    *["END", "COS", "ERR", "s(", "k=", "None", "lambda", "%in%"],
]


@st.composite
def garbled(draw, text):
    """Pieces are put in, written over it or repeated, and stretches are cut."""
    for _ in range(draw(st.integers(1, 4))):
        place = draw(st.integers(0, len(text)))
        piece = draw(st.sampled_from(PIECES)) * draw(st.sampled_from([0, 1, 1, 1, 1, 2, 300]))
        text = text[:place] + piece + text[place + draw(st.sampled_from([0, len(piece), 1, 11, 10**6])) :]
    return text


@contextmanager
def capped():
    signal = pytest.importorskip("signal")
    if sys.platform == "win32":
        pytest.skip("it has no timer of CPU time")
    handler = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("The parser does not finish."))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    tracemalloc.start()
    try:
        with suppress(tc.InputError), warnings.catch_warnings(action="ignore"):
            yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def table(path, text):
    path.write_text(text, encoding="utf-8")
    for read in (tc.Dataset.from_csv, FileFrame, read_matrix):
        with capped():
            read(path)


def exfor(path, text):
    path.write_text(text, encoding="utf-8")
    with capped():
        tc.reactions.read_exfor(path)


def formula(_, text):
    with capped():
        parse(text)


PARSERS = {
    "table": (table, garbled(TABLE) | garbled(MATRIX), 20),
    "exfor": (exfor, garbled(ENTRY), 150),
    "formula": (formula, garbled(FORMULA), 60),
}


@pytest.mark.parametrize("effort", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PARSERS)
def test_garbled_input(name, effort, tmp_path):
    read, texts, count = PARSERS[name]

    @settings(max_examples=effort * count)
    @given(texts)
    def check(text):
        read(tmp_path / "input.txt", text)

    check()
