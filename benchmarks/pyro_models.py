"""Fifteen kinds of Pyro model under the default sampler, each against a long run of NumPyro's NUTS.

    python benchmarks/pyro_models.py [MODEL ...] [--ess 4000] [--draws 20000]

Each model is one text for both libraries, on simulated data. Right means that every element's 10%, 50% and 90% points
hold those shares of NumPyro's draws, to 4.5 standard errors of the two runs. NumPyro gets its hierarchies non-centred.
"""

import argparse
import os
import time
import warnings
from types import SimpleNamespace

import numpy as np
import pyro
import torch
from scipy import interpolate, special

import torchcal as tc
from torchcal.inference.convergence import diagnostic

MODELS = {}


def kind(*hierarchical):
    """Registers a function of a library and a generator, which makes the data and gives the model."""

    def register(build):
        MODELS[build.__name__] = (build, hierarchical)

    return register


def vector(L, name, prior, size):
    with L.plate(f"{name}_plate", size):
        return L.sample(name, prior)


def observe(L, likelihood, y):
    with L.plate("points", len(y)):
        L.sample("y", likelihood, obs=L.array(y))


@kind("effect")
def eight_schools(L, rng):
    def model():
        mu, tau = L.sample("mu", L.dist.Normal(0.0, 5.0)), L.sample("tau", L.dist.HalfCauchy(5.0))
        effect = vector(L, "effect", L.dist.Normal(mu, tau), 8)
        observe(L, L.dist.Normal(effect, L.array([15.0, 10, 16, 11, 9, 11, 10, 18])), [28.0, 8, -3, 7, -1, 1, 18, 12])

    return model


@kind("difficulty", "sharpness")
def item_response(L, rng):
    person, item = np.indices((40, 12)).reshape(2, -1)
    y = 1.0 * (rng.random(480) < special.expit(rng.normal(size=40)[person] - rng.normal(size=12)[item]))

    def model():
        ability = vector(L, "ability", L.dist.Normal(0.0, 1.0), 40)
        difficulty = vector(L, "difficulty", L.dist.Normal(0.0, L.sample("spread", L.dist.HalfNormal(2.0))), 12)
        sharpness = vector(L, "sharpness", L.dist.Normal(0.0, L.sample("variety", L.dist.HalfNormal(0.5))), 12)
        observe(L, L.dist.Bernoulli(logits=L.math.exp(sharpness)[item] * (ability[person] - difficulty[item])), y)

    return model


@kind()
def mixture(L, rng):
    y = rng.normal(np.where(rng.random(80) < 0.3, -2.0, 1.5), 0.8)

    def model():
        shares = L.sample("shares", L.dist.Dirichlet(L.array([2.0, 2.0])))
        free = L.dist.Normal(L.array([-1.0, 1.0]), 1.0).to_event(1)
        locs = L.sample("locs", L.dist.TransformedDistribution(free, L.dist.transforms.OrderedTransform()))
        scale = L.sample("scale", L.dist.LogNormal(0.0, 0.5))
        if L.sums_by_hand:
            return observe(L, L.dist.MixtureSameFamily(L.dist.Categorical(shares), L.dist.Normal(locs, scale)), y)
        with L.plate("points", len(y)):
            L.sample("y", L.dist.Normal(locs[L.sample("group", L.dist.Categorical(shares))], scale), obs=L.array(y))

    return model


@kind()
def lkj_slopes(L, rng):
    group, x = np.repeat(np.arange(15), 8), rng.normal(size=120)
    y = rng.normal(1, 0.7, 15)[group] + rng.normal(0.5, 0.3, 15)[group] * x + 0.5 * rng.normal(size=120)

    def model():
        means = vector(L, "means", L.dist.Normal(0.0, 2.0), 2)
        scales = vector(L, "scales", L.dist.HalfNormal(1.0), 2)
        root = scales[:, None] * L.sample("correlation", L.dist.LKJCholesky(2, 2.0))
        if L.sums_by_hand:
            white = vector(L, "white", L.dist.Normal(0.0, 1.0).expand([2]).to_event(1), 15)
            lines = L.deterministic("lines", means + white @ root.T)
        else:
            lines = vector(L, "lines", L.dist.MultivariateNormal(means, scale_tril=root), 15)
        noise = L.sample("noise", L.dist.HalfNormal(1.0))
        observe(L, L.dist.Normal(lines[group, 0] + lines[group, 1] * L.array(x), noise), y)

    return model


@kind("beta")
def horseshoe(L, rng):
    x = rng.normal(size=(60, 15))
    y = 2 * x[:, 0] - x[:, 1] + rng.normal(size=60)

    def model():
        local = vector(L, "local", L.dist.HalfCauchy(1.0), 15)
        beta = vector(L, "beta", L.dist.Normal(0.0, local * L.sample("overall", L.dist.HalfCauchy(0.1))), 15)
        observe(L, L.dist.Normal(L.array(x) @ beta, L.sample("noise", L.dist.HalfNormal(2.0))), y)

    return model


@kind("steps")
def local_level(L, rng):
    y = 0.3 * rng.normal(size=60).cumsum() + 0.5 * rng.normal(size=60)

    def model():
        steps = vector(L, "steps", L.dist.Normal(0.0, L.sample("drift", L.dist.HalfNormal(1.0))), 60)
        observe(L, L.dist.Normal(steps.cumsum(0), L.sample("noise", L.dist.HalfNormal(1.0))), y)

    return model


@kind("steps")
def stochastic_volatility(L, rng):
    y = np.exp(0.15 * rng.normal(size=100).cumsum()) * rng.standard_t(8, 100)

    def model():
        steps = vector(L, "steps", L.dist.Normal(0.0, L.sample("drift", L.dist.Exponential(10.0))), 100)
        observe(L, L.dist.StudentT(L.sample("nu", L.dist.Gamma(2.0, 0.1)), 0.0, L.math.exp(steps.cumsum(0))), y)

    return model


@kind("bends")
def penalised_spline(L, rng):
    x = np.sort(rng.random(100))
    basis = interpolate.BSpline.design_matrix(x, np.linspace(-0.15, 1.15, 27), 3).toarray()
    y = np.sin(7 * x) + 0.3 * rng.normal(size=100)

    def model():
        bends = vector(L, "bends", L.dist.Normal(0.0, L.sample("roughness", L.dist.HalfNormal(1.0))), 23)
        curve = L.sample("level", L.dist.Normal(0.0, 2.0)) + L.array(basis) @ bends.cumsum(0)
        observe(L, L.dist.Normal(curve, L.sample("noise", L.dist.HalfNormal(1.0))), y)

    return model


@kind()
def gaussian_process(L, rng):
    x = np.linspace(0, 5, 20)
    y = np.sin(x) + 0.2 * rng.normal(size=20)

    def model():
        size, length, noise = (L.sample(name, L.dist.LogNormal(-0.5, 1.0)) for name in ("size", "length", "noise"))
        cov = size**2 * L.math.exp(-L.array(np.subtract.outer(x, x) ** 2) / (2 * length**2))
        normal = L.dist.MultivariateNormal(L.array(0 * x), cov + noise**2 * L.array(np.eye(20)))
        L.sample("y", normal, obs=L.array(y))

    return model


@kind()
def logistic_with_vague_priors(L, rng):
    x = rng.normal(size=(300, 55)) @ (np.eye(55) + 0.2)
    y = 1.0 * (rng.random(300) < special.expit(0.3 * x[:, 0] - 0.3 * x[:, 1]))

    def model():
        observe(L, L.dist.Bernoulli(logits=L.array(x) @ vector(L, "beta", L.dist.Normal(0.0, 100.0), 55)), y)

    return model


@kind()
def ordinal(L, rng):
    x = rng.normal(size=150)
    y = np.digitize(x + rng.logistic(size=150), [-1, 0, 1.5])

    def model():
        free = L.dist.Normal(L.array([-1.0, 0.0, 0.0]), 1.0).to_event(1)
        cuts = L.sample("cuts", L.dist.TransformedDistribution(free, L.dist.transforms.OrderedTransform()))
        observe(L, L.dist.OrderedLogistic(L.sample("slope", L.dist.Normal(0.0, 2.0)) * L.array(x), cuts), y)

    return model


@kind()
def beta_binomial(L, rng):
    trials = rng.integers(10, 60, 30)
    y = 1.0 * rng.binomial(trials, rng.beta(3, 12, 30))

    def model():
        mean, weight = L.sample("mean", L.dist.Beta(1.0, 1.0)), L.sample("weight", L.dist.Gamma(2.0, 0.1))
        rates = vector(L, "rates", L.dist.Beta(mean * weight, (1 - mean) * weight), 30)
        observe(L, L.dist.Binomial(L.array(trials), rates), y)

    return model


@kind("site", "year")
def crossed_counts(L, rng):
    site, year = np.indices((20, 8)).reshape(2, -1)
    y = 1.0 * rng.poisson(np.exp(2 + 0.6 * rng.normal(size=20)[site] + 0.1 * rng.normal(size=8)[year]))

    def model():
        sites = vector(L, "site", L.dist.Normal(0.0, L.sample("among_sites", L.dist.HalfNormal(1.0))), 20)
        years = vector(L, "year", L.dist.Normal(0.0, L.sample("among_years", L.dist.HalfNormal(1.0))), 8)
        observe(L, L.dist.Poisson(L.math.exp(L.sample("base", L.dist.Normal(0.0, 5.0)) + sites[site] + years[year])), y)

    return model


@kind()
def censored_survival(L, rng):
    x = rng.normal(size=100)
    times = np.exp(0.5 * x) * rng.weibull(1.5, 100)

    def model():
        shape, (base, slope) = L.sample("shape", L.dist.Gamma(2.0, 1.0)), vector(L, "beta", L.dist.Normal(0.0, 2.0), 2)
        scale = L.math.exp(base + slope * L.array(x))
        with L.plate("points", 100):
            L.sample("y", L.dist.Weibull(scale, shape).mask(L.array(times < 1.5)), obs=L.array(times))
        L.factor("survivors", -(L.array(1.0 * (times >= 1.5)) * (1.5 / scale) ** shape).sum())

    return model


@kind()
def garch(L, rng):
    y = rng.normal(size=30) * np.repeat([0.5, 2.0, 0.7], 10)

    def model():
        floor, shock = L.sample("floor", L.dist.HalfNormal(1.0)), L.sample("shock", L.dist.Uniform(0.0, 1.0))
        memory = L.sample("memory", L.dist.Uniform(0.0, 1 - shock))
        variances = [1 + 0 * floor]
        for previous in y[:-1].tolist():
            variances.append(floor + shock * previous**2 + memory * variances[-1])
        observe(L, L.dist.Normal(0.0, L.math.stack(variances) ** 0.5), y)

    return model


def library(ppl, math, array, sums_by_hand):
    primitives = {name: getattr(ppl, name) for name in ("sample", "plate", "factor", "deterministic")}
    return SimpleNamespace(**primitives, dist=ppl.distributions, math=math, array=array, sums_by_hand=sums_by_hand)


def as_pyro_users_do(values):
    tensor = torch.tensor(values)
    return tensor.float() if tensor.is_floating_point() else tensor


def reference(build, hierarchical, draws):
    import jax
    import numpyro
    from numpyro.infer import MCMC, NUTS, reparam

    numpyro.enable_x64()
    model = build(library(numpyro, jax.numpy, jax.numpy.asarray, True), np.random.default_rng(0))
    model = numpyro.handlers.reparam(model, {name: reparam.LocScaleReparam(0) for name in hierarchical})
    mcmc = MCMC(NUTS(model, target_accept_prob=0.95), num_warmup=1000, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(0))
    return {name: np.asarray(values).reshape(draws, -1) for name, values in mcmc.get_samples().items()}


def worst_difference(posterior, theirs):
    """In standard errors, with its site."""
    found = []
    for name in posterior.shapes:
        ours = posterior[name].reshape(*posterior.chains.shape[:2], -1)
        varies = np.ptp(ours, axis=(0, 1)) > 1e-9
        for level in (0.1, 0.5, 0.9):
            point = np.quantile(theirs[name], level, axis=0)
            below = [1.0 * (draws < point)[..., varies] for draws in (ours, theirs[name][None])]
            error = np.sqrt(level * (1 - level) * sum(1 / diagnostic("ess", side, method="mean") for side in below))
            found.append((np.abs((below[0].mean((0, 1)) - level) / error).max(), name))
    return max(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--ess", type=int, default=4000)
    parser.add_argument("--draws", type=int, default=20000, help="of NumPyro")
    parser.add_argument("--max-seconds", type=float)
    options = parser.parse_args()
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    warnings.simplefilter("ignore", tc.ConvergenceWarning)
    print("| Model | Unknowns | Method | CPU s | Worst difference, in errors | Outcome |\n" + "| --- " * 6 + "|")
    for name in options.models or MODELS:
        build, hierarchical = MODELS[name]
        model = build(library(pyro, torch, as_pyro_users_do, False), np.random.default_rng(0))
        start = time.process_time()
        posterior = tc.sample(model, seed=0, ess=options.ess, max_seconds=options.max_seconds, progress=False)
        seconds = time.process_time() - start
        difference, site = worst_difference(posterior, reference(build, hierarchical, options.draws))
        outcome = ("right" if difference < 4.5 else "WRONG") if posterior.converged else str(posterior.verdict)
        cells = [name, len(posterior.names), posterior.method, f"{seconds:.1f}", f"{difference:.1f} ({site})", outcome]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
