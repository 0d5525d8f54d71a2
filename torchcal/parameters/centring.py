"""How far each element of a location-scale hierarchy is non-centred.

An element u with the prior's location μ and scale τ is moved by samplers as z = (u − m) / s. Here m and s are what its
conditional mean and width would be if the data had measured it as c ± a^(−1/2):

    k = 1 / (1 + a τ²),    m = k μ + (1 − k) c,    s = τ √k.

With a = 0 this is the non-centred form, and with a large a the centred one. For any a it is non-centred in the neck
of the funnel, where τ goes to zero. The choice of a and c changes how well chains mix, never what they sample.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Frames(NamedTuple):
    """Unconstrained values, with the location and the scale that their prior gives each of them."""

    value: Tensor
    loc: Tensor
    scale: Tensor


class Centring(NamedTuple):
    """a and c, for each column of z."""

    precision: Tensor
    centre: Tensor

    @classmethod
    def none(cls, ndim: int, like: Tensor) -> "Centring":
        """The non-centred form."""
        return cls(like.new_zeros(ndim), like.new_zeros(ndim))

    def at(self, columns: slice | int) -> "Centring":
        return Centring(self.precision[columns], self.centre[columns])

    def conditional(self, loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """m and s."""
        prior_share = (1 + self.precision * scale * scale).reciprocal()
        return self.centre + prior_share * (loc - self.centre), scale * prior_share.sqrt()

    def standardised(self, frames: Frames) -> Tensor:
        """z"""
        mean, width = self.conditional(frames.loc, frames.scale)
        return (frames.value - mean) / width

    def refitted(self, frames: Frames, gradient: Tensor, learnable: Tensor, stiff: bool = False) -> "Centring":
        """From points of the posterior, with the gradients of its log density in the z of this centring.

        What pulls on u besides its own prior is fitted as −a (u − c), by least squares in the units of z. If other
        unknowns trade against u, that gives its precision with them left free, which suits trajectories. With `stiff`
        u is regressed on the pull, which gives about its precision with them held, and straightens the thinnest ridge.
        """
        _, width = self.conditional(frames.loc, frames.scale)
        pull = gradient / width + (frames.value - frames.loc) / frames.scale.square()
        is_usable = pull.isfinite() & width.isfinite()
        # A heavy-tailed prior has a few enormous scales, which must not be all that counts.
        weight = torch.where(is_usable, width.minimum(3 * width.nanmedian(0).values), 0).square()
        weight = weight / weight.sum(0)

        def mean(values: Tensor) -> Tensor:
            return (weight * torch.where(is_usable, values, 0)).sum(0)

        offset = frames.value - mean(frames.value)
        data_share = -mean(offset * pull)
        if stiff:  # the share is at most 1, by Stein's identity, but across a thin ridge its estimate is all noise
            data_share = torch.where((data_share > 0) & (data_share < 1), data_share, 1)
        precision = mean((pull - mean(pull)).square()) / data_share if stiff else data_share / mean(offset.square())
        centre = mean(frames.value) + mean(pull) / precision
        is_measured = learnable & (precision > 0) & precision.isfinite() & centre.isfinite()
        return Centring(torch.where(is_measured, precision, 0), torch.where(is_measured, centre, 0))
