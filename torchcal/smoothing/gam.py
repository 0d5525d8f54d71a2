"""Generalised additive models, from a formula and a data frame."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, is_constant, refer
from torchcal.distributions import is_predicting
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.formula.coefficients import Coefficients
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.sites import batch_factor, for_a_shared_site, row_site, shared_site
from torchcal.formula.surface import Kernels
from torchcal.formula.table import Column, Frame, Table
from torchcal.io import PathLike
from torchcal.io.savable import Record
from torchcal.penalised.fit import Fit
from torchcal.seeds import Seed
from torchcal.smoothing import monotone, summary
from torchcal.smoothing.assessment import Assessment, assess
from torchcal.smoothing.effect import Effect
from torchcal.smoothing.estimation import estimate
from torchcal.smoothing.families.base import Observations, Response, Search
from torchcal.smoothing.families.classical import Autoregressive
from torchcal.smoothing.families.cox import Cox
from torchcal.smoothing.families.named import FamilyLike, Formulas, response_of
from torchcal.smoothing.families.parametric import Parametric
from torchcal.smoothing.posterior import Predicting, generator
from torchcal.smoothing.residuals import quantile_residuals
from torchcal.smoothing.significance import term_test
from torchcal.verdict import warn_unless_converged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOG_NOISE_SD = 3.0  # of the prior on the log of a Gaussian's noise, about its fitted value


class GAM(Predicting):
    """link(E y) = the sum of the formula's terms, with every smoothing parameter chosen by REML.

    Calling it gives `predict`. A frame with a tensor column gives tensors, differentiable in that column and in the
    coefficients `beta`. Any other frame gives NumPy.

    Args:
        formula: Such as "y ~ s(x) + te(u, v) + re(g) + log(z) + offset(o)". Or a dict that gives some of the family's
            parameters a formula, a number or a column's name each, as {"loc": "y ~ s(x)", "scale": "~ s(z)"} does.
            The others are estimated, as one number each.
        family: "gaussian", "poisson", "binomial", "negative_binomial", "gamma", "tweedie", "beta", "student_t",
            "ordered", "multinomial", "zero_inflated_poisson", "zero_inflated_negative_binomial",
            "gaussian_location_scale" or "cox". Or the class of any torch or Pyro distribution. Or a likelihood, such as
            `tc.Binomial(trials)` or `tc.NegativeBinomial(theta)`.
        link: For a binomial, "logit" or "probit".
        kernels: gpytorch kernels, under the names by which terms such as gp(x, kernel=name) know them.

    Example:
        ```python
        gam = GAM("y ~ s(x)", family="poisson").fit(frame)
        lower, upper = gam.interval({"x": [0.2, 0.7]})
        ```
    """

    KIND = "GAM"

    def __init__(
        self,
        formula: Formulas,
        family: FamilyLike = "gaussian",
        link: str | None = None,
        *,
        kernels: "Kernels | None" = None,
    ) -> None:
        super().__init__()
        refer(self, kernels=dict(kernels or {}), _declared=None)
        self.kernels: Kernels
        self._declared: Response
        self._configure(formula=formula, family=family, link=link)

    def _configure(self, *, formula: Formulas, family: FamilyLike, link: str | None) -> None:  # type: ignore[override]
        if isinstance(self._declared, Parametric) and family == self._declared.name:  # a state dict has only the name
            family = self._declared.definition.as_given()
        self.response = self._declared = response_of(formula, family, link)
        self.formula = formula
        self.family = self.response.name
        self.link = self.response.link

    def fit(
        self,
        frame: Frame,
        weights: Column | None = None,
        *,
        ar1: str | bool = False,
        max_iterations: int = 1000,
        progress: bool = True,
    ) -> Self:
        """Places the knots, and chooses the smoothing parameters and the coefficients. It returns the model.

        It runs on the device of the frame's tensors, to which the model moves, or else on the model's own.

        Args:
            frame: A data frame, a dict of columns, or a file's name.
            weights: An array or a column's name: inverse variances up to a factor for a Gaussian, gamma or Tweedie
                response, exposures for a Poisson one, numbers of trials for a binomial one, and otherwise how many
                times each row counts.
            ar1: For Gaussian errors that are correlated from each row to the next of its series: the column that labels
                the series, or True if there is one series. The rows of each must be in their order in time.
            max_iterations: Of the search for the smoothing parameters.
            progress: Whether a long search shows a bar.
        """
        table = Table(frame)
        device = self._follow(*table.tensors, weights)
        table = table.detached()
        if not table.rows:
            raise InputError("The data have no rows.")
        response = (self._declared if ar1 is False else Autoregressive(self._declared, ar1)).placed(table)
        data = response.observations(table, weights)
        if not data.weights.any():
            raise InputError("All the weights are zero.")
        response.require_valid(data)
        data = data.to(data.weights.to(device))
        with torch.no_grad():
            found = estimate(response, table, data, self.kernels, Search(max_iterations, progress))
        assessment = assess(found, data)
        with self._refitting():
            self.response = found.response
            self._adopt(found.predictors.matrix, list(found.predictors.owners), found.fit, assessment)
        warn_unless_converged(found.fit.verdict, "The smoothing fit")
        if assessment.misfits:
            warnings.warn(" ".join(["The fit is not to be trusted.", *assessment.misfits]), ConvergenceWarning, 2)
        return self

    def _adopt(self, matrix: ModelMatrix, owners: list[int], result: Fit, assessment: Assessment) -> None:
        variance = result.covariance_diagonal(unconditional=True)
        narrow = result.covariance_diagonal()
        self.matrix = matrix
        self.owners = owners
        self.beta = Coefficients(result.coef, variance, matrix.penalties(), result.log_lambda, result.scale, narrow)
        self._result = result
        self._assessment = assessment
        self._messages = result.messages + assessment.misfits
        self._copies: tuple[Tensor, dict[str, Effect]] | None = None

    @property
    def terms(self) -> dict[str, Effect]:
        """A copy of each term as an `nn.Module`, by its label. They are made anew once the model has changed."""
        if not self.is_fitted:
            return {}
        coef = self.beta.value.detach()
        if self._copies is None or not _is_same(self._copies[0], coef):
            self._copies = (coef, {effect.label: effect.to(coef) for effect in self._effects()})
        return self._copies[1]

    def _effects(self) -> Iterator[Effect]:
        """On the CPU."""
        result = self._held_fit()
        variance = result.covariance_diagonal()
        log_lambdas = np.split(result.log_lambda, np.cumsum([np.prod(basis.axes) for basis in self.matrix.bases])[:-1])
        for (basis, span), log_lambda in zip(self.matrix.placed(), log_lambdas, strict=True):
            effect = Effect.from_record(basis.record(), self.kernels)
            effect.adopt(as_numpy(result.coef)[span], variance[span], log_lambda, result.scale)
            yield effect

    def _held_fit(self) -> Fit:
        return replace(self.result, coef=as_numpy(self._held()).astype(float), unconditional=self._covariance())

    def loss(self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None) -> Tensor:
        """−log likelihood + ½ βᵀSβ/φ at the held coefficients, for any torch optimiser.

        The knots, the smoothing parameters and a Gaussian's noise φ stay as they were fitted. `fit` ends at its
        minimum, except that it corrects a family's other parameters for the degrees of freedom that the terms use.

        Args:
            frame: The covariates and the response.
            weights: As for `fit`.
            total_rows: If the frame is a minibatch, the number of rows in all the data.
        """
        self._require_fitted()
        table = Table(frame)
        noise = self.placement.new_tensor(self.result.scale)
        rows = self.response.log_likelihood(self._etas(table, self._held()), self._data(table, weights), noise)
        return self.beta.penalty() - batch_factor(table.rows, total_rows) * rows.sum(-1)

    def _data(self, table: Table, weights: Column | None, with_response: bool = True) -> Observations:
        data = self.response.observations(table, weights, with_response)
        if data.y is not None and data.y.ndim == 1 and is_constant(data.y):  # it refuses what the fit would
            self.response.require_valid(data)
        return data.to(self.placement)

    def pyro_model(
        self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None
    ) -> dict[str, Tensor]:
        """The fully Bayesian model, on the fitted knots, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "log_lambda", "beta", a Gaussian's "log_noise", and "y". The last is drawn under `Predictive`,
        or if the frame has no response. With weights that are exposures or trials it holds counts. Cox's model
        has its partial likelihood as the factor "y".

        Args:
            frame: The covariates, which may be other sites' values, and the response.
            weights: As for `fit`.
            total_rows: As for `loss`.
        """
        self._require_fitted()
        table = Table(frame)
        values = {}
        scale = self.placement.new_tensor(self.result.scale)
        if self.response.has_noise:
            fitted = scale.log() / 2
            error = scale.new_tensor(2 * max(self.result.freedom, 1)).rsqrt()
            values["log_noise"] = shared_site("log_noise", dist.Normal(fitted, _LOG_NOISE_SD), fitted, error)
            scale = (2 * values["log_noise"]).exp()
        values |= self.beta.sites(scale)
        is_observed = table.has(self.response.formula.response) and not is_predicting()
        data = self._data(table, weights, is_observed)
        eta = self._etas(table, monotone.clamped(self.matrix, values["beta"]))
        if is_observed and isinstance(self.response, Cox):
            total = self.response.log_likelihood(eta, data, scale).sum(-1)
            pyro.factor("y", batch_factor(table.rows, total_rows) * for_a_shared_site(total, 0))
            return values
        rows = self.response.distribution(eta, data, scale)
        counts = self.response.multiplicities(data) if data.is_weighted else None
        if counts is not None and ((counts == 0) | (counts == 1)).all():
            rows = rows.mask(counts > 0)
            counts = None
        y = self.response.observed(data) if is_observed else None
        return values | {"y": row_site("y", rows, y, counts, total_rows)}

    def residuals(self, frame: Frame, weights: Column | None = None, *, seed: Seed = 0) -> Numbers:
        """(rows,): quantile residuals, which are standard normal if the model is right, whatever its family.

        Args:
            frame: The covariates and the response.
            weights: As for `fit`. A row of weight 0 gives NaN.
            seed: For counts, categories and censored times, whose residuals are drawn within their intervals.
        """
        table = Table(frame)
        eta = self._etas(table, self._coef(table))
        data = self._data(table, weights)
        rows = self.response.distribution(eta, data, self.placement.new_tensor(self.result.scale))
        values = quantile_residuals(rows, self.response.observed(data), data, generator(seed))
        return table.in_kind(as_tensor(values, self.placement).where(data.weights > 0, torch.nan))

    def coefficients(self) -> dict[str, tuple[float, float]]:
        """The estimate and standard error of each linear coefficient, in the columns' own units and origin."""
        return summary.linear_coefficients(self._held_fit(), self.matrix, self.owners, len(self.response.formulas))

    def family_parameters(self) -> dict[str, float]:
        """The family's parameters that have no formula, such as "theta"; a Gaussian's variance "scale"; and "rho"."""
        self._require_fitted()
        response = self.response
        owners = range(len(response.formulas), len(response.parameters))
        values = self.beta.value.detach()[self.matrix.size - len(owners) :]
        constants = {response.parameters[i]: float(response.value(i, v)) for i, v in zip(owners, values, strict=True)}
        return response.estimates({"scale": self.result.scale} if response.has_noise else constants)

    def term_tests(self) -> pd.DataFrame:
        """Each term's `edf`, and a test that it is zero, with `rank`, `statistic` and `p_value`.

        A smooth also has `basis_p_value`, which is small if the residuals still follow its columns.
        """
        result = self.result
        precision = as_numpy(self.beta.precision()).astype(float) / result.scale
        basis_p_values = self._assessment.basis_p_values or [np.nan] * len(self.owners)
        rows = {
            basis.label: (*term_test(result, basis, span, precision, self._assessment.dispersion, self._freedom), p)
            for (basis, span), p in zip(self.matrix.placed(), basis_p_values, strict=True)
            if not basis.is_intercept
        }
        columns = ["edf", "rank", "statistic", "p_value", "basis_p_value"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="term"), columns)

    @property
    def aic(self) -> float:
        """−2 log likelihood + 2 degrees of freedom, which count the family's parameters and the choice of λ."""
        result = self.result
        others = len(self.family_parameters()) if self.response.has_noise else 0
        return float(2 * (result.edf.sum() + result.selection_edf + others - self._assessment.log_likelihood))

    @property
    def deviance_explained(self) -> float:
        """The share of the deviance about an intercept and the offsets that the main formula's terms remove."""
        self._require_fitted()
        return self._assessment.deviance_explained

    def summary(self) -> str:
        """The verdict, the measures of fit, the linear coefficients, and each term's degrees of freedom and tests."""
        numbers = self.family_parameters()
        if self.response.has_noise:
            numbers = {"noise sd": numbers.pop("scale") ** 0.5} | numbers
        lines = [
            f"{self.formula}  ({self.family}, {self.link} link, {len(self.result.fitted)} rows)",
            *summary.heading(self.result, self.verdict, numbers, self.aic, self.deviance_explained),
            *summary.coefficient_table(self.coefficients(), self._freedom),
            *summary.term_table(list(self._effects()), self.term_tests()),
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary() if self.is_fitted else f"GAM({self.formula!r}, {self.family!r}), not fitted"

    def plot(self) -> "Figure":
        """A matplotlib Figure with a panel for each term but the intercept, on the link scale, with 95% intervals."""
        from torchcal.smoothing.panels import figure

        return figure(self._held_fit(), self.matrix, self._quantile(0.95))

    def plot_check(self, frame: Frame, weights: Column | None = None) -> "Figure":
        """A matplotlib Figure of the quantile residuals on a `frame`, with its `weights` as for `fit`.

        They are drawn against normal quantiles, the linear predictor and each smooth's columns.
        """
        from torchcal.smoothing.panels import check_figure

        table = Table(frame)
        residuals = as_numpy(self.residuals(frame, weights))
        against = {"linear predictor": as_numpy(self.predict(frame, link=True))}
        against |= {name: as_numpy(table.constant(name)) for basis in self.matrix.bases for name in basis.extents}
        return check_figure(residuals, against)

    def record(self) -> Record:
        formula = self.formula
        if isinstance(self.response, Parametric) and self.response.fixed:
            given = formula if isinstance(formula, Mapping) else {self.response.parameters[0]: formula}
            formula = {**given, **self.response.fixed}
        return {
            "settings": {"formula": formula, "family": self.family, "link": self.link},
            "fit": self.result.record(),
            "effects": self.matrix.record(),
            "owners": self.owners,
            "assessment": asdict(self._assessment),
            "held": self.beta.value,
            **self.response.record(),
        }

    def _restore(self, record: Record) -> None:
        self._declared = self._declared.restored(record)
        self.response = Autoregressive(self._declared, **record["ar1"]) if "ar1" in record else self._declared
        matrix = ModelMatrix.from_record(record["effects"], self.kernels)
        owners = record.get("owners", [0] * len(matrix.bases))
        self._adopt(matrix, owners, Fit.from_record(record["fit"]), Assessment(**record.get("assessment", {})))
        self._restore_held(record)

    @classmethod
    def load(cls, path: PathLike, *, family: FamilyLike | None = None, kernels: "Kernels | None" = None) -> Self:
        """What `save` wrote to `path`. Files hold no code, so give a `family` or `kernels` of your own again."""

        def build(record: Record) -> "GAM":
            model = cls(**record["settings"] | ({"family": family} if family else {}), kernels=kernels)
            if model.family != record["settings"]["family"]:
                raise InputError(f"{path} has the family {record['settings']['family']}, not {model.family}.")
            with model._refitting():
                model._restore(record)
            return model

        return cast(Self, GAM._read(path, build))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)
