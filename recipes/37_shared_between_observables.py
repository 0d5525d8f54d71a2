"""How do a cross section and an analysing power share an angle calibration?"""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T
from torchcal.reactions import potentials


def arguments(workspace, V):
    return (V, 4.1, 0.65, 8.0, 4.1, 0.65), (6.0, 3.8, 0.6)


depth, log_eta, log_shift = (
    tc.Parameter(name, stats.norm(*p)) for name, p in (("V", (48, 1)), ("log_eta", (-3, 1)), ("log_shift", (-5, 1)))
)
angles = np.deg2rad(np.arange(20.0, 28, 0.2))
meta = {"reaction": tc.reactions.Reaction((40, 20), (1, 1)), "Elab": 25.0}
models = [
    tc.reactions.ElasticXS(q, potentials.central, potentials.spin_orbit, arguments, [depth]) for q in ("dXS/dA", "Ay")
]
xs, ay = (tc.Comparison(tc.Dataset(angles, m.bind(angles, meta)(48.5), 0.01, meta=meta), m) for m in models)
n = len(angles)


def angular_derivative(c):
    """Of the prediction, as in the one-observable case: the data's own slopes would bias the fit."""
    return torch.cat([torch.gradient(ym, spacing=np.deg2rad(0.2), edge_order=2)[0] for ym in c.ym.split(n)])


terms = [T.normalization(log_eta, on=xs), T.systematic(log_shift, angular_derivative, on=[xs, ay])]
problem = tc.Problem([tc.Constraint([xs, ay], terms)])
covariance = problem.covariance([48, np.log(0.05), np.log(0.01)])

# The shift couples the two observables. The normalisation cancels in the analysing power, which is a ratio.
slope = np.concatenate([(m.bind(angles + 1e-3, meta)(48.0) - m.bind(angles - 1e-3, meta)(48.0)) / 2e-3 for m in models])
scale = np.r_[xs.predictor(48.0), np.zeros(n)]
expected = 0.01**2 * np.eye(2 * n) + 0.05**2 * np.outer(scale, scale) + 0.01**2 * np.outer(slope, slope)
for rows, columns in ((slice(n), slice(n)), (slice(n), slice(n, None)), (slice(n, None), slice(n, None))):
    assert_allclose(
        covariance[rows, columns], expected[rows, columns], atol=0.02 * np.abs(expected[rows, columns]).max()
    )
