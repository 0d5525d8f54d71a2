"""Keeps invalid rows of θ out of a density and out of its gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchcal.execution.recording import is_recording


def on_valid(density: Callable[[Tensor], Tensor], rows: Tensor, valid: Tensor) -> Tensor:
    """`density` of the valid rows, and −inf with a zero gradient for the rest."""
    if is_recording():
        if not rows.is_cpu:  # where an index out of range would end the process, and one slow row holds up the rest
            stand_in = rows.detach().index_select(0, valid.byte().argmax(0, keepdim=True))
            rows = torch.where(valid[:, None], rows, stand_in)
        return torch.where(valid, density(rows), -torch.inf)
    if valid.all():
        return density(rows)
    result = rows[:, :0].sum(-1) - torch.inf
    return result.index_put((valid,), density(rows[valid])) if valid.any() else result


def where_finite(density: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """`density`, with −inf and a zero gradient wherever it is not finite."""
    values = density(rows)
    valid = values.isfinite()
    if is_recording():
        return torch.where(valid, values, -torch.inf)
    if valid.all():
        return values
    # Masking the result would not do: 0 × NaN would still reach the gradient of weights that the rows share.
    return on_valid(density, rows, valid) if values.requires_grad else values.masked_fill(~valid, -torch.inf)
