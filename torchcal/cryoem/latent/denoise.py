"""The posterior mean of a change of shape, from a noisy back-projection of it, under a prior that is fitted to it.

Most changes are smooth displacements u of the consensus, or smooth changes o of its occupancy:

    change = u(x) · ∇consensus + o(x) · consensus + the rest

A few hundred numbers describe u and o, where the map takes thousands, so they show in far noisier images. The rest is
any map, and takes over as the images improve. Both have a variance that differs from place to place, since most of a
molecule is still.
"""

import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Spectra
from torchcal.cryoem.latent.rigid import gradient, positions

_NODES = 60  # about as many Gaussians cover the mask, and make up u and o
_NODE_WIDTH = 0.7  # their sd, in units of their spacing, and that of the blur which pools the variances of neighbours
_LEAST_FREEDOM = 20.0  # degrees of it that the prior starts with, so that a weak change can grow
_BANDS = 4
_VARIANCE_STEPS = 3
# In degrees of freedom: how firmly the variance of one place holds against a step.
_FLOW_HOLD = 0.3
_REST_HOLD = 8.0


class Denoiser:
    """A back-projection is precision · change + noise, whose covariance is that precision."""

    def __init__(self, consensus: Tensor, mask: Tensor, precision: Tensor) -> None:
        self.spectra = Spectra(len(consensus))
        self.mask = mask
        self.precision = precision
        self.root = precision.sqrt()
        self.inverse_root = torch.where(precision > 0, precision.rsqrt(), 0)
        spacing = max(1.5, float(mask.sum() / mask.max() / _NODES) ** (1 / 3))
        self.flow = _Flow(consensus, mask, precision, spacing)
        self.rest = _Rest(mask, precision, _NODE_WIDTH * spacing)

    def __call__(self, back_projections: Tensor) -> Tensor:
        flow = self.flow(back_projections)
        left = self.spectra.filtered(back_projections, self.inverse_root) - self.whitened(flow)
        return flow + self.mask * self.spectra.filtered(self.rest(left), self.inverse_root)

    def whitened(self, changes: Tensor) -> Tensor:
        """In units of the noise of the mean image."""
        return self.spectra.filtered(changes, self.root)


class _Flow:
    """Regression on the displacement and the occupancy at each node, with variances by MacKay's fixed point."""

    def __init__(self, consensus: Tensor, mask: Tensor, precision: Tensor, spacing: float) -> None:
        box = len(consensus)
        spectra = Spectra(box)
        self.inside = mask > 0.01 * mask.max()
        nodes = _nodes(mask, spacing)
        gaussians = _gaussian(nodes, positions(box)[:, self.inside].T, _NODE_WIDTH * spacing)
        fields = (mask * torch.cat([gradient(consensus), consensus[None]]))[:, self.inside]
        atoms = (gaussians[:, None] * fields).flatten(0, 1)
        seen = [spectra.filtered(self._volumes(some), precision)[:, self.inside] for some in atoms.split(8)]
        gram = (atoms @ torch.cat(seen).T).double()
        # Displacements have one unit and occupancies another, in each of which the mean atom has an SNR of 1.
        power = gram.diagonal().view(-1, 4).mean(0).clamp(min=1e-100)
        unit = torch.cat([power[:3].mean().expand(3), power[3:]]).rsqrt().repeat(len(nodes))
        self.atoms = atoms * unit[:, None].float()
        self.gram = (gram + gram.T) / 2 * torch.outer(unit, unit)
        same_kind = torch.block_diag(torch.ones(3, 3), torch.ones(1, 1))
        self.pooling = torch.kron(_gaussian(nodes, nodes, _NODE_WIDTH * spacing), same_kind).double()

    def __call__(self, back_projections: Tensor) -> Tensor:
        score = (back_projections[:, self.inside] @ self.atoms.T).double()
        excess = (score.square() - self.gram.diagonal()).sum(1, keepdim=True) / self.gram.square().sum()
        sd = excess.clamp(min=_LEAST_FREEDOM / len(self.gram)).sqrt().expand_as(score)
        for _ in range(_VARIANCE_STEPS):
            covariance = torch.cholesky_inverse(self._factor(sd))
            mean = (covariance * (sd * score)[:, None]).sum(-1)
            freedom = 1 - covariance.diagonal(0, 1, 2)
            sd = sd * ((mean.square() @ self.pooling + _FLOW_HOLD) / (freedom @ self.pooling + _FLOW_HOLD)).sqrt()
        mean = torch.cholesky_solve((sd * score)[..., None], self._factor(sd))[..., 0]
        return self._volumes((sd * mean).float() @ self.atoms)

    def _factor(self, sd: Tensor) -> Tensor:
        """Of the posterior precision, in units of the prior's sd. The second term outweighs the Gram's rounding."""
        scaled = self.gram * sd[:, None] * sd[..., None]
        return torch.linalg.cholesky(scaled + torch.diag_embed(1 + 1e-4 * scaled.diagonal(0, 1, 2)))

    def _volumes(self, values: Tensor) -> Tensor:
        volumes = values.new_zeros(len(values), *self.inside.shape)
        volumes[:, self.inside] = values
        return volumes


class _Rest:
    """A Wiener filter for maps in white noise, whose SNR is a product of one for each band and one for each place."""

    def __init__(self, mask: Tensor, precision: Tensor, blur: float) -> None:
        self.spectra = spectra = Spectra(len(mask))
        self.mask = mask / mask.max()
        seen = precision > 0
        place = spectra.shell / spectra.shell[seen].max() * (_BANDS - 1)
        # Their squares add up to 1.
        distance = (place - torch.arange(_BANDS)[:, None, None, None]).abs().clamp(max=1)
        self.bands = torch.cos(torch.pi / 2 * distance).float() * seen
        self.noise = spectra.volume(self.bands.square().to(torch.complex64))[:, :1, :1, :1]  # each band's variance
        self.blur = torch.exp(-2 * (torch.pi * blur * spectra.shell / spectra.box) ** 2).float()
        self.blurred_voxels = (2 * torch.pi**0.5 * blur) ** 3

    def __call__(self, whitened: Tensor) -> Tensor:
        return torch.stack([self._filtered(volume) for volume in whitened])

    def _filtered(self, volume: Tensor) -> Tensor:
        spectra = self.spectra
        parts = spectra.filtered(volume, self.bands)
        excess = parts.square() - self.noise
        place = self.mask
        for step in range(_VARIANCE_STEPS + 1):
            by_band = ((excess * place).sum((1, 2, 3), keepdim=True) / (self.noise * place.square().sum())).relu()
            snr = by_band * place
            gain = snr / (1 + snr)
            if step < _VARIANCE_STEPS:
                fitted = self._blurred((gain * (1 - gain) * parts.square()).sum(0))
                freedom = self._blurred((gain * self.noise).sum(0))
                hold = _REST_HOLD / self.blurred_voxels
                place = place * (fitted + hold) / (freedom + hold)
        return spectra.volume((spectra.of(gain * parts) * self.bands).sum(0))

    def _blurred(self, volume: Tensor) -> Tensor:
        return self.spectra.filtered(volume, self.blur).relu()


def _nodes(mask: Tensor, spacing: float) -> Tensor:
    """The points of a cubic grid that lie in the mask, and its highest point, so that there is one."""
    box = len(mask)
    axis = torch.arange(0, box - 0.5, spacing, dtype=torch.float32)
    grid = torch.cartesian_prod(axis, axis, axis)
    inside = mask[*grid.round().long().T] > 0.5 * mask.max()
    points = grid[inside] if inside.any() else (mask == mask.max()).nonzero()[:1].float()
    return points.flip(1) - box // 2


def _gaussian(centres: Tensor, points: Tensor, sd: float) -> Tensor:
    return torch.exp(-(torch.cdist(centres, points) / sd).square().clamp(max=40) / 2)
