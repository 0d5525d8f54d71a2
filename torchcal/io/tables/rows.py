"""Which of the rows below a header are measurements. One that may or may not be is refused with its line."""

import re
import warnings

import numpy as np
import pandas as pd

from torchcal.errors import InputError, TorchcalWarning
from torchcal.io.tables.cells import Delimited, Grid, Reading
from torchcal.io.tables.numbers import is_missing, is_value

_SAMPLE = 200  # rows, which are enough to tell a column of values from one of labels
_SYMBOL = r"[fpnuµμmcdhkMGT]?(?:m|g|s|A|K|mol|Hz|N|Pa|J|W|Wh|C|V|F|Ω|[Oo]hm|S|T|H|Bq|Ci|Gy|Sv|eV|b|sr|rad|[Ll]|M|bar|B)"
_WORD = (
    r"(?i:(?:deg(?:ree)?|sec(?:ond)?|min(?:ute)?|hr?|hour|d|day|week|month|yr|year|count|unit|met(?:er|re)|gram|volt|"
    r"amp|barn|inch|in|ft|lb|percent|pixel|px|channel|event)s?|deg ?[CF]|kelvin|celsius|pp[mb]|cps|cpm|rpm|psi|atm|"
    r"torr|mmHg|a\.?u\.?|arb\.?(?: units?)?|usd|eur)"
)
_UNIT = re.compile(rf"|-+|–|[\[(].*[\])]|[^<>#]*[/^°%²³$€].*|(?:{_SYMBOL}|{_WORD})(?:-?[23]|-1)?")
_STARTS_AS_A_NUMBER = re.compile(r"\W*(?!1/|10\^)\d")  # such as "<0.1", but not "1/s" or "10^3 kg"
_NOTE = re.compile(r"```.*|[^\W\d]\S*(?: \S+){2,}|[^\W\d][^:]*: .*")


def is_unit(cell: str) -> bool:
    return _UNIT.fullmatch(cell) is not None and not _is_damaged_value(cell)


def _is_damaged_value(cell: str) -> bool:
    return is_value(cell) or is_missing(cell) or _STARTS_AS_A_NUMBER.match(cell) is not None


def value_columns(cells: pd.DataFrame) -> list[int]:
    """Those in which at least half of what is given are numbers or times."""
    sample = cells.to_numpy()[:: 1 + len(cells) // _SAMPLE]
    given = ([cell for cell in column if cell and not is_missing(cell)] for column in sample.T)
    return [i for i, column in enumerate(given) if column and 2 * sum(map(is_value, column)) >= len(column)]


def counts_up(column: pd.Series) -> bool:
    """Whether it is 0, 1, 2 and so on, or the same from 1."""
    start = 0 if column.iloc[0] == "0" else 1
    return all(cell == str(number) for number, cell in enumerate(column, start))


def has_row_numbers(reading: Reading, grid: Grid, named: int) -> bool:
    """R's write.table quotes them and gives them no name, so each row has a field more than the header."""
    if not isinstance(reading, Delimited) or grid.cells.empty or (grid.lengths != named + 1).any():
        return False
    first = reading.lines[grid.cells.index[0] - 1]
    return re.match(r'"1"\s[^"]', first) is not None and counts_up(grid.cells[0])


def data_rows(grid: Grid, names: list[str], source: str) -> pd.DataFrame:
    """Without comments, units, repeats of the header and notes at the foot. Summaries are still among them."""
    grid = Grid(grid.cells.reindex(columns=range(max(len(names), grid.cells.shape[1])), fill_value=""), grid.lengths)
    if names:
        grid = grid.where((grid.cells.iloc[:, : len(names)] != names).any(axis=1))
    grid = grid.where(~_comments(grid.cells, source))
    grid = grid.where(~_notes(grid.cells))
    if names and len(grid.cells) > 1 and _is_row_of_units(grid.cells, source):
        grid = Grid(grid.cells.iloc[1:], grid.lengths.iloc[1:])
    if grid.cells.empty:
        raise InputError(f"{source} has no rows below its header.")
    return _rectangular(grid, names, source)


def _comments(cells: pd.DataFrame, source: str) -> pd.Series:
    """A # starts a remark, takes a row out, or is part of a label such as "#A1"."""
    is_comment = pd.Series(False, cells.index)
    is_marked = np.array([cell.startswith("#") and not (len(cell) > 1 and is_missing(cell)) for cell in cells[0]], bool)
    marked = cells.loc[is_marked]
    if marked.empty:
        return is_comment
    rest = pd.Series([cell.lstrip("#") for cell in marked[0]], marked.index, dtype=object)
    has_values = rest.map(is_value) | marked.iloc[:, 1:].map(is_value).any(axis=1)
    is_attached = has_values & marked[0].str.match(r"#[^#\s]")
    plain = cells.loc[~is_marked]
    plain = plain.loc[plain.iloc[:_SAMPLE].index[plain.iloc[:_SAMPLE].map(is_value).any(axis=1)]]
    if plain.empty:  # every label has one
        is_comment[marked.index] = ~(is_attached if is_attached.any() else has_values)
        return is_comment
    is_taken_out = rest.map(is_value) & (0 in value_columns(plain)) & (is_attached.sum() <= (~is_marked).sum())
    is_row = (marked != "").sum(axis=1) >= (plain != "").sum(axis=1).min()
    if (unclear := is_attached & is_row & ~is_taken_out).any():
        line = unclear.idxmax()
        raise InputError(
            f"{source}, line {line}: {marked[0][line]!r} could be a label, or a row that is commented out. "
            "To leave the row out, put a space after the #. To keep it, remove the #."
        )
    is_comment[marked.index] = True
    return is_comment


def _notes(cells: pd.DataFrame) -> pd.Series:
    """Lines of words alone at the foot of a table."""
    is_note = pd.Series(False, cells.index)
    for line in cells.index[::-1] if cells.shape[1] > 1 else []:
        first, *others = cells.loc[line]
        if any(others) or not _NOTE.fullmatch(first):
            break
        is_note[line] = True
    return is_note


def _is_row_of_units(cells: pd.DataFrame, source: str) -> bool:
    """Of the first row. One that is not is read as data, and its first bad cell is reported."""
    row = list(cells.iloc[0])
    above_values = [row[i] for i in value_columns(cells.iloc[1:])]
    if any(map(_is_damaged_value, row)) or not any(above_values):
        return False
    if not all(map(is_unit, above_values)) or not any(cell.strip("-–") for cell in above_values):
        shown = ", ".join(repr(cell) for cell in row if cell)
        message = f"{source}, line {cells.index[0]} ({shown}) has no numbers, and was taken for a row of units."
        warnings.warn(f"{message} If it is one, put them in brackets.", TorchcalWarning, stacklevel=2)
    return True


def _rectangular(grid: Grid, names: list[str], source: str) -> pd.DataFrame:
    """A row with a field too many or too few has values under the wrong names."""
    cells, lengths = grid
    filled = (cells != "").to_numpy()
    widths = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
    width = max(i + 1 for i, name in enumerate(names) if name) if names else int(widths[0])
    usual = max(int(lengths.mode().iloc[-1]), width)
    if (wrong := (widths > max(width, len(names))) | (lengths < width) | (lengths > max(usual, len(names)))).any():
        line = wrong.idxmax()
        raise InputError(
            f"{source}, line {line} has {lengths[line]} field(s), and the {'header' if names else 'first row'} has "
            f"{width}. Fill or remove it; between commas, a decimal comma needs quotation marks."
        )
    return cells.iloc[:, : max(width, len(names))]
