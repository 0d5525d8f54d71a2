"""How do I let the data choose the space in which their errors are normal?"""

import numpy as np
from scipy import stats
from statsmodels.datasets import engel  # household budgets, from Engel (1857); public domain

import torchcal as tc
from torchcal import terms as T
from torchcal import transforms as tf

frame = engel.load_pandas().data
data = tc.Dataset(frame.income / 1000, frame.foodexp)
size = tc.Parameter("size", stats.norm(600, 100))
power = tc.Parameter("power", stats.norm(1, 0.3))
model = tc.Model(lambda x, size, power: size * x**power, [size, power])
noise = T.noise(tc.Parameter("log_noise", stats.norm(4, 1)))  # a learned space keeps the units of y

chart = tf.Learned(data.y)
plain, learned = (tc.Problem([tc.Constraint([tc.Comparison(data, model, space)], [noise])]) for space in (None, chart))
first, second = (tc.sample(problem, method="laplace", ess=500, seed=0) for problem in (plain, learned))

# The Jacobian is inside the likelihood, so both evidences are of the same data.
assert learned.log_jacobian() == 0
assert second.log_z > first.log_z + 20

# The chart flattens as spending grows, as a logarithm would.
slopes = chart.derivative([300.0, 1200.0], second["chart"])
assert np.quantile(slopes[:, 0] / slopes[:, 1], 0.025) > 2

# Draws are of the physical data, and so widen with income.
draws = tc.predictive.predictive_draws(learned, second.samples[:300], seed=0)
assert draws[:, frame.income > 1500].std(0).mean() > 2 * draws[:, frame.income < 600].std(0).mean()
