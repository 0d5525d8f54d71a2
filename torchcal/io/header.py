"""What each of our own files says about itself, and the errors for a file that is not what was asked for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, BinaryIO, NamedTuple

from torchcal.errors import InputError
from torchcal.io.atomic import PathLike, user_path

_RELEASE = version("torchcal")


class Format(NamedTuple):
    """A kind of file, and the newest `number` of its layout. `remedy` is the advice for a file that cannot be read."""

    kind: str
    number: int
    remedy: str = ""

    def header(self) -> dict[str, Any]:
        return {"torchcal_kind": self.kind, "torchcal_format": self.number, "torchcal_version": _RELEASE}

    def check(self, path: PathLike, header: Mapping[str, Any]) -> None:
        """Call this within `reading`, before anything else is taken from the file."""
        if "torchcal_kind" not in header:
            raise ValueError("it has no torchcal header")
        if (kind := str(header["torchcal_kind"])) != self.kind:
            raise InputError(f"{path} is a saved {kind}, not a saved {self.kind}.")
        if (number := int(header["torchcal_format"])) > self.number:
            raise InputError(
                f"{path} has format {number}, from torchcal {header['torchcal_version']}, and this torchcal reads "
                f"up to {self.number}. Upgrade torchcal."
            )

    @contextmanager
    def reading(self, path: PathLike) -> Iterator[BinaryIO]:
        """The open file. Libraries fail on damaged bytes in many ways, which all become one InputError."""
        with user_path(path).open("rb") as file:
            try:
                if not os.fstat(file.fileno()).st_size:
                    raise ValueError("it is empty")
                yield file
            except (InputError, MemoryError, ImportError):
                raise
            except Exception as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
                message = f"{path} is damaged, or is not a saved {self.kind} from torchcal: {cause.rstrip('.')}."
                raise InputError(f"{message} {self.remedy}".strip()) from error
