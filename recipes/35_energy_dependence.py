"""How do data sets at different energies share the coefficients of a depth?"""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

r = np.linspace(0, 2, 5)
energies = (10.0, 30.0, 60.0)
datasets = [tc.Dataset(r, (52 - 0.3 * E) * np.exp(-r), 0.1, meta={"Elab": E}) for E in energies]
params = [tc.Parameter("V0", stats.norm(50, 50)), tc.Parameter("V1", stats.norm(0, 5))]


def problem(model_for, *terms):
    return tc.Problem([tc.Constraint([tc.Comparison(d, model_for(d.meta["Elab"])) for d in datasets], terms)])


# Read the energy from meta, and all data sets share one call. A closure for each works too, with a call for each.
model = tc.Model(lambda r, V0, V1, meta: (V0 + V1 * meta["Elab"]) * torch.exp(-r), params)
by_meta = problem(lambda E: model)
by_closure = problem(lambda E: tc.Model(lambda r, V0, V1: (V0 + V1 * E) * torch.exp(-r), params))
for case, calls in ((by_meta, 1), (by_closure, 3)):
    assert case.names == ["V0", "V1"]
    assert_allclose(tc.find_map(case).theta, [52, -0.3], rtol=1e-4)
    assert f"{calls} Python call(s)" in str(case)

# A term can read it too: here, freedom for the depth to curve.
E = np.repeat(energies, 5)
shape = np.tile(np.exp(-r), 3)
curvature = T.systematic(
    tc.Parameter("log_curvature", stats.norm(0, 1)), lambda c: (c.meta("Elab") / 50) ** 2 * torch.exp(-c.x)
)
mode = (E / 50) ** 2 * shape
assert_allclose(problem(lambda E: model, curvature).covariance([52, -0.3, 0]), 0.01 * np.eye(15) + np.outer(mode, mode))
