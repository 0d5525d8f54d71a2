"""Rows such as "Total" and "Mean". One is left out only if its numbers are what its label says."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from torchcal.errors import InputError
from torchcal.io.tables import numbers

Statistic = Callable[[np.ndarray], ArrayLike]


def _sd(values: np.ndarray) -> float:
    return float(np.std(values, ddof=1)) if len(values) > 1 else np.nan


# A sample is hardly ever called by one of these.
_SURE: dict[str, list[Statistic]] = {
    r"(sub-? ?)?totals?|totale|totaal|sum|summe|gesamt|somme|suma|somma|Σ|итого|合計|合计": [np.sum, np.linalg.norm],
    r"mean|average|avg|mittelwert|durchschnitt|moyenne|promedio|среднее|平均": [np.mean],
    r"median": [np.median],
    r"(std|st|standard)\.? ?dev(iation)?|stdevp?": [_sd, np.std],
}
# These may be names, unless they stand at the foot or beside another summary.
_LIKELY: dict[str, list[Statistic]] = {
    r"s\.?d|std|sigma": [_sd, np.std],
    r"sem?|(std|standard)\.? ?err(or)?": [lambda values: _sd(values) / np.sqrt(len(values))],
    r"var(iance)?": [lambda values: _sd(values) ** 2, np.var],
    r"min(imum)?": [np.min],
    r"max(imum)?": [np.max],
    r"count|n": [len],
    r"all|overall": [np.sum, np.mean],
}
_AMONG_WORDS = r"(.* )?({})([ :.=(].*)?"  # as in "Total:", "Site A total" and "Mean (all runs)"
_LABELS = {
    re.compile(_AMONG_WORDS.format(words) if words in _SURE else rf"({words})\W*", re.I): statistics
    for words, statistics in (_SURE | _LIKELY).items()
}
_IS_SURE = re.compile(rf"((grand|overall|weighted) )?({'|'.join(_SURE)})\W*", re.I)
_HAS_SURE_WORD = re.compile(_AMONG_WORDS.format("|".join(_SURE)), re.I)
_LONGEST_LABEL = 40
_LARGEST = 1e150  # whose square does not overflow
_HALF = 0.5
_BY_CHANCE = 0.75  # the most of a label's rows that may half fit, among small whole numbers
_TRIED = 20  # rows of a label that recurs


class _Numbers(NamedTuple):
    """The columns of values, as (rows, columns)."""

    texts: np.ndarray
    values: np.ndarray  # NaN where the text is no number

    def agreement(self, row: int, label: str, is_measured: np.ndarray) -> float:
        """The share of the row's numbers that are the label's statistic: of the group above it, or of all above.

        A row at the top is compared with those below.
        """
        above = np.flatnonzero(is_measured[:row] if row else is_measured & (np.arange(len(is_measured)) > 0))
        group = np.split(above, np.flatnonzero(np.diff(above) > 1) + 1)[-1]
        stated = self.values[row]
        agrees = np.any([_agrees(self.texts[row], stated, self.values[rows], label) for rows in (group, above)], axis=0)
        return agrees.sum() / max(np.isfinite(stated).sum(), 1)


def without_summaries(cells: pd.DataFrame, numeric: list[int], mark: str, source: str) -> pd.DataFrame:
    """`numeric` are the columns of values, and `mark` their decimal mark."""
    texts = cells.iloc[:, numeric].to_numpy()
    table = _Numbers(texts, np.array([numbers.parsed(column, mark)[0] for column in texts.T]).T.reshape(texts.shape))
    labels = _without_categories(_labels(cells), table)
    foot = _start_of_foot(labels, len(cells))
    is_kept = np.ones(len(cells), dtype=bool)
    for row, label in labels.items():
        agreement = table.agreement(row, label, is_kept)
        has_sure_word = _HAS_SURE_WORD.fullmatch(label) is not None
        follows_summary = row > 0 and not is_kept[row - 1]
        is_at_foot = row >= max(foot, 2)  # below one row, its minimum and maximum are any row that repeats it
        if agreement == 1 and (has_sure_word or follows_summary or is_at_foot):
            is_kept[row] = False
        elif _IS_SURE.fullmatch(label) or (has_sure_word and agreement > _HALF) or (follows_summary and is_at_foot):
            raise InputError(
                f"{source}, line {cells.index[row]}: {label!r} looks like a summary, but its numbers are not all "
                "those of the other rows. Remove the row, or rename it if it is a measurement."
            )
    if (last := np.flatnonzero(~is_kept).max(initial=0)) and last + 1 < len(cells):
        raise InputError(
            f"{source}, line {cells.index[last + 1]} comes after the summary {labels[last]!r}, and may be another. "
            "Remove it, or move it up if it is a measurement."
        )
    values = table.values[is_kept]
    lines = cells.index[is_kept]
    _require_no_bare_total(values, lines, source)
    _require_no_bare_total(values[::-1], lines[::-1], source)
    return cells.loc[is_kept]


def _labels(cells: pd.DataFrame) -> dict[int, str]:
    """By the position of their rows. Among other words, as in a note, one counts only if it starts its row."""
    text = cells.to_numpy()
    found: dict[int, str] = {}
    for i, column in reversed(list(enumerate(text.T))):
        words = {cell for cell in column if len(cell) <= _LONGEST_LABEL and (cell[:1].isalpha() or " " in cell)}
        labels = {word for word in words if any(pattern.fullmatch(word) for pattern in _LABELS)}
        for row, cell in enumerate(column) if labels else ():
            if cell in labels and (" " not in cell or _IS_SURE.fullmatch(cell) or not any(text[row, :i])):
                found[row] = cell
    return dict(sorted(found.items()))


def _start_of_foot(labels: dict[int, str], rows: int) -> int:
    """Of the labelled rows that end the table."""
    return next((row + 1 for row in reversed(range(rows)) if row not in labels), 0)


def _without_categories(labels: dict[int, str], table: _Numbers) -> dict[int, str]:
    """A label that recurs and seldom fits is a kind of measurement, such as an "average" rating, even where it fits."""
    is_plain = ~np.isin(np.arange(len(table.values)), list(labels))
    foot = _start_of_foot(labels, len(is_plain))
    rows_of = defaultdict(list)
    for row, label in labels.items():
        rows_of[label].append(row)
    categories = set()
    for label, rows in rows_of.items():
        is_footer = rows[0] >= foot and len(rows) < _HALF * is_plain.sum()  # such as the mean of each group
        if len(rows) > 1 and not is_footer:
            fits = [table.agreement(row, label, is_plain) >= _HALF for row in rows[:_TRIED]]
            if np.mean(fits) <= _BY_CHANCE:
                categories.add(label)
    return {row: label for row, label in labels.items() if label not in categories}


def _agrees(texts: np.ndarray, stated: np.ndarray, above: np.ndarray, label: str) -> np.ndarray:
    """For each column, whether the `stated` value is the label's statistic, to the digits of its text."""
    statistics = next(statistics for pattern, statistics in _LABELS.items() if pattern.fullmatch(label))
    agrees = np.zeros(len(stated), dtype=bool)
    for i, column in enumerate(above.T):
        if len(column := column[np.isfinite(column)]):
            decimals = re.search(r"[.,]([0-9]+)$", texts[i])
            rounding = 10.0 ** -len(decimals[1]) if decimals else 0.5 * texts[i].isdecimal()
            with np.errstate(all="ignore"):
                expected = np.array([statistic(column) for statistic in statistics])
                agrees[i] = np.isclose(expected, stated[i], rtol=1e-4, atol=rounding).any()
    return agrees


def _require_no_bare_total(values: np.ndarray, lines: pd.Index, source: str) -> None:
    """Of the last row. A spreadsheet's sum or mean may have no label, or one in any language."""
    values = values[:, (np.abs(values) < _LARGEST).all(axis=0)]
    above = values[:-1]
    if len(above) < 3 or values.shape[1] < 2:
        return
    for name, expected, spread in (("sum", above.sum(0), above), ("mean", above.mean(0), above - above.mean(0))):
        # Columns that lie on a line, as in made-up data, are a single coincidence.
        if np.allclose(values[-1], expected, rtol=1e-7, atol=0) and np.linalg.matrix_rank(spread, rtol=1e-9) > 1:
            raise InputError(
                f"{source}, line {lines[-1]} is the {name} of the other rows. Remove it, or label it {name!r}. "
                "If it is a measurement, move it among the others."
            )
