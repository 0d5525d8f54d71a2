"""The prior of one parameter that depends on other parameters, or whose support is no box, such as a simplex."""

import warnings
from collections.abc import Callable, Sequence
from math import prod

import numpy as np
import torch
from torch import Size, Tensor, nn
from torch.distributions import Distribution, constraints

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.copies import on_copies
from torchcal.errors import InputError, brief
from torchcal.modes import default_dtype, unvalidated
from torchcal.parameters.bijection import DRAWS_FOR_EXTENT, HIGH, LOW, Extent
from torchcal.parameters.centring import Centring
from torchcal.parameters.guarding import guarded
from torchcal.parameters.joint import as_like
from torchcal.parameters.placement import Placement
from torchcal.parameters.shortcuts import compact, normal_total
from torchcal.parameters.supports import converted, edges, innermost, is_interval, onto, plain_support, tensors_in
from torchcal.rows import loop_advice, over_rows, randomly
from torchcal.seeds import seeded

_ROWS_AT_ONCE = 4096


def is_structured(prior: object) -> bool:
    """Whether it is a continuous distribution on something else than a box."""
    try:
        support = plain_support(prior) if isinstance(prior, Distribution) else constraints.real
    except NotImplementedError:
        return False
    return not is_interval(support) and not support.is_discrete


class Structured(nn.Module):
    """Its methods take rows of the parameter's own columns, and rows of the columns of those that it is `given`.

    Args:
        prior: A distribution, or a function from the given values to one.
        typical: A value of each given parameter.
    """

    can_draw = True

    def __init__(
        self,
        prior: Distribution | Callable[..., Distribution],
        typical: Sequence[Tensor],
        bounds: tuple[np.ndarray, np.ndarray],
        owner: str,
    ) -> None:
        super().__init__()
        self.owner = owner
        self.shape = Size(bounds[0].shape)
        self.shapes = [value.shape for value in typical]
        self.typical = torch.cat([torch.zeros(0, dtype=torch.float64), *(value.flatten() for value in typical)])[None]
        self.priors = [as_like(prior, self.typical) if isinstance(prior, Distribution) else prior]  # as no submodule
        self.bounds = bounds if np.isfinite(bounds).any() else None
        with torch.enable_grad():
            try:
                distribution = self._distribution(self.typical[0].clone().requires_grad_())
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"The prior of {owner} failed with {brief(error)}. Write it in torch, as a function of the "
                    "values of given=, in that order."
                ) from error
            self.placement = Placement(distribution, 0, f"The parameter {owner}")
        uncut = distribution.base if isinstance(distribution, _Truncated) else distribution
        self.family = type(innermost(uncut)).__name__
        support = plain_support(distribution)
        self.is_interval = is_interval(support)
        self.has_moving_edges = any(tensor.requires_grad for tensor in tensors_in(support))
        self.support = constraints.real if self.is_interval else support  # an interval is checked by its bounds
        self.lower = np.maximum(self.placement.lower, bounds[0].ravel())
        self.upper = np.minimum(self.placement.upper, bounds[1].ravel())
        self.is_looped = False
        self.advice: list[str] = []
        self._probe()
        if self(self.middle[:1], self.typical).isnan().any():
            raise InputError(
                f"The prior of {owner} is not valid where those that it is given have their medians, "
                f"{self.typical[0, :8].tolist()}. Is a scale zero or negative there?"
            )

    def _probe(self) -> None:
        given = self.typical.expand(2, -1)
        z = given.new_zeros(2, self.placement.size)
        try:
            self.middle = self.place(z, given, Centring.none(z.shape[1], z))[0]
            self.frames(self.middle, given)
            self(self.middle, given)
        except Exception as error:
            self.is_looped = True
            self.advice = [loop_advice(f"the prior of {self.owner}", error)]
            self.middle = self.place(z, given, Centring.none(z.shape[1], z))[0]

    def _distribution(self, given: Tensor) -> Distribution:
        """At one point, with the parameter's shape."""
        (prior,) = self.priors
        parts = given.split([prod(shape) for shape in self.shapes]) if self.shapes else ()
        values = [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
        with default_dtype(given.dtype), unvalidated():
            found = prior if isinstance(prior, Distribution) else on_copies(prior, *values)
            if not isinstance(found, Distribution):
                raise InputError(
                    f"The prior of {self.owner} must return a torch or Pyro distribution, such as "
                    f"torch.distributions.Normal(mu, tau), not {type(found).__name__}."
                )
            found = converted(found, lambda t: t.to(given) if t.is_floating_point() else t.to(given.device))
            if (own := found.batch_shape + found.event_shape) != self.shape:
                fits = len(own) <= len(self.shape) and all(
                    size in (1, wanted) for size, wanted in zip(own[::-1], self.shape[::-1], strict=False)
                )
                if not fits:
                    raise InputError(f"The prior of {self.owner} has the shape {tuple(own)}; set shape= to match.")
                found = found.expand(self.shape[: len(self.shape) - len(found.event_shape)])
            return found if self.bounds is None else _Truncated(found, *self.bounds, given, self.owner)

    def _mapped(self, fn: Callable[[Distribution, Tensor], Tensor], own: Tensor, given: Tensor, *shape: int) -> Tensor:
        def of_row(own: Tensor, given: Tensor) -> Tensor:
            with default_dtype(own.dtype), unvalidated():
                return fn(self._distribution(given), own)

        return over_rows(of_row, [own, given], shape, self.is_looped)

    def forward(self, values: Tensor, given: Tensor) -> Tensor:
        def log_prob(distribution: Distribution, value: Tensor) -> Tensor:
            value = value.reshape(self.shape)
            if (density := normal_total(distribution, value)) is None:
                density = guarded(compact(distribution)).log_prob(value).sum()
            if not self.has_moving_edges:
                return density
            lower, upper = edges(plain_support(distribution))
            return density.masked_fill(((value < lower) | (value > upper)).any(), -torch.inf)

        return self._mapped(log_prob, values, given)

    def contains(self, values: Tensor) -> Tensor:
        """Whether rows that lie within the bounds are also on the support."""
        return self.support.check(values.detach().nan_to_num().reshape(-1, *self.shape)).reshape(len(values), -1).all(1)

    def place(self, z: Tensor, given: Tensor, centring: Centring) -> tuple[Tensor, Tensor]:
        """The values, and the log Jacobian."""

        def joined(distribution: Distribution, z: Tensor) -> Tensor:
            value, log_jacobian = self.placement.place(distribution, z, centring)
            return torch.cat([value.flatten(), log_jacobian[None]])

        both = self._mapped(joined, z, given, self.shape.numel() + 1)
        return both[:, :-1], both[:, -1]

    def frames(self, values: Tensor, given: Tensor) -> Tensor:
        """(rows, 3, its columns of z)"""
        placement = self.placement
        return self._mapped(lambda d, v: placement.frames(d, v.reshape(self.shape)), values, given, 3, placement.size)

    def quantile(self, u: np.ndarray, given: np.ndarray) -> np.ndarray:
        try:
            values = self._mapped(lambda d, u: d.icdf(u.reshape(self.shape)).flatten(), as_tensor(u), as_tensor(given))
        except NotImplementedError:
            raise InputError(
                f"There is no map from the unit cube to {self.owner}: its prior has no inverse distribution function. "
                "Use tc.sample."
            ) from None
        return np.clip(as_numpy(values), self.lower, self.upper)

    def draw(self, given: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One for each row."""
        rows = as_tensor(given)
        with seeded(rng), default_dtype(torch.float64), unvalidated(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Singular sample")  # torch's Wishart says so of every regular one
            if self.shapes:
                drawn = randomly(lambda row: self._distribution(row).sample(), [rows], _ROWS_AT_ONCE, self.is_looped)
            else:
                drawn = self._distribution(self.typical[0]).sample((len(rows),))
        return np.clip(as_numpy(drawn).reshape(len(rows), -1), self.lower, self.upper)

    def extent(self) -> Extent:
        """At the typical values of the given parameters."""
        draws = self.draw(as_numpy(self.typical).repeat(DRAWS_FOR_EXTENT, 0), np.random.default_rng(0))
        low, high = np.quantile(draws, [LOW, HIGH], axis=0)
        middle = np.clip(as_numpy(self.middle[0]), self.lower, self.upper)
        return Extent(self.lower, self.upper, np.full(len(low), np.nan), low, middle, high)


class OntoSupport(nn.Module):
    """In the place of a `Bijection`, for the held value of a parameter whose support is no box."""

    lower: Tensor
    upper: Tensor

    def __init__(self, block: Structured) -> None:
        super().__init__()
        self.support = block.support
        self.shape = block.shape
        self.free_shape = block.placement.free_shape
        hold(self, lower=block.lower, upper=block.upper)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        transform = onto(self.support)
        value = transform(free := z.reshape(self.free_shape))
        return value.flatten().clamp(self.lower, self.upper), transform.log_abs_det_jacobian(free, value).sum()

    def inverse(self, theta: Tensor) -> Tensor:
        """NaN off the support."""
        value = theta.reshape(self.shape)
        return onto(self.support).inv(value).flatten().masked_fill(~self.support.check(value).all(), torch.nan)


class _Truncated(Distribution):
    """Its normalisation depends on the given parameters, so it needs the distribution function."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, base: Distribution, lower: np.ndarray, upper: np.ndarray, like: Tensor, owner: str) -> None:
        super().__init__(base.batch_shape, validate_args=False)
        self.base = base
        support = plain_support(base)
        is_even = all(np.isfinite(edge).all() or np.isinf(edge).all() for edge in (lower, upper))
        if base.event_shape or not is_interval(support) or not is_even:
            raise InputError(f"The prior of {owner} cannot be cut by these bounds. Leave them out.")
        start, end = edges(support)
        self.lower = as_tensor(lower, like).clamp(min=start) if np.isfinite(lower).all() else start  # type: ignore[arg-type]
        self.upper = as_tensor(upper, like).clamp(max=end) if np.isfinite(upper).all() else end  # type: ignore[arg-type]
        try:
            self.below = base.cdf(self.lower) if np.isfinite(lower).all() else like.new_zeros(())  # type: ignore[arg-type]
            self.mass = (base.cdf(self.upper) if np.isfinite(upper).all() else 1) - self.below  # type: ignore[arg-type]
            base.icdf(self.below + self.mass / 2)
        except NotImplementedError:
            raise InputError(
                f"The prior of {owner}, {type(base).__name__}, has no quantiles in torch, so with given= it cannot "
                "be cut by bounds. Leave them out, or use a family that lives within them."
            ) from None

    @property
    def support(self) -> constraints.Constraint:
        has_lower, has_upper = (isinstance(edge, Tensor) or np.isfinite(edge) for edge in (self.lower, self.upper))
        if has_lower and has_upper:
            return constraints.interval(self.lower, self.upper)
        return constraints.greater_than(self.lower) if has_lower else constraints.less_than(self.upper)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(value) - self.mass.log()

    def icdf(self, value: Tensor) -> Tensor:
        return self.base.icdf(self.below + value * self.mass)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(torch.rand(Size(sample_shape) + self.batch_shape).to(self.mass))
