"""How do I add one unaccounted-for fractional error for each type of data?"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc
from torchcal import terms as T

x = np.array([1.0, 2.0, 3.0])
gain = tc.Parameter("gain", stats.norm(2, 1))
model = tc.Model(lambda x, gain: gain * x, [gain])
datasets = [
    tc.Dataset(x, s * x, 0.1, meta={"type": t}, norm_err=0.02) for s, t in ((1.9, "xs"), (2.2, "xs"), (2.6, "total"))
]
delta = {t: tc.Parameter(f"delta_{t}", stats.halfnorm(scale=0.2)) for t in ("xs", "total")}
comparisons = [tc.Comparison(d, model) for d in datasets]
terms = [T.model_error(delta[c.data.meta["type"]], log=False, on=c) for c in comparisons]
problem = tc.Problem([tc.Constraint(comparisons, terms)])

assert problem.names == ["gain", "delta_xs", "delta_total"]
theta = [2.0, 0.1, 0.3]
y = np.concatenate([d.y for d in datasets])
ym = np.tile(2 * x, 3)
variance = 0.1**2 + (np.repeat([0.1, 0.1, 0.3], 3) * (y + ym) / 2) ** 2
assert_allclose(problem.covariance(theta), np.diag(variance))

# Weighting all points alike ("democratic") or all types alike ("federal") is tempering.
by_point = stats.norm(ym, np.sqrt(variance)).logpdf(y)
democratic = tc.Problem([tc.Constraint(comparisons, terms, weight=1 / 9)])
federal = tc.Problem(
    [tc.Constraint(comparisons[:2], terms[:2], weight=1 / 12), tc.Constraint(comparisons[2:], terms[2:], weight=1 / 6)]
)
assert_allclose(democratic.log_likelihood(theta), by_point.mean())
assert_allclose(federal.log_likelihood(theta), (by_point[:6].mean() + by_point[6:].mean()) / 2)

# A reported normalisation can still be added.
with_mode = tc.Problem([tc.Constraint(comparisons, terms + comparisons[0].reported_terms())])
assert_allclose(with_mode.covariance(theta)[:3, :3], np.diag(variance[:3]) + 0.02**2 * np.outer(2 * x, 2 * x))
