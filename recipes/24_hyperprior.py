"""How do I learn how far the data sets' normalisations are spread?"""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch.distributions import Normal

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf


class Hierarchy:
    """Log scales ~ Normal(0, τ), with log τ ~ Normal(−2.5, 1) last."""

    def logpdf(self, v):
        return Normal(0.0, v[-1].exp()).log_prob(v[:-1]).sum() + Normal(-2.5, 1.0).log_prob(v[-1])

    def prior_transform(self, u):
        z = torch.special.ndtri(u)
        log_tau = z[-1:] - 2.5  # the parent first, then its children
        return torch.cat([log_tau.exp() * z[:-1], log_tau])


measured = np.array([0.12, -0.08, 0.03, -0.15, 0.06])  # logarithms, of a quantity known to be 1
log_scales = [tc.Parameter(f"log_scale_{i}") for i in range(5)]
log_tau = tc.Parameter("log_tau")
one = tc.Model(lambda x: 1.0)
constraint = tc.Constraint(
    tc.Comparison(tc.Dataset([0], [y], 0.05 * y), one | tf.scale(s), tf.log)
    for y, s in zip(np.exp(measured), log_scales, strict=True)
)
problem = tc.Problem([constraint], priors=[([*log_scales, log_tau], Hierarchy())])
posterior = tc.sample(problem, seed=0)

with pytest.raises(tc.InputError, match="'log_scale_0' has no prior"):
    tc.Problem([constraint])
assert_allclose(
    problem.prior_transform(stats.norm.cdf([1, 0, 0, 0, -2, 0.5])), [np.exp(-2), 0, 0, 0, -2 * np.exp(-2), -2]
)

# Given τ, each scale shrinks by τ²/(τ² + σ²). Quadrature over τ gives the exact answer.
grid = np.linspace(-8, 2, 1000)
variance = np.exp(2 * grid) + 0.05**2
weights = stats.norm(-2.5).pdf(grid) * stats.norm(0, np.sqrt(variance)[:, None]).pdf(measured).prod(1)
exact = [*measured * np.average(1 - 0.05**2 / variance, weights=weights), np.average(grid, weights=weights)]
assert (np.abs(posterior.statistics["mean"] - exact) < 4 * posterior.statistics["mcse"]).all()

# The same prior pools any parameters, such as the log amplitudes of one term for each data set.
plain = [tc.Comparison(c.data, one) for c in constraint.comparisons]
terms = [T.offset(s, on=c) for c, s in zip(plain, log_scales, strict=True)]
pooled = tc.Problem([tc.Constraint(plain, terms)], problem.priors)
assert_allclose(
    pooled.log_prior([*measured, -2]), stats.norm(0, np.exp(-2)).logpdf(measured).sum() + stats.norm(-2.5).logpdf(-2)
)
