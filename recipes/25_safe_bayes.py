"""How do I let the data choose the tempering exponent?"""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

n = 10
y = 1 + 3 * (-1.0) ** np.arange(n)  # ten times the scatter that the errors claim
level = tc.Parameter("level", stats.norm(0, 0.3))
comparison = tc.Comparison(tc.Dataset(np.arange(n), y, 0.3), tc.Model(lambda x, level: level, [level]))
constraint = tc.Constraint([comparison])
result = tc.workflows.safe_bayes(tc.Problem([constraint]), etas=(1, 0.25, 0.05), orderings=[range(n)], start=1, seed=0)
print(result.eta, result.losses)

# The η-posterior of a level is normal, so the loss and its Monte Carlo error have closed forms.
exact = {}
tolerance = {}
for eta, loss in result.losses.items():
    seen = np.arange(1, n)
    variance = 0.09 / (1 + eta * seen)
    miss = y[1:] - eta * np.cumsum(y)[:-1] / (1 + eta * seen)
    exact[eta] = np.sum((miss**2 + variance) / 0.18 + np.log(2 * np.pi * 0.09) / 2)
    tolerance[eta] = 4 * np.sqrt(np.sum(4 * miss**2 * variance + 2 * variance**2) / 400) / 0.18
    assert abs(loss - exact[eta]) < tolerance[eta]
# The exact losses lie further apart than their tolerances, so the choice cannot depend on the draws.
best, *others = sorted(exact, key=exact.get)
assert all(exact[best] + tolerance[best] < exact[eta] - tolerance[eta] for eta in others)
assert result.eta == best < 1

# What it loops over: views that share every part, whose differences are exact conditionals even with correlations.
correlated = replace(constraint, terms=[T.offset(magnitude=0.4)])
before, after = (tc.Problem([correlated.masked([np.arange(n) < count])]) for count in (1, 2))
assert after.constraints[0].comparisons[0].predictor is comparison.predictor
conditional = stats.norm(0.16 / 0.25 * y[0], np.sqrt(0.25 - 0.16**2 / 0.25)).logpdf(y[1])
assert_allclose(after.log_likelihood([0]) - before.log_likelihood([0]), conditional)

# One weighted sample of the untempered problem, such as a nested run or this grid, serves every η.
grid = np.linspace(-1.5, 1.5, 3001)[:, None]
problem = tc.Problem([constraint])
weights = np.exp(problem.log_prior(grid) + result.eta * problem.log_likelihood(grid))
assert (
    abs(result.posterior["level"].mean() - np.average(grid[:, 0], weights=weights))
    < 4 * result.posterior.statistics["mcse"][0]
)

# A held-out score ignores the weight, so it can choose η too. Sampling η is refused.
held = replace(constraint, weight=0.25).masked([np.arange(n) < 8]).complement()
assert_allclose(
    tc.diagnostics.heldout_log_predictive(tc.Problem([held]), [0.0]), stats.norm(0, 0.3).logpdf(y[8:]).sum()
)
with pytest.raises(tc.InputError, match="weight cannot be a Parameter"):
    replace(constraint, weight=tc.Parameter("eta", bounds=(0, 1)))
