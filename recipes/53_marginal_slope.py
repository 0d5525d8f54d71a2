"""How do scores change a risk, without changing what its baseline means?"""

import numpy as np
from scipy import stats
from vega_datasets import local_data

import torchcal as tc

# Daily weather in Seattle, 2012 to 2015, from NOAA. Public domain.
weather = local_data.seattle_weather()
frame = weather.assign(
    day=weather.date.dt.day_of_year,
    month=weather.date.dt.strftime("%Y-%m"),
    swing=weather.temp_max - weather.temp_min,
    rain_tomorrow=weather.precipitation.shift(-1) > 0,
)[:-1]
past = frame[frame.month < "2015"]
future = frame[frame.month >= "2015"]

# Wind is skewed, and both scores move with the season. Days of one month are related, so they stay together.
model = tc.conditional.MarginalSlope("rain_tomorrow ~ s(day, period=365.25, k=6)", scores=["swing", "wind"])
model.fit(past, groups="month")
assert model.converged
assert stats.skew(past.wind) > 0.7 and abs(stats.skew(model.calibrated_scores(past)[:, 1])) < 0.2

# A day whose temperature swings widely for its season is clear, and the next is less often wet.
r, se = model.slopes(past[:1])
assert r[0, 0] < -3 * se[0, 0]

# The baseline is still the climate: each quarter's share of wet days.
climate = past.assign(predicted=model.predict(past, marginal=True)).groupby(past.date.dt.quarter)
assert (abs(climate.predicted.mean() - climate.rain_tomorrow.mean()) < 0.06).all()

# The scores improve on it in the next year.
with_scores, without = (stats.bernoulli(model.predict(future, marginal)) for marginal in (False, True))
assert np.mean(with_scores.logpmf(future.rain_tomorrow) - without.logpmf(future.rain_tomorrow)) > 0
