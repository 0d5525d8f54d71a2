"""Judges the chains so far: by how much they fall short, and whether the two populations of each fit agree."""

from typing import NamedTuple

import numpy as np
import torch

from torchcal.arrays import as_numpy
from torchcal.inference.agreement import (
    disagreement,
    discrepancy,
    has_distant_mode,
    has_stray_draw,
    unwrapped,
    width_shortfall,
)
from torchcal.inference.convergence import LOG_Z_ERROR, Mixing, Run
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.tempered.phases import Sampling
from torchcal.inference.tempered.schedule import Schedule

_SHORTFALL_IF_APART = 2.0  # longer chains may yet bring two populations together


class Review(NamedTuple):
    """The three numbers are those of the worst fit."""

    runs: tuple[Run, ...]  # what each fit would report if it stopped now
    shortfall: float  # the factor by which the chains must grow; at most 1 once they meet every target
    slowness: float  # the same but for small distant modes, which are rare however well the chains mix
    discrepancy: float  # between the two populations, where 1 is gross
    log_z_gap: np.ndarray  # between the two populations of each fit
    has_small_mode: bool  # a distant one, in any fit
    lacks_outskirts: bool  # in every fit, which longer chains would not mend
    knows_log_z: bool  # in every fit


def reviewed(phase: Sampling, fits: FitBatch, ess: float, schedule: Schedule) -> Review:
    """`fits` has each fit twice in a row, once for each population."""
    chains = phase.chains
    z = torch.cat(chains.z, 2)
    populations, count, length, _ = z.shape
    shape = (populations // 2, 2 * count, length)
    draws = as_numpy(fits.theta(z.flatten(1, 2))).reshape(*shape, -1)
    diverged = as_numpy(torch.cat(chains.diverged, 2)).reshape(shape)
    names = fits.names
    is_angle = fits.first.is_angle[np.isin(fits.first.names, names)]

    log_z, own_errors = (as_numpy(values).reshape(-1, 2) for values in chains.evidence())
    log_z_gap = np.ptp(log_z, axis=1)
    # Two populations alone would give too noisy an error, so the spread within them is its floor.
    spread = np.maximum(log_z_gap, np.hypot(*own_errors.T))
    if phase.history.log_z_gap is not None:  # they agree now only because they have learnt from each other
        spread = np.maximum(spread, phase.history.log_z_gap)
    error = np.nan_to_num(spread / 2, nan=np.inf, posinf=np.inf)

    unconstrained = as_numpy(z).reshape(*shape, -1)  # where a scale's tail is short
    shortfall_for_strays = schedule.length_after_stray * phase.ideal_length / length

    unreached = _unreached(phase, schedule.tolerated_mass / ess**0.5)

    runs = []
    shortfalls = []
    slownesses = []
    discrepancies = []
    has_small_mode = False
    for fit, theta in enumerate(draws):
        apart, column = discrepancy(theta, log_z[fit], own_errors[fit])
        straightened = unwrapped(theta, is_angle)
        widths = width_shortfall(straightened, ess)
        is_distant = has_distant_mode(straightened)
        crosses_cut = is_angle.any() and has_distant_mode(theta[..., is_angle]).any()  # which is a mode to the mixture
        has_small_mode |= bool(is_distant.any() or crosses_cut)
        mixing = Mixing.of(theta)
        factor = max(mixing.shortfall(ess), (error[fit] / LOG_Z_ERROR) ** 2, widths[~is_distant].max(initial=0))
        complaints = []
        if apart > schedule.reported_discrepancy:
            complaints.append(disagreement(names[column], theta[..., column], log_z[fit]))
            factor = max(factor, _SHORTFALL_IF_APART)
        if (unsettled := widths * is_distant).max() > schedule.reported_mode_shortfall:
            complaints.append(
                f"A small distant mode sets the width of {names[unsettled.argmax()]}, and was visited too rarely to "
                "know its share. Raise ess= or max_evaluations=, or fit each mode within bounds and compare log Z."
            )
        elif widths.max() > schedule.reported_width_shortfall:
            complaints.append(
                f"The tails of {names[widths.argmax()]} were visited too rarely to know its width. "
                "If it is the spread of a hierarchy, declare that with given=, or as a covariance term. "
                "Otherwise allow more evaluations."
            )
        mass = 0.0
        if fit in unreached:
            mass, column = unreached[fit]
            complaints.append(_beyond_reach(names[column], mass))
        if (beta := phase.round.beta_reached[fit]) < 1:
            complaints.append(f"Tempering was cut short at β = {beta:.2g}. Allow more evaluations.")
        evidence = (float(log_z[fit].mean()), float(error[fit]))
        runs.append(Run(theta, diverged[fit], *evidence, complaints, mixing, unreached=mass))
        slownesses.append(factor)
        shortfalls.append(max(factor, widths.max(), shortfall_for_strays * has_stray_draw(unconstrained[fit])))
        discrepancies.append(apart)
    return Review(
        tuple(runs),
        max(shortfalls),
        max(slownesses),
        max(discrepancies),
        log_z_gap,
        has_small_mode,
        lacks_outskirts=len(unreached) == len(runs),
        knows_log_z=bool((error <= LOG_Z_ERROR).all()),
    )


def _unreached(phase: Sampling, tolerated: float) -> dict[int, tuple[float, int]]:
    """The mass in the outskirts, and its column, for each fit where that is too much.

    Draws there do not excuse it: they are those of a chain that is stuck, and the mass is only a lower bound.
    """
    if (outskirts := phase.outskirts) is None:
        return {}
    found = zip(outskirts.mass.tolist(), outskirts.column.tolist(), strict=True)
    return {fit: (mass, column) for fit, (mass, column) in enumerate(found) if mass > tolerated}


def _beyond_reach(name: str, mass: float) -> str:
    return (
        f"The tails of {name} go on beyond the chains' reach, with {mass / (1 + mass):.2%} of the mass or more. "
        "The usual cause is a thin curved ridge or a funnel. Reparametrise it, or allow more evaluations."
    )
