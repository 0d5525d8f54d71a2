"""A problem as a Pyro program."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import TypeAlias

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.declarations import Constraint
from torchcal.distributions import FromRows, is_predicting
from torchcal.errors import InputError
from torchcal.execution import Setup
from torchcal.modes import default_dtype
from torchcal.parameters import Layout, Parameter, Prior
from torchcal.problem.density import Density, networks_on_the_cpu
from torchcal.problem.evaluation import Evaluation
from torchcal.problem.parts import independent_parts
from torchcal.problem.sites import prior_sites, site_names
from torchcal.problem.validity import where_finite

Given: TypeAlias = Mapping[str, ArrayLike] | Mapping[Parameter, ArrayLike]  # values in place of priors


class Observations:
    """The distribution, given θ, of a density's active points, constraint after constraint."""

    def __init__(self, density: Density, constraints: Sequence[Constraint], like: Tensor) -> None:
        self.density = density
        self.y = as_tensor(np.concatenate([as_numpy(c.y)[c.active] for c in constraints]), like)
        starts = np.cumsum([0, *(c.active.sum() for c in constraints)])
        # For each group, where its active points lie in its own view, and in y.
        self.places = [
            (
                np.concatenate(list(group.active.values())),
                np.concatenate([np.arange(starts[i], starts[i + 1]) for i in group.active]),
            )
            for group in density.groups
        ]

    def log_prob(self, y: Tensor, theta: Tensor) -> Tensor:
        if y is self.y:
            return where_finite(lambda rows: Evaluation(self.density, rows).log_likelihood(), theta)
        return where_finite(self._log_prob, torch.cat([theta, y.expand(len(theta), -1)], 1))

    def _log_prob(self, both: Tensor) -> Tensor:
        theta, y = both.split([both.shape[1] - len(self.y), len(self.y)], 1)
        evaluation = Evaluation(self.density, theta)
        total = 0 * theta.sum(1)
        for group, (inside, outside) in zip(evaluation.groups, self.places, strict=True):
            if group.weight:
                whole = group.views[0].y.repeat(len(theta), 1)
                whole[:, inside] = y[:, outside]
                total = total + group.weight * evaluation.score(group).log_prob(whole)
        return total

    def draw(self, theta: Tensor) -> Tensor:
        y = theta.new_empty(len(theta), len(self.y))
        for chunk, part in zip(Evaluation(self.density, theta).chunks(), y.split(self.density.chunk_rows), strict=True):
            for group, (inside, outside) in zip(chunk.groups, self.places, strict=True):
                part[:, outside] = chunk.score(group).draw()[:, inside]
        return y


class Program:
    """A problem's sites. `probes` has its device and dtype."""

    def __init__(
        self, constraints: Sequence[Constraint], layout: Layout, prior: Prior, density: Density, probes: Tensor
    ) -> None:
        self.constraints = constraints
        self.layout = layout
        self.probes = probes
        self.params = dict(zip(site_names(self.layout), self.layout.params, strict=True))
        self.priors = prior_sites(prior, self.layout, self.probes)
        self.observations = Observations(density, self.constraints, self.probes)
        self.parts: list[tuple[Observations, np.ndarray]] = []
        self.site = "y"
        while self.site in self.params:
            self.site += "_"

    def __call__(self, given: Given, y: ArrayLike | None, subsample_size: int | None) -> dict[str, Tensor]:
        predicting = is_predicting()
        supplied = dict(self._supplied(key, value) for key, value in given.items())
        values: dict[str, Tensor] = {}
        for sites in self.priors:
            values |= sites(supplied, values, predicting)
        theta = self._theta(values)
        whole = self.observations
        y = whole.y if y is None else self._ending_in(whole.y.shape, y, "y=, one value for each active point,")
        score: Callable[[Tensor, Tensor], Tensor] = whole.log_prob
        if subsample_size is not None and not predicting:
            if not isinstance(subsample_size, Integral) or subsample_size < 1:
                raise InputError(f"subsample_size must be a whole number of 1 or more, not {subsample_size!r}.")
            self.parts = self.parts or self._compile_parts()
            plate = pyro.plate(f"{self.site}_parts", len(self.parts), min(subsample_size, len(self.parts)))
            score = partial(self._estimate, plate.indices.tolist())
        distribution = FromRows(score, whole.draw, [(theta, 1)], whole.y.shape)
        return values | {self.site: pyro.sample(self.site, distribution, obs=None if predicting else y)}

    def _estimate(self, chosen: list[int], y: Tensor, theta: Tensor) -> Tensor:
        scores = [
            part.log_prob(part.y if y is self.observations.y else y[..., places], theta)
            for part, places in (self.parts[i] for i in chosen)
        ]
        return len(self.parts) * torch.stack(scores).mean(0)

    def _compile_parts(self) -> list[tuple[Observations, np.ndarray]]:
        parts = []
        start = 0
        setup = Setup(self.layout, self.probes.cpu().double())
        for number, constraint in enumerate(self.constraints):
            for part, places in independent_parts(constraint, number):
                parts.append((part, start + places))
            start += constraint.active.sum()
        whole = self.observations.density
        with torch.no_grad(), default_dtype(torch.float64), networks_on_the_cpu(whole, self.constraints, self.probes):
            densities = [Density([part], setup) for part, _ in parts]
        return [
            (Observations(density.to(self.probes), [part], self.probes), places)
            for density, (part, places) in zip(densities, parts, strict=True)
        ]

    def _supplied(self, key: Parameter | str, value: ArrayLike) -> tuple[str, Tensor]:
        name = next((name for name, p in self.params.items() if key is p or key == name), None)
        if name is None:
            raise InputError(f"given= has {key!r}, which is not one of the parameters {list(self.params)}.")
        return name, self._ending_in(self.params[name].shape, value, f"The value given for {name!r}")

    def _ending_in(self, shape: torch.Size, value: ArrayLike, owner: str) -> Tensor:
        value = as_tensor(value, self.probes)
        if value.shape[value.ndim - len(shape) :] != shape:
            raise InputError(f"{owner} must have a shape that ends in {tuple(shape)}, not {tuple(value.shape)}.")
        return value

    def _theta(self, values: dict[str, Tensor]) -> Tensor:
        flat = [
            values[name].reshape(*values[name].shape[: values[name].ndim - len(p.shape)], p.shape.numel())
            for name, p in self.params.items()
        ]
        batch = torch.broadcast_shapes(*(part.shape[:-1] for part in flat))
        return torch.cat([part.expand(*batch, -1) for part in flat] or [self.probes[0]], -1)
