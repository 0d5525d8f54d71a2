"""What the consensus explains, on small copies of the images."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.regression import Regression, averages, unweighted
from torchcal.cryoem.imaging.stream import Batch, Stream
from torchcal.cryoem.maps import check_contrast, resampled


@dataclass(frozen=True)
class Nuisances:
    """How the particles differ, other than in shape."""

    contrast: Tensor  # (particles,), about 1
    junk: Tensor  # (particles,): the probability that the image is not of this molecule
    angle_sd: float  # of the poses' errors about each axis, in degrees
    shift_sd: float  # and along each axis, in Å


@dataclass(frozen=True)
class Coarse:
    images: Stream
    maps: list[Tensor]
    grids: Tensor
    mask: Tensor | None
    residuals: Stream
    nuisances: Nuisances


def largest_box(stream: Stream, resolution: float | None, fitted: bool) -> int:
    """The most that `prepare` may choose, for plans of memory. `fitted` says whether `fit_latent` will follow."""
    return min(stream.box, int(np.clip(stream.box // 8 * 2, 32, 48)))


def prepare(stream: Stream, mask: Tensor | None, resolution: float | None, fitted: bool) -> Coarse:
    coarse = stream.saved(largest_box(stream, resolution, fitted))
    padding = 2
    lattice = Lattice(coarse.box, padding)
    (solution,) = Regression(coarse, lattice).solve(unweighted)  # one regression, so one solution
    maps = averages(solution, lattice)
    check_contrast(maps[0] + maps[1])
    padded_grids = [lattice.to_grid(volume).to(coarse.device) for volume in maps]

    def less_its_projection(half: int, batch: Batch) -> Batch:
        return batch._replace(values=batch.values - batch.weights * batch.project(padded_grids[half], padding))

    (unpadded,) = Regression(coarse, Lattice(coarse.box)).solve(unweighted)
    ones = torch.ones(len(stream.particles), dtype=torch.float64)
    return Coarse(
        coarse,
        maps,
        torch.cat(unpadded.values),
        None if mask is None else resampled(mask, coarse.box),
        coarse.saved(coarse.box, less_its_projection),
        Nuisances(ones, 0 * ones, 0.0, 0.0),
    )
