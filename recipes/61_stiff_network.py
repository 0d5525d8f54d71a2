"""How do I fit a stiff reaction network, whose rate constants I know only to within decades?"""

import numpy as np
import torch
from scipy.integrate import solve_ivp

import torchcal as tc

# E + S ⇌ C → E + P. Rows are the species in that order, and columns the three reactions.
STOICHIOMETRY = torch.tensor([[-1, 1, 1], [-1, 1, 0], [1, -1, -1], [0, 0, 1]], dtype=torch.float64)


def rhs(t, y, log_binding, log_affinity, log_turnover):
    enzyme, substrate, bound, _ = y
    binding = 10**log_binding
    rates = [binding * enzyme * substrate, binding / 10**log_affinity * bound, 10**log_turnover * bound]
    return STOICHIOMETRY @ torch.stack(rates)


params = [
    tc.Parameter("log_binding", bounds=(6, 10)),  # per molar and second
    tc.Parameter("log_affinity", bounds=(1, 6)),  # per molar
    tc.Parameter("log_turnover", bounds=(-2, 2)),  # per second
]
product = tc.ODEModel(rhs, lambda *_, meta: (1e-7, meta["substrate"], 0, 0), params, rtol=1e-4, output=3)

# Binding takes microseconds and the experiment an hour. The data come from SciPy's implicit solver.
rng = np.random.default_rng(0)
truth = torch.tensor([8.0, 4.0, 0.3], dtype=torch.float64)
t = np.array([60, 200, 600, 1800, 3600.0])
comparisons = []
for substrate in (3e-5, 1e-4, 1e-3):
    start = [1e-7, substrate, 0, 0]
    exact = solve_ivp(
        lambda t, y: rhs(t, torch.tensor(y), *truth), (0, 3600), start, "LSODA", t, rtol=1e-6, atol=1e-14
    ).y[3]
    data = tc.Dataset(t, exact * (1 + 0.02 * rng.normal(size=5)), 0.02 * exact, meta={"substrate": substrate})
    comparisons.append(tc.Comparison(data, product))

posterior = tc.sample(tc.Problem([tc.Constraint(comparisons)]), seed=0, ess=500)
for name, value in [("log_affinity", 4.0), ("log_turnover", 0.3)]:
    assert abs(posterior[name].mean() - value) < 4 * posterior[name].std() < 0.1
# Such slow data cannot see how fast the binding is, and the posterior says so: it is nearly the prior.
assert posterior["log_binding"].std() > 0.8 * 4 / np.sqrt(12)
