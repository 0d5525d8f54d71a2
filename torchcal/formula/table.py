"""The columns of a data frame, or of a dict of arrays, checked as they are read."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor, in_kind_of
from torchcal.errors import InputError
from torchcal.io.frames import require_aligned

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")


class Table:
    """Files are read by `torchcal.io`. This is for data that are already in memory, and may have labels."""

    def __init__(self, frame: Any) -> None:
        if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
            raise InputError(f"Expected a data frame or a dict of columns, not {type(frame).__name__}.")
        self.frame, self.names = frame, list(getattr(frame, "columns", frame))
        first = next((frame[name] for name in self.names if not _is_single(frame[name])), None)
        self.rows = min(1, len(self.names)) if first is None else len(first)
        self._first = first

    def column(self, name: str) -> pd.Series:
        if name not in self.names:
            raise InputError(f"The data have no column {name!r}. They have {self.names[:30]}.")
        values = _plain(self.frame[name])
        values = np.broadcast_to(values, self.rows) if _is_single(values) else values
        self._require_aligned(values, f"The column {name!r}")
        if np.shape(values) != (self.rows,):
            raise InputError(f"The column {name!r} has shape {np.shape(values)}, and the data have {self.rows} rows.")
        series = pd.Series(values)
        if (missing := np.flatnonzero(series.isna())).size:
            raise InputError(
                f"The column {name!r} has {len(missing)} missing value(s), the first in row {missing[0]}. "
                "Fill them, or drop those rows with frame.dropna()."
            )
        return series

    def _require_aligned(self, values: Any, name: str) -> None:
        require_aligned(**{"the data": self._first, name: values})

    def argument(self, name: str, values: Any) -> "Table":
        """An argument that is an array or a column's name, as a table whose one column is `name`."""
        self._require_aligned(values, name)
        other = Table({name: self.column(values) if isinstance(values, str) else values})
        if other.rows != self.rows:
            raise InputError(f"{name} has {other.rows} entries, and the data have {self.rows} rows.")
        return other

    def total(self, names: Iterable[str]) -> Tensor:
        """The sum of these columns, such as a formula's offsets."""
        zero = torch.zeros(self.rows, dtype=torch.float64)
        return sum((as_tensor(self.numbers(name), zero) for name in names), zero)

    def is_categorical(self, name: str) -> bool:
        series = self.column(name)
        kind = pd.api.types.infer_dtype(series)
        if kind in ("string", "mixed", "mixed-integer"):
            numbers = pd.to_numeric(pd.Series(series.unique()).astype(str).str.replace(",", "."), errors="coerce")
            # Whole numbers may be labels, but many of them beside a stray "?" or "<5" are measurements.
            if (numbers % 1 > 0).mean() > 0.5 or 0.85 < numbers.notna().mean() < 1:
                raise InputError(
                    f"The column {name!r} holds numbers as text. Convert it, or write C({name}) if they are labels."
                )
        return kind not in _NUMBERS and series.dtype.kind not in "mM"

    def numbers(self, name: str) -> Tensor:
        """A tensor keeps its graph."""
        series = self.column(name)
        if pd.api.types.infer_dtype(series) not in (*_NUMBERS, "boolean") and self.rows:
            raise InputError(f"The column {name!r} must hold numbers, and its type is {series.dtype}. Convert it.")
        values = series.to_numpy(dtype=float, copy=True)
        if (infinite := np.flatnonzero(np.isinf(values))).size:
            raise InputError(f"The column {name!r} is infinite in row {infinite[0]}.")
        return self.frame[name].expand(self.rows) if isinstance(self.frame[name], Tensor) else torch.from_numpy(values)

    def levels(self, name: str) -> list[str]:
        """Those that occur, in the column's own order."""
        return list(dict.fromkeys(map(_label, pd.factorize(self.column(name), sort=True)[1].tolist())))

    def codes(self, name: str, levels: list[str], term: str) -> np.ndarray:
        codes, found = pd.factorize(self.column(name))
        labels = [_label(level) for level in found.tolist()]
        places = pd.Index(levels).get_indexer(labels)
        if (unseen := np.flatnonzero(places < 0)).size:
            raise InputError(
                f"The column {name!r} has {len(unseen)} level(s) that the fit did not see, such as "
                f"{labels[unseen[0]]!r}. To predict without that effect, pass exclude=[{term!r}]."
            )
        return places[codes]


def in_kind(values: Any, frame: Any, *others: Any) -> Any:
    """A tensor if the frame has one for a column, or if one of the other arguments is one."""
    return in_kind_of(as_tensor(values), *(frame.values() if isinstance(frame, Mapping) else ()), *others)


def _is_single(values: Any) -> bool:
    """One value, which stands for every row."""
    return isinstance(values, str) or not isinstance(values, Sized) or getattr(values, "ndim", None) == 0


def _plain(values: Any) -> Any:
    return as_numpy(values) if isinstance(values, Tensor) else values


def _label(level: Any) -> str:
    """1 and 1.0 are one level, since a frame's integers easily become floats."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)
