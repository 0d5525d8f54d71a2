"""What was learnt from the images, saved so that other maps need no new fit."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.stream import SAME_LENGTH, Stream
from torchcal.cryoem.states.space import Space
from torchcal.errors import InputError
from torchcal.io import PathLike, Record, SavedFields, user_path

_SAME = 1e-3  # between fingerprints: about 0.05° of pose, or 10 Å of defocus


@dataclass(eq=False, repr=False)
class StateModel(SavedFields):
    """The fit behind some `States`. Give it, or its file, to `preimage` or `trajectory` with the same particles.

    They may be in another order, or extracted again at another pixel size, since they are known by pose and defocus.

    Args:
        space: The latent with its uncertainty, its components, and each particle's contrast and junk score.
        targets: (states, columns): the states' places in the latent.
        windows: (shells,): the states' median window in each shell, as a number among the candidates.
        fingerprints: (particles, 7): each particle's pose and defocus.
        length: The side of the images' box, in Å.
        sym, resolution: As `preimage` was given them.
    """

    KIND: ClassVar[str] = "cryoem.StateModel"

    space: Space
    targets: Tensor
    windows: Tensor
    fingerprints: Tensor
    length: float
    sym: str
    resolution: float | None

    def __repr__(self) -> str:
        return f"StateModel({len(self.fingerprints)} particles, {self.space.axes.shape[1]} component(s))"

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return super().from_record(_with_tensors(record))


def as_model(model: StateModel | PathLike) -> StateModel:
    if isinstance(model, StateModel):
        return model
    if user_path(model).is_dir():
        raise InputError(f"{model} is a folder. Name the model.nc that the states were saved with.")
    return StateModel.load(model)


def fingerprints(particles: Particles) -> Tensor:
    pose = particles.rotation[:, :2].reshape(-1, 6)
    return torch.tensor(np.column_stack([pose, particles.column("rlnDefocusU", 0) / 1e4]), dtype=torch.float32)


def in_order_of(model: StateModel, particles: Particles) -> Particles:
    expected = model.fingerprints.numpy()
    found = fingerprints(particles).numpy()
    if len(found) != len(expected):
        raise InputError(f"The model is of {len(expected)} particles, and {particles.path} has {len(found)}.")
    if np.linalg.norm(found - expected, axis=1).max() < _SAME:
        return particles
    distances, rows = KDTree(found).query(expected, distance_upper_bound=_SAME)
    if unmatched := len(expected) - len(np.unique(rows[np.isfinite(distances)])):
        raise InputError(
            f"{unmatched} of the model's particles are not in {particles.path} with the same pose and defocus. "
            "Other particles, or another refinement of them, need a new fit."
        )
    return particles[rows]


def check_length(model: StateModel, stream: Stream) -> None:
    """The model's bands are numbered by shell, which is a frequency only for a given length."""
    if abs(stream.length / model.length - 1) > SAME_LENGTH:
        raise InputError(f"The model's images span {model.length:.1f} Å, and these {stream.length:.1f} Å.")


def _with_tensors(record: Record) -> Record:
    arrays = {key: torch.tensor(value) for key, value in record.items() if isinstance(value, np.ndarray)}
    parts = {key: _with_tensors(value) for key, value in record.items() if isinstance(value, dict)}
    return record | arrays | parts
