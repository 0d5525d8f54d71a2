"""A fitted GAM's tables and text."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import sparse, stats

from torchcal.formula.matrix import ModelMatrix
from torchcal.penalised.fit import Fit
from torchcal.smoothing.effect import Effect
from torchcal.verdict import Verdict

_MOST_LINES = 50

WithErrors = dict[str, tuple[float, float]]


def linear_coefficients(fit: Fit, matrix: ModelMatrix, owners: Sequence[int], formulas: int) -> WithErrors:
    """Of the predictors that have `formulas`. Each intercept takes back the centres of its predictor's columns."""
    names = []
    columns: list[int] = []
    intercepts = {}
    combinations = sparse.eye_array(matrix.size, format="lil")
    for (basis, span), owner in zip(matrix.placed(), owners, strict=True):
        if basis.kind != "linear" or owner >= formulas:
            continue
        names += [basis.describe(i) for i in range(basis.size)]
        columns += range(span.start, span.stop)
        if basis.is_intercept:  # which comes first
            intercepts[owner] = span.start
        elif basis.centre.any() and owner in intercepts:
            combinations[intercepts[owner], span.start] = -float(basis.centre)
    rows = combinations.tocsr()[columns]
    estimates = rows @ fit.coef
    errors = np.sqrt(fit.unconditional.of_matrix(rows))
    return {name: (float(b), float(error)) for name, b, error in zip(names, estimates, errors, strict=True)}


def heading(fit: Fit, verdict: Verdict, numbers: Mapping[str, float], aic: float, explained: float) -> list[str]:
    """`numbers` are the family's own."""
    if not fit.converged:
        state = "NOT CONVERGED"
    elif not verdict.converged:
        state = "MISFIT, though converged"
    else:
        state = "Converged"
    figures = [f"score {fit.score:.4f}", f"edf {fit.edf.sum():.2f}"]
    figures += [f"{name} {value:.5g}" for name, value in numbers.items()]
    lines = [f"{state} after {fit.iterations} iterations: {', '.join(figures)}"]
    if np.isfinite(aic):
        lines.append(f"AIC {aic:.2f}, deviance explained {explained:.1%}")
    return [*lines, *verdict.messages, *(f"Note: {note}" for note in verdict.notes)]


def coefficient_table(coefficients: WithErrors, freedom: float) -> list[str]:
    rows = []
    for name, (estimate, error) in coefficients.items():
        p_value = 2 * stats.t.sf(abs(estimate) / error, freedom)
        rows.append([f"{estimate:.5g}", f"{error:.3g}", _probability(p_value), name])
    return _table(["estimate", "std. error", "p-value", "term"], rows)


def term_table(effects: Sequence[Effect], tests: pd.DataFrame) -> list[str]:
    """Of the terms that one coefficient does not describe."""
    rows = []
    for effect in effects:
        if effect.kind == "linear" and effect.size == 1:
            continue
        test = tests.loc[effect.label]
        name = effect.label
        if effect.kind == "random":
            name += f", sd {float(effect.prior_sd[0]):.4g}"
        sizes = [f"{test.edf:.2f}", str(effect.size), str(effect.log_lambda.numel())]
        rows.append([*sizes, _probability(test.p_value), _probability(test.basis_p_value), name])
    return _table(["edf", "coefficients", "penalties", "p-value", "basis check", "term"], rows)


def _probability(value: float) -> str:
    return "" if np.isnan(value) else f"{value:.2g}"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    """The last column is names."""
    if not rows:
        return []
    lines = [" ".join(f"{cell:>12}" for cell in cells) + f"  {name}" for *cells, name in [header, *rows[:_MOST_LINES]]]
    if len(rows) > _MOST_LINES:
        lines.append(f"and {len(rows) - _MOST_LINES} more: see coefficients() and term_tests()")
    return ["", *lines]
