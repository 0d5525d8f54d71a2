"""Effective samples a CPU second for the worst parameter of three posteriors from posteriordb, against other samplers.

    python benchmarks/hierarchies.py FOLDER [--only radon_mn] [--forms problem pyro-centred] [--peers numpyro]

FOLDER has radon_mn.json, radon_all.json and accel_gp.json, each with its `data` and its `reference` moments. Every fit
has a process of its own, and its time includes set-up and compiling, but not imports.

Ours runs to its own verdict at 4,000 effective samples, and pays for its diagnostics. NumPyro does not pay for them,
or for draws past 4,000. Each of its forms runs until it has as many, or has taken longer than a form before it.
nutpie then runs in the form that suited NumPyro best. Pyro's NUTS would take hours, so its leapfrog steps are timed
and credited with the effective samples that NumPyro got from as many in that form, with the warm-up for free.
"""

import argparse
import json
import math
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyro
import torch
from posteriors import POSTERIORS, TORCH

import torchcal as tc
from torchcal.inference.mixing import rhat_and_ess

ESS = 4000
FORMS = ("problem", "problem-centred", "pyro", "pyro-centred")
PEERS = ("numpyro", "numpyro-centred", "numpyro-dense", "nutpie", "pyro-nuts")
WARM_UP = 1000
STRETCH = 250
PYRO_SECONDS = 5


class Fit(NamedTuple):
    seconds: float
    ess: float
    rate: float  # for a peer, as if it had stopped at just `ESS`
    gradients: float  # for each effective sample
    remarks: str


def cpu_seconds():
    """With those of the compilers that this process has run."""
    return sum(os.times()[:4])


class Case:
    def __init__(self, folder, name, sampler):
        stored = json.loads((folder / f"{name}.json").read_text())
        self.data = {key: np.array(value) for key, value in stored["data"].items()}
        self.mean, self.sd = np.array(list(stored["reference"].values())).T
        self.posterior = POSTERIORS[name]
        self.sampler = sampler
        self.centred = sampler.endswith("centred")

    def program(self, library):
        return self.posterior.program(library, self.data, self.centred)

    def errors(self, draws):
        values = self.posterior.reported(draws, self.data, self.centred)
        means = np.abs((values.mean(0) - self.mean) / self.sd).max()
        return f"means within {means:.2f} sd, widths within {np.abs(values.std(0) / self.sd - 1).max():.0%}"


def least_ess(draws):
    """Of one chain."""
    return rhat_and_ess(np.column_stack([np.reshape(v, (len(v), -1)) for v in draws.values()])[None])[1].min()


def jax_library():
    import jax.numpy as jnp
    import numpyro

    numpyro.enable_x64()
    return SimpleNamespace(ppl=numpyro, dist=numpyro.distributions, array=jnp.asarray, exp=jnp.exp)


def by_torchcal(case):
    sample = tc.sample
    start = cpu_seconds()
    model = case.posterior.problem(case.data, case.centred) if "problem" in case.sampler else case.program(TORCH)
    posterior = sample(model, seed=0, ess=ESS, progress=False)
    seconds = cpu_seconds() - start
    remarks = f"{case.errors(posterior)}, {'converged' if posterior.converged else posterior.verdict}"
    return Fit(seconds, posterior.ess, posterior.ess / seconds, posterior.evaluations / posterior.ess, remarks)


def by_numpyro(case, most_seconds):
    """One chain, so that one warm-up serves, in stretches of one length, so that one compilation does."""
    model = case.program(jax_library())
    import jax
    from numpyro.infer import NUTS

    start = cpu_seconds()
    kernel = NUTS(model, dense_mass="dense" in case.sampler)
    state = kernel.init(jax.random.PRNGKey(0), WARM_UP, model_args=(), model_kwargs={})
    constrain = kernel.postprocess_fn((), {})

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, (constrain(state.z), state.num_steps, state.diverging)

    stretch = jax.jit(lambda state: jax.lax.scan(step, state, length=STRETCH))
    for _ in range(WARM_UP // STRETCH):
        state, _ = jax.block_until_ready(stretch(state))
    warming = cpu_seconds() - start
    drawing = 0.0
    ess = 0.0
    stretches = []
    while ess < ESS and (not stretches or warming + drawing < most_seconds):
        start = cpu_seconds()
        state, results = jax.block_until_ready(stretch(state))
        drawing += cpu_seconds() - start
        stretches.append(jax.tree.map(np.asarray, results))
        draws, steps, diverging = jax.tree.map(lambda *parts: np.concatenate(parts), *stretches)
        ess = least_ess(draws)
    remarks = f"{case.errors(draws)}, {diverging.mean():.1%} divergent"
    return Fit(warming + drawing, ess, ESS / (warming + drawing * ESS / ess), steps.sum() / ess, remarks)


def by_nutpie(case):
    """Its low-rank metric, on NumPyro's compiled density, which it calls through Python."""
    model = case.program(jax_library())
    import jax
    import nutpie
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model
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
    trace = nutpie.sample(
        function, draws=ESS, chains=1, cores=1, seed=0, progress_bar=False, low_rank_modified_mass_matrix=True
    )
    seconds = cpu_seconds() - start
    draws = jax.tree.map(np.asarray, jax.vmap(lambda z: constrain(unravel(z)))(trace.posterior["z"].to_numpy()[0]))
    ess = least_ess(draws)
    steps = float(trace.sample_stats["n_steps"].sum())
    warming = float(trace.warmup_sample_stats["n_steps"].sum())
    to_the_goal = seconds * (warming + steps * ESS / ess) / (warming + steps)
    remarks = f"{case.errors(draws)}, {float(trace.sample_stats['diverging'].mean()):.1%} divergent"
    return Fit(seconds, ess, ESS / to_the_goal, steps / ess, remarks)


def by_pyro(case, gradients):
    """With or without the jit, whichever is faster."""
    torch.set_default_dtype(torch.float64)
    pyro.set_rng_seed(0)
    pyro.enable_validation(False)
    warnings.simplefilter("ignore")
    leap = min(seconds_for_a_leap(case.program(TORCH), jit) for jit in (False, True))
    return Fit(2 * PYRO_SECONDS, math.nan, 1 / (leap * gradients), gradients, f"{1e6 * leap:.0f} µs a step")


def seconds_for_a_leap(model, jit):
    start, potential, *_ = pyro.infer.mcmc.util.initialize_model(model, jit_compile=jit, skip_jit_warnings=True)
    clock = []

    def timed(z):
        clock.append(time.process_time())
        if len(clock) > 100 and clock[-1] - clock[50] > PYRO_SECONDS:
            raise TimeoutError
        return potential(z)

    try:
        pyro.infer.MCMC(pyro.infer.NUTS(potential_fn=timed), 10**6, WARM_UP, start, disable_progbar=True).run()
    except TimeoutError:
        return (clock[-1] - clock[50]) / (len(clock) - 51)


def compare(folder, name, forms, peers, most_seconds):
    def run(by, sampler, *arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            fit = process.submit(by, Case(folder, name, sampler), *arguments).result()
        figures = f"{fit.seconds:.1f} | {fit.ess:.0f} | {fit.rate:.3g} | {fit.gradients:.0f}"
        print(f"| {name} | {sampler} | {figures} | {fit.remarks} |", flush=True)
        return fit

    theirs = {}
    for peer in (peer for peer in peers if peer.startswith("numpyro")):
        theirs[peer] = run(by_numpyro, peer, min([most_seconds, *(ESS / fit.rate for fit in theirs.values())]))
    for form in forms:
        run(by_torchcal, form)
    best = max(theirs, key=lambda peer: theirs[peer].rate, default="numpyro")
    centring = "-centred" if best.endswith("centred") else ""
    if "nutpie" in peers:
        run(by_nutpie, f"nutpie{centring}")
    if "pyro-nuts" in peers and theirs:
        run(by_pyro, f"pyro-nuts{centring}", theirs[best].gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*", default=list(POSTERIORS), choices=POSTERIORS)
    parser.add_argument("--forms", nargs="*", default=FORMS, choices=FORMS)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--most-seconds", type=float, default=600, help="after which NumPyro stops short")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    print("| Posterior | Sampler | CPU s | ESS | ESS/s | Gradients for each | |\n" + "| --- " * 7 + "|", flush=True)
    for name in options.only:
        compare(options.folder, name, options.forms, options.peers, options.most_seconds)


if __name__ == "__main__":
    main()
