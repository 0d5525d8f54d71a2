"""How do I compare data that span decades in log space?"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

x = np.arange(4.0)
y = np.array([110.0, 9.0, 1.2, 0.08])
size = tc.Parameter("size", stats.norm(100, 30))
log_noise = tc.Parameter("log_noise", stats.norm(-2, 1))
model = tc.Model(lambda x, size: size * 10**-x, [size])  # in physical units
comparison = tc.Comparison(tc.Dataset(x, y, 0.1 * y), model, space=tf.log)
problem = tc.Problem([tc.Constraint([comparison], [T.noise(log_noise)], statistical=False)])

assert_allclose(comparison.y, np.log(y))
assert_allclose(comparison.y_err, 0.1)
assert_allclose(problem.predict([100, 0])[0], np.log(100 * 10**-x))

# A prediction outside the space is impossible, and a datum outside it is a mistake.
assert (problem.log_likelihood([-1, 0]), problem.chi2([-1, 0])) == (-np.inf, np.inf)
with pytest.raises(tc.InputError, match="'background run'"):
    tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(x, y - 1, 0.1, "background run"), model, tf.log)])])

# With the Jacobian it is a density of y itself: the log-normal, which fractional noise is not.
theta = [100, np.log(0.2)]
ym = 100 * 10**-x
assert_allclose(problem.log_jacobian(), -np.log(y).sum())
assert_allclose(problem.log_likelihood(theta) + problem.log_jacobian(), stats.lognorm(0.2, scale=ym).logpdf(y).sum())
linear = tc.Problem(
    [tc.Constraint([tc.Comparison(comparison.data, model)], [T.noise_fraction(log_noise)], statistical=False)]
)
assert_allclose(linear.log_likelihood(theta), stats.norm(ym, 0.2 * ym).logpdf(y).sum())
