import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from scipy import stats
from simple import normal

import torchcal as tc
from torchcal import terms as T

X, Y, TRIALS = np.array([1.0, 2, 3, 4, 5]), np.array([0.0, 2, 1, 5, 4]), np.array([9, 9, 8, 7, 9])
UPPER, LOWER = X == 1, X == 5


def mixture(mean, fraction, bad):
    return np.logaddexp(np.log1p(-fraction) + stats.norm(mean, 0.8).logpdf(Y), np.log(fraction) + bad.logpdf(Y))


# For each: the likelihood, the errors, the model's link, and SciPy's log density at the linear predictor.
CASES = {
    "poisson": (tc.Poisson, None, torch.exp, lambda m: stats.poisson(np.exp(m)).logpmf(Y)),
    "binomial": (
        lambda: tc.Binomial(TRIALS),
        None,
        torch.sigmoid,
        lambda m: stats.binom(TRIALS, stats.logistic.cdf(m)).logpmf(Y),
    ),
    "logits": (
        lambda: tc.Binomial(TRIALS, logits=True),
        None,
        None,
        lambda m: stats.binom(TRIALS, stats.logistic.cdf(m)).logpmf(Y),
    ),
    "censored": (
        lambda: tc.Censored(UPPER, LOWER),
        0.8,
        None,
        lambda m: np.select(
            [UPPER, LOWER], [stats.norm(m, 0.8).logcdf(Y), stats.norm(m, 0.8).logsf(Y)], stats.norm(m, 0.8).logpdf(Y)
        ),
    ),
    "student": (lambda: tc.PointwiseStudentT(6.0), 0.8, None, lambda m: stats.t(6, m, 0.8).logpdf(Y)),
    "mixture": (lambda: tc.Mixture(0.1, 3.0), 0.8, None, lambda m: mixture(m, 0.1, stats.norm(m, 2.4))),
    "mixture in x": (
        lambda: tc.Mixture(tc.Model(lambda x: x / 10), 3.0, nu=6.0),
        0.8,
        None,
        lambda m: mixture(m, X / 10, stats.t(6, m, 2.4)),
    ),
    "any": (
        lambda: tc.Pointwise(lambda ym, sd, k: torch.distributions.Laplace(ym, k * sd), k=X),
        0.8,
        None,
        lambda m: stats.laplace(m, 0.8 * X).logpdf(Y),
    ),
}


def constraint(name, **options):
    likelihood, y_err, link, _ = CASES[name]
    model = tc.Model(lambda x, a: a * x if link is None else link(a * x), [normal("a", 0, 1)])
    return tc.Constraint([tc.Comparison(tc.Dataset(X, Y, y_err), model)], likelihood=likelihood(), **options)


@pytest.mark.parametrize("name", CASES)
def test_values_are_scipys_far_into_the_tails_with_right_gradients(name):
    problem = tc.Problem([constraint(name)])
    theta = np.array([0.3, -40.0, *([1.5] if "binom" in name or name == "logits" else [60.0])])[:, None]
    theta = np.vstack([theta, [[-1e4], [1e4]]]) if CASES[name][1] else theta
    expected = np.array([CASES[name][3](a * X) for a in theta[:, 0]])
    if name == "any":  # SciPy's Laplace density underflows
        expected[-2:] = -np.abs(theta[-2:] * X - Y) / (0.8 * X) - np.log(1.6 * X)
    np.testing.assert_allclose(problem.pointwise_log_likelihood(theta), expected, rtol=1e-10, atol=1e-14)
    np.testing.assert_allclose(problem.log_likelihood(theta), expected.sum(1), rtol=1e-10)
    assert torch.autograd.gradcheck(
        problem.log_likelihood, torch.tensor(theta, requires_grad=True), eps=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("name", CASES)
def test_masks_weights_and_pyro(name):
    fit, expected = constraint(name, weight=0.5).masked_where(lambda x: x != 3), CASES[name][3](0.3 * X)
    problem = tc.Problem([fit])
    assert tc.Problem([fit.complement()]).log_likelihood([0.3]) == pytest.approx(expected[2] / 2)
    trace = poutine.trace(
        poutine.condition(problem.pyro_model, {"a": torch.tensor(0.3, dtype=torch.float64)})
    ).get_trace()
    assert trace.log_prob_sum().item() == pytest.approx(np.delete(expected, 2).sum() / 2 + stats.norm.logpdf(0.3))
    assert Predictive(problem.pyro_model, num_samples=3)()["y"].shape == (3, 4)


MOMENTS = {
    "poisson": stats.poisson(np.exp(0.3 * X)).stats(),
    "binomial": stats.binom(TRIALS, stats.logistic.cdf(0.3 * X)).stats(),
    "logits": stats.binom(TRIALS, stats.logistic.cdf(0.3 * X)).stats(),
    "censored": (0.3 * X, 0.64),
    "student": (0.3 * X, 0.64 * 1.5),
    "mixture": (0.3 * X, 0.64 * (0.9 + 0.1 * 9)),
    "mixture in x": (0.3 * X, 0.64 * (1 - X / 10 + X / 10 * 9 * 1.5)),
    "any": (0.3 * X, 2 * 0.64 * X**2),
}


@pytest.mark.parametrize("name", CASES)
def test_predictive_draws(name):
    draws = tc.predictive.predictive_draws(tc.Problem([constraint(name)]), [0.3], n_rep=20_000, seed=0)
    mean, variance = MOMENTS[name]
    for values, expected in ((draws, mean), ((draws - mean) ** 2, variance)):
        assert (np.abs(values.mean(0) - expected) < 5 * stats.sem(values)).all()


@pytest.mark.parametrize(
    "method", ["tempered", *(pytest.param(m, marks=pytest.mark.slow) for m in ("hmc", "nuts", "svi", "laplace"))]
)
@pytest.mark.parametrize("name", ["poisson", "binomial", "censored", "student", "mixture"])
def test_every_sampler(name, method):
    grid = np.linspace(-2, 3, 1001)
    weights = np.exp([CASES[name][3](a * X).sum() for a in grid]) * stats.norm.pdf(grid)
    posterior = tc.sample(tc.Problem([constraint(name)]), method, seed=0, ess=400)
    assert abs(posterior["a"].mean() - np.average(grid, weights=weights)) < 5 * posterior["a"].std() / 400**0.5


def test_inferred_settings_reach_their_places():
    """The prediction is 0.5 x, and the other columns are the likelihood's own."""
    mean = 0.5 * X
    cuts = tc.Parameter("cuts", stats.norm(), shape=5)
    categories = np.diff(stats.logistic.cdf(np.r_[-np.inf, 0:5, np.inf] - mean[:, None]))
    for likelihood, y_err, values, expected in [
        (tc.Mixture(), 0.8, [0.2, 4.0], mixture(mean, 0.2, stats.norm(mean, 3.2))),
        (tc.PointwiseStudentT(), 0.8, [3.0], stats.t(3, mean, 0.8).logpdf(Y)),
        (tc.NegativeBinomial(), None, [3.0], stats.nbinom(3, 3 / (3 + mean)).logpmf(Y)),
        (tc.Ordered(cuts), None, [3, 0, 4, 1, 2], np.log(categories[range(5), Y.astype(int)])),
    ]:
        np.testing.assert_allclose(build(likelihood, y_err=y_err).pointwise_log_likelihood([0.5, *values]), expected)


def test_a_rate_of_zero_and_a_negative_one():
    model = tc.Model(lambda x, a: a * x, [normal("a")])
    problem = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset([0, 1], [0, 0]), model)], likelihood=tc.Poisson())])
    theta = torch.tensor([[2.0], [-1.0]], dtype=torch.float64, requires_grad=True)
    values = problem.log_likelihood(theta)
    assert values.tolist() == [-2, -np.inf]
    assert torch.autograd.grad(values[0], theta)[0].tolist() == [[-1], [0]]


def test_limits_in_a_decreasing_space_have_no_jacobian():
    comparison = tc.Comparison(
        tc.Dataset([1, 2], [2.0, 4.0], 0.5), tc.Model(lambda x, a: a * x, [normal("a")]), lambda y: -3 * y
    )
    problem = tc.Problem([tc.Constraint([comparison], likelihood=tc.Censored(upper=[True, False]))])
    expected = stats.norm(1.5, 0.5).logcdf(2) + stats.norm(3, 0.5).logpdf(4)
    assert problem.log_likelihood([1.5]) + problem.log_jacobian() == pytest.approx(expected)


def test_likelihoods_are_pyro_distributions():
    mean = torch.tensor(X)
    assert tc.Poisson().distribution(mean).log_prob(torch.tensor(Y)).item() == pytest.approx(
        stats.poisson(X).logpmf(Y).sum()
    )
    found = tc.PointwiseStudentT(4.0).distribution(mean, np.diag(X**2)).log_prob(torch.tensor(Y))
    assert found.item() == pytest.approx(stats.t(4, X, X).logpdf(Y).sum())


def build(likelihood, y=Y, y_err=None, terms=(), space=None):
    comparison = tc.Comparison(tc.Dataset(X, y, y_err), tc.Model(lambda x, a: a * x, [normal("a")]), space)
    return tc.Problem([tc.Constraint([comparison], terms, likelihood)])


REFUSED = {
    "scores each point alone.*offset": lambda: build(tc.Mixture(), y_err=1, terms=[T.offset(magnitude=1.0)]),
    "sets its own spread.*noise": lambda: build(tc.Poisson(), terms=[T.noise(normal("s"))]),
    "has y_err. Pass statistical=False": lambda: build(tc.Poisson(), y_err=1),
    "y is 0.5 at point 0": lambda: build(tc.Poisson(), y=Y + 0.5),
    "number of trials, but y is 5 at point 3": lambda: build(tc.Binomial(4)),
    "Leave out space=": lambda: build(tc.Poisson(), y=Y + 1, space=tc.transforms.log),
    "3 entries.*5 points": lambda: build(tc.Binomial([9, 9, 9])),
    "boolean arrays": lambda: tc.Censored(upper=[0.5, 2.0]),
    "no χ²": lambda: build(tc.Poisson()).chi2([1.0]),
    "singular": lambda: build(tc.PointwiseStudentT()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(tc.InputError, match=message):
        REFUSED[message]()


def test_a_shifted_distribution_is_zero_below_its_shift():
    def delayed(onset):
        waiting = torch.distributions.Exponential(torch.ones_like(onset))
        return torch.distributions.TransformedDistribution(waiting, torch.distributions.AffineTransform(onset, 1.0))

    model = tc.Model(lambda x, onset: onset + 0 * x, [tc.Parameter("onset", bounds=(-5, 5))])
    comparison = tc.Comparison(tc.Dataset([0.0, 1.0], [2.0, 3.0]), model)
    problem = tc.Problem([tc.Constraint([comparison], likelihood=tc.Pointwise(delayed))])
    assert problem.log_likelihood([[1.0], [2.5]]).tolist() == [-3.0, -np.inf]


@pytest.mark.parametrize("name", CASES)
def test_a_model_that_fails_has_an_unknown_density_and_not_a_zero_one(name):
    likelihood, y_err, *_ = CASES[name]
    model = tc.Model(lambda x, a: a.sqrt() * x / 10, [normal("a")])
    problem = tc.Problem(tc.Constraint(tc.Comparison(tc.Dataset(X, Y, y_err), model), likelihood=likelihood()))
    failed, sound = problem.evaluate(torch.tensor([[-1.0], [1.0]], dtype=torch.float64)).log_likelihood()
    assert failed.isnan() and sound.isfinite()
