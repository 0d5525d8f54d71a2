"""NetCDF-4 files in memory. HDF5 never touches the disk, since it crashes the process when a write fails."""

import io
import subprocess
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import h5py
    import xarray as xr

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable.{:10d}"  # as the format's specification has it
_TRIAL_SECONDS = 60.0
_TRIAL_BYTES_PER_SECOND = 1e6
_TRIAL = """
import io, sys, h5py
def read(name, item):
    dict(item.attrs)
    if isinstance(item, h5py.Dataset):
        item[()]
with h5py.File(io.BytesIO(sys.stdin.buffer.read())) as file:
    read("/", file)
    file.visititems(read)
"""


class Contents(NamedTuple):
    """A file's own attributes, and its arrays by path, such as "posterior/a"."""

    attributes: dict[str, object]
    arrays: dict[str, np.ndarray]


def encoded(groups: "Mapping[str, xr.Dataset]") -> io.BytesIO:
    """The file of these groups, of which "/" is the root.

    xarray's writers take time that grows as the square of the number of variables, and a posterior can have thousands.
    """
    import h5py

    dimensions = 0
    with h5py.File(buffer := io.BytesIO(), "w", track_order=True) as file:
        for name, data in groups.items():
            _write_group(file if name == "/" else file.create_group(name, track_order=True), data, dimensions)
            dimensions += len(data.sizes)
    return buffer


def _write_group(group: "h5py.Group", data: "xr.Dataset", first_dimension: int) -> None:
    group.attrs.update(data.attrs)
    scales = {}
    for number, (name, size) in enumerate(data.sizes.items(), first_dimension):
        if name in data.variables:
            scales[name] = _write_array(group, str(name), data.variables[name].to_numpy())
            scales[name].make_scale(str(name))
        else:
            scales[name] = group.create_dataset(name, (size,), ">f4", track_order=True)
            scales[name].make_scale(_BARE_DIMENSION.format(size))
        scales[name].attrs["_Netcdf4Dimid"] = np.int32(number)
    for name, variable in data.variables.items():
        if name not in scales:
            array = _write_array(group, str(name), variable.to_numpy())
            for axis, dimension in zip(array.dims, variable.dims, strict=True):
                axis.attach_scale(scales[dimension])


def _write_array(group: "h5py.Group", name: str, values: np.ndarray) -> "h5py.Dataset":
    import h5py

    if values.dtype.kind in "UO":
        return group.create_dataset(name, data=values.astype(object), dtype=h5py.string_dtype(), track_order=True)
    is_boolean = values.dtype == bool
    array = group.create_dataset(name, data=values.astype(np.int8) if is_boolean else values, track_order=True)
    if is_boolean:
        array.attrs["dtype"] = "bool"  # xarray's convention, since NetCDF has no booleans
    return array


def decoded(content: bytes) -> Contents:
    import h5py

    arrays = {}

    def read(path: str, item: h5py.Dataset | h5py.Group) -> None:
        if isinstance(item, h5py.Dataset) and not item.is_scale:
            values = np.asarray(item.asstr()[()], str) if h5py.check_string_dtype(item.dtype) else item[...]
            arrays[path] = values.astype(bool) if _plain(item.attrs.get("dtype")) == "bool" else values

    with h5py.File(io.BytesIO(content)) as file:
        file.visititems(read)
        return Contents({name: _plain(value) for name, value in file.attrs.items()}, arrays)


def _plain(attribute: object) -> object:
    """NetCDF's writers keep a number as an array of one, and some keep text as bytes."""
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    return attribute.decode() if isinstance(attribute, bytes) else attribute


def require_readable(content: bytes) -> None:
    """Has another process read it first, since HDF5 can crash or loop for ever on damaged bytes."""
    seconds = _TRIAL_SECONDS + len(content) / _TRIAL_BYTES_PER_SECOND
    try:
        command = [sys.executable, "-P", "-c", _TRIAL]
        subprocess.run(command, input=content, capture_output=True, timeout=seconds, check=True)
    except subprocess.SubprocessError:
        raise ValueError("HDF5 cannot read it") from None
