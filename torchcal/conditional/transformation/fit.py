"""Maximises Σ w (−h²/2 + log h′) with penalties, inside the cone in which h increases.

Each pass over the rows reduces them to a quadratic in the coefficients, on which `reml` chooses λ and takes the step.
The cone enters as a logarithmic barrier: a few pseudo-observations of the slope, spread over its faces.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.conditional.transformation.design import ChartDesign, Rows
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.smoothing import Family, Fit, reml

_BARRIER = 2.0  # pseudo-observations in all
_LEAST_BARRIER = 1e-5  # as a share of the rows; with less, the optimum can be too near a face to resolve
_DECREMENT = 1e-8
_NEAR, _SETTLED = 1.0, 0.01  # decrements below which λ is chosen, and below which a new λ changed nothing
_MOST_PASSES, _MOST_HALVINGS = 60, 30
_ENTRIES_PER_CHUNK = 2**17


class Solution(NamedTuple):
    coef: Tensor  # followed by the cone's slack
    covariance: Tensor
    log_lambda: np.ndarray
    edf: float
    messages: list[str]


class _Reduced(Family):
    """Standard normal rows that stand for the data, and then the barrier's."""

    def __init__(self, normal: int, weight: float) -> None:
        self.normal, self.weight = normal, weight

    def log_prob(self, eta: Tensor) -> Tensor:
        return torch.cat([-eta[: self.normal, 0].square() / 2, self.weight * eta[self.normal :, 0].log()])

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        z, inverse = eta[: self.normal, 0], 1 / eta[self.normal :, 0]
        normal = -z, -torch.ones_like(z), torch.zeros_like(z), torch.zeros_like(z)
        return [
            torch.cat([normal[i], self.weight * factor * inverse ** (i + 1)]).reshape(-1, *[1] * (i + 1))
            for i, factor in enumerate((1, -1, 2, -6)[:order])
        ]


class Objective:
    def __init__(self, design: ChartDesign, rows: Rows, weights: Tensor) -> None:
        self.design, self.rows, self.weights = design, rows, weights
        cone, self.slack = design.cone()
        self.cone = 1e-3 * cone  # a constant to the barrier; small, so that `reml` judges steps by the data's rows
        rows_in_all = float(weights.sum())
        free = int((self.precision(np.zeros(design.size))[: design.starts[-1]] == 0).sum())
        if rows_in_all < free + 1:
            raise InputError(f"The formula has {free} unpenalised coefficients, too many for {rows_in_all:g} rows.")
        # The weights on log h′ add up to n − free, as in REML, so that fitting the location does not shrink the scale.
        barrier = min(max(_BARRIER, _LEAST_BARRIER * rows_in_all), (rows_in_all - free) / 10)
        self.face_weight, self.slope_share = barrier / len(cone), 1 - (free + barrier) / rows_in_all

    def chunks(self) -> Iterator[tuple[Rows, Tensor]]:
        length = max(256, _ENTRIES_PER_CHUNK // self.design.size)
        for *parts, weights in zip(*(part.split(length) for part in (*self.rows, self.weights)), strict=True):
            yield Rows(*parts), weights

    def scores(self, rows: Rows, coef: Tensor) -> tuple[Tensor, Tensor]:
        h, slope = self.design.times(rows, coef[: self.design.size])
        return h + rows.shift, slope + self.design.chart.floor

    def start(self) -> Tensor:
        """The Gaussian additive model, which also refuses a formula that is not identifiable."""
        design, location = self.design, int(self.design.starts[-1])
        penalties = [penalty for penalty in design.penalties if penalty.start < location]
        X, y = as_numpy(self.rows.covariates[:, :location]), as_numpy(self.rows.value[:, 1])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = reml(X, y, penalties, weights=as_numpy(self.weights), progress=False, name=design.describe)
        coef = torch.zeros(design.size, dtype=torch.float64)
        coef[: location + 1] = as_tensor(np.r_[-fit.coef, 1] * (float(self.weights.mean()) / fit.scale) ** 0.5)
        return torch.cat([coef, self.slack @ coef])

    def loss(self, coef: Tensor, precision: Tensor) -> float:
        total = precision @ coef.square() / 2 - self.face_weight * (self.cone @ coef).log().sum()
        for rows, weights in self.chunks():
            h, slope = self.scores(rows, coef)
            total += weights @ (h.square() / 2 - self.slope_share * (slope * self.design.chart.span).log())
        return float(total)

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """R and r, such that the log likelihood at coef + δ is about −|R δ + r|²/2 and a constant."""
        size = self.design.size
        gram, gradient = coef.new_zeros(size, size), coef.new_zeros(size)
        for rows, weights in self.chunks():
            (h, slope), root = self.scores(rows, coef), weights.sqrt()
            slope_root = root * self.slope_share**0.5
            A, B = self.design.matrices(
                rows._replace(value=rows.value * root[:, None], slope=rows.slope * (slope_root / slope)[:, None])
            )
            gram.addmm_(A.mT, A).addmm_(B.mT, B)
            gradient += (root * h) @ A - slope_root @ B
        norms = gram.diagonal().sqrt()
        norms = norms.masked_fill(norms == 0, 1)
        values, vectors = torch.linalg.eigh(gram / norms / norms[:, None])
        kept = values > 1e-15 * values[-1]
        roots, vectors = values[kept].sqrt(), vectors[:, kept].mT
        R = roots[:, None] * vectors * norms * (gram.diagonal() > 0)
        return torch.nn.functional.pad(R, (0, len(coef) - size)), vectors @ (gradient / norms) / roots

    def precision(self, log_lambda: np.ndarray) -> Tensor:
        """The diagonal of Σ λⱼSⱼ, which is all there is of it."""
        diagonal, lambdas = np.zeros(self.cone.shape[1]), iter(np.exp(log_lambda))
        for S, start, copies in self.design.penalties:
            for first in start + S.shape[0] * np.arange(copies):
                diagonal[first : first + S.shape[0]] += next(lambdas) * S.diagonal()
        return torch.from_numpy(diagonal)

    def step(self, coef: Tensor, log_lambda: Any, select: bool) -> tuple[Fit, Tensor, float]:
        """The fit to the quadratic, the step to it, and that step's squared length in standard errors."""
        R, r = self.quadratic(coef)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = reml(
                as_numpy(torch.cat([R, self.cone])),
                None,
                self.design.penalties,
                _Reduced(len(R), self.face_weight),
                offset=np.r_[as_numpy(r - R @ coef), np.zeros(len(self.cone))],
                log_lambda=log_lambda,
                select=select,
                coef=coef,
                progress=False,
                name=self.design.describe,
            )
        step = as_tensor(fit.coef) - coef
        return fit, step, float((R @ step).square().sum())

    def advanced(self, coef: Tensor, step: Tensor, log_lambda: np.ndarray) -> Tensor:
        precision = self.precision(log_lambda)
        before = self.loss(coef, precision)
        for halvings in range(_MOST_HALVINGS):
            if self.loss(trial := coef + step / 2**halvings, precision) <= before + 1e-12 * abs(before):
                return trial
        return coef

    def solve(self, coef: Tensor | None = None, log_lambda: np.ndarray | None = None) -> Solution:
        """From the Gaussian model with λ chosen, or from `coef` with λ given."""
        settled, near, messages = coef is not None, True, list[str]()
        if coef is None:
            coef = self.start()
        for _ in range(_MOST_PASSES):
            select = near and not settled
            fit, step, decrement = self.step(coef, log_lambda, select)
            if select:
                settled, messages = decrement < _SETTLED, fit.messages
            log_lambda, near = fit.log_lambda, decrement < _NEAR
            if decrement < _DECREMENT and settled:
                coef = coef + step
                break
            coef = self.advanced(coef, step, fit.log_lambda)
        else:
            messages = [
                *messages,
                f"The coefficients or λ were still moving after {_MOST_PASSES} passes over the data.",
            ]
        size = self.design.size
        covariance = as_tensor(fit.local.toarray() + fit.root @ fit.root.T)[:size, :size]
        return Solution(coef, covariance, fit.log_lambda, float(fit.edf[:size].sum()), messages)

    def without(self, left_out: Tensor, solution: Solution) -> Solution:
        """The fit to the other rows, with the same λ."""
        others = Objective(self.design, Rows(*(part[~left_out] for part in self.rows)), self.weights[~left_out])
        return others.solve(solution.coef, solution.log_lambda)

    def leave_one_out(self, solution: Solution) -> tuple[Tensor, Tensor]:
        """Each row's h and h′ under the fit without it, by one Newton step."""
        parts = []
        for rows, weights in self.chunks():
            h, slope = self.scores(rows, solution.coef)
            value, derivative = self.design.matrices(rows)
            X = torch.stack([value, derivative / slope[:, None]], 1)
            leverage = weights[:, None, None] * (X @ solution.covariance @ X.mT)
            pull = leverage @ torch.stack([h, -torch.ones_like(h)], 1)[..., None]
            change = torch.linalg.solve_ex(torch.eye(2) - leverage, pull).result[..., 0]
            is_near = (change[:, 1].abs() < 0.5) & (leverage[:, 0, 0] < 0.9)
            parts.append(torch.stack([h + change[:, 0], slope * (1 + change[:, 1]), is_near]))
        h, slope, is_near = torch.cat(parts, 1)
        for row in torch.nonzero(is_near == 0)[:, 0]:  # too far for one step
            left_out = torch.arange(len(h)) == row
            rows = Rows(*(part[left_out] for part in self.rows))
            h[left_out], slope[left_out] = self.scores(rows, self.without(left_out, solution).coef)
        return h, slope
