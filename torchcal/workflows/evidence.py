"""Models ranked by their evidence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Unpack

import numpy as np
from scipy.special import softmax

from torchcal.arrays import as_numpy
from torchcal.diagnostics import LogZ, compare_logz, require_density
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample
from torchcal.inference.sampling import SampleOptions
from torchcal.io import SavedFields
from torchcal.problem import Problem
from torchcal.seeds import Seed
from torchcal.verdict import Judged, Verdict, combined


@dataclass(frozen=True, repr=False)
class EvidenceTable(Judged, SavedFields):
    """`log_z` and `posteriors` by name, best first. Each log Z is of the physical data, whatever the space."""

    KIND = "EvidenceTable"

    log_z: dict[str, LogZ]
    posteriors: dict[str, Posterior]

    @property
    def verdict(self) -> Verdict:
        """On every fit."""
        return combined(self.posteriors.items())

    @property
    def probabilities(self) -> dict[str, float]:
        """If the models were equally likely beforehand, and one of them is true."""
        return dict(zip(self.log_z, softmax([entry.value for entry in self.log_z.values()]).tolist(), strict=True))

    def __repr__(self) -> str:
        best = next(iter(self.log_z.values()))
        width = max(len(str(name)) for name in self.log_z)
        lines = [f"{'':<{width}}  {'log Z':>10}  {'error':>6}  {'behind':>8}  probability"]
        for name, entry in self.log_z.items():
            is_tie = entry is not best and np.isfinite(entry.value) and compare_logz(best, entry) == "tie"
            note = "  tie" if is_tie else ""
            note += "" if self.posteriors[name].converged else "  NOT CONVERGED"
            numbers = f"{entry.value:10.2f}  {entry.error:6.2f}  {best.value - entry.value:8.2f}"
            lines.append(f"{name!s:<{width}}  {numbers}  {self.probabilities[name]:11.3f}{note}")
        return "\n".join(lines)


def require_same_data(problems: Mapping[str, Problem], weighted: bool) -> None:
    def scored(problem: Problem) -> np.ndarray:
        parts = [
            np.outer(np.concatenate([as_numpy(c.data.y) for c in k.comparisons])[k.active], [1, k.weight**weighted])
            for k in problem.constraints
        ]
        return np.sort(np.concatenate(parts), axis=0)

    if not isinstance(problems, Mapping) or not problems:
        raise InputError('Give the models as a dict of problems, such as {"noise": first, "noise and GP": second}.')
    for name, problem in problems.items():
        if not isinstance(problem, Problem):
            raise InputError(
                f"{name!r} is a {type(problem).__name__}, not a Problem. For a result of tc.fit, give its .problem. "
                "For Pyro models, compare the log_z of their posteriors."
            )
    (first, expected), *others = ((name, scored(problem)) for name, problem in problems.items())
    for name, found in others:
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-9, atol=0):
            raise InputError(
                f"{first!r} and {name!r} do not score the same data, so they cannot be compared. "
                "Give them the same points, units, masks and weights."
            )


def evidence_table(
    problems: Mapping[str, Problem], seed: Seed = None, **options: Unpack[SampleOptions]
) -> EvidenceTable:
    """Fits each problem, and adds the Jacobian of its spaces to its evidence.

    Args:
        problems: By name.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        options: Those of `tc.sample`.

    Example:
        ```python
        table = tc.workflows.evidence_table({"line": line, "parabola": parabola}, seed=0)
        table.probabilities["line"], table.posteriors["line"]
        ```
    """
    require_same_data(problems, weighted=True)
    rng = np.random.default_rng(seed)
    posteriors = {}
    log_z = {}
    for problem in problems.values():
        require_density(problem, "evidence")
    for name, problem in problems.items():
        posterior = sample(problem, "tempered", rng, **options)
        posteriors[name] = posterior
        if posterior.log_z is None or posterior.log_z_err is None:  # its budget ran out first
            log_z[name] = LogZ(np.nan, np.nan)
        else:
            log_z[name] = LogZ(posterior.log_z + problem.log_jacobian(), posterior.log_z_err)
    best_first = sorted(log_z, key=lambda name: np.nan_to_num(-log_z[name].value, nan=np.inf))
    return EvidenceTable({name: log_z[name] for name in best_first}, posteriors)
