"""Coupling coefficients in Edmonds's conventions, for arrays that broadcast. Each is zero where it is forbidden.

They are Racah's sums. One of the angular momenta is always small here, so few terms cancel even at l = 3000.
"""

from collections.abc import Callable
from functools import wraps

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammaln

_LOG_FACTORIAL = gammaln(np.arange(1, 2**15))


def sign(exponent: ArrayLike) -> np.ndarray:
    """(−1)^exponent"""
    return 1 - 2 * (np.rint(exponent).astype(int) & 1)


def projections(j: float) -> np.ndarray:
    return np.arange(-j, j + 0.5)


def is_triangle(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> np.ndarray:
    total = np.add(a, b)
    return (np.abs(np.subtract(a, b)) <= c) & (c <= total) & (np.mod(np.add(total, c), 1) == 0)


def _log_factorials(*numbers: np.ndarray) -> np.ndarray:
    return np.sum([_LOG_FACTORIAL[n.astype(int)] for n in numbers], 0)


def _log_triangle(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return (_log_factorials(a + b - c, a - b + c, b + c - a) - _log_factorials(a + b + c + 1)) / 2


def _racah_sum(log_factor: np.ndarray, lows: list[np.ndarray], highs: list[np.ndarray], rises: bool) -> np.ndarray:
    """factor Σ_z (−1)^z / Π(z − low)! Π(high − z)!, with (z + 1)! in each numerator if it `rises`."""
    low = np.array(lows, dtype=int)
    high = np.array(highs, dtype=int)
    z = low.max(0)
    last = high.min(0)
    log_first = log_factor + rises * _LOG_FACTORIAL[z + 1] - _log_factorials(*(z - low), *(high - z))
    term = np.ones(z.shape)
    total = term.copy()
    for n in z + np.arange((last - z).max(initial=0))[:, None]:
        # Each term follows from the one before, and the first past the end is zero.
        term = -term * (n + 2 if rises else 1) * (high - n).prod(0, float) / (n + 1 - low).prod(0, float)
        total += term
    return sign(z) * np.exp(log_first) * total


def _only_where(allowed: Callable[..., np.ndarray]) -> Callable[[Callable[..., np.ndarray]], Callable[..., np.ndarray]]:
    """The decorated function sees flat arrays of the allowed arguments alone."""

    def decorate(coefficient: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        @wraps(coefficient)
        def everywhere(*arguments: ArrayLike) -> np.ndarray:
            arrays = [np.asarray(argument, dtype=float) for argument in arguments]
            mask = allowed(*arrays)
            result = np.zeros(mask.shape)
            result[mask] = coefficient(*(np.broadcast_to(array, mask.shape)[mask] for array in arrays))
            return result

        return everywhere

    return decorate


@_only_where(
    lambda a, alpha, b, beta, c: is_triangle(a, b, c) & (abs(alpha) <= a) & (abs(beta) <= b) & (abs(alpha + beta) <= c)
)
def clebsch_gordan(a: np.ndarray, alpha: np.ndarray, b: np.ndarray, beta: np.ndarray, c: np.ndarray) -> np.ndarray:
    """⟨a α b β | c α + β⟩"""
    gamma = alpha + beta
    factorials = _log_factorials(a + alpha, a - alpha, b + beta, b - beta, c + gamma, c - gamma)
    log_factor = _log_triangle(a, b, c) + (factorials + np.log(2 * c + 1)) / 2
    return _racah_sum(log_factor, [0 * a, b - c - alpha, a - c + beta], [a + b - c, a - alpha, b + beta], rises=False)


@_only_where(
    lambda a, b, c, d, e, f: is_triangle(a, b, c) & is_triangle(a, e, f) & is_triangle(d, b, f) & is_triangle(d, e, c)
)
def six_j(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray, e: np.ndarray, f: np.ndarray) -> np.ndarray:
    """{a b c; d e f}"""
    triads = [(a, b, c), (a, e, f), (d, b, f), (d, e, c)]
    log_factor = np.sum([_log_triangle(*triad) for triad in triads], 0)
    highs = [a + b + d + e, b + c + e + f, a + c + d + f]
    return _racah_sum(log_factor, [np.sum(triad, 0) for triad in triads], highs, rises=True)


def nine_j(*momenta: ArrayLike) -> np.ndarray:
    """{a b c; d e f; g h i}, given row by row."""
    a, b, c, d, e, f, g, h, i = (np.asarray(j, dtype=float) for j in momenta)
    total = np.zeros(())
    for step in range(int(2 * np.minimum(b, f).max()) + 1):
        x = abs(b - f) + step
        product = six_j(a, b, c, f, i, x) * six_j(d, e, f, b, x, h) * six_j(g, h, i, x, a, d)
        total = total + sign(2 * x) * (2 * x + 1) * product
    return total


def spherical_harmonics(lmax: int, m: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Y_lm(θ, 0) as (l, m, angles), by recurrence in l. SciPy's are NaN beyond l = 645."""
    order = np.arange(abs(m).max() + 1)[:, None]
    steps = np.where(order == 0, 1 / np.sqrt(4 * np.pi), -np.sqrt(1 + 0.5 / np.maximum(order, 1)) * np.sin(angles))
    first = steps.cumprod(0)  # Y_mm
    l = np.arange(lmax + 1)[:, None, None]
    link = np.sqrt(np.maximum(l**2 - order**2, 0) / abs(4 * l**2 - 1))  # ⟨l|cos θ|l − 1⟩
    inverse = np.divide(1, link, out=np.zeros(link.shape), where=link > 0)
    cosines = np.cos(angles)
    Y = (l == order) * first
    for n in range(1, lmax + 1):
        Y[n] += inverse[n] * (cosines * Y[n - 1] - link[n - 1] * Y[n - 2])
    return Y[:, abs(m)] * sign(np.minimum(m, 0))[:, None]


def harmonic_element(l_out: ArrayLike, order: int, l: ArrayLike) -> np.ndarray:
    """⟨l′‖C_λ‖l⟩, where C_λ = √(4π/(2λ + 1)) Y_λ. It holds for the levels of a K = 0 rotor too."""
    return np.sqrt(2 * np.asarray(l) + 1) * clebsch_gordan(l, 0, order, 0, l_out)


def multipole_element(
    order: int, spin: float, J: np.ndarray, after: tuple[np.ndarray, ...], before: tuple[np.ndarray, ...]
) -> np.ndarray:
    """⟨(l′ s) j′ I′; J | P_λ(cos θ′) | (l s) j I; J⟩, with θ′ from a rotor's axis. `before` is (l, j, I)."""
    l_out, j_out, level_out = after
    l, j, level = before
    recoupling = sign(l_out + spin + j + order) * np.sqrt((2 * j + 1) * (2 * j_out + 1))
    projectile = recoupling * six_j(l_out, j_out, spin, j, l, order) * harmonic_element(l_out, order, l)
    target = harmonic_element(level_out, order, level)
    return sign(j + level_out + J) * six_j(J, level_out, j_out, order, j, level) * projectile * target
