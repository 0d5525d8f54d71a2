"""All of a problem's points, end to end, and the predictions at them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import UserData, as_numpy, hold
from torchcal.declarations import Comparison, Constraint
from torchcal.errors import InputError
from torchcal.execution import Call, Calls, Context, Setup
from torchcal.execution.context import Reader
from torchcal.linalg.indexing import joined
from torchcal.models import Member, compile_predictors
from torchcal.terms import Term
from torchcal.terms.term import Points
from torchcal.transforms import OfPrediction, identity


class Placed:
    """A constraint, with the place of each of its comparisons among the problem's points."""

    def __init__(self, constraint: Constraint, number: int, start: int) -> None:
        self.constraint = constraint
        self.number = number
        self.points = start + np.arange(len(constraint))
        self.comparisons: list[Comparison] = list(constraint.comparisons)
        self.is_learned = any(c.learned is not None for c in self.comparisons)
        self.points_of = dict(zip(self.comparisons, constraint.split(self.points), strict=True))
        self.labels = {
            c: f"comparison {c.label!r}" if c.label else f"comparison {i} of constraint {number}"
            for i, c in enumerate(self.comparisons)
        }
        self._matches: dict[Points, list[Comparison]] = {c: [c] for c in self.comparisons}
        for c in self.comparisons:
            self._matches.setdefault(c.data, []).append(c)
        for c, used in zip(self.comparisons, constraint.split(constraint.active | constraint.conditioned), strict=True):
            if (bad := np.flatnonzero(used & ~as_numpy(c.y.isfinite() & c.slope.isfinite() & (c.slope != 0)))).size:
                raise InputError(
                    f"The data of {self.labels[c]} are not finite in the space {c.space}, or its slope is not: y is "
                    f"{float(c.data.y[bad[0]]):g} at index {bad[0]}. Mask such points, or compare in another space."
                )

    def support(self, term: Term) -> list[Comparison]:
        found = []
        for target in term.targets:
            if len(matches := self._matches.get(target, [])) != 1:
                cause = "in more than one comparison of" if matches else "outside"
                raise InputError(
                    f"The term {term} has an on= that is {cause} constraint {self.number}. Name one of that "
                    "constraint's comparisons; to correlate comparisons, put them in one constraint."
                )
            found += matches
        if len(set(found)) < len(found):
            raise InputError(f"The term {term} lists a comparison twice in on=. List it once.")
        return found or self.comparisons

    def context(self, term: Term) -> Context:
        """What the term sees of the data."""
        support = self.support(term)
        return Context(term.through_coords(joined_reader([c.read for c in support])), sum(map(len, support)))


def joined_reader(readers: Sequence[Reader]) -> Reader:
    def read(name: str) -> UserData:
        parts = [part(name) for part in readers]
        if len(parts) == 1:
            return parts[0]
        if name == "meta":
            return frozenset.intersection(*parts)
        return torch.cat(parts) if all(isinstance(part, Tensor) for part in parts) else np.concatenate(parts)

    return read


class Predictions(nn.Module):
    """θ to the entries of a context that depend on it, each (rows, points)."""

    unused: Tensor | None
    stand_in: Tensor

    def __init__(self, placed: Sequence[Placed], setup: Setup) -> None:
        super().__init__()
        entries = [(c, p.points_of[c], p.labels[c]) for p in placed for c in p.comparisons]
        self.models = compile_predictors([Member(c.predictor, len(c), label) for c, _, label in entries], setup)
        rows = {"ym": self.physical(setup.probes[:2])}
        self.space: Calls | None = None
        self.scale: Calls | None = None
        if any(c.space is not identity for c, _, _ in entries):
            self.space, self.scale = (
                Calls(
                    [
                        Call(OfPrediction(c.space, scale), [], points, f"the space of {label}")
                        for c, points, label in entries
                    ],
                    setup,
                    rows,
                )
                for scale in (False, True)
            )
        used = joined([p.constraint.active | p.constraint.conditioned for p in placed]).astype(bool)
        valid = np.concatenate([as_numpy(c.y.isfinite()) for c, _, _ in entries])
        y = np.concatenate([as_numpy(c.data.y) for c, _, _ in entries])
        hold(self, unused=None if used.all() else ~used, stand_in=np.where(valid, y, 1.0))
        self.gives_scale = True

    def physical(self, theta: Tensor) -> Tensor:
        return self.models(theta).expand(len(theta), -1)

    def in_space(self, theta: Tensor, physical: Tensor) -> Tensor:
        return physical if self.space is None else self.space(theta, {"ym": physical})

    def forward(self, theta: Tensor, with_scale: bool = False) -> dict[str, Tensor]:
        physical = self.physical(theta)
        if self.unused is not None:
            # A masked prediction may lie outside the space. Its NaN must reach neither the terms nor the gradient.
            outside = self.unused & ~self.in_space(theta, physical.detach()).isfinite()
            physical = torch.where(outside, self.stand_in, physical)
        rows = {"ym": self.in_space(theta, physical)}
        if self.gives_scale or with_scale:
            rows["ym_scale"] = physical if self.scale is None else self.scale(theta, {"ym": physical})
        return rows
