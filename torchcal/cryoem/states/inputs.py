"""Reads and checks the latent and the targets that a user gives."""

import os
from numbers import Integral
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.cryoem.files.latent import read_named
from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.states.space import Given
from torchcal.errors import InputError
from torchcal.io import PathLike
from torchcal.io.frames import column_names
from torchcal.preimage.latent import as_latent, posterior_mean

FEWEST_IN_A_HALF = 25
MOST_STATES = 200
MOST_COLUMNS = 64
MOST_DIM = 8
_FAR = 1.5  # from the middle of the latent's range, in units of that range

Table: TypeAlias = ArrayLike | PathLike | None


def read_tables(latent: Table, targets: Table, uid: np.ndarray | None) -> tuple[Tensor | None, Tensor | None]:
    """If both have the same column names, the targets' columns follow the latent's order."""
    names, points = _table(latent, "latent", uid)
    target_names, places = _table(targets, "targets")
    if places is not None and names and len(set(names)) == len(names) and sorted(names) == sorted(target_names):
        places = places[:, [target_names.index(name) for name in names]]
    return points, places


def _table(source: Table, name: str, uid: np.ndarray | None = None) -> tuple[list[str], Tensor | None]:
    if source is None:
        return [], None
    names, values = read_named(source, uid) if isinstance(source, str | os.PathLike) else (column_names(source), source)
    return names or [], as_latent(values, name).detach().cpu()


def as_given(particles: Particles, latent: Tensor | None, sd: ArrayLike | None, independent: bool) -> Given | None:
    """The user's latent, checked, with its noise."""
    if latent is None:
        if sd is not None:
            raise InputError("The latent's sd goes with a given latent. Those from the images allow for their noise.")
        if independent:
            raise InputError("Only a given latent can be declared independent of the images.")
        return None
    count, columns = latent.shape
    if count != len(particles):
        raise InputError(f"The latent has {count} rows, and {particles.path} has {len(particles)} particles.")
    if columns > MOST_COLUMNS:
        raise InputError(f"The latent has {columns} columns, and the limit is {MOST_COLUMNS}.")
    if (latent == latent[0]).all():
        raise InputError("The latent has 1 distinct row, too few for states.")
    if sd is None:
        return Given(latent, None)
    posterior_mean(latent, sd)  # which refuses a bad sd
    sd = as_tensor(sd).cpu().to(latent)
    return Given(latent, (sd[:, None] if sd.shape == (count,) else sd).expand_as(latent).contiguous())


def check_sizes(stream: Stream, states: int, columns: int, dim: int | None) -> None:
    """`columns` are the latent's."""
    most_states = min(MOST_STATES, len(stream.particles))
    if (fewest := np.bincount(stream.half).min()) < FEWEST_IN_A_HALF:
        raise InputError(f"States need {FEWEST_IN_A_HALF} particles in each half-set, and one has {fewest}.")
    if not isinstance(states, Integral) or not 1 <= states <= most_states:
        raise InputError(f"The number of states must be from 1 to {most_states}, not {states}.")
    if dim is not None and not 1 <= dim <= min(MOST_DIM, columns):
        raise InputError(f"The latent dimension must be from 1 to {min(MOST_DIM, columns)}, not {dim}.")


def check_targets(targets: Tensor | None, states: int | None, columns: int, latent: Tensor | None) -> None:
    """The `latent` is None if it has yet to be fitted."""
    if targets is not None and targets.shape[1] != columns:
        raise InputError(f"The targets have {targets.shape[1]} column(s), and the latent has {columns}.")
    if latent is None:
        return
    if targets is None:
        if states is not None and (distinct := len(np.unique(latent.numpy(), axis=0))) < states:
            raise InputError(f"The latent has {distinct} distinct row(s), too few for {states} states.")
        return
    low, high = latent.aminmax(dim=0)
    is_far = (targets - (low + high) / 2).abs() > _FAR * (high - low) + 1e-6 * high.abs()
    if is_far.any():
        row = int(is_far.nonzero()[0, 0]) + 1
        raise InputError(f"Row {row} of the targets is far outside the latent. Are their units the same?")
