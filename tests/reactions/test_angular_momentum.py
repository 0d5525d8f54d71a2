import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import sph_harm_y
from sympy import Rational
from sympy.physics import wigner

from torchcal.reactions.solvers.angular_momentum import clebsch_gordan, nine_j, projections, six_j, spherical_harmonics


def exactly(function, *momenta):
    try:
        return float(function(*(Rational(int(2 * j), 2) for j in momenta)))
    except ValueError:  # a triad that does not sum to a whole number
        return 0.0


@given(st.sampled_from([0, 0.5, 1, 3.5, 40, 700.5]), st.sampled_from([0, 0.5, 1, 2, 3.5, 8]), st.data())
def test_against_exact_arithmetic(large, small, data):
    def shift(j):
        return float(data.draw(st.sampled_from(list(projections(j)))))

    total, alpha, beta = abs(large + shift(small)), shift(min(large, 4 + large % 1)), shift(small)
    expected = exactly(wigner.clebsch_gordan, large, small, total, alpha, beta, alpha + beta)
    assert clebsch_gordan(large, alpha, small, beta, total) == pytest.approx(expected, abs=1e-9)
    momenta = (large, small, total, 4, abs(total + shift(4)), abs(small + shift(4)))
    assert six_j(*momenta) == pytest.approx(exactly(wigner.wigner_6j, *momenta), abs=1e-10)


@pytest.mark.parametrize("momenta", [(3, 0.5, 2.5, 2, 0.5, 2.5, 3, 1, 4), (20, 0.5, 20.5, 1, 0.5, 1.5, 21, 1, 20)])
def test_nine_j(momenta):
    assert nine_j(*momenta) == pytest.approx(exactly(wigner.wigner_9j, *momenta), rel=1e-10)


def test_spherical_harmonics_at_low_and_high_l():
    m, angles = np.arange(-5, 6), np.array([0.0, 0.3, 2.0, np.pi])
    Y = spherical_harmonics(2000, m, angles)
    np.testing.assert_allclose(Y[:30], sph_harm_y(np.arange(30)[:, None, None], m[:, None], angles, 0).real, atol=1e-12)
    assert Y[2000, 8, 1] == pytest.approx(float(mpmath.spherharm(2000, 3, 0.3, 0).real), abs=1e-10)
