"""Chooses λ on a quadratic expansion of the likelihood, steps to its maximum, and expands again.

The search for λ then never touches the rows, and needs no derivative of the likelihood above the third. That one
enters as the drift a = ∂ log|H|/∂β, by which the expansion's score gains ½ a·(β − β₀). So where the passes come to
rest, the gradient in log λ is that of the true Laplace score.

A dispersion that is chosen along with β is too small, as RSS/n is. Such coefficients are `restricted`: they too
minimise the Laplace score, which for a normal distribution gives RSS/(n − edf).
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from torchcal.likelihoods.families import Family
from torchcal.penalised import selection
from torchcal.penalised.arrow import Arrow, Factor
from torchcal.penalised.criterion import Criterion, NoMode, Point
from torchcal.penalised.design import Layout
from torchcal.penalised.expansions import Expandable, Expansion
from torchcal.penalised.fit import Fit, reported
from torchcal.penalised.halving import halved
from torchcal.penalised.penalties import Penalties, Penalty, entries_of, pools_of

# Distances are squared, and in standard errors.
_ARRIVED = 1e-5
_NEAR = 1.0  # within this the expansion is good enough to choose λ on in full
_STALLED = 0.01  # at a kink, where the gradient never vanishes
_FAR_PER_ROW = 0.1  # beyond this the expansion is too poor to choose λ on
_MOST_PASSES = 200
_MOST_CHOICES = 60  # then λ is held, in case it cycles between near ties
_MOST_HALVINGS = 50
_ITERATIONS_WHILE_FAR = 4
_HIGHEST_WHILE_FAR = 4.0  # above the balance; a λ that ran to infinity far from the maximum would stay there
_MOST_RESETS = 12  # to that. Later ones would only undo what the last pass chose
_REACHES = (math.inf, 3.0, 0.5)  # how far log λ may fall in a pass, if the information is indefinite
_OPENING = 2  # passes
_LEAST_SWING = 0.2  # the share of the last step that a new one must undo, to be shortened
_LEAST_SHARE = 0.25  # of a step that is so shortened
_DEEPEST = 12.0  # an information that is definite this far down in log λ is taken to be so everywhere


class Anchor(NamedTuple):
    """A normal prior on some columns, so weak that it only keeps them finite where the likelihood levels off."""

    centre: np.ndarray
    precision: np.ndarray


class _Step(NamedTuple):
    change: Tensor
    distance: float
    reach: float  # the largest change in the main predictor

    def runs_away_from(self, last: "_Step") -> bool:
        """Whether the steps gain ever less, and get no shorter."""
        return self.reach > max(0.9 * last.reach, 0.1) and self.distance < 0.6 * last.distance


class _Quadratic(Family):
    """The scale and the reports of a `family`, for a score whose information does not move."""

    quadratic = True

    def __init__(self, family: Family) -> None:
        self.family = family
        self.estimates_scale = family.estimates_scale

    def profile(self, loss: float, unpenalised: int) -> tuple[float, float]:
        return self.family.profile(loss, unpenalised)

    def mean(self, eta: Tensor) -> Tensor:
        return self.family.mean(eta)

    def observed_rows(self, eta: Tensor) -> int:
        return self.family.observed_rows(eta)


class Approximation(Criterion):
    """The score of a log likelihood that is `value` + g·δ − ½ δᵀGδ, at δ from the `centre`. Penalties are diagonal."""

    def __init__(self, search: "_Search", expansion: Expansion, information: Arrow) -> None:
        self.design = search.design
        self.penalties = search.penalties
        self.rotation = search.rotation
        self.name = search.name
        self.family = _Quadratic(search.likelihood.family)
        self.prior = None
        self.centre = search.coef
        self.eta = search.eta
        self.value = expansion.value + search.log_prior(self.centre)
        self.slope = expansion.gradient - search.precision * (self.centre - search.anchor)
        self.gram = information.plus_diagonal(self.design.padding + search.precision)
        self.balance = self.penalties.balance(self.gram.diagonal())
        self.drift = torch.zeros_like(self.centre)

    def factor_at(self, rho: Tensor) -> Factor:
        return Factor(self.penalties.added_to(self.gram, rho.exp()))

    def at(self, rho: Tensor, near: Point | None = None) -> Point:
        factor = self.factor_at(rho)
        coef = self.centre + factor.solve(self.slope - self.penalties.times(rho.exp(), self.centre))
        return _Drifting(self, rho, coef, self.eta, factor)

    def loss(self, lam: Tensor, coef: Tensor, eta: Tensor) -> float:
        step = coef - self.centre
        gain = step @ (self.slope - self.gram.times(step) / 2)
        return float(coef @ self.penalties.times(lam, coef) / 2 - gain) - self.value

    def reporting_factor(self, point: Point) -> Factor:
        return point.factor


class _Drifting(Point):
    def __init__(self, criterion: Approximation, rho: Tensor, coef: Tensor, eta: Tensor, factor: Factor) -> None:
        super().__init__(criterion, rho, coef, eta, factor)
        self.score += float(criterion.drift @ (coef - criterion.centre)) / 2
        self.u = factor.solve(criterion.drift)

    @cached_property
    def t(self) -> Tensor:
        return self.lam * (self.penalties.traces(self.factor.inverse) - self.penalties.forms(self.u, self.coef))

    def hessian_times(self, v: Tensor) -> Tensor:
        du, dcoef = (-self.factor.solve(self.penalties.times(self.lam * v, part)) for part in (self.u, self.coef))
        change = self.penalties.forms(du, self.coef) + self.penalties.forms(self.u, dcoef)
        return super().hessian_times(v) - self.lam * change / 2


def maximise(
    likelihood: Expandable,
    penalties: Sequence[Penalty],
    start: Tensor,
    constants: Sequence[float] = (),
    *,
    restricted: Sequence[int] = (),
    anchor: Anchor | None = None,
    name: Callable[[int], str] = "column {} of X".format,
    max_iterations: int = 1000,
) -> Fit:
    """From predictors near `start`, (rows, predictors), and from these values of the last coefficients."""
    with torch.no_grad():
        search = _Search(likelihood, penalties, restricted, anchor, name)
        search.begin(start, constants)
        return search.run(max_iterations)


class _Search:
    coef: Tensor
    eta: Tensor

    def __init__(
        self,
        likelihood: Expandable,
        penalties: Sequence[Penalty],
        restricted: Sequence[int],
        anchor: Anchor | None,
        name: Callable[[int], str],
    ) -> None:
        self.likelihood = likelihood
        self.design: Layout = likelihood.design
        columns = len(self.design.slot)
        self.penalties = Penalties(entries_of(penalties, columns), self.design)
        self.pools = pools_of(penalties)
        self.rotation = sparse.eye_array(columns, format="csr")
        self.restricted = self.design.tensor(self.design.slot[list(restricted)])
        self.anchor, self.precision = map(self.design.packed, anchor or np.zeros((2, columns)))
        self.name = name

    def log_prior(self, coef: Tensor) -> float:
        return -float(self.precision @ (coef - self.anchor).square()) / 2

    def begin(self, start: Tensor, constants: Sequence[float]) -> None:
        """At the penalised least-squares fit to `start`. It refuses a design that is not identifiable."""
        design = self.design
        offset = self.likelihood.offset
        self.coef = offset.new_zeros(design.size)
        self.eta = offset
        last = slice(design.size - len(constants), design.size)
        is_constant = torch.zeros_like(self.coef)
        is_constant[last] = 1
        weights = self.likelihood.counted[:, None, None] * torch.eye(start.shape[1]).to(start)
        gram = design.gram(weights).plus_diagonal(is_constant)
        slope = design.transposed(self.likelihood.counted[:, None] * (start - offset))
        squares = Approximation(self, Expansion(0.0, slope, gram, lambda: gram), gram)
        squares.require_identified()
        self.coef = squares.factor_at(squares.balance).solve(slope)
        self.coef[last] = self.coef.new_tensor(constants)
        self.eta = offset + design.times(self.coef)

    def run(self, max_iterations: int) -> Fit:
        is_exact = self.likelihood.family.quadratic
        rho: Tensor | None = None
        last = _Step(torch.zeros_like(self.coef), math.inf, math.inf)
        length = 1.0
        has_been_near = False
        iterations = 0
        messages = [f"The coefficients or λ were still moving after {_MOST_PASSES} passes over the data."]
        for number in range(_MOST_PASSES):
            expansion = self.likelihood.expansion(self.eta, self.coef)
            if not (math.isfinite(expansion.value) and expansion.gradient.isfinite().all()):
                raise NoMode("The likelihood or its gradient is not finite. Check the response and the family.")
            is_near = is_exact or last.distance < _NEAR
            holds = rho is None and not is_near and last.distance > _FAR_PER_ROW * len(self.eta)
            criterion, first, floor = self._approximated(
                expansion, rho, is_near or has_been_near or number > _MOST_RESETS
            )
            tilt = torch.zeros_like(self.coef) if holds else self._add_drift(criterion, expansion, first)
            budget = min(max_iterations - iterations, max_iterations if is_near else _ITERATIONS_WHILE_FAR)
            chosen = selection.choose(
                criterion.at(first),
                0 if holds or number > _MOST_CHOICES else budget,
                polish=False,
                pooling=not (holds or has_been_near),
                floor=floor,
            )
            point = chosen.point
            iterations += chosen.iterations
            has_been_near |= is_near
            self.pools = list(point.criterion.pools)

            change = point.coef - self.coef
            move = self.design.times(change)
            pull = point.factor.matrix.times(change) / point.scale
            step = _Step(change, float(change @ pull), float(move[:, 0].abs().max()))
            if step.distance < _ARRIVED and is_near:
                if step.runs_away_from(last):
                    raise criterion.unbounded(change)
                chosen = self._as_observed(chosen, expansion)
                chosen.point.eta = self.eta + move
                messages = chosen.messages + self.likelihood.family.complaints(chosen.point.eta)
                break

            # With few rows to a group, λ and a dispersion each overshoot in answer to the other. A secant finds the
            # share of a step that ends the swing.
            swing = min(float(last.change @ pull) / last.distance, 0) if rho is not None and number > _OPENING else 0
            share = max(length / (1 - swing), _LEAST_SHARE) if swing < -_LEAST_SWING else 1.0
            length = self._advance(point, criterion.value, tilt, move, step.distance, share)
            rho = None if holds else torch.lerp(first, point.rho, share)
            last = step
            if expansion.is_kinked and not holds and length * step.distance < _STALLED:
                point.coef = self.coef
                messages = [] if step.distance < len(self.design.slot) else ["The search stalled at a kink."]
                break
            if not length:
                messages = ["No step raised the likelihood."]
                break
        return reported(chosen._replace(iterations=iterations, messages=messages))

    def _approximated(
        self, expansion: Expansion, rho: Tensor | None, keeps_rho: bool
    ) -> tuple[Approximation, Tensor, Tensor | None]:
        """The criterion, where its search starts, and the lowest log λ at which it can be trusted."""

        def start_of(criterion: Approximation) -> Tensor:
            if rho is None:
                return criterion.balance
            return rho if keeps_rho else rho.minimum(criterion.balance + _HIGHEST_WHILE_FAR)

        observed = Approximation(self, expansion, expansion.information).pooled(self.pools)
        start = start_of(observed)
        for reach in _REACHES:
            if math.isfinite(observed.factor_at(start - min(reach + 1, _DEEPEST)).logdet):
                return observed, start, start - reach
        positive = Approximation(self, expansion, expansion.positive()).pooled(self.pools)
        return positive, start_of(positive), None

    def _add_drift(self, criterion: Approximation, expansion: Expansion, rho: Tensor) -> Tensor:
        """It returns the part of the drift that acts on the restricted coefficients, as a slope of the likelihood."""
        tilt = torch.zeros_like(self.coef)
        if expansion.drift is None:
            return tilt
        factor = criterion.factor_at(rho)
        drift = expansion.drift(factor.inverse).nan_to_num(0, 0, 0)
        if len(self.restricted):
            # As they move, the other coefficients follow their regression on them.
            columns = torch.stack([factor.solve(tilt.index_fill(0, place, 1)) for place in self.restricted])
            tilt[self.restricted] = -torch.linalg.solve(columns[:, self.restricted], columns @ drift) / 2
        criterion.slope = criterion.slope + tilt
        criterion.drift = drift + 2 * tilt
        return tilt

    def _advance(self, point: Point, value: float, tilt: Tensor, move: Tensor, distance: float, share: float) -> float:
        """Along the step to this `point`, up to a `share` of it, while the true likelihood gains on its `value`.

        It returns the share of the step that it took.
        """
        step = point.coef - self.coef

        def penalty(coef: Tensor) -> float:
            return float(coef @ self.penalties.times(point.lam, coef) / 2 - tilt @ (coef - self.coef))

        def attempt(part: float) -> tuple[float, tuple[Tensor, Tensor, float]]:
            length = share * part
            coef = self.coef + length * step
            eta = self.eta + length * move
            return penalty(coef) - self.likelihood.value(eta, coef) - self.log_prior(coef), (coef, eta, length)

        before = penalty(self.coef) - value
        found = halved(attempt, before, tries=_MOST_HALVINGS, gain=0.1 * share * distance * point.scale, size=len(move))
        if found is None:
            return 0.0
        self.coef, self.eta, length = found
        return length

    def _as_observed(self, chosen: selection.Selection, expansion: Expansion) -> selection.Selection:
        """With the observed information, for the covariance, even if the search has used its stand-in."""
        point = chosen.point
        observed = Approximation(self, expansion, expansion.information).pooled(self.pools)
        factor = observed.factor_at(point.rho)
        if math.isfinite(factor.logdet):
            return chosen._replace(point=_Drifting(observed, point.rho, point.coef, point.eta, factor))
        return chosen._replace(
            messages=["The likelihood has no clear maximum: the data cannot tell its parameters apart."]
        )
