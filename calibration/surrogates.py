"""Emulators and local-linear fits, at points that they did not see."""

from functools import partial

import numpy as np
from scipy.stats import qmc

import torchcal as tc
from calibration.runner import Design

TITLE = "Emulators and local-linear fits"
TIMES = np.linspace(0.2, 3, 8)
NEW = 300


def simulator(rng, dimensions):
    """A damped wave, whose height, damping and frequency are random functions of the parameters."""
    mixing = rng.normal(0, 1 / np.sqrt(dimensions), (dimensions, 3))

    def run(theta):
        height, damping, frequency = ((theta - 0.5) @ mixing).T[..., None]
        return np.exp(height - np.exp(damping) * TIMES / 2) * np.cos((2 + 2 * frequency) * TIMES)

    return run


def emulated(rng, dimensions, runs, noise=0.0):
    run = simulator(rng, dimensions)
    design = qmc.LatinHypercube(dimensions, rng=rng).random(runs)
    emulator = tc.Emulator().fit(design, rng.normal(run(design), noise))
    new = rng.uniform(design.min(0), design.max(0), (NEW, dimensions))
    errors = emulator.mean(new) - rng.normal(run(new), noise)
    return {"new run": abs(errors) < 1.96 * np.sqrt(emulator.var(new))}


def local(rng, dimensions, rows, skew=False, uneven=False):
    run = simulator(rng, dimensions)
    latent = rng.beta(1, 4, (rows + NEW, dimensions)) if skew else rng.random((rows + NEW, dimensions))
    values = rng.normal(run(latent), 0.05 * np.exp(2 * uneven * latent[:, :1]))
    fit = tc.preimage.LocalLinear().fit(latent[:rows], values[:rows])
    return {"new sample": abs(fit.predict(latent[rows:]) - values[rows:]) < 1.96 * np.sqrt(fit.var(latent[rows:]))}


DESIGNS = [
    Design("Emulator, 2 parameters and 20 runs", partial(emulated, dimensions=2, runs=20), 15),
    Design("Emulator, 4 parameters and 80 runs", partial(emulated, dimensions=4, runs=80), 8),
    Design("Emulator, 2 parameters and 50 noisy runs", partial(emulated, dimensions=2, runs=50, noise=0.03), 8),
    Design("Local-linear, 1 coordinate and 30 rows", partial(local, dimensions=1, rows=30), 60, quick=15),
    Design("Local-linear, 3 coordinates and 500 rows", partial(local, dimensions=3, rows=500), 10),
    Design("Local-linear, skewed coordinates", partial(local, dimensions=2, rows=200, skew=True), 20),
    Design("Local-linear, noise that varies", partial(local, dimensions=2, rows=200, uneven=True), 20),
]
