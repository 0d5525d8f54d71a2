"""The one file format of fitted models: NetCDF-4, with a JSON record and the arrays that were taken out of it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.io import netcdf
from torchcal.io.atomic import PathLike, atomic_path
from torchcal.io.header import Format

FORMAT = 2  # one number for all kinds, since one model's record may hold another's
_MARK = b"\ntorchcal sha256 "
_SEAL_LENGTH = len(_MARK) + 64
_DIGESTS = "torchcal_digests"

Record = dict[str, Any]


class Savable:
    """A fitted model that can be written to a file. A subclass gives its `KIND`, `record` and `from_record`."""

    KIND: ClassVar[str]

    def record(self) -> Record:
        """What is saved: dicts, lists and JSON's values; arrays, under keys with no dot; and, at the top, Datasets."""
        raise NotImplementedError

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """The inverse of `record`. Arrays come back as NumPy's, tuples as lists, and Datasets as dicts of arrays."""
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Writes a NetCDF file that `load` opens. A file already at `path` is replaced whole, or else left alone."""
        _write(path, Format(self.KIND, FORMAT), self.record())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """What `save` wrote to `path`, on the CPU. No code is run. A damaged or foreign file is an `InputError`."""
        return cls._read(path, cls.from_record)

    @classmethod
    def _read(cls, path: PathLike, build: Callable[[Record], Self]) -> Self:
        expected = Format(cls.KIND, FORMAT)
        with expected.reading(path) as file:
            content = file.read()
            contents = _read_sealed(content) if _MARK in content[-_SEAL_LENGTH:] else _read_rewritten(content)
            expected.check(path, contents.attributes)
            return build(_record(contents))


def _write(path: PathLike, form: Format, record: Record) -> None:
    import xarray as xr  # slow to import

    groups = {name: value for name, value in record.items() if isinstance(value, xr.Dataset)}
    arrays: dict[str, np.ndarray] = {}
    text = json.dumps(_without_arrays(record | dict.fromkeys(groups), (), arrays))
    root = xr.Dataset({name: ([f"axis{i}_{n}" for i, n in enumerate(a.shape)], a) for name, a in arrays.items()})
    root.attrs = form.header() | {"torchcal_record": text}
    if groups:  # these are for other programs, which may write the file again
        for name, group in groups.items():
            arrays |= {f"{name}/{key}": group.variables[key].to_numpy() for key in group.data_vars}
        root.attrs[_DIGESTS] = json.dumps({"paths": list(arrays), "sha256": _digest(text, arrays)})
    content = netcdf.encoded({"/": root, **groups}).getbuffer()
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.write(_seal(content))


def _record(contents: netcdf.Contents) -> Record:
    record = json.loads(str(contents.attributes["torchcal_record"]))
    for path, array in contents.arrays.items():
        group, _, name = path.rpartition("/")
        if group:
            record[group] = record.get(group) or {}
            record[group][name] = array
        else:
            *parents, last = (int(key) if key.isdecimal() else key for key in name.split("."))
            reduce(getitem, parents, record)[last] = array
    return record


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


def _seal(content: bytes | memoryview) -> bytes:
    """A checksum of the bytes, to follow them. NetCDF readers ignore what comes after the data."""
    return _MARK + hashlib.sha256(content).hexdigest().encode()


def _read_sealed(content: bytes) -> netcdf.Contents:
    """HDF5 must not see damaged bytes: it misses a changed number, and can loop for ever on a block of zeros."""
    if content[-_SEAL_LENGTH:] != _seal(memoryview(content)[:-_SEAL_LENGTH]):
        raise ValueError("its contents have changed since it was saved")
    return netcdf.decoded(content)


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    """A checksum of the values, whatever bytes a program stores them in."""
    digest = hashlib.sha256(text.encode())
    for array in arrays.values():
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()


def _read_rewritten(content: bytes) -> netcdf.Contents:
    """Of a file that another program has saved again, what we first wrote, if that is unchanged."""
    if not content.startswith(netcdf.SIGNATURE) or _DIGESTS.encode() not in content:
        raise ValueError("it is cut short, or another program wrote it")
    netcdf.require_readable(content)
    attributes, arrays = netcdf.decoded(content)
    expected = json.loads(str(attributes[_DIGESTS]))
    arrays = {path: arrays[path] for path in expected["paths"]}
    if _digest(str(attributes["torchcal_record"]), arrays) != expected["sha256"]:
        raise ValueError("its values have changed since it was saved, so its verdict would not be theirs")
    return netcdf.Contents(attributes, arrays)
