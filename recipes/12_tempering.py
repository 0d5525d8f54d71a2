"""How do I temper a likelihood that makes the posterior overconfident?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

n = 100
rng = np.random.default_rng(0)
y = 0.3 + 0.2 * rng.normal(size=n)
level = tc.Parameter("level", stats.norm(0, 10))
comparison = tc.Comparison(
    tc.Dataset(np.arange(n), y, 0.05), tc.Model(lambda x, level: level, [level])
)  # errors too small
full, tempered = (tc.Problem([tc.Constraint([comparison], weight=weight)]) for weight in (1, 1 / n))

assert_allclose(
    tempered.log_posterior([0.3]), stats.norm(0.3, 0.05).logpdf(y).sum() / n + stats.norm(0, 10).logpdf(0.3)
)
assert_allclose(np.sqrt(tc.find_map(tempered).covariance), 0.05, rtol=1e-3)

misses = []
for problem, sd in ((full, 0.005), (tempered, 0.05)):
    posterior = tc.sample(problem, seed=0)
    assert_allclose(posterior["level"].std(), sd, rtol=4 / np.sqrt(2 * posterior.ess))
    misses.append(tc.diagnostics.coverage_error(tc.predictive.predictive_draws(problem, posterior.samples, seed=0), y))
assert misses[1] < misses[0] - 0.05
