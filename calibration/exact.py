"""Draws from exact posteriors, made without torchcal.

If the truth comes from the prior, the chance that an interval holds it, given the data, is the interval's mass under
the exact posterior. Each draw can therefore stand for the truth. That mass hardly varies from study to study, so a few
studies measure a coverage that would take hundreds of single truths.
"""

import numpy as np
from scipy import optimize, special, stats

DRAWS = 4000
_PROPOSALS = 20_000
_MOST_ROUNDS = 10
_FREEDOM = 4
_LEAST_EFFECTIVE = 3000


def by_importance(rng, log_density, start):
    """`log_density` takes rows of a few unconstrained parameters. The proposal is a t, fitted to the weighted draws."""
    peak = optimize.minimize(lambda z: -log_density(z[None])[0], start, jac="3-point")
    centre = peak.x
    covariance = peak.hess_inv
    for _ in range(_MOST_ROUNDS):
        proposal = stats.multivariate_t(centre, covariance, _FREEDOM, seed=rng)
        z = proposal.rvs(_PROPOSALS)
        with np.errstate(all="ignore"):
            log_weights = np.nan_to_num(log_density(z), nan=-np.inf) - proposal.logpdf(z)
        weights = special.softmax(log_weights)
        if 1 / (weights @ weights) > _LEAST_EFFECTIVE:
            return rng.choice(z, DRAWS, p=weights)
        centre = weights @ z
        covariance = np.cov(z.T, aweights=weights)
    raise RuntimeError("The reference posterior is too rough to judge by.")


def given(rng, covariance, y):
    """Draws of the last entries of a normal vector with a mean of zero, given that its first are `y`."""
    seen = len(y)
    gain = np.linalg.solve(covariance[:seen, :seen], covariance[:seen, seen:]).T
    rest = covariance[seen:, seen:] - gain @ covariance[:seen, seen:]
    return rng.multivariate_normal(gain @ y, rest, DRAWS, method="eigh", check_valid="ignore")
