"""Checks a fitted transformation model against its own rows."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.conditional.follow_up import is_outlived
from torchcal.conditional.misfit import small_bases
from torchcal.conditional.transformation.design import ChartDesign
from torchcal.conditional.transformation.fit import Sample, Solution
from torchcal.conditional.transformation.law import Law
from torchcal.conditional.transformation.recording import Recorded
from torchcal.conditional.transformation.response import Kind, Response, even_shares
from torchcal.formula.table import Table

_LEVEL = 1e-4  # strict, since a test that fires fails the verdict
_HARMLESS_SHARE = 0.02  # of the scores' variance, which is a bias of 0.14
_HARMLESS_GAP = 0.05  # between the scores' distribution function and the normal one


def misfits(design: ChartDesign, sample: Sample, solution: Solution, table: Table, groups: np.ndarray) -> list[str]:
    law = sample.law(design, solution.coef)
    kind = sample.observed.kind
    geometry = law.geometry(sample.observed)
    # A late entry's row has a negative weight, which takes its selection out of the residual.
    pulls = sample.weights * law.mean_score(kind, *geometry).where(sample.weights != 0, 0)
    residuals = pulls.new_zeros(table.rows).index_add(0, sample.owner, pulls)
    weights = as_numpy(sample.weights[: table.rows])
    messages = small_bases(design.location, table, as_numpy(residuals), weights, _HARMLESS_SHARE, groups)
    if len(kind) > table.rows:  # the scores of entrants are not normal
        return messages
    gap, typical = _largest_gap(kind, *law.normal_geometry(kind, *geometry), weights)
    # Fitted scores are narrower than new ones, by the share of the rows that the fit takes.
    if gap > max(_HARMLESS_GAP, stats.kstwobign.isf(_LEVEL) * typical) + solution.edf / weights.sum() / 4:
        messages.append(
            f"The scores are not normal: the fitted probabilities are off by up to {gap:.2f}. Give more knots=, or "
            "support= for values that are piled up at a limit, or resolution= for ties."
        )
    return messages


def horizon(law: Law, response: Response, recorded: Recorded, weights: Tensor) -> float | None:
    """The end of follow-up, if enough of the rows would outlive it for their distribution to hang on the guess."""
    if recorded.censored is None:
        return None
    last = float(recorded.y[weights > 0].max())
    z = law.score(response.edge(torch.full_like(recorded.y, last)))[0]
    return last if is_outlived(torch.special.ndtr(-z), weights) else None


def _largest_gap(kind: Tensor, z: Tensor, rise: Tensor, weights: np.ndarray) -> tuple[float, float]:
    """Kolmogorov's, and its scale if the model is right. A row that is not exact is put anywhere in its interval."""
    low = torch.special.ndtr(z).masked_fill((kind == Kind.BELOW) | (kind == Kind.NOTHING), 0)
    high = torch.special.ndtr(z + rise * (kind == Kind.BETWEEN)).masked_fill(kind >= Kind.ABOVE, 1)
    probabilities = as_numpy(low + (high - low) * even_shares(len(z)))
    order = np.argsort(probabilities)
    order = order[weights[order] > 0]
    shares = weights[order] / weights.sum()
    return float(abs(shares.cumsum() - shares / 2 - probabilities[order]).max()), float(np.linalg.norm(shares))
