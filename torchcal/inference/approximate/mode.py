"""The posterior's mode, and the Gaussian that fits there."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.devices import precise
from torchcal.display import Report, Reported, to_precision
from torchcal.errors import InputError
from torchcal.inference.approximate.climbing import INVERSE_HESSIAN_ENTRIES, climb, polish
from torchcal.inference.targets.ascent import REACH
from torchcal.inference.targets.target import Init, Target
from torchcal.io import SavedFields
from torchcal.linalg import hessian, jacobian
from torchcal.linalg.dense import cholesky
from torchcal.parameters.results import BestFit
from torchcal.problem import Problem
from torchcal.seeds import Seed, torch_generator
from torchcal.verdict import Judged, Verdict, warn_unless_converged

_DISTANCE = 1e-3  # from the mode, in standard deviations, that counts as converged


@dataclass(frozen=True, repr=False)
class Mode(Reported, BestFit, Judged, SavedFields):
    """`covariance` is the inverse Hessian of the negative log posterior in θ; NaN if that is not positive definite."""

    KIND = "Mode"

    theta: np.ndarray
    covariance: np.ndarray
    log_posterior: float
    names: list[str]
    messages: list[str]

    @property
    def verdict(self) -> Verdict:
        """It has converged if it is a peak, found to a thousandth of a standard deviation."""
        return Verdict(self.messages)

    def _report(self) -> Report:
        rows = zip(self.names, self.theta, np.sqrt(self.covariance.diagonal()), strict=True)
        table = [[name, to_precision(value, sd), f"{sd:.3g}"] for name, value, sd in rows]
        lines = self.verdict.headed(f"the mode, with a log posterior of {self.log_posterior:.3f}")
        return Report(lines, [["", "value", "sd"], *table])


@torch.no_grad()
def find_map(
    problem: Problem, init: Init | None = None, seed: Seed = 0, *, starts: int = 16, progress: bool = True
) -> Mode:
    """The highest mode of the posterior that a search finds. One that does not end on a peak warns.

    Args:
        problem: A `tc.Problem`.
        init: Where to start: θ, rows of θ, or values by name.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        starts: Without `init`, the number of prior draws that climb, as one batch.
        progress: Whether to show a progress bar.
    """
    target = Target(problem, jacobian=False)
    if not isinstance(starts, Integral) or starts < 1:
        raise InputError(f"starts is a whole number of 1 or more, not {starts!r}.")
    if init is not None:
        target.start_at(init)
    if (z := target.init) is None:
        starts = max(1, min(starts, INVERSE_HESSIAN_ENTRIES // problem.ndim**2))
        z = target.distinct_starts(starts, torch_generator(seed, problem.probes.device))
        reach = torch.full_like(z[:, 0], REACH)
    else:
        # A long first step can land on a plateau, so copies of the start go at several paces.
        paces = REACH / as_tensor([1, 8, 64, 512], z)
        reach = paces.repeat_interleave(len(z))
        z = z.repeat(len(paces), 1)
    target.require_gradient(z)
    state = climb(target, target(z), reach, progress)
    z = polish(target, state.z[state.log_density().argmax()])

    theta = target.whole(target.theta(z))
    rows = problem.chunk_rows
    precision = -hessian(lambda z: torch.add(*target.log_densities(z)), z, rows)
    names = target.subject.coordinate_names()
    messages = _complaints(precision, target(z[None]).gradient[0], names) + problem.verify(theta)
    warn_unless_converged(Verdict(messages), "The search for the mode", stacklevel=3)
    if target.ndim == problem.ndim:
        covariance = _inverse(-hessian(problem.log_posterior, theta, rows))
    else:  # θ lies on a surface, such as a simplex
        slopes = jacobian(lambda z: target.whole(target.theta(z)), z, rows)
        covariance = slopes @ _inverse(precision) @ slopes.mT
    return Mode(as_numpy(theta), as_numpy(covariance), float(problem.log_posterior(theta)), problem.names, messages)


def _inverse(precision: Tensor) -> Tensor:
    factor, logdet = cholesky(precision)
    return torch.cholesky_inverse(factor) if logdet.isfinite() else torch.full_like(factor, torch.nan)


def _complaints(precision: Tensor, gradient: Tensor, names: list[str]) -> list[str]:
    precision = precise(precision).nan_to_num(0, 0, 0)
    gradient = precise(gradient)
    scale = precision.diagonal().abs().clamp(min=1e-300).rsqrt()
    values, vectors = torch.linalg.eigh(scale[:, None] * precision * scale)
    if values[0] < 1e-13:
        name = names[int(vectors[:, 0].abs().argmax())]
        return [f"The posterior is flat, or still rising, along {name}. Give it an informative prior, or fix it."]
    step = vectors @ (vectors.mT @ (scale * gradient) / values)
    if (distance := float(step @ (scale * gradient)) ** 0.5) > _DISTANCE:
        name = names[int(step.abs().argmax())]
        return [
            f"It stopped {distance:.2g} standard deviations short, mostly in {name}. Try another init=, or tc.sample."
        ]
    return []
