import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels as K
from scipy import stats
from simple import Y_ERR, X, Y, comparison, line, normal, problem

import torchcal as tc
from torchcal import terms as T

POINTS = np.array([[0.0, 1.0], [0.5, 3.0], [0.5, 3.0], [2.0, 0.2]])  # two coincide
KERNELS = {
    "rbf": lambda: K.RBFKernel(),
    "matern 1/2": lambda: K.MaternKernel(0.5),
    "matern 3/2, scaled": lambda: K.ScaleKernel(K.MaternKernel(1.5)),
    "matern 5/2": lambda: K.MaternKernel(2.5),
    "ard": lambda: K.ScaleKernel(K.MaternKernel(0.5, ard_num_dims=2)),
    "ard rbf": lambda: K.RBFKernel(ard_num_dims=2),
    "sum": lambda: K.ScaleKernel(K.RQKernel(active_dims=[1])) + K.LinearKernel() + K.ConstantKernel(),
    "product": lambda: K.ScaleKernel(K.RBFKernel(active_dims=[0]) * K.PeriodicKernel(active_dims=[1])),
    "polynomial": lambda: K.PolynomialKernel(2),
    "spectral": lambda: K.SpectralMixtureKernel(2, ard_num_dims=2),
    "piecewise": lambda: K.PiecewisePolynomialKernel(),
}


@pytest.mark.parametrize("name", KERNELS)
def test_values_are_gpytorchs_and_derivatives_are_right(name):
    kernel = KERNELS[name]()
    p = problem(
        tc.Comparison(tc.Dataset(POINTS, Y, Y_ERR), tc.Model(lambda x, a: a * x[:, 0], [normal("a")])), T.kernel(kernel)
    )
    theta = np.random.default_rng(0).normal(0.3, 0.3, size=(3, p.ndim))
    for row, found in zip(theta, p.covariance(theta), strict=True):
        values, kernel = torch.tensor(row[1:]).exp(), kernel.double()
        for _, raw, constraint in kernel.named_parameters_and_constraints():
            raw.data, values = constraint.inverse_transform(values[: raw.numel()]).view_as(raw), values[raw.numel() :]
        np.testing.assert_allclose(
            found - np.diag(Y_ERR**2), kernel(torch.tensor(POINTS)).to_dense().detach(), atol=1e-6
        )
    rows = torch.tensor(theta[:2], requires_grad=True)
    assert torch.autograd.gradcheck(p.log_likelihood, rows, fast_mode=True)
    assert torch.autograd.gradgradcheck(p.log_likelihood, rows, fast_mode=True)


def test_names_fixed_hyperparameters_and_namesakes():
    kernel = K.ScaleKernel(K.RBFKernel(ard_num_dims=2)) + K.RQKernel()
    kernel.kernels[1].raw_alpha.requires_grad_(False)
    term = T.kernel(kernel, coords=lambda x: torch.stack([x, x**2], 1))
    second = T.kernel(K.RQKernel())
    p = problem(None, term, T.kernel(K.RBFKernel()), second)
    expected = [
        "0_outputscale",
        "0_lengthscale_0",
        "0_lengthscale_1",
        "1_lengthscale",
        "lengthscale",
        "lengthscale_2",
        "alpha",
    ]
    assert p.names[2:] == [f"discrepancy_{name}" for name in expected]
    assert p.columns(second.params).tolist() == [7, 8]


def test_registered_priors_and_constraints_are_kept():
    prior, interval = gpytorch.priors.GammaPrior(3.0, 0.7), gpytorch.constraints.Interval(0.5, 6.0)
    p = problem(None, T.kernel(K.RBFKernel(lengthscale_prior=prior, lengthscale_constraint=interval)))
    gamma = stats.gamma(3, scale=1 / 0.7)
    expected = gamma.logpdf(2) + np.log(2) - np.log(gamma.cdf(6) - gamma.cdf(0.5)) + 2 * stats.norm(0, 5).logpdf(0)
    assert p.log_prior([0, 0, np.log(2)]) == pytest.approx(expected)
    np.testing.assert_allclose(p.prior_transform([0.5, 0.5, 1.0])[2], np.log(6))
    assert "log of gamma" in repr(p)


def test_default_priors_make_the_fit_independent_of_units_and_origin():
    def log_posterior(x_unit, x_origin, y_unit):
        data = tc.Dataset(x_origin + x_unit * X, y_unit * Y, y_unit * Y_ERR)
        p = problem(tc.Comparison(data, tc.Model(lambda x: 5 * y_unit)), T.kernel(K.ScaleKernel(K.MaternKernel(0.5))))
        assert "from the data's scale" in repr(p)
        return p.log_posterior(p.prior_transform([0.3, 0.8])) + 4 * np.log(y_unit)

    assert log_posterior(1e-4, 1e3, 1e6) == pytest.approx(log_posterior(1, 0, 1), abs=1e-6)


def test_like_kernels_are_one_call_and_unlike_ones_are_not():
    length, log_A = normal("length", 0, 1), normal("log_A", 0, 1)
    model = line()
    comps = [comparison(model=model) for _ in range(6)]
    terms = [
        T.kernel(K.MaternKernel(nu), on=comp, params=[length], amplitude=T.constant_amplitude, amplitude_params=[log_A])
        for comp, nu in zip(comps, [0.5] * 5 + [1.5], strict=True)
    ]
    p = tc.Problem([tc.Constraint(comps, terms)])
    assert "4 Python call(s)" in repr(p)
    r, sigma = np.abs(np.subtract.outer(X, X)) / 2, copy.deepcopy(p).covariance([0, 0, np.log(2), np.log(3)])
    np.testing.assert_allclose(sigma[:4, :4], 9 * np.exp(-r) + np.diag(Y_ERR**2))
    np.testing.assert_allclose(sigma[20:, 20:], 9 * (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r) + np.diag(Y_ERR**2))


def test_bad_kernels_are_named():
    with pytest.raises(tc.InputError, match="gpytorch kernel"):
        T.kernel(np.eye(3))
    with pytest.raises(tc.InputError, match=r"\['outputscale', 'lengthscale'\]; got 1"):
        T.kernel(K.ScaleKernel(K.RBFKernel()), params=[normal("a")])
    with pytest.raises(tc.InputError, match="cannot be negative"):
        problem(None, T.kernel(K.RBFKernel(), params=[tc.Parameter("length", stats.expon())]))
