"""The local fit of each state: its bandwidth in each shell, and its maps."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot, wiener
from torchcal.cryoem.imaging.regression import Regression, Solution, averages
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.maps import Map
from torchcal.preimage.windows import Windows, ladder, widening_path

# On the slopes alone, relative to the variance of the coordinates in the window.
RIDGE = 0.01
# Of junk, so that a state which is so unlike the consensus as to pass for junk still has a map of its own.
_LEAST_WEIGHT = 0.02
# The trilinear stencil keeps (2/3)³ of the noise of unpadded voxels, and a finished map keeps the 0.68 in its sphere.
_UNSMOOTHED = 0.68 / (2 / 3) ** 3


def plan(stream: Stream, lattice: Lattice, states: int, dim: int, linear: bool) -> Regression:
    """The consensus is fitted in the same pass, as one more state."""
    held = (12 * (states + 1) + 4 * (dim + 1) + 80) * lattice.box**3
    return Regression(stream, lattice, states + 1, 1 + dim if linear else 1, int(linear), held)


class LocalFit:
    """Windows around `targets` in `coordinates`, (particles, bands, d), of which the last band serves higher shells.

    `weights` are the probabilities that the particles are no junk.
    """

    def __init__(self, coordinates: Tensor, targets: Tensor, weights: Tensor) -> None:
        self.coordinates = coordinates
        self.weights = weights.clamp(min=_LEAST_WEIGHT)
        self.targets = targets
        self.radius, self.spread = ladder(coordinates, targets)

    def choose_rungs(self, residuals: Stream, shells: int) -> Tensor:
        """For each state and shell, the window in which the linear fit has the least estimated error.

        Both modes use it, so that they differ in the slopes alone. Shells beyond `residuals` keep the last window.
        """
        bands, states, rungs = self.radius.shape
        lattice = Lattice(residuals.box)
        windows = Windows(self.targets.repeat_interleave(rungs, 0), self.radius.flatten(1), self.spread.flatten(1))
        regression = Regression(residuals, lattice, states * rungs, 1 + self.targets.shape[1], 1)
        solutions = self._solve(regression, windows, torch.arange(bands), lattice.bands(bands), both=False)
        paths = [widening_path(self._risk(list(islice(solutions, rungs)), lattice)) for _ in range(states)]
        # Shell 0 is a single voxel, and the last is only partly covered.
        return torch.stack(paths)[:, (torch.arange(shells) - 1).clamp(0, lattice.shells - 3)]

    def _risk(self, rungs: list[Solution], lattice: Lattice) -> Tensor:
        """Bias² + variance for each shell and rung, in units of the noise.

        The narrowest linear fit is noisy but nearly unbiased. The product of the two half-sets' differences from it
        estimates the bias², and the difference between the half-sets the variance.
        """
        average, intercept = torch.stack([torch.stack(rung.values) for rung in rungs]).permute(2, 1, 0, 3, 4, 5)
        first, second = rungs[0].weights
        weight = first * second / (first + second).clamp(min=1e-30)

        def inner(a: Tensor, b: Tensor) -> Tensor:
            return lattice.sums(weight * dot(a, b))

        a, b = correction = intercept - average
        agreement = 2 * inner(a, b) / (inner(a, a) + inner(b, b)).clamp(min=1e-300)
        estimate = average + correction * lattice.spread(wiener(agreement))
        difference = estimate[0] - estimate[1]
        variance = inner(difference, difference) / 4
        risk = inner(*(estimate - intercept[:, :1])) + _UNSMOOTHED * variance
        return (risk * lattice.counts / variance[0].clamp(min=1e-100)).T[1:-1]

    def bandwidths(self, rungs: Tensor) -> Tensor:
        return self.radius[-1].gather(1, rungs)

    def solutions(self, regression: Regression, rungs: Tensor) -> Iterator[Solution]:
        """That of the consensus, whose window has no edge, and then the states', in the windows `rungs`.

        `rungs` is (states, shells). Shells that agree in everything share a band of the tables.
        """
        version = regression.lattice.bands(len(self.radius))
        bands, band = torch.cat([version[None], rungs]).T.unique(dim=0, return_inverse=True)
        chosen = bands[:, :1], torch.arange(len(rungs)), bands[:, 1:]
        radius, spread = (pad(sizes[chosen], (1, 0), value=torch.inf) for sizes in (self.radius, self.spread))
        windows = Windows(pad(self.targets, (0, 0, 1, 0)), radius, spread)
        return self._solve(regression, windows, bands[:, 0], band, both=True)

    def maps(self, regression: Regression, rungs: Tensor, mask: Tensor | None, may_sort_noise: bool) -> Iterator[Map]:
        """The consensus, and then each state. If the latent `may_sort_noise`, the consensus vouches for their FSC."""
        lattice = regression.lattice
        spectra = Spectra(lattice.box)
        consensus: _Agreement | None = None
        for solution in self.solutions(regression, rungs):
            first, second, whole = _estimates(solution, lattice, spectra, has_slopes=consensus is not None)
            del solution
            fsc = reliability = spectra.masked_fsc(first, second, mask)
            halves = [spectra.volume(half) for half in (first, second)]
            agreement = _Agreement(fsc, _power(halves, mask, spectra) if may_sort_noise else fsc)
            if consensus is None:
                consensus = agreement
            elif may_sort_noise:
                fsc, reliability = agreement.vouched_by(consensus)
            whole *= spectra.spread(wiener(reliability).index_fill(0, torch.tensor(0), 1))
            volume, half1, half2 = (volume.numpy() for volume in (spectra.volume(whole), *halves))
            yield Map(volume, half1, half2, fsc.numpy(), regression.stream.pixel_size)

    def _solve(
        self, regression: Regression, windows: Windows, versions: Tensor, band: Tensor, both: bool
    ) -> Iterator[Solution]:
        def tables(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
            some = Windows(windows.targets[systems], windows.radius[:, systems], windows.spread[:, systems])
            data, density = some.tables(self.coordinates[rows][:, versions], regression.terms > 1)
            weights = self.weights[rows, None, None, None]
            return weights * data, weights * density

        return regression.solve(tables, band, RIDGE, both)


class _Agreement(NamedTuple):
    """Of two half-maps, in each shell."""

    fsc: Tensor
    power: Tensor

    def vouched_by(self, consensus: "_Agreement") -> tuple[Tensor, Tensor]:
        """The FSC to report and the one to filter by, if the half-sets may share noise that the latent sorted.

        Both take the signal to be that of the consensus, which owes nothing to the latent. The first counts all else
        as noise. The second counts only what the halves do not share, or the filter would shrink a real motion.
        """
        signal = consensus.fsc.relu() * consensus.power
        noise = (1 - self.fsc) * self.power
        reported, filtered = (signal / total.clamp(min=1e-300) for total in (self.power, signal + noise))
        return torch.minimum(self.fsc, reported), torch.minimum(self.fsc, filtered)


def _power(halves: list[Tensor], mask: Tensor | None, spectra: Spectra) -> Tensor:
    first, second = (spectra.of(half if mask is None else mask * half) for half in halves)
    return (spectra.sums(dot(first, first)) * spectra.sums(dot(second, second))).sqrt()


def _estimates(solution: Solution, lattice: Lattice, spectra: Spectra, has_slopes: bool) -> list[Tensor]:
    """The weighted average, plus as much of the slopes' correction as the half-sets agree on in each shell.

    This uses up the `solution`, since a copy would cost as much as its transform.
    """
    if not has_slopes or len(solution.values[0]) == 1:
        return [spectra.of(volume) for volume in averages(solution, lattice)]
    parts = []
    for values, weight in zip(*solution, strict=True):
        average, intercept = spectra.of(lattice.to_map(values.mul_(lattice.observed(weight))))
        parts.append((average, intercept - average))
    shrinkage = spectra.spread(wiener(spectra.fsc(parts[0][1], parts[1][1])))
    return [average.add_(correction.mul_(shrinkage)) for average, correction in parts]
