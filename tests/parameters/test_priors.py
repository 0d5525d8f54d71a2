import math
from types import SimpleNamespace

import numpy as np
import pyro.distributions as pyro_dist
import pytest
import torch
from scipy import integrate, stats
from simple import comparison, normal, problem
from torch import distributions as dist

import torchcal as tc


def alone(*params, priors=None):
    return problem(comparison(model=tc.Model(lambda x, *values: x, params)), priors=priors)


SCIPY = [
    stats.beta(2, 3, 1, 2),
    stats.cauchy(1, 2),
    stats.chi2(3),
    stats.expon(1, 2),
    stats.gamma(0.7, scale=3),
    stats.gumbel_r(1, 2),
    stats.halfcauchy(scale=2),
    stats.halfnorm(1, 2),
    stats.invgamma(3, scale=2),
    stats.laplace(1, 2),
    stats.logistic(1, 2),
    stats.lognorm(s=0.5, scale=2),
    stats.loguniform(1e-20, 10),
    stats.norm(1e6, 1e-2),
    stats.pareto(3),
    stats.rayleigh(1, 2),
    stats.reciprocal(1, 9),
    stats.skewnorm(3, 1, 2),
    stats.t(4, 1, 2),
    stats.truncnorm(-1, 2, 1, 2),
    stats.uniform(1, 2),
    stats.weibull_min(2, scale=3),
]
TORCH = [
    (dist.Beta(2.0, 0.7), stats.beta(2, 0.7)),
    (dist.Cauchy(0.1, 2.0), stats.cauchy(0.1, 2)),
    (dist.Chi2(3.0), stats.chi2(3)),
    (dist.Exponential(0.1), stats.expon(0, 10)),
    (dist.Gamma(2.0, 0.1), stats.gamma(2, 0, 10)),
    (dist.Gumbel(0.1, 2.0), stats.gumbel_r(0.1, 2)),
    (dist.HalfCauchy(0.3), stats.halfcauchy(0, 0.3)),
    (dist.HalfNormal(0.3), stats.halfnorm(0, 0.3)),
    (dist.InverseGamma(3.0, 0.3), stats.invgamma(3, 0, 0.3)),
    (dist.Laplace(0.1, 2.0), stats.laplace(0.1, 2)),
    (dist.LogNormal(0.1, 0.3), stats.lognorm(0.3, 0, np.exp(0.1))),
    (pyro_dist.Normal(0.1, 0.3), stats.norm(0.1, 0.3)),
    (dist.Pareto(2.0, 3.0), stats.pareto(3, 0, 2)),
    (dist.StudentT(4.0, 0.1, 2.0), stats.t(4, 0.1, 2)),
    (dist.Uniform(0.1, 0.3), stats.uniform(0.1, 0.2)),
    (dist.Weibull(3.0, 2.0), stats.weibull_min(2, 0, 3)),
    (pyro_dist.Logistic(0.1, 2.0), stats.logistic(0.1, 2)),
]


@pytest.mark.parametrize(("prior", "twin"), [(p, p) for p in SCIPY] + TORCH)
def test_marginals_are_scipys(prior, twin):
    u = np.array([[0.001], [0.2], [0.7], [0.999]])
    p = alone(tc.Parameter("a", prior))
    theta = p.prior_transform(u)
    np.testing.assert_allclose(theta, twin.ppf(u), rtol=1e-9)
    np.testing.assert_allclose(p.log_prior(theta), twin.logpdf(theta[:, 0]), atol=1e-7)
    assert np.isfinite(p.prior_transform([[0.0], [1.0]])).all()
    z = p.prior.bijection.inverse(torch.tensor(theta)).requires_grad_()
    back, log_jacobian = p.prior.bijection(z)
    np.testing.assert_allclose(back.detach(), theta, rtol=1e-9)
    np.testing.assert_allclose(log_jacobian.detach(), torch.autograd.grad(back.sum(), z)[0].log()[:, 0], atol=1e-9)


@pytest.mark.parametrize("bounds", [(30, 70), (52, np.inf), (-np.inf, 40), (110, 120)])
def test_truncation_is_renormalised_even_in_a_far_tail(bounds):
    p, twin = alone(normal("V", 50, 5, bounds=bounds)), stats.truncnorm(*((np.array(bounds) - 50) / 5), 50, 5)
    theta = p.prior_transform([[0.1], [0.9]])
    np.testing.assert_allclose(theta[:, 0], twin.ppf([0.1, 0.9]))
    np.testing.assert_allclose(p.log_prior(theta), twin.logpdf(theta[:, 0]))
    assert p.log_prior([np.clip(1e3 if bounds[1] < np.inf else 0, -1e9, 1e9)]) == -np.inf
    np.testing.assert_array_equal(p.bounds, [bounds])


def test_vectors_stack_with_scalars():
    a = tc.Parameter("a", stats.norm([1, 2], [3, 4]), shape=2)
    p = alone(a, tc.Parameter("u", bounds=(0, 4)), normal("c"))
    assert p.names == ["a[0]", "a[1]", "u", "c"]
    assert p.log_prior([0, 1, 2, 3]) == pytest.approx(
        stats.norm([1, 2, 0], [3, 4, 5]).logpdf([0, 1, 3]).sum() - np.log(4)
    )
    assert p.columns(a).tolist() == [0, 1]
    np.testing.assert_allclose(a.value.detach(), [1, 2])


@pytest.mark.parametrize("in_torch", [False, True])
def test_multivariate_normal(in_torch):
    mean, cov = np.array([1.0, 2.0]), np.array([[2.0, 1.2], [1.2, 1.0]])
    a, b, twin = tc.Parameter("a"), tc.Parameter("b"), stats.multivariate_normal(mean, cov)
    p = alone(
        a,
        b,
        priors=[([b, a], dist.MultivariateNormal(torch.tensor(mean), torch.tensor(cov)) if in_torch else twin)],
    )
    assert p.log_prior([0.5, 3.0]) == pytest.approx(twin.logpdf([3.0, 0.5]))
    np.testing.assert_allclose(
        p.prior_transform(stats.norm.cdf([1, -1]))[::-1], mean + np.linalg.cholesky(cov) @ [-1, 1]
    )
    assert np.isfinite(p.prior_transform([0.0, 1.0])).all()


def test_truncated_joint_prior_is_normalised_and_drawn_inside():
    params = [tc.Parameter(name, bounds=(0, np.inf)) for name in "ab"]
    twin = stats.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]])
    p = alone(*params, priors=[(params, twin)])
    quadrant = 1 / 4 + np.arcsin(0.5) / (2 * np.pi)
    assert p.log_prior([1.0, 2.0]) == pytest.approx(twin.logpdf([1, 2]) - np.log(quadrant), abs=1e-4)
    assert (p.sample_prior(100, seed=0) > 0).all()
    with pytest.raises(tc.InputError, match="cut by their bounds"):
        p.prior_transform([0.5, 0.5])


def test_a_distribution_without_a_quantile_function():
    mixture = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([-2.0, 3.0]), 1.0))
    p = alone(tc.Parameter("a", mixture))
    x = np.linspace(-10, 10, 401)
    assert integrate.trapezoid(np.exp(p.log_prior(x[:, None])), x) == pytest.approx(1)
    assert (
        stats.kstest(
            p.sample_prior(2000, seed=0)[:, 0], lambda x: (stats.norm.cdf(x + 2) + stats.norm.cdf(x - 3)) / 2
        ).pvalue
        > 1e-4
    )


class Hierarchy:
    def logpdf(self, v):
        return dist.Normal(0.0, v[1].exp()).log_prob(v[0]) + dist.Normal(0.0, 1.0).log_prob(v[1])

    def prior_transform(self, u):
        child, log_tau = stats.norm.ppf(u)
        return np.array([child * np.exp(log_tau), log_tau])


def test_a_hyperparameter_known_only_to_a_joint_prior_is_a_column():
    child, log_tau = tc.Parameter("child"), tc.Parameter("log_tau")
    p = alone(child, priors=[([child, log_tau], Hierarchy())])
    assert p.names == ["child", "log_tau"]
    assert p.log_prior([1.0, 0.3]) == pytest.approx(stats.norm.logpdf([1.0, 0.3], 0, [np.exp(0.3), 1]).sum())
    np.testing.assert_allclose(p.prior_transform(stats.norm.cdf([2, 1])), [2 * np.e, 1])


def test_a_joint_prior_may_branch_on_its_values():
    def logpdf(v):
        return -((v[0] - v[1]) ** 2) if v[0] > v[1] else -(v[1] ** 4)

    params = [tc.Parameter("a"), tc.Parameter("b")]
    p = alone(*params, priors=[(params, SimpleNamespace(logpdf=logpdf))])
    theta = torch.tensor([[3.0, 1.0], [1.0, 2.0]], dtype=torch.float64, requires_grad=True)
    values = p.log_prior(theta)
    np.testing.assert_allclose(values.detach(), [-4, -16])
    np.testing.assert_allclose(torch.autograd.grad(values.sum(), theta)[0], [[-4, 4], [0, -32]])
    assert "joint prior of 'a', 'b' runs one row at a time" in repr(p)


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_joint_prior_may_not_lose_a_gradient():
    params = [tc.Parameter("a"), tc.Parameter("b")]
    with pytest.raises(tc.InputError, match=r"joint prior .* in v\[1\] is not its slope"):
        alone(*params, priors=[(params, SimpleNamespace(logpdf=lambda v: -(v[0] ** 2) - math.cosh(v[1])))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior": stats.norm(0, -1)}, "invalid arguments"),
        ({"prior": stats.norm}, "frozen SciPy"),
        ({"prior": stats.poisson(3)}, "no differentiable form"),
        ({"prior": dist.Poisson(3.0)}, "continuous"),
        ({"prior": stats.expon(), "bounds": (-2, -1)}, "no mass"),
        ({"bounds": (2, 1)}, "lower < upper"),
        ({"bounds": (0, 1), "value": 2}, "outside its bounds"),
        ({"prior": stats.norm([0, 1], 1)}, "shape="),
    ],
)
def test_bad_parameters_are_named(options, message):
    with pytest.raises(tc.InputError, match=f"'depth'.*{message}"):
        tc.Parameter("depth", **options)


def test_a_shape_may_be_counted_by_numpy():
    groups = np.array([0, 2, 1, 2])
    assert tc.Parameter("effects", stats.norm(), shape=groups.max() + 1).shape == (3,)
