"""Maps from unconstrained coordinates onto the support of a torch or Pyro distribution."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import numpy as np
import pyro.distributions  # registers the ordered supports and that of a correlation matrix
import torch
from torch import Size, Tensor, distributions
from torch.distributions import Distribution, Transform, biject_to, constraints

from torchcal.arrays import as_numpy
from torchcal.internals import stop_validating

Part = TypeVar("Part")

CIRCULAR = (distributions.VonMises, pyro.distributions.SineBivariateVonMises, pyro.distributions.SineSkewed)
_CORRELATIONS = (constraints.corr_cholesky, pyro.distributions.constraints.corr_matrix)
_TRIANGLES = (constraints.corr_cholesky, constraints.lower_cholesky)
_MATRICES = (*_CORRELATIONS, *_TRIANGLES, constraints.positive_definite)


def innermost(distribution: Distribution) -> Distribution:
    """Without the wrappers that only regroup, repeat or mask its dimensions."""
    wrappers = (
        distributions.Independent,
        pyro.distributions.MaskedDistribution,
        pyro.distributions.torch_distribution.ExpandedDistribution,
    )
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution


def tensors_in(value: object) -> Iterator[Tensor]:
    """Those that a distribution was made from."""
    waiting = [value]
    seen = set()  # a transform and its inverse may refer to each other
    while waiting:
        if isinstance(part := waiting.pop(), Tensor):
            yield part
        elif isinstance(part, list | tuple):
            waiting += part
        elif isinstance(part, Distribution | Transform | constraints.Constraint) and id(part) not in seen:
            seen.add(id(part))
            waiting += vars(part).values()


def converted(value: Part, convert: Callable[[Tensor], Tensor], twins: dict[int, object] | None = None) -> Part:
    """A copy of a distribution with each tensor converted, which does not raise outside its support."""
    if isinstance(value, Tensor):
        return cast(Part, convert(value))
    if type(value) in (list, tuple):
        return type(value)(converted(item, convert, twins) for item in value)  # type: ignore[call-arg, attr-defined]
    if not isinstance(value, Distribution | Transform):
        return value
    twins = {} if twins is None else twins
    if id(value) in twins:  # a transform and its inverse refer to each other
        return twins[id(value)]  # type: ignore[return-value]
    twin = twins[id(value)] = copy.copy(value)
    vars(twin).update({name: converted(field, convert, twins) for name, field in vars(value).items()})
    if isinstance(twin, Distribution):
        stop_validating(twin)
    return twin


def plain_support(distribution: Distribution) -> constraints.Constraint:
    """Of the smallest parts that are constrained together. A circular density repeats, so it is given one turn."""
    inner = innermost(distribution)
    if isinstance(inner, distributions.VonMises):
        return constraints.interval(inner.loc - math.pi, inner.loc + math.pi)
    if isinstance(inner, pyro.distributions.SineBivariateVonMises):
        middle = torch.stack(torch.broadcast_tensors(inner.phi_loc, inner.psi_loc), -1)
        return constraints.interval(middle - math.pi, middle + math.pi)
    if isinstance(inner, pyro.distributions.SineSkewed):
        return plain_support(inner.base_dist)
    support = distribution.support
    if support is None:
        raise NotImplementedError
    while base := getattr(support, "base_constraint", None):
        support = base
    return support


def edges(support: constraints.Constraint) -> tuple[Tensor | float, Tensor | float]:
    """Of an interval, or of the real line for any other support."""
    return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)


def has_edges(constraint: constraints.Constraint) -> bool:
    return hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")


def is_interval(support: constraints.Constraint) -> bool:
    return support is constraints.real or (has_edges(support) and not support.is_discrete)


def onto(support: constraints.Constraint) -> Transform:
    """Raises NotImplementedError for a support that has no such map."""
    if isinstance(support, type(constraints.lower_cholesky)):  # a copy of a parameter has a copy of its support
        return _Triangular()
    if isinstance(support, type(constraints.positive_definite)):
        return distributions.ComposeTransform([_Triangular(), _Gram()])
    return biject_to(support)


def enclosing_box(support: constraints.Constraint, shape: Size) -> tuple[np.ndarray, np.ndarray]:
    """Bounds for each element, flat. They are equal for one that the support holds constant."""
    lower, upper = (np.full(shape, as_numpy(edge), dtype=float) for edge in edges(support))
    if support is constraints.simplex or support is pyro.distributions.constraints.positive_ordered_vector:
        lower[:] = 0
        upper[:] = 1 if support is constraints.simplex else np.inf
    if support in _MATRICES:
        row, column = np.indices(shape[-2:])
        if is_correlation := support in _CORRELATIONS:
            lower[:] = -1
            upper[:] = 1
        lower[..., row == column] = 0
        if support in _TRIANGLES:
            lower[..., row < column] = upper[..., row < column] = 0
        if is_correlation:
            lower[..., row + column == 0 if support is constraints.corr_cholesky else row == column] = 1
    return lower.ravel(), upper.ravel()


class _Triangular(Transform):
    """A vector as the rows of a lower triangular matrix, with the logarithm of its diagonal."""

    domain = constraints.real_vector
    codomain = constraints.lower_cholesky
    bijective = True

    def forward_shape(self, shape: Size) -> Size:
        size = math.isqrt(2 * shape[-1])
        return Size([*shape[:-1], size, size])

    def inverse_shape(self, shape: Size) -> Size:
        return Size([*shape[:-2], shape[-1] * (shape[-1] + 1) // 2])

    def _call(self, x: Tensor) -> Tensor:
        index = torch.arange(self.forward_shape(x.shape)[-1], device=x.device)
        matrix = x[..., (index * (index + 1) // 2)[:, None] + index.minimum(index[:, None])]
        return matrix.tril(-1) + matrix.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        rows, columns = torch.tril_indices(y.shape[-1], y.shape[-1], device=y.device)
        return (y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed())[..., rows, columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return y.diagonal(0, -2, -1).log().sum(-1)


class _Gram(Transform):
    """L to L Lᵀ."""

    domain = constraints.lower_cholesky
    codomain = constraints.positive_definite
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        product = x @ x.mT
        return (product + product.mT) / 2

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.linalg.cholesky_ex(y)[0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        size = x.shape[-1]
        powers = torch.arange(size, 0, -1, dtype=x.dtype, device=x.device)
        return size * math.log(2) + (powers * x.diagonal(0, -2, -1).log()).sum(-1)
