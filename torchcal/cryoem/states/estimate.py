"""Conformational states by local-linear pre-image.

Each particle has a point z in a latent space, and a state is the map at one place there, its target. It is found by
regression, in each Fourier voxel, of the particles near the target on [1, z − target]. The intercept is the state.
The slopes take up the motion within the window, which a plain average would blur.

Every decision is made on small copies of the images, in the coarse box. The full ones are read just once more, for the
maps, where the shells beyond the coarse box take the last band and the last window.

1. The consensus map of each half-set, and the residual images that it leaves.
2. The latent: given, or fitted to the images (`latent.lowrank`).
3. A few axes of the latent along which the images change (`latent.axes`). Distances are measured on these.
4. The targets: given, or medoids.
5. The verdict: whether the particles nearest to different targets differ by more than noise (`verdict`).
6. For each state and shell the best width of its window, as a rung on a ladder of widths; and then the maps (`local`).

A latent that was fitted to a shell's noise would sort that noise into false motion. So a fitted latent comes in
several versions, called bands: band s was found without shell s and its neighbours, and serves that shell. The last
band was found from all shells, and is the one that is reported. All bands are coordinates on the same components, so
one set of axes and of targets serves them all. A given latent has one band.
"""

import warnings
from dataclasses import replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent import lowrank
from torchcal.cryoem.latent.axes import MOST_AXES, confounds, informative_axes
from torchcal.cryoem.latent.coarse import Coarse, largest_box, prepare
from torchcal.cryoem.maps import Mask, as_mask, as_particles, padded
from torchcal.cryoem.states import local, verdict
from torchcal.cryoem.states.inputs import Source, check_given, check_sizes, read_tables
from torchcal.cryoem.states.result import States
from torchcal.errors import ConvergenceWarning, InputError, TorchcalWarning
from torchcal.io import PathLike
from torchcal.preimage.latent import diffusion_map, medoids, nearest, posterior_mean
from torchcal.preimage.windows import require_mode
from torchcal.seeds import Seed, integer_seed

# Of a fitted latent. It has a coordinate more than the axes asked for, so that a nuisance need not displace a motion.
_LEAST_RANK = 4
_LAST = -1  # the band that has seen every shell


def preimage(
    particles: Particles | PathLike,
    latent: Source = None,
    *,
    targets: Source = None,
    states: int = 8,
    mode: str = "linear",
    latent_dim: int | None = None,
    latent_sd: ArrayLike | None = None,
    mask: Mask = None,
    sym: str = "C1",
    box: int | None = None,
    pad: int = 2,
    memory: float | str | None = None,
    device: torch.device | str = "cpu",
    seed: Seed = 0,
) -> States:
    """The map at each of some places in a latent space, which is given or else found from the images.

    Args:
        particles: With their poses, or their file.
        latent: (particles, columns), as an array or a file. By default it is found from the images.
        targets: (states, columns): the places, likewise. By default they are medoids of the latent.
        states: The number of those medoids.
        mode: "linear", or "constant" for weighted averages without slopes.
        latent_dim: The number of axes that the fit uses. By default, those on which the images depend.
        latent_sd: The noise of a given latent, which broadcasts to its shape. The fit and the targets are then in
            terms of each particle's posterior mean. The result's `latent` is still the one that was given.
        mask: A file or an array, for the FSC and for a latent that is found from the images.
        sym: The point group, such as "D3".
        box: A smaller box, in pixels, to which the images are downsampled.
        pad: By how much the Fourier grid is oversampled: 1, 2 or 3.
        memory: The budget of each rank, in GB or as text such as "500MB". By default, half of all.
        device: Where the work is done.
        seed: Of the starting points and the permutations.

    Returns:
        The states. It warns if their `verdict` is not `accepted`, or if there is a reason to doubt the latent.
    """
    require_mode(mode)
    is_linear = mode == "linear"
    seed = integer_seed(seed)
    stream = Stream(as_particles(particles), box, sym, memory, device)
    lattice = padded(stream, pad)
    soft_mask = as_mask(mask, stream)
    given, chosen = read_tables(latent, targets, stream.particles.uid)
    count = states if chosen is None else len(chosen)
    columns = max(_LEAST_RANK, (latent_dim or 0) + 1) if given is None else given.shape[1]
    check_sizes(stream, chosen, count, columns, latent_dim)
    known = _known_latent(stream, given, latent_sd, chosen, count)
    coarse_box = largest_box(stream, None, known is None)

    # These plans are not kept. Making one refuses a job that cannot fit in memory, before any image is read.
    local.plan(stream, lattice, count, latent_dim or min(columns, MOST_AXES), is_linear)
    verdict.plan(stream, coarse_box, count)
    if known is None:
        lowrank.plan(stream, coarse_box, columns)

    coarse = prepare(stream, soft_mask, None, known is None)
    embedding = None
    if known is None:
        embedding = lowrank.fit_latent(coarse, columns, seed)
        by_band = embedding.by_band
    else:
        by_band = known[:, None]

    points = by_band[:, _LAST].double()
    centre = points.mean(0)
    centred = by_band - centre.to(by_band)
    axes = informative_axes(coarse, centred, latent_dim)
    coordinates = (centred @ axes.to(centred)).double()  # (particles, bands, axes)

    if chosen is None:
        chosen = points[_medoid_rows(coordinates[:, _LAST], count, seed)]
    places = (chosen - centre) @ axes
    labels = nearest(coordinates, places)
    judged = _judged(coarse, coordinates, labels, count, embedding, seed)

    fit = local.LocalFit(coordinates, places)
    rungs = fit.choose_rungs(coarse.residuals, lattice.shells)
    del coarse  # which frees its temporary files before the large pass
    maps = list(fit.maps(local.plan(stream, lattice, count, axes.shape[1], is_linear), rungs, soft_mask))

    follows = confounds(stream, coordinates[:, _LAST].numpy())
    judged = _with_doubts(judged, follows, embedding is None or embedding.converged)
    _warn(judged)
    return States(
        maps=maps,
        particles=stream.particles,
        mode=mode,
        latent=(points if given is None else given).numpy(),
        targets=chosen.numpy(),
        axes=axes.numpy(),
        labels=labels[:, _LAST].numpy(),
        bandwidths=fit.bandwidths(rungs).numpy(),
        verdict=judged,
        confounds=follows,
    )


def _with_doubts(judged: verdict.Verdict, follows: dict[str, float], converged: bool) -> verdict.Verdict:
    """The tests of the maps, with the reasons to doubt the latent as their messages and notes."""
    notes = [
        f"The latent follows the {name} (correlation {value:.2f}), so the states may differ by {name}, not shape."
        for name, value in follows.items()
    ]
    messages = [] if converged else ["The low-rank fit did not converge, so the latent may be poor."]
    return replace(judged, messages=messages, notes=notes)


def _warn(judged: verdict.Verdict) -> None:
    for note in judged.notes:
        warnings.warn(note, TorchcalWarning, stacklevel=3)
    for message in judged.messages:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if not judged.accepted:
        warnings.warn(str(judged), TorchcalWarning, stacklevel=3)


def _known_latent(
    stream: Stream, given: Tensor | None, sd: ArrayLike | None, targets: Tensor | None, states: int
) -> Tensor | None:
    """A given latent, checked. A noisy one is shrunk to its posterior mean, or the slopes would come out too flat."""
    if given is None:
        if sd is not None:
            raise InputError("The latent's sd goes with a given latent. Those from the images allow for their noise.")
        return None
    check_given(stream, given, targets, states)
    return given if sd is None else as_tensor(posterior_mean(given, sd))


def _medoid_rows(coordinates: Tensor, count: int, seed: int) -> Tensor:
    """Particles that stand for the others. A diffusion map spreads them along a curved path, in order."""
    rows = torch.as_tensor(medoids(diffusion_map(coordinates, seed=seed), count, seed))
    runs_forwards = coordinates[rows[0], 0] < coordinates[rows[-1], 0]
    return rows if runs_forwards else rows.flip(0)


def _judged(
    coarse: Coarse, coordinates: Tensor, labels: Tensor, states: int, embedding: lowrank.Embedding | None, seed: int
) -> verdict.Verdict:
    """The verdict is on plain averages of each target's nearest particles, not on the final maps."""
    if states == 1:  # which has nothing to differ from, so the two sides of the first axis are compared
        labels = (coordinates[..., 0] > coordinates[:, _LAST, 0].median()).long()
    return verdict.judge(coarse, labels, max(states, 2), embedding, seed)
