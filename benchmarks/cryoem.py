"""Cryo-EM: the voxel kernel against index_add_, the commands against relion_reconstruct, memory, and accuracy.

python benchmarks/cryoem.py [commands] [default] [memory] [kernel] [accuracy]

RELION is Debian's package `relion`. The oracle's figures need TORCHCAL_REFERENCE.
"""

import timing  # isort: skip

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import mrcfile
import numpy as np
import torch

import torchcal as tc
from torchcal.cryoem.imaging.fourier import Lattice, Spectra
from torchcal.cryoem.imaging.stream import Stream
from torchcal.ops.voxel import Slices, voxel_insert

BOX, STATES, PARTICLES = 128, 8, 10_000


def index_add(grid, values, weights, slices):
    """The half plane's pixels inside the circle, each mirrored to x ≥ 0 and added to eight voxels, channels last."""
    reach, rows = values.shape[2] - 1, grid.view(-1, grid.shape[-1])
    pixels = (weights[0] > 0).nonzero()
    k = torch.stack([pixels[:, 1], pixels[:, 0] - reach], 1).double()
    for value, weight, plane, data, density in zip(values, weights, *slices[:3], strict=True):
        value, weight, points = value[*pixels.T, None], weight[*pixels.T, None], k @ plane
        sign = torch.where(points[:, :1] < 0, -1, 1)
        terms = torch.cat([value.real * data, sign * value.imag * data, weight * density], 1)
        cell = (sign * points).floor()
        for corner in torch.tensor(list(itertools.product((0, 1), repeat=3))):
            x, y, z = (cell + corner).long().unbind(1)
            share = (1 - (sign * points - cell - corner).abs()).prod(1, keepdim=True)
            voxel = ((z + BOX // 2) % BOX * BOX + (y + BOX // 2) % BOX) * (BOX // 2 + 1) + x.clamp(max=BOX // 2)
            rows.index_add_(0, voxel, share * terms)


def kernel(folder):
    simulation = tc.cryoem.simulate(folder, 2000, BOX, seed=0)
    _, batch = next(iter(Stream(tc.cryoem.read_particles(simulation.path))))
    count, lattice = len(batch.rows), Lattice(BOX)
    tables = (torch.rand(count, 1, STATES * columns, dtype=torch.float64) for columns in (3, 6))
    slices = Slices(batch.planes, *tables, torch.zeros_like(lattice.shell_of_square))
    grid = torch.from_numpy(np.zeros((*lattice.shape, 12 * STATES)))

    def native():
        voxel_insert(grid, batch.values, batch.weights, slices)

    ours = timing.seconds(native, repeats=3) / count
    few = batch.values[:100], batch.weights[:100], Slices(*(part[:100] for part in slices[:3]), slices.band_of)
    theirs = timing.seconds(lambda: index_add(grid, *few), repeats=3) / 100
    print(f"kernel: {1e3 * ours:.2f} ms a particle, index_add_ {1e3 * theirs:.1f} ms: {theirs / ours:.1f} times")
    wall = {1: [], 2: []}
    for threads in (1, 2) * 3:
        torch.set_num_threads(threads)
        start = time.perf_counter()
        native()
        wall[threads].append(time.perf_counter() - start)
    torch.set_num_threads(1)
    print(f"kernel on two threads: {min(wall[1]) / min(wall[2]):.2f} times")


def measure(folder, *command, threads=1):
    """Wall seconds, CPU seconds and peak MB of a whole process."""
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    start = time.perf_counter()
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def preimage(folder, options, threads=1):
    command = sys.executable, "-m", "torchcal", "preimage", "--out", "out", "--overwrite", *options.split()
    return measure(folder, *command, threads=threads)


def commands(folder):
    """Every setting is the default, on both sides."""
    np.save(folder / "z.npy", tc.cryoem.simulate(folder, PARTICLES, BOX, snr=0.05, motions=2, seed=0).latent)
    given = "particles.star --latent z.npy --independent"
    wall, cpu, peak = preimage(folder, given)
    print(f"{STATES} states of {PARTICLES} particles, given latent: {wall:.1f} s, CPU {cpu:.1f} s, {peak:.0f} MB")
    if shutil.which("relion_reconstruct"):
        their_wall, their_cpu, _ = measure(folder, "relion_reconstruct", "--i", "particles.star", "--ctf")
        print(f"relion_reconstruct, one map: {their_wall:.1f} s, CPU {their_cpu:.1f} s")
        print(f"time over RELION's: {wall / their_wall:.2f}, CPU {cpu / their_cpu:.2f}")
    print(f"on two threads: {wall / preimage(folder, given, threads=2)[0]:.2f} times")


def default(folder):
    tc.cryoem.simulate(folder, PARTICLES, BOX, snr=0.05, motions=2, seed=0)
    wall, cpu, peak = preimage(folder, "particles.star")
    print(f"the default command, with the latent from the images: {wall:.1f} s, CPU {cpu:.1f} s, {peak:.0f} MB")


def memory(folder):
    """In a small box, beside which any growth shows."""
    for count in (5_000, 50_000):
        tc.cryoem.simulate(folder / str(count), count, 16, motions=2, seed=0)
        peak = preimage(folder / str(count), "particles.star")[2]
        print(f"peak memory of the default command, {count} particles: {peak:.0f} MB")


def accuracy(folder):
    def motion(truth, maps, ends):
        change = truth.volume(ends[1]) - truth.volume(ends[0])
        return ((maps[-1].volume - maps[0].volume) * change).sum() / (change**2).sum()

    targets, figures = [-1, -0.5, 0, 0.5, 1], []
    for seed in range(3):
        arm = tc.cryoem.simulate(folder / str(seed), seed=seed)
        given = partial(tc.cryoem.preimage, arm.path, arm.latent, independent=True, targets=targets)
        fits = [given(mode=m).maps for m in ("linear", "constant")]
        errors = np.array(
            [[np.sum((m.volume - arm.volume(t)) ** 2) for m, t in zip(fit, targets, strict=True)] for fit in fits]
        )
        inside, ends = (np.sqrt(errors[0, some].sum() / errors[1, some].sum()) for some in ([1, 2, 3], [0, 4]))
        found = tc.cryoem.preimage(arm.path)
        r = np.corrcoef(found.latent[:, 0], arm.latent[:, 0])[0, 1]
        motions = [motion(arm, maps, (-1, 1)) for maps in (*fits, found.maps[:: int(np.sign(r))])]
        figures.append([*motions, inside, ends, abs(r), found.verdict.sigma])
    names = "motion, linear", "motion, constant", "motion, latent from the images", "interior error, linear/constant"
    names += "endpoint error, linear/constant", "correlation of that latent", "verdict, sd"
    for name, values in zip(names, np.array(figures).T, strict=True):
        print(f"{name}: {values.mean():.2f} ({values.min():.2f} to {values.max():.2f})")
    with warnings.catch_warnings(action="ignore"):
        print(f"rigid: {tc.cryoem.preimage(tc.cryoem.simulate(folder / 'rigid', swing=0, seed=0).path).verdict}")

    both, corners = tc.cryoem.simulate(folder / "both", motions=2, seed=0), np.array([[-1, -1], [1, -1], [-1, 1]])
    table, targets = np.random.default_rng(1).normal(size=(2000, 8)), np.zeros((3, 8))
    table[:, [5, 2]], targets[:, [5, 2]] = both.latent, corners
    maps = tc.cryoem.preimage(both.path, table, independent=True, targets=targets).maps
    shares = [motion(both, [maps[0], maps[i]], corners[[0, i]]) for i in (1, 2)]
    print(f"two motions among 8 columns: {shares[0]:.2f} and {shares[1]:.2f}")

    if root := os.environ.get("TORCHCAL_REFERENCE"):
        oracle, spectra = Path(root, "cryoem/oracle"), Spectra(48)
        inside = np.linalg.norm(np.indices((48,) * 3) - 24, axis=0) <= 20
        for name, sym, answer in [
            *((name, "C1", "truth.mrc") for name in ("particles.star", "particles.cs", "particles_aberrations.star")),
            ("particles.star", "D3", "relion_sym_d3.mrc"),
        ]:
            ours, theirs = tc.cryoem.reconstruct(oracle / name, sym=sym).volume, mrcfile.read(oracle / answer)
            error = np.linalg.norm((ours - theirs)[inside]) / np.linalg.norm(theirs[inside])
            fsc = spectra.fsc(spectra.of(torch.tensor(ours)), spectra.of(torch.tensor(theirs)))[1:23].min()
            print(f"{name}, {sym}, against {answer}: error {error:.3f}, least FSC through shell 22 {fsc:.3f}")


if __name__ == "__main__":
    print(timing.processor())
    # The processes come first, since a child's peak memory starts from its parent's.
    parts = {part.__name__: part for part in (memory, commands, default, kernel, accuracy)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
