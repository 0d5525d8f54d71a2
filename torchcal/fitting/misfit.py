"""Whether the residuals of a fit are what its errors say: of the right size, with no pattern, and even."""

import numpy as np
from scipy import fft, stats

_FALSE_ALARM = 1e-4  # of each test
_MATERIAL_VARIANCE = 1.3  # times the stated one, at which a 95% interval covers 91%
_MATERIAL_TREND = 0.2  # a rank correlation of the residuals' sizes, as when the noise triples from end to end
_MOST_WAVES = 12
_POINTS_PER_WAVE = 3


def misfits(
    residuals: np.ndarray, x: np.ndarray, fitted: np.ndarray, unknowns: int, noise_name: str, has_noise: bool
) -> list[str]:
    """The `residuals` are those of the best fit, in units of their errors. `has_noise` if those were inferred."""
    axes = [*x.reshape(len(x), -1).T, fitted]
    freedom = max(len(residuals) - unknowns, 1)
    chi2 = float(residuals @ residuals)
    is_large = chi2 > _MATERIAL_VARIANCE * freedom and stats.chi2.sf(chi2, len(residuals)) < _FALSE_ALARM
    size = f"χ² is {chi2:.4g} for {freedom} degrees of freedom"
    # A pattern far inside the error bars harms nothing.
    if chi2 > freedom / 10 and min(_pattern(residuals, axis) for axis in axes) < _FALSE_ALARM / len(axes):
        return [
            f"The model misses the data: its residuals follow a pattern{f', and {size}' * int(is_large)}. Look at "
            "fit.plot(), and change the function or widen a prior that holds it back. If it is the errors that are "
            "correlated, give their covariance matrix as y_err."
        ]
    if is_large and not has_noise:
        factor = (chi2 / freedom) ** 0.5
        return [
            f"The error bars are too small, or the model misses the data: {size}, so the points scatter {factor:.3g} "
            "times as far as y_err says, and the intervals are too narrow. If fit.plot() shows no pattern, leave y_err "
            f'out to infer the noise, or add to it with priors={{"{noise_name}": (0, largest), ...}}.'
        ]
    if has_noise and any(_is_uneven(residuals, axis, _FALSE_ALARM / len(axes)) for axis in axes):
        return [
            "The noise is not the same at all points, so the intervals are too narrow in some places and too wide in "
            "others. Give y_err, such as sqrt(y) for counts, or fit the logarithm of y if its errors are relative."
        ]
    return []


def _pattern(residuals: np.ndarray, axis: np.ndarray) -> float:
    """A p-value for slow waves along the `axis`, and for neighbours that are alike, which finds a narrow bump too."""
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


def _is_uneven(residuals: np.ndarray, axis: np.ndarray, level: float) -> bool:
    if np.ptp(axis) == 0 or np.ptp(abs(residuals)) == 0:
        return False
    trend = stats.spearmanr(axis, abs(residuals))
    # SciPy's own p-value is too small for a handful of points.
    return bool(
        abs(trend.statistic) > _MATERIAL_TREND
        and 2 * stats.norm.sf(abs(trend.statistic) * (len(axis) - 1) ** 0.5) < level
    )
