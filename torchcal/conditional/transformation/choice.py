"""Chooses a transformation model: the response's bounds and lattice, the knots, and what the terms act on."""

from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import optimize, special
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.chart import Chart
from torchcal.conditional.transformation.design import QUANTILES, Action, ChartDesign, is_random
from torchcal.conditional.transformation.fit import ChartLikelihood, Sample, Solution
from torchcal.conditional.transformation.piles import with_wide_cells
from torchcal.conditional.transformation.recording import Recorded, found_lattice, given_lattice, response_for
from torchcal.conditional.transformation.response import SLACK, Kind, Lattice, Response, Support
from torchcal.conditional.transformation.settings import AUTO, Settings
from torchcal.errors import InputError
from torchcal.formula.coding import model_matrix
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Table
from torchcal.penalised.fit import Fit, reml
from torchcal.penalised.reduced import Maximum
from torchcal.verdict import without_convergence_warnings

FEWEST_VALUES = 8
_FEWEST_CELLS = 3
_MOST_KNOTS = 10
_FEWEST_KNOTS = 3
_VALUES_A_KNOT = 8  # distinct ones, for each knot beyond those
_MOST_LEAK = 1e-3  # the share of the responses that an unbounded fit may put beyond 0 or 1
_LEAST_PILE = 0.02  # of the rows, on a bound or in the cell next to it
_FEWEST_TO_CHOOSE = 60  # rows. With fewer, a choice between actions is mostly noise
_MOST_TO_CHOOSE = 20_000  # rows, on which the candidates are fitted
_MARGIN = 2.0  # of log likelihood less edf, by which an action must beat that on the score
_HEAVY_TAILS = 2.0  # the residuals' sd, over the one that their median size implies
_MEDIAN_DEVIATION = 0.6745  # of a standard normal
_REWEIGHTINGS = 4
_LEAST_SLOPE = 0.05  # of a straight line's, for each coordinate of a chart at the start
_SMALLEST_RESIDUAL = 0.1  # of the typical one, in the rough fit of the scale


class Candidate(NamedTuple):
    response: Response
    sample: Sample  # all rows
    likelihood: ChartLikelihood  # of those on which candidates are compared
    maximum: Maximum

    @property
    def merit(self) -> float:
        """Minus half of Akaike's criterion."""
        return self.likelihood.fit_of(self.maximum.coef) - self.likelihood.edf(self.maximum)


class Rough(NamedTuple):
    """An additive normal fit to one point of each row's w, from which every candidate starts."""

    w: Tensor
    centre: float
    spread: float
    fit: Fit  # to (w − centre) / spread
    sd: float  # of its residuals


class Choice:
    """For the rows of a `table` that have `counts`. The likelihoods' passes run on the `device`."""

    def __init__(
        self,
        settings: Settings,
        formula: Formula,
        table: Table,
        recorded: Recorded,
        counts: Tensor,
        device: torch.device,
    ) -> None:
        self.device = device
        self.settings = settings
        self.name = formula.response
        self.table = table
        self.recorded = recorded
        self.counts = counts
        self.seen = np.flatnonzero(counts)
        self.is_event = recorded.uncensored[self.seen]  # only these place knots: censored rows say little of a slope
        self.distinct = len(recorded.y[self.seen][self.is_event].unique())
        self.lattice = self._lattice()
        self.location = model_matrix(formula.terms, table, self.seen)
        self.offset = table.total(formula.offsets)
        self.has_offsets = bool(formula.offsets)

    def made(self) -> tuple[Response, ChartDesign, Sample, Solution]:
        support = self._stated_support()
        rough, first = self._first(support or (None, None))
        if support is None and (support := self._leaky_bounds(first)):
            rough, first = self._first(support)
        best = self._best(rough, first)
        if support is None and best is not first and (support := self._leaky_bounds(best)):
            best = self._best(*self._first(support))
        response, sample, likelihood, maximum = best
        if len(self.seen) > _MOST_TO_CHOOSE:
            likelihood = ChartLikelihood(likelihood.design, sample, self.device)
            maximum = likelihood.finished(likelihood.searched(maximum.coef))
        return response, likelihood.design, sample, likelihood.solution(maximum)

    def _lattice(self) -> Lattice | None:
        """Censoring may happen at any time, so only the other rows count."""
        rows = (self.counts > 0) & self.recorded.uncensored
        y = as_numpy(self.recorded.y[rows])
        resolution = self.settings.resolution
        lattice = None
        if self.distinct >= _FEWEST_CELLS and resolution != 0:
            lattice = given_lattice(y, resolution) if resolution else found_lattice(y, as_numpy(self.counts[rows]))
        if self.distinct < FEWEST_VALUES and lattice is None:
            raise InputError(
                f"The response {self.name!r} has {self.distinct} distinct value(s) that are not censored. A "
                f"transformation model needs {FEWEST_VALUES} continuous ones, or {_FEWEST_CELLS} on a lattice. "
                "If its steps are uneven, as after a change of units, go back to the units in which it was recorded."
            )
        return lattice

    def _stated_support(self) -> Support | None:
        """None, if a fit has to say."""
        if self.settings.support is not None:
            return self.settings.support
        if self.settings.is_pinned or self.recorded.y[self.seen].min() < 0:
            return None, None
        return None if self.recorded.censored is None else (0.0, None)  # those are times

    def _leaky_bounds(self, candidate: Candidate) -> Support | None:
        """Those of 0 and 1 that hold the data, and beyond which this unbounded fit would predict too much."""
        likelihood = candidate.likelihood
        sample = likelihood.sample
        size = likelihood.design.size
        law = sample.law(likelihood.design, candidate.maximum.coef)
        law = law.uncertain(
            candidate.response, sample.covariates, candidate.maximum.last.covariance(False)[:size, :size]
        )
        y = self.recorded.y[self.seen]
        step = 0.0 if self.lattice is None else self.lattice.step

        def leak(bound: float, side: int) -> float:
            """A chart could end in a cliff beside a pile of values, but not without spoiling the rest."""
            if (pile := float(((y - bound).abs() <= (1 + SLACK) * step).double().mean())) > _LEAST_PILE:
                return pile
            edge = bound + side * step / 2 * bool((y == bound).any())
            w = candidate.response.warp(torch.full_like(sample.offset, edge))[0]
            beyond = torch.special.ndtr(-side * law.score(w)[0])
            return float(beyond @ sample.weights / sample.weights.sum())

        lower = 0.0 if leak(0, -1) > _MOST_LEAK else None
        upper = 1.0 if y.max() <= 1 and leak(1, 1) > _MOST_LEAK else None
        return None if lower is None and upper is None else (lower, upper)

    def _first(self, support: Support) -> tuple[Rough, Candidate]:
        """The candidate that the user asked for, or else the one that acts on the score."""
        recorded = self.recorded.of_rows(self.seen)
        response = response_for(recorded, support, self.lattice)
        if not self.settings.is_pinned:
            response = with_wide_cells(response, recorded, self.counts[self.seen])
        rough = self._rough(response)
        acts_on = self.settings.acts_on
        return rough, self._candidate(response, rough, "score" if acts_on == AUTO else acts_on)

    def _best(self, rough: Rough, first: Candidate) -> Candidate:
        best = first
        # For censored times the hazard is as natural a choice as the score.
        merit = first.merit + _MARGIN * (self.recorded.censored is None)
        for acts_on in self._alternatives():
            try:
                other = self._candidate(first.response, rough, acts_on, merit)
            except InputError:  # the data cannot tell its coefficients apart, or are too far from it
                continue
            if not other.maximum.messages and (other.merit > merit or best.maximum.messages):
                best = other
                merit = other.merit
        return best

    def _alternatives(self) -> list[str]:
        """An offset is in units of the score."""
        settings = self.settings
        if settings.acts_on != AUTO or settings.is_pinned or self.has_offsets or len(self.seen) < _FEWEST_TO_CHOOSE:
            return []
        terms = list(self.location.bases)[1:]
        if all(map(is_random, terms)):
            return []
        may_be_times = self.recorded.censored is not None or self.recorded.y[self.seen].min() >= 0
        return ["hazard", "response"] if may_be_times and not any(map(is_random, terms)) else ["response"]

    def _rough(self, response: Response) -> Rough:
        """This fit also refuses a formula that is not identifiable."""
        observed = response.observed(self.recorded.y, self.recorded.censored)
        w = response.points(observed)
        w = w.where(observed.kind != Kind.NOTHING, w[observed.kind != Kind.NOTHING].median())
        centre = float(w[self.seen].median())
        spread = float(w[self.seen].std())
        standard = ((w - centre) / spread).where(self.counts > 0, 0)
        fit = self._additive(standard, self.counts)
        return Rough(w, centre, spread, fit, (fit.scale / float(self.counts[self.seen].mean())) ** 0.5)

    def _additive(self, y: Tensor, weights: Tensor) -> Fit:
        location = self.location
        X = location.sparse(self.table)
        with without_convergence_warnings():
            return reml(
                X,
                as_numpy(y),
                location.penalties(),
                weights=weights.to(self.device),
                progress=False,
                name=location.describe,
            )

    def _resistant(self, rough: Rough) -> Rough:
        """Where a few rows dominate least squares, it is reweighted as for Cauchy's errors."""
        standard = ((rough.w - rough.centre) / rough.spread).where(self.counts > 0, 0)
        fit = rough.fit
        for _ in range(_REWEIGHTINGS):
            residuals = standard - as_tensor(fit.fitted)
            residuals -= residuals[self.seen].median()
            typical = float(residuals[self.seen].abs().median()) / _MEDIAN_DEVIATION
            if not 0 < _HEAVY_TAILS * typical < rough.sd:
                break
            fit = self._additive(standard, self.counts / (1 + (residuals / (2 * typical)) ** 2))
        return rough._replace(fit=fit)

    def _candidate(self, response: Response, rough: Rough, acts_on: str, to_beat: float = -np.inf) -> Candidate:
        """One that is slow to converge is given up, unless its merit is above that `to_beat`."""
        if acts_on == "response":
            design, coef = self._sliding(self._resistant(rough))
        else:
            design, coef = self._fixed(response, rough, acts_on)
        sample = Sample.of(response, self.recorded, design.covariates(self.table), self.offset, self.counts)
        likelihood = ChartLikelihood(design, self._subset(sample), self.device)
        found = Candidate(response, sample, likelihood, likelihood.searched(likelihood.cone.with_even_slack(coef)))
        return found._replace(maximum=likelihood.finished(found.maximum)) if found.merit > to_beat else found

    def _subset(self, sample: Sample) -> Sample:
        """Some rows at random, and enough of each level of a factor to estimate its effect."""
        if len(self.seen) <= _MOST_TO_CHOOSE:
            return sample
        shuffled = np.random.default_rng(0).permutation(self.seen)
        kept = torch.zeros(self.table.rows, dtype=torch.bool)
        kept[shuffled[:_MOST_TO_CHOOSE]] = True
        for basis in self.location.bases:
            if basis.groupings:
                first_columns = as_numpy(basis.rows(self.table)[1][shuffled, 0])
                for level in np.unique(first_columns):
                    kept[shuffled[first_columns == level][: _FEWEST_TO_CHOOSE + basis.width]] = True
        return sample.take(kept[sample.owner])

    def _design(self, chart: Chart, action: Action, points: Tensor) -> ChartDesign:
        varying = self.settings.varying
        return ChartDesign.placed(chart.natural(), self.location, varying, action, self.table, self.seen, points)

    def _chart(self, points: Tensor, most_knots: int) -> Chart:
        knots = self.settings.knots
        count = (
            min(_FEWEST_KNOTS + len(points.unique()) // _VALUES_A_KNOT, most_knots)
            if knots is None
            else cast(int, knots)
        )
        return Chart.placed(points, count, self.settings.degree)

    def _fixed(self, response: Response, rough: Rough, acts_on: str) -> tuple[ChartDesign, Tensor]:
        """It starts from the normal h = (w − f(x)) / σ."""
        points = rough.w[self.seen][self.is_event]
        if np.ndim(places := cast(ArrayLike, self.settings.knots)):
            knots = response.warp(as_tensor(places))[0]
            if not knots.isfinite().all():
                raise InputError(f"The knots must lie strictly inside support={response.support}.")
            chart = Chart(knots, self.settings.degree, float(points.median()))
        else:
            chart = self._chart(points, min(self.distinct, _MOST_KNOTS))
        design = self._design(chart, Action(acts_on), points)
        return design, _start(design, -as_tensor(rough.fit.coef) / rough.sd, rough.centre, rough.spread * rough.sd)

    def _sliding(self, rough: Rough) -> tuple[ChartDesign, Tensor]:
        """The knots go where the residuals of the rough fit lie, once a second one has made their spread even."""
        coef = as_tensor(rough.fit.coef) / rough.sd
        is_fixed = torch.cat([torch.full((basis.size,), not is_random(basis)) for basis in self.location.bases])
        spread = rough.spread * rough.sd
        residuals = ((rough.w - rough.centre) / spread - self.location.times(self.table, coef * is_fixed))[self.seen]
        action = Action("response", rough.centre + spread * float(residuals.median()), spread)
        residuals = residuals - residuals.median()

        straight = self._design(Chart.placed(residuals, 2, 0), action, residuals)
        stretch = self._log_precision(straight, residuals)
        moving = straight.covariates(self.table)[self.seen, self.location.size :]
        every_point = residuals * (moving @ stretch).exp()
        points = every_point[self.is_event]
        action = action._replace(freedom=float(rough.fit.edf[as_numpy(is_fixed)].sum()))
        design = self._design(self._chart(points, _MOST_KNOTS), action, points)
        # The random terms shift h, whose unit is the spread that they leave.
        gain = float(residuals.std() / (residuals - self.location.times(self.table, coef * ~is_fixed)[self.seen]).std())
        start = gain * _normalising(design, every_point)
        start[: len(coef)] = -torch.where(is_fixed, coef, coef * gain / residuals.std())
        start[design.members[-1]] = stretch
        return design, start

    def _log_precision(self, design: ChartDesign, residuals: Tensor) -> Tensor:
        """The coefficients of −log s, from the logarithms of the residuals' sizes."""
        if not design.moving.size:
            return residuals.new_zeros(0)
        X = design.covariates(self.table)[self.seen][:, np.r_[0, self.location.size : design.width]]
        log_sizes = (residuals.abs() + _SMALLEST_RESIDUAL * np.quantile(as_numpy(residuals.abs()), 0.75)).log()
        with without_convergence_warnings():
            fit = reml(X, -log_sizes, design.scale_penalties(1), weights=self.counts[self.seen], progress=False)
        return as_tensor(fit.coef[1:])


def _normalising(design: ChartDesign, points: Tensor) -> Tensor:
    """The coefficients of the increasing h, with h(0) = 0 and no covariates, that best makes the `points` normal."""
    count = min(len(points), QUANTILES)
    levels = (np.arange(count) + 0.5) / count
    chart = design.chart
    basis = as_numpy(chart.bases(np.quantile(as_numpy(points), levels))[0] - chart.bases(0.0)[0])[:, 1:]
    functions = as_numpy(design.mixing)[1:, 1 : chart.size]  # the line and the curves
    alpha = optimize.nnls(basis, special.ndtri(levels))[0] + _LEAST_SLOPE * functions[:, 0]
    coef = torch.zeros(design.size, dtype=torch.float64)
    coef[design.location.size :][: len(alpha)] = as_tensor(np.linalg.solve(functions, alpha))
    return coef


def _start(design: ChartDesign, location: Tensor, centre: float, sd: float) -> Tensor:
    """The coefficients of h = (u − centre) / sd, with those of the `location`."""
    at_centre, further = as_numpy(design.chart.bases([centre, centre + sd])[0] @ design.mixing[:, 1])  # the line
    coef = torch.zeros(design.size, dtype=torch.float64)
    coef[: len(location)] = location
    coef[len(location)] = 1 / (further - at_centre)
    coef[0] -= at_centre / (further - at_centre)
    return coef
