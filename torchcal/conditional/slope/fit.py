"""The marginal-slope likelihoods, and their penalised maximum.

Each Gauss-Newton step reduces the rows to a quadratic in the coefficients, on which `reml` chooses the smoothness.
"""

import warnings
from dataclasses import dataclass
from math import log, pi
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import erfcx, log_ndtr
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.conditional.slope.design import Predictor, Rows, Scores, SlopeDesign
from torchcal.errors import ConvergenceWarning
from torchcal.smoothing import Family, Penalty, reml

_MOST_STEPS, _MOST_HALVINGS = 200, 40
_STEPS_THAT_SELECT = 30  # then λ is held, in case it cycles between near ties
_DECREMENT = 1e-6


class Piece(NamedTuple):
    """One predictor's part in the weighted log likelihood of the `chosen` rows."""

    chosen: Any
    jacobian: np.ndarray
    slope: np.ndarray
    information: np.ndarray
    by_shift: float  # the predictor's derivative in rᵀz
    by_c: np.ndarray


def hazard(x: np.ndarray) -> np.ndarray:
    """φ(x) / Φ(−x)"""
    return (2 / pi) ** 0.5 / erfcx(x / 2**0.5)


@dataclass
class Binary:
    """log Φ(±η)"""

    rows: Rows
    y: np.ndarray
    weights: np.ndarray

    def log_likelihood(self, at: Predictor) -> float:
        return self.weights @ log_ndtr((2 * self.y - 1) * at.eta(at.design.index(at.coef, self.rows)))

    def pieces(self, at: Predictor) -> list[Piece]:
        q, sign = at.design.index(at.coef, self.rows), 2 * self.y - 1
        h = hazard(x := -sign * at.eta(q))
        return [
            Piece(slice(None), at.jacobian(q, self.rows), self.weights * sign * h, self.weights * h * (h - x), 1, q)
        ]


@dataclass
class Survival:
    """log φ(η) η′ at an event or log Φ(−η) when censored, less log Φ(−η) at entry for the rows that enter `late`."""

    rows: Rows
    event: np.ndarray
    weights: np.ndarray
    rates: np.ndarray  # the ramps' derivatives, at the events
    late: np.ndarray
    entry: Rows

    def log_likelihood(self, at: Predictor) -> float:
        eta, w, event = at.eta(at.design.index(at.coef, self.rows)), self.weights, self.event
        rate = at.c[event] * (self.rates @ at.design.steps(at.coef))
        at_entry = log_ndtr(-at.eta(at.design.index(at.coef, self.entry), self.late))
        density = np.log(rate) - (eta[event] ** 2 + log(2 * pi)) / 2
        return w[event] @ density + w[~event] @ log_ndtr(-eta[~event]) - w[self.late] @ at_entry

    def pieces(self, at: Predictor) -> list[Piece]:
        q, q0 = (at.design.index(at.coef, rows) for rows in (self.rows, self.entry))
        eta, eta0, w, event, late = at.eta(q), at.eta(q0, self.late), self.weights, self.event, self.late
        h, h0, steps = hazard(eta), hazard(eta0), at.design.steps(at.coef)
        slope, information = -np.where(event, eta, h), np.where(event, 1, h * (h - eta))
        in_steps = self.rates @ (steps[:, None] * at.design.mixing) / (self.rates @ steps)[:, None]
        in_index = np.c_[np.zeros((len(in_steps), at.design.edges[0])), in_steps]
        log_rate = at.with_slopes(in_index, at.c_slope[event] / at.c[event, None], event)
        return [
            Piece(slice(None), at.jacobian(q, self.rows), w * slope, w * information, 1, q),
            Piece(event, log_rate, w[event], w[event], 0, 1 / at.c[event]),
            Piece(late, at.jacobian(q0, self.entry, late), w[late] * h0, -w[late] * h0 * (h0 - eta0), 1, q0),
        ]


class Optimum(NamedTuple):
    at: Predictor
    pieces: list[Piece]
    information: np.ndarray
    penalty: np.ndarray  # its diagonal, which is all of it
    log_lambda: np.ndarray | None
    messages: list[str]


class _UnitGaussian(Family):
    quadratic = True

    def __init__(self, y: np.ndarray) -> None:
        self.origin = as_tensor(y)[:, None]

    def log_prob(self, eta: Tensor) -> Tensor:
        return -eta[:, 0].square() / 2

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        return [-eta, -eta.new_ones(len(eta), 1, 1)]


def maximise(
    design: SlopeDesign, outcome: Binary | Survival, R: np.ndarray, scores: Scores, start: Optimum | None = None
) -> Optimum:
    penalties = design.penalties()
    diagonals = _diagonals(penalties, design.edges[-1])
    at = Predictor(design, start.at.coef if start else np.zeros(design.edges[-1]), R, scores)
    value, log_lambda, is_near = outcome.log_likelihood(at), start.log_lambda if start else None, start is not None
    for iteration in range(_MOST_STEPS):
        pieces = outcome.pieces(at)
        gradient = sum(piece.slope @ piece.jacobian for piece in pieces)
        root, pull = _root(sum(p.jacobian.T * p.information @ p.jacobian for p in pieces), gradient)
        select = iteration < _STEPS_THAT_SELECT
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            # A λ that ran to infinity far from the optimum would stay there, so it starts afresh until near.
            fit = reml(
                root,
                None,
                penalties,
                _UnitGaussian(root @ at.coef + pull),
                log_lambda=log_lambda if is_near or not select else None,
                select=select and bool(penalties),
                progress=False,
                name=design.describe,
            )
        log_lambda, step, penalty = fit.log_lambda, fit.coef - at.coef, np.exp(fit.log_lambda) @ diagonals
        decrement, messages = np.square(root @ step).sum() + penalty @ step**2, list(fit.messages)
        if decrement < _DECREMENT:
            if abs(pieces[0].jacobian @ step).max() > 0.02:
                culprit = design.describe(int(np.argmax(abs(step) * abs(pieces[0].jacobian).max(0))))
                messages.append(f"The likelihood keeps rising along {culprit}: this is perfect separation.")
            break
        is_near, before = decrement < 10, value - penalty @ at.coef**2 / 2
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            with np.errstate(all="ignore"):
                trial = Predictor(design, at.coef + length * step, R, scores)
                value = outcome.log_likelihood(trial)
            if np.inf > value - penalty @ trial.coef**2 / 2 >= before + 0.2 * length * decrement - 1e-13 * abs(before):
                break
        else:
            messages.append("No step raised the likelihood.")
            break
        at = trial
    else:
        messages.append(f"It used all {_MOST_STEPS} steps. The covariates or the scores may separate the outcomes.")
    return Optimum(at, pieces, root.T @ root, penalty, log_lambda, messages)


def _diagonals(penalties: list[Penalty], size: int) -> np.ndarray:
    """(λ, coefficients)"""
    rows = []
    for S, start, copies in penalties:
        diagonal = sparse.csr_array(S).diagonal()
        for first in start + len(diagonal) * np.arange(copies):
            rows.append(np.pad(diagonal, (first, size - first - len(diagonal))))
    return np.reshape(rows, (-1, size))


def _root(information: Any, gradient: Any) -> tuple[np.ndarray, np.ndarray]:
    """B and f with BᵀB the information and Bᵀf the gradient. Negative curvature, from late entry, is reflected."""
    size = np.sqrt(abs(information.diagonal()))
    inverse = np.divide(1, size, out=np.zeros_like(size), where=size > 0)
    values, vectors = np.linalg.eigh(information * inverse * inverse[:, None])
    kept = abs(values) > 1e-13 * abs(values).max()
    roots, vectors = np.sqrt(abs(values[kept])), vectors[:, kept].T
    return roots[:, None] * vectors * size, vectors @ (gradient * inverse) / roots
