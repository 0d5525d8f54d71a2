"""The log probability of one site."""

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from torchcal.inference.targets.of_pyro.running import Site
from torchcal.internals import mask_of
from torchcal.parameters.guarding import checked_log_prob, guarded
from torchcal.parameters.shortcuts import compact, normal_total
from torchcal.parameters.supports import edges, has_edges

_NORMAL = distributions.Normal.log_prob


def log_prob(site: Site, masked: bool = True) -> Tensor:
    """With the site's scale and mask, and of its batch shape.

    Distributions cannot validate in a batch, and without that give finite nonsense. So it is made NaN here where an
    argument is invalid, and −inf where a value lies outside the support.
    """
    mask = site["mask"] if masked else None
    if mask is False:
        return torch.zeros(())
    result = _log_prob(site["fn"], site["value"], site["is_observed"], masked)
    result = result.expand(torch.broadcast_shapes(result.shape, site["fn"].batch_shape))
    if isinstance(site["scale"], Tensor) or site["scale"] != 1:
        result = result * site["scale"]
    return torch.where(mask, result, 0.0) if isinstance(mask, Tensor) else result


def total(site: Site, masked: bool = True) -> Tensor:
    """The sum of `log_prob`."""
    is_plain = site["mask"] is None and not isinstance(site["scale"], Tensor)
    if is_plain and (found := normal_total(site["fn"], site["value"])) is not None:
        return site["scale"] * found
    return log_prob(site, masked).sum()


def masks(site: Site) -> list[Tensor | bool]:
    """Those of the site and of its distribution, each broadcastable to its value."""
    found = [] if site["mask"] is None else [(site["mask"], site["fn"].event_dim)]
    distribution = site["fn"]
    while isinstance(distribution, MaskedDistribution | distributions.Independent):
        if isinstance(distribution, MaskedDistribution):
            found.append((mask_of(distribution), distribution.event_dim))
        distribution = distribution.base_dist
    return [mask[(..., *[None] * own)] if isinstance(mask, Tensor) else mask for mask, own in found if mask is not True]


def _log_prob(distribution: Distribution, value: Tensor, is_observed: bool, masked: bool) -> Tensor:
    if isinstance(distribution, distributions.Independent):
        inner = distribution.base_dist
        result = _log_prob(inner, value, is_observed, masked)
        result = result.expand(torch.broadcast_shapes(result.shape, inner.batch_shape))
        summed = tuple(range(-distribution.reinterpreted_batch_ndims, 0))
        return result.sum(summed) if summed else result
    if isinstance(distribution, MaskedDistribution):
        mask = mask_of(distribution) if masked else True
        if mask is False:
            return torch.zeros(())
        result = _log_prob(distribution.base_dist, value, is_observed, masked)
        return torch.where(mask, result, 0.0) if isinstance(mask, Tensor) else result

    distribution = compact(distribution)
    if type(distribution).log_prob is distributions.Multinomial.log_prob:
        result = _multinomial(distribution.logits, value)  # type: ignore[attr-defined]
    else:  # a latent value was placed on its support
        result = checked_log_prob(distribution, value) if is_observed else guarded(distribution).log_prob(value)
    for name, constraint in _argument_constraints(distribution).items():
        argument = vars(distribution).get(name)
        if isinstance(argument, Tensor) and argument.is_floating_point() and has_edges(constraint):
            lower, upper = edges(constraint)
            result = result + torch.where((argument < lower) | (argument > upper), torch.nan, 0.0)
    return result


def _multinomial(logits: Tensor, counts: Tensor) -> Tensor:
    """torch's own writes through a mask, which vmap cannot follow."""
    counts = counts.to(logits)
    powers = torch.where(counts > 0, logits, 0.0) * counts
    return (counts.sum(-1) + 1).lgamma() + (powers - (counts + 1).lgamma()).sum(-1)


def _argument_constraints(distribution: Distribution) -> dict[str, constraints.Constraint]:
    """A normal's log probability is NaN by itself for a negative scale, which saves the commonest site a pass."""
    try:
        return (
            {} if distribution.event_shape or type(distribution).log_prob is _NORMAL else distribution.arg_constraints
        )
    except NotImplementedError:
        return {}
