"""Log likelihoods on a design, and their quadratic expansions in the coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.likelihoods.families import Family
from torchcal.penalised.arrow import Arrow
from torchcal.penalised.design import Layout

_CONVEX_SHARE = 0.25  # of a row's curvature that stands in for it where it has the wrong sign


class Expansion(NamedTuple):
    """About some coefficients, in the design's order."""

    value: float
    gradient: Tensor
    information: Arrow  # observed, and so perhaps indefinite
    positive: Callable[[], Arrow]  # a stand-in that is not
    drift: Callable[[Arrow], Tensor] | None = None  # from H⁻¹ to ∂ log|H|/∂β
    is_kinked: bool = False  # so that the gradient need not vanish at the maximum


class _Counted(Family):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def observed_rows(self, eta: Tensor) -> int:
        return self.rows


class Expandable:
    """A log likelihood of the predictors η = offset + X β, and of the last few coefficients themselves.

    `counted` is 1 on the rows that have weight, and 0 on the others.
    """

    def __init__(self, design: Layout, offset: Tensor, counted: Tensor) -> None:
        self.design = design
        self.counted = counted
        self.family: Family = _Counted(int(counted.sum()))  # its scale, its complaints and what it reports as fitted
        self.offset = offset

    def value(self, eta: Tensor, coef: Tensor) -> float:
        raise NotImplementedError

    def expansion(self, eta: Tensor, coef: Tensor) -> Expansion:
        raise NotImplementedError


class OfFamily(Expandable):
    """A concave `Family` on so many rows that log|H| does not move with β by enough to matter."""

    def __init__(self, design: Layout, offset: Tensor, counted: Tensor, family: Family) -> None:
        super().__init__(design, offset - family.origin, counted)
        self.family = family
        self.constant_information: Arrow | None = None

    def value(self, eta: Tensor, coef: Tensor) -> float:
        return float(self.family.log_prob(eta).sum())

    def expansion(self, eta: Tensor, coef: Tensor) -> Expansion:
        slope, curvature = self.family.derivatives(eta, 2)[:2]
        information = self.constant_information or self.design.gram(-curvature)
        if self.family.quadratic:
            self.constant_information = information
        return Expansion(self.value(eta, coef), self.design.transposed(slope), information, lambda: information)


class ByAutograd(Expandable):
    """`log_prob(values)` gives each row's log likelihood from a list: each predictor, (rows,), and then each of the
    last `constants` coefficients, as a number. Rows are independent, so one backward pass serves them all.
    `weights` are the factors that it has put on the rows.
    """

    def __init__(
        self,
        design: Layout,
        offset: Tensor,
        weights: Tensor,
        log_prob: Callable[[list[Tensor]], Tensor],
        constants: int,
    ) -> None:
        super().__init__(design, offset, (weights > 0).double())
        self.weights = weights.where(weights > 0, 1)[:, None]
        self.log_prob = log_prob
        self.constants = slice(design.size - constants, design.size)

    def value(self, eta: Tensor, coef: Tensor) -> float:
        return float(self.log_prob([*eta.mT.contiguous(), *coef[self.constants]]).sum())

    @torch.enable_grad()
    def expansion(self, eta: Tensor, coef: Tensor) -> Expansion:
        count = eta.shape[1]
        inputs = [values.clone().requires_grad_() for values in (*eta.mT.contiguous(), *coef[self.constants])]
        total = self.log_prob(inputs).sum()
        first = gradients(total, inputs, again=True)
        of_rows = torch.stack(
            [torch.stack(gradients(slope, inputs[:count], again=True), 1) for slope in first[:count]], 1
        )
        # Without a graph, since only the predictors' own curvature is differentiated again.
        of_constants = [self._in_coefficients(gradients(slope, inputs), count) for slope in first[count:]]

        curvature = -of_rows.detach().diagonal(dim1=1, dim2=2)
        # A density of straight pieces, such as Laplace's, has all its curvature at the kinks. Its mean is the slope².
        is_straight = ~curvature.any(0)
        curvature = torch.where(is_straight, torch.stack(first[:count], 1).detach().square() / self.weights, curvature)

        def positive() -> Arrow:
            diagonal = torch.zeros_like(coef)
            for place, column in enumerate(of_constants, self.constants.start):
                diagonal[place] = column[place].abs()
            weights = curvature.where(curvature > 0, -_CONVEX_SHARE * curvature)
            return self.design.gram(weights.diag_embed()).plus_diagonal(diagonal)

        def drift(inverse: Arrow) -> Tensor:
            leverages = self.design.leverages(inverse)
            with torch.enable_grad():
                return -self._in_coefficients(gradients(leverages * of_rows, inputs), count)

        gradient = self._in_coefficients(first, count)
        if is_straight.any():
            return Expansion(total.item(), gradient, positive(), positive, is_kinked=True)
        information = _with_last_columns(self.design.gram(-of_rows.detach()), [-column for column in of_constants])
        return Expansion(total.item(), gradient, information, positive, drift)

    def _in_coefficients(self, derivatives: list[Tensor], count: int) -> Tensor:
        vector = self.design.transposed(torch.stack(derivatives[:count], 1).detach())
        for place, derivative in enumerate(derivatives[count:], self.constants.start):
            vector[place] = derivative.detach()
        return vector


def gradients(values: Tensor, inputs: list[Tensor], again: bool = False) -> list[Tensor]:
    """Of the sum of the `values`. With `again` they can be differentiated in turn."""
    if not values.requires_grad:
        return [torch.zeros_like(each) for each in inputs]
    return list(
        torch.autograd.grad(values.sum(), inputs, retain_graph=True, create_graph=again, materialize_grads=True)
    )


def _with_last_columns(matrix: Arrow, columns: list[Tensor]) -> Arrow:
    """Fills them in, and the rows that mirror them."""
    for place, column in enumerate(columns, -len(columns)):
        local, shared = matrix.split(column)
        matrix.links[..., place] = local[..., 0]
        matrix.corner[place] = matrix.corner[:, place] = shared
    return matrix
