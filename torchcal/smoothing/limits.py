"""Intervals that have no closed form: of a function of several predictors, and across a whole curve."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor, joined_columns
from torchcal.penalised.covariance import CoefficientCovariance

_QUASI_DRAWS = 1024
_BAND_DRAWS = 10_000
_DRAWS_PER_CHUNK = 500

Entries = tuple[Tensor, Tensor]  # each row's values in a model matrix, and their columns


def joint_covariance(covariance: CoefficientCovariance, entries: Sequence[Entries], extra: Sequence[Tensor]) -> Tensor:
    """(..., rows, predictors, predictors), with each predictor's `extra` variance."""
    own = [covariance.of_rows(*each) for each in entries]
    table = {(i, i): variance + more for i, (variance, more) in enumerate(zip(own, extra, strict=True))}
    for i, j in combinations(range(len(entries)), 2):
        values, columns = (joined_columns(pair) for pair in zip(entries[i], entries[j], strict=True))
        table[i, j] = table[j, i] = (covariance.of_rows(values, columns) - own[i] - own[j]) / 2
    flat = torch.broadcast_tensors(*(table[key] for key in sorted(table)))
    return torch.stack(flat, -1).unflatten(-1, (len(entries), len(entries)))


def quantiles_of(
    function: Callable[[list[Tensor]], Tensor], eta: Sequence[Tensor], covariance: Tensor, level: float
) -> tuple[Tensor, Tensor]:
    """The central limits of a function of normal predictors, from a fixed, evenly spread set of draws."""
    count = len(eta)
    uniform = torch.quasirandom.SobolEngine(count).draw(_QUASI_DRAWS, dtype=torch.float64) + 0.5 / _QUASI_DRAWS
    normal = torch.special.ndtri(uniform).to(covariance)
    # A predictor whose terms are all excluded has no variance.
    root = torch.linalg.cholesky(covariance + (covariance.diagonal(dim1=-2, dim2=-1) * 1e-6 + 1e-30).diag_embed())
    draws = [centre + (root[..., i, :] @ normal.mT).movedim(-1, 0) for i, centre in enumerate(eta)]
    ordered = function(draws).sort(0).values
    place = max((1 - level) / 2 * _QUASI_DRAWS - 0.5, 0)
    low = int(place)
    share = place - low
    return torch.lerp(ordered[low], ordered[low + 1], share), torch.lerp(ordered[-1 - low], ordered[-2 - low], share)


def simultaneous_multiplier(
    covariance: CoefficientCovariance, entries: Entries, level: float, freedom: float, rng: np.random.Generator
) -> float:
    """The number of standard errors within which all these rows lie at once, with probability `level`."""
    values, columns = map(as_numpy, entries)
    used, places = np.unique(columns, return_inverse=True)
    X = np.zeros((len(values), len(used)))
    np.put_along_axis(X, places.reshape(columns.shape), values, 1)
    V = covariance.blocks(used[None])[0]
    sd = np.sqrt(V.diagonal())
    eigenvalues, vectors = np.linalg.eigh(V / sd / sd[:, None])
    root = X @ (sd[:, None] * vectors * np.sqrt(eigenvalues.clip(0)))
    root /= np.linalg.norm(root, axis=1, keepdims=True).clip(1e-300)
    chunks = range(_BAND_DRAWS // _DRAWS_PER_CHUNK)
    largest = np.concatenate([abs(root @ rng.standard_normal((len(used), _DRAWS_PER_CHUNK))).max(0) for _ in chunks])
    return float(np.quantile(largest * noise_ratios(_BAND_DRAWS, freedom, rng), level))


def noise_ratios(count: int, freedom: float, rng: np.random.Generator) -> np.ndarray:
    """Draws of the true noise's standard deviation over its estimate."""
    return np.sqrt(freedom / rng.chisquare(freedom, count)) if np.isfinite(freedom) else np.ones(count)


def differentiated(values: Callable[[Tensor], Tensor], x: Tensor, order: int) -> Tensor:
    """(rows, width): the derivative of each row's `values` in its own entry of x."""
    if order == 0:
        return values(x)
    # By reverse mode twice, since not every kernel has a forward derivative.
    found, pull_back = torch.func.vjp(lambda at: differentiated(values, at, order - 1), as_tensor(x))[:2]
    return torch.func.vjp(pull_back, torch.zeros_like(found))[1]((torch.ones_like(as_tensor(x)),))[0]
