"""Which sampler `method="auto"` takes."""

import numpy as np

from torchcal.inference.convergence import Run, diagnostic, is_nested
from torchcal.inference.targets.target import Target

_ALWAYS_TEMPERED = 20  # dimensions, in which a mixture can follow even a hierarchy's shape
_MOST_TEMPERED = 50  # above which one rarely fits well enough to beat gradients
_MOST_RESCUED = 150  # above which tempering does not finish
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
