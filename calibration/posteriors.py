"""Posteriors, predictive draws and empirical Bayes. Each study draws its truth from the prior."""

from functools import partial

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats

import torchcal as tc
from calibration.runner import Design, inside
from torchcal import terms as T
from torchcal.seeds import seeded

TITLE = "Posteriors and predictive draws"
LIMITS = (2.5, 97.5)
PRIORS = {"height": stats.lognorm(0.5, scale=20), "rate": stats.lognorm(0.4), "floor": stats.lognorm(0.5, scale=2)}
LOG_NOISE = stats.norm(-0.5, 0.5)
NEW_SETS = 20


def decay_model():
    params = [tc.Parameter(name, prior) for name, prior in PRIORS.items()]
    return tc.Model(lambda x, height, rate, floor: height * (-rate * x).exp() + floor, params)


def decay(x, truth):
    return truth["height"] * np.exp(-truth["rate"] * x) + truth["floor"]


def judged(rng, problem, truth, new, method):
    """`new` has fresh data at the fitted points."""
    posterior = tc.sample(problem, method, rng, ess=400, progress=False)
    samples = posterior.samples[rng.choice(len(posterior.samples), 1000)]
    draws = tc.predictive.predictive_draws(problem, samples, seed=rng)
    covered = inside([truth[name] for name in problem.names], np.percentile(posterior.samples, LIMITS, 0))
    return {"parameters": covered, "new data": inside(new, tc.predictive.predictive_band(draws, LIMITS))}, samples


def unknown_noise(rng, points, method):
    truth = {name: prior.rvs(random_state=rng) for name, prior in (PRIORS | {"log_noise": LOG_NOISE}).items()}
    x = np.linspace(0, 4, points)
    reported = rng.uniform(0.1, 0.6, points)
    y, *new = rng.normal(decay(x, truth), np.hypot(reported, np.exp(truth["log_noise"])), (1 + NEW_SETS, points))
    comparison = tc.Comparison(tc.Dataset(x, y, reported), decay_model())
    problem = tc.Problem(tc.Constraint(comparison, [T.noise(tc.Parameter("log_noise", LOG_NOISE))]))
    found, samples = judged(rng, problem, truth, new, method)
    grid = np.linspace(0, 6, 20)
    curves = tc.predictive.grid_draws(problem, samples, grid, comparison, terms=[], seed=rng)
    return found | {"curve on a grid": inside(decay(grid, truth), tc.predictive.predictive_band(curves, LIMITS))}


def counts(rng, points):
    priors = PRIORS | {"theta": stats.lognorm(0.5, scale=8)}
    truth = {name: prior.rvs(random_state=rng) for name, prior in priors.items()}
    x = np.linspace(0, 4, points)
    theta = truth["theta"]
    y, *new = rng.negative_binomial(theta, theta / (theta + decay(x, truth)), (1 + NEW_SETS, points))
    likelihood = tc.NegativeBinomial(tc.Parameter("theta", priors["theta"]))
    problem = tc.Problem(tc.Constraint(tc.Comparison(tc.Dataset(x, y), decay_model()), likelihood=likelihood))
    return judged(rng, problem, truth, new, "tempered")[0]


def discrepancy(rng, points):
    """A line plus a Gaussian process of known size. The band is for their sum, between the points and beyond."""
    x = np.linspace(0, 4, points)
    grid = np.linspace(0, 6, 20)
    both = np.r_[x, grid]
    process = rng.multivariate_normal(0 * both, np.exp(-((both - both[:, None]) ** 2) / 2))
    truth = rng.normal(0, 5) * both + process
    kernel = gpytorch.kernels.RBFKernel().double().initialize(lengthscale=1.0).requires_grad_(False)
    term = T.kernel(kernel)
    line = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(0, 5))])
    problem = tc.Problem(
        tc.Constraint(tc.Comparison(tc.Dataset(x, rng.normal(truth[:points], 0.2), 0.2), line), [term])
    )
    samples = tc.sample(problem, "laplace", rng, ess=400, progress=False).samples
    band = tc.predictive.total_predictive_band(problem, term, line.bind(grid), grid, samples, LIMITS, seed=rng)
    return {"total band": inside(truth[points:], band)}


def schools(rng, groups):
    """A Pyro model, written in its centred form."""
    errors = rng.uniform(0.5, 2, groups)
    effects = rng.normal(rng.normal(0, 5), abs(rng.normal()), groups)

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", groups):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(mean, spread)), torch.tensor(errors)), obs=y)

    posterior = tc.sample(model, seed=rng, ess=400, args=(torch.tensor(rng.normal(effects, errors)),), progress=False)
    return {"effects": inside(effects, np.percentile(posterior["effect"], LIMITS, 0))}


def bayesian_smooth(rng, rows):
    x = rng.random(rows)
    frame = {"x": x, "y": rng.normal(np.sin(5 * x), 0.3)}
    gam = tc.smoothing.GAM("y ~ s(x, k=8)").fit(frame)
    posterior = tc.sample(gam.pyro_model, seed=rng, ess=200, args=(frame,), progress=False)
    new = np.linspace(0, 1, 200)
    with seeded(rng):
        draws = pyro.infer.Predictive(gam.pyro_model, posterior.sites(), parallel=True)({"x": new})["y"]
    limits = np.percentile(draws.reshape(-1, len(new)), LIMITS, 0)
    return {"new data": inside(rng.normal(np.sin(5 * new), 0.3, (NEW_SETS, len(new))), limits)}


def offsets(rng, sets, points):
    """Data sets share one unknown size of offset. The slope's interval is its posterior's at the chosen size."""
    x = np.linspace(1, 2, points)
    slope = rng.normal(0, 5)
    size = np.exp(rng.normal(-1.5, 0.5))
    line = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(0, 5))])
    log_size = tc.Parameter("log_size", stats.norm(-1.5, 0.5))
    data = [tc.Dataset(x, rng.normal(slope * x + rng.normal(0, size), 0.2), 0.2) for _ in range(sets)]
    problem = tc.Problem([tc.Constraint(tc.Comparison(each, line), [T.offset(log_size)]) for each in data])
    chosen = tc.empirical_bayes(problem, log_size, progress=False)
    precision = sets * x @ np.linalg.solve(problem.covariance(chosen.theta), x) + 1 / 25
    return {"slope": abs(chosen["m"] - slope) * np.sqrt(precision) < 1.96}


DESIGNS = [
    Design("Tempered, a decay with unknown noise on 6 points", partial(unknown_noise, points=6, method="tempered"), 20),
    Design("Tempered, on 200 points", partial(unknown_noise, points=200, method="tempered"), 12),
    Design("HMC, on 30 points", partial(unknown_noise, points=30, method="hmc"), 8),
    Design("Laplace, on 30 points", partial(unknown_noise, points=30, method="laplace"), 20, quick=4),
    Design("SVI, on 30 points", partial(unknown_noise, points=30, method="svi"), 8),
    Design("NUTS, on 30 points", partial(unknown_noise, points=30, method="nuts"), 4),
    Design("A discrepancy process on 12 points", partial(discrepancy, points=12), 30),
    Design("A Pyro hierarchy of 12 groups", partial(schools, groups=12), 8),
    Design("A GAM's `pyro_model` on 80 rows", partial(bayesian_smooth, rows=80), 5),
    Design("Tempered, negative binomial counts on 20 points", partial(counts, points=20), 12, discrete=("new data",)),
    Design("Empirical Bayes, the offsets of 6 data sets", partial(offsets, sets=6, points=5), 40),
]
