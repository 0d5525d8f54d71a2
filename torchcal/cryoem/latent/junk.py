"""Picks that do not show the molecule: empty ones, and blobs of ice or of anything else."""

import torch
from torch import Tensor

from torchcal.cryoem.latent.slices import Images

_POWERS = (0.5, 3.0)  # of the two kinds of blob, relative to the molecule
_MOST_JUNK = 0.5  # a consensus of fewer particles than that would not be the molecule's
_STEPS = 20


class Blobs:
    """Smooth random density of the molecule's size: a sum of Gaussians on a grid, with normal heights."""

    def __init__(self, radius: float) -> None:
        steps = torch.cartesian_prod(*[torch.arange(-2.0, 3.0, dtype=torch.float32)] * 2)
        self.centres = 0.5 * radius * steps[steps.norm(dim=1) < 2.5]
        self.width = 0.3 * radius

    def log_likelihoods(self, images: Images, values: Tensor, power: Tensor) -> Tensor:
        """(particles, kinds), over that of an empty image. `power` is the molecule's sum of squares in each image."""
        k = images.frequencies * images.planes[0, 0].norm()
        envelope = torch.exp(-2 * (torch.pi * self.width) ** 2 * k.square().sum(1, keepdim=True))
        phase = -2 * torch.pi * k @ self.centres.to(k).T
        real = envelope * phase.cos()
        imaginary = envelope * phase.sin()
        pairs = real[:, :, None] * real[:, None] + imaginary[:, :, None] * imaginary[:, None]
        products = (images.gain.square() @ pairs.flatten(1)).unflatten(1, pairs.shape[1:]).cpu().double()
        score = ((images.gain * values.real) @ real + (images.gain * values.imag) @ imaginary).cpu().double()
        variance = power / products.diagonal(0, 1, 2).sum(1).clamp(min=1e-30)
        gains = []
        for relative in _POWERS:
            factor = torch.linalg.cholesky(torch.eye(len(self.centres)) + relative * variance[:, None, None] * products)
            white = torch.linalg.solve_triangular(factor, score[..., None], upper=False)
            gains.append(relative * variance * white.square().sum((1, 2)) / 2 - factor.diagonal(0, 1, 2).log().sum(1))
        return torch.stack(gains, 1)


def junk_probability(molecule: Tensor, blobs: Tensor) -> Tensor:
    """From log likelihoods over that of an empty image. The share of each kind is estimated by EM."""
    likelihood = torch.column_stack([molecule, torch.zeros_like(molecule), blobs]).softmax(1)
    shares = torch.tensor([1.0] + [0.01] * (1 + len(_POWERS)), dtype=torch.float64)
    for _ in range(_STEPS):
        shares = shares * (likelihood.T @ (1 / (likelihood @ shares))) / len(likelihood) + 1e-9
        shares[0] = shares[0].clamp(min=1 - _MOST_JUNK)
    return 1 - shares[0] * likelihood[:, 0] / (likelihood @ shares)
