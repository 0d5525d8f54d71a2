"""New data at a problem's own points."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Array, array_in_kind_of, as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.parameters.results import Draws, Samples
from torchcal.problem import Problem
from torchcal.seeds import Seed, seeded


def draws_of(problem: Problem, samples: Samples) -> Tensor | np.ndarray:
    """(..., ndim) in the problem's order. A posterior or a data frame is matched by name, and may have more."""
    if not isinstance(problem, Problem):
        raise InputError(
            f"Expected a Problem and then its posterior, not a {type(problem).__name__} first. "
            "The new data of a Pyro model are in posterior.predictive."
        )
    try:
        if not isinstance(samples, Draws):
            values = problem.by_name(samples)
            draws = values if isinstance(values, Tensor) else as_numpy(as_tensor(values))
        elif samples.names == problem.names:
            draws = samples.samples
        else:
            draws = np.hstack([samples[p].reshape(len(samples.samples), -1) for p in problem.params])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"These are not draws of {problem.names} ({error}). Give that posterior, or an array of equal weights."
        ) from None
    if draws.shape[-1:] != (problem.ndim,):
        raise InputError(f"The draws have shape {tuple(draws.shape)}, but the problem's unknowns are {problem.names}.")
    return draws


@torch.no_grad()
def predictive_draws(
    problem: Problem,
    samples: Samples,
    constraint: int = 0,
    n_rep: int = 1,
    model_only: bool = False,
    seed: Seed = None,
) -> Array:
    """New data for a constraint's active points, in comparison space.

    For a complement they are conditional on the fitted points.

    Args:
        problem: A `tc.Problem`.
        samples: A posterior, or draws of θ of shape (n, ndim).
        constraint: Its number in the problem.
        n_rep: How many draws for each row of `samples`.
        model_only: Gives the prediction, without errors, once for each row of `samples`.
        seed: Makes the result repeatable: an integer, or a NumPy generator.

    Returns:
        (n × n_rep, points)

    Example:
        ```python
        replicas = tc.predictive.predictive_draws(problem, posterior, seed=0)
        low, median, high = tc.predictive.predictive_band(replicas)
        ```
    """
    samples = draws_of(problem, samples)
    theta = as_tensor(samples, problem.probes).reshape(-1, problem.ndim)
    evaluation = problem.evaluate(theta.repeat_interleave(n_rep, 0))
    group = evaluation.group_of(constraint)
    if group is None:
        raise InputError(f"Constraint {constraint} has no active points to predict.")
    if model_only:
        return array_in_kind_of(problem.predict(theta)[constraint][:, problem.constraints[constraint].active], samples)
    columns = group.active[constraint % len(problem.constraints)]
    with seeded(seed):
        draws = [chunk.score(group).draw()[:, columns] for chunk in evaluation.chunks()]
    return array_in_kind_of(torch.cat(draws), samples)


def predictive_band(draws: Array | Iterable[ArrayLike], levels: Sequence[float] = (16, 50, 84)) -> Array:
    """The percentiles at `levels` over `draws` of shape (n, points), as (levels, points)."""
    rows = [draws] if isinstance(draws, Tensor | np.ndarray) else list(draws)
    band = np.percentile(np.vstack([as_numpy(row) for row in rows]), levels, axis=0)
    return as_tensor(band, rows[0]) if isinstance(rows[0], Tensor) else band
