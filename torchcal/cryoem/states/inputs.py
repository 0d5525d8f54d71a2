"""Reads and checks the latent and the targets that a user gives."""

import os
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.cryoem.files.latent import read_named
from torchcal.cryoem.imaging.stream import Stream
from torchcal.errors import InputError
from torchcal.io import PathLike
from torchcal.io.frames import column_names
from torchcal.preimage.latent import as_latent

FEWEST_IN_A_HALF = 25
MOST_STATES = 200
MOST_COLUMNS = 64
MOST_DIM = 8
_FAR = 1.5  # from the middle of the latent's range, in units of that range

Source: TypeAlias = ArrayLike | PathLike | None


def read_tables(latent: Source, targets: Source, uid: np.ndarray | None) -> tuple[Tensor | None, Tensor | None]:
    """If both have the same column names, the targets' columns follow the latent's order."""
    names, points = _table(latent, "latent", uid)
    target_names, places = _table(targets, "targets")
    if places is not None and names and len(set(names)) == len(names) and sorted(names) == sorted(target_names):
        places = places[:, [target_names.index(name) for name in names]]
    return points, places


def _table(source: Source, name: str, uid: np.ndarray | None = None) -> tuple[list[str], Tensor | None]:
    if source is None:
        return [], None
    names, values = read_named(source, uid) if isinstance(source, str | os.PathLike) else (column_names(source), source)
    return names or [], as_latent(values, name).detach().cpu()


def check_sizes(stream: Stream, targets: Tensor | None, states: int, columns: int, dim: int | None) -> None:
    """`columns` are the latent's."""
    most_states = min(MOST_STATES, len(stream.particles))
    if (fewest := np.bincount(stream.half).min()) < FEWEST_IN_A_HALF:
        raise InputError(f"States need {FEWEST_IN_A_HALF} particles in each half-set, and one has {fewest}.")
    if not 1 <= states <= most_states:
        raise InputError(f"The number of states must be from 1 to {most_states}, not {states}.")
    if dim is not None and not 1 <= dim <= min(MOST_DIM, columns):
        raise InputError(f"The latent dimension must be from 1 to {min(MOST_DIM, columns)}, not {dim}.")
    if targets is not None and targets.shape[1] != columns:
        raise InputError(f"The targets have {targets.shape[1]} column(s), and the latent has {columns}.")


def check_given(stream: Stream, latent: Tensor, targets: Tensor | None, states: int) -> None:
    count, columns = latent.shape
    if count != len(stream.particles):
        raise InputError(
            f"The latent has {count} rows, and {stream.particles.path} has {len(stream.particles)} particles."
        )
    if columns > MOST_COLUMNS:
        raise InputError(f"The latent has {columns} columns, and the limit is {MOST_COLUMNS}.")
    if (distinct := len(latent.unique(dim=0))) < max(2, states if targets is None else 0):
        raise InputError(f"The latent has {distinct} distinct row(s), too few for {states} states.")
    if targets is None:
        return
    low, high = latent.aminmax(dim=0)
    is_far = (targets - (low + high) / 2).abs() > _FAR * (high - low) + 1e-6 * high.abs()
    if is_far.any():
        raise InputError(
            f"Target {int(is_far.nonzero()[0, 0]) + 1} is far outside the latent. Are their units the same?"
        )
