"""The covariance of a marginal-slope fit's coefficients, from both stages."""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from torchcal.conditional.slope.fit import Optimum

_ENOUGH_GROUPS = 30


def sandwich(optimum: Optimum, influence: np.ndarray, feedback: Any, group: Any, robust: bool) -> np.ndarray:
    """`feedback` is the first stage's response to the coefficients, through the correction for late entry."""
    penalty = np.diag(optimum.penalty)
    size = np.sqrt((optimum.information + penalty).diagonal())
    scale = np.outer(size, size)
    if group is None and not robust:
        meat = (optimum.information + influence.T @ influence + penalty) / scale
    else:
        shares = influence.copy()
        for piece in optimum.pieces:
            shares[piece.chosen] += piece.slope[:, None] * piece.jacobian
        meat = (shares.T @ shares + penalty) / scale
        if group is not None:
            totals = sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group))))) @ shares
            grouped = (totals.T @ totals * len(totals) / (len(totals) - 1) + penalty) / scale
            meat = grouped if len(totals) >= _ENOUGH_GROUPS else _at_least(grouped, meat)
    bread = np.linalg.inv((optimum.information + penalty - feedback) / scale)
    return bread @ meat @ bread.T / scale


def _at_least(matrix: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """In every direction. A few groups can agree by chance, and would then claim more than independent rows."""
    values, vectors = linalg.eigh(matrix, floor + 1e-12 * np.eye(len(floor)))
    directions = floor @ vectors
    return directions * values.clip(1) @ directions.T
