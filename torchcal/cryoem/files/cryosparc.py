"""cryoSPARC's .cs files, translated into RELION's tables."""

import re
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from torchcal.cryoem.files.aberrations import relion_aberrations
from torchcal.errors import InputError
from torchcal.io import atomic_path
from torchcal.modes import exclusive

Columns = dict[str, np.ndarray]

_NEEDED = ("blob/path", "ctf/df1_A", "alignments3D/pose")
_SCALES = ("ctf/scale", "alignments3D/alpha")
_COMPONENT = re.compile(r"components_mode_(\d+)/value")
_PER_GROUP = {
    "blob/psize_A": "rlnImagePixelSize",
    "ctf/accel_kv": "rlnVoltage",
    "ctf/cs_mm": "rlnSphericalAberration",
    "ctf/amp_contrast": "rlnAmplitudeContrast",
}
_PER_PARTICLE = {
    "ctf/df1_A": "rlnDefocusU",
    "ctf/df2_A": "rlnDefocusV",
    "ctf/df_angle_rad": "rlnDefocusAngle",
    "ctf/phase_shift_rad": "rlnPhaseShift",
    "ctf/bfactor": "rlnCtfBfactor",
}


def read_cs(path: Path, passthrough: Path | None) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """The tables of particles and of optics groups, and the file's own records."""
    cs = _with_passthrough(path, passthrough)
    if missing := [name for name in ("blob/path", "blob/idx", "blob/shape", "blob/psize_A") if name not in cs]:
        raise InputError(f"{path} has no {missing[0]}. Name the job's passthrough file with --passthrough.")
    stacks = np.char.decode(cs["blob/path"]) if cs["blob/path"].dtype.kind == "S" else cs["blob/path"]
    table = pd.DataFrame(
        {"rlnImageName": [f"{i + 1}@{s.lstrip('>')}" for i, s in zip(cs["blob/idx"].tolist(), stacks, strict=True)]}
    )
    for name, label in _PER_PARTICLE.items():
        if name in cs:
            table[label] = cs[name].astype(float) * (180 / np.pi if name.endswith("_rad") else 1)
    # A sign of −1 marks light particles on a dark ground, which is RELION's contrast. A scale of 0 was never set.
    scale = np.prod([cs[name].astype(float) for name in _SCALES if np.any(cs.get(name, 0))], axis=0)
    table["rlnCtfScalefactor"] = scale * np.where(cs.get("blob/sign", -1) > 0, -1.0, 1.0)
    if "alignments3D/pose" in cs:
        if len(bad := np.flatnonzero(~np.isfinite(cs["alignments3D/pose"]).all(1))):
            raise InputError(f"{path}, particle {bad[0] + 1}: the pose is not finite.")
        with exclusive(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Gimbal lock")  # the rotation is still right
            angles = Rotation.from_rotvec(cs["alignments3D/pose"].astype(float)).as_euler("ZYZ", degrees=True)
        table[["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]] = angles
    if "alignments3D/shift" in cs:
        pixel = cs.get("alignments3D/psize_A", cs["blob/psize_A"])
        pixel = np.where(pixel > 0, pixel, cs["blob/psize_A"]).astype(float)
        table[["rlnOriginXAngst", "rlnOriginYAngst"]] = cs["alignments3D/shift"] * pixel[:, None]
    if "alignments3D/split" in cs:
        table["rlnRandomSubset"] = cs["alignments3D/split"].astype(int) + 1
    optics = pd.DataFrame({label: cs[name].astype(float) for name, label in _PER_GROUP.items() if name in cs})
    optics["rlnImageSize"] = cs["blob/shape"][:, 0].astype(int)
    optics["rlnImageDimensionality"] = 2
    optics = optics.join(relion_aberrations(cs))
    optics["rlnOpticsGroup"] = table["rlnOpticsGroup"] = optics.groupby(list(optics), dropna=False).ngroup() + 1
    optics = optics.drop_duplicates().sort_values("rlnOpticsGroup")
    optics["rlnOpticsGroupName"] = [f"opticsGroup{n}" for n in optics["rlnOpticsGroup"]]
    return table, optics, _records(cs)


def _records(columns: Columns) -> np.ndarray:
    """As a plain .cs file holds them, with text as bytes."""
    columns = {name: np.char.encode(v.astype(str)) if v.dtype.kind in "OU" else v for name, v in columns.items()}
    records = np.empty(len(columns["uid"]), [(name, v.dtype, v.shape[1:]) for name, v in columns.items()])
    for name, values in columns.items():
        records[name] = values
    return records


def write_cs(path: Path, records: np.ndarray) -> None:
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        np.save(file, records)


def read_components(path: Path, uid: np.ndarray | None) -> np.ndarray:
    """(particles, modes): the coordinates of a 3D variability job, for the particles `uid` or else for all."""
    columns = _load(path)
    modes = {int(match[1]): values for name, values in columns.items() if (match := _COMPONENT.fullmatch(name))}
    if not modes:
        raise InputError(f"{path} has no components_mode_0/value. Use the particles of a 3D variability job.")
    coordinates = np.stack([modes[number] for number in sorted(modes)], axis=1)
    if uid is None:
        return coordinates
    if (rows := _rows_of(uid, columns["uid"])) is None:
        raise InputError(f"{path} lacks some of the particles. Is it from a job on them?")
    return coordinates[rows]


def _rows_of(uid: np.ndarray, among: np.ndarray) -> np.ndarray | None:
    """Where each identifier is, if all of them are there."""
    if not len(among):
        return None
    order = np.argsort(among)
    rows = order[np.searchsorted(among, uid, sorter=order) % len(order)]
    return rows if np.array_equal(among[rows], uid) else None


def _with_passthrough(path: Path, passthrough: Path | None) -> Columns:
    """The file's columns, and those that it lacks from a passthrough file that has all its particles."""
    columns = _load(path)
    for other_path in [passthrough] if passthrough else sorted(path.parent.glob("*passthrough*.cs")):
        if not passthrough and all(name in columns for name in _NEEDED):
            break
        other = _load(other_path)
        if (rows := _rows_of(columns["uid"], other["uid"])) is not None:
            columns = {name: values[rows] for name, values in other.items()} | columns
        elif passthrough:
            raise InputError(f"{passthrough} lacks some of the particles of {path}. Is it from the same job?")
    return columns


def _load(path: Path) -> Columns:
    with path.open("rb") as file:
        is_compressed = file.read(6) == b"\x95CSDAT"
    if is_compressed and find_spec("cryosparc") is None:
        raise InputError(f"{path} is compressed, which needs cryosparc-tools: pip install 'torchcal[cryoem]'")
    try:
        if is_compressed:
            from cryosparc.dataset import Dataset

            dataset = Dataset.load(path)
            return {name: np.array(dataset[name]) for name in dataset.fields()}
        records = np.load(path, max_header_size=2**20)
        return {name: records[name] for name in ("uid", *records.dtype.names)}
    except (ValueError, TypeError, IndexError, EOFError, AssertionError):
        raise InputError(f"{path} is not a cryoSPARC data set, or it is cut short.") from None
