"""Why must a normalisation error scale the prediction, and never the data?"""

import numpy as np
from numpy.testing import assert_allclose

import torchcal as tc
from torchcal import terms as T

sigma = 0.1
s = 0.2
level = tc.Parameter("level", bounds=(0, 3))


def estimate(n, make_term):
    y = 1 + sigma * (-1) ** np.arange(n)  # the mean is 1, and the scatter is as reported
    comparison = tc.Comparison(tc.Dataset(np.arange(n), y, sigma), tc.Model(lambda x, level: level, [level]))
    problem = tc.Problem([tc.Constraint([comparison], [make_term()])])
    return tc.find_map(problem, init=[1.0]).theta[0], problem


for n in (10, 100):
    # Built from the data, the mode biases the fit low, without limit as n grows.
    biased, _ = estimate(n, lambda: tc.Term(lambda c: s * c.y, kind="mode", constant=True))
    assert_allclose(biased, 1 / (1 + n * s**2), rtol=1e-6)

    # Built from the prediction, as T.normalization does, a bias of order s² remains and does not grow.
    safe, _ = estimate(n, lambda: T.normalization(magnitude=s))
    assert abs(safe - 1) < s**2
    assert_allclose(estimate(n, lambda: T.offset(magnitude=s))[0], 1, rtol=1e-6)

    # A mode fixed at a first estimate has no bias here, and is factored once.
    refitted, problem = estimate(n, lambda first=safe: tc.Term(s * first, kind="mode"))
    assert_allclose(refitted, 1, rtol=1e-6)
    assert str(problem).count(", factored once") == 1
