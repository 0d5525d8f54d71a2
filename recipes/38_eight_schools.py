"""How do I fit the classic hierarchical model, and predict a new group?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats
from torch.distributions import Normal

import torchcal as tc
from torchcal import terms as T

# Rubin (1981), as analysed in Gelman et al., Bayesian Data Analysis, chapter 5.
y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
data = tc.Dataset(np.arange(8), y, sigma)
mu = tc.Parameter("mu", stats.norm(0, 25))
tau = tc.Parameter("tau", bounds=(0, 30))

# The effects integrated out: a Gaussian latent belongs in the covariance.
marginal = tc.Problem(
    [tc.Constraint([tc.Comparison(data, tc.Model(lambda x, mu: mu, [mu]))], [T.noise(tau, log=False)])]
)

# Non-centred, with marginal priors only.
eta = tc.Parameter("eta", stats.norm(0, 1), shape=8)
schools = tc.Constraint([tc.Comparison(data, tc.Model(lambda x, mu, tau, eta: mu + tau * eta, [mu, tau, eta]))])
non_centred = tc.Problem([schools])


class Centred:
    def logpdf(self, v):
        return (
            Normal(0.0, 25.0).log_prob(v[0])
            - np.log(30)
            + Normal(v[0], v[1], validate_args=False).log_prob(v[2:]).sum()
        )


effects = [tc.Parameter("mu"), tc.Parameter("tau", bounds=(0, 30)), tc.Parameter("effect", shape=8)]
centred = tc.Problem(
    [tc.Constraint([tc.Comparison(data, tc.Model(lambda x, mu, tau, effect: effect, effects))])], [(effects, Centred())]
)

m, t = np.meshgrid(np.linspace(-40, 55, 200), np.linspace(0.05, 29.95, 300))
weights = stats.norm(0, 25).pdf(m) * stats.norm(m[..., None], np.hypot(sigma, t[..., None])).pdf(y).prod(-1)
exact = [np.average(grid, weights=weights) for grid in (m, t)]
assert (marginal.ndim, non_centred.ndim) == (2, 10)
for problem in (marginal, non_centred):
    posterior = tc.sample(problem, seed=0)
    assert (np.abs(posterior.statistics["mean"][:2] - exact) < 4 * posterior.statistics["mcse"][:2]).all()

# The centred form is the same posterior in other coordinates, whose funnel is harder to sample.
points = posterior.samples[:5]
moved = np.column_stack([points[:, :2], points[:, :1] + points[:, 1:2] * points[:, 2:]])
assert_allclose(centred.log_posterior(moved) + 8 * np.log(points[:, 1]), non_centred.log_posterior(points))

# Under this flat prior τ piles up at zero, where the effects shrink onto μ.
assert np.histogram(posterior["tau"], bins=6, range=(0, 30))[0].argmax() == 0
spread = (posterior["tau"][:, None] * posterior["eta"]).std(1)
assert spread[posterior["tau"] < 2].mean() < 0.25 * spread[posterior["tau"] > 8].mean()

# A masked school's η keeps its prior, so its complement predicts a new school.
fit = schools.masked([np.arange(8) > 0])
without = tc.sample(tc.Problem([fit]), seed=0)
assert_allclose([without["eta[0]"].mean(), without["eta[0]"].std()], [0, 1], atol=4 / np.sqrt(without.ess))
new = tc.predictive.predictive_draws(tc.Problem([fit.complement()]), without.samples, seed=0)
assert_allclose(new.var(), without["mu"].var() + np.mean(without["tau"] ** 2) + 15**2, rtol=0.1)
