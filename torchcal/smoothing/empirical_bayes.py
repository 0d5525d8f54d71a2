"""Empirical Bayes for the scales of a calibration problem's modes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.inference.approximate.newton import newton
from torchcal.io import SavedFields
from torchcal.modes import default_dtype
from torchcal.parameters import Parameter, as_parameters, unique
from torchcal.parameters.results import BestFit
from torchcal.penalised import selection
from torchcal.penalised.criterion import Criterion
from torchcal.penalised.penalties import Entries
from torchcal.problem import Problem
from torchcal.progress import progress_bar
from torchcal.seeds import Seed
from torchcal.smoothing.linearised import Linearised
from torchcal.verdict import Judged, Verdict, warn_unless_converged

_DRAWS = 32  # from the prior, to start from the best
_COLD_ROUNDS = 2  # a scale that collapsed while the model was still far off would not recover from a warm start
_DISTANCE = 1e-3  # of the other parameters from their mode, in standard deviations


@dataclass(frozen=True, eq=False)
class Scales(BestFit, Judged, SavedFields):
    """What `empirical_bayes` returns. Index it by a scalar parameter, or by its name, for that one's value.

    Args:
        theta: All parameters: the chosen ones, and the others at their mode given those.
        names: Of the entries of `theta`.
        scales: The size c of each chosen mode, even where its parameter is log c.
        rounds: The number of times that the model was linearised.
        messages: Why the result is not to be trusted. Empty if it is.
    """

    KIND = "Scales"

    theta: np.ndarray
    names: list[str]
    scales: np.ndarray
    rounds: int
    messages: list[str]

    @property
    def verdict(self) -> Verdict:
        """It has converged if the scales and the other parameters settled."""
        return Verdict(self.messages)

    def __getitem__(self, param: Parameter | str) -> float:
        name = param.name if isinstance(param, Parameter) else param
        if name not in self.names:
            raise KeyError(f"The problem has no scalar parameter {name!r}.")
        return float(self.theta[self.names.index(name)])

    def __repr__(self) -> str:
        return (
            f"Scales({len(self.scales)} with median {np.median(self.scales):.3g}, {self.rounds} rounds, {self.verdict})"
        )


def empirical_bayes(
    problem: Problem,
    params: Parameter | Iterable[Parameter],
    *,
    prior: bool = True,
    seed: Seed = 0,
    max_rounds: int = 100,
    progress: bool = True,
) -> Scales:
    """The values of `params`, the scales of mode terms, that maximise their marginal posterior.

    The model's parameters are integrated out by Laplace's method, which is exact for a linear model. Each round finds
    their mode, linearises there, and chooses the scales.

    Args:
        problem: A `tc.Problem`.
        params: The scales to choose.
        prior: Whether their priors count. Without it they only bound the scales.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        max_rounds: A search that needs more has not converged.
        progress: Whether to show a progress bar.

    Returns:
        The chosen `scales`, all parameters as `theta`, and a verdict.

    Example:
        ```python
        chosen = tc.empirical_bayes(problem, log_normalisations)
        chosen.scales, chosen["slope"]
        ```
    """
    if not isinstance(problem, Problem):
        raise InputError(f"Expected a Problem, not {type(problem).__name__}. Build it with tc.Problem([constraint]).")
    if problem.probes.dtype != torch.float64 or problem.probes.device.type != "cpu":
        raise InputError('empirical_bayes runs in float64 on the CPU. Call problem.to("cpu", torch.float64).')
    if problem.prior.levels:
        raise InputError("empirical_bayes takes no parameter with given=, or on a support such as a simplex.")
    params = unique(as_parameters(params))
    if not params or any(p.shape.numel() != 1 for p in params) or max_rounds < 1:
        raise InputError(
            "empirical_bayes needs params, a list of the scalar parameters of modes, and at least one round."
        )
    with torch.no_grad(), default_dtype(torch.float64), progress_bar("empirical_bayes", None, progress) as bar:
        model = Linearised(problem, params)
        theta = _start(model, seed)
        rounds = 0
        settled = False
        while not settled and rounds < max_rounds:
            theta, messages = _conditional_mode(model, theta)
            chosen = _choose(model, theta, params, prior, cold=rounds < _COLD_ROUNDS)
            settled = rounds >= _COLD_ROUNDS and (chosen.iterations == 0 or bool(chosen.messages))
            theta = model.with_rho(theta, chosen.point.rho[: len(params)])
            rounds += 1
            bar.update()
        messages += chosen.messages + problem.verify(theta)
    if not settled:
        messages.append(f"The scales and the other parameters were still moving after {rounds} rounds.")
    warn_unless_converged(Verdict(messages), "empirical_bayes")
    return Scales(as_numpy(theta), problem.names, as_numpy((-model.rho(theta) / 2).exp()), rounds, messages)


def _start(model: Linearised, seed: Seed) -> Tensor:
    """The best of some draws of the other parameters, with generous scales."""
    problem = model.problem
    rows = problem.probes.clone()
    if problem.prior.can_draw:
        rows = torch.cat([rows[:1], as_tensor(problem.sample_prior(_DRAWS, seed))])
    rows[:, model.columns] = as_tensor(problem.prior.extent.high[model.columns])
    density = problem.log_posterior(rows)
    if not density.isfinite().any():
        raise InputError(
            "The posterior is zero at every starting point. Bound the parameters to where the model is defined."
        )
    return rows[density.argmax()]


def _choose(model: Linearised, theta: Tensor, params: list[Parameter], prior: bool, cold: bool) -> selection.Selection:
    X, family, moving = model.regression(theta)
    modes = len(model.axis)
    count = len(params)
    # Modes of known or of other scales share one last axis, held at λ = 1.
    entries = Entries(np.where(model.axis < 0, count, model.axis), np.arange(modes), np.arange(modes), np.ones(modes))

    def name(column: int) -> str:
        return f"mode {column}" if column < modes else repr(model.problem.names[moving[column - modes]])

    log_prior = partial(_log_prior, model, theta) if prior else None
    criterion = Criterion([X], entries, family, name=name, prior=log_prior)
    balance = criterion.balance[:count]
    held = torch.zeros(criterion.penalties.count - count)
    upper, lower = (model.rho_of(edge) for edge in as_tensor(model.problem.bounds[model.columns]).T)
    lower, upper = ((balance + edge).clamp(lower, upper) for edge in selection.BOX)
    rho = model.rho(theta)
    if cold:  # within the prior's bulk if there is one: its density may vanish at the bounds
        extent = model.problem.prior.extent
        low, high = (model.rho_of(as_tensor(edge[model.columns])) for edge in (extent.high, extent.low))
        rho = balance.clamp(low, high) if prior else balance
    rho, lower, upper = (torch.cat([values, held]) for values in (rho.clamp(lower, upper), lower, upper))
    return selection.select(criterion.at(rho), lower, upper, 1000, polish=False)


def _log_prior(model: Linearised, theta: Tensor, rho: Tensor) -> Tensor:
    """The last term keeps it a function of ρ for autograd, where the prior is flat."""
    return model.problem.prior(model.with_rho(theta, rho[: len(model.columns)])[None])[0] + 0 * rho.sum()


def _conditional_mode(model: Linearised, theta: Tensor) -> tuple[Tensor, list[str]]:
    """Newton's method in a trust region, over the other parameters alone, in unconstrained coordinates."""
    problem = model.problem
    free = torch.from_numpy(model.others)
    if not len(free):
        return theta, []
    bijection = problem.prior.bijection
    start = bijection.inverse(theta)

    def placed(z: Tensor) -> Tensor:
        values = bijection(start.expand(len(z), -1).index_copy(1, free, z))[0]
        return theta.expand(len(z), -1).index_copy(1, free, values[:, free])

    def loss(z: Tensor) -> Tensor:
        return -problem.log_posterior(placed(z))

    with_gradient = partial(torch.autograd.functional.vjp, lambda z: loss(z[None])[0])
    found = newton(loss, with_gradient, start[free], problem.chunk_rows, tolerance=1e-6, reach=4)
    values, vectors = np.linalg.eigh(found.hessian)
    misses = (vectors.T @ found.gradient) ** 2 / np.where(values > 1e-13, values, np.nan)
    messages = []
    if not misses.sum() < _DISTANCE**2:
        name = problem.names[model.others[abs(vectors[:, misses.argmax()]).argmax()]]
        messages.append(f"No mode was found along {name}. Give it an informative prior, or fix it.")
    return placed(found.z[None])[0], messages
