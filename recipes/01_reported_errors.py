"""How do I fit a model to data with reported errors?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

x = np.arange(5.0)
y = np.array([0.9, 3.2, 4.8, 7.1, 9.2])
y_err = np.array([0.2, 0.2, 0.3, 0.3, 0.4])
slope = tc.Parameter("slope", stats.norm(0, 10))
intercept = tc.Parameter("intercept", stats.norm(0, 10))
line = tc.Model(lambda x, m, b: m * x + b, [slope, intercept])
problem = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(x, y, y_err), line)])])
posterior = tc.sample(problem, seed=0)
print(posterior.summary())

# Columns follow the declarations, and the covariance is the reported errors and nothing more.
assert (problem.ndim, problem.names) == (2, ["slope", "intercept"])
assert_allclose(problem.covariance([2, 1]), np.diag(y_err**2))
assert_allclose(problem.chi2([2, 1]), np.sum(((y - 2 * x - 1) / y_err) ** 2), rtol=1e-14)

# An outside sampler needs only these three.
assert_allclose(
    problem.log_posterior([2, 1]), stats.norm(2 * x + 1, y_err).logpdf(y).sum() + stats.norm(0, 10).logpdf([2, 1]).sum()
)
assert_allclose(problem.prior_transform([0.5, stats.norm.cdf(1)]), [0, 10])
assert stats.kstest(problem.sample_prior(500, seed=0)[:, 0], stats.norm(0, 10).cdf).pvalue > 1e-3

design = np.column_stack([x, np.ones(5)]) / y_err[:, None]
exact = np.linalg.solve(design.T @ design + np.eye(2) / 100, design.T @ (y / y_err))
assert (np.abs(posterior.statistics["mean"] - exact) < 4 * posterior.statistics["mcse"]).all()
