"""Univariate priors as SciPy families, whichever library they were written in, so that they stack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor, distributions, nn, xlogy

from torchcal.arrays import as_numpy, hold
from torchcal.errors import InputError
from torchcal.parameters.bijection import HIGH, LOW, Extent

# Log densities up to a constant, in z = (θ − loc) / scale and SciPy's shape parameters.
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "beta": lambda z, a, b: xlogy(a - 1, z) + xlogy(b - 1, 1 - z),
    "cauchy": lambda z: -(z * z).log1p(),
    "chi2": lambda z, df: xlogy(df / 2 - 1, z) - z / 2,
    "expon": lambda z: -z,
    "gamma": lambda z, a: xlogy(a - 1, z) - z,
    "gumbel_r": lambda z: -z - (-z).exp(),
    "halfcauchy": lambda z: -(z * z).log1p(),
    "halfnorm": lambda z: -0.5 * z * z,
    "invgamma": lambda z, a: -(a + 1) * z.log() - 1 / z,
    "laplace": lambda z: -z.abs(),
    "logistic": lambda z: -2 * torch.logaddexp(z / 2, -z / 2),
    "lognorm": lambda z, s: -z.log() - 0.5 * (z.log() / s) ** 2,
    "loguniform": lambda z, a, b: -z.log(),
    "norm": lambda z: -0.5 * z * z,
    "pareto": lambda z, b: -(b + 1) * z.log(),
    "rayleigh": lambda z: z.log() - 0.5 * z * z,
    "reciprocal": lambda z, a, b: -z.log(),
    "skewnorm": lambda z, a: torch.special.log_ndtr(a * z) - 0.5 * z * z,
    "t": lambda z, df: -(df + 1) / 2 * (z * z / df).log1p(),
    "truncnorm": lambda z, a, b: -0.5 * z * z,
    "uniform": lambda z: 0 * z,
    "weibull_min": lambda z, c: xlogy(c - 1, z) - z**c,
}
_SPAN_DECADES = {
    "chi2",
    "gamma",
    "halfcauchy",
    "invgamma",
    "lognorm",
    "loguniform",
    "pareto",
    "reciprocal",
    "weibull_min",
}

# For each torch class: the SciPy family, and its shapes, loc and scale from the named attributes.
_FROM_TORCH: dict[type, tuple[str, str, Callable[..., tuple[np.ndarray | float, ...]]]] = {
    distributions.Beta: ("beta", "concentration1 concentration0", lambda a, b: (a, b, 0, 1)),
    distributions.Cauchy: ("cauchy", "loc scale", lambda *both: both),
    distributions.Chi2: ("chi2", "df", lambda df: (df, 0, 1)),
    distributions.Exponential: ("expon", "rate", lambda rate: (0, 1 / rate)),
    distributions.Gamma: ("gamma", "concentration rate", lambda a, rate: (a, 0, 1 / rate)),
    distributions.Gumbel: ("gumbel_r", "loc scale", lambda *both: both),
    distributions.HalfCauchy: ("halfcauchy", "scale", lambda scale: (0, scale)),
    distributions.HalfNormal: ("halfnorm", "scale", lambda scale: (0, scale)),
    distributions.InverseGamma: ("invgamma", "concentration rate", lambda a, rate: (a, 0, rate)),
    distributions.Laplace: ("laplace", "loc scale", lambda *both: both),
    distributions.LogNormal: ("lognorm", "loc scale", lambda loc, s: (s, 0, np.exp(loc))),
    distributions.Normal: ("norm", "loc scale", lambda *both: both),
    distributions.Pareto: ("pareto", "alpha scale", lambda b, scale: (b, 0, scale)),
    distributions.StudentT: ("t", "df loc scale", lambda *all_three: all_three),
    distributions.Uniform: ("uniform", "low high", lambda low, high: (low, high - low)),
    distributions.Weibull: ("weibull_min", "concentration scale", lambda c, scale: (c, 0, scale)),
}


@dataclass(frozen=True)
class Family:
    """A SciPy distribution by name, with its shapes, loc and scale."""

    name: str
    arguments: tuple[np.ndarray | float, ...]

    def __str__(self) -> str:
        """As one would write it for SciPy, but for a uniform, whose second argument would pass for its upper end."""
        *shapes, loc, scale = self.arguments
        if self.name == "uniform":
            return f"uniform from {_shown(loc)} to {_shown(loc + scale)}"
        if self.name == "norm":
            return f"norm({_shown(loc)}, {_shown(scale)})"
        shown = list(map(_shown, shapes))
        if np.any(loc != 0):
            shown.append(f"loc={_shown(loc)}")
        if np.any(scale != 1) or not shapes:
            shown.append(f"scale={_shown(scale)}")
        return f"{self.name}({', '.join(shown)})"


def _shown(argument: np.ndarray | float) -> str:
    return f"{argument:.6g}" if np.ndim(argument) == 0 else "..."


def as_typed(value: ArrayLike) -> np.ndarray:
    """Float64 values. torch rounds Python floats to float32; the shortest decimal restores what was typed."""
    array = as_numpy(value)
    return array.astype(str).astype(np.float64) if array.dtype == np.float32 else array.astype(np.float64)


class _Frozen(Protocol):
    """A SciPy distribution together with its arguments, such as `stats.norm(0, 1)`."""

    dist: stats.rv_continuous | stats.rv_discrete
    args: tuple[ArrayLike, ...]
    kwds: dict[str, ArrayLike]


def is_frozen(prior: object) -> TypeGuard[_Frozen]:
    return isinstance(getattr(prior, "dist", None), stats.rv_continuous | stats.rv_discrete)


def as_family(prior: object, owner: str) -> Family | None:
    """None for a prior that is not one of the stackable univariate families."""
    if is_frozen(prior):
        if prior.dist.name not in _KERNELS:
            raise InputError(
                f"The prior of {owner}, scipy.stats.{prior.dist.name}, has no differentiable form here. "
                f"Use a continuous torch or Pyro distribution, or one of: {', '.join(_KERNELS)}."
            )
        names = [*(prior.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
        given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, prior.args, strict=False)) | prior.kwds
        return Family(prior.dist.name, tuple(np.asarray(given[name], dtype=float) for name in names))
    if isinstance(prior, distributions.Independent):
        return as_family(prior.base_dist, owner)
    for base in type(prior).__mro__:
        # Pyro's and gpytorch's wrappers keep the torch class's name; other subclasses may have changed the density.
        if base in _FROM_TORCH and base.__name__ == type(prior).__name__.removesuffix("Prior"):
            name, attributes, convert = _FROM_TORCH[base]
            return Family(name, convert(*(as_typed(getattr(prior, a)) for a in attributes.split())))
    return None


class Marginals(nn.Module):
    """Independent priors of one family on any number of columns, each truncated to its bounds."""

    arguments: Tensor
    constant: Tensor
    can_draw = has_quantile = True

    def __init__(self, family: Family, lower: np.ndarray, upper: np.ndarray, owner: str) -> None:
        super().__init__()
        self.name = family.name
        scipy = getattr(stats, family.name)
        try:
            self.table = np.stack([np.broadcast_to(a, lower.shape).ravel() for a in family.arguments]).astype(float)
        except ValueError:
            shapes = [np.shape(a) for a in family.arguments]
            raise InputError(f"The prior of {owner} has arguments of shapes {shapes}; set shape= to match.") from None
        start, end = scipy.support(*self.table)
        if np.isnan(start).any() or not np.isfinite(self.table[-2:]).all():
            raise InputError(f"The prior of {owner}, {family}, has invalid arguments: is its scale positive?")
        self.lower = np.maximum(start, lower.ravel())
        self.upper = np.minimum(end, upper.ravel())
        ends = np.stack([self.lower, self.upper])
        cdf = scipy.cdf(ends, *self.table)
        sf = scipy.sf(ends, *self.table)
        self.below = cdf[0]
        self.above = sf[1]
        self.mass = np.where(self.below < 0.5, cdf[1] - cdf[0], sf[0] - sf[1])
        if not (self.mass > 0).all():
            raise InputError(f"The prior of {owner}, {family}, has no mass between its bounds. Widen them.")
        hold(self, arguments=self.table, constant=0.0)
        median = self.quantile(np.full(len(self.mass), 0.5))
        self.constant += (scipy.logpdf(median, *self.table) - np.log(self.mass)).sum() - self(torch.tensor(median))

    @classmethod
    def stack(cls, members: list["Marginals"]) -> "Marginals":
        table = np.concatenate([m.table for m in members], -1)
        lower = np.concatenate([m.lower for m in members])
        upper = np.concatenate([m.upper for m in members])
        return cls(Family(members[0].name, tuple(table)), lower, upper, "the stacked parameters")

    def forward(self, values: Tensor) -> Tensor:
        *shapes, loc, scale = self.arguments
        return _KERNELS[self.name]((values - loc) / scale, *shapes).sum(-1) + self.constant

    def quantile(self, u: np.ndarray) -> np.ndarray:
        # Each half counts from its own end, which keeps the precision of a far tail.
        scipy = getattr(stats, self.name)
        below = self.below + u * self.mass
        above = self.above + (1 - u) * self.mass
        values = np.where(below < above, scipy.ppf(below, *self.table), scipy.isf(above, *self.table))
        return np.clip(values, self.lower, self.upper)

    def draw(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return self.quantile(rng.random((n, len(self.mass))))

    def extent(self) -> Extent:
        origin = self.table[-2] if self.name in _SPAN_DECADES else np.full(len(self.mass), np.nan)
        return Extent(self.lower, self.upper, origin, *self.quantile(np.array([[LOW], [0.5], [HIGH]])))
