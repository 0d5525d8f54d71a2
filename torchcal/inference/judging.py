"""From a sampler's run to a posterior with its verdict."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.advice import across_cuts, against_bounds
from torchcal.inference.convergence import Run, complaints
from torchcal.inference.edges import leaning, unexplored
from torchcal.inference.posterior import Posterior
from torchcal.inference.rounding import with_rounding
from torchcal.inference.targets.subject import Reported
from torchcal.inference.targets.target import Target

Fixed = Mapping[int, float]  # columns of θ that a run held at these values, and lacks

_VERIFIED = 32  # draws


def _whole(theta: np.ndarray, target: Target, fixed: Fixed) -> Tensor:
    if fixed:
        columns = sorted(fixed)
        places = [column - before for before, column in enumerate(columns)]
        theta = np.insert(theta, places, [fixed[column] for column in columns], axis=-1)
    return target.whole(torch.as_tensor(theta).to(target.like))


def probed(run: Run, target: Target, seed: int, fixed: Fixed, beta: float = 1.0, fits: int = 1) -> Run:
    """With the complaints of the checks that evaluate the density again. `fits` shared the target's evaluations."""
    theta = _whole(run.theta, target, fixed).flatten(0, 1)
    rng = np.random.default_rng(seed)
    found = leaning(target, theta, beta, target.evaluations / fits, rng) or unexplored(target, rng)
    run = replace(run, complaints=[*found, *_rescored(target, theta, rng), *run.complaints])
    return with_rounding(run, target, theta, rng)


def _rescored(target: Target, theta: Tensor, rng: np.random.Generator) -> list[str]:
    """Scores some draws, half of them the outermost in a column, both with the run's records and without them."""

    def draws(count: int) -> Tensor:
        outermost = as_numpy(torch.cat([theta.argmin(0), theta.argmax(0)]))
        rows = np.concatenate([rng.permutation(outermost)[: count // 2], rng.integers(len(theta), size=count)])
        return target.z(theta[rows[:count]])

    if target.records_hold(draws):
        return []
    return [
        "The model no longer gives the densities that were recorded from it, so it depends on something besides its "
        "parameters and data, such as a counter or a variable that changed during the fit. Remove that."
    ]


def judged(run: Run, target: Target, method: str, seed: int, ess: float, fixed: Fixed | None = None) -> Posterior:
    """With `fixed`, even if it is empty, the posterior is of the other columns of θ alone."""
    subject = target.subject
    held = fixed or {}
    free = [column for column in range(len(target.names)) if column not in held]
    names = [target.names[column] for column in free]
    draws = run.theta.reshape(-1, len(free))
    checked = _whole(draws[np.linspace(0, len(draws) - 1, _VERIFIED, dtype=int)], target, held)
    messages = run.complaints if run.is_void else complaints(run, names, ess) + subject.verify(checked)
    is_open = subject.shaped | subject.circular
    bounds = np.where(is_open[:, None], [-np.inf, np.inf], subject.bounds)[target.varying[free]]
    notes = [*subject.notes, *target.ledger.notes, *against_bounds(draws, bounds, names)]
    notes += across_cuts(draws, target.is_angle[free], names)

    starts = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in subject.shapes.values())])
    shapes = {name: shape for (name, shape), i in zip(subject.shapes.items(), starts, strict=False) if i not in held}
    labels = {p: label for p, label in subject.labels.items() if label in shapes}
    evidence = (None, None) if held else (run.log_z, run.log_z_err)
    theta = run.theta if held else as_numpy(whole := _whole(run.theta, target, {}))
    reported = Reported({}, {}, {}) if fixed is not None else subject.reported(whole, seed)
    if reported.derived:
        theta = np.concatenate([theta, *(v.reshape(*theta.shape[:2], -1) for v in reported.derived.values())], -1)
        shapes |= {name: values.shape[2:] for name, values in reported.derived.items()}
    return Posterior(
        theta,
        shapes,
        run.diverging,
        method,
        seed,
        target.ledger.total,
        messages,
        *evidence,
        labels,
        notes,
        derived=list(reported.derived),
        predictive=reported.predictive,
        observed=reported.observed,
    )
