"""An emulator whose hyperparameters are sampled together with the calibration."""

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from torchcal.arrays import UserData, as_numpy, hold
from torchcal.declarations import Comparison, Constraint, Dataset
from torchcal.emulator.response import Response
from torchcal.execution import Context
from torchcal.linalg.dense import cholesky
from torchcal.models import Model
from torchcal.models.surrogate import Surrogate, SurrogateModel
from torchcal.parameters import Parameter
from torchcal.terms import Term
from torchcal.terms.term import On


class _Average(Surrogate):
    """The outputs' average over the runs. As a part of a model, it has the fit checked against the design's range."""

    average: Tensor
    work_per_row = 0

    def __init__(self, response: Response) -> None:
        super().__init__(response.design, response.size)
        hold(self, average=response.average)

    def mean(self, theta: Tensor) -> Tensor:
        return self.average.to(theta).expand(len(theta), -1)


class SampledEmulator:
    """Use `model` and `term` for the data, and add `runs`, the likelihood of the simulator's runs, to the problem.

    Each component's log lengths and log variance have unit normal priors about their fitted values. Every evaluation
    factors a runs × runs matrix for each component, so this is for small designs, where it matters.
    """

    def __init__(self, response: Response, params: list[Parameter], prefix: str) -> None:
        self.response = response
        self.params = params
        surface = response.surface
        self.hyperparameters = [
            Parameter(f"{prefix}_log_{name}", stats.norm(np.log(as_numpy(fitted)), 1), shape=tuple(fitted.shape))
            for name, fitted in (("length", surface.lengths[:, 0]), ("variance", surface.variance[:, 0]))
        ]
        self.scores = surface.scores.mT[..., None]
        departure = Model(self._departure, [*params, *self.hyperparameters])
        self.model = SurrogateModel(_Average(response), params) + departure
        nothing = Model(lambda x: 0 * x)
        index = np.arange(len(surface.inputs))
        components = []
        for k, scores in enumerate(surface.scores.mT):
            data = Dataset(index, as_numpy(scores), label=f"{prefix} component {k}", meta={"component": k})
            components.append(Comparison(data, nothing))
        grams = [Term(self._own_gram, self.hyperparameters, on=component, name=prefix) for component in components]
        self.runs = Constraint(components, grams)

    def term(self, on: On = None) -> Term:
        """The emulator's covariance, at the sampled parameters and hyperparameters."""
        return Term(self._covariance, self.model.params, on=on, name="emulator")

    def _kernel(self, points: Tensor, log_length: Tensor, log_variance: Tensor) -> Tensor:
        """(components, points, runs)"""
        squares = (points[:, None] - self.response.surface.inputs.to(points)).square()
        return (log_variance[:, None, None] - torch.einsum("pri,ki->kpr", squares, (-2 * log_length).exp()) / 2).exp()

    def _gram(self, log_length: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
        inputs = self.response.surface.inputs.to(log_length)
        return self._kernel(inputs, log_length, log_variance) + noise[..., None] * torch.eye(len(inputs)).to(inputs)

    def _own_gram(self, c: Context, log_length: Tensor, log_variance: Tensor) -> Tensor:
        k = c.meta("component")[:1].long()
        return self._gram(log_length[k], log_variance[k], self.response.surface.noise.to(log_length)[k])[0]

    def _conditioned(self, *values: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's mean and variance at θ."""
        *theta, log_length, log_variance = values
        response = self.response
        noise = self.response.surface.noise.to(log_length)
        point = (torch.cat([v.reshape(-1) for v in theta]) - response.centre.to(noise)) / response.width.to(noise)
        factor, logdet = cholesky(self._gram(log_length, log_variance, noise))
        cross, scores = (
            torch.linalg.solve_triangular(factor, v, upper=False)[..., 0]
            for v in (self._kernel(point[None], log_length, log_variance).mT, self.scores.to(noise))
        )
        variances = (log_variance.exp() - cross.square().sum(1)).clamp(min=0) + noise[:, 0]
        return (cross * scores).sum(1) + 0 * logdet, variances  # logdet is NaN where the factor failed

    def _departure(self, x: UserData, *values: Tensor) -> Tensor:
        return self._conditioned(*values)[0] @ self.response.basis.to(values[0])

    def _covariance(self, c: Context, *values: Tensor) -> Tensor:
        self.response.require_size(len(c))
        basis = self.response.basis.to(values[0])
        truncated = self.response.truncated.to(values[0])
        covariance = basis.mT * self._conditioned(*values)[1] @ basis + truncated.mT @ truncated
        return covariance * torch.outer(c.slope, c.slope)
