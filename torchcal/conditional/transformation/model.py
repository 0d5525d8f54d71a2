"""Conditional transformation models: P(Y ≤ y | x) = Φ(h(y, x))."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np
import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Numbers, as_numpy, as_tensor, hold
from torchcal.chart import Chart
from torchcal.conditional.folds import deal
from torchcal.conditional.transformation.cone import Cone
from torchcal.conditional.transformation.design import VARYING, ChartDesign, Factors
from torchcal.conditional.transformation.distribution import ChartDistribution, ChartTransform
from torchcal.conditional.transformation.fit import ChartLikelihood, Solution, Weighting
from torchcal.distributions import is_predicting
from torchcal.errors import InputError
from torchcal.formula.coding import model_matrix
from torchcal.formula.coefficients import Coefficients
from torchcal.formula.parsing import parse
from torchcal.formula.regression import Regression
from torchcal.formula.sites import batch_factor, for_a_shared_site, row_site
from torchcal.formula.table import Column, Frame, Table
from torchcal.internals import plain_values
from torchcal.io.savable import Record
from torchcal.penalised.reduced import next_step
from torchcal.seeds import Seed, torch_generator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_VALUES = 8
_ROWS_PER_CHUNK = 2**13
_SAME_MAXIMUM = 1e-4  # a squared distance, in standard errors
# A sampler may step outside the cone, so for it the walls are steep but finite.
_WALL_WIDTH = 0.01  # of a coordinate's fitted value at the average covariates


class HeldOut(NamedTuple):
    """Each row's normal score and log density, under a fit that did not include it."""

    score: Numbers
    log_prob: Numbers


class TransformationModel(Regression):
    """h(y, x) is standard normal and increases with y. Its smoothness in y and in x is chosen by marginal likelihood.

    Calling it gives `score`. A frame with a tensor column gives tensors, differentiable in that column and in the
    coefficients `beta`. Any other frame gives NumPy.

    Args:
        formula: That of an additive model, with its intercept.
        varying: Whether the terms move the "location" of y, also its "scale", or also its "shape".
        knots: Their number, or their places in y from one end of the support to the other.
        degree: That of h′ between knots.

    Example:
        model = TransformationModel("weight ~ s(age) + sex").fit(frame)
        centiles = model.quantile({"age": [2, 5], "sex": "f"}, [0.03, 0.5, 0.97])
    """

    KIND = "TransformationModel"
    fitted_faces: Tensor

    slack: Tensor | None  # the cone's, which `loss` trains beside `beta`

    def __init__(
        self, formula: str, *, varying: str = "shape", knots: ArrayLike | None = None, degree: int = 3
    ) -> None:
        super().__init__()
        self._configure(formula=formula, varying=varying, knots=knots, degree=degree)

    def _configure(self, *, formula: str, varying: str, knots: ArrayLike | None, degree: int) -> None:  # type: ignore[override]
        self.formula = formula
        self.varying = varying
        self.knots = knots
        self.degree = degree
        self._parsed = parse(formula)
        if varying not in VARYING:
            raise InputError(f"varying is one of {list(VARYING)}, not {varying!r}.")
        if self._parsed.terms[0].variables:
            raise InputError(f"A transformation model needs its intercept. Remove the 0 or -1 from {formula!r}.")
        covariates = [v.column for term in self._parsed.terms for v in (*term.variables, term.by) if v]
        if self._parsed.response in (*covariates, *self._parsed.offsets):
            raise InputError(f"The response {self._parsed.response!r} cannot also be a covariate.")

    def fit(self, frame: Frame, weights: Column | None = None) -> Self:
        """Places the knots, and chooses the smoothing parameters and the coefficients. It returns the model.

        Args:
            frame: A data frame, or a dict of columns.
            weights: An array or a column's name. A row of weight 2 counts as two rows.
        """
        table = Table(frame).detached()
        y = table.constant(self._parsed.response)
        counts = _counts(table, weights)
        seen = np.flatnonzero(counts)
        chart = self._placed_chart(y[seen])
        design = ChartDesign.placed(chart, model_matrix(self._parsed.terms, table, seen), self.varying, table, y, seen)
        solution = ChartLikelihood(design, Cone(design), self._factors(design, table), counts).fit()
        with self._refitting():
            self._adopt(design, solution)
        return self

    def _placed_chart(self, y: Tensor) -> Chart:
        if (distinct := len(y.unique())) < FEWEST_VALUES:
            raise InputError(
                f"The response {self._parsed.response!r} has {distinct} distinct value(s). A transformation model is "
                f"for a continuous response, and needs at least {FEWEST_VALUES}."
            )
        if self.knots is None:
            return Chart.placed(y, min(3 + distinct // 8, 10), self.degree).natural()
        if np.ndim(self.knots):
            return Chart(self.knots, self.degree, float(y.median())).natural()
        return Chart.placed(y, cast(int, self.knots), self.degree).natural()

    def _adopt(self, design: ChartDesign, solution: Solution) -> None:
        estimate, slack = solution.coef.tensor_split([design.size])
        self.design = design
        self.cone = Cone(design)
        self.beta = Coefficients(estimate, solution.covariance.diagonal(), design.penalties, solution.log_lambda)
        if hasattr(self, "slack"):
            del self.slack
        self.register_parameter("slack", nn.Parameter(slack.clone()) if len(slack) else None)
        hold(self, fitted_faces=self.cone.faces @ solution.coef)
        self._solution = solution
        self._messages = solution.messages

    @property
    def chart(self) -> Chart:
        """The basis in y, with its knots."""
        self._require_fitted()
        return self.design.chart

    @property
    def coef(self) -> np.ndarray:
        """A copy of the held coefficients, in which `score` is affine."""
        self._require_fitted()
        return as_numpy(self._held())

    @property
    def covariance(self) -> np.ndarray:
        """The posterior covariance of `coef`, given the smoothing parameters."""
        self._require_fitted()
        return as_numpy(self._solution.covariance).copy()

    @property
    def edf(self) -> float:
        """The effective number of coefficients."""
        self._require_fitted()
        return self._solution.edf

    @property
    def messages(self) -> list[str]:
        """Why the fit is not to be trusted. Empty if it converged."""
        return self.verdict.messages

    def _weights(self) -> Tensor:
        """What an optimiser moves, end to end."""
        return torch.cat([self.beta.raw] if self.slack is None else [self.beta.raw, self.slack])

    def _held(self) -> Tensor:
        return _increasing(self.cone, self.fitted_faces, self.beta.unit, self._weights())[: self.design.size]

    def _factors(self, design: ChartDesign, table: Table) -> Factors:
        y = as_tensor(table.numbers(self._parsed.response), design.mixing)
        return design.factors(y, design.covariates(table), table.total(self._parsed.offsets, y))

    def _alpha(self, table: Table, coef: Tensor) -> Tensor:
        return self.design.alpha(self.design.covariates(table), table.total(self._parsed.offsets, coef), coef)

    def _geometry(self, table: Table, coef: Tensor) -> tuple[Tensor, Tensor]:
        """h and h′"""
        responses = table.numbers(self._parsed.response).split(_ROWS_PER_CHUNK, -1)
        alphas = self._alpha(table, coef).split(_ROWS_PER_CHUNK, -2)
        parts = [self.chart(y, alpha) for y, alpha in zip(responses, alphas, strict=True)]
        return torch.cat([part.h for part in parts], -1), torch.cat([part.slope for part in parts], -1)

    def _inverse(self, h: Tensor, alpha: Tensor) -> Tensor:
        """h is (..., rows)."""
        length = max(1, _ROWS_PER_CHUNK // max(1, h.shape[:-1].numel()))
        chunks = zip(h.split(length, -1), alpha.split(length, -2), strict=True)
        return torch.cat([self.chart.inverse(*chunk) for chunk in chunks], -1)

    def _given(self, coef: ArrayLike) -> Tensor:
        self._require_fitted()
        values = as_tensor(coef, self.placement)
        if values.shape[-1:] != (self.design.size,):
            raise InputError(f"coef needs shape ({self.design.size},), and has {tuple(values.shape)}.")
        return values

    def score(self, frame: Frame, coef: ArrayLike | None = None) -> Numbers:
        """h(y, x) at each row of the `frame`, at the held coefficients or at `coef`. It is standard normal."""
        table = Table(frame)
        h, _ = self._geometry(table, self._coef(table) if coef is None else self._given(coef))
        return table.in_kind(h, coef)

    forward = score

    def score_jacobian(self, frame: Frame) -> Numbers:
        """(rows, coefficients): the derivative of the `frame`'s `score` in `coef`, in which it is affine."""
        self._require_fitted()
        table = Table(frame)
        return table.in_kind(self.design.jacobians(self._factors(self.design, table))[0])

    def log_prob(self, frame: Frame) -> Numbers:
        """The log density of y in each row of the `frame`, given its covariates."""
        table = Table(frame)
        return table.in_kind(_log_density(*self._geometry(table, self._coef(table))))

    def cdf(self, frame: Frame) -> Numbers:
        """P(Y ≤ y | x) at the y in each row of the `frame`."""
        table = Table(frame)
        h, _ = self._geometry(table, self._coef(table))
        return table.in_kind(torch.erfc(-h / math.sqrt(2)) / 2)

    def quantile(self, frame: Frame, p: ArrayLike) -> Numbers:
        """(*p.shape, rows): the y at each of the probabilities `p`, for every row of the `frame`."""
        self._require_fitted()
        table = Table(frame)
        alpha = self._alpha(table, self._held() if isinstance(p, Tensor) else self._coef(table))
        levels = as_tensor(p)
        if not plain_values((levels >= 0) & (levels <= 1)).all():
            raise InputError(f"p is a probability between 0 and 1, such as 0.95, not {p!s}.")
        h = torch.special.ndtri(levels).to(alpha)
        h = h.reshape(h.shape + (1,) * (alpha.ndim - 1)).expand(*h.shape, *alpha.shape[:-1])
        return table.in_kind(self._inverse(h, alpha), p)

    def mean(self, frame: Frame) -> Numbers:
        """E[Y | x] for each row of the `frame`, by quadrature."""
        table = Table(frame)
        with torch.set_grad_enabled(torch.is_grad_enabled() and table.has_tensors):
            return table.in_kind(self.distribution(frame).mean)

    def sample(self, frame: Frame, n: int = 1, seed: Seed = None) -> Numbers:
        """(n, rows): `n` new responses for each row of the `frame`, at the held coefficients. A `seed` repeats them."""
        if not isinstance(n, int | np.integer) or n < 0:
            raise InputError(f"n is the number of draws for each row, not {n!r}.")
        table = Table(frame)
        alpha = self._alpha(table, self._coef(table))
        h = torch.randn(n, *alpha.shape[:-1], dtype=torch.float64, generator=torch_generator(seed))
        return table.in_kind(self._inverse(h.to(alpha), alpha))

    def transform(self, frame: Frame, coef: ArrayLike | None = None) -> ChartTransform:
        """The torch Transform from y to its score, for each row of the `frame`, at the held coefficients or `coef`."""
        self._require_fitted()
        table = Table(frame)
        covariates = self.design.covariates(table)
        offset = table.total(self._parsed.offsets, covariates)
        shape = torch.broadcast_shapes(covariates.shape[:-1], offset.shape)
        if coef is not None:
            given = self._given(coef)
            shape = torch.broadcast_shapes(shape, (*given.shape[:-1], 1))
            return ChartTransform(self.chart, partial(self.design.alpha, covariates, offset, given), shape)
        # A copy of the weights keeps its gradient through any number of backward passes, where a product would not.
        held = partial(_increasing, self.cone, self.fitted_faces, self.beta.unit, self._weights())
        return ChartTransform(self.chart, partial(_coordinates, self.design, covariates, offset, held), shape)

    def distribution(self, frame: Frame, coef: ArrayLike | None = None) -> ChartDistribution:
        """The Pyro distribution of y, with a batch entry for each row of the `frame`, and `coef` as for `transform`."""
        return ChartDistribution(self.transform(frame, coef))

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
        counts = table.weights(weights) * batch_factor(table.rows, total_rows)
        slope_share, face_weight = Weighting.of(self.design, self.cone, float(counts.sum()))
        with_slack = _increasing(self.cone, self.fitted_faces, self.beta.unit, self._weights())
        coef = with_slack[: self.design.size]
        h, slope = self._geometry(table, coef)
        span = self.chart.span
        log_slope = slope_share * (slope * span).log() - math.log(span)
        log_likelihood = (log_slope - (h.square() + math.log(2 * math.pi)) / 2) @ counts.to(h)
        shares = self.cone.faces @ with_slack / self.fitted_faces
        barrier = face_weight * shares.clamp(min=torch.finfo(shares.dtype).eps).log().sum()  # any less is rounding
        return self.beta.penalty(coef) - log_likelihood - barrier

    def pyro_model(
        self, frame: Frame, weights: Column | None = None, *, total_rows: int | None = None
    ) -> dict[str, Tensor]:
        """The fully Bayesian model, on the fitted knots, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "log_lambda", "beta" and "y". The last is drawn under `Predictive`, or if the frame has no
        response. A factor "increasing" confines the coefficients to those for which h increases. `Predictive`
        ignores factors, so a draw of the prior that this one rules out has NaN for its "y".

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
        is_observed = self._parsed.response in table.names and not is_predicting()
        y = table.numbers(self._parsed.response).to(self.placement) if is_observed else None
        counts = None if weights is None else table.weights(weights).to(self.placement)
        return values | {"y": row_site("y", self.distribution(frame, coef), y, counts, total_rows)}

    def _likelihood(self, table: Table, weights: Column | None) -> ChartLikelihood:
        """On the rows of the fit, at whose maximum both kinds of held-out score start."""
        self._require_fitted()
        if not self.beta.is_as_fitted:
            raise InputError("Held-out scores are for the fitted coefficients, and these have been trained since.")
        design = ChartDesign.from_record(self.design.record())  # in float64 on the CPU
        likelihood = ChartLikelihood(
            design, Cone(design), self._factors(design, table.detached()), _counts(table, weights)
        )
        solution = self._solution
        if self.converged and next_step(likelihood, solution.coef, solution.log_lambda, False).distance > _SAME_MAXIMUM:
            raise InputError("Held-out scores need the same rows and weights that the model was fitted to.")
        return likelihood

    def _held_out(self, table: Table, h: Tensor, slope: Tensor) -> HeldOut:
        return HeldOut(*(table.in_kind(values.to(self.placement)) for values in (h, _log_density(h, slope))))

    def cross_fit(
        self,
        frame: Frame,
        weights: Column | None = None,
        *,
        groups: Column | None = None,
        folds: int | Column = 5,
        seed: Seed = 0,
    ) -> HeldOut:
        """Scores each row of the fit by a refit to the other folds, on the same knots and smoothing parameters.

        Args:
            frame: That of the fit.
            weights: Those of the fit.
            groups: Labels of rows that must stay in one fold, as an array or a column's name.
            folds: Their number, or each row's fold.
            seed: Of the dealing into folds.
        """
        table = Table(frame)
        fold = deal(table, folds, groups, seed)
        likelihood = self._likelihood(table, weights)
        h, slope = torch.empty(2, table.rows, dtype=torch.float64)
        for number in range(fold.max() + 1):
            left_out = torch.from_numpy(fold == number)
            try:
                coef = likelihood.without(left_out, self._solution).coef
            except InputError as error:
                raise InputError(f"The rows outside fold {number} cannot be fitted alone. {error}") from error
            h[left_out], slope[left_out] = likelihood.scores(likelihood.rows.take(left_out), coef)
        return self._held_out(table, h, slope)

    def leave_one_out(self, frame: Frame, weights: Column | None = None) -> HeldOut:
        """About what `cross_fit` gives with a fold for each row, in one pass over the fit's `frame` and `weights`."""
        table = Table(frame)
        return self._held_out(table, *self._likelihood(table, weights).leave_one_out(self._solution))

    def plot(
        self, frame: Frame, x: str | None = None, levels: ArrayLike = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
    ) -> "Figure":
        """A matplotlib Figure of the `frame`'s points, and of the centiles at the `levels` along its column `x`.

        Other covariates are at their median or mode.
        """
        from torchcal.conditional.transformation.centiles import figure

        return figure(self.quantile, self._parsed, Table(frame), x, levels)

    def __repr__(self) -> str:
        state = f"edf {self.edf:.1f}, {self.verdict}" if self.is_fitted else "not fitted"
        return f"TransformationModel({self.formula!r}, {state})"

    def record(self) -> Record:
        self._require_fitted()
        knots = None if self.knots is None else as_numpy(self.knots).tolist()
        return {
            "settings": {"formula": self.formula, "varying": self.varying, "degree": self.degree, "knots": knots},
            "design": self.design.record(),
            "fit": self._solution._asdict(),
            "held": self.beta.value,
            "held_slack": self.slack,
        }

    def _restore(self, record: Record) -> None:
        fit = record["fit"]
        solution = Solution(**fit | {name: as_tensor(fit[name]) for name in ("coef", "covariance")})
        self._adopt(ChartDesign.from_record(record["design"]), solution)
        self._restore_held(record)
        if record.get("held_slack") is not None:
            self.slack = nn.Parameter(as_tensor(record["held_slack"]))


def _increasing(cone: Cone, fitted_faces: Tensor, unit: Tensor, weights: Tensor) -> Tensor:
    """The [β, slack] that an optimiser's `weights` stand for."""
    return cone.inside(nn.functional.pad(unit, (0, cone.slack_size), value=1) * weights, fitted_faces)


def _coordinates(design: ChartDesign, covariates: Tensor, offset: Tensor, held: Callable[[], Tensor]) -> Tensor:
    return design.alpha(covariates, offset, held()[: design.size])


def _counts(table: Table, weights: Column | None) -> Tensor:
    counts = table.weights(weights)
    if weights is not None and counts.sum() < FEWEST_VALUES:
        raise InputError(f"Weights count rows, and these add up to {float(counts.sum()):g}. Scale them to a mean of 1.")
    return counts


def _log_density(h: Tensor, slope: Tensor) -> Tensor:
    return slope.log() - (h.square() + math.log(2 * math.pi)) / 2
