"""How do I model a covariance between observables that changes with the conditions?"""

import numpy as np
import torch
from scipy import stats
from vega_datasets import local_data

import torchcal as tc
from torchcal import terms as T

# Daily weather in Seattle, 2012 to 2015, from NOAA. Public domain.
weather = local_data.seattle_weather()
z = weather[["temp_max", "temp_min", "wind"]].to_numpy()
day = weather.date.dt.day_of_year.to_numpy()
past = (weather.date.dt.year < 2015).to_numpy()


def season(day):
    angle = 2 * np.pi * np.outer(day, [1, 2]) / 365.25
    return np.c_[np.sin(angle), np.cos(angle)]


model = tc.conditional.ConditionalCovariance().fit(z[past], season(day[past]))
assert model.is_conditional

# A day's highest and lowest temperatures move together far more in January than in July.
january, july = (S[0, 1] / np.sqrt(S[0, 0] * S[1, 1]) for S in model.covariance(season([15, 196])))
assert january > july + 0.2

# The next year is predicted better than by one covariance about the same seasonal mean.
residual = z - model.mean(season(day))
pooled = stats.multivariate_normal(cov=np.cov(residual[past].T)).logpdf(residual[~past])
assert model.log_prob(z[~past], season(day[~past])).mean() > pooled.mean() + 0.15

# As the errors of a calibration: by how much did each observable's level differ in 2015?
shifts = [tc.Parameter(name, stats.norm(0, 5)) for name in ("high", "low", "wind")]
comparisons = [
    tc.Comparison(tc.Dataset(day[~past], y), tc.Model(lambda x, shift: shift * torch.ones_like(x), [shift]))
    for y, shift in zip(residual[~past].T, shifts, strict=True)
]
problem = tc.Problem([tc.Constraint(comparisons, [T.row_covariance(model, coords=season)])])
assert "365 dense block(s) of up to 3 points" in str(problem)
assert 0.5 < tc.find_map(problem).theta[0] < 2  # a warm year. Days are not independent, so its error would be too small
