"""Judges the chains so far: by how much they fall short, and whether the two populations of each fit agree."""

from typing import NamedTuple

import numpy as np
import torch

from torchcal.arrays import as_numpy
from torchcal.inference.convergence import LOG_Z_ERROR, Run, shortfall
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.tempered.agreement import disagreement, discrepancy, width_shortfall
from torchcal.inference.tempered.phases import Sampling
from torchcal.inference.tempered.schedule import Schedule

_SHORTFALL_IF_APART = 2.0  # longer chains may yet bring two populations together


class Review(NamedTuple):
    """The two numbers are those of the worst fit."""

    runs: tuple[Run, ...]  # what each fit would report if it stopped now
    shortfall: float  # the factor by which the chains must grow; at most 1 once they meet every target
    discrepancy: float  # between the two populations, where 1 is gross
    log_z_gap: np.ndarray  # between the two populations of each fit


def reviewed(phase: Sampling, fits: FitBatch, ess: float, schedule: Schedule) -> Review:
    """`fits` has each fit twice in a row, once for each population."""
    chains = phase.chains
    z = torch.cat(chains.z, 2)
    populations, count, length, _ = z.shape
    shape = (populations // 2, 2 * count, length)
    draws = as_numpy(fits.theta(z.flatten(1, 2))).reshape(*shape, -1)
    diverged = as_numpy(torch.cat(chains.diverged, 2)).reshape(shape)
    names = fits.names

    log_z, own_errors = (as_numpy(values).reshape(-1, 2) for values in chains.evidence())
    log_z_gap = np.ptp(log_z, axis=1)
    # Two populations alone would give too noisy an error, so the spread within them is its floor.
    spread = np.maximum(log_z_gap, np.hypot(*own_errors.T))
    if phase.history.log_z_gap is not None:  # they agree now only because they have learnt from each other
        spread = np.maximum(spread, phase.history.log_z_gap)
    error = np.nan_to_num(spread / 2, nan=np.inf, posinf=np.inf)

    runs = []
    shortfalls = []
    discrepancies = []
    for fit, theta in enumerate(draws):
        apart, column = discrepancy(theta, log_z[fit], own_errors[fit])
        widths = width_shortfall(theta, ess)
        factor = max(shortfall(theta, ess), (error[fit] / LOG_Z_ERROR) ** 2, widths.max())
        complaints = []
        if apart > schedule.reported_discrepancy:
            complaints.append(disagreement(names[column], theta[..., column], log_z[fit]))
            factor = max(factor, _SHORTFALL_IF_APART)
        if widths.max() > schedule.reported_width_shortfall:
            complaints.append(
                f"The tails of {names[widths.argmax()]} were visited too rarely to know its width. "
                "If it is the spread of a hierarchy, write that in non-centred form, or as a covariance term. "
                "Otherwise allow more evaluations."
            )
        if (beta := phase.round.beta_reached[fit]) < 1:
            complaints.append(f"Tempering was cut short at β = {beta:.2g}. Allow more evaluations.")
        runs.append(Run(theta, diverged[fit], float(log_z[fit].mean()), float(error[fit]), complaints))
        shortfalls.append(factor)
        discrepancies.append(apart)
    return Review(tuple(runs), max(shortfalls), max(discrepancies), log_z_gap)
