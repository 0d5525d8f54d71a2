"""Files that appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchcal.errors import InputError

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def user_path(path: PathLike) -> Path:
    """With a leading ~ as the home folder. Writing would otherwise make a folder of that name."""
    return Path(os.path.expanduser(path))


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A temporary path with the same suffix, which replaces `path` if the block succeeds.

    Missing folders are made. A link is followed, and a file that is replaced keeps its permissions.
    """
    target = user_path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a folder or a device. Give the name of a file to write.")
    temporary = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno in _NO_ROOM:
            advice = "Any earlier file is intact. Make room, or write somewhere else"
            raise OSError(error.errno, f"There is no room to write {path} ({error.strerror}). {advice}.") from error
        if error.filename == str(temporary):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # it may never have been made
            temporary.unlink()
