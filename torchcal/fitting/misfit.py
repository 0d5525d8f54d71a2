"""Whether the residuals of a fit are what its errors say: without patterns or wild points, and of the right size."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, optimize, stats

_FALSE_ALARM = 1e-4  # of each test
_MATERIAL_VARIANCE = 1.3  # times the stated one, at which a 95% interval covers 91%
_MATERIAL_GROWTH = 2.0  # of the noise, from one end of the data to the other
_HARMLESS_VARIANCE = 0.1  # times the stated one: whatever lies so far inside the error bars does no harm
_MOST_WAVES = 12
_POINTS_PER_WAVE = 3
_MOST_OUTLIERS = 10
_POINTS_PER_OUTLIER = 5  # with fewer, the others would not show what is usual


@dataclass(frozen=True)
class Residuals:
    """Those of the best fit, in units of their errors."""

    values: np.ndarray
    x: np.ndarray
    fitted: np.ndarray
    unknowns: int
    has_noise: bool  # whether the errors were inferred, wholly or in part

    @property
    def freedom(self) -> int:
        return max(len(self.values) - self.unknowns, 1)

    @property
    def chi2(self) -> float:
        return float(self.values @ self.values)

    @property
    def axes(self) -> list[np.ndarray]:
        """Along which something may change."""
        return [*self.x.reshape(len(self.x), -1).T, self.fitted]

    def misfits(self, noise_name: str) -> list[str]:
        """The likeliest cause alone, since one fault trips several tests."""
        ratio = self.chi2 / self.freedom
        is_large = ratio > _MATERIAL_VARIANCE and stats.chi2.sf(self.chi2, len(self.values)) < _FALSE_ALARM
        size = f"χ² is {self.chi2:.4g} for {self.freedom} degrees of freedom"
        level = _FALSE_ALARM / len(self.axes)
        if ratio < _HARMLESS_VARIANCE:
            return []
        if min(_pattern(self.values, axis) for axis in self.axes) < level:
            return [
                f"The model misses the data: its residuals follow a pattern{f', and {size}' if is_large else ''}. "
                "Look at fit.plot(), and change the function or widen a prior that holds it back. If it is the errors "
                "that are correlated, give their covariance matrix as y_err."
            ]
        is_wild = self._outliers()
        if self.has_noise and min(self._growth(axis, ~is_wild) for axis in self.axes) < level:
            return [
                "The noise is not the same at all points, so the intervals are too narrow in some places and too wide "
                "in others. Give y_err, such as sqrt(y) for counts, or fit log(y) if its errors are relative."
            ]
        if is_wild.any() and (self.has_noise or is_large):
            places = ", ".join(np.array2string(point, precision=8) for point in self.x[is_wild])
            return [
                f"{is_wild.sum()} point(s) lie far from the rest, at x = {places}, and pull the fit. If they are "
                "mistakes, mask them. If the function should follow them, change it. If such points are to be "
                "expected, use a problem with likelihood=tc.PointwiseStudentT()."
            ]
        if is_large and not self.has_noise:
            return [
                f"The error bars are too small, or the model misses the data: {size}, so the points scatter "
                f"{ratio**0.5:.3g} times as far as y_err says, and the intervals are too narrow. If fit.plot() shows "
                "no pattern, leave y_err out to infer the noise, or add to it with "
                f'priors={{"{noise_name}": (0, largest), ...}}.'
            ]
        return []

    def notes(self) -> list[str]:
        is_small = self.chi2 < self.freedom / 2 and stats.chi2.cdf(self.chi2, self.freedom) < _FALSE_ALARM
        if self.has_noise or not is_small or len(self.values) <= self.unknowns:
            return []
        return [
            f"The points scatter less than y_err says: χ² is {self.chi2:.3g} for {self.freedom} degrees of freedom. "
            "If y_err gives only their relative sizes, scale it, or the intervals are too wide."
        ]

    def _outliers(self) -> np.ndarray:
        """The most of the largest residuals of which even the least is too large for the others, by Student's t."""
        count = len(self.values)
        order = np.argsort(-abs(self.values))
        squares = self.values[order] ** 2
        of_others = np.append(squares[::-1].cumsum()[::-1], 0)
        is_wild = np.zeros(count, dtype=bool)
        for k in range(1, min(_MOST_OUTLIERS, self.freedom // _POINTS_PER_OUTLIER) + 1):
            freedom = self.freedom - k
            limit = stats.t.isf(_FALSE_ALARM / (2 * count * k), freedom) ** 2 * of_others[k] / freedom
            if squares[k - 1] > limit and of_others[0] > _MATERIAL_VARIANCE * of_others[k]:
                is_wild[order[:k]] = True
        return is_wild

    def _growth(self, axis: np.ndarray, kept: np.ndarray) -> float:
        """The likelihood ratio's p-value for a log variance that is straight in the ranks along the `axis`."""
        squares = self.values[kept] ** 2
        place = (stats.rankdata(axis[kept]) - (len(squares) + 1) / 2) / len(squares)
        # Where the function has parameters to spare it passes through the points, which would look like no noise.
        freedom = len(squares) - 2 * self.unknowns - 2
        if freedom < 1 or not squares.any():
            return 1.0
        found = optimize.minimize_scalar(lambda b: np.log(np.mean(squares * np.exp(-b * place))), bounds=(-12, 12))
        if abs(found.x) < 2 * np.log(_MATERIAL_GROWTH):
            return 1.0
        return float(stats.chi2.sf(freedom * (np.log(squares.mean()) - found.fun), 1))


def _pattern(residuals: np.ndarray, axis: np.ndarray) -> float:
    """A p-value for slow waves along the `axis`, and for neighbours that are alike, which finds quick ones too."""
    count = len(residuals)
    waves = min(_MOST_WAVES, count // _POINTS_PER_WAVE)
    if waves < 2:
        return 1.0
    shuffled = np.random.default_rng(0).permutation(count)  # since tied points may have been sorted by y
    ordered = residuals[shuffled[np.argsort(axis[shuffled], kind="stable")]]
    power = np.square(fft.dct(ordered, norm="ortho"))
    of_waves = stats.beta.sf(power[:waves].sum() / power.sum(), waves / 2, (count - waves) / 2)
    # In units of their own sizes, so that one outlier is no pattern.
    products = ordered[1:] * ordered[:-1]
    of_neighbours = stats.norm.sf(products.sum() / max(float(np.linalg.norm(products)), 1e-300))
    return 2 * float(min(of_waves, of_neighbours))
