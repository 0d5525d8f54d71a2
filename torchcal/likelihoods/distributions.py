"""The usual distributions of a response, by their means. They are both regressions' families and likelihoods."""

from collections.abc import Sequence
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid, pad

from torchcal.internals import is_transforming
from torchcal.likelihoods.densities import log_poisson, times_log
from torchcal.likelihoods.elliptical import log_t

_SERIES_TERMS = 40  # of a Tweedie density, which then reach 5 or more of their standard deviations each way
_TABULATED_JUMPS = 4096
_LEAST_GATE = 1e-37


class ByParameters(dist.TorchDistribution):
    """Holds the arguments that `arg_constraints` names, in that order.

    They are not broadcast, so a number that all rows share is worked on once.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]]
    support: ClassVar[constraints.Constraint]

    def __init__(self, *values: Tensor, **named: Tensor) -> None:
        parameters = dict(zip(self.arg_constraints, values, strict=False)) | named
        self.__dict__.update(parameters)
        super().__init__(torch.broadcast_shapes(*(value.shape for value in parameters.values())), validate_args=False)

    def spread(self, value: Tensor, sample_shape: Sequence[int]) -> Tensor:
        return value.detach().expand(Size(sample_shape) + self.batch_shape)


class ByMean(ByParameters):
    mean: Tensor = None  # type: ignore[assignment]  # an argument here, where torch has a property


def _unit_gamma(shape: Tensor) -> Tensor:
    return torch.distributions.Gamma(shape, torch.ones_like(shape), validate_args=False).sample()


def _log_negative_binomial(y: Tensor, mean: Tensor, theta: Tensor) -> Tensor:
    ways = (y + theta).lgamma() - theta.lgamma() - (y + 1).lgamma() - y * theta.log()
    return ways + times_log(y, mean) - (y + theta) * (mean / theta).log1p()


class NegativeBinomial(ByMean):
    """Counts of variance μ + μ²/θ."""

    arg_constraints: ClassVar = {"mean": constraints.nonnegative, "theta": constraints.positive}
    support = constraints.nonnegative_integer
    theta: Tensor

    def log_prob(self, value: Tensor) -> Tensor:
        return _log_negative_binomial(value, self.mean, self.theta)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        theta = self.spread(self.theta, sample_shape)
        return torch.poisson(self.mean.detach() * _unit_gamma(theta) / theta)


class Gamma(ByMean):
    """Positive values of variance `scale` μ²."""

    arg_constraints: ClassVar = {"mean": constraints.positive, "scale": constraints.positive}
    support = constraints.positive
    scale: Tensor

    def log_prob(self, value: Tensor) -> Tensor:
        shape = 1 / self.scale
        ratio = value / self.mean
        return shape * (ratio.log() - ratio) + (shape * shape.log() - shape.lgamma()) - value.log()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        scale = self.spread(self.scale, sample_shape)
        return self.mean.detach() * scale * _unit_gamma(1 / scale)


class Beta(ByMean):
    """Shares of variance μ(1 − μ)/(1 + φ)."""

    arg_constraints: ClassVar = {"mean": constraints.unit_interval, "phi": constraints.positive}
    support = constraints.unit_interval
    phi: Tensor

    def log_prob(self, value: Tensor) -> Tensor:
        a = self.mean * self.phi
        b = self.phi - a
        return self.phi.lgamma() - a.lgamma() - b.lgamma() + (a - 1) * value.log() + (b - 1) * (-value).log1p()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        a = self.spread(self.mean * self.phi, sample_shape)
        return torch.distributions.Beta(a, self.phi.detach() - a, validate_args=False).sample()


class Tweedie(ByMean):
    """A Poisson number of gamma jumps: zero or positive, of variance `scale` μ^`power`.

    The density is the series of Dunn and Smyth (2005), Statistics and Computing 15, 267, over the number of jumps.
    """

    arg_constraints: ClassVar = {
        "mean": constraints.positive,
        "scale": constraints.positive,
        "power": constraints.interval(1.01, 1.99),  # at 1 and at 2 the series breaks down
    }
    support = constraints.nonnegative
    scale: Tensor
    power: Tensor

    def log_prob(self, value: Tensor) -> Tensor:
        p = self.power
        kernel = self.mean ** (1 - p) * (value / (1 - p) - self.mean / (2 - p)) / self.scale
        y = value.where(value > 0, 1)
        return kernel + (value > 0) * (self._log_series(y) - y.log())

    def _log_series(self, y: Tensor) -> Tensor:
        """Where the terms form a wide bump, every few of them stand for those between, to rounding."""
        p = self.power
        shape = (2 - p) / (p - 1)  # of one jump
        log_ratio = shape * (y / (p - 1)).log() - (1 + shape) * self.scale.log() - (2 - p).log()
        peak = (y ** (2 - p) / (self.scale * (2 - p))).detach().nan_to_num(1).clamp(max=1e15)
        stride = ((peak / (1 + shape.detach())).sqrt() / 2).floor().clamp(min=1)
        first = (peak.round() - stride * (_SERIES_TERMS // 2 - 2)).clamp(min=1)
        jumps = first[..., None] + stride[..., None] * torch.arange(_SERIES_TERMS, device=y.device)
        return (jumps * log_ratio[..., None] - _log_gammas(jumps, shape)).logsumexp(-1) + stride.log()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        mean, scale, p = (self.spread(value, sample_shape) for value in (self.mean, self.scale, self.power))
        jumps = torch.poisson(mean ** (2 - p) / (scale * (2 - p)))
        return (jumps > 0) * scale * (p - 1) * mean ** (p - 1) * _unit_gamma(jumps.clamp(min=1) * (2 - p) / (p - 1))


def _log_gammas(jumps: Tensor, shape: Tensor) -> Tensor:
    """log j! + log Γ(j · shape). One shape for all rows needs only a table."""
    if shape.ndim or is_transforming() or not jumps.numel() > 0 or (most := int(jumps.max())) > _TABULATED_JUMPS:
        return (jumps + 1).lgamma() + (jumps * shape[..., None]).lgamma()
    each = torch.arange(1, most + 1).to(jumps)
    table = (each + 1).lgamma() + (each * shape).lgamma()
    return table.index_select(0, jumps.long().flatten() - 1).view_as(jumps)


class ZeroInflatedPoisson(ByParameters):
    """Zero with the probability `gate`, and otherwise a Poisson count of mean `rate`."""

    arg_constraints: ClassVar = {"rate": constraints.nonnegative, "gate": constraints.unit_interval}
    support = constraints.nonnegative_integer
    rate: Tensor
    gate: Tensor

    def of_counts(self, value: Tensor) -> Tensor:
        return log_poisson(value, self.rate)

    def counts(self, sample_shape: Sequence[int]) -> Tensor:
        return torch.poisson(self.spread(self.rate, sample_shape))

    @property
    def mean(self) -> Tensor:
        return (1 - self.gate) * self.rate

    def log_prob(self, value: Tensor) -> Tensor:
        counted = (-self.gate).log1p() + self.of_counts(value)
        log_gate = self.gate.clamp(min=_LEAST_GATE).log()
        of_zero = log_gate - logsigmoid(log_gate - counted)  # logaddexp's higher derivatives overflow
        return torch.where(value == 0, of_zero, counted)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        counts = self.counts(sample_shape)
        return counts * (torch.rand_like(counts) >= self.gate)


class ZeroInflatedNegativeBinomial(ZeroInflatedPoisson):
    """The counts have the variance rate + rate²/θ."""

    arg_constraints: ClassVar = ZeroInflatedPoisson.arg_constraints | {"theta": constraints.positive}
    theta: Tensor

    def of_counts(self, value: Tensor) -> Tensor:
        return _log_negative_binomial(value, self.rate, self.theta)

    def counts(self, sample_shape: Sequence[int]) -> Tensor:
        return NegativeBinomial(self.spread(self.rate, sample_shape), self.theta).sample()


class StudentT(ByParameters):
    """(y − loc)/scale is Student's t on `nu` degrees of freedom."""

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "nu": constraints.greater_than(1.0),  # so that it has a mean
    }
    support = constraints.real
    loc: Tensor
    scale: Tensor
    nu: Tensor

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return log_t(((value - self.loc) / self.scale).square(), 2 * self.scale.log(), self.nu, 1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.distributions.StudentT(self.nu, self.loc, self.scale, validate_args=False).sample(
            Size(sample_shape)
        )


def ordered(latent: Tensor, cuts: Tensor) -> dist.Categorical:
    """The category, from 0, with P(y ≤ k) = logistic(cuts[k] − latent). `cuts` increase along their last axis."""
    distance = cuts - latent[..., None]
    # logistic(b) − logistic(a) = logistic(b) logistic(−a) (1 − e^(a − b)), in which nothing cancels.
    between = (-(-cuts.diff()).expm1()).log()
    logits = pad(logsigmoid(distance), (0, 1)) + pad(logsigmoid(-distance), (1, 0)) + pad(between, (1, 1))
    return dist.Categorical(logits=logits, validate_args=False)
