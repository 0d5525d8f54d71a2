import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

import torchcal as tc
from torchcal.transforms import Chart

KNOTS = np.array([-1.2, 0.1, 1.2])
ALPHA = np.array([-2.0, 0.7, 1.3, 0.5, 0.2, 0.9])


def test_bases_match_splines2():
    for case in reference.load("smoothing/ispline.json")["cases"]:
        chart = Chart(np.unique(case["full_knots"]), case["m_spline_degree"])
        value, derivative = chart.bases(case["y"])
        assert_allclose(value[:, 1:], case["I"], atol=1e-12, rtol=0)
        assert_allclose(derivative[:, 1:], case["M"], atol=1e-12, rtol=0)


@pytest.mark.parametrize("degree", range(5))
def test_bases_are_integrals_of_unit_mass_b_splines(degree):
    y, padded = np.linspace(-1.2, 1.2, 40), np.pad(KNOTS, degree, "edge")
    count = len(padded) - degree - 1
    splines = BSpline(padded, np.eye(count) * (degree + 1) / (padded[degree + 1 :] - padded[:count]), degree)
    value, derivative = Chart(KNOTS, degree).bases(y)
    assert_allclose(value, np.c_[np.ones(40), splines.antiderivative()(y)], atol=1e-13)
    assert_allclose(derivative, np.c_[np.zeros(40), splines(y)], atol=1e-13)


def test_the_chart_is_affine_in_alpha_with_its_floors_and_offset():
    chart, y, floor = Chart(KNOTS, median=0.3), np.array([-0.4, 0.8]), 1e-8 / 2.4
    value, derivative = (part.numpy() for part in chart.bases(y))
    for scale in (0.0, 1.0, 2.0, -0.5):
        at = chart(y, scale * ALPHA, 0.1)
        assert_allclose(at.h, scale * value @ ALPHA + 0.1 + floor * (y - 0.3), rtol=1e-14)
        assert_allclose(at.slope, scale * derivative @ ALPHA + floor, rtol=1e-14)
        assert_allclose(at.lower, scale * ALPHA[0] + 0.1 - 1.5 * floor, rtol=1e-14)
        assert_allclose(at.upper - at.lower, scale * ALPHA[1:].sum() + 1e-8, atol=1e-14)
    jacobian = torch.autograd.functional.jacobian(lambda alpha: tuple(chart(y, alpha)), torch.tensor(ALPHA))
    for found, expected in zip(jacobian, (value, derivative, *chart.endpoints()), strict=True):
        assert_array_equal(found, expected)


def test_a_transform_mixes_the_shape_columns_and_the_endpoints_are_its_sums():
    transform = np.array([[1.0, 0.0], [0.5, 2.0], [0.25, -1.0]])
    plain, chart, y = Chart([0, 1], 2), Chart([0, 1], 2, transform=transform), [-1, 0, 0.3, 1, 4]
    assert [part.tolist() for part in chart.endpoints()] == [[1, 0, 0], [1, 1.75, 1]]
    assert_allclose(chart.bases([0, 1])[0], torch.stack(chart.endpoints()), atol=1e-14)
    for raw, mixed in zip(plain.bases(y), chart.bases(y), strict=True):
        assert_allclose(mixed, np.c_[raw[:, 0], raw[:, 1:].numpy() @ transform], atol=1e-13)


def test_the_tails_are_straight_smoothly_joined_and_unbounded():
    chart = Chart(KNOTS)
    for end, steps in ((-1.2, -np.array([1e-6, 0.25, 3, 250])), (1.2, np.array([1e-6, 0.25, 3, 250]))):
        (anchor, slope), (value, derivative) = chart.bases(end), chart.bases(end + steps)
        assert slope.sum() > 1
        assert_allclose(value, anchor + torch.outer(torch.tensor(steps), slope), rtol=1e-12, atol=1e-12)
        assert_array_equal(derivative, slope.expand(4, -1))
        for inside, outside in zip(chart.bases(end * (1 - 1e-9)), chart.bases(end * (1 + 1e-9)), strict=True):
            assert_allclose(inside, outside, atol=1e-7)
    far = chart([-1e3, -1.2, 0, 1.2, 1e3], ALPHA)
    assert (far.h.diff() > 0).all() and far.h[0] < -100 and far.h[-1] > 100 and (far.slope > 1e-3).all()


def test_points_outside_do_not_change_those_inside():
    y = np.linspace(-1.2, 1.2, 7)
    for alone, mixed in zip(Chart(KNOTS).bases(y), Chart(KNOTS).bases(np.r_[y, -9, 9]), strict=True):
        assert_array_equal(alone, mixed[:7])


@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
def test_knots_follow_the_data_and_guard_its_range_in_any_units(unit):
    y = unit * np.random.default_rng(0).lognormal(size=5000)
    knots = Chart.placed(y, 10).knots.numpy()
    assert_allclose([y.min() - knots[0], knots[-1] - y.max()], 1e-3 * np.ptp(y))
    assert (counts := np.histogram(y, knots)[0]).min() > 0 and counts.max() < 1500


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(0, 10**6), st.integers(0, 4))
def test_the_inverse_undoes_the_chart(seed, degree):
    rng = np.random.default_rng(seed)
    chart = Chart(np.cumsum(rng.lognormal(0, 2, rng.integers(2, 9))), degree)
    alpha, h = rng.lognormal(-1, 2, (20, chart.size)), rng.normal(0, 8, (3, 20))
    assert_allclose(chart(chart.inverse(h, alpha), alpha).h, h, atol=1e-7)


def test_the_inverse_has_two_derivatives_and_keeps_infinities():
    arguments = torch.tensor([-5.0, -1.0, 0.5, 6.0]).double().requires_grad_(), torch.tensor(ALPHA, requires_grad=True)
    assert torch.autograd.gradcheck(Chart(KNOTS).inverse, arguments)
    assert torch.autograd.gradgradcheck(Chart(KNOTS).inverse, arguments)
    assert_array_equal(Chart(KNOTS).inverse([-np.inf, np.inf, np.nan], ALPHA), [-np.inf, np.inf, np.nan])


def test_bad_charts_are_refused():
    for attempt, message in [
        (lambda: Chart([0, 0, 1]), "strictly increasing"),
        (lambda: Chart(KNOTS, 9), "degree"),
        (lambda: Chart(KNOTS, transform=np.eye(2)), "5 I-splines"),
        (lambda: Chart(KNOTS)(0.0, ALPHA[:1]), "6 coordinates"),
        (lambda: Chart.placed([1, 1]), "not all the same"),
        (lambda: Chart.placed([1, 2], 1), "number of knots"),
        (lambda: Chart.from_record(**Chart(KNOTS).record() | {"name": "squared"}), "'squared'"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            attempt()
