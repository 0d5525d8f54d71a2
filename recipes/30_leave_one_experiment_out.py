"""Does the model predict an experiment that it was not fitted to?"""

from dataclasses import replace

import numpy as np
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

rng = np.random.default_rng(0)
grids = [np.linspace(start, start + 2, 6) for start in (0.0, 0.7, 1.4)]
model = tc.Model(lambda x, slope: slope * x, [tc.Parameter("slope", stats.norm(0, 2))])
comparisons = [
    tc.Comparison(tc.Dataset(x, x + 0.5 * np.sin(2 * x) + 0.05 * rng.normal(size=6), 0.05), model) for x in grids
]
kernel = RBFKernel().double().initialize(lengthscale=0.8).requires_grad_(False)
constraint = tc.Constraint(comparisons, [T.kernel(kernel, amplitude=0.5)])
cases = tc.workflows.leave_one_experiment_out(tc.Problem([constraint]), seed=0)

# The discrepancy learned from the others carries into the prediction, as in ordinary GP regression.
x = np.concatenate(grids)
y = constraint.y.numpy()
sigma = 0.25 * np.exp(-(np.subtract.outer(x, x) ** 2) / 1.28) + 4 * np.outer(x, x) + 0.05**2 * np.eye(18)
for i, case in enumerate(cases):
    out = np.arange(18) // 6 == i
    gain = np.linalg.solve(sigma[~out][:, ~out], sigma[~out][:, out]).T
    sd = np.sqrt(np.diag(sigma[out][:, out] - gain @ sigma[~out][:, out]))
    assert (np.abs(case.draws.mean(0) - gain @ y[~out]) < 4 * sd / np.sqrt(case.posterior.ess)).all()
    assert_allclose(case.tolerance(90), stats.norm.ppf(0.95) * sd, rtol=0.1)
    assert case.coverage[-1] >= 5 / 6

# Without the discrepancy the check fails.
bare = tc.workflows.leave_one_experiment_out(tc.Problem([replace(constraint, terms=[])]), seed=0)
assert np.mean([case.coverage[-1] for case in bare]) < 0.5
