"""One term of an additive model."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.errors import InputError
from torchcal.formula.margin import Margin
from torchcal.formula.table import Table
from torchcal.penalised.penalties import Penalty


class Grouping(NamedTuple):
    column: str
    levels: list[str]
    baseline: bool = False  # the first level has no coefficient

    @property
    def coded(self) -> list[str]:
        return self.levels[self.baseline :]


class Effect(nn.Module):
    """f = (⊗ margins × Π multipliers − centre) · coef[level], which covers linear, smooth and random terms.

    `strengths` has the diagonal of each penalty on one level's coefficients. A `centred` smooth has no constant.
    """

    centre: Tensor
    strengths: Tensor
    log_lambda: Tensor
    prior_sd: Tensor

    def __init__(
        self,
        label: str,
        kind: str,
        margins: Sequence[Margin] = (),
        multipliers: Sequence[str] = (),
        groupings: Sequence[Grouping] = (),
        centred: bool = False,
        centre: Any = 0.0,
        strengths: Any = (),
    ) -> None:
        super().__init__()
        self.label, self.kind, self.centred = label, kind, centred
        self.margins: Any = nn.ModuleList(margins)
        self.multipliers, self.groupings = list(multipliers), list(groupings)
        self.width = prod(len(margin.roughness) for margin in margins) - centred
        self.levels = prod(len(grouping.coded) for grouping in groupings)
        self.size = self.levels * self.width
        hold(self, centre=np.full(self.width, centre, dtype=float), strengths=np.reshape(strengths, (-1, self.width)))
        self.coef = nn.Parameter(torch.zeros(self.size, dtype=torch.float64))

    def rows(self, table: Table) -> tuple[Tensor, Tensor]:
        """Each row's entries of the model matrix and their columns, both (rows, width)."""
        values = self.centre.new_ones(table.rows, 1)
        for margin in self.margins:
            values = (values[:, :, None] * margin(table.numbers(margin.column))[:, None]).flatten(1)
        values = values[:, int(self.centred) :]
        for column in self.multipliers:
            values = values * as_tensor(table.numbers(column), values)[:, None]
        values, level = values - self.centre, np.zeros(table.rows, dtype=np.int64)
        for grouping in self.groupings:
            codes = table.codes(grouping.column, grouping.levels, self.label) - grouping.baseline
            values, level = values * as_tensor(codes >= 0, values)[:, None], level * len(grouping.coded) + codes.clip(0)
        return values, torch.from_numpy(level[:, None] * self.width + np.arange(self.width)).to(values.device)

    def forward(self, frame: Any, coef: Tensor | None = None) -> Tensor:
        """(..., rows): the effect on the link scale, with the held coefficients or those given as (..., size)."""
        values, columns = self.rows(Table(frame))
        return ((self.coef if coef is None else coef)[..., columns] * values).sum(-1)

    def penalties(self, start: int) -> list[Penalty]:
        """Those on `coef`, for a model matrix in which this term's columns begin at `start`."""
        if self.kind == "random":
            return [Penalty(sparse.eye_array(self.size), start)]
        return [Penalty(np.diag(diagonal), start, self.levels) for diagonal in as_numpy(self.strengths)]

    @property
    def axes(self) -> tuple[int, int]:
        """The shape of `log_lambda`: penalties by levels."""
        return len(self.strengths), 1 if self.kind == "random" else self.levels

    @torch.no_grad()
    def adopt(self, coef: np.ndarray, variance: np.ndarray, log_lambda: np.ndarray, scale: float) -> None:
        """Takes its share of a fit."""
        log_lambda = log_lambda.reshape(self.axes)
        precision = np.broadcast_to(np.exp(log_lambda).T @ as_numpy(self.strengths), (self.levels, self.width)).ravel()
        prior_variance = np.divide(scale, precision, out=100 * (coef**2 + variance), where=precision > 0)
        hold(self, log_lambda=log_lambda, prior_sd=np.sqrt(prior_variance))
        self.coef.copy_(as_tensor(coef))

    def prior(self, unpenalised_sd: float | None = None) -> Any:
        """The Pyro distribution of `coef` that the fitted penalties stand for.

        An unpenalised coefficient gets `unpenalised_sd`, or else ten times its fitted root mean square.
        """
        from pyro.distributions import Normal

        sd = self.prior_sd
        if unpenalised_sd is not None:
            if not unpenalised_sd > 0:
                raise InputError(f"unpenalised_sd must be positive, not {unpenalised_sd}.")
            sd = sd.masked_fill((self.strengths.sum(0) == 0).repeat(self.levels), unpenalised_sd)
        return Normal(torch.zeros_like(sd), sd).to_event(1)

    def level_name(self, level: int) -> str:
        """The labels of one combination of the groupings' levels."""
        places = np.unravel_index(level, [len(grouping.coded) for grouping in self.groupings])
        return ", ".join(grouping.coded[i] for grouping, i in zip(self.groupings, places, strict=True))

    def describe(self, coefficient: int) -> str:
        """The term and the level to which one of its coefficients belongs."""
        return f"{self.label}[{self.level_name(coefficient // self.width)}]" if self.groupings else self.label

    def record(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("label", "kind", "multipliers", "centred")},
            "margins": [margin.record() for margin in self.margins],
            "groupings": [grouping._asdict() for grouping in self.groupings],
            "centre": self.centre.tolist(),
            "strengths": self.strengths.tolist(),
        }

    @classmethod
    def from_record(cls, margins: list[Any], groupings: list[Any], **others: Any) -> "Effect":
        return cls(margins=[Margin(**m) for m in margins], groupings=[Grouping(**g) for g in groupings], **others)

    def extra_repr(self) -> str:
        return f"{self.label}, {self.size} coefficient(s)"
