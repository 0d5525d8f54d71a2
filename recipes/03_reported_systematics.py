"""How do I use a reported normalisation and offset error?"""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import transforms as tf

x = np.arange(1.0, 5)
y = np.array([2.1, 3.9, 6.2, 7.8])
y_err = np.array([0.1, 0.15, 0.2, 0.25])
data = tc.Dataset(x, y, y_err, norm_err=0.05, offset_err=0.02)  # tc.from_measurement fills these in too
line = tc.Model(lambda x, b, m: b + m * x, [tc.Parameter(name, stats.norm(0, 5)) for name in "bm"])
comparison = tc.Comparison(data, line)
theta = [0.2, 1.9]
ym = 0.2 + 1.9 * x
problem = tc.Problem([tc.Constraint([comparison], comparison.reported_terms())])

# The offset comes first, and a zero gives no term.
assert [term.name for term in comparison.reported_terms()] == ["offset", "normalization"]
assert len(tc.Comparison(replace(data, offset_err=0.0), line).reported_terms()) == 1

# They count only when asked for.
assert_allclose(tc.Problem([tc.Constraint([comparison])]).covariance(theta), np.diag(y_err**2))
assert_allclose(problem.covariance(theta), np.diag(y_err**2) + 0.02**2 + 0.05**2 * np.outer(ym, ym))
assert_allclose(problem.log_likelihood(theta), 1.195784087817536, rtol=1e-13)

# In log space the offset is taken at the data, and the normalisation becomes a constant.
logged = tc.Comparison(data, line, space=tf.log)
in_log = tc.Problem([tc.Constraint([logged], logged.reported_terms())])
assert_allclose(in_log.covariance(theta), np.diag((y_err / y) ** 2) + np.outer(0.02 / y, 0.02 / y) + 0.05**2)
