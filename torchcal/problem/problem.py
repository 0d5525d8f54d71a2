"""The object that samplers and optimisers see."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold, in_kind_of, refer
from torchcal.declarations import Constraint
from torchcal.declarations.constraint import listed
from torchcal.errors import InputError
from torchcal.execution import Setup, batched, failure, watching_for_black_boxes
from torchcal.io.frames import in_order, is_pandas
from torchcal.modes import default_dtype
from torchcal.parameters import Layout, Parameter, Parametric, Prior, as_parameters, unique
from torchcal.parameters.parameter import describe
from torchcal.problem.density import Density, networks_on_the_cpu
from torchcal.problem.group import Group
from torchcal.problem.predictions import Placed
from torchcal.seeds import Seed


class Problem(nn.Module):
    """The posterior density of independent constraints, checked and compiled.

    `priors` lists joint priors as (parameters, distribution). Methods take θ of shape (..., ndim), in `names`
    order: a tensor gives a differentiable tensor, and NumPy gives NumPy or a float. An invalid row gives −inf.
    """

    constraints: tuple[Constraint, ...]
    probes: Tensor

    def __init__(
        self, constraints: Constraint | Iterable[Constraint], priors: Sequence[tuple[Any, Any]] | None = None
    ) -> None:
        super().__init__()
        refer(self, constraints=tuple(listed(constraints, Constraint, "A Problem's constraints")))
        if not self.constraints:
            raise InputError("A Problem needs at least one Constraint.")
        if not all(isinstance(entry, tuple | list) and len(entry) == 2 for entry in priors or ()):
            raise InputError("priors= is a list of pairs: [(parameters, distribution), ...].")
        self.priors = [(as_parameters(params), prior) for params, prior in priors or ()]
        self.layout = Layout(unique(*(c.params for c in self.constraints), *(params for params, _ in self.priors)))
        self.held = nn.ModuleList(self.layout.params)
        self.default_priors = self._default_priors()
        self.prior = Prior(self.layout, self.priors + self.default_priors)
        self._check_assumed_logs()
        hold(self, probes=self.prior.probes())
        with torch.no_grad(), default_dtype(torch.float64):
            self.density = Density(self.constraints, Setup(self.layout, self.probes))
        self._probe()

    def _default_priors(self) -> list[tuple[list[Parameter], Any]]:
        covered, defaults = {p for params, _ in self.priors for p in params}, []
        for number, constraint in enumerate(self.constraints):
            bare = [t for t in constraint.terms if any(p.prior is None and p not in covered for p in t.params)]
            placed = Placed(constraint, number, 0) if bare else None
            for term in bare if placed else []:
                with failure(f"the term {term}"):
                    offered = term.default_priors(placed.context(term))  # type: ignore[union-attr]
                defaults += [([p], prior) for p, prior in offered if p not in covered]
                covered |= {p for p, _ in offered}
        return defaults

    def _check_assumed_logs(self) -> None:
        for module in nn.ModuleList(self.constraints).modules():
            for p in module.assumed_log if isinstance(module, Parametric) else []:
                if (self.prior.extent.lower[self.columns(p)] >= 0).all():
                    raise InputError(
                        f"{module} uses exp({p.name}), but {p.name!r} cannot be negative, so that is never below 1. "
                        "Pass log=False if the parameter is the size itself, or log=True if this is intended."
                    )

    @torch.no_grad()
    def _probe(self) -> None:
        with watching_for_black_boxes() as black_boxes:
            with failure("a joint prior's logpdf"):
                self.prior(self.probes[:2])
            with failure(f"a model, term or likelihood, on {self.probes.device} in {self.probes.dtype},"):
                self.density(self.probes[:1])
        self.differentiable = not black_boxes

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if not self.probes.is_meta:
            self._probe()
        return self

    @property
    def params(self) -> list[Parameter]:
        """The parameters, in the order of θ's columns."""
        return list(self.layout.params)

    @property
    def names(self) -> list[str]:
        """A name for each column of θ."""
        return list(self.layout.names)

    @property
    def ndim(self) -> int:
        """The number of columns of θ."""
        return len(self.layout.names)

    @property
    def bounds(self) -> np.ndarray:
        """(ndim, 2): where the prior is not zero."""
        return np.stack([self.prior.extent.lower, self.prior.extent.upper], axis=1)

    def columns(self, params: Parameter | Iterable[Parameter]) -> np.ndarray:
        """The columns of θ that hold these parameters."""
        return self.layout.columns(params)

    def by_name(self, theta: Any) -> Any:
        """θ in `names` order, if it is a data frame or a series that has any of them. Other θ go by position."""
        if is_pandas(theta) and any(name in theta for name in self.names):
            return in_order(theta, self.names, "θ")
        return theta

    def with_constraints(self, constraints: Iterable[Constraint], priors: Any = None) -> "Problem":
        """A problem on the same device, by default with the same priors."""
        with networks_on_the_cpu(self.density, self.constraints, self.probes):
            problem = Problem(constraints, self.priors if priors is None else priors)
        return problem if self.probes.is_cpu and self.probes.dtype == torch.float64 else problem.to(self.probes)

    def sample_prior(self, n: int, seed: Seed = None) -> np.ndarray:
        """(n, ndim) independent draws."""
        return self.prior.draw(n, np.random.default_rng(seed))

    def prior_transform(self, u: Any) -> Any:
        """Maps the unit cube onto the prior."""
        return self._on_rows(lambda rows: as_tensor(self.prior.quantile(as_numpy(rows).astype(float)), rows), u)

    def log_prior(self, theta: Any) -> Any:
        """The log prior density, which is −inf outside the bounds."""
        return self._on_rows(self._log_prior, theta)

    def log_likelihood(self, theta: Any, weighted: bool = True) -> Any:
        """The sum over the constraints, each times its weight unless `weighted` is false."""
        return self._on_rows(
            lambda rows: where_finite(self.density if weighted else self.density.unweighted, rows), theta
        )

    def log_posterior(self, theta: Any) -> Any:
        """Log prior plus log likelihood. The model is not called where the prior is zero."""

        def evaluate(rows: Tensor) -> Tensor:
            log_prior = self._log_prior(rows)
            return log_prior + on_valid(lambda valid: where_finite(self.density, valid), rows, log_prior.isfinite())

        return self._on_rows(evaluate, theta)

    def pointwise_log_likelihood(self, theta: Any) -> Any:
        """log p(yᵢ | all other points, θ) at the active points, constraint after constraint, without the weights."""
        return self.at_active_points(lambda group, *arguments: group.pointwise(*arguments), theta)

    def at_active_points(self, fn: Callable[[Group, Tensor, Any], Tensor], theta: Any) -> Any:
        """Gathers fn(group, θ, predictions), which covers the points of each group's first view."""

        def evaluate(rows: Tensor) -> Tensor:
            predictions, parts = self.density.predictions(rows), {-1: rows[:, :0]}
            for group in self.density.groups:
                values = fn(group, rows, predictions).expand(len(rows), -1)
                parts |= {number: values[:, places] for number, places in group.active.items()}
            return torch.cat([parts[number] for number in sorted(parts)], 1)

        return self._on_rows(lambda rows: torch.cat(list(map(evaluate, rows.split(self.density.chunk_rows)))), theta)

    def chi2(self, theta: Any) -> Any:
        """rᵀΣ⁻¹r over all constraints, without their weights."""
        return self._on_rows(lambda rows: -where_finite(lambda valid: -self.density.chi2(valid), rows), theta)

    def forward(self) -> Tensor:
        """The negative log posterior at the held values: a loss whose minimum is the posterior's mode."""
        return -self.log_posterior(
            torch.cat([p.value.reshape(-1).to(self.probes) for p in self.params] or [self.probes[0]])
        )

    def log_jacobian(self, weighted: bool = True) -> float:
        """Add this to a log evidence to compare it with one from another comparison space."""
        return float(sum(k.weight**weighted * k.log_slopes().sum() for k in self.constraints))

    def predict(self, theta: Any, physical: bool = False) -> list[Any]:
        """For each constraint, the prediction at all its points, in comparison space unless `physical`."""

        def evaluate(rows: Tensor) -> Tensor:
            predictions, parts = self.density.predictions, []
            for chunk in rows.split(self.density.chunk_rows):
                ym = predictions.physical(chunk)
                parts.append(ym if physical else predictions.in_space(chunk, ym))
            return torch.cat(parts)

        whole = self._on_rows(evaluate, theta)
        return [whole[..., points] for points in self.density.slices]

    def covariance(self, theta: Any, constraint: int = 0) -> Any:
        """The dense Σ of a constraint's active points, before any conditioning."""
        group = self.density.group_of(constraint)

        def evaluate(rows: Tensor) -> Tensor:
            if group is None:
                return rows.new_zeros(len(rows), 0, 0)
            active = group.active[constraint % len(self.constraints)]
            dense = group.scored(rows, self.density.predictions(rows))[0].cov.dense()
            return dense[:, active][:, :, active].expand(len(rows), -1, -1)

        return self._on_rows(evaluate, theta)

    def pyro_model(
        self, given: Mapping[Any, Any] | None = None, y: Any = None, subsample_size: int | None = None
    ) -> dict[str, Tensor]:
        """A Pyro model: a sample site for each parameter, and "y" for the active points. Returns their values.

        `given` maps parameters or their names to values, which replace their priors, and `y` replaces the data.
        `subsample_size` scores that many independent parts of the data, chosen at random, and scales up.
        """
        from torchcal.problem.program import program_of  # which builds on this module

        return program_of(self)(given or {}, y, subsample_size)

    def verify(self, theta: Any) -> list[str]:
        """What is wrong with the accuracy of the problem's numerical solvers at these points, if anything."""
        rows = as_tensor(theta, self.probes).reshape(-1, self.ndim)
        solvers: list[Any] = [module for module in self.density.modules() if hasattr(module, "verify")]
        return [complaint for solver in solvers for complaint in solver.verify(rows)]

    # The spellings that the black-box-bayes command line expects.
    NDIM, parameter_names, starting_location, log_posterior_batch = ndim, names, sample_prior, log_posterior

    def _log_prior(self, rows: Tensor) -> Tensor:
        return on_valid(lambda valid: where_finite(self.prior, valid), rows, self.prior.contains(rows))

    def _on_rows(self, fn: Callable[[Tensor], Tensor], theta: Any) -> Any:
        tensor = as_tensor(self.by_name(theta), self.probes)
        if tensor.shape[-1:] != (self.ndim,):
            raise InputError(
                f"Expected {self.ndim} values along the last axis, for {self.names}; got shape {tuple(tensor.shape)}."
            )

        def evaluate(points: Tensor) -> Tensor:
            result = fn(points.reshape(points.shape[:-1].numel(), self.ndim))
            return result.reshape(points.shape[:-1] + result.shape[1:])

        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and isinstance(theta, Tensor)),
            default_dtype(tensor.dtype),
        ):
            return in_kind_of(batched(evaluate)(tensor), theta)

    def __repr__(self) -> str:
        priors = {p: f"{describe(prior)}, from the data's scale" for (p,), prior in self.default_priors}
        priors |= {
            p: f"priors[{i}], {describe(prior)}" for i, (params, prior) in enumerate(self.priors) for p in params
        }
        width = max(map(len, self.layout.labels.values()), default=0)
        lines = [f"Problem with {self.ndim} unknowns"]
        lines += [
            f"  {name:<{width}} ~ {priors.get(p) or p.describe_prior()}" for p, name in self.layout.labels.items()
        ]
        for i, constraint in enumerate(self.constraints):
            lines.append(f"constraint {i}: {constraint}, weight {constraint.weight:g}")
            lines += [f"  {part}" for part in (*constraint.comparisons, *constraint.terms)]
        for group in self.density.groups:
            lines.append(f"covariance of constraint(s) {group.numbers}: {group.views[0].describe()}")
        calls = sum(getattr(m, "call_count", 0) for m in self.density.modules())
        return "\n".join([*lines, f"{calls} Python call(s) of models, spaces and terms for each batch"])


def on_valid(density: Callable[[Tensor], Tensor], rows: Tensor, valid: Tensor) -> Tensor:
    """`density` of the valid rows, and −inf with a zero gradient for the rest."""
    if valid.all():
        return density(rows)
    result = rows[:, :0].sum(-1) - torch.inf
    return result.index_put((valid,), density(rows[valid])) if valid.any() else result


def where_finite(density: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    values = density(rows)
    valid = values.isfinite()
    if valid.all():
        return values
    # Masking the result would not do: 0 × NaN would still reach the gradient of weights that the rows share.
    return on_valid(density, rows, valid) if values.requires_grad else values.masked_fill(~valid, -torch.inf)
