"""The verdict on cryo-EM states: how often it accepts a rigid particle, and how often a moving one."""

import re
import sys
import tempfile
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import torchcal as tc
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.states.verdict import NEEDED_HELD_OUT

TITLE = "Cryo-EM states"
DESIGNS = []  # a verdict is no interval, so this field has a table of its own
BOX = 24
CONTRAST_SD = 0.2


class Outcome(NamedTuple):
    verdict: tc.cryoem.Verdict
    correlations: np.ndarray  # (motions, 2): of the latent with each, and of the oracle's


@dataclass(frozen=True)
class Trial:
    """A kind of data set, of which from `least` to `most` may be accepted, as shares."""

    name: str
    study: Callable[[np.random.Generator], Outcome]
    studies: int
    least: float = 0.0
    most: float = 1.0


def multiple_correlation(columns, target):
    design = np.c_[np.ones(len(target)), columns]
    return np.sqrt((design @ np.linalg.lstsq(design, target)[0]).var() / target.var())


def oracle(path, latent, volumes):
    """The best linear estimates of `latent`, knowing the true map of its first rows, and the noise's spectrum."""
    z = (latent - latent.mean(0)) / latent.std(0)
    stream = Stream(tc.cryoem.read_particles(path))
    maps = np.linalg.lstsq(np.c_[np.ones(len(z)), z][: len(volumes)], np.reshape(volumes, (len(volumes), -1)))[0]
    grids = [Lattice(stream.box, 2).to_grid(torch.tensor(m).float().view([stream.box] * 3)) for m in maps]
    prior = torch.tensor([CONTRAST_SD**-2] + [1.0] * z.shape[1]).diag()
    estimates = np.empty_like(z)
    for _, batch in stream:
        slices = torch.stack([batch.project(grid, 2).flatten(1) for grid in grids], 1)
        weights = batch.weights.flatten(1)
        residual = batch.values.flatten(1) - weights * slices[:, 0]  # times the CTF
        rings = batch.rings.flatten()
        noise = (rings.bincount(residual.abs().square().sum(0)) / rings.bincount(weights.sum(0)) / 2)[rings]
        precision = (slices * (weights / noise)[:, None] @ slices.mH).real + prior
        score = (slices.conj() * (residual / noise)[:, None]).real.sum(2)
        estimates[batch.rows] = torch.linalg.solve(precision, score)[:, 1:]
    return estimates


def judged(rng, moving=slice(0), **options):
    """`moving` are the columns of the true latent that change the map."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        truth = tc.cryoem.simulate(folder, box=BOX, seed=rng, **options)
        states = tc.cryoem.preimage(truth.path, pad=1)
        latent = truth.latent[:, moving]
        if not latent.size:
            return Outcome(states.verdict, np.empty((0, 2)))
        best = oracle(truth.path, latent, [truth.volume(row) for row in truth.latent[:200]])
    correlations = [[multiple_correlation(found, true) for found in (states.latent, best)] for true in latent.T]
    return Outcome(states.verdict, np.array(correlations))


def rigid(rng):
    angle = rng.uniform(0, 5)
    imperfections = tc.cryoem.Imperfections.ordinary(
        angle_sd=angle,
        shift_sd=angle / 2,
        junk=rng.choice([0, 0.1, 0.25]),
        preferred=rng.choice([0, 0.5, 0.8]),
        neighbours=rng.choice([0, 0, 2]),
        noise_sd=rng.choice([0, 0.15]),
        bfactor_sd=rng.choice([0, 60]),
    )
    count = round(500 * 20 ** rng.random())
    return judged(rng, count=count, snr=0.01 * 100 ** rng.random(), swing=0, imperfections=imperfections)


MOTIONS = {
    "An arm that swings": {"swing": 60, "moving": slice(1)},
    "That and a foot that slides": {"swing": 60, "motions": 2, "moving": slice(2)},
    "A foot that half the particles lack": {"swing": 0, "absent": 0.5, "moving": slice(1, 2)},
}

TRIALS = [Trial("Rigid", rigid, 40, most=1 / 40)] + [
    Trial(
        f"{name}, SNR {snr}",
        partial(judged, count=4000, snr=snr, imperfections=tc.cryoem.Imperfections.ordinary(), **options),
        studies=2,
        least=least,
    )
    for name, options in MOTIONS.items()
    for snr, least in ((0.02, 0), (0.05, 0), (0.2, 1))
]


def own_table(only, times):
    """Its text, and whether each row holds."""
    lines = [
        "| Particle | Studies | Accepted | Held-out evidence (sd) | Correlation | The oracle's | Holds |",
        "| --- " * 7 + "|",
    ]
    rows = []
    for trial in TRIALS:
        if not re.search(only, trial.name):
            continue
        print(f"cryoem: {trial.name}", file=sys.stderr)
        seeds = ([zlib.crc32(trial.name.encode()), number] for number in range(max(1, round(times * trial.studies))))
        verdicts, correlations = zip(*(trial.study(np.random.default_rng(seed)) for seed in seeds), strict=True)
        accepted = sum(verdict.accepted for verdict in verdicts)
        held_out = np.array([verdict.held_out for verdict in verdicts])
        # A latent that was fitted to the noise passes the other tests, so this one must hold the limit alone.
        holds = trial.least <= accepted / len(verdicts) and np.mean(held_out >= NEEDED_HELD_OUT) <= trial.most
        ours, best = (", ".join(f"{r:.2f}" for r in column) for column in np.mean(correlations, 0).T)
        lines.append(
            f"| {trial.name} | {len(verdicts)} | {accepted} | {held_out.min():.1f} to {held_out.max():.1f} | "
            f"{ours} | {best} | {'yes' if holds else '**NO**'} |"
        )
        rows.append(holds)
    return "\n".join(lines), rows
