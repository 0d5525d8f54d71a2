"""How do I keep less trusted data from updating a calibration?"""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

zero_point = tc.Parameter("zero_point", stats.norm(0, 10))
signal = tc.Parameter("signal", stats.norm(0, 0.5))
blank = tc.Constraint([tc.Comparison(tc.Dataset([0], [1.0], 0.5), tc.Model(lambda x, z: z, [zero_point]))])
reading = tc.Constraint(
    [tc.Comparison(tc.Dataset([0], [4.0], 0.5), tc.Model(lambda x, z, s: z + s, [zero_point, signal]))]
)
imputations = 60
cut = tc.workflows.cut_posterior(tc.Problem([blank]), tc.Problem([reading]), imputations, seed=0)

# The zero point keeps its first-stage posterior, and its uncertainty reaches the signal.
variance = 1 / (4 + 1 / 100)
mean = 4 * variance
error = np.sqrt(variance / imputations)
assert abs(cut["zero_point"].mean() - mean) < 4 * error
assert abs(cut["signal"].mean() - (4 - mean) / 2) < 4 * error / 2
assert_allclose(cut["signal"].var(), 0.125 + cut["zero_point"].var() / 4, rtol=0.1)


# No single posterior is the cut. One problem lets the reading pull the zero point, by as much as its weight allows.
def pulled_to(weight):
    return tc.find_map(tc.Problem([blank, replace(reading, weight=weight)])).theta[0]


for weight in (1.0, 0.1):
    precision = 1 / (0.25 / weight + 0.25)
    assert_allclose(pulled_to(weight), (4 + 4 * precision) / (4.01 + precision), rtol=1e-6)
assert pulled_to(1.0) > mean + 10 * error

# Fixing it at its estimate is the cut with one imputation, and leaves its uncertainty out.
(plug_in,) = tc.sample_together([tc.Problem([reading])], seed=0, fixed={zero_point: [mean]})
assert_allclose(plug_in["signal"].var(), 0.125, rtol=4 * np.sqrt(2 / plug_in.ess))
