"""A folder of results belongs to one run at a time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from torchcal.errors import InputError, TorchcalWarning

_LOCK = ".torchcal.lock"


class FolderInUseError(InputError):
    pass


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other runs out. The system ends the claim of a run that is killed."""
    path = folder.absolute()
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FolderInUseError(f"Another run is writing to {folder}. Choose another --out, or wait for it.") from None
    except NotImplementedError:
        warnings.warn(f"The disk of {folder} has no locks, so keep other runs out of it.", TorchcalWarning, 3)
    try:
        yield
    finally:
        with suppress(OSError):
            (path / _LOCK).unlink()
        lock.release()
        if is_new:
            with suppress(OSError):  # unless it is still empty
                path.rmdir()
