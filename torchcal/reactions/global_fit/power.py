"""The power of the likelihood at which a fit's errors match the scatter between its experiments.

No covariance describes all the ways in which a form is wrong, least of all with some coefficients held at poor values.
So a quick fit is made by Gauss-Newton steps, and each experiment is left out in turn. If the errors are right, that
moves the coefficients by as much as it widens them. The power is one over the excess in variance.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy import special

from torchcal.arrays import as_numpy, as_tensor
from torchcal.declarations import Constraint
from torchcal.parameters import Parameter
from torchcal.problem import Problem
from torchcal.reactions.global_fit.likelihood import INFLATIONS, RobustSets
from torchcal.reactions.global_form import Form

_USUAL_EXCESS = 2.0  # that of large fits, which counts as this many experiments beside the fit's own:
_USUAL_EXPERIMENTS = 4
_MOST_STEPS = 12
_SETTLED = 0.3  # a step's squared length for each unknown, in posterior widths
_SETTLED_POWER = 0.1  # its relative change in that step
_NUDGE = 1e-5  # in prior widths, for the slopes
_LENGTHS = 0.5 ** np.arange(5)  # of a step, of which the best is taken


class _Expansion(NamedTuple):
    """Each experiment's log likelihood to second order."""

    gradients: np.ndarray  # (experiments, unknowns)
    curvatures: np.ndarray  # (experiments, unknowns, unknowns)


def inferred_power(
    constraint: Constraint, experiments: Sequence[str], coefficients: Sequence[Parameter], form: Form
) -> float:
    """For a `constraint` under `RobustSets`. `experiments` names that of each comparison."""
    power = 1 / _USUAL_EXCESS
    if not coefficients:
        return power
    with torch.no_grad():
        fit = _QuickFit(constraint, experiments, coefficients, form)
        for _ in range(_MOST_STEPS):
            expansion = fit.expansion()
            if not np.isfinite(expansion.gradients).all():
                break
            precision = np.eye(len(fit.z)) + power * expansion.curvatures.sum(0)
            step = np.linalg.solve(precision, power * expansion.gradients.sum(0) - fit.z)
            has_moved = fit.advance(step, power)
            at_peak = expansion._replace(gradients=expansion.gradients - expansion.curvatures @ step)
            before = power
            power = min(1.0, 1 / _excess(at_peak, precision, power, len(coefficients)))
            is_settled = not has_moved or step @ precision @ step < _SETTLED * len(step)
            if is_settled and abs(power / before - 1) < _SETTLED_POWER:
                break
    return power


def _excess(expansion: _Expansion, precision: np.ndarray, power: float, count: int) -> float:
    """The variance between experiments over what the likelihood says, in the first `count` unknowns."""
    covariance = np.linalg.inv(precision)[:count, :count]
    found = []
    expected = []
    for gradient, curvature in zip(*expansion, strict=True):
        without = np.linalg.inv(precision - power * curvature)[:count]
        shift = without @ (power * gradient)
        weight = np.linalg.inv(without[:, :count])
        found.append(shift @ weight @ shift)
        expected.append(max(count - np.vdot(weight, covariance), 1e-12))
    effective_experiments = sum(expected) ** 2 / np.dot(expected, expected)
    excess = sum(found) / sum(expected) / power
    return float(np.average([excess, _USUAL_EXCESS], weights=[effective_experiments, _USUAL_EXPERIMENTS]))


class _QuickFit:
    """Its unknowns z are the coefficients and any others but the scales, under normal priors of unit width."""

    def __init__(
        self, constraint: Constraint, experiments: Sequence[str], coefficients: Sequence[Parameter], form: Form
    ) -> None:
        # The user may yet give a joint prior, such as an ensemble's.
        stand_ins = [([p], form.coefficients[p.name].prior) for p in coefficients if p.prior is None]
        self.problem = problem = Problem([constraint], stand_ins)
        self.group = problem.evaluate(problem.probes[:1]).groups[0]
        self.likelihood = cast(RobustSets, self.group.likelihood)
        self.experiment_of_set = np.unique(experiments, return_inverse=True)[1]
        self.of_scales = problem.layout.columns(self.likelihood.params)
        first = problem.layout.columns(coefficients)
        self.columns = np.r_[first, np.setdiff1d(np.arange(problem.ndim), np.r_[first, self.of_scales])]
        self.extent = extent = problem.prior.extent
        self.width = (extent.high - extent.low)[self.columns] / 2
        self.scales = extent.median[self.of_scales]
        published = [form.coefficients[p.name].value for p in coefficients]
        self.z = np.zeros(len(self.columns))
        self.z[: len(first)] = ((published - extent.median[first]) / self.width[: len(first)]).clip(-3, 3)

    def whitened(self, z: np.ndarray) -> torch.Tensor:
        theta = np.tile(self.extent.median, (len(z), 1))
        theta[:, self.columns] += z * self.width
        chunks = self.problem.evaluate(as_tensor(theta.clip(self.extent.lower, self.extent.upper))).chunks()
        return torch.cat([self.likelihood.whitened(*chunk.score(self.group).whole) for chunk in chunks])

    def by_inflation(self, distances: torch.Tensor) -> np.ndarray:
        return as_numpy(self.likelihood.by_inflation(distances, *as_tensor(self.scales)[:, None]))

    def expansion(self) -> _Expansion:
        """It also brings the scales up to date."""
        rows = self.whitened(self.z + _NUDGE * np.eye(len(self.z) + 1, len(self.z), -1))
        distances = self.likelihood.distances(rows[:1])
        weights = special.softmax(self.by_inflation(distances)[0], 1) @ INFLATIONS**-2
        owner = self.likelihood.points.arrays[0]
        kind = self.likelihood.scale_of_set
        variances = np.bincount(kind, weights * as_numpy(distances[0])) / np.bincount(kind[owner])
        self.scales = np.sqrt(variances).clip(self.extent.lower[self.of_scales], self.extent.upper[self.of_scales])

        residual, *nudged = as_numpy(rows) * (np.sqrt(weights) / self.scales[kind])[owner]
        slopes = (residual - np.array(nudged)) / _NUDGE
        experiments = [self.experiment_of_set[owner] == i for i in range(self.experiment_of_set.max() + 1)]
        return _Expansion(
            np.array([slopes[:, own] @ residual[own] for own in experiments]),
            np.array([slopes[:, own] @ slopes[:, own].T for own in experiments]),
        )

    def advance(self, step: np.ndarray, power: float) -> bool:
        """Goes to the best point along the step, and says whether that is a new one."""
        z = self.z + np.r_[0, _LENGTHS][:, None] * step
        of_sets = special.logsumexp(self.by_inflation(self.likelihood.distances(self.whitened(z))), 2)
        best = np.nanargmax(power * of_sets.sum(1) - (z * z).sum(1) / 2)
        self.z = z[best]
        return bool(best)
