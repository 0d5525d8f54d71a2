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
    """A Gaussian-process discrepancy a aᵀ ∘ K.

    Each element of a hyperparameter that requires a gradient becomes a parameter. It takes the prior registered on the
    kernel, or else one scaled to the data.

    Args:
        kernel: K, from gpytorch.
        on: The comparison, its data set, or a list of them, that the term covers. By default its whole constraint.
        coords: A function of x, or of x and meta, whose result the term sees in the place of x.
        amplitude: a: an array, or amplitude(context, *amplitude_values). By default 1, so without it K needs
            a `ScaleKernel` for the discrepancy's size to be inferred.
        amplitude_params: The parameters whose values it takes.
        params: Parameters to use for the hyperparameters, in their order, so that terms can share them.
        log: False if the parameters are the hyperparameters themselves. Otherwise they are their logarithms.
        prefix: The parameters are named `{prefix}_{name}`.

    Example:
        ```python
        discrepancy = tc.terms.kernel(ScaleKernel(MaternKernel(2.5)))
        ```
    """
    from torchcal.terms.kernels import KernelTerm

    return KernelTerm(kernel, on, coords, amplitude, amplitude_params, params, log, prefix)
