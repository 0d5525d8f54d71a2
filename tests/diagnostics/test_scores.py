import numpy as np
import pytest
from scipy import stats

import torchcal as tc
from torchcal.diagnostics import LEVELS, coverage_curve


def test_a_correct_model_of_counts_follows_the_diagonal():
    y = np.repeat([0, 1, 2], [9, 6, 1])  # in the exact proportions of Binomial(2, 1/4)
    np.testing.assert_allclose(coverage_curve(np.tile(y[:, None], 16), y), LEVELS)
    # If it says that 0 is certain, the other 7 of the 16 are never inside.
    np.testing.assert_allclose(coverage_curve(np.zeros((5, 16)), y), LEVELS * 9 / 16)


def test_coverage_is_that_of_the_normal_intervals_whatever_the_chains():
    draws = stats.norm.ppf(np.linspace(0, 1, 2002)[1:-1]).reshape(4, 500, 1).repeat(4, 2)
    y = np.array([0.3, -0.8, 1.5, -2.5])
    assert coverage_curve(draws, y, [0.5, 0.68, 0.95]).tolist() == [0.25, 0.5, 0.75]
    assert coverage_curve(draws, y, 0.68) == 0.5
    with pytest.raises(tc.InputError, match="y is NaN"):
        coverage_curve(draws, y * np.nan)
