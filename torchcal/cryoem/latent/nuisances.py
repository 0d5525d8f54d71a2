"""How images of one rigid molecule differ: in noise, contrast, sharpness, alignment and magnification, or as junk.

    residual = CTF · slice(Σ δⱼ · tangentⱼ) + noise,    δ ~ N(0, prior)

The prior is a full covariance in the molecule's frame, since a long molecule is least well aligned about its own axis.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.cryoem.imaging import ranks
from torchcal.cryoem.imaging.stream import Batch, Stream
from torchcal.cryoem.latent import rigid
from torchcal.cryoem.latent.consensus import Consensus
from torchcal.cryoem.latent.gaussian import Posterior, Scoring, inner_products
from torchcal.cryoem.latent.junk import Blobs, junk_probability
from torchcal.cryoem.latent.noise import whitened_residuals
from torchcal.cryoem.latent.slices import Images

_LARGEST_ANGLE = math.radians(30)  # poses that far off would have given no consensus
_USUAL_LEVEL = 1.5  # of the noise's variance, over its median
_SCORING_STEPS = 5
_MOST_FOR_THE_PRIOR = 10_000  # particles
_PARTICLES_AT_ONCE = 5000


@dataclass(frozen=True)
class Nuisances:
    """How the particles differ, other than in shape."""

    contrast: Tensor  # (particles,), about 1
    junk: Tensor  # (particles,): the probability that the image is not of this molecule
    angle_sd: float  # of the poses' errors about each axis, in degrees
    shift_sd: float  # and along each axis, in Å. Both are NaN if the images are too poor to tell

    @classmethod
    def of(cls, estimate: "Estimate", contrast: Tensor, prior: Tensor, pixel_size: float) -> "Nuisances":
        """Each axis counts by what the images tell of it, which is next to nothing for a turn about a tube's own."""
        information = estimate.information
        angle, shift = (
            float(((information[axes, axes] * prior[axes, axes]).sum() / information[axes, axes].trace()).sqrt())
            for axes in (rigid.TURNS, rigid.SHIFTS)
        )
        if not angle < _LARGEST_ANGLE:
            return cls(contrast, estimate.junk, math.nan, math.nan)
        return cls(contrast, estimate.junk, math.degrees(angle), shift * pixel_size)


class Estimate(NamedTuple):
    prior: Tensor  # (tangents, tangents)
    means: Tensor  # (particles, tangents): posterior ones, given that the image is no junk
    junk: Tensor  # (particles,)
    weights: Tensor  # (particles,): for a consensus, low for junk and for unusually noisy images
    information: Tensor  # (tangents, tangents): the mean inner products of their slices

    @property
    def moves(self) -> Tensor:
        """(particles, 6): the expected turns and shifts. Junk has none."""
        return (1 - self.junk[:, None]) * self.means[:, rigid.POSE]


class RigidModel:
    """The images about the projections of a consensus, and the tangents that explain part of what is left.

    `images` were realigned by the turns and shifts `moves`, (particles, 6). The model is linear about those poses, and
    the moves are added back to the residuals in linear form, so that the prior remains that of the original errors.
    `weights` are those that the particles had in the consensus.
    """

    def __init__(
        self, images: Stream, consensus: Consensus, mask: Tensor, last_shell: int, moves: Tensor, weights: Tensor
    ) -> None:
        self.consensus = consensus.filtered(mask)
        self.moves = moves
        self.weights = weights
        self.residuals = whitened_residuals(images, consensus.whole, rigid.radius(self.consensus), last_shell, weights)
        self.grid = self.residuals.grid
        self.tangents = rigid.tangents(self.consensus)
        self._transforms = self.grid.transform(self.tangents)

    @classmethod
    def unaligned(cls, images: Stream, consensus: Consensus, mask: Tensor, last_shell: int) -> "RigidModel":
        weights = torch.ones(len(images.particles), dtype=torch.float64)
        return cls(images, consensus, mask, last_shell, weights.new_zeros(len(weights), 6), weights)

    def following(self, estimate: Estimate, originals: Stream, mask: Tensor) -> "RigidModel":
        """The model about the poses of `estimate`, and about a consensus that leaves out its junk."""
        moves = estimate.moves
        weights = estimate.weights
        images = originals.saved(originals.box, lambda _, batch: _realigned(batch, moves[batch.rows], originals.box))
        consensus = Consensus.of(images.saved(images.box, lambda _, batch: _weighted(batch, weights[batch.rows])))
        return RigidModel(images, consensus, mask, self.residuals.last_shell, moves, weights)

    def design(self, images: Images, *transforms: Tensor) -> Tensor:
        """The slices of the tangents and of further `transforms`, and last the residual."""
        design = images.design(self._transforms, *transforms)
        design[:, -1:] += self.moves[images.rows, None].to(design) @ design[:, rigid.POSE]
        return design

    def estimate(self) -> Estimate:
        products, blobs = self._statistics()
        some = slice(None, None, math.ceil(len(products) / _MOST_FOR_THE_PRIOR))
        sample = products[some].double()
        information = sample[:, :-1, :-1].mean(0)
        prior = (0.01 * information[0, 0] / information.diagonal().clamp(min=1e-30)).clamp(max=1e6).diag()
        for _ in range(_SCORING_STEPS):
            posterior = Posterior.of(sample, prior)
            junk = junk_probability(posterior.gain + blobs[some, 0], blobs[some, 1:])
            scoring = Scoring(prior)
            scoring.add(sample, posterior, 1 - junk)
            prior = scoring.stepped()
        means, gains = zip(*_means_and_gains(products, prior), strict=True)
        junk = junk_probability(torch.cat(gains) + blobs[:, 0], blobs[:, 1:])
        weights = (1 - junk) / (self.residuals.level / _USUAL_LEVEL).clamp(min=1)
        return Estimate(prior, torch.cat(means), junk, weights, information)

    def with_noise(self, factor: Tensor) -> "RigidModel":
        """With the noise's variance multiplied by a factor for each shell."""
        other = copy.copy(self)
        other.residuals = replace(self.residuals, spectrum=self.residuals.spectrum * factor)
        return other

    def cleaned(self, estimate: Estimate) -> Stream:
        """The residuals less their estimated nuisances, each weighted by its precision and its chance to be no junk."""
        residuals = self.residuals

        def clean(half: int, batch: Batch) -> Batch:
            images = residuals.images(batch)
            coefficients = estimate.means[batch.rows].clone()
            coefficients[:, rigid.POSE] -= self.moves[batch.rows]
            design = images.design(self._transforms)[:, :-1]
            explained = images.unmirrored((coefficients[:, None].to(design) @ design)[:, 0])
            values = batch.values.flatten(1).clone()
            unwhitening = batch.weights.flatten(1)[:, images.pixels] / images.gain.clamp(min=1e-30)
            values[:, images.pixels] -= explained * unwhitening
            weights = (1 - estimate.junk[batch.rows]) / residuals.level[batch.rows]
            return _weighted(batch._replace(values=values.view_as(batch.values)), weights)

        return residuals.stream.saved(residuals.stream.box, clean)

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """Each image's inner products; and log likelihoods over an empty image's: of the consensus, then of blobs."""
        model = Blobs(rigid.radius(self.consensus))
        count = len(self.moves)
        products = torch.zeros(count, rigid.TANGENTS + 1, rigid.TANGENTS + 1, dtype=torch.float32)
        likelihoods = torch.zeros(count, 3, dtype=torch.float64)
        for images in self.residuals.of_half(None):
            design = self.design(images)
            own = inner_products(design)
            image = images.values + torch.view_as_complex(design[:, rigid.CONTRAST].unflatten(1, (-1, 2)))
            image = torch.view_as_real(image).flatten(1)
            products[images.rows] = own.float()
            likelihoods[images.rows, 0] = (image.square() - design[:, -1].square()).sum(1).cpu().double() / 2
            likelihoods[images.rows, 1:] = model.log_likelihoods(images, images.unmirrored(image), own[:, 0, 0])
        return ranks.total(products), ranks.total(likelihoods)


def _weighted(batch: Batch, weights: Tensor) -> Batch:
    weights = weights[:, None, None].to(batch.weights)
    return batch._replace(values=batch.values * weights, weights=batch.weights * weights)


def _realigned(batch: Batch, moves: Tensor, box: int) -> Batch:
    """With poses that follow the molecule's turns and shifts, (particles, 6)."""
    moves = moves.to(batch.planes)
    identity = torch.eye(3).to(moves).expand(len(moves), 3, 3)
    planes = batch.planes @ torch.linalg.matrix_exp(torch.linalg.cross(identity, moves[:, None, :3]))
    along_x, along_y = (2 * torch.pi / box * batch.planes @ moves[:, 3:, None]).float().unbind(1)
    reach = batch.values.shape[2] - 1
    k = torch.arange(-reach, reach + 1).to(along_x)
    phase = torch.exp(1j * along_y * k)[:, :, None] * torch.exp(1j * along_x * k[reach:])[:, None]
    return batch._replace(values=batch.values * phase, planes=planes)


def _means_and_gains(products: Tensor, prior: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for some in products.split(_PARTICLES_AT_ONCE):
        posterior = Posterior.of(some.double(), prior)
        yield posterior.mean, posterior.gain
