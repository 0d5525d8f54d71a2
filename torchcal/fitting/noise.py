"""The prior of a noise about which nothing was said."""

import numpy as np
from scipy import optimize, stats

from torchcal.arrays import as_numpy
from torchcal.declarations import Comparison, Dataset
from torchcal.errors import InputError
from torchcal.models import Model
from torchcal.parameters import Parameter
from torchcal.problem import Problem

# In units of the spread of y.
_LEAST = 1e-12
_MOST = 100.0
_PRECISE = 0.01  # a sampler needs no help to find a larger noise

_DRAWS = 256
_MOST_STEPS = 40
_NEGLIGIBLE = -12.0  # the log of a share of the posterior


def any_noise(name: str, data: Dataset, model: Model) -> Parameter:
    """Every order of magnitude is as likely. A linear model then has the intervals of least squares and Student's t.

    Tempering cannot cross many such orders, for the particles would have to cross them all at one temperature. So for
    precise data the prior ends where the posterior has no mass left.
    """
    y = as_numpy(data.y)
    spread = y.std() or abs(y[0]) or 1.0
    problem = Problem(Comparison(Dataset(data.x, y, spread), model))
    if len(y) <= problem.ndim:
        raise InputError(f"{len(y)} point(s) leave nothing to infer the noise from. Give y_err.")
    sd, log_volume = _least_squares(problem, y)
    if sd < 10 * _LEAST * spread:
        raise InputError("The function fits the data exactly, so there is no noise to infer. Give y_err.")
    # At a noise s, no θ has more than (√e sd / s)ⁿ of the best likelihood, which that volume of the prior has.
    most = sd * np.exp(0.5 - (_NEGLIGIBLE + log_volume) / len(y))
    upper = max(most, 10 * sd) if most < _PRECISE * spread else _MOST * spread
    return Parameter(name, stats.loguniform(_LEAST * spread, upper))


def _least_squares(problem: Problem, y: np.ndarray) -> tuple[float, float]:
    """The rms residual at the best fit that a quick search finds, and the log of the prior's mass near that."""
    if problem.prior.levels:  # whose support is no box
        return np.inf, 0.0
    widths = problem.prior.extent.high - problem.prior.extent.low

    def residuals(theta: np.ndarray) -> np.ndarray:
        return np.nan_to_num(as_numpy(problem.predict(theta)[0]) - y, nan=1e100).clip(-1e100, 1e100)

    draws = as_numpy(problem.sample_prior(_DRAWS, 0))
    start = draws[np.argmax(problem.log_likelihood(draws))]
    with np.errstate(all="ignore"):
        found = optimize.least_squares(
            residuals, start, bounds=problem.bounds.T, x_scale=widths, max_nfev=_MOST_STEPS, xtol=1e-15, gtol=None
        )
        sd = float(np.sqrt(np.mean(found.fun**2)))
        sharpness = np.linalg.svd(np.nan_to_num(found.jac * widths / sd), compute_uv=False)
        log_volume = problem.log_prior(found.x) + np.log(widths).sum() - np.log(np.hypot(1, sharpness)).sum()
    return sd, min(float(log_volume), 0.0)
