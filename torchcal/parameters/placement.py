"""From some columns of z to the value of one unknown, whose distribution may depend on other unknowns."""

import numpy as np
import pyro.distributions
import torch
from torch import Size, Tensor, distributions
from torch.distributions import Distribution

from torchcal.errors import InputError
from torchcal.parameters.centring import Centring, Frames
from torchcal.parameters.supports import (
    CIRCULAR,
    enclosing_box,
    innermost,
    is_interval,
    onto,
    plain_support,
    tensors_in,
)

# A lognormal is one too, in the logarithm that its support gives it.
_LOCATION_SCALE = (
    distributions.Cauchy,
    distributions.Gumbel,
    distributions.Laplace,
    distributions.LogNormal,
    distributions.Normal,
    distributions.StudentT,
    pyro.distributions.AsymmetricLaplace,
    pyro.distributions.Logistic,
    pyro.distributions.SkewLogistic,
    pyro.distributions.SoftLaplace,
)
_ELLIPTICAL = (distributions.MultivariateNormal, pyro.distributions.MultivariateStudentT)
_MOST_CONDITIONED = 8  # elements of a vector that are centred one after another; a longer one is left non-centred


class Placement:
    """Its methods are for one point.

    Args:
        distribution: At some point, with tensors that require a gradient wherever they depend on other unknowns.
        start: Its first column of z.
        owner: For messages.
    """

    def __init__(self, distribution: Distribution, start: int, owner: str) -> None:
        self.shape = distribution.batch_shape + distribution.event_shape
        try:
            support = plain_support(distribution)
            if support.is_discrete:
                raise InputError(f"{owner} has a discrete prior. Unknowns are continuous.")
            self.free_shape = Size(onto(support).inverse_shape(self.shape))
        except NotImplementedError:
            raise InputError(
                f"{owner} has the distribution {type(innermost(distribution)).__name__}, onto whose support there is "
                "no smooth map. Sample an unconstrained value, and compute this one from it."
            ) from None
        self.is_interval = is_interval(support)
        self.columns = slice(start, start + self.free_shape.numel())
        self.is_dependent = any(tensor.requires_grad for tensor in tensors_in(distribution))
        inner = innermost(distribution)
        self.is_circular = isinstance(inner, CIRCULAR)
        self.is_elliptical = isinstance(inner, _ELLIPTICAL)
        has_frame = self.shape[-1] <= _MOST_CONDITIONED if self.is_elliptical else _frame(inner) is not None
        self.is_centrable = self.is_dependent and has_frame
        moves = any(tensor.requires_grad for tensor in tensors_in(support))
        everywhere = np.full(self.shape.numel(), np.inf)
        self.lower, self.upper = (-everywhere, everywhere) if moves else enclosing_box(support, self.shape)

    @property
    def size(self) -> int:
        """The number of its columns of z."""
        return self.free_shape.numel()

    def place(self, distribution: Distribution, z: Tensor, centring: Centring) -> tuple[Tensor, Tensor]:
        """Its value, and the log Jacobian of the way there. `z` and `centring` have all the columns."""
        z = z[self.columns].reshape(self.free_shape)
        centring = Centring(*(part[self.columns].reshape(self.free_shape) for part in centring))
        inner = innermost(distribution)
        if self.is_elliptical:
            return self._correlated(inner.loc, inner.scale_tril, z, centring)  # type: ignore[attr-defined]
        log_jacobian = z.new_zeros(())
        if (frame := _frame(inner)) is not None:
            mean, width = centring.conditional(*frame) if self.is_centrable else frame
            z = mean + width * z
            log_jacobian = width.log().expand(z.shape).sum()
        if (support := plain_support(distribution)) is distributions.constraints.real:
            return z, log_jacobian
        transform = onto(support)
        value = transform(z)
        return value, log_jacobian + transform.log_abs_det_jacobian(z, value).sum()

    def _correlated(self, loc: Tensor, root: Tensor, z: Tensor, centring: Centring) -> tuple[Tensor, Tensor]:
        """Each element has a location and a scale given those before it."""
        if not self.is_centrable:
            return loc + (root @ z[..., None])[..., 0], root.diagonal(0, -2, -1).log().expand(z.shape).sum()
        values = []
        log_jacobian = z.new_zeros(())
        for i in range(z.shape[-1]):
            own = Centring(centring.precision[..., i], centring.centre[..., i])
            mean, width = own.conditional(loc[..., i], root[..., i, i])
            values.append(mean + width * z[..., i])
            log_jacobian = log_jacobian + width.log().sum()
            loc = loc + root[..., i] * ((values[-1] - loc[..., i]) / root[..., i, i])[..., None]
        return torch.stack(values, -1), log_jacobian

    def frames(self, distribution: Distribution, value: Tensor) -> Tensor:
        """(3, its columns): the fields of `Frames`."""
        inner = innermost(distribution)
        if self.is_elliptical:
            loc = inner.loc  # type: ignore[attr-defined]
            root = inner.scale_tril  # type: ignore[attr-defined]
            white = torch.linalg.solve_triangular(root, (value - loc)[..., None], upper=False)[..., 0]
            scale = root.diagonal(0, -2, -1)
            frames = Frames(value, value - scale * white, scale)
        else:
            free = onto(plain_support(distribution)).inv(value)
            frames = Frames(free, *(_frame(inner) or (value.new_zeros(()), value.new_ones(()))))
        return torch.stack([part.expand(self.free_shape).flatten() for part in frames])


def _frame(distribution: Distribution) -> tuple[Tensor, Tensor] | None:
    """The location and the scale of its unconstrained values, if its family has them."""
    if isinstance(distribution, _LOCATION_SCALE):
        return distribution.loc, distribution.scale
    if isinstance(distribution, distributions.HalfNormal | distributions.HalfCauchy):
        return distribution.scale.log(), torch.ones_like(distribution.scale)
    if isinstance(distribution, distributions.Exponential):
        return -distribution.rate.log(), torch.ones_like(distribution.rate)
    return None
