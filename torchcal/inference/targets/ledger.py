"""What a target has learnt and spent during a run."""

from dataclasses import dataclass, field

from torch import Tensor

from torchcal.parameters.centring import Centring


@dataclass
class Ledger:
    """A checkpoint keeps a shallow copy, so no field is changed in place."""

    evaluations: int = 0
    overdrawn: bool = False
    notes: list[str] = field(default_factory=list)
    failures: int | Tensor = 0  # evaluations that gave NaN. An accelerator keeps that count itself
    last_failure: Tensor | None = None  # its z, if there was one
    centring: Centring | None = None
    rungs: tuple[tuple[int, int, int], ...] = ()  # for each kind of batch: its rows, what it wants, and its rung
