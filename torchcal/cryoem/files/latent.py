"""Tables of latent coordinates."""

import pickle
from typing import ClassVar
from zipfile import BadZipFile

import numpy as np

from torchcal.cryoem.files.cryosparc import read_components
from torchcal.errors import InputError
from torchcal.io import PathLike, user_path
from torchcal.io.tables import read_matrix
from torchcal.preimage.latent import as_latent


def read_latent(path: PathLike) -> np.ndarray:
    """Coordinates of shape (n, d) from `path`: .npy, .npz, cryoDRGN's .pkl, a 3D variability job's .cs, or a table."""
    return read_named(path)[1]


def read_named(path: PathLike, uid: np.ndarray | None = None) -> tuple[list[str] | None, np.ndarray]:
    """`read_latent`, after the names of the columns if the file has them. A .cs file gives the rows of `uid`."""
    path = user_path(path)
    names = None
    try:
        match path.suffix.lower():
            case ".pkl":
                with path.open("rb") as file:
                    values = _ArraysOnly(file).load()
            case ".cs":
                values = read_components(path, uid)
            case ".npy":
                values = np.load(path)
            case ".npz":
                with np.load(path) as archive:
                    (values,) = archive.values()
            case _:
                names, values = read_matrix(path)
    except InputError:
        raise
    except (pickle.UnpicklingError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} does not hold one array of numbers ({error}).") from None
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiub":
        raise InputError(f"{path} does not hold one array of numbers.")
    return names, as_latent(values, f"table in {path}").numpy()


class _ArraysOnly(pickle.Unpickler):
    """A general unpickler would run whatever the file names."""

    ALLOWED: ClassVar = {
        ("numpy", "ndarray"),
        ("numpy", "dtype"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
        ("_codecs", "encode"),
    }

    def find_class(self, module: str, name: str) -> object:
        current = module.replace("numpy.core.", "numpy._core.")
        if (current, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, and only NumPy arrays are loaded")
        return super().find_class(current, name)
