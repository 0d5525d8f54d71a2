"""Keeps smooths monotone. A spline rises everywhere if none of its weights on the I-splines is negative."""

import numpy as np
import torch
from scipy import linalg, optimize
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.formula.matrix import ModelMatrix
from torchcal.memory import require_entries
from torchcal.penalised.covariance import CoefficientCovariance


class Projection:
    """To the nearest coefficients that keep the smooths monotone, in the metric of their covariance V.

    From a Gaussian fit, that is the constrained maximum of the penalised likelihood. With the weights A β, it is
    β + V Aᵀm for the m ≥ 0 that solve a small non-negative least-squares problem.
    """

    def __init__(self, matrix: ModelMatrix, covariance: CoefficientCovariance) -> None:
        monotone = [(basis, span) for basis, span in matrix.placed() if basis.monotone]
        count = sum(basis.levels * len(basis.increments()) for basis, _ in monotone)
        require_entries(8.0 * count * matrix.size, f"The monotone smooths have {count} constraints, and holding them")
        parts = []
        for basis, span in monotone:
            own = np.kron(np.eye(basis.levels), as_numpy(basis.increments()))
            parts.append(np.pad(own, ((0, 0), (span.start, matrix.size - span.stop))))
        faces = np.vstack(parts)
        self.faces = faces / np.sqrt((faces * covariance.times(faces.T).T).sum(1, keepdims=True))
        self.pushes = covariance.times(self.faces.T)
        # A smooth that has become a line has all but equal weights, whose correlation is singular.
        self.root = linalg.cholesky(self.faces @ self.pushes + 1e-10 * np.eye(count))

    def __call__(self, coef: np.ndarray) -> np.ndarray:
        target = -linalg.solve_triangular(self.root, self.faces @ coef, trans="T")
        return coef + self.pushes @ optimize.nnls(self.root, target, maxiter=100 * len(target))[0]


def clamped(matrix: ModelMatrix, coef: Tensor) -> Tensor:
    """(..., size): with zero for each negative weight, so that no optimiser or sampler can undo the constraint."""
    if not any(basis.monotone for basis in matrix.bases):
        return coef
    parts = []
    for basis, span in matrix.placed():
        own = coef[..., span]
        if basis.monotone:
            faces = basis.increments()
            levels = own.unflatten(-1, (basis.levels, basis.width))
            own = (levels - (levels @ faces.mT).clamp(max=0) @ torch.linalg.pinv(faces).mT).flatten(-2)
        parts.append(own)
    return torch.cat(parts, -1)
