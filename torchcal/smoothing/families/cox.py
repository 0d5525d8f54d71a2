"""Cox's proportional hazards, by the partial likelihood, with Breslow's rule for ties and his baseline."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import constraints

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Column, Table
from torchcal.io.savable import Record
from torchcal.likelihoods.families import require_rows
from torchcal.penalised import working
from torchcal.penalised.dense import DenseDesign
from torchcal.penalised.expansions import Expandable, Expansion
from torchcal.penalised.fit import Fit
from torchcal.smoothing.families.base import Observations, Response, Search
from torchcal.smoothing.predictors import Predictors


class RiskSets:
    """Who is still at risk at each distinct time, and the weight of the events there."""

    def __init__(self, data: Observations) -> None:
        self.times, self.place = data.response.detach().unique(return_inverse=True)
        self.weights = data.weights
        self.events = data.weights * data.known["event"]
        self.deaths = torch.zeros_like(self.times).index_add(0, self.place, self.events)

    def total(self, values: Tensor) -> Tensor:
        """(..., times): the sum of `values`, (..., rows), over each risk set."""
        sums = values.new_zeros(*values.shape[:-1], len(self.times)).index_add(-1, self.place, values)
        return sums.flip(-1).cumsum(-1).flip(-1)

    def risks(self, eta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A shift of η that avoids overflow, each row's risk after it, and each set's."""
        shift = eta.detach().amax(-1, keepdim=True)
        risk = self.weights * (eta - shift).exp()
        return shift, risk, self.total(risk).where(self.deaths > 0, 1)

    def expected(self, eta: Tensor) -> Tensor:
        """Each row's weight times its cumulative hazard at its own time."""
        _, risk, at_risk = self.risks(eta)
        return risk * (self.deaths / at_risk).cumsum(0)[self.place]

    def log_likelihood(self, eta: Tensor) -> Tensor:
        """(..., rows)"""
        shift, _, at_risk = self.risks(eta)
        return self.events * (eta - shift - at_risk.log()[..., self.place])


class _Partial(Expandable):
    design: DenseDesign

    def __init__(self, design: DenseDesign, offset: Tensor, sets: RiskSets) -> None:
        super().__init__(design, offset, (sets.weights > 0).double())
        self.sets = sets

    def value(self, eta: Tensor, coef: Tensor) -> float:
        return float(self.sets.log_likelihood(eta[:, 0]).sum())

    def expansion(self, eta: Tensor, coef: Tensor) -> Expansion:
        """The information sums, over events, the covariance of the columns within the risk set."""
        sets = self.sets
        _, risk, at_risk = sets.risks(eta[:, 0])
        expected = sets.expected(eta[:, 0])
        means = sets.total(self.design.blocks[0].mT * risk) / at_risk
        squares = self.design.gram(expected[:, None, None]).corner
        information = self.design.as_arrow(squares - (means * sets.deaths) @ means.mT)
        gradient = self.design.transposed((sets.events - expected)[:, None])
        return Expansion(self.value(eta, coef), gradient, information, lambda: information)


class Lifetime(dist.TorchDistribution):
    """The time of the event, under a cumulative hazard that steps at the `times`. It is infinite beyond the last."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(self, eta: Tensor, times: Tensor, log_hazard: Tensor) -> None:
        self.eta = eta
        self.times = times.to(eta)
        self.log_hazard = torch.cat([eta.new_tensor([-torch.inf]), log_hazard.to(eta)])
        super().__init__(eta.shape, validate_args=False)

    def survival(self, time: Tensor, just_before: bool = False) -> Tensor:
        passed = torch.searchsorted(self.times, time.contiguous(), right=not just_before)
        return (-self.log_hazard[passed].add(self.eta).exp()).exp()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        threshold = self.eta.new_empty(Size(sample_shape) + self.batch_shape).exponential_().log() - self.eta.detach()
        ends = torch.cat([self.times, self.times.new_tensor([torch.inf])])
        return ends[torch.searchsorted(self.log_hazard[1:].contiguous(), threshold)]


class Cox(Response):
    """The hazard is a free baseline times e^η, which is what it predicts. Weights count rows.

    Without Surv() on the formula's left, the weights are the events, as in mgcv.
    """

    name = "cox"
    link = "log"
    has_intercept = False

    def __init__(self, formula: Formula) -> None:
        self.parameters = ["hazard"]
        self.formulas = [formula]
        self.baseline = {"times": np.empty(0), "log_hazard": np.empty(0)}

    def observations(self, table: Table, weights: Column | None, with_response: bool = True) -> Observations:
        if not with_response:
            return super().observations(table, None, with_response=False)
        if self.formula.pair:
            event = table.constant(self.formula.second)
        elif weights is None:
            raise InputError(f"Say which times are events: write Surv({self.formula.response}, event) ~ ...")
        else:
            event = table.weights(weights)
            weights = None
        require_rows((event == 0) | (event == 1), event, "An event is 1 or True, and a censored time 0 or False")
        return super().observations(table, weights)._replace(known={"event": event})

    def estimate(self, predictors: Predictors, data: Observations, search: Search) -> tuple[Self, Fit]:
        sets = RiskSets(data)
        if not sets.deaths.any():
            raise InputError("There are no events.")
        fit = working.maximise(
            _Partial(predictors.dense, predictors.offsets, sets),
            predictors.matrix.penalties(),
            predictors.offsets,
            name=predictors.describe,
            max_iterations=search.max_iterations,
        )
        (eta,) = predictors.at(fit.coef)
        shift, _, at_risk = sets.risks(eta)
        log_hazard = (sets.deaths / at_risk).cumsum(0).log() - shift
        has_event = sets.deaths > 0
        baseline = {"times": as_numpy(sets.times[has_event]), "log_hazard": as_numpy(log_hazard[has_event])}
        return self.restored({"baseline": baseline}), replace(fit, fitted=as_numpy(eta.exp()))

    def lifetime(self, eta: Tensor) -> Lifetime:
        return Lifetime(eta, as_tensor(self.baseline["times"]), as_tensor(self.baseline["log_hazard"]))

    def distribution(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> dist.TorchDistribution:
        return self.lifetime(eta[0])

    def log_likelihood(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> Tensor:
        return RiskSets(data).log_likelihood(eta[0])

    def deviance_explained(
        self, eta: Sequence[Tensor], offset: Tensor, data: Observations, noise: Tensor, log_likelihood: float
    ) -> float:
        """Each event's deviance is −2 log of its cumulative hazard, as for a Poisson count of 1."""
        sets = RiskSets(data)

        def deviance(at: Tensor) -> float:
            return -2 * float(torch.xlogy(sets.events, sets.expected(at) / data.positive_weights).sum())

        return 1 - deviance(eta[0]) / deviance(offset) if deviance(offset) > 0 else torch.nan

    def scores(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The martingale residuals, whose variance is the expected number of events."""
        sets = RiskSets(data)
        expected = sets.expected(eta[0])
        return [(sets.events - expected, expected)]

    def value(self, parameter: int, eta: Tensor) -> Tensor:
        return eta.exp()

    def record(self) -> Record:
        return {"baseline": self.baseline}

    def restored(self, record: Record) -> Self:
        other = copy.copy(self)
        other.baseline = record["baseline"]
        return other
