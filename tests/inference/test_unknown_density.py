"""A point where the density could not be computed is not one where it is zero."""

import numpy as np
import pytest
import torch
from scipy import stats
from simple import X, comparison, normal, problem

import torchcal as tc

SD = 0.5 / np.linalg.norm(X)  # of the slope


def slope_problem(fn, *others, **options):
    return problem(comparison(y=2 * X, y_err=0.5, model=tc.Model(fn, [*others, normal("a", sd=50)], **options)))


def undefined_above(edge, value=torch.nan):
    return lambda x, a: torch.where(a > edge, value, a) * x


@pytest.mark.parametrize("method", ["tempered", "hmc", "laplace"])
@pytest.mark.parametrize("missing", [0.4, 0.04])
def test_a_posterior_that_is_cut_off_by_nan_has_not_converged(method, missing):
    edge = stats.norm(2, SD).isf(missing)
    with pytest.warns(tc.ConvergenceWarning, match=r"cut off where its density is NaN, mostly with a above 2\.[01]"):
        posterior = tc.sample(slope_problem(undefined_above(edge)), method, seed=0, ess=1000)
    assert "the prediction is NaN" in posterior.messages[0]


def test_the_edge_is_found_among_parameters_that_have_none():
    def fn(x, others, a):
        return torch.where(a < 2 - SD, torch.nan, a) * x + 0 * others.sum()

    with pytest.warns(tc.ConvergenceWarning, match=r"with a below 1\.9"):
        tc.sample(slope_problem(fn, normal("others", shape=9)), seed=0, ess=1000)


def test_an_edge_that_hides_next_to_nothing_is_let_pass():
    assert tc.sample(slope_problem(undefined_above(stats.norm(2, SD).isf(0.001))), seed=0, ess=1000).converged


def test_an_edge_where_the_density_has_died_away_is_let_pass():
    """The posterior is lognormal, and steps as wide as it often go below zero."""
    model = tc.Model(lambda x, a: a * x, [normal("a")])
    p = problem(comparison(y=2 * X, y_err=2 * X, model=model, space=tc.transforms.log))
    assert tc.sample(p, seed=0, ess=1000).converged


def test_an_infinite_prediction_means_zero_density():
    p = slope_problem(undefined_above(2.0, torch.inf))
    correlated = problem(p.constraints[0].comparisons[0], tc.terms.offset(magnitude=0.01))
    assert tc.sample(correlated, seed=0, ess=500).converged


def test_a_covariance_that_cannot_be_factored_is_named():
    def matrix(c, log_length):
        return torch.exp(-(((c.x[:, None] - c.x) / log_length.exp()) ** 2) / 2)

    x = np.linspace(0, 1, 25)
    exact = tc.Comparison(tc.Dataset(x, np.cos(x), 1e-9), tc.Model(lambda x: 0.0))
    with pytest.warns(tc.ConvergenceWarning, match="constraint 0 is not positive definite"):
        tc.sample(
            problem(exact, tc.Term(matrix, [normal("log_length", -2, 1)])), seed=0, max_evaluations=60_000, ess=200
        )


def test_each_fit_of_a_batch_is_checked():
    problems = [slope_problem(undefined_above(edge)) for edge in (2.0, 9.0)]
    with pytest.warns(tc.ConvergenceWarning, match="1 of 2 fits"):
        assert [fit.converged for fit in tc.sample_together(problems, seed=0, ess=300)] == [False, True]


@pytest.mark.parametrize("method", ["hmc", "nuts", "laplace", "svi"])
def test_a_nan_gradient_is_named_at_once(method):
    calls = []

    def threshold(x, b, a):
        calls.append(None)
        return b + torch.where(x > a, (x - a).sqrt(), 0.0)

    model = tc.Model(threshold, [normal("b"), tc.Parameter("a", bounds=(1.5, 3))])
    with pytest.raises(tc.InputError, match="its gradient in a is NaN"):
        tc.sample(problem(comparison(model=model)), method, seed=0)
    assert len(calls) < 20


@pytest.mark.parametrize("domain", [lambda a: a <= 2, lambda a: -99 < a <= 2])
def test_a_declared_domain_is_an_edge_like_any_bound(domain):
    posterior = tc.sample(slope_problem(undefined_above(2.0), domain=domain), seed=0, ess=1000)
    half = stats.halfnorm(0, SD)
    assert abs(2 - posterior["a"].mean() - half.mean()) < 4.5 * half.std() / 1000**0.5


def test_a_solver_that_gives_up_on_much_of_the_prior_fails_the_verdict():
    class Solver(torch.nn.Module):
        def forward(self, x, a):
            return torch.where(a > 10, torch.nan, a) * x

        def why_failed(self, theta):
            return "It ran out of steps." if (theta > 10).any() else None

    with pytest.warns(tc.ConvergenceWarning, match=r"gives up on [345]\d% of the prior.* It ran out of steps"):
        tc.sample(slope_problem(Solver()), seed=0, ess=300)


def test_so_does_one_that_a_users_function_calls():
    # The spring makes ever more turns as a grows, and past about 10 needs too many steps.
    spring = tc.ODEModel(lambda t, y, a: (a * y[1], -a * y[0]), [1.0, 0.0], [normal("a")], output=0, max_steps=60)
    problem = slope_problem(lambda x, a: a * x + 0 * spring(x, a))
    with pytest.warns(tc.ConvergenceWarning, match=r"gives up on \d+% of the prior.*max_steps"):
        tc.sample(problem, seed=0, ess=100)


def test_a_covariance_that_is_singular_everywhere_is_refused():
    def matrix(c, log_size):
        return log_size.exp() * torch.exp(-(c.x[:, None] - c.x).abs())

    repeated = tc.Comparison(tc.Dataset([0, 1, 1.7, 1], [1, 2, 3, 2]), tc.Model(lambda x: 0.0))
    with pytest.raises(tc.InputError, match="singular, to rounding"):
        tc.sample(problem(repeated, tc.Term(matrix, [normal("log_size", sd=1)])), seed=0)
