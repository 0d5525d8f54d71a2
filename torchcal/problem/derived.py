"""Quantities that are computed from the parameters, and reported with them."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from torchcal.arrays import ArrayLike, as_tensor
from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution import failure, require_arguments
from torchcal.modes import default_dtype
from torchcal.parameters import Gather, Layout, Parameter, as_parameters
from torchcal.rows import over_rows

_ROWS_AT_ONCE = 1024


class Derived:
    """A function of some parameters. In `Problem(..., derived=[...])` it becomes a column of the posterior.

    Args:
        name: Its name in results.
        fn: Of one value of each parameter, in torch or NumPy. It gives a number or an array.
        params: The parameters whose values it takes, in that order.

    Example:
        ```python
        half_life = tc.Derived("half_life", lambda tau: tau * math.log(2), [tau])
        ```
    """

    def __init__(self, name: str, fn: Callable[..., ArrayLike], params: Parameter | Iterable[Parameter]) -> None:
        if not isinstance(name, str) or not name or not callable(fn):
            raise InputError("A Derived takes its name, a function, and the parameters of that function.")
        self.name = name
        self.fn = fn
        self.params = as_parameters(params)
        require_arguments(fn, [], self.params, f"The function of {name!r}")

    @torch.no_grad()
    def at(self, layout: Layout, theta: Tensor) -> Tensor:
        """(rows, *its shape), at rows of `theta` whose columns follow `layout`."""

        def of_row(_: Tensor, *values: Tensor) -> Tensor:
            return as_tensor(on_copies(self.fn, *values), theta)

        def of_rows(rows: Tensor) -> Tensor:
            arguments = [rows, *Gather(layout, [self.params]).to(rows.device)(rows)]
            shape = of_row(*(argument[0] for argument in arguments)).shape
            with suppress(Exception):  # the loop raises it again if it is the function's own
                return over_rows(of_row, arguments, shape, looped=False)
            return over_rows(of_row, arguments, shape, looped=True)

        with failure(f"the derived quantity {self.name!r}"), default_dtype(theta.dtype):
            return torch.cat([of_rows(rows) for rows in theta.split(_ROWS_AT_ONCE)])

    def __repr__(self) -> str:
        return f"Derived({self.name!r}, of {', '.join(p.name for p in self.params)})"
