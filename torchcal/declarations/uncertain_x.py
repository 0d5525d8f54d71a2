"""Errors in x."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor

from torchcal.arrays import as_tensor, numeric_or_opaque
from torchcal.declarations.comparison import Comparison
from torchcal.declarations.constraint import Constraint
from torchcal.declarations.dataset import Dataset
from torchcal.errors import InputError
from torchcal.execution import Context
from torchcal.likelihoods import Likelihood
from torchcal.models import Model
from torchcal.models.model import inherited_domain
from torchcal.parameters import Parameter, unique
from torchcal.terms import Term, noise
from torchcal.transforms import Transform

_STEP = 1e-3  # of a central difference, in errors of x, over which the model is taken to be straight anyway


def uncertain_x(
    data: Dataset,
    model: Model,
    x_err: ArrayLike,
    *,
    population: str | tuple[Parameter, Parameter],
    sampled: bool = False,
    terms: Sequence[Term] = (),
    space: Transform | Callable[[Tensor], Tensor] | None = None,
    likelihood: Likelihood | None = None,
    name: str = "x",
) -> list[Constraint]:
    """The constraints of a fit in which x has normal errors. The first is of y, and any second of the measured x.

    Args:
        data, model, space: As for a `Comparison`.
        x_err: The standard deviations of x, in its units.
        population: How the true x arose, which decides the answer. "set": x was dialled in, and the truth scatters
            about it. "fitted": x was measured, and the truth is normal with a mean and sd to be fitted; or give those
            two Parameters.
        sampled: Whether one vector parameter holds each true x, as a standardised deviation. Otherwise the model is
            linearised, and the error of x joins that of y through its slope.
        terms, likelihood: As for the `Constraint` of y.
        name: Begins the names of the new parameters.

    Example:
        ```python
        problem = tc.Problem(tc.uncertain_x(data, line, x_err=0.3, population="fitted"))
        ```
    """
    measured = Dataset(np.arange(len(data)), data.x, x_err, label=f"x of {data.label}".removesuffix(" of "))
    x = as_tensor(measured.y)
    x_err = as_tensor(measured.y_err)
    f = model.of_x()
    hyper = _population(population, measured, name)
    if f is None and (sampled or hyper):
        raise InputError(f'{model} is tied to a fixed grid, so it can only be linearised, with population="set".')
    meta = {key: numeric_or_opaque(v) if isinstance(v, float | np.ndarray) else v for key, v in data.meta.items()}
    latent = [Parameter(f"{name}_deviation", stats.norm(), shape=len(data))] if sampled else []
    count = len(model.params)
    params = [*model.params, *hyper, *latent]
    if len(unique(params)) < len(params):
        raise InputError("The population's mean and sd must be Parameters of their own, not the model's.")

    def true_x(values: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Its mean and sd given the measured x alone."""
        centre, error = (v.to(values[0]) if values else v for v in (x, x_err))
        if not hyper:
            return centre, error
        mean, sd = values[count : count + 2]
        trust = sd**2 / (sd**2 + error**2)
        return mean + trust * (centre - mean), trust.sqrt() * error

    def predict(_: object, *values: Tensor) -> Tensor:
        centre, spread = true_x(values)
        return f(centre + spread * values[-1] if sampled else centre, meta, *values[:count])  # type: ignore[misc]

    at_true_x = Model(predict, params, domain=inherited_domain([model], params)) if hyper or sampled else model
    at_true_x.axes = model.axes
    comparison = Comparison(data, at_true_x, space)
    slope = _differenced(model, data, x, x_err) if f is None else lambda at, *v: _slope(lambda u: f(u, meta, *v), at)

    def through_slope(c: Context, *values: Tensor) -> Tensor:
        centre, spread = true_x(values)
        physical = slope(centre, *values[:count]) * spread
        if comparison.learned is not None:  # whose slope is taken at the prediction
            return physical * c.slope
        if space is None:
            return physical
        return physical * as_tensor(comparison.space.derivative(comparison.predictor(*values)), physical)

    own = [] if sampled else [Term(through_slope, params, "diag", name="error in x")]
    constraints = [Constraint([comparison], [*terms, *own], likelihood)]
    if hyper:
        centred = Comparison(measured, Model(lambda _, mean: mean, hyper[:1]))
        constraints.append(Constraint([centred], [noise(hyper[1], log=False)]))
    return constraints


def _population(population: str | Sequence[Parameter], measured: Dataset, name: str) -> list[Parameter]:
    if isinstance(population, tuple | list) and len(population) == 2:
        return list(population)
    if population not in ("set", "fitted"):
        raise InputError(f'population is "set", "fitted" or two Parameters (mean, sd), not {population!r}.')
    centre = float(measured.y.mean())
    spread = float(np.hypot(float(measured.y.std()), float(measured.y_err.mean())))
    priors = {"mean": stats.norm(centre, 2 * spread), "sd": stats.halfnorm(scale=2 * spread)}
    return [Parameter(f"{name}_{key}", prior) for key, prior in priors.items()] if population == "fitted" else []


def _slope(f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Each prediction is taken to depend on its own x alone."""
    return torch.func.grad(lambda u: f(u).expand(len(u)).sum())(x)


def _differenced(model: Model, data: Dataset, x: Tensor, x_err: Tensor) -> Callable[..., Tensor]:
    """For a model that is tied to a grid: central differences, from one binding so that solver errors cancel."""
    step = _STEP * x_err
    predictor = model.bind(torch.cat([x - step, x + step]).numpy(), data.meta)

    def slope(at: Tensor, *values: Tensor) -> Tensor:
        below, above = as_tensor(predictor(*values), at).chunk(2)
        return (above - below) / (2 * step.to(at)).clamp(min=torch.finfo(at.dtype).tiny)

    return slope
