"""Linear functions of covariates, each held to the range that it takes on the training rows."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_tensor, hold, power_of_two

_PRIOR_SD = 2.0  # in the units of `raw`


class Clamped(nn.Module):
    """Predictors `coef` · [1, a], each clamped to its row of `bounds`.

    Optimisers move `raw`, which is `coef` in units of each predictor's `size` and each covariate's `reach`: the
    furthest that a training row lies from the centre. The bounds then widen just enough to clamp no such row.
    """

    fitted: Tensor
    fitted_bounds: Tensor
    reach: Tensor
    unit: Tensor

    def __init__(self, coef: ArrayLike, bounds: ArrayLike, reach: ArrayLike, size: ArrayLike = 1.0) -> None:
        super().__init__()
        hold(self, fitted=as_tensor(coef), fitted_bounds=as_tensor(bounds), reach=as_tensor(reach))
        columns = nn.functional.pad(self.reach.where(self.reach > 0, 1), (1, 0), value=1.0)
        hold(self, unit=power_of_two(as_tensor(size).reshape(-1, 1) / columns).expand_as(self.fitted))
        self.raw = nn.Parameter(self.fitted / self.unit)

    @property
    def coef(self) -> Tensor:
        return self.unit * self.raw

    @torch.no_grad()
    def assign(self, coef: ArrayLike) -> None:
        self.raw.copy_(as_tensor(coef, self.unit) / self.unit)

    def bounds(self, coef: Tensor) -> Tensor:
        """(predictors, 2)"""
        change = coef - self.fitted
        # A little more than rounding, or a row that lies on a bound could lose its gradient.
        rounding = (
            16
            * torch.finfo(coef.dtype).eps
            * (self.fitted[:, 0].abs() + self.fitted_bounds.abs().sum(1) + self.unit[:, 0])
        )
        widening = change[:, 1:].abs() @ self.reach + rounding
        return self.fitted_bounds + change[:, :1] + torch.stack([-widening, widening], 1)

    def unclamped(self, a: Tensor, coef: Tensor) -> Tensor:
        """(rows, predictors)"""
        return coef[:, 0] + a @ coef[:, 1:].mT

    def forward(self, a: Tensor, coef: Tensor) -> Tensor:
        return self.unclamped(a, coef).clamp(*self.bounds(coef).unbind(1))

    def prior(self) -> tuple[Tensor, Tensor]:
        """The mean and sd of a weak normal prior on `raw`, about the fit."""
        return self.fitted / self.unit, torch.full_like(self.unit, _PRIOR_SD)
