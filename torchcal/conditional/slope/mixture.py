"""The distribution of scores that are not normal, as a mixture whose shares may follow the covariates.

Component k has the share softmax(αₖ + Σⱼ tₖⱼ xᵀβⱼ), where tₖⱼ is its mean of the tied score j, and x is a row of the
terms on which the scores are calibrated. For a binary score that is logistic regression, and for a count Poisson's.
The β are always fitted: a frequency that moves too little for a test to see can still bias a risk by several percent.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import special
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold, joined_columns
from torchcal.conditional.slope.design import Risk
from torchcal.conditional.slope.sandwich import at_least, covariance_of_sum
from torchcal.conditional.transformation.links import NORMAL, normal_quantile
from torchcal.formula.matrix import ModelMatrix
from torchcal.io.savable import Record
from torchcal.likelihoods.densities import log_normal_cdf
from torchcal.penalised.reduced import Reducible, maximise

_FINE = special.ndtr(np.linspace(-4, 4, 63))  # quantiles of rᵀz
_COARSE = special.ndtr(np.linspace(-3, 3, 7))


class Shares(NamedTuple):
    """Their coefficients are α, but for the first, which is 0, and then each β."""

    tilts: Tensor  # t, (components, tied scores)
    X: Tensor  # (..., rows, columns)

    def log(self, coef: Tensor) -> Tensor:
        """(..., rows, components)"""
        components, tied = self.tilts.shape
        alpha = nn.functional.pad(coef[: components - 1], (1, 0))
        beta = coef[components - 1 :].reshape(tied, self.X.shape[-1])
        return (alpha + self.X @ beta.mT @ self.tilts.mT).log_softmax(-1)

    def pulled_back(self, in_logits: Tensor) -> Tensor:
        """(..., rows, coefficients): a derivative in them, from that in each row's logits."""
        in_beta = (in_logits @ self.tilts)[..., None] * self.X[..., None, :]
        return joined_columns([in_logits[..., 1:], in_beta.flatten(-2)])


class ScoreMixture(nn.Module):
    """Normal components with these `means` and one covariance `within`. `coef` and `covariance` are of the `Shares`."""

    means: Tensor
    within: Tensor
    coef: Tensor
    covariance: Tensor

    def __init__(
        self, means: ArrayLike, within: ArrayLike, tied: list[int], coef: ArrayLike, covariance: ArrayLike
    ) -> None:
        super().__init__()
        hold(self, means=means, within=within, coef=coef, covariance=covariance)
        self.tied = tied

    @classmethod
    def fitted(
        cls,
        z: Tensor,
        slopes: Tensor,
        tied: list[int],
        terms: ModelMatrix,
        X: Tensor,
        weights: Tensor,
        group: np.ndarray | None,
    ) -> tuple[Self, list[str]]:
        """With the messages of its search. X is the matrix of the `terms`."""
        component = _components(z, slopes, tied)
        totals = component.bincount(weights)
        means = z.new_zeros(len(totals), z.shape[1]).index_add(0, component, weights[:, None] * z) / totals[:, None]
        rest = z - means[component]
        likelihood = _Membership(Shares(means[:, tied], X), terms, component, weights)
        start = nn.functional.pad((totals[1:] / totals[0]).log(), (0, len(tied) * terms.size))
        found = maximise(likelihood, start)
        covariance = found.last.covariance()
        if group is not None:
            information = as_numpy(found.last.information)
            related = at_least(as_numpy(covariance_of_sum(likelihood.gradients(found.coef), group)), information)
            given = found.last.covariance(unconditional=False)
            covariance = covariance + given @ as_tensor(related - information, given) @ given
        return cls(means, rest.mT * weights @ rest / weights.sum(), tied, found.coef, covariance), found.messages

    def shares(self, X: Tensor) -> Shares:
        return Shares(self.means[:, self.tied], X)

    def forward(self, X: Tensor, risk: Risk, q: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The index whose Φ is the average risk; its derivatives in q and in r; and its variance from the shares."""
        shares = self.shares(X)
        log_shares = shares.log(self.coef)
        pulled = risk.r @ self.within
        sd = (1 + (pulled * risk.r).sum(-1, keepdim=True)).sqrt()
        each = ((risk.c * q)[..., None] + risk.r @ self.means.mT) / sd
        side = torch.where(q < 0, -1, 1).to(q)
        log_parts = log_shares + log_normal_cdf(-side[..., None] * each)
        log_tail = log_parts.logsumexp(-1)
        index = -side * normal_quantile(log_tail)
        log_density = NORMAL.log_density(index)[..., None]
        pulls = (log_shares + NORMAL.log_density(each) - log_density).exp() / sd
        total = pulls.sum(-1)
        in_r = (total * q)[..., None] * risk.c_slope + pulls @ self.means - (pulls * each).sum(-1, True) * pulled / sd
        in_logits = (log_parts - log_density).exp() - (log_shares + log_tail[..., None] - log_density).exp()
        in_coef = shares.pulled_back(in_logits)
        return index, total * risk.c, in_r, (in_coef @ self.covariance * in_coef).sum(-1)

    def record(self) -> Record:
        return {name: as_numpy(values) for name, values in self.named_buffers()} | {"tied": self.tied}


def _components(z: Tensor, slopes: Tensor, tied: list[int]) -> Tensor:
    """Each row's. They are thin slices across the `slopes`, in which a binary score keeps its two values."""

    def slices(shift: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.quantile(shift, levels), shift)

    shifts = as_numpy(z * slopes)
    of_tied = slices(shifts[:, tied].sum(1), _FINE)
    of_others = slices(np.delete(shifts, tied, 1).sum(1), _COARSE if tied else _FINE)
    both = of_tied * (len(_FINE) + 1) + of_others
    return torch.as_tensor(np.unique(both, return_inverse=True)[1], device=z.device)


class _Membership(Reducible):
    """The likelihood of the rows' components. A prior worth one row keeps β finite on a level that has no carrier."""

    tolerance = 1e-6
    most_passes = 100

    def __init__(self, shares: Shares, terms: ModelMatrix, component: Tensor, weights: Tensor) -> None:
        components, tied = shares.tilts.shape
        self.shares = shares
        self.component = component
        self.weights = weights
        starts = (components - 1 + j * terms.size for j in range(tied))
        self.penalties = [penalty for start in starts for penalty in terms.penalties(start)]
        one_row = shares.X.mT * weights @ shares.X / weights.sum()
        self.prior = torch.block_diag(one_row.new_zeros(components - 1, components - 1), *[one_row] * tied)

    def log_likelihood(self, coef: Tensor) -> float:
        own = self.shares.log(coef).gather(1, self.component[:, None])[:, 0]
        return float(self.weights @ own - coef @ self.prior @ coef / 2)

    def gradients(self, coef: Tensor) -> Tensor:
        """(rows, coefficients)"""
        residuals = nn.functional.one_hot(self.component) - self.shares.log(coef).exp()
        return self.shares.pulled_back(self.weights[:, None] * residuals)

    def quadratic(self, coef: Tensor) -> tuple[Tensor, Tensor]:
        """A row's information in its logits is diag(π) − π πᵀ."""
        tilts, X = self.shares
        shares = self.shares.log(coef).exp()
        weighted = self.weights[:, None] * shares
        of_alpha = weighted.sum(0)[1:].diag()
        across = (tilts[..., None] * (weighted.mT @ X)[:, None]).flatten(1)[1:]
        squares = torch.einsum("nk,ki,kj->nij", weighted, tilts, tilts)
        of_beta = torch.einsum("nij,np,nq->ipjq", squares, X, X).reshape(across.shape[1], across.shape[1])
        second = torch.cat([torch.cat([of_alpha, across], 1), torch.cat([across.mT, of_beta], 1)])
        first = self.shares.pulled_back(shares)
        information = second - first.mT * self.weights @ first
        return information + self.prior, self.gradients(coef).sum(0) - self.prior @ coef
