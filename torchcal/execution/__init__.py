"""Runs callables that were written for one parameter point on many rows, in few Python calls."""

from torchcal.execution.blackbox import BlackBox, watching_for_black_boxes
from torchcal.execution.bridge import batched, is_mapped
from torchcal.execution.calls import Call, Calls, Concatenation, Setup, broadcasts, failure
from torchcal.execution.context import Context
from torchcal.execution.signatures import require_arguments, takes

__all__ = [
    "BlackBox",
    "Call",
    "Calls",
    "Concatenation",
    "Context",
    "Setup",
    "batched",
    "broadcasts",
    "failure",
    "is_mapped",
    "require_arguments",
    "takes",
    "watching_for_black_boxes",
]
