"""The Gaussian at the posterior's peak, in unconstrained coordinates, where no peak lies on a bound."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.approximate.climbing import INVERSE_HESSIAN_ENTRIES, climb, polish
from torchcal.inference.approximate.importance import corrected, transported
from torchcal.inference.convergence import Run
from torchcal.inference.request import Request
from torchcal.inference.targets.ascent import REACH
from torchcal.inference.targets.target import Target
from torchcal.linalg import hessian
from torchcal.linalg.dense import cholesky
from torchcal.seeds import Seed, torch_generator

_STARTS = 16


class Peak(NamedTuple):
    z: Tensor
    precision_root: Tensor  # R, with R Rᵀ the curvature
    log_mass: float  # −inf where the curvature is not that of a peak

    @property
    def root(self) -> Tensor:
        """Of the covariance."""
        return torch.linalg.inv(self.precision_root).mT


@torch.no_grad()
def peaks(target: Target, seed: Seed) -> list[Peak]:
    """The distinct peaks that are reached from prior draws, the heaviest first."""
    ndim = target.ndim
    count = max(1, min(_STARTS, INVERSE_HESSIAN_ENTRIES // ndim**2))
    starts = target.distinct_starts(count, torch_generator(seed, target.like.device))
    target.require_gradient(starts)
    state = climb(target, target(starts), torch.full_like(starts[:, 0], REACH), progress=False)
    height = state.log_density()
    found = list[Peak]()
    for i in height.argsort(descending=True):
        is_known = any(((state.z[i] - peak.z) @ peak.precision_root).norm() < 1 for peak in found)
        if not is_known and height[i] > height.max() - 10 - ndim:
            found.append(_peak(target, polish(target, state.z[i])))
    return sorted(found, key=lambda peak: -peak.log_mass)


def _peak(target: Target, z: Tensor) -> Peak:
    def density(z: Tensor) -> Tensor:
        return torch.add(*target.log_densities(z))

    precision = -hessian(density, z, target.subject.chunk_rows)
    root, logdet = cholesky(precision)
    if not logdet.isfinite():  # z has about four units to a prior standard deviation
        return Peak(z, precision.diagonal().nan_to_num(0, 0, 0).clamp(min=1 / 16).sqrt().diag(), -math.inf)
    return Peak(z, root, float(density(z[None]) + (len(z) * math.log(2 * math.pi) - logdet) / 2))


def run(target: Target, request: Request) -> Run:
    rng = np.random.default_rng(request.seed)
    found = peaks(target, rng)
    centre = found[0].z
    root = found[0].root
    log_jacobian = root.diagonal().log().sum()
    proposal = transported(lambda noise: (centre + noise @ root.mT, log_jacobian), target, rng)
    return corrected(target, proposal, found, request, rng)
