"""The check on state that copies cannot protect: a function's own, and that of objects which are not copied."""

import torch
from torch import Tensor

from torchcal.errors import InputError

_ROUNDING = 1e-4  # of the largest value: a network in float32, or a solver that starts from its last answer


def require_repeated(first: Tensor, second: Tensor, label: str) -> None:
    """Refuses a function whose two calls at the same point gave these different results."""
    size = float(first.detach().nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0.0
    if not torch.allclose(first, second, rtol=0, atol=_ROUNDING * size, equal_nan=True):
        raise InputError(
            f"{label[0].upper()}{label[1:]} gave another result when called again at the same point. It changes "
            "something that outlives the call, such as an array outside it or an attribute of an object. "
            "Write `t = t - t0` for `t -= t0`, or work on a copy."
        )
