"""Decides whether the risk must be averaged over the scores' own distribution.

Φ(q) is the average of Φ(q c + rᵀz) only for a normal z. Every fit checks that on its own scores.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.covariance.rao import Span, rao
from torchcal.conditional.slope.design import Risk, Scores, dense
from torchcal.conditional.slope.fit import Binary, Optimum, Survival, maximise
from torchcal.conditional.slope.mixture import ScoreMixture
from torchcal.conditional.slope.scores import FirstStage
from torchcal.errors import InputError
from torchcal.formula.table import Table

_CHECKED = (0.05, 0.5, 0.95)  # quantiles of q
_HARMLESS_ERROR = 0.03  # relative to the risk, or to its complement if that is less
_SELECTED_ERROR = 0.15  # survival to a late entry skews even normal scores
_STANDARD_ERRORS = 4.0  # within which an error is put down to chance
_LEVEL = 1e-3  # of the test that the mixture holds at all covariates
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(60)


class Averaged(NamedTuple):
    scores: Scores
    optimum: Optimum
    mixture: ScoreMixture | None  # None if the scores can be taken as normal


def averaged(
    stage: FirstStage,
    table: Table,
    outcome: Binary | Survival,
    scores: Scores,
    optimum: Optimum,
    group: np.ndarray | None,
    corrects_entry: bool,
) -> Averaged:
    """A mixture needs tied scores in fixed units. If the `stage` moves them, it stops, and the outcome is refitted."""
    as_normal = Averaged(scores, optimum, None)
    if optimum.messages:
        return as_normal
    error = _largest_error(optimum.at, _levels(outcome, optimum.at), outcome.weights)
    is_normal = error < (_SELECTED_ERROR if corrects_entry else _HARMLESS_ERROR)
    tied = stage.tied(table)
    # A rounded score may shift far with the covariates. One with a few values can only change their shares.
    is_rounded = stage.moves_tied(table) and not stage.has_few_values(table)
    if is_normal and (not tied or is_rounded):
        return as_normal

    if not corrects_entry and not stage.turns(table, scores):
        if stage.moves_tied(table):
            scores = stage.fix_units(table, outcome.weights, scores)
            optimum = maximise(optimum.at.design, outcome, optimum.at.R, scores, optimum.device)
        at = optimum.at
        X = dense(stage.terms, table)
        mixture, messages = ScoreMixture.fitted(at.z, at.r.mean(0), tied, stage.terms, X, outcome.weights, group)
        if not messages and _holds_everywhere(mixture, X, stage.covariates(table), outcome, at, group):
            return Averaged(scores, optimum, mixture)
    if is_normal:
        stage.units.clear()
        return as_normal

    if corrects_entry:
        cause = "late entry selects them. Put a discrete score in the formula, as a covariate"
    elif len(stage.charts) + len(tied) < len(stage.names):
        cause = "their distribution moves with the covariates. Let each have its chart"
    else:
        cause = (
            "their distribution moves in a way that the terms of given= cannot follow. Give that smooths, or put "
            "a discrete score in the formula, as a covariate"
        )
    raise InputError(
        f"The scores {stage.names} are so far from normal that marginal risks would be {error:.0%} off, and {cause}."
    )


def _levels(outcome: Binary | Survival, at: Risk) -> Tensor:
    return as_tensor(np.quantile(as_numpy(at.index(outcome.rows)), _CHECKED), at.c)


def _holds_everywhere(
    mixture: ScoreMixture, X: Tensor, a: Tensor, outcome: Binary | Survival, at: Risk, group: np.ndarray | None
) -> bool:
    """Whether each row's risk less the mixture's average has no trend in the covariates `a`, or a harmless one."""
    r = at.r.mean(0)
    index = at.c.mean() * _levels(outcome, at)
    risks = torch.special.ndtr(index + (at.z @ r)[:, None])
    of_components = torch.special.ndtr((index + (mixture.means @ r)[:, None]) / (1 + r @ mixture.within @ r).sqrt())
    gaps = as_numpy(risks - mixture.shares(X).log(mixture.coef).exp() @ of_components)
    span = Span(as_numpy(a), as_numpy(outcome.weights))
    average = span.weights @ as_numpy(risks)
    typical_error = np.linalg.norm(span.regress(gaps)[1:], axis=0) / np.minimum(average, 1 - average)
    return not (rao(span, gaps, group).fires(_LEVEL / len(index)) & (typical_error > _HARMLESS_ERROR / 2)).any()


def _largest_error(at: Risk, levels: Tensor, weights: Tensor) -> float:
    """Of Φ(q) as the average over the rows' scores, at some `levels` of q. An error within chance counts as none."""
    shares = weights / weights.sum()
    tails = torch.special.ndtr(-levels.abs())

    def tail(c: Tensor, shift: Tensor) -> Tensor:
        return torch.special.ndtr(-torch.where(levels < 0, -1, 1) * (c[:, None] * levels + shift[:, None]))

    sd = (at.c**2 - 1).sqrt()
    shape = at.shift / sd.clamp(min=torch.finfo(sd.dtype).eps)
    shape = (shape - shares @ shape) / (shares @ (shape - shares @ shape) ** 2).sqrt()
    errors = (shares @ tail(at.c, sd * shape) - tails).abs()
    c = (shares @ at.c**2).sqrt()[None]
    if_normal = tail(c, (c**2 - 1).sqrt() * as_tensor(_NODES))
    masses = as_tensor(_WEIGHTS / _WEIGHTS.sum())
    # Calibration has fixed the scores' mean and variance, so chance lies in what those two do not explain.
    fixed = as_tensor(np.stack([_NODES, (_NODES**2 - 1) / 2**0.5]))
    variance = masses @ (if_normal - tails) ** 2 - (fixed * masses @ if_normal).square().sum(0)
    chance = (variance.clamp(min=0) * (shares @ shares)).sqrt()
    return float(torch.where(errors > _STANDARD_ERRORS * chance, errors / tails, 0).max())
