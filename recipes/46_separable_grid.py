"""How do I keep a Gaussian process over a large grid fast?"""

import numpy as np
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

energies = np.linspace(10, 50, 30)
angles = np.linspace(0.2, 3, 40)
flat = tc.Model(lambda x, level: level, [tc.Parameter("level", stats.norm(0, 1))])
comparisons = [
    tc.Comparison(tc.Dataset(angles, np.sin(angles * E / 30), 0.1, meta={"Elab": E}), flat) for E in energies
]
kernel = ScaleKernel(RBFKernel(active_dims=[0]) * MaternKernel(0.5, active_dims=[1]))
gp = T.kernel(kernel, coords=lambda angle, meta: torch.stack([meta("Elab"), angle], 1))
constraint = tc.Constraint(comparisons, [gp])

# A product of two kernels, on a complete grid with equal noise, is recognised.
problem = tc.Problem([constraint])
assert "Kronecker product on a 30 by 40 grid" in str(problem)
A = np.exp(-(np.subtract.outer(energies, energies) ** 2) / 128)
B = np.exp(-np.abs(np.subtract.outer(angles, angles)))
exact = stats.multivariate_normal(cov=0.5 * np.kron(A, B) + 0.01 * np.eye(1200)).logpdf(constraint.y.numpy())
assert_allclose(problem.log_likelihood([0, *np.log([0.5, 8, 1])]), exact)

# A mask that leaves a complete grid keeps the fast path. Any other takes the dense one.
assert "30 by 20 grid" in str(tc.Problem([constraint.masked_where(lambda angle: angle < 1.6)]))
assert "dense" in str(tc.Problem([constraint.masked([angles * E < 15 for E in energies])]))
