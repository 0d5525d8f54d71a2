"""The map from z to θ of a problem that has structured priors. Each is placed after those that it is given."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Modules, hold
from torchcal.linalg import Select
from torchcal.linalg.indexing import joined
from torchcal.parameters.bijection import Bijection, Extent
from torchcal.parameters.centring import Centring, Frames
from torchcal.parameters.structured import Structured


class Level(NamedTuple):
    block: Structured
    columns: np.ndarray  # of θ
    given: np.ndarray


class Hierarchy(nn.Module):
    """In the place of a `Bijection`. z has the columns under plain priors first, then those of each level in turn."""

    lower: Tensor
    upper: Tensor

    def __init__(self, extent: Extent, levels: Sequence[Level]) -> None:
        super().__init__()
        count = len(extent.lower)
        self.plain_columns = np.setdiff1d(np.arange(count), joined([level.columns for level in levels]))
        self.plain = Bijection(Extent(*(part[self.plain_columns] for part in extent)))
        self.blocks: Modules[Structured] = Modules(level.block for level in levels)
        self.sizes = [len(self.plain_columns), *(block.placement.size for block in self.blocks)]
        self.ndim = sum(self.sizes)
        order = joined([self.plain_columns, *(level.columns for level in levels)])
        place = np.argsort(order)
        self.in_order = Select(order, count)
        self.restore = Select(place, count)
        self.widths = [len(self.plain_columns), *(len(level.columns) for level in levels)]
        known = np.cumsum(self.widths)
        self.given = nn.ModuleList(Select(place[level.given], int(known[i])) for i, level in enumerate(levels))
        flags = [False, *(block.placement.is_centrable for block in self.blocks)]
        self.centrable = np.repeat(flags, self.sizes)
        # For each column of z, one of θ that it moves.
        self.moved = joined([self.plain_columns, *(np.resize(v.columns, v.block.placement.size) for v in levels)])
        self.has_bounded_levels = any(np.isfinite([v.block.lower, v.block.upper]).any() for v in levels)
        hold(self, lower=extent.lower, upper=extent.upper)

    def forward(self, z: Tensor, centring: Centring | None = None) -> tuple[Tensor, Tensor]:
        """θ and log |det ∂θ/∂z|. By default hierarchies are non-centred."""
        plain, *parts = z.reshape(-1, self.ndim).split(self.sizes, 1)
        _, *centrings = zip(*(part.split(self.sizes) for part in centring or Centring.none(self.ndim, z)), strict=True)
        known, log_jacobian = self.plain(plain)
        for block, given, part, own in zip(self.blocks, self.given, parts, centrings, strict=True):
            values, more = block.place(part, given(known), Centring(*own))
            known = torch.cat([known, values], 1)
            log_jacobian = log_jacobian + more
        theta = self.restore(known)
        if self.has_bounded_levels:  # rounding can overstep by an ulp
            theta = theta.clamp(self.lower, self.upper)
        return theta.reshape(*z.shape[:-1], len(self.lower)), log_jacobian.reshape(z.shape[:-1])

    def frames(self, theta: Tensor) -> Frames:
        ordered = self.in_order(theta)
        plain, *parts = ordered.split(self.widths, 1)
        z = self.plain.inverse(plain)
        frames = [torch.stack([z, torch.zeros_like(z), torch.ones_like(z)], 1)]
        for block, given, part in zip(self.blocks, self.given, parts, strict=True):
            frames.append(block.frames(part, given(ordered[:, : given.size])))
        return Frames(*torch.cat(frames, 2).unbind(1))

    def inverse(self, theta: Tensor) -> Tensor:
        frames = self.frames(theta.reshape(-1, theta.shape[-1]))
        return Centring.none(self.ndim, theta).standardised(frames).reshape(*theta.shape[:-1], self.ndim)
