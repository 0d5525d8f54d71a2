"""What the microscope does to a projection, in RELION's conventions.

image(k) = CTF(k′) · exp(i odd(k′) + 2πi k·origin) · map(Aᵀk′),    k′ = magnification · k
CTF = scale · exp(−B s²/4) · sin(π λ defocus(θ) s² − π/2 Cs λ³ s⁴ + phase shift + asin(contrast) − even(k′))
"""

import json
from itertools import zip_longest
from math import comb

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.files import aberrations
from torchcal.cryoem.files.particles import Particles
from torchcal.errors import InputError


class Optics:
    """The particles' CTFs. `group` numbers the sets that share a pixel size, a magnification and aberrations."""

    def __init__(self, particles: Particles) -> None:
        column = particles.column
        self.has_ctf = any(particles.has(f"rlnDefocus{part}") for part in ("U", "V", "Angle"))
        self.scale = torch.tensor(column("rlnCtfScalefactor", 1))
        self.damping = torch.tensor(column("rlnCtfBfactor", 0) / 4)
        tilt = np.zeros((len(particles), 2))
        if self.has_ctf:
            wavelength = aberrations.wavelength(particles.positive("rlnVoltage"))
            cs = 1e7 * column("rlnSphericalAberration")
            contrast = column("rlnAmplitudeContrast")
            if (np.abs(contrast) > 1).any():
                raise InputError(f"The amplitude contrast is a fraction, and {particles.path} has {contrast.max()}.")
            u = np.pi * wavelength * column("rlnDefocusU")
            v = np.pi * wavelength * column("rlnDefocusV") if particles.has("rlnDefocusV") else u
            angle = 2 * np.deg2rad(column("rlnDefocusAngle", 0))
            defocus = (u + v) / 2, (u - v) / 2 * np.cos(angle), (u - v) / 2 * np.sin(angle)
            constant = np.deg2rad(column("rlnPhaseShift", 0)) + np.arcsin(contrast)
            self.chi = torch.tensor(np.stack([*defocus, -np.pi / 2 * cs * wavelength**3, constant], 1))
            tilt = np.stack([-2e-3 * np.pi / 3 * cs * wavelength**2 * column(f"rlnBeamTilt{a}", 0) for a in "XY"], 1)
        shared = np.column_stack([particles.optics_row, particles.pixel_size, tilt])
        _, first, self.group = np.unique(shared, axis=0, return_index=True, return_inverse=True)
        groups = particles[first]
        self.pixel_size = particles.pixel_size[first]
        entries = [groups.column(f"rlnMagMat{i}{j}", i == j) for i in range(2) for j in range(2)]
        self.magnification = np.stack(entries, 1).reshape(-1, 2, 2)
        if (np.abs(np.linalg.det(self.magnification)) < 0.1).any():
            raise InputError(f"A magnification matrix (rlnMagMat) of {particles.path} is singular.")
        self.even = _coefficients(groups, "rlnEvenZernike")
        self.odd = [_tilted(*pair) for pair in zip(_coefficients(groups, "rlnOddZernike"), tilt[first], strict=True)]
        self.premultiplied = groups.column("rlnCtfDataAreCtfPremultiplied", 0) != 0
        self.phase_flipped = groups.column("rlnCtfDataArePhaseFlipped", 0) != 0


class Transfer:
    """One group's optics on frequencies `k` of shape (pixels, 2), in 1/Å."""

    def __init__(self, optics: Optics, group: int, k: np.ndarray, device: torch.device | str = "cpu") -> None:
        x, y = optics.magnification[group] @ k.T
        s2 = x * x + y * y
        basis = np.stack([s2, x * x - y * y, 2 * x * y, s2 * s2, np.ones_like(s2)])
        self.optics = optics
        self.group = group
        self.basis = torch.tensor(basis, dtype=torch.float32, device=device)
        self.even = torch.tensor(zernike(optics.even[group], 0, x, y)).to(self.basis)
        self.odd = torch.tensor(zernike(optics.odd[group], 1, x, y)).to(self.basis)

    def ctf(self, rows: np.ndarray) -> Tensor:
        optics = self.optics
        basis = self.basis
        if optics.has_ctf:
            ctf = torch.addmm(-self.even, optics.chi[rows].to(basis), basis).sin_()
        else:
            ctf = basis.new_ones(len(rows), basis.shape[1])
        if optics.phase_flipped[self.group]:
            ctf.abs_()
        if optics.damping[rows].any():
            ctf *= torch.outer(-optics.damping[rows].to(basis), basis[0]).exp_()
        return ctf.mul_(optics.scale[rows, None].to(basis))


def zernike(coefficients: list[float], parity: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Σ c Zₙᵐ over the even or the odd n, and m = −n, −n + 2, ..., n. Negative m takes the sine."""
    orders = ((n, m) for n in range(parity, 99, 2) for m in range(-n, n + 1, 2))
    radius = np.hypot(x, y)
    angle = np.arctan2(y, x)
    total = np.zeros_like(x)
    for c, (n, m) in zip(coefficients, orders, strict=False):
        if c:
            last = (n - abs(m)) // 2
            terms = (
                (-1) ** j * comb(n - j, j) * comb(n - 2 * j, last - j) * radius ** (n - 2 * j) for j in range(last + 1)
            )
            total += c * sum(terms) * (np.cos(m * angle) if m >= 0 else np.sin(-m * angle))
    return total


def _coefficients(groups: Particles, label: str) -> list[list[float]]:
    cells = groups.raw(label) if groups.has(label) else ["[]"] * len(groups)
    try:
        return [[float(c) for c in json.loads(cell)] for cell in cells]
    except (ValueError, TypeError):
        raise InputError(f"{groups.path}: {label} must be a list of numbers such as [0.1,-2].") from None


def _tilted(odd: list[float], coma: np.ndarray) -> list[float]:
    """A beam tilt adds to the coma, and cancels the shift that Zernike's coma contains."""
    x, y = coma
    return [c + added for c, added in zip_longest(odd, [2 * y, 2 * x, 0, y, x], fillvalue=0.0)]
