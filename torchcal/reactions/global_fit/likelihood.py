"""The likelihood of many data sets, any of which may be far worse than it claims."""

import copy
import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.declarations import Dataset
from torchcal.errors import InputError
from torchcal.likelihoods import Likelihood
from torchcal.likelihoods.base import Compared
from torchcal.linalg import Covariance
from torchcal.parameters import Parameter
from torchcal.reactions.global_fit.discrepancy import blur_of
from torchcal.reactions.solvers.tables import Tables

# A data set's errors may be this many times what its covariance says, and each doubling is ten times as rare.
INFLATIONS = 2.0 ** np.arange(7)
_CHANCES = 0.1 ** np.arange(7) / (0.1 ** np.arange(7)).sum()
SOUND_INFLATIONS = INFLATIONS[:2]  # a global form misses many a sound data set by twice the usual
_LOWEST_DRAW = -4  # of a cross section, in its errors: only noise can make it negative


class RobustSets(Likelihood):
    """Each data set's whitened residual is normal, with the scale of its type times an inflation that is summed out.

    A cross section with the error e is compared as g(y) = log(y + √(y² + e²)), which is a logarithm until y sinks
    into its error, and linear below. The residual is (g(y) − g(ym))/g′(y₀), with y₀ the measured value. That is y − ym
    to first order, and keeps the covariance constant without the bias of errors that are built from the data.
    """

    def __init__(self, scales: Sequence[Parameter], scale_of_set: Sequence[int], is_relative: Sequence[bool]) -> None:
        super().__init__(scales)
        self.scale_of_set = np.array(scale_of_set)
        self.is_relative = np.array(is_relative)
        self.points = Tables()
        self.sets = Tables()

    def at(self, comparisons: Sequence[Compared], kept: np.ndarray) -> "RobustSets":
        data = [cast(Dataset, c.data) for c in comparisons]
        owner = np.repeat(np.arange(len(data)), list(map(len, data)))[kept]
        is_relative = self.is_relative[owner]
        blur = np.where(is_relative, np.concatenate(list(map(blur_of, data)))[kept], 1.0)
        unit = np.hypot(np.concatenate([as_numpy(d.y) for d in data])[kept], blur)
        counts = np.bincount(owner, minlength=len(data))
        placed = copy.copy(self)
        placed.points = Tables(owner, is_relative, blur, unit)
        placed.sets = Tables(1.0 * counts, self.scale_of_set, INFLATIONS, np.log(_CHANCES))
        return placed

    def on_scale(self, y: Tensor) -> Tensor:
        _, is_relative, blur, unit = self.points.like(y)
        return torch.where(is_relative, unit * (y + y.hypot(blur)).log(), y)

    def whitened(self, y: Tensor, mean: Tensor, cov: Covariance) -> Tensor:
        return cov.whiten(self.on_scale(y) - self.on_scale(mean))

    def distances(self, whitened: Tensor) -> Tensor:
        """(rows, sets): sums of squares."""
        owner, *_ = self.points.like(whitened)
        return whitened.new_zeros(len(whitened), len(self.is_relative)).index_add(1, owner, whitened * whitened)

    def by_inflation(self, distances: Tensor, *values: Tensor) -> Tensor:
        """(rows, sets, inflations): the log density of each whitened set, with its inflation's chance."""
        counts, scale_of_set, inflations, log_chances = self.sets.like(distances)
        scale = torch.stack(values, 1).index_select(1, scale_of_set)[..., None] * inflations
        normaliser = counts[:, None] * (scale * math.sqrt(2 * math.pi)).log()
        return log_chances - normaliser - distances[..., None] / (2 * scale * scale)

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        _, is_relative, blur, unit = self.points.like(mean)
        if cov.size != len(unit):
            raise InputError(
                "The correlated error model cannot score some points given others. Hold whole experiments out, "
                "with complement(conditional=False) or a constraint of their own."
            )
        jacobian = (is_relative * (unit / y.hypot(blur)).log()).sum(-1)
        of_sets = self.by_inflation(self.distances(self.whitened(y, mean, cov)), *values).logsumexp(-1)
        return of_sets.sum(-1) - cov.logdet / 2 + jacobian

    def sample(self, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        """A sound experiment. The exponential of a bad one's errors would swamp any mean over the draws."""
        owner, is_relative, blur, unit = self.points.like(mean)
        _, scale_of_set, inflations, log_chances = self.sets.like(mean)
        scale = torch.stack(values, 1)[:, scale_of_set]
        choice = torch.distributions.Categorical(logits=log_chances[: len(SOUND_INFLATIONS)])
        scale = scale * inflations[choice.sample(scale.shape)]
        drawn = self.on_scale(mean) + cov.color(scale[:, owner] * torch.randn_like(mean))
        grown = (drawn / unit).exp()
        cross_sections = ((grown - blur**2 / grown) / 2).maximum(_LOWEST_DRAW * blur)
        return torch.where(is_relative, cross_sections, drawn.clamp(-1, 1))
