import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from scipy import stats
from simple import Y_ERR, X, Y, comparison, exact, normal, problem

import torchcal as tc


def numpy_line(x, m, b):
    assert isinstance(x, np.ndarray) and type(m) is float
    return np.polyval([m, b], x) if m < 100 else np.nan


def boxed(pool=None):
    return problem(comparison(model=tc.Model(tc.BlackBox(numpy_line, pool), [normal("m"), normal("b")])))


def test_a_model_is_its_torch_twin_and_a_failure_stays_in_its_row():
    theta = np.array([[2.0, 0.1], [200.0, 0.0], [1.0, 1.0]])
    np.testing.assert_allclose(
        boxed().log_likelihood(theta), np.where([0, 1, 0], -np.inf, problem().log_likelihood(theta))
    )
    assert problem().differentiable
    assert not boxed().differentiable


def test_terms_priors_meta_and_stacked_comparisons():
    class Prior:
        def logpdf(self, v):
            return stats.norm(0, 2).logpdf(v).sum()

        def prior_transform(self, u):
            return stats.norm(0, 2).ppf(u)

    a, s = tc.Parameter("a"), tc.Parameter("s")
    model = tc.Model(tc.BlackBox(lambda x, a, meta: math.exp(a) * meta["E"] * x), [a])
    comps = [comparison(model=model, meta={"E": E}) for E in (1.0, 2.0)]
    spread = tc.BlackBox(lambda c, s: math.exp(s) * np.sqrt(c.ym) * c.meta("E"))
    p = tc.Problem(
        [tc.Constraint(comps, [tc.Term(spread, [s], "diag", on=c) for c in comps])], [([a, s], tc.BlackBox(Prior()))]
    )
    expected = sum(
        stats.norm(np.e * E * X, np.hypot(Y_ERR, np.sqrt(np.e * E * X) * E / np.e)).logpdf(Y).sum() for E in (1, 2)
    )
    assert p.log_posterior([1.0, -1.0]) == pytest.approx(expected + 2 * stats.norm(0, 2).logpdf(1))
    np.testing.assert_allclose(p.prior_transform(stats.norm.cdf([1, -1])), [2, -2])


def test_a_gradient_raises_even_when_the_box_is_hidden_in_a_torch_function():
    box = tc.BlackBox(math.sin)
    p = problem(comparison(model=tc.Model(lambda x, a: a * x + box(a), [normal("a")])))
    assert not p.differentiable
    with pytest.raises(tc.InputError, match="no gradient"):
        p.log_posterior(torch.ones(1, dtype=torch.float64, requires_grad=True)).backward()
    with pytest.raises(tc.InputError, match="no gradient"):
        tc.sample(p, "hmc")


def test_it_is_sampled_without_gradients():
    posterior, (mean, covariance, log_z) = tc.sample(boxed(), seed=0, ess=1000), exact()
    assert (np.abs(posterior.samples.mean(0) - mean) < 5 * np.sqrt(np.diag(covariance) / 1000)).all()
    assert abs(posterior.log_z - log_z) < 5 * posterior.log_z_err


def test_a_process_pool_gives_the_same_values():
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        p = problem(comparison(model=tc.Model(tc.BlackBox(np.power, pool), [normal("power", 1, 0.1)])))
        np.testing.assert_allclose(p.predict([[1.0], [2.0], [0.5]])[0], [X, X**2, X**0.5])
