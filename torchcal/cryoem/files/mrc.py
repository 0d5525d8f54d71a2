"""MRC files: stacks of images, read a few at a time, and volumes."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import mrcfile
import numpy as np

from torchcal.errors import InputError
from torchcal.io import atomic_path
from torchcal.modes import exclusive


class Stack(NamedTuple):
    path: Path
    count: int  # type: ignore[assignment]
    box: int
    dtype: np.dtype
    offset: int
    spacing: float
    axes: tuple[int, ...]  # of its sections, rows and columns: 0 for z, 1 for y and 2 for x

    @classmethod
    def open(cls, path: Path) -> "Stack":
        try:
            with exclusive(), warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)  # many programs leave out the format's tag and stamp
                with mrcfile.mrcfile.MrcFile(path, permissive=True, header_only=True) as file:
                    header: Any = file.header
            dtype = mrcfile.utils.data_dtype_from_header(header)
        except ValueError as error:
            raise InputError(f"{path} is not an uncompressed MRC file ({error}).") from None
        box = int(header.nx)
        count = int(header.nz)
        offset = header.nbytes + int(header.nsymbt)
        if header.ny != box or min(box, count) < 1 or dtype.kind == "c":
            raise InputError(f"{path} must hold square, real images, not {box} by {header.ny} of {dtype.name}.")
        if path.stat().st_size < offset + count * box**2 * dtype.itemsize:
            raise InputError(f"{path} is cut short: its header promises {count} images of box {box}.")
        axes = tuple(3 - int(axis) for axis in (header.maps, header.mapr, header.mapc))
        axes = axes if sorted(axes) == [0, 1, 2] else (0, 1, 2)  # many programs leave them at zero
        return cls(path, count, box, dtype, offset, float(header.cella.x) / max(int(header.mx), 1), axes)

    def volume(self) -> np.ndarray:
        """[z, y, x]"""
        return np.ascontiguousarray(self._sections(np.arange(self.count)).transpose(np.argsort(self.axes)))

    def read(self, places: np.ndarray) -> np.ndarray:
        """[image, y, x]"""
        if self.axes[0] != 0:
            raise InputError(f"The sections of {self.path} are not along z, by its axis order. It is no image stack.")
        return np.ascontiguousarray(self._sections(places).transpose(self.axes))

    def _sections(self, places: np.ndarray) -> np.ndarray:
        """Plain reads: the pages of a memory map would count against the process."""
        images = np.empty((len(places), self.box, self.box), self.dtype)
        with self.path.open("rb") as file:
            for image, place in zip(images, places.tolist(), strict=True):
                file.seek(self.offset + place * image.nbytes)
                if file.readinto(image) != image.nbytes:
                    raise InputError(f"{self.path} became shorter while it was being read.")
        return images.astype(np.float32, copy=False)


def find_stacks(names: list[str], table: Path, datadir: Path | None) -> list[Stack]:
    """Paths are relative to the project's root, which is `datadir`, a folder above the table, or the current one."""
    above = list(table.absolute().parents)
    projects = [folder for folder in above if (folder / "default_pipeline.star").exists()]
    roots = [datadir] if datadir else [*projects, *above, Path.cwd()]
    options = [lambda name, root=root: root / name for root in roots]
    if datadir and len({Path(name).name for name in names}) == len(names):
        options.append(lambda name, root=datadir: root / Path(name).name)
    first_relative = next((name for name in names if not Path(name).is_absolute()), names[0])
    locate = next((option for option in options if option(first_relative).is_file()), options[0])
    if missing := [name for name in names if not locate(name).is_file()]:
        where = f"in {datadir}" if datadir else f"from {table.parent}, the folders above it and the current one"
        raise InputError(
            f"{len(missing)} of the {len(names)} stack(s) of {table} cannot be found {where}, first {missing[0]}. "
            "Name the project's root folder with --datadir."
        )
    return [Stack.open(locate(name)) for name in names]


def write_map(path: Path, volume: np.ndarray, pixel_size: float) -> None:
    with atomic_path(path) as temporary, mrcfile.new(temporary) as file:
        file.set_data(volume.astype(np.float32, copy=False))
        file.voxel_size = pixel_size
