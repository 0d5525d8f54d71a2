"""Independent Gaussian processes, one for each column of scores."""

import math

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Positive
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.errors import InputError
from torchcal.linalg.dense import cholesky
from torchcal.modes import default_dtype, exclusive

# For standardised inputs and scores. Together they keep the kernel matrix well enough conditioned to need no jitter.
_NOISE = (1e-7, 1.0)
_VARIANCE = (1e-2, 1e3)
_LENGTH = (0.1, 1e3)


class Surface(nn.Module):
    """Zero-mean processes with squared-exponential kernels and a length for each input, fitted by gpytorch.

    Predictions are in closed form, since gpytorch's have wrong second derivatives and are approximate when large.
    """

    inputs: Tensor
    scores: Tensor
    hyperparameters: Tensor  # a row of `fit_hyperparameters` for each process
    lengths: Tensor
    variance: Tensor
    noise: Tensor
    whitener: Tensor
    weights: Tensor
    inflation: Tensor
    optimism: Tensor  # by which the variance of a new run's error exceeds that of a run that the fit has seen

    def __init__(self, inputs: Tensor, scores: Tensor, hyperparameters: Tensor, optimism: Tensor) -> None:
        super().__init__()
        hold(self, inputs=inputs, scores=scores, hyperparameters=hyperparameters, optimism=optimism)
        hold(self, noise=hyperparameters[:, :1], variance=hyperparameters[:, 1:2], lengths=hyperparameters[:, None, 2:])
        identity = torch.eye(len(inputs), dtype=inputs.dtype)
        factor, logdet = cholesky(self._kernel(inputs) + self.noise[..., None] * identity)
        if not logdet.isfinite().all():
            raise InputError("The runs are too close together to emulate. Drop those that nearly repeat another.")
        hold(self, whitener=torch.linalg.solve_triangular(factor, identity, upper=False).mT)
        hold(self, weights=torch.cholesky_solve(scores.mT[..., None], factor), inflation=torch.ones_like(self.noise))
        # A smooth kernel is often too sure of itself. It is never made surer.
        errors, variances = self.left_out()
        self.inflation = (errors.square() / variances).mean(0).clamp(min=1)[:, None]

    def _kernel(self, points: Tensor) -> Tensor:
        """(processes, points, runs)"""
        a = points / self.lengths
        b = self.inputs / self.lengths
        offsets = self.variance[..., None].log() - (a.square().sum(2, keepdim=True) + b.square().sum(2)[:, None]) / 2
        return torch.baddbmm(offsets, a, b.mT).exp()

    def means(self, points: Tensor) -> Tensor:
        """(points, processes)"""
        return (self._kernel(points) @ self.weights)[..., 0].mT

    def variances(self, points: Tensor) -> Tensor:
        explained = (self._kernel(points) @ self.whitener).square().sum(2)
        return (self.optimism * self.inflation * ((self.variance - explained).clamp(min=0) + self.noise)).mT

    def left_out(self) -> tuple[Tensor, Tensor]:
        """Each run less its prediction from the others, and that prediction's variance, as (runs, processes)."""
        precision = self.whitener.square().sum(2)
        return (self.weights[..., 0] / precision).mT, (self.inflation / precision).mT


class _Process(gpytorch.models.ExactGP):
    def __init__(self, inputs: Tensor, scores: Tensor) -> None:
        def logged() -> Positive:
            return Positive(transform=torch.exp, inv_transform=torch.log)

        super().__init__(inputs, scores, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=logged()))
        shape = gpytorch.kernels.RBFKernel(ard_num_dims=inputs.shape[1], lengthscale_constraint=logged())
        self.kernel = gpytorch.kernels.ScaleKernel(shape, outputscale_constraint=logged())

    def forward(self, inputs: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(inputs.new_zeros(len(inputs)), self.kernel(inputs))


def optimism_of(inputs: Tensor) -> Tensor:
    """Akaike's final prediction error: p fitted numbers take p/n from n runs' squared errors, and add it to others."""
    runs, ndim = inputs.shape
    fitted = ndim + 2
    return inputs.new_tensor([(runs + fitted) / (runs - fitted)])


@torch.enable_grad()
def fit_hyperparameters(inputs: Tensor, scores: Tensor) -> Tensor:
    """The noise variance, the signal variance and the lengths, at the peak of the marginal likelihood."""
    ndim = inputs.shape[1]
    with exclusive(), default_dtype(torch.float64), gpytorch.settings.fast_computations(False, False, False):
        process = _Process(inputs, scores).to(inputs.device)
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)
        raw = [process.likelihood.raw_noise, process.kernel.raw_outputscale, process.kernel.base_kernel.raw_lengthscale]

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            vector_to_parameters(as_tensor(logs, inputs), raw)
            value = -evidence(process(inputs), scores)
            return value.item(), as_numpy(parameters_to_vector(g.contiguous() for g in torch.autograd.grad(value, raw)))

        start = np.log([1e-2, 1.0, *[math.sqrt(ndim)] * ndim])
        bounds = np.log([_NOISE, _VARIANCE, *[_LENGTH] * ndim])
        options = {"maxiter": 100, "ftol": 1e-5}
        return as_tensor(minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x).exp()
