"""Which error model do the data prefer?"""

import numpy as np
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

x = np.linspace(1, 4, 25)
y = 2 * x * np.exp(0.4 * np.random.default_rng(0).normal(size=25))
gain, log_noise, log_norm = (
    tc.Parameter(name, stats.norm(*p))
    for name, p in (("gain", (2, 0.3)), ("log_noise", (-1, 0.5)), ("log_norm", (-2, 0.5)))
)
data = tc.Dataset(x, y)
model = tc.Model(lambda x, gain: gain * x, [gain])
linear = tc.Comparison(data, model)
logged = tc.Comparison(data, model, tf.log)


def problem(comparison, *terms, likelihood=None):
    return tc.Problem([tc.Constraint([comparison], terms, likelihood, statistical=False)])


# Each problem is compiled alone, so all can use the same parameter objects.
problems = {
    "log": problem(logged, T.noise(log_noise)),
    "fraction": problem(linear, T.noise_fraction(log_noise)),
    "log, normalised": problem(logged, T.noise(log_noise), T.normalization(log_norm)),
    "log, process": problem(logged, T.noise(log_noise), T.kernel(RBFKernel(), amplitude=0.1)),
    "log, heavy tails": problem(logged, T.noise(log_noise), likelihood=tc.StudentT()),
}
white = np.exp(-2) * np.eye(25)
smooth = 0.01 * np.exp(-(np.subtract.outer(x, x) ** 2) / (2 * np.exp(2)))
for case, expected in zip(
    problems.values(), (white, white * (2 * x) ** 2, white + np.exp(2), white + smooth, white), strict=True
):
    assert_allclose(case.covariance([2, -1, 1][: case.ndim]), expected, atol=1e-14)

table = tc.workflows.evidence_table(problems, seed=0, ess=1000)
print(table)

# The table has added the Jacobians: both entries are evidences of y itself, as quadrature confirms.
g, s = np.meshgrid(np.linspace(1, 3.5, 200), np.linspace(-2.5, 0.5, 200))
log_prior = stats.norm(2, 0.3).logpdf(g) + stats.norm(-1, 0.5).logpdf(s) + np.log(2.5 * 3 / 199**2)
ym = g[..., None] * x
sd = np.exp(s)[..., None]
for name, law in (("log", stats.lognorm(sd, scale=ym)), ("fraction", stats.norm(ym, sd * ym))):
    assert abs(table.log_z[name].value - logsumexp(log_prior + law.logpdf(y).sum(-1))) < 4 * table.log_z[name].error
