"""What `sample` hands to each method."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from torchcal.inference.checkpoint import Checkpoint


class Request(NamedTuple):
    ess: float
    chains: int | None
    seed: int
    exhausted: Callable[[], bool]  # whether the budget of evaluations, or the time, is spent
    bar: tqdm
    checkpoint: Checkpoint
    can_hand_over: bool = False  # whether another method will go on from draws that lack part of the posterior
    known: Tensor | None = None  # rows of z that another method found, whose modes must not be lost
