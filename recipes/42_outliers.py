"""How do I discount outliers, and find out which points they are?"""

import numpy as np
import torch
from scipy import stats

import torchcal as tc

rng = np.random.default_rng(0)
x = np.linspace(0, 1, 100)
is_bad = np.arange(100) >= 90
y = 2 * x + 0.1 * rng.normal(size=100) + is_bad * rng.uniform(1.5, 4, 100)
comparison = tc.Comparison(
    tc.Dataset(x, y, 0.1), tc.Model(lambda x, slope: slope * x, [tc.Parameter("slope", stats.norm(0, 5))])
)

# The chance of being bad may depend on x.
params = [tc.Parameter(name, stats.norm(0, 10)) for name in ("log_odds", "trend")]
rising = tc.Mixture(fraction=tc.Model(lambda x, a, b: torch.sigmoid(a + b * x), params))

for likelihood in (tc.Gaussian(), tc.PointwiseStudentT(), tc.Mixture(), rising):
    problem = tc.Problem([tc.Constraint([comparison], likelihood=likelihood)])
    posterior = tc.sample(problem, seed=0, ess=1000)
    miss = abs(posterior["slope"].mean() - 2) / posterior["slope"].std()
    assert miss > 10 if isinstance(likelihood, tc.Gaussian) else miss < 3
    if isinstance(likelihood, tc.Mixture):
        assert ((tc.diagnostics.outlier_probability(problem, posterior.samples) > 0.5) == is_bad).all()
assert np.quantile(posterior["trend"], 0.01) > 0
