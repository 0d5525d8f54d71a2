"""Three posteriors from posteriordb, each as a problem and as one text for Pyro and NumPyro, centred and not."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyro
import torch
from scipy import stats

import torchcal as tc

TORCH = SimpleNamespace(ppl=pyro, dist=pyro.distributions, array=torch.tensor, exp=torch.exp)


def radon_columns(data):
    x = np.column_stack([data["log_uppm_values"][data["log_uppm_index"]], data["floor"]])
    return x, data["county"], data["log_radon_values"][data["log_radon_index"]]


def radon_program(library, data, centred):
    """One text for Pyro and NumPyro."""
    ppl, dist = library.ppl, library.dist
    x, county, y = map(library.array, radon_columns(data))

    def model():
        beta = ppl.sample("beta", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        mu = ppl.sample("mu", dist.Normal(0.0, 10.0))
        tau = ppl.sample("tau", dist.HalfNormal(1.0))
        sigma = ppl.sample("sigma", dist.HalfNormal(1.0))
        with ppl.plate("counties", int(data["J"])):
            a = ppl.sample("a", dist.Normal(mu, tau)) if centred else mu + tau * ppl.sample("a", dist.Normal(0.0, 1.0))
        with ppl.plate("homes", len(y)):
            ppl.sample("y", dist.Normal(a[county] + x @ beta, sigma), obs=y)

    return model


def radon_problem(data, centred):
    x, county, y = radon_columns(data)
    county = torch.tensor(county)
    beta = tc.Parameter("beta", stats.norm(0, 10), shape=2)
    mu = tc.Parameter("mu", stats.norm(0, 10))
    tau = tc.Parameter("tau", stats.halfnorm(0, 1))
    if centred:
        a = tc.Parameter("a", torch.distributions.Normal, given=[mu, tau], shape=int(data["J"]))
        model = tc.Model(lambda x, a, beta: a[county] + x @ beta, [a, beta])
    else:
        a = tc.Parameter("a", stats.norm(0, 1), shape=int(data["J"]))
        model = tc.Model(lambda x, a, beta, mu, tau: (mu + tau * a)[county] + x @ beta, [a, beta, mu, tau])
    noise = tc.terms.noise(tc.Parameter("sigma", stats.halfnorm(0, 1)), log=False)
    return tc.Problem([tc.Constraint([tc.Comparison(tc.Dataset(x, y), model)], [noise])])


def radon_reported(draws, data, centred):
    raw = (draws["a"] - draws["mu"][:, None]) / draws["tau"][:, None] if centred else draws["a"]
    return np.column_stack([raw, *(draws[name] for name in ("beta", "mu", "tau", "sigma"))])


# Each Gaussian process of accel_gp: its tag, its intercept's location and scale, and its keys in the data.
PROCESSES = (("mean", -13.0, 36.0, "Xgp_1", "slambda_1"), ("noise", 0.0, 10.0, "Xgp_sigma_1", "slambda_sigma_1"))


def spectrum(exp, roots, sd, length):
    return sd * (math.sqrt(2 * math.pi) * length) ** 0.5 * exp(-0.25 * (length * roots) ** 2)


def floored(scale):
    """A centred weight needs a scale that has not underflowed."""
    return scale + 1e-12


def accel_program(library, data, centred):
    ppl, dist = library.ppl, library.dist
    arrays = {name: library.array(np.asarray(value, dtype=float)) for name, value in data.items()}

    def process(tag, loc, scale, basis, roots):
        intercept = ppl.sample(f"intercept_{tag}", dist.StudentT(3.0, loc, scale))
        sd = ppl.sample(f"sd_{tag}", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 36.0)))
        length = ppl.sample(f"length_{tag}", dist.InverseGamma(1.124909, 0.0177))
        scales = spectrum(library.exp, arrays[roots][:, 0], sd, length)
        with ppl.plate(f"basis_{tag}", len(scales)):
            w = ppl.sample(f"w_{tag}", dist.Normal(0.0, floored(scales) if centred else 1.0))
        return intercept + arrays[basis] @ (w if centred else scales * w)

    def model():
        level, log_noise = (process(*entry) for entry in PROCESSES)
        with ppl.plate("times", len(level)):
            ppl.sample("y", dist.Normal(level, library.exp(log_noise)), obs=arrays["Y"])

    return model


def accel_problem(data, centred):
    def process(tag, loc, scale, basis, roots):
        basis = torch.tensor(data[basis])
        scales = partial(spectrum, torch.exp, torch.tensor(data[roots][:, 0]))
        intercept = tc.Parameter(f"intercept_{tag}", stats.t(3, loc, scale))
        sd = tc.Parameter(f"sd_{tag}", stats.t(3, 0, 36), bounds=(0, None))
        length = tc.Parameter(f"length_{tag}", stats.invgamma(1.124909, scale=0.0177))
        size = basis.shape[1]
        if centred:
            w = tc.Parameter(
                f"w_{tag}",
                lambda *v: torch.distributions.Normal(0.0, floored(scales(*v))),
                given=[sd, length],
                shape=size,
            )
            return lambda _, a, w: a + basis @ w, [intercept, w]
        w = tc.Parameter(f"w_{tag}", stats.norm(0, 1), shape=size)
        return lambda _, a, sd, length, w: a + basis @ (scales(sd, length) * w), [intercept, sd, length, w]

    level, (log_noise, params) = (process(*entry) for entry in PROCESSES)
    crash = tc.Comparison(tc.Dataset(np.arange(len(data["Y"])), data["Y"]), tc.Model(*level))
    return tc.Problem([tc.Constraint([crash], [tc.Term(lambda *v: log_noise(*v).exp(), params, kind="diag")])])


def accel_reported(draws, data, centred):
    columns = []
    for tag, *_, roots in PROCESSES:
        intercept, sd, length, w = (draws[f"{name}_{tag}"] for name in ("intercept", "sd", "length", "w"))
        scales = floored(spectrum(np.exp, data[roots][:, 0], sd[:, None], length[:, None]))
        columns += [intercept, sd, length, w / scales if centred else w]
    return np.column_stack(columns)


RADON = SimpleNamespace(program=radon_program, problem=radon_problem, reported=radon_reported)
ACCEL = SimpleNamespace(program=accel_program, problem=accel_problem, reported=accel_reported)
POSTERIORS = {"radon_mn": RADON, "radon_all": RADON, "accel_gp": ACCEL}
