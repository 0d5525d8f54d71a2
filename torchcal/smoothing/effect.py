"""One term of a fitted additive model, as a module of its own."""

from typing import Any

import numpy as np
import torch
from pyro.distributions import Normal, TorchDistribution
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold
from torchcal.errors import InputError
from torchcal.formula.basis import Basis
from torchcal.formula.table import Frame, Table


class Effect(Basis):
    """A term with its coefficients `coef`: f = (⊗ margins × Π multipliers − centre) · coef[level].

    `gam.terms` makes these. That one form covers linear, smooth and random terms.

    Args:
        parts, named: What defines the term: its `label`, `kind`, `margins`, `multipliers`, `groupings` and so on.
    """

    log_lambda: Tensor
    prior_sd: Tensor

    def __init__(self, *parts: Any, **named: Any) -> None:  # noqa: ANN401
        super().__init__(*parts, **named)
        self.coef = nn.Parameter(torch.zeros(self.size, dtype=torch.float64))

    def forward(self, frame: Frame, coef: Tensor | None = None) -> Tensor:
        """(..., rows): the effect on the link scale at a `frame`, with the held coefficients or `coef`, (..., size)."""
        return self.times(Table(frame), self.coef if coef is None else as_tensor(coef, self.coef))

    @torch.no_grad()
    def adopt(self, coef: np.ndarray, variance: np.ndarray, log_lambda: np.ndarray, scale: float) -> None:
        """Takes its share of a fit: the `coef` with their `variance`, its `log_lambda`, and the noise's `scale`."""
        log_lambda = log_lambda.reshape(self.axes)
        precision = np.broadcast_to(np.exp(log_lambda).T @ as_numpy(self.strengths), (self.levels, self.width)).ravel()
        prior_variance = np.divide(scale, precision, out=100 * (coef**2 + variance), where=precision > 0)
        hold(self, log_lambda=log_lambda, prior_sd=np.sqrt(prior_variance))
        self.coef.copy_(as_tensor(coef))

    def prior(self, unpenalised_sd: float | None = None) -> TorchDistribution:
        """The Pyro distribution of `coef` that the fitted penalties stand for.

        An unpenalised coefficient gets `unpenalised_sd`, or else ten times its fitted root mean square.
        """
        sd = self.prior_sd
        if unpenalised_sd is not None:
            if not unpenalised_sd > 0:
                raise InputError(f"unpenalised_sd must be positive, not {unpenalised_sd}.")
            sd = sd.masked_fill((self.strengths.sum(0) == 0).repeat(self.levels), unpenalised_sd)
        return Normal(torch.zeros_like(sd), sd).to_event(1)
