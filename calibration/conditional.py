"""Transformation models' bands for new responses, and marginal-slope models' risks and slopes."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import ndtr

from calibration.runner import YES_OR_NO, Design, inside
from torchcal.conditional import ConditionalCovariance, MarginalSlope, TransformationModel

TITLE = "Transformation models and marginal slopes"
LEVELS = [0.025, 0.975]
LAWS = {
    "normal": lambda x: stats.norm(np.sin(5 * x) - 3, 0.3),
    "skewed": lambda x: stats.gamma(0.8, scale=np.exp(2 * x)),
    "scale": lambda x: stats.norm(3 * np.sin(5 * x) - 9, np.exp(2 * x - 1)),
    "heavy": lambda x: stats.t(3, 10 * np.sin(3 * x) - 20),
    "share": lambda x: stats.beta(0.7 + 3 * x, 1),
    "counts": lambda x: stats.nbinom(2, 2 / (2 + np.exp(3 * x))),
}


def band(rng, rows, law="normal", weights=False):
    x = rng.random(rows)
    frame = pd.DataFrame({"x": x, "y": LAWS[law](x).rvs(random_state=rng), "n": 1})
    if weights:  # a table of counts
        frame = frame.assign(x=(10 * x).round() / 10)
        frame = frame.assign(y=LAWS[law](frame.x).rvs(random_state=rng)).groupby(["x", "y"], as_index=False).sum()
    new = np.linspace(x.min(), x.max(), 40)
    lower, upper = TransformationModel("y ~ s(x)").fit(frame, "n").quantile({"x": new}, LEVELS)
    truth = LAWS[law](new)
    return {"new response": truth.cdf(upper) - truth.cdf(lower - (law == "counts"))}


def true_centiles(rng, rows, law):
    x = rng.random(rows)
    model = TransformationModel("y ~ s(x)").fit({"x": x, "y": LAWS[law](x).rvs(random_state=rng)})
    new = np.linspace(x.min(), x.max(), 40)
    p = np.array([0.025, 0.5, 0.975])
    return {"true centile": inside(LAWS[law](new).ppf(p[:, None]), model.quantile_interval({"x": new}, p))}


def censored(rng, rows):
    def hazard(t, x):
        return np.expm1(t) * np.exp(x) / 10

    x, stop = rng.normal(size=rows), rng.uniform(0, 8, rows)
    death = np.log1p(rng.exponential(size=rows) * 10 * np.exp(-x))
    model = TransformationModel("Surv(t, dead) ~ x").fit({"x": x, "t": np.minimum(death, stop), "dead": death < stop})
    lower, upper = model.quantile({"x": x}, LEVELS)
    return {"new response": np.exp(-hazard(lower, x)) - np.exp(-hazard(upper, x))}


def grouped(rng, groups, rows):
    g, x, effects = np.repeat(np.arange(groups), rows), rng.random(groups * rows), rng.normal(size=groups)
    curve = 2 * np.sqrt(x + 0.1) - 9
    model = TransformationModel("y ~ s(x) + re(g)").fit({"x": x, "g": g, "y": rng.normal(curve + effects[g], 0.4)})
    seen = stats.norm(curve + effects[g], 0.4).cdf(model.quantile({"x": x, "g": g}, LEVELS))
    new = stats.norm(curve, np.hypot(1, 0.4)).cdf(model.quantile({"x": x}, LEVELS))
    return {"new response": seen[1] - seen[0], "new group": new[1] - new[0]}


def held_out(rng, rows):
    x = rng.random(rows)
    frame = {"x": x, "y": LAWS["skewed"](x).rvs(random_state=rng)}
    model = TransformationModel("y ~ s(x)", acts_on="score").fit(frame)
    return {
        "cross-fitted score": abs(model.cross_fit(frame, seed=rng).score) < 1.96,
        "left-out score": abs(model.leave_one_out(frame).score) < 1.96,
    }


def ratings(rng, rows):
    x = rng.random(rows)
    model = TransformationModel("y ~ x").fit({"x": x, "y": rng.normal(2 + 3 * x).round().clip(1, 5)})
    lower, upper = model.quantile({"x": x}, LEVELS)
    new = rng.normal(2 + 3 * x).round().clip(1, 5)
    return {"new response": inside(new, (lower, upper))}


def skewed_covariate(rng, rows):
    """The sd is √a. The interval is judged in the lowest and the highest tenth of a."""
    law = stats.lognorm(1.3)
    a = law.rvs(rows, random_state=rng)
    model = ConditionalCovariance().fit(rng.normal(a / 2, np.sqrt(a)), a)
    found = {}
    for name, start in (("new scores, at a low a", 0), ("new scores, at a high a", 0.9)):
        new = law.ppf(start + (np.arange(20) + 0.5) / 200)
        limits = model.mean(new)[:, 0] + np.outer([-1.96, 1.96], model.factor(new))
        found[name] = np.diff(stats.norm.cdf(limits, new / 2, np.sqrt(new)), axis=0)
    return found


def ellipse(rng, rows):
    """The region that the fitted normal gives 95%."""
    a, e = rng.uniform(-1, 1, rows + 1000), rng.normal(size=(rows + 1000, 2))
    z = np.c_[np.exp(a / 2) * e[:, 0], 0.9 * a * e[:, 0] + np.sqrt(1 - 0.81 * a**2) * e[:, 1]]
    model = ConditionalCovariance().fit(z[:rows], a[:rows])
    white = np.linalg.solve(model.factor(a[rows:]), (z[rows:] - model.mean(a[rows:]))[..., None])
    return {"new scores": np.square(white).sum((1, 2)) < stats.chi2.ppf(0.95, 2)}


def risks(rng, rows, score="normal", survival=False, weights=False, groups=0, is_straight=False, late=False):
    """η = c q + r z, with the marginal index q of a normal z."""
    a, g = rng.uniform(-1, 1, rows), rng.integers(max(groups, 1), size=rows)
    effects = rng.normal(0, 0.5, groups) if groups else np.zeros(1)
    q, r, c = (a if is_straight else np.sin(2 * a)) / 2 - 0.5 + effects[g], 0.75, 1.25
    z = rng.normal(size=rows)
    marginal = ndtr(q)
    if score == "binary":
        frequency = 0.11 + 0.03 * a
        z = 3.0 * (rng.random(rows) < frequency)
        marginal = (1 - frequency) * ndtr(c * q) + frequency * ndtr(c * q + 3 * r)
    t = np.exp((rng.normal(size=rows) - r * z) / c - q)
    frame = pd.DataFrame({"a": a, "g": g, "z": np.exp(z / 2 + a) if score == "skewed" else z, "y": t < 1})
    frame = frame.assign(t=t.clip(max=3), dead=t < 3, w=rng.lognormal(0, 0.6, rows) if weights else 1.0)
    frame["entry"] = rng.uniform(0, 0.8, rows) if late else 0.0
    formula = f"{'Surv(entry, t, dead)' if survival else 'y'} ~ s(a){' + re(g)' * bool(groups)}"
    model = MarginalSlope(formula, "z", given="a", chart=score == "skewed").fit(frame[t > frame.entry], "w")
    found = {}
    for name, risk in (("marginal risk", marginal), ("risk", ndtr(c * q + r * z))):
        limits = model.interval(frame, marginal=name != "risk", times=1.0 if survival else None)
        found[name] = inside(1 - risk if survival else risk, limits)
    if groups:
        new = ndtr(q - effects[g] + rng.normal(0, 0.5, rows))
        found["new group"] = inside(new, model.interval({"a": a}, marginal=True))
    if score != "binary":
        slope = model.slopes(frame[:1])
        found["slope"] = abs(slope.value - r) < 1.96 * slope.se
    return found


DESIGNS = [
    Design("centiles, 30 rows", partial(band, rows=30), 40, quick=6),
    Design("centiles, 3,000 rows", partial(band, rows=3000), 4),
    Design("centiles, skewed and positive, 40 rows", partial(band, rows=40, law="skewed"), 20),
    Design("centiles, skewed and positive, 300 rows", partial(band, rows=300, law="skewed"), 8),
    Design("centiles, a scale effect, 100 rows", partial(band, rows=100, law="scale"), 12),
    Design("centiles, heavy tails that slide", partial(band, rows=300, law="heavy"), 8),
    Design("centiles of a proportion", partial(band, rows=200, law="share"), 8),
    Design(
        "centiles of counts, as a weighted table",
        partial(band, rows=500, law="counts", weights=True),
        6,
        0,
        ("new response",),
    ),
    Design("centiles of censored times", partial(censored, rows=300), 10),
    Design("centiles, 10 groups of 5", partial(grouped, groups=10, rows=5), 20),
    Design("centiles, 80 groups of 3", partial(grouped, groups=80, rows=3), 8),
    Design("centiles of ratings from 1 to 5", partial(ratings, rows=300), 8, discrete=("new response",)),
    Design("limits of centiles, 60 rows", partial(true_centiles, rows=60, law="normal"), 30),
    Design("limits of centiles, skewed and positive", partial(true_centiles, rows=200, law="skewed"), 30),
    Design("limits of centiles, a scale effect", partial(true_centiles, rows=300, law="scale"), 30),
    Design("limits of centiles, heavy tails that slide", partial(true_centiles, rows=300, law="heavy"), 30),
    Design("scores of held-out rows, 100 rows", partial(held_out, rows=100), 10),
    Design("covariance, 60 rows", partial(ellipse, rows=60), 60),
    Design("covariance, 300 rows", partial(ellipse, rows=300), 40, quick=10),
    Design("covariance, a skewed covariate", partial(skewed_covariate, rows=1000), 30),
    Design("slopes, 300 rows", partial(risks, rows=300), YES_OR_NO),
    Design("slopes, a straight index", partial(risks, rows=1000, is_straight=True), YES_OR_NO),
    Design("slopes, 5,000 rows", partial(risks, rows=5000), YES_OR_NO),
    Design("slopes, a skewed score", partial(risks, rows=1000, score="skewed"), YES_OR_NO),
    Design("slopes, a binary score whose frequency moves", partial(risks, rows=2000, score="binary"), 80, quick=6),
    Design("slopes, weighted survival", partial(risks, rows=500, survival=True, weights=True), YES_OR_NO),
    Design("slopes, late entry", partial(risks, rows=600, survival=True, late=True), YES_OR_NO),
    Design("slopes, 20 groups", partial(risks, rows=1000, groups=20), YES_OR_NO),
]
