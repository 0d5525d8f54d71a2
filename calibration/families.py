"""Additive models of every other family, with other terms, and their derivatives and bands."""

from functools import partial

import numpy as np
import pandas as pd
import pyro.distributions as dist
from scipy import signal, special

from calibration.runner import YES_OR_NO, Design, inside
from torchcal.smoothing import GAM

TITLE = "Other families and terms"
CUTS = np.array([-1, 0.5, 2])
NEW_ROWS = 40


def counts_and_sizes(eta):
    return np.exp(1 + eta)


# Each family's mean, from η, and its draws, from that mean.
FAMILIES = {
    "negative_binomial": (counts_and_sizes, lambda rng, m: rng.negative_binomial(2, 2 / (2 + m))),
    "gamma": (counts_and_sizes, lambda rng, m: rng.gamma(2, m / 2)),
    "tweedie": (counts_and_sizes, lambda rng, m: rng.gamma(rng.poisson(np.sqrt(m)), np.sqrt(m))),
    "beta": (special.expit, lambda rng, m: rng.beta(10 * m, 10 * (1 - m))),
    "student_t": (np.copy, lambda rng, m: m + 0.4 * rng.standard_t(3, len(m))),
    "zero_inflated_poisson": (counts_and_sizes, lambda rng, m: rng.poisson(m / 0.7) * (rng.random(len(m)) < 0.7)),
    dist.Weibull: (counts_and_sizes, lambda rng, m: m * rng.weibull(2, len(m)) / special.gamma(1.5)),
    dist.Laplace: (np.copy, lambda rng, m: rng.laplace(m, 0.4)),
}


def covariates(rng, rows):
    frame = pd.DataFrame(rng.random((rows, 2)), columns=["x", "z"])
    return frame, (np.sin(2 * np.pi * frame.x) + 3 * (frame.z - 0.5) ** 2).to_numpy()


def of_family(rng, family, rows, groups=0):
    frame, eta = covariates(rng, rows)
    if groups:
        frame["g"] = np.arange(rows) % groups
        eta = eta + rng.normal(0, 0.5, groups)[frame.g]
    mean, draw = FAMILIES[family]
    truth = mean(eta)
    gam = GAM("y ~ s(x) + s(z)" + " + re(g)" * bool(groups), family).fit(frame.assign(y=draw(rng, truth)))
    new = draw(rng, np.tile(truth[:NEW_ROWS], 10)).reshape(10, -1)
    return {
        "mean": inside(truth, gam.interval(frame)),
        "new observation": inside(new, gam.interval(frame[:NEW_ROWS], observation=True)),
    }


def location_and_scale(rng, rows):
    frame, eta = covariates(rng, rows)
    sd = 0.4 * np.exp(np.sin(4 * frame.z))
    gam = GAM({"loc": "y ~ s(x) + s(z)", "scale": "~ s(z)"}, dist.Normal).fit(frame.assign(y=rng.normal(eta, sd)))
    return {
        "mean": inside(eta, gam.interval(frame)),
        "scale": inside(sd, gam.interval(frame, parameter="scale")),
        "new observation": inside(rng.normal(eta, sd), gam.interval(frame, observation=True)),
    }


def ordered(rng, rows):
    frame, eta = covariates(rng, rows)
    gam = GAM("y ~ s(x) + s(z)", "ordered").fit(frame.assign(y=np.digitize(1.5 * eta + rng.logistic(size=rows), CUTS)))
    truth = np.diff(special.expit(CUTS - 1.5 * eta[:NEW_ROWS, None]), prepend=0, append=1)
    return {"probabilities": inside(truth, gam.interval(frame[:NEW_ROWS]))}


def multinomial(rng, rows):
    frame, eta = covariates(rng, rows)
    logits = np.c_[0 * eta, eta, 2 * frame.z - 1]
    gam = GAM("y ~ s(x) + s(z)", "multinomial").fit(frame.assign(y=rng.gumbel(logits).argmax(1)))
    return {"probabilities": inside(special.softmax(logits[:NEW_ROWS], 1), gam.interval(frame[:NEW_ROWS]))}


def cox(rng, rows):
    frame, eta = covariates(rng, rows)
    death = np.exp(-eta / 2) * rng.weibull(2, rows)
    end = rng.uniform(0, 3, rows)
    gam = GAM("Surv(t, dead) ~ s(x) + s(z)", "cox").fit(frame.assign(t=np.minimum(death, end), dead=death < end))
    return {"hazard ratio": inside(np.exp(eta - eta.mean()), gam.interval(frame))}


def overdispersed(rng, rows):
    frame, eta = covariates(rng, rows)
    truth = np.exp(3 + eta)
    gam = GAM("y ~ s(x) + s(z)", "poisson").fit(frame.assign(y=rng.poisson(truth * rng.gamma(3, 1 / 3, rows))))
    return {"mean": inside(truth, gam.interval(frame))}


def series(rng, rows):
    frame, _ = covariates(rng, rows)
    frame = frame.assign(x=np.tile(np.linspace(0, 1, rows // 4), 4), series=np.arange(rows) // (rows // 4))
    truth = np.sin(2 * np.pi * frame.x) + frame.z**2
    errors = signal.lfilter([0.3], [1, -0.6], rng.normal(size=(4, rows)))[:, -rows // 4 :].ravel()
    gam = GAM("y ~ s(x) + s(z)").fit(frame.assign(y=truth + errors), ar1="series")
    return {"mean": inside(truth, gam.interval(frame))}


def of_term(rng, terms, rows):
    frame, _ = covariates(rng, rows)
    truth = np.tanh(8 * (frame.x - 0.4)) * (1 + np.sin(3 * frame.z) * ("z" in terms))
    gam = GAM(f"y ~ {terms}").fit(frame.assign(y=rng.normal(truth, 0.4)), progress=False)
    return {"mean": inside(truth, gam.interval(frame))}


def shape_of_a_curve(rng, rows):
    x = rng.random(rows)
    gam = GAM("y ~ s(x)").fit({"x": x, "y": rng.normal(np.sin(7 * x), 0.4)}, progress=False)
    grid = np.linspace(x.min(), x.max(), 40)
    slope, error = gam.derivative("s(x)", {"x": grid})
    draws = gam.sample({"x": grid}, 400, rng, observation=False)
    new = gam.sample({"x": grid}, 400, rng)
    return {
        "derivative": abs(slope - 7 * np.cos(7 * grid)) < 1.96 * error,
        "simultaneous band": inside(np.sin(7 * grid), gam.band({"x": grid})).all(),
        "band of the derivative": inside(7 * np.cos(7 * grid), gam.band({"x": grid}, term="s(x)", order=1)).all(),
        "draws of new data": inside(rng.normal(np.sin(7 * grid), 0.4), np.quantile(new, [0.025, 0.975], 0)),
        "draws of the mean": inside(np.sin(7 * grid), np.quantile(draws, [0.025, 0.975], 0)),
    }


def family_design(family, rows, studies, quick=0, groups=0):
    name = f"`{getattr(family, '__name__', family)}`, {rows} rows" + f" in {groups} groups" * bool(groups)
    has_atoms = family in ("negative_binomial", "tweedie", "zero_inflated_poisson")
    study = partial(of_family, family=family, rows=rows, groups=groups)
    return Design(name, study, studies, quick, ("new observation",) * has_atoms)


DESIGNS = [
    *(family_design(family, 200, 30, quick=6 * (family == "negative_binomial")) for family in FAMILIES),
    family_design("gamma", 40, 50),
    family_design("negative_binomial", 2000, 20),
    family_design("negative_binomial", 400, 15, groups=100),
    family_design("gamma", 300, 15, groups=100),
    Design("Location and scale, 200 rows", partial(location_and_scale, rows=200), 40),
    Design("`ordered`, 300 rows", partial(ordered, rows=300), 30),
    Design("`multinomial`, 300 rows", partial(multinomial, rows=300), 25),
    Design("`cox`, 300 rows", partial(cox, rows=300), 40),
    Design("`poisson` on overdispersed counts, 300 rows", partial(overdispersed, rows=300), 30),
    Design("AR(1) errors, 4 series of 75", partial(series, rows=300), 20),
    Design("Monotone, 150 rows", partial(of_term, terms="s(x, monotone='increasing', k=15)", rows=150), 50),
    Design("Adaptive, 300 rows", partial(of_term, terms="s(x, bs='ad', k=25)", rows=300), 30),
    Design("Isotropic, 300 rows", partial(of_term, terms="s(x, z, k=50)", rows=300), 20),
    Design("Gaussian process, 100 rows", partial(of_term, terms="gp(x)", rows=100), 100),
    Design("A curve's shape, 150 rows", partial(shape_of_a_curve, rows=150), YES_OR_NO),
]
