"""How do I fit one unknown scale for each data set?"""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import transforms as tf

rng = np.random.default_rng(0)
x = np.linspace(0, 2, 15)
true_scales = np.array([1.04, 0.95, 1.02])
rate = tc.Parameter("rate", stats.norm(1, 1))
decay = tc.Model(lambda x, rate: torch.exp(-rate * x), [rate])
datasets = [tc.Dataset(x, s * np.exp(-x) + 0.005 * rng.normal(size=15), 0.005, norm_err=0.05) for s in true_scales]
log_scales = [tc.Parameter(f"log_scale_{i}", stats.norm(0, np.log1p(0.05))) for i in range(3)]
constraint = tc.Constraint([tc.Comparison(d, decay | tf.scale(s)) for d, s in zip(datasets, log_scales, strict=True)])
problem = tc.Problem([constraint])

# A scale acts on the prediction, not on the covariance, and a masked view keeps it.
assert problem.names == ["rate", "log_scale_0", "log_scale_1", "log_scale_2"]
assert_allclose(problem.predict([1, 0, np.log(2), 0])[0][15:30], 2 * np.exp(-x))
assert_allclose(problem.covariance([1, 0, 1, 0]), 0.005**2 * np.eye(45))
assert tc.Problem([constraint.masked_where(lambda x: x < 1).complement()]).params == problem.params

mode = tc.find_map(problem)
errors = np.sqrt(mode.covariance.diagonal())
assert (np.abs(mode.theta[1:] - np.log(true_scales)) < 4 * errors[1:]).all()

# Integrating the scales out, as modes, says the same about the model.
plain = [tc.Comparison(d, decay) for d in datasets]
folded = tc.find_map(tc.Problem([tc.Constraint([c], c.reported_terms()) for c in plain]))
assert abs(folded.theta[0] - mode.theta[0]) < 0.5 * errors[0]
assert_allclose(np.sqrt(folded.covariance[0, 0]), errors[0], rtol=0.05)
