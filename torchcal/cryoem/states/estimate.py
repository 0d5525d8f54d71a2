"""Conformational states by local-linear pre-image.

Each particle has a point z in a latent space, and a state is the map at one place there, its target. It is found by
regression, in each Fourier voxel, of the particles near the target on [1, z − target]. The intercept is the state.
The slopes take up the motion within the window, which a plain average would blur.

Every decision is made on small copies of the images, in the coarse box. The full ones are read just once more, for the
maps, where the shells beyond the coarse box take the last band and the last window.

1. The consensus, and the residual images that it leaves (`latent.coarse`).
2. The latent, from its `source`, and its components, on which distances are measured (`space`).
3. The density of the particles and their classes (`populations`), and the states' `targets`.
4. The verdict: whether the particles nearest to different targets differ by more than noise (`verdict`).
5. For each state and shell the best width of its window, as a rung on a ladder of widths (`local`).
6. Where it moves: the `components`, and a coarse `series` along the first.
7. The maps (`local`).
"""

import warnings
from dataclasses import replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.cryoem.files.particles import Particles
from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent.axes import confounds
from torchcal.cryoem.latent.coarse import Coarse, largest_box, prepare
from torchcal.cryoem.maps import Mask, as_mask, as_particles, padded
from torchcal.cryoem.states import local, verdict
from torchcal.cryoem.states.components import find_components
from torchcal.cryoem.states.inputs import Table, as_given, check_sizes, check_targets, read_tables
from torchcal.cryoem.states.model import StateModel, as_model, check_length, fingerprints, in_order_of
from torchcal.cryoem.states.populations import find_populations
from torchcal.cryoem.states.result import States
from torchcal.cryoem.states.series import Trajectory, route_of
from torchcal.cryoem.states.source import LatentSource
from torchcal.cryoem.states.space import LAST, Space
from torchcal.cryoem.states.targets import USUAL_STATES, default_targets, given_targets
from torchcal.errors import ConvergenceWarning, InputError, TorchcalWarning
from torchcal.io import PathLike
from torchcal.preimage.latent import nearest
from torchcal.preimage.windows import require_mode
from torchcal.seeds import Seed, integer_seed


def preimage(
    particles: Particles | PathLike,
    latent: Table = None,
    *,
    independent: bool = False,
    model: StateModel | PathLike | None = None,
    targets: Table = None,
    states: int | None = None,
    mode: str = "linear",
    latent_dim: int | None = None,
    latent_sd: ArrayLike | None = None,
    resolution: float | None = None,
    mask: Mask = None,
    sym: str | None = None,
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
        independent: Declares that the given latent was not fitted to these images, as a time or a dose is not.
            Otherwise a latent is also found from the images, as cross-validated evidence for the verdict.
        model: The `model` of earlier states of these particles, or its file. It takes the place of the fit.
        targets: (states, columns): the states' places, as an array or a file. By default they are medoids.
        states: The number of those. By default 8, or one for each class if the particles fall into compact classes.
        mode: "linear", or "constant" for weighted averages without slopes.
        latent_dim: The number of components. By default, those on which the images depend.
        latent_sd: The noise of a given latent, which broadcasts to its shape. The fit and the targets are then in
            terms of each particle's posterior mean. The result's `latent` is still the one that was given.
        resolution: In Å: the finest detail that the latent and the verdict use. By default, where the signal ends.
        mask: A file or an array, for the FSC and for the latent. By default the latent's is made from the consensus.
        sym: The point group, such as "D3". By default "C1", or the model's.
        box: A smaller box, in pixels, to which the images are downsampled.
        pad: By how much the Fourier grid is oversampled: 1, 2 or 3.
        memory: The budget of each rank, in GB or as text such as "500MB". By default, half of all.
        device: Where the work is done.
        seed: Of the starting points and the permutations.

    Returns:
        The states. It warns if their `verdict` is not `accepted`, or if there is a reason to doubt the latent.

    Example:
        ```python
        states = tc.cryoem.preimage("Refine3D/job042/run_data.star", box=128)
        print(states.verdict)
        states.save("states")
        ```
    """
    require_mode(mode)
    is_linear = mode == "linear"
    seed = integer_seed(seed)
    particles = as_particles(particles)
    values, chosen = read_tables(latent, targets, particles.uid)
    if model is None:
        source = LatentSource(as_given(particles, values, latent_sd, independent), independent, latent_dim, resolution)
        sym = "C1" if sym is None else sym
    else:
        _refuse_beside_a_model(latent=latent, latent_dim=latent_dim, latent_sd=latent_sd, resolution=resolution)
        _refuse_beside_a_model(independent=independent or None)
        model = as_model(model)
        particles = in_order_of(model, particles)
        source = LatentSource.of_model(model.space, model.resolution)
        sym = model.sym if sym is None else sym
    stream = Stream(particles, box, sym, memory, device)
    if model is not None:
        check_length(model, stream)
    lattice = padded(stream, pad)
    soft_mask = as_mask(mask, stream)
    _check_job(stream, lattice, source, chosen, states, is_linear)

    coarse = prepare(stream, soft_mask, source.resolution, fitted=not source.independent)
    space = source.space(coarse, seed)
    populations = find_populations(space.measured(), space.weights.numpy(), space.others().numpy())
    if chosen is None:
        chosen, labels = default_targets(space, populations, states, seed)
    else:
        labels = given_targets(space, chosen).labels
    places = space.places(chosen)
    follows = confounds(stream, space.coordinates[:, LAST].numpy())
    judged = _with_doubts(_judged(coarse, space, places, seed), space, follows)

    fit = local.LocalFit(space.coordinates, places, space.weights)
    rungs = fit.choose_rungs(coarse.residuals, lattice.shells)
    windows = rungs.median(0).values
    learnt = StateModel(space, chosen, windows, fingerprints(particles), stream.length, sym, source.resolution)
    components = find_components(coarse.images, space, stream.box)
    preview = _preview(coarse, learnt)
    del coarse  # which frees its temporary files before the large pass

    plan = local.plan(stream, lattice, len(places), places.shape[1], is_linear)
    consensus, *maps = fit.maps(plan, rungs, soft_mask, space.may_sort_noise)
    _warn(judged)
    return States(
        maps=maps,
        particles=particles,
        mode=mode,
        latent=space.reported.numpy(),
        latent_sd=None if space.reported_sd is None else space.reported_sd.numpy(),
        targets=chosen.numpy(),
        axes=space.axes.numpy(),
        labels=labels.numpy(),
        bandwidths=fit.bandwidths(rungs).numpy(),
        verdict=judged,
        confounds=follows,
        populations=populations,
        consensus=consensus,
        components=components,
        trajectory=preview,
        model=learnt,
    )


def _refuse_beside_a_model(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"A saved model has its latent already, so '{name}' cannot be given with it.")


def _check_job(
    stream: Stream, lattice: Lattice, source: LatentSource, targets: Tensor | None, states: int | None, is_linear: bool
) -> None:
    """Refuses bad sizes, and a job that cannot fit in memory, before any image is read."""
    count = USUAL_STATES if states is None else states
    count = count if targets is None else len(targets)
    check_sizes(stream, count, source.columns, source.dim)
    check_targets(targets, states, source.columns, source.values)
    coarse_box = largest_box(stream, source.resolution, fitted=not source.independent)
    local.plan(stream, lattice, count, source.most_components, is_linear)
    verdict.plan(stream, coarse_box, count)
    source.plan(stream, coarse_box)


def _judged(coarse: Coarse, space: Space, places: Tensor, seed: int) -> verdict.Verdict:
    """The verdict is on plain averages of each target's nearest particles, not on the final maps."""
    coordinates = space.coordinates
    if len(places) == 1:  # which has nothing to differ from, so the two sides of the first axis are compared
        labels = (coordinates[..., 0] > coordinates[:, LAST, 0].median()).long()
    else:
        labels = nearest(coordinates, places)
    return verdict.judge(coarse, labels, max(len(places), 2), space.embedding, seed)


def _with_doubts(judged: verdict.Verdict, space: Space, follows: dict[str, float]) -> verdict.Verdict:
    """The tests of the maps, with the reasons to doubt the latent as their messages and notes."""
    notes = [
        f"The latent follows the {name} (correlation {value:.2f}), so the states may differ by {name}, not shape."
        for name, value in follows.items()
    ]
    has_converged = space.embedding is None or space.embedding.converged
    messages = [] if has_converged else ["The low-rank fit did not converge, so the latent may be poor."]
    return replace(judged, messages=[*judged.messages, *messages], notes=[*judged.notes, *notes])


def _warn(judged: verdict.Verdict) -> None:
    for note in judged.notes:
        warnings.warn(note, TorchcalWarning, stacklevel=3)
    for message in judged.messages:
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if not judged.accepted:
        warnings.warn(str(judged), TorchcalWarning, stacklevel=3)


def _preview(coarse: Coarse, model: StateModel) -> Trajectory:
    """The trajectory along the first component, in the coarse box, where it costs little."""
    return route_of(model).maps(coarse.images, Lattice(coarse.images.box, 2), None)
