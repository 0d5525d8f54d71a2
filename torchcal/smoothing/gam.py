"""Generalised additive models, from a formula and a data frame."""

import copy
from collections.abc import Collection
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse, stats

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.coding import effects_of, model_matrix
from torchcal.formula.effect import Effect
from torchcal.formula.parsing import parse
from torchcal.formula.table import Table, in_kind
from torchcal.io import Savable
from torchcal.penalised.families import INVERSE_LINKS, link_of
from torchcal.penalised.fit import Fit, reml

_MOST_LINES = 50


class GAM(Savable):
    """link(E y) = the sum of the formula's terms, with every smoothing parameter chosen by REML.

    A formula looks like "y ~ s(x) + te(u, v) + re(g) + z + offset(o)". `family` is "gaussian", "poisson" or "binomial",
    whose `link` is "logit" or "probit". After `fit`, `terms` has a copy of each term as an `nn.Module`.
    """

    KIND = "GAM"

    def __init__(self, formula: str, family: str = "gaussian", link: str | None = None) -> None:
        self.formula, self.family, self.link = formula, family, link_of(family, link)
        self._parsed = parse(formula)
        self._result: Fit | None = None
        self._effects: list[Effect] = []
        self.terms: dict[str, Effect] = {}

    def fit(self, frame: Any, weights: Any = None, *, max_iterations: int = 1000, progress: bool = True) -> Self:
        """`weights` is an array or a column's name: inverse variances up to a factor, or numbers of trials."""
        table = Table(frame)
        if not table.rows:
            raise InputError("The data have no rows.")
        y = as_numpy(table.numbers(self._parsed.response))
        weights = None if weights is None else _weights(weights, table)
        seen = np.broadcast_to(True if weights is None else as_numpy(weights) != 0, table.rows)
        if not seen.any():
            raise InputError("All the weights are zero.")
        effects = effects_of(self._parsed.terms, table, np.flatnonzero(seen))
        starts = _starts(effects)
        if self.family == "gaussian" and weights is None:
            _require_replicates(effects, table)

        def name(column: int) -> str:
            i = int(np.searchsorted(starts, column, side="right")) - 1
            part = "the straight part of " if effects[i].kind == "smooth" else ""
            return part + effects[i].describe(column - starts[i])

        result = reml(
            model_matrix(effects, table),
            y,
            [penalty for effect, start in zip(effects, starts, strict=False) for penalty in effect.penalties(start)],
            self.family,
            self.link,
            weights,
            self._offset(table),
            max_iterations=max_iterations,
            progress=progress,
            name=name,
        )
        return self._adopt(effects, result)

    def _adopt(self, effects: list[Effect], result: Fit) -> Self:
        variance = result.local.diagonal() + np.square(result.root).sum(1)
        coefs, variances = (np.split(values, _starts(effects)[1:-1]) for values in (result.coef, variance))
        log_lambdas = np.split(result.log_lambda, np.cumsum([np.prod(effect.axes) for effect in effects])[:-1])
        for effect, coef, spread, log_lambda in zip(effects, coefs, variances, log_lambdas, strict=True):
            effect.adopt(coef, spread, log_lambda, result.scale)
        self._effects, self._result = effects, result
        self.terms = {effect.label: copy.deepcopy(effect) for effect in effects}
        return self

    @property
    def result(self) -> Fit:
        """The underlying `Fit`: coefficients, smoothing parameters and their covariance."""
        if self._result is None:
            raise InputError("This GAM is not fitted. Call .fit(frame) first.")
        return self._result

    @property
    def converged(self) -> bool:
        """Whether the smoothing parameters were found. If not, `result.messages` has the reasons."""
        return self.result.converged

    def _offset(self, table: Table) -> np.ndarray:
        return as_numpy(table.total(self._parsed.offsets))

    def _rows(self, table: Table, exclude: Collection[str]) -> tuple[sparse.csr_array, np.ndarray]:
        coef = self.result.coef
        X = model_matrix(self._effects, table, self._known([exclude] if isinstance(exclude, str) else exclude))
        return X, X @ coef

    def _known(self, labels: Collection[str]) -> Collection[str]:
        known = [effect.label for effect in self._effects]
        if unknown := [label for label in labels if label not in known]:
            raise InputError(f"There is no term {unknown[0]!r}. The fitted terms are {known}.")
        return labels

    def _response(self, eta: np.ndarray, table: Table) -> Any:
        return in_kind(INVERSE_LINKS[self.link](as_tensor(eta)), table.frame)

    def predict(self, frame: Any, exclude: Collection[str] = (), *, link: bool = False) -> Any:
        """The mean of y, or its `link`. The terms in `exclude` count as zero, and need no columns."""
        table = Table(frame)
        eta = self._rows(table, exclude)[1] + self._offset(table)
        return in_kind(eta, frame) if link else self._response(eta, table)

    def interval(
        self, frame: Any, level: float = 0.95, exclude: Collection[str] = (), *, observation: bool = False
    ) -> tuple[Any, Any]:
        """The lower and upper credible limits of the mean or, for a Gaussian, of a new `observation` of weight 1."""
        if not 0 < level < 1:
            raise InputError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")
        if observation and self.family != "gaussian":
            raise InputError("observation=True is for the gaussian family. Other intervals are for the mean.")
        table = Table(frame)
        (X, eta), result = self._rows(table, exclude), self.result
        freedom = result.freedom if self.family == "gaussian" else np.inf
        half = stats.t.ppf((1 + level) / 2, freedom) * np.sqrt(result.variance(X) + observation * result.scale)
        eta = eta + self._offset(table)
        return self._response(eta - half, table), self._response(eta + half, table)

    def effect(self, term: str, frame: Any) -> tuple[Any, Any]:
        """One term's value on the link scale, and its standard error."""
        self._known([term])
        table = Table(frame)
        X, value = self._rows(table, [effect.label for effect in self._effects if effect.label != term])
        return in_kind(value, frame), in_kind(np.sqrt(self.result.variance(X)), frame)

    def coefficients(self) -> dict[str, tuple[float, float]]:
        """The estimate and standard error of each linear coefficient, in the columns' own units and origin."""
        result, linear = self.result, [effect for effect in self._effects if effect.kind == "linear"]
        names = [effect.describe(i) for effect in linear for i in range(effect.size)]
        rows = sparse.eye_array(len(names), len(result.coef), format="lil")
        for effect, start in zip(linear, _starts(linear), strict=False):
            if effect.centre.any():  # only with an intercept, which comes first
                rows[0, start] = -float(effect.centre)
        estimates, errors = rows @ result.coef, np.sqrt(result.variance(rows)) if names else []
        return {name: (float(b), float(se)) for name, b, se in zip(names, estimates, errors, strict=True)}

    def summary(self) -> str:
        """The verdict, the linear coefficients, and each penalised term's degrees of freedom."""
        result = self.result
        linear = [f"{b:12.5g} {se:12.5g}  {name}" for name, (b, se) in self.coefficients().items()]
        if len(linear) > _MOST_LINES:
            linear[_MOST_LINES:] = [f"and {len(linear) - _MOST_LINES} more: see coefficients()"]
        penalised = [
            f"{edf.sum():12.2f} {effect.size:12d} {effect.log_lambda.numel():12d}  {effect.label}"
            + (f", sd {float(effect.prior_sd[0]):.4g}" if effect.kind == "random" else "")
            for effect, edf in zip(self._effects, np.split(result.edf, _starts(self._effects)[1:-1]), strict=True)
            if effect.kind != "linear"
        ]
        noise = f", noise sd {result.scale**0.5:.5g}" if self.family == "gaussian" else ""
        lines = [
            f"{self.formula}  ({self.family}, {self.link} link, {len(result.fitted)} rows)",
            f"{'Converged' if result.converged else 'NOT CONVERGED'} after {result.iterations} iterations: "
            f"score {result.score:.4f}, edf {result.edf.sum():.2f}{noise}",
            *result.messages,
        ]
        for header, body in ((("estimate", "std. error"), linear), (("edf", "coefficients", "lambdas"), penalised)):
            lines += ["", " ".join(f"{name:>12}" for name in header) + "  term", *body] if body else []
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"GAM({self.formula!r}, {self.family!r}), not fitted" if self._result is None else self.summary()

    def plot(self) -> Any:
        """A matplotlib Figure with a panel for each term but the intercept."""
        from torchcal.smoothing.panels import figure

        return figure(self._effects, self.result)

    def record(self) -> dict[str, Any]:
        settings = {"formula": self.formula, "family": self.family, "link": self.link}
        return {"settings": settings, "effects": [e.record() for e in self._effects], "fit": self.result.record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        effects = [Effect.from_record(**effect) for effect in record["effects"]]
        return cls(**record["settings"])._adopt(effects, Fit.from_record(record["fit"]))


def _require_replicates(effects: list[Effect], table: Table) -> None:
    for effect in effects:
        if effect.kind == "random" and not effect.multipliers and len(effect.rows(table)[1].unique()) == table.rows:
            raise InputError(
                f"The model is not identifiable: {effect.label} has one row for each level, so it cannot be told "
                "from the noise. Remove it."
            )


def _weights(weights: Any, table: Table) -> Any:
    return weights if isinstance(weights, Real) else table.argument("weights", weights).numbers("weights")


def _starts(effects: list[Effect]) -> np.ndarray:
    return np.cumsum([0, *(effect.size for effect in effects)])
