"""The Gaussian, Poisson and binomial families, whose derivatives are written out."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy import optimize, sparse
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Column, Table
from torchcal.io.savable import Record
from torchcal.likelihoods import Binomial
from torchcal.likelihoods.base import Linked
from torchcal.likelihoods.families import INVERSE_LINKS, Family, require_rows
from torchcal.likelihoods.named import link_of
from torchcal.penalised import working
from torchcal.penalised.expansions import OfFamily
from torchcal.penalised.fit import Fit, reml
from torchcal.smoothing.families.base import Observations, Response, Search
from torchcal.smoothing.predictors import Predictors
from torchcal.verdict import without_convergence_warnings

_PRECISE = 100.0  # a row's signal over its noise, above which the rounding of a long design could show
_EDGE = 1e-15  # of a mean's range, for a saturated fit
_HIGHEST_CORRELATION = 0.999


class Classical(Response):
    """Weights are inverse variances up to a factor, exposures, or numbers of trials."""

    def __init__(self, likelihood: Linked, link: str | None, formula: Formula) -> None:
        self.likelihood = likelihood
        self.name = likelihood.NAME
        self.link = link_of(likelihood, link)
        self.parameters = ["mean"]
        self.formulas = [formula]
        self.has_noise = self.name == "gaussian"
        if formula.pair == "cbind" and isinstance(likelihood, Binomial) and (likelihood.tables["trials"] != 1).any():
            raise InputError('cbind() gives the numbers of trials. Use family="binomial".')

    def observations(self, table: Table, weights: Column | None, with_response: bool = True) -> Observations:
        formula = self.formula
        if not formula.pair or not (with_response or table.has(formula.second)):
            return super().observations(table, weights, with_response)
        successes = table.constant(formula.response)
        failures = table.constant(formula.second)
        for counts in (successes, failures):
            require_rows((counts >= 0) & (counts == counts.round()), counts, "cbind() takes two counts")
        trials = successes + failures
        shares = successes / trials.clamp(min=1) if with_response else None
        return Observations(shares, trials * table.weights(weights), True, {})

    def _rows(self, data: Observations) -> Family:
        return self.likelihood.of_rows(data.response, data.weights if data.is_weighted else None, self.link)

    def require_valid(self, data: Observations) -> None:
        self._rows(data.to(as_tensor(0.0)))

    def estimate(self, predictors: Predictors, data: Observations, search: Search) -> tuple[Self, Fit]:
        if self.has_noise and not data.is_weighted:
            _require_replicates(predictors)
        family = self._rows(data)
        penalties = predictors.matrix.penalties()
        if predictors.is_long:
            fit = working.maximise(
                OfFamily(predictors.rounded, predictors.offsets, (data.weights > 0).double(), family),
                penalties,
                torch.zeros_like(predictors.offsets),
                name=predictors.describe,
                max_iterations=search.max_iterations,
            )
            (eta,) = predictors.at(fit.coef)
            information = float(family.information(eta[:, None] - family.origin).mean()) / fit.scale
            if information * float((eta - predictors.offsets[:, 0]).var()) < _PRECISE**2:
                return self, fit
        offset = predictors.offsets[:, 0]
        return self, reml(
            predictors.sparse[0], None, penalties, family, offset=offset, name=predictors.describe, **search._asdict()
        )

    def distribution(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> dist.TorchDistribution:
        return self.likelihood.at_predictor(eta[0], self.link, data.positive_weights, noise[..., None])

    def observed(self, data: Observations) -> Tensor:
        return self.likelihood.observed(data.response, data.positive_weights)

    def multiplicities(self, data: Observations) -> Tensor:
        return (data.weights > 0).to(data.weights)

    def as_recorded(self, draws: Tensor, data: Observations) -> Tensor:
        return draws if self.has_noise or self.formula.pair else draws / data.positive_weights

    def _linked(self, mean: Tensor) -> Tensor:
        if isinstance(self.likelihood, Binomial):
            quantile = torch.logit if self.link == "logit" else torch.special.ndtri
            return quantile(mean.clamp(_EDGE, 1 - _EDGE))
        return mean.clamp(min=_EDGE).log() if self.link == "log" else mean

    def saturated(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> float:
        trials = (
            as_tensor(self.likelihood.tables["trials"], noise).clamp(min=1)
            if isinstance(self.likelihood, Binomial)
            else 1
        )
        return float(self.log_likelihood([self._linked(data.response / trials)], data, noise).sum())

    def scores(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        family = self._rows(data)
        slope, curvature = family.derivatives(eta[0][:, None] - family.origin, 2)[:2]
        return [(slope.flatten() / noise, -curvature.flatten() / noise)]

    def typical(self, eta: Tensor, weights: Tensor) -> Tensor:
        return self._linked(weights @ self.value(0, eta) / weights.sum())

    def value(self, parameter: int, eta: Tensor) -> Tensor:
        return INVERSE_LINKS[self.link](eta)

    def record(self) -> Record:
        return {"trials": self.likelihood.tables["trials"]} if isinstance(self.likelihood, Binomial) else {}

    def restored(self, record: Record) -> Self:
        return type(self)(Binomial(record["trials"]), self.link, self.formula) if "trials" in record else self


class Autoregressive(Classical):
    """Gaussian errors that, times √weight, have the correlation ρ with that of the last row of the same series.

    `series` is the column that says which series a row is in, or True if there is only one.
    """

    def __init__(self, family: Response, series: str | bool, correlation: float = 0.0) -> None:
        if not (isinstance(family, Classical) and family.has_noise):
            raise InputError(f"ar1= is for the gaussian family, not for {family.name}.")
        if not isinstance(series, str | bool):
            raise InputError("ar1= is the name of the column that labels the series, or True. ρ is estimated.")
        super().__init__(family.likelihood, family.link, family.formula)
        self.series = series
        self.correlation = correlation

    def observations(self, table: Table, weights: Column | None, with_response: bool = True) -> Observations:
        data = super().observations(table, weights, with_response)
        if isinstance(self.series, str) and (with_response or table.has(self.series)):
            labels = pd.factorize(table.column(self.series))[0]
        else:
            labels = np.zeros(table.rows) if self.series is True else np.arange(table.rows)
        previous = np.full(table.rows, -1.0)
        counted = np.flatnonzero(as_numpy(data.weights))
        previous[counted] = pd.Series(counted).groupby(labels[counted]).shift(fill_value=-1)
        return data._replace(known={"previous": as_tensor(previous)})

    def _links(self, data: Observations, correlation: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's predecessor, the regression of its error on that one's, and the share of its variance left."""
        previous = data.known["previous"].long()
        rho = correlation * (previous >= 0).to(data.weights)
        previous = previous.clamp(min=0)
        return previous, rho * (data.positive_weights[previous] / data.positive_weights).sqrt(), 1 - rho.square()

    def _lagged(self, data: Observations, correlation: float) -> tuple[sparse.csr_array, np.ndarray]:
        """The matrix that predicts each error from its predecessor's, and the share of its variance left."""
        previous, regression, share = map(as_numpy, self._links(data, correlation))
        rows = len(share)
        return sparse.csr_array((regression, (np.arange(rows), previous)), shape=(rows, rows)), share

    def estimate(self, predictors: Predictors, data: Observations, search: Search) -> tuple[Self, Fit]:
        if not (data.known["previous"] >= 0).any():
            raise InputError(f"Each row is alone in its series. ar1={self.series!r} must label series, not times.")
        X = predictors.sparse[0]
        y = as_numpy(data.response - predictors.offsets[:, 0])
        penalties = predictors.matrix.penalties()
        fits: dict[float, Fit] = {}

        def score(z: float) -> float:
            lagged, share = self._lagged(data, np.tanh(z))
            fits[z] = reml(
                X - lagged @ X,
                y - lagged @ y,
                penalties,
                weights=data.weights / as_tensor(share, data.weights),
                max_iterations=search.max_iterations,
                progress=False,
                name=predictors.describe,
            )
            return fits[z].score

        edge = np.arctanh(_HIGHEST_CORRELATION)
        with without_convergence_warnings():
            best = optimize.minimize_scalar(score, bounds=(-edge, edge), method="bounded", options={"xatol": 3e-3}).x
        fitted = copy.copy(self)
        fitted.correlation = float(np.tanh(best))
        fit = fits[best]
        if abs(best) > edge - 0.05:
            fit.messages.append("The errors' correlation has run to ±1: they drift. Model the series' differences.")
        return fitted, replace(fit, fitted=X @ fit.coef + as_numpy(predictors.offsets[:, 0]))

    def distribution(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> dist.TorchDistribution:
        """Given the last row, if the response is known."""
        if data.y is None:
            return super().distribution(eta, data, noise)
        previous, regression, share = self._links(data, self.correlation)
        mean = eta[0] + regression * (data.y - eta[0])[..., previous]
        return super().distribution([mean], data._replace(weights=data.weights / share), noise)

    def scores(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> list[tuple[Tensor, Tensor]]:
        return Response.scores(self, eta, data, noise)

    def correlated(self, errors: Tensor, data: Observations) -> Tensor:
        """Independent errors of the right variances, (draws, rows), with the series' correlation put in."""
        lagged, share = self._lagged(data, self.correlation)
        innovations = (as_numpy(errors) * np.sqrt(share)).T
        found = sparse.linalg.spsolve_triangular(sparse.eye_array(len(share), format="csr") - lagged, innovations)
        return as_tensor(found.T, errors)

    def estimates(self, constants: dict[str, float]) -> dict[str, float]:
        return constants | {"rho": self.correlation}

    def record(self) -> Record:
        return {"ar1": {"series": self.series, "correlation": self.correlation}}

    def restored(self, record: Record) -> Self:
        return self


def _require_replicates(predictors: Predictors) -> None:
    for basis in predictors.matrix.bases:
        is_intercepts = basis.kind == "random" and not basis.multipliers and basis.size >= predictors.table.rows
        if is_intercepts and len(basis.rows(predictors.table)[1].unique()) == predictors.table.rows:
            raise InputError(
                f"The model is not identifiable: {basis.label} has one row for each level, so it cannot be told "
                "from the noise. Remove it."
            )
