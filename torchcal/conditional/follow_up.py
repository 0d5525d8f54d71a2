"""The end of follow-up, beyond which a survival model can only guess."""

import warnings

from torch import Tensor

from torchcal.arrays import is_constant
from torchcal.errors import RangeWarning

_HARMLESS_SHARE = 0.02  # of the rows. If fewer outlive follow-up, no guess about them can be far wrong


def is_outlived(survival: Tensor, weights: Tensor) -> bool:
    """Whether the guess matters, given each row's `survival` to the end of follow-up."""
    return float(weights @ survival / weights.sum()) > _HARMLESS_SHARE


def warn_if_unseen(subject: str, times: Tensor, horizon: float | None, stacklevel: int = 2) -> None:
    """`horizon` is the end of follow-up if that `is_outlived`. `stacklevel` counts from the caller."""
    if horizon is not None and is_constant(times) and (times > horizon).any():
        message = f"{subject} beyond the end of follow-up, {horizon:g}, where the distribution is a guess."
        warnings.warn(message, RangeWarning, stacklevel + 1)
