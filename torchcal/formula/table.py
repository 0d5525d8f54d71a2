"""The columns of a data frame, or of a dict of arrays, checked as they are read."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Real
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, device_for_float64, in_kind_of, is_constant
from torchcal.errors import InputError
from torchcal.formula.dates import in_days
from torchcal.formula.expressions import columns_in, evaluate, tree_of
from torchcal.internals import is_mapped, plain_values
from torchcal.io import PathLike
from torchcal.io.frames import HasColumns, require_aligned
from torchcal.io.tables import FileFrame

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")
_ROWS_PER_CHUNK = 2**14


Frame: TypeAlias = pd.DataFrame | Mapping[str, ArrayLike] | PathLike
# An array with an entry for each row, or the name of such a column.
Column: TypeAlias = ArrayLike | str


class Table:
    """Data in memory or in a file, which may have labels.

    A tensor column may have leading axes, as under a Pyro plate. Its last axis is the rows, or has length 1.
    A name such as "log(x)" that is no column's is computed.
    """

    def __init__(self, frame: Frame) -> None:
        if isinstance(frame, str | os.PathLike):
            frame = FileFrame(frame)
        if not isinstance(frame, Mapping | HasColumns):
            raise InputError(f"Expected a data frame, a dict of columns or a file's name, not {type(frame).__name__}.")
        self.frame = frame
        self.names = list(frame if isinstance(frame, Mapping) else frame.columns)
        columns = [frame[name] for name in self.names]
        self.tensors = [values for values in columns if isinstance(values, Tensor)]
        self.has_tensors = bool(self.tensors)
        self._first = next((values for values in columns if _sets_the_rows(values)), None)
        if self._first is not None:
            self.rows = len(cast(Sized, self._first))
        else:
            self.rows = max((values.shape[-1] for values in self.tensors if values.ndim), default=min(1, len(columns)))

    def has(self, name: str) -> bool:
        """Whether this column is there, or all that this expression reads."""
        return name in self.names or all(column in self.names for column in columns_in(name))

    def _values(self, name: str) -> ArrayLike:
        if name in self.names:
            return self.frame[name]
        if (tree := tree_of(name)) is None:
            if isinstance(self.frame, FileFrame):  # which ignores letter case
                return self.frame[name]
            raise InputError(f"The data have no column {name!r}. They have {self.names[:30]}.")
        columns = {column: self.numbers(column) for column in columns_in(name)}
        device = device_for_float64(*columns.values())
        values = evaluate(tree, lambda column: columns[column].to(device).double())
        if is_constant(values) and not (finite := values.isfinite()).all():
            where = tuple((~finite).nonzero()[0].tolist())
            inputs = ", ".join(f"{key} is {float(x.expand_as(values)[where]):g}" for key, x in columns.items())
            raise InputError(f"{name} is not a finite number in row {where[-1]}, where {inputs}.")
        return values

    def chunks(self, numeric: Iterable[str], labels: Iterable[str] = ()) -> Iterator[tuple[slice, "Table"]]:
        """Runs of rows that fit in the cache, with these `numeric` columns as a fit takes them, and these `labels`."""
        columns = {name: self.constant(name) for name in numeric}
        parts = Table(columns | {name: self.column(name).array for name in labels}).split(_ROWS_PER_CHUNK)
        for start, part in zip(range(0, self.rows, _ROWS_PER_CHUNK), parts, strict=True):
            yield slice(start, start + _ROWS_PER_CHUNK), part

    def split(self, length: int) -> Iterator["Table"]:
        """Into runs of rows."""
        if self.rows <= length:
            yield self
            return
        columns = {name: self.frame[name] for name in self.names}
        for start in range(0, self.rows, length):
            rows = slice(start, start + length)
            part = Table({name: _run(values, rows) for name, values in columns.items()})
            part.rows = min(length, self.rows - start)
            yield part

    def replaced(self, name: str, values: ArrayLike) -> "Table":
        return Table({other: self.frame[other] for other in self.names} | {name: values})

    def column(self, name: str) -> pd.Series:
        series = self._series(name)
        if (missing := np.flatnonzero(series.isna())).size:
            raise InputError(
                f"The column {name!r} has {len(missing)} missing value(s), the first in row {missing[0]}. "
                "Fill them, or drop those rows with frame.dropna()."
            )
        return series

    def _series(self, name: str) -> pd.Series:
        values = self._values(name)
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor) and values[0].requires_grad:
            raise InputError(f"The column {name!r} is a list of tensors. Join them with torch.stack.")
        if is_mapped(values):
            raise InputError(f"The column {name!r} holds labels, so vmap cannot map over it.")
        values = plain_values(values) if isinstance(values, Tensor) else values
        values = np.broadcast_to(values, self.rows) if _is_single(values) else values
        self._require_aligned(values, f"The column {name!r}")
        if np.shape(values) != (self.rows,):
            raise InputError(f"The column {name!r} has shape {np.shape(values)}, and the data have {self.rows} rows.")
        return pd.Series(values)

    def _require_aligned(self, values: object, name: str) -> None:
        require_aligned(**{"the data": self._first, name: values})

    def argument(self, name: str, values: Column) -> "Table":
        """An argument that is an array or a column's name, as a table whose one column is `name`."""
        self._require_aligned(values, name)
        if isinstance(values, Tensor | np.ndarray) and values.ndim > 1:
            raise InputError(f"{name} has shape {(*values.shape,)}, and the data have {self.rows} rows.")
        other = Table({name: self.column(values) if isinstance(values, str) else values})
        if other.rows != self.rows:
            raise InputError(f"{name} has {other.rows} entries, and the data have {self.rows} rows.")
        return other

    def total(self, names: Iterable[str], like: Tensor | None = None) -> Tensor:
        """The sum of these columns, such as a formula's offsets."""
        zero = as_tensor(np.zeros(self.rows), like)
        return sum((as_tensor(self.numbers(name), zero) for name in names), zero)

    def weights(self, weights: Column | None) -> Tensor:
        """(rows,) on the CPU: ones, or these, which may not be negative."""
        if weights is None:
            return torch.ones(self.rows, dtype=torch.float64)
        if isinstance(weights, Real):
            weights = np.full(self.rows, weights)
        values = self.argument("weights", weights).constant("weights")
        if (values < 0).any():
            raise InputError(f"Weights cannot be negative, but row {int(values.argmin())} has {float(values.min()):g}.")
        return values

    def constant(self, name: str) -> Tensor:
        """(rows,) in float64 on the CPU, checked and without a gradient: a column as a fit takes it."""
        self._require_sound(name)
        series = self.column(name)
        if pd.api.types.infer_dtype(series) not in (*_NUMBERS, "boolean") and self.rows:
            if (days := in_days(series, name)) is None:
                raise InputError(
                    f"The column {name!r} must hold numbers, and its type is {series.dtype}. Convert it; "
                    "for yes and no, to True and False."
                )
            series = days
        values = series.to_numpy(dtype=float, copy=True)
        if (infinite := np.flatnonzero(np.isinf(values))).size:
            raise InputError(f"The column {name!r} is infinite in row {infinite[0]}.")
        return torch.from_numpy(values)

    def detached(self) -> "Table":
        """With its tensors as NumPy arrays, for a fit."""
        if not self.has_tensors:
            return self
        columns = {name: self.frame[name] for name in self.names}
        return Table({name: as_numpy(v) if isinstance(v, Tensor) else v for name, v in columns.items()})

    def in_kind(self, result: Tensor, *others: object) -> Numbers:
        """A tensor if a column is one, or if one of the other arguments is; otherwise NumPy."""
        return result if self.has_tensors else in_kind_of(result, *others)

    def _require_sound(self, name: str) -> None:
        """A file's column of numbers with a bad cell is reported with its line."""
        if isinstance(self.frame, FileFrame) and (name in self.names or tree_of(name) is None):
            self.frame.require_sound(name)

    def is_categorical(self, name: str) -> bool:
        self._require_sound(name)
        series = self.column(name)
        kind = pd.api.types.infer_dtype(series)
        if kind in _NUMBERS or in_days(series, name) is not None:
            return False
        if kind in ("string", "mixed", "mixed-integer"):
            numbers = pd.to_numeric(pd.Series(series.unique()).astype(str).str.replace(",", "."), errors="coerce")
            # Whole numbers may be labels, but many of them beside a stray "?" or "<5" are measurements.
            if (numbers % 1 > 0).mean() > 0.5 or 0.85 < numbers.notna().mean() < 1:
                raise InputError(
                    f"The column {name!r} holds numbers as text. Convert it, or write C({name}) if they are labels."
                )
        return True

    def numbers(self, name: str) -> Tensor:
        """(..., rows). A tensor keeps its graph."""
        values = self._values(name)
        if not isinstance(values, Tensor):
            return self.constant(name)
        # A column vector would broadcast to a square, in silence.
        is_upright = self.rows > 1 and values.shape == (self.rows, 1)
        if is_upright or values.shape[-1:] not in ((), (1,), (self.rows,)):
            raise InputError(f"The column {name!r} has shape {(*values.shape,)}, and the data have {self.rows} rows.")
        if values.is_complex():
            raise InputError(f"The column {name!r} must hold real numbers, and its type is {values.dtype}.")
        values = values.expand(*values.shape[:-1], self.rows)
        if is_constant(values) and not (finite := values.isfinite()).all():
            raise InputError(f"The column {name!r} is missing or infinite in row {int((~finite).nonzero()[0, -1])}.")
        return values

    def levels(self, name: str) -> list[str]:
        """Those that occur, in the column's own order."""
        return list(dict.fromkeys(map(_label, pd.factorize(self.column(name), sort=True)[1].tolist())))

    def known_codes(self, name: str, levels: list[str]) -> np.ndarray:
        """Each row's place among the `levels`, or −1 if it has another label or none, or the column is absent."""
        if not self.has(name):
            # Absence means a new group, so a slip in the name must not pass for it.
            if alike := [other for other in self.names if _plain(other) == _plain(name)]:
                raise InputError(f"The data have no column {name!r}, but have {alike[0]!r}. Rename it, or drop it.")
            return np.full(self.rows, -1)
        codes, found = pd.factorize(self._series(name))
        return np.append(pd.Index(levels).get_indexer([_label(level) for level in found.tolist()]), -1)[codes]

    def groups(self, name: str) -> np.ndarray:
        """A number for each row, shared by those with one label. A row that has none is alone."""
        codes = pd.factorize(self._series(name))[0] if self.has(name) else np.full(self.rows, -1)
        return np.where(codes < 0, -1 - np.arange(self.rows), codes)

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


def _run(values: Any, rows: slice) -> ArrayLike:  # noqa: ANN401
    if isinstance(values, Tensor):
        return values if values.shape[-1:] in ((), (1,)) else values[..., rows]
    if _is_single(values):
        return values
    return values.iloc[rows] if isinstance(values, pd.Series) else values[rows]


def _plain(name: object) -> str:
    return "".join(filter(str.isalnum, str(name))).casefold()


def _sets_the_rows(values: object) -> bool:
    if isinstance(values, Tensor):
        return values.ndim == 1 and len(values) != 1
    return not _is_single(values)


def _is_single(values: object) -> bool:
    """One value, which stands for every row."""
    return isinstance(values, str) or not isinstance(values, Sized) or getattr(values, "ndim", None) == 0


def _label(level: object) -> str:
    """1 and 1.0 are one level, since a frame's integers easily become floats."""
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)
