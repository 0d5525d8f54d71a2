"""Conditional transformation models: P(Y ≤ y | x) = Φ(h(y, x))."""

import warnings
from math import log, pi
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.chart import Chart
from torchcal.conditional.folds import deal
from torchcal.conditional.transformation.design import VARYING, ChartDesign, Rows
from torchcal.conditional.transformation.distribution import ChartDistribution, ChartTransform
from torchcal.conditional.transformation.fit import Objective, Solution
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.formula.coding import effects_of
from torchcal.formula.parsing import parse
from torchcal.formula.table import Table, in_kind
from torchcal.io import Savable
from torchcal.seeds import Seed, torch_generator

FEWEST_VALUES = 8
_ROWS_PER_CHUNK = 2**13


class HeldOut(NamedTuple):
    """Each row's normal score and log density, under a fit that did not include it."""

    score: Any
    log_prob: Any


class TransformationModel(Savable):
    """h(y, x) is standard normal and increases with y. Its smoothness in y and in x is chosen by marginal likelihood.

    The formula's terms move the "location" of y, also its "scale", or also its "shape", as `varying` says. `knots` is
    their number, or their places in y from one end of the support to the other. `degree` is that of h′.
    """

    KIND = "TransformationModel"

    def __init__(self, formula: str, *, varying: str = "shape", knots: Any = None, degree: int = 3) -> None:
        self.formula, self.varying, self.knots, self.degree = formula, varying, knots, degree
        self._parsed = parse(formula)
        if varying not in VARYING:
            raise InputError(f"varying is one of {list(VARYING)}, not {varying!r}.")
        if self._parsed.terms[0].variables:
            raise InputError(f"A transformation model needs its intercept. Remove the 0 or -1 from {formula!r}.")
        covariates = [v.column for term in self._parsed.terms for v in (*term.variables, term.by) if v]
        if self._parsed.response in (*covariates, *self._parsed.offsets):
            raise InputError(f"The response {self._parsed.response!r} cannot also be a covariate.")
        self._fitted: tuple[ChartDesign, Solution] | None = None

    @torch.no_grad()
    def fit(self, frame: Any, weights: Any = None) -> Self:
        """`weights` is an array or a column's name. A row of weight 2 counts as two rows."""
        table = Table(frame)
        y, weights = self._response(table), _weights(weights, table)
        seen = y[kept := np.flatnonzero(weights > 0)]
        if (distinct := len(seen.unique())) < FEWEST_VALUES:
            raise InputError(
                f"The response {self._parsed.response!r} has {distinct} distinct value(s). A transformation model is "
                f"for a continuous response, and needs at least {FEWEST_VALUES}."
            )
        if np.ndim(self.knots):
            chart = Chart(self.knots, self.degree, float(seen.median()))
        else:
            count = min(3 + distinct // 8, 10) if self.knots is None else self.knots
            chart = Chart.placed(seen, count, self.degree)
        effects = effects_of(self._parsed.terms, table, kept)
        design = ChartDesign.placed(chart.natural(), effects, self.varying, table, y, kept)
        self._fitted = design, _checked(Objective(design, self._rows(table, design), weights).solve())
        return self

    @property
    def _design(self) -> ChartDesign:
        return self._require_fitted()[0]

    @property
    def _solution(self) -> Solution:
        return self._require_fitted()[1]

    def _require_fitted(self) -> tuple[ChartDesign, Solution]:
        if self._fitted is None:
            raise InputError("This TransformationModel is not fitted. Call .fit(frame) first.")
        return self._fitted

    @property
    def chart(self) -> Chart:
        """The basis in y, with its knots."""
        return self._design.chart

    @property
    def coef(self) -> np.ndarray:
        """The fitted coefficients, in which `score` is affine."""
        return as_numpy(self._solution.coef[: self._design.size]).copy()

    @property
    def covariance(self) -> np.ndarray:
        """The posterior covariance of `coef`, given the smoothing parameters."""
        return as_numpy(self._solution.covariance).copy()

    @property
    def edf(self) -> float:
        """The effective number of coefficients."""
        return self._solution.edf

    @property
    def messages(self) -> list[str]:
        """Why the fit is not to be trusted. Empty if it converged."""
        return self._solution.messages

    @property
    def converged(self) -> bool:
        """Whether the fit converged. If not, `messages` has the reasons."""
        return not self.messages

    def _response(self, table: Table) -> Tensor:
        return as_tensor(table.numbers(self._parsed.response)).cpu()

    def _rows(self, table: Table, design: ChartDesign) -> Rows:
        y, offset = self._response(table).detach(), table.total(self._parsed.offsets).detach()
        return design.rows(y, design.covariates(table), offset)

    def _alpha(self, table: Table, coef: Any = None) -> Tensor:
        coef = as_tensor(self.coef if coef is None else coef)
        if coef.shape != (self._design.size,):
            raise InputError(f"coef needs shape ({self._design.size},), and has {tuple(coef.shape)}.")
        alpha = self._design.alpha(self._design.covariates(table), coef)
        return alpha + table.total(self._parsed.offsets)[:, None] * self.chart.endpoints()[0]

    def _geometry(self, table: Table, coef: Any = None) -> tuple[Tensor, Tensor]:
        chunks = self._response(table).split(_ROWS_PER_CHUNK), self._alpha(table, coef).split(_ROWS_PER_CHUNK)
        parts = [self.chart(y, alpha) for y, alpha in zip(*chunks, strict=True)]
        return torch.cat([part.h for part in parts]), torch.cat([part.slope for part in parts])

    def _inverse(self, h: Tensor, alpha: Tensor) -> Tensor:
        """h is (..., rows)."""
        length = max(1, _ROWS_PER_CHUNK // max(1, h.shape[:-1].numel()))
        return torch.cat(
            [self.chart.inverse(*p) for p in zip(h.split(length, -1), alpha.split(length), strict=True)], -1
        )

    def score(self, frame: Any, coef: Any = None) -> Any:
        """h(y, x), which is standard normal under the model, at the fitted coefficients or at `coef`."""
        return in_kind(self._geometry(Table(frame), coef)[0], frame, coef)

    def score_jacobian(self, frame: Any) -> Any:
        """(rows, coefficients): the derivative of `score` in `coef`, in which it is affine."""
        return in_kind(self._design.matrices(self._rows(Table(frame), self._design))[0], frame)

    def log_prob(self, frame: Any) -> Any:
        """The log density of each row's y, given its covariates."""
        return in_kind(_log_density(*self._geometry(Table(frame))), frame)

    def cdf(self, frame: Any) -> Any:
        """P(Y ≤ y | x) at each row's y."""
        return in_kind(torch.special.log_ndtr(self._geometry(Table(frame))[0]).exp(), frame)

    def quantile(self, frame: Any, p: Any) -> Any:
        """(*p.shape, rows): each of the levels p, on every row."""
        levels, alpha = as_tensor(p), self._alpha(Table(frame))
        if not ((levels >= 0) & (levels <= 1)).all():
            raise InputError(f"p is a probability between 0 and 1, such as 0.95, not {p}.")
        h = torch.special.ndtri(levels)[..., None].expand(*levels.shape, len(alpha))
        return in_kind(self._inverse(h, alpha), frame, p)

    def mean(self, frame: Any) -> Any:
        """E[Y | x] for each row, by quadrature. The frame needs no y."""
        return in_kind(self.distribution(frame).mean, frame)

    def sample(self, frame: Any, n: int = 1, seed: Seed = None) -> Any:
        """(n, rows): new responses, at the fitted coefficients."""
        if not isinstance(n, int | np.integer) or n < 0:
            raise InputError(f"n is the number of draws for each row, not {n!r}.")
        alpha = self._alpha(Table(frame))
        h = torch.randn(n, len(alpha), dtype=alpha.dtype, generator=torch_generator(seed))
        return in_kind(self._inverse(h, alpha), frame)

    def transform(self, frame: Any) -> ChartTransform:
        """The torch Transform from y to its score, for the covariates of each row."""
        return ChartTransform(self.chart, self._alpha(Table(frame)))

    def distribution(self, frame: Any) -> ChartDistribution:
        """The Pyro distribution of y, with a batch entry for each row."""
        return ChartDistribution(self.transform(frame))

    def _objective(self, table: Table, weights: Any) -> Objective:
        """On the rows of the fit, at whose optimum both kinds of held-out score start."""
        objective = Objective(self._design, self._rows(table, self._design), _weights(weights, table))
        if self.converged and objective.step(self._solution.coef, self._solution.log_lambda, False)[2] > 1e-4:
            raise InputError("Held-out scores need the same rows and weights that the model was fitted to.")
        return objective

    @torch.no_grad()
    def cross_fit(
        self, frame: Any, weights: Any = None, *, groups: Any = None, folds: Any = 5, seed: Seed = 0
    ) -> HeldOut:
        """Scores each row of the fit by a refit to the other folds, on the same knots and smoothing parameters.

        `folds` is their number, or each row's fold. It and `groups`, which are kept whole, may name a column.
        """
        table = Table(frame)
        fold, objective = deal(table, folds, groups, seed), self._objective(table, weights)
        h, slope = torch.empty(2, table.rows, dtype=torch.float64)
        for number in range(fold.max() + 1):
            left_out = torch.from_numpy(fold == number)
            try:
                coef = _checked(objective.without(left_out, self._solution)).coef
            except InputError as error:
                raise InputError(f"The rows outside fold {number} cannot be fitted alone. {error}") from error
            h[left_out], slope[left_out] = objective.scores(Rows(*(part[left_out] for part in objective.rows)), coef)
        return HeldOut(in_kind(h, frame), in_kind(_log_density(h, slope), frame))

    @torch.no_grad()
    def leave_one_out(self, frame: Any, weights: Any = None) -> HeldOut:
        """Approximately what `cross_fit` gives with a fold for each row, at about the cost of one pass."""
        h, slope = self._objective(Table(frame), weights).leave_one_out(self._solution)
        return HeldOut(in_kind(h, frame), in_kind(_log_density(h, slope), frame))

    def plot(self, frame: Any, x: str | None = None, levels: Any = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)) -> Any:
        """A matplotlib Figure of the centiles along the column x, with other covariates at their median or mode."""
        from torchcal.conditional.transformation.centiles import figure

        return figure(self, self._parsed, Table(frame), x, levels)

    def __repr__(self) -> str:
        verdict = "not fitted"
        if self._fitted:
            verdict = f"edf {self.edf:.1f}, " + " ".join(
                ["converged" if self.converged else "NOT CONVERGED:", *self.messages]
            )
        return f"TransformationModel({self.formula!r}, {verdict})"

    def record(self) -> dict[str, Any]:
        settings = {"formula": self.formula, "varying": self.varying, "degree": self.degree}
        settings["knots"] = as_numpy(self.knots).tolist()
        return {"settings": settings, "design": self._design.record(), "fit": self._solution._asdict()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        model, fit = cls(**record["settings"]), record["fit"]
        solution = Solution(**fit | {name: as_tensor(fit[name]) for name in ("coef", "covariance")})
        model._fitted = ChartDesign.from_record(**record["design"]), solution
        return model


def _weights(weights: Any, table: Table) -> Tensor:
    if weights is None:
        return torch.ones(table.rows, dtype=torch.float64)
    values = as_tensor(table.argument("weights", weights).numbers("weights")).detach().cpu()
    if (values < 0).any():
        raise InputError(f"Weights cannot be negative, but row {int(values.argmin())} has {float(values.min()):g}.")
    if values.sum() < FEWEST_VALUES:
        raise InputError(f"Weights count rows, and these add up to {float(values.sum()):g}. Scale them to a mean of 1.")
    return values


def _checked(solution: Solution) -> Solution:
    if solution.messages:
        message = " ".join(["The transformation model did not converge.", *solution.messages])
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return solution


def _log_density(h: Tensor, slope: Tensor) -> Tensor:
    return slope.log() - (h.square() + log(2 * pi)) / 2
