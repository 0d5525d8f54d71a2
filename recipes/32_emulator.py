"""My model is too slow to sample. How do I fit an emulator of it, and count the emulator's own error?"""

import numpy as np
from scipy import stats

import torchcal as tc

depth = np.linspace(0.2, 2, 10)


def simulator(amplitude, skin):
    """A temperature wave in the ground, standing in for a code that takes hours."""
    return amplitude * np.exp(-depth / skin) * np.cos(depth / skin)


params = [tc.Parameter("amplitude", bounds=(5, 15)), tc.Parameter("skin", bounds=(0.4, 1.6))]
design = tc.design(params, 14)
emulator = tc.Emulator().fit(design, tc.simulate(simulator, design))  # cache="simulations" would keep them on disk
print(emulator.leave_one_out())

truth = np.array([9.0, 0.7])
error = 0.01
y = simulator(*truth) + np.random.default_rng(0).normal(0, error, len(depth))
comparison = tc.Comparison(tc.Dataset(depth, y, error), emulator.model(params))
problem = tc.Problem(tc.Constraint(comparison, emulator.term(params)))  # emulator.constraint(params, data) for short
checked = emulator.covariance(truth)
posterior = tc.sample(problem, "svi", seed=0, ess=1000)
print(posterior)

# The term shares the model's parameters, so it follows θ: small at a run of the design, and larger between runs.
for theta in (design[0], truth):
    exact = stats.multivariate_normal(emulator.mean(theta), emulator.covariance(theta) + error**2 * np.eye(len(y)))
    assert np.isclose(problem.log_likelihood(theta), exact.logpdf(y))
assert np.trace(problem.covariance(design[0])) < np.trace(problem.covariance(truth))

# The emulator's hyperparameters come from the runs alone. They are not unknowns, and the data do not move them.
assert problem.names == ["amplitude", "skin"]
assert np.allclose(problem.covariance(truth), checked + error**2 * np.eye(len(y)))

# The emulator can replace the code: its posterior covers the simulator's own, found here on a grid.
grid = np.stack(np.meshgrid(np.linspace(8.7, 9.3, 121), np.linspace(0.68, 0.72, 121)), -1).reshape(-1, 2)
weights = stats.norm(simulator(grid[:, :1], grid[:, 1:]), error).pdf(y).prod(1)
direct = np.average(grid, 0, weights)
low, high = np.quantile(posterior.samples, [0.005, 0.995], axis=0)
assert ((low < direct) & (direct < high)).all()

# Without the term, the fit takes the emulator's error for a signal, and is sure of a wrong answer.
naive = tc.sample(tc.Problem([tc.Constraint([comparison])]), "laplace", seed=0, ess=1000)
assert (np.abs(naive.samples.mean(0) - direct) > 3 * naive.samples.std(0)).any()
