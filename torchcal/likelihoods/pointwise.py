"""What all likelihoods of independent points share."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from torchcal.arrays import as_numpy, hold
from torchcal.errors import InputError
from torchcal.internals import shallow_copy
from torchcal.likelihoods.base import Compared, Likelihood
from torchcal.linalg import Covariance
from torchcal.modes import unvalidated
from torchcal.parameters import Parameter


class Independent(Likelihood):
    """A subclass gives `log_probs` and `draw`, on (rows, points) with each scalar value as a column.

    `per_point` holds numbers, or arrays over all of a constraint's points, which follow its masks.
    """

    is_pointwise = True

    def __init__(self, params: Sequence[Parameter] = (), **per_point: ArrayLike) -> None:
        super().__init__(params)
        self.keep(**{name: as_numpy(value) for name, value in per_point.items()})

    def keep(self, **per_point: np.ndarray) -> None:
        self.tables = per_point
        hold(self, **{f"table_{k}": v if v.dtype == bool else v.astype(float) for k, v in per_point.items()})

    def table(self, name: str) -> Tensor:
        return getattr(self, f"table_{name}")

    def log_probs(self, y: Tensor, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        """The log density of each point, as (rows, points)."""
        raise NotImplementedError

    def draw(self, mean: Tensor, sd: Tensor, *values: Tensor) -> Tensor:
        """New data, as (rows, points)."""
        raise NotImplementedError

    def adapt(self, comparisons: Sequence[Compared], kept: np.ndarray) -> None:
        """Checks the data, on a copy of the likelihood that is about to be cut down to the kept points."""

    def at(self, comparisons: Sequence[Compared], kept: np.ndarray) -> "Independent":
        own = shallow_copy(self)
        for name, value in self.tables.items():
            if value.ndim and len(value) != len(kept):
                raise InputError(
                    f"{self} has {len(value)} entries in {name}, but its constraint has {len(kept)} points."
                )
        own.tables = {name: value if value.ndim else np.full(len(kept), value) for name, value in self.tables.items()}
        own.adapt(comparisons, kept)
        own.keep(**{name: value[kept] for name, value in own.tables.items()})
        return own

    def arguments(self, mean: Tensor, cov: Covariance, values: Sequence[Tensor]) -> list[Tensor]:
        return [mean, cov.precision().rsqrt(), *(v[:, None] if v.ndim == 1 else v for v in values)]

    def log_prob_given_others(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        with unvalidated():
            return self.log_probs(y, *self.arguments(mean, cov, values))

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        return self.log_prob_given_others(y, mean, cov, *values).sum(-1)

    def sample(self, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        with unvalidated():
            return self.draw(*self.arguments(mean, cov, values)).to(mean)

    def distribution(self, mean: ArrayLike, cov: ArrayLike | None = None, *values: ArrayLike) -> Distribution:
        """`cov` must be diagonal, and may be left out if the likelihood sets its own spread."""
        cov = torch.eye(np.shape(mean)[-1]) if cov is None and not self.uses_errors else cov
        if cov is None or (as_numpy(cov) * (1 - np.eye(np.shape(mean)[-1]))).any():
            raise InputError(f"{self} scores each point alone, so it needs a diagonal covariance matrix.")
        return super().distribution(mean, cov, *values)
