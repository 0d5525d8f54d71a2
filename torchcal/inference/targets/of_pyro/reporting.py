"""A Pyro model's deterministic sites, and new data, at the draws of its posterior."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.targets.of_pyro.running import Runner, Site, is_discrete, isolated
from torchcal.inference.targets.of_pyro.survey import Survey
from torchcal.inference.targets.subject import Reported
from torchcal.rows import over_rows, randomly

_MOST_DERIVED = 2**26  # numbers; larger sites are kept only for the draws that have new data
_MOST_PREDICTED = 2**22
_PREDICTIONS = 1000
_SLOW_PREDICTIONS = 200  # where the model must run for each in turn


class Reporter:
    """`values` gives the latent sites' values from one θ."""

    def __init__(
        self,
        runner: Runner,
        survey: Survey,
        values: Callable[[Tensor], dict[str, Tensor]],
        chunk_rows: int,
        looped: bool,
    ) -> None:
        self.runner = runner
        self.survey = survey
        self.values = values
        self.chunk_rows = chunk_rows
        self.looped = looped
        self.shapes = {name: site["value"].shape for name, site in survey.sites.items()}
        for name in survey.observed:
            distribution = survey.sites[name]["fn"]
            self.shapes[name] = torch.broadcast_shapes(self.shapes[name], distribution.shape())

    def __call__(self, theta: Tensor) -> Reported:
        """`theta` is (chain, draw, column)."""
        survey = self.survey
        chains, length, _ = theta.shape
        derived = self._derivable(theta[0, 0], chains * length)
        predicted = [name for name in survey.computed if name not in derived] + survey.discrete
        predicted += [name for name in survey.observed if self._can_draw(name)]

        size = sum(self.shapes[name].numel() for name in predicted)
        count = _SLOW_PREDICTIONS if self.looped or survey.discrete else _PREDICTIONS
        stride = math.ceil(chains * length / min(count, max(_MOST_PREDICTED / max(size, 1), chains)))
        stride = math.ceil(length / math.ceil(length / stride))  # the least that keeps as many, which a file implies
        return Reported(
            self._derived(theta, derived) if derived else {},
            self._predicted(theta[:, ::stride], predicted) if predicted else {},
            {site["name"]: as_numpy(site["value"]) for site in survey.data()},
        )

    def _derivable(self, theta: Tensor, draws: int) -> list[str]:
        """The computed sites that depend on no discrete one, as far as there is room for them."""
        sites = self._enumerated(theta)
        names = []
        room = _MOST_DERIVED // draws
        for name in self.survey.computed:
            if sites[name]["value"].shape == self.shapes[name] and 0 < self.shapes[name].numel() <= room:
                names.append(name)
                room -= self.shapes[name].numel()
        return names

    def _choose(self, theta: Tensor) -> Callable[[Site], Tensor | None]:
        values = self.values(theta)

        def choose(site: Site) -> Tensor | None:
            if is_discrete(site):
                site["infer"]["enumerate"] = "parallel"
                return None
            return values[site["name"]].clone()

        return choose

    def _enumerated(self, theta: Tensor) -> dict[str, Site]:
        return self.runner(self._choose(theta), self.survey.first_free_dimension if self.survey.discrete else None)

    def _derived(self, theta: Tensor, names: list[str]) -> dict[str, np.ndarray]:
        def of_point(theta: Tensor) -> Tensor:
            sites = self._enumerated(theta)
            return torch.cat([sites[name]["value"].flatten().to(theta) for name in names])

        size = sum(self.shapes[name].numel() for name in names)
        chunks = theta.flatten(0, 1).split(self.chunk_rows)
        return self._by_name(torch.cat([over_rows(of_point, [c], [size], self.looped) for c in chunks]), theta, names)

    def _predicted(self, theta: Tensor, names: list[str]) -> dict[str, np.ndarray]:
        def of_point(theta: Tensor) -> Tensor:
            values = self.values(theta) | self._discrete_values(theta)
            sites = self.runner(lambda site: values[site["name"]].clone())
            drawn = [self._new_data(sites[n]) if n in self.survey.observed else sites[n]["value"] for n in names]
            return torch.cat([value.flatten().to(theta) for value in drawn])

        looped = self.looped or bool(self.survey.discrete)
        return self._by_name(randomly(of_point, [theta.flatten(0, 1)], self.chunk_rows, looped), theta, names)

    def _discrete_values(self, theta: Tensor) -> dict[str, Tensor]:
        """A draw of the discrete sites, given θ and the data."""
        if not self.survey.discrete:
            return {}
        model = partial(self.runner.run, self._choose(theta))
        dimension = self.survey.first_free_dimension
        with isolated():
            trace = poutine.trace(infer_discrete(model, first_available_dim=dimension)).get_trace()
        return {name: trace.nodes[name]["value"].reshape(self.shapes[name]) for name in self.survey.discrete}

    def _new_data(self, site: Site) -> Tensor:
        shape = self.shapes[site["name"]]
        with isolated():
            return site["fn"].expand(shape[: len(shape) - site["fn"].event_dim]).sample()

    def _can_draw(self, name: str) -> bool:
        try:
            self._new_data(self.survey.sites[name])
        except (NotImplementedError, RuntimeError):
            return False
        return True

    def _by_name(self, rows: Tensor, theta: Tensor, names: list[str]) -> dict[str, np.ndarray]:
        parts = rows.split([self.shapes[name].numel() for name in names], 1)
        return {n: as_numpy(p).reshape(*theta.shape[:2], *self.shapes[n]) for n, p in zip(names, parts, strict=True)}
