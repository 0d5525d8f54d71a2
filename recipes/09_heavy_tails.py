"""How do I make the posterior widen when the data scatter more than they should?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

x = np.arange(12.0)
y = 5 + 0.1 * np.random.default_rng(0).normal(size=12) + 2.0 * (x < 2)  # two points are far too high
level = tc.Parameter("level", stats.norm(5, 3))
nu = tc.Parameter("nu", bounds=(1, 100))
comparison = tc.Comparison(tc.Dataset(x, y, 0.1), tc.Model(lambda x, level: level, [level]))
gaussian, student, chi2 = (
    tc.Problem([tc.Constraint([comparison], likelihood=kind)]) for kind in (None, tc.StudentT(nu), tc.Chi2())
)

assert_allclose(student.log_likelihood([5, 4]), stats.multivariate_t(np.full(12, 5), 0.01 * np.eye(12), df=4).logpdf(y))
assert_allclose(chi2.log_likelihood([5]), -np.sum((y - 5) ** 2) / 0.02)

narrow = tc.sample(gaussian, seed=0)
wide = tc.sample(student, seed=0)
assert abs(narrow["level"].mean() - 5) > 5 * narrow["level"].std()
assert abs(wide["level"].mean() - 5) < 2 * wide["level"].std()
assert np.quantile(wide["nu"], 0.95) < 5

# One tail serves the whole constraint, so the centre stays at the mean: outliers are covered, not discounted.
assert abs(wide["level"].mean() - y.mean()) < 0.1 * wide["level"].std()
# Data that need Gaussian tails go in a constraint of their own.
trusted = tc.Constraint([tc.Comparison(tc.Dataset([0], [5.1], 0.1), comparison.model)])
mixed = tc.Problem([*student.constraints, trusted])
assert_allclose(mixed.log_likelihood([5, 4]) - student.log_likelihood([5, 4]), stats.norm(5, 0.1).logpdf(5.1))
