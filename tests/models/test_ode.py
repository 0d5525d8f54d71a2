import collections
import copy
import types
from concurrent.futures import ThreadPoolExecutor

import dill
import numpy as np
import odes
import pytest
import reference
import torch
from odes import predation
from scipy import stats
from scipy.integrate import solve_ivp
from simple import normal
from torch.fx.experimental.proxy_tensor import make_fx

import torchcal as tc

T = np.array([3.0, 0.0, 0.5, 1.0, 1.0, 2.0])


def fit(model, t=T, **options):
    return odes.fit(model, t, **options)


def lotka_volterra(t, hare, lynx, **options):
    rates = [
        tc.Parameter(name, stats.norm(*prior), bounds=(0, None))
        for name, prior in {"alpha": (1, 0.5), "beta": (0.05, 0.05), "gamma": (1, 0.5), "delta": (0.05, 0.05)}.items()
    ]
    starts = [tc.Parameter(name, stats.lognorm(1, scale=10)) for name in ("u0", "v0")]
    ode = tc.ODEModel(predation, lambda *values: values[4:], rates + starts, **options)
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


def test_a_state_that_stays_far_smaller_than_the_others_is_accurate():
    ode = tc.ODEModel(lambda t, y, k: (1e9, 1e-21 * (y[0] - 1e9) - k * y[1]), [1e9, 0.0], [normal("k")], output=1)
    odes.assert_matches(ode, [0.1, 1, 50], lambda t, k: 1e-12 * (k * t + torch.expm1(-k * t)) / k**2, [20.0])


def test_first_and_second_derivatives_match_the_closed_form():
    params = [normal("k"), normal("a")]
    ode = fit(tc.ODEModel(lambda t, y, k, a: -k * t * y, lambda k, a: a, params, rtol=1e-7))
    exact = fit(tc.Model(lambda t, k, a: a * torch.exp(-k * t**2 / 2), params))
    theta = torch.tensor([0.7, 1.3], dtype=torch.float64)
    for derivative in (torch.autograd.functional.jacobian, torch.autograd.functional.hessian):
        np.testing.assert_allclose(*(derivative(p.log_posterior, theta) for p in (ode, exact)), rtol=1e-5)


def test_two_outputs_share_one_solve_and_match_scipy():
    t, values = np.arange(21.0), [0.55, 0.028, 0.8, 0.024, 34.0, 5.9]
    problem = lotka_volterra(t, np.ones(21), np.ones(21))
    assert "solved natively, in 1 call" in str(problem)
    exact = solve_ivp(predation, (0, 20), values[4:], "DOP853", t, args=values, rtol=1e-11, atol=1e-11).y
    np.testing.assert_allclose(problem.predict([*values, 1, 1], physical=True)[0], exact.ravel(), rtol=1e-4)


def test_rows_with_no_solution_do_not_change_the_others():
    model = tc.ODEModel(lambda t, y, a, k: a * y**2 - k * (y - torch.cos(t)) * (a + 1).sqrt(), 1.0, odes.unknowns(2))
    problem = fit(model)
    good = torch.tensor([[0.1, 1.0], [-0.5, 0.0], [0.0, 1e6]], dtype=torch.float64)
    blow_up = [[a, 0.0] for a in np.linspace(1, 5, 50)]
    theta = torch.cat([good, good.new_tensor([[-2.0, 1.0], *blow_up])]).requires_grad_()
    assert model(T, *theta.detach().T)[3:].isinf().all()
    density = problem.log_likelihood(theta.detach())
    assert density[3:].isneginf().all()
    np.testing.assert_allclose(density[:3], [problem.log_likelihood(row) for row in good], rtol=1e-12)
    (gradient,) = torch.autograd.grad(problem.log_likelihood(theta)[:3].sum(), theta)
    assert gradient[:3].isfinite().all() and gradient[:3].all() and not gradient[3:].any()


@pytest.mark.parametrize("kind", [dict, collections.UserDict], ids=["listed", "traced again"])
def test_what_the_function_reads_from_outside_is_never_out_of_date(kind):
    settings = kind({"rate": 1.0, "from": np.array([0.0]), "factor": torch.tensor(1.0), "on": True})

    def rhs(t, y, k):
        return k * settings["rate"] * settings["factor"] * (t > float(settings["from"][0])) if settings["on"] else 0

    initial = [0.0]
    problem = fit(tc.ODEModel(rhs, initial, [normal("k")]), [4.0])
    for change, expected in [
        (lambda: None, 4),
        (lambda: settings.update(rate=2.0), 8),
        (lambda: settings["from"].fill(1), 6),
        (lambda: settings["factor"].mul_(3), 18),
        (lambda: settings.update(on=False), 0),
        (lambda: initial.__setitem__(0, 7.0), 7),
    ]:
        change()
        assert problem.predict([1.0])[0] == pytest.approx(expected)


@pytest.mark.parametrize("solver", ["auto", "torchdiffeq"])
def test_a_function_may_write_to_its_arguments(solver):
    def doubled(k, meta):
        k *= 2
        meta["one"] *= 2
        return k * float(meta["one"][0]) / 2

    def rhs(t, y, k, meta):
        t -= 1
        y[0] *= -doubled(k, meta)
        return y

    def output(y, k, meta):
        y *= doubled(k, meta)
        return y[0]

    meta = {"one": np.ones(1)}
    model = tc.ODEModel(rhs, [0.0], [normal("k")], solver=solver, output=output, doses=tc.Dose(0, 0, doubled))
    odes.assert_matches(model, [1.0, 2.0], lambda t, k: 4 * k**2 * torch.exp(-2 * k * t), [0.4], meta=meta)
    assert meta["one"] == 1


def test_a_function_may_fill_one_buffer_again_and_again():
    buffer = torch.zeros(2, dtype=torch.float64)

    def rhs(t, y, k):
        buffer[0] = y[1]
        buffer[1] = -k * y[0]
        return buffer

    odes.assert_matches(
        tc.ODEModel(rhs, [1.0, 0.0], [normal("k")], output=0), [2.0], lambda t, k: (k**0.5 * t).cos(), [2.0]
    )


def test_closures_of_one_function_are_each_kept_up_to_date():
    def growing_at(rate):
        return lambda t, y, k: k * rate.value

    rates, k = [types.SimpleNamespace(value=1.0), types.SimpleNamespace(value=2.0)], normal("k")
    models = [tc.ODEModel(growing_at(rate), 0.0, [k]) for rate in rates]
    problem = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset([1.0], [1.0], 1.0), model) for model in models])])
    rates[0].value = 5.0
    np.testing.assert_allclose(problem.predict([1.0])[0], [5, 2])


def test_a_function_with_a_memory_is_refused_but_one_that_counts_its_calls_is_not():
    is_on, top, calls = [True], [0.0], []

    def thermostat(t, y):
        if y > 1:
            is_on[0] = False
        if y < 0.5:
            is_on[0] = True
        return 1.0 if is_on[0] else -1.0

    def running_maximum(t, y):
        top[0] = torch.maximum(torch.as_tensor(top[0]), y)
        return top[0]

    def counted(t, y):
        calls.append(t)
        return 1.0

    for rhs in (thermostat, running_maximum):
        with pytest.raises(tc.InputError, match="something else each time"):
            tc.ODEModel(rhs, 0.0)([1.0])
    assert tc.ODEModel(counted, 0.0)([2.0]) == pytest.approx(2)


def test_a_state_at_the_edge_of_a_root_is_a_failure_and_not_a_zero():
    problem = fit(tc.ODEModel(lambda t, y, k: -k * y.sqrt() - 0.01, 1.0, [normal("k")]))
    assert "Clamp a state" in problem.verify([1.0])[0]


def test_threads_may_build_and_solve_at_once():
    def solved(rate):
        model = tc.ODEModel(lambda t, y, k: torch.where(t > rate, -rate * k * y, 0), 1.0, [normal("k")])
        odes.assert_matches(model, [5.0], lambda t, k: torch.exp(-rate * k * (t - rate)), [0.3])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(solved, [0.5, 0.5, 1.5]))


def test_transforms_and_a_recorded_graph_see_the_solve():
    t = torch.tensor([0.5, 2.0], dtype=torch.float64)
    solve = odes.of_vector(tc.ODEModel(lambda t, y, k, a: -k * y, lambda k, a: a, odes.unknowns(2)), t)
    theta = torch.tensor([0.7, 1.3], dtype=torch.float64)
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        np.testing.assert_allclose(
            transform(solve)(theta), transform(lambda x: x[1] * (-x[0] * t).exp())(theta), atol=1e-5
        )

    def gradient(rows):
        return torch.autograd.grad(solve(rows).sum(), rows)[0]

    rows = theta.repeat(3, 1).requires_grad_()
    assert torch.equal(make_fx(gradient)(rows)(2 * rows), gradient(2 * rows))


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
    assert "Lower rtol and atol" in spring(atol=1e-3).verify([1000.0])[0]
    assert "Raise max_steps" in spring(max_steps=60).verify([300.0])[0]


@pytest.mark.parametrize(("atol", "complains"), [(None, False), (1e-3, True)])
def test_a_solve_inside_another_function_joins_the_verdict(atol, complains):
    k = normal("k")
    spring = tc.ODEModel(lambda t, y, k: (y[1], -k * y[0]), [1e-6, 0.0], [k], atol=atol, output=0)
    complaints = fit(tc.Model(lambda t, k: 2 * spring(t, k), [k])).verify([1000.0])
    assert ["Lower rtol and atol" in complaint for complaint in complaints] == [True] * complains


def test_the_posterior_of_a_rate_and_an_initial_state_is_that_by_quadrature():
    t = np.linspace(0.5, 6, 12)
    y = np.random.default_rng(0).normal(5 * np.exp(-0.5 * t), 0.1)
    rate = tc.Parameter("rate", bounds=(0.3, 0.7))
    decay = tc.ODEModel(lambda t, y, rate: -rate * y, [tc.Parameter("start", bounds=(4, 6))], [rate])
    posterior = tc.sample(tc.Problem([tc.Comparison(tc.Dataset(t, y, 0.1), decay)]), seed=0, ess=400)

    grid = np.stack(np.meshgrid(np.linspace(0.3, 0.7, 200), np.linspace(4, 6, 200)), -1).reshape(-1, 2)
    likelihood = stats.norm.pdf(y, grid[:, 1:] * np.exp(-grid[:, :1] * t), 0.1).prod(1)
    means = np.average(grid, 0, likelihood)
    assert (abs(posterior.statistics["mean"] - means) < 4 * posterior.statistics["mcse"]).all()
    grid_error = 2 / 200  # its end points count in full
    assert abs(posterior.log_z - np.log(likelihood.mean())) < 4 * posterior.log_z_err + grid_error


def test_a_matrix_state_is_the_exponential_of_its_generator():
    generator = torch.tensor([[-1.0, 2.0], [0.5, -3.0]], dtype=torch.float64)
    model = tc.ODEModel(lambda t, y, k: k * generator @ y, np.eye(2), [normal("k")], output=lambda y, k: y[0, 1])
    odes.assert_matches(model, [0.5, 2], lambda t, k: (k * t[:, None, None] * generator).matrix_exp()[:, 0, 1], [0.7])


def test_what_is_missing_from_meta_is_named():
    model = tc.ODEModel(lambda t, y, meta: -meta["rate"] * y, "start")
    with pytest.raises(tc.InputError, match=r"'rate' is not in the data set's meta, which has \['start'\].$"):
        model([1.0], meta={"start": 1.0})
    with pytest.raises(tc.InputError, match="initial state must be finite"):
        model([1.0], meta={"start": np.nan, "rate": 1.0})


@pytest.mark.parametrize(
    ("rhs", "options", "message"),
    [
        (lambda t, y, k: -k * y, {}, "Pick one with model.output"),
        (lambda t, y, k: -k * y, {"output": 2}, "2 states"),
        (lambda t, y, k: -k * y, {"t0": 1}, "before the initial state"),
        (lambda t, y, k: -k * y, {"rtol": 0}, "0 < rtol"),
        (lambda t, y, k: -k * y[0], {"output": 0}, "rhs gives shape"),
        (lambda t, y, k: -k * y, {"solver": "rk4"}, "solver is one of"),
        (lambda t, y, k: torch.randn(2), {"output": 0}, "random numbers"),
        (lambda t, y, k: y * np.random.default_rng().normal(), {"output": 0}, "something else each time"),
        (lambda y, t, k: -k * y, {"output": 0}, "time first"),
        (lambda t, y, k: y if k > 0 else None, {"output": 0}, "returns None"),
        (lambda t, y, k: y * float("1,5") if t > 1 else y, {"output": 0}, "could not convert"),
        (lambda t, y, k: y * tc.interpolate(t, [0, 1], [0, np.nan]), {"output": 0}, "have a NaN"),
        (lambda t, y, k: y * (t == 1), {"output": 0}, "use tc.Dose"),
        (lambda t, y, k: float(k) * y, {"output": 0}, "torch.exp for np.exp"),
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
