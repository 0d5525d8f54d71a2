"""Likelihoods for counts, limits and outliers, and for any torch distribution."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.execution import takes
from torchcal.likelihoods.elliptical import degrees_of_freedom, log_t
from torchcal.likelihoods.pointwise import Independent
from torchcal.models import Model
from torchcal.parameters import Parameter, as_parameters
from torchcal.transforms import identity


def _log_normal(residual: Tensor, sd: Tensor) -> Tensor:
    return -0.5 * (residual / sd) ** 2 - sd.log() - math.log(2 * math.pi) / 2


def _times_log(count: Tensor, rate: Tensor) -> Tensor:
    """count · log(rate), which is 0 with a finite slope if both are, and NaN for any negative rate."""
    return count * torch.where((count == 0) & (rate == 0), 1, rate).log()


def _require_counts(likelihood: Independent, comparisons: Sequence[Any], kept: np.ndarray, most: Any = np.inf) -> None:
    y = np.concatenate([as_numpy(c.data.y) for c in comparisons])
    if any(c.space is not identity for c in comparisons):
        raise InputError(f"{likelihood} is of the counts themselves. Leave out space=.")
    if (bad := np.flatnonzero(kept & ((y < 0) | (y > most) | (y != y.round())))).size:
        limit = "" if np.isinf(most).all() else " to the number of trials"
        raise InputError(f"{likelihood} needs whole numbers from 0{limit}, but y is {y[bad[0]]:g} at point {bad[0]}.")


class Poisson(Independent):
    """y are counts, and the model predicts their means."""

    uses_errors = False

    def __init__(self) -> None:
        super().__init__()

    def adapt(self, comparisons: Sequence[Any], kept: np.ndarray) -> None:
        _require_counts(self, comparisons, kept)

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return _times_log(y, mean) - mean - (y + 1).lgamma()

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return torch.poisson(mean.nan_to_num(0).clamp(min=0)).masked_fill(~(mean >= 0), torch.nan)


class Binomial(Independent):
    """y are successes out of `trials`. The model predicts the probability, or with `logits` its log odds."""

    uses_errors = False

    def __init__(self, trials: Any, logits: bool = False) -> None:
        super().__init__(trials=trials)
        if not ((n := self.tables["trials"]) >= 0).all() or (n != np.round(n)).any():
            raise InputError("Binomial needs trials that are whole numbers, 0 or more.")
        self.logits = logits

    def adapt(self, comparisons: Sequence[Any], kept: np.ndarray) -> None:
        _require_counts(self, comparisons, kept, self.tables["trials"])

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        n = self.table("trials")
        ways = (n + 1).lgamma() - (y + 1).lgamma() - (n - y + 1).lgamma()
        if self.logits:
            return ways + y * logsigmoid(mean) + (n - y) * logsigmoid(-mean)
        return ways + _times_log(y, mean) + _times_log(n - y, 1 - mean)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        chance = mean.sigmoid() if self.logits else mean
        draws = torch.binomial(self.table("trials").expand_as(mean), chance.nan_to_num(0).clamp(0, 1))
        return draws.masked_fill(~((chance >= 0) & (chance <= 1)), torch.nan)


class Censored(Independent):
    """Normal errors. Where `upper` is true the reading is only known to be below y, and where `lower`, above it.

    Draws are of the readings before censoring.
    """

    def __init__(self, upper: Any = False, lower: Any = False) -> None:
        upper, lower = as_numpy(upper), as_numpy(lower)
        if upper.dtype != bool or lower.dtype != bool or (upper.ndim and lower.ndim and upper.shape != lower.shape):
            raise InputError("Censored takes boolean arrays with one entry for each point. The limits go in y.")
        if (upper & lower).any():
            raise InputError(f"Point {np.argmax(upper & lower)} is marked as both an upper and a lower limit.")
        super().__init__(side=1.0 * upper - lower)

    def has_density(self, size: int) -> np.ndarray:
        return np.resize(self.tables["side"] == 0, size)

    def adapt(self, comparisons: Sequence[Any], kept: np.ndarray) -> None:
        self.tables["side"] = self.tables["side"] * np.sign(np.concatenate([as_numpy(c.slope) for c in comparisons]))

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        side = self.table("side")
        return torch.where(side == 0, _log_normal(y - mean, sd), _log_cdf(side * (y - mean) / sd))

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return mean + sd * torch.randn_like(mean)


def _log_cdf(z: Tensor) -> Tensor:
    """torch's log_ndtr has the right value far below zero, but its gradient there is a difference of squares."""
    low = z.clamp(max=-5)
    return torch.where(
        z < -5,
        (torch.special.erfcx(-low / math.sqrt(2)) / 2).log() - low * low / 2,
        torch.special.log_ndtr(z.clamp(min=-5)),
    )


class PointwiseStudentT(Independent):
    """A Student t at each point, with its error as the scale. Unlike `StudentT`, it discounts outliers."""

    def __init__(self, nu: Parameter | float | None = None) -> None:
        nu = degrees_of_freedom(nu)
        if isinstance(nu, Parameter):
            super().__init__([nu])
        else:
            super().__init__(nu=nu)

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return log_t(((y - mean) / sd) ** 2, 2 * sd.log(), values[0] if values else self.table("nu"), 1)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return torch.distributions.StudentT(values[0] if values else self.table("nu"), mean, sd).sample()


class Mixture(Independent):
    """Each point is good, with its normal error, or with probability `fraction` bad, with `scale` times that error.

    `fraction` is a number, a Parameter or a Model of x, and `scale` a number or a Parameter. By default the fraction is
    uniform up to ½ and the scale log-uniform from 2 to 1000. With `nu`, bad points follow a Student t.
    """

    def __init__(self, fraction: Any = None, scale: Any = None, nu: float | None = None) -> None:
        fraction = Parameter("outlier_fraction", bounds=(0, 0.5)) if fraction is None else fraction
        scale = Parameter("outlier_scale", stats.loguniform(2, 1000)) if scale is None else scale
        given = {"fraction": fraction, "scale": scale} | ({} if nu is None else {"nu": degrees_of_freedom(nu)})
        inferred: dict[str, list[Any]] = {
            name: v.params if isinstance(v, Model) else [v] for name, v in given.items() if isinstance(v, nn.Module)
        }
        super().__init__(
            [p for params in inferred.values() for p in params], **{k: v for k, v in given.items() if k not in inferred}
        )
        known = self.tables.get("fraction", np.array(0.5))
        if not ((known >= 0) & (known <= 1)).all() or not (self.tables.get("scale", np.array(1)) > 0).all():
            raise InputError("A Mixture needs a fraction from 0 to 1 and a positive scale.")
        self.counts = {name: len(params) for name, params in inferred.items()}
        self.model = fraction if isinstance(fraction, Model) else None
        self.predictors: nn.ModuleList | None = None

    def adapt(self, comparisons: Sequence[Any], kept: np.ndarray) -> None:
        if self.model is not None:
            self.predictors, self.kept = (
                nn.ModuleList(self.model.bind(c.data.x, c.data.meta) for c in comparisons),
                kept,
            )

    def _settings(self, like: Tensor, values: Sequence[Tensor]) -> dict[str, Tensor]:
        settings, rest = {name: self.table(name) for name in self.tables}, list(values)
        for name, count in self.counts.items():
            own, rest = rest[:count], rest[count:]
            if name != "fraction" or self.model is None:
                settings[name] = own[0]
            elif self.predictors is None:
                raise InputError("A Mixture whose fraction depends on x works only inside a Problem.")
            else:
                own = [v if p.shape else v[:, 0] for v, p in zip(own, self.model.params, strict=True)]
                settings[name] = torch.cat([as_tensor(p(*own), like) for p in self.predictors], -1)[..., self.kept]
        return settings

    def _branches(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        s, limits = self._settings(mean, values), torch.finfo(mean.dtype)
        residual, wide, fraction = y - mean, s["scale"] * sd, s["fraction"]
        bad = log_t((residual / wide) ** 2, 2 * wide.log(), s["nu"], 1) if "nu" in s else _log_normal(residual, wide)
        # A fraction that has rounded to 0 or 1 keeps a finite slope, and one beyond them is still NaN.
        weights = (torch.where(w == 0, limits.tiny, w).log() for w in (1 - fraction, fraction))
        return next(weights) + _log_normal(residual, sd), next(weights) + bad

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return torch.logaddexp(*self._branches(y, mean, sd, *values))

    def outlier_probability(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        """The chance that each point is a bad one, as (rows, points)."""
        good, bad = self._branches(y, mean, sd, *values)
        return (bad - good).sigmoid()

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        s, noise = self._settings(mean, values), torch.randn_like(mean)
        bad = torch.distributions.StudentT(s["nu"].expand_as(mean)).sample() if "nu" in s else noise
        return mean + sd * torch.where(torch.rand_like(mean) < s["fraction"], s["scale"] * bad, noise)


class Pointwise(Independent):
    """Any torch or Pyro distribution at each point: `fn(ym, *values, **per_point)` returns it, by broadcasting.

    If `fn` has an argument `sd`, it gets each point's error from the reported errors and the diagonal terms.
    """

    def __init__(self, fn: Callable[..., Distribution], params: Iterable[Parameter] = (), **per_point: Any) -> None:
        super().__init__(as_parameters(params), **per_point)
        self.fn, self.uses_errors = fn, takes(fn, "sd")

    def _distribution(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Distribution:
        errors = {"sd": sd} if self.uses_errors else {}
        return self.fn(mean, *values, **{name: self.table(name) for name in self.tables}, **errors)

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        distribution = self._distribution(mean, sd, *values)
        valid = distribution.support.check(y).expand_as(mean)  # type: ignore[union-attr]
        for name, constraint in distribution.arg_constraints.items():
            if name in vars(distribution) and constraint.event_dim == 0:  # of logits and probs, the one given
                valid = valid & constraint.check(getattr(distribution, name))
        return distribution.log_prob(y).masked_fill(~valid, -torch.inf)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return self._distribution(mean, sd, *values).expand(mean.shape).sample()
