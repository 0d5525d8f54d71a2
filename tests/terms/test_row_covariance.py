from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T


def factor(a):
    a = np.asarray(a)
    return np.array([[1 + a, 0 * a], [a - 0.5, 0.5 + 0 * a]]).transpose(2, 0, 1)


MOVING = SimpleNamespace(factor=factor)


def observables(n, x_of_second=lambda x: x):
    x, rng = np.linspace(0, 1, n), np.random.default_rng(0)
    line = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(0, 1))])
    return x, [tc.Comparison(tc.Dataset(at, rng.normal(size=n), 0.1), line) for at in (x, x_of_second(x))]


def whole(a):
    S = factor(a) @ factor(a).mT
    return np.block([[np.diag(S[:, j, k]) for k in range(2)] for j in range(2)])


@pytest.mark.parametrize("how", ["x", "a", "coords"])
def test_it_matches_the_dense_gaussian_beside_other_terms_and_under_masks(how):
    x, both = observables(7)
    term = T.row_covariance(MOVING, **{"x": {}, "a": {"a": x**2}, "coords": {"coords": np.square}}[how])
    size = tc.Parameter("size", stats.norm(0, 1))
    others = [tc.Term(lambda c, s: (s - (c.x - c.x[:, None]).abs()).exp(), [size], on=both[0]), T.offset(size)]
    constraint = tc.Constraint(both, [term, *others])
    S = whole(x if how == "x" else x**2) + 0.01 * np.eye(14) + np.exp(0.6)
    S[:7, :7] += np.exp(0.3 - abs(x - x[:, None]))
    residual = constraint.y.numpy() - 2 * np.r_[x, x]
    for kept in (np.ones(14, dtype=bool), np.arange(14) % 3 > 0):
        expected = stats.multivariate_normal(cov=S[np.ix_(kept, kept)]).logpdf(residual[kept])
        assert_allclose(tc.Problem([constraint.masked(np.split(kept, 2))]).log_likelihood([2, 0.3]), expected)


def test_on_gives_the_order_and_the_term_evaluates_alone():
    x, both = observables(5)
    term = T.row_covariance(MOVING, x, on=both[::-1])
    covariance = tc.Problem([tc.Constraint(both, [term])]).covariance([0.0])
    assert_allclose(covariance, np.roll(whole(x), 5, (0, 1)) + 0.01 * np.eye(10), atol=1e-12)
    assert_allclose(term(tc.TermContext({}.__getitem__, 10)), whole(x))


def test_many_rows_stay_small_blocks():
    x, both = observables(20_000)
    problem = tc.Problem([tc.Constraint(both, [T.row_covariance(MOVING)], statistical=False)])
    assert "20000 dense block(s) of up to 2 points, factored once" in str(problem)
    white = np.linalg.solve(factor(x), np.stack([c.y for c in both], 1)[..., None])
    assert_allclose(problem.log_likelihood([0.0]), stats.norm.logpdf(white).sum() - np.log((1 + x) / 2).sum())


def test_mismatches_are_refused():
    x, both = observables(6)
    for comparisons, term, message in [
        (observables(6, lambda x: x[::-1].copy())[1], T.row_covariance(MOVING, x), "same x"),
        (both, T.row_covariance(MOVING, x[1:]), "5 rows of 2 observables"),
        (both[:1], T.row_covariance(MOVING, x[:3]), "1 comparison"),
        (both, T.row_covariance(MOVING, x * np.nan), "finite"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            tc.Problem([tc.Constraint(comparisons, [term])])
    with pytest.raises(tc.InputError, match="factor"):
        T.row_covariance(np.eye(2))


@pytest.mark.parametrize("coords", [None, np.square])
def test_draws_on_a_new_grid_have_each_observables_own_variance(coords):
    (x, both), new, n = observables(7), np.array([0.25, 2.0]), 5000
    problem = tc.Problem([tc.Constraint(both, [T.row_covariance(MOVING, coords=coords)])])
    for k, comparison in enumerate(both):
        draws = tc.predictive.grid_draws(problem, np.full((n, 1), 2.0), new, comparison, seed=0)
        sd = np.linalg.norm(factor(new if coords is None else new**2)[:, k], axis=1)
        assert stats.kstest(((draws - 2 * new) / sd).ravel(), "norm").pvalue > 1e-3
    tabulated = tc.Problem([tc.Constraint(both, [T.row_covariance(MOVING, x)])])
    with pytest.raises(tc.InputError, match="unknown on a new grid"):
        tc.predictive.grid_draws(tabulated, [[2.0]], new, both[0])


class Shared(torch.nn.Module):
    """Two observables with one unknown standard deviation."""

    def __init__(self):
        super().__init__()
        self.log_sd = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def factor(self, a):
        return self.log_sd.exp() * torch.eye(2, dtype=torch.float64).expand(len(a), 2, 2)


def test_an_optimiser_trains_the_module_with_the_problem():
    x, both = observables(40)
    noise = Shared()
    problem = tc.Problem([tc.Constraint(both, [T.row_covariance(noise)], statistical=False)])
    optimiser = torch.optim.LBFGS(problem.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (loss := problem()).backward()
        return loss

    optimiser.step(closure)
    residuals = np.stack([c.y for c in both]) - problem.params[0].value.item() * x
    assert noise.log_sd.exp().item() == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=1e-4)


def test_sampled_weights_are_unknowns_and_the_module_is_left_alone():
    x, both = observables(6)
    noise = Shared()
    term = T.row_covariance(noise, sampled=True, prefix="errors")
    problem = tc.Problem([tc.Constraint(both, [term], statistical=False)])
    assert problem.names == ["m", "errors_log_sd"]
    expected = stats.norm(2 * x, np.exp(0.7)).logpdf(np.stack([c.y for c in both])).sum()
    assert problem.log_posterior([2, 0.7]) == pytest.approx(expected + stats.norm.logpdf([2, 0.7]).sum())
    assert noise.log_sd.item() == 0 and noise.log_sd.requires_grad

    draws = tc.predictive.grid_draws(problem, np.tile([0, 0.7], (4000, 1)), x[:2], both[0], [term], seed=0)
    assert draws.std() == pytest.approx(np.exp(0.7), rel=4 / np.sqrt(2 * draws.size))


def test_a_sampled_conditional_covariance_follows_the_data_of_the_problem():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 400)
    independent = tc.conditional.ConditionalCovariance().fit(rng.normal(size=(400, 2)), x)
    errors = rng.multivariate_normal([0, 0], [[4, 1.6], [1.6, 1]], 400)
    line = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(0, 5))])
    both = [tc.Comparison(tc.Dataset(x, 2 * x + column), line) for column in errors.T]
    problem = tc.Problem([tc.Constraint(both, [T.row_covariance(independent, sampled=True)])])
    middle = int(abs(x).argmin())
    found = problem.covariance(tc.find_map(problem).theta)[np.ix_(*2 * [[middle, 400 + middle]])]
    assert_allclose(found, np.cov(errors.T), rtol=4 * np.sqrt(2 / 400))
