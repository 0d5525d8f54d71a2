"""The tempering exponent that predicts best: Grünwald and van Ommen, arXiv:1412.3730."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchcal.arrays import as_numpy
from torchcal.display import Report, Reported
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample, sample_together
from torchcal.io import SavedFields
from torchcal.problem import Problem
from torchcal.seeds import Seed
from torchcal.verdict import Judged, Verdict, combined
from torchcal.workflows.masks import restricted


@dataclass(frozen=True, repr=False)
class SafeBayes(Reported, Judged, SavedFields):
    """What `safe_bayes` returns.

    Args:
        eta: The chosen exponent.
        losses: For each candidate: summed over the data, and averaged over the orderings.
        posterior: Of all the data, at `eta`.
        verdict: On all the fits.
    """

    KIND = "SafeBayes"

    eta: float
    losses: dict[float, float]
    posterior: Posterior
    verdict: Verdict

    def _report(self) -> Report:
        table = [[f"{eta:g}", f"{loss:.2f}"] for eta, loss in self.losses.items()]
        return Report(self.verdict.headed(f"SafeBayes chose eta = {self.eta:g}"), [["eta", "loss"], *table])


def safe_bayes(
    problem: Problem,
    etas: Sequence[float] = (1.0, 0.5, 0.25, 0.125),
    *,
    orderings: int | Sequence[Sequence[int]] = 1,
    start: int | None = None,
    steps: int = 30,
    seed: Seed = None,
    ess: float = 400,
) -> SafeBayes:
    """Chooses the η whose posteriors, given the points so far, have the least expected log loss on the next.

    Args:
        problem: A `tc.Problem`.
        etas: The candidates. η multiplies the constraints' own weights.
        orderings: How many random orders of the active points to average over, or the orders themselves.
        start: How many points come before the first that is scored. By default one for each parameter.
        steps: With more points than this, they arrive in blocks.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that each fit aims for.
    """
    rng = np.random.default_rng(seed)
    active = np.concatenate([k.active for k in problem.constraints])
    n = int(active.sum())
    start = min(problem.ndim, n // 2) if start is None else start
    if not len(etas) or min(etas) <= 0 or not 0 <= start < n or steps < 1:
        raise InputError(f"SafeBayes needs positive etas and steps, and a start below the {n} active points.")
    orders = [rng.permutation(n) for _ in range(orderings)] if isinstance(orderings, int) else list(orderings)
    if not orders or any(sorted(order) != list(range(n)) for order in orders):
        raise InputError(f"Each ordering must be a permutation of the {n} active points, counted from 0.")

    def prefix(points: Sequence[int] | np.ndarray) -> Problem:
        seen = np.zeros(len(active), dtype=bool)
        seen[np.flatnonzero(active)[np.array(points, dtype=int)]] = True
        return restricted(problem, seen)

    losses = np.zeros(len(etas))
    failed = []
    for order in orders:
        prefixes = [prefix(order[:count]) for count in np.unique(np.linspace(start, n, steps + 1).round().astype(int))]
        fits = [(i, j) for i in range(len(prefixes) - 1) for j in range(len(etas))]
        posteriors = sample_together([prefixes[i] for i, _ in fits], rng, ess, weights=[etas[j] for _, j in fits])
        for (i, j), posterior in zip(fits, posteriors, strict=True):
            before, after = (p.log_likelihood(posterior.samples, weighted=False) for p in prefixes[i : i + 2])
            losses[j] -= as_numpy(after - before).mean() / len(orders)
            if not posterior.converged:
                failed.append((f"Step {i} at η = {etas[j]:g}", posterior))
    eta = float(etas[int(losses.argmin())])
    final = sample(problem.with_constraints([replace(k, weight=eta * k.weight) for k in problem.constraints]), seed=rng)
    verdict = combined([*failed, ("The final fit", final)])
    return SafeBayes(eta, dict(zip(map(float, etas), losses.tolist(), strict=True)), final, verdict)
