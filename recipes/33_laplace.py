"""When is a Gaussian at the mode good enough?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import torchcal as tc
from torchcal.reactions import potentials


def arguments(workspace, V, R, a, W, Rd, ad=0.55):
    return ((V, R, a, 0.0, R, a, W, Rd, ad),)


truth = {"V": 48.0, "R": 4.1, "a": 0.65, "W": 7.0, "Rd": 4.4, "ad": 0.55}
meta = {"reaction": tc.reactions.Reaction(target=(40, 20), projectile=(1, 0)), "Elab": 14.0}


def compare(count, degrees, error):
    """The chain's mean squared distance from the mode, under the Laplace covariance: 1 for a Gaussian posterior."""
    values = list(truth.values())[:count]
    angles = np.deg2rad(degrees)
    params = [
        tc.Parameter(name, bounds=(0.75 * value, 1.25 * value)) for name, value in zip(truth, values, strict=False)
    ]
    model = tc.reactions.ElasticXS("dXS/dA", potentials.central, None, arguments, params)
    y = model.bind(angles, meta)(*values)
    problem = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(angles, y, error * y, meta=meta), model)])])
    mode = tc.find_map(problem, init=values)
    samples = tc.sample(problem, seed=0, ess=2000).samples

    # SciPy finds the same mode within problem.bounds.
    scale = np.sqrt(mode.covariance.diagonal())
    start = mode.theta / scale + 0.01
    bounds = problem.bounds / scale[:, None]

    def loss(u):
        return -problem.log_posterior((u * scale).clip(*problem.bounds.T))  # rounding could cross a bound

    other = minimize(loss, start, method="L-BFGS-B", bounds=bounds)
    assert abs(other.fun + mode.log_posterior) < 0.01

    offsets = samples - mode.theta
    return np.mean(offsets * np.linalg.solve(mode.covariance, offsets.T).T), samples.std(0) / scale


# Precise data on five parameters: the errors agree.
distance, ratios = compare(5, np.arange(10.0, 171, 5), 0.005)
assert_allclose([distance, *ratios], 1, atol=0.1)

# Six parameters on forward angles alone lie along a curved ridge, which no Gaussian follows.
assert compare(6, np.arange(10.0, 91, 5), 0.02)[0] > 2
