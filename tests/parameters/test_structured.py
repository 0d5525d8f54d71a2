"""Priors that depend on other parameters, that live on something else than a box, or that are not what they seem."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import simple
import torch
from pyro import poutine
from pyro.distributions.transforms import OrderedTransform
from scipy import stats

import torchcal as tc


def problem_of(*params, **options):
    """Its likelihood is flat."""
    model = tc.Model(lambda x, *values: 0 * values[0].sum(), params)
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset([0.0], [0.0], 1.0), model)])], **options)


def hyperparameters():
    return tc.Parameter("mu", stats.norm(1, 2)), tc.Parameter("tau", stats.halfnorm(0, 1))


def test_a_hierarchy_has_its_density_draws_and_sites():
    mu, tau = hyperparameters()
    problem = problem_of(tc.Parameter("a", lambda mu, tau: dist.Normal(mu, tau), given=[mu, tau], shape=2))
    assert problem.names == ["a[0]", "a[1]", "mu", "tau"] and "Normal given mu, tau" in repr(problem)
    theta = np.array([0.5, 1.5, 0.75, 0.4])
    expected = (
        stats.norm(0.75, 0.4).logpdf(theta[:2]).sum() + stats.norm(1, 2).logpdf(0.75) + stats.halfnorm.logpdf(0.4)
    )
    assert problem.log_prior(theta) == pytest.approx(expected)
    values = {"a": torch.tensor(theta[:2]), "mu": torch.tensor(theta[2]), "tau": torch.tensor(theta[3])}
    trace = poutine.trace(poutine.condition(problem.pyro_model, values)).get_trace()
    assert float(trace.log_prob_sum()) == pytest.approx(problem.log_posterior(theta))
    for draws in (problem.sample_prior(2000, 0), problem.prior_transform(np.random.default_rng(0).random((2000, 4)))):
        assert stats.kstest((draws[:, 0] - draws[:, 2]) / draws[:, 3], "norm").pvalue > 1e-4


def test_bounds_cut_a_conditional_prior_with_its_own_normalisation():
    mu, tau = hyperparameters()
    problem = problem_of(tc.Parameter("a", lambda mu, tau: dist.Normal(mu, tau), (0, None), given=[mu, tau]))
    expected = stats.truncnorm(1, np.inf, -0.5, 0.5).logpdf(0.3) + stats.norm(1, 2).logpdf(-0.5)
    assert problem.log_prior([0.3, -0.5, 0.5]) == pytest.approx(expected + stats.halfnorm.logpdf(0.5))


def every_kind():
    mu, tau = hyperparameters()
    root = tc.Parameter("root", dist.LKJCholesky(2, 2.0), shape=(2, 2))
    return [
        tc.Parameter("below", lambda tau: dist.Uniform(0.0, tau), given=tau),
        tc.Parameter("size", lambda mu, tau: dist.LogNormal(mu, tau), given=[mu, tau]),
        tc.Parameter(
            "pair", lambda r, t: dist.MultivariateNormal(torch.zeros(2), scale_tril=t * r), given=[root, tau], shape=2
        ),
        tc.Parameter("w", lambda tau: dist.Dirichlet(1 + tau * torch.ones(3)), given=tau, shape=3),
        tc.Parameter("cov", torch.distributions.Wishart(torch.tensor(5.0), torch.eye(2)), shape=(2, 2)),
        tc.Parameter(
            "cuts",
            dist.TransformedDistribution(dist.Normal(torch.zeros(2), 1).to_event(1), OrderedTransform()),
            shape=2,
        ),
    ]


def test_the_map_from_unconstrained_coordinates_has_its_inverse_and_jacobian():
    from torchcal.parameters.centring import Centring

    problem = problem_of(*every_kind())
    hierarchy = problem.prior.bijection
    generator = torch.Generator().manual_seed(0)
    z, precision, centre = torch.randn(3, hierarchy.ndim, generator=generator, dtype=torch.float64)
    centring = Centring(precision.square() * torch.tensor(hierarchy.centrable), centre)
    theta, log_jacobian = hierarchy(z, centring)
    torch.testing.assert_close(centring.standardised(hierarchy.frames(theta[None]))[0], z)
    implied = {"w[2]", "cov[0,1]", "root[0,0]", "root[0,1]", "root[1,1]"}
    free = [i for i, name in enumerate(problem.names) if name not in implied]
    slopes = torch.autograd.functional.jacobian(lambda z: hierarchy(z, centring)[0][free], z)
    assert float(log_jacobian) == pytest.approx(float(slopes.slogdet()[1]))
    assert np.isfinite(problem.log_prior(problem.sample_prior(20, 0))).all()


def test_a_simplex_is_fitted_and_has_a_mode():
    w = tc.Parameter("w", dist.Dirichlet(torch.tensor([2.0, 3.0, 5.0])), shape=3)
    problem = problem_of(w)
    posterior = tc.sample(problem, seed=0, ess=1000)
    exact = stats.dirichlet([2, 3, 5])
    assert (np.abs(posterior["w"].mean(0) - exact.mean()) < 4.5 * (exact.var() / 1000) ** 0.5).all()
    assert abs(posterior.log_z - stats.norm.logpdf(0)) < 4.5 * posterior.log_z_err
    mode = tc.find_map(problem)
    np.testing.assert_allclose(mode.theta, np.array([1, 2, 4]) / 7, atol=1e-6)
    np.testing.assert_allclose(mode.covariance.sum(0), 0, atol=1e-9)
    assert problem.log_prior([0.5, 0.5, 0.5]) == -np.inf


def test_what_takes_z_for_theta_refuses_a_hierarchy():
    mu, tau = hyperparameters()
    problem = problem_of(tc.Parameter("a", dist.Normal, given=[mu, tau]))
    with pytest.raises(tc.InputError, match="given="):
        tc.empirical_bayes(problem, [tau])
    with pytest.raises(tc.InputError, match="given="):
        tc.sample_together([problem], fixed={mu: np.zeros(1)})


def test_a_held_value_stays_on_its_support_and_is_saved():
    w, other = (tc.Parameter("w", dist.Dirichlet(torch.ones(3)), shape=3) for _ in range(2))
    w.assign([0.25, 0.25, 0.5])
    other.load_state_dict(w.state_dict())
    np.testing.assert_allclose(other.value.detach(), [0.25, 0.25, 0.5])
    with pytest.raises(tc.InputError, match="support"):
        w.assign([0.5, 0.5, 0.5])


@pytest.mark.parametrize("prior", [dist.VonMises(1.0, 2.0), stats.vonmises(2, loc=1)])
@pytest.mark.parametrize(("bounds", "start"), [((None, None), 1 - math.pi), ((0, 2 * math.pi), 0)])
def test_a_circular_prior_has_one_turn(prior, bounds, start):
    problem = problem_of(tc.Parameter("phase", prior, bounds))
    np.testing.assert_allclose(problem.bounds, [[start, start + 2 * math.pi]], atol=1e-12)
    grid = np.linspace(*problem.bounds[0], 501)
    assert np.trapezoid(np.exp(problem.log_prior(grid[:, None])), grid) == pytest.approx(1, abs=1e-6)
    assert (
        stats.kstest(
            (problem.sample_prior(1000, 0)[:, 0] + math.pi - 1) % (2 * math.pi), stats.vonmises(2, loc=math.pi).cdf
        ).pvalue
        > 1e-4
    )


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda mu: tc.Parameter("a", dist.Normal(2 * mu.value, 1.0)), "frozen.*given="),
        (lambda mu: tc.Parameter("a", stats.norm(0, mu.value)), "frozen"),
        (lambda mu: tc.Parameter("a", bounds=(0, mu.value)), "frozen"),
        (lambda mu: problem_of(a := tc.Parameter("a"), priors=[([a], dist.Normal(mu.value, 1.0))]), "frozen"),
        (lambda mu: tc.Parameter("a", lambda mu: dist.Normal(mu, 1.0)), "needs them in given="),
        (lambda mu: tc.Parameter("a", dist.Normal(0.0, 1.0), given=mu), "is a function of those values"),
        (lambda mu: tc.Parameter("a", lambda mu: stats.norm(mu, 1), given=mu), "torch or Pyro distribution"),
        (lambda mu: tc.Parameter("a", lambda tau, mu: dist.Normal(mu, tau), given=hyperparameters()), "reorder"),
        (lambda mu: tc.Parameter("a", lambda mu: dist.Normal(0.0, -mu), given=mu), "zero or negative"),
        (lambda mu: tc.Parameter("a", lambda mu: dist.Poisson(mu), given=mu), "discrete"),
        (lambda mu: tc.Parameter("a", dist.Dirichlet(torch.ones(3))), "set shape="),
        (lambda mu: tc.Parameter("a", dist.Normal(1.7e9, 10.0)), "float32.*SciPy"),
        (lambda mu: tc.Parameter("a", dist.Uniform(59000.11, 59000.13)), "float32"),
    ],
)
def test_a_prior_that_is_not_what_it_seems_is_refused(declare, message):
    with pytest.raises(tc.InputError, match=message):
        declare(hyperparameters()[0])


def test_float32_that_holds_the_width_is_taken():
    assert tc.Parameter("a", dist.Normal(1000.25, 0.01)).value.item() == 1000.25
    assert tc.Parameter("a", dist.Normal(torch.tensor(1.7e9, dtype=torch.float64), 10.0)).value.item() == 1.7e9


def test_derived_quantities_are_columns_of_the_posterior(tmp_path):
    comparison = simple.comparison()
    m, b = comparison.model.params
    derived = [tc.Derived("zero", lambda m, b: -b / m, [m, b]), tc.Derived("both", lambda m: [math.exp(m), 1], m)]
    problem = tc.Problem([tc.Constraint([comparison])], derived=derived)
    tc.sample(problem, seed=0, ess=200).save(tmp_path / "fit.nc")
    posterior = tc.Posterior.load(tmp_path / "fit.nc")
    assert posterior.names == ["m", "b", "zero", "both[0]", "both[1]"] and posterior.ess >= 200
    np.testing.assert_allclose(posterior["zero"], -posterior["b"] / posterior["m"])
    np.testing.assert_allclose(posterior["both[0]"], np.exp(posterior["m"]))
    np.testing.assert_array_equal(problem.chi2(posterior.samples), problem.chi2(posterior.samples[:, :2]))
    assert tc.predictive.predictive_draws(problem, posterior, seed=0).shape == (len(posterior.samples), 4)
    with pytest.raises(tc.InputError, match="a name of its own"):
        tc.Problem([tc.Constraint([comparison])], derived=tc.Derived("m", lambda b: b, b))


def test_given_values_in_the_wrong_order_are_refused_where_two_names_show_it():
    def declare(*names):
        given = [tc.Parameter(name, bounds=(1, 2)) for name in names]
        return tc.Parameter("a", lambda nu, mu, tau: dist.StudentT(nu, mu, tau), given=given)

    for names in (["nu", "tau", "mu"], ["nu", "tau", "mean"], ["mu", "tau", "freedom"]):
        with pytest.raises(tc.InputError, match="passed by position"):
            declare(*names)
    for names in (["nu", "mean", "tau"], ["freedom", "tau", "width"]):
        assert [p.name for p in declare(*names).given] == names
