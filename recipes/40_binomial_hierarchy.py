"""How do I pool success rates across many small experiments?"""

from dataclasses import replace

import numpy as np
from pyro.distributions import BetaBinomial
from scipy import stats
from scipy.special import softmax

import torchcal as tc

# Tumours in 71 groups of control rats: Tarone (1982), as tabulated in Gelman et al., Bayesian Data Analysis, chapter 5.
tumours = np.fromstring(
    "0 0 0 0 0 0 0 0 0 0 0 0 0 0 1 1 1 1 1 1 1 1 2 2 2 2 2 2 2 2 2 1 5 2 5 3 2 7 7 3 3 2 9 10 4 4 4 4 4 4 4 10 4 4 4 "
    "5 11 12 5 5 6 5 6 6 6 6 16 15 15 9 4",
    sep=" ",
)
rats = np.fromstring(
    "20 20 20 20 20 20 20 19 19 19 19 18 18 17 20 20 20 20 19 19 18 18 25 24 23 20 20 20 20 20 20 10 49 19 46 27 17 "
    "49 47 20 20 13 48 50 20 20 20 20 20 20 20 48 19 19 19 22 46 49 20 20 23 19 22 20 20 20 52 46 47 24 14",
    sep=" ",
)
data = tc.Dataset(np.arange(71), tumours)

# The book's prior: uniform in the mean rate and in (α + β)^(−½). With the rates integrated out, y is beta-binomial.
# Nearer to zero than this bound, the log-gamma functions of BetaBinomial cancel to noise.
mean = tc.Parameter("mean", bounds=(0, 1))
spread = tc.Parameter("spread", bounds=(0.001, 1))
beta_binomial = tc.Pointwise(lambda m, s, trials: BetaBinomial(m / s**2, (1 - m) / s**2, trials), [spread], trials=rats)
problem = tc.Problem([tc.Constraint([tc.Comparison(data, tc.Model(lambda x, m: m, [mean]))], likelihood=beta_binomial)])
posterior = tc.sample(problem, seed=0)

m, s = np.meshgrid(np.linspace(0.07, 0.25, 60), np.linspace(0.01, 0.7, 80))
weights = softmax(stats.betabinom(rats, (m / s**2)[..., None], ((1 - m) / s**2)[..., None]).logpmf(tumours).sum(-1))
assert (
    np.abs(posterior.statistics["mean"] - [(weights * m).sum(), (weights * s).sum()]) < 4 * posterior.statistics["mcse"]
).all()

# One rate for all groups is a plain binomial, whose posterior is a beta distribution, and the evidence is against it.
pooled = tc.sample(tc.Problem([replace(problem.constraints[0], likelihood=tc.Binomial(rats))]), seed=0)
assert abs(pooled["mean"].mean() - (1 + tumours.sum()) / (2 + rats.sum())) < 4 * pooled.statistics["mcse"][0]
assert posterior.log_z > pooled.log_z + 3
