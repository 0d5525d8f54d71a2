"""RELION's STAR files."""

import linecache
import re
import tempfile
from pathlib import Path

import pandas as pd
import starfile

from torchcal.errors import InputError
from torchcal.io import atomic_path

_FLOAT_FORMAT = "%.10g"
_TEXT_LABEL = re.compile(r"Name|Comment|File|Image$|Label|Type|Movie$|Metadata$|Zernike")
# Within a word these are text. starfile would take them for quotation marks and comments, so they go in disguise.
# So do the two spellings of a missing value that would come back as nan.
_INNER_MARK = re.compile(r"(?<=[^\s#])['\"#](?=\S)|(?<=\w)#|NaN|<NA>")
_DISGUISES = {"'": "\ue000", '"': "\ue001", "#": "\ue002", "NaN": "\ue003", "<NA>": "\ue004"}


def read_star(path: Path) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The table of particles, and that of optics groups if there is one."""
    content = path.read_bytes()
    names = re.findall(rb"^[ \t]*(data_\S*)", content, re.MULTILINE)
    if len(set(names)) < len(names):
        raise InputError(f"{path} repeats a data block. Join STAR files with RELION, which merges their tables.")
    try:
        blocks = _blocks(path, content.decode())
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
    return _restored(found[0]), _restored(tables["optics"]) if "optics" in tables else None


def _blocks(path: Path, text: str) -> dict[str, pd.DataFrame | dict[str, object]]:
    """A column that may be text is read as text, since the names 007 and 7 differ."""
    labels = re.findall(r"^[ \t]*_([^\s#]+)", text, re.MULTILINE)
    as_text = [label for label in labels if _TEXT_LABEL.search(label) or not label.startswith("rln")]
    linecache.clearcache()  # starfile reads through it, and leaves a file's old lines there after an error
    if not _INNER_MARK.search(text):
        return starfile.read(path, always_dict=True, parse_as_string=as_text)
    with tempfile.TemporaryDirectory() as folder:
        disguised = Path(folder, path.name)
        disguised.write_bytes(_INNER_MARK.sub(lambda mark: _DISGUISES[mark[0]], text).encode())
        return starfile.read(disguised, always_dict=True, parse_as_string=as_text)


def _restored(table: pd.DataFrame) -> pd.DataFrame:
    """With its text as it was. Another program's column becomes numbers if they would be written the same."""
    marks = str.maketrans({disguise: mark for mark, disguise in _DISGUISES.items()})
    for label in table:
        if pd.api.types.infer_dtype(table[label]) != "string":
            continue
        table[label] = texts = table[label].str.translate(marks)
        if not _TEXT_LABEL.search(label) and (numbers := pd.to_numeric(texts, errors="coerce")).notna().all():
            written = numbers.map(str if numbers.dtype.kind in "iu" else lambda value: _FLOAT_FORMAT % value)
            table[label] = numbers if (written == texts).all() else texts
    return table


def write_star(path: Path, table: pd.DataFrame, optics: pd.DataFrame | None) -> None:
    blocks = {"": table} if optics is None else {"optics": optics, "particles": table}
    text = starfile.to_string(blocks, float_format=_FLOAT_FORMAT, na_rep="nan")
    # RELION takes a block without this line for the format before optics groups.
    text = text if optics is None else text.replace("\ndata_", "\n# version 30001\n\ndata_")
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
