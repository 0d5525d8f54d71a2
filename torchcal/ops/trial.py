"""On an accelerator nothing fast is used until it has matched its plain twin there, on a small input."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import torch
from torch import Tensor

from torchcal.errors import TorchcalWarning
from torchcal.ops import backend

# Draws standard normal numbers of a shape, on the device and in the precision under trial.
Normal = Callable[..., Tensor]

# Kernel and twin add in different orders. A fault is off by far more than this many roundings of the largest entry.
_ROUNDINGS = 2000

# What has failed its trial in this process, and why.
failures: dict[str, str] = {}

_is_native: ContextVar[bool | None] = ContextVar("is_native", default=None)


def give_way(part: str, reason: str) -> None:
    """Notes for `torchcal doctor` that plain torch stands in for `part`, and warns the first time."""
    if part not in failures:
        failures[part] = reason
        warnings.warn(f"Slower plain torch stands in for {part}: {reason}", TorchcalWarning, stacklevel=3)


def disagreement(found: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """How `found` differs from `expected`, unless only by rounding."""
    for ours, theirs in zip(found, expected, strict=True):
        error = float((ours.detach() - theirs.detach()).abs().max() / theirs.detach().abs().max())
        if not error <= _ROUNDINGS * torch.finfo(ours.dtype).eps:
            return f"it disagrees with its twin, by {error:.2g} of the largest value"
    return None


def with_gradients(value: Tensor, inputs: Sequence[Tensor], normal: Normal) -> list[Tensor]:
    """`value`, and the gradients of a random combination of its entries."""
    parts = torch.view_as_real(value) if value.is_complex() else value
    return [value, *torch.autograd.grad(parts, inputs, normal(*parts.shape))]


class Kernel:
    """Decides for each device whether an operator's native code or its twin runs.

    Args:
        name: The operator's.
        exercise: Calls every entry of the operator on small inputs, and returns the results.
    """

    def __init__(self, name: str, exercise: Callable[[Normal], Sequence[Tensor]]) -> None:
        self.name = name
        self.exercise = exercise
        self.faults: dict[torch.device, str | None] = {}

    def serves(self, device: torch.device) -> bool:
        if (is_native := _is_native.get()) is not None:
            return is_native
        if not backend.has_kernels(device.type):
            return False
        if device.type == "cpu":
            return True
        if fault := self.fault(device):
            give_way(f"the {self.name} kernel on {device}", fault)
        return not fault

    def fault(self, device: torch.device) -> str | None:
        """What is wrong with the kernel on `device`, if anything."""
        if device not in self.faults:
            # A new thread is outside the caller's vmap, tracing and inference mode.
            with ThreadPoolExecutor(1) as thread:
                self.faults[device] = thread.submit(self._compare, device).result()
        return self.faults[device]

    def _compare(self, device: torch.device) -> str | None:
        for dtype in (torch.float64, torch.float32):
            expected = self._answers(device, dtype, is_native=False)
            try:
                found = self._answers(device, dtype, is_native=True)
            except backend.LaunchError as error:
                return f"it cannot launch ({error})"
            if fault := disagreement(found, expected):
                return fault
        return None

    def _answers(self, device: torch.device, dtype: torch.dtype, is_native: bool) -> Sequence[Tensor]:
        generator = torch.Generator().manual_seed(0)
        _is_native.set(is_native)
        return self.exercise(lambda *shape: torch.randn(shape, generator=generator, dtype=dtype).to(device))
