import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import simple
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from scipy import stats
from simple import Y_ERR, X, Y, normal

import torchcal as tc
from torchcal import terms as T
from torchcal.inference.convergence import diagnostic


@pytest.fixture(autouse=True)
def isolated():
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def traced(model, values, *args, **kwargs):
    trace = poutine.trace(poutine.condition(model, values)).get_trace(*args, **kwargs)
    trace.compute_log_prob()
    return trace


class Ridge:
    def logpdf(self, v):
        return -0.5 * v[0] ** 2 - 0.5 * (v[1] - v[0]) ** 2 - np.log(2 * np.pi)


class DrawnRidge(Ridge):
    def prior_transform(self, u):
        return np.cumsum(stats.norm.ppf(u))


def everything(ridge=DrawnRidge):
    """Every kind of prior and of constraint."""
    m, b, c, d = (tc.Parameter(name) for name in "mbcd")
    w = tc.Parameter("w", stats.norm([0, 1], 2), bounds=([-np.inf, 0], None), shape=2)
    s = tc.Parameter("s", dist.LogNormal(-2.0, 0.3))
    model = tc.Model(lambda x, m, b, c, d, w: 20 + m * x + b + (c + d) / 10 + w.sum() / x, [m, b, c, d, w])
    comparisons = [
        simple.comparison(20 + Y, model=model, space=space) for space in (None, tc.transforms.log, None, None)
    ]
    heavy = tc.Constraint(comparisons[2], [T.offset(s, log=False)], tc.StudentT())
    constraints = [
        tc.Constraint(comparisons[0], weight=0.5).masked_where(lambda x: x > 1),
        heavy.masked_where(lambda x: x < 3).complement(),
        tc.Constraint([comparisons[1], comparisons[3]], [T.noise_fraction(s, log=False)], weight=0.5),
    ]
    joint = stats.multivariate_normal([1, 2], [[1, 0.8], [0.8, 1]])
    return tc.Problem(constraints, [([b, m], joint), ([c, d], ridge())])


def sites_at(problem, theta):
    return {p.name: tensor(theta[..., problem.columns(p)]).reshape(theta.shape[:-1] + p.shape) for p in problem.params}


def test_the_trace_has_the_problems_density_under_any_batch():
    problem = everything()
    theta = problem.sample_prior(6, seed=0).reshape(3, 2, -1)
    one = traced(problem.pyro_model, sites_at(problem, theta[0, 0]))
    assert float(one.log_prob_sum()) == pytest.approx(problem.log_posterior(theta[0, 0]))
    assert float(one.nodes["w"]["log_prob"]) == pytest.approx(
        stats.norm(0, 2).logpdf(theta[0, 0, 4]) + stats.truncnorm(-0.5, np.inf, 1, 2).logpdf(theta[0, 0, 5])
    )

    def plated(**options):
        with pyro.plate("a", 2), pyro.plate("z", 3):
            problem.pyro_model(**options)

    for options in ({}, {"y": one.nodes["y"]["value"].expand(2, -1).clone()}):
        nodes = traced(plated, sites_at(problem, theta), **options).nodes
        total = sum(nodes[name]["log_prob"] for name in [*sites_at(problem, theta), "y"])
        np.testing.assert_allclose(total, problem.log_posterior(theta))
    outside = sites_at(problem, theta[0, 0]) | {"w": tensor([0.0, -1.0])}
    assert traced(problem.pyro_model, outside).log_prob_sum() == -np.inf


@pytest.mark.parametrize(("parallel", "n"), [(True, 4000), (False, 100)])
def test_predictive_draws_from_joint_truncated_and_custom_priors(parallel, n):
    draws = {k: v.numpy() for k, v in Predictive(everything().pyro_model, num_samples=n, parallel=parallel)().items()}
    assert draws["y"].shape == (n, 13)
    for values, distribution in [
        (draws["w"][:, 1], stats.truncnorm(-0.5, np.inf, 1, 2)),
        (draws["m"] - draws["b"], stats.norm(1, 0.4**0.5)),
        (draws["d"] - draws["c"], stats.norm()),
    ]:
        assert stats.kstest(values, distribution.cdf).pvalue > 1e-4


def test_a_prior_that_cannot_be_drawn_from_starts_a_sampler_but_predicts_nothing():
    problem = everything(Ridge)
    assert poutine.trace(problem.pyro_model).get_trace().log_prob_sum().isfinite()
    assert Predictive(problem.pyro_model, num_samples=2)()["c"].isnan().all()
    samples = sites_at(problem, everything().sample_prior(2, seed=0))
    assert Predictive(problem.pyro_model, samples)()["y"].isfinite().all()


def test_predictive_draws_new_y_given_the_fitted_points():
    constraint = tc.Constraint(simple.comparison(), T.offset(magnitude=0.5)).masked_where(lambda x: x < 3)
    n, cov = 4000, np.diag(Y_ERR**2) + 0.25
    samples = {"m": torch.full((n,), 2.0), "b": torch.full((n,), 1.0)}
    y = Predictive(tc.Problem([constraint.complement()]).pyro_model, samples, parallel=True)()["y"].numpy()
    gain = cov[2:, :2] @ np.linalg.inv(cov[:2, :2])
    mean, spread = 2 * X[2:] + 1 + gain @ (Y - 2 * X - 1)[:2], cov[2:, 2:] - gain @ cov[:2, 2:]
    white = np.linalg.solve(np.linalg.cholesky(spread), (y - mean).T)
    assert np.abs(white.mean(1)).max() < 4 / n**0.5
    assert np.abs(np.cov(white) - np.eye(2)).max() < 4 * (2 / n) ** 0.5


def test_twice_under_scope_with_a_shared_parameter():
    problem = simple.problem()

    def model():
        m = pyro.sample("m", dist.Normal(0.0, 1.0))
        for prefix, key in (("a", "m"), ("b", problem.params[0])):
            with scope(prefix=prefix):
                problem.pyro_model(given={key: m}, subsample_size=1)

    trace = traced(model, {"m": torch.tensor(2.0), "a/b": tensor(0.1), "b/b": tensor(0.2)})
    assert set(trace.observation_nodes) == {"m", "a/b", "b/b", "a/y", "b/y"}
    exact = sum(stats.norm(2 * X + b, Y_ERR).logpdf(Y).sum() + stats.norm(0, 5).logpdf(b) for b in (0.1, 0.2))
    assert float(trace.log_prob_sum()) == pytest.approx(exact + stats.norm.logpdf(2))


def test_kernels_bring_their_default_priors_and_numbered_names():
    model = simple.line()
    problem = tc.Problem(
        [tc.Constraint(simple.comparison(model=model), T.kernel(ScaleKernel(RBFKernel()))) for _ in range(2)]
    )
    theta = problem.sample_prior(1, seed=0)[0]
    trace = traced(problem.pyro_model, dict(zip(problem.names, tensor(theta), strict=True)), subsample_size=2)
    assert float(trace.log_prob_sum()) == pytest.approx(problem.log_posterior(theta))


def test_a_problem_that_has_moved_or_has_no_parameters():
    problem = simple.problem()
    assert problem.pyro_model()["m"].dtype == torch.float64
    assert problem.float().pyro_model()["m"].dtype == torch.float32
    fixed = simple.problem(simple.comparison(model=tc.Model(lambda x: 2 * x)))
    assert float(traced(fixed.pyro_model, {}).log_prob_sum()) == pytest.approx(stats.norm(2 * X, Y_ERR).logpdf(Y).sum())


def assert_mean(draws, mean, error=0.0):
    chain = np.asarray(draws).reshape(1, len(draws), -1)
    assert (np.abs(chain.mean((0, 1)) - mean) < 4 * np.hypot(diagnostic("mcse", chain), error)).all()


def test_a_hierarchical_program_under_nuts_matches_tc_sample():
    x, slopes = X - X.mean(), np.array([1.5, 2.0, 2.8])
    y = slopes[:, None] * x + np.array([0.3, -0.2, 0.1, -0.4])
    one = tc.Problem([tc.Constraint(tc.Comparison(tc.Dataset(x, y[0], 1.0), tc.Model(torch.mul, [normal("m")])))])

    def program():
        mu = pyro.sample("mu", dist.Normal(tensor(0.0), 2.0))
        with pyro.plate("labs", 3):
            one.pyro_model(given={"m": pyro.sample("m", dist.Normal(mu, 1.0))}, y=y)

    mu, each = tc.Parameter("mu"), [tc.Parameter(f"m{i}") for i in range(3)]
    comparisons = [
        tc.Comparison(tc.Dataset(x, row, 1.0), tc.Model(torch.mul, [m])) for row, m in zip(y, each, strict=True)
    ]
    prior = stats.multivariate_normal(np.zeros(4), 4 + np.diag([1.0, 1, 1, 0]))
    ours = tc.sample(tc.Problem([tc.Constraint(comparisons)], [([*each, mu], prior)]), "laplace", seed=0)
    mcmc = MCMC(NUTS(program), 250, 80, disable_progbar=True)
    mcmc.run()
    draws = np.column_stack([mcmc.get_samples()[name] for name in ("m", "mu")])
    assert_mean(draws, ours.statistics["mean"], ours.statistics["mcse"])
    assert_mean((draws - ours.statistics["mean"]) ** 2, ours.statistics["sd"] ** 2)


def test_stock_nuts_on_a_truncated_posterior_in_odd_units():
    a = tc.Parameter("a", bounds=(1e-9, 9e-9))
    model = tc.Model(lambda x, a: a + 0 * x, [a])
    problem = tc.Problem([tc.Constraint(tc.Comparison(tc.Dataset([0.0], [1e-9], 1e-9), model))])
    mcmc = MCMC(NUTS(problem.pyro_model), 250, 50, disable_progbar=True)
    mcmc.run()
    assert_mean(mcmc.get_samples()["a"] * 1e9, 1 + (2 / np.pi) ** 0.5)


def test_svi_with_vectorised_particles_finds_the_exact_posterior():
    problem, (mean, cov, log_z) = simple.problem(), simple.exact()
    guide, elbo = autoguide.AutoMultivariateNormal(problem.pyro_model), Trace_ELBO(32, vectorize_particles=True)
    svi = SVI(problem.pyro_model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.993}), elbo)
    losses = [svi.step() for _ in range(500)]
    assert -np.mean(losses[-50:]) == pytest.approx(log_z, abs=0.1)  # the gap is the guide's KL divergence
    assert np.abs(([float(guide.median()[name]) for name in "mb"] - mean) / np.diag(cov) ** 0.5).max() < 0.45


@pytest.mark.parametrize("kind", ["AutoNormal", "AutoDelta", "AutoLowRankMultivariateNormal", "AutoNormalMessenger"])
def test_autoguides_improve_on_every_kind_of_site(kind):
    problem = everything()
    guide = getattr(autoguide, kind)(problem.pyro_model)
    svi = SVI(problem.pyro_model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO(8, vectorize_particles=True))
    losses = [svi.step() for _ in range(15)]
    assert np.isfinite(losses).all() and losses[-1] < losses[0]


def test_subsampling_is_unbiased_and_calls_only_the_chosen_models():
    calls, m, s = [], normal("m"), normal("s", -1, 1)

    def compared(i):
        return simple.comparison(Y + i / 10, model=tc.Model(lambda x, m: calls.append(i) or m * x, [m]))

    c = [compared(i) for i in range(7)]
    scaled = tc.Term(lambda c: c.x / c.y.max(), kind="diag")
    problem = tc.Problem(
        [
            tc.Constraint(c[:3], [T.noise(s), T.offset(s, on=[c[0], c[2]])]).masked_where(lambda x: x < 3).complement(),
            tc.Constraint(c[3:5], [scaled], weight=0.3),
            tc.Constraint(c[5:], likelihood=tc.StudentT(4)),
        ]
    )
    values, scores, called = {"m": tensor(2.0), "s": tensor(-1.0)}, {}, {}
    y = traced(problem.pyro_model, values, subsample_size=1).nodes["y"]["value"].clone()
    for i in range(5):
        calls.clear()
        chosen = values | {"y_parts": torch.tensor([i])}
        scores[i] = float(traced(problem.pyro_model, chosen, subsample_size=1).nodes["y"]["log_prob"])
        called[i] = sorted(calls)
        assert float(traced(problem.pyro_model, chosen, None, y, 1).nodes["y"]["log_prob"]) == pytest.approx(scores[i])
    assert list(called.values()) == [[0, 2], [1], [3, 4], [3, 4], [5, 6]]
    assert np.mean(list(scores.values())) == pytest.approx(problem.log_likelihood([2.0, -1.0]))
    guide = autoguide.AutoNormal(problem.pyro_model)
    svi = SVI(problem.pyro_model, guide, pyro.optim.Adam({}), Trace_ELBO(4, vectorize_particles=True))
    assert np.isfinite([svi.step(subsample_size=2) for _ in range(3)]).all()
    with pytest.raises(NotImplementedError, match="subsample"):
        MCMC(NUTS(problem.pyro_model), 1, disable_progbar=True).run(subsample_size=2)


def test_likelihoods_give_pyro_distributions():
    cov, means = np.diag(Y_ERR**2) + 0.1, tensor(np.array([2 * X, 2.1 * X]))
    gaussian, student = (
        tc.Gaussian().distribution(means, cov),
        tc.StudentT().distribution(means[0], cov, tensor([3, 9])),
    )
    assert gaussian.batch_shape == student.batch_shape == (2,) and gaussian.event_shape == (4,)
    np.testing.assert_allclose(
        gaussian.log_prob(tensor(Y)), [stats.multivariate_normal(m, cov).logpdf(Y) for m in means]
    )
    np.testing.assert_allclose(
        student.log_prob(tensor(Y)), [stats.multivariate_t(2 * X, cov, nu).logpdf(Y) for nu in (3, 9)]
    )
    with pyro.plate("replicas", 2000, dim=-2):
        residuals = (pyro.sample("y", student)[:, 0] - means[0]).numpy()
    distances = np.einsum("ni,ij,nj->n", residuals, np.linalg.inv(cov), residuals)
    assert stats.kstest(distances / 4, stats.f(4, 3).cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {"k": 1.0}}, "not one of the parameters"),
        ({"given": {"m": 1.0}}, "share their prior"),
        ({"given": {"w": 1.0}}, r"ends in \(2,\)"),
        ({"y": np.ones(3)}, r"ends in \(13,\)"),
        ({"subsample_size": 0}, "whole number"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tc.InputError, match=message):
        everything().pyro_model(**options)
