"""Users' matrices of numbers, which may be masked arrays or data frames."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard, cast, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_tensor, in_kind_of
from torchcal.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@runtime_checkable
class HasColumns(Protocol):
    """A data frame, from pandas or from another library."""

    @property
    def columns(self) -> Sequence[str]: ...

    def __getitem__(self, column: str, /) -> ArrayLike: ...


def real_tensor(values: ArrayLike, name: str, advice: str = "") -> Tensor:
    """In float64, with NaN for masked entries. A tensor, or a sequence of them, keeps its graph."""
    if isinstance(values, list | tuple) and values and all(isinstance(value, Tensor) for value in values):
        parts = cast(list[Tensor], values)
        if len({part.shape for part in parts}) > 1:
            raise InputError(f"{name} holds tensors of different shapes. Join them into one.")
        values = torch.stack(parts)
    try:
        if values.is_complex() if isinstance(values, Tensor) else np.iscomplexobj(values):
            raise TypeError("give real and imaginary parts as separate entries")
        if _holds_times(values):
            raise TypeError("convert dates and durations to numbers, in a unit that you choose")
        return as_tensor(
            np.ma.filled(values.astype(float), np.nan) if isinstance(values, np.ma.MaskedArray) else values
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers{advice} ({error}).") from error


def _holds_times(values: object) -> bool:
    if is_pandas(values):
        return any(dtype.kind in "mM" for dtype in np.atleast_1d(values.dtypes))
    return isinstance(values, np.ndarray | np.generic) and values.dtype.kind in "mM"


def in_kind_as(result: Tensor, values: object) -> Numbers:
    """A tensor if `values` was one, or a sequence of them."""
    return in_kind_of(result, *(values if isinstance(values, list | tuple) else [values]))


def column_names(values: object) -> list[str] | None:
    return [str(name) for name in values.columns] if isinstance(values, HasColumns) else None


def in_order(values: ArrayLike, columns: list[str] | None, name: str) -> ArrayLike:
    """A data frame, or one row of it, with the `columns` that a fit had, in that order. Others go by position."""
    if columns and is_pandas(values) and values.ndim == 1 and any(column in values.index for column in columns):
        return cast("pd.DataFrame", in_order(values.to_frame().T, columns, name)).iloc[0]
    if not columns or (found := column_names(values)) is None or found == columns:
        return values
    if missing := [column for column in columns if column not in found]:
        raise InputError(f"{name} lacks the column(s) {missing} of the fit.")
    frame = cast("pd.DataFrame", values)
    return frame[[frame.columns[found.index(column)] for column in columns]]


def require_aligned(**arguments: object) -> None:
    """Rows are matched by position, where pandas would match them by label."""
    labelled = [(name, values.index) for name, values in arguments.items() if is_pandas(values)]
    for name, index in labelled[1:]:
        first, expected = labelled[0]
        if len(index) == len(expected) and not index.equals(expected) and index.isin(expected).all():
            raise InputError(
                f"{name} has the rows of {first} in another order. Align them with .loc[], or pass .to_numpy() to "
                "match them by position."
            )


def is_pandas(values: object) -> TypeGuard["pd.DataFrame"]:
    """A data frame or a series. There can be none before pandas, which is slow to import, has been imported."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(values, pandas.DataFrame | pandas.Series)
