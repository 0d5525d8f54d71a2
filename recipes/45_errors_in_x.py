"""How do I fit when x is uncertain too?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

n = 1000
rng = np.random.default_rng(0)
true_x = rng.normal(3, 1, n)
data = tc.Dataset(true_x + 0.7 * rng.normal(size=n), 1 + 2 * true_x + 0.5 * rng.normal(size=n), y_err=0.5)
line = tc.Model(lambda x, m, b: m * x + b, [tc.Parameter(name, stats.norm(0, 10)) for name in "mb"])

# Ignoring the error flattens the slope by var(true x) / var(measured x).
naive = tc.find_map(tc.Problem([tc.Constraint([tc.Comparison(data, line)])]))
assert_allclose(naive.theta[0], 2 / 1.49, rtol=0.06)

# Fitting the population of the true x undoes that. For a line, linearising is exact.
linearised = tc.Problem(tc.uncertain_x(data, line, x_err=0.7, population="fitted"))
posterior = tc.sample(linearised, seed=0, ess=1000)
assert abs(posterior["m"].mean() - 2) < 3 * posterior["m"].std() < 0.3

m, b, mean, sd = theta = [2.0, 1.0, 3.0, 1.1]
joint = stats.multivariate_normal([mean, m * mean + b], sd**2 * np.outer([1, m], [1, m]) + np.diag([0.7**2, 0.5**2]))
assert_allclose(linearised.log_likelihood(theta), joint.logpdf(np.column_stack([data.x, data.y])).sum())

# For a model that curves within an error bar, sample every true x, as one vector parameter, with method="hmc".
sampled = tc.Problem(tc.uncertain_x(data, line, x_err=0.7, population="fitted", sampled=True))
assert sampled.names[:5] == ["m", "b", "x_mean", "x_sd", "x_deviation[0]"]
assert sampled.ndim == 4 + n
