"""Likelihoods of rᵀΣ⁻¹r, which take any covariance."""

import math

import numpy as np
import torch
from pyro.distributions import Normal, TorchDistribution
from scipy import stats
from torch import Tensor

from torchcal.errors import InputError
from torchcal.likelihoods.base import Likelihood, Linked
from torchcal.likelihoods.families import Family, GaussianRows
from torchcal.linalg import Covariance
from torchcal.parameters import Parameter


class Gaussian(Linked):
    """log p = −(rᵀΣ⁻¹r + log |Σ| + n log 2π)/2. In a regression Σ is diagonal, and its scale is estimated.

    Only a subclass would have `params`.
    """

    NAME = "gaussian"
    LINKS = ("identity",)

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        return -0.5 * (cov.mahalanobis(y - mean) + cov.logdet + cov.size * math.log(2 * math.pi))

    def sample(self, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        return mean + cov.color(torch.randn_like(mean))

    def conditional_scale(self, distance: Tensor, points: int, *values: Tensor) -> Tensor:
        return torch.ones_like(distance)

    def log_prob_given_others(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        z, precision = cov.left_out(y - mean)
        return -0.5 * (z * z - precision.log() + math.log(2 * math.pi))

    def of_rows(self, y: Tensor, weights: Tensor | None, link: str) -> Family:
        return GaussianRows(y, torch.ones_like(y) if weights is None else weights)

    def at_predictor(self, eta: Tensor, link: str, weights: Tensor, scale: Tensor) -> TorchDistribution:
        return Normal(eta, (scale / weights).sqrt(), validate_args=False)

    def observed(self, y: Tensor, weights: Tensor) -> Tensor:
        return y


class Chi2(Gaussian):
    """log p = −rᵀΣ⁻¹r/2. Without the determinant it cannot infer the size of an error.

    Only a subclass would have `params`.
    """

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        return -0.5 * cov.mahalanobis(y - mean) + 0 * cov.logdet  # a failed factor is still NaN

    def log_prob_given_others(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        return -0.5 * cov.left_out(y - mean)[0].square()


def log_t(distance: Tensor, logdet: Tensor, nu: Tensor, n: int) -> Tensor:
    normaliser = ((nu + n) / 2).lgamma() - (nu / 2).lgamma() - n / 2 * (math.pi * nu).log()
    return normaliser - logdet / 2 - (nu + n) / 2 * (distance / nu).log1p()


def degrees_of_freedom(nu: Parameter | float | None) -> Parameter | float:
    """By default inferred, as Gamma(shape 2, scale 10) above 1."""
    if nu is None:
        return Parameter("nu", stats.gamma(2, scale=10), bounds=(1, np.inf))
    if not isinstance(nu, Parameter) and not 0 < nu < np.inf:
        raise InputError(f"A Student t needs a positive, finite nu, not {nu}.")
    return nu


class StudentT(Likelihood):
    """The multivariate t with scale matrix Σ: one radial tail for the whole residual of a constraint.

    Args:
        nu: The degrees of freedom: a number or a Parameter. By default it is inferred, as Gamma(shape 2, scale 10)
            above 1.
    """

    def __init__(self, nu: Parameter | float | None = None) -> None:
        nu = degrees_of_freedom(nu)
        super().__init__([nu] if isinstance(nu, Parameter) else [])
        self.fixed_nu = None if isinstance(nu, Parameter) else float(nu)

    def _nu(self, like: Tensor, values: tuple[Tensor, ...]) -> Tensor:
        return values[0] if self.fixed_nu is None else torch.full_like(like, self.fixed_nu)

    def log_prob(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        distance = cov.mahalanobis(y - mean)
        return log_t(distance, cov.logdet, self._nu(distance, values), cov.size)

    def log_prob_given_others(self, y: Tensor, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        z, precision = cov.left_out(y - mean)
        distance = cov.mahalanobis(y - mean)
        nu = self._nu(distance, values)[:, None]
        stretch = (nu + (distance[:, None] - z * z).clamp(min=0)) / (nu + cov.size - 1)
        return log_t(z * z / stretch, (stretch / precision).log(), nu + cov.size - 1, 1)

    def sample(self, mean: Tensor, cov: Covariance, *values: Tensor) -> Tensor:
        scale = self.conditional_scale(mean.new_zeros(len(mean)), 0, *values)
        return mean + scale[:, None] * cov.color(torch.randn_like(mean))

    def conditional_scale(self, distance: Tensor, points: int, *values: Tensor) -> Tensor:
        nu = self._nu(distance, values)
        return ((nu + distance) / torch.distributions.Chi2(nu + points).sample()).sqrt()
