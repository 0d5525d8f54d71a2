"""Any distribution as a family. Its links come from its constraints, and its derivatives from autograd."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import Distribution, constraints, transform_to

from torchcal.arrays import as_numpy, as_tensor
from torchcal.copies import on_copies
from torchcal.errors import InputError, brief
from torchcal.formula.parsing import Formula
from torchcal.formula.table import Table
from torchcal.likelihoods.families import require_rows
from torchcal.modes import default_dtype, unvalidated
from torchcal.penalised import working
from torchcal.penalised.expansions import ByAutograd, gradients
from torchcal.penalised.fit import Fit
from torchcal.smoothing.families.base import Observations, Response, Search
from torchcal.smoothing.predictors import Predictors

_ANCHOR_SD = 5.0  # on a link's scale, about the start
_TRIAL_ROWS = 300
_MOST_TRIALS = 2000
_SATURATING_STEPS = 40
_ONE = torch.ones((), dtype=torch.float64)


class Definition(NamedTuple):
    """A family before it has formulas.

    `start(y)` gives rough values of its parameters. Weights divide the parameter named in `dispersion`, if any.
    """

    name: str
    make: type[Distribution]
    start: Callable[[Tensor], Mapping[str, Tensor | float]] | None = None
    dispersion: str = ""
    mean_is: str = ""  # the parameter that is the mean, or that alone sets it

    def as_given(self) -> "str | type[Distribution]":
        return self.name if self.start else self.make


class ByAutogradResponse(Response):
    """A family whose every parameter is a linear predictor. A subclass gives `distribution` and `start`."""

    @property
    def has_dispersion(self) -> bool:
        return len(self.parameters) > 1

    def start(self, data: Observations) -> list[float]:
        """A rough value of each predictor, common to all rows."""
        raise NotImplementedError

    def is_bounded(self, parameter: int) -> bool:
        """Whether its link has an edge, at which a likelihood may level off."""
        return True

    def estimate(self, predictors: Predictors, data: Observations, search: Search) -> tuple[Self, Fit]:
        count = len(self.formulas)
        start = self.start(data)
        counted = (data.weights > 0).double()
        offsets = predictors.offsets
        # An offset such as a log exposure is kept, about its mean.
        near = offsets - counted @ offsets / counted.sum() + offsets.new_tensor(start[:count])
        anchor = working.Anchor(*np.zeros((2, predictors.matrix.size)))
        others = {owner: column for owner, column in predictors.intercepts.items() if owner > 0 and self.has_dispersion}
        for owner, column in others.items():
            anchor.centre[column] = start[owner] - (float(offsets[:, owner].mean()) if owner < count else 0)
            anchor.precision[column] = self.is_bounded(owner) / _ANCHOR_SD**2
        likelihood = ByAutograd(
            predictors.design,
            offsets,
            data.weights,
            lambda eta: self.log_likelihood(eta, data, offsets.new_ones(())),
            len(start) - count,
        )
        fit = working.maximise(
            likelihood,
            predictors.matrix.penalties(),
            near,
            start[count:],
            restricted=list(others.values()),
            anchor=anchor,
            name=predictors.describe,
            max_iterations=search.max_iterations,
        )
        return self, replace(fit, fitted=as_numpy(self.mean(predictors.at(fit.coef), predictors.table)))


class Parametric(ByAutogradResponse):
    """Weights count rows or, if the family has a `dispersion`, divide it.

    `fixed` has the arguments that are not estimated: numbers, or the names of columns.
    """

    def __init__(
        self, definition: Definition, formulas: Mapping[str, Formula], fixed: Mapping[str, float | str]
    ) -> None:
        self.definition = definition
        self.name = definition.name
        self.fixed = dict(fixed)
        self.constraints = free_parameters(definition, [*formulas, *fixed], fixed)
        self.parameters = [*formulas, *(name for name in self.constraints if name not in formulas)]
        self.formulas = list(formulas.values())
        self.links = [transform_to(self.constraints[name]) for name in self.parameters]
        self.link = _link_name(self.constraints[self.parameters[0]])
        self.mean_follows_main = definition.mean_is == self.parameters[0]

    def known(self, table: Table) -> dict[str, Tensor]:
        return {name: table.numbers(column) for name, column in self.fixed.items() if isinstance(column, str)}

    def value(self, parameter: int, eta: Tensor) -> Tensor:
        return self.links[parameter](eta)

    def is_bounded(self, parameter: int) -> bool:
        return self.constraints[self.parameters[parameter]] is not constraints.real

    def _built(self, eta: Sequence[Tensor], known: Mapping[str, Tensor], weights: Tensor | None = None) -> Distribution:
        values = {name: eta[0].new_tensor(value) for name, value in self.fixed.items() if not isinstance(value, str)}
        values |= {name: column.to(eta[0]) for name, column in known.items()}
        values |= {name: self.value(i, eta[i]) for i, name in enumerate(self.parameters)}
        if weights is not None and self.definition.dispersion:
            values[self.definition.dispersion] = values[self.definition.dispersion] / weights
        with default_dtype(eta[0].dtype), unvalidated():
            return on_copies(self.definition.make, **values)

    def distribution(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> dist.TorchDistribution:
        found = self._built(eta, data.known, data.positive_weights if data.is_weighted else None)
        return found if isinstance(found, dist.TorchDistribution) else _InPyro(found)

    def multiplicities(self, data: Observations) -> Tensor:
        return (data.weights > 0).to(data.weights) if self.definition.dispersion else data.weights

    def mean(self, eta: Sequence[Tensor], table: Table) -> Tensor:
        if self.mean_follows_main:
            return self.value(0, eta[0])
        try:
            return self._built(eta, self.known(table)).mean
        except NotImplementedError:  # then the main parameter stands for it
            return self.value(0, eta[0])

    def require_valid(self, data: Observations) -> None:
        y = data.response.detach().cpu()
        try:
            example = self._built([y.new_zeros(len(y)) for _ in self.parameters], data.to(y).known)
            is_scalar = example.log_prob(y).shape == y.shape
        except (TypeError, RuntimeError, NotImplementedError) as error:
            raise InputError(f"The family {self.name} cannot score the response. {brief(error)}") from error
        if not is_scalar:
            raise InputError(f"The family {self.name} must give one number for each row.")
        try:
            support = example.support
        except NotImplementedError:
            return
        if support is None:
            return
        moved = self._built([y.new_ones(len(y)) for _ in self.parameters], data.to(y).known).support
        if repr(moved) != repr(support):
            raise InputError(f"The support of {self.name} moves with a parameter. Give that parameter a fixed value.")
        require_rows(support.check(y), y, f"The {self.name} family needs a response in {_described(support)}")
        if _link_name(support) == "logit" and not support.is_discrete:
            is_inside = transform_to(support).inv(y).abs() < -np.log(1e-15)
            require_rows(is_inside, y, f"The {self.name} family needs a response strictly between its bounds")

    def start(self, data: Observations) -> list[float]:
        counted = (data.weights > 0).nonzero()[:, 0]
        y = data.response[counted]
        if y.min() == y.max():
            raise InputError("The response is constant, so there is nothing to estimate.")
        if self.definition.start is not None:
            values = self.definition.start(y)
            return [
                float(link.inv(as_tensor(values[name]))) for name, link in zip(self.parameters, self.links, strict=True)
            ]
        rows = counted[y.argsort()[torch.linspace(0, len(y) - 1, min(len(y), _TRIAL_ROWS)).long()]]
        return self._best_guess(y, rows, data)

    def _best_guess(self, y: Tensor, rows: Tensor, data: Observations) -> list[float]:
        """The likeliest mixture of the values that a location, a scale, a rate or a shape could have in y's units."""
        size = float(y.abs().mean().log())
        spread = float(y.std().log())
        guesses = {  # torch's formulas in logits have a kink at exactly zero
            "identity": [0.1, float(y.median()), size, -size],
            "log": [0, spread, -spread, size, -size, 2 * spread, -2 * spread, 2],
        }
        options = [guesses.get(_link_name(self.constraints[name]), [0, -2, 2]) for name in self.parameters]
        trials = y.new_tensor(list(product(*options)))
        trials = trials[:: 1 + len(trials) // _MOST_TRIALS]
        known = {name: column[rows] for name, column in data.known.items()}
        eta = [column[:, None].expand(-1, len(rows)) for column in trials.mT]
        totals = self._built(eta, known).log_prob(data.response[rows]).sum(-1).nan_to_num(-np.inf, -np.inf, -np.inf)
        if not totals.isfinite().any():
            raise InputError(f"The {self.name} family gives the response no finite likelihood. Check its support.")
        return trials[totals.argmax()].tolist()

    def saturated(self, eta: Sequence[Tensor], data: Observations, noise: Tensor) -> float:
        """By Newton's method on each row, from the better of the fit and the response itself."""

        def at(main: Tensor) -> Tensor:
            return self.log_likelihood([main, *eta[1:]], data, noise).nan_to_num(-np.inf, -np.inf, -np.inf)

        own = self.links[0].inv(data.response).nan_to_num(0, 0, -30.0)
        main = own.where(at(own) > (fitted := at(eta[0])), eta[0])
        reach = torch.ones_like(main)
        for _ in range(_SATURATING_STEPS):
            with torch.enable_grad():
                value = at(point := main.clone().requires_grad_())
                (slope,) = gradients(value, [point], again=True)
                (curvature,) = gradients(slope, [point])
            value = value.detach()
            step = (reach * slope.detach() / curvature.abs()).nan_to_num(0, 0, 0)
            if (step * slope.detach()).nan_to_num(0).sum() <= 1e-4 * (value - fitted).sum():
                break
            gains = at(main + step) > value
            main = main + step * gains
            reach = torch.where(gains, 1, reach / 4)
        return float(value.sum())


class GammaResponse(Parametric):
    """One scale for all rows is Pearson's estimate, which needs only the variance to be scale · μ².

    The likelihood's own estimate also needs the shape to be a gamma's, and is too small under a longer tail.
    """

    def estimate(self, predictors: Predictors, data: Observations, search: Search) -> tuple[Self, Fit]:
        _, fit = super().estimate(predictors, data, search)
        if self.parameters != ["mean", "scale"] or len(self.formulas) > 1 or fit.freedom < 1:
            return self, fit
        squares = as_numpy(data.weights) @ (as_numpy(data.response) / fit.fitted - 1) ** 2
        freedom = fit.freedom + fit.edf[-1]
        change = float(np.log(squares / freedom) - fit.coef[-1])
        conditional = fit.covariance().scaled(np.exp(change))
        return self, replace(
            fit,
            coef=np.r_[fit.coef[:-1], fit.coef[-1] + change],
            log_lambda=fit.log_lambda - change,
            local=conditional.local,
            root=conditional.root,
            unconditional=fit.unconditional.scaled(np.exp(change)),
        )


class _InPyro(dist.TorchDistribution):
    """One of torch's own distributions, as a Pyro site needs it."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, inner: Distribution) -> None:
        self.inner = inner
        super().__init__(inner.batch_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.inner.support

    def log_prob(self, value: Tensor) -> Tensor:
        return self.inner.log_prob(value)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.inner.sample(Size(sample_shape))


def unwrapped(distribution: Distribution) -> Distribution:
    return distribution.inner if isinstance(distribution, _InPyro) else distribution


def free_parameters(
    definition: Definition, named: Sequence[str], fixed: Mapping[str, object]
) -> dict[str, constraints.Constraint]:
    """Those that are estimated, with their constraints. Of `probs` and `logits` the one `named`, or `logits`."""
    family = definition.name
    declared = getattr(definition.make, "arg_constraints", None)
    if not isinstance(declared, dict) or not declared:
        raise InputError(f"{family} needs `arg_constraints`: a dict that gives each parameter a constraint of its own.")
    signature = inspect.signature(definition.make.__init__).parameters
    is_open = any(each.kind is each.VAR_KEYWORD for each in signature.values())
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    arguments = {name: each.default for name, each in list(signature.items())[1:] if each.kind in kinds}
    arguments.pop("validate_args", None)
    if is_open and not arguments:
        arguments = dict.fromkeys(declared, inspect.Parameter.empty)
    if unknown := [name for name in named if name not in arguments]:
        raise InputError(f"The family {family} has no parameter {unknown[0]!r}. It has {list(arguments)}.")

    for name, value in fixed.items():
        rule = declared.get(name)
        if isinstance(value, float) and rule and not constraints.is_dependent(rule) and not rule.check(_ONE * value):
            raise InputError(f"The parameter {name!r} of {family} cannot be {value:g}.")

    free = {}
    for name, default in arguments.items():
        other = {"probs": "logits", "logits": "probs"}.get(name) or (
            name.removesuffix("_logits") if name.endswith("_logits") else f"{name}_logits"
        )
        is_unused = other in arguments and name not in named and (other in named or not name.endswith("logits"))
        constraint = declared.get(name)
        is_optional = constraint is None and default is not inspect.Parameter.empty and name not in named
        if name in fixed or is_unused or is_optional:
            continue
        if constraint is None or constraints.is_dependent(constraint) or constraint.is_discrete or constraint.event_dim:
            raise InputError(
                f"The parameter {name!r} of {family} is not one continuous number, so it cannot be estimated. Give "
                f"the formula as a dict, in which {name!r} is a number or a column's name."
            )
        free[name] = constraint
    if not free:
        raise InputError(f"The family {family} has no parameter left to estimate.")
    return free


def _link_name(constraint: constraints.Constraint) -> str:
    bounds = hasattr(constraint, "lower_bound") + hasattr(constraint, "upper_bound")
    return ("identity", "log", "logit")[bounds]


def _described(support: constraints.Constraint) -> str:
    low, high = (getattr(support, name, np.inf * sign) for name, sign in (("lower_bound", -1), ("upper_bound", 1)))
    if np.ndim(low) or np.ndim(high) or not (np.isfinite(float(low)) or np.isfinite(float(high))):
        return "its support"
    opening = "[" if support.check(_ONE * low) else "("
    closing = "]" if np.isfinite(float(high)) else ")"
    return f"{opening}{float(low):g}, {float(high):g}{closing}" + support.is_discrete * ", in whole numbers"
