"""What a GAM asks of its family."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from torchcal.formula.parsing import Formula
from torchcal.formula.table import Column, Table
from torchcal.io.savable import Record
from torchcal.penalised.expansions import gradients
from torchcal.penalised.fit import Fit
from torchcal.penalised.halving import halved
from torchcal.smoothing.predictors import Predictors

_NULL_STEPS = 40
_NULL_TOLERANCE = 1e-7


class Observations(NamedTuple):
    """What a family reads of a frame. Each tensor is (..., rows)."""

    y: Tensor | None  # None where the response is to be drawn
    weights: Tensor  # ones, unless they were given
    is_weighted: bool
    known: dict[str, Tensor]  # other columns, by the family's own names for them

    @property
    def response(self) -> Tensor:
        assert self.y is not None
        return self.y

    @property
    def positive_weights(self) -> Tensor:
        """With ones on the rows that have no weight, which are then masked."""
        return self.weights.where(self.weights > 0, 1)

    def to(self, like: Tensor) -> "Observations":
        known = {name: values.to(like) for name, values in self.known.items()}
        return Observations(None if self.y is None else self.y.to(like), self.weights.to(like), self.is_weighted, known)


class Search(NamedTuple):
    max_iterations: int
    progress: bool


class Response:
    """A family, with its formulas. Its methods take `eta`: a linear predictor, (..., rows), for each of `parameters`.

    Those that have formulas come first, and the first of all is the main one. The rest are single numbers.
    """

    name: str
    link: str  # of the main parameter
    parameters: list[str]
    formulas: list[Formula]
    has_noise = False  # a variance φ that is no coefficient, as a Gaussian's
    has_intercept = True
    mean_follows_main = True  # whether the mean is a monotone function of the main predictor alone

    @property
    def formula(self) -> Formula:
        return self.formulas[0]

    @property
    def has_dispersion(self) -> bool:
        """Whether its other parameters set the spread about the main one."""
        return False

    def placed(self, table: Table) -> Self:
        """With whatever it takes from the data that it is about to be fitted to."""
        return self

    def known(self, table: Table) -> dict[str, Tensor]:
        return {}

    def observations(self, table: Table, weights: Column | None, with_response: bool = True) -> Observations:
        y = table.numbers(self.formula.response) if with_response else None
        return Observations(y, table.weights(weights), weights is not None, self.known(table))

    def require_valid(self, data: Observations) -> None:
        """Refuses a response that the family cannot give."""

    def estimate(self, predictors: Predictors, data: Observations, search: Search) -> tuple[Self, Fit]:
        """The fit, and the family with anything of its own that was fitted."""
        raise NotImplementedError

    def distribution(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> TorchDistribution:
        """Of each row's `observed` value."""
        raise NotImplementedError

    def observed(self, data: Observations) -> Tensor:
        return data.response

    def multiplicities(self, data: Observations) -> Tensor:
        """How many times each row's log density counts."""
        return data.weights

    def log_likelihood(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> Tensor:
        """(..., rows)"""
        values = self.distribution(eta, data, noise).log_prob(self.observed(data))
        return torch.where(data.weights > 0, self.multiplicities(data) * values, 0) if data.is_weighted else values

    def deviance_explained(
        self, eta: Sequence[Tensor], offset: Tensor, data: Observations, noise: Tensor, log_likelihood: float
    ) -> float:
        saturated = self.saturated(eta, data, noise)
        null = self.null_log_likelihood(eta, offset, data, noise)
        return (log_likelihood - null) / (saturated - null) if saturated > null else torch.nan

    def saturated(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> float:
        """The log likelihood if each row had a main predictor of its own."""
        raise NotImplementedError

    def null_log_likelihood(self, eta: Sequence[Tensor], offset: Tensor, data: Observations, noise: Tensor) -> float:
        """The highest with only an intercept and the `offset` in the main predictor, by Newton's method."""

        def attempt(main: Tensor) -> tuple[float, tuple[Tensor, float]]:
            value = float(self.log_likelihood([main, *eta[1:]], data, noise).sum())
            return -value, (main, value)

        main, value = attempt(offset + data.weights @ (eta[0] - offset) / data.weights.sum())[1]
        for _ in range(_NULL_STEPS):
            slope, variance = (float(part.sum()) for part in self.scores([main, *eta[1:]], data, noise)[0])
            if not variance > 0 or slope**2 / variance < _NULL_TOLERANCE * abs(value):
                break
            step = slope / variance
            found = halved(lambda length: attempt(main + length * step), -value, tries=_NULL_STEPS)  # noqa: B023
            if found is None:
                break
            main, value = found
        return value

    @torch.enable_grad()
    def scores(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each formula's predictor, the log likelihood's slope on each row, and about the variance of that."""
        inputs = [values.detach().requires_grad_() for values in eta[: len(self.formulas)]]
        slopes = gradients(self.log_likelihood([*inputs, *eta[len(inputs) :]], data, noise), inputs, again=True)
        return [(slope.detach(), gradients(slope, [x])[0].abs()) for slope, x in zip(slopes, inputs, strict=True)]

    def value(self, parameter: int, eta: Tensor) -> Tensor:
        """A parameter in its own units, from its predictor."""
        raise NotImplementedError

    def mean(self, eta: Sequence[Tensor], table: Table) -> Tensor:
        return self.value(0, eta[0])

    def as_recorded(self, draws: Tensor, data: Observations) -> Tensor:
        """Draws from `distribution`, as the response's column would hold them."""
        return draws

    def estimates(self, constants: dict[str, float]) -> dict[str, float]:
        """The family's own numbers, as they are reported, from those of its parameters that have no formula."""
        return constants

    def record(self) -> Record:
        """What was fitted beside the coefficients."""
        return {}

    def restored(self, record: Record) -> Self:
        return self
