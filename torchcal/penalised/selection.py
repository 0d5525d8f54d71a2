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
from torchcal.penalised.pooling import Pool
from torchcal.progress import progress_bar

TOLERANCE = 1e-3  # on every projected gradient
BOX = -60.0, 30.0  # about the ρ at which a penalty is as strong as the data; precise data need a very small λ
DENSE_BELOW = 64  # fewer axes than this all take Newton steps
_CAP = 5.0  # on a step in log λ, beyond which the score is far from its expansion
_HALVINGS = 8
_FLAT = 1e-6  # a gradient this small has nothing more to gain from λ → ∞ or λ → 0
_PATIENCE = 25  # iterations between checks that the likelihood has a maximum to approach
_POLISH = 8  # iterations that may follow convergence
_POOLING_ROUNDS = 8
_ROUGH_ITERATIONS = 7
_DAMPING = 0.6  # of the later changes in a pool's spread, which tend to overshoot
_ROUGH = 0.02  # the tolerance of a search whose pools' spreads are still to change
_SAME_SPREAD = 0.1  # relative
_OPENING = 2  # iterations before the first Newton step, which is poor far from the optimum


class Selection(NamedTuple):
    point: Point
    gradient: Tensor  # projected on the bounds
    iterations: int
    messages: list[str]


def choose(
    point: Point,
    max_iterations: int,
    progress: bool = False,
    *,
    polish: bool = True,
    pooling: bool = True,
    floor: Tensor | None = None,
) -> Selection:
    """From this `point`, within the usual bounds and above a `floor`.

    With `pooling`, it takes turns with the spreads of its criterion's pools.
    """
    balance = point.criterion.balance
    lower = (balance + BOX[0]).minimum(point.rho)
    lower = lower if floor is None else lower.maximum(floor)
    upper = (balance + BOX[1]).maximum(point.rho)
    used = 0
    for turn in range(_POOLING_ROUNDS if pooling and point.criterion.pools else 0):
        rough = select(point, lower, upper, min(_ROUGH_ITERATIONS, max_iterations - used), tolerance=_ROUGH)
        used += rough.iterations
        point = with_estimated_pools(rough.point, share=1 if turn < 2 else _DAMPING)
        pairs = zip(point.criterion.pools, rough.point.criterion.pools, strict=True)
        if all(math.isclose(new.spread, old.spread, rel_tol=_SAME_SPREAD) for new, old in pairs):
            break
    chosen = select(point, lower, upper, max_iterations - used, progress, polish)
    return chosen._replace(iterations=used + chosen.iterations)


def with_estimated_pools(point: Point, share: float = 1) -> Point:
    """The spreads go this `share` of the way to their estimates."""
    pools = []
    for pool in point.criterion.pools:
        members = torch.zeros_like(point.rho)
        members[pool.axes] = 1
        spread = pool.likeliest_spread(point.rho, point.gradient - point.prior_gradient, point.information(members))
        pools.append(Pool(pool.axes, spread**share * pool.spread ** (1 - share)))
    return point.under(point.criterion.pooled(pools)) if pools else point


def _is_dense(point: Point) -> bool:
    count = len(point.rho)
    return count < DENSE_BELOW and (not point.criterion.pools or len(point.penalties.border_axes) == count)


def joint_directions(point: Point) -> Tensor:
    """(directions, axes), of zeros and ones: the changes of ρ that are too coupled to be taken atom by atom.

    They are the axes of the border, if those are few, and the other axes of each pool as one.
    """
    axes = torch.arange(len(point.rho), device=point.rho.device)
    single = axes if _is_dense(point) else point.penalties.border_axes
    if len(single) >= DENSE_BELOW:
        single = single[:0]
    pools = point.criterion.pools
    directions = point.rho.new_zeros(len(single) + len(pools), len(point.rho))
    for row, pool in enumerate(pools, len(single)):
        directions[row, pool.axes] = 1
    directions[:, single] = 0
    directions[axes[: len(single)], single] = 1
    return directions[directions.any(1)]


def select(
    point: Point,
    lower: Tensor,
    upper: Tensor,
    max_iterations: int,
    progress: bool = False,
    polish: bool = True,
    tolerance: float = TOLERANCE,
) -> Selection:
    """With `polish`, the dense path goes well below the tolerance, since Newton's last steps cost little."""
    family = point.criterion.family
    joint = joint_directions(point)
    spare = _POLISH if _is_dense(point) and polish else 0
    is_alone = _precision(point) == 0
    stride = _Stride(point.rho)
    cause = f"It used all {max_iterations} iterations." if max_iterations else "The search for λ did not settle."
    with progress_bar("smoothing", None, progress) as bar:
        for iteration in range(max_iterations + 1):
            g = point.gradient
            blocked = ((point.rho <= lower) & (g > 0)) | ((point.rho >= upper) & (g < 0))
            g = g.masked_fill(blocked, 0)
            spare -= int((g.abs() < tolerance).all())
            if spare < 0 or (g.abs() < tolerance / 100).all() or iteration == max_iterations:
                break
            if iteration % _PATIENCE == _PATIENCE - 1 and family.complaints(point.eta):
                break
            resting = blocked | ((g.abs() < _FLAT) & ((g <= 0) | (point.pseudo.d < 100 * _FLAT)))
            plain, following = _axis_by_axis(point)
            plain = plain.masked_fill(resting, 0)
            step = stride(point.rho, plain).where(is_alone, plain)
            moving = joint[(joint * ~resting).any(1)] * ~blocked
            if iteration >= _OPENING and len(moving):
                is_single = moving.sum(1, keepdim=True) == 1
                others = step * (1 - (moving * is_single).sum(0))  # the sum of both steps would overshoot
                with suppress(NoMode):
                    step = others + newton(point, moving.where(is_single, moving * following), others)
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
    if (complaints := family.complaints(point.eta)) or (g.abs() < tolerance).all():
        return Selection(point, g, iteration, complaints)
    worst = int(g.abs().argmax())
    return Selection(point, g, iteration, [f"{cause} The gradient in log λ[{worst}] is {float(g[worst]):.2g}."])


def _precision(point: Point) -> Tensor:
    """1/τ² on pooled axes, and zero on the others."""
    precision = torch.zeros_like(point.rho)
    for pool in point.criterion.pools:
        precision[pool.axes] = pool.spread**-2
    return precision


def _axis_by_axis(point: Point) -> tuple[Tensor, Tensor]:
    """Each axis's own step, and the share of a change in its pool's mean that it follows.

    Pooled axes take Fisher's scoring step: Fellner-Schall's is far too short where most of a curve is shrunk.
    """
    step = fellner_schall(point)
    if not point.criterion.pools:
        return step, torch.ones_like(step)
    precision = _precision(point)
    is_pooled = precision > 0
    # Where a group's data want less penalty, the score is an exponential, whose curvature is its slope.
    curvature = point.information(is_pooled) + (point.gradient - point.prior_gradient).clamp(min=0) + precision
    scoring = (-point.gradient / curvature).clamp(-_CAP, _CAP)
    return scoring.where(is_pooled, step), (precision / curvature).where(is_pooled, 1)


def fellner_schall(point: Point) -> Tensor:
    """log(1 − 2g/q), capped. A prior adds to q, so that the step cannot jump across it."""
    prior = point.prior_gradient.clamp(min=0) + point.prior_hessian_times(torch.ones_like(point.rho)).clamp(min=0)
    q = (point.q + 2 * prior).clamp(min=1e-300)
    return (-2 * point.gradient / q).clamp(min=-1).log1p().clamp(-_CAP, _CAP)


def newton(point: Point, directions: Tensor, others: Tensor) -> Tensor:
    """The step within the span of these directions, from one Hessian-vector product for each.

    It allows for the steps that the pooled axes among the `others` are taking.
    """
    products = torch.stack([point.hessian_times(direction) for direction in directions])
    hessian = products @ directions.mT
    g = directions @ point.gradient + products @ (others * (_precision(point) > 0))
    if not hessian.isfinite().all():
        return torch.full_like(others, torch.nan)
    values, vectors = torch.linalg.eigh((hessian + hessian.mT) / 2)
    # Negative curvature is reflected. The ridge bounds the step along flat axes, and vanishes at the optimum.
    ridge = g.abs() / _CAP + 1e-12 * (1 + values.abs().max())
    step = -torch.linalg.solve(vectors * values.abs() @ vectors.mT + ridge.diag(), g)
    return step / (step.abs().max() / _CAP).clamp(min=1) @ directions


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
