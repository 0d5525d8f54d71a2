"""Where the molecule moves: the change of the map along each coordinate, and the variance that these explain."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice, Spectra, wiener
from torchcal.cryoem.imaging.regression import Regression, Solution
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.states.local import RIDGE
from torchcal.cryoem.states.space import LAST, Space

_SPECTRUM = 8  # the most directions whose variance is measured


@dataclass(eq=False, repr=False)
class Components:
    """The images regressed on each coordinate. They end at the last shell that the latent saw.

    Args:
        volumes: (components, box, box, box): the change of the map for one sd of each, filtered by its FSC.
        variance: (box, box, box): the variance of the map that they explain, from the products of their half-maps.
        spectrum: The mean of that variance over the box for each, and then for other directions of the latent.
        fsc: (components, shells): between their half-maps.
    """

    volumes: np.ndarray
    variance: np.ndarray
    spectrum: np.ndarray
    fsc: np.ndarray

    def __len__(self) -> int:
        return len(self.volumes)

    def __repr__(self) -> str:
        return f"{len(self)} component(s), of variance {', '.join(f'{v:.3g}' for v in self.spectrum[: len(self)])}"


def find_components(images: Stream, space: Space, box: int) -> Components:
    """The regressors are uncorrelated, so each has a regression of its own. `box` is that of the result.

    Residuals would serve less well: the contrast and the alignment that were fitted to them took part of the motion.
    """
    columns, count = space.axes.shape
    source, to_latent = space.held_out()
    points = source[:, LAST].double()
    centre = points.mean(0)
    weights = space.weights
    directions = _uncorrelated(points, to_latent @ torch.cat([space.axes, torch.eye(columns).to(points)], 1), count)
    lattice = Lattice(images.box, 2)
    spectra = Spectra(images.box)

    def tables(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
        u = (source[rows] - centre) @ directions[:, systems]
        moments = weights[rows, None, None, None] * torch.stack([torch.ones_like(u), u, u**2], -1)
        return moments[..., :2], moments

    def slopes(solution: Solution) -> Tensor:
        halves = zip(*solution, strict=True)
        return torch.stack([lattice.to_map(values[-1] * lattice.observed(weight)) for values, weight in halves])

    band = lattice.bands(source.shape[1])
    solutions = Regression(images, lattice, directions.shape[1], terms=2, kept=2).solve(tables, band, RIDGE)
    first, second = spectra.of(torch.stack([slopes(solution) for solution in solutions], 1))
    fsc = spectra.fsc(first, second)
    first, second = (spectra.volume(half * spectra.spread(wiener(fsc))) for half in (first, second))
    spectrum = (first * second).mean((1, 2, 3))

    volumes = torch.empty(count, box, box, box, dtype=torch.float32)
    variance = torch.zeros_like(volumes[0])
    for volume, *halves in zip(volumes, first, second, strict=False):
        one, other = (_enlarged(half, box) for half in halves)
        variance.addcmul_(one, other)
        torch.lerp(one, other, 0.5, out=volume)
    spectrum = torch.cat([spectrum[:count], spectrum[count:].sort(descending=True).values])
    return Components(volumes.numpy(), variance.relu_().numpy(), spectrum.numpy(), fsc[:count].numpy())


def _uncorrelated(values: Tensor, directions: Tensor, kept: int) -> Tensor:
    """Each of the `directions` less the earlier ones, and scaled so that the `values` have unit variance along it.

    One of which nothing is left is dropped, or is zero if it is among the first `kept`.
    """
    covariance = torch.atleast_2d(values.T.cov())
    found: list[Tensor] = []
    for i, direction in enumerate(directions.T):
        rest = direction - sum(earlier * (earlier @ covariance @ direction) for earlier in found)
        if (variance := rest @ covariance @ rest) > 1e-8 * (direction @ covariance @ direction):
            found.append(rest / variance.sqrt())
        elif i < kept:
            found.append(torch.zeros_like(rest))
    return torch.stack(found[:_SPECTRUM], 1)


def _enlarged(volume: Tensor, box: int) -> Tensor:
    """The same field of view and grey values on more voxels, by padding the spectrum."""
    if box == len(volume):
        return volume
    k = torch.arange(-((len(volume) - 1) // 2), (len(volume) + 1) // 2)
    kept = k[:, None], k, slice(int(k[-1]) + 1)
    spectrum = torch.zeros(box, box, box // 2 + 1, dtype=torch.complex64)
    spectrum[kept] = torch.fft.rfftn(torch.fft.ifftshift(volume), norm="forward")[kept]
    return torch.fft.fftshift(torch.fft.irfftn(spectrum, [box] * 3, norm="forward"))
