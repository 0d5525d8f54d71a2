"""How do I absorb what my model is missing with a Gaussian process?"""

import numpy as np
from gpytorch.kernels import MaternKernel, RBFKernel
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T


def defect(x):
    return 0.4 * np.sin(2 * x)


x = np.linspace(0, 3, 30)
data = tc.Dataset(x, 1.5 * x + defect(x) + 0.03 * np.random.default_rng(0).normal(size=30), 0.03)
slope = tc.Parameter("slope", stats.norm(0, 5))
log_A = tc.Parameter("log_A", stats.norm(-1, 1))
model = tc.Model(lambda x, slope: slope * x, [slope])
comparison = tc.Comparison(data, model)
gp = T.kernel(MaternKernel(2.5), on=comparison, amplitude=T.constant_amplitude, amplitude_params=[log_A])
problem = tc.Problem([tc.Constraint([comparison], [gp])])
posterior = tc.sample(problem, seed=0, ess=1000)

# Each hyperparameter is a column, in log space.
assert problem.names == ["slope", "discrepancy_lengthscale", "log_A"]
r = np.sqrt(5) * np.abs(np.subtract.outer(x, x)) / 0.7
assert_allclose(problem.covariance([1, np.log(0.7), -1]), np.exp(-2 - r) * (1 + r + r**2 / 3) + 0.03**2 * np.eye(30))

# The slope was biased and overconfident, and now covers the truth.
naive = tc.sample(tc.Problem([tc.Constraint([comparison])]), seed=0)
assert abs(naive["slope"].mean() - 1.5) > 5 * naive["slope"].std()
assert abs(posterior["slope"].mean() - 1.5) < 2 * posterior["slope"].std()

# Model plus discrepancy follows the true curve, to within the noise.
fine = np.linspace(0, 3, 50)
low, median, high = tc.predictive.total_predictive_band(problem, gp, model.bind(fine), fine, posterior.samples, seed=0)
assert (np.abs(median - 1.5 * fine - defect(fine)) < 4 * (high - low) / 2).all()
assert (high - low).max() < 4 * 0.03

# The process can live in other coordinates, such as momentum transfer, with an amplitude that grows along them.
power = tc.Parameter("power", stats.norm(0, 1))
q = 2 * 1.2 * np.sin(x / 2)
in_q = T.kernel(
    RBFKernel(),
    coords=lambda angle: tc.reactions.momentum_transfer(angle, 1.2),
    amplitude=lambda c, log_A, power: log_A.exp() * (1 + c.x) ** power,
    amplitude_params=[log_A, power],
)
expected = np.outer(1 + q, 1 + q) ** 0.5 * np.exp(-(np.subtract.outer(q, q) ** 2) / 2) + 0.03**2 * np.eye(30)
assert_allclose(tc.Problem([tc.Constraint([comparison], [in_q])]).covariance([1, 0, 0, 0.5]), expected)
