"""`fit`: from a function, data and priors to a problem, and on to its posterior."""

from __future__ import annotations  # or `help` would spell out every alias

import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from scipy import linalg
from torch import Tensor

from torchcal import terms
from torchcal.arrays import ArrayLike, UserData, as_numpy
from torchcal.declarations import Comparison, Constraint
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.fitting import function, notes
from torchcal.fitting.misfit import Residuals
from torchcal.fitting.noise import any_noise
from torchcal.fitting.points import Measured, measured
from torchcal.fitting.result import CurveFit, thinned
from torchcal.inference import Posterior, sample
from torchcal.models import Model
from torchcal.parameters import Parameter
from torchcal.predictive import grid_draws
from torchcal.problem import Problem
from torchcal.seeds import Seed
from torchcal.verdict import warn_unless_converged, without_convergence_warnings

_OF_CURVE_FIT = {
    **dict.fromkeys(("sigma", "absolute_sigma", "weights"), "Give the standard deviations as y_err."),
    **dict.fromkeys(("p0", "bounds"), 'Give each argument a range, as in priors={"tau": (1, 60)}.'),
}
_CANDIDATES = 500  # draws, among which the best is checked


def fit(
    fn: function.Function,
    x: UserData,
    y: ArrayLike,
    y_err: ArrayLike | None = None,
    priors: Mapping[str, function.PriorEntry] | None = None,
    *,
    seed: Seed = None,
    **options: Any,  # noqa: ANN401
) -> CurveFit:
    """Fits y = fn(x, ...) + noise, and says whether the result can be trusted. It needs no starting values.

    Args:
        fn: `fn(x, a, b, ...)`, in NumPy or in torch. The names of its arguments are those of the parameters.
        x: (points,), or (variables, points), or a data frame or a dict of columns, which `fn` gets as a dict.
        y: (points,). Points that are masked in `x`, `y` or `y_err` are left out.
        y_err: The standard deviations of y, one for all or one for each, or their covariance matrix. Without them,
            the noise is inferred as the parameter "noise".
        priors: What is plausible for each argument: a pair for a uniform prior, a frozen SciPy distribution or a torch
            one, or a `Parameter`. A number holds an argument fixed, as does its default if it has no entry. An entry
            "noise" is the prior of that noise, which then adds to any `y_err`.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        options: For `tc.sample`, such as `ess` or `max_seconds`.

    Returns:
        A `Posterior` that also predicts and plots. If the sampler failed, or if the model or the errors do not describe
        the data, it comes with a warning, and its summary gives the remedy.

    Example:
        ```python
        def cooling(t, room, excess, tau):
            return room + excess * np.exp(-t / tau)

        fit = tc.fit(cooling, minutes, degrees, priors={"room": (0, 40), "excess": (0, 100), "tau": (1, 60)})
        print(fit["tau"].mean(), fit.predict([45, 60]))
        ```
    """
    if isinstance(fn, Model):
        raise InputError(
            "tc.fit takes a plain function. A Model has its own priors, so write "
            "tc.sample(tc.Problem(tc.Comparison(tc.Dataset(x, y, y_err), model)))."
        )
    if not isinstance(priors, Mapping | None):
        raise InputError('priors is a dict by the names of the arguments, such as {"tau": (1, 60)}, and no start.')
    if foreign := sorted(options.keys() & _OF_CURVE_FIT):
        raise InputError(f"tc.fit has no {foreign[0]}=. {_OF_CURVE_FIT[foreign[0]]}")
    points = measured(x, y, y_err)
    priors = dict(priors or {})
    noise_name = "y_noise" if "noise" in function.argument_names(fn) else "noise"
    noise_prior = priors.pop(noise_name, None)
    arguments = function.arguments(fn, priors)
    model = function.model(fn, arguments, points, prefers_torch=isinstance(x, Tensor))

    noise = None
    if isinstance(noise_prior, float | int):
        raise InputError(f"Give a known noise as y_err={noise_prior}.")
    if noise_prior is not None:
        noise = function.parameter(noise_name, noise_prior)
    elif y_err is None:
        noise = any_noise(noise_name, points.data, model)
    errors = [] if noise is None else [terms.noise(noise, log=False)]
    errors += [] if points.covariance is None else [terms.Term(points.covariance, name="y_err")]
    problem = Problem(Constraint(Comparison(points.data, model), errors))

    with without_convergence_warnings():
        posterior = sample(problem, seed=seed, **options)
    inherited = {each.name: getattr(posterior, each.name) for each in fields(Posterior)}
    result = CurveFit(**inherited, problem=problem, arrangement=points.arrangement)
    result.notes += _choices(arguments, points)
    if not posterior.converged:
        result.messages[:0] = notes.far_origin(points.data.x)
        warn_unless_converged(result.verdict, "The fit")
        return result
    residuals = _residuals(problem, posterior, points, noise)
    result.notes += notes.separate_solutions(posterior) + residuals.notes()
    result.messages += residuals.misfits(noise_name)
    if result.messages:
        warnings.warn(" ".join(["The fit is not to be trusted.", *result.messages]), ConvergenceWarning, stacklevel=2)
    return result


def _residuals(problem: Problem, posterior: Posterior, points: Measured, noise: Parameter | None) -> Residuals:
    draws = thinned(posterior.samples, _CANDIDATES)
    best = draws[np.argmax(problem.log_likelihood(draws))]
    data = points.data
    (fitted,) = as_numpy(grid_draws(problem, best[None], data.x, terms=[]))
    residuals = as_numpy(data.y) - fitted
    inferred = 0.0 if noise is None else best[problem.columns(noise)]
    if points.covariance is None:
        residuals /= np.hypot(as_numpy(data.y_err), inferred)
    else:
        root = np.linalg.cholesky(points.covariance + inferred**2 * np.eye(len(data)))
        residuals = linalg.solve_triangular(root, residuals, lower=True)
    has_noise = noise is not None
    return Residuals(residuals, data.x, fitted, problem.ndim - has_noise, has_noise)


def _choices(arguments: function.Arguments, points: Measured) -> list[str]:
    made = [
        f"{name} has no prior, and keeps its default, {arguments.fixed[name]!r:.40}."
        for name in arguments.left_at_defaults
    ]
    if points.masked_count:
        made.append(f"{points.masked_count} masked point(s) were left out.")
    return made
