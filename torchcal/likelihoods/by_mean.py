"""The regressions' usual families, as likelihoods of a problem whose model predicts the mean."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.likelihoods import distributions
from torchcal.likelihoods.base import Compared
from torchcal.likelihoods.pointwise import Independent
from torchcal.parameters import Parameter
from torchcal.transforms import identity

Setting = Parameter | float | None


class OfMean(Independent):
    """The prediction is the first argument of a distribution. Each of the others is a Parameter or a number."""

    NAME: ClassVar[str]
    DISTRIBUTION: ClassVar[type[distributions.ByParameters]]

    uses_errors = False

    def __init__(self, **settings: Parameter | float) -> None:
        self.inferred = [name for name, value in settings.items() if isinstance(value, Parameter)]
        numbers = {name: value for name, value in settings.items() if not isinstance(value, Parameter)}
        for name, value in numbers.items():
            if not (np.isfinite(value).all() and self.DISTRIBUTION.arg_constraints[name].check(as_tensor(value)).all()):
                raise InputError(f"{type(self).__name__} cannot have {name}={value}.")
        super().__init__([value for value in settings.values() if isinstance(value, Parameter)], **numbers)

    def fixed(self) -> dict[str, float | str]:
        """The settings that a regression holds. It estimates the others, and takes no priors."""
        return {name: float(value) for name, value in self.tables.items()}

    def _is_possible(self, y: Tensor) -> Tensor:
        return self.DISTRIBUTION.support.check(y)

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        if any(c.space is not identity for c in comparisons):
            raise InputError(f"{self} is of the values themselves. Leave out space=.")
        y = np.concatenate([as_numpy(c.data.y) for c in comparisons])
        if (bad := np.flatnonzero(kept & ~as_numpy(self._is_possible(as_tensor(y))))).size:
            raise InputError(f"{self} cannot give y = {y[bad[0]]:g}, which is at point {bad[0]}.")

    def _at(self, mean: Tensor, values: Sequence[Tensor]) -> tuple[Distribution, Tensor]:
        """The distribution, and where its arguments are valid. Elsewhere they are replaced by harmless ones."""
        constraints = self.DISTRIBUTION.arg_constraints
        given = {next(iter(constraints)): mean} | {name: self.table(name) for name in self.tables}
        given |= dict(zip(self.inferred, values, strict=True))
        valid = torch.ones_like(mean, dtype=torch.bool)
        for name, value in given.items():
            is_valid = constraints[name].check(value) & value.isfinite()
            given[name] = value.where(is_valid, 1.5 if name == "power" else 0.5)
            valid = valid & is_valid
        return self.DISTRIBUTION(**given), valid

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        distribution, valid = self._at(mean, values)
        return distribution.log_prob(y).masked_fill(~valid, -torch.inf).masked_fill(mean.isnan(), torch.nan)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        distribution, valid = self._at(mean, values)
        return distribution.sample().masked_fill(~valid, torch.nan)


class NegativeBinomial(OfMean):
    """y are counts, of variance μ + μ²/θ about the predicted mean μ.

    Args:
        theta: A number or a Parameter. By default it is inferred, as log-uniform from 0.01 to 10,000.
    """

    NAME = "negative_binomial"
    DISTRIBUTION = distributions.NegativeBinomial

    def __init__(self, theta: Setting = None) -> None:
        super().__init__(theta=Parameter("theta", stats.loguniform(1e-2, 1e4)) if theta is None else theta)


class Gamma(OfMean):
    """y are positive, of variance scale · μ² about the predicted mean μ.

    Args:
        scale: A number or a Parameter. By default it is inferred, as log-uniform from 10⁻⁶ to 100.
    """

    NAME = "gamma"
    DISTRIBUTION = distributions.Gamma

    def __init__(self, scale: Setting = None) -> None:
        super().__init__(scale=Parameter("scale", stats.loguniform(1e-6, 1e2)) if scale is None else scale)


class Beta(OfMean):
    """y lie strictly between 0 and 1, with variance μ(1 − μ)/(1 + φ) about the predicted mean μ.

    Args:
        phi: A number or a Parameter. By default it is inferred, as log-uniform from 0.1 to 10⁶.
    """

    NAME = "beta"
    DISTRIBUTION = distributions.Beta

    def __init__(self, phi: Setting = None) -> None:
        super().__init__(phi=Parameter("phi", stats.loguniform(0.1, 1e6)) if phi is None else phi)

    def _is_possible(self, y: Tensor) -> Tensor:
        return (y > 0) & (y < 1)


class Tweedie(OfMean):
    """y are zero or positive, of variance scale · μ^power about the predicted mean μ.

    Args:
        scale: A number or a Parameter. By default it is inferred, as log-uniform from 10⁻⁸ to 10⁸.
        power: Likewise, and by default uniform from 1.01 to 1.99.
    """

    NAME = "tweedie"
    DISTRIBUTION = distributions.Tweedie

    def __init__(self, scale: Setting = None, power: Setting = None) -> None:
        super().__init__(
            scale=Parameter("scale", stats.loguniform(1e-8, 1e8)) if scale is None else scale,
            power=Parameter("power", stats.uniform(1.01, 0.98)) if power is None else power,
        )


class ZeroInflated(OfMean):
    """y are zero with the probability `gate`, and otherwise Poisson counts of the predicted mean.

    Args:
        gate: A number or a Parameter. By default it is inferred, as uniform.
    """

    NAME = "zero_inflated_poisson"
    DISTRIBUTION = distributions.ZeroInflatedPoisson

    def __init__(self, gate: Setting = None) -> None:
        super().__init__(gate=Parameter("gate", stats.uniform(0, 1)) if gate is None else gate)


class Ordered(Independent):
    """y are categories 0, 1, 2, ..., and the model predicts a latent η: P(y ≤ k) = logistic(cutₖ − η).

    Args:
        cuts: One fewer than the categories: increasing numbers, or a Parameter of that shape, whose entries are sorted.
            Inferred cuts take the place of the model's intercept.
    """

    uses_errors = False

    def __init__(self, cuts: Parameter | ArrayLike) -> None:
        super().__init__([cuts] if isinstance(cuts, Parameter) else [])
        self.cuts = None if isinstance(cuts, Parameter) else np.atleast_1d(as_numpy(cuts)).astype(float)
        if self.cuts is not None and (self.cuts.ndim != 1 or not (np.diff(self.cuts) > 0).all()):
            raise InputError(f"The cuts of Ordered must increase, and are {self.cuts}.")

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        top = self.params[0].shape.numel() if self.cuts is None else len(self.cuts)
        y = np.concatenate([as_numpy(c.data.y) for c in comparisons])
        if any(c.space is not identity for c in comparisons) or not np.isin(y[kept], np.arange(top + 1)).all():
            raise InputError(f"With {top} cuts, {self} needs whole numbers from 0 to {top}, and no space=.")

    def _at(self, mean: Tensor, values: Sequence[Tensor]) -> Distribution:
        cuts = values[0].sort(-1).values[:, None] if self.cuts is None else as_tensor(self.cuts, mean)
        return distributions.ordered(mean, cuts)

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return self._at(mean, values).log_prob(y)

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        return self._at(mean.nan_to_num(0), values).sample().to(mean).masked_fill(mean.isnan(), torch.nan)
