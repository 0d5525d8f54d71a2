"""The Kronecker path, projections and errors in x, each against the plain problem that it stands for."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from scipy import stats
from simple import Y_ERR, X, Y, comparison, line, normal

import torchcal as tc
from torchcal import terms as T
from torchcal.reactions import potentials


def grid_problems(modes, likelihood):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.stack(np.meshgrid(np.linspace(0, 1, 7), np.linspace(0, 1, 4)), -1).reshape(-1, 2))
    comp = tc.Comparison(tc.Dataset(x, rng.normal(size=28), 0.3), tc.Model(lambda x, a: a + x[:, 0], [normal("a")]))
    kernel = ScaleKernel(RBFKernel(active_dims=[0]) * MaternKernel(1.5, active_dims=[1]))
    gp, size = T.kernel(kernel, amplitude=T.constant_amplitude, amplitude_params=[normal("log_A")]), normal("size")
    extra = [T.normalization(size), T.offset(magnitude=0.3)][:modes]
    return [
        tc.Problem([tc.Constraint([comp], [gp, T.noise(size, basis=b), *extra], likelihood, 0.7)]) for b in (None, 1.0)
    ]


@pytest.mark.parametrize("likelihood", [None, tc.StudentT(4.0)])
@pytest.mark.parametrize("modes", [0, 1, 2])
def test_the_kronecker_path_is_the_dense_one(modes, likelihood):
    fast, dense = grid_problems(modes, likelihood)
    assert "Kronecker" in str(fast)
    assert "dense" in str(dense)
    theta = torch.tensor([[0.2, 0.1, 1.0, -0.5, 0.3, -1.0], [0.1, 0.0, -1.0, 0.5, 0.0, -2.0]], dtype=torch.float64)
    for method in ("log_posterior", "covariance", "pointwise_log_likelihood"):
        torch.testing.assert_close(getattr(fast, method)(theta), getattr(dense, method)(theta))
    for derivative in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        torch.testing.assert_close(*(derivative(lambda t, p=p: p.log_posterior(t).sum(), theta) for p in (fast, dense)))


def test_the_kronecker_path_refuses_a_third_derivative():
    theta = torch.zeros(6, dtype=torch.float64, requires_grad=True)
    value = grid_problems(0, None)[0].log_posterior(theta)
    for _ in range(2):
        value = torch.autograd.grad(value, theta, create_graph=True)[0].sum()
    with pytest.raises(NotImplementedError):
        torch.autograd.grad(value, theta)


def test_an_invertible_projection_changes_only_the_jacobian():
    model = line()
    comps = [comparison(model=model), comparison(model=model, space=tc.transforms.log)]
    terms = [T.noise_fraction(normal("s")), T.offset(normal("o"), on=comps[1]), T.kernel(RBFKernel(), on=comps[0])]
    constraint = tc.Constraint(comps, terms, tc.StudentT(5.0), weight=0.5).masked_where(lambda x: x > 1)
    A = np.random.default_rng(0).normal(size=(6, 6))
    original, mapped = tc.Problem([constraint]), tc.Problem([tc.projected(constraint, A)])
    theta = torch.tensor([[2.0, 0.1, -2, -1, 0.3], [1.5, 1, -1, 0, 1]], dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(mapped.log_posterior(theta) + np.linalg.slogdet(A)[1] / 2, original.log_posterior(theta))
    assert torch.autograd.gradcheck(mapped.log_posterior, theta)


@pytest.mark.parametrize("space", [None, tc.transforms.log])
def test_a_linearised_error_in_x_is_the_slope_times_it(space):
    model = (tc.Model(lambda x, a: a * x**2, [normal("a")]) + line()) | tc.transforms.scale(normal("s"))
    problem = tc.Problem(tc.uncertain_x(tc.Dataset(X, Y, Y_ERR), model, 0.1, population="set", space=space))
    ym, slope = np.e * (2 * X**2 + 3 * X + 1), np.e * (4 * X + 3)
    variance = (Y_ERR / Y) ** 2 + (0.1 * slope / ym) ** 2 if space else Y_ERR**2 + (0.1 * slope) ** 2
    np.testing.assert_allclose(problem.covariance([2, 3, 1, 1]), np.diag(variance))


def test_sampled_errors_in_x_integrate_to_the_linearised_ones_for_a_line():
    model, data = line(), tc.Dataset(X, Y, Y_ERR)
    sampled, linearised = (
        tc.Problem(tc.uncertain_x(data, model, 0.3, population="fitted", sampled=s)) for s in (True, False)
    )
    outer = torch.tensor([1.8, 0.3, 2.0, 1.2], dtype=torch.float64)

    def density(deviations):
        return sampled.log_posterior(torch.cat([outer, deviations]))

    zero = torch.zeros(4, dtype=torch.float64)
    slope, precision = (
        torch.autograd.functional.jacobian(density, zero),
        -torch.autograd.functional.hessian(density, zero),
    )
    integral = density(torch.linalg.solve(precision, slope)) - (precision / (2 * np.pi)).logdet() / 2
    torch.testing.assert_close(integral, linearised.log_posterior(outer))


def test_a_line_with_a_fitted_population_makes_x_and_y_bivariate_normal():
    m, b, mean, sd = 1.8, 0.3, 2.0, 1.2
    problem = tc.Problem(tc.uncertain_x(tc.Dataset(X, Y, 0.2), line(), 0.3, population="fitted"))
    covariance = sd**2 * np.outer([1, m], [1, m]) + np.diag([0.3, 0.2]) ** 2
    expected = stats.multivariate_normal([mean, m * mean + b], covariance).logpdf(np.c_[X, Y]).sum()
    assert problem.log_likelihood([m, b, mean, sd]) == pytest.approx(expected)


def test_a_curved_projection_carries_the_errors_by_its_slope_at_the_data():
    problem = tc.Problem(tc.projected(tc.Constraint(comparison()), lambda y: y[3] / y[0]))
    ratio = Y[3] / Y[0]
    sd = ratio * np.hypot(Y_ERR[3] / Y[3], Y_ERR[0] / Y[0])
    assert problem.log_likelihood([2.0, 1.0]) == pytest.approx(stats.norm(9 / 3, sd).logpdf(ratio))


def test_uncertain_angles_of_the_optical_model():
    angles, meta = np.deg2rad([20.0, 45, 70]), {"reaction": tc.reactions.Reaction((40, 20), (1, 0)), "Elab": 14.0}
    model = tc.reactions.ElasticXS(
        "dXS/dA", potentials.central, None, lambda w, V: ((V, 4.1, 0.6, 8, 4.1, 0.6),), [normal("V", 48, 1)]
    )
    problem = tc.Problem(tc.uncertain_x(tc.Dataset(angles, [1, 1, 1], meta=meta), model, 0.01, population="set"))
    slope = (model.bind(angles + 1e-3, meta)(48.0) - model.bind(angles - 1e-3, meta)(48.0)) / 2e-3
    np.testing.assert_allclose(problem.covariance([48.0]).diagonal(), (0.01 * slope) ** 2, rtol=2e-2)
    with pytest.raises(tc.InputError, match="fixed grid"):
        tc.uncertain_x(problem.constraints[0].comparisons[0].data, model, 0.01, population="set", sampled=True)


def test_simulated_fisher_information_of_counts():
    comp = tc.Comparison(tc.Dataset(X, [1, 2, 3, 4]), tc.Model(lambda x, a: a * x, [normal("a")]))
    found = tc.diagnostics.fisher_information(
        tc.Problem([tc.Constraint([comp], likelihood=tc.Poisson())]), [3.0]
    ).matrix
    np.testing.assert_allclose(found, X.sum() / 3, rtol=5 * (2 / 4000) ** 0.5)


@pytest.mark.slow
def test_a_thousand_sampled_x_converge_and_remove_the_attenuation():
    rng = np.random.default_rng(0)
    true_x = rng.normal(3, 1, 1000)
    data, model = tc.Dataset(true_x + 0.7 * rng.normal(size=1000), 1 + 2 * true_x + rng.normal(size=1000), 1.0), line()
    posterior = tc.sample(
        tc.Problem(tc.uncertain_x(data, model, 0.7, population="fitted", sampled=True)), "hmc", 0, 400, chains=16
    )
    exact = tc.sample(tc.Problem(tc.uncertain_x(data, model, 0.7, population="fitted")), seed=0)
    assert posterior.converged
    assert abs(posterior["m"].mean() - exact["m"].mean()) < 5 * np.hypot(
        posterior.statistics["mcse"][0], exact.statistics["mcse"][0]
    )
    assert abs(posterior["m"].mean() - 2) < 3 * posterior["m"].std() < stats.linregress(data.x, data.y).slope / 4


@pytest.mark.parametrize(
    "reshape",
    [
        lambda model: tc.projected(tc.Constraint(comparison(model=model)), np.eye(4)),
        lambda model: tc.uncertain_x(tc.Dataset(X, Y, Y_ERR), model, 0.1, population="fitted"),
        lambda model: tc.uncertain_x(tc.Dataset(X, Y, Y_ERR), model, 0.1, population="set", sampled=True),
    ],
    ids=["projected", "fitted x", "sampled x"],
)
def test_a_reshaped_model_keeps_its_domain(reshape):
    curved = tc.Model(lambda x, a: a * x**2, [normal("a")], domain=lambda a: a > 0)
    problem = tc.Problem(reshape(line() + curved))
    theta = np.ones((2, problem.ndim))
    theta[1, problem.names.index("a")] = -1
    assert np.isfinite(problem.log_likelihood(theta)).tolist() == [True, False]
