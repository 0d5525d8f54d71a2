"""Effective samples a CPU second for the worst parameter of three posteriors from posteriordb, against other samplers.

    python benchmarks/hierarchies.py FOLDER [--only radon_mn] [--forms problem pyro] [--peers numpyro pyro]

FOLDER has radon_mn.json, radon_all.json and accel_gp.json, each with its `data` and its `reference` moments. Every fit
runs in a process of its own with an empty compiler cache, to 4,000 effective samples, and its time includes compiling.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyro
import torch
from scipy import stats

import torchcal as tc
from torchcal.inference.convergence import diagnostic

ESS = 4000
FORMS = ("problem", "problem-centred", "pyro", "pyro-centred")
PEERS = ("numpyro", "numpyro-centred", "nutpie", "pyro-nuts")

TORCH = SimpleNamespace(ppl=pyro, dist=pyro.distributions, array=torch.tensor, exp=torch.exp)


def cpu_seconds():
    """With those of the compilers that this process has run."""
    return sum(os.times()[:4])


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


def least_ess(chains):
    """Of sites that are each (chain, draw, ...)."""
    return min(diagnostic("ess", np.reshape(v, (*v.shape[:2], -1))).min() for v in chains.values())


def jax_library():
    import jax.numpy as jnp
    import numpyro

    numpyro.enable_x64()
    return SimpleNamespace(ppl=numpyro, dist=numpyro.distributions, array=jnp.asarray, exp=jnp.exp)


def by_numpyro(model, most_seconds):
    """One chain, so that one warm-up serves, in stretches of one length, so that one compilation does."""
    import jax
    from numpyro.infer import MCMC, NUTS

    start = cpu_seconds()
    mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=2000, progress_bar=False)
    stretches, judging, key = [], 0.0, jax.random.PRNGKey(0)
    while True:
        mcmc.run(key)
        stretches.append({name: np.asarray(values) for name, values in mcmc.get_samples().items()})
        mcmc.post_warmup_state, key = mcmc.last_state, mcmc.last_state.rng_key
        seconds = cpu_seconds() - start - judging  # its diagnostics are not charged to it
        draws = {name: np.concatenate([s[name] for s in stretches]) for name in stretches[0]}
        ess = least_ess({name: values[None] for name, values in draws.items()})
        judging = cpu_seconds() - start - seconds
        if ess >= ESS or seconds > most_seconds:
            return draws, ess, seconds


def by_nutpie(model):
    """Its low-rank metric, on NumPyro's compiled density."""
    import jax
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model
    from nutpie import sample
    from nutpie.compiled_pyfunc import from_pyfunc

    start = cpu_seconds()
    info, potential, constrain, _ = initialize_model(jax.random.PRNGKey(0), model)
    flat, unravel = ravel_pytree(info.z)
    compiled = jax.jit(jax.value_and_grad(lambda z: -potential(unravel(z))))

    def density(z):
        value, gradient = compiled(z)
        return float(value), np.asarray(gradient)

    function = from_pyfunc(
        len(flat), lambda: density, lambda *_: lambda z: {"z": z}, [np.dtype(float)], [flat.shape], ["z"]
    )
    trace = sample(
        function, draws=8000, chains=1, cores=1, seed=0, progress_bar=False, low_rank_modified_mass_matrix=True
    )
    seconds = cpu_seconds() - start
    draws = jax.vmap(lambda z: constrain(unravel(z)))(trace.posterior["z"].to_numpy()[0])
    draws = {name: np.asarray(values) for name, values in draws.items()}
    return draws, least_ess({name: values[None] for name, values in draws.items()}), seconds


def by_pyro(model):
    """A short run. Only the draws are timed, which flatters it."""
    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(0)
    clock = []
    hook = lambda kernel, params, stage, i: clock.append(cpu_seconds())  # noqa: E731
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model), 150, 100, disable_progbar=True, hook_fn=hook)
    mcmc.run()
    draws = {name: values.numpy() for name, values in mcmc.get_samples().items()}
    return draws, least_ess({name: values[None] for name, values in draws.items()}), clock[-1] - clock[99]


def fit(folder, name, sampler, most_seconds):
    stored = json.loads((folder / f"{name}.json").read_text())
    data = {key: np.array(value) for key, value in stored["data"].items()}
    posterior, centred, verdict = POSTERIORS[name], sampler.endswith("centred"), ""
    if sampler in FORMS:
        tc.sample  # noqa: B018  # importing is not timed, for us or for the peers
        start = cpu_seconds()
        model = posterior.problem(data, centred) if "problem" in sampler else posterior.program(TORCH, data, centred)
        draws = tc.sample(model, seed=0, ess=ESS, progress=False, max_seconds=10 * most_seconds)
        seconds, ess = cpu_seconds() - start, draws.ess
        verdict = f"{draws.evaluations} evaluations, {draws.verdict if not draws.converged else 'converged'}"
    elif sampler == "pyro-nuts":
        draws, ess, seconds = by_pyro(posterior.program(TORCH, data, centred))
    else:
        model = posterior.program(jax_library(), data, centred)
        draws, ess, seconds = by_nutpie(model) if sampler == "nutpie" else by_numpyro(model, most_seconds)
    values = posterior.reported(draws, data, centred)
    mean, sd = np.array(list(stored["reference"].values())).T
    errors = f"{np.abs((values.mean(0) - mean) / sd).max():.2f} | {np.abs(values.std(0) / sd - 1).max():.0%}"
    print(
        f"| {name} | {sampler} | {seconds:.1f} | {ess:.0f} | {ess / seconds:.1f} | {errors} | {verdict} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=list(POSTERIORS), choices=POSTERIORS)
    parser.add_argument("--forms", nargs="*", default=FORMS, choices=FORMS)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--most-seconds", type=float, default=600, help="after which NumPyro stops short")
    parser.add_argument("--here", action="store_true", help="fit in this process")
    options = parser.parse_args()
    fits = [(name, sampler) for name in options.only for sampler in (*options.forms, *options.peers)]
    if options.here:
        for name, sampler in fits:
            fit(options.folder, name, sampler, options.most_seconds)
        return
    print("| Posterior | Sampler | CPU s | ESS | ESS/s | Worst mean, in sd | Worst width | |\n" + "| --- " * 8 + "|")
    for name, sampler in fits:
        own = ["--forms", sampler, "--peers"] if sampler in FORMS else ["--forms", "--peers", sampler]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": cache}
            command = [sys.executable, __file__, options.folder, "--here", "--only", name, *own]
            subprocess.run([*command, "--most-seconds", str(options.most_seconds)], env=environment, check=False)


if __name__ == "__main__":
    main()
