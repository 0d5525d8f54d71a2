"""A dispersive potential: absorption that varies with energy also changes the real part.

With x the energy above Fermi's and W even in it, the real depth gains ΔV(x) = (1/π) P∫ W(x′)/(x′ − x) dx′.
"""

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import Scalar
from torchcal.errors import InputError
from torchcal.reactions import potentials
from torchcal.reactions.kinematics import Nucleus, Reaction, warn_of_estimates

# With x′ = x exp(s), ΔV = (1/π) P∫ W/sinh s ds. Nodes that straddle the pole evenly give that to 1e-9.
_STEP = 0.35
_NODES = _STEP * (np.arange(-50, 50) + 0.5)


def volume(x: Scalar, A: Scalar, B: Scalar) -> tuple[Scalar, Scalar]:
    """W = A x²/(x² + B²) and its ΔV, at the energy `x` above Fermi's. They, `A` and `B` are in MeV."""
    return A * x**2 / (x**2 + B**2), A * abs(B) * x / (x**2 + B**2)


def surface(x: Scalar, A: Scalar, B: Scalar, C: Scalar) -> tuple[Tensor, Tensor]:
    """W = A x²/(x² + B²) exp(−C |x|) and its ΔV, with `x`, `A` and `B` as for `volume`, and `C` in 1/MeV."""
    zero = next((0 * v for v in (x, A, B, C) if isinstance(v, Tensor)), torch.zeros((), dtype=torch.float64))
    energy, depth, width, decay = ((zero + v)[..., None] for v in (x, A, B, C))

    def absorption(x: Tensor) -> Tensor:
        return depth * x**2 / (x**2 + width**2) * torch.exp(-decay * x.abs())

    s = torch.tensor(_NODES).to(energy)
    integral = (absorption(energy * s.exp()) / s.sinh()).sum(-1)
    return absorption(energy)[..., 0], energy[..., 0].sign() * _STEP / np.pi * integral


def central(
    r: Tensor,
    x: Scalar,
    V0: Scalar,
    lam: Scalar,
    Rv: Scalar,
    av: Scalar,
    Av: Scalar,
    Bv: Scalar,
    As: Scalar,
    Bs: Scalar,
    Cs: Scalar,
    Rd: Scalar,
    ad: Scalar,
) -> Tensor:
    """`potentials.central` with Vv = V0 exp(−lam x) + ΔV of the volume term, and Vd = ΔV of the surface term.

    Args:
        r: The radius, in fm.
        x: Elab less the Fermi energy, in MeV.
        V0, lam: The smooth real depth at the Fermi energy, in MeV, and its rate of decay, in 1/MeV.
        Rv, av: The radius and the diffuseness of the volume terms, in fm.
        Av, Bv: As for `volume`.
        As, Bs, Cs: As for `surface`.
        Rd, ad: The radius and the diffuseness of the surface terms, in fm.
    """
    Wv, volume_shift = volume(x, Av, Bv)
    Wd, surface_shift = surface(x, As, Bs, Cs)
    Vv = V0 * torch.exp(r.new_zeros(()) - lam * x) + volume_shift
    return potentials.central(r, Vv, Rv, av, Wv, Rv, av, Wd, Rd, ad, surface_shift)


def fermi_energy(reaction: Reaction) -> float:
    """In MeV: minus the mean energy to separate the `reaction`'s nucleon from the target and from the compound."""
    nucleon = reaction.projectile
    if nucleon.A != 1 or reaction.target.A < 3:
        raise InputError(f"A Fermi energy is that of a nucleon in one isotope, not of {reaction}.")
    below, above = (Nucleus(reaction.target.A + n, reaction.target.Z + n * nucleon.Z) for n in (-1, 1))
    warn_of_estimates(below, above)
    return (above.mass - below.mass) / 2 - nucleon.mass
