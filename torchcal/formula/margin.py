"""The basis of a smooth along one column."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, hold
from torchcal.errors import InputError
from torchcal.io.savable import Record
from torchcal.splines import BSplineBasis

_MOST_FUNCTIONS = 1000
_CLOSEST_KNOTS = 1e-9


class Margin(nn.Module):
    """Splines of u = (x − low)/span, combined to be orthonormal over the data and to make ∫ f″² du diagonal.

    The first function is constant and, unless they are cyclic, the second is a line. `roughness` is that diagonal.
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
    ) -> None:
        super().__init__()
        self.column = column
        self.low = low
        self.span = span
        self.basis = BSplineBasis(knots, degree, cyclic)
        hold(self, mixing=mixing, roughness=roughness)

    @classmethod
    def placed(cls, column: str, x: np.ndarray, k: int, period: bool | float) -> "Margin":
        """k functions, or as many as x has distinct values, with knots at the quantiles of those."""
        if k > _MOST_FUNCTIONS:
            raise InputError(f"k={k} for {column!r} is above the limit of {_MOST_FUNCTIONS}.")
        low = float(x.min())
        span = float(np.ptp(x) if isinstance(period, bool) else period)
        cyclic = bool(period)
        if x.min() == x.max():
            raise InputError(f"The column {column!r} is constant, so it has no effect to estimate. Remove its term.")
        if period is True and (x % 1 == 0).all():
            raise InputError(
                f"Are {low:g} and {low + span:g} of {column!r} the same point of the cycle? Give period={span:g} "
                f"if so, and period={span + 1:g} if one follows the other."
            )
        # Values that differ by rounding alone count once.
        u = np.unique(np.append((x - low) / span % 1, 1.0))
        firsts = np.flatnonzero(np.diff(u, prepend=-1) > 1e-12 + cyclic * 1e-15 * abs(x).max() / span)
        collapsed = np.diff(firsts, append=len(u)).max() > 0.75 * len(u)
        u = np.append(u[firsts[:-1]], 1.0)
        k = min(k, max(len(u) - cyclic, 3))
        degree = 3 if cyclic else min(3, k - 1)
        knots = np.quantile(u, np.linspace(0, 1, k + 1 - (0 if cyclic else degree)))
        if collapsed or np.diff(knots).min() < _CLOSEST_KNOTS:
            raise InputError(
                f"Many values of {column!r} differ by less than {_CLOSEST_KNOTS:g} of its range, {low:g} to "
                f"{low + span:g}. Remove outliers and codes for missing values, or smooth over its logarithm."
            )
        if len(u) < 3:
            raise InputError(f"The column {column!r} has too few distinct values for a smooth. Use a linear term.")
        basis = BSplineBasis(knots, degree, cyclic)

        # Orthonormal where the data lie, however skewed. A trace of the whole range keeps the root regular.
        sample = u[np.linspace(0, len(u) - 1, min(len(u), 50 * k)).round().astype(int)]
        root = torch.linalg.qr(torch.cat([basis(sample), 1e-7 * basis.gram_root()]) / len(sample) ** 0.5).R
        flat = torch.stack([torch.ones(k, dtype=root.dtype), *([] if cyclic else [basis.greville()])], 1)
        orthonormal = torch.linalg.solve_triangular(root, torch.linalg.qr(root @ flat, "complete").Q, upper=True)
        straight, curved = orthonormal.tensor_split([flat.shape[1]], 1)
        _, singular, rotation = torch.linalg.svd(basis.gram_root(2) @ curved, full_matrices=False)
        mixing = torch.cat([straight * straight[-1].sign(), curved @ rotation.flip(0).mT], 1)
        roughness = torch.cat([singular.new_zeros(flat.shape[1]), singular.flip(0).square()])
        return cls(column, low, span, basis.knots, degree, cyclic, mixing, roughness)

    def forward(self, x: Tensor) -> Tensor:
        # In x's own precision if that is higher, since it may lie far from zero.
        x = x.to(self.mixing.device, torch.promote_types(x.dtype, self.mixing.dtype))
        return self.basis((x - self.low) / self.span) @ self.mixing

    def record(self) -> Record:
        arrays = {"knots": self.basis.knots, "mixing": self.mixing, "roughness": self.roughness}
        return {
            "column": self.column,
            "low": self.low,
            "span": self.span,
            "degree": self.basis.degree,
            "cyclic": self.basis.cyclic,
            **{name: as_numpy(values).tolist() for name, values in arrays.items()},
        }
