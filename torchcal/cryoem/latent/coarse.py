"""What the consensus explains, on small copies of the images. Every decision about the states is made on these.

The images are realigned until what is left of their poses' errors is small enough to be linear. Otherwise its square,
which is the same change of the map for an error and for its opposite, would pass for a change of shape.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice, Spectra
from torchcal.cryoem.imaging.stream import Batch, Stream
from torchcal.cryoem.latent import rigid
from torchcal.cryoem.latent.consensus import FEWEST_SHELLS, Consensus
from torchcal.cryoem.latent.nuisances import Estimate, Nuisances, RigidModel
from torchcal.cryoem.maps import check_contrast, resampled
from torchcal.errors import InputError

_USUAL_BOXES = (32, 48)  # the range of the small copies' box, which is a quarter of the full one
_LARGEST_BOX = 64  # to which it grows for a fit, if the signal reaches that far
_OUTSIDE_THE_MASK = 0.4  # the weight there, in the verdict, so that a part too rare for the consensus can show
_MOST_REALIGNMENTS = 3
_SMALL_SECOND_ORDER = 0.1  # a sum of squares over a whitened image
_SMALL_CHANGE_OF_WEIGHT = 0.04  # of the consensus's total weight, which is not worth a new one


@dataclass(frozen=True)
class Coarse:
    """All maps are in the box of `images`."""

    images: Stream
    residuals: Stream  # less the projections of their consensus
    rigid_model: RigidModel
    estimate: Estimate
    mask: Tensor  # where changes are looked for
    precision: Tensor  # of each voxel, from the mean particle
    rigid_span: rigid.RigidSpan

    @property
    def consensus(self) -> Tensor:
        return self.rigid_model.consensus

    @property
    def last_shell(self) -> int:
        """Of those that the latent and the verdict use."""
        return self.rigid_model.residuals.last_shell

    @property
    def nuisances(self) -> Nuisances:
        estimate = self.estimate
        contrast = 1 + estimate.means[:, rigid.CONTRAST]
        return Nuisances.of(estimate, contrast, estimate.prior, self.residuals.pixel_size)

    def with_noise(self, factor: Tensor) -> "Coarse":
        """With the noise's variance multiplied by a factor for each shell."""
        precision = self.precision * Spectra(len(self.mask)).spread(1 / factor)
        return replace(self, rigid_model=self.rigid_model.with_noise(factor), precision=precision)

    def shape_of(self, changes: Tensor) -> Tensor:
        """The part of `changes` that is one of shape, weighted by the mask, as spectra with noise of one size.

        They are voxels of an unpadded `Lattice`, fitted to residuals and multiplied by the root of their weights.
        """
        lattice = Lattice(self.residuals.box)
        gain = self.rigid_model.residuals.spectrum.rsqrt()
        gain[0] = gain[self.last_shell + 1 :] = 0
        spectra = Spectra(lattice.box)
        periodic = spectra.volume(torch.fft.ifftshift(changes * lattice.spread(gain), (-3, -2)))
        return spectra.of(self.rigid_span.shape_of_whitened(torch.fft.fftshift(periodic, (-3, -2, -1))))


def largest_box(stream: Stream, resolution: float | None, fitted: bool) -> int:
    """The most that `prepare` may choose, for plans of memory. `fitted` says whether `fit_latent` will follow."""
    if resolution is not None:
        return _box_for(stream, _shell_at(stream, resolution))
    return min(stream.box, _LARGEST_BOX) if fitted else _box_for(stream, 0)


def prepare(stream: Stream, mask: Tensor | None, resolution: float | None, fitted: bool) -> Coarse:
    """Without a `mask`, one is made from the consensus. Without a `resolution`, in Å, the signal's end is taken."""
    images = stream.saved(largest_box(stream, resolution, fitted), _without_mean)
    consensus = Consensus.of(images)
    if not consensus.whole.any():
        raise InputError(f"The images of {stream.particles.path} are blank.")
    check_contrast(consensus.whole)
    molecule = consensus.mask(images.pixel_size)
    last_shell = consensus.last_shell(molecule) if resolution is None else _shell_at(stream, resolution)
    box = min(_box_for(stream, last_shell), images.box)
    images = images.cropped(box)
    molecule = resampled(molecule, box)
    if mask is None:
        mask = molecule
        emphasis = mask.maximum(_OUTSIDE_THE_MASK * Lattice(box).sphere)
    else:
        mask = emphasis = resampled(mask, box)
    # A mask may cover one domain, and the poses are those of the whole molecule.
    molecule = molecule.maximum(mask)
    rounds = _MOST_REALIGNMENTS if fitted else 0  # a latent that did not see the images does not follow their errors
    model = RigidModel.unaligned(images, consensus.cropped(box), molecule, min(last_shell, (box - 1) // 2))
    residuals = model.residuals.stream
    model, estimate = _aligned(images, model, molecule, rounds)
    precision = model.residuals.precision(1 - estimate.junk)
    span = rigid.RigidSpan(model.consensus, emphasis, precision)
    return Coarse(images, residuals, model, estimate, mask, precision, span)


def _without_mean(half: int, batch: Batch) -> Batch:
    """An image's mean is that of its ice. Left in, it would lift the consensus above the threshold of the mask."""
    return batch._replace(values=batch.values * (batch.rings > 0), weights=batch.weights * (batch.rings > 0))


def _aligned(images: Stream, model: RigidModel, mask: Tensor, rounds: int) -> tuple[RigidModel, Estimate]:
    """Each round moves the images to their estimated poses, and makes a consensus without the junk."""
    estimate = model.estimate()
    for _ in range(rounds):
        if _has_settled(model, estimate):
            break
        model = model.following(estimate, images, mask)
        estimate = model.estimate()
    return model, estimate


def _has_settled(model: RigidModel, estimate: Estimate) -> bool:
    """A step whose first order has the share f of the molecule's power has about f² in its second."""
    step = estimate.moves - model.moves
    first_order = (step @ estimate.information[rigid.POSE, rigid.POSE] * step).sum(1).mean()
    is_linear = first_order**2 < _SMALL_SECOND_ORDER * estimate.information[0, 0]
    # By their noise, so that one glaring image counts.
    level = model.residuals.level
    reweighting = (level * (estimate.weights - model.weights).abs()).sum() / (level * model.weights).sum()
    return bool(is_linear and reweighting < _SMALL_CHANGE_OF_WEIGHT)


def _shell_at(stream: Stream, resolution: float) -> int:
    coarsest = stream.length / FEWEST_SHELLS
    if not 0 < resolution <= coarsest:
        raise InputError(f"The resolution must be above 0 and at most {coarsest:.3g} Å, not {resolution}.")
    return math.floor(min(stream.length / resolution, stream.box) + 0.5)


def _box_for(stream: Stream, last_shell: int) -> int:
    usual = int(np.clip(stream.box // 8 * 2, *_USUAL_BOXES))
    return min(stream.box, max(usual, 4 * (last_shell // 2 + 1)))
