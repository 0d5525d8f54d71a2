"""Each half-set under the components of the other, which have seen none of its noise."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchcal.cryoem.imaging import ranks
from torchcal.cryoem.latent.coarse import Coarse
from torchcal.cryoem.latent.components import Model
from torchcal.cryoem.latent.gaussian import Posterior, inner_products
from torchcal.cryoem.latent.rigid import CONTRAST, TANGENTS
from torchcal.cryoem.latent.slices import Images

_DECOY_TURNS = (67.0, 151.0, 263.0)  # in the image's plane, in degrees. They are no symmetry's
# A smaller excess than the sum of these may be an error of the model, however many particles show it.
_MISFIT_OF_NOISE = 0.01
_MISFIT_OF_SIGNAL = 1e-4  # of the consensus's sum of squares in a whitened image


def coordinates_by_band(coarse: Coarse, model: Model, half: int) -> Tensor:
    """(particles, bands, rank): posterior means without shells s − 1 to s + 1 in band s, and in the last with all."""
    rigid = coarse.rigid_model
    shells = torch.arange(1, coarse.last_shell + 1)
    used = ((torch.arange(coarse.last_shell + 3)[:, None] - shells).abs() > 1).double()
    transforms = rigid.grid.transform(model.components)
    prior_precision = model.prior.inverse()
    latent = torch.zeros(len(rigid.moves), len(used), len(model.components), dtype=torch.float32)
    for images in rigid.residuals.of_half(half):
        sizes = 2 * images.rings.cpu().bincount(minlength=coarse.last_shell + 1)[1:]
        by_ring = [inner_products(ring) for ring in rigid.design(images, transforms).split(sizes.tolist(), 2)]
        products = torch.tensordot(used, torch.stack(by_ring), 1).transpose(0, 1)
        mean = torch.linalg.solve(products[..., :-1, :-1] + prior_precision, products[..., :-1, -1])
        latent[images.rows] = mean[..., TANGENTS:].float()
    return ranks.total(latent)


@dataclass(frozen=True)
class Excess:
    """By how much images vary more along the changes of shape than along decoys, summed over a half-set.

    A decoy is the same change, turned in the image's plane. Ice, neighbours and junk do not know the particle's pose,
    so they vary as much along a decoy, whatever their statistics. A change of the molecule turns with the molecule.
    """

    total: Tensor  # (rank²,): of z zᵀ
    covariance: Tensor  # (rank², rank²): of that sum

    @classmethod
    def of(cls, coarse: Coarse, model: Model, half: int) -> "Excess":
        rigid = coarse.rigid_model
        rank = len(model.components)
        transforms = rigid.grid.transform(coarse.rigid_span.shape_of(model.components))
        misfit = _MISFIT_OF_NOISE + _MISFIT_OF_SIGNAL * float(coarse.estimate.information[CONTRAST, CONTRAST])
        moments = torch.zeros(1 + rank**2, 1 + rank**2, dtype=torch.float64)
        for images in rigid.residuals.of_half(half):
            design = rigid.design(images, transforms)
            excess = _beyond_noise(design, model.prior, 1 + misfit)
            for degrees in _DECOY_TURNS:
                design[:, TANGENTS:-1] = images.slices_at(_turned(images, degrees), rigid.grid, transforms)
                excess -= _beyond_noise(design, model.prior, 1) / len(_DECOY_TURNS)
            weights = 1 - coarse.estimate.junk[images.rows, None]
            terms = torch.cat([torch.ones_like(weights), weights * excess.flatten(1)], 1)
            moments += terms.T @ terms
        count, total = ranks.total(moments)[0].split([1, rank**2])
        return cls(total, moments[1:, 1:] - torch.outer(total, total) / count)


def evidence(excesses: list[Excess], forms: list[Tensor]) -> float:
    """In sd: the excess of zᵀ form z, with a form for each half-set."""
    pairs = list(zip(excesses, (form.flatten() for form in forms), strict=True))
    total = sum(float(form @ excess.total) for excess, form in pairs)
    variance = sum(float(form @ excess.covariance @ form) for excess, form in pairs)
    return total / math.sqrt(max(variance, 1e-300))


def _beyond_noise(design: Tensor, prior: Tensor, noise: float) -> Tensor:
    """z zᵀ of the posterior means, less what noise of that variance would give."""
    posterior = Posterior.of(inner_products(design), prior)
    z = posterior.mean[:, TANGENTS:]
    covariance = posterior.covariance[:, TANGENTS:, TANGENTS:]
    return z[:, :, None] * z[:, None] - noise * (covariance - covariance @ covariance)


def _turned(images: Images, degrees: float) -> Tensor:
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return images.planes.new_tensor([[cos, sin], [-sin, cos]]) @ images.planes
