"""How do I correlate a discrepancy across both energy and angle?"""

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

level, log_lE, log_langle, log_A = (
    tc.Parameter(name, stats.norm(0, 2)) for name in ("level", "log_lE", "log_langle", "log_A")
)
flat = tc.Model(lambda x, level: level, [level])
grids = {10.0: np.linspace(0.2, 2, 4), 14.0: np.linspace(0.5, 3, 6)}
comparisons = [tc.Comparison(tc.Dataset(x, np.cos(x), 0.1, meta={"Elab": E}), flat) for E, x in grids.items()]


def separable(c, log_lE, log_langle, log_A):
    E = c.meta("Elab") / log_lE.exp()
    angle = c.x / log_langle.exp()
    return torch.exp(2 * log_A - (E[:, None] - E) ** 2 / 2 - (angle[:, None] - angle).abs())


problem = tc.Problem([tc.Constraint(comparisons, [tc.Term(separable, [log_lE, log_langle, log_A], on=comparisons)])])

E = np.repeat(list(grids), [4, 6])
angle = np.concatenate(list(grids.values()))
expected = 4 * np.exp(-(np.subtract.outer(E, E) ** 2) / 50) * np.exp(-np.abs(np.subtract.outer(angle, angle)) / 0.5)
theta = [0, *np.log([5, 0.5, 2])]
assert_allclose(problem.covariance(theta), expected + 0.01 * np.eye(10))

# The energies now form one block, whose cost grows as the cube of all their points.
assert "1 dense block(s) of up to 10 points" in str(problem)

# With both coordinates in x, gpytorch's product of kernels is the same.
kernel = RBFKernel(active_dims=[0]) * MaternKernel(0.5, active_dims=[1])
gp = T.kernel(kernel, params=[log_lE, log_langle], amplitude=T.constant_amplitude, amplitude_params=[log_A])
stacked = tc.Comparison(tc.Dataset(np.column_stack([E, angle]), np.cos(angle), 0.1), flat)
assert_allclose(tc.Problem([tc.Constraint([stacked], [gp])]).log_likelihood(theta), problem.log_likelihood(theta))
