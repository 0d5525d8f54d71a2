"""cryoSPARC's .cs files, translated into RELION's tables."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from torchcal.errors import InputError, TorchcalWarning

Columns = dict[str, np.ndarray]

_NEEDED = ("blob/path", "ctf/df1_A", "alignments3D/pose")
_ABERRATIONS = ("ctf/shift_A", "ctf/tilt_A", "ctf/trefoil_A", "ctf/tetra_A", "ctf/anisomag")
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
    """The tables of particles and of optics groups, and the particles' identifiers."""
    cs = _with_passthrough(path, passthrough)
    if missing := [name for name in ("blob/path", "blob/idx", "blob/shape", "blob/psize_A") if name not in cs]:
        raise InputError(f"{path} has no {missing[0]}. Name the job's passthrough file with --passthrough.")
    if ignored := [name for name in _ABERRATIONS if name in cs and cs[name].any()]:
        warnings.warn(
            f"The higher-order aberrations of {path} ({', '.join(ignored)}) are not applied, which costs resolution. "
            "Those of a STAR file are.",
            TorchcalWarning,
            stacklevel=3,
        )
    stacks = np.char.decode(cs["blob/path"]) if cs["blob/path"].dtype.kind == "S" else cs["blob/path"]
    table = pd.DataFrame(
        {"rlnImageName": [f"{i + 1}@{s.lstrip('>')}" for i, s in zip(cs["blob/idx"].tolist(), stacks, strict=True)]}
    )
    for name, label in _PER_PARTICLE.items():
        if name in cs:
            table[label] = cs[name].astype(float) * (180 / np.pi if name.endswith("_rad") else 1)
    # A sign of −1 marks light particles on a dark ground, which is RELION's contrast. A scale of 0 was never set.
    scale = cs["ctf/scale"] if np.any(cs.get("ctf/scale", 0)) else 1.0
    table["rlnCtfScalefactor"] = scale * np.where(cs.get("blob/sign", -1) > 0, -1.0, 1.0)
    if "alignments3D/pose" in cs:
        if len(bad := np.flatnonzero(~np.isfinite(cs["alignments3D/pose"]).all(1))):
            raise InputError(f"{path}, particle {bad[0] + 1}: the pose is not finite.")
        with warnings.catch_warnings():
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
    optics["rlnOpticsGroup"] = table["rlnOpticsGroup"] = optics.groupby(list(optics), dropna=False).ngroup() + 1
    optics = optics.drop_duplicates().sort_values("rlnOpticsGroup")
    optics["rlnOpticsGroupName"] = [f"opticsGroup{n}" for n in optics["rlnOpticsGroup"]]
    return table, optics, cs["uid"].copy()


def _with_passthrough(path: Path, passthrough: Path | None) -> Columns:
    """The file's columns, and those that it lacks from a passthrough file that has all its particles."""
    columns = _load(path)
    for other_path in [passthrough] if passthrough else sorted(path.parent.glob("*passthrough*.cs")):
        if not passthrough and all(name in columns for name in _NEEDED):
            break
        other = _load(other_path)
        order = np.argsort(other["uid"])
        rows = order[np.searchsorted(other["uid"], columns["uid"], sorter=order) % len(order)] if len(order) else None
        if rows is not None and np.array_equal(other["uid"][rows], columns["uid"]):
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
