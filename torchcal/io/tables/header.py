"""Where in a file the table is: under which delimiter or on which sheet, and below which line."""

import re
from collections.abc import Sequence
from itertools import groupby
from statistics import mode
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from torchcal.errors import InputError
from torchcal.io.tables.cells import Delimited, Reading, Sheet
from torchcal.io.tables.numbers import is_missing, is_value
from torchcal.io.tables.rows import is_unit


class Row(NamedTuple):
    line: int
    cells: list[str]  # as many as it has fields

    @property
    def width(self) -> int:
        """Without the empty cells at its end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)

    @property
    def is_text(self) -> bool:
        return not any(map(is_value, self.cells)) and not all(is_missing(cell) for cell in self.cells if cell)


class Header(NamedTuple):
    """The data are below `names.line`. A table without names has no cells there."""

    reading: Reading
    names: Row


def key(name: object) -> str:
    """Letter case and spaces do not tell names apart."""
    return " ".join(normalize("NFKC", str(name)).lstrip("#").casefold().split())


def place(name: str, names: Sequence[object], source: object) -> int:
    exact = [i for i, cell in enumerate(names) if cell == name]
    places = exact or [i for i, cell in enumerate(names) if key(cell) == key(name)]
    if len(places) != 1:
        cause = "more than one column" if places else "no column"
        raise InputError(f"{source} has {cause} named {name!r}. Its columns are {', '.join(map(str, names[:30]))}.")
    return places[0]


def header_with(names: Sequence[str], readings: Sequence[Delimited] | Sequence[Sheet]) -> Header:
    """The last line before the values that has all the names."""
    wanted = set(map(key, names))
    headers = []
    for reading in readings:
        found = None
        for row in _rows(reading):
            if wanted <= set(map(key, row.cells)):
                found = row
            elif found and not row.is_text and not _is_remark(row):
                break
        if found:
            headers.append(Header(reading, found))
            if isinstance(reading, Delimited):
                break
    if headers:
        return _only(headers)
    rows = [row for reading in _likeliest(readings) for row in _rows(reading) if not all(map(is_value, row.cells))]
    nearest = max(rows, key=lambda row: (len(wanted & set(map(key, row.cells))), row.width), default=Row(0, []))
    missing = [name for name in names if key(name) not in set(map(key, nearest.cells))]
    seen = f" Line {nearest.line} has {', '.join(repr(cell[:40]) for cell in nearest.cells[:20])}." if rows else ""
    raise InputError(f"{readings[0].name} has no header with the column(s) {', '.join(map(repr, missing))}.{seen}")


def any_header(readings: Sequence[Delimited] | Sequence[Sheet]) -> Header:
    """For a table whose names are not known beforehand: the line of text, if any, that heads its values."""
    headers = [Header(reading, names) for reading in _likeliest(readings) if (names := _above_values(_rows(reading)))]
    if not headers:
        raise InputError(f"{readings[0].name} has no row of numbers.")
    return _only(headers)


def _only(headers: list[Header]) -> Header:
    if len(headers) > 1:
        raise InputError(
            f"There is such a table both in {headers[0].reading.name} and in {headers[1].reading.name}. "
            "Choose one with sheet=, or save it in a file of its own."
        )
    return headers[0]


def _rows(reading: Reading) -> list[Row]:
    cells, lengths = reading.head()
    rows = [Row(line, list(row[:n])) for line, row, n in zip(cells.index, cells.to_numpy(), lengths, strict=True)]
    if isinstance(reading, Delimited) and reading.delimiter == " ":  # numpy.savetxt writes "# x y"
        return [Row(row.line, ["#" + row.cells[1], *row.cells[2:]]) if _is_spaced(row) else row for row in rows]
    return rows


def _is_spaced(row: Row) -> bool:
    return row.cells[0] == "#" and len(row.cells) > 1


def _is_remark(row: Row) -> bool:
    return row.cells[0].startswith("#") and sum(map(is_value, row.cells[1:])) == 0


def _likeliest(readings: Sequence[Delimited] | Sequence[Sheet]) -> Sequence[Reading]:
    """Every sheet, or else the delimiter that splits the most lines in a row alike."""
    texts = [reading for reading in readings if isinstance(reading, Delimited)]
    if not texts:
        return readings

    def run(reading: Delimited) -> float:
        rows = [row for row in _rows(reading) if not _is_remark(row)]
        alike = [list(same) for width, same in groupby(rows, lambda row: len(row.cells)) if width > 1]
        # Spaces also split titles, and the cells of other delimiters, but then give few whole values.
        return max((sum(1 + np.mean([*map(is_value, row.cells)]) for row in same) for same in alike), default=0)

    best = max(texts, key=run)
    has_one_column = 2 * sum(len(row.cells) > 1 for row in _rows(best)) <= len(_rows(best)) and run(best) < 3
    return [texts[0] if has_one_column else best]


def _above_values(rows: list[Row]) -> Row | None:
    """A damaged first row must stay among the data, where it is reported, and not become the header or a title."""
    with_values = [row for row in rows if any(map(is_value, row.cells)) and not _is_remark(row)]
    with_values = [row for row in with_values if not row.cells[0].startswith("#")] or with_values
    if not with_values:
        return None
    width = mode(row.width for row in reversed(with_values))
    full = [row for row in with_values if row.width == width]
    numeric = np.flatnonzero(np.mean([[*map(is_value, row.cells[:width])] for row in full], axis=0) >= 0.5)
    first = next((row for row in full if 2 * sum(is_value(row.cells[i]) for i in numeric) > len(numeric)), full[0])
    if _counts_columns(first) and not all(re.fullmatch("[0-9]*", cell) for cell in full[-1].cells):
        return first
    above = [row for row in rows if row.line < first.line]
    texts = [row for row in above if row.is_text and row.width >= width - (width > 2)]
    texts = [row for row in texts if not _is_remark(row) or row.width == width]
    if names := [row for row in texts if not _are_units(row)] or texts:
        plain = [row for row in names if not _is_remark(row)]
        return max(reversed(plain or names), key=lambda row: len(set(row.cells[:width]) - {""}))
    damaged = [row for row in above if is_value(row.cells[0]) or (row.width == width and not _is_remark(row))]
    return Row((damaged or [first])[0].line - 1, [])


def _counts_columns(row: Row) -> bool:
    """pandas names the columns of a matrix 0, 1, 2 and so on."""
    names = row.cells[1:] if not row.cells[0] else row.cells
    return len(row.cells) > 1 and names == [str(i) for i in range(len(names))]


def _are_units(row: Row) -> bool:
    return all(map(is_unit, row.cells))
