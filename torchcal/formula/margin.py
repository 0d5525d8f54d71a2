"""The basis of a smooth along one column."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, hold
from torchcal.io.savable import Record
from torchcal.splines import BSplineBasis


class Margin(nn.Module):
    """Splines of u = (x − low)/span, combined to be orthonormal over the data and to make their penalty diagonal.

    The first function is constant and, unless they are cyclic, the second is a line. `roughness` is that diagonal.
    Beyond the data they continue as lines or, if they are one `polynomial` piece, as that.
    """

    mixing: Tensor
    roughness: Tensor

    def __init__(
        self,
        column: str,
        low: float,
        span: float,
        knots: ArrayLike,
        degree: int,
        cyclic: bool,
        mixing: ArrayLike,
        roughness: ArrayLike,
        polynomial: bool = False,
    ) -> None:
        super().__init__()
        self.column = column
        self.low = low
        self.span = span
        self.polynomial = polynomial
        self.basis = BSplineBasis(knots, degree, cyclic)
        hold(self, mixing=mixing, roughness=roughness)

    def forward(self, x: Tensor) -> Tensor:
        # In x's own precision if that is higher, since it may lie far from zero.
        x = x.to(torch.promote_types(x.dtype, self.mixing.dtype))
        u = ((x - self.low) / self.span).to(self.mixing)
        return (self.basis.pieces(u) if self.polynomial else self.basis(u)) @ self.mixing

    def wrapped(self, x: Tensor) -> Tensor:
        """Within the first period, if it is cyclic."""
        return self.low + (x - self.low) % self.span if self.basis.cyclic else x

    def record(self) -> Record:
        arrays = {"knots": self.basis.knots, "mixing": self.mixing, "roughness": self.roughness}
        return {
            "column": self.column,
            "low": self.low,
            "span": self.span,
            "degree": self.basis.degree,
            "cyclic": self.basis.cyclic,
            "polynomial": self.polynomial,
            **{name: as_numpy(values).tolist() for name, values in arrays.items()},
        }
