"""How do I declare marginal, bounded, truncated and joint priors?"""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

noise = tc.Parameter("noise", stats.halfnorm(scale=1))
nu = tc.Parameter("nu", bounds=(1, 100))
depth = tc.Parameter("depth", stats.norm(50, 5), bounds=(45, 70))
radius = tc.Parameter("radius")
width = tc.Parameter("width")
mean = np.array([1.2, 0.6])
cov = np.array([[0.01, -0.003], [-0.003, 0.004]])
geometry = [([radius, width], stats.multivariate_normal(mean, cov))]

well = tc.Model(lambda r, V, R, a: V * torch.sigmoid((R - r) / a), [depth, radius, width])
comparison = tc.Comparison(tc.Dataset([0, 1, 2], [44, 30, 10]), well)
constraint = tc.Constraint([comparison], [T.noise(noise, log=False)], tc.StudentT(nu))
problem = tc.Problem([constraint], priors=geometry)

# Every column is covered exactly once.
with pytest.raises(tc.InputError, match="'radius' has no prior"):
    tc.Problem([constraint])
with pytest.raises(tc.InputError, match=r"by priors\[0\] and by priors\[1\]"):
    tc.Problem([constraint], priors=2 * geometry)

u = np.array([0.3, 0.9, 0.2, 0.6, 0.5])
truncated = stats.truncnorm(-1, 4, 50, 5)
expected = [
    truncated.ppf(0.3),
    *(mean + np.linalg.cholesky(cov) @ stats.norm.ppf(u[1:3])),
    stats.halfnorm.ppf(0.6),
    50.5,
]
assert_allclose(problem.prior_transform(u), expected)
assert np.isfinite(problem.prior_transform([np.zeros(5), np.ones(5)])).all()

draws = problem.sample_prior(1000, seed=0)
assert draws.shape == (1000, 5)
assert stats.kstest(draws[:, 0], truncated.cdf).pvalue > 1e-3
