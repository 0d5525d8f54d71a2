"""The directions of a latent space along which the images change, and what else a latent may follow."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot
from torchcal.cryoem.imaging.regression import Regression
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent.coarse import Coarse

MOST_AXES = 4
_SIGNIFICANT = 4.0  # in sd, above the largest eigenvalue that noise is expected to give
_LEAST_EFFECT = 0.05  # of the strongest axis's. A weaker one would cost a slope in each voxel, and gain little
_NARROWING = 2 / 3  # of the last shell, from one search to the next, which keeps a third of the voxels
_FEWEST_SHELLS = 6  # in a narrowed search, so that its noise is a sum over enough voxels to be normal
_CONFOUNDED = 0.3  # a multiple correlation
_MOST_GROUPS = 200  # of optics, in the search for a confound
_SAMPLE = 20_000  # particles in that search, which fix a correlation to 0.007


class _Ranking(NamedTuple):
    """Directions of the whitened latent, by the signal that they explain."""

    effects: Tensor  # strongest first
    directions: Tensor  # a column for each
    found: int  # how many of them stand out of the noise


def informative_axes(coarse: Coarse, latent: Tensor, dim: int | None) -> Tensor:
    """A matrix that takes the centred latent, (particles, bands, columns), to a few coordinates of equal effect.

    The residual images are regressed on the whitened columns in each half-set. The products of the two sets of slopes
    hold no noise on average, and their eigenvectors rank directions by the signal that they explain. So the units and
    the order of the columns do not matter, and a column of noise or of mere contrast widens no window.
    """
    z = latent[:, -1].double()
    scale = z.std(0).clamp(min=1e-300)
    variances, vectors = torch.linalg.eigh((z / scale).T @ (z / scale) / len(z))
    varies = variances > 1e-9 * variances[-1]
    whiten = vectors[:, varies] / variances[varies].sqrt() / scale[:, None]
    effects, directions, found = _best_ranking(coarse, _slopes(coarse, latent, whiten))
    if not found:  # choosing by noise would bias the verdict, so take the columns of greatest spread
        return torch.linalg.eigh(z.T @ z)[1].flip(1)[:, : min(dim or 2, len(effects))]
    lengths = (effects / effects[0]).clamp(min=_LEAST_EFFECT).sqrt()
    axes = (whiten @ directions * lengths)[:, : dim or min(found, MOST_AXES)]
    # Each axis runs the way of the column that it follows most.
    loading = (z / scale).T @ (z @ axes)
    return axes * loading.gather(0, loading.abs().argmax(0, keepdim=True)).sign()


def _slopes(coarse: Coarse, latent: Tensor, whiten: Tensor) -> Tensor:
    """(2, columns, voxels...): each half-set's change of shape along the white columns, of one size in all shells."""
    lattice = Lattice(coarse.residuals.box)
    spectra = Spectra(lattice.box)

    def tables(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
        white = (latent[rows].double() @ whiten[:, systems])[..., None]
        return white, torch.ones_like(white)

    solutions = Regression(coarse.residuals, lattice, whiten.shape[1]).solve(tables, lattice.bands(latent.shape[1]))
    rooted = (torch.cat(values) * torch.stack(weights).sqrt() for values, weights in solutions)
    slopes = torch.stack([coarse.shape_of(slope) for slope in rooted], 1)
    power = spectra.sums(dot(slopes, slopes)).mean((0, 1)) / spectra.counts
    power[0] = power[coarse.last_shell + 1 :] = 0
    return slopes * spectra.spread(torch.where(power > 0, power.rsqrt(), 0))


def _best_ranking(coarse: Coarse, slopes: Tensor) -> _Ranking:
    """From all shells, or from the lower ones if those show more directions.

    The high shells have most of the voxels, and their noise would drown a change that shows only at low resolution.
    """
    shell = Spectra(coarse.residuals.box).shell
    # The mask ties neighbouring voxels together, and symmetry its mates, which raises the variance of a sum over them.
    mask = coarse.rigid_span.mask
    tied = 2 * len(coarse.residuals.symmetry) * float(mask.pow(4).mean() / mask.square().mean() ** 2)
    ends = [coarse.last_shell]
    while (end := round(_NARROWING * ends[-1])) >= _FEWEST_SHELLS:
        ends.append(end)
    return max((_ranking(slopes[:, :, shell <= end], tied) for end in ends), key=lambda ranking: ranking.found)


def _ranking(slopes: Tensor, tied: float) -> _Ranking:
    """`tied` is the variance of a sum over the voxels, over that which it would have if they were independent."""
    first, second = torch.view_as_real(slopes).flatten(2).double()
    effects, directions = (part.flip(-1) for part in torch.linalg.eigh((first @ second.T + second @ first.T) / 2))
    chance = (tied * (first - second).pow(4).sum(1).mean() / 12).sqrt()  # for normal noise, E(a − b)⁴ = 12 E a²b²
    needed = max((_SIGNIFICANT + (2 * len(effects)) ** 0.5) * chance, _LEAST_EFFECT * effects[0])
    return _Ranking(effects, directions, int((effects > needed).sum()))


def confounds(stream: Stream, coordinates: np.ndarray) -> dict[str, float]:
    """The multiple correlation of the worst coordinate with pose, defocus and optics group, where it is high."""
    rows = np.random.default_rng(0).permutation(len(coordinates))[:_SAMPLE]
    rotation = stream.rotation[rows]
    z = coordinates[rows] - coordinates[rows].mean(0)
    view = [
        rotation[:, 2, axes].prod(1) for n in (3, 4) for axes in itertools.combinations_with_replacement(range(3), n)
    ]
    defocus = stream.particles.column("rlnDefocusU", 0)[rows] / 1e4
    groups = stream.particles.optics_row[rows]
    candidates = {
        "pose": [*rotation.reshape(-1, 9).T, *view],
        "defocus": [defocus, defocus**2],
        "optics group": [groups == group for group in np.unique(groups)[1:_MOST_GROUPS]],
    }
    found = {}
    for name, features in candidates.items():
        design = np.column_stack([np.ones(len(z)), *features])
        explained = (design @ np.linalg.lstsq(design, z)[0]).var(0) / z.var(0).clip(1e-300)
        chance = (len(features) + 5 * np.sqrt(2 * len(features))) / len(z)
        if explained.max() > max(_CONFOUNDED**2, chance):
            found[name] = float(np.sqrt(explained.max()))
    return found
