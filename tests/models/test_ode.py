import copy

import dill
import numpy as np
import pytest
import reference
import torch
from scipy import stats
from scipy.integrate import solve_ivp
from simple import normal

import torchcal as tc

T = np.array([3.0, 0.0, 0.5, 1.0, 1.0, 2.0])


def fit(model, t=T, **options):
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(t, np.ones(len(t)), 0.1, **options), model)])])


def predation(t, y, alpha, beta, gamma, delta, *_):
    hare, lynx = y
    return (alpha - beta * lynx) * hare, (delta * hare - gamma) * lynx


def lotka_volterra(t, hare, lynx, rhs=predation, **options):
    rates = [
        tc.Parameter(name, stats.norm(*prior), bounds=(0, None))
        for name, prior in {"alpha": (1, 0.5), "beta": (0.05, 0.05), "gamma": (1, 0.5), "delta": (0.05, 0.05)}.items()
    ]
    starts = [tc.Parameter(name, stats.lognorm(1, scale=10)) for name in ("u0", "v0")]
    ode = tc.ODEModel(rhs, lambda *values: values[4:], rates + starts, **options)
    comparisons = [
        tc.Comparison(tc.Dataset(t, y), ode.output(i), tc.transforms.log) for i, y in enumerate([hare, lynx])
    ]
    noise = [
        tc.terms.noise(tc.Parameter(name, stats.lognorm(1, scale=np.exp(-1))), log=False, on=c)
        for name, c in zip(("sigma_u", "sigma_v"), comparisons, strict=True)
    ]
    return tc.Problem([tc.Constraint(comparisons, noise)])


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e9])
def test_a_decay_chain_matches_its_closed_form_in_any_units(unit):
    ode = tc.ODEModel(lambda t, y, k: (-k * y[0], k * y[0] - y[1], y[1]), [unit, 0.0, 0.0], [normal("k")])
    k = np.array([[0.3], [2.0], [3.0]])
    daughter = k / (1 - k) * (np.exp(-k * T) - np.exp(-T))
    np.testing.assert_allclose(ode.output(0)(T, k[:, 0]) / unit, np.exp(-k * T), rtol=2e-5)
    np.testing.assert_allclose(fit(ode.output(1)).predict(k)[0] / unit, daughter, rtol=2e-5)
    np.testing.assert_allclose(ode.output(lambda y, k: k * y.sum())(T, 2.0) / unit, 2, rtol=1e-10)


def test_first_and_second_derivatives_match_the_closed_form():
    params = [normal("k"), normal("a")]
    ode = fit(tc.ODEModel(lambda t, y, k, a: -k * t * y, lambda k, a: a, params, rtol=1e-7))
    exact = fit(tc.Model(lambda t, k, a: a * torch.exp(-k * t**2 / 2), params))
    theta = torch.tensor([0.7, 1.3], dtype=torch.float64)
    for derivative in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        np.testing.assert_allclose(*(derivative(p.log_posterior, theta) for p in (ode, exact)), rtol=1e-5)


def test_two_outputs_share_one_solve_and_match_scipy():
    calls = []

    def counted(*arguments):
        calls.append(1)
        return predation(*arguments)

    t, values = np.arange(21.0), [0.55, 0.028, 0.8, 0.024, 34.0, 5.9]
    problem = lotka_volterra(t, np.ones(21), np.ones(21), counted)
    calls.clear()
    both = problem.predict([*values, 1, 1], physical=True)[0]
    shared = len(calls)
    problem.constraints[0].comparisons[0].predictor(*values)
    assert len(calls) == 2 * shared
    exact = solve_ivp(predation, (0, 20), values[4:], "DOP853", t, args=values, rtol=1e-11, atol=1e-11).y
    np.testing.assert_allclose(both, exact.ravel(), rtol=1e-4)


def test_failed_rows_neither_change_nor_stall_the_others():
    calls = []

    def rhs(t, y, a, k):
        calls.append(1)
        return a * y**2 - k * (y - torch.cos(t)) + 0 * (a + 1).sqrt()

    problem = fit(tc.ODEModel(rhs, 1.0, [normal("a"), normal("k", sd=1e6)]))
    good = torch.tensor([[0.1, 1.0], [-0.5, 0.0]], dtype=torch.float64)
    blow_up = [[a, 0.0] for a in np.linspace(1, 5, 50)]
    theta = torch.cat([good, good.new_tensor([[0.0, 1e6], [-2.0, 0.0], *blow_up])]).requires_grad_()
    calls.clear()
    density = problem.log_likelihood(theta.detach())
    assert len(calls) < 6 * 300  # one blow-up's worth of steps; the stiff row alone would take a million
    assert density[2:].isneginf().all()
    np.testing.assert_allclose(density[:2], [problem.log_likelihood(row) for row in good], rtol=1e-12)
    (gradient,) = torch.autograd.grad(problem.log_likelihood(theta)[:2].sum(), theta)
    assert gradient[:2].isfinite().all() and gradient[:2].all() and not gradient[2:].any()


def test_a_rejected_nan_step_leaves_the_gradient_finite():
    model = tc.ODEModel(lambda t, y, k: -k * y.sqrt() ** 2, 1.0, [normal("k")], rtol=1e-2, atol=1e-2)
    k = torch.tensor(40.0, dtype=torch.float64, requires_grad=True)
    y = model(torch.tensor([0.02, 3.0], dtype=torch.float64), k)
    assert torch.autograd.grad(y[0], k)[0].item() == pytest.approx(-0.02 * np.exp(-0.8), rel=0.02)


def test_meta_and_a_later_start():
    ode = tc.ODEModel(lambda t, y, k: k * t, lambda k, meta: meta["dose"], [normal("k")], t0=10)
    comparisons = [tc.Comparison(tc.Dataset(10 + T, T, 1.0, meta={"dose": dose}), ode) for dose in (1.0, 2.0)]
    problem = tc.Problem([tc.Constraint(comparisons)])
    exact = np.concatenate([dose + (10 + T) ** 2 - 100 for dose in (1, 2)])
    for same in (problem, copy.deepcopy(problem), dill.loads(dill.dumps(problem, recurse=True))):
        np.testing.assert_allclose(same.predict([2.0])[0], exact)
    np.testing.assert_allclose(problem.float().predict([2.0])[0], exact, rtol=1e-5)


def test_a_loose_tolerance_or_a_tight_budget_joins_the_verdict():
    def spring(**options):
        return fit(tc.ODEModel(lambda t, y, k: (y[1], -k * y[0]), [1e-6, 0.0], [normal("k")], output=0, **options))

    assert spring().verify([30.0]) == []
    assert "Lower rtol and atol" in spring(atol=1e-3).verify([100.0])[0]
    assert "Raise max_steps" in spring(max_steps=100).verify([30.0])[0]


@pytest.mark.parametrize(
    ("rhs", "options", "message"),
    [
        (lambda t, y, k: -k * y, {}, "Pick one with model.output"),
        (lambda t, y, k: -k * y, {"output": 2}, "2 states"),
        (lambda t, y, k: -k * y, {"t0": 1}, "before the initial state"),
        (lambda t, y, k: -k * y, {"rtol": 0}, "0 < rtol"),
        (lambda t, y, k: -k * y[0], {"output": 0}, "rhs gives shape"),
        (lambda t, y, k: np.exp(k) * y, {"output": 0}, "torch.exp for np.exp"),
    ],
)
def test_mistakes_are_named(rhs, options, message):
    with pytest.raises(tc.InputError, match=message):
        fit(tc.ODEModel(rhs, [1.0, 2.0], [normal("k")], **options))


@pytest.mark.slow
def test_the_lotka_volterra_posterior_matches_stan():
    answer = reference.load("posteriors/lotka_volterra.json")
    problem = lotka_volterra(**answer["data"], rtol=1e-5, atol=1e-3)
    posterior = tc.sample(problem, seed=0, ess=1000)
    for i, name in enumerate(posterior.names):
        mean, sd, error = (posterior.statistics[column][i] for column in ("mean", "sd", "mcse"))
        stan = answer["parameters"][name]
        assert abs(mean - stan["mean"]) < 4 * np.hypot(error, stan["mcse_mean"])
        assert abs(sd - stan["sd"]) < 4 * stan["mcse_sd"] * np.hypot(1, error / stan["mcse_mean"])
