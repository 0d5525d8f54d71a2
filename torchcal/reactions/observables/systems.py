"""One function of the parameters for many targets and energies, in as few calls as it allows."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import brief
from torchcal.ops import machine
from torchcal.reactions.kinematics import Kinematics, Nucleus, Workspace
from torchcal.reactions.solvers.interaction import Interaction, first_of, numbers_for_rows
from torchcal.reactions.solvers.tables import Tables
from torchcal.sequential.formula import formula_routine
from torchcal.sequential.routine import Routine

# From an interaction, its radii and rows of the parameters' values, to tensors with those rows.
OfSystem = Callable[[Interaction, Tensor, Sequence[Tensor]], tuple[Tensor, ...]]


class Values(tuple[Tensor, ...]):
    """Rows of each parameter. Those who want scalars side by side share one `joined`, and so one backward step."""

    @cached_property
    def joined(self) -> Tensor:
        return torch.stack(list(self), 1)


class Systems:
    """`function` of interactions that differ only in their workspaces. Each result is (systems, rows, ...).

    It is called once, on a workspace of tensors, if at the `probes` that gives what a loop gives.
    """

    def __init__(self, function: OfSystem, interactions: Sequence[Interaction], r: np.ndarray, probes: Values) -> None:
        self.function = function
        self.interactions = interactions
        numbers = [(*w.reaction.target, *w.reaction.masses, *w.kinematics) for w in (i.workspace for i in interactions)]
        self.first = numbers[0]
        table = np.array(numbers, dtype=float)
        self.varying = np.flatnonzero(np.ptp(table, axis=0)).tolist()
        self.tables = Tables(r, table[:, self.varying])
        try:
            pairs = zip(self.together(probes), self.in_a_loop(probes), strict=True)
            agree = all(torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True) for a, b in pairs)
            self.obstacle = "" if agree else "one call for all gives other values"
        except Exception as error:  # it branches on the workspace, or hands it to math or NumPy
            self.obstacle = brief(error)
        self.call_count = len(interactions) if self.obstacle else 1

    def __call__(self, values: Values) -> Sequence[Tensor]:
        return self.in_a_loop(values) if self.obstacle else self.together(values)

    def in_a_loop(self, values: Values) -> Sequence[Tensor]:
        r, _ = self.tables.like(first_of(values))
        results = [self.function(i, radii, values) for i, radii in zip(self.interactions, r, strict=True)]
        return [torch.stack(result) for result in zip(*results, strict=True)]

    def together(self, values: Values) -> Sequence[Tensor]:
        def one(radii: Tensor, varying: Tensor) -> tuple[Tensor, ...]:
            return self.function(self.standing_for_all(varying), radii, values)

        return torch.func.vmap(one)(*self.tables.like(first_of(values)))

    def standing_for_all(self, varying: Tensor) -> Interaction:
        numbers: dict[int, Any] = dict(enumerate(self.first)) | dict(zip(self.varying, varying, strict=True))
        A, Z, m, M, *kinematics = numbers.values()
        reaction = copy.copy(self.interactions[0].workspace.reaction)
        reaction.target = Nucleus(A, Z)
        reaction.masses = (m, M)
        return replace(self.interactions[0], workspace=Workspace(reaction, Kinematics(*kinematics)))


class UsualNumbers(Systems):
    """Each interaction's `usual_numbers`, as (systems, rows, numbers).

    A published form is hundreds of scalar operations. It is known to read nothing else, so it runs as one program.
    """

    def __init__(self, interactions: Sequence[Interaction], probes: Values) -> None:
        self.parameter_count = len(probes)
        self.is_program = interactions[0].is_published and bool(probes) and all(p.ndim == 1 for p in probes)
        super().__init__(_usual_numbers, interactions, np.empty((len(interactions), 0)), probes)

    @cached_property
    def routine(self) -> Routine:
        def numbers(values: Tensor, varying: Tensor) -> Sequence[object]:
            return self.standing_for_all(varying).usual_numbers(*values)

        return formula_routine(numbers, self.parameter_count, len(self.varying))

    def __getstate__(self) -> dict[str, object]:
        """A routine is known by its number in this process, so a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "routine"}

    def together(self, values: Values) -> Sequence[Tensor]:
        like = first_of(values)
        if not self.is_program or like.dtype != torch.float64 or not machine.KERNEL.serves(like.device):
            return super().together(values)
        _, varying = self.tables.like(like)
        theta = values.joined.expand(len(varying), -1, -1)
        numbers, _ = self.routine(theta.flatten(0, 1), varying)
        return [numbers.unflatten(0, theta.shape[:2])]


def _usual_numbers(interaction: Interaction, _: Tensor, values: Sequence[Tensor]) -> tuple[Tensor]:
    return (numbers_for_rows(interaction.usual_numbers, values),)
