"""Which sampler `method="auto"` takes."""

import numpy as np

from torchcal.inference.convergence import DIVERGENT_SHARE, Run, diagnostic, is_nested
from torchcal.inference.targets.target import Target

_ALWAYS_TEMPERED = 20  # dimensions, in which a mixture can follow even a hierarchy's shape
_MOST_TEMPERED = 50  # above which one rarely fits well enough to beat gradients
_MOST_RESCUED = 150  # above which tempering does not finish
_OF_TAILS = "The tails of"  # the one complaint of a tempered run that slow chains alone explain
_SIGNIFICANT = 4.5  # standard errors
_SEPARATE_RHAT = 1.2  # slow chains stay below this, and those in separate modes do not


def first_choice(target: Target) -> tuple[str, str]:
    """The method, and the reason."""
    subject = target.subject
    if not subject.differentiable:
        return "tempered", "the density has no gradient"
    if not subject.can_draw and target.init is None:
        return "hmc", "the prior cannot be drawn from"
    if target.ndim > _MOST_TEMPERED:
        return "hmc", f"there are over {_MOST_TEMPERED} unknowns"
    if subject.centrable.any() and target.ndim > _ALWAYS_TEMPERED:
        return "hmc", f"it is a hierarchy of over {_ALWAYS_TEMPERED} unknowns"
    return "tempered", "there are few unknowns"


def can_temper(target: Target) -> bool:
    return (target.subject.can_draw or target.init is not None) and target.ndim <= _MOST_RESCUED


def found_several_modes(run: Run) -> bool:
    # Not the nested R-hat, since each superchain may have some chains in every mode.
    rhat = run.mixing.rhat if run.mixing and not is_nested(len(run.theta)) else diagnostic("rhat", run.theta)
    return bool(np.nanmax(rhat, initial=0) > _SEPARATE_RHAT)


def is_merely_slow(run: Run, target: Target, ess: float) -> bool:
    """Whether a tempered run gave up on its own, with nothing against it but chains that crawl along a curved ridge."""
    subject = target.subject
    has_room = not target.ledger.overdrawn and target.remaining > target.evaluations
    is_sound = all(text.startswith(_OF_TAILS) for text in run.complaints) and run.diverging.mean() <= DIVERGENT_SHARE
    is_short = run.mixing is not None and run.mixing.shortfall(ess) > 1
    return has_room and is_sound and is_short and subject.differentiable and not subject.is_looped


def confirms(rough: Run, run: Run, ess: float) -> bool:
    """Whether `run` has converged, and on the same deciles as the `rough` one, as far as that can tell."""
    assert rough.mixing is not None and run.mixing is not None
    if run.complaints or run.mixing.shortfall(ess) > 1 or run.diverging.mean() > DIVERGENT_SHARE:
        return False
    levels = np.array([[0.1], [0.5], [0.9]])
    points = np.quantile(run.theta, levels[:, 0], axis=(0, 1))
    shares = np.stack([(rough.theta < point).mean((0, 1)) for point in points])
    variance = levels * (1 - levels) * (1 / rough.mixing.ess + 1 / run.mixing.ess)
    return bool((np.abs(shares - levels) <= _SIGNIFICANT * np.sqrt(2 * variance)).all())  # a tail has half the size
