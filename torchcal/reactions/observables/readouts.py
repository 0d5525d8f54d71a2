"""Many observables from the partial waves of many solves, in a few wide operations.

The waves of all solves lie end to end, as (waves, rows). Each observable comes with the place of its first one.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.reactions.solvers.amplitudes import Angular, Integral, Observable, of_amplitudes, of_balance
from torchcal.reactions.solvers.radial import flux_balance
from torchcal.reactions.solvers.tables import Tables

_TILE_COST = 12  # of fetching an S matrix, in angles
_DEPTH_STEP = 16  # tiles are padded to a multiple of this many waves


class Solved(NamedTuple):
    ratio: Tensor
    matching: Sequence[Tensor]
    scattered: Tensor


class Readout:
    """Calling it gives (rows, size). `columns` says where each observable lies in that."""

    size: int
    columns: list[np.ndarray]

    def __call__(self, solved: Solved) -> Tensor:
        raise NotImplementedError


def readouts(observables: Sequence[Observable], starts: Sequence[int]) -> list[tuple[Readout, list[int]]]:
    """Each with the indices of the observables that it serves."""
    alike = defaultdict(list)
    for i, observable in enumerate(observables):
        alike[_kind(observable)].append(i)
    return [
        (make([observables[i] for i in served], [starts[i] for i in served]), served)
        for (make, _), served in alike.items()
    ]


def _kind(observable: Observable) -> tuple[Callable[..., Readout], Hashable]:
    """The readout that suits it, and what it must have in common with others to share one."""
    if type(observable) is Angular:
        return _Tiles, (observable.quantity == "Ay", observable.amplitudes)
    if type(observable) is Integral:
        return _Sums, observable.quantity == "R_prime"
    return _Each, None


def consecutive(sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


def _places(observable: Observable, start: int, depth: int) -> np.ndarray:
    """Those of its waves, with the last repeated up to `depth`."""
    return start + np.arange(depth).clip(max=len(observable.waves.l) - 1)


def _padded(array: np.ndarray, depth: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((depth - len(array), *array.shape[1:]))])


class _Tiles(Readout):
    """Angular observables of any lengths, cut into tiles of equal width. Those of one depth are a batched product."""

    def __init__(self, observables: Sequence[Angular], starts: Sequence[int]) -> None:
        self.quantity = observables[0].quantity
        amplitudes = observables[0].amplitudes
        sizes = np.array([observable.size for observable in observables])
        width = min(range(4, 132, 4), key=lambda w: np.ceil(sizes / w).sum() * (w + _TILE_COST))
        depths = [_DEPTH_STEP * -(-len(observable.waves.l) // _DEPTH_STEP) for observable in observables]
        places = []
        phases = []
        offsets: list[np.ndarray] = []
        bases = defaultdict(list)
        columns = {}
        for i in np.argsort(depths, kind="stable"):
            size = sizes[i]
            depth = depths[i]
            phase, basis, coulomb = observables[i].tables.arrays
            basis = _padded(basis, depth).reshape(depth, amplitudes, size)
            columns[i] = width * len(offsets) + np.arange(size)
            for first in range(0, size, width):
                angles = np.arange(first, first + width).clip(max=size - 1)
                places.append(_places(observables[i], starts[i], depth))
                phases.append(_padded(phase, depth))
                bases[depth].append(basis[..., angles].reshape(depth, -1))
                offsets.append(coulomb.reshape(2, 1, amplitudes, size)[..., angles])
        self.tables = Tables(np.concatenate(places), np.concatenate(phases)[:, None], offsets, *bases.values())
        self.columns = [columns[i] for i in range(len(observables))]
        self.size = width * len(offsets)

    def __call__(self, solved: Solved) -> Tensor:
        places, phases, coulomb, *bases = self.tables.like(solved.ratio.real)
        # The basis is real, so real and imaginary parts go through it side by side.
        sides = torch.view_as_real(solved.scattered.index_select(0, places) * phases).mT.flatten(1)
        by_depth = sides.split([basis.shape[:2].numel() for basis in bases])
        products = [
            torch.bmm(side.unflatten(0, basis.shape[:2]).mT, basis) for side, basis in zip(by_depth, bases, strict=True)
        ]
        parts = torch.cat(products).view(len(coulomb), 2, solved.ratio.shape[1], *coulomb.shape[3:]) + coulomb
        return of_amplitudes(self.quantity, parts.transpose(0, 1)).transpose(0, 1).flatten(1)


class _Sums(Readout):
    def __init__(self, observables: Sequence[Integral], starts: Sequence[int]) -> None:
        self.quantity = observables[0].quantity
        self.size = len(observables)
        self.columns = consecutive([1] * self.size)
        depth = max(len(observable.waves.l) for observable in observables)
        self.tables = Tables(
            [_places(observable, start, depth) for observable, start in zip(observables, starts, strict=True)],
            [_padded(observable.tables.arrays[0].T, depth).T for observable in observables],
        )

    def __call__(self, solved: Solved) -> Tensor:
        places, weights = self.tables.like(solved.ratio.real)
        ratio, *matching = (
            tensor.index_select(0, places.flatten()).unflatten(0, places.shape).mT
            for tensor in (solved.ratio, *solved.matching)
        )
        return of_balance(self.quantity, flux_balance(ratio, *matching), weights[:, None]).mT


class _Each(Readout):
    """Observables that read their own S matrices."""

    def __init__(self, observables: Sequence[Observable], starts: Sequence[int]) -> None:
        self.pairs = list(zip(observables, starts, strict=True))
        self.size = sum(observable.size for observable in observables)
        self.columns = consecutive([observable.size for observable in observables])

    def __call__(self, solved: Solved) -> Tensor:
        return torch.cat([o.of(solved.scattered.narrow(0, start, len(o.waves.l)).mT) for o, start in self.pairs], 1)
