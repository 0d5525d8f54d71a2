"""How well a fit describes its data: its likelihood, its deviance, and the checks for misfit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.formula.basis import Basis
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.table import Table
from torchcal.smoothing.drift import drift
from torchcal.smoothing.estimation import Estimate
from torchcal.smoothing.families.base import Observations, Response
from torchcal.smoothing.families.parametric import unwrapped
from torchcal.smoothing.skew import skew

_FALSE_ALARM = 1e-4  # of each check
_MATERIAL_DISPERSION = 1.2  # at which a 95% interval covers 92.6%
_SUSPECT_ALARM = 0.02  # for a smooth that uses nearly all its freedom
_NEARLY_ALL = 0.92  # its degrees of freedom over its coefficients
_FINE_WAVES = 60  # along one column, for a pattern that is far beyond the basis
_ROWS_PER_WAVE = 3  # at least, so that the statistic is nearly χ²
_BINS_PER_WAVE = 4
_MOST_ENTRIES = 2**21  # of the waves on the bins of all levels that are checked
_ROWS_FOR_EDGES = 20_000  # a sample of this size places the bins
_MOST_DRAWS = 8  # of the coefficients, for the check for drift
_NUDGE = 0.01  # of a draw of the coefficients, within which the residuals are linear in it
_LARGEST_CHANGE = 2  # in the largest slope. At a kink, as in Laplace's density, a nudge turns a slope right round


@dataclass(frozen=True)
class Assessment:
    """`dispersion` is 1 unless counts vary more than their family allows. Format 1 stored none of this."""

    log_likelihood: float = np.nan
    deviance_explained: float = np.nan
    dispersion: float = 1.0
    basis_p_values: list[float] = field(default_factory=list)  # for each term; NaN unless it is a smooth
    misfits: list[str] = field(default_factory=list)


@torch.no_grad()
def assess(found: Estimate, data: Observations) -> Assessment:
    response, predictors, fit = found
    eta = predictors.at(fit.coef)
    noise = as_tensor(fit.scale, data.weights)
    log_likelihood = float(response.log_likelihood(eta, data, noise).sum())
    explained = response.deviance_explained(eta, predictors.offsets[:, 0], data, noise, log_likelihood)

    misfits = []
    dispersion = _dispersion(response, eta, data, fit.freedom)
    if dispersion > 1:
        is_poisson = "poisson" in response.name.lower()
        remedy = 'family="negative_binomial"' if is_poisson else "re() of a column that labels the rows"
        misfits.append(
            f"The counts are overdispersed: their variance is {dispersion:.3g} times that of the {response.name} "
            f"family. Intervals and tests are widened to match, but smooths will be too rough. Use {remedy}."
        )

    scores = response.scores(eta, data, noise)
    p_values = []
    for (basis, span), owner in zip(predictors.matrix.placed(), predictors.owners, strict=True):
        if basis.kind != "smooth":
            p_values.append(np.nan)
            continue
        slope, variance = scores[owner]
        edfs = as_numpy(fit.edf[span]).reshape(basis.levels, -1).sum(1).clip(0)
        check = _BasisCheck(basis, predictors.table, slope, dispersion * variance, data.weights > 0)
        # Waves twice as fine as the smooth, and then much finer ones along each column.
        tests = [check.pattern(list(basis.extents), 2 * basis.width + 2, edfs)]
        tests += [check.pattern([column], _FINE_WAVES, edfs ** (1 / len(basis.extents))) for column in basis.extents]
        p_value, is_material = min(tests)
        p_values.append(min(len(tests) * p_value, 1.0))
        alarm = _SUSPECT_ALARM if edfs.sum() > _NEARLY_ALL * basis.size else _FALSE_ALARM
        if p_values[-1] < alarm and is_material:
            misfits.append(_diagnosis(basis, predictors.parts[owner], p_values[-1]))
    if fit.converged and not misfits:  # any other failure leaves a pattern in the residuals too
        misfits = _drifts(found, data, scores) + skew(found, data)
    return Assessment(log_likelihood, explained, dispersion, p_values, misfits)


def _drifts(found: Estimate, data: Observations, scores: Sequence[tuple[Tensor, Tensor]]) -> list[str]:
    """The message for the first predictor whose residuals follow their neighbours', if there is one."""
    response, predictors, fit = found
    noise = as_tensor(fit.scale, data.weights)
    counted = np.flatnonzero(as_numpy(data.weights))
    # The larger the share of the errors that the fit has taken, the more draws it takes to tell how much.
    draws = min(_MOST_DRAWS, round(100 * float(fit.edf.sum()) / len(counted)))
    residuals = [[slope] for slope, _ in scores]
    for shift in fit.covariance().draw(draws, np.random.default_rng(0)) if draws else ():
        moved = predictors.at(as_numpy(fit.coef) + _NUDGE * shift)
        for own, (slope, _) in zip(residuals, response.scores(moved, data, noise), strict=True):
            most = _LARGEST_CHANGE * own[0].abs().max()
            own.append(((slope - own[0]) / _NUDGE).clamp(-most, most) / draws**0.5)
    y = as_numpy(data.response)
    for matrix, own, (_, variance) in zip(predictors.parts, residuals, scores, strict=True):
        if message := drift(matrix, predictors.table, y, counted, as_numpy(torch.stack(own)), as_numpy(variance)):
            return [message]
    return []


def _diagnosis(basis: Basis, matrix: ModelMatrix, p_value: float) -> str:
    """Why the residuals might follow a smooth of this `matrix`."""
    finding = f"the residuals still follow it (p = {p_value:.1g}), so its intervals are too narrow."
    with_means = {
        g.column for other in matrix.bases if other.shared or not other.numeric_columns for g in other.groupings
    }
    if basis.centred and basis.groupings and (factor := basis.groupings[0].column) not in with_means:
        return f"{basis.label} leaves out each level's mean, and {finding} Add {factor} or re({factor})."
    cause = "is not monotone, or its basis" if basis.monotone else "has a basis that"
    return (
        f"{basis.label} {cause} is too small: {finding} Double its k. If that does not help, the rows are not "
        "independent: see re() and ar1=."
    )


def _dispersion(response: Response, eta: Sequence[Tensor], data: Observations, freedom: float) -> float:
    """The counts' variance over that of a Poisson or binomial family, if it is surely and materially above 1.

    Each row gives r² − V − κ r, with κ the ratio of its third cumulant to its variance V. That has mean zero, and is
    not upset by rare events. Whole numbers with weights are taken for repeated rows.
    """
    is_binary = response.name == "binomial" and not data.is_weighted and bool(data.response.max() <= 1)
    if response.has_noise or response.has_dispersion or is_binary:
        return 1.0
    y = data.response
    is_repeated = data.is_weighted and not response.formula.pair and bool((y == y.round()).all())
    single = data._replace(weights=(data.weights > 0).double()) if is_repeated else data
    rows = unwrapped(response.distribution(eta, single, y.new_ones(())))
    if isinstance(rows, torch.distributions.Poisson):
        skew = share = torch.ones_like(y)
    elif isinstance(rows, torch.distributions.Binomial) and (rows.total_count > 1).any():
        skew = 1 - 2 * rows.probs
        share = (1 - 1 / rows.total_count).clamp(min=0)  # one trial cannot be overdispersed
    else:
        return 1.0
    variance = rows.variance
    residual = response.observed(single) - rows.mean
    counts = data.weights if is_repeated else response.multiplicities(data)
    weights = counts / (1 + variance)
    kept = 1 - float((counts > 0).sum() - freedom) / float(counts.sum())  # by the residuals, of the variance
    excess = float(weights @ (residual.square() - skew * residual - variance + (1 - kept) * share * variance))
    error = float(2 * (weights / (1 + variance)) @ (variance.square() * share)) ** 0.5
    effective = 2 * (float(weights @ (variance * share)) / error) ** 2 if error > 0 else 0
    dispersion = 1 + excess / float(kept * weights @ variance)
    # As a χ² of the same mean and variance, whose tail is longer than a normal's.
    is_sure = (
        effective > 0 and stats.chi2.sf(effective + excess / error * (2 * effective) ** 0.5, effective) < _FALSE_ALARM
    )
    if not (is_sure and dispersion > _MATERIAL_DISPERSION):
        return 1.0
    # It often grows with the count, and then the intervals at large counts need more than its average.
    return max(dispersion, float(counts @ residual.square() / (kept * counts @ variance)))


class _BasisCheck:
    """The likelihood's `slope` on each row in a smooth's own value, with the `variance` that the model gives it."""

    def __init__(self, basis: Basis, table: Table, slope: Tensor, variance: Tensor, counted: Tensor) -> None:
        for column in basis.multipliers:
            values = table.constant(column).to(slope)
            slope = slope * values
            variance = variance * values.square()
        self.summands = slope, slope.square(), variance
        self.levels = basis.levels
        self.count = int(counted.sum())
        self.sampled = counted.nonzero()[:: 1 + self.count // _ROWS_FOR_EDGES, 0]
        level = np.zeros(table.rows, dtype=np.int64)
        for grouping in basis.groupings:
            level = level * len(grouping.levels) + grouping.codes(table, basis.label)
        self.level = torch.from_numpy(level).to(slope.device)
        self.columns = {column: table.constant(column).to(slope) for column in basis.extents}
        for margin in basis.margins:
            self.columns[margin.column] = margin.wrapped(self.columns[margin.column])

    def pattern(self, columns: list[str], wanted: int, edfs: np.ndarray) -> tuple[float, bool]:
        """The score test for adding about this many waves to each level, of which the fit has taken out `edfs`.

        It gives the p-value, and whether the squared bias exceeds the fit's variance. The waves are cosines in the
        columns' ranks, on bins. The statistic is the smaller of those under the model's variances and under the rows'
        own, so that neither outliers, nor noise that varies, nor rare events look like a pattern.
        """
        count = max(2, round(min(wanted, self.count / self.levels / _ROWS_PER_WAVE) ** (1 / len(columns))))
        bins = count * (_BINS_PER_WAVE if len(columns) < 3 else 2)
        along_one = as_tensor(np.cos(np.pi * np.outer(np.arange(bins) + 0.5, np.arange(count)) / bins))
        waves = reduce(torch.kron, [along_one] * len(columns)).to(self.level.device)
        levels = min(self.levels, max(1, _MOST_ENTRIES // waves.numel()))

        cell = self.level
        for x in map(self.columns.__getitem__, columns):
            edges = np.quantile(as_numpy(x[self.sampled]), np.arange(1, bins) / bins, method="lower")
            cell = cell * bins + torch.bucketize(x, as_tensor(edges, x))
        size = levels * len(waves)
        sums, own, expected = (cell.bincount(values, size)[:size].view(levels, -1) for values in self.summands)

        def test(spread: Tensor) -> tuple[float, int]:
            values, vectors = torch.linalg.eigh(waves.mT * spread[:, None] @ waves)
            kept = values > 1e-10 * values[:, -1:]
            return float((((sums @ waves)[:, None] @ vectors)[:, 0].square() / values)[kept].sum()), int(kept.sum())

        statistic, rank = min(test(own), test(expected))
        edf = float(edfs[:levels].sum())
        freedom = max(rank - edf, 1)
        return float(stats.chi2.sf(statistic, freedom)), statistic - freedom > edf
