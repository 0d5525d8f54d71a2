"""Simulation-based calibration of a sampler: Talts, Betancourt, Simpson, Vehtari and Gelman, arXiv:1804.06788."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats

from torchcal.arrays import as_numpy, as_tensor, refer
from torchcal.copies import kept
from torchcal.declarations import Comparison, Constraint
from torchcal.diagnostics import require_density
from torchcal.display import Report, Reported
from torchcal.errors import InputError
from torchcal.inference import sample_together
from torchcal.io import SavedFields
from torchcal.likelihoods import Censored
from torchcal.parameters.results import Draws, Samples
from torchcal.predictive import predictive_draws
from torchcal.problem import Problem
from torchcal.progress import progress_bar
from torchcal.seeds import Seed, integer_seed
from torchcal.terms.term import Points
from torchcal.verdict import Judged, Verdict, combined

_LEVEL = 1e-3  # the chance that a correct sampler fails
_MOST_REDRAWS = 100
_ESS_PER_DRAW = 4  # so that the draws that are ranked are nearly independent


@dataclass(frozen=True, repr=False)
class Calibration(Reported, Judged, SavedFields):
    """The rank of the truth among `draws` posterior draws, which is uniform on 0 to `draws` for a correct sampler.

    Args:
        ranks: (simulations, ndim)
        likelihood_ranks: Those of the log likelihood. They catch a sampler that ignores the data, which the others do
            not.
        names: Those of the columns of `ranks`.
        verdict: On the fits. Whether the ranks are uniform is a separate question.
    """

    KIND = "Calibration"

    ranks: np.ndarray
    likelihood_ranks: np.ndarray
    names: list[str]
    draws: int
    verdict: Verdict

    @property
    def quantities(self) -> list[str]:
        """What is ranked: each column of θ, and the log likelihood."""
        return [*self.names, "log likelihood"]

    def histograms(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts of shape (quantities, bins), and each bin's expected share."""
        bins = int(np.clip(len(self.ranks) // 10, 2, min(8, self.draws + 1)))
        bin_of = np.arange(self.draws + 1) * bins // (self.draws + 1)
        columns = [*self.ranks.T, self.likelihood_ranks]
        return np.array([np.bincount(bin_of[c], minlength=bins) for c in columns]), np.bincount(bin_of) / len(bin_of)

    @property
    def p_values(self) -> np.ndarray:
        """Of a χ² test of uniformity, for each of `quantities`."""
        counts, shares = self.histograms()
        return stats.chisquare(counts, len(self.ranks) * shares, axis=1).pvalue

    @property
    def passed(self) -> bool:
        """Whether all the ranks look uniform, at a family-wise level of 0.001."""
        return bool(self.p_values.min() > _LEVEL / len(self.quantities))

    def _report(self) -> Report:
        table = [[name, f"{p:.2g}"] for name, p in zip(self.quantities, self.p_values, strict=True)]
        return Report(self.verdict.headed(f"{len(self.ranks)} simulations"), [["", "p of uniform ranks"], *table])


def simulation_based_calibration(
    problem: Problem,
    simulations: int = 100,
    draws: int = 63,
    sampler: Callable[[Problem, int], Samples] | None = None,
    seed: Seed = None,
) -> Calibration:
    """Simulates data from the prior, refits it, and ranks the truth.

    Args:
        problem: A `tc.Problem`.
        simulations: The number of data sets.
        draws: The number of posterior draws among which the truth is ranked.
        sampler: `sampler(problem, seed)` returns a Posterior, or (n, ndim) draws, to test. They are thinned evenly, so
            there must be at least `draws` independent ones. By default the fits are tempered, as one batch.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
    """
    require_density(problem, "simulated data")
    if any(k.weight != 1 or k.conditioned.any() for k in problem.constraints):
        raise InputError(
            "A weighted or conditional likelihood does not describe how data arise. Use plain constraints."
        )
    if any(isinstance(k.likelihood, Censored) for k in problem.constraints):
        raise InputError("Censored data cannot be simulated, since which points are limits depends on the data.")
    rng = np.random.default_rng(seed)
    truths = problem.sample_prior(simulations, rng)
    for _ in range(_MOST_REDRAWS):  # where the model is undefined the prior is in effect zero
        if not (invalid := ~np.isfinite(problem.log_likelihood(truths))).any():
            break
        truths[invalid] = problem.sample_prior(int(invalid.sum()), rng)
    problems = [simulated(problem, truth, rng) for truth in truths]
    if sampler is None:
        results: list[Samples] = [*sample_together(problems, rng, ess=_ESS_PER_DRAW * draws)]
    else:
        results = []
        with progress_bar("simulations", simulations) as bar:
            for case in problems:
                results.append(kept(sampler(case, integer_seed(rng))))
                bar.update()
    ranks = []
    for case, truth, result in zip(problems, truths, results, strict=True):
        samples = as_numpy(case.by_name(result.samples if isinstance(result, Draws) else result))
        if len(samples) < draws:
            raise InputError(f"The sampler gave {len(samples)} draws, fewer than draws={draws}.")
        points = np.vstack([truth, samples[np.linspace(0, len(samples) - 1, draws, dtype=int)]])
        values = np.column_stack([points, case.log_likelihood(points)])
        below = (values[1:] < values[0]).sum(0)
        tied = (values[1:] == values[0]).sum(0)
        ranks.append(below + rng.integers(tied + 1))
    verdict = combined((f"Simulation {i}", result) for i, result in enumerate(results) if isinstance(result, Judged))
    return Calibration(np.array(ranks)[:, :-1], np.array(ranks)[:, -1], problem.names, draws, verdict)


@torch.no_grad()
def simulated(problem: Problem, theta: np.ndarray, seed: Seed = None) -> Problem:
    """The same problem, with data drawn at θ. Reported errors keep their size in comparison space."""
    rng = np.random.default_rng(seed)
    constraints = []
    for number, constraint in enumerate(problem.constraints):
        y = as_numpy(constraint.y).copy()
        if constraint.active.any():
            y[constraint.active] = predictive_draws(problem, theta, number, seed=rng)[0]
        parts = zip(constraint.comparisons, constraint.split(y), constraint.split(constraint.active), strict=True)
        constraints.append(_with_comparisons(constraint, [_with_y(*part) for part in parts]))
    result = problem.with_constraints(constraints, problem.priors + problem.default_priors)
    if not np.allclose(_log_determinants(problem, theta), _log_determinants(result, theta), rtol=1e-6, atol=1e-6):
        raise InputError(
            "The covariance depends on the measured y, so the problem does not say how to simulate it. "
            "Build terms from the prediction, as noise_fraction does and model_error(averaging=True) does not."
        )
    return result


def _log_determinants(problem: Problem, theta: np.ndarray) -> list[float]:
    evaluation = problem.evaluate(as_tensor(theta, problem.probes)[None])
    return [float(evaluation.score(group).whole.cov.logdet) for group in evaluation.groups]


def _with_y(comparison: Comparison, y: np.ndarray, active: np.ndarray) -> Comparison:
    data = comparison.data
    space = comparison.space
    physical = np.where(active, space.inverse(y), as_numpy(data.y))
    errors = np.where(active, as_numpy(comparison.y_err) / np.abs(space.derivative(physical)), as_numpy(data.y_err))
    return replace(comparison, data=replace(data, y=physical, y_err=errors))


def _with_comparisons(constraint: Constraint, comparisons: list[Comparison]) -> Constraint:
    successor: dict[Points, Comparison] = {}
    for old, new in zip(constraint.comparisons, comparisons, strict=True):
        successor[old] = successor[old.data] = new
    terms = [copy.copy(term) for term in constraint.terms]
    for term in terms:
        refer(term, on=[successor[target] for target in term.targets] or None)
    return replace(constraint, comparisons=comparisons, terms=terms)
