"""Responses that are categories, with an order or without."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Column, Table
from torchcal.io.savable import Record
from torchcal.likelihoods.distributions import ordered
from torchcal.smoothing.families.base import Observations
from torchcal.smoothing.families.parametric import ByAutogradResponse

_FIRST_CUT = -1.0  # as in mgcv; the intercept takes up the rest
_MOST_CATEGORIES = 50


class Categories(ByAutogradResponse):
    """The mean is each category's probability, on a last axis. Weights count rows."""

    link = "identity"
    mean_follows_main = False

    def __init__(self, formula: Formula) -> None:
        self.given = formula
        self._take([])

    def _take(self, levels: list[str]) -> None:
        self.levels = levels
        self.parameters = ["latent"]
        self.formulas = [self.given]

    def placed(self, table: Table) -> Self:
        levels = table.levels(self.formula.response)
        if not 2 <= len(levels) <= _MOST_CATEGORIES:
            raise InputError(f"The {self.name} family takes 2 to {_MOST_CATEGORIES} categories, not {len(levels)}.")
        return self.restored({"levels": levels})

    def observations(self, table: Table, weights: Column | None, with_response: bool = True) -> Observations:
        data = super().observations(table, weights, with_response=False)
        if not with_response:
            return data
        codes = table.known_codes(self.formula.response, self.levels)
        if (unknown := np.flatnonzero(codes < 0)).size:
            found = table.column(self.formula.response).iloc[unknown[0]]
            raise InputError(f"The response in row {unknown[0]} is {found!r}, and the categories are {self.levels}.")
        return data._replace(y=as_tensor(codes))

    def shares(self, data: Observations) -> np.ndarray:
        counts = np.bincount(as_numpy(data.response).astype(int), as_numpy(data.weights), len(self.levels))
        if not counts.all():
            raise InputError(f"The category {self.levels[counts.argmin()]!r} has no weight. Drop its rows.")
        return counts / counts.sum()

    def categorical(self, eta: Sequence[Tensor]) -> dist.Categorical:
        raise NotImplementedError

    def distribution(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> dist.TorchDistribution:
        return self.categorical(eta)

    def mean(self, eta: Sequence[Tensor], table: Table) -> Tensor:
        return self.categorical(eta).probs

    def value(self, parameter: int, eta: Tensor) -> Tensor:
        return eta

    def null_log_likelihood(self, eta: Sequence[Tensor], offset: Tensor, data: Observations, noise: Tensor) -> float:
        """That of the categories' overall shares."""
        shares = self.shares(data)
        return float(data.weights.sum()) * float(shares @ np.log(shares))

    def saturated(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> float:
        return 0.0

    def as_recorded(self, draws: Tensor, data: Observations) -> Tensor:
        """Categories that are not numbers stay their places among the levels."""
        numbers = pd.to_numeric(pd.Series(self.levels), errors="coerce")
        return draws if numbers.isna().any() else as_tensor(numbers, data.weights)[draws]

    def record(self) -> Record:
        return {"levels": self.levels}

    def restored(self, record: Record) -> Self:
        other = copy.copy(self)
        other._take(record["levels"])
        return other


class Ordered(Categories):
    """P(y ≤ k) = logistic(cutₖ − η). The other parameters are the logs of the gaps between the cuts."""

    name = "ordered"

    def _take(self, levels: list[str]) -> None:
        super()._take(levels)
        self.parameters += [f"width of {level}" for level in levels[1:-1]]

    def placed(self, table: Table) -> Self:
        column = table.column(self.formula.response)
        if column.dtype.kind not in "biuf" and not (
            isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        ):
            raise InputError(
                f"The categories of {self.formula.response!r} have no order. Give them as numbers, or as "
                "pandas.Categorical(values, categories, ordered=True)."
            )
        return super().placed(table)

    def start(self, data: Observations) -> list[float]:
        cuts = as_tensor(self.shares(data).cumsum()[:-1]).logit()
        return [_FIRST_CUT - float(cuts[0]), *cuts.diff().log().tolist()]

    def value(self, parameter: int, eta: Tensor) -> Tensor:
        return eta.exp() if parameter else eta

    def categorical(self, eta: Sequence[Tensor]) -> dist.Categorical:
        steps = torch.broadcast_tensors(eta[0].new_tensor(_FIRST_CUT), *(gap.exp() for gap in eta[1:]))
        return ordered(eta[0], torch.stack(steps, -1).cumsum(-1))

    def estimates(self, constants: dict[str, float]) -> dict[str, float]:
        cuts = np.cumsum([_FIRST_CUT, *constants.values()])
        return {
            f"cut {low}|{high}": float(cut) for low, high, cut in zip(self.levels, self.levels[1:], cuts, strict=False)
        }


class Multinomial(Categories):
    """Each category but the first has the formula, for its log odds against the first."""

    name = "multinomial"

    def _take(self, levels: list[str]) -> None:
        super()._take(levels)
        self.parameters = levels[1:] or self.parameters
        self.formulas *= len(self.parameters)

    def start(self, data: Observations) -> list[float]:
        shares = self.shares(data)
        return np.log(shares[1:] / shares[0]).tolist()

    @property
    def has_dispersion(self) -> bool:
        return False

    def categorical(self, eta: Sequence[Tensor]) -> dist.Categorical:
        logits = torch.stack(torch.broadcast_tensors(torch.zeros_like(eta[0]), *eta), -1)
        return dist.Categorical(logits=logits, validate_args=False)
