"""How do I weight models when none of them is true?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import torchcal as tc
from torchcal import terms as T

rng = np.random.default_rng(0)
x = np.linspace(1, 2, 4)
# Two experiments look flat and two look proportional.
datasets = [tc.Dataset(x, shape + 0.2 * rng.normal(size=4), 0.2) for shape in (1.5 * x**0, 1.5 * x**0, x, x)]
powers = {"flat": 0, "proportional": 1}
size = tc.Parameter("size", stats.norm(1, 1))


def problem(power):
    model = tc.Model(lambda x, size: size * x**power, [size])
    comparisons = [tc.Comparison(d, model) for d in datasets]
    return tc.Problem([tc.Constraint(comparisons, [T.offset(magnitude=0.1)])])


def log_evidence(power, kept):
    shape = np.tile(x**power, len(kept))
    y = np.concatenate([datasets[i].y for i in kept])
    return stats.multivariate_normal(shape, 0.04 * np.eye(len(y)) + 0.01 + np.outer(shape, shape)).logpdf(y)


result = tc.workflows.stacking({name: problem(power) for name, power in powers.items()}, seed=0)
print(result.weights)

# Each score is the joint density of one experiment given the rest, through the offset that they share.
exact = np.array(
    [[log_evidence(p, range(4)) - log_evidence(p, np.delete(range(4), i)) for i in range(4)] for p in powers.values()]
)
errors = np.array([[case.log_score_error for case in cases] for cases in result.left_out.values()])
assert (np.abs(result.scores - exact) < 4 * errors).all()

grid = np.linspace(0, 1, 1001)[:, None]
best = grid[np.log(grid * np.exp(result.scores[0]) + (1 - grid) * np.exp(result.scores[1])).sum(1).argmax(), 0]
assert_allclose(result.weights["flat"], best, atol=1e-3)

# The evidence all but picks one model, where stacking keeps both.
assert softmax([log_evidence(p, range(4)) for p in powers.values()]).min() < 0.5 * min(result.weights.values())
