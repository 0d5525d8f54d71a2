"""The prior of a whole problem."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy
from torchcal.errors import InputError
from torchcal.linalg import Select
from torchcal.modes import default_dtype
from torchcal.parameters.bijection import DRAWS_FOR_EXTENT, HIGH, LOW, Bijection, Extent
from torchcal.parameters.families import Marginals
from torchcal.parameters.hierarchy import Hierarchy, Level
from torchcal.parameters.joint import CustomPrior, Joint, PriorLike, prior_block
from torchcal.parameters.layout import Layout
from torchcal.parameters.parameter import Parameter, ancestors_first
from torchcal.parameters.screening import refuse_coarse_arguments, refuse_held_values
from torchcal.parameters.structured import Structured

_EDGE = 2.0**-53  # keeps a point off the faces of the unit cube, where quantiles are infinite

JointPriors = Sequence[tuple[Parameter | Iterable[Parameter], PriorLike]]


class Prior(nn.Module):
    """Covers each column of a layout exactly once, with one call for each family and each joint prior.

    The `blocks` depend on nothing else. The `levels` are the structured priors, each after those that it is given.
    """

    def __init__(self, layout: Layout, joint: Sequence[tuple[list[Parameter], PriorLike]] = ()) -> None:
        super().__init__()
        self.ndim = len(layout.names)
        families: dict[str, list[tuple[Marginals, np.ndarray]]] = defaultdict(list)
        blocks: list[tuple[Marginals | Joint, np.ndarray]] = []
        for block, params in _coverage(layout, joint):
            if isinstance(block, Marginals):
                families[block.name].append((block, layout.columns(params)))
            else:
                blocks.append((block, layout.columns(params)))
        for members in families.values():
            blocks.append((Marginals.stack([m for m, _ in members]), np.concatenate([c for _, c in members])))
        self.blocks: Modules[Marginals | Joint] = Modules(block for block, _ in blocks)
        self.columns = [columns for _, columns in blocks]
        self.selects = nn.ModuleList(Select(columns, self.ndim) for columns in self.columns)
        self.can_draw = all(block.can_draw for block in self.blocks)

        structured = [p for p in ancestors_first(layout.params) if isinstance(p.block, Structured)]
        self.levels = [Level(cast(Structured, p.block), layout.columns(p), layout.columns(p.given)) for p in structured]
        self.own = nn.ModuleList(Select(level.columns, self.ndim) for level in self.levels)
        self.given = nn.ModuleList(Select(level.given, self.ndim) for level in self.levels)
        extent = self._assembled([np.stack(block.extent()) for block in self.blocks], len(Extent._fields))
        for p, level in zip(structured, self.levels, strict=True):
            extent[:, level.columns] = np.stack(p.extent)
        self.extent = Extent(*extent)
        self.bijection = Hierarchy(self.extent, self.levels) if self.levels else Bijection(self.extent)
        if isinstance(self.bijection, Hierarchy):
            self.extent = self._marginal_extent(self.bijection)

    @property
    def loop_advice(self) -> list[str]:
        """For each prior that runs one row at a time."""
        return [line for part in self.modules() if isinstance(part, CustomPrior | Structured) for line in part.advice]

    def _marginal_extent(self, hierarchy: Hierarchy) -> Extent:
        """A structured parameter's own is at one value of those that it is given."""
        low = self.extent.low.copy()
        high = self.extent.high.copy()
        median = as_numpy(hierarchy(torch.zeros(hierarchy.ndim, dtype=torch.float64))[0])
        if self.can_draw:
            columns = np.concatenate([level.columns for level in self.levels])
            draws = self.draw(DRAWS_FOR_EXTENT, np.random.default_rng(0))[:, columns]
            low[columns], high[columns] = np.nanquantile(draws, [LOW, HIGH], axis=0)
        return self.extent._replace(low=low, median=median, high=high)

    def _assembled(self, parts: list[np.ndarray], rows: int) -> np.ndarray:
        """The columns of the levels are left to be filled."""
        whole = np.empty((rows, self.ndim))
        for part, columns in zip(parts, self.columns, strict=True):
            whole[:, columns] = part
        return whole

    def forward(self, theta: Tensor) -> Tensor:
        """The log density of rows that lie within the bounds."""
        with default_dtype(theta.dtype):
            parts = [block(select(theta)) for block, select in zip(self.blocks, self.selects, strict=True)]
        for level, own, given in zip(self.levels, self.own, self.given, strict=True):
            parts.append(level.block(own(theta), given(theta)))
        return sum(parts[1:], parts[0]) if parts else theta.new_zeros(len(theta))

    def contains(self, theta: Tensor) -> Tensor:
        inside = ((theta >= self.bijection.lower) & (theta <= self.bijection.upper) & torch.isfinite(theta)).all(-1)
        for level, own in zip(self.levels, self.own, strict=True):
            inside = inside & level.block.contains(own(theta))
        return inside

    def quantile(self, u: np.ndarray) -> np.ndarray:
        u = np.clip(u, _EDGE, 1 - _EDGE)
        theta = self._assembled([b.quantile(u[:, c]) for b, c in zip(self.blocks, self.columns, strict=True)], len(u))
        for block, columns, given in self.levels:
            theta[:, columns] = block.quantile(u[:, columns], theta[:, given])
        return theta

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self._with_levels_drawn(self._assembled([block.draw(n, rng) for block in self.blocks], n), rng)

    def _with_levels_drawn(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        for block, columns, given in self.levels if len(theta) else []:
            theta[:, columns] = block.draw(theta[:, given], rng)
        return theta

    def probes(self, n: int = 24) -> np.ndarray:
        """The median, then n points in which every column runs evenly from −3 to 3 standard deviations."""
        rng = np.random.default_rng(0)
        levels = special.ndtr(np.linspace(-3, 3, n))
        u = rng.permuted(np.tile(levels[:, None], self.ndim), axis=0)
        median = self.extent.median
        width = self.extent.high - self.extent.low

        def spread_over(block: Marginals | Joint, columns: np.ndarray) -> np.ndarray:
            if block.has_quantile:
                return block.quantile(u[:, columns])
            if block.can_draw:
                return block.draw(n, rng)
            return median[columns] + (u[:, columns] - 0.5) * width[columns]

        parts = list(map(spread_over, self.blocks, self.columns))
        return np.vstack([median, self._with_levels_drawn(self._assembled(parts, n), rng)])


def _coverage(
    layout: Layout, joint: Sequence[tuple[list[Parameter], PriorLike]]
) -> list[tuple[Marginals | Joint, list[Parameter]]]:
    covered = {p: "its own prior" for p in layout.params if p.prior is not None}
    blocks: list[tuple[Marginals | Joint, list[Parameter]]] = []
    for i, (params, prior) in enumerate(joint):
        for p in params:
            if p in covered:
                raise InputError(
                    f"The parameter {p.name!r} is covered twice, by {covered[p]} and by priors[{i}]. Remove one."
                )
            covered[p] = f"priors[{i}]"
        lower, upper = np.concatenate([np.reshape(p.bounds, (2, -1)) for p in params], axis=1)
        owner = ", ".join(repr(p.name) for p in params)
        refuse_held_values(prior, owner)
        blocks.append((prior_block(prior, lower, upper, owner), params))
        refuse_coarse_arguments(prior, blocks[-1][0].extent, owner)
    for p in layout.params:
        if (p.prior is None and p in covered) or isinstance(p.block, Structured):
            continue
        if p.block is None:
            raise InputError(
                f"The parameter {p.name!r} has no prior. Give it prior= or finite bounds=, "
                "or cover it with a joint prior in Problem(..., priors=[(params, prior)])."
            )
        blocks.append((p.block if isinstance(p.block, Marginals) else copy.deepcopy(p.block), [p]))
    return blocks
