"""How do I drive a problem with emcee, dynesty or black-box-bayes?"""

import subprocess
import sys

import dill
import dynesty
import emcee
import numpy as np
from scipy import stats

import torchcal as tc

x = np.arange(1.0, 5)
y = np.array([2.1, 3.9, 6.2, 7.8])
calls = []


def proportional(x, gain):
    calls.append(gain)
    return gain * x


gain = tc.Parameter("gain", bounds=(0, 5))
problem = tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(x, y, 0.5), tc.Model(proportional, [gain]))])])
mean = x @ y / (x @ x)
sd = 0.5 / np.linalg.norm(x)
log_z = stats.norm(mean * x, 0.5).logpdf(y).sum() + np.log(np.sqrt(2 * np.pi) * sd / 5)

walkers = emcee.EnsembleSampler(32, problem.ndim, problem.log_posterior, vectorize=True)
walkers.run_mcmc(emcee.State(problem.sample_prior(32, seed=0), random_state=np.random.RandomState(0).get_state()), 600)
chain = walkers.get_chain(discard=200, flat=True)
assert abs(chain.mean() - mean) < 4 * sd * np.sqrt(walkers.get_autocorr_time(discard=200, tol=0)[0] / len(chain))

rng = np.random.default_rng(0)
nested = dynesty.NestedSampler(problem.log_likelihood, problem.prior_transform, problem.ndim, nlive=50, rstate=rng)
nested.run_nested(print_progress=False)
evidence = tc.diagnostics.logz_summary(nested.results.logz[-1], nested.results.logzerr[-1])
assert abs(evidence.value - log_z) < 4 * evidence.error

# Any sampler's draws are (n, ndim) in the order of problem.names, which is all that the analysis needs.
for samples in (chain, nested.results.samples_equal(rng)):
    assert tc.predictive.predictive_draws(problem, samples).shape == (len(samples), 4)

# The model is not called where the prior is zero.
calls.clear()
assert problem.log_posterior([-1.0]) == -np.inf
assert not calls

# black-box-bayes loads a pickled problem in other processes, and calls it by these names.
assert (problem.NDIM, problem.parameter_names, problem.starting_location(3).shape) == (1, ["gain"], (3, 1))
program = "import dill, sys; print(dill.load(sys.stdin.buffer).log_posterior_batch([[2.0]])[0])"
child = subprocess.run(
    [sys.executable, "-c", program], input=dill.dumps(problem, recurse=True), capture_output=True, check=True
)
assert float(child.stdout) == problem.log_posterior([2.0])
