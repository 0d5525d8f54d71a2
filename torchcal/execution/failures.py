"""How a solver tells a failure from a point outside its domain.

A row of its result says which, since values pass through vmap, recording and other processes as nothing else does:

- NaN: the solver gave up, and the density there is unknown. Samplers avoid the point and count it, and a fit whose
  posterior leans on such points has not converged.
- ±inf, with no NaN in that row: there is known to be no solution, and the density is zero.
"""

from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class Fallible(Protocol):
    """A compiled module of a problem that can say why it gave NaN."""

    def why_failed(self, theta: Tensor) -> str | None:
        """The cause and its remedy, in whole sentences, if it gives up at any of these rows of θ."""
