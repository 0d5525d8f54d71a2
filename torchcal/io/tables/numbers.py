"""Numbers as they are typed: with either decimal mark, grouped digits, and perhaps an error."""

import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from uncertainties import ufloat_fromstr

from torchcal.io.tables.times import is_time

_TYPED = str.maketrans({"−": "-", "–": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "’": "'"})
_EXPONENT = r"(?:[eEdD][+-]?[0-9]+)?"
_LONGEST = 400  # characters: the largest float, written out


def _pattern(mark: str, group: str) -> str:
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+)"
    return rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"


def _with_error(number: str) -> str:
    """1.23(4), 1.23(4)e-5, 1.23 ± 0.04 and (1.23 ± 0.04)e-5."""
    spread = rf"{number} *(?:±|\+/?-) *(?![+-]){number}"
    return rf"{number} ?\((?![+-]){number}\){_EXPONENT}|{spread}|\({spread}\){_EXPONENT}"


MARKS = {".": ",", ",": "."}  # each decimal mark, and the one that then separates thousands
_NUMBER = {mark: re.compile(_pattern(mark, group)) for mark, group in MARKS.items()}
_WITH_ERROR = {mark: re.compile(_with_error(number.pattern)) for mark, number in _NUMBER.items()}
_PLAIN = {
    mark: str.maketrans({" ": None, "'": None, group: None, mark: ".", "d": "e", "D": "e"})
    for mark, group in MARKS.items()
}
_NOT_AS_PYTHON_WRITES = re.compile(r"[^0-9eE+.\-]")
_MISSING = re.compile(
    r"(?!nA$)(?i:n/?a|n\.?[ad]\.?|[+-]?(?:nan|nat|inf(?:inity)?)|null|none|nil|<na>|missing|unknown|tbd|\?+|\.|\*+)"
    r"|#+|#N/A|#[A-Z/0]+[!?]"  # a spreadsheet's errors
)


def marks_of(cell: str) -> list[str]:
    """The decimal marks under which it is a number."""
    cell = cell.translate(_TYPED)
    if len(cell) > _LONGEST:
        return []
    return [mark for mark in MARKS if _NUMBER[mark].fullmatch(cell) or _WITH_ERROR[mark].fullmatch(cell)]


def is_value(cell: str) -> bool:
    return bool(marks_of(cell)) or is_time(cell)


def is_missing(cell: str) -> bool:
    """Whether it is a word or a sign that stands for a value."""
    return _MISSING.fullmatch(cell) is not None


def evident_mark(cells: Iterable[str]) -> str | None:
    """That of the first cell which can be read only one way."""
    marked = (marks_of(cell) for cell in cells if "." in cell or "," in cell)
    return next((marks[0] for marks in marked if len(marks) == 1), None)


def in_doubt(cells: np.ndarray, mark: str) -> np.ndarray:
    """A lone mark of the other kind may separate thousands, or be a decimal mark typed the other way."""
    other = MARKS[mark]
    if any(other in cell and mark in cell for cell in cells):  # the column shows that it groups its digits
        return np.zeros(len(cells), dtype=bool)
    return np.array([other in cell and mark not in cell and other in marks_of(cell) for cell in cells], dtype=bool)


def parsed(cells: np.ndarray, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """The values and the errors, with NaN wherever there is none."""
    values, errors = np.full((2, len(cells)), np.nan)
    if mark == "." and not _NOT_AS_PYTHON_WRITES.search("".join(cells)):
        with suppress(ValueError):  # the usual column, read at once
            return cells.astype(float), errors
    for i, typed in enumerate(cells):
        if len(cell := typed.translate(_TYPED)) > _LONGEST:
            continue
        if _NUMBER[mark].fullmatch(cell):
            values[i] = float(cell.translate(_PLAIN[mark]))
        elif _WITH_ERROR[mark].fullmatch(cell):
            values[i], errors[i] = _value_and_error(cell.translate(_PLAIN[mark]))
    return values, errors


def _value_and_error(text: str) -> tuple[float, float]:
    text = re.sub(r"\+/?-", "±", text)
    try:
        if "±" in text and not text.startswith("("):  # the library warns of an error of zero
            value, error = map(float, text.split("±"))
            return value, error
        number = ufloat_fromstr(text)
    except (ValueError, OverflowError):
        return np.nan, np.nan
    return number.nominal_value, number.std_dev
