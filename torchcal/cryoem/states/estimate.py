"""Conformational states by local-linear pre-image."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.files.latent import read_named
from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.regression import Regression, averages, unweighted
from torchcal.cryoem.imaging.stream import Batch, Stream
from torchcal.cryoem.latent.axes import MOST_AXES, confounds, informative_axes
from torchcal.cryoem.latent.lowrank import LowRank
from torchcal.cryoem.maps import Map, as_mask, as_particles, check_contrast, padded, resampled
from torchcal.cryoem.states import local, verdict
from torchcal.errors import ConvergenceWarning, InputError, TorchcalWarning
from torchcal.io import PathLike, atomic_path, user_path
from torchcal.io.frames import column_names
from torchcal.preimage.latent import as_latent, diffusion_map, medoids, nearest, posterior_mean
from torchcal.preimage.windows import require_mode
from torchcal.seeds import Seed, integer_seed

FEWEST_PARTICLES, MOST_STATES, MOST_COLUMNS, MOST_DIM = 50, 200, 64, 8


@dataclass(eq=False, repr=False)
class States:
    """The maps of the states, each filtered by its FSC and with raw half-maps, and how they came about."""

    maps: list[Map]
    particles: Particles
    mode: str
    latent: np.ndarray  # as given, or the low-rank coordinates
    targets: np.ndarray  # the states' places in `latent`
    axes: np.ndarray  # from `latent` to the coordinates of the windows and the slopes
    labels: np.ndarray  # the nearest state of each particle
    bandwidths: np.ndarray  # (states, shells): the windows' radii in those coordinates
    verdict: verdict.Verdict
    confounds: dict[str, float]
    converged: bool

    def cautions(self) -> list[str]:
        """Reasons to doubt the latent. The `verdict` is on the maps."""
        follows = [
            f"The latent follows the {name} (correlation {value:.2f}), so the states may differ by {name}, not shape."
            for name, value in self.confounds.items()
        ]
        return follows + ([] if self.converged else ["The low-rank fit did not converge, so the latent may be poor."])

    def __repr__(self) -> str:
        counts = np.bincount(self.labels, minlength=len(self.maps))
        lines = [f"state {i:3d}: {counts[i]} particles, {state}" for i, state in enumerate(self.maps)]
        return "\n".join([*lines, str(self.verdict)])

    def save(self, folder: PathLike) -> None:
        """Writes each state's map, half-maps and STAR file, latent.npy, targets.npy and report.html into `folder`."""
        from torchcal.cryoem.states.report import report  # matplotlib is slow to import

        for path in sorted(user_path(folder).glob("state_[0-9][0-9][0-9].mrc")):
            if int(path.stem[-3:]) >= len(self.maps):
                raise InputError(f"{path} is from a result with more states, and would pass for one of these. Move it.")
        for i, state in enumerate(self.maps):
            state.write(*(Path(folder, f"state_{i:03d}{part}.mrc") for part in ("", "_half1", "_half2")))
            self.particles[self.labels == i].write(Path(folder, f"state_{i:03d}.star"))
        for name, array in ("latent.npy", self.latent), ("targets.npy", self.targets):
            with atomic_path(Path(folder, name)) as path:
                np.save(path, array)
        with atomic_path(Path(folder, "report.html")) as path:
            path.write_text(report(self), encoding="utf-8")


def preimage(
    particles: Particles | PathLike,
    latent: Any = None,
    *,
    targets: Any = None,
    states: int = 8,
    mode: str = "linear",
    latent_dim: int | None = None,
    latent_sd: Any = None,
    mask: Any = None,
    sym: str = "C1",
    box: int | None = None,
    pad: int = 2,
    memory: float | str | None = None,
    device: torch.device | str = "cpu",
    seed: Seed = 0,
) -> States:
    """The map at each of `targets`, or at `states` medoids, of a latent that is given or else found from the images.

    `latent` and `targets` are arrays or files. `latent_dim` fixes the number of coordinates that the fit uses, and
    `latent_sd` is the noise of a given latent.
    """
    require_mode(mode)
    stream, seed = Stream(as_particles(particles), box, sym, memory, device), integer_seed(seed)
    lattice, mask, linear = padded(stream, pad), as_mask(mask, stream), mode == "linear"
    given, targets = _tables(latent, targets)
    states = states if targets is None else len(targets)
    rank = max(4, (latent_dim or 0) + 1) if given is None else given.shape[1]
    _check(stream, given, targets, states, rank, latent_dim, latent_sd)
    known = given if given is None or latent_sd is None else posterior_mean(given, latent_sd)
    coarse_box = min(stream.box, max(32, min(48, stream.box // 8 * 2)))
    # Planning refuses what cannot fit, before any image is read.
    local.plan(stream, lattice, states, latent_dim or min(rank, MOST_AXES), linear)
    verdict.plan(stream, coarse_box, states)
    if given is None:
        LowRank.plan(stream, coarse_box, rank)

    coarse = stream.saved(coarse_box)
    consensus, gridded, residuals = _consensus(coarse)
    if known is None:
        by_shell, converged = LowRank(
            coarse, consensus, None if mask is None else resampled(mask, coarse_box), rank, seed
        ).fit()
    else:
        by_shell, converged = known[:, None], True
    latent = by_shell[:, -1].double()
    centre = latent.mean(0)
    by_shell = by_shell - centre.to(by_shell)
    axes = informative_axes(residuals, gridded, by_shell, latent_dim)
    coordinates = (by_shell @ axes.to(by_shell)).double()
    if targets is None:
        rows = medoids(diffusion_map(coordinates[:, -1], seed=seed), states, seed)
        targets = latent[rows if coordinates[rows[0], -1, 0] < coordinates[rows[-1], -1, 0] else rows.flip(0)]
    places = (targets - centre) @ axes
    labels = nearest(coordinates, places)
    # One state has nothing to differ from, so the verdict is then on the two sides of the first coordinate.
    groups = labels if states > 1 else (coordinates[..., 0] > coordinates[:, -1, 0].median()).long()
    judged = verdict.judge(residuals, gridded, groups, max(states, 2), seed)

    fit = local.LocalFit(coordinates, places)
    rungs = fit.choose_rungs(residuals, lattice.shells)
    del coarse, residuals
    maps = list(fit.maps(local.plan(stream, lattice, states, axes.shape[1], linear), rungs, mask))
    result = States(
        maps=maps,
        particles=stream.particles,
        mode=mode,
        latent=(latent if given is None else given).numpy(),
        targets=targets.numpy(),
        axes=axes.numpy(),
        labels=labels[:, -1].numpy(),
        bandwidths=fit.bandwidths(rungs).numpy(),
        verdict=judged,
        confounds=confounds(stream, coordinates[:, -1].numpy()),
        converged=converged,
    )
    for caution in result.cautions() + ([] if judged.accepted else [str(judged)]):
        warnings.warn(caution, ConvergenceWarning if "converge" in caution else TorchcalWarning, stacklevel=2)
    return result


def _consensus(coarse: Stream) -> tuple[list[Tensor], Tensor, Stream]:
    """Each half-set's map, its unpadded grid, and the images less its projections. No state's map contains them."""
    lattice = Lattice(coarse.box, 2)
    (solution,) = Regression(coarse, lattice).solve(unweighted)
    consensus = averages(solution, lattice)
    check_contrast(consensus[0] + consensus[1])
    grids = [lattice.to_grid(volume).to(coarse.device) for volume in consensus]

    def subtract(half: int, batch: Batch) -> Batch:
        return batch._replace(values=batch.values - batch.weights * batch.project(grids[half], 2))

    (unpadded,) = Regression(coarse, Lattice(coarse.box)).solve(unweighted)
    return consensus, torch.cat(unpadded.values), coarse.saved(coarse.box, subtract)


def _tables(latent: Any, targets: Any) -> tuple[Tensor | None, Tensor | None]:
    """If both have the same column names, the targets' columns follow the latent's order."""
    (names, latent), (target_names, targets) = _table(latent, "latent"), _table(targets, "targets")
    if names and len(set(names)) == len(names) and sorted(names) == sorted(target_names or ()):
        targets = targets[:, [target_names.index(name) for name in names]]
    return latent, targets


def _table(source: Any, name: str) -> tuple[Any, Tensor | None]:
    names, values = read_named(source) if isinstance(source, str | os.PathLike) else (column_names(source), source)
    return names, None if values is None else as_latent(values, name).detach().cpu()


def _check(
    stream: Stream, latent: Tensor | None, targets: Tensor | None, states: int, columns: int, dim: int | None, sd: Any
) -> None:
    count = len(stream.particles)
    if (fewest := np.bincount(stream.half).min()) < FEWEST_PARTICLES // 2:
        raise InputError(f"States need {FEWEST_PARTICLES // 2} particles in each half-set, and one has {fewest}.")
    if not 1 <= states <= min(MOST_STATES, count):
        raise InputError(f"The number of states must be from 1 to {min(MOST_STATES, count)}, not {states}.")
    if dim is not None and not 1 <= dim <= min(MOST_DIM, columns):
        raise InputError(f"The latent dimension must be from 1 to {min(MOST_DIM, columns)}, not {dim}.")
    if targets is not None and targets.shape[1] != columns:
        raise InputError(f"The targets have {targets.shape[1]} column(s), and the latent has {columns}.")
    if latent is None:
        if sd is not None:
            raise InputError("The latent's sd goes with a given latent. Those from the images allow for their noise.")
        return
    if len(latent) != count:
        raise InputError(f"The latent has {len(latent)} rows, and {stream.particles.path} has {count} particles.")
    if columns > MOST_COLUMNS:
        raise InputError(f"The latent has {columns} columns, and the limit is {MOST_COLUMNS}.")
    if (distinct := len(latent.unique(dim=0))) < max(2, states if targets is None else 0):
        raise InputError(f"The latent has {distinct} distinct row(s), too few for {states} states.")
    low, high = latent.aminmax(dim=0)
    if (
        targets is not None
        and (far := ((targets - (low + high) / 2).abs() > 1.5 * (high - low) + 1e-6 * high.abs())).any()
    ):
        raise InputError(f"Target {int(far.nonzero()[0, 0]) + 1} is far outside the latent. Are their units the same?")
