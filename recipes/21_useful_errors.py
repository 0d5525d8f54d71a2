"""What happens when my declarations are wrong?"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

level = tc.Parameter("level", stats.norm(0, 1))
log_noise = tc.Parameter("log_noise", stats.norm(0, 1))
flat = tc.Model(lambda x, level: level, [level])
no_errors = tc.Comparison(tc.Dataset([0, 1], [1.0, -2.0], label="X0001002"), flat)
elsewhere = tc.Comparison(no_errors.data, flat, space=tf.log)

# Building the Problem says so, before any sampler runs.
for message, constraint in {
    "singular on comparison 'X0001002'.*add a noise term": tc.Constraint([no_errors]),
    "Duplicate parameter name 'level'": tc.Constraint([no_errors], [T.noise(tc.Parameter("level", stats.norm(0, 1)))]),
    "'bare' has no prior": tc.Constraint([no_errors], [T.noise(tc.Parameter("bare"))]),
    "outside constraint 0": tc.Constraint([no_errors], [T.noise(log_noise, on=elsewhere)]),
    "'X0001002' are not finite in the space log": tc.Constraint([elsewhere], [T.noise(log_noise)]),
}.items():
    with pytest.raises(tc.InputError, match=message):
        tc.Problem([constraint])

# A covariance that depends on parameters may be singular at some values and fine at others.
problem = tc.Problem([tc.Constraint([no_errors], [T.noise_fraction(log_noise)])])
assert problem.log_likelihood([0, 0]) == -np.inf
assert_allclose(problem.log_likelihood([1, 0]), stats.norm(1, 1).logpdf([1, -2]).sum())
