"""The images less the projections of the consensus, and the noise that is measured on them."""

import torch
from torch import Tensor

from torchcal.cryoem.imaging import ranks
from torchcal.cryoem.imaging.fourier import Lattice, dot
from torchcal.cryoem.imaging.stream import Batch, Stream
from torchcal.cryoem.latent.consensus import PADDING
from torchcal.cryoem.latent.slices import Whitened

_INTERPOLATION_ERROR = 0.01  # of the signal's power. It is the least noise, even in images that have none


def whitened_residuals(images: Stream, consensus: Tensor, radius: float, last_shell: int, weights: Tensor) -> Whitened:
    """`radius` is the molecule's, in units of the box, and `weights` are the particles'.

    Ice lies under the CTF too, so the noise is greater where the CTF is. It is averaged with weights CTF², as it counts
    in a fit.
    """
    lattice = Lattice(images.box, PADDING)
    grid = lattice.to_grid(consensus).to(images.device)
    sums = torch.zeros(3, len(weights), lattice.shells, dtype=torch.float32)  # for each particle and ring
    middle = _Middle(images.box, radius)

    def less_its_projection(half: int, batch: Batch) -> Batch:
        # A batch's values are CTF × image and its weights CTF², so the residual is CTF × (image − CTF × projection).
        projection = batch.project(grid, PADDING)
        expected = batch.weights * projection
        residual = batch.values - expected
        contrast = dot(residual, projection).sum((1, 2)) / dot(expected, projection).sum((1, 2)).clamp(min=1e-30)
        noise = residual - contrast[:, None, None] * expected
        power = dot(noise, noise) + _INTERPOLATION_ERROR * dot(expected, expected)
        in_ring = torch.nn.functional.one_hot(batch.rings.flatten(), lattice.shells).to(power)
        sums[:, batch.rows] = (torch.stack([power, batch.weights, batch.weights.square()]).flatten(2) @ in_ring).cpu()
        middle.add(noise, weights[batch.rows])
        return batch._replace(values=residual)

    residuals = images.saved(images.box, less_its_projection)
    power, weight, square_weight = ranks.total(sums)
    spectrum = (weights.float() @ power / (weights.float() @ weight)).nan_to_num(1e30).clamp(min=1e-30)
    total = weight[:, 1:].sum(1).clamp(min=1e-15)
    measured = power[:, 1:] @ (1 / spectrum[1:]) / total
    median = measured.median().clamp(min=1e-30)
    levels = _levels(measured / median, square_weight[:, 1:].sum(1) / total**2)
    return Whitened(residuals, last_shell, spectrum * median * middle.share(), levels)


def _levels(measured: Tensor, chance: Tensor) -> Tensor:
    """Each particle's noise variance over the median. `chance` is the variance of the logarithm of its measurement."""
    logarithm = measured.clamp(min=0.1).log()
    variance = (logarithm.square() - chance).mean().relu()
    return torch.exp(logarithm * variance / (variance + chance).clamp(min=1e-30))


class _Middle:
    """The noise where the molecule is, over that of the whole image, which its neighbours raise."""

    def __init__(self, box: int, radius: float) -> None:
        self.box = box
        x = torch.fft.fftfreq(box, dtype=torch.float32)  # the origin is the first pixel
        self.window = torch.exp(-(x[:, None].square() + x.square()) / (2 * radius**2))
        self.powers = torch.zeros(2, box, box // 2 + 1, dtype=torch.float32)  # of whole images, and of windowed ones

    def add(self, values: Tensor, weights: Tensor) -> None:
        reach = values.shape[2] - 1
        if reach != (self.box - 1) // 2:  # the images of a rarer geometry
            return
        spectra = values.new_zeros(len(values), *self.powers.shape[1:])
        spectra[:, : reach + 1, : reach + 1] = values[:, reach:]
        spectra[:, -reach:, : reach + 1] = values[:, :reach]
        spectra[:, -reach:, 0] = values[:, reach + 1 :, 0].flip(1).conj()
        windowed = torch.fft.rfft2(torch.fft.irfft2(spectra, self.window.shape) * self.window.to(values.device))
        for total, part in zip(self.powers, (spectra, windowed), strict=True):
            total += torch.tensordot(weights.to(values.real), dot(part, part), 1).cpu()

    def share(self) -> Tensor:
        """For each ring. It is at most 1, since an excess in the middle may be the molecule's motion."""
        whole, windowed = ranks.total(self.powers)
        # If the noise were the same everywhere, the window would multiply its autocovariance by its own.
        covariance, overlap = torch.fft.irfft2(
            torch.stack([whole, torch.fft.rfft2(self.window).abs().square()]), self.window.shape
        )
        even = torch.fft.rfft2(covariance * overlap).real / self.box**2
        k = torch.fft.fftfreq(self.box, 1 / self.box, dtype=torch.float32)
        ring = torch.hypot(k[:, None], k[: whole.shape[1]]).round().long().flatten()
        found, expected = (ring.bincount(power.flatten())[: whole.shape[1]] for power in (windowed, even))
        return (found / expected).nan_to_num(1).clamp(0.1, 1)
