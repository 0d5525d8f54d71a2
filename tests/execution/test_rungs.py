"""Each way of running a function gives the function's own values and gradients, or is not taken."""

import math

import numpy as np
import pytest
import torch
from simple import Y_ERR, X, Y, comparison, normal, problem

import torchcal as tc
from torchcal.execution.recording import Record
from torchcal.inference.judging import _rescored
from torchcal.inference.targets.rungs import Batch, Rung, Wanted
from torchcal.inference.targets.target import Target


def branch(x, a):
    return a * x if a > 1 else x.sqrt() * a**3


def newton(x, a):
    root = x.clone()
    while (root**2 - a * x).abs().max().item() > 1e-13:
        root = (root + a * x / root) / 2
    return root


def fill(x, a, start=torch.zeros):
    values = start(len(x))
    for i in range(1, len(x)):
        values[i] = a * values[i - 1] + x[i]
    return values


def fill_mapped(x, a):
    return fill(x, a, lambda n: 0 * a * x)


def problem_of(fn):
    return problem(comparison(model=tc.Model(fn, [tc.Parameter("a", bounds=(0.1, 3))])))


@pytest.mark.parametrize("fn", [branch, newton, fill, fill_mapped])
def test_ordinary_code_has_its_density_and_gradient(fn):
    def chi2(a):
        return (((fn(torch.tensor(X), torch.tensor(a, dtype=torch.float64)).double().numpy() - Y) / Y_ERR) ** 2).sum()

    p = problem_of(fn)
    points = torch.tensor([[0.5], [2.0]], dtype=torch.float64, requires_grad=True)
    values = p.chi2(points)
    np.testing.assert_allclose(values.detach(), [chi2(0.5), chi2(2.0)], rtol=1e-6)
    slopes = [(chi2(a + 1e-3) - chi2(a - 1e-3)) / 2e-3 for a in (0.5, 2.0)]
    np.testing.assert_allclose(torch.autograd.grad(values.sum(), points)[0][:, 0], slopes, rtol=1e-3)
    assert repr(p).count("one row at a time") == (fn is not fill_mapped)


@pytest.mark.parametrize(
    "fn", [lambda x, a: a * x + math.exp(a), lambda x, a: torch.tensor([a, a]).sum() * x, lambda x, a: float(a) * x]
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_loop_does_not_let_a_gradient_go_missing(fn):
    with pytest.raises(tc.InputError, match=r"model of comparison 0 .* in a is not its slope"):
        problem_of(fn)


def test_a_failed_factorisation_spoils_only_its_own_row():
    p = problem_of(lambda x, a: torch.linalg.cholesky((2 - a) * torch.eye(4)) @ x)
    values = p.log_likelihood([[1.0], [2.5], [1.75]])
    assert values[1] == -np.inf
    np.testing.assert_allclose(
        values[[0, 2]], problem_of(lambda x, a: (2 - a).sqrt() * x).log_likelihood([[1.0], [1.75]])
    )


def climbed(p, rung):
    target = Target(p)
    z = target.draw(8, 0)
    target.ledger.rungs = ((8, Wanted.GRADIENT, rung),)
    target.expect(z, 0)
    return target


def matern(c, log_length):
    distance = (c.x[:, None] - c.x).abs() / log_length.exp()
    return (1 + distance) * (-distance).exp()


@pytest.mark.parametrize("rung", [Rung.RECORDED, pytest.param(Rung.COMPILED, marks=pytest.mark.slow)])
def test_a_record_is_exact_far_from_where_it_was_made(rung):
    def kinked(x, m, b):
        line = m * x
        line += b
        return torch.where(m > 20, line.cos(), line)

    model = tc.Model(kinked, [normal("m"), normal("b")], domain=lambda m, b: b < 30)
    p = problem(
        comparison(model=model), tc.Term(matern, [normal("log_length", 0, 0.1)]), tc.terms.noise(normal("s", 0, 0.1))
    )
    target = climbed(p, rung)
    assert target.ladder.of(Batch(8, Wanted.GRADIENT)).rung == rung, target.ladder.obstacle
    z = 25 * torch.randn(8, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    z[:2, :2] = torch.tensor([[30.0, 0.0], [0.0, 40.0]])
    found, expected = target(z), Target(p)(z)
    torch.testing.assert_close(found.log_density(), expected.log_density(), rtol=1e-10, atol=0)
    inside = expected.log_density().isfinite()
    torch.testing.assert_close(found.gradient[inside], expected.gradient[inside], rtol=1e-8, atol=1e-10)
    assert not inside[1]


@pytest.mark.parametrize(
    "is_far",
    [
        lambda m: m.detach().numpy().max() > 99,
        lambda m: max(m.tolist()) > 99,
        lambda m: bool((m > 99).any()),
        lambda m: len(m[m > 99]),
    ],
)
def test_a_function_that_reads_a_value_is_never_recorded(is_far):
    line = tc.batched(lambda x, m: (0 if is_far(m) else m[:, None]) * x)
    ladder = climbed(problem(comparison(model=tc.Model(line, [normal("m")]))), Rung.RECORDED).ladder
    assert not ladder.recorded() and ladder.obstacle


def test_a_record_writes_only_over_what_nothing_else_reads():
    constant = torch.linspace(0, 1, 2**15, dtype=torch.float64)

    def fn(x):
        shared = x * constant
        chain = (2 / (constant - shared.exp() * 3).view(2, -1)).neg().view(-1)
        return chain + shared, (shared + 1).view(-1) * x, (x > 0.5) * constant

    record = Record(fn, [constant.flip(0)])
    assert record.replay.__self__.code.count("out =") >= 3
    for x in (constant.sqrt(), constant.square()):
        given = x.clone()
        assert all(map(torch.equal, record(given), fn(x))) and torch.equal(given, x)


def test_the_verdict_scores_the_draws_again_without_the_record():
    gain = [1.0]
    target = climbed(problem(comparison(model=tc.Model(lambda x, m: gain[0] * m * x, [normal("m")]))), Rung.RECORDED)
    theta = torch.linspace(1.9, 2.1, 50, dtype=torch.float64)[:, None]
    assert _rescored(target, theta, np.random.default_rng(0)) == []
    gain[0] = 1.001
    assert "no longer gives" in _rescored(target, theta, np.random.default_rng(0))[0]


def counted(fn):
    calls = []
    return problem(comparison(model=tc.Model(lambda x, m: calls.append(None) or fn(x, m), [normal("m")]))), calls


@pytest.mark.parametrize("method", ["hmc", "tempered"])
def test_a_run_stops_calling_a_function_that_is_lowered(method):
    p, calls = counted(lambda x, m: m * x)
    calls.clear()
    posterior = tc.sample(p, method, seed=0, ess=1000, chains=8)
    assert len(calls) < 60 and posterior.evaluations > 500 * 8
    precision = (X**2 / Y_ERR**2).sum() + 1 / 5**2
    assert abs(posterior["m"].mean() - (X * Y / Y_ERR**2).sum() / precision) < 4.5 / (1000 * precision) ** 0.5


def test_an_operator_that_cannot_be_lowered_leaves_the_other_rungs():
    target = Target(counted(lambda x, m: (m * x).sort().values)[0])
    target.expect(target.draw(8, 0), 5000)
    assert "sort" in target.ladder.lowerings[Wanted.GRADIENT].obstacle and target.ladder.recorded()


def test_a_function_that_changes_after_it_was_lowered_fails_the_verdict():
    gain = [1.0]
    target = Target(counted(lambda x, m: gain[0] * m * x)[0])
    target.expect(target.draw(8, 0), 100)
    theta = torch.linspace(1.9, 2.1, 50, dtype=torch.float64)[:, None]
    assert _rescored(target, theta, np.random.default_rng(0)) == []
    gain[0] = 1.001
    assert "no longer gives" in _rescored(target, theta, np.random.default_rng(0))[0]
