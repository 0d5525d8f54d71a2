"""The cut posterior p(φ | z) p(θ | φ, y), by multiple imputation: Plummer, Stat. Comput. 25, 37 (2015)."""

from dataclasses import dataclass, field

import numpy as np

from torchcal.display import Report, Reported, to_precision
from torchcal.errors import InputError
from torchcal.inference import Posterior, sample, sample_together
from torchcal.io import SavedFields
from torchcal.io.results import UNSAVED
from torchcal.parameters import Parameter
from torchcal.parameters.layout import element_names
from torchcal.parameters.results import Draws
from torchcal.problem import Problem
from torchcal.seeds import Seed
from torchcal.verdict import Judged, Verdict, combined

_FIRST_ESS = 4000  # as in any fit
_DRAWS_EACH = 100  # from each second stage: few, since it is the number of imputations that limits the accuracy


@dataclass(frozen=True, repr=False)
class CutPosterior(Reported, Draws, Judged, SavedFields):
    """What `cut_posterior` returns.

    Args:
        samples: In the order of the problem's `names`, with the same number of rows for each imputation.
        problem: The primary one.
        first_stage: The fit of the trusted problem.
        second_stages: The fit of the primary problem at each imputation.
        shapes: Of each parameter, in the order of the columns.
        labels: The name in `shapes` of each of the problem's parameters. It is not saved.
    """

    KIND = "CutPosterior"

    samples: np.ndarray
    problem: Problem
    first_stage: Posterior
    second_stages: list[Posterior]
    shapes: dict[str, tuple[int, ...]]
    labels: dict[Parameter, str] = field(default_factory=dict, metadata=UNSAVED)

    @property
    def names(self) -> list[str]:
        """One for each column of `samples`."""
        return [element for name, shape in self.shapes.items() for element in element_names(name, shape)]

    @property
    def verdict(self) -> Verdict:
        """On every fit of both stages."""
        seconds = ((f"Imputation {i}", posterior) for i, posterior in enumerate(self.second_stages))
        return combined([("The first stage", self.first_stage), *seconds])

    def __getitem__(self, key: str | Parameter) -> np.ndarray:
        name = key if isinstance(key, str) else self.labels.get(key, key.name)
        shape = self.shapes[name]
        columns = np.isin(self.names, element_names(name, shape))
        return self.samples[:, columns].reshape(-1, *shape)

    def _report(self) -> Report:
        rows = zip(self.names, self.samples.mean(0), self.samples.std(0), strict=True)
        table = [[name, to_precision(mean, sd), f"{sd:.3g}"] for name, mean, sd in rows]
        lines = self.verdict.headed(f"a cut posterior, from {len(self.second_stages)} imputations")
        return Report(lines, [["", "mean", "sd"], *table])


def cut_posterior(trusted: Problem, primary: Problem, imputations: int = 200, seed: Seed = None) -> CutPosterior:
    """Parameters that the two problems share are learned from `trusted` alone, and `primary` is fitted given them.

    Args:
        trusted: The problem whose model is believed.
        primary: The one whose model may be wrong, and so must not pull on what they share.
        imputations: The number of draws of the shared parameters at which `primary` is fitted. Monte Carlo errors in
            what depends on them fall as 1/√imputations.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
    """
    shared = [p for p in primary.params if p in trusted.layout.labels]
    if not 0 < len(shared) < len(primary.params):
        raise InputError(
            "A cut needs the primary problem to share some Parameter objects with the trusted one, but not all."
        )
    rng = np.random.default_rng(seed)
    first = sample(trusted, seed=rng, ess=max(_FIRST_ESS, imputations))
    chosen = rng.choice(len(first.samples), imputations, replace=False)
    seconds = sample_together([primary] * imputations, rng, _DRAWS_EACH, fixed={p: first[p][chosen] for p in shared})
    samples = np.empty((imputations, _DRAWS_EACH, primary.ndim))
    samples[..., primary.columns(shared)] = first.samples[chosen][:, None, trusted.columns(shared)]
    own = primary.columns(p for p in primary.params if p not in shared)
    samples[..., own] = [rng.choice(second.samples, _DRAWS_EACH, replace=False) for second in seconds]
    labels = primary.layout.labels
    shapes = {label: tuple(p.shape) for p, label in labels.items()}
    return CutPosterior(samples.reshape(-1, primary.ndim), primary, first, seconds, shapes, labels)
