"""Places a margin on the data: its knots, its space of splines and its penalty."""

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.formula.margin import Margin
from torchcal.splines import BSplineBasis

MOST_FUNCTIONS = 1000
_CLOSEST_KNOTS = 1e-9  # of the range. Between closer ones the penalty is lost to rounding
_OUTLYING = 0.8  # of the range, in one gap
_THIN_PLATE_KNOTS = 60  # or three for each function


def placed_margin(
    column: str, x: np.ndarray, k: int, period: bool | float = False, spline: str = "bs", order: int = 2
) -> Margin:
    """k functions, or as many as x has distinct values. With `order` 1, the penalty of "bs" is ∫ f′².

    | `spline` | Functions | Penalty |
    | --- | --- | --- |
    | "bs" | Cubic B-splines, with knots at quantiles | ∫ f″² |
    | "cr" | Natural cubic splines on k such knots | ∫ f″² |
    | "tp" | The leading eigenfunctions of the thin plate spline | ∫ f″² |
    | "ps", "ad" | Cubic B-splines, with even knots | Squared second differences of their coefficients |
    """
    if k > MOST_FUNCTIONS:
        raise InputError(f"k={k} for {column!r} is above the limit of {MOST_FUNCTIONS}.")
    cyclic = bool(period)
    spline = "bs" if cyclic else spline
    low, span, u = _distinct(column, x, period)
    if len(u) < 3:
        raise InputError(f"The column {column!r} has too few distinct values for a smooth. Use a linear term.")
    k = min(k, max(len(u) - cyclic, 3))
    is_natural = spline in ("cr", "tp")
    degree = 3 if cyclic or is_natural else min(3, k - 1)
    if spline == "cr":
        count = k
    elif spline == "tp":
        count = min(len(u), max(_THIN_PLATE_KNOTS, 3 * k))
    else:
        count = k + 1 - (0 if cyclic else degree)
    knots = _quantiles(u, count)
    if np.diff(knots).min() < _CLOSEST_KNOTS:
        raise _crowded(column, low, span)
    basis = BSplineBasis(np.linspace(0, 1, count) if spline in ("ps", "ad") else knots, degree, cyclic)

    space = _natural_space(basis, k) if is_natural else torch.eye(k, dtype=torch.float64)
    line = [] if cyclic or order == 1 else [basis.greville()]
    flat = torch.stack([space.new_ones(basis.size), *line], 1)
    straight, curved = (space @ part for part in orthonormal(_at_data(basis, u) @ space, space.mT @ flat))
    # On even knots, a second difference of the coefficients is the second derivative at a knot.
    bends = basis(basis.knots, 2) / count**0.5 if spline in ("ps", "ad") else basis.gram_root(order)
    if spline == "ad" and degree == 3:  # each function bends at one knot, so any weights keep the penalty diagonal
        curved = torch.linalg.solve(bends @ curved, curved, left=False)
        roughness = curved.new_ones(k - 2)
    else:
        curved, roughness = by_roughness(curved, bends)
    mixing = torch.cat([straight * straight[-1].sign(), curved], 1)
    roughness = torch.cat([roughness.new_zeros(flat.shape[1]), roughness])
    return Margin(column, low, span, basis.knots, degree, cyclic, mixing, roughness)


def placed_polynomial(column: str, x: np.ndarray, degree: int) -> Margin:
    """The polynomials of each degree up to this, orthonormal over the distinct values."""
    low, span, u = _distinct(column, x, False)
    if len(u) <= degree:
        raise InputError(f"The column {column!r} has {len(u)} distinct values, too few for a degree of {degree}.")
    basis = BSplineBasis([0, 1], degree)
    nodes = (1 - np.cos(np.linspace(0, np.pi, degree + 1))) / 2
    legendre = torch.linalg.solve(basis(nodes), as_tensor(np.polynomial.legendre.legvander(2 * nodes - 1, degree)))
    root = torch.linalg.qr(_at_data(basis, u) @ legendre).R
    mixing = torch.linalg.solve_triangular(root, legendre, upper=True, left=False) * root.diagonal().sign()
    return Margin(column, low, span, basis.knots, degree, False, mixing, np.zeros(degree + 1), polynomial=True)


def orthonormal(values: Tensor, flat: Tensor) -> tuple[Tensor, Tensor]:
    """Combinations of some functions whose `values` are orthonormal: those that span `flat`, in order, and the rest."""
    root = torch.linalg.qr(values).R
    combinations = torch.linalg.solve_triangular(root, torch.linalg.qr(root @ flat, "complete").Q, upper=True)
    return combinations[:, : flat.shape[1]], combinations[:, flat.shape[1] :]


def by_roughness(curved: Tensor, bends: Tensor) -> tuple[Tensor, Tensor]:
    """The rotation of `curved` in which the penalty |bends · f|² is diagonal, gentlest first, and that diagonal."""
    _, singular, rotation = torch.linalg.svd(bends @ curved, full_matrices=False)
    return curved @ rotation.flip(0).mT, singular.flip(0).square()


def _distinct(column: str, x: np.ndarray, period: bool | float) -> tuple[float, float, np.ndarray]:
    """The low end, the span, and the distinct values of (x − low)/span. Those that differ by rounding count once."""
    low = float(x.min())
    span = float(np.ptp(x) if isinstance(period, bool) else period)
    if x.min() == x.max():
        raise constant_column(column)
    if period is True and (x % 1 == 0).all():
        raise InputError(
            f"The column {column!r} has whole numbers from {low:g} to {low + span:g}, which do not show how long its "
            f"cycle is. Give that length: period={span + 1:g} if {low:g} comes right after {low + span:g}, or more "
            "if the data lack some of the cycle."
        )
    u = (x - low) / span
    u = np.sort(np.append(u - np.floor(u), 1.0))
    u = u[np.diff(u, prepend=-1) > 0]
    firsts = np.flatnonzero(np.diff(u, prepend=-1) > 1e-12 + bool(period) * 1e-15 * abs(x).max() / span)
    if np.diff(firsts, append=len(u)).max() > 0.75 * len(u):
        raise _crowded(column, low, span)
    return low, span, np.append(u[firsts[:-1]], 1.0)


def _quantiles(u: np.ndarray, count: int) -> np.ndarray:
    """Far outliers get an interval to themselves, since a piece that reached them would be stiff among the rest."""
    last = int(np.diff(u).argmax())  # before the widest gap
    if u[last + 1] - u[last] > _OUTLYING and count > 3 and min(last + 1, len(u) - last - 1) < len(u) / count:
        is_high = last > len(u) / 2
        inner = np.quantile(u[: last + 1] if is_high else u[last + 1 :], np.linspace(0, 1, count - 1))
        return np.r_[inner, u[-1]] if is_high else np.r_[u[0], inner]
    return np.quantile(u, np.linspace(0, 1, count))


def constant_column(column: str) -> InputError:
    return InputError(f"The column {column!r} is constant, so it has no effect to estimate. Remove its term.")


def _crowded(column: str, low: float, span: float) -> InputError:
    return InputError(
        f"Many values of {column!r} differ by less than {_CLOSEST_KNOTS:g} of its range, {low:g} to "
        f"{low + span:g}. Remove outliers and codes for missing values, or smooth over its logarithm."
    )


def _at_data(basis: BSplineBasis, u: np.ndarray) -> Tensor:
    """Rows whose squares average over the data, however skewed. A trace of the whole range keeps them regular."""
    sample = u[np.linspace(0, len(u) - 1, min(len(u), 50 * basis.size)).round().astype(int)]
    return torch.cat([basis(sample), 1e-7 * basis.gram_root()]) / len(sample) ** 0.5


def _natural_space(basis: BSplineBasis, k: int) -> Tensor:
    """(size, k), orthonormal: splines that are straight at both ends. With more knots than k, a thin plate's."""
    knots = as_numpy(basis.knots)
    values = np.eye(k)
    if len(knots) > k:
        lines = np.c_[np.ones(len(knots)), knots]
        kernel = abs(knots - knots[:, None]) ** 3
        values = np.c_[lines, kernel @ thin_plate_weights(kernel, lines, k)]
    ends = basis([0.0, 1.0], 2)
    conditions = torch.cat([basis(knots), ends / ends.norm(dim=1, keepdim=True)])
    return torch.linalg.qr(torch.linalg.solve(conditions, as_tensor(np.pad(values, ((0, 2), (0, 0)))))).Q


def thin_plate_weights(kernel: np.ndarray, polynomials: np.ndarray, k: int) -> np.ndarray:
    """Within the kernel's k leading eigenvectors, the weights that are orthogonal to the polynomials.

    This is the truncation of Wood (2003), JRSS B 65, 95.
    """
    values, vectors = np.linalg.eigh(kernel)
    leading = vectors[:, np.argsort(-abs(values))[:k]]
    return leading @ linalg.qr(leading.T @ polynomials)[0][:, polynomials.shape[1] :]
