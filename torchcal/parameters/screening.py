"""Priors that would silently not be what their author meant."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.errors import InputError
from torchcal.parameters.bijection import Extent
from torchcal.parameters.families import is_frozen
from torchcal.parameters.supports import tensors_in

_COARSEST = 0.1  # float32's spacing at a prior's middle, over its standard deviation


def refuse_held_values(prior: object, owner: str) -> None:
    """`prior` may also be bounds."""
    parts = [*prior.args, *prior.kwds.values()] if is_frozen(prior) else prior
    if isinstance(prior, nn.Module):  # gpytorch's, whose arguments are its own
        return
    has_module = isinstance(parts, list | tuple) and any(isinstance(part, nn.Module) for part in parts)
    if has_module or any(tensor.requires_grad for tensor in tensors_in(parts)):
        raise InputError(
            f"The prior of {owner} is built from another parameter, and would be frozen at its present value. Write "
            "tc.Parameter(name, lambda mu, tau: dist.Normal(mu, tau), given=[mu, tau]), or .detach() what is meant "
            "as a constant."
        )


def is_misordered(arguments: Sequence[str], names: Sequence[str]) -> bool:
    """Whether parameters with these `names`, passed by position, would reach `arguments` that are meant for others.

    One name in common may be chance, as when f(k1, k2) is given k2 and k3. Two show that the names are meant to match.
    """
    shared = set(arguments) & set(names)
    return len(shared) > 1 and any(
        name in shared and name != argument for argument, name in zip(arguments, names, strict=False)
    )


def refuse_swapped_arguments(prior: Callable[..., object], given: list[str], owner: str) -> None:
    try:
        arguments = list(inspect.signature(prior).parameters)[: len(given)]
    except (TypeError, ValueError):  # a built-in function has no signature
        return
    if is_misordered(arguments, given):
        raise InputError(
            f"The prior of {owner} takes ({', '.join(arguments)}), but given= is ({', '.join(given)}). Values are "
            "passed by position: reorder one list, or rename the arguments."
        )


def refuse_coarse_arguments(prior: object, measure: Callable[[], Extent], owner: str) -> None:
    """torch rounds Python floats to float32 before we see them."""
    parts = [*prior.args, *prior.kwds.values()] if is_frozen(prior) else prior
    rounded = [tensor for tensor in tensors_in(parts) if tensor.dtype == torch.float32 and tensor.numel()]
    if not rounded:
        return
    extent = measure()
    middle = np.minimum(np.abs(extent.median), max(map(_largest, rounded)))
    spacing = np.spacing(middle.astype(np.float32))
    width = (extent.high - extent.low) / 2
    for i in np.flatnonzero((spacing > _COARSEST * width) & (extent.lower < extent.upper)):
        raise InputError(
            f"The prior of {owner} has float32 arguments, which near {extent.median[i]:.7g} are {spacing[i]:.2g} "
            f"apart: too coarse for its width of {width[i]:.2g}. Use a SciPy prior such as stats.norm, or give the "
            "arguments as torch.tensor(value, dtype=torch.float64), or subtract an offset."
        )


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max())
