"""The distribution of the warped response w on some rows, in terms of its normal score."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchcal.conditional.transformation.design import ChartDesign, RowCharts
from torchcal.conditional.transformation.links import NORMAL, kinds_in
from torchcal.conditional.transformation.response import Kind, Observed, Response
from torchcal.conditional.transformation.widening import NODES, Widening

_ENTRIES_PER_CHUNK = 2**20
_LIMIT_ROUNDS = 12  # each shrinks a limit's error by about 2/√(2 rows)

# From scores, (count, ..., rows), to the variances of their estimates.
Variance = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Law:
    """w goes to h by each row's chart, to a normal score by the link, and to the predictive score by the `widening`.

    On a row from a new group, h has that group's unknown effect in it, and so has a `group_sd` above 1.
    """

    design: ChartDesign
    charts: RowCharts
    group_sd: Tensor
    widening: Widening | None = None

    def uncertain(
        self, response: Response, covariates: Tensor, covariance: Tensor, more: Tensor | None = None
    ) -> "Law":
        """With the coefficients' `covariance`, and with `more` variance of h on each row besides."""
        widths = [self._at_nodes(at, covariance) for at in self._variances(response, covariates, covariance, more)]
        units, variances = zip(*widths, strict=True)
        return replace(self, widening=Widening.of(torch.cat(units, -1), torch.cat(variances, -2)))

    def limits(self, response: Response, covariates: Tensor, covariance: Tensor, z: Tensor, errors: float) -> Tensor:
        """(len(z), ..., rows): the w whose estimated score is so many of its own standard `errors` above each z."""
        centre = self._upright(z)
        runs = []
        for variance in self._variances(response, covariates, covariance):
            limit = centre
            for _ in range(_LIMIT_ROUNDS):
                limit = centre + errors * variance(limit).sqrt()
            runs.append(limit)
        return self.inverse(torch.cat(runs, -1))

    def _upright(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *[1] * (self.charts.alpha.ndim - 1))

    def _at_nodes(self, variance: Variance, like: Tensor) -> tuple[Tensor, Tensor]:
        """The unit of the nodes, which is the predictive sd near the median, and the variance of the score at each."""
        unit = (1 + variance(self._upright(like.new_zeros(1)))[0]).sqrt()
        return unit, variance(self._upright(like.new_tensor(NODES)) * unit).movedim(0, -1)

    def _variances(
        self, response: Response, covariates: Tensor, covariance: Tensor, more: Tensor | None = None
    ) -> Iterator[Variance]:
        """For one run of the rows after another."""
        more = torch.zeros_like(self.group_sd) if more is None else more
        length = max(1, _ENTRIES_PER_CHUNK // (self.design.size * self.charts.rate.shape[:-1].numel()))
        chunks = zip(
            self.charts.split(length),
            covariates.split(length, -2),
            self.group_sd.split(length, -1),
            more.split(length, -1),
            strict=True,
        )
        return (self._variance(*chunk, covariance, response) for chunk in chunks)

    def _variance(
        self,
        charts: RowCharts,
        covariates: Tensor,
        group_sd: Tensor,
        more: Tensor,
        covariance: Tensor,
        response: Response,
    ) -> Variance:
        design = self.design
        reduced = design.reduced(covariates, covariance)
        # Where values are censored the chart is a guess, whose variance must not blur the chance of the bound itself.
        low, high = ((end - charts.origin) * charts.rate if math.isfinite(end) else None for end in response.resolved)

        def at(z: Tensor) -> Tensor:
            h = design.link.of_score(z)
            u = design.chart.rough_inverse(h * group_sd, charts.alpha)
            u = u if low is None and high is None else u.clamp(low, high)
            functions = design.sensitivities(charts, u).movedim(0, -2)
            variance = (functions @ reduced * functions).sum(-1).movedim(-1, 0) + more
            return variance * (design.link.score(h)[1] / group_sd) ** 2

        return at

    def normal(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The score, and its derivative in h."""
        z, rate = self.design.link.score(h / self.group_sd)
        if self.widening is None:
            return z, rate / self.group_sd
        z, slope = self.widening(z)
        return z, slope * rate / self.group_sd

    def score(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """The score, and its derivative in w."""
        h, slope = self.design.heights(self.charts, w.masked_fill(w.isinf(), 0))
        z, rate = self.normal(h)
        return torch.where(w.isinf(), w, z), rate * slope

    def inverse(self, score: Tensor) -> Tensor:
        z = score.masked_fill(score.isinf(), 0)
        h = self.design.link.of_score(z if self.widening is None else self.widening.inverse(z)) * self.group_sd
        return torch.where(score.isinf(), score, self.design.inverse(self.charts, h))

    def geometry(self, observed: Observed) -> tuple[Tensor, Tensor]:
        """h and its rise, as `Link.log_probs` takes them."""
        h, slope = self.design.heights(self.charts, observed.start)
        if Kind.BETWEEN not in kinds_in(observed.kind):
            return h, slope
        gain = self.design.heights(self.charts, observed.end)[0] - h
        return h, torch.where(observed.kind == Kind.BETWEEN, gain, slope)

    def normal_geometry(self, kind: Tensor, h: Tensor, rise: Tensor) -> tuple[Tensor, Tensor]:
        """The same of the score."""
        z, rate = self.normal(h)
        if Kind.BETWEEN not in kinds_in(kind):
            return z, rate * rise
        return z, torch.where(kind == Kind.BETWEEN, self.normal(h + rise)[0] - z, rate * rise)

    def log_prob(self, observed: Observed, geometry: tuple[Tensor, Tensor] | None = None) -> Tensor:
        z, rise = self.normal_geometry(observed.kind, *(geometry or self.geometry(observed)))
        return NORMAL.log_probs(observed.kind, z, rise) + observed.log_jacobian

    def mean_score(self, kind: Tensor, h: Tensor, rise: Tensor) -> Tensor:
        """The score of an exact row. Of any other, its mean given what was recorded."""
        z, rise = self.normal_geometry(kind, h, rise)
        if kinds_in(kind) <= {Kind.EXACT}:
            return z
        # That mean is minus the derivative of the row's log probability in a shift of its score.
        log_prob = NORMAL.log_probs(kind, z, rise)
        has_lower_end = (kind == Kind.BETWEEN) | (kind == Kind.ABOVE)
        has_upper_end = (kind == Kind.BETWEEN) | (kind == Kind.BELOW)
        upper_end = torch.where(kind == Kind.BETWEEN, z + rise, z)
        at_lower = (NORMAL.log_density(z) - log_prob).masked_fill(~has_lower_end, -math.inf).exp()
        at_upper = (NORMAL.log_density(upper_end) - log_prob).masked_fill(~has_upper_end, -math.inf).exp()
        return torch.where(kind == Kind.EXACT, z, at_lower - at_upper)
