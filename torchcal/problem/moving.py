"""Takes a problem to a device for one fit, and brings it back as it was."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from torchcal.devices import has_float64
from torchcal.errors import InputError, SpeedWarning, brief
from torchcal.problem.density import networks_on_the_cpu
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
                if has_float64(there):
                    raise
                stack.close()
                message = f"The fit runs on {home.device}, since it cannot in float32 on {there}. {brief(error)}"
                warnings.warn(message, SpeedWarning, stacklevel=7)
        yield


@contextmanager
def _kept(problem: Problem) -> Iterator[None]:
    """Gives it back its own tensors, as the way back from float32 would not restore their digits."""
    home = problem.probes
    held = [
        (module, name, tensor, tensor.data)
        for module in problem.modules()
        for named in (module.named_buffers, module.named_parameters)
        for name, tensor in named(recurse=False, remove_duplicate=False)
    ]
    try:
        yield
    finally:
        for module, name, tensor, values in held:
            tensor.data = values
            setattr(module, name, tensor)
        problem.to(home)  # for the gradients, and so that what is cached is made again


@contextmanager
def in_float64(problem: Problem) -> Iterator[Problem]:
    """The same problem on the CPU, from its declarations, which keep their data whole. It borrows any networks."""
    with networks_on_the_cpu(problem.density, problem.constraints, problem.probes):
        yield Problem(problem.constraints, problem.priors)


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.ones(1, dtype=torch.float32).to(device).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"The device {device!r} cannot be used: {error}. `torchcal doctor` may say why.") from error
