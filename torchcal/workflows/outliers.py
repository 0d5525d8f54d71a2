"""Rejection of outliers, between fits and never within one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torchcal.arrays import as_numpy
from torchcal.declarations import Comparison
from torchcal.diagnostics import left_out_residuals
from torchcal.errors import InputError
from torchcal.inference import Posterior, find_map, sample
from torchcal.io import SavedFields
from torchcal.problem import Problem
from torchcal.seeds import Seed
from torchcal.verdict import Judged, Verdict, combined
from torchcal.workflows.masks import restricted

_NEAR_THE_WORST = 0.7  # a smaller residual waits a round, since it may be due to the worst point's pull on the fit


class Rejected(NamedTuple):
    comparison: Comparison
    point: int  # its index in the data set
    residual: float  # in standard deviations, when it was rejected
    round: int


@dataclass(frozen=True, repr=False)
class Rejection(Judged, SavedFields):
    """The fit without the outliers.

    Args:
        problem: With the outliers masked.
        posterior: Its fit.
        rejected: The outliers, each with its `comparison`, `point`, `residual` and `round`.
        verdict: Whether the result can be trusted.
    """

    KIND = "Rejection"

    problem: Problem
    posterior: Posterior
    rejected: list[Rejected]
    verdict: Verdict

    def __repr__(self) -> str:
        lines = (f"  {r.comparison}, point {r.point}: {r.residual:+.1f} sd in round {r.round}" for r in self.rejected)
        return "\n".join([*self.verdict.headed(f"{len(self.rejected)} point(s) rejected"), *lines])


def reject_outliers(problem: Problem, threshold: float = 3.0, most: float = 0.25, seed: Seed = None) -> Rejection:
    """Refits the mode and masks points beyond `threshold` standard deviations, until none is left; then samples.

    A round takes only those within 70% of the worst, since a gross outlier drags the fit away from good points.
    The posterior treats the remaining points as if they were all that was measured.

    Args:
        problem: A `tc.Problem`.
        threshold: In standard deviations of a point's prediction from the others.
        most: The share of the points beyond which it stops with an error, since the model or the errors must be wrong.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
    """
    rng = np.random.default_rng(seed)
    rejected: list[Rejected] = []
    owners = [(c, i) for k in problem.constraints for c in k.comparisons for i in range(len(c))]
    active = np.concatenate([k.active for k in problem.constraints])
    allowed = most * active.sum()
    mode = find_map(problem, seed=rng)
    rounds = 0
    while np.abs(z := as_numpy(left_out_residuals(problem, mode.theta))).max() > threshold:
        bad = np.abs(z) > max(threshold, _NEAR_THE_WORST * np.abs(z).max())
        rounds += 1
        points = np.flatnonzero(active)[bad]
        rejected += [
            Rejected(owners[point][0], owners[point][1], float(value), rounds)
            for point, value in zip(points, z[bad], strict=True)
        ]
        if len(rejected) > allowed:
            raise InputError(
                f"More than {most:.0%} of the points lie beyond {threshold:g} standard deviations, so the model or the "
                "errors are wrong, not a few points. Add a noise term, or use tc.Mixture."
            )
        active[points] = False
        problem = restricted(problem, active)
        mode = find_map(problem, mode.theta)
    posterior = sample(problem, seed=rng)
    return Rejection(problem, posterior, rejected, combined([("The last mode", mode), ("The posterior", posterior)]))
