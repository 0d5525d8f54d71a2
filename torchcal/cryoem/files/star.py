"""RELION's STAR files."""

import linecache
from pathlib import Path

import pandas as pd
import starfile

from torchcal.errors import InputError
from torchcal.io import atomic_path


def read_star(path: Path) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The table of particles, and that of optics groups if there is one."""
    with path.open("rb") as file:
        names = [line.strip() for line in file if line.lstrip().startswith(b"data_")]
    if len(set(names)) < len(names):
        raise InputError(f"{path} repeats a data block. Join STAR files with RELION, which merges their tables.")
    linecache.clearcache()  # starfile reads through it, and leaves a file's old lines there after an error
    try:
        blocks = starfile.read(path, always_dict=True, parse_as_string=["rlnOpticsGroupName"])
    except (ValueError, TypeError, SyntaxError) as error:
        raise InputError(
            f"{path} cannot be read as a STAR file ({str(error).strip()}). "
            "It must be UTF-8 text in which each row has a value for each label."
        ) from None
    tables = {name: pd.DataFrame([block]) if isinstance(block, dict) else block for name, block in blocks.items()}
    found = [table for table in tables.values() if "rlnImageName" in table]
    if len(found) != 1:
        raise InputError(f"{path} must be a STAR file with one table that has rlnImageName, and has {len(found)}.")
    for table in tables.values():
        if not table.columns.is_unique:
            raise InputError(f"{path} repeats the label {table.columns[table.columns.duplicated()][0]}.")
    if "rlnTomoName" in found[0]:
        raise InputError(f"{path} holds subtomograms. Only single particles are supported.")
    return found[0], tables.get("optics")


def write_star(path: Path, table: pd.DataFrame, optics: pd.DataFrame | None) -> None:
    blocks = {"": table} if optics is None else {"optics": optics, "particles": table}
    text = starfile.to_string(blocks, float_format="%.10g")
    # RELION takes a block without this line for the format before optics groups.
    text = text if optics is None else text.replace("\ndata_", "\n# version 30001\n\ndata_")
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
