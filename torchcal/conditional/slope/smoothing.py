"""What the uncertainty of the smoothing parameters adds to the coefficients' covariance.

Yes-or-no outcomes say little, and λ often runs to infinity while a gentle curve is still plausible. An expansion about
the chosen λ sees nothing there. So each λ in turn is integrated out, on the quadratic approximation of the likelihood.

Let a penalty S = s² grow by δ, and s V s = U diag(m) Uᵀ. With G = V s U and b = Uᵀ s β, Woodbury's identity gives

    β(δ) = β − G (δ b / (1 + δ m)),    V(δ) = V − G diag(δ / (1 + δ m)) Gᵀ.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.penalised.penalties import Penalty, entries_of
from torchcal.penalised.reduced import Step

# The grid of log λ, about the value at which the penalty is as strong as the data on its gentlest function.
_GRID = np.linspace(-26, 6, 129)
_PRIOR_RATE = 0.5  # the prior is flat in λ^(−½), which is a curve's size


def smoothing_variance(step: Step, coef: Tensor, penalties: Sequence[Penalty]) -> np.ndarray:
    """At the last `step` of a fit. The λ of groups' curves share a prior, which only the engine's expansion knows."""
    given = as_numpy(step.covariance(unconditional=False))
    if any(penalty.copies > 1 for penalty in penalties):
        return as_numpy(step.covariance()) - given
    return integrated(as_numpy(coef), given, penalties, as_numpy(step.fit.log_lambda))


def integrated(
    coef: np.ndarray, covariance: np.ndarray, penalties: Sequence[Penalty], log_lambda: np.ndarray
) -> np.ndarray:
    """`covariance` is that given λ, and the `penalties` are diagonal."""
    entries = entries_of(penalties, len(coef))
    precision = np.bincount(entries.row, np.exp(log_lambda)[entries.axis] * entries.value, len(coef))
    total = np.zeros_like(covariance)
    for axis, chosen in enumerate(np.exp(log_lambda)):
        own = entries.take(entries.axis == axis)
        s = np.sqrt(own.value)
        m, U = np.linalg.eigh(s[:, None] * covariance[np.ix_(own.row, own.row)] * s)
        G = covariance[:, own.row] * s @ U
        b = (s * coef[own.row]) @ U
        from_data = np.maximum(1 - chosen * m, np.finfo(float).eps)  # the share of each direction's precision
        lam = np.exp(_GRID)[:, None] * (from_data / m)[m > 0].max()
        delta = lam - chosen
        divisor = from_data + lam * m  # which is 1 + δ m
        of_others = np.maximum(precision[own.row] - chosen * own.value, 0)
        evidence = (np.log(of_others + lam * own.value) - np.log(divisor) - delta * b**2 / divisor).sum(1) / 2
        weights = special.softmax(evidence - _PRIOR_RATE * _GRID)
        shifts = delta * b / divisor
        # A direction in which the chosen λ is the weaker keeps its variance.
        total += G @ (shifts.T * weights @ shifts + np.diag((weights @ (-delta / divisor)).clip(0))) @ G.T
    return total
