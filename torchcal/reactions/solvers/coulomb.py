"""Coulomb wave functions for η ≥ 0, by Steed's method, continued under the barrier by Taylor series.

Barnett, Feng, Steed and Goldfarb, Comput. Phys. Commun. 8, 377 (1974).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import loggamma, logsumexp

from torchcal.errors import InputError


class CoulombWaves(NamedTuple):
    """F, G and their derivatives in ρ, for l = 0 to lmax. Where G overflows it is infinite and F is zero."""

    F: np.ndarray
    G: np.ndarray
    dF: np.ndarray
    dG: np.ndarray


def coulomb_phase(lmax: int, eta: float) -> np.ndarray:
    """σ_l = arg Γ(l + 1 + iη) in radians, for l from 0 to `lmax` and the Sommerfeld parameter `eta`."""
    return loggamma(np.arange(lmax + 1) + 1 + 1j * eta).imag


def coulomb_waves(lmax: int, eta: float, rho: float) -> CoulombWaves:
    """The regular and irregular Coulomb functions and their derivatives, for l from 0 to `lmax`.

    Args:
        eta: The Sommerfeld parameter.
        rho: k r.
    """
    eta = float(eta)
    rho = float(rho)
    if not (0 <= eta <= 1e4 and 0 < rho <= 1e5):
        raise InputError(f"Coulomb functions need 0 <= eta <= 1e4 and 0 < rho <= 1e5; got eta = {eta} and rho = {rho}.")
    # Steed's second fraction loses precision under the barrier, whereas G grows, and so is stable, inwards.
    outside = max(rho, 2 * eta + 2)
    slopes, sign = _regular_slopes(lmax, eta, outside)
    G, dG = _steed(eta, outside, slopes[0], sign)
    if rho < outside:
        G, dG = _continued_inwards(G, dG, eta, outside, rho)
        slopes, _ = _regular_slopes(lmax, eta, rho)

    irregular = [(G, dG)]
    for l in range(1, lmax + 1):
        S = l / rho + eta / l
        R = math.hypot(1, eta / l)
        above = (S * G - dG) / R
        dG = R * G - S * above
        G = above
        irregular.append((G, dG))
    Gs, dGs = np.array(irregular).T
    with np.errstate(over="ignore", invalid="ignore"):
        overflowed = ~(np.abs(Gs) + np.abs(dGs) < 1e300)
        Fs = np.where(overflowed, 0.0, 1 / (np.array(slopes) * Gs - dGs))  # the Wronskian
    return CoulombWaves(Fs, np.where(overflowed, np.inf, Gs), Fs * slopes, np.where(overflowed, -np.inf, dGs))


def coulomb_table(lmax: int, eta: float, rho: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """F and G, each (l, points), for many ascending `rho` at once. Where G overflows, both are zero."""
    top = _forgetting_l(lmax, eta, rho[-1])
    slopes = np.empty((lmax + 1, len(rho)))
    slope = (top + 1) / rho + eta / (top + 1)
    sign = np.ones(len(rho))
    for l in range(top, 0, -1):
        S = l / rho + eta / l
        growth = S + slope
        slope = S - (1 + (eta / l) ** 2) / growth
        sign *= np.sign(growth)
        slopes[min(l - 1, lmax)] = slope

    G = np.empty_like(slopes)
    F = np.empty_like(slopes)
    G[0], dG = _irregular_s_wave(eta, rho, slopes[0], sign)
    with np.errstate(over="ignore", invalid="ignore"):
        for l in range(lmax + 1):
            if l:
                S = l / rho + eta / l
                R = math.hypot(1, eta / l)
                G[l] = (S * G[l - 1] - dG) / R
                dG = R * G[l - 1] - S * G[l]
            F[l] = 1 / (slopes[l] * G[l] - dG)
        is_finite = np.abs(G) < 1e280
    return np.where(is_finite, F, 0.0), np.where(is_finite, G, 0.0)


def decaying_wave(l: int, eta: float, rho: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """log W and W′/W at each `rho` = κr, for the wave of a closed channel, W → e^(−ρ) (2ρ)^(−η).

    Whittaker's W is (2ρ)^(−η) e^(−ρ) ∫ t^(l + η) (1 + t/2ρ)^(l − η) e^(−t) dt / Γ(l + η + 1). In log t the integrand
    is a smooth peak, for which a plain sum is exact to rounding.
    """
    power = l + eta + 1
    log_t, step = np.linspace(min(math.log(rho.min()), 0) - 40 / power, math.log(60 + 4 * power), 1500, retstep=True)
    t = np.exp(log_t)[:, None]
    log_terms = power * log_t[:, None] - t + (l - eta) * np.log1p(t / (2 * rho))
    log_integral = logsumexp(log_terms, 0)
    slope = -1 - (eta + (l - eta) * (np.exp(log_terms - log_integral) * t / (t + 2 * rho)).sum(0)) / rho
    return log_integral + math.log(step) - math.lgamma(power) - rho - eta * np.log(2 * rho), slope


def _irregular_s_wave(eta: float, rho: np.ndarray, slopes: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """G₀ and G₀′ at ascending `rho`, from F₀′/F₀ and the sign of F₀."""
    result = np.empty((2, len(rho)))
    at = 2 * eta + 2
    barrier = coulomb_waves(0, eta, at)
    carried = (float(barrier.G[0]), float(barrier.dG[0]))
    for i, x in reversed(list(enumerate(rho.tolist()))):
        if x >= at:
            result[:, i] = _steed(eta, x, slopes[i], signs[i])
        else:
            result[:, i] = carried = _continued_inwards(*carried, eta, at, x)
            at = x
    return result


def _steed(eta: float, rho: float, slope: float, sign: float) -> tuple[float, float]:
    """G₀ and G₀′ outside the barrier, from F₀′/F₀ and the sign of F₀."""
    outgoing = _outgoing_slope(eta, rho)
    p = outgoing.real
    q = outgoing.imag
    F = sign / math.sqrt((slope - p) ** 2 / q + q)
    G = F * (slope - p) / q
    return G, p * G - q * F


def _forgetting_l(lmax: int, eta: float, rho: float) -> int:
    """One so high that a downward recurrence from it forgets how it started."""
    return int(max(lmax, rho) + 20 + 8 * rho ** (1 / 3) + 6 * (eta * rho) ** 0.25)


def _regular_slopes(lmax: int, eta: float, rho: float) -> tuple[list[float], float]:
    """F′/F for each l, and the sign of F₀."""
    top = _forgetting_l(lmax, eta, rho)
    slope = (top + 1) / rho + eta / (top + 1)
    sign = 1.0
    slopes = []
    for l in range(top, 0, -1):
        S = l / rho + eta / l
        growth = S + slope or 1e-150
        slope = S - (1 + (eta / l) ** 2) / growth
        sign = sign if growth > 0 else -sign
        slopes.append(slope)
    return slopes[::-1][: lmax + 1], sign


def _outgoing_slope(eta: float, rho: float) -> complex:
    """(G′ + iF′)/(G + iF) for l = 0, summing the continued fraction term by term."""
    b = 2 * complex(rho - eta, 1)
    D = 1 / b
    total = change = complex(1, eta) * complex(0, eta) * D
    n = 1
    while abs(change) > 1e-16 * abs(total):
        b += 2j
        D = 1 / (b + complex(n + 1, eta) * complex(n, eta) * D)
        change *= b * D - 1
        total += change
        n += 1
    return 1j * (1 - eta / rho + total / rho)


def _continued_inwards(u: float, du: float, eta: float, x: float, end: float) -> tuple[float, float]:
    """Carries a solution of x u″ = (2η − x) u from x to `end`."""
    while x > end and math.isfinite(u):
        target = max(end, x - min(x / 3, 2 / math.sqrt(1 + 2 * eta / x)))
        h = target - x
        # Three successive terms of the series at h.
        before = 0.0
        term = u
        after = du * h
        u = term + after
        du = after
        for n in range(40):
            following = (h * h * ((2 * eta - x) * term - h * before) - n * (n + 1) * h * after) / (
                x * (n + 1) * (n + 2)
            )
            before = term
            term = after
            after = following
            u = u + following
            du = du + (n + 2) * following
        x = target
        du = du / h
    return u, du
