"""What do my data not constrain, and what should I measure next?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

a, b, c = (tc.Parameter(name, stats.norm(0, 1)) for name in "abc")
model = tc.Model(lambda x, a, b, c: a + b * x + c * x**2, [a, b, c])


def measurement(x):
    return tc.Constraint([tc.Comparison(tc.Dataset(x, np.zeros(len(x)), 0.1), model)])


# At x = 0 and 1, only the sum of b and c shows.
x = np.array([0.0, 1.0, 1.0])
problem = tc.Problem([measurement(x)])
design = np.vander(x, 3, increasing=True)
assert_allclose(tc.diagnostics.sensitivities(problem, [0, 0, 0]), design)
information = tc.diagnostics.fisher_information(problem, [0, 0, 0])
print(information)
assert_allclose(information.matrix, design.T @ design / 0.01)
assert_allclose(np.abs(information.unconstrained), [[0, 0.5**0.5, 0.5**0.5]], atol=1e-12)

# A new point is worth ½ log(1 + the variance of its prediction / the variance of its error).
posterior = tc.sample(problem, seed=0)
ranking = tc.diagnostics.rank_measurements(
    problem, posterior.samples, {f"x = {v}": measurement([v]) for v in (1, 0.5, 3)}
)
assert list(ranking) == ["x = 3", "x = 0.5", "x = 1"]
covariance = np.linalg.inv(design.T @ design / 0.01 + np.eye(3))
row = np.array([1, 3, 9])
assert abs(ranking["x = 3"] - np.log1p(row @ covariance @ row / 0.01) / 2) < 4 / np.sqrt(2 * posterior.ess)
