"""What `fit` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from torchcal.arrays import Numbers, UserData, as_numpy, in_kind_of
from torchcal.errors import InputError
from torchcal.fitting.points import Arrangement
from torchcal.inference import Posterior
from torchcal.io.savable import Record
from torchcal.predictive import grid_draws
from torchcal.problem import Problem
from torchcal.seeds import Seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWS = 4000
_FEWEST_DRAWS = 400
_MOST_ENTRIES = 4 * 10**7  # draws times points


def thinned(samples: np.ndarray, most: int) -> np.ndarray:
    return samples[np.linspace(0, len(samples) - 1, min(len(samples), most)).astype(int)]


@dataclass(eq=False, repr=False, kw_only=True)
class CurveFit(Posterior):
    """A `Posterior` that knows its function and its data. `tc.fit` makes it.

    A file holds no code, so what `save` writes loads as a plain `Posterior`.

    Args:
        problem: The `Problem` that was sampled, for the rest of the library.
        arrangement: How the function takes x.
    """

    problem: Problem
    arrangement: Arrangement = field(default_factory=Arrangement)

    def curves(self, x: UserData, *, observation: bool = False, seed: Seed = 0) -> Numbers:
        """(draws, points): the function under up to 4,000 of the draws.

        Args:
            x: Where, in the form that the fit's own x had.
            observation: Whether to add the inferred noise, as in a new measurement.
            seed: Of that noise.
        """
        (constraint,) = self.problem.constraints
        data = constraint.comparisons[0].data
        if observation and (data.y_err.any() or [term.name for term in constraint.terms] != ["noise"]):
            raise InputError("This fit was given y_err, so the error of a new measurement is unknown. Add it yourself.")
        points = self.arrangement.as_points(x).filled(np.nan)
        is_single = points.shape == data.x.shape[1:]
        points = points[None] if is_single else points
        if points.shape[1:] != data.x.shape[1:]:
            raise InputError(
                f"Each point of this x has shape {points.shape[1:]}, and the fit's had {data.x.shape[1:]}."
            )
        if not np.isfinite(points).all():
            raise InputError("x is masked, NaN or infinite somewhere. Leave those points out.")
        samples = thinned(self.samples, int(np.clip(_MOST_ENTRIES // max(len(points), 1), _FEWEST_DRAWS, _MOST_DRAWS)))
        draws = as_numpy(grid_draws(self.problem, samples, points, terms=None if observation else [], seed=seed))
        return in_kind_of(torch.from_numpy(draws[:, 0] if is_single else draws), x)

    def predict(self, x: UserData) -> Numbers:
        """(points,): the posterior mean of the function at `x`. `interval` has its uncertainty."""
        return in_kind_of(torch.as_tensor(self.curves(x)).mean(0), x)

    def interval(self, x: UserData, level: float = 0.95, *, observation: bool = False) -> tuple[Numbers, Numbers]:
        """The lower and the upper limit of the function, each (points,).

        Args:
            x: Where, in the form that the fit's own x had.
            level: The probability that the function lies between them, at each point.
            observation: The limits of a new measurement instead, if the noise was inferred.
        """
        if not 0 < level < 1:
            raise InputError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")
        draws = as_numpy(self.curves(x, observation=observation))
        lower, upper = torch.from_numpy(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0))
        return in_kind_of(lower, x), in_kind_of(upper, x)

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """The data, the curve with its 68% and 95% bands, and the residuals, on a new `figure` or on yours."""
        from torchcal.fitting.figure import draw  # matplotlib is slow to import

        return draw(self.problem, self, figure)

    @classmethod
    def from_record(cls, record: Record) -> Posterior:  # type: ignore[override]
        return Posterior.from_record(record)
