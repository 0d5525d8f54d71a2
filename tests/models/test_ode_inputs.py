"""Switches, pulses, doses and steady states, against closed forms, natively and by torchdiffeq."""

import math

import numpy as np
import pytest
import torch
from odes import assert_matches, fit, unknowns
from simple import normal

import torchcal as tc

both_solvers = pytest.mark.parametrize("solver", ["auto", "torchdiffeq"])
every_solver = pytest.mark.parametrize("solver", ["auto", "stiff", "torchdiffeq"])
HOURS = [4, 12.5, 14, 20, 48]


def decayed(t, since, k):
    """What is left at t of a unit that came at `since`."""
    return torch.exp(-k * (t - since).clamp(min=0)) * (t >= since)


def infused(t, start, duration, k):
    """The same of a unit rate."""
    return (torch.exp(-k * (t - start - duration).clamp(min=0)) - torch.exp(-k * (t - start).clamp(min=0))) / k


def by_if(t, start, width):
    if start <= t < start + width:
        return 1.0
    return 0.0


BOXES = {
    "where": lambda t, start, width: torch.where((t >= start) & (t < start + width), 1.0, 0.0),
    "abs": lambda t, start, width: (abs(t - start - width / 2) < width / 2).double(),
    "square": lambda t, start, width: ((t - start - width / 2) ** 2 < width**2 / 4).double(),
    "signs": lambda t, start, width: (torch.sign(t - start) - torch.sign(t - start - width)) / 2,
    "logarithm": lambda t, start, width: (torch.log(t + 1) > torch.log(start + 1)) * (t <= start + width),
    "table": lambda t, start, width: tc.interpolate(
        t, torch.stack([0 * start, start, start + width]), [0, 1, 0], "previous"
    ),
    "if": by_if,
}


@pytest.mark.parametrize("name", BOXES)
def test_a_short_box_is_found_however_it_is_written(name):
    model = tc.ODEModel(lambda t, y, k, a, *box: k * (10 - y) + a * BOXES[name](t, *box), 10.0, unknowns(4))
    theta = [0.1, 6000, 13.0, 0.01]
    assert_matches(
        model, HOURS, lambda t, k, a, *box: 10 + a * infused(t, *box, k), theta, second=name in ("where", "square")
    )


@pytest.mark.parametrize("solver", ["stiff", "torchdiffeq"])
def test_a_short_box_is_found_by_the_other_methods(solver):
    model = tc.ODEModel(lambda t, y, k, a, *box: a * BOXES["where"](t, *box) - k * y, 0.0, unknowns(4), solver=solver)
    assert_matches(model, HOURS, lambda t, k, a, *box: a * infused(t, *box, k), [0.1, 600, 13.0, 0.01], second=True)


@pytest.mark.parametrize(
    ("is_on", "solver"),
    [
        (lambda t, period: t % period < 0.01, "auto"),
        (lambda t, period: t % period < 0.01, "torchdiffeq"),
        (lambda t, period: torch.frac(t / period) * period < 0.01, "auto"),
        (lambda t, period: torch.cos(math.tau * (t - 0.005) / period) > torch.cos(math.tau * 0.005 / period), "auto"),
    ],
    ids=["remainder", "remainder by torchdiffeq", "frac", "cosine"],
)
def test_a_periodic_switch_and_the_gradient_in_its_period(is_on, solver):
    model = tc.ODEModel(lambda t, y, k, period: 100 * is_on(t, period) - k * y, 0.0, unknowns(2), solver=solver)
    assert_matches(
        model, HOURS, lambda t, k, p: 100 * sum(infused(t, i * p, 0.01, k) for i in range(7)), [0.1, 7.3], 1e-4
    )


PULSES = {
    "Gaussian": (lambda x: torch.exp(-(x**2)), math.sqrt(math.pi)),
    "two sigmoids": (lambda x: torch.sigmoid(x + 1) - torch.sigmoid(x - 1), 2),
    "two tanhs": (lambda x: torch.tanh(x + 1) - torch.tanh(x - 1), 4),
    "sech": (lambda x: torch.cosh(x.clamp(-300, 300)) ** -2, 2),
    "rational": (lambda x: 1 / (1 + x**4), math.pi / math.sqrt(2)),
    "power": (lambda x: (1 + x**2) ** -2.5, 4 / 3),
    "triangle": (lambda x: torch.relu(1 - x.abs()), 1),
}


@pytest.mark.parametrize(("name", "solver"), [*((name, "auto") for name in PULSES), ("Gaussian", "torchdiffeq")])
def test_a_smooth_pulse_of_a_millionth_of_the_span_is_resolved(name, solver):
    shape, area = PULSES[name]
    model = tc.ODEModel(
        lambda t, y, k, at: shape((t - at) / 5e-5) / 5e-5 + k * (1 - y), 1.0, unknowns(2), solver=solver
    )
    # The derivative in its time is what is left of terms 200,000 times larger, which torchdiffeq holds to rtol.
    rtol = 2e-4 if solver == "auto" else 0.2
    assert_matches(model, HOURS, lambda t, k, at: 1 + area * decayed(t, at, k), [0.1, 13.0], rtol)


@pytest.mark.parametrize("name", ["Gaussian", "two sigmoids", "rational", "triangle"])
def test_a_pulse_in_a_state_is_resolved(name):
    shape, area = PULSES[name]
    model = tc.ODEModel(
        lambda t, y, k, v: (shape((y[1] - 26) / 1e-3) / 1e-3 + k * (1 - y[0]), v), [1.0, 0.0], unknowns(2)
    )
    assert_matches(model.output(0), HOURS, lambda t, k, v: 1 + area / v * decayed(t, 26 / v, k), [0.1, 2.0], 1e-4)


def test_switches_and_doses_that_fall_together_each_keep_their_own_derivative():
    def rhs(t, y, a, b, period):
        return (t > 12) + 2.0 * (t > a) + 4.0 * (t >= b) + 8.0 * (t % period < 1) - 0.1 * y

    def closed_form(t, a, b, period, at):
        steps = sum(size * infused(t, start, 99, 0.1) for size, start in [(1, 12), (2, a), (4, b)])
        return steps + 8 * sum(infused(t, i * period, 1, 0.1) for i in range(2)) + 5 * decayed(t, at, 0.1)

    model = tc.ODEModel(rhs, 0.0, unknowns(3), doses=tc.Dose(normal("at"), 0, 5))
    assert_matches(model, [4, 12.5, 20], closed_form, [12.0] * 4)


def test_a_slope_with_a_pole_at_the_start_is_followed_or_given_up():
    weibull = tc.ODEModel(lambda t, y, b: b * t ** (b - 1) * torch.exp(-(t**b)), 0.0, unknowns(1))
    assert_matches(weibull, [0.5, 4], lambda t, b: 1 - torch.exp(-(t**b)), [0.6])
    assert "nearly infinite" in fit(tc.ODEModel(lambda t, y, a: a / t, 0.0, unknowns(1)), [1.0]).verify([1.0])[0]


def test_a_period_that_is_too_short_to_follow_is_given_up():
    assert np.isnan(tc.ODEModel(lambda t, y, period: t % period, 0.0, unknowns(1))([1.0], 1e-12))


@pytest.mark.parametrize("solver", ["auto", "stiff"])
def test_a_switch_in_the_state_has_first_and_second_derivatives(solver):
    model = tc.ODEModel(lambda t, y, k, level, v: torch.where(y > level, -k * y, -v), 4.0, unknowns(3), solver=solver)

    def closed_form(t, k, level, v):
        reached = torch.log(4 / level) / k
        return torch.where(t < reached, 4 * torch.exp(-k * t), level - v * (t - reached))

    assert_matches(model, [1, 3, 5], closed_form, [0.5, 1.5, 0.2], second=True)


@pytest.mark.parametrize("solver", ["auto", "nonstiff"])
def test_a_thermostat_holds_its_level_until_the_cold_is_too_much(solver):
    """It cools to the level, slides along it, and leaves it once the growing loss exceeds the heater's power."""
    model = tc.ODEModel(lambda t, y, power, level: power * (y < level) - t, 3.0, unknowns(2), solver=solver)

    def closed_form(t, power, level):
        return torch.where(t < torch.sqrt(6 - 2 * level), 3 - t**2 / 2, level - (t - power).clamp(min=0) ** 2 / 2)

    assert_matches(model, [1, 3, 5, 7], closed_form, [4.0, 1.0], second=True)


def test_dry_friction_holds_a_block_until_it_is_kicked_again():
    def rhs(t, y, friction, kick):
        return y[1], 0.5 - friction * y[1].sign()

    def closed_form(t, friction, kick):
        braking = friction - 0.5
        moving = [torch.minimum((t - at).clamp(min=0), kick / braking) for at in (0, 5)]
        return sum(kick * s - braking * s**2 / 2 for s in moving)

    params = unknowns(2)
    model = tc.ODEModel(rhs, [0.0, 0.0], params, doses=tc.Dose([0, 5], 1, params[1]), output=0)
    assert_matches(model, [1, 4, 6, 9], closed_form, [2.0, 3.0])


def test_a_tank_that_feeds_another_may_both_run_dry():
    def rhs(t, y, first, second):
        drawn = torch.where(y[0] > 0, first, 0), torch.where(y[1] > 0, second, 0)
        return 0.1 * t - drawn[0], drawn[0] - drawn[1], drawn[1]

    def closed_form(t, first, second):
        """Both are dry by t = 4. The second fills again from 10 × its rate, and the first later."""
        return 2 + 0.05 * t**2 - 0.05 * (t - 10 * second).clamp(min=0) ** 2 + 0 * first

    assert_matches(tc.ODEModel(rhs, [1.0, 1.0, 0.0], unknowns(2), output=2), [6, 11, 20], closed_form, [1.5, 1.0])


def test_a_state_that_barely_passes_a_threshold_is_seen():
    model = tc.ODEModel(lambda t, y, top: (y[1], -1.0, (y[0] > top).double()), [0.0, 1.0, 0.0], unknowns(1), output=2)
    assert_matches(model, [37.0], lambda t, top: 2 * torch.sqrt(1 - 2 * top) + 0 * t, [0.4999], 1e-4)


@pytest.mark.parametrize("root", [lambda y: torch.where(y > 0, y.sqrt(), 0), lambda y: y.clamp(min=0).sqrt()])
def test_a_tank_stays_empty_though_its_law_is_undefined_below_zero(root):
    model = tc.ODEModel(lambda t, y, k: -k * root(y), 1.0, unknowns(1))
    assert_matches(model, [1, 3, 9], lambda t, k: (1 - k * t / 2).clamp(min=0) ** 2, [0.5])


@both_solvers
def test_the_gradient_is_right_for_a_state_that_is_still_zero(solver):
    model = tc.ODEModel(lambda t, y, a: (y[1], a - 9 * y[0]), [0.0, 0.0], unknowns(1), output=0, solver=solver)
    assert_matches(model, [1, 9], lambda t, a: a * (1 - torch.cos(3 * t)) / 9, [0.0])


@every_solver
def test_boluses_and_infusions_with_unknown_times_amounts_and_durations(solver):
    k, lag, amount, duration = params = [normal(name) for name in ("k", "lag", "amount", "duration")]
    doses = [tc.Dose(lambda k, lag: lag + torch.tensor([0.0, 12.0]), 0, amount), tc.Dose([15, 30], 0, "mg", duration)]
    model = tc.ODEModel(lambda t, y, k, lag: -k * y, 0.0, [k, lag], doses=doses, solver=solver)
    assert model.params == params

    def closed_form(t, k, lag, amount, duration):
        infusions = 20 * infused(t, 15, duration, k) + 40 * infused(t, 30, duration, k)
        return amount * (decayed(t, lag, k) + decayed(t, lag + 12, k)) + infusions / duration

    assert_matches(model, HOURS, closed_form, [0.1, 0.7, 50, 6.0], second=solver == "auto", meta={"mg": [20, 40]})


@both_solvers
@pytest.mark.parametrize(("t0", "unit"), [(0, 1), (1.7e9, 1e-12)])
def test_a_reading_at_the_time_of_a_dose_is_taken_after_it(solver, t0, unit):
    times = t0 + np.array([0, 0.5, 12, 24])
    dose = tc.Dose(times[[0, 2, 3]], 0, unit)
    model = tc.ODEModel(lambda t, y, k: -k * y, 0.0, unknowns(1), t0=t0, doses=dose, solver=solver)
    assert_matches(model, times, lambda t, k: unit * sum(decayed(t, at, k) for at in dose.time), [0.1])


def test_a_function_may_give_the_doses():
    def doses(k, share, meta):
        return [tc.Dose(hour, 0, share * 10, meta["drip"]) for hour in meta["hours"]]

    def closed_form(t, k, share):
        return share * 10 / 2 * (infused(t, 1, 2, k) + infused(t, 13, 2, k))

    model = tc.ODEModel(lambda t, y, k, share: -k * y, 0.0, unknowns(2), doses=doses)
    assert_matches(model, HOURS, closed_form, [0.1, 0.8], meta={"hours": [1, 13], "drip": 2})


def test_many_daily_doses_in_a_stiff_system():
    model = tc.ODEModel(
        lambda t, y, k: (-1e4 * y[0], 1e4 * y[0] - k * y[1]),
        [0.0, 0.0],
        unknowns(1),
        doses=tc.Dose(np.arange(60), 0, 1),
    )
    assert_matches(
        model.output(1), [20.5, 59.5], lambda t, k: 1e4 / (1e4 - k) * sum(decayed(t, i, k) for i in range(60)), [0.3]
    )


def test_a_dose_that_moves_before_the_start_has_no_solution():
    lag = normal("lag")
    assert np.isinf(tc.ODEModel(lambda t, y: -y, 0.0, doses=tc.Dose(lag, 0, 1))([1.0], -0.5)).all()


@both_solvers
def test_a_measured_input(solver):
    knots, heights = np.array([1.0, 13.0, 13.01, 13.03, 30.0]), np.array([0.5, 0.5, 300.0, 0.0, 1.0])
    model = tc.ODEModel(
        lambda t, y, a, meta: a * tc.interpolate(t, meta["t"], meta["u"]), 0.0, unknowns(1), solver=solver
    )
    grids = [np.union1d([0, end], knots[knots < end]) for end in HOURS]
    areas = torch.tensor([np.trapezoid(np.interp(grid, knots, heights), grid) for grid in grids])
    assert_matches(model, HOURS, lambda t, a: a * areas, [2.0], 1e-9, meta={"t": knots, "u": heights})


def test_a_table_of_daily_values():
    daily = torch.tensor([1.0, 0, 0, 50, 2, 0, 7], dtype=torch.float64)
    model = tc.ODEModel(lambda t, y, a: a * daily[t.long()], 0.0, unknowns(1))
    assert_matches(model, [3.5, 7], lambda t, a: a * torch.tensor([26.0, 60.0]), [2.0], 1e-9)


@both_solvers
def test_a_start_at_the_steady_state_keeps_the_total_and_leaves_out_the_stimulus(solver):
    def rhs(t, y, on, off, total):
        flow = on * torch.where(t >= 0, 3, 1) * y[0] - off * y[1]
        return -flow, flow

    def closed_form(t, on, off, total):
        before, after = on / (on + off), 3 * on / (3 * on + off)
        return total * (after + (before - after) * torch.exp(-(3 * on + off) * t))

    model = tc.ODEModel(rhs, tc.SteadyState(lambda on, off, total: (total, 0)), unknowns(3), output=1, solver=solver)
    assert_matches(model, [0, 0.3, 2], closed_form, [0.5, 1.0, 4.0], second=solver == "auto")


def test_a_system_with_no_steady_state_is_a_failure():
    growing = tc.ODEModel(lambda t, y, k: k + 0 * y, tc.SteadyState(0.0), unknowns(1))
    assert "no steady state" in fit(growing, [1.0]).verify([1.0])[0]


def test_subjects_with_their_own_doses_inputs_parameters_and_times_are_one_call():
    rng = np.random.default_rng(0)
    rates = tc.Parameter("rates", bounds=(0.05, 0.5), shape=6)
    gains = [normal(f"gain{i}") for i in range(6)]

    def rhs(t, y, rates, gain, meta):
        return gain * tc.interpolate(t, meta["on"], [0, 1], "previous") - rates[meta["number"]] * y

    comparisons, expected = [], []
    theta = torch.tensor(rng.uniform(0.1, 0.4, (3, 12)), requires_grad=True)
    for i, gain in enumerate(gains):
        t = torch.tensor(rng.uniform(0, 40, 2 + i))
        meta = {"number": i, "at": rng.uniform(0, 30, 1 + i % 3), "mg": 10 + i, "on": [0, 5.5 + i]}
        model = tc.ODEModel(rhs, 0.0, [rates, gain], doses=tc.Dose("at", 0, "mg"))
        comparisons.append(tc.Comparison(tc.Dataset(t, 0 * t, 1.0, meta=meta), model))
        k = theta[:, i, None]
        expected.append(
            meta["mg"] * sum(decayed(t, at, k) for at in meta["at"])
            + theta[:, 6 + i, None] * infused(t, 5.5 + i, 99, k)
        )
    problem = tc.Problem([tc.Constraint(comparisons)])
    assert "solved natively, in 1 call" in str(problem)
    found, expected = problem.predict(theta)[0], torch.cat(expected, 1)
    np.testing.assert_allclose(found.detach(), expected.detach(), rtol=2e-5)
    np.testing.assert_allclose(*(torch.autograd.grad(y.sum(), theta)[0] for y in (found, expected)), rtol=2e-5)


@pytest.mark.parametrize(
    ("dose", "message"),
    [
        (tc.Dose(-1, 0, 1), "before the initial state"),
        (tc.Dose(1, 2, 1), "from 0 to 1"),
        (tc.Dose([1, 2], 0, [1, 2, 3]), "equal lengths"),
        (tc.Dose(1, 0, "mg"), "'mg' in the data set's meta"),
        (tc.Dose(1, 0, np.nan), "must be finite"),
        (tc.Dose([1, 2], 0, np.ma.masked_less([5, -999], 0)), "must be finite"),
        (tc.Dose(1, 0, 1, -1), "cannot be negative"),
        ((1, 0, 1), "is a tc.Dose"),
    ],
)
def test_mistakes_in_doses_are_named(dose, message):
    with pytest.raises(tc.InputError, match=message):
        fit(tc.ODEModel(lambda t, y, k: -k * y, [1.0, 2.0], unknowns(1), output=0, doses=[dose]), [1.0])
