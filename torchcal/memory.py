"""How much memory there is, the refusal of work that needs more, and chunks of rows that fit."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from torchcal.devices import Pace, pace
from torchcal.errors import InputError

Result = TypeVar("Result")

_ENTRIES_ON_A_CPU = 2**22  # in one array: more would leave the cache
_ENTRIES_ON_AN_ACCELERATOR = 2**25  # more would not keep it any busier
_ARRAYS_IN_A_CHUNK = 32  # of about that size, which a gradient and its graphs keep
_LARGEST_KEPT_BLOCK = 2**25 - 2**16  # bytes


def installed_memory() -> int:
    """In bytes: the machine's, or its container's limit if that is less."""
    physical = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(physical, int(limit)) if limit.isdecimal() else physical


def require_entries(entries: float, subject: str, remedy: str = "") -> None:
    """Refuses work on more float64 numbers than the memory can hold. `subject` starts the message's sentence."""
    needed = 8 * entries
    if needed > (present := installed_memory()):
        sizes = f"needs about {needed / 2**30:.0f} GiB, and this machine has {present / 2**30:.0f} GiB."
        raise InputError(f"{subject} {sizes} {remedy}".strip())


def entries_per_chunk(device: torch.device) -> int:
    """By the kind of device alone, so that what is drawn chunk by chunk is repeatable."""
    return _ENTRIES_ON_A_CPU if device.type == "cpu" else _ENTRIES_ON_AN_ACCELERATOR


def keep_freed_arrays() -> None:
    """Spares each chunk the page faults of its arrays, which cost a dense covariance a fifth of its time.

    glibc hands freed memory back to the system, until it has seen a larger block come and go (see `man mallopt`).
    """
    torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8, device="cpu")


def is_out_of_memory(error: BaseException) -> bool:
    """The allocators of the CPU and of Apple's GPUs, and cuBLAS, say so only in words."""
    words = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def part_of(rows: Tensor, chunk: slice) -> Tensor:
    """It is usually the whole, which needs no view."""
    return rows if chunk.stop - chunk.start == len(rows) else rows[chunk]


class Chunks:
    """How many `rows` are evaluated at once. It only ever halves, so memory that is plentiful plays no part."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    @classmethod
    def fitting(cls, rows: int, device: torch.device) -> "Chunks":
        """`rows` fill `entries_per_chunk`. They are halved until they fit into what an accelerator has free."""
        cuda = torch.get_device_module(device)
        if hasattr(cuda, "mem_get_info"):
            free = cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)
            needed = 8 * _ARRAYS_IN_A_CHUNK * entries_per_chunk(device)
            while needed > free and rows > 1:
                needed //= 2
                rows //= 2
        return cls(rows)

    def over(self, fn: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """A function of rows, chunk by chunk."""
        parts = self.map(lambda chunk: fn(part_of(rows, chunk)), len(rows))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def map(self, fn: Callable[[slice], Result], count: int) -> list[Result]:
        """`fn` of each chunk of so many rows. One that runs out of memory is halved, as are all later ones."""
        results: list[Result] = []
        start = 0
        while start < count or not results:
            stop = min(start + self.rows, count)
            try:
                results.append(fn(slice(start, stop)))
                start = stop
            except RuntimeError as error:
                if not is_out_of_memory(error) or stop - start <= 1 or pace() is Pace.CAPTURING:
                    raise
                self.rows = (stop - start + 1) // 2
        return results
