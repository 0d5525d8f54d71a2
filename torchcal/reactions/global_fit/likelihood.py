"""The likelihood of many data sets, any of which may be far worse than it claims."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.likelihoods import Likelihood
from torchcal.likelihoods.base import Compared
from torchcal.linalg import Covariance
from torchcal.parameters import Parameter
from torchcal.problem import Problem
from torchcal.reactions.solvers.radial import Tables

# A data set's errors may be this many times what its covariance says, and each doubling is ten times as rare.
_INFLATIONS = 2.0 ** np.arange(7)
_CHANCES = 0.1 ** np.arange(7) / (0.1 ** np.arange(7)).sum()


class RobustSets(Likelihood):
    """Each data set's whitened residual is normal, with the scale of its type times an inflation that is summed out.

    For a cross section the residual is y₀ log(y/ym), with y₀ the measured value. It is y − ym to first order, and keeps
    the covariance constant, so that it is factored once, without the bias of errors that are built from the data.
    """

    def __init__(self, scales: Sequence[Parameter], scale_of_set: Sequence[int], is_relative: Sequence[bool]) -> None:
        super().__init__(scales)
        self.scale_of_set = np.array(scale_of_set)
        self.is_relative = np.array(is_relative)
        self.tables = Tables()

    def at(self, comparisons: Sequence[Compared], kept: np.ndarray) -> "RobustSets":
        measured = [as_numpy(c.data.y) for c in comparisons]
        owner = np.repeat(np.arange(len(measured)), list(map(len, measured)))[kept]
        is_relative = self.is_relative[owner]
        unit = np.where(is_relative, np.concatenate(measured)[kept], 1.0)
        counts = np.bincount(owner, minlength=len(measured))
        placed = copy.copy(self)
        placed.tables = Tables(
            owner, 1 * is_relative, unit, 1.0 * counts, self.scale_of_set, _INFLATIONS, np.log(_CHANCES)
        )
        return placed

    def _on_scale(self, y: Tensor) -> Tensor:
        _, is_relative, unit, *_ = self.tables.like(y)
        return torch.where(is_relative.bool(), unit * torch.where(is_relative.bool(), y / unit, 1.0).log(), y)

    def by_inflation(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        """(rows, sets, inflations): the log density of each whitened set, with its inflation's chance."""
        owner, _, _, counts, scale_of_set, inflations, log_chances = self.tables.like(mean)
        whitened = cov.whiten(self._on_scale(y) - self._on_scale(mean))
        distance = whitened.new_zeros(len(whitened), len(counts)).index_add(1, owner, whitened**2)
        scale = torch.stack(values, 1)[:, scale_of_set, None] * inflations
        return (
            log_chances
            - counts[:, None] * (scale * math.sqrt(2 * math.pi)).log()
            - distance[..., None] / (2 * scale**2)
        )

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        _, is_relative, unit, *_ = self.tables.like(mean)
        jacobian = -(is_relative * self._on_scale(y) / unit).sum(-1)
        return self.by_inflation(y, mean, cov, *values).logsumexp(-1).sum(-1) - cov.logdet / 2 + jacobian

    def sample(self, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        owner, is_relative, unit, _, scale_of_set, inflations, log_chances = self.tables.like(mean)
        scale = torch.stack(values, 1)[:, scale_of_set]
        scale = scale * inflations[torch.distributions.Categorical(logits=log_chances).sample(scale.shape)]
        noise = cov.color(scale[:, owner] * torch.randn_like(mean))
        return torch.where(is_relative.bool(), mean * (noise / unit).exp(), mean + noise)


def suspects(problem: Problem, theta: ArrayLike) -> list[tuple[str, float]]:
    """The data sets whose errors the fit had to inflate, the worst first: a description, and the likeliest factor.

    `problem` is made of `constraint`s, and `theta` is one point of its posterior, such as the mean.
    """
    evaluation = problem.evaluate(as_tensor(theta, problem.probes).reshape(1, problem.ndim))
    found = []
    for i, constraint in enumerate(problem.constraints):
        if not isinstance(constraint.likelihood, RobustSets) or (group := evaluation.group_of(i)) is None:
            raise InputError('Suspect data sets are found by the "correlated" error model alone.')
        likelihood = constraint.likelihood.at(constraint.comparisons, constraint.active)
        whole = evaluation.score(group).whole
        values = [evaluation.theta[:, problem.layout.columns([p])[0]] for p in likelihood.params]
        factors = _INFLATIONS[as_numpy(likelihood.by_inflation(whole.y, whole.mean, whole.cov, *values)[0].argmax(-1))]
        for comparison, factor in zip(constraint.comparisons, factors.tolist(), strict=True):
            meta = comparison.data.meta
            energy = "" if np.ndim(meta["Elab"]) else f" at {meta['Elab']:g} MeV"
            found += [(f"{comparison.label}: {meta['reaction']}{energy}, {meta['quantity']}", factor)] * (factor > 1)
    return sorted(found, key=lambda suspect: -suspect[1])
