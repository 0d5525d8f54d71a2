"""Tells by its behaviour whether a density is the one that an earlier run, or another rank, evaluated."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchcal.inference.targets.state import State, stacked

_SCATTERED = 192  # of the probable rows, so that a change to 3% of the mass is all but sure to show
_COLUMNS_WITH_EXTREMES = 32
_IMPOSSIBLE = 16
_PROBABLE_WITHIN = 12  # of the best log density, plus one for each dimension
_MOST_UNSORTED = 2**20  # numbers
_LEAST_TOLERANCE = 1e-6  # of a log density, since an ill-conditioned one depends on its place in the batch


class Witnesses:
    """A selection of all the rows that a run has evaluated, among which are its draws.

    It has probable ones from all over the run, the outermost of those on each flank, and some where the density was
    zero or unknown. They cost no evaluation until they are checked.
    """

    def __init__(self, stored: list[Tensor] | None = None) -> None:
        self.states = [] if stored is None else [State(*stored, stored[0][:, :0])]  # type: ignore[call-arg]
        self.lots = None if stored is None else torch.zeros_like(stored[1], device="cpu")  # the lowest are kept
        self.unsorted = 0
        self.generator = torch.Generator().manual_seed(0)

    def add(self, state: State) -> None:
        self.states.append(state._replace(gradient=state.z.new_zeros(len(state.z), 0)))
        self.unsorted += state.z.numel()
        if self.unsorted > _MOST_UNSORTED:
            self.selected()

    def selected(self) -> list[Tensor]:
        """Their z, log prior and log likelihood."""
        state = stacked(self.states)
        lots = torch.rand(len(state.z), generator=self.generator)
        if self.lots is not None:
            lots[: len(self.lots)] = self.lots
        state = state.take(lots.argsort())
        density = state.log_density()
        is_probable = density.isfinite() & (density >= density.max() - _PROBABLE_WITHIN - state.z.shape[1])
        probable = is_probable.nonzero()[:, 0]
        chosen = [probable[:_SCATTERED], density.isinf().nonzero()[:_IMPOSSIBLE, 0]]
        if len(probable):
            z = state.z[probable, :: -(-state.z.shape[1] // _COLUMNS_WITH_EXTREMES)]
            chosen += [probable[z.argmin(0)], probable[z.argmax(0)]]
        rows = torch.cat(chosen).unique()
        self.states = [state.take(rows)]
        self.lots = lots.sort().values[rows.cpu()]
        self.unsorted = 0
        return list(self.states[0][:3])


def reproduces(evaluate: Callable[[Tensor], State], witnesses: list[Tensor]) -> bool:
    """Whether `evaluate` gives these rows the same densities."""
    z, *expected = witnesses
    found = evaluate(z).cleaned()
    tolerance = torch.finfo(z.dtype).eps ** 0.55
    is_possible = (expected[0] + expected[1]).isfinite()
    return torch.equal(found.log_density().isfinite(), is_possible) and all(
        torch.allclose(now[is_possible], then[is_possible], tolerance, max(tolerance, _LEAST_TOLERANCE))
        for now, then in zip(found[1:3], expected, strict=True)
    )
