"""Scores rows under fits that left them out."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.arrays import Numbers
from torchcal.conditional.transformation.design import ChartDesign
from torchcal.conditional.transformation.fit import ChartLikelihood, Sample, Solution, chunked_jacobians
from torchcal.conditional.transformation.response import Response
from torchcal.errors import InputError
from torchcal.penalised.reduced import maximise, next_step
from torchcal.verdict import Verdict, warn_unless_converged

_SAME_MAXIMUM = 10.0  # times the fit's own tolerance
_LEAST_DISTANCE = 1e-4  # squared, in standard errors
# Leaving a row out takes one Newton step, unless that changes its rise by this share or it has this much leverage.
_MOST_CHANGE = 0.5
_MOST_LEVERAGE = 0.9


class HeldOut(NamedTuple):
    """Each row's normal score and log density, under a fit that did not include it."""

    score: Numbers
    log_prob: Numbers


class Refits:
    """Of the `sample` that gave the `solution`, on its knots and with its smoothing parameters."""

    def __init__(
        self, design: ChartDesign, response: Response, sample: Sample, solution: Solution, device: torch.device
    ) -> None:
        self.device = device
        self.design = design
        self.response = response
        self.sample = sample
        self.solution = solution
        self.rows = int(sample.owner.max()) + 1
        self.likelihood = ChartLikelihood(design, sample, device)
        distance = next_step(self.likelihood, solution.coef, solution.log_lambda, False).distance
        if not solution.messages and distance > max(_LEAST_DISTANCE, _SAME_MAXIMUM * self.likelihood.tolerance):
            raise InputError("Held-out scores need the same rows and weights that the model was fitted to.")

    def without(self, left_out: Tensor, name: str) -> Tensor:
        """(2, rows left out): their scores and log densities.

        A group that is left out whole gets its prior in the refit, so its variance is in that fit's covariance.
        """
        sample = self.sample
        is_out = left_out[sample.owner]
        try:
            others = ChartLikelihood(self.design, sample.take(~is_out), self.device)
            others.tolerance = _LEAST_DISTANCE  # the last step is still taken, and doubles the digits
            found = maximise(others, self.solution.coef, self.solution.log_lambda, select=False)
        except InputError as error:
            raise InputError(f"The rows outside {name} cannot be fitted alone. {error}") from error
        warn_unless_converged(Verdict(found.messages), f"The fit without {name}", stacklevel=4)
        held = sample.take(is_out)
        law = held.law(self.design, found.coef)
        if self.solution.unconditional is not None:
            given = found.last.covariance(False)[: self.design.size, : self.design.size]
            law = law.uncertain(
                self.response, held.covariates, given + self.solution.unconditional - self.solution.covariance
            )
        geometry = law.geometry(held.observed)
        count = int(left_out.sum())
        log_prob, *at_entry = law.log_prob(held.observed, geometry).split(count)
        return torch.stack([law.mean_score(held.observed.kind, *geometry)[:count], log_prob - sum(at_entry)])

    def by_fold(self, fold: Tensor) -> Tensor:
        found = torch.empty(2, self.rows, dtype=torch.float64)
        for number in range(int(fold.max()) + 1):
            found[:, fold == number] = self.without(fold == number, f"fold {number}")
        return found

    def one_by_one(self) -> Tensor:
        """By one Newton step away from each row, or by a refit where that is not enough.

        A row enters through the pair (h, rise), with Jacobian X, gradient g and information W. Taking it out is a
        change of rank 2 to the covariance V. By Woodbury's identity the pair moves by −(I − L W)⁻¹ L g, with L = X V Xᵀ
        times the row's weight. It gets no discount here: that belongs to the fit as a whole, with or without the row.
        """
        sample = self.sample
        if len(sample.owner) > self.rows:
            raise InputError("leave_one_out takes no late entry. Use cross_fit.")
        kind = sample.observed.kind
        law = sample.law(self.design, self.solution.coef)
        h, rise = law.geometry(sample.observed)
        whole = self.likelihood.weighting._replace(discount=0.0)
        gradient, information = self.likelihood.derivatives(kind, h, rise, whole)
        factors = self.design.factors(sample.observed, sample.covariates, law.charts)
        pairs = (torch.stack(jacobians, 1) for _, *jacobians in chunked_jacobians(self.design, factors))
        variance = torch.cat([X @ self.solution.covariance @ X.mT for X in pairs])
        weighted = sample.weights[:, None, None] * variance
        leverage = weighted @ information
        inverse = torch.linalg.inv_ex(torch.eye(2) - leverage).inverse
        change = -(inverse @ weighted @ gradient[..., None])[..., 0]
        is_near = (change[:, 1].abs() < _MOST_CHANGE * rise) & (leverage[:, 0, 0] < _MOST_LEVERAGE)
        if self.solution.unconditional is not None:
            lost = (inverse @ variance - variance)[:, 0, 0]
            law = law.uncertain(self.response, sample.covariates, self.solution.unconditional, lost.clamp(min=0))
        moved = (h + change[:, 0], rise + change[:, 1])
        found = torch.stack([law.mean_score(kind, *moved), law.log_prob(sample.observed, moved)])
        for row in (~is_near).nonzero()[:, 0].tolist():
            found[:, row] = self.without(sample.owner == row, f"row {row}")[:, 0]
        return found
