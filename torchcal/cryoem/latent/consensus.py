"""The consensus map, the region that it fills, and the shell at which its signal ends."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot, wiener
from torchcal.cryoem.imaging.regression import Regression, averages, unweighted
from torchcal.cryoem.imaging.stream import Stream

PADDING = 2
FEWEST_SHELLS = 4
_SMOOTHING = 7.0  # Å: the sd of the blur before the map is thresholded
_MARGIN = 9.0  # Å: added around the density, for parts that move out of it
_THRESHOLD = 0.1  # of the peak. A domain that moves far, or is often absent, is faint
_ABOVE_NOISE = 3.0  # in sd: the least threshold, for a map so noisy that the other would take in the solvent
_SPECK = 0.02  # of the largest part's mass. Smaller parts are noise
_NOISE_FSC = 0.3  # below which a shell's consensus is too poor to measure a change against
_INFORMATION_KEPT = 0.95


@dataclass(frozen=True)
class Consensus:
    """Unfiltered maps of all particles, and of each half-set."""

    whole: Tensor
    halves: Tensor

    @classmethod
    def of(cls, stream: Stream) -> "Consensus":
        lattice = Lattice(stream.box, PADDING)
        (solution,) = Regression(stream, lattice).solve(unweighted, both=True)
        *halves, whole = averages(solution, lattice)
        return cls(whole, torch.stack(halves))

    def cropped(self, box: int) -> "Consensus":
        """In a smaller box, with the same grey values."""
        full = len(self.whole)
        if box == full:
            return self
        axes = (-3, -2, -1)
        spectra = torch.fft.fftn(torch.fft.ifftshift(torch.cat([self.whole[None], self.halves]), axes), dim=axes)
        k = torch.fft.fftfreq(box, 1 / box).round().long()
        small = torch.fft.ifftn(spectra[:, k[:, None, None], k[:, None], k], dim=axes).real * (box / full) ** 3
        small = torch.fft.fftshift(small, axes)
        return Consensus(small[0], small[1:])

    def filtered(self, mask: Tensor) -> Tensor:
        """The best estimate of the molecule: inside `mask`, above the solvent, and filtered by its FSC."""
        spectra = Spectra(len(mask))
        fsc = spectra.fsc(*spectra.of(mask * self.halves))
        smooth = spectra.filtered(mask * self.whole, spectra.spread(wiener(fsc).clamp(min=1e-3)))
        return smooth * (4 * mask).clamp(max=1)

    def mask(self, pixel_size: float) -> Tensor:
        """Soft and generous, around the density that stands out of the solvent."""
        box = len(self.whole)
        sphere = Lattice(box).sphere
        inside = sphere.numpy() > 0.99
        width = np.clip(_SMOOTHING / pixel_size, 0.5, box / 16)
        density, noise = (
            ndimage.gaussian_filter(v.numpy(), width) for v in (self.whole, self.halves.diff(dim=0)[0] / 2)
        )
        density -= np.median(density[inside])
        density *= np.sign(np.mean(density[inside] ** 3))  # dark particles draw a warning elsewhere
        threshold = max(_THRESHOLD * density[inside].max(), _ABOVE_NOISE * noise[inside].std())
        parts, _ = ndimage.label((density > threshold) & inside)
        mass = np.bincount(parts.ravel(), density.ravel())[1:]
        if not len(mass):
            return sphere
        dense = np.isin(parts, 1 + np.flatnonzero(mass > _SPECK * mass.max()))
        margin = max(_MARGIN / pixel_size, 1)
        outside = (ndimage.distance_transform_edt(~dense) / margin - 0.5).clip(0, 2)
        return sphere * torch.from_numpy((1 + np.cos(np.pi * outside / 2)) / 2).float()

    def last_shell(self, mask: Tensor) -> int:
        """Beyond it, the images tell little of a motion: the map is noise there, or its signal is weak.

        A small displacement changes the map by its gradient, so a shell's information is its summed SNR times k².
        """
        spectra = Spectra(len(mask))
        first, second = spectra.of(mask * self.halves)
        difference = spectra.of(self.halves[0] - self.halves[1])
        snr = spectra.sums(dot(first, second)).relu() / spectra.sums(dot(difference, difference)).clamp(min=1e-300)
        is_noise = spectra.fsc(first, second) < _NOISE_FSC
        is_noise[:FEWEST_SHELLS] = False
        has_ended = (is_noise & is_noise.roll(-1)).cumsum(0) > 0  # one poor shell may be a zero of the CTF
        information = (snr * spectra.counts * torch.arange(spectra.shells) ** 2 * ~has_ended).cumsum(0)
        return max(FEWEST_SHELLS, int((information < _INFORMATION_KEPT * information[-1]).sum()))
