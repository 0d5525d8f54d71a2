"""Coulomb excitation beyond the radial grid, where the waves are Coulomb's own and the coupling is weak.

The multipoles fall only as r^(−λ−1), and a sharp end in r or in l would ring at every angle. So the integrals are
faded out smoothly before the grid's `reach`, and what they lose is taken along the classical orbit, to infinity. That
part is faded in l, which changes the amplitude only at momentum transfers below a few over the reach.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import erfc, roots_legendre
from torch import Tensor

from torchcal.errors import InputError
from torchcal.reactions.kinematics import ALPHA, HBARC, Kinematics, Workspace, after_exciting
from torchcal.reactions.solvers.coulomb import coulomb_table
from torchcal.reactions.solvers.radial import Grid

MOST_FAR_WAVES = 3_000
_NODES, _WEIGHTS = roots_legendre(32)
_PANEL_PHASE = 40.0  # the most of kr over which those nodes integrate a product of two waves to 1e-9
_ORBIT_NODES, _ORBIT_WEIGHTS = roots_legendre(128)
_LONGEST_MULTIPOLE = 3  # higher ones have died away within any reach
_ADIABATIC = 40.0  # a change of phase between two levels over which a smooth coupling cancels
_UNREACHED = 1e15  # a wave whose G is above this at the matching radius is not scattered by the nucleus
# Gregory's end of the trapezoidal rule, of sixth order.
_END_WEIGHTS = (157 / 160, 793 / 720, 23 / 30, 317 / 240, 95 / 288)


def multipole_strength(order: int, projectile_charge: int) -> float:
    """Turns a moment M_λ in e fm^λ, times `multipole_shape`, into the coefficient of P_λ in MeV."""
    return projectile_charge * ALPHA * HBARC * math.sqrt(4 * math.pi / (2 * order + 1))


def multipole_shape(r: Tensor, order: Tensor, radius: Tensor) -> Tensor:
    """That of a charge on the surface of a sphere."""
    return (r / radius).clamp(max=1) ** order / torch.maximum(r, radius) ** (order + 1)


def inner_weights(points: int) -> np.ndarray:
    """With these, a sum over the grid is the integral to its last radius but one, where `OuterIntegrals` take over."""
    return np.r_[np.ones(points), _END_WEIGHTS, 0.0][-points:]


def first_reach(workspace: Workspace, excitation: float, least_angle: float | None, rtol: float) -> float:
    """A guess of the reach that meets `rtol` from `least_angle` on, or with None for an integrated cross section."""
    before = workspace.kinematics
    after = after_exciting(workspace, excitation)
    closest = 2 * before.eta / before.k  # the distance of closest approach
    size = max(closest, 1.3 * workspace.reaction.target.A ** (1 / 3) + 2)
    fading = 2.5 * math.log(1 / rtol)
    longest = MOST_FAR_WAVES / before.k
    # Beyond this a collision is too slow to excite the level.
    adiabatic = fading / (before.k - after.k if after.Ecm > 0 else before.k)
    if least_angle is None:
        return min(4 * size + min(adiabatic, 2 * size / math.sqrt(rtol)), longest)
    reach = 4 * size + min(adiabatic, (fading / before.k + 3 * closest) / max(least_angle, 1e-9))
    if reach > longest:
        allowed = (fading / before.k + 3 * closest) / max(longest - 4 * size, 1e-9)
        raise InputError(
            f"Coulomb excitation in {workspace} at {math.degrees(least_angle):.2g}° would need more than "
            f"{MOST_FAR_WAVES} partial waves. Start at {math.degrees(allowed) + 0.05:.1f}° or more, or raise rtol."
        )
    return reach


def last_wave(grid: Grid, kinematics: Kinematics) -> int:
    """The highest l that comes within the grid's reach."""
    return max(grid.lmax, math.ceil(kinematics.k * grid.reach))


class OuterIntegrals:
    """∫ X′ r^(−λ−1) X dr / √(k′ k) for Coulomb waves X, regular ("F") or irregular ("G"), of the given levels.

    For waves up to `near_lmax` they can be had from the grid's last radius but one; for the regular waves of any l,
    from the origin. The waves of a closed level count as zero.
    """

    def __init__(self, levels: Sequence[Kinematics], grid: Grid, near_lmax: int, lmax: int, rtol: float) -> None:
        start = grid.matching_radius - grid.step
        end = max(grid.reach, grid.matching_radius)
        k = max(level.k for level in levels if level.Ecm > 0)
        # A wave past lmax has no weight this near the origin, nor inside the charge.
        inside, inside_weights = _quadrature(start / 8, start, k)
        outside, outside_weights = _quadrature(start, end, k)
        self.r = np.r_[inside, outside]
        self.weights = np.r_[inside_weights, outside_weights]
        self.levels = levels
        self.fade = _Fade(start, end, math.sqrt(math.log(1 / rtol))) if grid.reach else None
        if self.fade:
            self.weights *= self.fade(self.r)
        self.outside = slice(len(inside), None)
        self.waves: dict[tuple[str, int], np.ndarray] = {}
        for i, level in enumerate(levels):
            F = G = np.zeros((lmax + 1, len(self.r)))
            if level.Ecm > 0:
                F, G = coulomb_table(lmax, level.eta, level.k * self.r)
            G = G[: near_lmax + 1]
            at_start = np.abs(G[:, len(inside), None])
            self.waves["F", i] = F / math.sqrt(level.k)
            self.waves["G", i] = np.where((at_start > 0) & (at_start < _UNREACHED), G, 0.0) / math.sqrt(level.k)

    def __call__(
        self, kinds: str, order: int, after: tuple[np.ndarray, ...], before: tuple[np.ndarray, ...], whole: bool = False
    ) -> np.ndarray:
        """For `kinds` such as "GF", and flat arrays (level, l) of the waves on either side."""
        nodes = slice(None) if whole else self.outside
        kernel = (self.weights / self.r ** (order + 1))[nodes]
        level_out, l_out = after
        level, l = before
        result = np.zeros(len(l))
        # A band has one pair of levels and one change of l.
        bands = np.ravel_multi_index((level_out, level, l_out - l + order), (*2 * [len(self.levels)], 2 * order + 1))
        for band, member in zip(*np.unique(bands, return_index=True), strict=True):
            chosen = bands == band
            shift = l_out[member] - l[member]
            low = l[chosen].min()
            high = l[chosen].max() + 1
            left = self.waves[kinds[0], level_out[member]][low + shift : high + shift, nodes]
            right = self.waves[kinds[1], level[member]][low:high, nodes]
            integrals = np.einsum("lr,lr,r->l", left, right, kernel)
            if self.fade and order <= _LONGEST_MULTIPOLE:
                motions = (self.levels[level_out[member]], self.levels[level[member]])
                rest = _along_orbit(order, *motions, np.arange(low, high), shift, self.fade)
                # With F = sin φ and G = cos φ, the slow part of each product is in the difference of the phases.
                slow = rest.real if kinds[0] == kinds[1] else rest.imag if kinds == "FG" else -rest.imag
                integrals += slow * (left.any(1) & right.any(1))
            result[chosen] = integrals[l[chosen] - low]
        return result


class _Fade(NamedTuple):
    """From 1 at `start` to 0 at `end`, by an error function over ±`span` of its argument."""

    start: float | np.ndarray
    end: float | np.ndarray
    span: float

    def __call__(self, r: np.ndarray) -> np.ndarray:
        x = self.span * np.clip((2 * r - self.start - self.end) / (self.end - self.start), -1, 1)
        return (erfc(x) - erfc(self.span)) / (erfc(-self.span) - erfc(self.span))


def _along_orbit(
    order: int, after: Kinematics, before: Kinematics, l: np.ndarray, shift: int, fade: _Fade
) -> np.ndarray:
    """∫ (1 − fade) r^(−λ−1) exp(iφ′ − iφ) dz/2k along the hyperbola of the mean k and l, where z = vt.

    The phases differ by Δk z − Δl ψ, with ψ the angle from the closest approach.
    """
    change = after.k - before.k
    if min(after.Ecm, before.Ecm) <= 0 or abs(change) * (fade.end - fade.start) > 2 * _ADIABATIC:
        return np.zeros(len(l), dtype=complex)
    k = (after.k + before.k) / 2
    a = before.eta * before.k / k**2
    b = (l[:, None] + (shift + 1) / 2) / k
    c = np.hypot(a, b)
    length = 1 / max(abs(change) / _ADIABATIC, 1e-3 / fade.end)
    last = _Fade(fade.end, fade.end + length, 3.5)
    # r = c cosh s + a, z = c sinh s + as and dz = r ds
    s_start = np.arccosh(np.maximum((fade.start - a) / c, 1))
    half = (np.arcsinh(last.end / c) - s_start) / 2
    s = s_start + half * (1 + _ORBIT_NODES)
    r = c * np.cosh(s) + a
    z = c * np.sinh(s) + a * s
    phase = change * z - shift * np.arctan2(b * np.sinh(s), a * np.cosh(s) + c)
    integrand = (1 - fade(r)) * last(z) * np.exp(1j * phase) / r**order
    return (fade(a + c) * half * integrand) @ _ORBIT_WEIGHTS / (2 * k)


def _quadrature(start: float, end: float, k: float) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's, on panels that neither double the radius nor hold too many waves."""
    edges = [start]
    while edges[-1] < end:
        edges.append(min(end, 2 * edges[-1], edges[-1] + _PANEL_PHASE / k))
    half = np.diff(edges)[:, None] / 2
    return (np.array(edges[:-1])[:, None] + half * (1 + _NODES)).ravel(), (half * _WEIGHTS).ravel()
