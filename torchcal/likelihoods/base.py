"""What a likelihood must do."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution

from torchcal.arrays import Array, UserData
from torchcal.distributions import of_likelihood
from torchcal.likelihoods.families import Family
from torchcal.linalg import Covariance
from torchcal.parameters import Parametric
from torchcal.transforms import Transform


class Measured(Protocol):
    @property
    def x(self) -> UserData: ...

    @property
    def y(self) -> Array: ...

    @property
    def meta(self) -> Mapping[str, UserData]: ...


class Compared(Protocol):
    """What a likelihood may read of a `Comparison`."""

    @property
    def data(self) -> Measured: ...

    @property
    def space(self) -> Transform: ...

    @property
    def slope(self) -> Tensor: ...


class Likelihood(Parametric):
    """How the data scatter about the prediction. A subclass gives `log_prob`, and `sample` if it is to simulate.

    The methods are batched over rows of θ, and all name their arguments alike: `y` is the data, (points,); `mean` is
    the prediction, (rows, points); `cov` is the factored covariance; and `values` has a (rows, *shape) tensor for each
    of the likelihood's own `params`.
    """

    is_pointwise = False  # if so the points are independent, and correlated terms are refused
    uses_errors = True  # if not, reported errors and all terms are refused

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        """(rows,): the log density of `y` about `mean`, under `cov` and `values`."""
        raise NotImplementedError

    def sample(self, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        """One y for each row of `mean`, under `cov` and `values`, from torch's global generator."""
        raise NotImplementedError

    def conditional_scale(self, distance: Tensor, points: int, *values: Tensor) -> Tensor:
        """Under `values`, a draw of the factor on the residual that is conditional on `points` others.

        `distance` is the square of their Mahalanobis distance.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot draw points given others.")

    def log_prob_given_others(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        """(rows, points): log p(yᵢ | the rest of `y`) about `mean`, under `cov` and `values`."""
        raise NotImplementedError(f"{type(self).__name__} has no pointwise log likelihood.")

    def at(self, comparisons: Sequence[Compared], kept: np.ndarray) -> "Likelihood":
        """This likelihood for the points of a constraint's `comparisons` where `kept` is true."""
        return self

    def has_density(self, size: int) -> np.ndarray:
        """Which of a constraint's `size` points are scored by a density, and so have a Jacobian."""
        return np.ones(size, dtype=bool)

    def distribution(self, mean: ArrayLike, cov: ArrayLike, *values: ArrayLike) -> Distribution:
        """A Pyro distribution of y, from `mean` (..., n), a dense `cov` (..., n, n) and given or held `values`."""
        return of_likelihood(self.log_prob, self.sample, mean, cov, zip(self.or_held(values), self.params, strict=True))

    def forward(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        return self.log_prob(y, mean, cov, *self.or_held(values))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(p.name for p in self.params)})"


class Linked(Likelihood):
    """A likelihood that is also the `family` of a regression, in which link(E y) is a linear predictor η.

    Weights are inverse variances up to a factor, exposures, or numbers of trials.
    """

    NAME: ClassVar[str]
    LINKS: ClassVar[tuple[str, ...]]  # the default first

    def of_rows(self, y: Tensor, weights: Tensor | None, link: str) -> Family:
        """Bound to the data `y` and their `weights`, which it checks, with the derivatives for a fit under `link`."""
        raise NotImplementedError

    def at_predictor(self, eta: Tensor, link: str, weights: Tensor, scale: Tensor) -> TorchDistribution:
        """The distribution of `observed` at `eta` under `link`, for positive `weights` and a Gaussian's `scale` φ."""
        raise NotImplementedError

    def observed(self, y: Tensor, weights: Tensor) -> Tensor:
        """What `at_predictor` is a distribution of: by default counts, which are `y` times its `weights`."""
        return weights * y
