"""How do I compare only the shape of the data, or a few summaries of it?"""

from dataclasses import replace

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

x = np.linspace(0, 2, 8)
y = 1.7 * np.exp(-x) * (1 + 0.02 * np.random.default_rng(0).normal(size=8))  # in unknown units
model = tc.Model(lambda x, rate: torch.exp(-rate * x), [tc.Parameter("rate", stats.norm(1, 1))])
constraint = tc.Constraint([tc.Comparison(tc.Dataset(x, y, 0.02 * y), model)])

# Fractions of the total. One is left out, since the others fix it.
shape = tc.Problem([tc.projected(constraint, lambda y: (y / y.sum())[1:])])
jacobian = (np.eye(8) / y.sum() - y[:, None] / y.sum() ** 2)[1:]
assert_allclose(shape.covariance([1]), jacobian * (0.02 * y) ** 2 @ jacobian.T)
posterior = tc.sample(shape, seed=0)
assert abs(posterior["rate"].mean() - 1) < 3 * posterior["rate"].std() < 0.05

# A matrix is a linear projection. Terms go through it too.
A = np.array([x**0, x])
ym = np.exp(-x)
moments = tc.Problem([tc.projected(replace(constraint, terms=[T.normalization(magnitude=0.5)]), A)])
sigma = A @ (np.diag((0.02 * y) ** 2) + 0.25 * np.outer(ym, ym)) @ A.T
assert_allclose(moments.log_likelihood([1]), stats.multivariate_normal(A @ ym, sigma).logpdf(A @ y))
