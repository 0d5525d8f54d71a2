"""How do I fit counts, including empty bins?"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

exposure = np.array([1.0, 2.0, 0.5, 4.0])
counts = np.array([0, 3, 0, 2])
rate = tc.Parameter("rate", stats.gamma(2, scale=1))
comparison = tc.Comparison(tc.Dataset(exposure, counts), tc.Model(lambda exposure, rate: rate * exposure, [rate]))
posterior = tc.sample(tc.Problem([tc.Constraint([comparison], likelihood=tc.Poisson())]), seed=0)

exact = stats.gamma(2 + counts.sum(), scale=1 / (1 + exposure.sum()))
assert abs(posterior["rate"].mean() - exact.mean()) < 4 * posterior.statistics["mcse"][0]

# Counts have no covariance to add to. An uncertain efficiency is sampled, as a scale.
with pytest.raises(tc.InputError, match=r"tf\.scale"):
    tc.Problem([tc.Constraint([comparison], [T.normalization(magnitude=0.1)], tc.Poisson())])
scaled = tc.Comparison(comparison.data, comparison.model | tf.scale(tc.Parameter("log_efficiency", stats.norm(0, 0.1))))
problem = tc.Problem([tc.Constraint([scaled], likelihood=tc.Poisson())])
assert_allclose(problem.log_likelihood([2, np.log(0.9)]), stats.poisson(1.8 * exposure).logpmf(counts).sum())
