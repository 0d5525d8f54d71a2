"""Latent coordinates: their noise, their diffusion map, and representative points. Nothing here is N by N."""

from numbers import Integral

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_tensor, in_kind_of
from torchcal.errors import InputError
from torchcal.io.frames import real_tensor
from torchcal.seeds import Seed, torch_generator

_LANDMARKS = 512
_CHUNK = 4096  # points whose distances are held at once
_STARTS = 4  # of k-means, of which the best is kept
_MOST_STEPS = 50  # of each


def as_latent(latent: ArrayLike, name: str = "latent") -> Tensor:
    """Finite coordinates of shape (n, d). A vector is one coordinate."""
    z = real_tensor(latent, f"The {name}")
    z = z[:, None] if z.ndim == 1 else z
    if z.ndim != 2 or z.numel() == 0:
        raise InputError(f"The {name} must have a row for each point and a column for each coordinate: {(*z.shape,)}.")
    if not z.isfinite().all():
        raise InputError(f"Row {int((~z.isfinite()).nonzero()[0, 0]) + 1} of the {name} is not finite.")
    return z


def posterior_mean(latent: ArrayLike, sd: ArrayLike) -> Numbers:
    """E[z | z + noise] for a normal z with the moments of `latent`, (n, d). The noise's `sd` broadcasts to it.

    A regression on noisy coordinates has flattened slopes; one on their posterior mean does not.
    """
    z = as_latent(latent)
    sd = as_tensor(sd)
    try:
        variance = (sd[:, None] if sd.shape == (len(z),) else sd).to(z).square().expand_as(z)
    except RuntimeError:
        raise InputError(f"The latent's sd has shape {(*sd.shape,)}, and the latent {(*z.shape,)}.") from None
    if not (sd.isfinite() & (sd >= 0)).all():
        raise InputError("The latent's sd must be finite and not negative.")
    mean = z.mean(0)
    scale = torch.where(z.std(0) > 0, z.std(0), 1)
    u = (z - mean) / scale
    variance = variance / scale**2
    values, vectors = torch.linalg.eigh(u.T @ u / len(u) - variance.mean(0).diag())
    if values.max() <= 0:
        raise InputError("The latent's stated sd is as large as its whole spread, which leaves no signal.")
    prior = (vectors * values.clamp(min=1e-9)) @ vectors.T
    return in_kind_of(mean + scale * (torch.linalg.solve(prior + variance.diag_embed(), u) @ prior), latent)


def diffusion_map(latent: ArrayLike, dim: int = 8, seed: Seed = 0) -> Numbers:
    """The coordinates λₖψₖ of a random walk on landmarks, extended to all points (Coifman and Lafon, 2006).

    Args:
        latent: (n, d)
        dim: How many coordinates to return.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
    """
    if not isinstance(dim, Integral) or dim < 1:
        raise InputError(f"dim is a whole number of coordinates, 1 or more, not {dim!r}.")
    z = as_latent(latent).detach()
    landmarks = z[torch.randperm(len(z), generator=torch_generator(seed))[:_LANDMARKS]]
    squares = torch.cdist(landmarks, landmarks).square()
    if not squares.any():
        return in_kind_of(z.new_zeros(len(z), 1), latent)
    epsilon = squares[squares > 1e-12 * squares.max()].median() / 2
    kernel = torch.exp(-squares / epsilon)
    root_degree = kernel.sum(1).sqrt()
    # Without its stationary mode, which would mix with those of separate clusters.
    walk = kernel / root_degree.outer(root_degree) - root_degree.outer(root_degree) / kernel.sum()
    values, vectors = (part[..., -dim:].flip(-1) for part in torch.linalg.eigh(walk))
    modes = vectors / root_degree[:, None] * kernel.sum().sqrt() * (values > 1e-9)
    steps = (torch.softmax(-torch.cdist(chunk, landmarks).square() / epsilon, 1) for chunk in z.split(_CHUNK))
    return in_kind_of(torch.cat([step @ modes for step in steps]), latent)


def medoids(points: ArrayLike, count: int, seed: Seed = 0) -> Numbers:
    """Which rows of `points`, (N, d), are `count` medoids under the squared distance, in order of the first coordinate.

    That medoid of a cluster is the member nearest its mean, so an iteration costs N · count. `seed` decides the start.
    """
    z = as_latent(points).detach()
    generator = torch_generator(seed)
    distinct = len(z.unique(dim=0))
    if not isinstance(count, Integral) or not 1 <= count <= distinct:
        raise InputError(f"Cannot choose {count} states from {distinct} distinct latent points.")
    sample = z[torch.randperm(len(z), generator=generator)[: 8 * _CHUNK]]
    sample = sample if len(sample.unique(dim=0)) >= count else z
    centres = min((_cluster(sample, count, generator) for _ in range(_STARTS)), key=lambda result: result[0])[1]
    rows = torch.stack([(z - centre).square().sum(1).argmin() for centre in centres])
    return in_kind_of(rows[z[rows, 0].argsort()], points)


def nearest(points: Tensor, targets: Tensor) -> Tensor:
    return torch.cat([torch.cdist(chunk, targets).argmin(-1) for chunk in points.split(_CHUNK)])


def _cluster(z: Tensor, count: int, generator: torch.Generator) -> tuple[float, Tensor]:
    """Lloyd's iteration from a k-means++ start: the cost, and the centres."""
    centres = z[:0]
    squares = z.new_full([len(z)], 1e30)
    for _ in range(count):
        centres = torch.cat([centres, z[torch.multinomial(squares.cpu(), 1, generator=generator)]])
        squares = torch.minimum(squares, (z - centres[-1]).square().sum(1))
    for _ in range(_MOST_STEPS):
        previous = centres
        labels = nearest(z, centres)
        sizes = labels.bincount(minlength=count)[:, None]
        centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add(0, labels, z) / sizes, centres)
        if torch.equal(previous, centres):
            break
    return float((z - centres[labels]).square().sum()), centres
