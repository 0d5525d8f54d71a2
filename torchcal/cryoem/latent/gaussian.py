"""Each particle's coefficients in image = Σ coefficient · column + white noise, under a normal prior about zero."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST_SNR = 1e-3  # of any direction of a prior, which keeps it invertible


def inner_products(design: Tensor) -> Tensor:
    return (design @ design.mT).cpu().double()


@dataclass(frozen=True)
class Posterior:
    mean: Tensor  # (particles, columns)
    covariance: Tensor  # (particles, columns, columns)
    gain: Tensor  # (particles,): in log likelihood, over noise alone

    @property
    def second_moment(self) -> Tensor:
        return self.covariance + self.mean[:, :, None] * self.mean[:, None]

    @classmethod
    def of(cls, products: Tensor, prior: Tensor) -> "Posterior":
        """`products` are the inner products among the columns and, last, the image. `prior` is a covariance."""
        score = products[:, :-1, -1]
        factor = torch.linalg.cholesky(products[:, :-1, :-1] + prior.inverse())
        covariance = torch.cholesky_inverse(factor)
        mean = (covariance * score[:, None]).sum(-1)
        volume = prior.logdet() + 2 * factor.diagonal(0, 1, 2).log().sum(1)
        return cls(mean, covariance, ((mean * score).sum(1) - volume) / 2)


class Scoring:
    """Sums for a step of Fisher scoring on the prior. EM would crawl in noisy images."""

    def __init__(self, prior: Tensor) -> None:
        self.prior = prior
        size = len(prior)
        self.gradient = prior.new_zeros(size, size)
        self.curvature = prior.new_zeros(size, size)
        self.fisher = prior.new_zeros(size**2, size**2)
        self.information = prior.new_zeros(size)  # the weighted mean square of each column, summed
        self.count = prior.new_zeros(1)

    @property
    def sums(self) -> list[Tensor]:
        return [self.gradient, self.curvature, self.fisher, self.information, self.count]

    def add(self, products: Tensor, posterior: Posterior, weights: Tensor) -> None:
        size = len(self.prior)
        inverse = self.prior.inverse()
        # With T the columns and Σ an image's covariance, these are Tᵀ Σ⁻¹ image and Tᵀ Σ⁻¹ T.
        score = posterior.mean @ inverse
        curvature = (inverse - inverse @ posterior.covariance @ inverse).flatten(1)
        expected = (weights @ curvature).view(size, size)
        self.gradient += (score.T * weights) @ score - expected
        self.curvature += expected
        self.fisher += (curvature.T * weights) @ curvature
        self.information += weights @ products.diagonal(0, 1, 2)[:, :size]
        self.count += weights.sum()

    def stepped(self, share: float = 1.0) -> Tensor:
        size = len(self.prior)
        # In units in which each column has an SNR of 1.
        unit = (self.information / self.count).clamp(min=1e-30).sqrt()
        units = torch.outer(unit, unit)
        fisher = self.fisher.view([size] * 4).transpose(1, 2).reshape(size**2, -1) / torch.outer(*[units.flatten()] * 2)
        ridge = 1e-9 * fisher.diagonal().max() * torch.eye(size**2)
        step = torch.linalg.solve(fisher + ridge, (self.gradient / units).flatten()).view(size, size)
        values, vectors = torch.linalg.eigh(self.prior * units + share * step)
        return (vectors * values.clamp(min=_LEAST_SNR)) @ vectors.T / units


def whitening(covariance: Tensor) -> Tensor:
    """A matrix W for which Wᵀ · covariance · W is the identity, whatever the units of the columns."""
    unit = covariance.diagonal().clamp(min=1e-100).rsqrt()
    variances, directions = torch.linalg.eigh(covariance * torch.outer(unit, unit))
    return unit[:, None] * (directions * variances.clamp(min=1e-6).rsqrt()) @ directions.T


def signed(axes: Tensor) -> Tensor:
    """Eigenvectors have no sign, and rounding must not choose one."""
    return axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
