"""Probit models in which scores shift a row's risk and leave the average risk at its covariates alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, hold, is_constant
from torchcal.conditional.covariance.rao import as_counts
from torchcal.conditional.folds import deal
from torchcal.conditional.follow_up import warn_if_unseen
from torchcal.conditional.groups import Terms
from torchcal.conditional.misfit import small_bases
from torchcal.conditional.slope.averaging import averaged
from torchcal.conditional.slope.design import Risk, Scores, SlopeDesign, dense
from torchcal.conditional.slope.fit import Survival, maximise
from torchcal.conditional.slope.formulas import read_formulas
from torchcal.conditional.slope.mixture import ScoreMixture
from torchcal.conditional.slope.outcomes import Outcomes
from torchcal.conditional.slope.prediction import Prediction, Predictor
from torchcal.conditional.slope.sandwich import sandwich
from torchcal.conditional.slope.scores import FirstStage
from torchcal.distributions import is_predicting
from torchcal.errors import InputError
from torchcal.formula.coefficients import Coefficients
from torchcal.formula.matrix import known_labels
from torchcal.formula.regression import Regression, require_level
from torchcal.formula.sites import batch_factor, row_site
from torchcal.formula.table import Column, Frame, Table
from torchcal.io.savable import Record
from torchcal.likelihoods.densities import log_normal_cdf
from torchcal.penalised.penalties import entries_of
from torchcal.seeds import Seed
from torchcal.verdict import warn_unless_converged

_FOLDS = 5
_HARMLESS_MISFIT = 0.005  # of the residuals' variance, most of which is an outcome's own chance
_SETTINGS = ("formula", "scores", "slope", "given", "chart", "correct_entry")


class Estimate(NamedTuple):
    """Values, and their standard errors."""

    value: Numbers
    se: Numbers


class MarginalSlope(Regression):
    """Adds scores z to a model of risk, whose index q still gives the average risk at the covariates a.

    P(y = 1 | a, z) = Φ(η) or S(t | a, z) = Φ(−η), with η = q √(1 + rᵀΣr) + rᵀz, so that z averages out to Φ(±q).

    A first stage calibrates the scores to z | a ~ N(0, Σ(a)). Scores that it cannot make normal, such as binary
    ones, are averaged over their own distribution. Each prediction takes `exclude`, the labels of terms to leave out.

    Calling the model gives `predict`. A frame with a tensor column gives tensors, differentiable in that column and in
    the coefficients `beta`. Any other frame gives NumPy.

    Args:
        formula: The outcome and q's terms: "y ~ ...", "Surv(exit, event) ~ ..." or "Surv(entry, exit, event) ~ ...".
        scores: The columns that hold them.
        slope: The terms of each score's r.
        given: The terms on which the scores are calibrated, by default those of the other two.
        chart: Whether each score gets a `TransformationModel`, or only its location and scale are corrected.
        correct_entry: With late entry, calibrates for those alive at time 0, and not for those who lived to enter.

    Example:
        ```python
        risk = MarginalSlope("y ~ s(age)", scores=["z1", "z2"]).fit(frame)
        risk.predict(frame, marginal=True)
        ```
    """

    KIND = "MarginalSlope"
    covariance: Tensor  # of the coefficients, from both stages and from the choice of λ

    def __init__(
        self,
        formula: str,
        scores: str | Sequence[str],
        slope: str = "1",
        given: str | None = None,
        *,
        chart: bool = True,
        correct_entry: bool = True,
    ) -> None:
        super().__init__()
        self._configure(
            formula=formula, scores=scores, slope=slope, given=given, chart=chart, correct_entry=correct_entry
        )

    def _configure(  # type: ignore[override]
        self,
        *,
        formula: str,
        scores: str | Sequence[str],
        slope: str,
        given: str | None,
        chart: bool,
        correct_entry: bool,
    ) -> None:
        self.formula = formula
        self.scores = [scores] if isinstance(scores, str) else list(scores)
        self.slope = slope
        self.chart = chart
        self.correct_entry = correct_entry
        self._formulas = read_formulas(formula, self.scores, slope, given)
        self.given = self._formulas.given
        self.is_survival = self._formulas.is_survival

    def fit(self, frame: Frame, weights: Column | None = None, groups: Column | None = None, *, seed: Seed = 0) -> Self:
        """Fits both stages, and returns the model.

        Args:
            frame: A data frame, or a dict of columns.
            weights: Sampling weights, as an array or a column's name.
            groups: Likewise, labels that mark related rows.
            seed: Of the dealing into folds, over which charted scores are cross-fitted.
        """
        table = Table(frame)
        device = self._follow(*table.tensors, weights)
        table, w, group = _training_rows(table.detached(), weights, groups)
        outcomes = Outcomes(self._formulas, table)
        design = outcomes.placed_design(self.scores)
        period = outcomes.found_period()
        outcome = outcomes.likelihood(design, period, as_tensor(w))
        independent = table.rows if group is None else int(group.max()) + 1
        folds = deal(table, min(_FOLDS, independent), group, seed) if self.chart else None
        first_stage, scores = FirstStage.fitted(self.scores, self.given, table, w, group, folds, device)
        optimum = maximise(design, outcome, dense(design.slope_terms, table), scores, device)

        corrects_entry = isinstance(outcome, Survival) and len(outcome.late) > 0 and self.correct_entry
        scores, optimum, mixture = averaged(first_stage, table, outcome, scores, optimum, group, corrects_entry)
        feedback = torch.zeros_like(optimum.information)
        if isinstance(outcome, Survival) and corrects_entry and not optimum.messages:
            optimum, feedback = first_stage.correct_for_entry(table, outcome, scores, optimum)
        influence = first_stage.influence(table, w, scores, optimum, is_normal=mixture is None)
        misfits = small_bases(design.terms, table, as_numpy(optimum.residuals()), w, _HARMLESS_MISFIT, group)
        fit = {
            "coef": as_numpy(optimum.at.coef),
            "covariance": sandwich(optimum, influence, feedback, group, robust=np.ptp(w) > 0),
            "of_smoothing": as_numpy(optimum.last.covariance() - optimum.last.covariance(unconditional=False)),
            "log_lambda": optimum.log_lambda,
            "period": period,
            "horizon": outcomes.horizon(optimum.at, outcome.weights),
            "freedom": None if group is None else independent - 1,
            "messages": first_stage.messages + (optimum.messages or misfits),
            "mixture": mixture and mixture.record(),
        }
        with self._refitting():
            self._adopt(design, first_stage, fit)
        warn_unless_converged(self.verdict, "The marginal-slope fit")
        return self

    def _adopt(self, design: SlopeDesign, first_stage: FirstStage, fit: Record) -> None:
        self.design = design
        self.first_stage = first_stage
        self.beta = Coefficients(fit["coef"], fit["covariance"].diagonal(), design.penalties(), fit["log_lambda"])
        hold(self, covariance=fit["covariance"] + fit.get("of_smoothing", 0.0))  # which format 1 lacks
        self.mixture = ScoreMixture(**fit["mixture"]) if fit.get("mixture") else None
        self.period = fit.get("period")  # in format 1, times are exact
        self.horizon = fit.get("horizon")
        self._fit = fit
        self._messages = fit["messages"]

    def _risk(self, table: Table, coef: Tensor) -> Risk:
        return Risk(self.design, coef, dense(self.design.slope_terms, table), self.first_stage(table))

    @property
    def messages(self) -> list[str]:
        """Why the fit is not to be trusted. Empty if it converged."""
        return self.verdict.messages

    @property
    def calibration(self) -> FirstStage:
        """The first stage: its `charts`, and its `covariance` with that one's tests."""
        self._require_fitted()
        return self.first_stage

    def calibrated_scores(self, frame: Frame) -> Numbers:
        """(rows, K): z for each row of the `frame`, from the first stage's fit to all rows."""
        table = Table(frame)
        return table.in_kind(self.calibration(table).z)

    def score_covariance(self, frame: Frame) -> Numbers:
        """(rows, K, K): Σ(a) for each row of the `frame`, which is a correlation matrix."""
        table = Table(frame)
        return table.in_kind(self.calibration.correlation(table))

    def slopes(self, frame: Frame, *, exclude: Terms = ()) -> Estimate:
        """r for each row of the `frame` without the terms in `exclude`, and its standard error, each (rows, K)."""
        table = Table(frame)
        slopes = self._predictor(table, exclude).slopes()
        return Estimate(table.in_kind(slopes.value), table.in_kind(slopes.error))

    def index(self, frame: Frame, times: ArrayLike | None = None, *, exclude: Terms = ()) -> Estimate:
        """q for each row of the `frame`, and its standard error. `times` and `exclude` are as for `predict`."""
        table = Table(frame)
        index = self._link(table, True, times, exclude)
        return Estimate(table.in_kind(index.value, times), table.in_kind(index.error, times))

    def predict(
        self, frame: Frame, marginal: bool = False, times: ArrayLike | None = None, *, exclude: Terms = ()
    ) -> Numbers:
        """(rows, *times.shape): P(y = 1), or S(t). A row from a new group gets the average over groups.

        Args:
            frame: The covariates and the scores.
            marginal: Averages over the scores, which the frame then need not have.
            times: For a survival model. Without them, survival is to each row's own exit time.
            exclude: Terms of q and of r to leave out. Without its `re()`, a row is from a new group.
        """
        table = Table(frame)
        eta = self._link(table, marginal, times, exclude, with_error=False)
        return table.in_kind(self._probability(eta.value / (1 + eta.between).sqrt()), times)

    forward = predict

    def interval(
        self,
        frame: Frame,
        level: float = 0.95,
        marginal: bool = False,
        times: ArrayLike | None = None,
        *,
        exclude: Terms = (),
    ) -> tuple[Numbers, Numbers]:
        """The limits of what `predict` gives for this `frame`, `marginal`, `times` and `exclude`.

        The probability `level` lies between them. For a row from a new group, they are those of that group's own risk.
        """
        require_level(level)
        table = Table(frame)
        eta = self._link(table, marginal, times, exclude)
        half = self._sign * float(stats.t.ppf((1 + level) / 2, self._fit["freedom"] or np.inf)) * eta.error
        lower, upper = (table.in_kind(self._probability(eta.value + side * half), times) for side in (-1, 1))
        return lower, upper

    @property
    def _sign(self) -> int:
        return -1 if self.is_survival else 1

    def _probability(self, eta: Tensor) -> Tensor:
        return torch.erfc(-self._sign * eta / math.sqrt(2)) / 2

    def _predictor(self, table: Table, exclude: Terms, times: object = None, with_error: bool = True) -> Predictor:
        self._require_fitted()
        coef = self.beta.value if isinstance(times, Tensor) else self._coef(table)
        known = [basis.label for terms in (self.design.terms, self.design.slope_terms) for basis in terms.bases]
        covariance = self.covariance if with_error else None
        return Predictor(self.design, coef, covariance, self.beta.mean_squares(), table, known_labels(exclude, known))

    def _link(
        self, table: Table, marginal: bool, times: ArrayLike | None, exclude: Terms, with_error: bool = True
    ) -> Prediction:
        """The marginal index, or else η."""
        predictor = self._predictor(table, exclude, times, with_error)
        shape, grid = self._grid(table, times)
        rows = Outcomes(self._formulas, table).index_rows(self.design, exclude=predictor.exclude)
        if not marginal:
            self._require_scores(table)
            link = predictor.conditional(self.first_stage(table))
        elif self.mixture is None:
            link = predictor.marginal()
        else:
            correlation = self.first_stage.correlation(table)
            scores = Scores(torch.zeros_like(correlation[..., 0]), correlation)
            link = predictor.averaged(scores, self.mixture, self.first_stage.terms)

        def at(time: Tensor) -> list[Tensor]:
            """At time 0 it is −∞, and known exactly."""
            value, *variances = link(rows._replace(ramps=self.design.ramps(time.where(time != 0, 1))))
            return [value.masked_fill(time == 0, -torch.inf), *((v * (time != 0)).expand_as(value) for v in variances)]

        results = [torch.stack(parts, -1) for parts in zip(*map(at, grid), strict=True)]
        return Prediction(*(values.reshape(values.shape[:-1] + shape) for values in results))

    def _require_scores(self, table: Table) -> None:
        for name in self.scores:
            if table.has(name):
                continue
            try:
                table.numbers(name)  # a file may have it in other letters
            except InputError as error:
                raise InputError(f"{error} To average over the scores, pass marginal=True.") from error

    def _grid(self, table: Table, times: ArrayLike | None) -> tuple[tuple[int, ...], Sequence[Tensor]]:
        """The shape that the times add to a result, and each time, for all rows or for each."""
        if not self.is_survival:
            if times is not None:
                raise InputError("times= is for a survival model, whose formula starts with Surv().")
            return (), [self.placement.new_ones(1)]
        values = as_tensor(table.numbers(self._formulas.outcome[-2]) if times is None else times, self.placement)
        if is_constant(values) and not ((values >= 0) & values.isfinite()).all():
            raise InputError("Times must be finite, and cannot be negative.")
        warn_if_unseen("A time lies", values, self.horizon, stacklevel=4)
        if times is None:
            return (), [values]
        if not values.numel():
            raise InputError("times= is empty. Give one or more, or leave it out.")
        return tuple(values.shape), values.reshape(-1, 1).unbind()

    def _counts(self, table: Table, weights: Column | None) -> Tensor:
        return as_tensor(as_counts(as_numpy(table.weights(weights))), self.placement)

    def loss(self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None) -> Tensor:
        """The penalised negative log likelihood of the outcomes at the held coefficients, for any torch optimiser.

        The first stage and the smoothing parameters stay as they were fitted. `fit` ends at the minimum or, since it
        cross-fits charted scores, near it.

        Args:
            frame: The covariates, the scores and the outcome.
            weights: As for `fit`.
            total_rows: If the frame is a minibatch, the number of rows in all the data.
        """
        self._require_fitted()
        table = Table(frame)
        outcome = Outcomes(self._formulas, table).likelihood(self.design, self.period, self._counts(table, weights))
        log_likelihood = outcome.log_probs(self._risk(table, self.beta.value)) @ outcome.weights
        return self.beta.penalty() - batch_factor(table.rows, total_rows) * log_likelihood

    def pyro_model(
        self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None
    ) -> dict[str, Tensor]:
        """The Bayesian second stage, given the first, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "log_lambda", "beta" and "y". A binary y is drawn under `Predictive`, or if the frame has no
        outcome. For survival that site is each row's log likelihood, and is never drawn.

        Args:
            frame: The covariates and the scores, which may be other sites' values, and the outcome.
            weights: As for `fit`.
            total_rows: As for `loss`.
        """
        self._require_fitted()
        table = Table(frame)
        values = self.beta.sites()
        risk = self._risk(table, values["beta"])
        counts = None if weights is None else self._counts(table, weights)
        outcomes = Outcomes(self._formulas, table)
        if self.is_survival:
            likelihood = outcomes.likelihood(self.design, self.period, self._counts(table, None))
            rows = dist.Unit(likelihood.log_probs(risk), validate_args=False)
            row_site("y", rows, rows.sample(), counts, total_rows)
            return values
        eta = risk.eta(risk.index(outcomes.index_rows(self.design)))
        is_observed = table.has(self._formulas.outcome[-1]) and not is_predicting()
        rows = dist.Bernoulli(logits=log_normal_cdf(eta) - log_normal_cdf(-eta), validate_args=False)
        y = outcomes.events().to(eta) if is_observed else None
        return values | {"y": row_site("y", rows, y, counts, total_rows)}

    def summary(self) -> str:
        """The verdict, how each score was calibrated, its slope, and what was found of the times."""
        self._require_fitted()
        lines = [self.formula, str(self.verdict), f"scores calibrated on {self.given}"]
        lines += [f"{name}: {self._score_summary(j)}" for j, name in enumerate(self.scores)]
        if self.mixture is not None:
            lines.append("the scores are not normal, so marginal risks average over their own distribution")
        if self.period is not None:
            lines.append(f"events are recorded at the ends of periods of {self.period:g}")
        if self.horizon is not None:
            lines.append(f"follow-up ends at {self.horizon:g}")
        return "\n".join(lines)

    def _score_summary(self, score: int) -> str:
        calibration = "charted" if self.first_stage.is_charted[score] else "standardised"
        if any(term.variables for term in self._formulas.slope.terms):
            return f"{calibration}, with a slope that follows {self.slope}"
        place = self.design.first_slope + score
        value = float(self.beta.value[place].detach())
        return f"{calibration}, slope {value:.3f} +- {float(self.covariance[place, place]) ** 0.5:.3f}"

    def __repr__(self) -> str:
        state = self.verdict if self.is_fitted else "not fitted"
        return f"MarginalSlope({self.formula!r}, {self.scores}, slope={self.slope!r}, given={self.given!r}, {state})"

    def record(self) -> Record:
        self._require_fitted()
        return {
            "settings": {name: getattr(self, name) for name in _SETTINGS},
            "design": self.design.record(),
            "calibration": self.first_stage.record(),
            "fit": self._fit,
            "held": self.beta.value,
        }

    def _restore(self, record: Record) -> None:
        design = SlopeDesign.from_record(record["design"])
        fit = record["fit"]
        if "log_lambda" not in fit:
            fit = fit | {"log_lambda": _implied_log_lambda(design, fit)}
        self._adopt(design, FirstStage.from_record(record["calibration"]), fit)
        self._restore_held(record)


def _implied_log_lambda(design: SlopeDesign, fit: Record) -> np.ndarray:
    """Format 1 did not keep it. At REML's optimum, λⱼ is the rank of Sⱼ over the posterior mean of βᵀSⱼβ."""
    entries = entries_of(design.penalties(), design.size)
    squares = (fit["coef"] ** 2 + fit["covariance"].diagonal())[entries.row]
    shares = 1 / np.bincount(entries.row, minlength=design.size)[entries.row]  # of the rank, where penalties overlap
    return np.log(np.bincount(entries.axis, shares) / np.bincount(entries.axis, entries.value * squares))


def _training_rows(
    table: Table, weights: Column | None, groups: Column | None
) -> tuple[Table, np.ndarray, np.ndarray | None]:
    """Those that have weight; their weights; and their groups, numbered from 0."""
    w = as_numpy(table.weights(weights))
    if not (kept := w > 0).any():
        raise InputError("The data have no rows with weight.")
    group = None if groups is None else pd.factorize(table.argument("groups", groups).column("groups")[kept])[0]
    if group is not None and not group.any():
        raise InputError("All rows are in one group. Give each set of related rows its own.")
    if not kept.all():
        table = Table({name: _kept(table.frame[name], kept) for name in table.names})
    return table, as_counts(w[kept]), group


def _kept(values: ArrayLike, kept: np.ndarray) -> ArrayLike:
    column = values if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values)
    return column[kept] if column.shape else column
