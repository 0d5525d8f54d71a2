import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad_vec
from scipy.interpolate import BSpline

import torchcal as tc
from torchcal.splines import BSplineBasis

KNOTS = np.array([-1.0, -0.2, 0.1, 1.5, 2.0])


@settings(max_examples=25)
@given(st.lists(st.floats(0.05, 3), min_size=1, max_size=7), st.integers(1, 4))
def test_values_and_derivatives_are_scipys(gaps, degree):
    knots = np.cumsum([-2, *gaps])
    basis, x = BSplineBasis(knots, degree), np.linspace(knots[0], knots[-1], 23)
    expected = BSpline(np.pad(knots, degree, "edge"), np.eye(basis.size), degree)
    for derivative in range(degree):
        np.testing.assert_allclose(basis(x, derivative), expected(x, derivative), atol=1e-9 * 20**derivative)


def test_it_continues_as_a_line_and_autograd_agrees():
    basis, x = BSplineBasis(KNOTS), torch.tensor([-3, -1, 0.3, 2, 5], dtype=torch.float64)
    np.testing.assert_allclose(basis(x) @ basis.greville(), x, atol=1e-12)
    np.testing.assert_allclose(basis(5.0), basis(2.0) + 3 * basis(2.0, 1), atol=1e-12)
    np.testing.assert_allclose(torch.autograd.functional.jacobian(basis, x).sum(-1), basis(x, 1), atol=1e-12)


@pytest.mark.parametrize("knots", [KNOTS, KNOTS[[0, 1, 3, 4]]])
def test_a_cyclic_basis_joins_smoothly(knots):
    basis, x = BSplineBasis(knots, cyclic=True), np.linspace(-1, 2, 17)
    np.testing.assert_allclose(basis(x).sum(1), 1)
    np.testing.assert_allclose(basis(x + 6), basis(x), atol=1e-12)
    for derivative in range(3):
        np.testing.assert_allclose(basis(2 - 1e-9, derivative), basis(-1.0, derivative), atol=1e-6)


def test_the_gram_matrix_is_the_integral():
    root, spline = BSplineBasis(KNOTS).gram_root(2), BSpline(np.pad(KNOTS, 3, "edge"), np.eye(7), 3)
    integral = quad_vec(lambda x: np.outer(spline(x, 2), spline(x, 2)), -1, 2, points=KNOTS)[0]
    np.testing.assert_allclose(root.T @ root, integral, atol=1e-8)


def test_repeated_knots_are_refused():
    with pytest.raises(tc.InputError, match="strictly increasing"):
        BSplineBasis([0, 1, 1, 2])
