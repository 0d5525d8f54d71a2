"""How do I fit a state-space model to a long series with gaps?"""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import signal, stats

import torchcal as tc

# A hidden level forgets its past at some rate, is kicked at random, and is read with noise on most days.
rng = np.random.default_rng(0)
truth = {"memory": 0.9, "kick": 0.5, "noise": 0.8}
level = signal.lfilter([truth["kick"]], [1, -truth["memory"]], rng.normal(size=1100))[100:]
days = np.sort(rng.choice(1000, 700, replace=False))
readings = level[days] + truth["noise"] * rng.normal(size=len(days))
params = [tc.Parameter(name, bounds=(0.05, 0.99 if name == "memory" else 3)) for name in truth]


def forecasts(memory, kick, noise):
    """The Kalman filter: the mean and the standard deviation of each reading, given the earlier ones."""
    stationary = kick**2 / (1 - memory**2)

    def step(belief, given):
        gap, reading = given
        mean = memory**gap * belief[0]
        variance = stationary + memory ** (2 * gap) * (belief[1] - stationary)
        gain = variance / (variance + noise**2)
        return (mean + gain * (reading - mean), (1 - gain) * variance), (mean, torch.sqrt(variance + noise**2))

    return tc.scan(step, (0.0, stationary), (np.diff(days, prepend=-1.0), readings))[1]


# The errors of these forecasts are independent, so they are a model with a diagonal term.
comparison = tc.Comparison(tc.Dataset(days, readings), tc.Model(lambda x, *values: forecasts(*values)[0], params))
spread = tc.Term(lambda c, *values: forecasts(*values)[1], params, kind="diag")
problem = tc.Problem([tc.Constraint([comparison], [spread])])

memory, kick, noise = truth.values()
dense = kick**2 / (1 - memory**2) * memory ** np.abs(days - days[:, None]) + noise**2 * np.eye(len(days))
assert_allclose(problem.log_likelihood([memory, kick, noise]), stats.multivariate_normal(cov=dense).logpdf(readings))

posterior = tc.sample(problem, seed=0, ess=500)
for name, value in truth.items():
    assert abs(posterior[name].mean() - value) < 4 * posterior[name].std()
