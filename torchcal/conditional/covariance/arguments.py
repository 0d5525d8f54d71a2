"""Checks the scores, the covariates and the weights that a conditional covariance is given."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, is_constant
from torchcal.errors import InputError
from torchcal.io.frames import in_order, real_tensor, require_aligned


def _finite(values: ArrayLike, name: str) -> Tensor:
    if isinstance(values, Mapping):
        raise InputError(f"{name} is an array, a tensor or a data frame, not a dict. Give pd.DataFrame({name}).")
    tensor = real_tensor(values, name, ", with factors as indicator columns")
    if is_constant(tensor) and not (finite := tensor.isfinite()).all():
        row = int((~finite).flatten().nonzero()[0]) // max(1, tensor.shape[1:].numel())
        raise InputError(f"{name} is missing or infinite in row {row}. Drop or fill such rows.")
    return tensor


def checked_weights(weights: ArrayLike, rows: int) -> np.ndarray:
    w = as_numpy(_finite(weights, "weights"))
    if w.shape != (rows,) or (w < 0).any() or not w.any():
        raise InputError(f"weights needs {rows} numbers that are not negative, and not all zero.")
    return w


def _group_numbers(groups: ArrayLike, rows: int) -> np.ndarray:
    labels = as_numpy(groups)
    if labels.shape != (rows,) or pd.isna(labels).any():
        raise InputError(f"groups needs a label for each of the {rows} rows, with none missing.")
    return pd.factorize(labels)[0]


def training_rows(
    z: ArrayLike, a: ArrayLike, weights: ArrayLike | None, groups: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """Those that have weight."""
    require_aligned(z=z, a=a, weights=weights, groups=groups)
    scores, covariates = (as_numpy(_finite(values, name)) for values, name in ((z, "z"), (a, "a")))
    scores, covariates = (x[:, None] if x.ndim == 1 else x for x in (scores, covariates))
    if scores.ndim != 2 or covariates.ndim != 2 or len(scores) != len(covariates) or not scores.size:
        raise InputError(
            f"Expected z of shape (rows, K) and a of shape (rows, P), got {scores.shape} and {covariates.shape}."
        )
    w = np.ones(len(scores)) if weights is None else checked_weights(weights, len(scores))
    kept = slice(None) if w.all() else w > 0
    return scores[kept], covariates[kept], w[kept], None if groups is None else _group_numbers(groups, len(w))[kept]


def checked_points(values: ArrayLike, name: str, columns: list[str] | None, width: int, like: Tensor) -> Tensor:
    """(..., width). A data frame's columns are matched by name."""
    points = _finite(in_order(values, columns, name), name).to(like)
    points = points[..., None] if width == 1 and points.ndim < 2 else points
    if points.shape[-1:] != (width,):
        raise InputError(f"Expected {width} column(s), as {name} had in the fit, and got shape {tuple(points.shape)}.")
    return points
