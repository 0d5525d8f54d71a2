"""Likelihoods as a regression sees them: bound to their data, as functions of each row's linear predictors."""

from collections.abc import Callable
from math import log, pi

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr, ndtr

from torchcal.arrays import as_numpy
from torchcal.errors import InputError
from torchcal.likelihoods.densities import log_poisson, log_ways, normal_hazard

INVERSE_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "logit": torch.sigmoid,
    "probit": ndtr,
    "log": torch.exp,
}
_CERTAIN = 10  # a predictor at which the other outcome has a chance of 1 in 20,000 or less


class Family:
    """Subclass it and write `log_prob`. Predictors η come as (rows, predictors), measured from `origin`."""

    origin: Tensor | float = 0.0  # the search starts near it, and differences from it keep their precision
    order = 4  # derivatives available; with 3, the score's Hessian comes from central differences
    quadratic = False  # the second derivative is constant
    estimates_scale = False

    def log_prob(self, eta: Tensor) -> Tensor:
        """(rows,), in torch, at the linear predictors `eta`, (rows, predictors). NaN or −inf outside the domain."""
        raise NotImplementedError

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        """The first `order` derivatives of `log_prob` at `eta`, each with one more axis of predictors than the last."""
        with torch.enable_grad():
            eta = eta.detach().requires_grad_()
            found = [self.log_prob(eta)]
            for _ in range(order):
                columns = [_row_gradient(column, eta) for column in found[-1].reshape(len(eta), -1).unbind(1)]
                found.append(torch.stack(columns, 1).reshape(*found[-1].shape, -1))
        return [derivative.detach() for derivative in found[1:]]

    def information(self, eta: Tensor) -> Tensor:
        """At `eta`, for the covariance and the degrees of freedom: by default the observed information."""
        return -self.derivatives(eta, 2)[1]

    def mean(self, eta: Tensor) -> Tensor:
        """What a fit that ends at `eta` reports as `fitted`: by default the predictors."""
        return (eta + self.origin).squeeze(1)

    def profile(self, loss: float, unpenalised: int) -> tuple[float, float]:
        """The score without its determinants, and the scale φ.

        `loss` is −log likelihood + ½ βᵀSβ, and `unpenalised` is the dimension of the null space of S.
        """
        return loss - unpenalised / 2 * log(2 * pi), 1.0

    def observed_rows(self, eta: Tensor) -> int:
        """How many rows of `eta` count towards the residual degrees of freedom."""
        return len(eta)

    def complaints(self, eta: Tensor) -> list[str]:
        """Reasons not to trust a fit that ends at `eta`."""
        return []


def _row_gradient(values: Tensor, eta: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(eta)
    return torch.autograd.grad(values.sum(), eta, create_graph=True, materialize_grads=True)[0]


def _shaped(derivatives: list[Tensor]) -> list[Tensor]:
    return [derivative.reshape(-1, *[1] * (i + 1)) for i, derivative in enumerate(derivatives)]


class GaussianRows(Family):
    """Variances φ / weights, with φ profiled out."""

    quadratic = estimates_scale = True

    def __init__(self, y: Tensor, weights: Tensor) -> None:
        self.origin = y[:, None]
        self.weights = weights
        self.rows = int((weights > 0).sum())
        self.constant = -float(weights[weights > 0].log().sum()) / 2
        self.rounding = 1e-29 * float(weights @ y.square())

    def log_prob(self, eta: Tensor) -> Tensor:
        return -0.5 * self.weights * eta[:, 0].square()

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        return _shaped([-self.weights * eta[:, 0], -self.weights])

    def observed_rows(self, eta: Tensor) -> int:
        return self.rows

    def profile(self, loss: float, unpenalised: int) -> tuple[float, float]:
        if (freedom := self.rows - unpenalised) <= 0:
            raise InputError(
                f"{self.rows} rows leave nothing to estimate the noise from, after {unpenalised} unpenalised "
                "coefficients. Use more rows or fewer terms."
            )
        if loss <= self.rounding:
            raise InputError(
                "The response is constant, or the unpenalised terms fit it exactly, so there is no noise to estimate."
            )
        scale = 2 * loss / freedom
        return freedom / 2 * (1 + log(2 * pi * scale)) + self.constant, scale


class PoissonRows(Family):
    """Under the log link. y is a count or, with exposures as `weights`, a rate."""

    def __init__(self, y: Tensor, weights: Tensor) -> None:
        require_rows(y >= 0, y, "A Poisson response is a count, and cannot be negative")
        self.y = y
        self.weights = weights
        self.near = y + 0.1
        self.origin = self.near.log()[:, None]
        self.constant = log_poisson(y, self.near)

    def log_prob(self, eta: Tensor) -> Tensor:
        return self.weights * (self.y * eta[:, 0] - self.near * eta[:, 0].expm1() + self.constant)

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        expected = self.weights * self.mean(eta)
        return _shaped([self.weights * self.y - expected, *[-expected] * (order - 1)])

    def mean(self, eta: Tensor) -> Tensor:
        return self.near * eta[:, 0].exp()


class LogitRows(Family):
    """y is the proportion of successes in `weights` trials."""

    log_cdf = staticmethod(logsigmoid)
    link = "logit"

    def __init__(self, y: Tensor, weights: Tensor) -> None:
        rule = "A binomial response is a proportion from 0 to 1, with the number of trials as its weight"
        require_rows((y >= 0) & (y <= 1), y, rule)
        self.trials = weights
        self.hits = weights * y
        self.misses = weights * (1 - y)
        self.constant = log_ways(self.hits, self.misses)

    def log_prob(self, eta: Tensor) -> Tensor:
        return self.hits * self.log_cdf(eta[:, 0]) + self.misses * self.log_cdf(-eta[:, 0]) + self.constant

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        p = eta[:, 0].sigmoid()
        q = (-eta[:, 0]).sigmoid()
        w = self.trials * p * q
        higher = [w * (p - q), w * (6 * p * q - 1)] if order > 2 else []
        return _shaped([self.hits * q - self.misses * p, -w, *higher][:order])

    def mean(self, eta: Tensor) -> Tensor:
        return INVERSE_LINKS[self.link](eta[:, 0])

    def complaints(self, eta: Tensor) -> list[str]:
        # With a random effect per row or pair, small predictors can have all the right signs and separate nothing.
        wrong = torch.where(eta[:, 0] > 0, self.misses, self.hits)
        if wrong.any() or eta.abs().max() < _CERTAIN:
            return []
        return ["The fit predicts every outcome: this is perfect separation, and the data do not bound its size."]


class ProbitRows(LogitRows):
    log_cdf = staticmethod(log_ndtr)
    link = "probit"

    def derivatives(self, eta: Tensor, order: int) -> list[Tensor]:
        up = _log_ndtr_derivatives(eta[:, 0])
        down = _log_ndtr_derivatives(-eta[:, 0])
        return _shaped([self.hits * up[i] - (-1) ** i * self.misses * down[i] for i in range(order)])

    def information(self, eta: Tensor) -> Tensor:
        return (self.trials * normal_hazard(eta[:, 0]) * normal_hazard(-eta[:, 0]))[:, None, None]


def _log_ndtr_derivatives(x: Tensor) -> list[Tensor]:
    first = normal_hazard(-x)
    second = -first * (x + first)
    third = -second * (x + 2 * first) - first
    return [first, second, third, -third * (x + 2 * first) - 2 * second * (1 + second)]


def require_rows(valid: Tensor, y: Tensor, rule: str) -> None:
    if (bad := np.flatnonzero(~as_numpy(valid))).size:
        raise InputError(f"{rule}, but row {bad[0]} has {float(y[bad[0]]):g}.")
