"""Minimises the score over ρ = log λ: Fellner-Schall steps on the atoms' axes, and Newton steps on the border's.

Wood and Fasiolo (2017), Biometrics 73, 1071, derive the Fellner-Schall step for general penalised likelihoods.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.penalised.criterion import NoMode, Point
from torchcal.penalised.halving import halved
from torchcal.progress import progress_bar

TOLERANCE = 1e-3  # on every projected gradient
BOX = -60.0, 30.0  # about the ρ at which a penalty is as strong as the data; precise data need a very small λ
DENSE_BELOW = 64  # fewer axes than this all take Newton steps
_CAP = 5.0
_HALVINGS = 8
_FLAT = 1e-6  # a gradient this small has nothing more to gain from λ → ∞ or λ → 0
_PATIENCE = 25  # iterations between checks that the likelihood has a maximum to approach
_POLISH = 8  # iterations that may follow convergence
_OPENING = 2  # iterations before the first Newton step, which is poor far from the optimum


class Selection(NamedTuple):
    point: Point
    gradient: Tensor  # projected on the bounds
    iterations: int
    messages: list[str]


def select(
    point: Point, lower: Tensor, upper: Tensor, max_iterations: int, progress: bool = False, polish: bool = True
) -> Selection:
    """With `polish`, the dense path goes well below the tolerance, since Newton's last steps cost little."""
    dense = len(point.rho) < DENSE_BELOW
    family = point.criterion.family
    coupled = torch.arange(len(point.rho)) if dense else point.penalties.border_axes
    spare = _POLISH if dense and polish else 0
    stride = _Stride(point.rho)
    cause = f"It used all {max_iterations} iterations."
    with progress_bar("smoothing", None, progress) as bar:
        for iteration in range(max_iterations + 1):
            g = point.gradient
            blocked = ((point.rho <= lower) & (g > 0)) | ((point.rho >= upper) & (g < 0))
            g = g.masked_fill(blocked, 0)
            spare -= int((g.abs() < TOLERANCE).all())
            if spare < 0 or (g.abs() < TOLERANCE / 100).all() or iteration == max_iterations:
                break
            if iteration % _PATIENCE == _PATIENCE - 1 and family.complaints(point.eta):
                break
            resting = blocked | ((g.abs() < _FLAT) & ((g <= 0) | (point.pseudo.d < 100 * _FLAT)))
            plain = fellner_schall(point).masked_fill(resting, 0)
            step = stride(point.rho, plain)
            axes = coupled[~resting[coupled]]
            if iteration >= _OPENING and 0 < len(axes) < DENSE_BELOW:
                with suppress(NoMode):
                    step[axes] = newton(point, axes)  # in place of the other step: their sum would overshoot
            if not (step.isfinite().all() and g.isfinite().all()):
                cause = "A step was not finite."
                break
            better = _search(point, step, lower, upper) or _search(point, plain, lower, upper)
            if better is None:
                cause = "No step lowered the score."
                break
            point = better
            bar.set_postfix_str(f"largest gradient {float(g.abs().max()):.1e}", refresh=False)
            bar.update()
    if (complaints := family.complaints(point.eta)) or (g.abs() < TOLERANCE).all():
        return Selection(point, g, iteration, complaints)
    worst = int(g.abs().argmax())
    return Selection(point, g, iteration, [f"{cause} The gradient in log λ[{worst}] is {float(g[worst]):.2g}."])


def fellner_schall(point: Point) -> Tensor:
    """log(1 − 2g/q), capped. A prior adds to q, so that the step cannot jump across it."""
    prior = point.prior_gradient.clamp(min=0) + point.prior_hessian_times(torch.ones_like(point.rho)).clamp(min=0)
    q = (point.q + 2 * prior).clamp(min=1e-300)
    return (-2 * point.gradient / q).clamp(min=-1).log1p().clamp(-_CAP, _CAP)


def newton(point: Point, axes: Tensor) -> Tensor:
    """The step on these axes alone, from one Hessian-vector product for each."""
    columns = [point.hessian_times(torch.zeros_like(point.rho).index_fill_(0, axis, 1))[axes] for axis in axes]
    hessian = torch.stack(columns)
    g = point.gradient[axes]
    if not hessian.isfinite().all():
        return torch.full_like(g, torch.nan)
    values, vectors = torch.linalg.eigh((hessian + hessian.mT) / 2)
    # Negative curvature is reflected. The ridge bounds the step along flat axes, and vanishes at the optimum.
    ridge = g.abs() / _CAP + 1e-12 * (1 + values.abs().max())
    step = -torch.linalg.solve(vectors * values.abs() @ vectors.mT + ridge.diag(), g)
    return step / (step.abs().max() / _CAP).clamp(min=1)


class _Stride:
    """Lengthens the steps of axes that crawl, by each one's secant to where its step would vanish.

    Among many atoms some always have a nearly flat score, on which plain steps take hundreds of iterations.
    """

    def __init__(self, rho: Tensor) -> None:
        self.rho = rho
        self.step = torch.zeros_like(rho)
        self.gain = torch.ones_like(rho)

    def __call__(self, rho: Tensor, step: Tensor) -> Tensor:
        secant = (rho - self.rho) / (self.step - step)
        gain = torch.where(secant > 0, secant, torch.inf).minimum(3 * self.gain).clamp(min=1)
        gain = gain.minimum((1 / step.abs()).clamp(min=1))  # a longer stride could cross a shallow minimum
        self.gain = torch.where((rho == self.rho) | (step == 0), 1.0, gain)
        self.rho = rho
        self.step = step
        return self.gain * step


def _search(point: Point, step: Tensor, lower: Tensor, upper: Tensor) -> Point | None:
    def attempt(length: float) -> tuple[float, Point | None]:
        try:
            trial = point.criterion.at((point.rho + length * step).clamp(lower, upper), point)
        except NoMode:
            return math.inf, None
        return trial.score, trial

    return halved(attempt, point.score, tries=_HALVINGS + 1, size=len(point.eta))
