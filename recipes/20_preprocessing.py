"""How do I subtract, standardise or project the data before fitting?"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

x = np.linspace(0, 2, 12)
data = tc.Dataset(x, 3 * np.exp(-x) + 0.05 * np.random.default_rng(0).normal(size=12), 0.05)
params = [tc.Parameter("size", stats.norm(3, 0.5)), tc.Parameter("rate", stats.norm(1, 0.2))]
model = tc.Model(lambda x, size, rate: size * torch.exp(-rate * x), params)
original = tc.Problem([tc.Constraint([tc.Comparison(data, model)])])
theta = [3.0, 1.0]
ym = 3 * np.exp(-x)

# Project onto the leading components of the prior's predictions. The new x is only a label, and y_err is left out.
ensemble = original.predict(original.sample_prior(200, seed=0))[0]
mean = ensemble.mean(0)
A = np.linalg.svd(ensemble - ensemble.mean(0))[2][:3]
scores = tc.Dataset(["first", "second", "third"], A @ (data.y - mean))
native = model.bind(x)
projection = tc.Model(lambda _, *values: torch.tensor(A) @ (native(*values) - torch.tensor(mean)), params)
errors = tc.Term(A @ np.diag(data.y_err**2) @ A.T, on=scores)
comparison = tc.Comparison(scores, projection)
projected = tc.Problem([tc.Constraint([comparison], [errors], statistical=False)])
assert_allclose(projected.log_likelihood(theta), stats.norm(A @ ym, 0.05).logpdf(A @ data.y).sum())

# Terms see the projected prediction, and the evidence is of other data.
assert_allclose(comparison.context(*theta).ym, A @ (ym - mean))
with pytest.raises(tc.InputError, match="do not score the same data"):
    tc.workflows.evidence_table({"original": original, "projected": projected})

# Subtract a known contribution. A fractional error of what was measured then needs it added back.
known = torch.full((12,), 0.1, dtype=torch.float64)
net = tc.Comparison(replace(data, y=data.y - known.numpy()), model)
gross_error = tc.Term(lambda c: 0.03 * (c.ym + known), kind="mode")
sigma = 0.05**2 * np.eye(12) + 0.03**2 * np.outer(ym + 0.1, ym + 0.1)
subtracted = tc.Problem([tc.Constraint([net], [gross_error])])
assert_allclose(subtracted.log_likelihood(theta), stats.multivariate_normal(ym + 0.1, sigma).logpdf(data.y))

# A pointwise map can be a space, which carries the errors and the Jacobian along.
centre = torch.tensor(mean)
spread = torch.tensor(ensemble.std(0))
standardised = tc.Problem([tc.Constraint([tc.Comparison(data, model, space=lambda y: (y - centre) / spread)])])
assert_allclose(
    standardised.log_likelihood(theta) + standardised.log_jacobian(), stats.norm(ym, 0.05).logpdf(data.y).sum()
)
