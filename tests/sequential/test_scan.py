import itertools
import types

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import signal, stats
from simple import normal

import torchcal as tc

RETURNS = torch.tensor(np.random.default_rng(0).normal(size=40))
COUNT = itertools.count()
PAST = [torch.zeros(())]


def garch(omega, alpha, beta, returns=RETURNS):
    return tc.scan(lambda variance, r: (omega + alpha * r**2 + beta * variance, variance), 1.0, returns)[1]


def filtered(omega, alpha, beta):
    """The same recurrence, as a linear filter."""
    return signal.lfilter([1], [1, -beta], np.r_[1, omega + alpha * RETURNS.numpy()[:-1] ** 2])


def test_a_recurrence_matches_a_linear_filter_and_has_two_derivatives_in_everything():
    values = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.1, 0.2, 0.7)]
    np.testing.assert_allclose(garch(*values).detach(), filtered(0.1, 0.2, 0.7), rtol=1e-14)
    values.append(RETURNS[:6].clone().requires_grad_())
    assert torch.autograd.gradcheck(garch, values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(garch, values, check_fwd_over_rev=True)


def test_values_from_outside_the_step_are_never_kept():
    for beta in (0.7, 0.3):
        np.testing.assert_allclose(garch(0.1, 0.2, beta), filtered(0.1, 0.2, beta))
        np.testing.assert_allclose(garch(0.1, 0.2, torch.tensor(beta, dtype=torch.float64)), filtered(0.1, 0.2, beta))


def test_a_step_that_is_used_again_sees_what_has_changed_around_it(monkeypatch):
    box = types.SimpleNamespace(gain=1.0)
    pair = [torch.tensor(2.0), torch.tensor(3.0)]

    def helper(x):
        return x * RETURNS[0] * pair[0] + pair[1]

    def results():
        steps = (lambda s, _: (helper(s), None)), (lambda s, _: (helper(s) * box.gain, None))
        return [tc.scan(step, 1.0, length=1)[0].item() for step in steps]

    monkeypatch.setitem(globals(), "RETURNS", [1])
    assert results() == results() == [5, 5]
    pair[1] = pair[0]
    box.gain = 10.0
    assert results() == [4, 40]
    pair[0] = torch.tensor(7.0)
    RETURNS[0] = 2
    assert results() == [16, 160]


def test_it_can_be_mapped_over_parameters_and_series_in_either_order():
    betas = torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64, requires_grad=True)
    series = RETURNS.reshape(4, 10).clone().requires_grad_()
    expected = torch.stack([torch.stack([garch(0.1, 0.2, beta, r) for r in series]) for beta in betas])
    inner = torch.vmap(lambda beta: torch.vmap(lambda r: garch(0.1, 0.2, beta, r))(series))(betas)
    outer = torch.vmap(lambda r: torch.vmap(lambda beta: garch(0.1, 0.2, beta, r))(betas), out_dims=1)(series)
    gradients = [torch.autograd.grad(y.sin().sum(), [betas, series]) for y in (expected, inner, outer)]
    torch.testing.assert_close([inner, outer, *gradients[1:]], [expected, expected, gradients[0], gradients[0]])


def test_a_kalman_filter_with_gaps_gives_the_joint_gaussian_density():
    move, seen = np.array([[0.9, 0.3], [-0.2, 0.7]]), np.array([[1.0, 0.5]])
    y = RETURNS[:12].clone()
    y[[3, 4]] = torch.nan
    transition, reading = torch.tensor(move), torch.tensor(seen)

    def step(state, y):
        mean, cov = state["mean"], state["cov"]
        spread = reading @ cov @ reading.T + 0.3
        surprise = y - reading @ mean
        log_density = 0.0
        if not y.isnan():
            gain = torch.linalg.solve(spread, reading @ cov).T
            log_density = dist.Normal(0, spread[0, 0].sqrt()).log_prob(surprise[0])
            mean, cov = mean + gain @ surprise, cov - gain @ spread @ gain.T
        return {"cov": transition @ cov @ transition.T + 0.1 * torch.eye(2), "mean": transition @ mean}, log_density

    last, terms = tc.scan(step, {"mean": [0, 0.0], "cov": np.eye(2)}, y)
    effects = np.block(
        [[seen @ np.linalg.matrix_power(move, max(i - j, 0)) * (j <= i) for j in range(12)] for i in range(12)]
    )
    joint = effects * np.repeat([1] + [0.1] * 11, 2) @ effects.T + 0.3 * np.eye(12)
    kept = ~np.isnan(y.numpy())
    assert terms.sum().item() == pytest.approx(stats.multivariate_normal(cov=joint[kept][:, kept]).logpdf(y[kept]))
    assert last["mean"].shape == (2,) and last["cov"].shape == (2, 2)


def test_carries_that_swap_and_a_scan_with_no_inputs():
    (_, last), numbers = tc.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), pair[0]), (0, 1), length=10)
    assert numbers.tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34] and last == 89
    assert [x.item() for x in tc.scan(lambda pair, _: (pair[::-1], None), (1, 2), length=3)[0]] == [2, 1]


def test_integer_inputs_pick_parameters_and_types_are_kept():
    rates = torch.tensor([1.0, 10.0, 100.0], requires_grad=True)
    total, (which, is_large) = tc.scan(lambda s, i: (s + rates[i], (i, s > 50)), 0.0, [1, 2, 2, 0])
    assert (total.dtype, which.dtype) == (torch.float32, torch.int64)
    assert is_large.tolist() == [False, False, True, True]
    assert torch.autograd.grad(total, rates)[0].tolist() == [1, 1, 2]


def test_what_lies_under_a_mask_is_never_read():
    readings = np.ma.masked_less([1, -999, 3], 0)
    np.testing.assert_array_equal(tc.scan(lambda s, x: (s, x), 0.0, readings)[1], [1, np.nan, 3])
    for times, values in [([0, 1, 2], readings), (np.ma.masked_equal([0, 1, 2], 1), [1, 2, 3])]:
        with pytest.raises(tc.InputError, match="of an interpolation"):
            tc.interpolate(1.0, times, values)


def test_a_list_of_numpy_numbers_is_one_array():
    assert tc.scan(lambda s, x: (s + x, None), 0.0, list(np.arange(4)))[0] == 6


def test_inside_a_model_and_a_term():
    def ricker(x, growth):
        return tc.scan(lambda n, _: (n * torch.exp(growth * (1 - n)), n), 0.1, length=len(x))[1]

    beta = tc.Parameter("beta", bounds=(0, 1))
    noise = tc.Term(lambda c, beta: garch(0.1, 0.2, beta, c.y - c.ym).sqrt(), [beta], kind="diag")
    comparison = tc.Comparison(tc.Dataset(np.arange(40), RETURNS), tc.Model(ricker, [normal("growth")]))
    problem = tc.Problem([tc.Constraint([comparison], [noise])])
    theta = np.array([[0.5, 0.3], [1.5, 0.6]])
    for (growth, memory), found in zip(theta, problem.log_likelihood(theta), strict=True):
        n, variance, expected = 0.1, 1.0, 0
        for y in RETURNS.tolist():
            expected += stats.norm.logpdf(y, n, variance**0.5)
            n, variance = n * np.exp(growth * (1 - n)), 0.1 + 0.2 * (y - n) ** 2 + memory * variance
        assert found == pytest.approx(expected)


def test_inside_a_pyro_program():
    def program():
        beta = pyro.sample("beta", dist.Uniform(RETURNS.new_zeros(()), 1))
        pyro.sample("r", dist.Normal(0, garch(0.1, 0.2, beta).sqrt()).to_event(1), obs=RETURNS)

    trace = pyro.poutine.trace(pyro.condition(program, {"beta": RETURNS.new_tensor(0.7)})).get_trace()
    assert trace.log_prob_sum().item() == pytest.approx(
        stats.norm.logpdf(RETURNS, 0, filtered(0.1, 0.2, 0.7) ** 0.5).sum()
    )


def test_a_scan_inside_a_step_is_right_though_the_outer_one_is_slow():
    x = RETURNS[:6].reshape(2, 3).clone().requires_grad_()
    with pytest.warns(tc.SpeedWarning):
        total, _ = tc.scan(lambda s, row: tc.scan(lambda s, x: (s + x**2, None), s, row), 0.0, x)
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], 2 * x.detach())


def test_the_slow_loop_has_gradients_and_leaves_the_inputs_alone():
    def step(s, x):
        x *= 2
        return s + torch.special.i0(x), s

    x = RETURNS[:3].clone().requires_grad_()
    with pytest.warns(tc.SpeedWarning, match="i0"):
        total, _ = tc.scan(step, 0.0, x)
    torch.testing.assert_close(torch.autograd.grad(total, x)[0], 2 * torch.special.i1(2 * RETURNS[:3]))


@pytest.mark.parametrize(
    ("step", "carry", "inputs", "message"),
    [
        (lambda s, x: s + x, 0.0, RETURNS, "must return a pair"),
        (lambda s, x: (s + x, None), 0.0, RETURNS.reshape(20, 2), r"carry of shape \(\)"),
        (lambda s, x: ((s, s), None), 0.0, RETURNS, "a carry like"),
        (lambda s, x: (s[0], None), (0.0, 1.0), RETURNS, "a carry like"),
        (lambda s, x: (s + x, None), torch.tensor(0), RETURNS, "carry of torch.int64"),
        (lambda s, x: (s, None), 0.0, (RETURNS, RETURNS[1:]), "one length"),
        (lambda s, x: (s, None), 0.0, None, "one length"),
        (lambda s, x: (s + x, None), 0.0, np.array(["2020-01-01"], "datetime64[D]"), "real numbers"),
        (lambda s, x, count=COUNT: (s + next(count), None), 0.0, RETURNS, "something else each time"),
        (lambda s, x, past=PAST: (past.append(x) or s + past[-2], None), 0.0, RETURNS, "something else each time"),
        (lambda s, x: (s + PAST[0].add_(x), None), 0.0, RETURNS, "something else each time"),
        (lambda s, x: (s + torch.randn(()), None), 0.0, RETURNS, "random numbers"),
    ],
)
def test_mistakes_are_named(step, carry, inputs, message):
    with pytest.raises(tc.InputError, match=message):
        tc.scan(step, carry, inputs)


def test_interpolation_matches_numpy():
    t, knots, heights = np.linspace(-1, 5, 25), [0.0, 1.0, 1.5, 4.0], [2.0, -1.0, 0.0, 3.0]
    np.testing.assert_allclose(tc.interpolate(t, knots, heights), np.interp(t, knots, heights), atol=1e-15)
    assert tc.interpolate([-1, 0.9, 1, 9], knots, heights, "previous").tolist() == [2, 2, -1, 3]
    assert tc.interpolate([0.5, 1], [0, 1, 1], [[0, 2], [1, 4], [7, 7]]).tolist() == [[0.5, 3], [7, 7]]
    with pytest.raises(tc.InputError, match="increasing order"):
        tc.interpolate(t, knots[::-1], heights)
