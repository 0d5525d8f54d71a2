"""Point groups, on RELION's axes."""

import re

import numpy as np
from scipy.spatial.transform import Rotation

from torchcal.errors import InputError

_X = (1, 0, 0)
_Z = (0, 0, 1)
_GOLDEN = (1 + 5**0.5) / 2
_GENERATORS: dict[str, list[tuple[int, tuple[float, ...]]]] = {
    "T": [(3, _Z), (2, (0, 2**0.5, 1))],
    "O": [(4, _Z), (3, (1, 1, 1))],
    "I1": [(2, _Z), (5, (_GOLDEN, 0, 1)), (2, _X)],
    "I2": [(2, _Z), (5, (1, 0, _GOLDEN)), (2, _X)],
}


def point_group(name: str) -> np.ndarray:
    """The rotation matrices of Cn, Dn, T, O, I1 or I2 (also called I)."""
    key = "I2" if name.strip().upper() == "I" else name.strip().upper()
    if match := re.fullmatch(r"([CD])([1-9]\d{0,2})", key):
        return _axial(match[1], int(match[2]))
    if key not in _GENERATORS:
        raise InputError(f"The symmetry is one of Cn, Dn, T, O, I, I1 and I2, not {name!r}.")
    generators = [_turn(axis, 1 / order) for order, axis in _GENERATORS[key]]
    group = [np.eye(3)]
    for member in group:
        for generator in generators:
            if np.abs(np.array(group) - generator @ member).max((1, 2)).min() > 1e-6:
                group.append(generator @ member)
    return np.array(group)


def _axial(kind: str, order: int) -> np.ndarray:
    cyclic = np.array([_turn(_Z, step / order) for step in range(order)])
    return cyclic if kind == "C" else np.concatenate([cyclic, cyclic @ _turn(_X, 1 / 2)])


def _turn(axis: tuple[float, ...], turns: float) -> np.ndarray:
    return Rotation.from_rotvec(2 * np.pi * turns * np.array(axis) / np.linalg.norm(axis)).as_matrix()
