"""Fixed rearrangements of the last dimension, which cost nothing when the order is already right."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcal.arrays import hold

# Groups share a bucket if their sizes, each plus the slack, are within this ratio. That bounds the cost of padding.
_BUCKET_RATIO = 1.4
_BUCKET_SLACK = 4


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype=np.int64), *arrays])


class Select(nn.Module):
    """values[..., index], where the values are `size` long."""

    index: Tensor | None

    def __init__(self, index: np.ndarray, size: int) -> None:
        super().__init__()
        self.start = int(index[0]) if len(index) else 0
        self.count = len(index)
        self.size = size
        is_run = np.array_equal(index, np.arange(self.start, self.start + self.count))
        hold(self, index=None if is_run else index)

    def forward(self, values: Tensor) -> Tensor:
        if self.index is not None:
            return values.index_select(-1, self.index)
        return values if self.count == self.size else values.narrow(-1, self.start, self.count)


class Scatter(nn.Module):
    """Adds value i into place target[i] of a vector `size` long. A negative target drops the value."""

    target: Tensor | None

    def __init__(self, target: np.ndarray, size: int) -> None:
        super().__init__()
        self.kept = Select(np.flatnonzero(target >= 0), len(target))
        target = target[target >= 0]
        self.size = size
        self.layers = len(target) // max(size, 1)
        is_tiled = self.layers > 0 and np.array_equal(target, np.tile(np.arange(size), self.layers))
        hold(self, target=None if is_tiled else target)

    def forward(self, values: Tensor) -> Tensor:
        values = self.kept(values)
        if self.target is not None:
            return values.new_zeros(len(values), self.size).index_add(1, self.target, values)
        return values if self.layers == 1 else values.unflatten(1, (self.layers, self.size)).sum(1)


class Partition(nn.Module):
    """Disjoint groups of points. Those of similar size form a bucket, padded to one shape (groups, width)."""

    def __init__(self, groups: Sequence[np.ndarray], size: int) -> None:
        super().__init__()
        self.size = size
        similar = defaultdict(list)
        for group in groups:
            similar[int(np.log(len(group) + _BUCKET_SLACK) / np.log(_BUCKET_RATIO))].append(group)
        self.buckets = []
        for members in similar.values():
            bucket = np.full((len(members), max(map(len, members))), size)  # `size` is the padding point
            for row, group in zip(bucket, members, strict=True):
                row[: len(group)] = group
            self.buckets.append(bucket)
        order = joined([bucket.ravel() for bucket in self.buckets])
        self.padded = bool((order == size).any())
        self.covers_all = sum(map(len, groups)) == size
        self.gather = Select(order, size + self.padded)
        source = len(order) + np.arange(size + 1)  # an ungrouped point keeps its value, appended after the buckets
        source[order] = np.arange(len(order))
        self.restore = Select(source[:size], len(order) + (0 if self.covers_all else size))

    def split(self, values: Tensor, padding: float = 0.0) -> list[Tensor]:
        values = self.gather(pad(values, (0, 1), value=padding) if self.padded else values)
        parts = values.split([bucket.size for bucket in self.buckets], -1) if len(self.buckets) > 1 else [values]
        return [part.unflatten(-1, bucket.shape) for part, bucket in zip(parts, self.buckets, strict=True)]

    def merge(self, parts: Sequence[Tensor], others: Tensor) -> Tensor:
        """Undoes `split`, taking the points in no group from `others`."""
        flat = [part.flatten(-2) for part in parts]
        if not self.covers_all:
            flat.append(others.expand(*flat[0].shape[:-1], -1))
        return self.restore(torch.cat(flat, -1) if len(flat) > 1 else flat[0])
