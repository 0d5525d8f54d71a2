"""Priors that are evaluated as a whole: multivariate ones, and any others that do not stack."""

import copy
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special, stats
from torch import Tensor, distributions, nn

from torchcal.arrays import as_numpy, as_tensor, call_on_data
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.modes import default_dtype, unvalidated
from torchcal.parameters.bijection import DRAWS_FOR_EXTENT, HIGH, LOW, Extent
from torchcal.parameters.families import Marginals, as_family, as_typed, is_frozen
from torchcal.parameters.guarding import guarded
from torchcal.parameters.supports import CIRCULAR, converted, edges, innermost, is_interval, plain_support
from torchcal.rows import loop_advice, over_rows, overwrites_its_past, require_whole_gradient
from torchcal.seeds import seeded

_LEAST_MASS = 1e-3  # within the bounds, since draws outside them are thrown away
_TURN = 2 * np.pi


@runtime_checkable
class HasDensity(Protocol):
    """A user's joint prior."""

    def logpdf(self, values: Tensor) -> Tensor: ...


@runtime_checkable
class HasQuantiles(Protocol):
    """A user's joint prior that can also be drawn from."""

    def prior_transform(self, u: Tensor) -> ArrayLike: ...


class Joint(nn.Module):
    """A prior on several columns, truncated to their bounds.

    Subclasses give `log_density`, and `unbounded_quantile` or `unbounded_draw` if they can.
    """

    can_draw = has_quantile = True
    draws_for_mass = 2**18

    def __init__(self, lower: np.ndarray, upper: np.ndarray, owner: str) -> None:
        super().__init__()
        self.lower = lower.ravel()
        self.upper = upper.ravel()
        self.owner = owner
        self.mass = 1.0

    def truncate(self) -> None:
        if self.can_draw:
            self.mass = self.mass_within_bounds()
        if self.mass < _LEAST_MASS:
            raise InputError(f"The prior of {self.owner} has almost no mass between the bounds. Widen them.")
        self.has_quantile = self.has_quantile and self.mass > 1 - 1e-6

    def mass_within_bounds(self) -> float:
        return float(self.inside(self.unbounded_draw(self.draws_for_mass, np.random.default_rng(0))).mean())

    def inside(self, values: np.ndarray) -> np.ndarray:
        return np.all((values >= self.lower) & (values <= self.upper), axis=1)

    def log_density(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def unbounded_quantile(self, u: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def unbounded_draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.unbounded_quantile(rng.random((n, len(self.lower))))

    def forward(self, values: Tensor) -> Tensor:
        return self.log_density(values) - np.log(self.mass)

    def quantile(self, u: np.ndarray) -> np.ndarray:
        if not self.has_quantile:
            cause = "is cut by their bounds" if self.mass < 1 else "has no inverse distribution function"
            raise InputError(
                f"There is no map from the unit cube to {self.owner}: the prior {cause}. "
                "Give a prior with a prior_transform(u) that stays within the bounds, or use tc.sample."
            )
        return np.clip(self.unbounded_quantile(u), self.lower, self.upper)

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        if not self.can_draw:
            raise InputError(f"The prior of {self.owner} cannot be drawn from. Give it a prior_transform(u) method.")
        kept = np.empty((0, len(self.lower)))
        while len(kept) < n:
            drawn = self.unbounded_draw(int(np.ceil(n / self.mass)), rng)
            kept = np.concatenate([kept, drawn[self.inside(drawn)]])
        return kept[:n]

    def extent(self) -> Extent:
        extent = Extent.from_bounds(self.lower, self.upper)
        if not self.can_draw:
            return extent
        draws = self.draw(DRAWS_FOR_EXTENT, np.random.default_rng(0))
        low, median, high = np.quantile(draws, [LOW, 0.5, HIGH], axis=0)
        return extent._replace(low=low, median=median, high=high)


class TorchPrior(Joint):
    """Any continuous torch or Pyro distribution with box support."""

    def __init__(self, prior: distributions.Distribution, lower: np.ndarray, upper: np.ndarray, owner: str) -> None:
        super().__init__(lower, upper, owner)
        self.distribution = as_like(prior, torch.zeros((), dtype=torch.float64))
        if not prior.batch_shape and not prior.event_shape:
            self.distribution = self.distribution.expand(lower.shape)
        self.shape = self.distribution.batch_shape + self.distribution.event_shape
        if self.shape.numel() != lower.size:
            raise InputError(f"The prior of {owner} has {self.shape.numel()} dimensions for {lower.size} values.")
        start, end = (np.broadcast_to(edge, self.shape).ravel() for edge in self._support())
        is_cut = (self.lower > start).any() or (self.upper < end).any()
        self.lower = np.maximum(self.lower, start)
        self.upper = np.minimum(self.upper, end)
        try:
            self.unbounded_quantile(np.full((1, lower.size), 0.5))
        except NotImplementedError:
            self.has_quantile = False
        self.moved: dict[tuple[torch.device, torch.dtype], distributions.Distribution] = {}
        if is_cut:
            self.truncate()

    def _support(self) -> tuple[np.ndarray, np.ndarray]:
        try:
            support = plain_support(self.distribution)
        except NotImplementedError:
            raise InputError(
                f"The prior of {self.owner} declares no support. Give its class a `support` constraint."
            ) from None
        if not is_interval(support):
            remedy = "Unknowns are continuous." if support.is_discrete else "Give it to one Parameter of that shape."
            raise InputError(f"The prior of {self.owner} has the support {support}, which is no interval. {remedy}")
        lower, upper = edges(support)
        return as_numpy(lower).astype(float), as_numpy(upper).astype(float)

    def log_density(self, values: Tensor) -> Tensor:
        if (key := (values.device, values.dtype)) not in self.moved:
            self.moved[key] = guarded(as_like(self.distribution, values))
        return self.moved[key].log_prob(values.reshape(-1, *self.shape)).reshape(len(values), -1).sum(-1)

    def unbounded_quantile(self, u: np.ndarray) -> np.ndarray:
        return as_numpy(self.distribution.icdf(as_tensor(u).reshape(-1, *self.shape))).reshape(u.shape)

    def unbounded_draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        with seeded(rng), default_dtype(torch.float64):
            return as_numpy(self.distribution.sample((n,))).reshape(n, -1)


class CircularPrior(TorchPrior):
    """A density that repeats along the line, on one turn: that about its mode, unless the bounds choose another."""

    def _support(self) -> tuple[np.ndarray, np.ndarray]:
        start = np.broadcast_to(super()._support()[0], self.shape).ravel()
        if (np.isfinite(self.upper - self.lower) & (self.upper - self.lower > _TURN * (1 + 1e-6))).any():
            raise InputError(f"The prior of {self.owner} is circular, but its bounds span more than 2π radians.")
        start = np.where(np.isfinite(self.upper), self.upper - _TURN, start)
        self.start = np.where(np.isfinite(self.lower), self.lower, start)
        return self.start.reshape(self.shape), (self.start + _TURN).reshape(self.shape)

    def unbounded_draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.start + (super().unbounded_draw(n, rng) - self.start) % _TURN


class NormalPrior(TorchPrior):
    """The multivariate normal, whose map from the unit cube is a Cholesky factor."""

    distribution: distributions.MultivariateNormal

    def unbounded_quantile(self, u: np.ndarray) -> np.ndarray:
        return as_numpy(self.distribution.loc) + special.ndtri(u) @ as_numpy(self.distribution.scale_tril).T

    def mass_within_bounds(self) -> float:
        factor = as_numpy(self.distribution.scale_tril)
        sd = np.linalg.norm(factor, axis=1)
        lower, upper = (np.stack([self.lower, self.upper]) - as_numpy(self.distribution.loc)) / sd
        normal = stats.multivariate_normal(cov=factor @ factor.T / np.outer(sd, sd), seed=0)
        return float(normal.cdf(upper, lower_limit=lower))


class CustomPrior(Joint):
    """An object with `logpdf(v)`, in torch for one point, and optionally `prior_transform(u)`."""

    draws_for_mass = 2**12

    def __init__(self, prior: HasDensity, lower: np.ndarray, upper: np.ndarray, owner: str) -> None:
        super().__init__(lower, upper, owner)
        self.prior = prior
        self.can_draw = self.has_quantile = isinstance(prior, HasQuantiles)

        if np.isfinite([lower, upper]).any():
            self.truncate()
        self.is_looped = False
        self.advice: list[str] = []
        with default_dtype(torch.float64):
            self._find_rung()

    def _find_rung(self) -> None:
        """If a loop fails too, it stays under vmap, and the problem reports that error."""
        extent = self.extent()
        shares = np.random.default_rng(0).random((3, len(self.lower)))
        points = as_tensor(extent.low + shares * (extent.high - extent.low))
        label = f"the joint prior of {self.owner}"
        try:
            self.log_density(points)
            if overwrites_its_past(self.log_density, points):
                raise ValueError("it writes over values that its gradient needs")
        except Exception as error:
            self.is_looped = True
            names = [f"v[{i}]" for i in range(len(self.lower))]
            try:
                require_whole_gradient(self.log_density, points, as_tensor(extent.high - extent.low), names, label)
                self.advice = [loop_advice(label, error)]
            except InputError:
                raise
            except Exception:
                self.is_looped = False

    def log_density(self, values: Tensor) -> Tensor:
        logpdf = partial(on_copies, self.prior.logpdf)
        with unvalidated():
            return over_rows(lambda row: as_tensor(logpdf(row), row).reshape(()), [values], (), self.is_looped)

    def unbounded_quantile(self, u: np.ndarray) -> np.ndarray:
        transform = cast(HasQuantiles, self.prior).prior_transform

        def of_row(row: Tensor) -> np.ndarray:
            return as_numpy(call_on_data(transform, lambda convert: convert(row)))

        return np.array([of_row(row) for row in as_tensor(u)], dtype=float).reshape(u.shape)


class LogOf(NamedTuple):
    """The prior on log θ that `prior` on θ implies."""

    prior: distributions.Distribution | HasDensity

    @classmethod
    def element(cls, prior: distributions.Distribution, i: int, shape: tuple[int, ...]) -> "LogOf":
        """From the i-th element of independent priors on an array."""
        family = as_family(prior, "a kernel's hyperparameter")
        if family is None:
            return cls(copy.deepcopy(prior).double() if isinstance(prior, nn.Module) else prior)  # type: ignore[attr-defined]
        return cls(getattr(stats, family.name)(*(np.broadcast_to(a, shape).flat[i] for a in family.arguments)))


# A torch or Pyro distribution, a frozen SciPy one, or a user's own.
PriorLike: TypeAlias = distributions.Distribution | HasDensity | LogOf


class LogPrior(Joint):
    def __init__(self, prior: LogOf, lower: np.ndarray, upper: np.ndarray, owner: str) -> None:
        inner = prior_block(prior.prior, np.exp(lower), np.exp(upper), owner)
        with np.errstate(divide="ignore"):
            super().__init__(np.log(inner.lower), np.log(inner.upper), owner)
        self.inner = inner
        self.has_quantile = inner.has_quantile

    def log_density(self, values: Tensor) -> Tensor:
        return self.inner(values.exp()) + values.sum(-1)

    def unbounded_quantile(self, u: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(self.inner.quantile(u), np.finfo(float).tiny))

    def unbounded_draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.log(self.inner.draw(n, rng))


def prior_block(prior: PriorLike, lower: np.ndarray, upper: np.ndarray, owner: str) -> Marginals | Joint:
    """The module that evaluates `prior` on values shaped like the bounds."""
    if isinstance(prior, LogOf):
        return LogPrior(prior, lower, upper, owner)
    if is_frozen(prior) and prior.dist.name == "vonmises":
        given = {"loc": 0.0} | dict(zip(("kappa", "loc", "scale"), prior.args, strict=False)) | prior.kwds
        if np.all(given.get("scale", 1) == 1):
            prior = distributions.VonMises(as_tensor(given["loc"]), as_tensor(given["kappa"]))
    if isinstance(prior, distributions.Distribution) and isinstance(innermost(prior), CIRCULAR):
        return CircularPrior(prior, lower, upper, owner)
    if family := as_family(prior, owner):
        return Marginals(family, lower, upper, owner)
    if isinstance(prior, type(stats.multivariate_normal())):
        prior = distributions.MultivariateNormal(as_tensor(prior.mean), as_tensor(prior.cov))
    if isinstance(prior, distributions.MultivariateNormal) and not prior.batch_shape:
        return NormalPrior(prior, lower, upper, owner)
    if isinstance(prior, distributions.Distribution):
        return TorchPrior(prior, lower, upper, owner)
    if isinstance(prior, HasDensity) and not type(prior).__module__.startswith("scipy."):
        return CustomPrior(prior, lower, upper, owner)
    raise InputError(
        f"The prior of {owner} is {prior!r}. Give a torch or Pyro distribution, a frozen SciPy one such as "
        "stats.norm(0, 1) or stats.multivariate_normal(mean, cov), or an object with a logpdf written in torch. "
        "A function of other parameters needs them in given=."
    )


def as_like(distribution: distributions.Distribution, like: Tensor) -> distributions.Distribution:
    """A copy with the dtype and device of `like`, and with the numbers that were typed."""
    return converted(
        distribution, lambda t: as_tensor(as_typed(t), like) if t.is_floating_point() else t.to(like.device)
    )
