"""The points at which a simulator is run."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import numpy as np
from scipy.stats import qmc

from torchcal.errors import InputError
from torchcal.execution.signatures import argument_names
from torchcal.io.frames import column_names
from torchcal.parameters import Layout, Parameter, Prior, as_parameters, unique
from torchcal.parameters.layout import element_names
from torchcal.parameters.prior import JointPriors
from torchcal.parameters.screening import is_misordered
from torchcal.seeds import Seed


class Design(np.ndarray):
    """An array that knows the `names` of its columns. Some of its rows still do, and nothing else made from it does."""

    names: list[str] | None = None

    def __getitem__(self, key: Any) -> Any:  # noqa: ANN401
        part = np.asarray(self)[key]
        is_some_rows = not isinstance(key, tuple) and np.ndim(part) == self.ndim
        return _named(part, self.names) if is_some_rows else part

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> Any:  # noqa: ANN401
        """Arithmetic gives plain arrays and numbers."""
        return np.asarray(array)[()]


def _named(points: np.ndarray, names: list[str] | None) -> Design:
    named = points.view(Design)
    named.names = names
    return named


def design(params: Parameter | Iterable[Parameter], n: int, seed: Seed = 0, *, priors: JointPriors = ()) -> np.ndarray:
    """Points that fill the prior evenly: a scrambled Sobol sequence, so a larger n extends a smaller.

    Args:
        params: The simulator's parameters, in the order of its arguments.
        n: The number of points. About ten for each parameter is a good start.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        priors: Joint priors, as for a Problem.

    Returns:
        (n, ndim). It carries the parameters' names, so that `simulate` and an emulator can refuse another order.

    Example:
        ```python
        design = tc.design([tc.Parameter("height", bounds=(1, 3)), tc.Parameter("width", bounds=(0.2, 0.6))], 20)
        ```
    """
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"A design needs a whole number of points, 1 or more, not {n!r}.")
    if not (params := unique(as_parameters(params))):
        raise InputError("A design needs one or more parameters.")
    joint = [(as_parameters(members), prior) for members, prior in priors]
    prior = Prior(Layout(params), joint)
    points = prior.quantile(qmc.Sobol(prior.ndim, rng=seed).random_base2(math.ceil(math.log2(n)))[:n])
    return _named(points, [name for p in params for name in element_names(p.name, p.shape)])


def names_of(design: object) -> list[str] | None:
    """Of its columns, if `design` or a data frame gave them any."""
    return design.names if isinstance(design, Design) else column_names(design)


def require_order(simulator: Callable[..., object], design: object) -> None:
    """Refuses columns that have the names of arguments, and would be passed as others."""
    arguments = argument_names(simulator)
    names = names_of(design) or []
    if is_misordered(arguments, names):
        raise InputError(
            f"The simulator takes ({', '.join(arguments)}), but the design has ({', '.join(names)}). "
            "Values are passed by position: reorder one list, or rename the arguments."
        )
