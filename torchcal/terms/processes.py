"""The helper for Gaussian-process terms. It is apart from `kernels`, so that gpytorch is imported on first use."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchcal.parameters import Parameter
from torchcal.terms.term import Coords, On, Shape, Term

if TYPE_CHECKING:
    from gpytorch.kernels import Kernel


def kernel(
    kernel: "Kernel",
    *,
    on: On = None,
    coords: Coords = None,
    amplitude: Shape | None = None,
    amplitude_params: Iterable[Parameter] = (),
    params: Iterable[Parameter] | None = None,
    log: bool | None = None,
    prefix: str = "discrepancy",
) -> Term:
    """A Gaussian-process discrepancy a aᵀ ∘ K, from a gpytorch kernel and a = amplitude(context, *amplitude_values).

    Each element of a hyperparameter that requires a gradient becomes a parameter `{prefix}_{name}`, the logarithm of
    its value. It takes the prior registered on the kernel, or else one scaled to the data. `params` supplies them
    instead, in that order, so that terms can share them.
    """
    from torchcal.terms.kernels import KernelTerm

    return KernelTerm(kernel, on, coords, amplitude, amplitude_params, params, log, prefix)
