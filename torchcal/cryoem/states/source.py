"""Where the latent comes from: the user, the images, or a saved model."""

from dataclasses import dataclass

from torch import Tensor

from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent import lowrank
from torchcal.cryoem.latent.axes import MOST_AXES
from torchcal.cryoem.latent.coarse import Coarse
from torchcal.cryoem.states.space import Given, Space

_LEAST_RANK = 4


@dataclass(frozen=True)
class LatentSource:
    """What is known of the latent before any image is read."""

    given: Given | None
    independent: bool  # of the images, so that it needs no fit beside it
    dim: int | None  # the number of components that was asked for
    resolution: float | None
    saved: Space | None = None

    @classmethod
    def of_model(cls, space: Space, resolution: float | None) -> "LatentSource":
        return cls(space.given, space.embedding is None, space.axes.shape[1], resolution, space)

    @property
    def values(self) -> Tensor | None:
        """None if they have yet to be fitted."""
        if self.saved is not None:
            return self.saved.reported
        return None if self.given is None else self.given.values

    @property
    def columns(self) -> int:
        return self._rank if self.values is None else self.values.shape[1]

    @property
    def most_components(self) -> int:
        return self.dim or min(self.columns, MOST_AXES)

    @property
    def _rank(self) -> int:
        """A fitted latent has a coordinate more than the components, so that a nuisance need not displace a motion."""
        return _LEAST_RANK if self.given is not None else max(_LEAST_RANK, (self.dim or 0) + 1)

    def plan(self, stream: Stream, coarse_box: int) -> None:
        """Refuses a fit that the memory cannot hold."""
        if self.saved is None and not self.independent:
            lowrank.plan(stream, coarse_box, self._rank)

    def space(self, coarse: Coarse, seed: int) -> Space:
        if self.saved is not None:
            return self.saved
        embedding = None if self.independent else lowrank.fit_latent(coarse, self._rank, seed)
        return Space.of(coarse, self.given, embedding, self.dim)
