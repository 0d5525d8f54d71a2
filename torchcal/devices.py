"""What differs between a CPU and an accelerator: precision, waiting for results, and collectives."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto

import torch
import torch.distributed as dist
from torch import Tensor


class Pace(Enum):
    """How the host goes along with an accelerator. To read a tensor's value, or to copy one there, it must wait."""

    WAITING = auto()
    AHEAD = auto()  # it only queues work, and does more of that rather than ask whether some is needed
    CAPTURING = auto()  # likewise, but the work goes into a graph and is not run


_pace = ContextVar("pace", default=Pace.WAITING)


def pace() -> Pace:
    return _pace.get()


@contextmanager
def going_at(chosen: Pace) -> Iterator[None]:
    """Backward passes stay in this thread, where they can see it. An accelerator's usually have their own."""
    token = _pace.set(chosen)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _pace.reset(token)


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have not, for one."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def precise(tensor: Tensor) -> Tensor:
    """In float64, and on the CPU if its own device has none."""
    return tensor.double() if tensor.is_cpu or has_float64(tensor.device) else tensor.cpu().double()


def widest(tensor: Tensor) -> Tensor:
    """In float64 if its device has that, and otherwise in float32."""
    return tensor.double() if tensor.is_cpu or has_float64(tensor.device) else tensor.float()


def for_collective(tensor: Tensor) -> Tensor:
    """`tensor` itself if torch.distributed's backend serves its device, and otherwise a copy on one that it does."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]  # as "cpu:gloo,cuda:nccl"
    return tensor if tensor.device.type in served else tensor.to(served[0])
