"""The Pyro sites of a regression.

Its rows are a plate in the last dimension. If the caller's own plate already has that one, they are one event.
"""

from collections.abc import Sequence

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import AffineTransform, biject_to, constraints, transform_to

from torchcal.arrays import as_tensor
from torchcal.errors import InputError


class _Around(constraints.Constraint):
    """All real values. Pyro unconstrains them about a centre, so its default starts and steps suit any units."""

    def __init__(self, centre: Tensor, width: Tensor) -> None:
        self.centre = centre
        self.width = width
        self.event_dim = centre.ndim

    def check(self, value: Tensor) -> Tensor:
        return constraints.independent(constraints.real, self.event_dim).check(value)


@biject_to.register(_Around)
@transform_to.register(_Around)
def _onto(around: _Around) -> AffineTransform:
    return AffineTransform(around.centre.contiguous(), around.width.contiguous(), around.event_dim)


class _Prior(dist.Independent):
    def __init__(self, base: dist.TorchDistribution, around: _Around) -> None:
        self.around = around
        super().__init__(base, around.event_dim)

    @property
    def support(self) -> constraints.Constraint:
        return self.around

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "_Prior":
        return _Prior(self.base_dist.expand(torch.Size(batch_shape) + self.event_shape), self.around)


def _plate_dims() -> list[int]:
    return [plate.dim for plate in get_plates() if plate.dim is not None]


def shared_site(name: str, prior: dist.TorchDistribution, centre: Tensor, sd: Tensor) -> Tensor:
    """A value, shaped like `centre`, that all rows share. The posterior is expected to be `sd` about there.

    It is returned with the leading axes of the caller's plates, and none for the rows.
    """
    # Pyro starts its samplers up to 2 units from the centre.
    value = as_tensor(pyro.sample(name, _Prior(prior, _Around(centre, sd / 4))), centre)
    has_row_axis = value.ndim > centre.ndim and -1 not in _plate_dims()
    return value.squeeze(-1 - centre.ndim) if has_row_axis else value


def for_a_shared_site(value: Tensor, own_axes: int) -> Tensor:
    """Gives back the axis of the rows, which `shared_site` took from the batch of a value."""
    has_row_axis = value.ndim > own_axes and -1 not in _plate_dims()
    return value.unsqueeze(-1 - own_axes) if has_row_axis else value


def batch_factor(rows: int, total_rows: int | None) -> float:
    """By which the log likelihood of a batch of rows stands for that of all."""
    if total_rows is not None and not total_rows >= rows > 0:
        raise InputError(f"total_rows is the size of the data that these {rows} rows are from, not {total_rows}.")
    return 1.0 if total_rows is None else total_rows / rows


def row_site(
    name: str,
    rows: dist.TorchDistribution,
    observed: Tensor | None,
    weights: Tensor | None = None,
    total_rows: int | None = None,
) -> Tensor:
    """The last axis of the batch of `rows` is the rows. A row of weight 2 counts twice."""
    dims = _plate_dims()
    count = rows.batch_shape[-1]
    factor = batch_factor(count, total_rows)
    if -1 in dims:
        if count > 1 and any(plate.dim == -1 and plate.size == count for plate in get_plates()):
            raise InputError(
                f"pyro_model was called inside a plate of {count}, which would give each row its own coefficients. "
                "Call it after your plate over the rows has ended. For separate copies of the model, use dim=-2."
            )
        if weights is not None:
            raise InputError("Weights need the last plate dimension for the rows. Give your own plate dim=-2.")
        with poutine.scale(scale=factor):
            return pyro.sample(name, rows.to_event(1), obs=observed)
    if dims and len(rows.batch_shape) > -min(dims):
        raise InputError(
            f"The covariates give the rows the shape {tuple(rows.batch_shape)}, which has more axes than the plates. "
            "Sample a latent covariate in a pyro.plate over the rows, not with .to_event()."
        )
    scale = factor if weights is None else factor * weights.where(weights > 0, 1)
    with pyro.plate(f"{name}_rows", count, dim=-1), poutine.scale(scale=scale):
        return pyro.sample(name, rows if weights is None else rows.mask(weights > 0), obs=observed)
