"""How do I fit part of the data and score the prediction of the rest?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

x = np.arange(1.0, 9)
y = 2 * x + 0.3 + 0.2 * np.random.default_rng(0).normal(size=8)
comparison = tc.Comparison(
    tc.Dataset(x, y, 0.2), tc.Model(lambda x, gain: gain * x, [tc.Parameter("gain", stats.norm(0, 3))])
)
everything = tc.Constraint([comparison], [T.offset(magnitude=0.5)])
fit = everything.masked_where(lambda x: x < 6)
held = fit.complement()
problem = tc.Problem([fit])
held_out = tc.Problem([held])

# Both are views of the same objects.
assert (held.comparisons[0], held.terms[0], held_out.names) == (comparison, everything.terms[0], problem.names)
assert (fit.active ^ held.active).all()

# The complement is conditional on the fitted points, so the two add up even though the offset spans the cut.
sigma = 0.04 * np.eye(8) + 0.25
assert_allclose(
    problem.log_likelihood([2]) + held_out.log_likelihood([2]), stats.multivariate_normal(2 * x, sigma).logpdf(y)
)
alone = tc.Problem([fit.complement(conditional=False)])
assert_allclose(alone.log_likelihood([2]), stats.multivariate_normal(2 * x[5:], sigma[5:, 5:]).logpdf(y[5:]))

posterior = tc.sample(problem, seed=0)
log_densities = tc.diagnostics.heldout_log_predictive(held_out, posterior.samples)
score = tc.diagnostics.log_posterior_predictive(log_densities)

marginal = sigma + 9 * np.outer(x, x)
exact = stats.multivariate_normal(cov=marginal).logpdf(y) - stats.multivariate_normal(cov=marginal[:5, :5]).logpdf(
    y[:5]
)
assert abs(score - exact) < 4 * np.exp(log_densities - score).std() / np.sqrt(posterior.ess)

# Weighted draws, as from nested sampling, give the same score. Here they are a grid.
grid = np.linspace(1, 3, 2001)[:, None]
on_grid = tc.diagnostics.heldout_log_predictive(held_out, grid)
assert_allclose(tc.diagnostics.log_posterior_predictive(on_grid, logw=problem.log_posterior(grid)), exact)
