"""Runs code that is thousands of tiny operations in a row, such as an ODE's solve or a recurrence, natively.

    a user's function ─ tracing, lowering ─► expressions ─► program ─ assembly ─► ops.machine
                                                               └─ its derivatives ─┘

A `Routine` makes the whole a differentiable function of tensors.
"""

from torchcal.sequential.interpolation import interpolate
from torchcal.sequential.recurrence import scan

__all__ = ["interpolate", "scan"]
