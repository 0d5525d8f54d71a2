"""The covariance of a marginal-slope fit's coefficients, from both stages."""

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.conditional.slope.fit import Optimum

_ENOUGH_GROUPS = 30  # for their own scatter to be trusted


def sandwich(
    optimum: Optimum, influence: Tensor, feedback: Tensor, group: np.ndarray | None, robust: bool
) -> np.ndarray:
    """`feedback` is the first stage's response to the coefficients, through the correction for late entry."""
    penalty = optimum.penalty.diag()
    curvature = optimum.information + penalty
    size = curvature.diagonal().sqrt()
    scale = as_numpy(size[:, None] * size)  # everything is divided by this, so that units do not matter
    if group is None and not robust:
        meat = as_numpy(curvature + influence.mT @ influence) / scale
    else:
        shares = influence.clone()
        for piece in optimum.pieces:
            shares[piece.chosen] += piece.slope[:, None] * piece.jacobian
        meat = as_numpy(shares.mT @ shares + penalty) / scale
        if group is not None:
            grouped = as_numpy(covariance_of_sum(shares, group) + penalty) / scale
            meat = grouped if group.max() + 1 >= _ENOUGH_GROUPS else at_least(grouped, meat)
    bread = np.linalg.inv(as_numpy(curvature - feedback) / scale)
    return bread @ meat @ bread.T / scale


def covariance_of_sum(gradients: Tensor, group: np.ndarray) -> Tensor:
    """The covariance of the sum of the rows' `gradients`, of which only whole groups are independent."""
    count = int(group.max()) + 1
    totals = gradients.new_zeros(count, gradients.shape[1])
    totals.index_add_(0, torch.as_tensor(group, device=totals.device), gradients)
    return totals.mT @ totals * count / (count - 1)


def at_least(matrix: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """In every direction. A few groups can agree by chance, and would then claim more than independent rows."""
    values, vectors = linalg.eigh(matrix, floor + 1e-12 * np.eye(len(floor)))
    directions = floor @ vectors
    return directions * values.clip(1) @ directions.T
