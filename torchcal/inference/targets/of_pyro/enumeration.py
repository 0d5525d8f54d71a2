"""Sums discrete sites out of a model's density, by variable elimination within plates.

The method is that of Obermeyer et al., "Tensor variable elimination for plated factor graphs" (2019).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.errors import InputError
from torchcal.inference.targets.of_pyro.running import Site
from torchcal.internals import enumerated_dimensions

Axis = str | int  # a plate's name, or the number of an enumerated site


class _Factor(NamedTuple):
    log_prob: Tensor
    axes: tuple[Axis, ...]
    plates: frozenset[str]


def summed_out(sites: Mapping[str, Site], log_probs: Mapping[str, Tensor]) -> Tensor:
    """The log of the sum, over all values of the enumerated sites, of the product of these sites' probabilities."""
    factors = []
    homes: dict[int, tuple[str, frozenset[str]]] = {}  # each variable's site, and its plates
    for name, log_prob in log_probs.items():
        factors.append(_factor(sites[name], log_prob))
        for axis in factors[-1].axes:
            if isinstance(axis, int):  # no site can depend on a variable before its own
                homes.setdefault(axis, (name, factors[-1].plates))

    while True:
        plates = max((factor.plates for factor in factors), key=len)
        innermost = [factor for factor in factors if factor.plates == plates]
        factors = [factor for factor in factors if factor.plates != plates]
        # The last first: in a chain or a tree, no factor then grows.
        for variable in reversed([variable for variable, (_, home) in homes.items() if home == plates]):
            if joined := [factor for factor in innermost if variable in factor.axes]:
                innermost = [factor for factor in innermost if variable not in factor.axes]
                innermost.append(_without(variable, joined))
        if not plates:
            return torch.stack([factor.log_prob for factor in innermost]).sum()
        for factor in innermost:
            variables = [homes[axis] for axis in factor.axes if isinstance(axis, int)]
            outer = frozenset[str]().union(*(home for _, home in variables))
            if not outer < plates:
                raise InputError(
                    f"The discrete sites {[name for name, _ in variables]} are coupled across plates, so summing "
                    "them out would take exponential time. Write one of those plates as a loop."
                )
            factors.append(_product_over(plates - outer, factor))


def _factor(site: Site, log_prob: Tensor) -> _Factor:
    plates = {frame.dim: frame.name for frame in site["cond_indep_stack"] if frame.vectorized}
    labels: dict[int, Axis] = {**enumerated_dimensions(site), **plates}
    dimensions = range(-log_prob.ndim, 0)
    kept = [d for d in dimensions if d in labels and log_prob.shape[d] > 1]
    if others := [d for d in dimensions if d not in kept]:
        log_prob = log_prob.sum(others)
    return _Factor(log_prob, tuple(labels[d] for d in kept), frozenset(plates.values()))


def _without(variable: int, factors: Sequence[_Factor]) -> _Factor:
    axes = list(dict.fromkeys([variable, *(axis for factor in factors for axis in factor.axes)]))
    first, *others = (_aligned(factor, axes) for factor in factors)
    # An impossible value would make the gradient NaN where all are.
    total = sum(others, first).clamp(min=torch.finfo(first.dtype).min / 2**20)
    return _Factor(total.logsumexp(0), tuple(axes[1:]), factors[0].plates)


def _aligned(factor: _Factor, axes: Sequence[Axis]) -> Tensor:
    ordered = factor.log_prob.permute([factor.axes.index(axis) for axis in axes if axis in factor.axes])
    return ordered[tuple(slice(None) if axis in factor.axes else None for axis in axes)]


def _product_over(plates: frozenset[str], factor: _Factor) -> _Factor:
    dimensions = [i for i, axis in enumerate(factor.axes) if axis in plates]
    log_prob = factor.log_prob.sum(dimensions) if dimensions else factor.log_prob
    return _Factor(log_prob, tuple(axis for axis in factor.axes if axis not in plates), factor.plates - plates)
