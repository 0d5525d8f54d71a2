"""Posteriors, modes and predictive draws. Each study draws its truth from the prior, and is judged as `exact` says."""

from functools import partial

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import special, stats

import torchcal as tc
from calibration import exact
from calibration.runner import Design, inside
from torchcal import terms as T
from torchcal.seeds import seeded

TITLE = "Posteriors and predictive draws"
LIMITS = (2.5, 97.5)
# The mean and the sd of each one's logarithm.
LOG_PRIORS = {"height": (np.log(20), 0.5), "rate": (0, 0.4), "floor": (np.log(2), 0.5), "extra": (-0.5, 0.5)}
LOG_MEANS, LOG_SDS = np.transpose(list(LOG_PRIORS.values()))
ESS = 400  # a tenth of the default, so that the intervals' own Monte Carlo error counts against them


def limits(draws):
    return tc.predictive.predictive_band(draws, LIMITS)


def lognormal(name):
    mean, sd = LOG_PRIORS[name]
    return tc.Parameter(name, stats.lognorm(sd, scale=np.exp(mean)))


def decay_model():
    params = [lognormal(name) for name in ("height", "rate", "floor")]
    return tc.Model(lambda x, height, rate, floor: height * (-rate * x).exp() + floor, params)


def decay(x, theta):
    height, rate, floor, _ = theta.T[..., None]
    return height * np.exp(-rate * x) + floor


def simulated(rng, law):
    """Data from `law(theta)` at a draw from the prior, and draws from their exact posterior."""
    truth = rng.normal(LOG_MEANS, LOG_SDS)
    y = law(np.exp(truth)).rvs(random_state=rng)

    def log_density(z):
        data = law(np.exp(z))
        log_likelihoods = data.logpmf(y) if hasattr(data, "logpmf") else data.logpdf(y)
        return log_likelihoods.sum(1) + stats.norm.logpdf(z, LOG_MEANS, LOG_SDS).sum(1)

    return y, np.exp(exact.by_importance(rng, log_density, truth))


def judged(rng, problem, posterior, law, truths):
    samples = posterior.samples[rng.choice(len(posterior.samples), 2000)]
    draws = tc.predictive.predictive_draws(problem, samples, seed=rng)
    return {
        "parameters": inside(truths, limits(np.stack([posterior[name] for name in LOG_PRIORS], 1))),
        "new data": inside(law(truths).rvs(random_state=rng), limits(draws)),
    }


def noisy_decay(rng, points):
    """Its "extra" is a noise beyond the reported errors."""
    x = np.linspace(0, 4, points)
    reported = rng.uniform(0.1, 0.6, points)

    def law(theta):
        return stats.norm(decay(x, theta), np.hypot(reported, theta[..., 3:]))

    y, truths = simulated(rng, law)
    comparison = tc.Comparison(tc.Dataset(x, y, reported), decay_model())
    return tc.Problem(tc.Constraint(comparison, [T.noise(lognormal("extra"), log=False)])), law, truths


def sampled(rng, points, method):
    problem, law, truths = noisy_decay(rng, points)
    if method == "together":
        posterior = tc.sample_together([problem] * 2, rng, ESS, progress=False)[1]
    else:
        posterior = tc.sample(problem, method, rng, ess=ESS, progress=False)
    grid = np.linspace(0, 6, 20)
    curves = tc.predictive.grid_draws(problem, posterior.samples, grid, terms=[], seed=rng)
    return judged(rng, problem, posterior, law, truths) | {
        "curve on a grid": inside(decay(grid, truths), limits(curves))
    }


def mode(rng, points):
    problem, _, truths = noisy_decay(rng, points)
    found = tc.find_map(problem)
    order = [problem.names.index(name) for name in LOG_PRIORS]
    return {"parameters": abs(truths - found.theta[order]) < 1.96 * np.sqrt(found.covariance.diagonal()[order])}


def counts(rng, points):
    """Its "extra" is the negative binomial's θ."""
    x = np.linspace(0, 4, points)

    def law(theta):
        return stats.nbinom(theta[..., 3:], theta[..., 3:] / (theta[..., 3:] + decay(x, theta)))

    y, truths = simulated(rng, law)
    comparison = tc.Comparison(tc.Dataset(x, y), decay_model())
    problem = tc.Problem(tc.Constraint(comparison, likelihood=tc.NegativeBinomial(lognormal("extra"))))
    return judged(rng, problem, tc.sample(problem, "tempered", rng, ess=ESS, progress=False), law, truths)


def line():
    return tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(0, 5))])


def discrepancy(rng, points):
    """A line plus a Gaussian process of known size. Every third point is held out, and the grid goes beyond them."""
    x = np.linspace(0, 4, points)
    is_held = np.arange(points) % 3 == 1
    grid = np.linspace(0, 6, 20)
    every = np.r_[x[~is_held], x[is_held], grid]
    noise = np.diag(0.2**2 * (np.arange(len(every)) < points))
    covariance = 25 * np.outer(every, every) + np.exp(-((every - every[:, None]) ** 2) / 2) + noise
    y = rng.multivariate_normal(0 * x, covariance[:points, :points])
    held_truths, curves = np.hsplit(exact.given(rng, covariance, y[: (~is_held).sum()]), [is_held.sum()])

    term = T.kernel(gpytorch.kernels.RBFKernel().double().initialize(lengthscale=1.0).requires_grad_(False))
    model = line()
    whole = tc.Constraint(tc.Comparison(tc.Dataset(every[:points], y, 0.2), model), [term])
    fitted = whole.masked_where(lambda at: ~np.isin(at, x[is_held]))
    problem = tc.Problem(fitted)
    samples = tc.sample(problem, "laplace", rng, ess=2000, progress=False).samples
    band = tc.predictive.total_predictive_band(problem, term, model.bind(grid), grid, samples, LIMITS, seed=rng)
    draws = tc.predictive.predictive_draws(tc.Problem(fitted.complement()), samples, seed=rng)
    return {"total band": inside(curves, band), "held-out data": inside(held_truths, limits(draws))}


def experiments(rng, sets, points):
    """Each has an offset of its own, and is predicted from the others."""
    x = np.linspace(1, 2, points)
    covariance = 25 * np.outer(*[np.tile(x, sets)] * 2) + np.kron(np.eye(sets), 0.3**2 + 0.2**2 * np.eye(points))
    y = rng.multivariate_normal(np.zeros(sets * points), covariance).reshape(sets, points)
    model = line()
    constraints = [tc.Constraint(tc.Comparison(tc.Dataset(x, own, 0.2), model), [T.offset(magnitude=0.3)]) for own in y]
    left_out = tc.workflows.leave_one_experiment_out(tc.Problem(constraints), rng, ess=ESS)
    truths = [exact.given(rng, covariance, np.delete(y, i, 0).ravel()) for i in range(sets)]
    return {"left-out data": [inside(truth, limits(one.draws)) for truth, one in zip(truths, left_out, strict=True)]}


def cut(rng, points):
    """The slope is learned from the trusted data alone, and an offset from the others."""
    x = np.linspace(1, 2, points)
    X = np.c_[np.tile(x, 2), np.repeat([0, 1], points)]
    loadings = np.r_[X, np.eye(2)] * [5, 1]
    covariance = loadings @ loadings.T + np.diag(np.r_[np.full(2 * points, 0.2**2), 0, 0])
    y = rng.normal(X @ rng.normal(0, [5, 1]), 0.2)
    model = line()
    shifted = tc.Model(lambda x, m, b: m * x + b, [*model.params, tc.Parameter("b", stats.norm(0, 1))])
    trusted, primary = (
        tc.Problem(tc.Constraint(tc.Comparison(tc.Dataset(x, own, 0.2), each)))
        for own, each in zip(y.reshape(2, -1), (model, shifted), strict=True)
    )
    found = tc.workflows.cut_posterior(trusted, primary, seed=rng)
    return {"parameters": inside(exact.given(rng, covariance, y), limits(np.c_[found["m"], found["b"]]))}


def uncertain_x(rng, points):
    """A parabola through the origin, at settings that the true x miss."""
    x = np.linspace(1, 3, points)
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)

    def curve(x, a, b):
        return a * x + b * x**2

    def log_density(theta):
        means = curve(x[:, None] + 0.1 * nodes, *theta.T[..., None, None])
        return np.log(np.exp(-((y[:, None] - means) ** 2) / (2 * 0.5**2)) @ weights).sum(1) - (theta**2).sum(1) / 2

    truth = rng.normal(size=2)
    y = rng.normal(curve(rng.normal(x, 0.1), *truth), 0.5)
    model = tc.Model(curve, [tc.Parameter(name, stats.norm()) for name in "ab"])
    problem = tc.Problem(tc.uncertain_x(tc.Dataset(x, y, 0.5), model, 0.1, population="set"))
    samples = tc.sample(problem, seed=rng, ess=ESS, progress=False).samples
    return {"parameters": inside(exact.by_importance(rng, log_density, truth), limits(samples))}


def schools(rng, groups):
    """A Pyro model, written in its centred form. Given the spread, all else is normal."""
    errors = rng.uniform(0.5, 2, groups)
    y = rng.normal(rng.normal(rng.normal(0, 5), abs(rng.normal()), groups), errors)

    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", groups):
            pyro.sample("y", dist.Normal(pyro.sample("effect", dist.Normal(mean, spread)), torch.tensor(errors)), obs=y)

    spreads = np.linspace(0, 6, 3001)[1:]
    precisions = 1 / (errors**2 + spreads[:, None] ** 2)
    of_mean = precisions.sum(1) + 1 / 25
    centres = precisions @ y / of_mean
    log_weights = (
        np.log(precisions).sum(1) - np.log(of_mean) - precisions @ y**2 + of_mean * centres**2 - spreads**2
    ) / 2
    drawn = rng.choice(len(spreads), exact.DRAWS, p=special.softmax(log_weights))
    mean = rng.normal(centres[drawn], of_mean[drawn] ** -0.5)[:, None]
    trust = 1 - errors**2 * precisions[drawn]
    effects = rng.normal(mean + trust * (y - mean), errors * np.sqrt(trust))

    posterior = tc.sample(model, seed=rng, ess=ESS, args=(torch.tensor(y),), progress=False)
    return {
        "effects": inside(effects, limits(posterior["effect"])),
        "their spread": inside(spreads[drawn], np.percentile(posterior["spread"], LIMITS)),
    }


def bayesian_smooth(rng, rows):
    """Its prior is scaled by the fit, so the truth is a fixed curve."""
    x = rng.random(rows)
    frame = {"x": x, "y": rng.normal(np.sin(5 * x), 0.3)}
    gam = tc.smoothing.GAM("y ~ s(x, k=8)").fit(frame)
    posterior = tc.sample(gam.pyro_model, seed=rng, ess=200, args=(frame,), progress=False)
    new = np.linspace(0, 1, 200)
    with seeded(rng):
        draws = pyro.infer.Predictive(gam.pyro_model, posterior.sites(), parallel=True)({"x": new})["y"]
    lower, upper = stats.norm.cdf(np.percentile(draws.reshape(-1, len(new)), LIMITS, 0), np.sin(5 * new), 0.3)
    return {"new data": upper - lower}


DESIGNS = [
    Design("Tempered, a decay with unknown noise on 6 points", partial(sampled, points=6, method="tempered"), 12),
    Design("Tempered, on 200 points", partial(sampled, points=200, method="tempered"), 8),
    Design("HMC, on 30 points", partial(sampled, points=30, method="hmc"), 8),
    Design("NUTS, on 30 points", partial(sampled, points=30, method="nuts"), 6),
    Design("Laplace, on 6 points", partial(sampled, points=6, method="laplace"), 20),
    Design("Laplace, on 30 points", partial(sampled, points=30, method="laplace"), 16, quick=5),
    Design("SVI, on 30 points", partial(sampled, points=30, method="svi"), 10),
    Design("`sample_together`, on 30 points", partial(sampled, points=30, method="together"), 8),
    Design("`find_map`, on 200 points", partial(mode, points=200), 8),
    Design("Tempered, negative binomial counts on 20 points", partial(counts, points=20), 8, discrete=("new data",)),
    Design("A discrepancy process on 12 points", partial(discrepancy, points=12), 8),
    Design("Leaving out one of 4 experiments", partial(experiments, sets=4, points=5), 8),
    Design("A cut posterior", partial(cut, points=5), 6),
    Design("Linearised errors in x, on 12 points", partial(uncertain_x, points=12), 8),
    Design("A Pyro hierarchy of 12 groups", partial(schools, groups=12), 8),
    Design("A GAM's `pyro_model` on 80 rows", partial(bayesian_smooth, rows=80), 10),
]
