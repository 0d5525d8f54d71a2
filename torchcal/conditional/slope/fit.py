"""The marginal-slope likelihoods, and their penalised maximum by Gauss-Newton steps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, copied_to
from torchcal.conditional.slope.design import ALL, Chosen, IndexRows, Risk, Scores, SlopeDesign
from torchcal.conditional.transformation.links import NORMAL
from torchcal.conditional.transformation.response import Kind
from torchcal.internals import tree_map
from torchcal.likelihoods.densities import log_normal_cdf, normal_hazard
from torchcal.penalised import reduced
from torchcal.penalised.penalties import entries_of
from torchcal.penalised.reduced import Reducible

_MOST_PASSES = 200
_SEPARATING_MOVE = 0.02  # of some η, by a step that no longer changes the likelihood


class Piece(NamedTuple):
    """One predictor's part in the weighted log likelihood of the `chosen` rows."""

    chosen: Chosen
    jacobian: Tensor
    slope: Tensor
    information: Tensor
    by_shift: float  # the predictor's derivative in rᵀz
    by_c: Tensor  # and in c


def gradient_of(pieces: Iterable[Piece]) -> Tensor:
    return torch.stack([piece.slope @ piece.jacobian for piece in pieces]).sum(0)


@dataclass
class Binary:
    """log Φ(±η)"""

    rows: IndexRows
    y: Tensor
    weights: Tensor

    def log_probs(self, at: Risk) -> Tensor:
        return log_normal_cdf((2 * self.y - 1) * at.eta(at.index(self.rows)))

    def pieces(self, at: Risk) -> list[Piece]:
        q = at.index(self.rows)
        sign = 2 * self.y - 1
        x = -sign * at.eta(q)
        hazard = normal_hazard(x)
        information = self.weights * hazard * (hazard - x)
        return [Piece(ALL, at.jacobian(q, self.rows), self.weights * sign * hazard, information, 1, q)]


@dataclass
class Survival:
    """log φ(η) η′ at an event or log Φ(−η) when censored, less log Φ(−η) at entry for the rows that enter late."""

    rows: IndexRows
    weights: Tensor
    events: Tensor  # the numbers of the rows that end in one
    rates: Tensor  # the ramps' derivatives there
    late: Tensor  # the numbers of the rows that enter after time 0
    entry: IndexRows  # those rows, at that time

    def log_probs(self, at: Risk) -> Tensor:
        eta = at.eta(at.index(self.rows))
        at_events = self._log_events(at, eta[..., self.events])
        at_entry = log_normal_cdf(-at.eta(at.index(self.entry), self.late))
        leading = eta.shape[:-1]
        at_exit = log_normal_cdf(-eta).scatter(-1, self.events.expand(*leading, -1), at_events)
        return at_exit.index_add(-1, self.late, -at_entry.expand(*leading, -1))

    def _log_events(self, at: Risk, eta: Tensor) -> Tensor:
        rate = at.c[..., self.events] * (self.rates @ at.design.steps(at.coef)[..., None])[..., 0]
        return rate.log() + NORMAL.log_density(eta)

    def pieces(self, at: Risk) -> list[Piece]:
        return [self._at_exit(at), self._log_rate(at), self._at_entry(at)]

    def _at_exit(self, at: Risk) -> Piece:
        q = at.index(self.rows)
        eta = at.eta(q)
        hazard = normal_hazard(eta)
        slope = -hazard.index_copy(0, self.events, eta[self.events])
        information = (hazard * (hazard - eta)).index_fill(0, self.events, 1)
        return Piece(ALL, at.jacobian(q, self.rows), self.weights * slope, self.weights * information, 1, q)

    def _log_rate(self, at: Risk) -> Piece:
        design = at.design
        c = at.c[self.events]
        weights = self.weights[self.events]
        in_steps = self.rates @ design.step_jacobian(at.coef) / (self.rates @ design.steps(at.coef))[:, None]
        in_index = nn.functional.pad(in_steps, (design.terms.size, 0))
        jacobian = at.with_slopes(in_index, at.c_slope[self.events] / c[:, None], self.events)
        return Piece(self.events, jacobian, weights, weights, 0, 1 / c)

    def _at_entry(self, at: Risk) -> Piece:
        q = at.index(self.entry)
        eta = at.eta(q, self.late)
        hazard = normal_hazard(eta)
        slope = self.weights[self.late] * hazard
        return Piece(self.late, at.jacobian(q, self.entry, self.late), slope, -slope * (hazard - eta), 1, q)


@dataclass
class GroupedSurvival(Survival):
    """Events are recorded at the end of a period, and give log(Φ(η) − Φ(η at its start))."""

    start: IndexRows  # the rows with events, at that start
    is_first: Tensor  # whether it is time 0, where η is −∞

    def _log_events(self, at: Risk, eta: Tensor) -> Tensor:
        before = at.eta(at.index(self.start), self.events)
        kind = torch.where(self.is_first, Kind.BELOW, Kind.BETWEEN)
        return NORMAL.log_probs(kind, torch.where(self.is_first, eta, before), eta - before)

    def pieces(self, at: Risk) -> list[Piece]:
        """An event's information in its two η is split among each of them and their difference."""
        events = self.events
        weights = self.weights[events]
        leaving = self._at_exit(at)
        q_start = at.index(self.start)
        q_end = leaving.by_c[events]
        start, end = (at.eta(q, events) for q in (q_start, q_end))
        log_prob = self._log_events(at, end)
        on_end = (NORMAL.log_density(end) - log_prob).exp()
        on_start = (NORMAL.log_density(start) - log_prob).exp().masked_fill(self.is_first, 0)
        leaving.slope[events] = weights * on_end
        leaving.information[events] = weights * on_end * (on_end - on_start + end)
        of_start = at.jacobian(q_start, self.start, events)
        of_gain = leaving.jacobian[events] - of_start
        return [
            leaving,
            Piece(events, of_start, -weights * on_start, weights * on_start * (on_start - on_end - start), 1, q_start),
            Piece(events, of_gain, torch.zeros_like(weights), weights * on_start * on_end, 0, q_end - q_start),
            self._at_entry(at),
        ]


class Optimum(NamedTuple):
    at: Risk
    pieces: list[Piece]
    information: Tensor
    penalty: Tensor  # its diagonal, which is all of it
    log_lambda: np.ndarray
    last: reduced.Step
    messages: list[str]
    device: torch.device  # where the passes ran, and where those of a refit will

    def residuals(self) -> Tensor:
        """(rows,): the derivative of each row's weighted log likelihood in its η."""
        total = torch.zeros_like(self.at.c)
        for piece in self.pieces:
            total[piece.chosen] += piece.by_shift * piece.slope
        return total


class _SlopeLikelihood(Reducible):
    tolerance = 1e-6
    most_passes = _MOST_PASSES
    remedy = "The covariates or the scores may separate the outcomes."

    def __init__(
        self, design: SlopeDesign, outcome: Binary | Survival, R: Tensor, scores: Scores, device: torch.device
    ) -> None:
        self.design, self.R, self.scores = copied_to(device, (design, R, scores))
        self.outcome = replace(outcome, **copied_to(device, vars(outcome)))
        self.penalties = design.penalties()
        self.pieces: list[Piece] = []  # of the latest pass

    def risk(self, coef: Tensor) -> Risk:
        return Risk(self.design, coef.to(self.R), self.R, self.scores)

    def describe(self, column: int) -> str:
        return self.design.describe(column)

    def log_likelihood(self, coef: Tensor) -> float:
        return float(self.outcome.weights @ self.outcome.log_probs(self.risk(coef)))

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        self.pieces = self.outcome.pieces(self.risk(coef))
        information = [piece.jacobian.mT * piece.information @ piece.jacobian for piece in self.pieces]
        return torch.stack(information).sum(0), gradient_of(self.pieces)

    def complaints(self, last_step: Tensor) -> list[str]:
        jacobian = self.pieces[0].jacobian
        last_step = last_step.to(jacobian)
        if (jacobian @ last_step).abs().max() <= _SEPARATING_MOVE:
            return []
        culprit = self.describe(int((last_step.abs() * jacobian.abs().amax(0)).argmax()))
        return [f"The likelihood keeps rising along {culprit}: this is perfect separation."]


def maximise(
    design: SlopeDesign,
    outcome: Binary | Survival,
    R: Tensor,
    scores: Scores,
    device: torch.device,
    start: Optimum | None = None,
) -> Optimum:
    """The passes over the rows run on the `device`. The arguments and the result are on the CPU."""
    likelihood = _SlopeLikelihood(design, outcome, R, scores, device)
    if start is None:
        found = reduced.maximise(likelihood, R.new_zeros(design.size))
    else:
        found = reduced.maximise(likelihood, start.at.coef, start.log_lambda)
    log_lambda = as_numpy(found.last.fit.log_lambda)
    entries = entries_of(likelihood.penalties, design.size)
    penalty = as_tensor(np.bincount(entries.row, np.exp(log_lambda)[entries.axis] * entries.value, design.size))
    at = Risk(design, found.coef, R, scores)
    pieces = tree_map(lambda leaf: leaf.cpu() if isinstance(leaf, Tensor) else leaf, likelihood.pieces)
    return Optimum(at, pieces, found.last.information, penalty, log_lambda, found.last, found.messages, device)
