"""A problem's prior as one Pyro sample site for each parameter."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyro
import torch
from torch import Size, Tensor
from torch.distributions import Transform, biject_to, constraints, transform_to

from torchcal.arrays import as_numpy, as_tensor
from torchcal.distributions import FromRows
from torchcal.errors import InputError
from torchcal.parameters import Bijection, Layout, Prior
from torchcal.parameters.bijection import Extent
from torchcal.parameters.families import Family, Marginals
from torchcal.parameters.joint import Joint
from torchcal.parameters.structured import Structured


class Box(constraints.Constraint):
    """A parameter's bounds. Pyro unconstrains it as our samplers do, so its defaults suit any units."""

    def __init__(self, extent: Extent, shape: Size, like: Tensor) -> None:
        self.extent = extent
        self.shape = shape
        self.bijection = Bijection(extent).to(like)
        self.event_dim = len(shape)

    def flat(self, value: Tensor) -> Tensor:
        return value.reshape(*value.shape[: value.ndim - self.event_dim], self.shape.numel())

    def check(self, value: Tensor) -> Tensor:
        return ((self.flat(value) >= self.bijection.lower) & (self.flat(value) <= self.bijection.upper)).all(-1)


@biject_to.register(Box)
@transform_to.register(Box)
class OntoBox(Transform):
    bijective = True

    def __init__(self, box: Box, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.box = self.codomain = box
        self.domain = constraints.independent(constraints.real, box.event_dim)

    def with_cache(self, cache_size: int = 1) -> "OntoBox":
        return OntoBox(self.box, cache_size)

    def _call(self, z: Tensor) -> Tensor:
        return self.box.bijection(self.box.flat(z))[0].reshape(z.shape)

    def _inverse(self, value: Tensor) -> Tensor:
        return self.box.bijection.inverse(self.box.flat(value)).reshape(value.shape)

    def log_abs_det_jacobian(self, z: Tensor, value: Tensor) -> Tensor:
        return self.box.bijection(self.box.flat(z))[1]


class Sites:
    """The parameters under one block of the prior. Their sites share a draw, and the last carries the density."""

    def __init__(self, block: Marginals | Joint, boxes: dict[str, Box], like: Tensor) -> None:
        self.block = block
        self.boxes = boxes
        self.none = like.new_zeros(0)
        self.sizes = [box.shape.numel() for box in boxes.values()]

    def __call__(
        self, given: dict[str, Tensor], earlier_values: dict[str, Tensor], predicting: bool
    ) -> dict[str, Tensor]:
        if supplied := [name for name in self.boxes if name in given]:
            if missing := [name for name in self.boxes if name not in given]:
                raise InputError(f"given= has {supplied} but not {missing}, which share their prior. Give all or none.")
            return {name: given[name] for name in self.boxes}
        values: dict[str, Tensor] = {}
        unused: dict[tuple[int, int], Tensor] = {}

        def draw(i: int, none: Tensor, *earlier: Tensor) -> Tensor:
            if (i, len(none)) not in unused:
                parts = self._draw(len(none), predicting).split(self.sizes, 1)
                unused.update({(j, len(none)): part for j, part in enumerate(parts)})
            return unused.pop((i, len(none)))

        for i, (name, box) in enumerate(self.boxes.items()):
            is_last = i == len(self.boxes) - 1
            earlier = [(value, self.boxes[other].event_dim) for other, value in values.items()] if is_last else []
            score = self._score if is_last else _nothing
            prior = FromRows(score, partial(draw, i), [(self.none, 1), *earlier], box.shape, box)
            values[name] = as_tensor(pyro.sample(name, prior), self.none)
        return values

    def _score(self, value: Tensor, none: Tensor, *earlier: Tensor) -> Tensor:
        boxes = list(self.boxes.values())
        values = [*earlier, value.expand(len(none), *boxes[-1].shape)]
        inside = torch.stack([box.check(v) for box, v in zip(boxes, values, strict=True)]).all(0)
        density = self.block(torch.cat([box.flat(v) for box, v in zip(boxes, values, strict=True)], 1))
        return density.masked_fill(~inside | density.isnan(), -torch.inf)

    def _draw(self, n: int, predicting: bool) -> Tensor:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        if self.block.can_draw:
            return as_tensor(self.block.draw(n, rng), self.none)
        # Pyro's samplers and guides need a draw to start from, but such a point must not pass for a prediction.
        low = np.concatenate([box.extent.low for box in self.boxes.values()])
        high = np.concatenate([box.extent.high for box in self.boxes.values()])
        return as_tensor(rng.uniform(low, high, (n, len(low))) * (np.nan if predicting else 1), self.none)


class StructuredSite:
    """One parameter under a structured prior. `shapes` has those of the parameters that it is given."""

    def __init__(
        self, name: str, block: Structured, shapes: list[tuple[str, Size]], extent: Extent, like: Tensor
    ) -> None:
        self.name = name
        self.block = block
        self.shapes = shapes
        self.none = like.new_zeros(0)
        more = len(block.shape) - block.support.event_dim
        self.support = (
            Box(extent, block.shape, like) if block.is_interval else constraints.independent(block.support, more)
        )

    def __call__(
        self, given: dict[str, Tensor], earlier_values: dict[str, Tensor], predicting: bool
    ) -> dict[str, Tensor]:
        if self.name in given:
            return {self.name: given[self.name]}
        arguments = [(self.none, 1), *((earlier_values[name], len(shape)) for name, shape in self.shapes)]
        prior = FromRows(self._score, self._draw, arguments, self.block.shape, self.support)
        return {self.name: as_tensor(pyro.sample(self.name, prior), self.none)}

    def _score(self, value: Tensor, *given: Tensor) -> Tensor:
        rows = value.expand(len(given[0]), *self.block.shape).reshape(len(given[0]), -1)
        return self.block(rows, _side_by_side(given)).nan_to_num(-torch.inf, neginf=-torch.inf)

    def _draw(self, *given: Tensor) -> Tensor:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        return as_tensor(self.block.draw(as_numpy(_side_by_side(given)), rng), self.none)


def _side_by_side(values: Sequence[Tensor]) -> Tensor:
    return torch.cat([value.reshape(len(value), value.shape[1:].numel()) for value in values], 1)


def _nothing(value: Tensor, none: Tensor) -> Tensor:
    return none.sum(1)


def site_names(layout: Layout) -> list[str]:
    """In the order of `layout.params`."""
    return [layout.labels[p] for p in layout.params]


def prior_sites(prior: Prior, layout: Layout, like: Tensor) -> list[Sites | StructuredSite]:
    """Undoes the stacking of independent priors, so that each can be replaced alone."""
    names = site_names(layout)
    found = []
    owners = np.repeat(np.arange(len(names)), np.diff(layout.starts))
    extents = [Extent(*(part[owners == i] for part in prior.extent)) for i in range(len(names))]
    boxes = {
        i: Box(extents[i], p.shape, like) for i, p in enumerate(layout.params) if not isinstance(p.block, Structured)
    }
    for block, columns in zip(prior.blocks, prior.columns, strict=True):
        members = list(dict.fromkeys(owners[columns]))
        if not isinstance(block, Marginals):
            found.append((members[0], Sites(block, {names[i]: boxes[i] for i in members}, like)))
            continue
        for i in members:
            own = owners[columns] == i
            family = Family(block.name, tuple(block.table[:, own]))
            alone = Marginals(family, block.lower[own], block.upper[own], repr(names[i])).to(like)
            found.append((i, Sites(alone, {names[i]: boxes[i]}, like)))
    structured = []
    for level in prior.levels:
        i = owners[level.columns[0]]
        shapes = [(layout.labels[p], p.shape) for p in layout.params[i].given]
        structured.append(StructuredSite(names[i], level.block, shapes, extents[i], like))
    return [*(sites for _, sites in sorted(found, key=lambda entry: entry[0])), *structured]
