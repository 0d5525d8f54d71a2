"""Do two data sets share the size of an error, or the error itself?"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

level = tc.Parameter("level", stats.norm(10, 5))
log_eta = tc.Parameter("log_eta", stats.norm(-2.3, 0.01))
flat = tc.Model(lambda x, level: level, [level])
first, second = (tc.Comparison(tc.Dataset([0, 1], y, 0.1), flat) for y in ([10.1, 9.9], [10.0, 10.2]))

# The same size, in two spellings.
alike = tc.Problem([tc.Constraint([first, second], [T.normalization(log_eta, on=c) for c in (first, second)])])
apart = tc.Problem([tc.Constraint([c], [T.normalization(log_eta)]) for c in (first, second)])
# The same error, as from one flux monitor.
coupled = tc.Problem([tc.Constraint([first, second], [T.normalization(log_eta, on=[first, second])])])

theta = [10, np.log(0.1)]
assert alike.names == apart.names == coupled.names == ["level", "log_eta"]
assert_allclose(alike.log_likelihood(theta), apart.log_likelihood(theta))
assert_allclose(alike.covariance(theta), 0.01 * np.eye(4) + np.kron(np.eye(2), np.ones((2, 2))), atol=1e-14)
assert_allclose(coupled.covariance(theta), 0.01 * np.eye(4) + 1)
assert "diagonal + rank 1 in 1 group" in str(coupled)  # nothing dense is factored

# Treating one error as two averages it down by √2.
widths = [np.sqrt(tc.find_map(problem).covariance[0, 0]) for problem in (coupled, alike)]
assert_allclose(widths[0] / widths[1], np.sqrt(2), rtol=0.03)

# Sharing is by object, not by name.
with pytest.raises(tc.InputError, match="Duplicate parameter name 'log_eta'"):
    namesake = tc.Parameter("log_eta", stats.norm(-2, 1))
    tc.Problem([tc.Constraint([first, second], [T.normalization(log_eta, on=first), T.offset(namesake, on=second)])])
