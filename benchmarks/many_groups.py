"""CPU time and memory of the default sampler on a centred hierarchy, as the number of groups grows.

python benchmarks/many_groups.py [GROUPS ...]
"""

import os
import resource
import sys

import numpy as np
import torch
from scipy import stats

import torchcal as tc


def hierarchy(groups):
    """One measurement of each group, with errors from a fifth of the groups' spread to five times it."""
    rng = np.random.default_rng(0)
    errors = 0.5 * np.geomspace(0.2, 5, groups)
    y = rng.normal(1, 0.5, groups) + errors * rng.normal(size=groups)
    mu = tc.Parameter("mu", stats.norm(0, 10))
    tau = tc.Parameter("tau", stats.halfnorm(0, 1))
    effects = tc.Parameter("effects", torch.distributions.Normal, given=[mu, tau], shape=groups)
    data = tc.Dataset(np.arange(groups), y, errors)
    return tc.Problem([tc.Constraint([tc.Comparison(data, tc.Model(lambda x, effects: effects, [effects]))])])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for groups in map(int, sys.argv[1:] or (100, 1000, 10_000)):
        start = sum(os.times()[:4])
        posterior = tc.sample(hierarchy(groups), seed=0, progress=False)
        seconds = sum(os.times()[:4]) - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{groups} groups: {seconds:.0f} s, {posterior.evaluations} evaluations, at most {peak:.1f} GiB so far, "
            f"tau = {posterior['tau'].mean():.3f} +- {posterior['tau'].std():.3f}, converged = {posterior.converged}",
            flush=True,
        )
