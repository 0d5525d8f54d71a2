"""Runs callables that were written for one parameter point on many rows, in few Python calls."""

from torchcal.execution.blackbox import BlackBox, watching_for_black_boxes
from torchcal.execution.bridge import batched
from torchcal.execution.calls import Call, Calls, Concatenation, Setup, failure
from torchcal.execution.compiled import CallFunction, Compiled, broadcasts, is_broadcasting
from torchcal.execution.context import Context
from torchcal.execution.signatures import require_arguments, takes

__all__ = [
    "BlackBox",
    "Call",
    "CallFunction",
    "Calls",
    "Compiled",
    "Concatenation",
    "Context",
    "Setup",
    "batched",
    "broadcasts",
    "failure",
    "is_broadcasting",
    "require_arguments",
    "takes",
    "watching_for_black_boxes",
]
