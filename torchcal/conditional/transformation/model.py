"""Conditional transformation models: P(Y ≤ y | x) = F(h(y, x))."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, device_for_float64, hold
from torchcal.chart import Chart
from torchcal.conditional.folds import deal, group_numbers
from torchcal.conditional.outcome import read_outcome
from torchcal.conditional.transformation.choice import FEWEST_VALUES, Choice
from torchcal.conditional.transformation.cone import Cone
from torchcal.conditional.transformation.design import ChartDesign
from torchcal.conditional.transformation.fit import Sample, Solution, Weighting
from torchcal.conditional.transformation.held_out import HeldOut, Refits
from torchcal.conditional.transformation.misfit import horizon, misfits
from torchcal.conditional.transformation.piles import smeared_piles
from torchcal.conditional.transformation.predictions import Predictions
from torchcal.conditional.transformation.recording import Recorded
from torchcal.conditional.transformation.response import Response, Support
from torchcal.conditional.transformation.settings import AUTO, Settings, read_resolution, read_support
from torchcal.conditional.transformation.summary import findings
from torchcal.distributions import is_predicting
from torchcal.errors import InputError
from torchcal.formula.coefficients import Coefficients
from torchcal.formula.sites import batch_factor, for_a_shared_site, row_site
from torchcal.formula.table import Column, Frame, Table
from torchcal.io.savable import Record
from torchcal.modes import making_constants
from torchcal.seeds import Seed
from torchcal.verdict import warn_unless_converged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A sampler may step outside the cone, so for it the walls are steep but finite.
_WALL_WIDTH = 0.01  # of a coordinate's fitted value at the average covariates


class TransformationModel(Predictions):
    """The whole distribution of a response, whose location, spread and shape may move with covariates.

    P(Y ≤ y | x) = F(h(y, x)), where F is known and h increases with y. Its smoothness is chosen by marginal likelihood.

    Predictions include the uncertainty of the coefficients and of the smoothing parameters, and that of a group that
    the fit did not see. Each takes `exclude`, the labels of terms to leave out.

    Calling it gives `score`. A frame with a tensor column gives tensors, differentiable in that column and in the
    coefficients `beta`. Any other frame gives NumPy.

    Args:
        formula: That of an additive model, with its intercept. A censored response is "Surv(exit, event) ~ ...", or
            "Surv(entry, exit, event) ~ ...".
        varying: Whether the terms move the "location" of y, also its "scale", or also its "shape".
        knots: Their number, or their places in y from one end of the data to the other.
        degree: That of h′ between knots.
        acts_on: Whether the terms shift the normal "score", multiply the "hazard", or slide and stretch the
            "response". By default the one that fits best.
        support: The bounds of y, such as (0, None), or None. By default 0 and 1 are found where they are needed.
        resolution: The step between the values that can be recorded, or None. By default it is found from the ties.

    Example:
        ```python
        model = TransformationModel("weight ~ s(age) + sex").fit(frame)
        centiles = model.quantile({"age": [2, 5], "sex": "f"}, [0.03, 0.5, 0.97])
        ```
    """

    KIND = "TransformationModel"

    def __init__(
        self,
        formula: str,
        *,
        varying: str = "shape",
        knots: ArrayLike | None = None,
        degree: int = 3,
        acts_on: str = AUTO,
        support: Support | str | None = AUTO,
        resolution: float | str | None = AUTO,
    ) -> None:
        super().__init__()
        settings = Settings(varying, knots, degree, acts_on, read_support(support), read_resolution(resolution))
        self._set_up(formula, settings)

    def _configure(self, **settings: Any) -> None:  # noqa: ANN401
        blank = TransformationModel(**settings)
        self._set_up(blank.formula, blank._settings)

    def _set_up(self, formula: str, settings: Settings) -> None:
        self._outcome, self._parsed = read_outcome(formula)
        settings.require_fits(self._parsed)
        self._settings = settings
        self.formula = formula
        self.response_name = self._parsed.response
        self.varying = settings.varying
        self.knots = settings.knots
        self.degree = settings.degree

    def fit(self, frame: Frame, weights: Column | None = None, *, groups: Column | None = None) -> Self:
        """Places the knots, and chooses the smoothing parameters and the coefficients. It returns the model.

        Args:
            frame: A data frame, or a dict of columns.
            weights: An array or a column's name. A row of weight 2 counts as two rows.
            groups: Likewise, labels that mark related rows, for the check that each basis is large enough.
        """
        table = Table(frame)
        device = self._follow(*table.tensors, weights)
        table = table.detached()
        with making_constants():
            recorded = Recorded.read(table, self._outcome, None, is_whole=True)
            recorded.require_order()
            counts = _counts(table, weights)
            choice = Choice(self._settings, self._parsed, table, recorded, counts, device)
            response, design, sample, solution = choice.made()
            law = sample.take(torch.arange(table.rows)).law(design, solution.coef)
            complaints = solution.messages + smeared_piles(law, response, recorded, counts)
            if not complaints:  # or else other misfits would be false leads
                complaints = misfits(design, sample, solution, table, group_numbers(table, groups))
            last_seen = horizon(law, response, recorded, counts)
        with self._refitting():
            self._adopt(response, design, solution, complaints)
            self.horizon = last_seen
        warn_unless_converged(self.verdict, "The transformation model")
        return self

    def _adopt(self, response: Response, design: ChartDesign, solution: Solution, messages: list[str]) -> None:
        self.response = response
        estimate, slack = solution.coef.tensor_split([design.size])
        self.design = design
        self.cone = Cone(design)
        self.beta = Coefficients(estimate, solution.covariance.diagonal(), design.penalties, solution.log_lambda)
        if hasattr(self, "slack"):
            del self.slack
        self.register_parameter("slack", nn.Parameter(slack.clone()) if len(slack) else None)
        hold(self, fitted_faces=self.cone.faces @ solution.coef, uncertainty=solution.unconditional)
        self._solution = solution
        self._messages = messages

    @property
    def support(self) -> Support:
        """The lower and the upper bound of y, as given or as inferred. None is no bound."""
        self._require_fitted()
        return self.response.support

    @property
    def resolution(self) -> float | None:
        """The step between recorded values, as given or as inferred. None is a continuous response."""
        self._require_fitted()
        return None if self.response.lattice is None else self.response.lattice.step

    @property
    def acts_on(self) -> str:
        """What the terms act on, as given or as chosen."""
        self._require_fitted()
        return self.design.action.on

    @property
    def chart(self) -> Chart:
        """The basis of h, with its knots: in y, in its logarithm if it is bounded, or among its residuals."""
        self._require_fitted()
        return self.design.chart

    @property
    def coef(self) -> np.ndarray:
        """A copy of the held coefficients."""
        self._require_fitted()
        return as_numpy(self._held())

    @property
    def covariance(self) -> np.ndarray:
        """The posterior covariance of `coef`, with the uncertainty of the smoothing parameters."""
        self._require_fitted()
        solution = self._solution
        return as_numpy(solution.covariance if solution.unconditional is None else solution.unconditional).copy()

    @property
    def edf(self) -> float:
        """The effective number of coefficients."""
        self._require_fitted()
        return self._solution.edf

    @property
    def messages(self) -> list[str]:
        """Why the fit is not to be trusted. Empty if it converged."""
        return self.verdict.messages

    def _sample(self, design: ChartDesign, table: Table, counts: Tensor) -> Sample:
        like = design.mixing
        recorded = Recorded.read(table, self._outcome, like, is_whole=True)
        offset = table.total(self._parsed.offsets, like)
        return Sample.of(self.response, recorded, design.covariates(table), offset, counts.to(like))

    def loss(self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None) -> Tensor:
        """The penalised negative log likelihood at the held coefficients, for any torch optimiser.

        `fit` ends at its minimum, so it includes the fit's barrier. The knots and the smoothing parameters stay as
        they were fitted. Wherever an optimiser takes `beta`, h increases: a line is added to it if need be.

        Args:
            frame: The covariates and the response.
            weights: As for `fit`.
            total_rows: If the frame is a minibatch, the number of rows in all the data.
        """
        self._require_fitted()
        table = Table(frame)
        sample = self._sample(self.design, table, table.weights(weights) * batch_factor(table.rows, total_rows))
        weighting = Weighting.of(self.design, self.cone, sample.weights)
        with_slack = self._held_with_slack()
        coef = with_slack[: self.design.size]
        observed = sample.observed
        log_probs = weighting.log_probs(self.design, observed.kind, *sample.law(self.design, coef).geometry(observed))
        log_likelihood = (log_probs + observed.log_jacobian).where(sample.weights != 0, 0) @ sample.weights
        shares = self.cone.faces @ with_slack / self.fitted_faces
        log_shares = shares.clamp(min=torch.finfo(shares.dtype).eps).log()  # any less is rounding
        return self.beta.penalty(coef) - log_likelihood - weighting.face_weight * log_shares.sum()

    def pyro_model(
        self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None
    ) -> dict[str, Tensor]:
        """The fully Bayesian model, on the fitted knots, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "log_lambda", "beta" and "y". The last is drawn under `Predictive`, or if the frame has no
        response. A factor "increasing" confines the coefficients to those for which h increases. `Predictive`
        ignores factors, so a draw of the prior that this one rules out has NaN for its "y". Censored times that are
        observed are scored by that site, and it has no value.

        Args:
            frame: The covariates, which may be other sites' values, and the response.
            weights: As for `fit`.
            total_rows: As for `loss`.
        """
        self._require_fitted()
        table = Table(frame)
        with pyro.poutine.trace() as own:
            values = self.beta.sites()
        coef = values["beta"]
        heights = self.cone.least(coef) / (_WALL_WIDTH * self.cone.constant @ self.beta.estimate)
        pyro.factor("increasing", for_a_shared_site(nn.functional.logsigmoid(heights).sum(-1), 0))
        if is_predicting() and not any(site.get("is_observed") for site in own.trace.nodes.values()):
            coef = coef.where(heights.amin(-1, keepdim=True) > 0, torch.nan)
        is_observed = table.has(self._parsed.response) and not is_predicting()
        counts = None if weights is None else table.weights(weights).to(self.placement)
        if is_observed and len(self._outcome) > 1:
            rows = dist.Unit(self._log_prob(self._law(table, coef), table), validate_args=False)
            row_site("y", rows, rows.sample(), counts, total_rows)
            return values
        y = table.numbers(self._parsed.response).to(self.placement) if is_observed else None
        return values | {"y": row_site("y", self.distribution(frame, coef), y, counts, total_rows)}

    def _held_out(self, table: Table, weights: Column | None, score: Callable[[Refits], Tensor]) -> HeldOut:
        self._require_fitted()
        if not self.beta.is_as_fitted:
            raise InputError("Held-out scores are for the fitted coefficients, and these have been trained since.")
        with making_constants():
            design = ChartDesign.from_record(self.design.record())  # in float64 on the CPU
            sample = self._sample(design, table.detached(), _counts(table, weights))
            found = score(Refits(design, self.response, sample, self._solution, device_for_float64(self.placement)))
        return HeldOut(*(table.in_kind(values.to(self.placement)) for values in found))

    def cross_fit(
        self,
        frame: Frame,
        weights: Column | None = None,
        *,
        groups: Column | None = None,
        folds: int | Column = 5,
        seed: Seed = 0,
    ) -> HeldOut:
        """Scores each row of the fit by a refit to the other folds, with the same support, knots and smoothing.

        Args:
            frame: That of the fit.
            weights: Those of the fit.
            groups: Labels of rows that must stay in one fold, as an array or a column's name.
            folds: Their number, or each row's fold.
            seed: Of the dealing into folds.
        """
        table = Table(frame)
        fold = torch.from_numpy(deal(table, folds, groups, seed))
        return self._held_out(table, weights, lambda refits: refits.by_fold(fold))

    def leave_one_out(self, frame: Frame, weights: Column | None = None) -> HeldOut:
        """About what `cross_fit` gives with a fold for each row, in one pass over the fit's `frame` and `weights`."""
        return self._held_out(Table(frame), weights, Refits.one_by_one)

    def plot(
        self, frame: Frame, x: str | None = None, levels: ArrayLike = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
    ) -> "Figure":
        """A matplotlib Figure of the `frame`'s points, and of the centiles at the `levels` along its column `x`.

        Other covariates are at their median or mode in the `frame`, as the title says. Random terms are averaged over.
        """
        from torchcal.conditional.transformation.centiles import figure

        return figure(self.quantile, self._parsed, Table(frame), x, levels)

    def _findings(self) -> list[str]:
        return findings(self._settings, self.response, self.acts_on, self.horizon)

    def summary(self) -> str:
        """The verdict, what the terms act on, and the response's support and resolution."""
        return "\n".join([self.formula, f"edf {self.edf:.1f}, {self.verdict}", *self._findings()])

    def __repr__(self) -> str:
        state = [f"edf {self.edf:.1f}", *self._findings(), str(self.verdict)] if self.is_fitted else ["not fitted"]
        return f"TransformationModel({self.formula!r}, {', '.join(state)})"

    def record(self) -> Record:
        self._require_fitted()
        return {
            "settings": {"formula": self.formula, **self._settings.record()},
            "response": self.response.record(),
            "design": self.design.record(),
            "fit": self._solution._asdict(),
            "messages": self._messages,
            "horizon": self.horizon,
            "held": self.beta.value,
            "held_slack": self.slack,
        }

    def _restore(self, record: Record) -> None:
        fit = record["fit"]
        arrays = [name for name in ("coef", "covariance", "unconditional", "integrated") if fit.get(name) is not None]
        solution = Solution(**fit | {name: as_tensor(fit[name]) for name in arrays})
        # In format 1 the response is continuous and unbounded.
        response = Response.from_record(record["response"]) if "response" in record else Response()
        design = ChartDesign.from_record(record["design"])
        self._adopt(response, design, solution, record.get("messages", solution.messages))
        self.horizon = record.get("horizon")
        self._restore_held(record)
        if record.get("held_slack") is not None:
            self.slack = nn.Parameter(as_tensor(record["held_slack"]))


def _counts(table: Table, weights: Column | None) -> Tensor:
    counts = table.weights(weights)
    if weights is not None and counts.sum() < FEWEST_VALUES:
        raise InputError(f"Weights count rows, and these add up to {float(counts.sum()):g}. Scale them to a mean of 1.")
    return counts
