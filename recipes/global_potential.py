"""A global nucleon optical potential from a folder of EXFOR entries.

    python recipes/global_potential.py FOLDER

The errors are correlated within each experiment and robust to a bad data set. docs/global-potentials.md has the model.
"""

import sys

import torchcal as tc
from torchcal.reactions import global_fit, koning_delaroche

TYPES = global_fit.TYPES
datasets = global_fit.select
model_errors = global_fit.error_scales


def coefficients():
    """All but the place and width of a step in A, which has a separate mode between each pair of targets."""
    return [p for p in koning_delaroche.parameters() if p.name not in ("d2_centre", "d2_width")]


def constraint(data, params, delta, weight=None, compound=None):
    return global_fit.constraint(data, params, delta, weight, compound=compound)


def build(entries, democratic=False, compound=None, **selection):
    """`democratic` scales the log likelihood by parameters/points, which widens the posterior."""
    data = datasets(entries, **selection)
    params = coefficients()
    weight = min(1.0, len(params) / sum(map(len, data))) if democratic else None
    return tc.Problem([constraint(data, params, model_errors(), weight, compound)])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    problem = build(sys.argv[1])
    posterior = tc.sample(problem, "hmc", seed=0, ess=400, chains=8)
    print(posterior.summary())
    print(global_fit.report(problem, posterior.samples.mean(0)))
    sys.exit(not posterior.converged)
