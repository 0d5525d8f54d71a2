"""How do I sample a correction of known shape beside my model?"""

import numpy as np
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

x = np.linspace(1, 2, 6)
data = tc.Dataset(x, 2 * x + 0.1 * x**2, 0.05)
gain, c0, c2, rho = (tc.Parameter(name, stats.norm(0, 1)) for name in ("gain", "c0", "c2", "rho"))
physics = tc.Model(lambda x, gain: gain * x, [gain])
correction = tc.Model(lambda x, c0, c2: c0 + c2 * x**2, [c0, c2])


def problem(model, *terms, space=None):
    return tc.Problem([tc.Constraint([tc.Comparison(data, model, space)], terms)])


f = 2 * x
delta = 0.3 + 0.1 * x**2
assert problem(physics + correction).names == ["gain", "c0", "c2"]
assert_allclose(problem(physics + correction).predict([2, 0.3, 0.1])[0], f + delta)

# Brackets say what a scale multiplies.
assert_allclose(problem((physics + correction) | tf.scale(rho)).predict([2, 0.3, 0.1, 1])[0], np.e * (f + delta))
assert_allclose(problem((physics | tf.scale(rho)) + correction).predict([2, 1, 0.3, 0.1])[0], np.e * f + delta)

# A factor is a shift in log space.
assert_allclose(problem(physics * (correction | tf.exp), space=tf.log).predict([2, 0.3, 0.1])[0], np.log(f) + delta)

# A Gaussian process can take up what the correction leaves.
sigma = np.exp(-(np.subtract.outer(x, x) ** 2) / 2) + 0.05**2 * np.eye(6)
both = problem(physics + correction, T.kernel(RBFKernel()))
assert_allclose(both.log_likelihood([2, 0.3, 0.1, 0]), stats.multivariate_normal(f + delta, sigma).logpdf(data.y))
