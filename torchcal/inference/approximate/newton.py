"""The one trust-region Newton method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.linalg import hessian


class Minimum(NamedTuple):
    """The gradient and the Hessian are in coordinates scaled by the curvature at the start."""

    z: Tensor
    gradient: np.ndarray
    hessian: np.ndarray


def newton(
    loss: Callable[[Tensor], Tensor],
    with_gradient: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    rows: int,
    tolerance: float,
    reach: float | None = None,
) -> Minimum:
    """Minimises `loss`, which takes up to `rows` rows of z. `with_gradient` takes one z, and also gives the gradient.

    The first step may go as far as `reach` in any z or, by default, one unit of the scaled coordinates.
    """

    def curvature(z: Tensor) -> Tensor:
        return hessian(loss, z, rows).nan_to_num(0, 0, 0)

    scale = curvature(start).diagonal().abs().clamp(min=1e-2).rsqrt()

    def place(x: np.ndarray) -> Tensor:
        return start + scale * as_tensor(x, start)

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = with_gradient(place(x))
        return float(value), as_numpy(scale * gradient.nan_to_num(0, 0, 0)).astype(float)

    def scaled_curvature(x: np.ndarray) -> np.ndarray:
        return as_numpy(scale[:, None] * curvature(place(x)) * scale).astype(float)

    options = {"gtol": tolerance, "maxiter": 200}
    if reach is not None:
        options |= {"initial_trust_radius": reach / float(scale.min()), "max_trust_radius": np.inf}
    origin = np.zeros(len(start))
    found = minimize(objective, origin, jac=True, hess=scaled_curvature, method="trust-exact", options=options)
    return Minimum(place(found.x), found.jac, found.hess)
