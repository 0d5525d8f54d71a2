"""The one reader of delimited text, as people and spreadsheets save it."""

import csv
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.io.atomic import PathLike, user_path
from torchcal.io.frames import HasColumns, real_tensor, require_aligned

_DELIMITERS = "\t;|, "
_PREAMBLE = 200  # the lines in which a header is looked for
_NUMBER = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eEdD][+-]?\d+)?", re.A
    )
    for mark, group in (".,", ",.")
}
_TYPED = str.maketrans({"−": "-", "–": "-", "\u00a0": " ", "\u202f": " ", "’": "'"})


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_columns(
    source: PathLike | HasColumns | Mapping[str, ArrayLike], names: Sequence[str], decimal: str | None = None
) -> dict[str, np.ndarray]:
    """The named numeric columns of a text file or a data frame. Letter case and outer spaces in names do not matter."""
    if not isinstance(source, str | os.PathLike):
        return _frame_columns(source, names)
    lines = _text(source)
    header, rows = _below_header(source, lines, names)
    places = [_place(name, header.cells, source) for name in names]
    return dict(zip(names, _numbers(source, rows, places, header.cells, decimal).T, strict=True))


def read_matrix(path: str | PathLike, decimal: str | None = None) -> tuple[list[str] | None, np.ndarray]:
    """The header, if there is one, and the values of a table of numbers alone. An unnamed first column is an index."""
    lines = _text(path)
    rows = _split(path, lines, _delimiter(path, lines))
    # A full row with any number in it is data, so that a bad cell in the first row cannot turn it into the header.
    full = [i for i, row in enumerate(rows) if len(row.cells) == len(rows[-1].cells) and not _is_comment(row)]
    start = next((i for i in full if any(_is_number(cell) or _key(cell) == "nan" for cell in rows[i].cells)), None)
    if start is None:
        raise InputError(f"{path} has no row of numbers.")
    if start and all(map(_is_number, rows[start - 1].cells)):
        raise InputError(f"{path}: lines {rows[start - 1].number} and {rows[start].number} differ in length.")
    above = _trimmed(rows[start - 1].cells) if start else []
    first = rows[start].cells
    header = above if len(_trimmed(first)) <= len(above) <= len(first) else None
    width = len(header or _trimmed(first))
    labels = header or [str(i + 1) for i in range(width)]
    places = list(range(1 if header and not header[0] else 0, width))
    values = _numbers(path, [row for row in rows[start:] if not _is_comment(row)], places, labels, decimal)
    return header and [header[i] for i in places], values


def _text(path: str | PathLike) -> list[str]:
    try:
        return user_path(path).read_text(encoding="utf-8-sig").rstrip().split("\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as CSV UTF-8."
        ) from None


def _split(path: PathLike, lines: list[str], delimiter: str) -> list[Line]:
    """The lines that are not blank."""
    text = (line.replace("\t", " ").strip() + "\n" if delimiter == " " else line + "\n" for line in lines)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None
    return [row for row in rows if any(row.cells)]


def _delimiter(path: PathLike, lines: list[str]) -> str:
    """The first that splits one of the last lines."""
    return next((d for d in _DELIMITERS if any(len(row.cells) > 1 for row in _split(path, lines[-3:], d))), ",")


def _key(name: object) -> str:
    return " ".join(str(name).lstrip("#").casefold().split())


def _below_header(path: PathLike, lines: list[str], names: Sequence[str]) -> tuple[Line, list[Line]]:
    """The header is the last line before the numbers that has all the names, under the delimiter that splits it."""
    wanted = {_key(name) for name in names}
    for delimiter in _DELIMITERS:
        found = None
        for row in _split(path, lines[:_PREAMBLE], delimiter):
            cells = row.cells[1:] if delimiter == " " and row.cells[0] == "#" else row.cells
            if wanted <= set(map(_key, cells)):
                found = Line(row.number, cells)
            elif found and any(map(_is_number, cells)) and not _is_comment(row):
                break
        if found:
            rows = [row for row in _split(path, lines, delimiter) if row.number > found.number]
            rows = [row for row in rows if row.cells != found.cells and not _is_comment(row)]
            has_units = bool(rows) and len(rows[0].cells) == len(found.cells) and all(map(_is_unit, rows[0].cells))
            return found, rows[has_units:]
    # For the message: the line with most of the names, as split by the delimiter that fits the numbers.
    rows = _split(path, lines[:_PREAMBLE], _delimiter(path, lines))
    rows = [row for row in rows if not all(map(_is_number, row.cells))]
    seen = max(rows, key=lambda row: (len(wanted & set(map(_key, row.cells))), len(row.cells)), default=Line(0, []))
    missing = [name for name in names if _key(name) not in set(map(_key, seen.cells))]
    nearest = f" Line {seen.number} has {', '.join(map(repr, seen.cells[:20]))}." if seen.cells else ""
    raise InputError(f"{path} has no header with the column(s) {', '.join(map(repr, missing))}.{nearest}")


def _place(name: str, header: Sequence[Any], source: object) -> int:
    exact = [i for i, cell in enumerate(header) if cell == name]
    places = exact or [i for i, cell in enumerate(header) if _key(cell) == _key(name)]
    if len(places) != 1:
        cause = "more than one column" if places else "no column"
        raise InputError(f"{source} has {cause} named {name!r}. Its columns are {', '.join(map(str, header))}.")
    return places[0]


def _is_comment(row: Line) -> bool:
    return re.match(r"#(?![A-Z/0]+[!?]|N/A|\d)", row.cells[0]) is not None  # not a spreadsheet's #REF!, nor a run's #3


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.translate(_TYPED)) for pattern in _NUMBER.values())


def _is_unit(cell: str) -> bool:
    """Such as "1/s" or "10^3 kg", and not a damaged or missing value, such as "<0.1", "1.2(3)" or "NaN"."""
    return not _is_number(cell) and not re.match(
        r"\W*(?!1/|10\^)\d|[+-]?(nan|inf|n/a|\?+)$|#[A-Z]", cell, re.IGNORECASE
    )


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(i for i, cell in enumerate(cells) if cell) + 1]


def _numbers(path: PathLike, rows: list[Line], places: list[int], header: list[str], decimal: str | None) -> np.ndarray:
    if decimal not in (None, *_NUMBER):
        raise InputError(f'decimal is "." or ",", not {decimal!r}.')
    if not rows:
        raise InputError(f"{path} has no rows below its header.")
    width = len(_trimmed(header))
    usual = max(Counter(len(row.cells) for row in rows).most_common(1)[0][0], width)
    for row in rows:
        if len(_trimmed(row.cells)) > max(width, len(header)) or not min(width, usual) <= len(row.cells) <= usual:
            raise InputError(
                f"{path}, line {row.number} has {len(row.cells)} field(s) under a header of {width}. "
                "Fill or remove it; between commas, a decimal comma needs quotation marks."
            )
    cells = [(row.number, header[i], row.cells[i].translate(_TYPED)) for row in rows for i in places]
    mark = decimal or _decimal_mark(path, cells)
    plain = str.maketrans({" ": None, "'": None, "," if mark == "." else ".": None, mark: ".", "d": "e", "D": "e"})
    for number, column, cell in cells:
        if not _NUMBER[mark].fullmatch(cell):
            found = f"{cell!r} is not a number with the decimal mark {mark!r}" if cell else "the cell is empty"
            raise InputError(f"{path}, line {number}, column {column!r}: {found}. Correct it, or remove the row.")
    return np.array([float(cell.translate(plain)) for _, _, cell in cells]).reshape(len(rows), len(places))


def _decimal_mark(path: PathLike, cells: list[tuple[int, str, str]]) -> str:
    """The first cell that can be read only one way decides. Failing that, 1.234 has a point, and 1,234 is ambiguous."""
    for _, _, cell in cells:
        if len(marks := [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]) == 1:
            decided = marks[0]
            break
    else:
        decided = None
    other = "." if decided == "," else ","
    for number, column, cell in cells:
        # A lone other mark may as well be a decimal typed the other way.
        if cell.count(other) == 1 and not (decided and decided in cell) and _is_number(cell):
            raise InputError(
                f"{path}, line {number}, column {column!r}: the {other!r} in {cell!r} could be a decimal mark or "
                'separate thousands. Use one decimal mark throughout, or pass decimal="." or decimal=",".'
            )
    return decided or "."


def _frame_columns(frame: HasColumns | Mapping[str, ArrayLike], names: Sequence[str]) -> dict[str, np.ndarray]:
    header = list(frame.columns if isinstance(frame, HasColumns) else frame)
    columns = {name: frame[header[_place(name, header, "The data frame")]] for name in names}
    require_aligned(**columns)
    return {name: as_numpy(real_tensor(values, f"The column {name!r}")) for name, values in columns.items()}
