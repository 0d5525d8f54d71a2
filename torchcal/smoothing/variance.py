"""The posterior variance of a linear predictor, differentiable in the covariates."""

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.penalised.fit import Fit

_ENTRIES_PER_CHUNK = 2**21


def predictor_variance(fit: Fit, values: Tensor, columns: Tensor) -> Tensor:
    """xᵀ (local + root rootᵀ) x for each row x, which has these `values`, (..., rows, width), in these `columns`."""
    places = as_numpy(columns)
    by_level = (places != places[:1]).any(0)  # the others are in the same column on every row
    in_blocks = (np.diff(fit.local.indptr) > 0)[places].any(0)
    shared_root = as_tensor(fit.root[places[:1, ~by_level].ravel()], values)

    def of_chunk(x: Tensor, at: np.ndarray) -> Tensor:
        own_root = as_tensor(fit.root[at[:, by_level]], x)
        spread = x[..., ~by_level] @ shared_root + (x[..., by_level, None] * own_root).sum(-2)
        variance = spread.square().sum(-1)
        if in_blocks.any():
            left, right = np.broadcast_arrays(at[:, in_blocks, None], at[:, None, in_blocks])
            blocks = as_tensor(fit.local[left.ravel(), right.ravel()].reshape(left.shape), x)
            variance = variance + (x[..., in_blocks, None] * blocks * x[..., None, in_blocks]).sum((-2, -1))
        return variance

    entries = (1 + by_level.sum()) * fit.root.shape[1] + in_blocks.sum() ** 2
    length = max(1, _ENTRIES_PER_CHUNK // max(1, int(entries)))
    chunks = (slice(start, start + length) for start in range(0, len(places), length))
    return torch.cat(
        [values[..., :0, :].sum(-1), *(of_chunk(values[..., rows, :], places[rows]) for rows in chunks)], -1
    )
