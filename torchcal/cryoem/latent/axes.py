"""The directions of a latent space along which the images change, and what else a latent may follow."""

import itertools

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot
from torchcal.cryoem.imaging.regression import Regression
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent.coarse import Coarse

MOST_AXES = 4
_MOST_GROUPS = 200  # of optics, in the search for a confound


def informative_axes(coarse: Coarse, latent: Tensor, dim: int | None) -> Tensor:
    """A matrix that takes the centred latent, (particles, bands, columns), to a few coordinates of equal effect.

    The residual images are regressed on the whitened columns in each half-set. The products of the two sets of slopes
    hold no noise on average, and their eigenvectors rank directions by the signal that they explain. So the units and
    the order of the columns do not matter, and a column of noise or of mere contrast widens no window.
    """
    residuals = coarse.residuals
    z = latent[:, -1].double()
    lattice = Lattice(residuals.box)
    scale = z.std(0).clamp(min=1e-300)
    variances, vectors = torch.linalg.eigh((z / scale).T @ (z / scale) / len(z))
    varies = variances > 1e-9 * variances[-1]
    whiten = vectors[:, varies] / variances[varies].sqrt() / scale[:, None]

    def tables(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
        white = (latent[rows].double() @ whiten[:, systems])[..., None]
        return white, torch.ones_like(white)

    band = torch.arange(lattice.shells).clamp(max=latent.shape[1] - 1)
    solutions = Regression(residuals, lattice, whiten.shape[1]).solve(tables, band)
    spectra = Spectra(residuals.box)
    rooted = (torch.cat(values) * torch.stack(weights).sqrt() for values, weights in solutions)
    slopes = torch.stack([coarse.shape_of(slope) for slope in rooted], 1)
    power = spectra.sums(dot(slopes, slopes)).mean((0, 1)) / spectra.counts
    power[0] = power[coarse.last_shell + 1 :] = 0
    slopes = slopes * spectra.spread(torch.where(power > 0, power.rsqrt(), 0))
    first, second = torch.view_as_real(slopes).flatten(2).double()
    effects, directions = (part.flip(-1) for part in torch.linalg.eigh((first @ second.T + second @ first.T) / 2))
    # The mask ties neighbouring voxels together, and symmetry its mates, which raises the variance of a sum over them.
    mask = coarse.rigid_span.mask
    tied = 2 * len(residuals.symmetry) * mask.pow(4).mean() / mask.square().mean() ** 2
    chance = (tied * (first - second).pow(4).sum(1).mean() / 12).sqrt()  # for normal noise, E(a − b)⁴ = 12 E a²b²
    found = int((effects > max((4 + (2 * len(effects)) ** 0.5) * chance, 0.05 * effects[0])).sum())
    if not found:  # choosing by noise would bias the verdict, so take the columns of greatest spread
        return torch.linalg.eigh(z.T @ z)[1].flip(1)[:, : min(dim or 2, len(effects))]
    axes = (whiten @ directions * (effects / effects[0]).clamp(min=0.05).sqrt())[:, : dim or min(found, MOST_AXES)]
    # Each axis runs the way of the column that it follows most.
    loading = (z / scale).T @ (z @ axes)
    return axes * loading.gather(0, loading.abs().argmax(0, keepdim=True)).sign()


def confounds(stream: Stream, coordinates: np.ndarray) -> dict[str, float]:
    """The multiple correlation of the worst coordinate with pose, defocus and optics group, where it is above 0.3."""
    rows = np.random.default_rng(0).permutation(len(coordinates))[:20000]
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
        if explained.max() > max(0.3**2, chance):
            found[name] = float(np.sqrt(explained.max()))
    return found
