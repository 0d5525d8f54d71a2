"""How well each experiment is predicted from the others, and the mixture of models that predicts best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from torchcal.arrays import as_numpy
from torchcal.declarations import Comparison, Constraint
from torchcal.diagnostics import coverage_curve, heldout_log_predictive, log_posterior_predictive, require_density
from torchcal.display import Report, Reported
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample_together
from torchcal.io import SavedFields
from torchcal.predictive import predictive_draws
from torchcal.problem import Problem
from torchcal.seeds import Seed
from torchcal.verdict import Judged, Verdict, combined
from torchcal.workflows.evidence import require_same_data

_MOST_STEPS = 100_000
_TOLERANCE = 1e-9  # in the mean log score


@dataclass(frozen=True, repr=False)
class LeftOut(Reported, Judged, SavedFields):
    """One comparison, predicted from all the others.

    Args:
        comparison: The one that was left out.
        posterior: The fit to the others.
        y: (points,): its active points, in its space.
        draws: (n, points): their predictions.
        log_score: The joint predictive density of the physical data.
        log_score_error: Its Monte Carlo error, which is large if only a few draws predict the data well.
    """

    KIND = "LeftOut"

    comparison: Comparison
    posterior: Posterior
    y: np.ndarray
    draws: np.ndarray
    log_score: float
    log_score_error: float

    @property
    def verdict(self) -> Verdict:
        """On the fit to the other comparisons."""
        return self.posterior.verdict

    @property
    def coverage(self) -> np.ndarray:
        """The share of its points inside each central interval of `diagnostics.LEVELS`."""
        return as_numpy(coverage_curve(self.draws, self.y))

    def tolerance(self, percent: float = 90) -> np.ndarray:
        """At each point, the distance from the mean prediction within which that `percent` of the draws lie."""
        return np.percentile(np.abs(self.draws - self.draws.mean(0)), percent, axis=0)

    def _report(self) -> Report:
        score = f"log score {self.log_score:.2f} +- {self.log_score_error:.2f}"
        return Report(self.verdict.headed(f"{self.comparison} left out, {score}"))


def leave_one_experiment_out(problem: Problem, seed: Seed = None, ess: float = 2000) -> list[LeftOut]:
    """Refits without each comparison in turn. Terms that span the cut carry the others' residuals into it.

    Args:
        problem: A `tc.Problem`.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that each fit aims for.
    """
    require_density(problem, "predictive score")
    rng = np.random.default_rng(seed)
    cases = []
    fitted = []
    held = []
    nothing = [k.masked(k.split(np.zeros(len(k), dtype=bool))) for k in problem.constraints]
    for number, constraint in enumerate(problem.constraints):
        for comparison, active in zip(constraint.comparisons, constraint.split(constraint.active), strict=True):
            if active.any():
                rest = constraint.masked([np.full(len(c), c is not comparison) for c in constraint.comparisons])
                left_out = constraint.given_others(~rest.active)
                fitted.append(problem.with_constraints(_with_one(problem.constraints, number, rest)))
                held.append(problem.with_constraints(_with_one(nothing, number, left_out)))
                cases.append((number, comparison, as_numpy(comparison.y)[active]))
    if len(cases) < 2:
        raise InputError("Leaving an experiment out needs at least two comparisons with active points.")
    results = []
    for (number, comparison, y), test, posterior in zip(cases, held, sample_together(fitted, rng, ess), strict=True):
        log_densities = as_numpy(heldout_log_predictive(test, posterior.samples))
        score = log_posterior_predictive(log_densities)
        error = float(np.exp(log_densities - score).std() / np.sqrt(min(posterior.ess, len(log_densities))))
        draws = as_numpy(predictive_draws(test, posterior.samples, number, seed=rng))
        results.append(LeftOut(comparison, posterior, y, draws, score + test.log_jacobian(weighted=False), error))
    return results


def _with_one(constraints: Sequence[Constraint], number: int, new: Constraint) -> list[Constraint]:
    return [*constraints[:number], new, *constraints[number + 1 :]]


@dataclass(frozen=True, repr=False)
class Stacking(Reported, Judged, SavedFields):
    """By name, the models' `weights`, which add up to 1, and the `left_out` predictions that chose them."""

    KIND = "Stacking"

    weights: dict[str, float]
    left_out: dict[str, list[LeftOut]]

    @property
    def verdict(self) -> Verdict:
        """On every fit."""
        return combined(
            (f"{name} without {case.comparison}", case) for name, cases in self.left_out.items() for case in cases
        )

    @property
    def scores(self) -> np.ndarray:
        """(models, experiments)"""
        return _scores(self.left_out)

    def _report(self) -> Report:
        rows = zip(self.weights.items(), self.scores.sum(1), strict=True)
        table = [[str(name), f"{weight:.3f}", f"{score:.2f}"] for (name, weight), score in rows]
        lines = self.verdict.headed(f"stacking, on {self.scores.shape[1]} experiments that were left out")
        return Report(lines, [["", "weight", "log score"], *table])


def stacking(problems: Mapping[str, Problem], seed: Seed = None, ess: float = 2000) -> Stacking:
    """The weights that maximise Σ log Σ wₖ pₖ(experiment | the others): Yao, Vehtari, Simpson and Gelman (2018).

    Args:
        problems: Rival models of the same data, by name.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that each fit aims for.
    """
    require_same_data(problems, weighted=False)
    experiments = {
        tuple(as_numpy(c.data.y).tobytes() for k in p.constraints for c in k.comparisons) for p in problems.values()
    }
    if len(experiments) > 1:
        raise InputError("Stacking needs every problem to list the same data sets, in the same order.")
    rng = np.random.default_rng(seed)
    left_out = {name: leave_one_experiment_out(problem, rng, ess) for name, problem in problems.items()}
    weights = _best_weights(_scores(left_out))
    return Stacking(dict(zip(problems, weights.tolist(), strict=True)), left_out)


def _scores(left_out: Mapping[str, Sequence[LeftOut]]) -> np.ndarray:
    return np.array([[case.log_score for case in cases] for cases in left_out.values()])


def _best_weights(scores: np.ndarray) -> np.ndarray:
    """By expectation-maximisation. The largest slope bounds the distance from the optimum."""
    densities = softmax(scores, axis=0)
    weights = np.full(len(scores), 1 / len(scores))
    for _ in range(_MOST_STEPS):
        slopes = (densities / (weights @ densities)).mean(1)
        weights = weights * slopes
        if slopes.max() < 1 + _TOLERANCE:
            break
    return weights
