"""What the data say about the parameters, and what another measurement would."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, in_kind_of
from torchcal.declarations import Constraint
from torchcal.errors import InputError
from torchcal.io import SavedFields
from torchcal.likelihoods import Censored, Gaussian
from torchcal.linalg import hessian, jacobian
from torchcal.modes import default_dtype
from torchcal.parameters.results import Samples
from torchcal.predictive.draws import draws_of
from torchcal.problem import Problem
from torchcal.problem.evaluation import Scored
from torchcal.problem.group import Group
from torchcal.seeds import Seed, seeded

_SIMULATED = 4000  # data sets, which give an information to about 3%
_MOST_SHOWN = 4  # parameters, in the description of a direction
_LEAST_SHOWN = 0.1  # a smaller entry of a unit vector holds under 1% of it


def sensitivities(problem: Problem, theta: ArrayLike) -> Numbers:
    """∂ym/∂θ of `problem` at one `theta`, in comparison space: (active points, ndim)."""
    active = np.concatenate([constraint.active for constraint in problem.constraints])
    point = as_tensor(problem.by_name(theta), problem.probes).reshape(problem.ndim)
    slopes = jacobian(lambda rows: torch.cat([*problem.predict(rows)], 1)[:, active], point, problem.chunk_rows)
    return in_kind_of(slopes, theta)


@dataclass(frozen=True, repr=False)
class Information(SavedFields):
    """`gains` are the eigenvalues of `matrix` with each parameter in units of its prior's width, the least first.

    Below 1 the prior says more than the data. `directions` has the unit eigenvectors, in those units, as rows. `names`
    are those of the columns.
    """

    KIND = "Information"

    matrix: np.ndarray
    gains: np.ndarray
    directions: np.ndarray
    names: list[str]

    @property
    def unconstrained(self) -> np.ndarray:
        """The directions in which the prior says more than the data."""
        return self.directions[self.gains < 1]

    def __repr__(self) -> str:
        constrained = len(self.gains) - len(self.unconstrained)
        lines = [f"The data constrain {constrained} of {len(self.gains)} directions better than the prior."]
        for gain, direction in zip(self.gains, self.unconstrained, strict=False):
            largest = np.argsort(-np.abs(direction))[:_MOST_SHOWN]
            parts = (f"{direction[i]:+.2f} {self.names[i]}" for i in largest if abs(direction[i]) > _LEAST_SHOWN)
            lines.append(f"  not {' '.join(parts)} (gain {gain:.2g})")
        return "\n".join(lines)


def fisher_information(problem: Problem, theta: ArrayLike, seed: Seed = 0) -> Information:
    """The expected information of `problem` at one `theta`, with the constraints' weights.

    It is exact under Gaussian likelihoods in fixed spaces. Otherwise it is the mean over 4000 data sets, simulated from
    `seed`, good to about 3%.
    """
    point = as_tensor(problem.by_name(theta), problem.probes).detach().reshape(problem.ndim)
    total = point.new_zeros(problem.ndim, problem.ndim)
    with seeded(seed), default_dtype(point.dtype):
        for group in problem.evaluate(point[None]).groups:
            is_gaussian = type(group.likelihood) is Gaussian and not group.is_learned
            total += group.weight * (_gaussian if is_gaussian else _simulated)(problem, group, point)
    matrix = as_numpy(total)
    width = (problem.prior.extent.high - problem.prior.extent.low) / 2
    gains, directions = np.linalg.eigh(matrix * np.outer(width, width))
    return Information(matrix, gains.clip(min=0), directions.T, problem.names)


def _gaussian(problem: Problem, group: Group, point: Tensor) -> Tensor:
    """The curvature of the Kullback-Leibler divergence from the distribution at `point`."""

    def scored(theta: Tensor) -> list[Scored]:
        scoring = problem.evaluate(theta).score(group)
        return [scoring.whole, *scoring.given]

    with torch.no_grad():
        truths = scored(point[None])
        # A covariance that θ does not move adds nothing.
        roots = [
            truth.cov.color(torch.eye(truth.cov.size).to(point)[None]) if view.varies else None
            for truth, view in zip(truths, group.views, strict=True)
        ]

    def divergence(theta: Tensor) -> Tensor:
        total = 0 * theta.sum(1)
        for sign, truth, root, (_, mean, cov) in zip((0.5, -0.5), truths, roots, scored(theta), strict=False):
            total = total + sign * cov.mahalanobis(truth.mean - mean)
            if root is not None:
                trace = cov.whiten(root.expand(len(theta), -1, -1)).square().sum((1, 2))
                total = total + sign * (trace + cov.logdet)
        return total

    columns = 1 if roots[0] is None else truths[0].cov.size
    return hessian(divergence, point, max(1, problem.chunk_rows // columns))


def _simulated(problem: Problem, group: Group, point: Tensor) -> Tensor:
    if isinstance(group.likelihood, Censored):
        raise InputError("The expected information of censored data depends on how they were censored. Use find_map.")
    scores = []
    for copies in point.repeat(_SIMULATED, 1).split(problem.chunk_rows):
        with torch.enable_grad():
            copies = copies.detach().requires_grad_()
            scoring = problem.evaluate(copies).score(group)
            with torch.no_grad():
                y = torch.where(group.is_active, scoring.draw(), group.views[0].y)
            scores.append(torch.autograd.grad((scoring.log_prob(y) + 0 * copies.sum(1)).sum(), copies)[0])
    return torch.cat(scores).mT @ torch.cat(scores) / _SIMULATED


def rank_measurements(
    problem: Problem, samples: Samples, candidates: Mapping[str, Constraint], points: int = 8
) -> dict[str, float]:
    """The nats that each candidate is expected to add, the most first. Only its grid and errors matter, not its y.

    This is ½ log |I + C F|, with C the posterior's covariance and F the candidate's information at a few draws:
    exact for a linear model, and a guide otherwise. Errors that a candidate shares with the fitted data are not seen.

    Args:
        problem: A `tc.Problem`.
        samples: A posterior, or draws of θ of shape (n, ndim).
        candidates: Maps a name to the constraint of each measurement that could be made.
        points: The number of draws at which F is computed.
    """
    draws = as_numpy(draws_of(problem, samples)).reshape(-1, problem.ndim)
    covariance = np.atleast_2d(np.cov(draws.T))
    gains = {}
    silenced = [k.masked(k.split(np.zeros(len(k), dtype=bool))) for k in problem.constraints]
    for name, candidate in candidates.items():
        if new := [p.name for p in candidate.params if p not in problem.layout.labels]:
            raise InputError(f"The candidate {name!r} has parameters that the problem lacks, {new}. Fix their values.")
        trial = problem.with_constraints([*silenced, candidate])
        order = trial.columns(problem.params)
        values = []
        for theta in draws[np.linspace(0, len(draws) - 1, points, dtype=int)]:
            matrix = fisher_information(trial, theta[np.argsort(order)]).matrix[np.ix_(order, order)]
            values.append(np.linalg.slogdet(np.eye(problem.ndim) + covariance @ matrix)[1] / 2)
        gains[name] = float(np.mean(values))
    return dict(sorted(gains.items(), key=lambda entry: -entry[1]))
