"""A problem at some rows of θ. Everything outside this package evaluates a problem through here."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import ismethod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution.calls import Varying
from torchcal.likelihoods import Likelihood
from torchcal.linalg import Covariance
from torchcal.modes import default_dtype
from torchcal.problem.density import Density
from torchcal.problem.group import Group
from torchcal.problem.validity import on_valid


class Scored(NamedTuple):
    """The first arguments of a likelihood."""

    y: Tensor
    mean: Tensor
    cov: Covariance


class _OnCopies:
    """A user's own likelihood, whose methods may write into their arguments."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood

    def __getattr__(self, name: str) -> object:
        attribute = getattr(self.likelihood, name)
        return partial(on_copies, attribute) if ismethod(attribute) else attribute

    def __repr__(self) -> str:
        return repr(self.likelihood)


class Scoring:
    """A group of constraints at rows of θ, in the space where their errors are defined: the learned one, if any.

    `whole` covers the group's active points and those that it is conditioned on, and `given` the latter alone, so
    that log p(active | given) = log p(whole) − log p(given). Data that come in or go out are as in `comparison.y`.
    """

    def __init__(self, group: Group, theta: Tensor, predictions: Varying) -> None:
        self.group = group
        is_ours = type(group.likelihood).__module__.startswith("torchcal.")
        self.likelihood = group.likelihood if is_ours else cast(Likelihood, _OnCopies(group.likelihood))
        self.theta = theta
        self.entries = group.in_space(theta, predictions)
        self.values = group.values(theta)
        self.pieces = [piece(theta, self.entries) for piece in group.pieces]
        self.whole, *self.given = (
            Scored(group.data(view, self.entries), view.select(self.entries["ym"]), view(*self.pieces))
            for view in group.views
        )

    def log_prob(self, y: Tensor | None = None) -> Tensor:
        """(rows,): the log likelihood, without its weight, of the data or of other `y` at the points of `whole`."""
        if y is None:
            data = self.whole.y
            log_slopes = self.group.log_slopes(self.entries)
        else:
            data, log_slopes = self.group.mapped(self.theta, y)
        total = self.likelihood.log_prob(data, self.whole.mean, self.whole.cov, *self.values)
        for given in self.given:
            total = total - self.likelihood.log_prob(*given, *self.values)
        return total if log_slopes is None else total + (log_slopes * self.group.is_active).sum(1)

    def pointwise(self) -> Tensor:
        """log p(yᵢ | the others) at the points of `whole`."""
        values = self.likelihood.log_prob_given_others(*self.whole, *self.values)
        log_slopes = self.group.log_slopes(self.entries)
        return values if log_slopes is None else values + log_slopes

    def chi2(self) -> Tensor:
        if not self.likelihood.uses_errors:
            raise InputError(f"There is no χ² under {self.likelihood}, which has no covariance. Use log_likelihood.")
        # The determinant is NaN where a factorisation failed.
        whole, *given = (cov.mahalanobis(y - mean) + 0 * cov.logdet for y, mean, cov in (self.whole, *self.given))
        return whole - given[0] if given else whole

    def draw(self) -> Tensor:
        """New y at the points of `whole`, given those that the group is conditioned on."""
        _, mean, cov = self.whole
        with default_dtype(self.theta.dtype):
            drawn = self._conditional_draw() if self.given else self.likelihood.sample(mean, cov, *self.values)
            return self.group.unmapped(self.theta, drawn)

    def _conditional_draw(self) -> Tensor:
        """Matheron's rule: draw all points, then correct by the regression on the given ones."""
        _, mean, cov = self.whole
        (given,) = self.given
        places = self.group.given
        residual = given.y - given.mean
        scale = self.likelihood.conditional_scale(given.cov.mahalanobis(residual), given.cov.size, *self.values)
        noise = scale[:, None] * cov.color(torch.randn_like(mean))
        pull = torch.zeros_like(mean)
        pull[:, places] = given.cov.solve(residual - noise[:, places])
        return mean + noise + cov.multiply(pull)


class Evaluation:
    """A problem at θ of shape (rows, ndim). Each part is computed when it is asked for, and NaN stays in its row.

    The log likelihood and χ² take any number of rows. For the rest, keep to `problem.chunk_rows`.
    """

    def __init__(self, density: Density, theta: Tensor, every_entry: bool = False) -> None:
        self.density = density
        self.theta = theta
        self.every_entry = every_entry
        self.groups: list[Group] = list(density.groups)
        self._predictions: Varying | None = None

    @property
    def predictions(self) -> Varying:
        """The entries of a term's context that depend on θ, each (rows, points), as `comparison.y` would have them."""
        if self._predictions is None:
            with default_dtype(self.theta.dtype):
                self._predictions = self.density.predictions(self.theta, self.every_entry)
        return self._predictions

    def group_of(self, constraint: int) -> Group | None:
        """None for a constraint that has no active point."""
        number = range(len(self.density.slices))[constraint]
        return next((group for group in self.groups if number in group.numbers), None)

    def score(self, group: Group) -> Scoring:
        with default_dtype(self.theta.dtype):
            return Scoring(group, self.theta, self.predictions)

    def chunks(self) -> Iterator["Evaluation"]:
        return (Evaluation(self.density, rows, self.every_entry) for rows in self.theta.split(self.density.chunk_rows))

    def log_likelihood(self, weighted: bool = True, anywhere: bool = False) -> Tensor:
        """(rows,). Outside a model's declared domain it is −inf, and nothing is called there unless `anywhere`."""
        if len(self.density.domains) and not anywhere:
            with default_dtype(self.theta.dtype):
                inside = torch.stack([domain(self.theta) for domain in self.density.domains]).all(0)
            return on_valid(
                lambda rows: Evaluation(self.density, rows).log_likelihood(weighted, True), self.theta, inside
            )
        if not weighted:
            return self._sum(Scoring.log_prob, self.groups)
        return self._sum(_weighted_log_prob, [group for group in self.groups if group.weight])

    def chi2(self) -> Tensor:
        return self._sum(Scoring.chi2, self.groups)

    def _sum(self, quantity: Callable[[Scoring], Tensor], groups: Sequence[Group]) -> Tensor:
        if len(self.theta) > self.density.chunk_rows:
            return torch.cat([Evaluation._sum(chunk, quantity, groups) for chunk in self.chunks()])
        if not groups or not len(self.theta):
            return 0 * self.theta.sum(-1)
        with default_dtype(self.theta.dtype):
            first, *others = (quantity(self.score(group)) for group in groups)
            return sum(others, first)


def _weighted_log_prob(scoring: Scoring) -> Tensor:
    weight = scoring.group.weight
    return scoring.log_prob() if weight == 1 else weight * scoring.log_prob()
