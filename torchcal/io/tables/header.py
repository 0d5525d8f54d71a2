"""Where in a file the table is: under which delimiter or on which sheet, and below which line."""

import re
from collections.abc import Sequence
from itertools import groupby
from statistics import mode
from typing import NamedTuple
from unicodedata import normalize

from torchcal.errors import InputError
from torchcal.io.tables.cells import Delimited, Reading, Sheet
from torchcal.io.tables.numbers import is_missing, is_value
from torchcal.io.tables.rows import is_unit

_HALF = 0.5
_TWO_ROWS = 3  # the score of a header and one row of values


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
    cells, lengths = reading.head
    rows = [Row(line, list(row[:n])) for line, row, n in zip(cells.index, cells.to_numpy(), lengths, strict=True)]
    if isinstance(reading, Delimited) and reading.delimiter == " ":  # numpy.savetxt writes "# x y"
        return [Row(row.line, ["#" + row.cells[1], *row.cells[2:]]) if _is_spaced(row) else row for row in rows]
    return rows


def _is_spaced(row: Row) -> bool:
    return row.cells[0] == "#" and len(row.cells) > 1


def _is_remark(row: Row) -> bool:
    return row.cells[0].startswith("#") and sum(map(is_value, row.cells[1:])) == 0


def _likeliest(readings: Sequence[Delimited] | Sequence[Sheet]) -> Sequence[Reading]:
    """Every sheet, or else the one delimiter that makes the best table."""
    texts = [reading for reading in readings if isinstance(reading, Delimited)]
    if not texts:
        return readings
    best = max(texts, key=_likeness_to_a_table)
    # If it splits no more than a title, there is one column, and the first delimiter leaves that whole.
    is_split = [len(row.cells) > 1 for row in _rows(best)]
    splits_a_title = sum(is_split) <= len(is_split) / 2 and _likeness_to_a_table(best) < _TWO_ROWS
    return [texts[0] if splits_a_title else best]


def _likeness_to_a_table(reading: Delimited) -> float:
    """The score of the best run of lines that split into equally many fields.

    A line counts 1, and up to 1 more for the share of its fields that are values, which a wrong delimiter cuts up.
    """
    rows = [row for row in _rows(reading) if not _is_remark(row)]
    runs = [list(run) for fields, run in groupby(rows, lambda row: len(row.cells)) if fields > 1]
    return max((sum(1 + _share_of_values(row.cells) for row in run) for run in runs), default=0)


def _share_of_values(cells: Sequence[str]) -> float:
    return sum(map(is_value, cells)) / max(len(cells), 1)


def _above_values(rows: list[Row]) -> Row | None:
    """The header. If there is none it is an empty row just above the data, and if there are no values, None."""
    if not (typical := _typical_rows(rows)):
        return None
    first = _first_of_data(typical)
    holds_whole_numbers = all(re.fullmatch("[0-9]*", cell) for cell in typical[-1].cells)
    if _counts_columns(first) and not holds_whole_numbers:
        return first
    above = [row for row in rows if row.line < first.line]
    if names := _names_among(above, first.width):
        return names
    # A damaged first row must stay among the data, where it is reported, and not pass for a title.
    damaged = [row for row in above if is_value(row.cells[0]) or (row.width == first.width and not _is_remark(row))]
    return Row((damaged or [first])[0].line - 1, [])


def _typical_rows(rows: list[Row]) -> list[Row]:
    """Those with values and of the commonest width. A tie goes to the last, since details come above a table."""
    with_values = [row for row in rows if any(map(is_value, row.cells)) and not _is_remark(row)]
    with_values = [row for row in with_values if not row.cells[0].startswith("#")] or with_values
    width = mode(row.width for row in reversed(with_values)) if with_values else 0
    return [row for row in with_values if row.width == width]


def _first_of_data(rows: list[Row]) -> Row:
    """The first with values in most of the columns that mostly hold them. A detail such as "Rate,100" has too few."""
    columns = zip(*(row.cells for row in rows), strict=False)
    numeric = [i for i, column in enumerate(columns) if _share_of_values(column) >= _HALF]
    return next((row for row in rows if _share_of_values([row.cells[i] for i in numeric]) > _HALF), rows[0])


def _names_among(above: list[Row], width: int) -> Row | None:
    """Of the lines of text that span the table, the likeliest to name its columns."""
    # The rows may have one field more, such as R's row names. Of two columns, one field is rather a title.
    narrowest = width - 1 if width > 2 else width
    spanning = [row for row in above if row.is_text and row.width >= narrowest]
    candidates = [row for row in spanning if not _is_remark(row) or row.width == width]
    candidates = [row for row in candidates if not _are_units(row)] or candidates
    candidates = [row for row in candidates if not _is_remark(row)] or candidates
    # A line that groups the columns repeats its names or has gaps. A tie goes to the last line.
    return max(reversed(candidates), key=lambda row: len(set(row.cells[:width]) - {""}), default=None)


def _counts_columns(row: Row) -> bool:
    """pandas names the columns of a matrix 0, 1, 2 and so on."""
    names = row.cells[1:] if not row.cells[0] else row.cells
    return len(row.cells) > 1 and names == [str(i) for i in range(len(names))]


def _are_units(row: Row) -> bool:
    return all(map(is_unit, row.cells))
