"""How do I allow for a normalisation or offset that nobody reported?"""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

x = np.linspace(0, 2, 20)
y = 1.3 * (np.exp(-x) + 0.01 * np.random.default_rng(0).normal(size=20))  # a rate of 1, and 30% too high
rate = tc.Parameter("rate", stats.norm(1, 0.5))
log_eta = tc.Parameter("log_eta", stats.norm(-3, 1))
comparison = tc.Comparison(tc.Dataset(x, y, 0.013), tc.Model(lambda x, rate: torch.exp(-rate * x), [rate]))

# Each helper adds one mode.
for term, shape in [
    (T.normalization(log_eta), np.exp(-x)),
    (T.offset(log_eta), np.ones(20)),
    (T.systematic(log_eta, basis=T.x_basis(2.0)), x / 2),
]:
    covariance = tc.Problem([tc.Constraint([comparison], [term])]).covariance([1, -1])
    assert_allclose(covariance, 0.013**2 * np.eye(20) + np.exp(-2) * np.outer(shape, shape), atol=1e-15)

# Without it the rate absorbs the scale. With it, the pull goes into log_eta.
naive = tc.sample(tc.Problem([tc.Constraint([comparison])]), seed=0)
allowed = tc.sample(tc.Problem([tc.Constraint([comparison], [T.normalization(log_eta)])]), seed=0)
assert abs(naive["rate"].mean() - 1) > 10 * naive["rate"].std()
assert abs(allowed["rate"].mean() - 1) < 3 * allowed["rate"].std()
assert abs(allowed["log_eta"].mean() - np.log(0.3)) < 2 * allowed["log_eta"].std()
