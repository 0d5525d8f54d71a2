"""How do I fit a drug's kinetics to subjects who each had their own doses?"""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy import stats

import torchcal as tc

SUBJECTS = 4
params = [
    tc.Parameter("uptake", stats.lognorm(0.5, scale=1.0)),  # per hour
    tc.Parameter("lag", bounds=(0, 0.9)),  # hours
    tc.Parameter("volume", stats.lognorm(0.5, scale=0.5)),  # litres per kg
    tc.Parameter("clearance", stats.lognorm(0.3, scale=0.1), shape=SUBJECTS),  # per hour
]


def rhs(t, y, uptake, lag, volume, clearance, meta):
    gut, blood = y
    return -uptake * gut, uptake * gut - clearance[meta["subject"]] * blood


def concentration(y, uptake, lag, volume, clearance, meta):
    return y[1] / (volume * meta["kg"])


# A drip into the blood at the start, and then tablets, which begin to act after an unknown lag.
drip = tc.Dose(0, state=1, amount="drip_mg", duration=0.5)
tablets = tc.Dose(lambda uptake, lag, *_, meta: lag + torch.tensor(meta["tablet_hours"]), state=0, amount=200)
model = tc.ODEModel(rhs, [0.0, 0.0], params, doses=[drip, tablets], output=concentration)


def closed_form(t, uptake, lag, volume, clearance, meta):
    k = clearance[meta["subject"]]
    since = np.maximum(t[:, None] - lag - meta["tablet_hours"], 0)
    swallowed = 200 * uptake / (uptake - k) * (np.exp(-k * since) - np.exp(-uptake * since)).sum(1)
    dripped = meta["drip_mg"] / (0.5 * k) * (np.exp(-k * (t - 0.5)) - np.exp(-k * t))
    return (swallowed + dripped) / (volume * meta["kg"])


rng = np.random.default_rng(0)
truth = [1.3, 0.4, 0.6, np.array([0.08, 0.1, 0.13, 0.11])]
comparisons = []
for subject, (kg, count) in enumerate([(58, 1), (71, 2), (80, 4), (95, 3)]):
    meta = {"subject": subject, "kg": kg, "drip_mg": 2.0 * kg, "tablet_hours": 6 + 12.0 * np.arange(count)}
    t = np.r_[1, 4, 7, 8, 10, meta["tablet_hours"][-1] + np.array([1.2, 3, 11])]
    exact = closed_form(t, *truth, meta)
    assert_allclose(model(t, *truth, meta=meta), exact, rtol=1e-5)
    data = tc.Dataset(t, exact * (1 + 0.03 * rng.normal(size=len(t))), 0.03 * exact, meta=meta)
    comparisons.append(tc.Comparison(data, model))

problem = tc.Problem([tc.Constraint(comparisons)])
assert "solved natively, in 1 call" in str(problem)
posterior = tc.sample(problem, seed=0, ess=500)
for parameter, value in zip(params, truth, strict=True):
    draws = posterior[parameter.name]
    assert np.all(np.abs(draws.mean(0) - value) < 4 * draws.std(0))
