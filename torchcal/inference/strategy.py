"""Which sampler `method="auto"` takes."""

import numpy as np

from torchcal.inference.agreement import has_distant_mode
from torchcal.inference.convergence import DIVERGENT_SHARE, Run, diagnostic, is_nested
from torchcal.inference.targets.target import Target
from torchcal.inference.tempered.schedule import FEW_DIMENSIONS

_ALWAYS_TEMPERED = 20  # dimensions, in which a mixture can follow even a hierarchy's shape
_MOST_TEMPERED = 50  # above which one rarely fits well enough to beat gradients
_MOST_TEMPERED_ANGLES = 3  # each can lie across its cut, which doubles the modes that a mixture sees
_MOST_RESCUED = 150  # above which tempering does not finish
_OF_TAILS = "The tails of"  # begins the complaints of a tempered run that slow chains alone explain
_SIGNIFICANT = 4.5  # standard errors
_RARELY_VISITED = 0.1  # the mass that a run may lack in tails of which it complains
_SURVEY_MARGIN = 3.0  # on the mass that a survey finds, which is too low while the surveyors spread
_BOUNDLESS = 0.2  # a survey that finds more may be short by any factor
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
    if len(subject.angles.columns) > _MOST_TEMPERED_ANGLES:
        return "hmc", f"there are over {_MOST_TEMPERED_ANGLES} angles"
    return "tempered", "there are few unknowns"


def can_temper(target: Target) -> bool:
    return (target.subject.can_draw or target.init is not None) and target.ndim <= _MOST_RESCUED


def found_several_modes(run: Run) -> bool:
    # Not the nested R-hat, since each superchain may have some chains in every mode.
    rhat = run.mixing.rhat if run.mixing and not is_nested(len(run.theta)) else diagnostic("rhat", run.theta)
    return bool(np.nanmax(rhat, initial=0) > _SEPARATE_RHAT)


def can_hand_over(target: Target) -> bool:
    """Whether gradients follow a ridge or a funnel better than a mixture does, so that none need be covered."""
    return _suits_trajectories(target) and target.ndim > FEW_DIMENSIONS


def _suits_trajectories(target: Target) -> bool:
    return target.subject.differentiable and not target.subject.is_looped


def has_room(target: Target) -> bool:
    """For as much work again."""
    return not target.ledger.overdrawn and target.remaining > target.evaluations


def is_merely_slow(run: Run, target: Target, ess: float) -> bool:
    """Whether a tempered run gave up on its own, with nothing against it but chains that cannot follow a ridge."""
    # Populations that each lack part of a ridge may well disagree.
    is_sound = run.unreached > 0 or all(text.startswith(_OF_TAILS) for text in run.complaints)
    if not (is_sound and _suits_trajectories(target)) or _has_converged(run, ess):
        return False
    return not has_distant_mode(run.theta).any()  # which Hamiltonian chains would lose


def _has_converged(run: Run, ess: float) -> bool:
    has_mixed = run.mixing is not None and run.mixing.shortfall(ess) <= 1
    return bool(has_mixed and not run.complaints and run.diverging.mean() <= DIVERGENT_SHARE)


def confirms(rough: Run, run: Run, ess: float) -> bool:
    """Whether `run` has converged, and has lost no region that the `rough` one holds.

    If the rough draws are the posterior but for a part that is r times their own mass, their share in any region is
    at most 1 + r times the posterior's. The regions tried are those beyond some quantiles of each column.
    """
    assert rough.mixing is not None and run.mixing is not None
    if not _has_converged(run, ess):
        return False
    if rough.unreached > _BOUNDLESS:
        return True
    lacking = _RARELY_VISITED * bool(rough.complaints) + _SURVEY_MARGIN * rough.unreached
    levels = np.array([[0.01], [0.1], [0.5], [0.9], [0.99]])
    points = np.quantile(run.theta, levels[:, 0], axis=(0, 1))
    below = np.stack([(rough.theta < point).mean((0, 1)) for point in points])
    excess = np.maximum(below - (1 + lacking) * levels, (1 - below) - (1 + lacking) * (1 - levels))
    variance = levels * (1 - levels) * (1 / rough.mixing.ess + 1 / run.mixing.ess)
    return bool((excess <= _SIGNIFICANT * np.sqrt(2 * variance)).all())  # a tail has half the effective size
