"""What a fitted GAM predicts, and how surely. `GAM` adds the fit itself, the summary and the files."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.expressions import columns_in
from torchcal.formula.matrix import ModelMatrix
from torchcal.formula.regression import Regression, require_level, standard_error
from torchcal.formula.table import Column, Frame, Table
from torchcal.penalised.covariance import CoefficientCovariance
from torchcal.penalised.fit import Fit
from torchcal.seeds import Seed, integer_seed, seeded
from torchcal.smoothing import limits, monotone
from torchcal.smoothing.assessment import Assessment
from torchcal.smoothing.families.base import Response
from torchcal.smoothing.families.categories import Categories
from torchcal.smoothing.families.classical import Autoregressive
from torchcal.smoothing.families.cox import Cox

_PREDICTIVE_DRAWS = 4000
_ROWS_PER_CHUNK = 1000  # where each row takes many draws


def generator(seed: Seed) -> np.random.Generator:
    """Not NumPy's own stream for that seed, which may be the very one that the data were simulated from."""
    return np.random.default_rng(integer_seed(seed))


class Predicting(Regression):
    """`matrix` has the terms of all linear predictors, and `owners` the number of the predictor that each is in."""

    matrix: ModelMatrix
    owners: list[int]
    response: Response
    _result: Fit
    _assessment: Assessment

    @property
    def result(self) -> Fit:
        """The `Fit` as it was found: coefficients, smoothing parameters and their covariance."""
        self._require_fitted()
        return self._result

    @property
    def _freedom(self) -> float:
        """Of the t distributions behind intervals and tests."""
        has_scale = self.response.has_noise or self._assessment.dispersion > 1 or self.response.has_dispersion
        return max(self.result.freedom, 1e-3) if has_scale else np.inf

    def _covariance(self, unconditional: bool = True) -> CoefficientCovariance:
        covariance = self.result.covariance(unconditional)
        dispersion = self._assessment.dispersion
        return covariance.scaled(dispersion) if unconditional and dispersion > 1 else covariance

    def _held(self) -> Tensor:
        return monotone.clamped(self.matrix, self.beta.value)

    def _known(self, labels: str | Collection[str]) -> list[str]:
        self._require_fitted()
        return self.matrix.labels(labels)

    def _outside(self, owner: int, exclude: Collection[str] = ()) -> list[str]:
        """The labels of the terms that are not in this predictor, or are excluded."""
        pairs = zip(self.matrix.bases, self.owners, strict=True)
        return [*self._known(exclude), *(basis.label for basis, other in pairs if other != owner)]

    def _owner(self, parameter: str | None) -> int:
        self._require_fitted()
        if parameter is not None and parameter not in self.response.parameters:
            raise InputError(f"There is no parameter {parameter!r}. The fitted ones are {self.response.parameters}.")
        return 0 if parameter is None else self.response.parameters.index(parameter)

    def _offset(self, table: Table, owner: int, like: Tensor) -> Tensor:
        formulas = self.response.formulas
        return table.total(formulas[owner].offsets if owner < len(formulas) else (), like)

    def _eta(self, table: Table, coef: Tensor, owner: int, exclude: Collection[str] = ()) -> Tensor:
        return self.matrix.times(table, coef, self._outside(owner, exclude)) + self._offset(table, owner, coef)

    def _etas(self, table: Table, coef: Tensor, exclude: Collection[str] = ()) -> list[Tensor]:
        """(..., rows) for each predictor, but (..., 1) for one that is a single number."""
        count = len(self.response.formulas)
        constants = coef[..., self.matrix.size - len(self.response.parameters) + count :]
        formulas = [self._eta(table, coef, owner, exclude) for owner in range(count)]
        return [*formulas, *(constants.unbind() if coef.ndim == 1 else constants[..., None].unbind(-2))]

    def _between(self, table: Table, left_out: Collection[str]) -> Tensor:
        return self.matrix.new_level_variance(table, self.beta.mean_squares(), left_out)

    def _estimate(self, table: Table, left_out: Collection[str], unconditional: bool) -> tuple[Tensor, Tensor]:
        """The sum of the other terms, and its variance."""
        coef = self._coef(table)
        values, columns = self.matrix.rows(table, left_out)
        variance = self._covariance(unconditional).of_rows(values, columns) + self._between(table, left_out)
        return (values * coef[columns]).sum(-1), variance

    def predict(
        self, frame: Frame, exclude: Collection[str] = (), *, link: bool = False, parameter: str | None = None
    ) -> Numbers:
        """(..., rows): the mean of y at each row of the `frame`.

        For categories it is their probabilities, (..., rows, categories), and under Cox's model the hazard ratio. A row
        from a new group, or from none, gets zero for that group's random effects.

        Args:
            frame: The covariates.
            exclude: The labels of terms that count as zero, and need no columns.
            link: Whether to give the linear predictor: that of the `parameter`, or else of the main formula.
            parameter: One of the family's parameters, such as "scale", in place of the mean.
        """
        table = Table(frame)
        coef = self._coef(table)
        if not (link or parameter or self.response.mean_follows_main):
            return table.in_kind(self.response.mean(self._etas(table, coef, exclude), table))
        owner = self._owner(parameter)
        eta = self._eta(table, coef, owner, exclude)
        return table.in_kind(eta if link else self.response.value(owner, eta))

    forward = predict

    def interval(
        self,
        frame: Frame,
        level: float = 0.95,
        exclude: Collection[str] = (),
        *,
        observation: bool = False,
        link: bool = False,
        parameter: str | None = None,
        unconditional: bool = True,
    ) -> tuple[Numbers, Numbers]:
        """The lower and upper credible limits of `predict`. For a new group they include the variance between groups.

        Args:
            frame: The covariates.
            level: The probability between the limits.
            exclude: The labels of terms that count as zero.
            observation: The limits of a new observation of weight 1, in place of the mean's. Unless the family is
                Gaussian they come from a fixed set of draws, and have no gradient.
            link: As for `predict`.
            parameter: As for `predict`.
            unconditional: Whether the uncertainty of the smoothing parameters counts.
        """
        require_level(level)
        table = Table(frame)
        owner = self._owner(parameter)
        if observation and (link or parameter or isinstance(self.response, Categories)):
            raise InputError("observation=True is for a response that is a number, and takes no link= or parameter=.")
        if observation and not self.response.has_noise:
            ends = self._predictive_limits(table, level, exclude)
        elif link or parameter or self.response.mean_follows_main:
            value, variance = self._estimate(table, self._outside(owner, exclude), unconditional)
            eta = value + self._offset(table, owner, value)
            half = self._quantile(level) * standard_error(variance + observation * self.result.scale)
            ends = (eta - half, eta + half) if link else self._in_order(owner, eta - half, eta + half)
        else:
            ends = self._limits_of_mean(table, level, exclude, unconditional)
        return table.in_kind(ends[0]), table.in_kind(ends[1])

    def _quantile(self, level: float) -> float:
        return float(stats.t.ppf((1 + level) / 2, self._freedom))

    def _in_order(self, owner: int, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """A parameter at two values of its predictor, whose link may decrease."""
        first, second = (self.response.value(owner, eta) for eta in (low, high))
        return torch.minimum(first, second), torch.maximum(first, second)

    def _limits_of_mean(
        self, table: Table, level: float, exclude: Collection[str], unconditional: bool
    ) -> tuple[Tensor, Tensor]:
        outside = [self._outside(owner, exclude) for owner in range(len(self.response.parameters))]
        widening = (self._quantile(level) / stats.norm.ppf((1 + level) / 2)) ** 2

        def of_chunk(part: Table) -> Tensor:
            entries = [self.matrix.rows(part, labels) for labels in outside]
            between = [self._between(part, labels) for labels in outside]
            covariance = widening * limits.joint_covariance(self._covariance(unconditional), entries, between)
            eta = self._etas(part, self._coef(table), exclude)
            return torch.stack(limits.quantiles_of(lambda at: self.response.mean(at, part), eta, covariance, level))

        axis = -2 if isinstance(self.response, Categories) else -1
        lower, upper = torch.cat([of_chunk(part) for part in table.split(_ROWS_PER_CHUNK)], axis)
        return lower, upper

    def _predictive_limits(self, table: Table, level: float, exclude: Collection[str]) -> tuple[Tensor, Tensor]:
        rng = generator(0)
        tails = [(1 - level) / 2, (1 + level) / 2]
        count = max(_PREDICTIVE_DRAWS, int(20 / tails[0]))
        parts = [
            np.quantile(as_numpy(self._draws(part, count, rng, None, exclude)), tails, 0, method="inverted_cdf")
            for part in table.split(_ROWS_PER_CHUNK)
        ]
        lower, upper = as_tensor(np.concatenate(parts, -1), self.placement)
        return lower, upper

    def _all_but(self, term: str) -> list[str]:
        (term,) = self._known(term)
        return [basis.label for basis in self.matrix.bases if basis.label != term]

    def effect(self, term: str, frame: Frame, *, unconditional: bool = True) -> tuple[Numbers, Numbers]:
        """The value on the link scale of the `term` with that label, at each row of the `frame`, and its error.

        That includes the uncertainty of the smoothing parameters if it is `unconditional`.
        """
        table = Table(frame)
        value, variance = self._estimate(table, self._all_but(term), unconditional)
        return table.in_kind(value), table.in_kind(standard_error(variance))

    def _differentiated(self, table: Table, left_out: list[str], column: str | None, order: int) -> limits.Entries:
        bases = [basis for basis, _ in self.matrix.placed(left_out)]
        if any(basis.new_levels(table).any() for basis in bases):
            raise InputError("Derivatives and bands are for groups that the fit saw. Give their column and levels.")
        values, columns = self.matrix.rows(table, left_out)
        if order not in (0, 1, 2):
            raise InputError(f"order is 0, 1 or 2, not {order!r}.")
        if order == 0:
            return values, columns
        along = list(
            dict.fromkeys(name for b in bases for each in b.extents or b.multipliers for name in columns_in(each))
        )
        others = [name for basis in bases for each in basis.multipliers for name in columns_in(each)]
        if column not in (*along, *others) and (column is not None or len(along) != 1):
            raise InputError(f"Give column=, one of {along}, to say along which the derivative is.")
        name = column or along[0]
        slopes = limits.differentiated(
            lambda x: self.matrix.rows(table.replaced(name, x), left_out)[0], table.numbers(name), order
        )
        return slopes if table.has_tensors else slopes.detach(), columns

    def derivative(self, term: str, frame: Frame, column: str | None = None, order: int = 1) -> tuple[Numbers, Numbers]:
        """The derivative of a term on the link scale, and its standard error, as `effect` gives the term itself.

        Args:
            term: Its label.
            frame: The covariates.
            column: Along which, if the term has several. A date's unit is the day.
            order: 1 or 2.
        """
        table = Table(frame)
        values, columns = self._differentiated(table, self._all_but(term), column, order)
        error = standard_error(self._covariance().of_rows(values, columns))
        return table.in_kind((values * self._coef(table)[columns]).sum(-1)), table.in_kind(error)

    def band(
        self,
        frame: Frame,
        level: float = 0.95,
        term: str | None = None,
        *,
        order: int = 0,
        column: str | None = None,
        exclude: Collection[str] = (),
    ) -> tuple[Numbers, Numbers]:
        """Simultaneous limits: the curve lies between them at all rows of the `frame` at once.

        Args:
            frame: The covariates, usually a grid.
            level: The probability of that.
            term: The label of one term, on the link scale. By default it is the main parameter, usually the mean.
            order: For a term, that of a derivative.
            column: As for `derivative`.
            exclude: Without a `term`, the labels of those that count as zero.
        """
        require_level(level)
        if order and term is None:
            raise InputError("A band of a derivative needs term=.")
        table = Table(frame)
        left_out = self._outside(0, exclude) if term is None else self._all_but(term)
        values, columns = entries = self._differentiated(table, left_out, column, order)
        if values.ndim != 2 or not values.numel():
            raise InputError("A band needs one or more rows and terms, and columns without leading axes.")
        covariance = self._covariance()
        multiplier = limits.simultaneous_multiplier(covariance, entries, level, self._freedom, generator(0))
        half = multiplier * standard_error(covariance.of_rows(values, columns))
        centre = (values * self._coef(table)[columns]).sum(-1)
        ends = centre - half, centre + half
        if term is None:
            ends = self._in_order(0, *(end + self._offset(table, 0, centre) for end in ends))
        return table.in_kind(ends[0]), table.in_kind(ends[1])

    def _coefficient_draws(self, n: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """With a Gaussian's noise variance for each."""
        self._require_fitted()
        if not isinstance(n, int | np.integer) or n < 1:
            raise InputError(f"n is the number of draws, not {n!r}.")
        ratios = limits.noise_ratios(n, self._freedom, rng)
        draws = as_numpy(self._held()) + ratios[:, None] * self._covariance().draw(n, rng)
        if any(basis.monotone for basis in self.matrix.bases):
            draws = np.stack(list(map(monotone.Projection(self.matrix, self._covariance()), draws)))
        return as_tensor(draws, self.placement), as_tensor(self.result.scale * ratios**2, self.placement)

    def sample_coefficients(self, n: int = 1, seed: Seed = None) -> np.ndarray:
        """(n, coefficients): `n` draws from their posterior, in the order of `result.coef`. A `seed` repeats them."""
        return as_numpy(self._coefficient_draws(n, generator(seed))[0])

    def sample(
        self,
        frame: Frame,
        n: int = 1,
        seed: Seed = None,
        *,
        observation: bool = True,
        weights: Column | None = None,
        exclude: Collection[str] = (),
    ) -> Numbers:
        """(n, rows): draws of new responses. Each has its own draw of the coefficients, and of any new group's effects.

        Args:
            frame: The covariates.
            n: The number of draws.
            seed: Repeats them.
            observation: Without it, they are draws of what `predict` gives.
            weights: As for `fit`.
            exclude: The labels of terms that count as zero.
        """
        table = Table(frame)
        return table.in_kind(self._draws(table, n, generator(seed), weights, exclude, observation))

    @torch.no_grad()
    def _draws(
        self,
        table: Table,
        n: int,
        rng: np.random.Generator,
        weights: Column | None,
        exclude: Collection[str],
        observation: bool = True,
    ) -> Tensor:
        response = self.response
        coef, noise = self._coefficient_draws(n, rng)
        eta = self._etas(table, coef, exclude)
        for owner in range(len(response.formulas)):
            eta[owner] += self.matrix.new_level_draws(
                table, self.beta.mean_squares(), self._outside(owner, exclude), n, rng
            )
        if not observation:
            return response.mean(eta, table)
        data = response.observations(table, weights, with_response=False).to(coef)
        with seeded(rng):
            draws = response.distribution(eta, data, noise).sample()
        if isinstance(response, Autoregressive):
            draws = eta[0] + response.correlated(draws - eta[0], data)
        return response.as_recorded(draws, data)

    def survival(self, frame: Frame, times: Sequence[float], exclude: Collection[str] = ()) -> Numbers:
        """(..., rows, times): under Cox's model, the chance that each row of the `frame` has no event by these `times`.

        The terms in `exclude` count as zero.
        """
        table = Table(frame)
        eta = self._eta(table, self._coef(table), 0, exclude)
        if not isinstance(self.response, Cox):
            raise InputError(f'survival() is for family="cox", not for {self.response.name}.')
        moments = Table({"times": times if np.ndim(times) else [times]}).numbers("times").to(eta)
        return table.in_kind(self.response.lifetime(eta[..., None]).survival(moments))
