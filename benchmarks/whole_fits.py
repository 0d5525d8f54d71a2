"""Whole fits on a device, beside the same calls on one core of this machine. scripts/gpu_check.py runs it.

It prints one table for docs/benchmarks.md. Times are by the wall clock, with all set-up. The data are simulated.
"""

import timing  # isort: skip

import argparse
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from many_groups import hierarchy
from scipy import stats

import torchcal as tc
from torchcal.examples import alpha_calcium
from torchcal.reactions import KoningDelaroche, Reaction, global_fit

TARGETS = [(27, 13), (40, 20), (54, 26), (58, 28), (89, 39), (120, 50), (208, 82), (209, 83)]
NUCLEONS = [(1, 0), (1, 1)]
AGREEMENT = 5  # Monte Carlo errors between the two posterior means


class Size(NamedTuple):
    ess: int
    global_ess: int
    energies: int  # for each target and nucleon
    coefficients: int  # that are free, at most
    groups: int
    particles: int
    box: int


FULL = Size(ess=40_000, global_ess=400, energies=24, coefficients=50, groups=398, particles=10_000, box=128)
SMALL = Size(ess=400, global_ess=50, energies=1, coefficients=2, groups=10, particles=300, box=16)


class Outcome(NamedTuple):
    converged: bool
    values: np.ndarray
    errors: np.ndarray


def sampled(problem, ess, device, method="auto"):
    posterior = tc.sample(problem, method, seed=0, ess=ess, device=device, progress=False)
    draws = posterior.samples
    return Outcome(posterior.converged, draws.mean(0), draws.std(0) / np.sqrt(posterior.ess))


def demo(size, folder):
    return partial(sampled, alpha_calcium.build(), size.ess)


def global_potential(size, folder):
    """Angular distributions of the published potential, with errors of 5%."""
    rng = np.random.default_rng(0)
    angles = np.deg2rad(np.linspace(10, 160, 35))
    published = KoningDelaroche("dXS/dA", [])
    data = []
    for target, nucleon, energy in itertools.product(TARGETS, NUCLEONS, np.geomspace(12, 180, size.energies)):
        meta = {"reaction": Reaction(target, nucleon), "Elab": energy, "quantity": "dXS/dA"}
        y = published(angles, meta=meta) * rng.lognormal(0, 0.05, len(angles))
        data.append(tc.Dataset(angles, y, 0.05 * y, label=f"{len(data) // 3:05}", meta=meta))
    params = tc.reactions.koning_delaroche.parameters()
    params = [p for p in params if p.name not in ("d2_centre", "d2_width")][: size.coefficients]
    problem = tc.Problem([global_fit.constraint(data, params, global_fit.error_scales())])
    return partial(sampled, problem, size.global_ess, method="hmc")


def predators_and_prey(t, y, birth, predation, death, growth):
    prey, predators = y
    return (birth - predation * predators) * prey, (growth * prey - death) * predators


def ode(size, folder):
    truth = {"birth": 0.55, "predation": 0.028, "death": 0.8, "growth": 0.024}
    params = [tc.Parameter(name, stats.lognorm(0.2, scale=1.1 * value)) for name, value in truth.items()]
    rng = np.random.default_rng(0)
    times = np.arange(1.0, 21)
    comparisons = []
    for state in range(2):
        model = tc.ODEModel(predators_and_prey, [34.0, 6.0], params, output=state)
        y = model(times, *truth.values())
        comparisons.append(tc.Comparison(tc.Dataset(times, rng.normal(y, 0.2 * y), 0.2 * y), model))
    return partial(sampled, tc.Problem([tc.Constraint(comparisons)]), size.ess)


def groups(size, folder):
    return partial(sampled, hierarchy(size.groups), size.ess)


def states(size, folder):
    simulation = tc.cryoem.simulate(folder, size.particles, size.box, snr=0.05, motions=2, seed=0)

    def fit(device):
        found = tc.cryoem.preimage(simulation.path, simulation.latent, device=device)
        volumes = np.stack([each.volume for each in found.maps])
        return Outcome(True, volumes, 1e-3 * np.abs(volumes).max())

    return fit


class Fit(NamedTuple):
    title: str
    prepare: Callable  # from a size and a folder, to a function of the device
    target: int  # times one core, on an H100


FITS = {
    "demo": Fit("The demo, to `ess=40000`", demo, 10),
    "global": Fit("A global potential on 384 distributions", global_potential, 30),
    "ode": Fit("Predators and prey, to `ess=40000`", ode, 10),
    "hierarchy": Fit("A hierarchy of 400 parameters, to `ess=40000`", groups, 10),
    "cryoem": Fit("8 cryo-EM states of 10,000 particles at box 128", states, 30),
}


def timed(fit, device):
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=tc.ConvergenceWarning):  # the table reports it
        outcome = fit(device)
    return time.perf_counter() - start, outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    parser.add_argument("--small", action="store_true", help="tiny problems, which test only this script")
    arguments = parser.parse_args()
    device = arguments.device
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{hardware} against one core of {timing.processor()}, with torch {torch.__version__}.")
    if arguments.small:
        print("The problems are much smaller than their titles say.")
    print("\n| Fit | One core, s | Device, s | Times faster | Target on an H100 | Answers |\n" + "| --- " * 6 + "|")
    all_agree = True
    for title, prepare, target in map(FITS.get, arguments.fits):
        with tempfile.TemporaryDirectory() as folder:
            fit = prepare(SMALL if arguments.small else FULL, folder)
            slow, expected = timed(fit, "cpu")
            fast, found = timed(fit, device)
        agree = (abs(found.values - expected.values) <= AGREEMENT * np.hypot(found.errors, expected.errors)).all()
        answers = ("agree" if agree else "DIFFER") + ("" if found.converged and expected.converged else ", unconverged")
        print(f"| {title} | {slow:.1f} | {fast:.1f} | {slow / fast:.1f} | {target} | {answers} |", flush=True)
        all_agree &= agree and found.converged >= expected.converged
    return 0 if all_agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
