"""How do several Gaussian processes share a length scale, with an amplitude that runs with energy?"""

import numpy as np
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

x = np.linspace(0, 1, 5)
energies = (25.0, 50.0, 100.0)
level, log_length, log_A, power = (
    tc.Parameter(name, stats.norm(0, 1)) for name in ("level", "log_length", "log_A", "power")
)
flat = tc.Model(lambda x, level: level, [level])
comparisons = [tc.Comparison(tc.Dataset(x, np.sin(x * E / 20), 0.1, meta={"Elab": E}), flat) for E in energies]


def amplitude(c, log_A, power):
    return log_A.exp() * (c.meta("Elab") / 50) ** power


def problem(supports, **options):
    terms = [
        T.kernel(RBFKernel(), on=on, amplitude=amplitude, amplitude_params=[log_A, power], **options) for on in supports
    ]
    return tc.Problem([tc.Constraint(comparisons, terms)])


shared = problem(comparisons, params=[log_length])
assert shared.names == ["level", "log_length", "log_A", "power"]

# The data sets stay independent, as three small blocks.
K = np.exp(-(np.subtract.outer(x, x) ** 2) / 2)
a = np.array(energies) / 50
assert_allclose(shared.covariance([0, 0, 0, 1]), np.kron(np.diag(a**2), K) + 0.01 * np.eye(15), atol=1e-14)
assert "3 dense block(s) of up to 5 points" in str(shared)

# On a term that spans them, meta runs over all their points.
spanning = problem([comparisons], params=[log_length])
assert_allclose(spanning.covariance([0, 0, 0, 1]), np.kron(np.outer(a, a), K) + 0.01 * np.eye(15))

# Without params=, each has a length of its own.
assert sum(name.startswith("discrepancy_lengthscale") for name in problem(comparisons).names) == 3
