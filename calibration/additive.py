"""Gaussian, Poisson and binomial additive models, and `reml` on a user's own matrix."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import special, stats

from calibration.runner import Design, inside
from torchcal.smoothing import GAM, Penalty, reml

TITLE = "Additive models"


def curve(rng, rows, noise=0.3, skew=False, ties=False, weights=False, skewed_errors=False):
    x = rng.lognormal(-1.2, 0.7, rows) if skew else rng.random(rows)
    x = np.round(8 * x) / 8 if ties else x
    w = rng.lognormal(0, 1, rows) if weights else np.ones(rows)
    lines = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["a", "b", "c"])
    truth = np.sin(5 * np.tanh(x)) + 0.5 * lines.sum(axis=1)

    def errors():
        return noise * ((rng.gamma(4, size=rows) - 4) / 2 if skewed_errors else rng.normal(size=rows))

    frame = lines.assign(x=x, y=truth + errors() / np.sqrt(w))
    gam = GAM("y ~ s(x) + a + b + c").fit(frame, w if weights else None, progress=False)
    slope, error = np.transpose([gam.coefficients()[name] for name in lines])
    return {
        "mean": inside(truth, gam.interval(frame)),
        "new observation": inside(truth + errors(), gam.interval(frame, observation=True)),
        "coefficient": abs(slope - 0.5) < stats.t.ppf(0.975, gam.result.freedom) * error,
    }


def several(rng, rows, family="gaussian", formula="y ~ s(x) + s(z) + s(noise)"):
    frame = pd.DataFrame(rng.random((rows, 3)), columns=["x", "z", "noise"])
    wave = np.sin(2 * np.pi * frame.x)
    eta = wave + 4 * (frame.z - 0.5) ** 2 + ("s(noise)" not in formula) * frame.z * np.cos(3 * frame.x)
    truth = {"gaussian": eta, "poisson": np.exp(eta), "binomial": special.expit(eta)}[family]
    draw = {"gaussian": partial(rng.normal, scale=0.6), "poisson": rng.poisson, "binomial": partial(rng.binomial, 1)}
    gam = GAM(formula, family).fit(frame.assign(y=draw[family](truth)), progress=False)
    found = {"mean": inside(truth, gam.interval(frame))}
    if "s(noise)" in formula:
        effect, error = gam.effect("s(x)", frame)
        found["effect"] = abs(effect - (wave - wave.mean())) < 1.96 * error
    return found


def gentle(rng, rows):
    """So gentle that a fit often finds a line."""
    x = rng.uniform(-1, 1, rows)
    truth = special.ndtr(np.sin(2 * x) / 2 - 0.5)
    gam = GAM("y ~ s(x)", "binomial", "probit").fit({"x": x, "y": rng.random(rows) < truth}, progress=False)
    return {"mean": inside(truth, gam.interval({"x": x}))}


def group_curves(rng, groups, rows, spread, noise):
    g = np.repeat(np.arange(2 * groups), rows)  # the second half are never seen
    x = rng.random(len(g))
    amplitude = 0.6 * rng.lognormal(0, spread, 2 * groups)
    phase = rng.uniform(0, 2 * np.pi, 2 * groups)
    truth = rng.normal(0, 0.3, 2 * groups)[g] + amplitude[g] * np.sin(2 * np.pi * x + phase[g])
    frame = pd.DataFrame({"x": x, "g": g.astype(str), "y": rng.normal(truth, noise)})
    gam = GAM("y ~ s(x, by=g) + re(g)").fit(frame[g < groups], progress=False)
    covered = inside(truth, gam.interval(frame))
    return {"mean": covered[g < groups], "mean of a new group": covered[g >= groups]}


def random_intercepts(rng, groups, rows):
    g = np.repeat(np.arange(groups + 50), rows)
    x = rng.random(len(g))
    truth = np.sin(4 * x) + rng.normal(size=groups + 50)[g]
    frame = pd.DataFrame({"x": x, "g": g, "y": rng.normal(truth, 0.5)})
    gam = GAM("y ~ s(x) + re(g)").fit(frame[g < groups], progress=False)
    covered = inside(truth, gam.interval(frame))
    return {
        "mean": covered[g < groups],
        "mean of a new group": covered[g >= groups],
        "observation in a new group": inside(frame.y, gam.interval(frame, observation=True))[g >= groups],
    }


def ridge(rng, rows, columns):
    X = np.c_[np.ones(rows), rng.normal(size=(rows, columns))]
    truth = X @ rng.normal(0, 0.3, columns + 1)
    fit = reml(X, rng.normal(truth), [Penalty(np.eye(columns), 1)], progress=False)
    error = np.sqrt(fit.variance(X, unconditional=True))
    return {"X β": abs(fit.fitted - truth) < stats.t.ppf(0.975, fit.freedom) * error}


DESIGNS = [
    Design("One curve, 30 rows", partial(curve, rows=30), 200, quick=25),
    Design("One curve, 2,000 rows", partial(curve, rows=2000), 80),
    Design("One faint curve, 100 rows", partial(curve, rows=100, noise=1.5), 150),
    Design("Skewed x, 200 rows", partial(curve, rows=200, skew=True), 80),
    Design("Skewed errors, 100 rows", partial(curve, rows=100, skewed_errors=True), 80),
    Design("Nine tied values of x, 200 rows", partial(curve, rows=200, ties=True), 80),
    Design("Weights, 100 rows", partial(curve, rows=100, weights=True), 80),
    Design("Three smooths, 100 rows", partial(several, rows=100), 80),
    Design("Tensor product, 300 rows", partial(several, rows=300, formula="y ~ te(x, z)"), 50),
    Design("Poisson, 200 rows", partial(several, rows=200, family="poisson"), 60),
    Design("Binary, 400 rows", partial(several, rows=400, family="binomial"), 60),
    Design("Binary, a gentle curve, 1,000 rows", partial(gentle, rows=1000), 250),
    Design("100 equally curved groups of 25", partial(group_curves, groups=100, rows=25, spread=0, noise=1), 12),
    Design("60 unequally curved groups of 25", partial(group_curves, groups=60, rows=25, spread=0.8, noise=0.5), 12, 4),
    Design("8 groups of 40", partial(group_curves, groups=8, rows=40, spread=0.5, noise=0.5), 40),
    Design("Random intercepts, 100 groups of 3", partial(random_intercepts, groups=100, rows=3), 40, quick=8),
    Design("Random intercepts, 6 groups of 10", partial(random_intercepts, groups=6, rows=10), 120),
    Design("`reml`, a ridge on 20 columns and 50 rows", partial(ridge, rows=50, columns=20), 150),
]
