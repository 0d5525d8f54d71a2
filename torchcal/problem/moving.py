"""Takes a problem to a device for one fit, and brings it back as it was."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchcal.devices import has_float64
from torchcal.errors import InputError, SpeedWarning, brief
from torchcal.problem.problem import Problem


@contextmanager
def moved(problem: Problem, device: str | torch.device | None) -> Iterator[None]:
    """It is in float32 there if the device has nothing wider. If a part of it cannot be, it stays where it is."""
    home = problem.probes
    there = home.device if device is None else _usable(device)
    with ExitStack() as stack:
        if there != home.device:
            stack.enter_context(_kept(problem))
            try:
                problem.to(there, home.dtype if has_float64(there) else torch.float32)
            except (TypeError, InputError) as error:
                if has_float64(there) or "float64" not in brief(error):
                    raise
                stack.close()
                message = f"The fit runs on {home.device}, since {there} has no float64 and the problem needs it."
                warnings.warn(message, SpeedWarning, stacklevel=7)
        yield


@contextmanager
def _kept(problem: Problem) -> Iterator[None]:
    """Gives it back its own tensors, as the way back from float32 would not restore their digits."""
    home = problem.probes
    buffers = [
        (module, name, buffer)
        for module in problem.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    weights = [(weight, weight.data) for weight in problem.parameters()]
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for weight, value in weights:
            weight.data = value
        problem.to(home)  # for the gradients, and so that what is cached is made again


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.ones(1, dtype=torch.float32).to(device).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"The device {device!r} cannot be used: {error}. `torchcal doctor` may say why.") from error
