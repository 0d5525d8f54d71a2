"""Corrects an approximation of the posterior by importance sampling, and says when that cannot work.

The check is the Pareto k of Vehtari et al., "Pareto smoothed importance sampling" (2024).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import stats
from scipy.special import logsumexp
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.inference.convergence import LOG_Z_ERROR, Run, diagnostic, review
from torchcal.inference.request import Request
from torchcal.inference.targets.target import Target

PARETO_K_LIMIT = 0.7
_FEWEST_DRAWS = 4000  # with fewer, k is too noisy to judge by
_MOST_DRAWS_PER_EFFECTIVE = 50
_MISSED_SHARE = 0.01

Proposal = Callable[[int], tuple[Tensor, Tensor]]  # so many draws of z, with their log density


def transported(
    transport: Callable[[Tensor], tuple[Tensor, Tensor]], target: Target, rng: np.random.Generator
) -> Proposal:
    """`transport` maps unit normal noise to z, with its log Jacobian."""
    # Approximations are too thin in the tails, which weights cannot repair. Student-t noise thickens them.
    student = stats.multivariate_t(np.zeros(target.ndim), df=8 + target.ndim, seed=rng)

    def propose(n: int) -> tuple[Tensor, Tensor]:
        noise = student.rvs(n).reshape(n, target.ndim)
        z, log_jacobian = transport(as_tensor(noise, target.like))
        return z, as_tensor(student.logpdf(noise), z) - log_jacobian

    return propose


def corrected(
    target: Target,
    propose: Proposal,
    others: Sequence[tuple[Tensor, Tensor, float]],
    request: Request,
    rng: np.random.Generator,
) -> Run:
    """`others` has peaks that the proposal may have missed, each as z, the root of its precision and its log mass."""
    ndim = target.ndim
    ess = request.ess
    more = max(_FEWEST_DRAWS, math.ceil(1.5 * ess))
    most = max(more, _MOST_DRAWS_PER_EFFECTIVE * ess)
    points = []
    ratios = []
    while True:
        for z, log_proposal in zip(*(part.split(target.subject.chunk_rows) for part in propose(more)), strict=True):
            ratio = as_numpy(target(z, gradient=False).log_density() - log_proposal).astype(float)
            points.append(z)
            ratios.append(np.where(np.isfinite(ratio), ratio, -np.inf))
            request.bar.update(0)
        z = torch.cat(points)
        log_weights = np.concatenate(ratios)
        if not np.isfinite(log_weights).any():
            raise target.nowhere_finite(len(z))
        log_z = float(logsumexp(log_weights) - math.log(len(z)))
        weights = np.exp(log_weights - log_z)
        error = float(weights.std(ddof=1) / math.sqrt(len(z)))
        theta = as_numpy(target.theta(z[_resampled(weights, request.chains or 4, rng)]))
        factor = max(review(theta, ess)[0], (error / LOG_Z_ERROR) ** 2)
        k = pareto_k(weights)
        # A k that is too high may be noise in a first, small sample.
        factor = max(factor, 2) if k > PARETO_K_LIMIT and len(z) < 4 * _FEWEST_DRAWS else factor
        if factor <= 1 or len(z) >= most or request.exhausted() or (k > PARETO_K_LIMIT and len(z) >= 4 * _FEWEST_DRAWS):
            break
        more = math.ceil(min(max(1.1 * factor - 1, 0.2) * len(z), 3 * len(z), most - len(z)))

    complaints = []
    if k > PARETO_K_LIMIT:
        complaints.append(
            f"The approximation is too far from the posterior to be corrected (Pareto k {k:.2f}, above "
            f'{PARETO_K_LIMIT}). Use method="svi" with guide="flow", or method="tempered".'
        )
    for centre, root, log_mass in others:
        near = as_numpy(((z - centre) @ root).square().sum(1)) < stats.chi2(ndim).ppf(0.9)
        if log_mass > log_z + math.log(_MISSED_SHARE) and not near.any():
            values = ", ".join(f"{value:.4g}" for value in target.theta(centre)[:8].tolist())
            complaints.append(f'The approximation misses another mode, at ({values}). Use method="tempered".')
            break
    return Run(theta, np.zeros(theta.shape[:2], dtype=bool), log_z, error, complaints)


def pareto_k(weights: np.ndarray) -> float:
    """The shape of the weights' upper tail. Their variance is finite below 0.5, and their mean below 1."""
    if np.count_nonzero(weights) <= 3 * math.sqrt(len(weights)) + 1:  # too few to fill the tail that is fitted
        return math.inf
    return float(np.nan_to_num(diagnostic("pareto_khat", weights[None], r_eff=1.0, tail="right"), nan=np.inf))


def _resampled(weights: np.ndarray, chains: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling keeps copies adjacent, where the effective sample size can see them."""
    effective = weights.sum() ** 2 / (weights**2).sum()
    length = max(100, math.ceil(min(len(weights), 2 * effective) / chains))
    cumulative = weights.cumsum()
    count = chains * length
    return np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count * cumulative[-1]).reshape(chains, -1)
