"""From a family and a table to a fit: the terms, the kernels' length scales and the monotone constraints."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.coding import model_matrix
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.parsing import Declared
from torchcal.formula.surface import Kernels
from torchcal.formula.table import Table
from torchcal.smoothing.families.base import Observations, Response, Search
from torchcal.smoothing.lengths import Estimate, with_chosen_lengths
from torchcal.smoothing.monotone import Projection
from torchcal.smoothing.predictors import Predictors
from torchcal.verdict import without_convergence_warnings

_INTERCEPT = Declared("Intercept", "linear", ())


def estimate(response: Response, table: Table, data: Observations, kernels: Kernels, search: Search) -> Estimate:
    def at(log_stretches: Mapping[str, float]) -> Estimate:
        stretches = {label: float(np.exp(value)) for label, value in log_stretches.items()}
        predictors = _predictors(response, table, data, kernels, stretches)
        fitted, fit = response.estimate(predictors, data, search)
        return Estimate(fitted, predictors, fit)

    with without_convergence_warnings():
        return _made_monotone(with_chosen_lengths(at, kernels))


def _predictors(
    response: Response, table: Table, data: Observations, kernels: Kernels, stretches: Mapping[str, float]
) -> Predictors:
    """The terms of any parameter but the main one are labelled with its name, as in "scale: s(z)"."""
    seen = np.flatnonzero(as_numpy(data.weights))
    bases: list[Basis] = []
    owners = []
    for owner, parameter in enumerate(response.parameters):
        terms = response.formulas[owner].terms if owner < len(response.formulas) else [_INTERCEPT]
        if not response.has_intercept:  # the other terms are still coded beside one
            terms = [_INTERCEPT, *(term for term in terms if term.variables)]
        if owner:
            terms = [replace(term, label=f"{parameter}: {term.label}") for term in terms]
        own = list(model_matrix(terms, table, seen, monotone=True, kernels=kernels, stretches=stretches).bases)
        if not response.has_intercept and not (own := own[1:]):
            raise InputError(f"The {response.name} family has no intercept, so the formula needs another term.")
        bases += own
        owners += [owner] * len(own)
    offsets = torch.stack([table.total(formula.offsets, data.weights) for formula in response.formulas], 1)
    return Predictors(ModelMatrix(bases), owners, table, offsets)


def _made_monotone(found: Estimate) -> Estimate:
    response, predictors, fit = found
    if not any(basis.monotone for basis in predictors.matrix.bases):
        return found
    coef = Projection(predictors.matrix, fit.covariance())(as_numpy(fit.coef))
    fitted = as_numpy(response.mean(predictors.at(coef), predictors.table))
    return found._replace(fit=replace(fit, coef=coef, fitted=fitted))
