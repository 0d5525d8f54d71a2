"""Sources of error. Each term adds to the covariance of the points that it is on."""

from torchcal.terms.helpers import (
    constant_amplitude,
    exp_growth,
    model_error,
    noise,
    noise_fraction,
    normalization,
    offset,
    systematic,
    x_basis,
)
from torchcal.terms.processes import kernel
from torchcal.terms.rows import row_covariance
from torchcal.terms.term import Term

__all__ = [
    "Term",
    "constant_amplitude",
    "exp_growth",
    "kernel",
    "model_error",
    "noise",
    "noise_fraction",
    "normalization",
    "offset",
    "row_covariance",
    "systematic",
    "x_basis",
]
