"""Emulators and local-linear fits, at points that they did not see."""

from functools import partial

import numpy as np
from scipy import special
from scipy.stats import qmc

import torchcal as tc
from calibration.runner import Design

TITLE = "Emulators and local-linear fits"
TIMES = np.linspace(0.2, 3, 8)
NEW = 300
CELLS = 60
TRUTHS = 15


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


def calibrated(rng, runs):
    """Two parameters are inferred from data about as precise as the emulator. The prior is uniform on a grid."""
    run = simulator(rng, 2)
    params = [tc.Parameter(name, bounds=(0, 1)) for name in "ab"]
    design = tc.design(params, runs, seed=rng)
    emulator = tc.Emulator().fit(design, run(design))
    cells = (np.arange(CELLS) + 0.5) / CELLS
    grid = np.stack(np.meshgrid(cells, cells, indexing="ij"), -1)
    covered = []
    for _ in range(TRUTHS):
        i, j = rng.integers(CELLS, size=2)
        comparison = tc.Comparison(tc.Dataset(TIMES, rng.normal(run(grid[i, j]), 0.01), 0.01), emulator.model(params))
        problem = tc.Problem(tc.Constraint(comparison, emulator.term(params)))
        mass = special.softmax(problem.log_likelihood(grid.reshape(-1, 2))).reshape(CELLS, CELLS)
        for marginal, cell in ((mass.sum(1), i), (mass.sum(0), j)):
            covered.append(0.025 < marginal[:cell].sum() + rng.random() * marginal[cell] < 0.975)
    return {"parameters": covered}


def local(rng, dimensions, rows, skew=False, uneven=False):
    run = simulator(rng, dimensions)
    latent = rng.beta(1, 4, (rows + NEW, dimensions)) if skew else rng.random((rows + NEW, dimensions))
    values = rng.normal(run(latent), 0.05 * np.exp(2 * uneven * latent[:, :1]))
    fit = tc.preimage.LocalLinear().fit(latent[:rows], values[:rows])
    return {"new sample": abs(fit.predict(latent[rows:]) - values[rows:]) < 1.96 * np.sqrt(fit.var(latent[rows:]))}


DESIGNS = [
    Design("Emulator, 2 parameters and 20 runs", partial(emulated, dimensions=2, runs=20), 40),
    Design("Emulator, 4 parameters and 80 runs", partial(emulated, dimensions=4, runs=80), 8),
    Design("Emulator, 2 parameters and 50 noisy runs", partial(emulated, dimensions=2, runs=50, noise=0.03), 8),
    Design("A posterior through an emulator of 20 runs", partial(calibrated, runs=20), 20),
    Design("Local-linear, 1 coordinate and 30 rows", partial(local, dimensions=1, rows=30), 60, quick=15),
    Design("Local-linear, 3 coordinates and 500 rows", partial(local, dimensions=3, rows=500), 10),
    Design("Local-linear, skewed coordinates", partial(local, dimensions=2, rows=200, skew=True), 20),
    Design("Local-linear, noise that varies", partial(local, dimensions=2, rows=200, uneven=True), 20),
]
