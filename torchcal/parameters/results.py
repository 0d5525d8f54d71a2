"""What the library's results declare about the values of θ that they hold."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from torchcal.parameters.parameter import Parameter


class Draws:
    """Equally weighted draws of θ, which can be picked by parameter."""

    if TYPE_CHECKING:  # at run time a dataclass would take these for its fields' defaults

        @property
        def samples(self) -> np.ndarray: ...

        @property
        def names(self) -> list[str]: ...

    def __getitem__(self, key: str | Parameter) -> np.ndarray:
        raise NotImplementedError


class BestFit:
    """One value of θ."""

    theta: np.ndarray


# Draws, or an array or a data frame with a row for each.
Samples: TypeAlias = Draws | ArrayLike
