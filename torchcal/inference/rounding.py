"""Whether float32 is fine enough for a posterior, from the same problem in float64 on the CPU."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.inference.convergence import Run
from torchcal.inference.targets.of_problem import ProblemSubject
from torchcal.inference.targets.target import Target
from torchcal.parameters.centring import Centring
from torchcal.problem.moving import in_float64

_DRAWS = 64
_MOST_ROUNDING = 0.1  # of the log density, over the draws. At worst it moves a mean by as many standard deviations


def with_rounding(run: Run, target: Target, theta: Tensor, rng: np.random.Generator) -> Run:
    """With a complaint if rounding shapes the draws `theta`. What it adds to all alike is an error of log Z."""
    if target.like.dtype == torch.float64 or not isinstance(target.subject, ProblemSubject):
        return run
    errors = _errors(target.subject, target.z(theta[rng.integers(len(theta), size=_DRAWS)]), target.centring, rng)
    with np.errstate(invalid="ignore"):
        spread = np.nan_to_num(errors.std(), nan=np.inf, posinf=np.inf)
    if spread > _MOST_ROUNDING:
        complaint = (
            f"In {str(target.like.dtype).removeprefix('torch.')} the density is too coarse to be trusted: among the "
            f"draws, rounding changes its logarithm by about {spread:.2g}. Fit it in float64, on the CPU if this "
            "device has none, or subtract large offsets from the data and the parameters."
        )
        return replace(run, complaints=[complaint, *run.complaints])
    return run if run.log_z_err is None else replace(run, log_z_err=float(np.hypot(run.log_z_err, errors.mean())))


def _errors(subject: ProblemSubject, z: Tensor, centring: Centring, rng: np.random.Generator) -> np.ndarray:
    """Each z stands for all the points that round to it, so it is compared with one of those."""
    rounded = as_numpy(torch.add(*subject.log_densities(z, centring)))
    points = as_numpy(z)
    nearby = as_tensor(points + np.spacing(points) * rng.uniform(-0.5, 0.5, points.shape))
    exact_centring = Centring(*(part.cpu().double() for part in centring))
    with in_float64(subject.problem) as exact:
        return rounded - as_numpy(torch.add(*ProblemSubject(exact).log_densities(nearby, exact_centring)))
