"""How do I bring a covariance matrix, or a term that no helper expresses?"""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

x = np.linspace(0, 1, 10)
C = 0.04 * 0.9 ** np.abs(np.subtract.outer(np.arange(10), np.arange(10)))
data = tc.Dataset(x, np.random.default_rng(0).multivariate_normal(np.full(10, 3), C))
level = tc.Parameter("level", stats.norm(0, 100))
size = tc.Parameter("size", stats.norm(0, 1))
comparison = tc.Comparison(data, tc.Model(lambda x, level: level, [level]))


def problem(term):
    return tc.Problem([tc.Constraint([comparison], [term])])


# An array is checked at once, and factored once.
full = problem(tc.Term(C, on=comparison))
assert "factored once" in str(full)
with pytest.raises(tc.InputError, match="on 10 points"):
    tc.Term(C[1:, 1:], on=comparison)
with pytest.raises(tc.InputError, match="not symmetric"):
    tc.Term(np.linalg.cholesky(C), on=comparison)

# A function sees the points through a context.
custom = tc.Term(lambda c, size: size * (c.x + c.y * c.ym) / len(c), [size], kind="diag", coords=np.sqrt)
assert_allclose(problem(custom).covariance([3, 0.5]), np.diag((np.sqrt(x) + 3 * data.y) / 20) ** 2)

# Keeping only the diagonal claims more than twice the precision that the data have.
honest, naive = (
    np.sqrt(tc.find_map(p).covariance[0, 0]) for p in (full, problem(tc.Term(np.full(10, 0.2), kind="diag")))
)
assert_allclose([honest, naive], [np.linalg.inv(C).sum() ** -0.5, 0.2 / np.sqrt(10)], rtol=1e-4)
assert honest > 2 * naive
