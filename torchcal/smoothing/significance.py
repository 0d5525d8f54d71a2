"""Tests that a whole term is zero.

In the coordinates that make both a term's posterior covariance and its penalty diagonal, each standardised
coefficient z has a share f of a degree of freedom. If the term is zero, z is normal with variance f.

A smooth with unpenalised functions is tested on its r least shrunk coordinates, with r = Σ (2f − f²), much as in Wood
(2013), Biometrika 100, 221. A term that can shrink away altogether is tested on Σ z², against Σ f χ²₁. Both allow for
the fit's having chosen λ.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from torchcal.arrays import as_numpy
from torchcal.formula.basis import Basis
from torchcal.penalised.fit import Fit

_MOST_DENSE = 500  # coefficients. In a larger term the levels are taken to be independent
_MOST_CONTRASTS = 3000


class TermTest(NamedTuple):
    edf: float
    rank: float  # the test's degrees of freedom
    statistic: float  # χ² on that rank
    p_value: float


def term_test(
    fit: Fit, basis: Basis, span: slice, precision: np.ndarray, dispersion: float, freedom: float
) -> TermTest:
    """`precision` is the diagonal of the penalty over φ, and `freedom` that of φ, which may be infinite."""
    edf = float(fit.edf[span].sum())
    if basis.kind == "linear" and basis.size > _MOST_CONTRASTS:
        return TermTest(edf, basis.size, np.nan, np.nan)
    is_whole = basis.size <= _MOST_DENSE or basis.kind == "linear"
    members = np.arange(span.start, span.stop).reshape(1 if is_whole else basis.levels, -1)
    covariance = fit.covariance().blocks(members)
    sd = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    values, vectors = np.linalg.eigh(covariance / sd[:, None] / sd[..., None])
    roots = np.sqrt(values.clip(1e-15))
    root = sd[..., None] * vectors * roots[:, None]
    shrinkage, rotation = np.linalg.eigh(root.mT * precision[members][:, None] @ root)
    whitened = ((as_numpy(fit.coef)[members] / sd)[:, None] @ vectors)[:, 0] / roots
    squares = (whitened[:, None] @ rotation).ravel() ** 2 / dispersion
    shares = (1 - shrinkage.ravel()).clip(1e-12, 1)

    if precision[span].all():
        statistic = squares.sum()
        weights = shares
    else:
        order = np.argsort(-shares)
        weights = ((shares * (2 - shares)).sum() - np.arange(len(shares))).clip(0, 1)
        statistic = weights @ squares[order]
    # Satterthwaite's χ² with the mean and variance of Σ weight χ²₁.
    rank = weights.sum() ** 2 / np.square(weights).sum()
    ratio = statistic / weights.sum()
    p_value = stats.f.sf(ratio, rank, freedom) if np.isfinite(freedom) else stats.chi2.sf(ratio * rank, rank)
    return TermTest(edf, float(rank), float(ratio * rank), float(p_value))
