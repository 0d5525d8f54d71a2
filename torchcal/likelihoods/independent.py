"""Likelihoods for counts, limits and outliers, and for any torch distribution."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from torchcal.arrays import as_numpy, as_tensor
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution import takes
from torchcal.likelihoods.base import Compared, Linked
from torchcal.likelihoods.densities import log_normal, log_normal_cdf, log_poisson, log_ways, times_log
from torchcal.likelihoods.elliptical import degrees_of_freedom, log_t
from torchcal.likelihoods.families import Family, LogitRows, PoissonRows, ProbitRows, require_rows
from torchcal.likelihoods.pointwise import Independent
from torchcal.models import Model
from torchcal.parameters import Parameter, as_parameters
from torchcal.parameters.guarding import guarded
from torchcal.transforms import identity


def _require_counts(
    likelihood: Independent, comparisons: Sequence[Compared], kept: np.ndarray, most: np.ndarray | float = np.inf
) -> None:
    y = np.concatenate([as_numpy(c.data.y) for c in comparisons])
    if any(c.space is not identity for c in comparisons):
        raise InputError(f"{likelihood} is of the counts themselves. Leave out space=.")
    if (bad := np.flatnonzero(kept & ((y < 0) | (y > most) | (y != y.round())))).size:
        limit = "" if np.isinf(most).all() else " to the number of trials"
        raise InputError(f"{likelihood} needs whole numbers from 0{limit}, but y is {y[bad[0]]:g} at point {bad[0]}.")


def _require_whole(y: Tensor, rule: str) -> None:
    """A fraction would get the errors of one trial, or of unit exposure."""
    require_rows((y - y.round()).abs() < 1e-6, y, rule)


class Poisson(Independent, Linked):
    """y are counts, and the model predicts their means."""

    NAME = "poisson"
    LINKS = ("log",)

    uses_errors = False

    def __init__(self) -> None:
        super().__init__()

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        _require_counts(self, comparisons, kept)

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return log_poisson(y, mean)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return torch.poisson(mean.nan_to_num(0).clamp(min=0)).masked_fill(~(mean >= 0), torch.nan)

    def of_rows(self, y: Tensor, weights: Tensor | None, link: str) -> Family:
        family = PoissonRows(y, torch.ones_like(y) if weights is None else weights)
        if weights is None:
            _require_whole(y, "Without the exposures as weights=, a Poisson response is a whole number")
        return family

    def at_predictor(self, eta: Tensor, link: str, weights: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Poisson(weights * eta.exp(), validate_args=False)


class Binomial(Independent, Linked):
    """y are numbers of successes, and the model predicts their probability.

    Args:
        trials: One whole number, or one for each point of the constraint.
        logits: Whether the model predicts the log odds instead. A regression has its own `link=` for that.
    """

    NAME = "binomial"
    LINKS = ("logit", "probit")

    uses_errors = False

    def __init__(self, trials: ArrayLike, logits: bool = False) -> None:
        super().__init__(trials=trials)
        if not ((n := self.tables["trials"]) >= 0).all() or (n != np.round(n)).any():
            raise InputError("Binomial needs trials that are whole numbers, 0 or more.")
        self.logits = logits

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        _require_counts(self, comparisons, kept, self.tables["trials"])

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        n = self.table("trials")
        ways = log_ways(y, n - y)
        if self.logits:
            return ways + y * logsigmoid(mean) + (n - y) * logsigmoid(-mean)
        return ways + times_log(y, mean) + times_log(n - y, 1 - mean)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        chance = mean.sigmoid() if self.logits else mean
        draws = torch.binomial(self.table("trials").expand_as(mean), chance.nan_to_num(0).clamp(0, 1))
        return draws.masked_fill(~((chance >= 0) & (chance <= 1)), torch.nan)

    def _trials(self, like: Tensor) -> Tensor:
        trials = as_tensor(self.tables["trials"], like)
        if trials.ndim and trials.shape != like.shape[-1:]:
            raise InputError(f"Binomial has {len(trials)} numbers of trials, and the data have {like.shape[-1]} rows.")
        return trials.expand_as(like)

    def of_rows(self, y: Tensor, weights: Tensor | None, link: str) -> Family:
        trials = self._trials(y)
        if (trials != 1).any():
            require_rows(
                (y >= 0) & (y <= trials), y, "A binomial response is a number of successes, from 0 to its trials"
            )
        rows = LogitRows if link == "logit" else ProbitRows
        family = rows(y / trials.clamp(min=1), trials if weights is None else trials * weights)
        if weights is None:
            _require_whole(y, "Without the numbers of trials as weights=, a binomial response is 0 or 1, or a count")
        return family

    def at_predictor(self, eta: Tensor, link: str, weights: Tensor, scale: Tensor) -> dist.TorchDistribution:
        logits = eta if link == "logit" else log_normal_cdf(eta) - log_normal_cdf(-eta)
        return dist.Binomial(self._trials(weights) * weights, logits=logits, validate_args=False)


class Censored(Independent):
    """Normal errors, where some of y are only limits. Draws are of the readings before censoring.

    Args:
        upper: For each point of the constraint, whether the reading is only known to be below y.
        lower: Likewise, above y.
    """

    def __init__(self, upper: ArrayLike = False, lower: ArrayLike = False) -> None:
        upper = as_numpy(upper)
        lower = as_numpy(lower)
        if upper.dtype != bool or lower.dtype != bool or (upper.ndim and lower.ndim and upper.shape != lower.shape):
            raise InputError("Censored takes boolean arrays with one entry for each point. The limits go in y.")
        if (upper & lower).any():
            raise InputError(f"Point {np.argmax(upper & lower)} is marked as both an upper and a lower limit.")
        super().__init__(side=1.0 * upper - lower)

    def has_density(self, size: int) -> np.ndarray:
        return np.resize(self.tables["side"] == 0, size)

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        self.tables["side"] = self.tables["side"] * np.sign(np.concatenate([as_numpy(c.slope) for c in comparisons]))

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        side = self.table("side")
        return torch.where(side == 0, log_normal(y - mean, sd), log_normal_cdf(side * (y - mean) / sd))

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return mean + sd * torch.randn_like(mean)


class PointwiseStudentT(Independent):
    """A Student t at each point, with its error as the scale. Unlike `StudentT`, it discounts outliers.

    Args:
        nu: The degrees of freedom: a number or a Parameter. By default it is inferred, as Gamma(shape 2, scale 10)
            above 1.
    """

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

    Args:
        fraction: A number, a Parameter or a Model of x. By default it is inferred, as uniform up to ½.
        scale: A number or a Parameter. By default it is inferred, as log-uniform from 2 to 1000.
        nu: If it is given, bad points follow a Student t with these degrees of freedom.
    """

    def __init__(
        self,
        fraction: float | Parameter | Model | None = None,
        scale: float | Parameter | None = None,
        nu: float | None = None,
    ) -> None:
        fraction = Parameter("outlier_fraction", bounds=(0, 0.5)) if fraction is None else fraction
        scale = Parameter("outlier_scale", stats.loguniform(2, 1000)) if scale is None else scale
        given = {"fraction": fraction, "scale": scale} | ({} if nu is None else {"nu": degrees_of_freedom(nu)})
        inferred: dict[str, list[Parameter]] = {
            name: v.params if isinstance(v, Model) else [v] for name, v in given.items() if isinstance(v, nn.Module)
        }
        fixed = {name: value for name, value in given.items() if not isinstance(value, nn.Module)}
        super().__init__([p for params in inferred.values() for p in params], **fixed)
        known = self.tables.get("fraction", np.array(0.5))
        if not ((known >= 0) & (known <= 1)).all() or not (self.tables.get("scale", np.array(1)) > 0).all():
            raise InputError("A Mixture needs a fraction from 0 to 1 and a positive scale.")
        self.counts = {name: len(params) for name, params in inferred.items()}
        self.model = fraction if isinstance(fraction, Model) else None
        self.predictors: nn.ModuleList | None = None

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        if self.model is not None:
            self.predictors = nn.ModuleList(self.model.bind(c.data.x, c.data.meta) for c in comparisons)
            self.kept = kept

    def _settings(self, like: Tensor, values: Sequence[Tensor]) -> dict[str, Tensor]:
        settings = {name: self.table(name) for name in self.tables}
        rest = list(values)
        for name, count in self.counts.items():
            own = rest[:count]
            rest = rest[count:]
            if name != "fraction" or self.model is None:
                settings[name] = own[0]
            elif self.predictors is None:
                raise InputError("A Mixture whose fraction depends on x works only inside a Problem.")
            else:
                own = [v if p.shape else v[:, 0] for v, p in zip(own, self.model.params, strict=True)]
                settings[name] = torch.cat([as_tensor(p(*own), like) for p in self.predictors], -1)[..., self.kept]
        return settings

    def _branches(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        settings = self._settings(mean, values)
        residual = y - mean
        wide = settings["scale"] * sd
        fraction = settings["fraction"]
        nu = settings.get("nu")
        bad = log_normal(residual, wide) if nu is None else log_t((residual / wide) ** 2, 2 * wide.log(), nu, 1)
        # A fraction that has rounded to 0 or 1 keeps a finite slope, and one beyond them is still NaN.
        tiny = torch.finfo(mean.dtype).tiny
        log_good, log_bad = (torch.where(share == 0, tiny, share).log() for share in (1 - fraction, fraction))
        return log_good + log_normal(residual, sd), log_bad + bad

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return torch.logaddexp(*self._branches(y, mean, sd, *values))

    def outlier_probability(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        """(rows, points): the chance that each of `y` is bad, given `mean`, `sd` and the parameters' `values`."""
        good, bad = self._branches(y, mean, sd, *values)
        return (bad - good).sigmoid()

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        s = self._settings(mean, values)
        noise = torch.randn_like(mean)
        bad = torch.distributions.StudentT(s["nu"].expand_as(mean)).sample() if "nu" in s else noise
        return mean + sd * torch.where(torch.rand_like(mean) < s["fraction"], s["scale"] * bad, noise)


class Pointwise(Independent):
    """Any torch or Pyro distribution at each point.

    Args:
        fn: `fn(ym, *values, **per_point)` returns the distribution, by broadcasting. If it has an argument `sd`, that
            is each point's error from the reported errors and the diagonal terms.
        params: The parameters whose values it takes.
        per_point: Arrays with an entry for each point of the constraint, such as exposures.
    """

    def __init__(
        self, fn: Callable[..., Distribution], params: Iterable[Parameter] = (), **per_point: ArrayLike
    ) -> None:
        super().__init__(as_parameters(params), **per_point)
        self.fn = fn
        self.uses_errors = takes(fn, "sd")

    def _distribution(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Distribution:
        errors = {"sd": sd} if self.uses_errors else {}
        return on_copies(self.fn, mean, *values, **{name: self.table(name) for name in self.tables}, **errors)

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        distribution = self._distribution(mean, sd, *values)
        valid = distribution.support.check(y).expand_as(mean)  # type: ignore[union-attr]
        for name, constraint in distribution.arg_constraints.items():
            if name in vars(distribution) and constraint.event_dim == 0:  # of logits and probs, the one given
                valid = valid & constraint.check(getattr(distribution, name))
        log_probs = guarded(distribution).log_prob(y).masked_fill(~valid, -torch.inf)
        return log_probs.masked_fill(mean.isnan(), torch.nan)  # a model that failed has not ruled this row out

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return self._distribution(mean, sd, *values).expand(mean.shape).sample()
