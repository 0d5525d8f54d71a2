"""A regression's coefficients, with the normal prior that its penalties stand for."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import AffineTransform, ExpTransform

from torchcal.arrays import as_tensor, hold, power_of_two
from torchcal.formula.sites import for_a_shared_site, shared_site
from torchcal.penalised.penalties import Penalty, entries_of

_BREADTH = 10.0  # of a weak prior, over the size of what it is a prior of
_SMALLEST_UNIT = 30.0  # standard errors
_LEAST_SHARE = 1e-12  # of a coefficient's precision that is ascribed to the data; any less is rounding


class Coefficients(nn.Module):
    """β, with the diagonal penalty Σ λⱼ βᵀSⱼβ / φ.

    Optimisers move `raw`, which is β in units proportional to its standard errors. The loss then has about the same
    curvature along each entry, whatever the units of the data and however large a λ is.

    Args:
        estimate: The fitted β.
        variance: Of each of its entries.
        penalties: The Sⱼ.
        log_lambda: The fitted smoothing parameters.
        scale: φ.
        given_lambda: Their variance given λ, if `variance` includes the uncertainty of λ.
    """

    estimate: Tensor
    sd: Tensor
    sd_given_lambda: Tensor
    unit: Tensor
    log_lambda: Tensor
    # The penalties' entries: whose each is, where it lies, and its value.
    axis: Tensor
    column: Tensor
    strength: Tensor

    def __init__(
        self,
        estimate: ArrayLike,
        variance: ArrayLike,
        penalties: Sequence[Penalty],
        log_lambda: ArrayLike,
        scale: float = 1.0,
        given_lambda: ArrayLike | None = None,
    ) -> None:
        super().__init__()
        hold(self, estimate=as_tensor(estimate), sd=as_tensor(variance).sqrt(), log_lambda=as_tensor(log_lambda))
        hold(self, sd_given_lambda=self.sd if given_lambda is None else as_tensor(given_lambda).sqrt())
        entries = entries_of(penalties, len(self.estimate))
        hold(self, axis=entries.axis, column=entries.row, strength=entries.value)
        self.scale = scale
        # The first is the intercept, whose size says nothing of how far the others may have to move.
        signal = (self.estimate / self.sd)[1:].nan_to_num(0, 0, 0).norm().clamp(min=_SMALLEST_UNIT)
        hold(self, unit=power_of_two(torch.where(self.sd > 0, signal * self.sd, 1).nan_to_num(posinf=1)))
        self.raw = nn.Parameter(self.estimate / self.unit)

    @property
    def value(self) -> Tensor:
        """The held β, differentiable in `raw`."""
        return self.unit * self.raw

    @torch.no_grad()
    def assign(self, value: ArrayLike) -> None:
        self.raw.copy_(as_tensor(value, self.unit) / self.unit)

    @property
    def is_as_fitted(self) -> bool:
        return torch.equal(self.value, self.estimate)

    def precision(self, log_lambda: Tensor | None = None) -> Tensor:
        """(..., size): the diagonal of Σ λⱼSⱼ, at the fitted λ or at others."""
        entries = (self.log_lambda if log_lambda is None else log_lambda).exp()[..., self.axis] * self.strength
        return entries.new_zeros(*entries.shape[:-1], len(self.estimate)).index_add(-1, self.column, entries)

    def mean_squares(self) -> Tensor:
        """(size,): the posterior mean of each β², whose average over groups is the variance between them."""
        return self.estimate.square() + self.sd.square()

    def penalty(self, beta: Tensor | None = None) -> Tensor:
        """½ Σ λⱼ βᵀSⱼβ / φ, at the held β or at another."""
        return self.precision() @ (self.value if beta is None else beta).square() / (2 * self.scale)

    def sites(self, scale: Tensor | None = None) -> dict[str, Tensor]:
        """Samples "log_lambda", if there are penalties, and "beta" given that and the φ in `scale`.

        Each λ^(−½) is half-normal, and so broad that it is flat wherever the data leave any doubt. A coefficient
        without a penalty is normal, and as broad.
        """
        information, start = self._information_and_start()
        values = {}
        if len(start):
            to_log_lambda = [ExpTransform().inv, AffineTransform(start - 2 * math.log(_BREADTH), -2.0)]
            prior = dist.TransformedDistribution(dist.HalfNormal(torch.ones_like(start)), to_log_lambda)
            values["log_lambda"] = shared_site("log_lambda", prior, start, torch.ones_like(start))

        precision = self.precision(values.get("log_lambda")) / (self.scale if scale is None else scale[..., None])
        weak = (_BREADTH * torch.hypot(self.estimate, self.sd)) ** -2
        sd = for_a_shared_site(torch.where(self.precision() > 0, precision, weak).rsqrt(), 1)
        expected_sd = (information + self.precision(start) / self.scale).rsqrt()
        values["beta"] = shared_site("beta", dist.Normal(0 * sd, sd, validate_args=False), self.estimate, expected_sd)
        return values

    def _information_and_start(self) -> tuple[Tensor, Tensor]:
        """What the data alone say of each coefficient, and a log λ to start from.

        That is the fitted one, unless it is in effect infinite. It is then the one at which the penalty is just as
        strong as the data on its gentlest function.
        """
        total = self.sd_given_lambda**-2
        information = torch.maximum(total - self.precision() / self.scale, _LEAST_SHARE * total)
        balances = (self.scale * information[self.column] / self.strength).log()
        balance = torch.zeros_like(self.log_lambda).scatter_reduce(0, self.axis, balances, "amax", include_self=False)
        return information, torch.minimum(self.log_lambda, balance)
