"""The x, y and errors that `fit` is given, in the forms that `curve_fit` takes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from torchcal.arrays import Array, ArrayLike, UserData, as_numpy
from torchcal.declarations import Dataset
from torchcal.errors import InputError
from torchcal.io.frames import HasColumns, column_names, real_tensor, require_aligned


@dataclass(frozen=True)
class Arrangement:
    """How the user's function wants x. A `Dataset` always has the points along its first axis."""

    columns: tuple[str, ...] = ()  # if x was a data frame or a dict
    is_transposed: bool = False  # a row for each variable

    @classmethod
    def of(cls, x: UserData, count: int) -> Self:
        if isinstance(x, Mapping | HasColumns):
            names = x if isinstance(x, Mapping) else column_names(x) or ()
            return cls(columns=tuple(name for name in names if as_numpy(x[name]).dtype.kind not in "OUS"))
        shape = _masked(x, "x").shape
        return cls(is_transposed=len(shape) == 2 and shape[1] == count)

    def as_points(self, x: UserData) -> np.ma.MaskedArray:
        if not self.columns:
            return _masked(x, "x").T if self.is_transposed else _masked(x, "x")
        found = x if isinstance(x, Mapping) else column_names(x) or ()
        if missing := [name for name in self.columns if name not in found]:
            raise InputError(f"x needs the column(s) {missing}, as the fit had.")
        return _masked([x[name] for name in self.columns], "x").T

    def as_given(self, points: Array) -> Array | dict[str, Array]:
        if self.columns:
            return dict(zip(self.columns, points.T, strict=True))
        return points.T if self.is_transposed else points


class Measured(NamedTuple):
    data: Dataset
    covariance: np.ndarray | None  # if the errors were given as one
    arrangement: Arrangement
    masked_count: int
    whole_x: np.ndarray  # with the points at which only y or its error is masked


def measured(x: UserData, y: ArrayLike, y_err: ArrayLike | None) -> Measured:
    """Without the points at which any of them is masked."""
    require_aligned(y=y, x=x, y_err=y_err)
    values = _masked(y, "y")
    if values.ndim != 1:
        raise InputError(f"y must be one-dimensional, but has shape {values.shape}. Flatten it, and x likewise.")
    count = len(values)
    arrangement = Arrangement.of(x, count)
    points = arrangement.as_points(x)
    errors = _masked(0.0 if y_err is None else y_err, "y_err")
    if points.shape[:1] != (count,):
        raise InputError(f"x has shape {points.shape}, and y has {count} values. Give one x for each y.")
    if errors.shape not in ((), (count,), (count, count)):
        raise InputError(
            f"y_err has shape {errors.shape}, and y has {count} values. Give one standard deviation, one for each y, "
            "or their covariance matrix."
        )
    is_matrix = errors.ndim == 2
    of_points = errors.diagonal() if is_matrix else errors * np.ones(count)
    kept = ~np.ma.getmaskarray(np.ma.column_stack([points.reshape(count, -1), values, of_points])).any(1)
    if not kept.any():
        raise InputError("There are no points to fit." if not count else "Every point is masked.")

    for name, array in (("x", points), ("y", values), ("y_err", of_points)):
        if (bad := np.flatnonzero(kept & ~np.isfinite(array.data.reshape(count, -1)).all(1))).size:
            raise InputError(
                f"{name} is NaN or infinite at {len(bad)} point(s), the first at index {bad[0]}. To leave them out, "
                f"give np.ma.masked_invalid({name})."
            )
    if y_err is not None and (bad := np.flatnonzero(kept & (of_points.data <= 0))).size:
        raise InputError(
            f"y_err is not positive at {len(bad)} point(s), the first at index {bad[0]}. Give each its standard "
            "deviation. For counts, which may be zero, use a problem with likelihood=tc.Poisson()."
        )
    labels = {f"{axis}_label": str(label) for axis, given in (("x", x), ("y", y)) if (label := _name(given))}
    sd = None if is_matrix or y_err is None else of_points.data[kept]
    data = Dataset(points.data[kept], values.data[kept], sd, meta=labels)
    covariance = errors.filled(np.nan)[np.ix_(kept, kept)] if is_matrix else None
    has_x = np.isfinite(points.filled(np.nan).reshape(count, -1)).all(1)
    return Measured(data, covariance, arrangement, (~kept).sum(), points.data[has_x])


def _masked(values: UserData, name: str) -> np.ma.MaskedArray:
    """A list of arrays may have masked ones among them."""
    if isinstance(values, list | tuple) and values and all(np.ndim(part) == 1 for part in values):
        if len(set(map(len, values))) > 1:
            raise InputError(f"The arrays in {name} differ in length: {sorted(set(map(len, values)))}.")
        return np.ma.stack([_masked(part, name) for part in values])
    mask = values.mask if isinstance(values, np.ma.MaskedArray) else False
    return np.ma.array(as_numpy(real_tensor(values, name)), mask=mask)


def _name(values: UserData) -> object:
    """That of a pandas series."""
    return None if isinstance(values, Tensor | HasColumns) else getattr(values, "name", None)
