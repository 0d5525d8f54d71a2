"""Reading and writing files."""

from torchcal.io.atomic import PathLike, atomic_path, user_path
from torchcal.io.fitted import Fitted
from torchcal.io.header import Format
from torchcal.io.results import SavedFields
from torchcal.io.savable import Record, Savable

__all__ = [
    "Fitted",
    "Format",
    "PathLike",
    "Record",
    "Savable",
    "SavedFields",
    "atomic_path",
    "user_path",
]
