"""Whether a posterior leans on a region where its density could not be computed.

Samplers stay out of such a region, so their draws are silently cut off at its edge. Each draw here takes one random
step, as wide as the posterior. The share of steps that would be accepted into the region, if the density went on there
as it does up to the edge, is in proportion to the mass that is missing.
"""

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.advice import most_telling
from torchcal.inference.targets.target import Target

MISSING_SHARE = 0.01
_RETURNING = 0.38  # of the steps from beyond the edge, those that come back, if 1% of a normal density lies there
_UNEXPLORED_SHARE = 0.2  # less is usually the far corners of a wide prior
_BISECTIONS = 6
_MOST_EDGES = 128  # that are located; they stand for the other steps that failed
_FEWEST_STEPS = 200
_MOST_STEPS = 3000


def leaning(target: Target, theta: Tensor, beta: float, spent: float, rng: np.random.Generator) -> list[str]:
    """A complaint, if over 1% of the mass is missing from the draws `theta`, which took `spent` evaluations."""
    if not target.ledger.failures:
        return []
    count = int(min(np.clip(spent / 20, _FEWEST_STEPS, _MOST_STEPS), target.remaining / (2 + _BISECTIONS)))
    if count < _FEWEST_STEPS:
        return [
            f"The density was NaN at {target.ledger.failures} points, and too little of the budget was left to see "
            f"whether the posterior reaches them. Raise max_evaluations=. {target.why_last_failed()}"
        ]
    start = target.z(theta[rng.integers(len(theta), size=count)])
    step = (start[rng.permutation(count)] - start[rng.permutation(count)]) / 2**0.5
    failed = target.evaluate(start + step).is_unknown()
    if not failed.any():
        return []

    rows = failed.nonzero()[:_MOST_EDGES, 0]
    acceptance, beyond = _crossing(target, start[rows], step[rows], beta)
    beyond = target.subject.constrain(beyond, target.centring)
    acceptance = acceptance.masked_fill(target.subject.is_outside(beyond), 0)
    missing = float(failed.float().mean() * acceptance.mean()) / _RETURNING
    if missing <= MISSING_SHARE:
        return []
    pressed = beyond[acceptance >= acceptance.mean()]
    amount = f"About {missing:.0%}" if missing < 0.15 else "Much"
    return [
        f"The posterior is cut off where its density is NaN, {_region(target, theta, pressed)}. {amount} of the mass "
        f"would lie beyond: {failed.float().mean():.0%} of trial steps from the draws failed. "
        + target.subject.why_undefined(pressed[:8])
    ]


def unexplored(target: Target, rng: np.random.Generator) -> list[str]:
    """A complaint, if a solver gives up on much of the prior. A whole mode may lie there, far from any edge."""
    subject = target.subject
    if not (target.ledger.failures and subject.has_solvers and subject.can_draw) or target.remaining < _FEWEST_STEPS:
        return []
    z = target.draw(_FEWEST_STEPS, rng)
    failed = target.evaluate(z).is_unknown()
    theta = subject.constrain(z, target.centring)
    if failed.float().mean() < _UNEXPLORED_SHARE:
        return []
    failed &= ~subject.is_outside(theta)
    if (share := failed.float().mean()) < _UNEXPLORED_SHARE or not (cause := subject.why_solver_fails(theta[failed])):
        return []
    return [
        f"A solver gives up on {share:.0%} of the prior, {_region(target, theta[~failed], theta[failed], 0.9)}, so "
        f"whether the posterior has mass there is unknown. {cause} Or bound the prior to where it works."
    ]


def _crossing(target: Target, start: Tensor, step: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """For steps that failed: the chance that each would have been accepted, and a point just beyond the edge."""
    level = at_edge = target.evaluate(start).cleaned().log_density(beta)
    inside = torch.zeros_like(level)  # shares of the step
    outside = torch.ones_like(level)
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        state = target.evaluate(start + middle[:, None] * step)
        failed = state.is_unknown()
        at_edge = torch.where(failed, at_edge, state.log_density(beta))
        inside = torch.where(failed, inside, middle)
        outside = torch.where(failed, middle, outside)
    change = (at_edge - level) / outside  # over the whole step, at the same rate
    return change.exp().clamp(max=1).nan_to_num(0), start + outside[:, None] * step


def _region(target: Target, theta: Tensor, beyond: Tensor, share: float = 0.5) -> str:
    """Where that `share` of the points `beyond` lie, by the parameter that best tells them from the rows `theta`."""
    draws = as_numpy(theta[:: max(1, len(theta) // 1000), target.varying])
    edge = as_numpy(beyond[:, target.varying])
    column = most_telling(np.concatenate([edge, draws]), np.arange(len(edge) + len(draws)) < len(edge))
    side = "above" if np.median(edge[:, column]) > np.median(draws[:, column]) else "below"
    place = np.quantile(edge[:, column], 1 - share if side == "above" else share)
    digits = int(np.clip(np.nan_to_num(np.log10((abs(place) + 1e-300) / (draws[:, column].std() + 1e-300))) + 2, 3, 15))
    return f"mostly with {target.names[column]} {side} {place:.{digits}g}"
