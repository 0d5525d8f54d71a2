"""Whatever a user's function writes in place, the density is that of the same function written without."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import simple
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from simple import Y_ERR, X, Y

import torchcal as tc

THETA = np.array([[2.0, -1.0], [1.5, -0.5], [2.5, -2.0]])


def spoil(*values):
    for value in values:
        value *= 0
        value += 7


class Spoiling(tc.Likelihood):
    def __init__(self, then):
        super().__init__()
        self.then = then

    def log_prob(self, y, mean, cov):
        result = -(cov.mahalanobis(y - mean) + cov.logdet) / 2
        self.then(y, mean)
        return result


def everything(spoiled):
    """A problem with a callable of each kind. Those named in `spoiled` overwrite their arguments when done."""

    def written(name, formula, handed=lambda *arguments: arguments):
        def fn(*arguments):
            result = formula(*(a.clone() if isinstance(a, torch.Tensor) else a for a in arguments))
            if name in spoiled:
                spoil(*handed(*arguments))
            return result

        return fn

    def model(x, m, meta):
        result = (m + 0) * (x + 0) * (meta["gain"] + 0) + meta["table"]["shift"][0]
        if "model" in spoiled:
            spoil(x, m, meta["gain"], meta["table"]["shift"])
        return result

    def entries(c, *values):
        return c.x, c.y, c.y_err, c.meta("gain"), *values

    m, s = simple.normal("m"), simple.normal("s")
    inner = tc.batched(written("batched", lambda x, m: 0.01 * m[..., None] * x))
    whole = tc.Model(model, [m]) + tc.Model(lambda x, m: inner(x, m) + 0.01 * m * x, [m])
    whole = whole | written("pipe", lambda y: y + 0.1)
    space = written("space", lambda y: (y + 20).log())
    meta = {"gain": 1.1, "table": {"shift": np.array([0.2])}}
    comparisons = [simple.comparison(Y + i, model=whole, space=space, meta=meta) for i in range(2)]
    terms = [
        tc.Term(written("term", lambda c, s: s.exp() * (c.ym + 0), lambda c, s: (c.ym, *entries(c, s))), [s], "diag"),
        tc.Term(written("constant", lambda c: 0.01 * c.x + c.y_err, entries), kind="mode"),
        tc.terms.noise(s, basis=written("basis", lambda c: c.x + c.y, entries), coords=written("coords", torch.sqrt)),
    ]
    likelihood = Spoiling(spoil if "likelihood" in spoiled else lambda *_: None)
    constraint = tc.Constraint(comparisons, terms).masked_where(written("mask", lambda x: x < 4))
    return tc.Problem([constraint, tc.Constraint(comparisons[:1], likelihood=likelihood)])


KINDS = ["model", "batched", "pipe", "space", "term", "constant", "basis", "coords", "mask", "likelihood"]


@pytest.fixture(scope="module")
def clean():
    return everything(set())


@settings(max_examples=12)
@given(st.sets(st.sampled_from(KINDS), min_size=3) | st.just(set(KINDS)))
def test_callables_that_overwrite_their_arguments(clean, spoiled):
    problem = everything(spoiled)
    comparison, expected = (p.constraints[0].comparisons[0] for p in (problem, clean))
    for _ in range(2):
        assert_allclose(problem.log_posterior(THETA), clean.log_posterior(THETA), rtol=1e-12)
        assert_allclose(comparison(2.0), expected(2.0), rtol=1e-12)
        for term, same in zip(problem.constraints[0].terms, clean.constraints[0].terms, strict=True):
            values = [-1.0] * len(term.params)
            assert_allclose(term(comparison.context(2.0), *values), same(expected.context(2.0), *values), rtol=1e-12)
    assert_array_equal(comparison.data.x, X)


def test_arithmetic_in_place_has_the_right_gradient():
    def model(x, m, b):
        x -= 2
        m *= 3
        return m * x + b

    problem = simple.problem(simple.comparison(model=tc.Model(model, [simple.normal("m"), simple.normal("b")])))
    theta = torch.tensor([1.0, 4.0], dtype=torch.float64, requires_grad=True)
    problem.log_likelihood(theta).backward()
    pull = (Y - 3 * (X - 2) - 4) / Y_ERR**2
    assert_allclose(theta.grad, [pull @ (3 * (X - 2)), pull.sum()])


def test_a_black_box_that_shifts_x_and_reuses_its_result():
    work = np.empty(4)

    def model(x, m, b):
        x -= 2
        return np.add(m * x, b, out=work)

    boxed = tc.Model(tc.BlackBox(model), [simple.normal("m"), simple.normal("b")])
    expected = stats.norm(THETA[:, :1] * (X - 2) + THETA[:, 1:], Y_ERR).logpdf(Y).sum(1)
    assert_allclose(simple.problem(simple.comparison(model=boxed)).log_likelihood(THETA), expected)


def test_terms_and_masks_that_reuse_one_buffer():
    errors, keep = torch.empty(4, dtype=torch.float64), np.empty(4, dtype=bool)
    line = simple.line()
    first, second = (tc.Comparison(tc.Dataset(X + shift, Y), line) for shift in (0, 1))
    terms = [tc.Term(lambda c: torch.mul(c.x, 0.1, out=errors), kind="diag", on=c) for c in (first, second)]
    constraint = tc.Constraint([first, second], terms).masked_where(
        lambda x: np.less(np.array(x.tolist()), 4, out=keep)
    )
    assert_allclose(tc.Problem([constraint]).covariance([2, 0]).diagonal(), np.square([0.1, 0.2, 0.3, 0.2, 0.3]))


@dataclass
class Grid:
    t: np.ndarray


@pytest.mark.parametrize("holder", [Grid, SimpleNamespace, lambda t: pd.DataFrame({"t": t, "label": "a"})])
def test_an_x_that_holds_arrays(holder):
    def model(x, m):
        x.t -= 2
        return m * torch.tensor(np.array(x.t))

    data = tc.Dataset(holder(t=X.copy()), Y, 1.0)
    problem = simple.problem(tc.Comparison(data, tc.Model(model, [simple.normal("m")])))
    assert_allclose(problem.predict([3.0])[0], 3 * (X - 2))


def test_a_data_set_keeps_its_own_meta():
    energies = np.array([1.0])
    data = tc.Dataset(X, Y, meta={"energies": energies})
    energies += 1
    assert data.meta["energies"] == 1


class Solver:
    def __init__(self):
        self.t = torch.tensor(X)

    def logpdf(self, values):
        self.t -= 1
        return -(values.sum() - self.t[0]).square()


@pytest.mark.parametrize("wrap", [lambda fn: fn, tc.BlackBox])
def test_state_that_cannot_be_copied_is_refused_by_name(wrap):
    def model(x, m):
        x.t -= 1
        return m * x.t.tanh()

    comparison = tc.Comparison(tc.Dataset(Solver(), Y, 1.0, "run 5"), tc.Model(wrap(model), [simple.normal("m")]))
    with pytest.raises(tc.InputError, match="model of comparison 'run 5' gave another result"):
        simple.problem(comparison)


class Mesh(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("t", torch.tensor(X))


@pytest.mark.parametrize("holder", [Solver, Mesh])
def test_a_change_to_an_object_that_repeats_reaches_no_other_function(holder):
    grid, m = holder(), simple.normal("m")
    clamped = tc.Model(lambda x, m, meta: m * x.t.clamp_(max=2) + 0 * meta["grid"].t.zero_(), [m])
    whole = tc.Model(lambda x, m, meta: m * x.t + meta["grid"].t, [m])
    term = tc.Term(lambda c: c.x.t.clamp_(max=1), kind="diag")
    problem = simple.problem(tc.Comparison(tc.Dataset(grid, Y, meta={"grid": grid}), clamped + whole), term)
    assert_allclose(problem.predict([3.0])[0], 3 * X.clip(max=2) + 4 * X)
    assert_array_equal(grid.t, X)


def test_no_attribute_of_a_users_function_spares_it_the_copies():
    def shifted(c, size):
        return size * c.x.add_(1)

    shifted.broadcasts = True
    problem = simple.problem(None, tc.terms.noise(simple.normal("s"), basis=shifted, basis_params=[simple.normal("t")]))
    assert_allclose(problem.covariance([0, 0, 0, 1]).diagonal(), Y_ERR**2 + (X + 1) ** 2)


def test_a_prior_with_a_memory_is_refused():
    m = tc.Parameter("m")
    with pytest.raises(tc.InputError, match="joint prior's logpdf gave another result"):
        simple.problem(simple.comparison(model=tc.Model(lambda x, m: m * x, [m])), priors=[([m], Solver())])
