"""Independent fits of like problems, side by side in one batch."""

import copy
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.errors import InputError
from torchcal.execution.graphs import Replayer
from torchcal.inference.targets.state import State
from torchcal.inference.targets.steps import Density
from torchcal.inference.targets.target import Target


class FitBatch(Density):
    """Takes z of shape (fits, rows, free columns). Fits with the same target share one call of its density.

    A fit's likelihood is raised to its entry of `weights`, and `fixed` maps columns to each fit's value for them.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        weights: Sequence[float] | None = None,
        fixed: dict[int, np.ndarray] | None = None,
    ) -> None:
        self.first = targets[0]
        fixed = fixed or {}
        if any(target.names != self.first.names for target in targets):
            raise InputError("Problems that are fitted together must have the same parameters, in the same order.")
        self.like = self.first.like
        self._assign(targets)
        self.weights = as_tensor(np.ones(self.count) if weights is None else weights, self.like)[:, None]
        self.free = [column for column in range(self.first.ndim) if column not in fixed]
        self.free_columns = torch.tensor(self.free, device=self.like.device)
        self.names = [name for column, name in enumerate(self.first.names) if column not in fixed]
        self.differentiable = all(target.subject.differentiable for target in self.members)
        self.fixed = None
        if fixed:
            theta = self.first.theta(self.like.new_zeros(self.count, self.first.ndim))
            theta[:, list(fixed)] = as_tensor(np.column_stack(list(fixed.values())), theta)
            self.fixed = torch.cat([target.z(row) for target, row in zip(targets, theta[:, None], strict=True)])

    def _assign(self, targets: Sequence[Target]) -> None:
        """A target to each fit."""
        members = defaultdict(list)
        for i, target in enumerate(targets):
            members[target].append(i)
        self.targets = list(targets)
        self.count = len(targets)
        self.members = {target: torch.tensor(own, device=self.like.device) for target, own in members.items()}
        self.order = torch.cat(list(self.members.values())).argsort()
        self.replayer = Replayer(self.like.device)

    def accountable(self) -> Sequence[Target]:
        return list(self.members)

    def expect(self, z: Tensor, calls: float, gradient: bool) -> None:
        """Prepares for about that many more calls like this one."""
        whole = self._whole(z)
        for target, members in self.members.items():
            rows = whole[members].flatten(0, 1)
            target.expect(rows, calls, torch.ones_like(rows[:, 0]), gradient)

    def has_gradient(self, z: Tensor) -> bool:
        whole = self._whole(z)
        return all(target.has_gradient(whole[members].flatten(0, 1)) for target, members in self.members.items())

    @property
    def follows_one_prior(self) -> bool:
        """Whether `draw` gives every fit exact draws of the same prior."""
        return len(self.members) == 1 and self.fixed is None and self.first.init is None

    @property
    def hierarchical(self) -> np.ndarray:
        """The columns under priors of several parameters at once, if `draw` follows those priors exactly."""
        columns = self.first.subject.joint_columns
        return columns if self.follows_one_prior else columns[:0]

    def repeated(self, times: int) -> "FitBatch":
        """Each fit several times in a row."""
        twin = copy.copy(self)
        fit = np.arange(self.count).repeat(times)
        twin._assign([self.targets[i] for i in fit])
        twin.weights = self.weights[fit]
        twin.fixed = None if self.fixed is None else self.fixed[fit]
        return twin

    def _whole(self, z: Tensor) -> Tensor:
        if self.fixed is None:
            return z
        return self.fixed[:, None].expand(-1, z.shape[1], -1).index_copy(2, self.free_columns, z)

    def __call__(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = True) -> State:
        whole = self._whole(z)
        power = (beta * self.weights).expand(z.shape[:2])
        if len(self.members) == 1:
            state = self.first(whole.flatten(0, 1), power.flatten(), gradient)
            fields = [field.unflatten(0, z.shape[:2]) for field in state[1:]]
        else:
            states = [
                target(whole[members].flatten(0, 1), power[members].flatten(), gradient)[1:]
                for target, members in self.members.items()
            ]
            fields = [torch.cat(field).unflatten(0, z.shape[:2])[self.order] for field in zip(*states, strict=True)]
        log_prior, log_likelihood, slope = fields
        return State(
            z, log_prior, self.weights * log_likelihood, slope if self.fixed is None else slope[..., self.free_columns]
        )

    def draw(self, n: int, rng: np.random.Generator) -> Tensor:
        drawn = [target.draw(n * len(members), rng) for target, members in self.members.items()]
        return torch.cat(drawn).unflatten(0, (self.count, n))[self.order][..., self.free]

    def theta(self, z: Tensor) -> Tensor:
        """The free columns of θ."""
        whole = [target.theta(rows) for target, rows in zip(self.targets, self._whole(z), strict=True)]
        return torch.stack(whole) if self.fixed is None else torch.stack(whole)[..., self.free]
