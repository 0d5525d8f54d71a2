"""Scattering the long way round: explicit spin matrices, Runge-Kutta and sums over the sphere.

It shares with torchcal only the Coulomb functions, which are checked against mpmath. Nothing here uses a coupling
coefficient, so it also checks the signs and the phases of torchcal's. Lengths are in fm, and z is along the beam.
"""

from typing import NamedTuple

import numpy as np
from scipy import integrate, special

from torchcal.reactions import coulomb_waves

HBARC = 197.3269804
CHARGE_SQUARED = 1.43996455


def spin_matrices(j):
    """Jx, Jy and Jz, by rising m."""
    m = np.arange(-j, j + 0.5)
    raising = np.diag(np.sqrt(j * (j + 1) - m[:-1] * m[1:]), -1)
    return np.array([(raising + raising.T) / 2, (raising - raising.T) / 2j, np.diag(m)])


def spin_orbit_matrix(l, spin):
    """2 l·s, on the states |m_l, m_s⟩."""
    return 2 * sum(np.kron(L, S) for L, S in zip(spin_matrices(l), spin_matrices(spin), strict=True))


def harmonics(l, polar, azimuth=0.0):
    """(m, directions)"""
    return special.sph_harm_y(l, np.arange(-l, l + 1)[:, None], polar, azimuth)


def sphere(order):
    """The polar angles, azimuths and weights of a rule that is exact for harmonics up to `order`."""
    (x, y, z), weights = integrate.lebedev_rule(order)
    return np.arccos(z), np.arctan2(y, x), weights


class Well(NamedTuple):
    """Woods-Saxon terms of one shape, and a uniform charge of that radius."""

    V: float
    Wv: float
    Wd: float
    Vso: float
    R: float
    a: float

    @property
    def arguments(self):
        """Those of torchcal's `potentials.central` and `potentials.spin_orbit`."""
        shape = (self.R, self.a)
        return (self.V, *shape, self.Wv, *shape, self.Wd, *shape), (self.Vso, *shape)

    def central(self, r):
        f = special.expit((self.R - r) / self.a)
        return -(self.V + 1j * self.Wv) * f - 4j * self.Wd * f * (1 - f)

    def spin_orbit(self, r):
        f = special.expit((self.R - r) / self.a)
        return -2 * self.Vso * f * (1 - f) / (self.a * r)

    def coulomb(self, r):
        return CHARGE_SQUARED * (1 / r if r > self.R else (3 - (r / self.R) ** 2) / (2 * self.R))


class Beam:
    """Non-relativistic scattering states. `u` is (waves, radii), and tends to (i/2)(H⁻ − S H⁺)."""

    def __init__(self, well, spin, mu, Ecm, charges, r, lmax):
        self.spin = spin
        self.mu = mu
        self.r = r
        self.k = np.sqrt(2 * mu * Ecm) / HBARC
        self.eta = charges * CHARGE_SQUARED * mu / (HBARC**2 * self.k)
        waves = []
        self.projectors = []
        for l in range(lmax + 1):
            values, vectors = np.linalg.eigh(spin_orbit_matrix(l, spin))
            for value in np.unique(values.round()):
                states = vectors[:, values.round() == value]
                waves.append((l, value))
                self.projectors.append((states @ states.conj().T).reshape(2 * (2 * l + 1, int(2 * spin + 1))))
        l, coupling = np.array(waves).T
        self.l = l.astype(int)
        self.j = np.sqrt(coupling + l * (l + 1) + spin * (spin + 1) + 0.25) - 0.5
        self.phase = np.exp(1j * special.loggamma(l + 1 + 1j * self.eta).imag)

        def slope(x, state):
            """Of u/x^(l + 1), which is smooth at the origin, and of its derivative."""
            g, dg = state.reshape(2, -1)
            U = well.central(x) + coupling * well.spin_orbit(x) + charges * well.coulomb(x)
            return np.concatenate([dg, (2 * mu * U / HBARC**2 - self.k**2) * g - 2 * (l + 1) / x * dg])

        start = np.r_[np.ones(len(l)), np.zeros(len(l))] + 0j
        solved = integrate.solve_ivp(slope, (1e-4, r[-1]), start, "DOP853", r, rtol=1e-9, atol=1e-30)
        g, dg = solved.y.reshape(2, len(l), -1)
        u = g * r ** (l[:, None] + 1)
        end = u[:, -1]
        end_slope = end * (dg[:, -1] / g[:, -1] + (l + 1) / r[-1]) / self.k
        F, G, dF, dG = (f[self.l] for f in coulomb_waves(lmax, self.eta, self.k * r[-1]))
        outgoing = end_slope * (G + 1j * F) - end * (dG + 1j * dF)
        self.S = (end_slope * (G - 1j * F) - end * (dG - 1j * dF)) / outgoing
        self.u = u / outgoing[:, None]

    def elastic(self, angles):
        """The amplitudes, as (angles, final spin, initial spin)."""
        s = np.sin(angles / 2) ** 2
        coulomb = -self.eta / (2 * self.k * s) * self.phase[0] ** 2 * np.exp(-1j * self.eta * np.log(s))
        f = coulomb[:, None, None] * np.eye(int(2 * self.spin + 1))
        for l, P, phase, S in zip(self.l, self.projectors, self.phase, self.S, strict=True):
            size = np.sqrt(4 * np.pi * (2 * l + 1)) * phase**2 * (S - 1) / (2j * self.k)
            f = f + size * np.einsum("ma,msi->asi", harmonics(l, angles), P[:, :, l])
        return f

    def incoming(self, polar, azimuth):
        """χ⁺ is the sum over waves of u/kr times this, which is (waves, directions, spin, initial spin)."""
        return np.array(
            [
                np.sqrt(4 * np.pi * (2 * l + 1))
                * 1j**l
                * phase
                * np.einsum("md,msi->dsi", harmonics(l, polar, azimuth), P[:, :, l])
                for l, P, phase in zip(self.l, self.projectors, self.phase, strict=True)
            ]
        )

    def outgoing(self, angles, polar, azimuth):
        """Likewise the conjugate of χ⁻, as (waves, angles, directions, final spin, spin)."""
        parts = []
        for l, P, phase in zip(self.l, self.projectors, self.phase, strict=True):
            here = harmonics(l, polar, azimuth).conj()
            towards = np.einsum("ma,mfns->afns", harmonics(l, angles), P)
            parts.append(4 * np.pi * (-1j) ** l * phase * np.einsum("afns,nd->adfs", towards, here))
        return np.array(parts)


def one_step(before, after, radial, angular, angles, directions):
    """Born amplitudes with their flux factor, as (angles, final states, initial spin).

    The interaction is `radial`, on `before.r`, times `angular`, which is (directions, states of the nucleus, spin
    after, spin before).
    """
    polar, azimuth, weights = directions
    product = (after.u / (after.k * after.r))[:, None] * before.u / (before.k * before.r)
    integrals = integrate.simpson(product * radial * before.r**2, x=before.r)
    source = np.einsum("vw,wdsi->vdsi", integrals, before.incoming(polar, azimuth), optimize=True)
    source = np.einsum("d,dnts,vdsi->vdnti", weights, angular, source, optimize=True)
    T = np.einsum("vadft,vdnti->anfi", after.outgoing(angles, polar, azimuth), source, optimize=True)
    flux = np.sqrt(before.mu * after.mu * after.k / before.k) / (2 * np.pi * HBARC**2)
    return flux * T.reshape(len(angles), -1, T.shape[-1])


def observables(f):
    """dσ/dΩ in b/sr, and the analysing powers from their Cartesian forms, for f of (angles, final, initial spin)."""
    states = f.shape[-1]
    spin = (states - 1) / 2
    Sx, Sy, Sz = spin_matrices(spin)
    total = (np.abs(f) ** 2).sum((1, 2))

    def mean(operator):
        return np.einsum("afi,ij,afj->a", f, operator, f.conj()).real / total

    found = {"dXS/dA": total / states / 100, "Ay": mean(Sy / spin)}
    if spin == 1:
        found["iT11"] = np.sqrt(3) / 2 * mean(Sy)
        found["T20"] = mean(3 * Sz @ Sz - 2 * np.eye(3)) / np.sqrt(2)
        found["T21"] = -mean(1.5 * (Sx @ Sz + Sz @ Sx)) / np.sqrt(3)
        found["T22"] = mean(3 * (Sx @ Sx - Sy @ Sy)) / (2 * np.sqrt(3))
    return found
