"""Chooses the algebra for Σ = diagonal + Σ modes u uᵀ + Σ matrices, from the points that each piece touches.

Points joined by matrices form dense blocks. Modes are then applied in up to three levels, the small ones
first, so that one mode across many data sets costs one more rank and does not join their own modes.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy, hold
from torchcal.linalg.covariance import Blocks, Covariance, Diagonal, LowRank, RankOne, Stage
from torchcal.linalg.indexing import Partition, Scatter, joined
from torchcal.memory import require_entries

_LEVELS = 3
_COPIES_OF_A_BLOCK = 10  # the matrix, its indices, its factor and their gradients


def require_memory(points: int) -> None:
    require_entries(
        _COPIES_OF_A_BLOCK * points**2,
        f"A dense covariance block of {points} points",
        "Put the term on fewer points with on=, or express it as modes.",
    )


class Structure(nn.Module):
    """A piece's support lists the point that each of its entries belongs to, or −1 for a masked point.

    The values come flat, piece after piece: `modes` as (rows, entries), `matrices` as (rows, entries²).
    Modes connected to a `weak` point, one that is singular without them, are added into a dense block.
    """

    is_dense: Tensor
    left: Tensor
    right: Tensor
    levels: Modules[Partition]
    ranks: list[int]

    def __init__(
        self,
        size: int,
        modes: Sequence[np.ndarray],
        matrices: Sequence[np.ndarray],
        weak: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        folded = np.zeros(len(modes), dtype=bool)
        if weak is not None:
            labels = _components(size, [*modes, *matrices])
            folded = np.array([np.isin(labels[s[s >= 0]], labels[weak]).any() for s in modes], dtype=bool)
        self.folds_modes = bool(folded.any())
        dense = [*matrices, *(s for s, fold in zip(modes, folded, strict=True) if fold)]
        self._plan_blocks(dense)
        entries = np.split(np.arange(sum(map(len, modes))), np.cumsum([len(s) for s in modes])[:-1])
        pairs = [np.meshgrid(entries[i], entries[i], indexing="ij") for i in np.flatnonzero(folded)]
        hold(self, left=joined([a.ravel() for a, _ in pairs]), right=joined([b.ravel() for _, b in pairs]))
        self._plan_levels([np.full(len(s), -1) if fold else s for s, fold in zip(modes, folded, strict=True)], dense)

    def _plan_blocks(self, supports: list[np.ndarray]) -> None:
        groups = _groups(_components(self.size, supports), supports)
        require_memory(max(map(len, groups), default=0))
        self.blocks = Partition(groups, self.size) if groups else None
        hold(self, is_dense=np.isin(np.arange(self.size), joined(groups)))
        row_start = np.zeros(self.size + 1, dtype=np.int64)
        column = np.zeros(self.size + 1, dtype=np.int64)
        total = 0
        for bucket in self.blocks.buckets if self.blocks else []:
            width = bucket.shape[1]
            row_start[bucket] = total + width * np.arange(bucket.size).reshape(bucket.shape)
            column[bucket] = np.arange(width)
            total += bucket.size * width
        places = [
            np.where((s >= 0)[:, None] & (s >= 0), row_start[s][:, None] + column[s], -1).ravel() for s in supports
        ]
        self.into_blocks = Scatter(joined(places), total)
        self.block_entries = total

    def _plan_levels(self, modes: list[np.ndarray], dense: list[np.ndarray]) -> None:
        level_of = _levels(self.size, modes)
        column = np.zeros(len(modes), dtype=np.int64)
        self.levels = Modules()
        self.ranks = []
        earlier = dense
        for level in np.unique(level_of[level_of >= 0]):
            members = np.flatnonzero(level_of == level)
            supports = [modes[i] for i in members]
            # Undoing the earlier stages spreads a mode over all the points that those connect.
            earlier = [*earlier, *supports]
            labels = _components(self.size, earlier)
            rank: dict[int, int] = defaultdict(int)
            for i in members:
                label = labels[modes[i].max()]
                column[i] = sum(self.ranks) + rank[label]
                rank[label] += 1
            self.levels.append(Partition(_groups(labels, supports), self.size))
            self.ranks.append(max(rank.values()))
        places = [np.where(s >= 0, k * self.size + s, -1) for s, k in zip(modes, column, strict=True)]
        self.into_columns = Scatter(joined(places), sum(self.ranks) * self.size)

    def base(self, variance: Tensor, modes: Tensor, matrices: Tensor) -> Covariance:
        """The factored diagonal and dense parts."""
        if self.blocks is None:
            return Covariance([Diagonal(variance)], self.size)
        if self.folds_modes:
            outer = modes[:, self.left] * modes[:, self.right]
            rows = max(len(outer), len(matrices))
            matrices = torch.cat([matrices.expand(rows, -1), outer.expand(rows, -1)], 1)
        flat = self.into_blocks(matrices)
        parts = (
            flat.split([b.size * b.shape[1] for b in self.blocks.buckets], 1)
            if len(self.blocks.buckets) > 1
            else [flat]
        )
        blocks = [
            part.reshape(len(part), *diagonal.shape[1:], -1) + diagonal.diag_embed()
            for part, diagonal in zip(parts, self.blocks.split(variance, padding=1.0), strict=True)
        ]
        stages: list[Stage] = [Blocks(self.blocks, blocks)]
        if not self.blocks.covers_all:
            stages.append(Diagonal(variance.masked_fill(self.is_dense, 1.0)))
        return Covariance(stages, self.size)

    def with_modes(self, base: Covariance, modes: Tensor) -> Covariance:
        if not self.ranks:
            return base
        columns = base.whiten(self.into_columns(modes).unflatten(1, (-1, self.size)))
        stages = list(base.stages)
        for partition, rank in zip(self.levels, self.ranks, strict=True):
            is_last = columns.shape[1] == rank
            stages.append((RankOne if rank == 1 else LowRank)(partition, columns if is_last else columns[:, :rank]))
            if not is_last:
                columns = stages[-1](columns[:, rank:], undo=True)
        return Covariance(stages, self.size)

    def singular_points(self, base: Covariance) -> np.ndarray:
        """The points at which every row of `base` is singular, to within rounding."""
        singular = np.zeros(self.size + 1, dtype=bool)
        for stage in base.stages:
            if isinstance(stage, Diagonal):
                singular[:-1] |= as_numpy(stage.inverse_sd.isinf().all(0)[0])
            elif isinstance(stage, Blocks):
                for bucket, factor, logdet in zip(stage.partition.buckets, stage.factors, stage.logdets, strict=True):
                    unexplained = factor.diagonal(dim1=-2, dim2=-1).square() / factor.square().sum(-1)
                    rounding = 4 * bucket.shape[1] * torch.finfo(factor.dtype).eps
                    singular[bucket[as_numpy((logdet.isnan() | (unexplained < rounding).any(-1)).all(0))]] = True
        return np.flatnonzero(singular[:-1])

    @property
    def entries_per_row(self) -> int:
        return self.size * (1 + sum(self.ranks))

    def describe(self) -> str:
        parts = [] if self.blocks and self.blocks.covers_all else ["diagonal"]
        if self.blocks:
            count = sum(map(len, self.blocks.buckets))
            width = max(b.shape[1] for b in self.blocks.buckets)
            parts.append(f"{count} dense block(s) of up to {width} points")
        for partition, rank in zip(self.levels, self.ranks, strict=True):
            parts.append(f"rank {rank} in {sum(map(len, partition.buckets))} group(s)")
        return " + ".join(parts)


def _components(size: int, supports: Sequence[np.ndarray]) -> np.ndarray:
    """A label for each point, shared by the points that the supports connect."""
    active = [s[s >= 0] for s in supports]
    first = joined([s[:-1] for s in active])
    second = joined([s[1:] for s in active])
    links = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(size, size))
    return connected_components(links, directed=False)[1]


def _groups(labels: np.ndarray, supports: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The points of each component that a support touches."""
    touched = joined(supports)
    points = np.flatnonzero(np.isin(labels, labels[touched[touched >= 0]]))
    points = points[np.argsort(labels[points], kind="stable")]
    return np.split(points, np.flatnonzero(np.diff(labels[points])) + 1) if len(points) else []


def _levels(size: int, modes: Sequence[np.ndarray]) -> np.ndarray:
    """Each mode's level: one above that of the smaller modes it meets, or −1 if it is wholly masked."""
    same_points = defaultdict(list)
    for i, support in enumerate(modes):
        same_points[np.sort(support[support >= 0]).tobytes()].append(i)
    levels = np.full(len(modes), -1)
    depth = np.zeros(size, dtype=np.int64)
    for key in sorted(filter(None, same_points), key=len):
        points = np.frombuffer(key, dtype=np.int64)
        levels[same_points[key]] = level = min(depth[points].max(), _LEVELS - 1)
        depth[points] = level + 1
    return levels
