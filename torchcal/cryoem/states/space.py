"""The latent, given or fitted, and the few coordinates in it along which the images change."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.cryoem.latent.axes import informative_axes
from torchcal.cryoem.latent.coarse import Coarse
from torchcal.cryoem.latent.lowrank import Embedding
from torchcal.cryoem.latent.nuisances import Nuisances
from torchcal.cryoem.states.density import Measured
from torchcal.preimage.latent import posterior_mean

LAST = -1  # the band that has seen every shell
_CHUNK = 4096


@dataclass(frozen=True)
class Given:
    """A user's latent."""

    values: Tensor  # (particles, columns)
    sd: Tensor | None  # of their noise, likewise

    @cached_property
    def shrunk(self) -> Tensor:
        """A noisy latent's posterior mean. Slopes on the latent itself would come out too flat."""
        return self.values if self.sd is None else as_tensor(posterior_mean(self.values, self.sd))


@dataclass(frozen=True)
class Space:
    """The particles in the latent.

    A latent that was fitted to a shell's noise would sort that noise into false motion. So a fitted latent comes in
    several versions, called bands: band s was found without shell s and its neighbours, and serves that shell. The last
    band was found from all shells, and is the one that is reported. A given latent has one band.

    A given latent that may have been fitted to the images has an `embedding` beside it, as cross-validated evidence.
    """

    given: Given | None
    embedding: Embedding | None
    nuisances: Nuisances
    axes: Tensor  # (columns, components): from the centred latent to the coordinates

    @classmethod
    def of(cls, coarse: Coarse, given: Given | None, embedding: Embedding | None, dim: int | None) -> "Space":
        by_band = _by_band(given, embedding)
        # A fitted column of noise has a posterior far wider than its spread, which would swamp that of an axis.
        used = embedding.usable(dim or 1) if given is None and embedding is not None else slice(None)
        found = informative_axes(coarse, (by_band - by_band[:, LAST].mean(0))[..., used], dim)
        axes = found.new_zeros(by_band.shape[2], found.shape[1])
        axes[used] = found
        # A constant column is scaled by its spread, which leaves rounding errors of any size in its row.
        varies = (by_band[:, LAST] != by_band[0, LAST]).any(0)
        return cls(given, embedding, (embedding or coarse).nuisances, torch.where(varies[:, None], axes, 0))

    @property
    def may_sort_noise(self) -> bool:
        """Whether the latent may have been fitted to the very noise of the shells that it serves."""
        return self.given is not None and self.embedding is not None

    @cached_property
    def points(self) -> Tensor:
        """(particles, columns): each particle's most probable place in the latent."""
        return _by_band(self.given, self.embedding)[:, LAST].double()

    @cached_property
    def centre(self) -> Tensor:
        return self.points.mean(0)

    @property
    def reported(self) -> Tensor:
        return self.points if self.given is None else self.given.values

    @property
    def reported_sd(self) -> Tensor | None:
        if self.given is not None:
            return self.given.sd
        assert self.embedding is not None
        return self.embedding.covariance.diagonal(0, 1, 2).sqrt()

    @property
    def weights(self) -> Tensor:
        """The probability that each particle is no junk, but never zero for all."""
        return (1 - self.nuisances.junk.double()).clamp(min=1e-6)

    @cached_property
    def coordinates(self) -> Tensor:
        """(particles, bands, components)"""
        return torch.cat([self.places(part) for part in _by_band(self.given, self.embedding).split(_CHUNK)])

    def places(self, latent: Tensor) -> Tensor:
        """The coordinates of points in the latent."""
        return (latent.double() - self.centre) @ self.axes

    def measured(self) -> Measured:
        """The coordinates as unbiased estimates with their noise, which is zero if it is unknown."""
        axes = self.axes
        if self.given is not None:
            variance = torch.zeros_like(self.points) if self.given.sd is None else self.given.sd.square()
            noise = torch.tensordot(variance, axes[:, :, None] * axes[:, None], 1)
            return Measured(self.places(self.given.values).numpy(), noise.numpy())
        assert self.embedding is not None
        prior = axes.T @ self.embedding.prior.double() @ axes
        covariance = axes.T @ self.embedding.covariance.double() @ axes
        # The inverse of the factor by which the prior, whose mean is zero, shrank each particle.
        stretch = prior @ torch.linalg.pinv((1 + 1e-6) * prior - covariance, hermitian=True)
        values = (stretch @ (self.points @ axes)[..., None])[..., 0] - self.centre @ axes
        return Measured(values.numpy(), (stretch @ covariance).numpy())

    def others(self) -> Tensor:
        """(particles, n): the directions of the latent that are uncorrelated with the coordinates and each other."""
        spread = self.points.std(0)
        standard = (self.points - self.centre) / torch.where(spread > 0, spread, 1)
        coordinates = self.coordinates[:, LAST]
        rest = standard - coordinates @ torch.linalg.lstsq(coordinates, standard, driver="gelsd").solution
        variances, directions = torch.linalg.eigh(rest.T @ rest / len(rest))
        return rest @ directions[:, variances > 1e-6]

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Values, (particles, bands, n), that are free of each band's own noise, and a matrix from them to the latent.

        Those of a latent that may sort noise are the fitted one, and the matrix is its best linear prediction.
        """
        if self.given is None or self.embedding is None:
            return _by_band(self.given, self.embedding), torch.eye(len(self.axes), dtype=torch.float64)
        fitted = self.embedding.by_band[:, LAST].double()
        prediction = torch.linalg.lstsq(fitted - fitted.mean(0), self.points - self.centre, driver="gelsd").solution
        return self.embedding.by_band, prediction


def _by_band(given: Given | None, embedding: Embedding | None) -> Tensor:
    """(particles, bands, columns)"""
    if given is not None:
        return given.shrunk[:, None]
    assert embedding is not None
    return embedding.by_band
