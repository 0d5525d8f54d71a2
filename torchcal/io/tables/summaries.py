"""Rows such as "Total" and "Mean". One is left out only if its numbers are what its label says."""

import re
from collections.abc import Callable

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
_MOST_CHECKED = 2000  # rows with such labels, beyond which they are a kind of measurement


def without_summaries(cells: pd.DataFrame, numeric: list[int], mark: str, source: str) -> pd.DataFrame:
    """`numeric` are the columns of values, and `mark` their decimal mark."""
    labels = _labels(cells)
    texts = cells.iloc[:, numeric].to_numpy()
    values = np.array([numbers.parsed(column, mark)[0] for column in texts.T]).T.reshape(texts.shape)
    is_kept = np.ones(len(cells), dtype=bool)
    is_plain = ~np.isin(np.arange(len(cells)), list(labels))
    repeats = pd.Series(list(labels.values()), dtype=object).value_counts()
    group = slice(0, 0)  # the rows since the last summary
    for row, label in labels.items():
        if row and is_kept[row - 1]:
            group = slice(np.flatnonzero(~is_kept[:row]).max(initial=-1) + 1, row)
        spans = (group, slice(0, row))
        agrees = np.any([_agrees(texts[row], values[row], values[span][is_kept[span]], label) for span in spans], 0)
        agrees = agrees[np.isfinite(values[row])]
        follows_summary = row > 0 and not is_kept[row - 1]
        is_at_foot = not is_plain[row:].any()
        has_sure_word = _HAS_SURE_WORD.fullmatch(label) is not None
        if agrees.size and agrees.all() and (has_sure_word or follows_summary or (is_at_foot and row > 1)):
            is_kept[row] = False
            continue
        # A label that is common, such as "total" among kinds of cross section, is that of measurements.
        is_rare = repeats[label] == 1 or (is_at_foot and 2 * repeats[label] < is_plain.sum())
        if (
            (follows_summary and is_at_foot)
            or (is_rare and _IS_SURE.fullmatch(label))
            or (has_sure_word and 2 * agrees.sum() > agrees.size)
        ):
            raise InputError(
                f"{source}, line {cells.index[row]}: {label!r} looks like a summary, but its numbers are not all "
                "those of the rows above. Remove the row, or rename it if it is a measurement."
            )
    _require_no_bare_total(values[is_kept], cells.index[is_kept], source)
    return cells.loc[is_kept]


def _labels(cells: pd.DataFrame) -> dict[int, str]:
    """By the position of their rows."""
    found: dict[int, str] = {}
    for column in cells.to_numpy().T[::-1]:
        words = {cell for cell in column if len(cell) <= _LONGEST_LABEL and (cell[:1].isalpha() or " " in cell)}
        labels = {word for word in words if any(pattern.fullmatch(word) for pattern in _LABELS)}
        rows = [row for row, cell in enumerate(column) if cell in labels] if labels else []
        if len(rows) <= _MOST_CHECKED:
            found |= {row: column[row] for row in rows}
    return dict(sorted(found.items()))


def _agrees(texts: np.ndarray, stated: np.ndarray, above: np.ndarray, label: str) -> np.ndarray:
    """For each column, whether the `stated` value is the label's statistic, to the digits of its text."""
    statistics = next(statistics for pattern, statistics in _LABELS.items() if pattern.fullmatch(label))
    agrees = np.zeros(len(stated), dtype=bool)
    for i, column in enumerate(above.T):
        if len(column := column[np.isfinite(column)]):
            decimals = re.search(r"[.,]([0-9]+)$", texts[i])
            rounding = 10.0 ** -len(decimals[1]) if decimals else 0.5 * texts[i].isdecimal()
            with np.errstate(all="ignore"):
                agrees[i] = np.isclose([f(column) for f in statistics], stated[i], rtol=1e-4, atol=rounding).any()
    return agrees


def _require_no_bare_total(values: np.ndarray, lines: pd.Index, source: str) -> None:
    """A spreadsheet's sum or mean may have no label, or one in any language."""
    values = values[:, (np.abs(values) < _LARGEST).all(axis=0)]
    above = values[:-1]
    if len(above) < 3 or values.shape[1] < 2:
        return
    for name, expected, spread in (("sum", above.sum(0), above), ("mean", above.mean(0), above - above.mean(0))):
        # Columns that lie on a line, as in made-up data, are a single coincidence.
        if np.allclose(values[-1], expected, rtol=1e-7, atol=0) and np.linalg.matrix_rank(spread, rtol=1e-9) > 1:
            raise InputError(
                f"{source}, line {lines[-1]} is the {name} of the rows above it. Remove it, or label it {name!r}. "
                "If it is a measurement, move it up."
            )
