"""The files in a folder or an archive, read in memory and within limits."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

from torchcal.errors import InputError

MOST_FILE_BYTES = 2**27
MOST_ARCHIVE_BYTES = 2**32
MOST_MEMBERS = 200_000
_TAR = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2")
# zipfile raises RuntimeError for a password, or for a compression that it lacks.
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, RuntimeError, OSError)


def files_in(path: Path) -> Iterator[tuple[str, IO[str]]]:
    """Each file's name and text. Hidden files are passed over."""
    if path.is_dir():
        for child in sorted(path.rglob("*")):
            if child.is_file() and not _is_hidden(child.relative_to(path)):
                yield from files_in(child)
    elif not path.is_file():
        raise InputError(f"{path} is not a file or a folder.")
    elif path.name.lower().endswith((*_TAR, ".zip")):
        try:
            yield from _members(path)
        except _DAMAGE as error:
            raise InputError(f"The archive {path} cannot be read: {error}") from error
    else:
        with path.open("rb") as file:
            yield str(path), _text(str(path), file, path.stat().st_size)


def _members(path: Path) -> Iterator[tuple[str, IO[str]]]:
    total = 0
    for count, (name, size, file) in enumerate(_zip(path) if path.suffix.lower() == ".zip" else _tar(path), 1):
        if (total := total + size) > MOST_ARCHIVE_BYTES or count > MOST_MEMBERS:
            raise InputError(f"{path} holds over {MOST_ARCHIVE_BYTES >> 30} GiB or {MOST_MEMBERS} files. Split it.")
        if file is not None and not _is_hidden(PurePath(name)):
            yield f"{path}/{name}", _text(f"{path}/{name}", file, size)


def _zip(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            yield member.filename, member.file_size, None if member.is_dir() else archive.open(member)


def _tar(path: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    with tarfile.open(path) as archive:
        for member in archive:
            yield member.name, member.size, archive.extractfile(member) if member.isfile() else None


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") and part != ".." for part in path.parts)


def _text(name: str, file: IO[bytes], size: int) -> IO[str]:
    if size > MOST_FILE_BYTES:
        raise InputError(f"{name} has {size >> 20} MiB, and the limit is {MOST_FILE_BYTES >> 20} MiB. Split it.")
    return io.TextIOWrapper(io.BytesIO(file.read(size)), encoding="utf-8-sig", errors="replace")
