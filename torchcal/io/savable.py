"""The one file format of fitted models: NetCDF-4, with a JSON record and the arrays that were taken out of it."""

import hashlib
import json
import os
from functools import reduce
from operator import getitem
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Self

import numpy as np
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.io.atomic import PathLike, atomic_path
from torchcal.io.header import Format

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 2  # one number for all kinds, since one model's record may hold another's
_MARK = b"\ntorchcal sha256 "

Record = dict[str, Any]
_SEAL_LENGTH = len(_MARK) + 64
_BLOCK = 2**20


class Savable:
    """A fitted model that can be written to a file. A subclass gives its `KIND`, `record` and `from_record`."""

    KIND: ClassVar[str]

    def record(self) -> Record:
        """What is saved: dicts, lists and JSON's values; arrays, under keys with no dot; and, at the top, Datasets."""
        raise NotImplementedError

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """The inverse of `record`. Arrays come back as NumPy's, and tuples as lists."""
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Writes a NetCDF file that `load` opens. A file already at `path` is replaced whole, or else left alone."""
        _write(path, Format(self.KIND, FORMAT), self.record())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """What `save` wrote to `path`, on the CPU. No code is run. A damaged or foreign file is an `InputError`."""
        import xarray as xr  # slow to import

        expected = Format(cls.KIND, FORMAT)
        with expected.reading(path) as file:
            _require_sealed(file)
            with xr.open_datatree(file, engine="h5netcdf") as tree:
                expected.check(path, {str(name): value for name, value in tree.attrs.items()})
                record = _read(tree)
            return cls.from_record(record)


def _write(path: PathLike, form: Format, record: Record) -> None:
    import xarray as xr

    groups = {name: value for name, value in record.items() if isinstance(value, xr.Dataset)}
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_without_arrays(record | dict.fromkeys(groups), (), arrays))
    root = xr.Dataset({name: ([f"axis{i}_{n}" for i, n in enumerate(a.shape)], a) for name, a in arrays.items()})
    root.attrs = form.header() | {"torchcal_record": text}
    with atomic_path(path) as temporary:
        xr.DataTree.from_dict({"/": root, **groups}).to_netcdf(temporary, engine="h5netcdf")
        with temporary.open("a+b") as file:
            file.write(_seal(file, temporary.stat().st_size))


def _read(tree: "xr.DataTree") -> Record:
    record = json.loads(tree.attrs["torchcal_record"])
    for name, variable in tree.to_dataset().items():
        *parents, last = (int(key) if key.isdecimal() else key for key in str(name).split("."))
        reduce(getitem, parents, record)[last] = variable.to_numpy()
    return record | {name: child.to_dataset().load() for name, child in tree.children.items()}


def _without_arrays(value: object, place: tuple[str, ...], arrays: dict[str, np.ndarray]) -> object:
    """`value` with null for each array, which goes to `arrays` under the name of its place, such as "fit.coef"."""
    if isinstance(value, np.ndarray | Tensor):
        arrays[".".join(place)] = as_numpy(value)
        return None
    if isinstance(value, dict):
        return {key: _without_arrays(item, (*place, key), arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(item, (*place, str(i)), arrays) for i, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _seal(file: BinaryIO, length: int) -> bytes:
    """A checksum of the first `length` bytes, to follow them. NetCDF readers ignore what comes after the data."""
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, length, _BLOCK):
        digest.update(file.read(min(_BLOCK, length - start)))
    return _MARK + digest.hexdigest().encode()


def _require_sealed(file: BinaryIO) -> None:
    """HDF5 must not see damaged bytes: it misses a changed number, and can loop for ever on a block of zeros."""
    length = file.seek(max(0, file.seek(0, os.SEEK_END) - _SEAL_LENGTH))
    if not (seal := file.read()).startswith(_MARK):
        raise ValueError("it is cut short, or another program wrote it")
    if seal != _seal(file, length):
        raise ValueError("its contents have changed since it was saved")
    file.seek(0)
