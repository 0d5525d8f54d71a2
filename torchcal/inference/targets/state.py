"""Points, with what is known of the density there."""

from typing import NamedTuple

import torch
from torch import Tensor


class State(NamedTuple):
    """One row for each chain or particle. The prior includes the Jacobian; the gradient is at some β."""

    z: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    gradient: Tensor

    def log_density(self, beta: Tensor | float = 1.0) -> Tensor:
        return self.log_prior + beta * self.log_likelihood

    def take(self, rows: Tensor) -> "State":
        return State(*(values[rows] for values in self))

    def where(self, keep: Tensor, other: "State") -> "State":
        return State(
            *(
                torch.where(keep if a.ndim == keep.ndim else keep[..., None], a, b)
                for a, b in zip(self, other, strict=True)
            )
        )

    def is_unknown(self) -> Tensor:
        """Which rows failed, before `cleaned` hides that."""
        return ~(self.log_prior < torch.inf) | ~(self.log_likelihood < torch.inf)

    def cleaned(self) -> "State":
        """As samplers take it: a row that failed is one to stay out of, and a gradient that failed is no guide."""
        log_prior, log_likelihood = (part.nan_to_num(-torch.inf, -torch.inf, -torch.inf) for part in self[1:3])
        return State(self.z, log_prior, log_likelihood, self.gradient.nan_to_num(0, 0, 0))


def stacked(states: list[State]) -> State:
    return State(*map(torch.cat, zip(*states, strict=True)))
