"""The object that samplers and optimisers see."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import cast, overload
from weakref import WeakKeyDictionary

import cloudpickle
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import Array, Numbers, as_numpy, as_tensor, hold, in_kind_of, refer
from torchcal.declarations import Comparison, Constraint
from torchcal.declarations.constraint import as_constraints
from torchcal.errors import InputError
from torchcal.execution import Setup, batched, failure, watching_for_black_boxes
from torchcal.execution.calls import Varying
from torchcal.execution.repeatable import require_repeated
from torchcal.internals import Movable
from torchcal.io.frames import in_order, is_pandas
from torchcal.memory import Chunks
from torchcal.models import inner_solvers
from torchcal.models.predictor import Stacked
from torchcal.modes import default_dtype
from torchcal.parameters import Layout, Parameter, Parametric, Prior, as_parameters, unique
from torchcal.parameters.joint import PriorLike
from torchcal.parameters.parameter import Held, ancestors_first
from torchcal.parameters.prior import JointPriors
from torchcal.problem import summary
from torchcal.problem.density import Density, networks_on_the_cpu
from torchcal.problem.derived import Derived
from torchcal.problem.evaluation import Evaluation, Scoring
from torchcal.problem.predictions import Placed
from torchcal.problem.program import Given, Program
from torchcal.problem.validity import on_valid, where_finite
from torchcal.seeds import Seed

# Kept apart from the problems, so that they copy, move and pickle without their programs.
_PROGRAMS: WeakKeyDictionary["Problem", Program] = WeakKeyDictionary()
_FIRST_PROCESS = os.getpid()


class Problem(Movable):
    """The posterior density of independent constraints, checked and compiled.

    Methods take θ of shape (..., ndim), in the order of `names`. A tensor gives a differentiable tensor, and NumPy
    gives NumPy or a float. An invalid row gives −inf.

    Args:
        constraints: The `Constraint`s, whose parameters are the problem's. A bare `Comparison` stands for a constraint
            with just the errors that its data set reports: `y_err`, `norm_err` and `offset_err`.
        priors: Joint priors, as a list of (parameters, distribution), for parameters that have none of their own.
        derived: `tc.Derived` quantities, which a posterior reports after the parameters.

    Example:
        ```python
        problem = tc.Problem([first, tc.Constraint(second, [tc.terms.offset(magnitude=2.0)])])
        print(problem)  # the priors, and the errors that count
        posterior = tc.sample(problem, seed=0)
        ```
    """

    constraints: tuple[Constraint, ...]
    probes: Tensor

    def __init__(
        self,
        constraints: Constraint | Comparison | Iterable[Constraint | Comparison],
        priors: JointPriors | None = None,
        derived: Derived | Iterable[Derived] = (),
    ) -> None:
        super().__init__()
        refer(self, constraints=tuple(as_constraints(constraints)))
        if not self.constraints:
            raise InputError("A Problem needs at least one Constraint.")
        if not all(isinstance(entry, tuple | list) and len(entry) == 2 for entry in priors or ()):
            raise InputError("priors= is a list of pairs: [(parameters, distribution), ...].")
        self.priors = [(as_parameters(params), prior) for params, prior in priors or ()]
        used = unique(*(c.params for c in self.constraints), *(params for params, _ in self.priors))
        self.layout = Layout(unique(used, ancestors_first(used)))
        self.held = Held(self.layout.params, self.layout.labels)
        self.default_priors = self._default_priors()
        self.prior = Prior(self.layout, self.priors + self.default_priors)
        self._check_assumed_logs()
        hold(self, probes=self.prior.probes())
        with torch.no_grad(), default_dtype(torch.float64), inner_solvers.watching(checks=False) as watch:
            self.density = Density(self.constraints, Setup(self.layout, self.probes))
        self.has_inner_solver = watch.saw_a_solver
        self._probe()
        if self.differentiable:  # a black box may be a simulation with noise of its own
            self._require_repeatable()
        self._declare(list(derived) if isinstance(derived, Iterable) else [derived])

    def _declare(self, derived: list[Derived]) -> None:
        taken = {*self.layout.labels.values(), *self.names}
        for quantity in derived:
            if not isinstance(quantity, Derived):
                raise InputError(f"derived= is a list of tc.Derived(name, fn, params), but it has {quantity!r}.")
            if quantity.name in taken:
                raise InputError(f"The derived quantity {quantity.name!r} needs a name of its own.")
            taken.add(quantity.name)
        self.derived = derived
        self.derived_columns = sum(quantity.at(self.layout, self.probes[:1]).numel() for quantity in derived)

    def _default_priors(self) -> list[tuple[list[Parameter], PriorLike]]:
        covered = {p for params, _ in self.priors for p in params}
        defaults = []
        for number, constraint in enumerate(self.constraints):
            bare = [t for t in constraint.terms if any(p.prior is None and p not in covered for p in t.params)]
            if not bare:
                continue
            placed = Placed(constraint, number, 0)
            for term in bare:
                with failure(f"the term {term}"):
                    offered = term.default_priors(placed.context(term))
                defaults += [([p], prior) for p, prior in offered if p not in covered]
                covered |= {p for p, _ in offered}
        return defaults

    def _check_assumed_logs(self) -> None:
        parts = [module for module in nn.ModuleList(self.constraints).modules() if isinstance(module, Parametric)]
        for module in parts:
            for p in module.assumed_log:
                if (self.prior.extent.lower[self.columns(p)] >= 0).all():
                    raise InputError(
                        f"{module} uses exp({p.name}), but {p.name!r} cannot be negative, so that is never below 1. "
                        "Pass log=False if the parameter is the size itself, or log=True if this is intended."
                    )

    @torch.no_grad()
    def _probe(self) -> None:
        # Outside vmap, a black box knows a parameter's value only by its gradient.
        probes = self.probes[:2].clone().requires_grad_(self.is_looped)
        with watching_for_black_boxes() as black_boxes, torch.set_grad_enabled(self.is_looped):
            with failure("a joint prior's logpdf"):
                self.prior(probes)
            with failure(f"a model, term or likelihood, on {self.probes.device} in {self.probes.dtype},"):
                Evaluation(self.density, probes[:1]).log_likelihood(anywhere=True)
        self.differentiable = not black_boxes
        self.has_slow_calls = any(box.is_slow for box in black_boxes)

    @torch.no_grad()
    def _require_repeatable(self) -> None:
        """Functions of a context were checked one by one. This covers priors, solvers and likelihoods."""
        theta = self.probes[1:2]  # at the median many a model is zero
        require_repeated(self.prior(theta), self.prior(theta), "a joint prior's logpdf")
        first, second = (self.evaluate(theta) for _ in range(2))
        require_repeated(first.predictions["ym"], second.predictions["ym"], "a model")
        with default_dtype(theta.dtype):
            for group in first.groups:
                label = f"the likelihood {group.likelihood} of constraint {group.numbers[0]}"
                require_repeated(first.score(group).log_prob(), second.score(group).log_prob(), label)

    def moved(self) -> None:
        if not self.probes.is_meta:
            self._probe()

    def evaluate(self, theta: Tensor, every_entry: bool = False) -> Evaluation:
        """The one entry to the compiled problem, on which the other methods, the samplers and the checks all build.

        Args:
            theta: (rows, ndim), on the problem's device and within its bounds. Nothing is checked or converted.
            every_entry: Whether the predictions include those entries of a context that no term reads.

        Returns:
            An object with `log_likelihood()`, the `predictions`, and `score(group)` for each of its `groups` of
            constraints: their data, mean and factored covariance, in the space where the errors are defined.
        """
        return Evaluation(self.density, theta, every_entry)

    @property
    def is_looped(self) -> bool:
        """Whether some function runs one row at a time. `loop_advice` says which, and how to batch it."""
        return bool(self.loop_advice)

    @property
    def loop_advice(self) -> list[str]:
        """For the first few functions that vmap cannot follow, what would make them faster."""
        advice = [line for part in self.density.compiled() for line in part.loop_advice]
        return [*advice, *self.prior.loop_advice][:3]

    @property
    def chunk_rows(self) -> int:
        """How many rows of θ are best evaluated at once."""
        return self.density.chunk_rows

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """The last axis of `values`, which runs over all points of the problem, cut into its constraints."""
        return [values[..., points] for points in self.density.slices]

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
        """The columns of θ that hold `params`."""
        return self.layout.columns(params)

    def by_name(self, theta: ArrayLike) -> ArrayLike:
        """`theta` in `names` order, if it is a data frame or a series that has any of them. Others go by position.

        The derived columns of a posterior's `samples` are left out.
        """
        if is_pandas(theta) and any(name in theta for name in self.names):
            return in_order(theta, self.names, "θ")
        if self.derived_columns and np.shape(theta)[-1:] == (self.ndim + self.derived_columns,):
            return (theta if isinstance(theta, Tensor) else np.asarray(theta))[..., : self.ndim]
        return theta

    def with_constraints(self, constraints: Iterable[Constraint], priors: JointPriors | None = None) -> "Problem":
        """A problem of these `constraints` on the same device, by default with the same joint `priors`."""
        with networks_on_the_cpu(self.density, self.constraints, self.probes):
            problem = Problem(constraints, self.priors if priors is None else priors)
        problem._declare([quantity for quantity in self.derived if set(quantity.params) <= set(problem.params)])
        return problem if self.probes.is_cpu and self.probes.dtype == torch.float64 else problem.to(self.probes)

    def sample_prior(self, n: int, seed: Seed = None) -> np.ndarray:
        """(n, ndim): `n` independent draws, which a `seed` makes repeatable."""
        return self.prior.draw(n, np.random.default_rng(seed))

    def prior_transform(self, u: ArrayLike) -> Numbers:
        """Maps points `u` of the unit cube, (..., ndim), onto the prior."""
        return self._on_rows(lambda rows: as_tensor(self.prior.quantile(as_numpy(rows).astype(float)), rows), u)

    def log_prior(self, theta: ArrayLike) -> Numbers:
        """The log prior density at `theta`, which is −inf outside the bounds."""
        return self._on_rows(self._log_prior, theta)

    def log_likelihood(self, theta: ArrayLike, weighted: bool = True) -> Numbers:
        """The sum over the constraints at `theta`, each times its weight unless `weighted` is false."""
        return self._on_rows(partial(self._log_likelihood, weighted=weighted), theta)

    @overload
    def log_posterior(self, theta: Tensor) -> Tensor: ...

    @overload
    def log_posterior(self, theta: ArrayLike) -> Numbers: ...

    def log_posterior(self, theta: ArrayLike) -> Numbers:
        """Log prior plus log likelihood at `theta`. The model is not called where the prior is zero."""

        def evaluate(rows: Tensor) -> Tensor:
            log_prior = self._log_prior(rows)
            return log_prior + on_valid(self._log_likelihood, rows, log_prior.isfinite())

        return self._on_rows(evaluate, theta)

    def pointwise_log_likelihood(self, theta: ArrayLike) -> Numbers:
        """log p(yᵢ | all other points, `theta`) at the active points of each constraint in turn, unweighted."""
        return self.at_active_points(lambda scoring, *_: scoring.pointwise(), theta)

    def at_active_points(self, fn: Callable[[Scoring, Tensor, Varying], Tensor], theta: ArrayLike) -> Array:
        """A quantity at `theta` for each active point, constraint after constraint.

        `fn(group, rows, predictions)` gives it for the points of one group of constraints, as `evaluate` scores them.
        """

        def of_chunk(chunk: Evaluation) -> Tensor:
            parts: dict[int, Tensor] = {}
            for group in chunk.groups:
                values = fn(chunk.score(group), chunk.theta, chunk.predictions).expand(len(chunk.theta), -1)
                parts |= {number: values[:, places] for number, places in group.active.items()}
            return torch.cat([chunk.theta[:, :0], *(parts[number] for number in sorted(parts))], 1)

        def of_rows(rows: Tensor) -> Tensor:
            return torch.cat([of_chunk(chunk) for chunk in self.evaluate(rows).chunks()])

        return cast(Array, self._on_rows(of_rows, theta))

    def chi2(self, theta: ArrayLike) -> Numbers:
        """rᵀΣ⁻¹r at `theta`, over all constraints and without their weights."""
        return self._on_rows(lambda rows: -where_finite(lambda valid: -self.evaluate(valid).chi2(), rows), theta)

    def forward(self) -> Tensor:
        """The negative log posterior at the held values: a loss whose minimum is the posterior's mode."""
        held = torch.cat([p.value.reshape(-1).to(self.probes) for p in self.params] or [self.probes[0]])
        return -self.log_posterior(held)

    def log_jacobian(self, weighted: bool = True) -> float:
        """Add this to a log evidence to compare it with one from another comparison space.

        Each constraint's part is times its weight, unless `weighted` is false.
        """
        return float(sum((c.weight if weighted else 1) * c.log_slopes().sum() for c in self.constraints))

    @overload
    def predict(self, theta: Tensor, physical: bool = False) -> Sequence[Tensor]: ...

    @overload
    def predict(self, theta: ArrayLike, physical: bool = False) -> Sequence[Array]: ...

    def predict(self, theta: ArrayLike, physical: bool = False) -> Sequence[Array]:
        """For each constraint, the prediction at `theta` at all its points, in comparison space unless `physical`."""

        def evaluate(rows: Tensor) -> Tensor:
            predictions = self.density.predictions
            parts = []
            for chunk in rows.split(self.density.chunk_rows):
                ym = predictions.physical(chunk)
                parts.append(ym if physical else predictions.in_space(chunk, ym))
            return torch.cat(parts)

        whole = cast(Array, self._on_rows(evaluate, theta))
        return [whole[..., points] for points in self.density.slices]

    def covariance(self, theta: ArrayLike, constraint: int = 0) -> Numbers:
        """The dense Σ at `theta` of the active points of the `constraint` with that number, before any conditioning.

        It is in comparison space or, under a learned space, in the space that `theta` gives.
        """

        def dense(rows: Tensor) -> Tensor:
            evaluation = self.evaluate(rows)
            if (group := evaluation.group_of(constraint)) is None:
                return rows.new_zeros(len(rows), 0, 0)
            active = group.active[constraint % len(self.constraints)]
            return evaluation.score(group).whole.cov.dense()[:, active][:, :, active].expand(len(rows), -1, -1)

        return self._on_rows(dense, theta)

    def pyro_model(
        self, given: Given | None = None, y: ArrayLike | None = None, subsample_size: int | None = None
    ) -> dict[str, Tensor]:
        """A Pyro model: a sample site for each parameter, and "y" for the active points. Returns their values.

        `given` maps parameters or their names to values, which replace their priors, and `y` replaces the data.
        `subsample_size` scores that many independent parts of the data, chosen at random, and scales up.
        """
        if os.getpid() != _FIRST_PROCESS:  # Pyro has forked for its chains, and torch's threads would hang
            torch.set_num_threads(1)
        if self not in _PROGRAMS or _PROGRAMS[self].probes is not self.probes:
            _PROGRAMS[self] = Program(self.constraints, self.layout, self.prior, self.density, self.probes)
        return _PROGRAMS[self](given or {}, y, subsample_size)

    def verify(self, theta: ArrayLike) -> list[str]:
        """What is wrong, if anything, with the accuracy of the problem's numerical solvers at the rows of `theta`."""
        rows = as_tensor(theta, self.probes).reshape(-1, self.ndim)
        solvers = [module for module in self.density.modules() if isinstance(module, Stacked)]
        complaints = [complaint for solver in solvers for complaint in solver.verify(rows)]
        if self.has_inner_solver:
            with inner_solvers.watching(checks=True) as watch:
                self._log_likelihood(rows.detach())
            complaints += dict.fromkeys(watch.complaints)
        return complaints

    # The spellings that the black-box-bayes command line expects.
    NDIM = ndim
    parameter_names = names
    starting_location = sample_prior
    log_posterior_batch = log_posterior

    def _log_likelihood(self, rows: Tensor, weighted: bool = True) -> Tensor:
        return where_finite(lambda valid: self.evaluate(valid).log_likelihood(weighted), rows)

    def _log_prior(self, rows: Tensor) -> Tensor:
        return on_valid(lambda valid: where_finite(self.prior, valid), rows, self.prior.contains(rows))

    def _on_rows(self, fn: Callable[[Tensor], Tensor], theta: ArrayLike) -> Numbers:
        tensor = as_tensor(self.by_name(theta), self.probes)
        if tensor.shape[-1:] != (self.ndim,):
            raise InputError(
                f"Expected {self.ndim} values along the last axis, for {self.names}; got shape {tuple(tensor.shape)}."
            )

        def evaluate(points: Tensor) -> Tensor:
            rows = points.reshape(points.shape[:-1].numel(), self.ndim)
            result = Chunks(len(rows)).over(fn, rows)
            return result.reshape(points.shape[:-1] + result.shape[1:])

        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and isinstance(theta, Tensor)),
            default_dtype(tensor.dtype),
        ):
            return in_kind_of(batched(evaluate)(tensor), theta)

    def __repr__(self) -> str:
        lines = summary.of_unknowns(self.layout, self.priors, self.default_priors, self.derived)
        for number, constraint in enumerate(self.constraints):
            lines += summary.of_constraint(constraint, number)
        return "\n".join([*lines, *summary.of_computation(self.density, self.loop_advice)])


# Models are mostly lambdas, which plain pickling cannot send to another process, such as one of Pyro's chains.
ForkingPickler.register(Problem, lambda problem: (cloudpickle.loads, (cloudpickle.dumps(problem),)))
