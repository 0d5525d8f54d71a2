"""How much memory there is, and the refusal of work that needs more."""

from pathlib import Path

import psutil

from torchcal.errors import InputError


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
