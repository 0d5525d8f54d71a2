"""One measurement."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, UserData, as_numpy, numeric_or_opaque
from torchcal.copies import copied
from torchcal.errors import InputError
from torchcal.io.frames import HasColumns, require_aligned
from torchcal.terms.term import Points

if TYPE_CHECKING:
    from torchcal.io.tables import Column


class Options(TypedDict, total=False):
    """The arguments of a `Dataset` that are no columns."""

    label: str
    meta: Mapping[str, UserData] | None
    norm_err: ArrayLike | None
    offset_err: ArrayLike | None


@dataclass(eq=False, init=False, repr=False)
class Dataset(Points):
    """Measured values with their errors. Tensors stay tensors; other arrays become NumPy.

    Args:
        x: Where they were measured. It is passed to the model and not interpreted.
        y: (points,)
        y_err: The statistical errors, as standard deviations in the units of y.
        label: Names the data set in messages and plots.
        meta: Facts about the whole set, such as a beam energy, for models and terms to read.
        norm_err, offset_err: Reported systematic errors, fractional and absolute. They count in a bare
            `Comparison`. In a `Constraint`, list `comparison.reported_terms()` among its terms.

    Example:
        ```python
        data = tc.Dataset([0, 1, 2], [5.2, 2.9, 1.9], y_err=0.05, norm_err=0.03, label="run 1")
        ```
    """

    x: UserData
    y: Tensor | np.ndarray
    y_err: Tensor | np.ndarray
    label: str
    meta: dict[str, UserData]
    norm_err: Numbers | None
    offset_err: Numbers | None

    def __init__(
        self,
        x: UserData,
        y: ArrayLike,
        y_err: ArrayLike | None = None,
        label: str = "",
        meta: Mapping[str, UserData] | None = None,
        norm_err: ArrayLike | None = None,
        offset_err: ArrayLike | None = None,
    ) -> None:
        super().__init__()
        self.label = str(label)
        self.meta = copied(dict(meta or {}))
        require_aligned(y=y, x=x, y_err=y_err, norm_err=norm_err, offset_err=offset_err)
        values = self._numbers("y", y)
        if values.ndim != 1 or len(values) == 0:
            raise self._error(f"y must be one-dimensional and not empty, but has shape {values.shape}. Flatten it")
        n = len(values)
        self._keep("y", values, like=y)
        self._keep("y_err", np.broadcast_to(self._errors("y_err", 0.0 if y_err is None else y_err, n), n), like=y)
        for name, given in (("norm_err", norm_err), ("offset_err", offset_err)):
            errors = None if given is None else self._errors(name, given, n)
            if errors is None or errors.ndim == 0:
                setattr(self, name, None if errors is None else float(errors))
            else:
                self._keep(name, errors, like=y)
        grid = numeric_or_opaque(x)
        is_number = isinstance(grid, Tensor | np.ndarray) and grid.ndim == 0
        if is_number or (isinstance(grid, Tensor | np.ndarray | list) and len(grid) != n):
            found = "a single number" if is_number else f"length {len(grid)}"
            raise self._error(f"x has {found} and y has length {n}. Give one x for each y, along x's first axis")
        if isinstance(grid, Tensor):
            self._keep("x", self._numbers("x", x), like=x)
        else:
            self.x = copied(x)

    @classmethod
    def from_frame(
        cls,
        frame: HasColumns | Mapping[str, ArrayLike],
        x: str | Sequence[str] = "x",
        y: str = "y",
        y_err: str | float | None = None,
        *,
        date_format: str | None = None,
        time_unit: str | None = None,
        time_origin: str | None = None,
        **options: Unpack[Options],
    ) -> "Dataset":
        """From named columns of a table.

        Args:
            frame: A data frame, or a dict of columns.
            x: A column, or several, which give a matrix. Dates or times become numbers, whose unit and origin are
                `meta["x_unit"]` and `meta["x_origin"]`.
            y: A column.
            y_err: A column, or one number for all points. By default, the errors written in y, as in 1.23(4).
            date_format: How x, or its first column, is written, such as "%d/%m/%Y", if its dates are ambiguous.
            time_unit: "seconds", "minutes", "hours", "days" or "years". By default days, or seconds if x has no date.
            time_origin: Where x is 0, such as "2024-02-27". By default the earliest date, or else 00:00:00.
            options: The other arguments of `Dataset`.
        """
        from torchcal.io.tables import read_columns  # pandas is slow to import

        columns = read_columns(frame, _named(x, y, y_err), date_formats=_date_formats(x, date_format))
        return cls._from_columns(columns, x, y, y_err, time_unit, time_origin, options)

    @classmethod
    def from_csv(
        cls,
        path: str | os.PathLike[str],
        x: str | Sequence[str] = "x",
        y: str = "y",
        y_err: str | float | None = None,
        decimal: str | None = None,
        *,
        sheet: str | None = None,
        date_format: str | None = None,
        time_unit: str | None = None,
        time_origin: str | None = None,
        **options: Unpack[Options],
    ) -> "Dataset":
        """From named columns of a text table or an .xlsx workbook.

        Args:
            path: The file.
            x, y, y_err, date_format, time_unit, time_origin, options: As for `from_frame`.
            decimal: "." or ",". It is needed only if the file is ambiguous.
            sheet: The name of a workbook's sheet. It is needed only if several have these columns.
        """
        from torchcal.io.tables import read_columns

        columns = read_columns(path, _named(x, y, y_err), decimal, sheet, _date_formats(x, date_format))
        options.setdefault("label", Path(path).stem)
        return cls._from_columns(columns, x, y, y_err, time_unit, time_origin, options)

    @classmethod
    def _from_columns(
        cls,
        columns: "Mapping[str, Column]",
        x: str | Sequence[str],
        y: str,
        y_err: str | float | None,
        time_unit: str | None,
        time_origin: str | None,
        options: Options,
    ) -> "Dataset":
        from torchcal.io.tables import elapsed

        meta: dict[str, UserData] = {}
        axes = []
        for prefix, name in [("x", x)] if isinstance(x, str) else zip(x, x, strict=True):
            values, x_err = columns[name]
            if values.dtype.kind in "mM":
                values, meta[f"{prefix}_unit"], meta[f"{prefix}_origin"] = elapsed(values, time_unit, time_origin)
            if x_err is not None:
                meta[f"{prefix}_err"] = x_err
            axes.append(values)
        if (time_unit or time_origin) and not any(key.endswith("_unit") for key in meta):
            raise InputError(f"time_unit and time_origin are for dates and times, and {x!r} holds plain numbers.")
        measured, written_errors = columns[y]
        if y_err is None or (y_err == y and written_errors is not None):
            errors: ArrayLike | None = written_errors
        else:
            errors = columns[y_err].values if isinstance(y_err, str) else y_err
        options["meta"] = meta | dict(options.get("meta") or {})
        return cls(axes[0] if isinstance(x, str) else np.column_stack(axes), measured, errors, **options)

    def _error(self, problem: str) -> InputError:
        return InputError(f"Dataset {self.label!r}: {problem}." if self.label else f"Dataset: {problem}.")

    def _numbers(self, name: str, given: ArrayLike) -> np.ndarray:
        if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
            given = np.ma.filled(given.astype(float), np.nan)
        tensor = numeric_or_opaque(given)
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            raise self._error(f"{name} must hold real numbers only. Convert or remove the other entries")
        values = as_numpy(tensor)
        if (bad := np.argwhere(~np.isfinite(np.atleast_1d(values)))).size:
            remedy = "Remove those points" + ("" if name in ("x", "y") else ", or give 0 and add a noise term")
            raise self._error(
                f"{name} is NaN or infinite at {len(bad)} point(s), the first at index {bad[0, 0]}. {remedy}"
            )
        return values

    def _errors(self, name: str, given: ArrayLike, n: int) -> np.ndarray:
        errors = self._numbers(name, given)
        if errors.shape == (n, n):
            raise self._error(
                f"{name} is a matrix. Leave it out, and give a covariance matrix as a term: "
                "tc.Constraint(comparison, [tc.Term(matrix)])"
            )
        if errors.shape not in ((), (n,)):
            raise self._error(
                f"{name} has shape {errors.shape} and y has length {n}. Give one error, or one for each y"
            )
        if (errors < 0).any():
            raise self._error(
                f"{name} is negative at index {np.argmax(errors < 0)}. Errors are standard deviations, 0 or more"
            )
        return errors

    def _keep(self, name: str, values: np.ndarray, like: object) -> None:
        copy = np.array(values)
        if isinstance(like, Tensor):
            self.register_buffer(name, torch.from_numpy(copy), persistent=False)
        else:
            copy.flags.writeable = False  # a comparison would not see the change
            setattr(self, name, copy)

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"Dataset({self.label!r}, {len(self)} points)"


def _named(x: str | Sequence[str], y: str, y_err: str | float | None) -> list[str]:
    if isinstance(y, list | tuple):
        raise InputError(f"y is one column, not {y!r}. Read one data set for each.")
    names = [*([x] if isinstance(x, str) or not isinstance(x, Iterable) else x), y]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f'Columns are given by their names in the header, as in x="angle"; got x={x!r} and y={y!r}.')
    return [*names, *([y_err] if isinstance(y_err, str) else [])]


def _date_formats(x: str | Sequence[str], date_format: str | None) -> dict[str, str | None]:
    """Of several columns x, it is for the first."""
    return {} if date_format is None else {x if isinstance(x, str) else x[0]: date_format}
