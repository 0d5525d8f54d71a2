"""A measured input, as a function of time."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import ArrayLike, as_tensor
from torchcal.errors import InputError
from torchcal.sequential.data import with_gaps


def interpolate(
    t: ArrayLike, times: ArrayLike, values: ArrayLike, kind: Literal["linear", "previous"] = "linear"
) -> Tensor:
    """The value at `t` of a quantity that is known at some times. Before and after those it stays constant.

    In an ODE's right-hand side, the steps stop at each of the times.

    Args:
        t: Any shape.
        times: (n,), in increasing order. A time that is given twice makes a jump.
        values: (n,), or (n, ...) for several quantities. They and the times may be parameters.
        kind: "linear" joins the values by straight lines, and "previous" holds each until the next time.

    Returns:
        A tensor in the shape of `t`, followed by that of one value.

    Example:
        ```python
        def rhs(t, y, rate, meta):
            return rate * (tc.interpolate(t, meta["hours"], meta["outside"]) - y)
        ```
    """
    at = t if isinstance(t, Tensor) and t.is_floating_point() else as_tensor(t)
    knots, heights = (as_tensor(array, at) for array in (times, values))
    if kind not in ("linear", "previous"):
        raise InputError(f'The kind of interpolation is "linear" or "previous", not {kind!r}.')
    if knots.ndim != 1 or not len(knots) or heights.shape[:1] != knots.shape:
        raise InputError(
            f"Expected one value for each time, but got shapes {tuple(knots.shape), tuple(heights.shape)}."
        )
    gaps = knots.diff()
    if not isinstance(times, Tensor) and not _is_increasing(with_gaps(times).astype(float)):
        raise InputError("The times of an interpolation must be finite and in increasing order. Sort them.")
    if not isinstance(values, Tensor) and np.isnan(with_gaps(values).astype(float)).any():
        raise InputError("The values of an interpolation have a NaN or a mask. Leave those times out.")

    # Tables with an entry for each number of knots that can lie at or before t.
    spread = (-1, *[1] * (heights.ndim - 1))
    passed = torch.searchsorted(knots.contiguous(), at.reshape(-1).contiguous(), right=True)
    result = torch.cat([heights[:1], heights])[passed]
    if kind == "linear":
        flat = torch.zeros_like(heights[:1])
        slopes = torch.cat([flat, heights.diff(dim=0) / gaps.where(gaps > 0, 1).reshape(spread), flat])
        result = result + slopes[passed] * (at.reshape(-1) - torch.cat([knots[:1], knots])[passed]).reshape(spread)
    # Times that are tensors may vary, and cannot be refused.
    result = result + torch.where((gaps >= 0).all(), 0.0, torch.nan)
    return result.reshape((*at.shape, *heights.shape[1:]))


def _is_increasing(times: np.ndarray) -> bool:
    return bool(np.isfinite(times).all() and (np.diff(times) >= 0).all())
