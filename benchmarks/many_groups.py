"""CPU time and memory of the default sampler on a centred hierarchy, as the number of groups grows.

python benchmarks/many_groups.py [GROUPS ...]
"""

import os
import resource
import sys

import numpy as np
import torch
from scipy import special, stats

import torchcal as tc


def measurements(groups):
    """One of each group, with errors from a fifth of the groups' spread to five times it."""
    rng = np.random.default_rng(0)
    errors = 0.5 * np.geomspace(0.2, 5, groups)
    return rng.normal(1, 0.5, groups) + errors * rng.normal(size=groups), errors


def exact_tau(groups):
    """Its posterior mean and width, with the effects and their mean integrated out."""
    y, errors = measurements(groups)
    tau = np.linspace(0.2, 1, 801)
    weights = 1 / (errors**2 + tau[:, None] ** 2)
    precision = weights.sum(1) + 1 / 10**2
    chi2 = weights @ y**2 - (weights @ y) ** 2 / precision + tau**2
    density = special.softmax((np.log(weights).sum(1) - np.log(precision) - chi2) / 2)
    mean = density @ tau
    return mean, np.sqrt(density @ (tau - mean) ** 2)


def hierarchy(groups):
    y, errors = measurements(groups)
    mu = tc.Parameter("mu", stats.norm(0, 10))
    tau = tc.Parameter("tau", stats.halfnorm(0, 1))
    effects = tc.Parameter("effects", torch.distributions.Normal, given=[mu, tau], shape=groups)
    data = tc.Dataset(np.arange(groups), y, errors)
    return tc.Problem([tc.Constraint([tc.Comparison(data, tc.Model(lambda x, effects: effects, [effects]))])])


if __name__ == "__main__":
    torch.set_num_threads(1)
    tc.sample(hierarchy(60), ess=100, seed=0, progress=False)  # so that no size pays for the imports
    for groups in map(int, sys.argv[1:] or (100, 1000, 10_000)):
        start = sum(os.times()[:4])
        posterior = tc.sample(hierarchy(groups), seed=0, progress=False)
        seconds = sum(os.times()[:4]) - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        tau = posterior["tau"]
        mean, width = exact_tau(groups)
        print(
            f"{groups} groups: {seconds:.1f} s, {posterior.evaluations} evaluations, at most {peak:.1f} GiB so far, "
            f"tau = {tau.mean():.4f} +- {tau.std():.4f} (exactly {mean:.4f} +- {width:.4f}), "
            f"converged = {posterior.converged}",
            flush=True,
        )
