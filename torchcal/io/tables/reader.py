"""A table's columns, for data sets, regressions and latents."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.io.atomic import PathLike
from torchcal.io.frames import HasColumns, real_tensor, require_aligned
from torchcal.io.tables import numbers, times
from torchcal.io.tables.cells import readings
from torchcal.io.tables.header import Header, any_header, header_with, place
from torchcal.io.tables.rows import counts_up, data_rows, has_row_numbers, value_columns
from torchcal.io.tables.summaries import without_summaries

_EPOCH = "1970-01-01"
_INDEX = re.compile(r"index|idx|id|uid|row|particle|unnamed: 0", re.IGNORECASE)
_FEWEST_COUNTED = 10  # rows, below which 0, 1, 2 may well be a grid of targets
_TRUTHS = {"true": True, "false": False}


class Column(NamedTuple):
    """`values` are floats, datetimes or timedeltas. `errors` are those written with them, as in 1.23(4), if any."""

    values: np.ndarray
    errors: np.ndarray | None = None


class _Cells:
    """The text of a table's measurements. `text` has the numbers of their lines as its index."""

    def __init__(self, text: pd.DataFrame, names: list[str], source: str, counted_in: str = "line") -> None:
        self.text = text
        self.names = names
        self.source = source
        self.counted_in = counted_in

    @classmethod
    def below(cls, header: Header, decimal: str | None) -> "_Cells":
        if decimal not in (None, *numbers.MARKS):
            raise InputError(f'decimal is "." or ",", not {decimal!r}.')
        reading, (line, names) = header
        grid = reading.below(line)
        if names and has_row_numbers(reading, grid, len(names)):
            names = ["", *names]
        table = cls(data_rows(grid, names, reading.name), names, reading.name)
        table.names = [name.lstrip("#").strip() or name for name in names[:1]] + names[1:]
        table.names = table.names or [str(i + 1) for i in range(table.text.shape[1])]
        table.text = without_summaries(table.text, table.numeric, decimal or table.usual_mark, reading.name)
        return table

    @cached_property
    def numeric(self) -> list[int]:
        return value_columns(self.text)

    @cached_property
    def usual_mark(self) -> str:
        return numbers.evident_mark(self.text.iloc[:, self.numeric].to_numpy().flat) or "."

    def columns(self, places: Sequence[int], decimal: str | None, date_format: str | None = None) -> list[Column]:
        """The first of these cells that can be read only one way decides their decimal mark."""
        mark = decimal or numbers.evident_mark(self.text.iloc[:, list(places)].to_numpy().flat) or self.usual_mark
        return [self._column(i, mark, decimal is not None, date_format) for i in places]

    def _column(self, i: int, mark: str, is_mark_given: bool, date_format: str | None) -> Column:
        cells = self.text.iloc[:, i].to_numpy()
        if date_format is not None or times.is_time(next(filter(numbers.is_value, cells), "")):
            return Column(self._times(i, date_format))
        if not is_mark_given and (doubtful := numbers.in_doubt(cells, mark)).any():
            raise self._error(
                int(doubtful.argmax()),
                i,
                f"has a {numbers.MARKS[mark]!r} that could be a decimal mark or separate thousands. Use one decimal "
                'mark throughout, or pass decimal="." or decimal=","',
            )
        values, errors = numbers.parsed(cells, mark)
        self._require_all(np.isfinite(values), i, f"is not a number with the decimal mark {mark!r}")
        if np.isnan(errors).all():
            return Column(values)
        self._require_all(np.isfinite(errors), i, "has no error, and others in its column do")
        return Column(values, errors)

    def _times(self, i: int, date_format: str | None) -> np.ndarray:
        try:
            values = times.parsed(self.text.iloc[:, i].to_numpy(), date_format)
        except times.UnclearError as error:
            raise self._error(error.place, i, str(error)) from None
        form = "like the others" if date_format is None else f"in the format {date_format!r}"
        self._require_all(~np.isnat(values), i, f"is not a date or a time {form}")
        return values

    def _require_all(self, is_valid: np.ndarray, i: int, fault: str) -> None:
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise self._error(
                row, i, f"{fault if self.text.iat[row, i] else 'is empty'}. Correct it, or remove the row"
            )

    def _error(self, row: int, i: int, fault: str) -> InputError:
        where = f"{self.source}, {self.counted_in} {self.text.index[row]}, column {self.names[i]!r}"
        cell = self.text.iat[row, i]
        return InputError(f"{where}: {repr(cell[:60]) if cell else 'the cell'} {fault}.")


def read_columns(
    source: PathLike | HasColumns | Mapping[str, ArrayLike],
    names: Sequence[str],
    decimal: str | None = None,
    sheet: str | None = None,
    date_formats: Mapping[str, str | None] | None = None,
) -> dict[str, Column]:
    """The named columns of a file or a data frame. Those in `date_formats` are times, written that way."""
    formats = date_formats or {}
    if not isinstance(source, str | os.PathLike):
        header = list(source.columns if isinstance(source, HasColumns) else source)
        given = {name: source[header[place(name, header, "The data frame")]] for name in names}
        require_aligned(**given)
        return {name: _in_memory(values, name, formats.get(name)) for name, values in given.items()}
    table = _Cells.below(header_with(names, readings(source, sheet)), decimal)
    places = {name: place(name, table.names, table.source) for name in names}
    plain = [name for name in names if not formats.get(name)]
    columns = dict(zip(plain, table.columns([places[name] for name in plain], decimal), strict=True))
    return columns | {name: table.columns([places[name]], decimal, form)[0] for name, form in formats.items() if form}


def _in_memory(values: ArrayLike, name: str, date_format: str | None) -> Column:
    kind = pd.api.types.infer_dtype(values) if isinstance(values, pd.Series | np.ndarray | list | tuple) else None
    if kind in ("datetime64", "datetime", "date"):
        return Column(pd.to_datetime(pd.Series(values), utc=True).dt.tz_localize(None).to_numpy())
    if kind in ("timedelta64", "timedelta"):
        return Column(pd.to_timedelta(pd.Series(values)).to_numpy())
    if (kind in ("string", "time") or date_format) and np.ndim(values) == 1:
        text = pd.DataFrame([str(value).strip() for value in np.asarray(values)], dtype=object)
        if date_format or value_columns(text):
            return _Cells(text, [name], "The data frame", "row").columns([0], None, date_format)[0]
    return Column(as_numpy(real_tensor(values, f"The column {name!r}")))


def read_matrix(path: PathLike, decimal: str | None = None) -> tuple[list[str] | None, np.ndarray]:
    """The header, if there is one, and the values of a table of numbers alone. An index column is left out."""
    header = any_header(readings(path))
    table = _Cells.below(header, decimal)
    places = [i for i, name in enumerate(table.names) if name or (i > 0 and any(table.text.iloc[:, i]))]
    if len(places) > 1 and places[0] == 0 and _numbers_the_rows(table, has_names=bool(header.names.cells)):
        places = places[1:]
    columns = [column.values for column in table.columns(places, decimal)]
    if any(values.dtype != float for values in columns):
        raise InputError(f"{path} has dates or times, where a table of numbers alone is expected.")
    return [table.names[i] for i in places] if header.names.cells else None, np.column_stack(columns)


def _numbers_the_rows(table: _Cells, has_names: bool) -> bool:
    """Whether the first column is an index. One that counts the rows under another name may also be a time."""
    if has_names and _INDEX.fullmatch(table.names[0]):
        return True
    if len(table.text) >= _FEWEST_COUNTED and counts_up(table.text.iloc[:, 0]):
        raise InputError(
            f"The first column of {table.source} counts its rows. If it is an index, remove it or name it 'index'. "
            "If it is a coordinate, write it with a decimal point."
        )
    return False


class FileFrame(Mapping[str, np.ndarray]):
    """Every column of a file, for a regression: numbers, truth values or labels. Dates are days since 1970.

    A column of numbers with a bad cell is kept as labels, since it may never be used. `require_sound` reports it.
    """

    def __init__(self, path: PathLike) -> None:
        header = any_header(readings(path))
        if not header.names.cells:
            raise InputError(f"{path} has no header. Name each column, with text, in the line above the numbers.")
        self.table = _Cells.below(header, None)
        self.faults: dict[int, str] = {}
        self.arrays = [self._read(i) for i in range(len(self.table.names))]

    def _read(self, i: int) -> np.ndarray:
        cells = self.table.text.iloc[:, i].to_numpy()
        if i in self.table.numeric:
            try:
                values = self.table.columns([i], None)[0].values
            except InputError as error:
                self.faults[i] = f"{error} For more control, read the file with pandas, and pass the frame."
            else:
                origin = _EPOCH if values.dtype.kind == "M" else None
                return values if values.dtype == float else times.elapsed(values, origin=origin)[0]
        if all(cell.lower() in _TRUTHS for cell in cells):
            return np.array([_TRUTHS[cell.lower()] for cell in cells])
        return np.array([None if cell in ("", "NA", "N/A", "#N/A", "NaN") else cell for cell in cells], dtype=object)

    def require_sound(self, name: str) -> None:
        """Call this before a column is taken for numbers, or for labels because it holds text."""
        if fault := self.faults.get(place(name, self.table.names, self.table.source)):
            raise InputError(fault)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[place(name, self.table.names, self.table.source)]

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.table.names if name and self.table.names.count(name) == 1)

    def __len__(self) -> int:
        return sum(1 for _ in self)
