"""What a target has learnt and spent during a run."""

from dataclasses import dataclass, field, replace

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
    calls: int = 0  # of the density, with any number of rows
    abandoned: int = 0  # evaluations by samplers that were given up before this run began, and that it does not count

    @property
    def total(self) -> int:
        """The evaluations of the whole fit."""
        return self.abandoned + self.evaluations

    def without_tensors(self) -> "Ledger":
        """For another process, where a tensor would arrive on this one's GPU."""
        return replace(self, failures=int(self.failures), last_failure=None, centring=None)
