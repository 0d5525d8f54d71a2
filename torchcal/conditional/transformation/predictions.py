"""What a fitted transformation model says of new rows."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import ndtri
from torch import Tensor, nn

from torchcal.arrays import Numbers, as_tensor
from torchcal.conditional.follow_up import warn_if_unseen
from torchcal.conditional.groups import Terms, between_groups
from torchcal.conditional.transformation.cone import Cone
from torchcal.conditional.transformation.design import ChartDesign
from torchcal.conditional.transformation.distribution import ChartDistribution, ChartTransform
from torchcal.conditional.transformation.fit import Solution
from torchcal.conditional.transformation.law import Law
from torchcal.conditional.transformation.recording import Recorded
from torchcal.conditional.transformation.response import Response
from torchcal.errors import InputError
from torchcal.formula.parsing import Formula
from torchcal.formula.regression import Regression, require_level
from torchcal.formula.table import Frame, Table
from torchcal.internals import plain_values
from torchcal.seeds import Seed, torch_generator

_MOST_OF_A_MEAN = 0.98  # the quantile up to which a mean needs data


class Predictions(Regression):
    """The half of `TransformationModel` that reads a fit. The other half sets these attributes."""

    response: Response
    design: ChartDesign
    cone: Cone
    fitted_faces: Tensor
    uncertainty: Tensor | None  # the covariance that predictions use
    slack: Tensor | None  # the cone's, which `loss` trains beside `beta`
    horizon: float | None  # the end of follow-up, if many outlive it
    _outcome: list[str]
    _parsed: Formula
    _solution: Solution

    def _weights(self) -> Tensor:
        """What an optimiser moves, end to end."""
        return torch.cat([self.beta.raw] if self.slack is None else [self.beta.raw, self.slack])

    def _held_with_slack(self) -> Tensor:
        return _increasing(self.cone, self.fitted_faces, self.beta.unit, self._weights())

    def _held(self) -> Tensor:
        return self._held_with_slack()[: self.design.size]

    def _given(self, coef: ArrayLike) -> Tensor:
        values = as_tensor(coef, self.placement)
        if values.shape[-1:] != (self.design.size,):
            raise InputError(f"coef needs shape ({self.design.size},), and has {tuple(values.shape)}.")
        return values

    def _transform(self, table: Table, coef: ArrayLike | None, exclude: Terms, *, has_graph: bool) -> ChartTransform:
        """At the held coefficients with their uncertainty, or at `coef` with none."""
        self._require_fitted()
        labels = self.design.location.labels(exclude)
        covariates = self.design.covariates(table, labels)
        offset = table.total(self._parsed.offsets, covariates)
        group_sd = (1 + between_groups(self.design.location, table, self.beta.mean_squares(), labels)).sqrt()
        shape = torch.broadcast_shapes(covariates.shape[:-1], offset.shape)
        at = partial(_law, self.design, self.response, covariates, offset, group_sd)
        if coef is not None:
            given = self._given(coef)
            shape = torch.broadcast_shapes(shape, (*given.shape[:-1], 1))
            return ChartTransform(self.response, partial(at, given.clone, None), shape)
        # A copy of the weights keeps its gradient through any number of backward passes, where a product would not.
        weights = self._weights() if has_graph else self._weights().detach()
        held = partial(_increasing, self.cone, self.fitted_faces, self.beta.unit, weights)
        return ChartTransform(self.response, partial(at, held, self.uncertainty), shape)

    def _law(self, table: Table, coef: ArrayLike | None = None, exclude: Terms = ()) -> Law:
        return self._transform(table, coef, exclude, has_graph=table.has_tensors).law()

    def _distribution(self, table: Table, exclude: Terms, argument: object = None) -> ChartDistribution:
        has_graph = table.has_tensors or isinstance(argument, Tensor)
        return ChartDistribution(self._transform(table, None, exclude, has_graph=has_graph), self.placement)

    def _recorded(self, table: Table) -> Recorded:
        return Recorded.read(table, self._outcome, self.placement, is_whole=False)

    def score(self, frame: Frame, coef: ArrayLike | None = None, *, exclude: Terms = ()) -> Numbers:
        """The normal score of y in each row of the `frame`, without the terms in `exclude`. It is standard normal.

        A y that is censored or on a lattice gets the mean score of its interval. At a given `coef` the coefficients are
        taken as known.
        """
        table = Table(frame)
        law = self._law(table, coef, exclude)
        y, censored, _ = self._recorded(table)
        observed = self.response.observed(y, censored)
        score = law.mean_score(observed.kind, *law.geometry(observed))
        is_impossible = observed.log_jacobian == -math.inf
        return table.in_kind(torch.where(is_impossible, self.response.side(y) * math.inf, score), coef)

    forward = score

    def score_jacobian(self, frame: Frame) -> Numbers:
        """(rows, coefficients): the derivative of the `frame`'s `score` in `coef`, at the held coefficients."""
        table = Table(frame)
        law = self._law(table, self._coef(table))
        observed = self.response.observed(*self._recorded(table)[:2])
        pulls = torch.func.grad(lambda pair: law.mean_score(observed.kind, *pair).sum())(law.geometry(observed))
        jacobians = self.design.jacobians(self.design.factors(observed, self.design.covariates(table), law.charts))
        return table.in_kind(pulls[0][..., None] * jacobians[0] + pulls[1][..., None] * jacobians[1])

    def _log_prob(self, law: Law, table: Table) -> Tensor:
        y, censored, entry = self._recorded(table)
        log_prob = law.log_prob(self.response.observed(y, censored))
        if entry is None:
            return log_prob
        return log_prob - law.log_prob(self.response.observed(entry, torch.ones_like(entry, dtype=torch.bool)))

    def log_prob(self, frame: Frame, *, exclude: Terms = ()) -> Numbers:
        """The log density of y in each row of the `frame`, given its covariates but for the terms in `exclude`.

        On a lattice the density is a value's probability over the `resolution`. A row that is censored, by a bound or
        by its event column, gets its probability. With an entry column, all are given survival to that time.
        """
        table = Table(frame)
        return table.in_kind(self._log_prob(self._law(table, None, exclude), table))

    def cdf(self, frame: Frame, *, exclude: Terms = ()) -> Numbers:
        """The probability that the recorded value is at most the `frame`'s y, without the terms in `exclude`."""
        table = Table(frame)
        distribution = self._distribution(table, exclude)
        y = table.numbers(self._parsed.response)
        warn_if_unseen("A time lies", y, self.horizon)
        return table.in_kind(distribution.cdf(y))

    def quantile(self, frame: Frame, p: ArrayLike, *, exclude: Terms = ()) -> Numbers:
        """(*p.shape, rows): the least y whose `cdf` reaches each probability in `p`, for every row of the `frame`.

        `exclude` has terms to leave out.
        """
        table = Table(frame)
        distribution = self._distribution(table, exclude, p)
        levels = as_tensor(p)
        if not plain_values((levels >= 0) & (levels <= 1)).all():
            raise InputError(f"p is a probability between 0 and 1, such as 0.95, not {p!s}.")
        found = distribution.icdf(levels.reshape(levels.shape + (1,) * len(distribution.batch_shape)))
        warn_if_unseen("A quantile lies", found, self.horizon)
        return table.in_kind(found, p)

    def quantile_interval(
        self, frame: Frame, p: ArrayLike, level: float = 0.95, *, exclude: Terms = ()
    ) -> tuple[Numbers, Numbers]:
        """The lower and the upper confidence limits of the true quantiles, each (*p.shape, rows).

        They enclose the y whose estimated score is within its own error of Φ⁻¹(p). That error allows for curves and
        shapes that the fit shrank away, and takes the rows as independent.

        Args:
            frame: The covariates. With `re(g)`, each row needs a level that the fit saw.
            p: The quantiles' probabilities, strictly between 0 and 1.
            level: The probability that one pair of limits holds its quantile.
            exclude: Terms to leave out.

        Example:
            ```python
            lower, upper = model.quantile_interval({"age": [40]}, [0.025, 0.975], level=0.9)
            ```
        """
        require_level(level)
        table = Table(frame)
        law = self._law(table, self._coef(table), exclude)
        z = torch.special.ndtri(as_tensor(p, self.placement))
        if not plain_values(z.isfinite()).all():
            raise InputError(f"p is a probability strictly between 0 and 1, such as 0.975, not {p!s}.")
        if self._solution.integrated is None:
            raise InputError("This model was stored without the uncertainty that limits need. Fit it again.")
        if plain_values(law.group_sd > 1).any():
            raise InputError(
                "The quantiles of a new group have no limits, since the error of the variance between groups is not "
                "known. Give each row a group that the fit saw."
            )
        covariates = self.design.covariates(table, self.design.location.labels(exclude))
        covariance = as_tensor(self._solution.integrated, self.placement)

        def limit(tail: float) -> Tensor:
            w = law.limits(self.response, covariates, covariance, z.flatten(), float(ndtri(tail)))
            return self.response.recorded(self.response.unwarp(w)).reshape(z.shape + w.shape[1:])

        lower = limit((1 - level) / 2)
        upper = limit((1 + level) / 2)
        warn_if_unseen("A limit lies", upper, self.horizon)
        return table.in_kind(lower, p), table.in_kind(upper, p)

    def mean(self, frame: Frame, *, exclude: Terms = ()) -> Numbers:
        """E[Y | x] for each row of the `frame`, by quadrature, without the terms in `exclude`."""
        table = Table(frame)
        distribution = self._distribution(table, exclude)
        if self.horizon is not None:
            warn_if_unseen("The mean rests on times", distribution.icdf(as_tensor(_MOST_OF_A_MEAN)), self.horizon)
        return table.in_kind(distribution.mean)

    def sample(self, frame: Frame, n: int = 1, seed: Seed = None, *, exclude: Terms = ()) -> Numbers:
        """(n, rows): `n` new responses for each row of the `frame`, each drawn alone. A `seed` repeats them.

        `exclude` has terms to leave out.
        """
        if not isinstance(n, int | np.integer) or n < 0:
            raise InputError(f"n is the number of draws for each row, not {n!r}.")
        table = Table(frame)
        distribution = self._distribution(table, exclude)
        z = torch.randn(n, *distribution.batch_shape, dtype=torch.float64, generator=torch_generator(seed))
        return table.in_kind(distribution.at_score(z))

    def transform(self, frame: Frame, coef: ArrayLike | None = None, *, exclude: Terms = ()) -> ChartTransform:
        """The torch Transform from a continuous y to its score, for each row of the `frame`.

        `coef` and `exclude` are as for `score`.
        """
        return self._transform(Table(frame), coef, exclude, has_graph=True)

    def distribution(self, frame: Frame, coef: ArrayLike | None = None, *, exclude: Terms = ()) -> ChartDistribution:
        """The Pyro distribution of y, with a batch entry for each row of the `frame`.

        `coef` and `exclude` are as for `score`.
        """
        return ChartDistribution(self.transform(frame, coef, exclude=exclude), self.placement)


def _increasing(cone: Cone, fitted_faces: Tensor, unit: Tensor, weights: Tensor) -> Tensor:
    """The [β, slack] that an optimiser's `weights` stand for."""
    return cone.inside(nn.functional.pad(unit, (0, cone.slack_size), value=1) * weights, fitted_faces)


def _law(
    design: ChartDesign,
    response: Response,
    covariates: Tensor,
    offset: Tensor,
    group_sd: Tensor,
    coef: Callable[[], Tensor],
    covariance: Tensor | None,
) -> Law:
    law = Law(design, design.row_charts(covariates, offset, coef()[..., : design.size]), group_sd)
    return law if covariance is None else law.uncertain(response, covariates, covariance)
