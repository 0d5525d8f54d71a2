"""The density of noisy points with their noise taken out, and the gaps in it."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import fft, linalg, ndimage

_CELLS = {1: 192, 2: 64}  # along each axis, by the number of dimensions
_STRAY = 0.001  # the share of points on each side that the grid may leave out
_MARGIN = 0.2  # of the grid on each side, in units of the points' range, since the convolutions wrap around
_KERNELS = 200  # the number of points whose noise stands for that of all
_DOUBLINGS = 10
# An iteration ends when doubling its length gains less than this in log likelihood.
_SMOOTH_GAIN = {1: 1.0, 2: 12.0}  # beyond which a density would follow the noise, of which a plane has more
_FINAL_GAIN = 0.1
_DEEP = 0.25  # a gap is below this share of the density on its sides
_FEWEST_APART = 10  # points beyond a gap. Fewer are outliers
_NEEDED_GAIN = 1.5  # in log likelihood, for a gap
_TAIL = 0.2  # a gap with a smaller share of the points beyond it needs more:
_TAIL_GAIN = 1.5  # this, and 1 for each peak
# Less noise must gain this much, since it follows chance freely, and this for each point, since it converges sooner.
_EXCESS_GAIN = 5.0
_EXCESS_GAIN_EACH = 4e-4
_QUIETER = 0.85  # the factor on the noise's variance from one trial to the next
_QUIETER_TRIALS = 20  # which end at a twenty-fifth of it
_HALVING = 4  # trials, which about halve it. The gain of one alone is too small to tell

Linear = Callable[[np.ndarray], np.ndarray]


class Measured(NamedTuple):
    """Unbiased estimates of points, with Gaussian noise of known covariance."""

    values: np.ndarray  # (n, d)
    noise: np.ndarray  # (n, d, d)

    def along(self, directions: np.ndarray) -> "Measured":
        """`directions` is (d, fewer)."""
        return Measured(self.values @ directions, directions.T @ self.noise @ directions)

    def rows(self, rows: np.ndarray | slice) -> "Measured":
        return Measured(self.values[rows], self.noise[rows])

    def quieter(self, factor: float) -> "Measured":
        return Measured(self.values, factor * self.noise)


class Gap(NamedTuple):
    place: float
    gain: float  # in log likelihood, over a density without it


class Deconvolution:
    """In one or two dimensions, by Richardson and Lucy's iteration on the histogram of the points.

    `grid`, (d, cells), has the centres of the cells along each axis, and `density` an axis for each dimension.
    """

    def __init__(self, points: Measured, weights: np.ndarray) -> None:
        dim = points.values.shape[1]
        low, high = np.quantile(points.values, [_STRAY, 1 - _STRAY], axis=0, weights=weights, method="inverted_cdf")
        span = np.where(high > low, high - low, 1.0)
        edges = np.linspace(low - _MARGIN * span, low + (1 + _MARGIN) * span, _CELLS[dim] + 1, axis=1)
        step = edges[:, 1] - edges[:, 0]
        self.grid = (edges[:, 1:] + edges[:, :-1]) / 2

        # In cells. It is half of Scott's rule, which would smooth away a mixture's peaks, for an sd of span / 6.
        bandwidth = np.maximum(span / 12 * weights.sum() ** (-1 / (4 + dim)) / step, 1)
        # As if each point had that much more noise, so that points without any need no other treatment.
        self._counts = ndimage.gaussian_filter(np.histogramdd(points.values, [*edges], weights=weights)[0], bandwidth)
        typical = np.searchsorted(weights.cumsum(), (np.arange(_KERNELS) + 0.5) / _KERNELS * weights.sum())
        noise = points.noise[typical] / np.outer(step, step) + np.diag(bandwidth**2)
        self._kernel = _mean_gaussian(noise, self._counts.shape)
        transfer = fft.rfftn(self._kernel).real

        def blurred(values: np.ndarray) -> np.ndarray:
            return fft.irfftn(fft.rfftn(values) * transfer, values.shape)

        mass, self.log_likelihood = _mixture(self._counts, blurred, blurred, _SMOOTH_GAIN[dim])
        self.density = ndimage.gaussian_filter(mass, bandwidth) / step.prod()

    def gap(self) -> Gap | None:
        """In one dimension: the place where the density nearly vanishes that has the most points on both sides.

        Deconvolution breaks a thin tail into peaks, so the counts must also reject a density that only falls there.
        """
        density = self.density
        below = density.cumsum() / density.sum()
        apart = np.minimum(below, 1 - below) * self._is_empty()
        if apart.max() * self._counts.sum() < _FEWEST_APART:
            return None
        valleys = ndimage.label(apart > 0)[0]
        cells = np.flatnonzero(valleys == valleys[apart.argmax()])
        cell = cells[density[cells].argmin()]
        gain = self.log_likelihood - self._log_likelihood_if_falling(cell)
        peaks = ((density == ndimage.maximum_filter(density, 3)) & (density > 1e-3 * density.max())).sum()
        needed = _NEEDED_GAIN + (_TAIL_GAIN + peaks) * (apart[cell] < _TAIL)
        return Gap(self.grid[0, cell], gain) if gain > needed else None

    def _is_empty(self) -> np.ndarray:
        """Whether each cell is far below the peaks on both its sides, and far below a bridge between the sides.

        A large motion is a curved path, whose ends pile up when it is seen along a line. So peaks are not enough.
        The bridge is the smaller side's points, spread evenly from one side's mean to the other's.
        """
        mass = self.density / self.density.sum()
        lower_peak = np.minimum(np.maximum.accumulate(mass), np.maximum.accumulate(mass[::-1])[::-1])
        cells = np.arange(len(mass))
        below = mass.cumsum().clip(1e-9, 1 - 1e-9)
        distance = np.abs((mass * (cells - mass @ cells)).cumsum()) / (below * (1 - below))
        return (mass < _DEEP * lower_peak) & (mass * distance < _DEEP * np.minimum(below, 1 - below))

    def _log_likelihood_if_falling(self, cell: int) -> float:
        """Of the best density that never rises on its way from the highest peak through `cell` and beyond.

        It is a mixture of uniform densities that start at that peak, and of single cells on the peak's other side.
        """
        top = self.density.argmax()
        distance = np.sign(cell - top) * (np.arange(len(self.density)) - top)
        parts = np.where(
            distance < 0, np.eye(len(distance)), (distance[:, None] >= 0) & (distance[:, None] <= distance)
        )
        seen = linalg.circulant(self._kernel) @ (parts / parts.sum(0))
        return _mixture(self._counts, seen.dot, seen.T.dot, _FINAL_GAIN)[1]


def borne_out(line: Measured, weights: np.ndarray) -> float:
    """The share of their stated noise that the points of a `line` allow.

    Points cannot have a sharper edge than their noise does. Too much noise would deconvolve a series into classes.
    """

    @cache
    def log_likelihood(step: int) -> float:
        return Deconvolution(line.quieter(_QUIETER**step), weights).log_likelihood

    needed = _EXCESS_GAIN + _EXCESS_GAIN_EACH * weights.sum()
    steps = range(_QUIETER_TRIALS if line.noise.any() else 0)
    enough = (step for step in steps if log_likelihood(step + _HALVING) - log_likelihood(step) < needed)
    return _QUIETER ** next(enough, len(steps))


def _mean_gaussian(covariances: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """On a periodic grid, about its first cell."""
    offsets = np.stack(np.meshgrid(*(fft.fftfreq(n, 1 / n) for n in shape), indexing="ij"), -1).reshape(-1, len(shape))
    kernels = np.exp(-0.5 * ((offsets @ np.linalg.inv(covariances)) * offsets).sum(-1))
    return (kernels / kernels.sum(1, keepdims=True)).mean(0).reshape(shape)


def _mixture(counts: np.ndarray, seen: Linear, adjoint: Linear, least_gain: float) -> tuple[np.ndarray, float]:
    """The shares w, one for each cell, for which seen(w) fits the counts, and their log likelihood.

    Expectation-maximisation starts from equal shares, and adds detail as the counts demand it.
    """
    observed = counts / counts.sum()
    shares = np.full(counts.shape, 1 / counts.size)
    log_likelihood = -np.inf
    for doubling in range(_DOUBLINGS):
        for _ in range(2**doubling):
            shares *= np.maximum(adjoint(observed / np.maximum(seen(shares), 1e-12)), 0)
        previous = log_likelihood
        log_likelihood = (counts * np.log(np.maximum(seen(shares), 1e-12))).sum()
        if log_likelihood - previous < least_gain:
            break
    return shares, log_likelihood
