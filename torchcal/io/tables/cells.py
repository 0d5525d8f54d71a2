"""From a text file or a workbook to a grid of text."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Protocol
from unicodedata import normalize

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from torchcal.errors import InputError, brief
from torchcal.io.atomic import PathLike, user_path
from torchcal.io.tables.numbers import is_value
from torchcal.memory import require_entries

MOST_BYTES = 2**30
MOST_CELLS = 10**8
MOST_COLUMNS = 2**14  # as in a spreadsheet
HEAD = 300  # the lines in which a header is looked for

_SHEET_ROWS = 2**20
_DELIMITERS = "\t;|, "
_WORDS_PER_CELL = 15  # of memory, while a cell is a Python string
_SPACED_SIGN = re.compile(r" (±|\+/-) ")
_ZIP = b"PK\x03\x04"


class Grid(NamedTuple):
    """`cells` has the text of each row that is not blank, by line number. `lengths` counts the fields in each."""

    cells: pd.DataFrame
    lengths: pd.Series

    @classmethod
    def of(cls, fields: pd.DataFrame) -> "Grid":
        """From text, with nulls beyond the end of each row."""
        stripped = [[normalize("NFC", cell.strip()) for cell in row] for row in fields.to_numpy(object, na_value="").T]
        cells = pd.DataFrame(np.array(stripped, dtype=object).T.reshape(fields.shape), fields.index, dtype=object)
        return cls(cells, fields.notna().sum(axis=1)).where((cells != "").any(axis=1))

    def where(self, kept: pd.Series) -> "Grid":
        return Grid(self.cells.loc[kept], self.lengths.loc[kept])


class Reading(Protocol):
    """One way to take a file for a table: a delimiter, or one of its sheets."""

    name: str  # for messages

    @property
    def head(self) -> Grid: ...

    def below(self, line: int) -> Grid: ...


def readings(path: PathLike, sheet: str | None = None) -> "list[Delimited] | list[Sheet]":
    content = _content(path)
    if content.startswith(_ZIP):
        return _sheets(path, content, sheet)
    if sheet is not None:
        raise InputError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup if content else ""
    if text is None or "\0" in text:
        raise InputError(f"{path} is neither text nor an .xlsx workbook. Save it as one of those, uncompressed.")
    lines = io.StringIO(text, newline=None).read().rstrip("\n\x1a").split("\n")  # DOS ends a file with ^Z
    return [Delimited(str(path), lines, delimiter) for delimiter in _DELIMITERS]


def _content(path: PathLike) -> bytes:
    file = user_path(path)
    if file.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a table in it.")
    _require_bytes(path, file.stat().st_size)
    with file.open("rb") as stream:
        content = stream.read(-1 if file.is_file() else MOST_BYTES + 1)  # a pipe has no size
    _require_bytes(path, len(content))
    return content


def _require_bytes(path: PathLike, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path} holds more than {MOST_BYTES / 2**30:g} GiB, the limit for a table. Pass arrays.")


def _require_cells(name: str, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"{name} spans {rows:,} rows by {columns:,} columns, and the limit for a table is {MOST_COLUMNS:,} "
            f"columns and {MOST_CELLS:,} cells. Remove any stray cells, or pass arrays."
        )


class Delimited:
    def __init__(self, name: str, lines: list[str], delimiter: str) -> None:
        self.name = name
        self.lines = lines
        self.delimiter = delimiter

    @cached_property
    def head(self) -> Grid:
        """This may be the wrong delimiter, so nothing is refused yet."""
        lines = [line if line.count(self.delimiter) < MOST_COLUMNS else "" for line in self.lines[:HEAD]]
        return Grid.of(self._fields(lines, 1))

    def below(self, line: int) -> Grid:
        fields = self._fields(self.lines[line:], line + 1)
        self._require_no_row_in_quotes(fields)
        return Grid.of(fields)

    def _fields(self, lines: list[str], first_line: int) -> pd.DataFrame:
        if self.delimiter == " ":
            lines = [_SPACED_SIGN.sub(r"\1", " ".join(line.split())) for line in lines]
        widths = np.array([line.count(self.delimiter) + 1 for line in lines], dtype=int)
        is_remark = np.array([line.startswith("# ") for line in lines], dtype=bool)
        if not is_remark.all():  # a long remark must not widen every row
            is_long = is_remark & (widths > widths[~is_remark].max() + 1)
            lines = ["" if skipped else line for line, skipped in zip(lines, is_long, strict=True)]
            widths = widths[~is_long]
        width = int(widths.max(initial=1))
        _require_cells(self.name, len(lines), width)
        require_entries(_WORDS_PER_CELL * len(lines) * width, f"Reading {self.name}", "Pass arrays.")
        try:
            # A row with line breaks in its cells has more fields than any of its lines.
            has_quotes = any(line.count('"') % 2 for line in lines)
            fields = self._split(lines, 2 * width if has_quotes else width, csv.QUOTE_MINIMAL)
        except pd.errors.ParserError:  # a stray quotation mark
            try:
                fields = self._split(lines, width, csv.QUOTE_NONE).replace(r'^\s*"(.*)"\s*$', r"\1", regex=True)
            except pd.errors.ParserError as error:
                raise InputError(f"{self.name} is not a table: {error}.") from None
        spans = np.ones(len(fields), dtype=int)
        if len(fields) < len(lines):
            spans += fields.map(lambda cell: cell.count("\n"), na_action="ignore").sum(axis=1).to_numpy(int)
        return fields.set_axis(first_line + spans.cumsum() - spans)

    def _split(self, lines: list[str], width: int, quoting: int) -> pd.DataFrame:
        """Only pandas' Python engine tells a short row from one that ends in empty cells."""
        full_row = self.delimiter.join("-" * width)  # from a first row that was longer, pandas would make an index
        return pd.read_csv(
            io.StringIO("\n".join([full_row, full_row, *lines, ""])),
            sep=self.delimiter,
            header=None,
            dtype=object,
            engine="python",
            quoting=quoting,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).iloc[2:]

    def _require_no_row_in_quotes(self, fields: pd.DataFrame) -> None:
        """A cell may have line breaks, but two stray quotation marks would make one cell of the rows between them."""
        is_followed_closely = np.diff(fields.index, append=len(self.lines) + 1) == 1
        for line, row in fields.loc[~is_followed_closely].iterrows():
            for cell in row.dropna():
                parts = re.split(f"[{self.delimiter}\n]", cell)
                if "\n" in cell and len(parts) > row.count() and any(is_value(part.strip()) for part in parts):
                    raise InputError(
                        f"{self.name}, line {line}: a quotation mark opens a cell that runs on over what look like "
                        "more rows. Remove the mark, or put the cell's text on one line."
                    )


class Sheet:
    def __init__(self, name: str, title: str, rows: Iterable[tuple[object, ...]]) -> None:
        self.name = f"{name}, sheet {title!r}"
        self.title = title
        self.unread = self._texts(rows)
        self.rows: dict[int, list[str]] = {}

    @cached_property
    def head(self) -> Grid:
        self.rows.update(islice(self.unread, max(0, HEAD - len(self.rows))))
        return self._grid(0)

    def below(self, line: int) -> Grid:
        self.rows.update(self.unread)
        return self._grid(line)

    def _grid(self, after: int) -> Grid:
        rows = {line: row for line, row in self.rows.items() if line > after} or {after + 1: [""]}
        width = max(map(len, rows.values()))
        padded = [row + [""] * (width - len(row)) for row in rows.values()]
        return Grid.of(pd.DataFrame(padded, list(rows), dtype=object))

    def _texts(self, rows: Iterable[tuple[object, ...]]) -> Iterator[tuple[int, list[str]]]:
        count = width = 0
        with _as_workbook(self.name):
            for line, values in enumerate(rows, 1):
                if line > _SHEET_ROWS:
                    raise ValueError("it has more rows than a sheet can")
                texts = list(map(_text, values))
                while texts and not texts[-1]:
                    texts.pop()
                if texts:
                    width = max(width, len(texts))
                    count += 1
                    _require_cells(self.name, count, width)
                    yield line, texts


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if value is None else str(value)


def _sheets(path: PathLike, content: bytes, wanted: str | None) -> list[Sheet]:
    import openpyxl  # slow to import

    with _as_workbook(str(path)):
        _require_bytes(path, sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()))
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    sheets = []
    for sheet in book.worksheets:
        if wanted in (None, sheet.title):
            sheet.reset_dimensions()  # some programs state them wrongly, which would cut rows off
            sheets.append(Sheet(str(path), sheet.title, sheet.iter_rows(values_only=True)))
    if not sheets:
        raise InputError(f"{path} has no sheet {wanted!r}. It has {book.sheetnames}.")
    return sheets


@contextmanager
def _as_workbook(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{name} is damaged, or is not an .xlsx workbook ({brief(error)}).") from error
