"""Generalised additive models, from a formula and a data frame."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pyro.distributions as dist
import torch
from scipy import sparse, stats
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, is_constant, refer
from torchcal.distributions import is_predicting
from torchcal.errors import InputError
from torchcal.formula.coding import model_matrix
from torchcal.formula.coefficients import Coefficients
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.parsing import parse
from torchcal.formula.regression import Regression, require_level, standard_error
from torchcal.formula.sites import batch_factor, row_site, shared_site
from torchcal.formula.table import Column, Frame, Table
from torchcal.io.savable import Record
from torchcal.likelihoods import Binomial, Likelihood
from torchcal.likelihoods.base import Linked
from torchcal.likelihoods.families import INVERSE_LINKS
from torchcal.likelihoods.named import as_linked, link_of
from torchcal.penalised.fit import Fit, reml
from torchcal.smoothing.effect import Effect

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 50
_LOG_NOISE_SD = 3.0  # of the prior on the log of a Gaussian's noise, about its fitted value


class GAM(Regression):
    """link(E y) = the sum of the formula's terms, with every smoothing parameter chosen by REML.

    Calling it gives `predict`. A frame with a tensor column gives tensors, differentiable in that column and in the
    coefficients `beta`. Any other frame gives NumPy.

    Args:
        formula: Such as "y ~ s(x) + te(u, v) + re(g) + z + offset(o)".
        family: "gaussian", "poisson" or "binomial"; or `tc.Gaussian()`, `tc.Poisson()` or `tc.Binomial(trials)`.
        link: For a binomial, "logit" or "probit".

    Example:
        gam = GAM("y ~ s(x)", family="poisson").fit(frame)
        lower, upper = gam.interval({"x": [0.2, 0.7]})
    """

    KIND = "GAM"

    def __init__(self, formula: str, family: str | Likelihood = "gaussian", link: str | None = None) -> None:
        super().__init__()
        self._configure(formula=formula, family=family, link=link)

    def _configure(self, *, formula: str, family: str | Likelihood, link: str | None) -> None:  # type: ignore[override]
        refer(self, likelihood=as_linked(family))
        self.likelihood: Linked
        self.formula = formula
        self.family = self.likelihood.NAME
        self.link = link_of(self.likelihood, link)
        self._parsed = parse(formula)

    def fit(
        self, frame: Frame, weights: Column | None = None, *, max_iterations: int = 1000, progress: bool = True
    ) -> Self:
        """Places the knots, and chooses the smoothing parameters and the coefficients. It returns the model.

        Args:
            frame: A data frame, or a dict of columns.
            weights: An array or a column's name: inverse variances up to a factor, exposures, or numbers of trials.
            max_iterations: Of the search for the smoothing parameters.
            progress: Whether a long search shows a bar.
        """
        table = Table(frame).detached()
        if not table.rows:
            raise InputError("The data have no rows.")
        y = table.constant(self._parsed.response)
        w = table.weights(weights)
        if not w.any():
            raise InputError("All the weights are zero.")
        matrix = model_matrix(self._parsed.terms, table, np.flatnonzero(w))
        if self.family == "gaussian" and weights is None:
            _require_replicates(matrix, table)

        def name(column: int) -> str:
            return "the straight part of " * (matrix.owner(column)[0].kind == "smooth") + matrix.describe(column)

        result = reml(
            matrix.sparse(table),
            as_numpy(y),
            matrix.penalties(),
            self.likelihood,
            self.link,
            None if weights is None else w,
            table.total(self._parsed.offsets),
            max_iterations=max_iterations,
            progress=progress,
            name=name,
        )
        with self._refitting():
            self._adopt(matrix, result)
        return self

    def _adopt(self, matrix: ModelMatrix, result: Fit) -> None:
        variance = result.covariance_diagonal(unconditional=True)
        self.matrix = matrix
        self.beta = Coefficients(result.coef, variance, matrix.penalties(), result.log_lambda, result.scale)
        self._result = result
        self._messages = result.messages
        self._copies: tuple[Tensor, dict[str, Effect]] | None = None

    @property
    def result(self) -> Fit:
        """The `Fit` as it was found: coefficients, smoothing parameters and their covariance."""
        self._require_fitted()
        return self._result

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
            effect = Effect.from_record(basis.record())
            effect.adopt(as_numpy(result.coef)[span], variance[span], log_lambda, result.scale)
            yield effect

    def _held_fit(self) -> Fit:
        return replace(self.result, coef=as_numpy(self.beta.value).astype(float))

    def _known(self, labels: str | Collection[str]) -> Collection[str]:
        self._require_fitted()
        return self.matrix.labels(labels)

    def _eta(self, table: Table, coef: Tensor, exclude: Collection[str] = ()) -> Tensor:
        return self.matrix.times(table, coef, self._known(exclude)) + table.total(self._parsed.offsets, coef)

    def _estimate(self, table: Table, exclude: Collection[str]) -> tuple[Tensor, Tensor]:
        """The sum of the terms, and its variance."""
        coef = self._coef(table)
        values, columns = self.matrix.rows(table, self._known(exclude))
        between = self.matrix.new_level_variance(table, self.beta.mean_squares(), self._known(exclude))
        return (values * coef[columns]).sum(-1), self.result.unconditional.of_rows(values, columns) + between

    def predict(self, frame: Frame, exclude: Collection[str] = (), *, link: bool = False) -> Numbers:
        """(..., rows): the mean of y at each row of the `frame`, or its `link`.

        The terms in `exclude` count as zero, and need no columns.
        """
        table = Table(frame)
        eta = self._eta(table, self._coef(table), exclude)
        return table.in_kind(eta if link else INVERSE_LINKS[self.link](eta))

    forward = predict

    def interval(
        self, frame: Frame, level: float = 0.95, exclude: Collection[str] = (), *, observation: bool = False
    ) -> tuple[Numbers, Numbers]:
        """The lower and upper credible limits of `predict`.

        Args:
            frame: The covariates.
            level: The probability between the limits.
            exclude: The labels of terms that count as zero.
            observation: For a Gaussian, the limits of a new observation of weight 1, in place of the mean's.
        """
        require_level(level)
        if observation and self.family != "gaussian":
            raise InputError("observation=True is for the gaussian family. Other intervals are for the mean.")
        table = Table(frame)
        value, variance = self._estimate(table, exclude)
        eta = value + table.total(self._parsed.offsets, value)
        freedom = self.result.freedom if self.family == "gaussian" else np.inf
        half = float(stats.t.ppf((1 + level) / 2, freedom)) * standard_error(variance + observation * self.result.scale)
        mean = INVERSE_LINKS[self.link]
        return table.in_kind(mean(eta - half)), table.in_kind(mean(eta + half))

    def effect(self, term: str, frame: Frame) -> tuple[Numbers, Numbers]:
        """The value on the link scale of the `term` with that label, at each row of the `frame`, and its error."""
        (term,) = self._known(term)
        table = Table(frame)
        value, variance = self._estimate(table, [basis.label for basis in self.matrix.bases if basis.label != term])
        return table.in_kind(value), table.in_kind(standard_error(variance))

    def loss(self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None) -> Tensor:
        """−log likelihood + ½ βᵀSβ/φ at the held coefficients, for any torch optimiser. `fit` ends at its minimum.

        The knots, the smoothing parameters and a Gaussian's noise φ stay as they were fitted.

        Args:
            frame: The covariates and the response.
            weights: As for `fit`.
            total_rows: If the frame is a minibatch, the number of rows in all the data.
        """
        self._require_fitted()
        table = Table(frame)
        rows = self._rows(table, weights, self.beta.value, self.placement.new_tensor(self.result.scale))
        log_likelihood = rows.log_prob(self._observed(table, weights)).sum(-1)
        return self.beta.penalty() - batch_factor(table.rows, total_rows) * log_likelihood

    def pyro_model(
        self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None
    ) -> dict[str, Tensor]:
        """The fully Bayesian model, on the fitted knots, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "log_lambda", "beta", a Gaussian's "log_noise", and "y". The last is drawn under `Predictive`,
        or if the frame has no response. With weights that are exposures or trials it holds counts.

        Args:
            frame: The covariates, which may be other sites' values, and the response.
            weights: As for `fit`.
            total_rows: As for `loss`.
        """
        self._require_fitted()
        table = Table(frame)
        values = {}
        scale = self.placement.new_tensor(self.result.scale)
        if self.family == "gaussian":
            fitted = scale.log() / 2
            error = scale.new_tensor(2 * max(self.result.freedom, 1)).rsqrt()
            values["log_noise"] = shared_site("log_noise", dist.Normal(fitted, _LOG_NOISE_SD), fitted, error)
            scale = (2 * values["log_noise"]).exp()
        values |= self.beta.sites(scale)
        is_observed = self._parsed.response in table.names and not is_predicting()
        rows = self._rows(table, weights, values["beta"], scale)
        y = self._observed(table, weights) if is_observed else None
        return values | {"y": row_site("y", rows, y, total_rows=total_rows)}

    def _rows(self, table: Table, weights: Column | None, coef: Tensor, scale: Tensor) -> dist.TorchDistribution:
        """The distribution of each row's response."""
        w = table.weights(weights).to(coef)
        rows = self.likelihood.at_predictor(self._eta(table, coef), self.link, w.where(w > 0, 1), scale[..., None])
        return rows if weights is None else rows.mask(w > 0)

    def _observed(self, table: Table, weights: Column | None) -> Tensor:
        y = table.numbers(self._parsed.response)
        w = table.weights(weights)
        if y.ndim == 1 and is_constant(y):  # it refuses what the fit would
            self.likelihood.of_rows(as_tensor(y).cpu(), None if weights is None else w, self.link)
        return self.likelihood.observed(y.to(self.placement), w.where(w > 0, 1).to(self.placement))

    def coefficients(self) -> dict[str, tuple[float, float]]:
        """The estimate and standard error of each linear coefficient, in the columns' own units and origin."""
        result = self._held_fit()
        linear = [(basis, span) for basis, span in self.matrix.placed() if basis.kind == "linear"]
        names = [basis.describe(i) for basis, _ in linear for i in range(basis.size)]
        if not names:
            return {}
        rows = sparse.eye_array(len(names), len(result.coef), format="lil")
        for basis, span in linear:
            if basis.centre.any():  # only with an intercept, which comes first
                rows[0, span.start] = -float(basis.centre)
        errors = np.sqrt(as_numpy(result.variance(rows, unconditional=True)))
        return {name: (float(b), float(se)) for name, b, se in zip(names, rows @ result.coef, errors, strict=True)}

    def summary(self) -> str:
        """The verdict, the linear coefficients, and each penalised term's degrees of freedom."""
        result = self.result
        linear = [f"{b:12.5g} {se:12.5g}  {name}" for name, (b, se) in self.coefficients().items()]
        if len(linear) > _MOST_LINES:
            linear[_MOST_LINES:] = [f"and {len(linear) - _MOST_LINES} more: see coefficients()"]
        penalised = [
            f"{result.edf[span].sum():12.2f} {effect.size:12d} {effect.log_lambda.numel():12d}  {effect.label}"
            + (f", sd {float(effect.prior_sd[0]):.4g}" if effect.kind == "random" else "")
            for effect, (_, span) in zip(self._effects(), self.matrix.placed(), strict=True)
            if effect.kind != "linear"
        ]
        noise = f", noise sd {result.scale**0.5:.5g}" if self.family == "gaussian" else ""
        lines = [
            f"{self.formula}  ({self.family}, {self.link} link, {len(result.fitted)} rows)",
            f"{'Converged' if result.converged else 'NOT CONVERGED'} after {result.iterations} iterations: "
            f"score {result.score:.4f}, edf {result.edf.sum():.2f}{noise}",
            *self.verdict.messages,
            *(f"Note: {note}" for note in self.verdict.notes),
        ]
        for header, body in ((("estimate", "std. error"), linear), (("edf", "coefficients", "lambdas"), penalised)):
            lines += ["", " ".join(f"{name:>12}" for name in header) + "  term", *body] if body else []
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary() if self.is_fitted else f"GAM({self.formula!r}, {self.family!r}), not fitted"

    def plot(self) -> "Figure":
        """A matplotlib Figure with a panel for each term but the intercept."""
        from torchcal.smoothing.panels import figure

        return figure(self._held_fit(), self.matrix)

    def record(self) -> Record:
        record = {
            "settings": {"formula": self.formula, "family": self.family, "link": self.link},
            "fit": self.result.record(),
            "effects": self.matrix.record(),
            "held": self.beta.value,
        }
        if isinstance(self.likelihood, Binomial):
            record["trials"] = self.likelihood.tables["trials"]
        return record

    def _restore(self, record: Record) -> None:
        if "trials" in record:
            refer(self, likelihood=Binomial(record["trials"]))
        self._adopt(ModelMatrix.from_record(record["effects"]), Fit.from_record(record["fit"]))
        self._restore_held(record)


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b)


def _require_replicates(matrix: ModelMatrix, table: Table) -> None:
    for basis in matrix.bases:
        if basis.kind == "random" and not basis.multipliers and len(basis.rows(table)[1].unique()) == table.rows:
            raise InputError(
                f"The model is not identifiable: {basis.label} has one row for each level, so it cannot be told "
                "from the noise. Remove it."
            )
