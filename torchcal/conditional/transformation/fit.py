"""The penalised likelihood of a transformation model.

The model is an increasing map h(w, x), called a chart, from the warped response to a variable whose distribution F is
the link's. A row enters through h and its rise: an exact one gives log F′(h) + log h′, and one that lies in an interval
gives the log of what F gains across that. Each coefficient in β multiplies a function of w by a function of the
covariates: a row's `Factors` are those functions' values, and `ChartDesign` has the pairs and their order. Unless the
terms act on the response, h and its rise are thus linear in β, and the likelihood is concave. The fit maximises

    Σ weight (log likelihood − c log rise) − ½ Σ λⱼ βᵀSⱼβ + b Σ log(faces of the cone).

The last sum is a barrier that keeps h increasing at all covariates, not only at the data's. The β for which it does
form a cone, whose faces are linear in β and in a few auxiliary unknowns, the slack: see `cone`. The barrier acts like
a few more observations of h′. The discount c makes up for those and for the fitted location: see `Weighting`.

`penalised.reduced.maximise` does the search, and chooses λ. In each pass over the rows it asks `ChartLikelihood` for a
quadratic approximation, and steps to its maximum. Here `coef` is always β followed by the slack.
"""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, copied_to
from torchcal.conditional.transformation.cone import Cone
from torchcal.conditional.transformation.design import ChartDesign, Factors
from torchcal.conditional.transformation.law import Law
from torchcal.conditional.transformation.recording import Recorded
from torchcal.conditional.transformation.response import Kind, Observed, Response
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.penalised.reduced import Barrier, Maximum, Reducible, maximise

_BARRIER_ROWS = 2.0  # the observations that the whole barrier is worth
_LEAST_BARRIER_SHARE = 1e-5  # of the rows; with less, the maximum can be too near a face to resolve
_MOST_BARRIER_SHARE = 0.1
# `reml` measures a step by how far it moves each row, and the faces are rows to it. Shrinking them leaves the data to
# set that measure, and changes the barrier by a constant only.
_FACE_SCALE = 1e-3
_MOST_PASSES = 60
_SLIDING_PASSES = 22  # in which λ is chosen
_NEWTON_TOLERANCE = 1e-8
_SCORING_TOLERANCE = 1e-4
_ENTRIES_PER_CHUNK = 2**17  # of a Jacobian, which then stays in the cache
_ENTRIES_PER_LAUNCH = 2**24
_FEWEST_ROWS_PER_CHUNK = 256


class Solution(NamedTuple):
    coef: Tensor
    covariance: Tensor  # of β alone, given λ
    log_lambda: np.ndarray
    edf: float
    messages: list[str]
    # With λ's uncertainty. Format 1 has none, and predicts as if its coefficients were known.
    unconditional: Tensor | None = None
    # With doubtful λ integrated out. A shape that was shrunk away may still be there, so confidence limits need this.
    integrated: Tensor | None = None


class Sample(NamedTuple):
    """What a likelihood needs of each row. A late entry is one more row, which exceeds that time with weight −1."""

    observed: Observed
    covariates: Tensor
    offset: Tensor
    weights: Tensor
    owner: Tensor  # the row of the data

    @classmethod
    def of(
        cls, response: Response, recorded: Recorded, covariates: Tensor, offset: Tensor, weights: Tensor
    ) -> "Sample":
        observed = response.observed(recorded.y, recorded.censored)
        owner = torch.arange(len(weights), device=weights.device)
        if recorded.entry is None:
            return cls(observed, covariates, offset, weights, owner)
        entries = response.observed(recorded.entry, torch.ones_like(weights, dtype=torch.bool))
        joined = Observed(*(torch.cat(pair, -1) for pair in zip(observed, entries, strict=True)))
        owner = owner.repeat(2)
        return cls(joined, covariates[..., owner, :], offset[..., owner], torch.cat([weights, -weights]), owner)

    def take(self, rows: Tensor) -> "Sample":
        observed, *others = self
        return Sample(Observed(*(part[rows] for part in observed)), *(part[rows] for part in others))  # type: ignore[index]

    def law(self, design: ChartDesign, coef: Tensor) -> Law:
        """At coefficients that are taken as known."""
        charts = design.row_charts(self.covariates, self.offset, coef[: design.size])
        return Law(design, charts, torch.ones_like(self.offset))


class Weighting(NamedTuple):
    """The c and the b of the objective."""

    discount: float
    face_weight: float

    @classmethod
    def of(cls, design: ChartDesign, cone: Cone, weights: Tensor) -> "Weighting":
        """The weights on log h′ and on the faces add up to the rows less the unpenalised location coefficients.

        That is REML's n − p. With n, fitting the location would shrink the scale. A penalty on h makes up for the other
        coefficients, since it grows as the scale shrinks. One on m does not, so there p is all that m takes.
        """
        rows = float(weights.clamp(min=0).sum())
        unpenalised = sum(basis.levels * _unpenalised_columns(basis) for basis in design.location.bases)
        if rows < unpenalised + 1:
            raise InputError(f"The formula has {unpenalised} unpenalised coefficients, too many for {rows:g} rows.")
        taken = min(max(unpenalised, design.action.freedom), rows - 1)
        barrier = min(max(_BARRIER_ROWS, _LEAST_BARRIER_SHARE * rows), _MOST_BARRIER_SHARE * (rows - taken))
        return cls((taken + barrier) / rows, barrier / len(cone.faces))

    def log_probs(self, design: ChartDesign, kind: Tensor, h: Tensor, rise: Tensor) -> Tensor:
        """Each row's part of the objective."""
        # A slope is measured across the chart, which takes the units of w out of the discount.
        across = torch.where(kind == Kind.EXACT, rise * (design.chart.span * design.action.spread), rise)
        return design.link.log_probs(kind, h, rise) - self.discount * across.where(kind <= Kind.BETWEEN, 1).log()


def _unpenalised_columns(basis: Basis) -> int:
    """Of a term's basis, which is repeated for each level of its factor."""
    return int((basis.strengths.sum(0) == 0).sum())


def chunked_jacobians(design: ChartDesign, factors: Factors) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Those of h and of its rise, for one run of the rows after another."""
    entries = _ENTRIES_PER_CHUNK if factors.value.is_cpu else _ENTRIES_PER_LAUNCH
    length = max(_FEWEST_ROWS_PER_CHUNK, entries // design.size)
    for rows in (slice(first, first + length) for first in range(0, len(factors.value), length)):
        yield rows, *design.jacobians(Factors(*(part[rows] for part in factors)))


class ChartLikelihood(Reducible):
    """Of some weighted rows, in float64 on the CPU. The passes of a search read their copy on the `device`."""

    def __init__(self, design: ChartDesign, sample: Sample, device: torch.device) -> None:
        self.design = design
        self.cone = Cone(design)
        self.sample = sample.take((sample.weights != 0) & (sample.observed.kind != Kind.NOTHING))
        self.on_device = copied_to(device, (design, self.sample))
        self.penalties = design.penalties
        self.most_passes = _MOST_PASSES
        # Newton's method doubles the digits in a pass. Fisher scoring, which a sliding chart gets, adds a few.
        self.tolerance = _SCORING_TOLERANCE if design.slides else _NEWTON_TOLERANCE
        self.weighting = Weighting.of(design, self.cone, sample.weights)
        self.barrier = Barrier(_FACE_SCALE * self.cone.faces, self.weighting.face_weight)

    def describe(self, column: int) -> str:
        return self.design.describe(column)

    @cached_property
    def _at_zero(self) -> tuple[Tensor, Tensor, Factors]:
        """h, its rise and the factors, at β = 0. Unless the chart slides, no pass needs its splines again."""
        design, sample = self.on_device
        law = sample.law(design, sample.weights.new_zeros(design.size))
        return *law.geometry(sample.observed), design.factors(sample.observed, sample.covariates, law.charts)

    def _geometry(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """h and its rise on each row."""
        design, sample = self.on_device
        if design.slides:
            return sample.law(design, coef).geometry(sample.observed)
        h, rise, factors = self._at_zero
        each = sample.covariates @ design.grid(coef[: design.size])
        return h + (each * factors.value).sum(-1), rise + (each * factors.slope).sum(-1)

    def _factors(self, coef: Tensor) -> Factors:
        design, sample = self.on_device
        if design.slides:
            return design.factors(sample.observed, sample.covariates, sample.law(design, coef).charts)
        return self._at_zero[-1]

    def log_likelihood(self, coef: Tensor) -> float:
        """Less a constant, which takes w's units out of the total. Its size sets what counts as rounding."""
        design, sample = self.on_device
        observed = sample.observed
        geometry = self._geometry(coef.to(sample.weights))
        unit = np.log(self.design.chart.span * self.design.action.spread) * (observed.kind == Kind.EXACT).double()
        return float(sample.weights @ (self.weighting.log_probs(design, observed.kind, *geometry) + unit))

    def fit_of(self, coef: Tensor) -> float:
        """The log likelihood itself, by which designs are compared."""
        return float(self.sample.weights @ self.sample.law(self.design, coef).log_prob(self.sample.observed))

    def derivatives(self, kind: Tensor, h: Tensor, rise: Tensor, weighting: Weighting) -> tuple[Tensor, Tensor]:
        """(rows, 2) and (rows, 2, 2): the gradient of each row's part in its h and its rise, and the information."""
        with torch.enable_grad():
            pair = torch.stack([h, rise], 1).requires_grad_()
            total = weighting.log_probs(self.design, kind, *pair.unbind(1)).sum()
            (gradient,) = torch.autograd.grad(total, pair, create_graph=True)
            hessian = [torch.autograd.grad(part.sum(), pair, retain_graph=True)[0] for part in gradient.unbind(1)]
        return gradient.detach(), -torch.stack(hessian, 1)

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """The information leaves out the second derivatives of h and its rise in β, whose part has a mean of zero."""
        design, sample = self.on_device
        coef = coef.to(sample.weights)
        pulls, curvatures = self.derivatives(sample.observed.kind, *self._geometry(coef), self.weighting)
        pulls *= sample.weights[:, None]
        curvatures *= sample.weights[:, None, None]
        information = coef.new_zeros(self.design.size, self.design.size)
        gradient = coef.new_zeros(self.design.size)
        for rows, *jacobians in chunked_jacobians(design, self._factors(coef)):
            of_h, of_rise = jacobians
            for jacobian, pull, curvature in zip(jacobians, pulls[rows].mT, curvatures[rows].unbind(1), strict=True):
                information.addmm_(jacobian.mT, torch.addcmul(of_h * curvature[:, :1], of_rise, curvature[:, 1:]))
                gradient += pull @ jacobian
        slack = self.cone.slack_size  # of which the data say nothing
        return nn.functional.pad(information, (0, slack, 0, slack)), nn.functional.pad(gradient, (0, slack))

    def searched(self, start: Tensor) -> Maximum:
        """With λ chosen. A `start` from a rough fit is near enough to the maximum to choose the first λ there."""
        brief = copy.copy(self)
        brief.most_passes = min(self.most_passes, _SLIDING_PASSES) if self.design.slides else self.most_passes
        return maximise(brief, start, starts_near=True)

    def finished(self, found: Maximum) -> Maximum:
        """Beside a sharp edge, a sliding chart's quadratic holds only nearby, and λ can cycle. It is then held."""
        if not (found.messages and self.design.slides):
            return found
        return maximise(self, found.coef, as_numpy(found.last.fit.log_lambda), select=False)

    def edf(self, maximum: Maximum) -> float:
        return float(maximum.last.fit.edf[: self.design.size].sum())

    def solution(self, maximum: Maximum) -> Solution:
        size = self.design.size
        given = maximum.last.covariance(unconditional=False)[:size, :size]
        # Most of a chart's λ are rightly infinite. A broad prior on each would blur the density of new responses.
        unconditional = maximum.last.covariance(integrates=False)[:size, :size]
        integrated = maximum.last.covariance()[:size, :size]
        log_lambda = as_numpy(maximum.last.fit.log_lambda)
        return Solution(maximum.coef, given, log_lambda, self.edf(maximum), maximum.messages, unconditional, integrated)
