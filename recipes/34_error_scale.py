"""What do I do when measurements scatter more than their stated errors?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

y = 10 + 0.1 * np.array([0.3, -1.1, 0.8, -0.2, 1.4, -0.6, 0.1, 9.0, -7.0, 0.5])
level = tc.Parameter("level", stats.norm(10, 5))
log_s = tc.Parameter("log_s", stats.norm(0, 0.3))
flat = tc.Model(lambda x, level: level, [level])
comparison = tc.Comparison(tc.Dataset(np.arange(10), y, 0.1), flat, tf.log)
scaled = tc.Term(lambda c, log_s: log_s.exp() * c.y_err, [log_s], kind="diag")
gaussian, student = (
    tc.Problem([tc.Constraint([comparison], [scaled], kind, statistical=False)]) for kind in (None, tc.StudentT(1.0))
)

# One factor inflates every error alike, in the comparison's space.
assert_allclose(gaussian.covariance([10, np.log(3)]), np.diag((0.3 / y) ** 2))
# Heavy tails take up most of the excess, and leave a smaller factor.
assert tc.find_map(student).theta[1] < 0.5 * tc.find_map(gaussian).theta[1]

# Better targeted: one unknown shift for each technique, shared by its data sets.
other = tc.Parameter("other", stats.norm(10, 5))
by_activation = [
    tc.Comparison(tc.Dataset([0], [10.6], 0.1), flat),
    tc.Comparison(tc.Dataset([0], [5.6], 0.1), tc.Model(lambda x, b: b, [other])),
]
by_counting = tc.Comparison(tc.Dataset([0], [10.0], 0.1), flat)
shift = T.offset(tc.Parameter("log_shift", stats.norm(-0.7, 0.01)), on=by_activation)
without, within = (
    tc.find_map(tc.Problem([tc.Constraint([*by_activation, by_counting], terms)])).theta for terms in ([], [shift])
)

# It moves the means, even of a quantity that one technique alone has measured, so it cannot be added afterwards.
design = np.array([[1, 0], [0, 1], [1, 0]])
sigma = 0.01 * np.eye(3) + np.exp(2 * within[2]) * np.outer([1, 1, 0], [1, 1, 0])
weighted = design.T @ np.linalg.inv(sigma)
assert_allclose(
    within[:2], np.linalg.solve(weighted @ design + np.eye(2) / 25, weighted @ [10.6, 5.6, 10] + 10 / 25), rtol=1e-6
)
assert without[1] - within[1] > 0.5
