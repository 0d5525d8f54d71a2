"""Checks of single points."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor
from torchcal.diagnostics.scores import require_density
from torchcal.errors import InputError
from torchcal.inference import Posterior
from torchcal.inference.posterior import ArvizData, as_variables
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.likelihoods import Mixture
from torchcal.parameters.results import Samples
from torchcal.predictive.draws import draws_of
from torchcal.problem import Problem
from torchcal.problem.evaluation import Scoring


@torch.no_grad()
def left_out_residuals(problem: Problem, theta: ArrayLike) -> Numbers:
    """Each active point's distance from its prediction by the model and the other points, in standard deviations.

    Args:
        problem: A `tc.Problem`.
        theta: One θ, (ndim,), in the order of `problem.names`.
    """

    def residuals(scoring: Scoring, *_: object) -> Tensor:
        y, mean, cov = scoring.whole
        if not scoring.likelihood.uses_errors or not scoring.likelihood.has_density(cov.size).all():
            raise InputError(f"Under {scoring.likelihood} not every point has a residual and a standard deviation.")
        return cov.left_out(y - mean)[0]

    return problem.at_active_points(residuals, theta)


@torch.no_grad()
def outlier_probability(problem: Problem, samples: Samples) -> Numbers:
    """The posterior probability that each active point is a bad one; 0 in constraints that are not a Mixture.

    Args:
        problem: A `tc.Problem`.
        samples: A posterior, or draws of θ of shape (n, ndim).
    """
    if not any(isinstance(constraint.likelihood, Mixture) for constraint in problem.constraints):
        raise InputError("Outlier probabilities need a constraint with likelihood=tc.Mixture().")

    def probability(scoring: Scoring, *_: object) -> Tensor:
        y, mean, cov = scoring.whole
        likelihood = scoring.likelihood
        if not isinstance(likelihood, Mixture):
            return torch.zeros_like(mean)
        return likelihood.outlier_probability(y, *likelihood.arguments(mean, cov, scoring.values))

    values = problem.at_active_points(probability, draws_of(problem, samples))
    return values.reshape(-1, values.shape[-1]).mean(0)


def to_arviz(
    problem: Problem | Callable[..., object],
    posterior: Posterior,
    *,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> ArvizData:
    """The posterior with its pointwise log likelihood, for `arviz.loo` and `arviz.compare`.

    The Jacobians are included, so that fits in different spaces can be compared.

    Args:
        problem: A `tc.Problem`, whose points are the variable "y"; or a Pyro model, with one for each site of data.
        posterior: What `tc.sample` returned.
        args, kwargs: The arguments of a Pyro model, as `tc.sample` had them.
    """
    import xarray as xr

    data = posterior.to_arviz()
    if isinstance(problem, Problem):
        variables = {"y": (["chain", "draw", "point"], _of_problem(problem, posterior))}
        observed = np.concatenate([as_numpy(c.data.y) for k in problem.constraints for c in k.comparisons])
        active = np.concatenate([constraint.active for constraint in problem.constraints])
        data["observed_data"] = xr.Dataset({"y": ("point", observed[active])})
    else:
        variables = as_variables(_of_program(PyroSubject(problem, args, kwargs or {}), posterior), ["chain", "draw"])
    coords = {name: data["posterior"][name].to_numpy() for name in ("chain", "draw")}
    data["log_likelihood"] = xr.Dataset(variables, coords)
    return data


@torch.no_grad()
def _of_program(subject: PyroSubject, posterior: Posterior) -> dict[str, np.ndarray]:
    data = {site["name"]: as_numpy(site["value"]) for site in subject.survey.data()}
    is_same = data.keys() == posterior.observed.keys() and all(
        np.array_equal(values, posterior.observed[name], equal_nan=True) for name, values in data.items()
    )
    if not is_same or posterior.names[: len(subject.names)] != subject.names:
        raise InputError(
            "The posterior is of other sites or data. Pass the model, args= and kwargs= that were sampled."
        )
    theta = as_tensor(posterior.samples[:, : len(subject.names)], subject.like)
    found = subject.pointwise_log_likelihood(theta)
    return {name: as_numpy(values).reshape(*posterior.diverging.shape, -1) for name, values in found.items()}


def _of_problem(problem: Problem, posterior: Posterior) -> np.ndarray:
    require_density(problem, "leave-one-out score")
    if any(constraint.weight != 1 for constraint in problem.constraints):
        raise InputError("Leave-one-out by importance sampling needs constraints of weight 1. Refit, or hold data out.")
    if posterior.names[: len(posterior.names) - problem.derived_columns] != problem.names:
        raise InputError(f"The posterior is of {posterior.names}, but the problem's unknowns are {problem.names}.")
    jacobians = np.concatenate([constraint.log_slopes() for constraint in problem.constraints])
    return as_numpy(problem.pointwise_log_likelihood(posterior.chains)) + jacobians
