"""log Z from draws that a sampler has already made, by bridge sampling to a mixture fitted to half of them."""

from dataclasses import replace

import numpy as np
import torch

from torchcal.arrays import as_tensor
from torchcal.devices import precise
from torchcal.inference.convergence import LOG_Z_ERROR, Run
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered.chains import bridge
from torchcal.inference.tempered.mixture import Mixture, affordable_components
from torchcal.seeds import torch_generator

_POINTS = 2000  # of the posterior, and as many of the proposal
_POINTS_PER_DIMENSION = 10  # with fewer, the fitted covariance is too noisy to overlap the posterior


def with_evidence(run: Run, target: Target, seed: int) -> Run:
    """Or the run as it is, if log Z cannot be had to the usual error."""
    chains, length, _ = run.theta.shape
    half = length // 2
    if chains * half < _POINTS_PER_DIMENSION * target.ndim or target.remaining < 3 * _POINTS:
        return run
    later = np.unique(np.linspace(half, length - 1, max(2, _POINTS // chains), dtype=int))
    fitted, drawn = (
        target.z(target.whole(as_tensor(theta, target.like).flatten(0, 1)))[None]
        for theta in (run.theta[:, : half : 1 + chains * half // (4 * _POINTS)], run.theta[:, later])
    )
    generator = torch_generator(seed, drawn.device)
    components = affordable_components(fitted.shape[1], target.ndim)
    proposal = Mixture.fit(fitted, torch.ones_like(fitted[..., 0]), components, generator)
    proposed = proposal.sample(drawn.shape[1], generator)
    log_ratios = (
        precise(target(z[0], gradient=False).log_density() - proposal.log_prob(z)).view(1, chains, -1)
        for z in (drawn, proposed)
    )
    log_z, error = map(float, bridge(*log_ratios))
    return replace(run, log_z=log_z, log_z_err=error) if error <= LOG_Z_ERROR else run
