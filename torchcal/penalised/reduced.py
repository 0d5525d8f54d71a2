"""Penalised likelihoods that `reml` cannot take row by row: those that are not linear in their coefficients, or
whose model matrix would not fit in memory.

Each pass over the data reduces the likelihood to a quadratic in the coefficients, which is a regression with one row
for each coefficient. On that, `reml` chooses λ and finds the step. The step is halved until the true likelihood gains.
A likelihood may make its passes on an accelerator. The coefficients, and that small regression, stay on the host.

Distances are squared, and in standard errors: a step of 1 changes the log likelihood by about ½.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.likelihoods.families import Family
from torchcal.penalised.criterion import Criterion, NoMode
from torchcal.penalised.fit import Fit, reported, search
from torchcal.penalised.halving import halved
from torchcal.penalised.penalties import Penalty, entries_of, pools_of
from torchcal.penalised.selection import Selection

_NEAR = 1.0  # within this of the maximum, the quadratic is good enough to choose λ on
_ROUGHLY_NEAR = 10.0  # within this, a λ is good enough to start the next choice from
_SETTLED = 0.01  # a new λ that moves the maximum by less has changed nothing
_MOST_CHOICES = 30  # then λ is held, in case it cycles between near ties
_MOST_HALVINGS = 40
_SUFFICIENT_GAIN = 0.2  # of the step's squared length. With less, Fisher scoring can swing about the maximum
_NULL = 1e-15  # an eigenvalue this far below the largest is rounding


class Barrier(NamedTuple):
    """Keeps each entry of `faces` · coef positive, by adding `weight` times its logarithm to the log likelihood."""

    faces: Tensor
    weight: float


class Reducible:
    """A log likelihood, with its penalties. A subclass gives `log_likelihood` and `quadratic`."""

    penalties: Sequence[Penalty]
    barrier: Barrier | None = None
    tolerance: float  # the distance from the maximum at which the search ends
    most_passes: int
    remedy = ""  # for a search that does not end

    def log_likelihood(self, coef: Tensor) -> float:
        """Without the penalties and the barrier."""
        raise NotImplementedError

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """The information, and the gradient of the log likelihood."""
        raise NotImplementedError

    def describe(self, column: int) -> str:
        return f"coefficient {column}"

    def complaints(self, last_step: Tensor) -> list[str]:
        """Reasons not to trust a search that has just ended."""
        return []


class Step(NamedTuple):
    """To the maximum of one pass's quadratic."""

    fit: Fit  # its λ, and its covariance given that
    change: Tensor
    distance: float
    information: Tensor
    chosen: Selection

    def covariance(self, unconditional: bool = True, integrates: bool = True) -> Tensor:
        """Dense: with the uncertainty of λ, taken as estimated from these data, or else given λ.

        `integrates` is as for `uncertainty.widened`.
        """
        with torch.no_grad():
            fit = reported(self.chosen, integrates=integrates) if unconditional else self.fit
        return as_tensor(fit.covariance(unconditional).dense())


class Maximum(NamedTuple):
    coef: Tensor
    last: Step
    messages: list[str]


def maximise(
    likelihood: Reducible,
    coef: Tensor,
    log_lambda: np.ndarray | None = None,
    *,
    select: bool = True,
    starts_near: bool = False,
) -> Maximum:
    """From `coef`. `log_lambda` is where the choice of λ starts or, without `select`, the values to use.

    A λ that ran to infinity far from the maximum would stay there. So unless the search `starts_near`, λ is chosen
    afresh in every pass until it is near. From then on it is chosen only when the coefficients have caught up.
    """
    settled = not select or not likelihood.penalties
    far = not starts_near and log_lambda is None
    caught_up = True
    choices = 0
    messages: list[str] = []
    value = likelihood.log_likelihood(coef)
    for _ in range(likelihood.most_passes):
        chooses = not settled and (far or caught_up)
        step = next_step(likelihood, coef, None if chooses and far else log_lambda, chooses)
        log_lambda = as_numpy(step.fit.log_lambda)
        if chooses:
            choices += 1
            settled = (step.distance < _SETTLED and not far) or choices == _MOST_CHOICES
            messages = step.fit.messages
        if step.distance < likelihood.tolerance and settled:
            return Maximum(coef + step.change, step, messages + likelihood.complaints(step.change))
        far = far and step.distance >= _ROUGHLY_NEAR
        caught_up = step.distance < _NEAR
        if (better := _advanced(likelihood, coef, value, step)) is None:
            return Maximum(coef, step, [*messages, "No step raised the likelihood."])
        coef, value = better
    cause = f"The coefficients or λ were still moving after {likelihood.most_passes} passes over the data."
    return Maximum(coef, step, [*messages, f"{cause} {likelihood.remedy}".strip()])


def next_step(likelihood: Reducible, coef: Tensor, log_lambda: np.ndarray | None, select: bool) -> Step:
    """One pass over the data."""
    root, pull = _as_regression(*(part.cpu() for part in likelihood.quadratic(coef)))
    barrier = likelihood.barrier or Barrier(root[:0], 0.0)
    with torch.no_grad():
        X = sparse.csr_array(as_numpy(torch.cat([root, barrier.faces])))
        offset = torch.cat([-pull - root @ coef, coef.new_zeros(len(barrier.faces))])[:, None]
        if not (np.isfinite(X.data).all() and offset.isfinite().all()):
            raise NoMode("The likelihood's derivatives are not finite. Rescale the data, or remove extreme values.")
        entries = entries_of(likelihood.penalties, len(coef))
        family = _Reduced(len(root), barrier.weight)
        criterion = Criterion([X], entries, family, offset, as_numpy(coef), likelihood.describe)
        chosen = search(criterion.pooled(pools_of(likelihood.penalties)), log_lambda, select)
        fit = reported(chosen, is_estimated=False)
    change = as_tensor(fit.coef) - coef
    distance = float((root @ change).square().sum()) + _penalty(likelihood, fit.log_lambda, len(coef))(change)
    return Step(fit, change, distance, root.mT @ root, chosen)


def _advanced(likelihood: Reducible, coef: Tensor, value: float, step: Step) -> tuple[Tensor, float] | None:
    """Better coefficients along the step, and their log likelihood. `value` is that of `coef`."""
    penalty = _penalty(likelihood, step.fit.log_lambda, len(coef))

    def loss(at: Tensor, log_likelihood: float) -> float:
        if (barrier := likelihood.barrier) is not None:
            log_likelihood += barrier.weight * float((barrier.faces @ at).log().sum())
        return penalty(at) / 2 - log_likelihood

    def attempt(length: float) -> tuple[float, tuple[Tensor, float]]:
        trial = coef + length * step.change
        found = likelihood.log_likelihood(trial)
        return loss(trial, found), (trial, found)

    return halved(attempt, loss(coef, value), tries=_MOST_HALVINGS, gain=_SUFFICIENT_GAIN * step.distance)


def _penalty(likelihood: Reducible, log_lambda: ArrayLike, size: int) -> Callable[[Tensor], float]:
    """β ↦ Σ λⱼ βᵀSⱼβ"""
    entries = entries_of(likelihood.penalties, size)
    weights = as_tensor(np.exp(as_numpy(log_lambda))[entries.axis] * entries.value)
    return lambda coef: float(weights @ (coef[entries.row] * coef[entries.column]))


def _as_regression(information: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """R and r, with RᵀR the information and Rᵀr the gradient: a step δ then gains (|r|² − |R δ − r|²)/2.

    Negative curvature is reflected.
    """
    sizes = information.diagonal().abs().sqrt()
    inverse = torch.where(sizes > 0, 1 / sizes, 0)
    values, vectors = torch.linalg.eigh(information * inverse * inverse[:, None])
    kept = values.abs() > _NULL * values.abs().max()
    roots = values[kept].abs().sqrt()
    directions = vectors[:, kept].mT
    return roots[:, None] * directions * sizes, directions @ (gradient * inverse) / roots


class _Reduced(Family):
    """`normal` standard normal rows that stand for the data, and then a row of some `weight` for each face."""

    def __init__(self, normal: int, weight: float) -> None:
        self.normal = normal
        self.weight = weight
        self.quadratic = not weight

    def log_prob(self, eta: Tensor) -> Tensor:
        return torch.cat([-eta[: self.normal, 0].square() / 2, self.weight * eta[self.normal :, 0].log()])

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        z = eta[: self.normal, 0]
        inverse = 1 / eta[self.normal :, 0]
        of_normal = (-z, -torch.ones_like(z), torch.zeros_like(z), torch.zeros_like(z))
        return [
            torch.cat([of_normal[i], self.weight * factor * inverse ** (i + 1)]).reshape(-1, *[1] * (i + 1))
            for i, factor in enumerate((1, -1, 2, -6)[:order])
        ]
